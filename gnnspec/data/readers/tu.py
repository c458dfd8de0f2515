"""Reads the TU Dortmund format: `NAME_*.txt` files with one line per node, edge or graph."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.lines import read_lines, split_cells, split_lines
from gnnspec.data.readers.source import Source, wrap_read_errors
from gnnspec.data.table import Table

_FALLBACK_COLUMNS = {
    "class": ("label",),
    "number": ("attributes", "label"),
}


def open_tu(adjacency: Path) -> Source:
    stem = str(adjacency)[: -len("A.txt")]
    openers = {
        "nodes": partial(_read_set, stem, "node", "graph_indicator.txt", ["graph"]),
        "edges": partial(_read_set, stem, "edge", adjacency.name[-len("A.txt") :], ["src", "dst"]),
    }
    if any(Path(f"{stem}graph_{suffix}.txt").exists() for suffix in ("labels", "attributes")):
        openers["graphs"] = partial(_read_set, stem, "graph", None, [])
    return Source(str(adjacency.parent), openers)


def _read_set(stem: str, element: str, main_suffix: str | None, keys: list[str]) -> Table:
    columns: dict[str, pa.ChunkedArray] = {}
    files: dict[str, Table] = {}
    columns_by_suffix = {
        main_suffix: keys,
        f"{element}_labels.txt": ["label"],
        f"{element}_attributes.txt": ["attributes"],
    }
    for suffix, names in columns_by_suffix.items():
        path = Path(f"{stem}{suffix}")
        if suffix is None or (suffix != main_suffix and not path.exists()):
            continue
        with wrap_read_errors(path):
            lines = read_lines(path)
        for other in files.values():
            if other.count != lines.count:
                raise DataError(f"{path}: {lines.count} lines, but {other.file} has {other.count}")
        text = lines["line"]
        if not len(text) and element != "edge":
            raise DataError(f"{path}: the file is empty")
        cells = [split_cells(text)] if names == ["attributes"] else split_lines(lines, text)
        cells = cells if len(text) else cells[: len(names)]
        if names == ["label"] and len(cells) > 1:
            names = [f"label_{position}" for position in range(len(cells))]
        if len(cells) != len(names):
            raise DataError(
                f"{path}, {lines.locate(0)}: expected {len(names)} values per line"
                f", got {len(cells)}"
            )
        columns |= zip(names, cells, strict=True)
        files |= dict.fromkeys(names, lines)
    first_file = next(iter(files.values()))
    if element != "edge":
        columns["id"] = np.arange(1, first_file.count + 1)
    return Table.from_columns(
        first_file.file,
        columns,
        locate=first_file.locate,
        fallback_columns=_FALLBACK_COLUMNS,
        column_files=files,
    )
