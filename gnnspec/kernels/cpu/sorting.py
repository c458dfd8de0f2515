"""Builds the CSR form of an index in one compiled call, instead of a dozen eager ops."""

from array import array

import torch
from torch import Tensor

from gnnspec.kernels.cpu import cache, threads
from gnnspec.kernels.index import Index, disable_inference_mode


def _run_routine(routine: str, *arguments: int) -> int:
    table = array("q", arguments)
    threads.run_parallel(cache.load_routine(routine), table.buffer_info()[0], 1)
    return table[0]


def build_csr(index: Index) -> None:
    if "order" in index.__dict__:
        return
    with disable_inference_mode():
        positions = index.positions.long().contiguous()
        order, offsets = torch.empty_like(positions), positions.new_empty(index.group_count + 1)
    addresses = positions.data_ptr(), order.data_ptr(), offsets.data_ptr()
    max_group_size = _run_routine("sort_by_segment", len(index), index.group_count, *addresses)
    index.offsets, index.max_group_size, index.order = offsets, max_group_size, order


def permute_by_group(index: Index, grouping: Index) -> Tensor:
    return index.permute_by_group(grouping, _permute_positions)


def _permute_positions(positions: Tensor, order: Tensor) -> Tensor:
    positions, sorted_positions = (
        positions.long().contiguous(),
        torch.empty_like(order, dtype=torch.int32),
    )
    _run_routine(
        "permute_positions",
        order.numel(),
        positions.data_ptr(),
        order.data_ptr(),
        sorted_positions.data_ptr(),
    )
    return sorted_positions
