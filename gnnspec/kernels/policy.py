"""Decides whether a region is compiled.

Kernels and eager ops round differently, so the decision depends only on counted work, never on
timing or on the cache. The same program then produces bitwise identical results on every run.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

# Work is the number of elements read or written. Eager CPU ops process about 2e9 per second.
_MIN_CUMULATIVE_WORK = 40_000_000
"""Cumulative element count at which a region is compiled when the call count is unknown."""
_MIN_EXPECTED_WORK = 600_000_000
"""Total element count at which a known number of calls takes about as long as compilation."""
MIN_SINGLE_MATMUL_WORK = 1_000_000
"""Below this element count, a region with only a matrix product is as fast in BLAS."""

_call_count: ContextVar[float | None] = ContextVar("expected call count", default=None)


class KernelFallbackError(RuntimeError):
    """A region ran eagerly under `force_kernels(True)`."""


@contextmanager
def expect_call_count(call_count: float) -> Iterator[None]:
    """Decides at the first call, for a job that calls the model about `call_count` times."""
    token = _call_count.set(call_count)
    try:
        yield
    finally:
        _call_count.reset(token)


def force_kernels(enabled: bool) -> AbstractContextManager[None]:
    """Runs every region as a kernel and raises if one cannot, or runs all of them eagerly."""
    return expect_call_count(math.inf if enabled else 0)


def get_forced_mode() -> bool | None:
    """The argument of the enclosing `force_kernels`, or None."""
    call_count = _call_count.get()
    return True if call_count == math.inf else False if call_count == 0 else None


def should_compile(call_work: int, cumulative_work: int) -> bool:
    if (call_count := _call_count.get()) is None:
        return call_work + cumulative_work >= _MIN_CUMULATIVE_WORK
    return call_count * call_work >= _MIN_EXPECTED_WORK
