"""The in-memory graph: one `Rows` per set, in a canonical order independent of file order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gnnspec.core.schema import GLOBAL
from gnnspec.errors import GnnspecError
from gnnspec.runtime.binding import Binding

Array = NDArray[Any]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

SPLITS = ("train", "val", "test")
"""`Rows.split` holds indices into this tuple, and -1 for a row in no split."""
MAX_TIME = float(np.finfo(np.float64).max)
"""Replaces a missing event time, so that the row is visible only to labels without a time."""


class DataError(GnnspecError):
    """Invalid input data. The message names the file, the row and the column."""


@dataclass(frozen=True)
class Categories:
    """A dictionary-encoded `class` column, before a vocabulary is applied."""

    codes: Indices
    """Indices into `names`, and -1 for an empty cell."""
    names: tuple[str, ...]
    """Sorted numerically if all are integers, and lexicographically otherwise."""

    def __getitem__(self, rows: Array | slice) -> "Categories":
        return Categories(self.codes[rows], self.names)


Column = Array | Categories
"""Numeric columns are `[rows, *shape]` or `[rows, steps, *shape]`, in a compact dtype.

NaN marks a missing value.
"""


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The rows of one set. Nodes are sorted by graph and then by id; graphs by id."""

    count: int
    keys: Mapping[str, pa.Array]
    """The key columns (`id`, or `src` and `dst`), in input order."""
    original_order: Indices
    """Maps each input row to its canonical row index, or -1 if the row was rejected."""
    ids: pa.Array = None
    """Node or graph ids in canonical order: int64 if all are canonical integers, else text."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """Keyed by attribute name."""
    graph: Indices | None = None
    """Graph index of each row, ascending. None for `global` and for single-graph data."""
    split: NDArray[np.int8] | None = None
    time: NDArray[np.float64] | None = None
    """The event time: numbers unchanged, and dates as Unix time in seconds."""

    def take_rows(self, rows: Array) -> Self:
        """Gather the values at `rows`. The caller must remap the fields that hold row indices."""
        return replace(
            self,
            count=len(rows),
            ids=None if self.ids is None else self.ids.take(rows),
            columns={name: column[rows] for name, column in self.columns.items()},
            graph=None if self.graph is None else self.graph[rows],
            split=None if self.split is None else self.split[rows],
            time=None if self.time is None else self.time[rows],
        )

    def get_valid_mask(self, attribute: str) -> Mask:
        """Return the mask of rows with a value. A vector needs one non-missing element."""
        column = self.columns[attribute]
        if isinstance(column, Categories):
            return column.codes >= 0
        return np.asarray(~np.isnan(column).all(axis=tuple(range(1, column.ndim))))


@dataclass(frozen=True, kw_only=True)
class Edges(Rows):
    """An edge set, sorted by graph, time, source and destination."""

    source: str
    target: str
    index: Indices
    """`[2, count]`. An undirected edge has one row per direction; a self-loop has one row."""
    reverse_edge_index: Indices | None = None
    """In an undirected set, the row of each edge's reverse. A self-loop maps to itself."""

    def filter_rows(self, mask: Mask) -> "Edges":
        """Select the rows in `mask`, which must be equal for an edge and its reverse."""
        rows = np.flatnonzero(mask)
        new_indices = np.append(np.where(mask, np.cumsum(mask) - 1, -1), -1)
        return replace(
            self.take_rows(rows),
            original_order=new_indices[self.original_order],
            index=self.index.take(rows, axis=1),
            reverse_edge_index=None
            if self.reverse_edge_index is None
            else new_indices[self.reverse_edge_index[rows]],
        )


