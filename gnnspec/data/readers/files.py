"""Selects the reader of a table file by its extension."""

import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from gnnspec.data import disk
from gnnspec.data.dataset import DataError
from gnnspec.data.readers import spreadsheets
from gnnspec.data.readers.delimited import read_delimited
from gnnspec.data.readers.gephi import apply_edge_types
from gnnspec.data.readers.json_formats import read_json_table
from gnnspec.data.readers.lines import read_tab_separated, read_text_table
from gnnspec.data.readers.molecule_files import read_sdf, read_smiles_file
from gnnspec.data.readers.source import wrap_read_errors
from gnnspec.data.table import Table

_BATCH_VALUES = 1 << 21
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|zst)$")


def get_extension(path: Path) -> str:
    """Return the lowercase file extension, ignoring a compression suffix such as `.gz`."""
    return Path(_COMPRESSION_SUFFIX.sub("", path.name)).suffix.lower()


def get_stem(path: Path) -> str:
    return Path(_COMPRESSION_SUFFIX.sub("", path.name)).stem


def read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    parquet_file = parquet.ParquetFile(path)
    fields, count = list(parquet_file.schema_arrow), parquet_file.metadata.num_rows

    def load_column(position: int) -> pa.ChunkedArray:
        column_field = fields[position]
        # Decoding a list takes several bytes per value, so long vectors use smaller batches.
        batch_size = max(1, _BATCH_VALUES // getattr(column_field.type, "list_size", 64))
        # Without buffering, the reader loads a row group's entire column chunk at once.
        options = {"buffer_size": 1 << 20, "pre_buffer": False} if disk.is_spooling() else {}
        with (
            wrap_read_errors(path),
            parquet.ParquetFile(path, metadata=parquet_file.metadata, **options) as file,
        ):
            batches = file.iter_batches(batch_size, columns=[column_field.name]) if count else ()
            if count and disk.is_spooling():
                return disk.spool_batches(batches).column(column_field.name)
            return pa.chunked_array(
                [batch.column(column_field.name) for batch in batches], column_field.type
            )

    parquet_file.close()
    names = ["" if field.name == "__index_level_0__" else field.name for field in fields]
    return Table(file=str(path), names=names, count=count, load=load_column)


def read_arrow(path: Path) -> Table:
    from pyarrow import feather

    cells = feather.read_table(path)
    return Table(file=str(path), names=cells.column_names, count=len(cells), load=cells.column)


READERS: dict[str, Callable[[Path], Table]] = {
    **dict.fromkeys((".csv", ".psv"), read_delimited),
    **dict.fromkeys((".tsv", ".tab"), read_tab_separated),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".arrow", ".feather"), read_arrow),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_table),
    **dict.fromkeys(spreadsheets.EXTENSIONS, spreadsheets.read_sheet),
    **dict.fromkeys((".smi", ".smiles"), read_smiles_file),
    **dict.fromkeys((".sdf", ".sd", ".mol"), read_sdf),
    **dict.fromkeys((".txt", ".edges", ".edgelist", ".el", ".ncol", ".cites"), read_text_table),
}


def describe_unsupported_format(path: Path) -> str:
    extension = get_extension(path)
    subject = f"{extension} files" if extension else "files without an extension"
    return (
        f"{subject} are not supported; save it as CSV or Parquet, or add the extension .txt if it "
        "is an edge list"
    )


def read_table(path: Path) -> Table:
    if (reader := READERS.get(get_extension(path))) is None:
        raise DataError(f"{path}: {describe_unsupported_format(path)}")
    with wrap_read_errors(path):
        return apply_edge_types(reader(path))


def list_visible_files(directory: Path) -> list[Path]:
    with wrap_read_errors(directory):
        return sorted(p for p in directory.iterdir() if p.is_file() and p.name[0] not in ".~")
