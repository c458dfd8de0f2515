"""Allocates the result tensors and scratch memory of CPU kernels."""

import threading
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gnnspec.compiler.ir.node import Shape
from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES

_MIN_POOLED_BYTES = 256 << 10
"""The C allocator returns larger blocks to the system, and each reuse then causes page faults."""
_MAX_POOL_BYTES = 512 << 20
_SCRATCH_BYTES = 4 << 20
_free_buffers: "dict[int, NDArray[np.float32]]" = {}
"""By `id`, oldest first. A finalizer may change it at any time, so each access is atomic."""
_used_buffers: "dict[int, tuple[object, NDArray[np.float32]]]" = {}
"""Each buffer with the weak reference to its view, by the `id` of that reference."""
_allocate_floats = torch.empty(0, dtype=torch.float32, device="cpu").new_empty
"""It parses its arguments faster than `torch.empty`."""
_thread_state = threading.local()


def allocate_tensor(shape: Shape, byte_count: int) -> Tensor:
    if byte_count < _MIN_POOLED_BYTES:
        return _allocate_floats(*shape)
    # Rounding the size up by at most an eighth lets batches of similar sizes share buffers.
    size = byte_count // 4
    buffer = _acquire_buffer(-(-size & -(1 << (size.bit_length() - 4))))
    view = np.ndarray(shape, np.float32, buffer.data)
    reference = weakref.ref(view, _release_buffer)
    _used_buffers[id(reference)] = reference, buffer
    return torch.from_numpy(view)


def _acquire_buffer(size: int) -> "NDArray[np.float32]":
    for key, buffer in reversed(_free_buffers.copy().items()):
        if size <= buffer.size <= size + size // 4 and _free_buffers.pop(key, None) is buffer:
            return buffer
    # Freeing as much as is allocated keeps the pool from raising the peak memory of its tensors.
    trim_pool(_count_pool_bytes() - 4 * size)
    # NumPy requests huge pages, so a new buffer causes hundreds of times fewer page faults.
    memory = np.empty(size + CACHE_LINE_BYTES // 4, dtype=np.float32)
    start = -memory.ctypes.data % CACHE_LINE_BYTES // 4
    return memory[start : start + size]


def _release_buffer(reference: object) -> None:
    buffer = _used_buffers.pop(id(reference))[1]
    _free_buffers[id(buffer)] = buffer
    trim_pool(_MAX_POOL_BYTES)


def _count_pool_bytes() -> int:
    return sum([buffer.nbytes for buffer in _free_buffers.copy().values()])


def trim_pool(max_bytes: int) -> None:
    """Frees the oldest unused buffers, until the pool holds at most `max_bytes`."""
    excess_bytes = _count_pool_bytes() - max_bytes
    while excess_bytes > 0 and (keys := list(_free_buffers)):
        if (buffer := _free_buffers.pop(keys[0], None)) is not None:
            excess_bytes -= buffer.nbytes


def get_scratch_memory(byte_count: int) -> tuple[int, Tensor]:
    """Returns an address and the tensor that owns it. Each thread reuses one small buffer."""
    if byte_count > _SCRATCH_BYTES:
        memory = allocate_tensor((byte_count // 4,), byte_count)
        return memory.data_ptr(), memory
    if not hasattr(_thread_state, "scratch"):
        memory = allocate_tensor((_SCRATCH_BYTES // 4,), _SCRATCH_BYTES)
        _thread_state.scratch = memory.data_ptr(), memory
    scratch: tuple[int, Tensor] = _thread_state.scratch
    return scratch
