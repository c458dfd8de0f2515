"""Out-of-core arrays, backed by anonymous temporary files that are freed with the array."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gnnspec.core.filesystem import get_cache_directory
from gnnspec.data.dataset import Array, DataError

IN_MEMORY_BYTES = 1 << 25
"""Arrays up to this size stay in memory."""
CHUNK_ROWS = 1 << 21

_spooling = ContextVar("spooling", default=False)


@contextmanager
def open_cache_directory() -> Iterator[Path]:
    """Yield the directory for large files. The system temporary directory may be RAM-backed."""
    directory = get_cache_directory() / "graphs"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield directory
    except OSError as error:
        raise DataError(
            f"{directory}: cannot be written: {error.strerror or error}\n"
            "help: set GNNSPEC_CACHE to a writable directory with enough free space"
        ) from None


def iterate_slices(count: int, size: int | None = None) -> Iterator[slice]:
    """Split `range(count)` into slices. Yields one empty slice if `count` is 0."""
    size = size or CHUNK_ROWS
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate a zero-filled array, memory-mapped if it exceeds `IN_MEMORY_BYTES`."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with open_cache_directory() as directory, tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # Avoids SIGBUS on a full disk.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


class ArrayBuilder:
    """Builds an array of unknown length from chunks, spilling to disk when it grows large."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._pending_chunks: list[Array] = []
        self._layouts: list[tuple[np.dtype[Any], tuple[int, ...]]] = []

    def append_chunk(self, chunk: Array) -> None:
        self._layouts.append((chunk.dtype, chunk.shape))
        self._pending_chunks.append(chunk)
        if self._file or sum(x.nbytes for x in self._pending_chunks) > IN_MEMORY_BYTES:
            with open_cache_directory() as directory:
                self._file = self._file or tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
                for pending in self._pending_chunks:
                    self._file.write(np.ascontiguousarray(pending).reshape(-1).view(np.uint8).data)
                self._file.flush()
            self._pending_chunks = []

    def build_array(self) -> Array:
        """Concatenate the chunks, promoting them to a common dtype."""
        if self._file is None:
            return np.concatenate(self._pending_chunks)
        with self._file:
            stored = np.asarray(np.memmap(self._file, np.uint8, "r+"))
        dtypes = {dtype for dtype, _ in self._layouts}
        shape = (sum(shape[0] for _, shape in self._layouts), *self._layouts[0][1][1:])
        if len(dtypes) == 1:
            return stored.view(dtypes.pop()).reshape(shape)
        result, row, byte_offset = allocate_zeros(shape, np.result_type(*dtypes)), 0, 0
        for dtype, shape in self._layouts:
            chunk = np.frombuffer(stored.data, dtype, prod(shape), byte_offset).reshape(shape)
            result[row : row + len(chunk)] = chunk
            row, byte_offset = row + len(chunk), byte_offset + chunk.nbytes
        return result


def concatenate_chunks(chunks: Iterable[Array]) -> Array:
    builder = ArrayBuilder()
    for chunk in chunks:
        builder.append_chunk(chunk)
    return builder.build_array()


@contextmanager
def enable_spooling() -> Iterator[None]:
    """Make table readers spool decoded columns to disk within the context."""
    token = _spooling.set(True)
    try:
        yield
    finally:
        _spooling.reset(token)


def is_spooling() -> bool:
    return _spooling.get()


def spool_batches(batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """Write the non-empty iterable `batches` to disk and return a memory-mapped table."""
    batches = iter(batches)
    first_batch = next(batches)
    with open_cache_directory() as directory:
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    with file:
        with pa.ipc.new_stream(file, first_batch.schema) as writer:
            for batch in chain([first_batch], batches):
                with open_cache_directory():
                    writer.write_batch(batch)
        file.flush()
        # Arrow's memory map keeps no file descriptor open; a table may have thousands of columns.
        if (path := Path(f"/dev/fd/{file.fileno()}")).exists():
            with pa.memory_map(str(path)) as mapped:
                return pa.ipc.open_stream(mapped).read_all()
        return pa.ipc.open_stream(pa.py_buffer(np.memmap(file, np.uint8, "r"))).read_all()
