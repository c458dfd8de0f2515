"""CSR adjacency indexed by destination node, with uniform neighbor sampling."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from gnnspec.data import disk
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.sampling import loops

_UNLIMITED_FANOUT = 2**31 - 1
_EMPTY_INDICES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class SampledEdges:
    """Sampled incoming edges of a list of destination nodes, in CSR order."""

    offsets: Indices
    targets: Indices
    """Indices into the list of destination nodes."""
    sources: Indices
    """Source node IDs in the full graph."""
    positions: Indices
    """Indices into `Adjacency.sources`; -1 for an added self-loop."""
    weights: Array | None = None
    scales: Array | None = None
    """Per destination, degree / sample size. Used when `weights` is None."""

    def filter_edges(self, mask: Mask, weights: Array | None = None) -> "SampledEdges":
        targets = self.targets[mask]
        offsets = compute_offsets(np.bincount(targets, minlength=len(self.offsets) - 1))
        return SampledEdges(offsets, targets, self.sources[mask], self.positions[mask], weights)

    def sort_edges(self, keys: Array) -> "SampledEdges":
        """Sort the edges of each destination by `keys`."""
        order = np.lexsort((keys, self.targets))
        weights = None if self.weights is None else self.weights[order]
        return replace(
            self, sources=self.sources[order], positions=self.positions[order], weights=weights
        )

    def add_self_loops(self, nodes: Indices, lacks_loop: Mask) -> "SampledEdges":
        """Append a self-loop of weight 1 to the edges of each node where `lacks_loop` is true."""
        rows = np.flatnonzero(lacks_loop)
        insert_indices, weights = self.offsets[rows + 1], self.weights
        if weights is None and self.scales is not None:
            weights = self.scales.take(self.targets)
        return SampledEdges(
            self.offsets + compute_offsets(lacks_loop),
            np.insert(self.targets, insert_indices, rows),
            np.insert(self.sources, insert_indices, nodes[rows]),
            np.insert(self.positions, insert_indices, -1),
            None if weights is None else np.insert(weights, insert_indices, 1),
        )


@dataclass(frozen=True, eq=False)
class Adjacency:
    """CSR by destination. Time cutoffs require each node's edges to be sorted by `times`."""

    offsets: Indices
    sources: Array
    source_count: int
    find_rows: Callable[[], Indices] | None = None
    find_times: Callable[[], Array] | None = None
    adds_loops: bool = False
    """Whether nodes without a stored self-loop get an implicit one."""
    original_positions: Indices | None = None
    """Each edge's position before `sort_edges_by_time`, which is the order that `lstm` reads."""

    def __post_init__(self) -> None:
        # Read-only like memory-mapped arrays, so one numba specialization handles both.
        self.offsets.flags.writeable = self.sources.flags.writeable = False

    @classmethod
    def from_edge_index(cls, index: Indices, source_count: int, target_count: int) -> "Adjacency":
        offsets = compute_group_offsets([index[1]], target_count)
        rows = sort_values_by_group([(index[1], np.arange(index.shape[1]))], offsets, np.int64)
        return cls(offsets, index[0, rows].astype(np.int32), source_count, lambda: rows)

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def rows(self) -> Indices:
        """Each edge's row in the declared edge set that stores its attributes."""
        assert self.find_rows is not None
        return self.find_rows()

    @cached_property
    def times(self) -> Array | None:
        """The time from which each edge is visible, or None if every edge is always visible."""
        return self.find_times() if self.find_times else None

    def get_edge_times(self, nodes: Indices, sampled_edges: SampledEdges) -> Array:
        times = np.full(len(sampled_edges.positions), -np.inf)
        if self.times is not None:
            # An added self-loop replaces a stored self-loop while the stored one is hidden.
            is_timed = (sampled_edges.sources != nodes[sampled_edges.targets]) | (
                not self.adds_loops
            )
            times[is_timed] = self.times[sampled_edges.positions[is_timed]]
        return times

    def sort_edges_by_time(self) -> "Adjacency":
        """Return an adjacency in which each node's edges are stably sorted by `times`."""
        if (times := self.times) is None:
            return self
        is_descending = np.append(False, np.append(times[1:] < times[:-1], False))
        is_descending[self.offsets] = False
        if not is_descending.any():
            return self
        order = disk.concatenate_chunks(
            edges.sort_edges(times[edges.positions]).positions
            for _, edges in self.iter_edge_chunks()
        )

        def reorder_values(values: Array) -> Array:
            return disk.concatenate_chunks(
                values[order[s]] for s in disk.iterate_slices(len(order))
            )

        sorted_times = reorder_values(times)
        return replace(
            self,
            sources=reorder_values(self.sources),
            find_rows=lambda: reorder_values(self.rows),
            find_times=lambda: sorted_times,
            original_positions=order,
        )

    def get_edge_rows(self, sampled_edges: SampledEdges) -> Indices:
        """Return the attribute row of each sampled edge; -1 for an added self-loop."""
        if not len(self.sources):
            return sampled_edges.positions
        return np.where(sampled_edges.positions < 0, -1, self.rows[sampled_edges.positions])

    def compute_degrees(self, nodes: Indices, before: Array | None = None) -> Indices:
        """Return in-degrees without added self-loops, counting only edges with time < `before`."""
        degrees = np.empty(len(nodes), np.int64)
        if before is None or self.times is None:
            loops.compute_degrees(nodes, self.offsets, degrees)
        else:
            loops.compute_degrees_before(nodes, before, self.offsets, self.times, degrees)
        return degrees

    def lacks_self_loop(self, nodes: Indices, degrees: Indices) -> Mask:
        return np.asarray(self._first_loop_indices.take(nodes) >= degrees)

    def compute_total_degrees(self, nodes: Indices, before: Array | None = None) -> Indices:
        degrees = self.compute_degrees(nodes, before)
        return degrees + self.lacks_self_loop(nodes, degrees) if self.adds_loops else degrees

    def sample_edges(
        self, nodes: Indices, degrees: Indices, fanout: int | None = None, seed: int = 0
    ) -> SampledEdges:
        """Uniformly sample up to `fanout` (None: all) of each node's first `degrees` edges."""
        offsets, scales = np.empty(len(nodes) + 1, np.int64), np.empty(len(nodes), np.float32)
        edge_count = loops.compute_sample_offsets(
            degrees, fanout or _UNLIMITED_FANOUT, offsets, scales
        )
        edges = np.empty((3, edge_count + loops.EDGE_PADDING), np.int64)
        outputs = offsets, edges[0], edges[1], edges[2]
        loops.sample_neighbors(nodes, degrees, (self.offsets, self.sources), seed, outputs)
        targets, sources, positions = edges[:, :edge_count]
        return SampledEdges(offsets, targets, sources, positions, scales=scales)

    def take_latest_edges(self, nodes: Indices, degrees: Indices, fanout: int) -> SampledEdges:
        """Take the last `fanout` of each node's first `degrees` edges."""
        counts = np.minimum(degrees, fanout)
        offsets, targets = compute_offsets(counts), np.arange(len(nodes)).repeat(counts)
        positions = np.arange(len(targets)) + (self.offsets[nodes] + degrees - offsets[1:])[targets]
        scales = (degrees / np.maximum(counts, 1)).astype(np.float32)
        sources = self.sources[positions].astype(np.int64)
        return SampledEdges(offsets, targets, sources, positions, scales=scales)

    def get_incoming_edges(self, nodes: Indices) -> SampledEdges:
        """Return all incoming edges of `nodes`, including added self-loops."""
        degrees = self.compute_degrees(nodes)
        sampled_edges = self.sample_edges(nodes, degrees)
        return (
            sampled_edges.add_self_loops(nodes, self.lacks_self_loop(nodes, degrees))
            if self.adds_loops
            else sampled_edges
        )

    def iter_edge_chunks(
        self, nodes: Indices | None = None
    ) -> Iterator[tuple[Indices, SampledEdges]]:
        """Yield the incoming edges of `nodes` (default: all nodes) in bounded-size chunks."""
        nodes = np.arange(self.count) if nodes is None else nodes
        for chunk in split_items_by_cost(nodes, self.compute_degrees(nodes) + 1, disk.CHUNK_ROWS):
            yield chunk, self.get_incoming_edges(chunk)

    def build_transpose(self) -> "Adjacency":
        def sort_values_by_source(
            get_values: Callable[[Indices, SampledEdges], Array], dtype: DTypeLike
        ) -> Array:
            chunks = (
                (sampled_edges.sources, get_values(nodes, sampled_edges))
                for nodes, sampled_edges in self.iter_edge_chunks()
            )
            return sort_values_by_group(chunks, offsets, dtype)

        offsets = compute_group_offsets(
            (sampled_edges.sources for _, sampled_edges in self.iter_edge_chunks()),
            self.source_count,
        )
        return Adjacency(
            offsets,
            sort_values_by_source(
                lambda nodes, sampled_edges: nodes[sampled_edges.targets], np.int32
            ),
            self.count,
            lambda: sort_values_by_source(
                lambda _, sampled_edges: self.get_edge_rows(sampled_edges), np.int64
            ),
            self.find_times and (lambda: sort_values_by_source(self.get_edge_times, np.float64)),
        ).sort_edges_by_time()

    @cached_property
    def _first_loop_indices(self) -> Indices:
        """Per node, the index of its first self-loop among its edges, or its degree if none."""
        indices = np.diff(self.offsets)
        for nodes, sampled_edges in replace(self, adds_loops=False).iter_edge_chunks():
            loop_indices = np.flatnonzero(sampled_edges.sources == nodes[sampled_edges.targets])
            loop_targets = sampled_edges.targets[loop_indices]
            np.minimum.at(
                indices, nodes[loop_targets], loop_indices - sampled_edges.offsets[loop_targets]
            )
        return indices


