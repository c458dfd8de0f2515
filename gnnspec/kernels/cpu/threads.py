"""Runs a kernel on several threads. Each thread claims partitions until none remains."""

import ctypes
import os
import threading
from functools import cache
from typing import Any

import torch

_entry = cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))
_forked = False


def _mark_forked() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


@cache
def _find_openmp_entry() -> Any:
    """PyTorch's OpenMP pool. Its threads spin between ops, and would contend with a second pool."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def run_parallel(address: int, arguments: int, partition_count: int) -> None:
    if partition_count == 1 or _forked:  # An OpenMP pool does not survive a fork.
        _entry(address)(arguments)
    elif parallel := _find_openmp_entry():
        parallel(address, arguments, torch.get_num_threads(), 0)
    else:
        workers = [
            threading.Thread(target=_entry(address), args=[arguments])
            for _ in range(partition_count)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
