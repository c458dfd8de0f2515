"""Lowers a region for one tile. Edge values have shape `[groups, size, ...]` and per-group values
`[groups, 1, ...]`, or both have the first two axes swapped."""

from collections.abc import Callable, Mapping
from typing import Any

from gnnspec.compiler.backends.onnx.blocks import Block
from gnnspec.compiler.backends.onnx.graph import Tensor, emit_op, emit_shape, sum_leading_axis
from gnnspec.compiler.backends.onnx.rowwise import REDUCE_OPS, lower_rowwise
from gnnspec.compiler.backends.onnx.tiles import Tile
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.passes.fusion.regions import Region

_MAX_NARROW_WIDTH = 16


class TileBody:
    def __init__(
        self,
        region: Region,
        tile: Tile | Block,
        tile_inputs: Mapping[Node, Tensor],
        get_full_value: Callable[[Node], Any],
        get_step_count: Callable[[], Tensor],
        is_padded: bool,
    ) -> None:
        """`tile_inputs` holds edge values already sliced to `tile`. `get_full_value` returns any
        other value for the full graph."""
        self._region, self._tile, self._get_full_value, self._get_step_count = (
            region,
            tile,
            get_full_value,
            get_step_count,
        )
        self._is_padded = is_padded
        self._region_nodes = set(region.nodes)
        self._per_group: set[Node] = set()
        """Edge values that are constant within a group, and are stored once per group."""
        for node in filter(region.is_on_edges, region.nodes):
            is_group_constant = all(
                arg in self._per_group or arg.domain is None for arg in node.args
            )
            if node.args[1] is region.index if node.op == "gather" else is_group_constant:
                self._per_group.add(node)
        # Another loop may read an edge value tile by tile, so all loops need the same layout.
        has_edge_tiles = tile_inputs or any(map(region.is_on_edges, region.outputs))
        if isinstance(tile, Block):
            self._edge_axis = 0
        else:
            self._edge_axis = 1 if is_padded or has_edge_tiles else self._choose_edge_axis()
        self._values = {
            node: emit_op("Reshape", x, emit_shape(tile.shape, *self._get_row_shape(node)))
            for node, x in tile_inputs.items()
        }

    def _choose_edge_axis(self) -> int:
        """With edges on axis 0, per-group values broadcast contiguously and a sum has no overhead
        per group. On axis 1, a wide extremum is faster, and a sum can apply a scalar weight."""
        reductions = [node for node in self._region.nodes if node.op == "segment_reduce"]
        if any(x.attrs.reducer != "sum" and x.type.width > _MAX_NARROW_WIDTH for x in reductions):
            return 1
        return int(not self._per_group and any(map(self._match_weighted_sum, reductions)))

    def emit_result(self, node: Node) -> Tensor:
        if not self._region.is_on_edges(node):
            has_region_user = any(node in other.args for other in self._region_nodes)
            return (
                self._get_value(node).squeeze(self._edge_axis)
                if has_region_user or node.op != "segment_reduce"
                else self._lower_reduction(node, keepdims=False)
            )
        x = self._expand_to_edges(node)
        x = x if self._edge_axis else _swap_row_axes(x, node)
        return x.reshape(-1, *self._get_row_shape(node))

    def _get_row_shape(self, node: Node) -> list[Tensor | int]:
        return [*([self._get_step_count()] if node.type.timed else []), *node.type.features]

    def _get_edge_indices(self, positions: Tensor | None = None) -> Tensor:
        edges = self._tile.get_edge_indices(positions)
        return edges if self._edge_axis else emit_op("Transpose", edges)

    def _get_value(self, node: Node) -> Tensor:
        if node not in self._values:
            self._values[node] = (
                self._lower_node(node) if node in self._region_nodes else self._load_input(node)
            )
        return self._values[node]

    def _expand_to_edges(self, node: Node) -> Tensor:
        if node not in self._per_group:
            return self._get_value(node)
        shape = self._tile.shape if self._edge_axis else self._tile.shape.gather_rows([1, 0])
        return emit_op("Expand", self._get_value(node), emit_shape(shape, *[1] * len(node.shape)))

    def _load_input(self, node: Node) -> Tensor:
        x: Tensor = self._get_full_value(node)
        if node.domain is None:
            return x
        if self._region.is_on_edges(node):
            return x.gather_rows(self._get_edge_indices())
        return self._tile.load_groups(x, self._edge_axis)

    def _lower_node(self, node: Node) -> Tensor:
        if node.op == "segment_reduce":
            return self._lower_reduction(node, keepdims=True)
        if node.op != "gather":
            needs_expansion = node.op == "concat" and node not in self._per_group
            args = map(self._expand_to_edges if needs_expansion else self._get_value, node.args)
            return lower_rowwise(node, list(args), 2, self._get_step_count)
        if node.args[1] is self._region.index:
            return self._get_value(node.args[0])
        x: Tensor = self._get_full_value(node.args[0])
        positions: Tensor = self._get_full_value(node.args[1]).positions
        if self._region.is_on_edges(node):
            return x.gather_rows(self._get_edge_indices(positions))
        return x.gather_rows(self._tile.load_groups(positions, self._edge_axis))

    def _match_weighted_sum(self, node: Node) -> tuple[Node, Node] | None:
        """Match a sum of rows that each have a scalar weight, and return the weight and the row."""
        message = node.args[0]
        if node.attrs.reducer != "sum" or message.op != "mul" or message not in self._region_nodes:
            return None
        weight, row = sorted(message.args, key=lambda factor: factor.type.width)
        is_match = weight.domain and row.domain and weight.shape == (1,) and len(row.shape) == 1
        return (weight, row) if is_match else None

    def _lower_reduction(self, node: Node, keepdims: bool) -> Tensor:
        """If `keepdims` is true, the edge axis is retained with size 1."""
        axis, is_sum = self._edge_axis, node.attrs.reducer == "sum"
        weight, message = (axis and self._match_weighted_sum(node)) or (None, node.args[0])
        x = self._expand_to_edges(message)
        weights = self._expand_to_edges(weight) if weight else None
        if is_sum and self._is_padded:
            assert isinstance(self._tile, Tile)
            total = self._tile.sum_padded_groups(x, weights)
        elif weights:
            total = weights.reshape(0, 1, -1) @ x
        elif is_sum and axis == 0:
            total = sum_leading_axis(emit_op("Flatten", x, axis=1), self._tile.shape[1:])
        elif axis == 0:  # An extremum over axis 0 is slower than this transposition.
            total = emit_op(REDUCE_OPS[node.attrs.reducer], _swap_row_axes(x, node), [1])
        else:
            return emit_op(REDUCE_OPS[node.attrs.reducer], x, [axis], keepdims=int(keepdims))
        row_axes = ([-1, 1] if axis else [1, -1]) if keepdims else [-1]
        return total.reshape(*row_axes, *self._get_row_shape(node))


def _swap_row_axes(x: Tensor, node: Node) -> Tensor:
    return emit_op("Transpose", x, perm=[1, 0, *range(2, 2 + len(node.shape))])