def compute_offsets(sizes: Array) -> Indices:
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals


def split_items_by_cost(items: Indices, costs: Array, budget: int) -> list[Indices]:
    """Split `items` into contiguous chunks that cost at most `budget` plus one item's cost."""
    chunk_ids = np.cumsum(costs) // budget
    return np.split(items, np.flatnonzero(np.diff(chunk_ids)) + 1)


def compute_group_offsets(chunks: Iterable[Array], group_count: int) -> Indices:
    sizes = np.zeros(group_count, np.int64)
    for groups in chunks:
        np.add.at(sizes, groups, 1)
    return compute_offsets(sizes)


def sort_values_by_group(
    chunks: Iterable[tuple[Array, Array]], offsets: Indices, dtype: DTypeLike
) -> Array:
    """Stable counting sort of `(group IDs, values)` chunks by group ID."""
    values, cursors = disk.allocate_zeros((int(offsets[-1]),), dtype), offsets[:-1].copy()
    for groups, chunk in chunks:
        indices = np.empty(len(groups), np.int64)
        loops.assign_sorted_indices(np.array(groups, np.int64), cursors, indices)
        values[indices] = chunk
    return values


def index_unique_keys(
    keys: Indices, limit: int, existing_keys: Indices = _EMPTY_INDICES
) -> tuple[Indices, Indices]:
    """Return the unique keys and the index of each of `keys` among them.

    `existing_keys` come first, then new keys in order of first occurrence. All keys must be less
    than `limit`.
    """
    max_count = len(existing_keys) + len(keys)
    table_size = 1 << (2 * max_count).bit_length()
    is_direct = limit <= 2 * table_size
    unique_keys, indices = (
        np.empty(min(max_count, limit + 1), np.int64),
        np.empty(max_count, np.int64),
    )
    table = np.zeros(limit if is_direct else table_size, np.int32)
    count = loops.assign_key_indices(existing_keys, table, is_direct, unique_keys, 0, indices)
    return unique_keys[
        : loops.assign_key_indices(keys, table, is_direct, unique_keys, count, indices)
    ], indices[: len(keys)]
