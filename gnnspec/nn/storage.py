"""Detects the writes to a CPU tensor that bypass its version counter, without reading it."""

from contextlib import suppress

import torch
from torch import Tensor


def has_numpy_alias(x: Tensor) -> bool:
    """Whether NumPy may write to `x`. A storage that is shared with NumPy is not resizable."""
    return not x.untyped_storage().resizable()


def watch_storage(x: Tensor) -> None:
    """Mark the storage of `x` as copy-on-write; any write access clears the mark.

    The lazy clone is freed immediately, so a write copies no data.
    """
    if x.is_cpu and not has_numpy_alias(x):
        with suppress(RuntimeError):  # Shared and mapped memory cannot be marked.
            torch._lazy_clone(x)


def is_storage_unwritten(x: Tensor) -> bool:
    """Whether `x` is known to be unchanged since `watch_storage`, even through `.data`."""
    return not has_numpy_alias(x) and bool(torch._C._is_cow_tensor(x))
