"""Builds and caches the CSR adjacency of declared and derived edge sets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from gnnspec.compiler.ir.node import Node
from gnnspec.data import Dataset, disk
from gnnspec.data.cache import get_or_compute_array
from gnnspec.data.dataset import Array, DataError, Indices, Mask
from gnnspec.data.ordering import mark_run_starts
from gnnspec.data.sampling.adjacency import (
    Adjacency,
    compute_group_offsets,
    compute_offsets,
    sort_values_by_group,
    split_items_by_cost,
)

_MAX_NODES = 2**31 - 1

EdgeChunk = tuple[Indices, Indices, Array, Indices, Array]
"""Destination nodes, then per edge: the index into them, the source, attribute row and time."""


class Graph:
    def __init__(self, dataset: Dataset, visible_masks: Mapping[str, Mask] | None = None) -> None:
        """`visible` maps edge set names to masks; rows where the mask is false are excluded."""
        self.dataset = dataset
        self._visible = visible_masks or {}
        self._adjacency_cache: dict[tuple[Node, bool], Adjacency] = {}
        for name, nodes in dataset.nodes.items():
            if nodes.count > _MAX_NODES:
                raise DataError(f"`{name}` has {nodes.count:,} nodes; the limit is {_MAX_NODES:,}")

    def get_adjacency(self, edges: Node, transposed: bool = False) -> Adjacency:
        """Return the adjacency of `edges`, or of the reversed edges if `transposed`."""
        if edges.op == "reverse":
            return self.get_adjacency(edges.args[0], not transposed)
        if (edges, transposed) not in self._adjacency_cache:
            self._adjacency_cache[edges, transposed] = self._build_adjacency(edges, transposed)
        return self._adjacency_cache[edges, transposed]

    def _build_adjacency(self, edges: Node, transposed: bool) -> Adjacency:
        if edges.op == "edges":
            return self._build_declared_adjacency(edges, transposed)
        if edges.op == "self_loops":
            inner = self.get_adjacency(edges.args[0], transposed)
            return replace(inner, adds_loops=True, find_rows=lambda: inner.rows)
        if transposed:
            return self.get_adjacency(edges).build_transpose()
        first = self.get_adjacency(edges.args[0])
        if edges.op == "compose":
            second = self.get_adjacency(edges.args[1])
            chunks = _iter_composed_chunks(first, second)
        else:
            assert edges.op == "undirected", edges.op
            second = self.get_adjacency(edges.args[0], transposed=True)
            chunks = _iter_undirected_chunks(first, second)
        is_timed = bool(first.find_times or second.find_times)
        return _deduplicate_edges(chunks, first.source_count, is_timed)

    def _build_declared_adjacency(self, node: Node, transposed: bool) -> Adjacency:
        name = node.attrs.name
        edges, visible_mask = self.dataset.edges[name], self._visible.get(name)
        if transposed and (reverse_edge_index := edges.reverse_edge_index) is not None:
            forward = self.get_adjacency(node)
            rows = (
                reverse_edge_index[forward.rows[row_slice]]
                for row_slice in disk.iterate_slices(len(forward.sources))
            )
            return replace(forward, find_rows=lambda: disk.concatenate_chunks(rows))
        sources, targets = edges.index[::-1] if transposed else edges.index
        counts = [self.dataset.nodes[endpoint].count for endpoint in (edges.source, edges.target)]
        source_count, target_count = counts[::-1] if transposed else counts

        def iter_chunks(values: Array | None) -> Iterator[Array]:
            for row_slice in disk.iterate_slices(edges.count):
                chunk = (
                    np.arange(row_slice.start, row_slice.stop)
                    if values is None
                    else values[row_slice]
                )
                yield chunk if visible_mask is None else chunk[visible_mask[row_slice]]

        def get_cached_array(array_name: str, build_array: Callable[[], Array]) -> Array:
            key = f"{array_name} by {'source' if transposed else 'destination'}"
            return (
                get_or_compute_array(edges, key, build_array)
                if visible_mask is None
                else build_array()
            )

        def sort_values_by_target(array_name: str, values: Array | None, dtype: DTypeLike) -> Array:
            chunks = zip(iter_chunks(targets), iter_chunks(values), strict=True)
            return get_cached_array(
                array_name, lambda: sort_values_by_group(chunks, offsets, dtype)
            )

        def find_times() -> Array:
            times = (
                self.dataset.compute_visibility_times(name, rows) for rows in iter_chunks(None)
            )
            return sort_values_by_group(
                zip(iter_chunks(targets), times, strict=True), offsets, np.float64
            )

        offsets = get_cached_array(
            "offsets", lambda: compute_group_offsets(iter_chunks(targets), target_count)
        )
        adjacency = Adjacency(
            offsets,
            sort_values_by_target("sources", sources, np.int32),
            source_count,
            lambda: sort_values_by_target("rows", None, np.int64),
            find_times if self.dataset.is_time_dependent(name) else None,
        )
        # Edges are sorted by edge time, but an edge is visible only once both endpoints are
        # visible.
        has_timed_endpoint = not {edges.source, edges.target}.isdisjoint(self.dataset.timed_sets)
        return (
            adjacency.sort_edges_by_time()
            if has_timed_endpoint or name in self.dataset.unsorted_sets
            else adjacency
        )


def _iter_undirected_chunks(forward: Adjacency, backward: Adjacency) -> Iterator[EdgeChunk]:
    all_nodes = np.arange(forward.count)
    costs = forward.compute_degrees(all_nodes) + backward.compute_degrees(all_nodes) + 1
    for nodes in split_items_by_cost(all_nodes, costs, disk.CHUNK_ROWS):
        forward_edges, backward_edges = (
            forward.get_incoming_edges(nodes),
            backward.get_incoming_edges(nodes),
        )
        yield (
            nodes,
            np.concatenate([forward_edges.targets, backward_edges.targets]),
            np.concatenate([forward_edges.sources, backward_edges.sources]),
            np.concatenate(
                [forward.get_edge_rows(forward_edges), backward.get_edge_rows(backward_edges)]
            ),
            np.concatenate(
                [
                    forward.get_edge_times(nodes, forward_edges),
                    backward.get_edge_times(nodes, backward_edges),
                ]
            ),
        )


def _iter_composed_chunks(first: Adjacency, second: Adjacency) -> Iterator[EdgeChunk]:
    for chunk, last_hop in second.iter_edge_chunks():
        path_offsets = compute_offsets(first.compute_total_degrees(last_hop.sources))[
            last_hop.offsets
        ]
        for nodes in split_items_by_cost(chunk, np.diff(path_offsets) + 1, disk.CHUNK_ROWS):
            second_edges = second.get_incoming_edges(nodes)
            first_edges = first.get_incoming_edges(second_edges.sources)
            yield (
                nodes,
                second_edges.targets[first_edges.targets],
                first_edges.sources,
                np.zeros_like(first_edges.targets),
                np.maximum(
                    first.get_edge_times(second_edges.sources, first_edges),
                    second.get_edge_times(nodes, second_edges)[first_edges.targets],
                ),
            )


def _deduplicate_edges(chunks: Iterable[EdgeChunk], source_count: int, is_timed: bool) -> Adjacency:
    """Deduplicate (source, destination) pairs, keeping the first row and the earliest time."""
    degrees = []
    all_sources, all_rows, all_times = (disk.ArrayBuilder() for _ in range(3))
    for nodes, targets, sources, rows, times in chunks:
        keys = targets * source_count + sources
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(mark_run_starts(keys[order]))
        degrees.append(np.bincount(targets[order[starts]], minlength=len(nodes)))
        all_sources.append_chunk(sources[order[starts]].astype(np.int32))
        all_rows.append_chunk(rows[order[starts]])
        if is_timed:
            all_times.append_chunk(np.minimum.reduceat(times[order], starts))
    offsets, edge_rows = compute_offsets(np.concatenate(degrees)), all_rows.build_array()
    find_times = all_times.build_array if is_timed else None
    return Adjacency(
        offsets, all_sources.build_array(), source_count, lambda: edge_rows, find_times
    ).sort_edges_by_time()