@dataclass(frozen=True, kw_only=True)
class Dataset:
    nodes: Mapping[str, Rows]
    edges: Mapping[str, Edges]
    graphs: Rows
    """The set `global`. It has one row if the data is one graph."""
    steps: pa.Array | None = None
    """The time of each step of the time-series attributes, ascending."""
    smiles: tuple[str, ...] | None = None
    """One SMILES string per graph, if the data is a table of molecules."""
    notes: tuple[str, ...] = ()
    """Warnings for the user, such as the rows that RDKit rejected."""
    files: tuple[str, ...] = ()
    """Names of the input files."""
    binding: Binding | None = None
    """The schema and format decisions that were inferred or applied while reading the files."""
    time_columns: dict[str, str] = field(default_factory=dict)
    """The column that each set's `Rows.time` was read from."""
    timed_sets: tuple[str, ...] = ()
    """The sets whose rows are hidden from labels with an earlier time."""
    unsorted_sets: tuple[str, ...] = ()
    """The sets that are no longer in time order, because some of their times were delayed."""

    @property
    def is_causal(self) -> bool:
        return bool(self.timed_sets)

    @property
    def sets(self) -> dict[str, Rows]:
        return {**self.nodes, **self.edges, GLOBAL: self.graphs}

    def get_column(self, tensor: str) -> Column:
        """Return the column for the tensor name `SET.attribute`."""
        name, attribute = tensor.split(".", 1)
        return self.sets[name].columns[attribute]

    def filter_edges(self, name: str, mask: Mask) -> "Dataset":
        """Filter the edge set `name` by `mask`, to remove the held-out edges of a link split."""
        return replace(self, edges={**self.edges, name: self.edges[name].filter_rows(mask)})

    def get_node_times(self, name: str) -> Array | None:
        """Return the times that hide the rows of node set `name`, or None if none is hidden."""
        return self.nodes[name].time if name in self.timed_sets else None

    def is_time_dependent(self, name: str) -> bool:
        """Whether set `name` is timed, or is an edge set with a timed endpoint."""
        edges = self.edges.get(name)
        names = (name, edges.source, edges.target) if edges else (name,)
        return name != GLOBAL and any(other in self.timed_sets for other in names)

    def compute_visibility_times(self, name: str, rows: Indices | slice = slice(None)) -> Array:
        """Return the time from which each of `rows` is visible, which may be -inf.

        An edge is hidden until both of its endpoints are visible. A missing time is `MAX_TIME`.
        """
        row_set = self.sets[name]
        count = len(range(row_set.count)[rows] if isinstance(rows, slice) else rows)
        times = np.full(count, -np.inf)
        if name != GLOBAL and name in self.timed_sets and row_set.time is not None:
            times = np.maximum(times, row_set.time[rows])
        if isinstance(row_set, Edges):
            for endpoint, index in zip(
                (row_set.source, row_set.target), row_set.index, strict=True
            ):
                if (node_times := self.get_node_times(endpoint)) is not None:
                    times = np.maximum(times, node_times[index[rows]])
        return np.asarray(np.fmin(times, MAX_TIME))

    def compute_training_cutoff(self, split_masks: Mapping[str, Mask]) -> float:
        """Return the time of the latest training label, or inf if training has no time cutoff."""
        label_times = [
            np.inf if (times := self.sets[name].time) is None else times[mask].max(initial=-np.inf)
            for name, mask in split_masks.items()
            if name != GLOBAL or name in self.timed_sets
        ]
        return float(max(label_times, default=np.inf))

    def get_training_masks(self, split_masks: Mapping[str, Mask]) -> dict[str, Mask]:
        """Extend `split_masks`, the training masks of the split sets, to every set.

        If graphs were split, other rows inherit their graph's mask. Otherwise all are selected.
        Rows that are later than every training label are excluded.
        """
        masks = dict(split_masks)
        for name, rows in self.sets.items():
            if name not in split_masks:
                inherits_mask = GLOBAL in split_masks and rows.graph is not None
                masks[name] = (
                    split_masks[GLOBAL][rows.graph] if inherits_mask else np.ones(rows.count, bool)
                )
                if self.is_time_dependent(name):
                    masks[name] &= self.compute_visibility_times(name) <= self._get_cutoffs(
                        rows, split_masks
                    )
        return masks

    def _get_cutoffs(self, rows: Rows, split_masks: Mapping[str, Mask]) -> Array | float:
        if set(split_masks) == {GLOBAL} and self.graphs.time is not None and rows.graph is not None:
            return self.graphs.time[rows.graph]
        return self.compute_training_cutoff(split_masks)
