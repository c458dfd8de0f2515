"""Reads foreign key columns and resolves them to row indices of the referenced table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import (
    SQL_NULL_MARKERS,
    is_all_true,
    is_text,
    read_ids,
    read_normalized_column,
    replace_markers_with_null,
)
from gnnspec.data.dataset import Array
from gnnspec.data.id_index import find_id_indices
from gnnspec.data.table import Table


class KeyValues(NamedTuple):
    """A dictionary-encoded foreign key column."""

    ids: pa.Array
    codes: Array
    """For each row, an index into `ids`, or -1 for an empty key."""

    def find_rows(self, primary_keys: pa.Array) -> Array:
        """Return each row's index into `primary_keys`, or -1 if its key is empty or unknown."""
        order = pc.sort_indices(primary_keys)
        indices = find_id_indices(primary_keys.take(order), self.ids)
        rows = np.append(np.asarray(order, np.int32), np.int32(-1))
        return np.asarray(rows[np.append(indices, -1)][self.codes])


def _encode_dense_integers(cells: pa.ChunkedArray, low: int, high: int) -> KeyValues:
    """Use a lookup table over [`low`, `high`], which is faster and smaller than a hash table."""
    offsets = [np.asarray(pc.subtract(chunk, low).fill_null(-1)) for chunk in cells.chunks]
    is_used = np.zeros(high - low + 2, bool)
    for chunk in offsets:
        is_used[chunk] = True
    codes = np.append(is_used[:-1].cumsum(dtype=np.int32) - 1, np.int32(-1))
    ids = pa.array(np.flatnonzero(is_used[:-1]) + low)
    return KeyValues(ids, np.concatenate([codes[chunk] for chunk in offsets]))


def read_key_values(table: Table, column: str) -> KeyValues:
    cells = read_normalized_column(table, column)
    if cells.type == pa.int64() and cells.null_count < len(cells):
        low, high = pc.min_max(cells).as_py().values()
        if high - low < len(cells):
            return _encode_dense_integers(cells, low, high)
    distinct = pa.chunked_array([pc.unique(cells)])
    if is_text(distinct):
        # `NA` is a valid text key (a country code), so only SQL's null markers are null.
        numbers = replace_markers_with_null(distinct)
        is_numeric = is_all_true(pc.match_substring_regex(numbers, r"^-?\d+(\.0+)?$"))
        distinct = numbers if is_numeric else replace_markers_with_null(distinct, SQL_NULL_MARKERS)
    distinct = distinct.drop_null().combine_chunks()
    codes = np.asarray(pc.index_in(cells, distinct).fill_null(-1))
    return KeyValues(read_ids(Table.from_columns(table.file, {column: distinct}), column), codes)
