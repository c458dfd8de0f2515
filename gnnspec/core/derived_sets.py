"""Integer array algorithms for derived sets, shared by both backends.

PyTorch runs these functions on tensors. The ONNX backend runs them on symbolic tensors that emit
nodes.
"""

from typing import Any, Protocol

from gnnspec.core import limits

Array = Any
"""A vector, or a scalar count, with Python's operators and `array[positions]`."""


class Arrays(Protocol):
    def arange(self, count: Array) -> Array: ...
    def numel(self, x: Array) -> Array: ...
    def concat(self, first: Array, second: Array) -> Array: ...
    def argsort(self, x: Array) -> Array:
        """Ascending and stable."""

    def nonzero(self, mask: Array) -> Array: ...
    def cumsum(self, x: Array) -> Array: ...
    def sum(self, x: Array) -> Array: ...
    def bincount(self, x: Array, count: Array) -> Array: ...
    def scatter(self, positions: Array, values: Array) -> Array:
        """Return `result` with `result[positions] = values`. `positions` is a permutation."""


def find_nodes_without_loops(xp: Arrays, src: Array, dst: Array, node_count: Array) -> Array:
    return xp.nonzero(xp.bincount(src[xp.nonzero(src == dst)], node_count) == 0)


def find_run_starts(xp: Arrays, sorted_values: Array) -> Array:
    """The start index of each run of equal values in `sorted_values`."""
    previous_values = xp.concat(sorted_values[:1] - 1, sorted_values[:-1])
    return xp.nonzero(sorted_values != previous_values)


def _find_unique_edges(xp: Arrays, src: Array, dst: Array, source_count: Array) -> Array:
    keys = dst * source_count + src
    order = xp.argsort(keys)
    return order[find_run_starts(xp, keys[order])]


def build_undirected_edges(
    xp: Arrays, src: Array, dst: Array, node_count: Array
) -> tuple[Array, Array, Array]:
    """Return `src`, `dst` and the origin edge of each undirected row, sorted by destination."""
    all_src, all_dst = xp.concat(src, dst), xp.concat(dst, src)
    selected_indices = _find_unique_edges(xp, all_src, all_dst, node_count)
    edges = xp.arange(xp.numel(src))
    return (
        all_src[selected_indices],
        all_dst[selected_indices],
        xp.concat(edges, edges)[selected_indices],
    )


def repeat_indices(xp: Arrays, counts: Array) -> tuple[Array, Array]:
    """Repeat each index `i` `counts[i]` times. Return `i` and the copy number of each element."""
    end_offsets, total = xp.cumsum(counts), xp.sum(counts)
    repeated_index = xp.cumsum(xp.bincount(end_offsets, total + 1))[:-1]
    return repeated_index, xp.arange(total) - (end_offsets - counts)[repeated_index]


def compose_edges(
    xp: Arrays,
    first: tuple[Array, Array],
    second: tuple[Array, Array],
    source_count: Array,
    intermediate_count: Array,
) -> tuple[Array, Array]:
    out_degree = xp.bincount(second[0], intermediate_count)
    edge, offset = repeat_indices(xp, out_degree[first[1]])
    start = (xp.cumsum(out_degree) - out_degree)[first[1]]
    src, dst = first[0][edge], second[1][xp.argsort(second[0])][start[edge] + offset]
    selected_indices = _find_unique_edges(xp, src, dst, source_count)
    return src[selected_indices], dst[selected_indices]


def build_complete_edges(xp: Arrays, graph: Array, graph_count: Array) -> tuple[Array, Array]:
    """Every ordered pair of nodes in one graph, sorted by destination and then by source."""
    sizes = xp.bincount(graph, graph_count)
    # Skip graphs above `COMPLETE_NODES`, so the size check fails before an out-of-memory error.
    nodes = xp.nonzero(-sizes[graph] >= -limits.MAX_COMPLETE_NODES)
    repeated_index, offset = repeat_indices(xp, sizes[graph[nodes]])
    dst = nodes[repeated_index]
    graph_start = (xp.cumsum(sizes) - sizes)[graph]
    return xp.argsort(graph)[graph_start[dst] + offset], dst


def find_reverse_edges(xp: Arrays, src: Array, dst: Array, node_count: Array) -> Array:
    """The index of each edge's reverse edge. Parallel edges are paired in input order."""
    return xp.scatter(xp.argsort(src * node_count + dst), xp.argsort(dst * node_count + src))


def renumber_rows(xp: Arrays, selected_indices: Array, parent_count: Array) -> Array:
    """Each parent row's index among `selected_indices`, or -1 if it is not selected."""
    is_selected = xp.bincount(selected_indices, parent_count)
    return xp.cumsum(is_selected) * is_selected - 1


def filter_edges(xp: Arrays, src: Array, dst: Array) -> tuple[Array, Array, Array]:
    """Return `src`, `dst` and the indices of the edges whose renumbered endpoints are both >= 0."""
    selected_indices = xp.nonzero((src >= 0) & (dst >= 0))
    return src[selected_indices], dst[selected_indices], selected_indices


def compute_segment_ranks(xp: Arrays, scores: Array, group: Array, group_count: Array) -> Array:
    descending_order = xp.argsort(-scores)
    order = descending_order[xp.argsort(group[descending_order])]
    sizes = xp.bincount(group, group_count)
    starts = xp.cumsum(sizes) - sizes
    return xp.scatter(order, xp.arange(xp.numel(group)) - starts[group[order]])
