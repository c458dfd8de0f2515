"""Grouped matrix products in PyTorch. The gradients of each op are calls of the same two ops."""

from typing import Any

import torch
from torch import Tensor

from gnnspec.core.group_tiles import plan_group_tiles
from gnnspec.kernels import policy
from gnnspec.kernels.cpu.grouped import run_grouped_kernel
from gnnspec.kernels.index import Index, is_transform_active
from gnnspec.kernels.selection import get_kernel_options


def grouped_matmul(
    x: Tensor,
    table: Tensor,
    groups: Index,
    source: Index | None = None,
    target: Index | None = None,
) -> Tensor:
    """`target.sum(source.gather(x) @ groups.gather(table))`, without a matrix for each row."""
    return _apply_product(x, table, groups, source, target, False)


def grouped_outer_sum(
    a: Tensor, b: Tensor, groups: Index, source: Index | None = None, target: Index | None = None
) -> Tensor:
    """`groups.sum(source.gather(a).mT @ target.gather(b))`, without a matrix for each row."""
    return _apply_product(a, b, groups, source, target, True)


def _apply_product(*arguments: Any) -> Tensor:
    if torch.compiler.is_compiling() or is_transform_active():
        return _multiply_tiles(*arguments)
    return _GroupedProduct.apply(*arguments)  # type: ignore[no-any-return]


def _multiply_tiles(
    left: Tensor,
    right: Tensor,
    groups: Index,
    source: Index | None,
    target: Index | None,
    is_outer_sum: bool,
) -> Tensor:
    left = left if source is None else source.gather(left)
    if groups.group_count == 1:
        tile_shape, tile_groups, slots = (1, left.shape[0]), groups.positions.new_zeros(1), None
    else:
        tiles = plan_group_tiles(groups.arrays, groups.positions, groups.group_count, torch.sym_min)
        tile_shape, tile_groups, slots = tiles[:2], tiles.tile_groups, tiles.slots

    def pack_rows(x: Tensor) -> Tensor:
        """Returns `[tiles, batch, tile rows, k]`."""
        if slots is not None:
            x = x.new_zeros(tile_shape[0] * tile_shape[1], *x.shape[1:]).index_copy(0, slots, x)
        return torch.unflatten(x, 0, tile_shape).transpose(1, 2).flatten(2, 3)

    tile_index = Index(tile_groups, groups.group_count, groups.dtype)
    if is_outer_sum:
        right = right if target is None else target.gather(right)
        return tile_index.sum(pack_rows(left).mT @ pack_rows(right))
    product = pack_rows(left) @ tile_index.gather(right)
    rows: Tensor = (
        product.unflatten(2, (tile_shape[1], left.shape[2])).transpose(1, 2).flatten(0, 1)
    )
    rows = rows if slots is None else rows.index_select(0, slots)
    return rows if target is None else target.sum(rows)


def _should_use_kernel(left: Tensor, right: Tensor, row_count: int) -> bool:
    options = get_kernel_options(left.device)
    is_supported = all(
        x.is_cpu and x.dtype is torch.float32 and type(x) in (Tensor, torch.nn.Parameter)
        for x in (left, right)
    )
    if not (options and is_supported and row_count) or options.autocast_dtype:
        return False
    return policy.should_compile(row_count * left[0].numel() * right.shape[3], 0)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, *operands: Any) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.operands = operands
        if _should_use_kernel(left, right, len(operands[0])):
            return run_grouped_kernel(left, right, *operands)
        return _multiply_tiles(left, right, *operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        groups, source, target, is_outer_sum = ctx.operands
        # Under autocast, the result has a narrower type than the operands.
        left, right = (x.to(gradient.dtype) for x in ctx.saved_tensors)
        gradients: list[Tensor | None] = [None] * 6
        if ctx.needs_input_grad[0]:
            rows, table = (right, gradient) if is_outer_sum else (gradient, right)
            gradients[0] = grouped_matmul(rows, table.mT, groups, target, source)
        if ctx.needs_input_grad[1]:
            gradients[1] = _apply_product(left, gradient, groups, source, target, not is_outer_sum)
        return tuple(gradients)
