"""Applies the column `Type` of an edge table that Gephi exports."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_all_true, is_text
from gnnspec.data.table import Table


def apply_edge_types(table: Table) -> Table:
    """If some rows are `Directed`, each `Undirected` row is followed by its reverse."""
    indices = {name.lower(): index for index, name in enumerate(table.names)}
    if not indices.keys() >= {"source", "target", "type"} or not table.count:
        return table
    if not is_text(types := table.load(indices["type"])) or types.null_count:
        return table
    types = pc.utf8_lower(pc.utf8_trim_whitespace(types))
    if not is_all_true(pc.is_in(types, pa.array(["directed", "undirected"]))):
        return table
    is_undirected = np.asarray(pc.equal(types, "undirected"))
    if is_undirected.all() or not is_undirected.any():
        return replace(table, undirected=bool(is_undirected[0]))
    source, target = indices["source"], indices["target"]
    is_loop = np.asarray(pc.equal(table.load(source), table.load(target)).fill_null(True))
    rows = np.arange(table.count).repeat(1 + (is_undirected & ~is_loop))
    is_reverse = np.diff(rows, prepend=-1) == 0

    def load_column(index: int) -> pa.ChunkedArray:
        column = table.load(index).take(rows)
        if index not in (source, target):
            return column
        return pc.if_else(is_reverse, table.load(source + target - index).take(rows), column)

    return replace(table.make_row_subset(len(rows), rows.__getitem__), load=load_column)
