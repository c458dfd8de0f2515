"""On-disk cache of converted data, stored as memory-mapped arrays without pickle.

graphs/SOURCE/source.txt          the source path
graphs/SOURCE/STATE/ITEM/         one cache entry; STATE is a hash of the source's file metadata
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np
import pyarrow as pa

from gnnspec.data import disk
from gnnspec.data.dataset import Array, Categories, DataError, Dataset, Edges, Rows
from gnnspec.data.readers.files import list_visible_files

FORMAT = 2
_T = TypeVar("_T")
_RECORD_TYPES: dict[str, Any] = {
    record.__name__: record for record in (Categories, Dataset, Edges, Rows)
}
_MANIFEST, _SOURCE = "item.json", "source.txt"
_FINALIZED_MTIME = 1_700_000_000
"""Sentinel mtime of finalized cache files, so a `stat` call detects any later write."""


def list_source_files(path: Path) -> list[Path]:
    return list_visible_files(path) if path.is_dir() else [path]


def _hash_key(value: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, value]).encode()).hexdigest()[:24]


def _hash_file_metadata(path: Path) -> str:
    """Hash the file metadata. Includes ctime, which changes even if a writer restores mtime."""
    states = ((file.name, file.stat()) for file in list_source_files(path))
    return _hash_key([(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for n, s in states])


@dataclass(frozen=True)
class SourceCache:
    """The cache entries for the current state of one source path."""

    directory: Path
    source: Path
    prefix: object = None

    @classmethod
    def from_path(cls, source: Path) -> "SourceCache":
        source = source.resolve()
        with disk.open_cache_directory() as root:
            return cls(root / _hash_key(str(source)) / _hash_file_metadata(source), source)

    def extend_prefix(self, key: object) -> "SourceCache":
        return replace(self, prefix=[self.prefix, key])

    def find_entry(self, key: object) -> Any:
        """Load the entry for `key`, or return None on a cache miss."""
        return _load_entry(self.directory / _hash_key([self.prefix, key]))

    def get_or_compute_entry(self, key: object, compute: Callable[[], _T]) -> _T:
        """Load the entry for `key`, calling `compute` and storing its result on a cache miss.

        `key` must be JSON-serializable and cover all inputs of `compute` other than the source.
        """
        from filelock import FileLock

        entry_path = self.directory / _hash_key([self.prefix, key])
        if (cached := _load_entry(entry_path)) is None:
            with disk.open_cache_directory():
                self._prepare_directory()
                lock = FileLock(f"{entry_path}.lock")
                lock.acquire()
            try:
                # Another process may have stored the entry before the lock was acquired.
                if (cached := _load_entry(entry_path)) is None:
                    self._store_entry(compute(), entry_path)
                    cached = _load_entry(entry_path)
            finally:
                lock.release()
        return cast(_T, cached)

    def _store_entry(self, value: object, entry_path: Path) -> None:
        staging_path = entry_path.with_suffix(".partial")
        with disk.open_cache_directory():
            for stale_path in (staging_path, entry_path):
                shutil.rmtree(stale_path, ignore_errors=True)
            staging_path.mkdir(parents=True)
            try:
                (staging_path / _MANIFEST).write_text(
                    json.dumps(_serialize_value(value, staging_path)), "utf-8"
                )
                for file in staging_path.iterdir():
                    os.utime(file, (_FINALIZED_MTIME, _FINALIZED_MTIME))
                staging_path.rename(entry_path)
            finally:
                shutil.rmtree(staging_path, ignore_errors=True)

    def check_source_unchanged(self) -> None:
        if _hash_file_metadata(self.source) != self.directory.name:
            shutil.rmtree(self.directory, ignore_errors=True)
            raise DataError(f"{self.source}: the data changed while it was being read")

    def _prepare_directory(self) -> None:
        """Create the state directory, evicting stale states and the entries of deleted sources."""
        if self.directory.is_dir():
            return
        source_directory = self.directory.parent
        orphaned_paths = [
            source_file.parent
            for source_file in source_directory.parent.glob(f"*/{_SOURCE}")
            if not _has_existing_source(source_file)
        ]
        is_current = _hash_file_metadata(self.source) == self.directory.name
        for stale_path in (*orphaned_paths, *(source_directory.glob("*/") if is_current else ())):
            if stale_path != self.directory:
                shutil.rmtree(stale_path, ignore_errors=True)
        self.directory.mkdir(parents=True, exist_ok=True)
        if not (source_directory / _SOURCE).exists():
            (source_directory / _SOURCE).write_bytes(os.fsencode(self.source))


def _has_existing_source(source_file: Path) -> bool:
    with suppress(OSError):
        return Path(os.fsdecode(source_file.read_bytes())).exists()
    return True


@dataclass(frozen=True, kw_only=True)
class CachedEdges(Edges):
    cache: SourceCache | None = None
    """The cache of arrays derived from this edge set. `take_rows` resets it to None."""

    def take_rows(self, rows: Array) -> Self:
        return replace(super().take_rows(rows), cache=None)


def get_or_compute_array(edges: Edges, key: str, compute: Callable[[], Array]) -> Array:
    """Compute an array derived from `edges`, caching it if `edges` is itself cached."""
    cache = edges.cache if isinstance(edges, CachedEdges) else None
    return cache.get_or_compute_entry(key, compute) if cache else compute()


def _serialize_value(value: Any, directory: Path) -> Any:
    """Write the arrays in `value` to `directory` and return a JSON-serializable manifest."""
    if isinstance(value, np.ndarray | pa.Array):
        kind = "npy" if isinstance(value, np.ndarray) else "arrow"
        path = directory / f"{len(list(directory.iterdir()))}.{kind}"
        with path.open("wb") as file:
            if isinstance(value, np.ndarray):
                np.save(file, value, allow_pickle=False)
            else:
                with pa.ipc.new_stream(file, pa.schema([("values", value.type)])) as writer:
                    writer.write_batch(pa.record_batch([value], ["values"]))
            file.flush()
            os.fsync(file.fileno())
        return {kind: path.name}
    if type(value).__name__ in _RECORD_TYPES:
        field_values = {field.name: getattr(value, field.name) for field in fields(value)}
        return {type(value).__name__: _serialize_value(field_values, directory)}
    if isinstance(value, Mapping):
        return {"dict": {key: _serialize_value(item, directory) for key, item in value.items()}}
    return (
        [_serialize_value(item, directory) for item in value] if isinstance(value, tuple) else value
    )


def _load_entry(entry_path: Path) -> Any:
    """Load a cache entry, or return None if it is missing or corrupt."""

    def deserialize_value(serialized: Any) -> Any:
        if not isinstance(serialized, dict):
            return (
                tuple(map(deserialize_value, serialized))
                if isinstance(serialized, list)
                else serialized
            )
        [(kind, content)] = serialized.items()
        if kind == "npy":
            return np.asarray(np.load(entry_path / content, "r", allow_pickle=False))
        if kind == "arrow":
            with pa.memory_map(str(entry_path / content)) as file:
                return pa.ipc.open_stream(file).read_next_batch().column(0)
        if kind == "dict":
            return {key: deserialize_value(item) for key, item in content.items()}
        return _RECORD_TYPES[kind](**deserialize_value(content))

    try:
        if any(file.stat().st_mtime != _FINALIZED_MTIME for file in entry_path.iterdir()):
            return None
        return deserialize_value(json.loads((entry_path / _MANIFEST).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, EOFError, StopIteration, pa.ArrowException):
        return None
