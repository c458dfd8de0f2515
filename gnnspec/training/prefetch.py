"""Prefetches batches on worker threads."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

from gnnspec.kernels.cpu import threads

_MAX_THREADS = 4
_PREFETCH_DEPTH = 8


def prefetch_results[T](jobs: Iterable[Callable[[], T]], device: torch.device) -> Iterator[T]:
    """Yield the results of `jobs` in order, for a model that trains on `device`."""
    jobs = iter(jobs)
    # The first job runs synchronously, since it initializes state that all jobs share.
    for first_job in islice(jobs, 1):
        yield first_job()
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    idle_core_count = (core_count or 1) - (torch.get_num_threads() if device.type == "cpu" else 0)
    yield from (
        _prefetch_jobs_in_threads(jobs, min(idle_core_count, _MAX_THREADS))
        if idle_core_count > 0
        else _prefetch_jobs_between_steps(jobs)
    )


def _prefetch_jobs_in_threads[T](jobs: Iterator[Callable[[], T]], thread_count: int) -> Iterator[T]:
    with ThreadPoolExecutor(thread_count) as pool:
        pending = deque(map(pool.submit, islice(jobs, _PREFETCH_DEPTH)))
        while pending:
            yield pending.popleft().result()
            pending.extend(map(pool.submit, islice(jobs, 1)))


def _prefetch_jobs_between_steps[T](jobs: Iterator[Callable[[], T]]) -> Iterator[T]:
    """Run `jobs` in groups on PyTorch's intra-op threads, between training steps.

    Used when no core is idle: an extra thread would preempt an intra-op thread and stall the whole
    pool.
    """
    job_queue: deque[tuple[Callable[[], T], Future[T]]] = deque()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def drain_queue(_: int) -> None:
        while True:
            try:
                job, future = job_queue.popleft()
            except IndexError:
                return
            try:
                future.set_result(job())
            # Python exceptions cannot propagate through the C callback.
            except BaseException as error:
                future.set_exception(error)

    while job_group := deque((job, Future[T]()) for job in islice(jobs, _PREFETCH_DEPTH)):
        job_queue.extend(job_group)
        threads.run_parallel(
            ctypes.cast(drain_queue, ctypes.c_void_p).value or 0, 0, torch.get_num_threads()
        )
        while job_group:
            yield job_group.popleft()[1].result()
