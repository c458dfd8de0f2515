"""Captures a function as a CUDA graph, and uploads its inputs to static buffers."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from gnnspec.data.dataset import Array

_ALIGNMENT_BYTES = 256


class GraphRecorder:
    """Captures graphs into one memory pool. No graph may read a tensor that another allocates."""

    def __init__(self, state: Sequence[Tensor]) -> None:
        """`state` holds every tensor that a captured function updates in place."""
        self._state = state
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        """Holds references that prevent the memory pool from being released."""

    def capture_function(self, function: Callable[[], None]) -> Callable[[], None] | None:
        """Return a function that replays `function`, or None if it synchronizes with the host.

        The state and the random number generator are left unchanged.
        """
        with preserve_tensors(self._state), torch.random.fork_rng([torch.cuda.current_device()]):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    # The first call compiles and verifies kernels, and fills caches.
                    with _set_sync_debug_mode("default"):
                        function()
                    if _synchronizes_with_host(function):
                        return None
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            with (
                _set_sync_debug_mode("default"),
                _disable_garbage_collection(),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                function()
        self._graphs.append(graph)
        return graph.replay


class StaticBuffers[Key]:
    """Device tensors at fixed addresses, all filled by one asynchronous copy."""

    def __init__(self, arrays: Mapping[Key, Array], device: torch.device) -> None:
        sizes = (
            -(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays.values()
        )
        *self._offsets, byte_count = accumulate(sizes, initial=0)
        self._bytes = torch.empty(byte_count, dtype=torch.uint8, device=device)
        self.tensors = {
            key: self._bytes[offset : offset + array.nbytes]
            .view(torch.from_numpy(array).dtype)
            .view(array.shape)
            for (key, array), offset in zip(arrays.items(), self._offsets, strict=True)
        }

    def upload_arrays(self, arrays: Mapping[Key, Array]) -> None:
        # The host allocator does not reuse a pinned block until its copy has finished.
        staging = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
        host_bytes = staging.numpy()
        for array, offset in zip(arrays.values(), self._offsets, strict=True):
            host_bytes[offset : offset + array.nbytes].view(array.dtype)[:] = array.reshape(-1)
        self._bytes.copy_(staging, non_blocking=True)


def snapshot_tensors(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Return a function that restores the current values of `tensors` in place."""
    with torch.no_grad():
        copies = [torch.empty_like(x) for x in tensors]
        torch._foreach_copy_(copies, list(tensors))

    @torch.no_grad()
    def restore_tensors() -> None:
        torch._foreach_copy_(list(tensors), copies)

    return restore_tensors


@contextmanager
def preserve_tensors(tensors: Sequence[Tensor]) -> Iterator[None]:
    restore_tensors = snapshot_tensors(tensors)
    try:
        yield
    finally:
        restore_tensors()


def _synchronizes_with_host(function: Callable[[], None]) -> bool:
    try:
        with _set_sync_debug_mode("error"):
            function()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    return False


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting an earlier job's CUDA graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _set_sync_debug_mode(mode: str) -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    # The first call emits a prototype-feature warning.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
