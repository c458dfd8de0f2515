"""Row lookup by id."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_all_true, read_ids
from gnnspec.data.dataset import Indices, Rows
from gnnspec.data.table import Table
from gnnspec.errors import suggest_similar_name

_SUGGESTION_CANDIDATES = 10_000
_FLOAT_FORMATTED_ID = r"^-?((0|[1-9]\d{0,14})\.0+|\d(\.\d+)?[eE]\+(0\d|1[0-4]))$"


def sort_unique_ids(ids: pa.Array) -> pa.Array:
    return pc.unique(ids).drop_null().sort()


def parse_float_ids(ids: pa.Array) -> pa.Array:
    """Convert float-formatted ids to int64: pandas may write 7 as `7.0`, NumPy as `7.0e+00`."""
    if ids.type != pa.string() or not is_all_true(
        pc.match_substring_regex(ids, _FLOAT_FORMATTED_ID)
    ):
        return ids
    numbers = ids.cast(pa.float64())
    return numbers.cast(pa.int64()) if is_all_true(pc.equal(numbers, pc.floor(numbers))) else ids


def find_id_indices(distinct: pa.Array, ids: pa.Array) -> Indices:
    """Return the index of each of `ids` in the sorted array `distinct`, or -1 if absent."""
    if distinct.type == pa.int64():
        ids = parse_float_ids(ids)
    if ids.type != distinct.type:
        ids, distinct = ids.cast(pa.string()), distinct.cast(pa.string())
    if ids.type == pa.int64() and len(distinct) and len(ids) and not ids.null_count:
        keys, queries = np.asarray(distinct), np.asarray(ids)
        min_id, max_id = int(keys[0]), int(keys[-1])
        # A dense integer range uses a direct lookup table, ten times faster than hashing.
        if max_id - min_id < 8 * len(keys) and min_id <= queries.min() and queries.max() <= max_id:
            lookup_table = np.full(max_id - min_id + 1, -1)
            lookup_table[keys - min_id] = np.arange(len(keys))
            return np.asarray(lookup_table[queries - min_id])
    return np.array(pc.index_in(ids, distinct).fill_null(-1), np.int64)


@dataclass(frozen=True)
class IdIndex:
    """Maps the ids of a node set or of `global` to row indices."""

    rows: Rows
    description: str
    """Used in error messages, such as "node in nodes.csv"."""

    @cached_property
    def unique_ids(self) -> pa.Array:
        return self.rows.ids if self.rows.graph is None else sort_unique_ids(self.rows.ids)

    @property
    def has_graph_local_ids(self) -> bool:
        """Whether ids are unique only within a graph."""
        return len(self.unique_ids) < self.rows.count

    def lookup_rows(
        self, table: Table, column: str, graph: Indices | None
    ) -> tuple[pa.Array, Indices]:
        """Return the ids in `column` and the row index of each."""
        ids = read_ids(table, column)
        indices = find_id_indices(self.unique_ids, ids)
        if self.rows.graph is not None:
            id_ranks = find_id_indices(self.unique_ids, self.rows.ids)
            if not self.has_graph_local_ids:
                indices = np.append(np.argsort(id_ranks), -1)[indices]
            elif graph is None:
                raise table.make_missing_column_error("graph", "to identify the graph of each id")
            else:
                keys, queries = (
                    self.rows.graph * len(id_ranks) + id_ranks,
                    graph * len(id_ranks) + indices,
                )
                positions = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
                indices = np.where((keys[positions] == queries) & (indices >= 0), positions, -1)
        if (indices < 0).any():
            row, missing_count = int((indices < 0).argmax()), int((indices < 0).sum())
            candidates = self.unique_ids[:_SUGGESTION_CANDIDATES].to_pylist()
            help = (
                suggest_similar_name(str(ids[row]), candidates)
                if self.unique_ids.type == pa.string()
                else None
            )
            count_suffix = (
                f" ({missing_count} rows have an unknown id)" if missing_count > 1 else ""
            )
            raise table.make_cell_error(
                row, column, f"`{ids[row]}` is not a {self.description}{count_suffix}", help
            )
        return ids, indices
