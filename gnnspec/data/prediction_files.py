"""Writes prediction tables, replacing only files that an earlier prediction wrote."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.filesystem import get_cache_directory, write_atomically
from gnnspec.data.cells import is_text
from gnnspec.data.dataset import DataError
from gnnspec.data.readers.files import get_stem

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write_tables(
    tables: Mapping[str, pa.Table],
    path: Path,
    input_paths: Sequence[Path] = (),
    overwrite: bool = False,
) -> list[Path]:
    """Write the first table to `path`, and the others to sibling files suffixed by set name."""
    if not tables:
        raise DataError("the model has no output on a node set, an edge set or `global` to write")
    paths = [path, *(path.with_stem(f"{path.stem}.{name}") for name in list(tables)[1:])]
    check_output_paths(paths, input_paths, overwrite)
    digests = []
    try:
        with ExitStack() as stack:
            for table, output_path in zip(tables.values(), paths, strict=True):
                temporary_path = stack.enter_context(write_atomically(output_path))
                _write_table(table, temporary_path, path.suffix.lower())
                digests.append(_compute_digest(temporary_path))
    except OSError as error:
        raise DataError(f"{path}: cannot be written: {error.strerror or error}") from None
    for output_path, digest in zip(paths, digests, strict=True):
        # Without a stored checksum, the next write to this path requires `overwrite`.
        with suppress(OSError), write_atomically(_get_record_path(output_path)) as record_path:
            record_path.write_bytes(digest)
    return paths


def check_output_paths(paths: Iterable[Path], input_paths: Sequence[Path], overwrite: bool) -> None:
    """Raise if `path` is an input or, unless `overwrite`, not an unmodified prediction file."""
    for path in paths:
        if path.suffix.lower() not in (*_DELIMITERS, ".parquet"):
            raise DataError(f"{path}: the prediction file must be .csv, .tsv or .parquet")
        if not path.is_file():
            _check_table_name_conflict(path, input_paths)
            continue
        if any(other.exists() and path.samefile(other) for other in input_paths):
            raise DataError(f"--output would overwrite the input file {path}")
        if not overwrite and path.stat().st_size and not _is_unmodified_output(path):
            raise DataError(
                f"{path} exists, and is not recognised as the unmodified output of an earlier "
                f"`predict`: the cache {get_cache_directory()} has no matching checksum. The file "
                "was edited or not written by `predict`, or the cache was cleared or changed\n"
                "help: pass another file to -o, or --overwrite to replace it"
            )


def _check_table_name_conflict(path: Path, input_paths: Sequence[Path]) -> None:
    """Reject an output file whose table name duplicates that of an input in the same directory."""
    directory = path.parent.resolve()
    resolved = [other.parent.resolve() / other.name for other in input_paths]
    if directory not in (other.resolve() for other in input_paths):
        return
    for other in resolved:
        if other.parent == directory and get_stem(other) == path.stem:
            raise DataError(f"{path} would have the same table name as the input {other.name}")


def _get_record_path(path: Path) -> Path:
    """Return the cache file that holds the digest of the predictions last written to `path`."""
    key = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    return get_cache_directory() / "predictions" / key


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _is_unmodified_output(path: Path) -> bool:
    try:
        return _get_record_path(path).read_bytes() == _compute_digest(path)
    except OSError:
        return False


def _write_table(table: pa.Table, path: Path, extension: str) -> None:
    if extension in _DELIMITERS:
        from pyarrow import csv

        names = _escape_formulas(pa.array(table.column_names)).to_pylist()
        cells = [
            _escape_formulas(column) if is_text(column) else column for column in table.columns
        ]
        options = csv.WriteOptions(delimiter=_DELIMITERS[extension])
        csv.write_csv(pa.table(cells, names), str(path), options)
    else:
        from pyarrow import parquet

        parquet.write_table(table, path)


def _escape_formulas(text: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    number = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*)?$")
    return pc.if_else(number, text, pc.replace_substring_regex(text, r"^([-+=@\t\r])", r"'\1"))
