"""Limits the spinning of PyTorch's OpenMP threads in a process that has already imported torch."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


@contextmanager
def limit_spin_waits() -> Iterator[None]:
    """Make threads sleep at barriers. Spinning makes small steps 20x slower if a core is busy.

    libgomp reads GOMP_SPINCOUNT only when it is loaded. It also stops spinning while it manages
    more threads than there are cores, so this function keeps one OpenMP thread team of that size
    idle.
    """
    library = ctypes.CDLL(torch._C.__file__)
    is_configured = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if is_configured or torch.get_num_threads() == 1 or not hasattr(library, "GOMP_parallel"):
        yield
        return
    with ThreadPoolExecutor(1) as team_owner:
        # Each thread of the team calls `free(NULL)`, which does nothing.
        thread_count = (os.cpu_count() or 1) + 1
        team_owner.submit(library.GOMP_parallel, library.free, None, thread_count, 0).result()
        yield
