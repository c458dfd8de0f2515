"""Lowers `radius` and `nearest`, so that the file computes its own edges."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gnnspec.compiler.backends.onnx.graph import (
    DOUBLE,
    FLOAT,
    INT,
    Scope,
    Tensor,
    emit_multi_output_op,
    emit_op,
)
from gnnspec.compiler.backends.onnx.guards import add_dependency, emit_assert
from gnnspec.compiler.backends.onnx.loops import (
    concat_sequence,
    create_sequence,
    emit_sequence_loop,
)
from gnnspec.compiler.backends.onnx.sets import EdgeSet, Index, OnnxArrays, RowSet
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.sets import SEARCH_OPS
from gnnspec.core import neighbor_search
from gnnspec.core.neighbor_search import Points

_BLOCK_PAIRS = 1 << 18
"""The number of distances that `nearest` computes per block."""
_MAX_BLOCK_SIZE = 256
_LARGEST_DISTANCE = 3.4e38


class OnnxFloatArrays(OnnxArrays):
    """The ONNX implementation of `neighbor_search.FloatArrays`."""

    def make_constant(self, values: Any, like: Tensor) -> Tensor:
        return like.scope.builder.create_constant(np.array(values)).cast(like.dtype)

    def to_double(self, x: Tensor) -> Tensor:
        return x.cast(DOUBLE)

    def floor(self, x: Tensor) -> Tensor:
        # Old runtimes have no float64 `Floor`.
        truncated_value = x.cast(INT)
        return truncated_value - (x < truncated_value.cast(x.dtype)).cast(INT)

    def sqrt(self, x: Tensor) -> Tensor:
        return emit_op("Sqrt", x)

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        lower, upper = (self.make_constant(bound, x) for bound in (-limit, limit))
        return emit_op("Min", emit_op("Max", x, lower), upper)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.gather_rows(rows)

    def narrow(self, x: Tensor, axis: int, index: int) -> Tensor:
        return emit_op("Slice", x, [index], [index + 1], [axis])

    def transpose(self, x: Tensor, rank: int) -> Tensor:
        return emit_op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])

    def concat_columns(self, columns: list[Tensor]) -> Tensor:
        return emit_op("Concat", *columns, axis=1)

    def require(self, x: Tensor, condition: Tensor, message: str) -> Tensor:
        return add_dependency(emit_assert(condition, message), x)

    def find_smallest_indices(self, x: Tensor, mask: Tensor, count: Tensor) -> Tensor:
        x = x.cast(FLOAT)
        x = emit_op("Where", x < _LARGEST_DISTANCE, emit_op("Relu", x), _LARGEST_DISTANCE)
        operands = [emit_op("Where", mask, x, float("inf")), count]
        return emit_multi_output_op("TopK", operands, [FLOAT, INT], largest=0, axis=1)[1]


class NeighborEdges(EdgeSet):
    def __init__(
        self,
        nodes: RowSet,
        src: Tensor,
        dst: Tensor,
        shift: Tensor | None = None,
        pair: Tensor | None = None,
    ) -> None:
        """The edges are sorted by `dst`.

        With `pair`, the opposite edges are thus sorted by `src`.
        """
        xp, src_order = nodes.xp, None if pair is None else self._find_reverse_edges
        super().__init__(
            Index(xp, lambda: src, nodes, src_order),
            Index(xp, lambda: dst, nodes, lambda: xp.arange(dst.size())),
        )
        self.shift = None if shift is None else shift.cast(FLOAT)
        self.pair = pair

    def find_pair_edges(self) -> Tensor:
        """The two edges of each pair, as a `[pairs, 2]` tensor."""
        assert self.pair is not None
        edges = self.xp.arange(self.count)
        # Both edges of a pair write to its row, and either write order is valid.
        last_edges = emit_op("ScatterElements", edges, self.pair, edges)
        slots = self.pair * 2 + (last_edges[self.pair] == edges).cast(INT)
        return self.xp.scatter(slots, edges).reshape(-1, 2)

    def _find_reverse_edges(self) -> Tensor:
        assert self.pair is not None
        edges, first_slots = self.find_pair_edges().reshape(-1), self.pair * 2
        return edges[first_slots] + edges[first_slots + 1] - self.xp.arange(self.count)

    def create_view(self, scope: Scope, nodes: RowSet) -> "NeighborEdges":
        """Return a view of this edge set on `nodes`, for use in the nested `scope`."""
        src, dst = (scope.create_view(index.positions) for index in (self.src, self.dst))
        shift, pair = (x and scope.create_view(x) for x in (self.shift, self.pair))
        return NeighborEdges(nodes, src, dst, shift, pair)


class EdgePairs(RowSet):
    """One row per pair of opposite edges. `index` maps the edges to those rows."""

    def __init__(self, edges: NeighborEdges) -> None:
        super().__init__(edges.xp, lambda: edges.count // 2)
        positions = edges.pair
        assert positions is not None
        self.index = Index(edges.xp, lambda: positions, self)
        self.edges = edges.find_pair_edges()


def sum_pairs(x: Tensor, pairs: EdgePairs) -> Tensor:
    """The segment sum by `pairs.index`, as two gathers."""
    edges = emit_op("Transpose", pairs.edges)
    first, second = (x.gather_rows(edges.gather_rows(k)) for k in range(2))
    return first + second


def list_shared_search_nodes(nodes: Sequence[Node]) -> list[Node]:
    """The searches that precede all message passing. Their edge counts select the lowering."""
    return [
        node
        for node in nodes
        if node.op in SEARCH_OPS
        and node.loop is None
        and all(
            x.op not in ("segment_reduce", "select", "scan", "converge", *SEARCH_OPS)
            for x in sort_topologically(node.args)
        )
    ]


def _make_points(node: Node, x: Tensor, graph: Index) -> tuple[OnnxFloatArrays, Points]:
    points = Points(x, node.args[0].shape[0], graph.positions, graph.group_count)
    return OnnxFloatArrays(graph.xp.counts_in_floats), points


def lower_radius_search(
    nodes: RowSet, node: Node, x: Tensor, graph: Index, cell: Tensor | None = None
) -> NeighborEdges:
    xp, points = _make_points(node, x, graph)
    if cell is None:
        return NeighborEdges(nodes, *neighbor_search.find_pairs(xp, points, node.attrs.cutoff))
    edges = neighbor_search.find_periodic_pairs(xp, points, node.attrs.cutoff, cell)
    return NeighborEdges(nodes, *edges)


def lower_knn_search(
    scope: Scope, nodes: RowSet, node: Node, x: Tensor, graph: Index
) -> NeighborEdges:
    """A loop over blocks of nodes in graph order. Each block reads the graphs that it overlaps."""
    xp, points = _make_points(node, x, graph)
    order, sizes = xp.argsort(graph.positions), graph.sizes
    groups, end_offsets, count = graph.positions[order], xp.cumsum(sizes), order.size()
    max_size = emit_op("ReduceMax", emit_op("Concat", sizes, [1], axis=0), keepdims=1)
    block_size = emit_op("Min", emit_op("Div", _BLOCK_PAIRS, max_size) + 1, _MAX_BLOCK_SIZE)

    def emit_block(iteration: Tensor) -> tuple[Tensor, Tensor]:
        start = block_size * iteration
        block = slice(start, start + block_size)
        rows = order[(end_offsets - sizes)[groups[block][:1]] : end_offsets[groups[block][-1:]]]
        k = emit_op("Min", rows.size(), node.attrs.k)
        return neighbor_search.find_block_neighbors(xp, points, order[block], rows, k)

    sequences = [create_sequence(scope, order[:0]) for _ in range(2)]
    block_count = (count + block_size - 1) // block_size
    src, dst = map(concat_sequence, emit_sequence_loop(scope, block_count, sequences, emit_block))
    by_destination = xp.argsort(dst)
    return NeighborEdges(nodes, src[by_destination], dst[by_destination])
