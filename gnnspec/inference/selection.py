"""Selects rows by id, and builds the prediction tables of selected rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.schema import GLOBAL, Target
from gnnspec.data import DataError, Dataset, Edges, Encoding, build_prediction_tables
from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.id_index import IdIndex
from gnnspec.data.layout import find_graph_column, find_id_column
from gnnspec.data.readers import objects
from gnnspec.data.readers.files import read_table
from gnnspec.data.table import Table
from gnnspec.runtime.interface import Interface, Output

RowFunction = Callable[[Indices], Mapping[str, Array]]
"""Maps canonical row indices of one set to the outputs for those rows."""

_MAX_BISECTED_IDS = 256
"""Up to this many ids, binary search is faster than a lookup table of all ids."""


def open_id_table(ids: Any) -> Table:
    """`ids` is a file, a data frame with an `id` column, or a sequence of ids."""
    if isinstance(ids, Table):
        return ids
    if isinstance(ids, str | PathLike):
        return read_table(Path(ids))
    if isinstance(ids, Mapping) or hasattr(ids, "columns"):
        return objects.read_frame(ids, "`ids`")
    if not isinstance(ids, Iterable):
        raise DataError(f"`ids` must be a list, a table or a path, not {type(ids).__name__}")
    values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    if values and isinstance(values[0], bool):
        raise DataError("`ids` must be ids, not a boolean mask")
    return Table.from_columns("`ids`", {"id": values}, locate=lambda row: f"index {row}")


class RowSelector:
    """Maps the ids of one set to its input rows."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        if name in dataset.edges:
            raise DataError(f"ids select nodes or graphs, but the model predicts on edges `{name}`")
        self._dataset, self._name, self._rows = dataset, name, dataset.sets[name]
        kind = "graph" if name == GLOBAL else f"node of `{name}`"
        self._index = IdIndex(self._rows, kind)

    def find_input_rows(self, table: Table) -> Indices:
        # Molecules and task rows are identified by a key column, not by their generated ids.
        key = "id" if "id" in self._rows.keys else next(iter(self._rows.keys))
        column = table.find_column(key) or find_id_column(table, self._name)
        if column is None:
            raise table.make_missing_column_error("id", "with the rows to predict")
        if not table.count:
            return np.zeros(0, np.int64)
        if not self._has_ids:
            return self._match_key_column(table, column, key)
        rows = self._bisect_ids(table[column]) if table.count <= _MAX_BISECTED_IDS else None
        if rows is None:
            graph = None
            if self._rows.graph is not None and (graph_column := find_graph_column(table)):
                graphs = IdIndex(self._dataset.graphs, "graph")
                graph = graphs.lookup_rows(table, graph_column, None)[1]
            rows = self._index.lookup_rows(table, column, graph)[1]
        return self._input_rows[rows]

    @cached_property
    def _has_ids(self) -> bool:
        keys = self._rows.keys
        return "id" in keys and (self._name != GLOBAL or self._dataset.smiles is None)

    @cached_property
    def _input_rows(self) -> Indices:
        return np.argsort(self._rows.original_order)

    def _bisect_ids(self, queries: pa.ChunkedArray) -> Indices | None:
        """Return None unless each query equals an id, so that `IdIndex` normalizes or reports."""
        ids = self._rows.ids
        if self._rows.graph is not None or queries.type != ids.type or queries.null_count:
            return None
        values = queries.to_pylist()
        rows = [bisect_left(ids, value, key=lambda scalar: scalar.as_py()) for value in values]
        is_found = max(rows) < len(ids) and [ids[row].as_py() for row in rows] == values
        return np.array(rows, np.int64) if is_found else None

    def _match_key_column(self, table: Table, column: str, key: str) -> Indices:
        """Return all rows that have each id as their `key`."""
        keys, ids = self._rows.keys[key].cast(pa.string()), read_ids(table, column)
        ids = ids.cast(pa.string())
        if (is_missing := np.asarray(pc.index_in(ids, keys).is_null())).any():
            row = int(is_missing.argmax())
            raise table.make_cell_error(row, column, f"no row has `{ids[row]}` as its `{key}`")
        positions = np.asarray(pc.index_in(keys, ids).fill_null(-1))
        return np.argsort(positions, kind="stable")[(positions < 0).sum() :]


def build_row_tables(
    dataset: Dataset,
    encoding: Encoding,
    targets: Sequence[Target],
    outputs: Sequence[Output],
    input_rows: Indices,
    compute_rows: RowFunction,
) -> dict[str, pa.Table]:
    """Build the tables of `input_rows` of the one set that all of `outputs` are on."""
    name = outputs[0].set
    row_set = dataset.sets[name]
    rows, indices = row_set.original_order[input_rows], np.arange(len(input_rows))
    subset = replace(
        row_set,
        keys={key: column.take(input_rows) for key, column in row_set.keys.items()},
        original_order=np.where(rows < 0, -1, indices),
    )
    rows = np.maximum(rows, 0)
    if isinstance(subset, Edges) and subset.reverse_edge_index is not None:
        rows = np.concatenate([rows, subset.reverse_edge_index[rows]])
        subset = replace(
            subset, reverse_edge_index=np.concatenate([indices + len(indices), indices])
        )
    if name == GLOBAL:
        dataset = replace(dataset, graphs=subset)
    else:
        dataset = Dataset(nodes={name: subset}, edges={}, graphs=dataset.graphs)
    set_targets = [target for target in targets if target.set == name and target.attribute]
    return build_prediction_tables(
        dataset, encoding, set_targets, compute_rows(rows), Interface((), tuple(outputs))
    )
