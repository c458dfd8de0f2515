"""Reads the raw directories of OGB datasets, and the `.content` and `.cites` files of LINQS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.dataset import Array, DataError
from gnnspec.data.numbers import read_vectors
from gnnspec.data.readers.delimited import read_first_lines
from gnnspec.data.readers.lines import read_lines, split_cells, split_lines
from gnnspec.data.readers.records import read_records
from gnnspec.data.readers.source import Source, wrap_read_errors
from gnnspec.data.table import Table, format_list

_FALLBACK_COLUMNS = {"target": ("label",), "class": ("features",), "number": ("features",)}
_OGB_STRUCTURE_FILES = ("edge", "num-node-list", "num-edge-list")
_OGB_COLUMN_NAMES = {"feat": "features"}


def open_citations(content_path: Path, cites_path: Path) -> Source:
    """Read nodes from lines of `id feature... label`, and edges from lines of two ids."""
    with wrap_read_errors(content_path):
        lines = read_lines(content_path)
        key, *features, label = split_lines(lines, lines["line"])
    columns = {"id": key, "label": label}
    if features:
        columns["features"] = pc.list_slice(split_cells(lines["line"]), 1, len(features) + 1)
    nodes = Table.from_columns(str(content_path), columns, locate=lines.locate)
    with wrap_read_errors(cites_path):
        lines = read_lines(cites_path)
        endpoints = dict(
            zip(("src", "dst", "weight"), split_lines(lines, lines["line"]), strict=False)
        )
    edges = Table.from_columns(str(cites_path), endpoints, locate=lines.locate)
    return Source.from_tables(str(content_path.parent), {"nodes": nodes, "edges": edges})


def open_ogb(directory: Path, files: Mapping[str, Path]) -> Source:
    """Read a homogeneous dataset. `files` is keyed by the name without extensions."""
    if missing := [f"{name}.csv" for name in _OGB_STRUCTURE_FILES if name not in files]:
        raise DataError(
            f"{directory}: the OGB dataset has no {format_list(missing)}; heterogeneous and "
            "binary datasets are not supported\nhelp: load it with `ogb` and pass the PyG object"
        )
    node_counts, edge_counts = (_read_counts(files[name]) for name in _OGB_STRUCTURE_FILES[1:])
    graph_ids = np.arange(len(node_counts))
    if len(edge_counts) != len(graph_ids):
        raise DataError(
            f"{directory}: the node and edge count lists differ in length"
            f": {len(node_counts)} and {len(edge_counts)}"
        )
    first_nodes = (node_counts.cumsum() - node_counts).repeat(node_counts)
    endpoints = _read_columns(files["edge"], edge_counts.sum())
    sets: dict[str, dict[str, Any]] = {
        "node": {"id": np.arange(len(first_nodes)) - first_nodes},
        "edge": dict(zip(("src", "dst"), endpoints, strict=False)),
        "graph": {"id": graph_ids},
    }
    if len(graph_ids) > 1:
        sets["node"]["graph"] = graph_ids.repeat(node_counts)
        sets["edge"]["graph"] = graph_ids.repeat(edge_counts)
    column_files: dict[str, dict[str, Table]] = {element: {} for element in sets}
    unread_files = {}
    for stem, path in files.items():
        element, _, suffix = stem.replace("_", "-", 1).partition("-")
        if element in sets and suffix:
            name = _OGB_COLUMN_NAMES.get(suffix, suffix)
            cells = _read_columns(path, len(next(iter(sets[element].values()))))
            columns = _assign_ogb_column_names(path, name, cells)
            sets[element] |= columns
            column_files[element] |= dict.fromkeys(columns, Table.from_columns(str(path), {}))
        elif stem not in _OGB_STRUCTURE_FILES:
            unread_files[path.name] = "it is not part of the OGB format"
    labelled = sets["graph" if len(graph_ids) > 1 else "node"]
    labelled |= _read_ogb_split(directory.parent / "split", len(labelled["id"]), unread_files)
    tables = {
        f"{element}s": Table.from_columns(
            str(files["edge"] if element == "edge" else directory),
            columns,
            fallback_columns=_FALLBACK_COLUMNS,
            column_files=column_files[element],
        )
        for element, columns in sets.items()
    }
    return Source.from_tables(str(directory), tables, unread_files=unread_files)


def _assign_ogb_column_names(path: Path, name: str, cells: list[pa.ChunkedArray]) -> dict[str, Any]:
    if len(cells) == 1:
        return {name: cells[0]}
    if name == "label":
        return {f"label_{index}": column for index, column in enumerate(cells)}
    table = Table.from_columns(str(path), {str(n): column for n, column in enumerate(cells, 1)})
    return {name: np.hstack([read_vectors(table, column, 1) for column in table.names])}


def _read_columns(path: Path, row_count: int | None = None) -> list[pa.ChunkedArray]:
    """Read a CSV file with no header. A blank line is a row of missing values."""
    with wrap_read_errors(path):
        cells = read_records(path, ",", read_first_lines(path)[-1].count(",") + 1).cells
    if row_count is not None and len(cells) != row_count:
        if len(cells) < row_count or cells.column(0)[row_count:].drop_null():
            raise DataError(f"{path}: expected {row_count} rows, got {len(cells)}")
        cells = cells[:row_count]
    return list(cells.columns)


def _read_counts(path: Path) -> Array:
    with wrap_read_errors(path):
        return np.asarray(read_lines(path)["line"].cast(pa.uint32()), np.int64)


def _read_ogb_split(
    directory: Path, row_count: int, unread_files: dict[str, str]
) -> dict[str, Any]:
    """Read `split/NAME/{train,valid,test}.csv`, which list row indices."""
    paths = sorted(directory.glob("*/*"))
    if len({path.parent for path in paths}) != 1 or not all(".csv" in p.suffixes for p in paths):
        unread_files |= {str(directory): "expected one split, as CSV files"} if paths else {}
        return {}
    split = np.full(row_count, "", object)
    for path in paths:
        if (rows := _read_counts(path)).max(initial=0) >= row_count:
            raise DataError(f"{path}: the index {rows.max()} exceeds the {row_count} rows")
        split[rows] = path.name.partition(".")[0]
    return {"split": split}
