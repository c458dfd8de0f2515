"""Lowers grouped matrix products to one batched `MatMul` over padded tiles."""

from typing import Any

from gnnspec.compiler.backends.onnx.graph import Tensor, emit_op
from gnnspec.compiler.backends.onnx.scatter import scatter_rows
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.ops.grouped import get_grouped_indices
from gnnspec.core.group_tiles import GroupTiles, plan_group_tiles


def _plan_tiles(groups: Index) -> GroupTiles:
    return plan_group_tiles(
        groups.xp, groups.positions, groups.group_count, lambda a, b: emit_op("Min", a, b)
    )


def _pack_rows(x: Tensor, node: Node, tiles: GroupTiles, row_indices: Tensor) -> Tensor:
    """Returns `x[rows]` as `[tiles, batch, tile rows, k]`. `node` has the shape of `x`."""
    batch, m, k = node.shape
    zero_row_indices = emit_op("Expand", x.size(), tiles.tile_count * tiles.tile_size)
    padded_rows = emit_op("ScatterElements", zero_row_indices, tiles.slots, row_indices)
    packed = emit_op("Pad", x, [0, 0, 0, 0, 1, 0, 0, 0]).gather_rows(padded_rows)
    packed = _swap_axes(packed.reshape(tiles.tile_count, tiles.tile_size, batch, m * k), batch)
    return packed.reshape(tiles.tile_count, batch, tiles.tile_size * m, k)


def _swap_axes(x: Tensor, batch_size: int) -> Tensor:
    return emit_op("Transpose", x, perm=[0, 2, 1, 3]) if batch_size > 1 else x


def _get_row_indices(groups: Index, index: Index | None) -> Tensor:
    return index.positions if index else groups.xp.arange(groups.positions.size())


def lower_grouped_matmul(node: Node, *operands: Any) -> Tensor:
    """The ONNX passes never set a target, so that each form lowers the segment sum itself."""
    (x, table), (groups, source, _) = operands[:2], get_grouped_indices(operands, *node.attrs)
    tiles, (batch, m, n) = _plan_tiles(groups), node.shape
    packed = _pack_rows(x, node.args[0], tiles, _get_row_indices(groups, source))
    product = packed @ table.gather_rows(tiles.tile_groups)
    product = _swap_axes(product.reshape(tiles.tile_count, batch, tiles.tile_size, m * n), batch)
    return product.reshape(tiles.tile_count * tiles.tile_size, batch, m, n).gather_rows(tiles.slots)


def lower_grouped_outer_sum(node: Node, *operands: Any) -> Tensor:
    (a, b), (groups, source, target) = operands[:2], get_grouped_indices(operands, *node.attrs)
    tiles = _plan_tiles(groups)
    left = _pack_rows(a, node.args[0], tiles, _get_row_indices(groups, source))
    right = _pack_rows(b, node.args[1], tiles, _get_row_indices(groups, target))
    partial_sums = emit_op("Transpose", left, perm=[0, 1, 3, 2]) @ right
    return scatter_rows(partial_sums, tiles.tile_groups, groups.group_count, node)
