"""CPU kernels for grouped matrix products.

The driver's rows are the rows in group order. Each run of one group within a tile is copied to a
buffer and multiplied there, so that the group's matrix stays in cache.
"""

from functools import cache, reduce

import torch
from torch import Tensor

from gnnspec.kernels.cpu.linking import LinkedKernel, Step
from gnnspec.kernels.cpu.memory import allocate_tensor
from gnnspec.kernels.cpu.sorting import build_csr, permute_by_group
from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES, count_packed_bytes
from gnnspec.kernels.index import Index

_TILE_BYTES = 96 << 10
_OPERANDS = [
    *("left", "right", "order", "left_rows", "right_rows", "groups", "group_offsets"),
    *("batch", "m", "k", "n"),
]


@cache
def _link_kernel(is_outer_sum: bool) -> LinkedKernel:
    fields = [*_OPERANDS, "out", "out_size"]
    if is_outer_sum:
        step = Step("accumulate_group_products", ["frame", "local", *_OPERANDS])
        return LinkedKernel(fields, {"local": "out"}, [], [step])
    step = Step("multiply_groups", ["frame", "out", *_OPERANDS, "out_size"])
    return LinkedKernel(fields, {}, [], [step])


def run_grouped_kernel(
    left: Tensor,
    right: Tensor,
    groups: Index,
    source: Index | None,
    target: Index | None,
    is_outer_sum: bool,
) -> Tensor:
    """`grouped_outer_sum` or `grouped_matmul` on float32 tensors."""
    (_, batch, m, k), n, row_count = left.shape, right.shape[3], len(groups)
    build_csr(groups)
    left_rows, right_rows = (
        groups.order.int() if index is None else permute_by_group(index, groups)
        for index in (source, target)
    )
    row_bytes = 4 * m * (k + n)
    partition_count = min(torch.get_num_threads(), row_count * batch * row_bytes // _TILE_BYTES)
    summed_index = groups if is_outer_sum else target
    if summed_index is not None:  # Each partition accumulates into its own copy of the result.
        rows_per_sum = row_count // summed_index.group_count
        partition_count = min(partition_count, max(2, rows_per_sum // 4))
    partition_count = max(1, partition_count)

    if is_outer_sum:
        copy_bytes = 4 * groups.group_count * batch * k * n
        result = allocate_tensor((groups.group_count, batch, k, n), copy_bytes)
    elif target is None:
        copy_bytes, result = (
            0,
            allocate_tensor((row_count, batch, m, n), 4 * row_count * batch * m * n),
        )
    else:
        copy_bytes = 8 * target.group_count * batch * m * n
        shape = partition_count, target.group_count, batch, m, 2 * n
        result = allocate_tensor(shape, partition_count * copy_bytes).zero_().view(torch.float64)
    tensors = left, right, groups.order, left_rows, right_rows, groups.positions, groups.offsets
    operands = [x.contiguous() for x in tensors]
    _link_kernel(is_outer_sum).run(
        partition_count,
        (row_count, 0, 0, _TILE_BYTES, row_bytes, 0),
        _TILE_BYTES + row_bytes + count_packed_bytes(k, n) + 2 * CACHE_LINE_BYTES,
        copy_bytes * is_outer_sum,
        [*(x.data_ptr() for x in operands), batch, m, k, n, result.data_ptr(), copy_bytes],
    )
    if result.dtype is torch.float32:
        return result
    return reduce(Tensor.add_, result.unbind()).float()
