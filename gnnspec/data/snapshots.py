"""Snapshots: graphs filtered by a time cutoff, collated as the disjoint graphs of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from gnnspec.compiler.passes.sampling.causality import NOT_CAUSAL
from gnnspec.compiler.passes.sampling.restrictions import CANNOT_SAMPLE
from gnnspec.core.diagnostics import SpecError, make_spec_error
from gnnspec.core.schema import AGE, GLOBAL, RECENCY
from gnnspec.data.dataset import Array, Dataset, Indices, Mask
from gnnspec.data.ordering import compute_dense_ranks, pack_keys
from gnnspec.data.tensors import Batch, Tensors
from gnnspec.runtime.interface import Interface

MAX_SNAPSHOT_FACTOR = 64
"""Limit on the rows of all snapshots in an epoch, as a multiple of the dataset's rows."""
MIN_SNAPSHOT_ROW_LIMIT = 1 << 22
"""Snapshots with at most this many rows in total are always accepted."""
_MAX_BATCH_ROWS = 1 << 19


def get_label_times(dataset: Dataset, name: str, rows: Indices) -> Array:
    """Return the inclusive time cutoff of each of `rows`, which is inf if it has no time."""
    times = dataset.sets[name].time if dataset.is_causal else None
    return np.full(len(rows), np.inf) if times is None else times[rows]


def get_graph_indices(dataset: Dataset, name: str, rows: Indices) -> Indices:
    graph = dataset.sets[name].graph
    return rows if name == GLOBAL else np.zeros_like(rows) if graph is None else graph[rows]


@dataclass(frozen=True)
class SnapshotBatch(Batch):
    cutoffs: Mapping[str, Array]
    """For each set, the time of each row's snapshot."""

    def get_current_mask(self, dataset: Dataset, name: str) -> Mask:
        """Return the mask of the rows of set `name` whose snapshot is taken at their own time."""
        return np.asarray(get_label_times(dataset, name, self.rows[name]) == self.cutoffs[name])


@dataclass(frozen=True)
class Snapshots:
    graphs: Indices
    times: Array

    @classmethod
    def from_rows(cls, dataset: Dataset, rows_by_set: Mapping[str, Indices]) -> Self:
        """Create one snapshot for each distinct graph and time among the rows."""
        keys = [
            np.stack([get_graph_indices(dataset, name, rows), get_label_times(dataset, name, rows)])
            for name, rows in rows_by_set.items()
        ]
        graphs, times = np.unique(np.hstack(keys), axis=1)
        return cls(graphs.astype(np.int64), times)

    @classmethod
    def from_set(cls, dataset: Dataset, name: str) -> Self:
        return cls.from_rows(dataset, {name: np.arange(dataset.sets[name].count)})

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, index: Indices) -> "Snapshots":
        return Snapshots(self.graphs[index], self.times[index])

    def count_rows(self, tensors: Tensors) -> Indices:
        """Return the node and edge count of each snapshot's graph, including hidden rows."""
        counts = (np.diff(offsets)[self.graphs] for offsets in tensors.graph_offsets.values())
        return sum(counts, np.ones(len(self), np.int64))

    def choose_batch_size(self, tensors: Tensors) -> int:
        return max(1, _MAX_BATCH_ROWS // int(self.count_rows(tensors).max(initial=1)))

    def build_batch(self, tensors: Tensors, interface: Interface) -> SnapshotBatch:
        batch, cutoffs = tensors.build_batch(self.graphs), {GLOBAL: self.times}
        rows, feed, masks = dict(batch.rows), dict(batch.feed), {}
        for name, offsets in tensors.graph_offsets.items():
            times = self.times.repeat(np.diff(offsets)[self.graphs])
            masks[name] = tensors.dataset.compute_visibility_times(name, rows[name]) <= times
            rows[name], cutoffs[name] = rows[name][masks[name]], times[masks[name]]
        for input_spec in interface.inputs:
            name, mask = input_spec.name, masks.get(input_spec.set)
            if mask is None or name not in feed:
                continue
            if input_spec.role == "index":
                endpoints = zip(input_spec.ends, feed[name][:, mask], strict=True)
                feed[name] = np.stack([masks[nodes].cumsum()[ids] - 1 for nodes, ids in endpoints])
            elif name == f"{input_spec.set}.{AGE}":
                feed[name] = tensors.gather_attribute(
                    name, rows[input_spec.set], cutoffs[input_spec.set]
                )
            elif name == f"{input_spec.set}.{RECENCY}":
                hidden_counts = self._count_hidden_edges(tensors, batch, input_spec.set, mask)
                feed[name] = (feed[name] - hidden_counts[:, None])[mask]
            else:
                feed[name] = (
                    np.array(mask.sum()) if input_spec.role == "count" else feed[name][mask]
                )
        return SnapshotBatch(feed, rows, cutoffs)

    def _count_hidden_edges(self, tensors: Tensors, batch: Batch, name: str, mask: Mask) -> Array:
        """For each edge of `batch`, count the edges into its destination that `mask` hides."""
        snapshots = np.arange(len(self)).repeat(np.diff(tensors.graph_offsets[name])[self.graphs])
        targets = tensors.dataset.edges[name].index[1, batch.rows[name]]
        groups = compute_dense_ranks(pack_keys(snapshots, targets))
        return np.bincount(groups, ~mask)[groups].astype(np.float32)


def check_snapshot_cost(
    tensors: Tensors, snapshots: Snapshots, cause: SpecError, limit_factor: int = 1
) -> None:
    """`cause` is the reason that the model cannot run on receptive fields instead."""
    dataset_rows = sum(rows.count for rows in tensors.dataset.sets.values())
    limit = max(MAX_SNAPSHOT_FACTOR * dataset_rows, MIN_SNAPSHOT_ROW_LIMIT) * limit_factor
    if (row_count := int(snapshots.count_rows(tensors).sum())) > limit:
        [diagnostic] = cause.diagnostics
        reason = diagnostic.message.removeprefix(f"{CANNOT_SAMPLE}: ").removeprefix(
            f"{NOT_CAUSAL}: "
        )
        raise make_spec_error(
            "not-causal",
            f"{NOT_CAUSAL}: {reason}",
            diagnostic.span,
            help=f"the model would run once for each of {len(snapshots):,} label times, on "
            f"{row_count:,} rows (the limit is {limit:,}). Remove this operation, use coarser "
            "label times, or set `causal = false` to allow future rows as inputs",
        )
