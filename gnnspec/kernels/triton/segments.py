"""The CSR form of an index on a GPU. It has static shapes, and is built with no synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor

from gnnspec.errors import InputError
from gnnspec.kernels.index import Index, disable_inference_mode

_MAX_ROW_COUNT = 2_000_000_000
"""Row numbers and work items are int32. Element offsets are int64."""
_MIN_LARGE_EDGE_COUNT = 1 << 18
# A small graph cannot saturate the GPU, so its longest loop determines the latency.
_SMALL_CHUNK_LENGTH, _LARGE_CHUNK_LENGTH = 32, 128


class SegmentPlan(NamedTuple):
    """A hub is a group of over `chunk_length` edges, and is split at each multiple of that length
    in sorted order. The first part is written to the group's result row, and each later part to its
    chunk's partial result. A second kernel reduces the parts in a fixed order, without atomics."""

    edge_order: Tensor
    offsets: Tensor
    sorted_groups: Tensor
    group_order: Tensor
    """Groups of similar size are adjacent, so that the rows of a program finish together."""
    group_count: int
    chunk_count: int
    chunk_length: int


def get_segment_plan(index: Index) -> SegmentPlan:
    if (plan := index.permutation_cache.get(SegmentPlan)) is None:
        with disable_inference_mode():
            plan = index.permutation_cache[SegmentPlan] = _build_segment_plan(index)
    return plan


def _build_segment_plan(index: Index) -> SegmentPlan:
    if (count := max(len(index), index.group_count)) > _MAX_ROW_COUNT:
        raise InputError(f"a set on a GPU may have at most {_MAX_ROW_COUNT:,} rows, got {count:,}")
    sorted_groups, edge_order = index.positions.int().sort(stable=True)
    groups = torch.arange(index.group_count + 1, dtype=torch.int32, device=sorted_groups.device)
    offsets = torch.searchsorted(sorted_groups, groups, out_int32=True)
    chunk_length = _SMALL_CHUNK_LENGTH
    if len(index) >= _MIN_LARGE_EDGE_COUNT:
        chunk_length = _LARGE_CHUNK_LENGTH
        groups = offsets.diff().argsort(descending=True, stable=True).int()
    chunk_count = -(-len(index) // chunk_length)
    return SegmentPlan(
        edge_order.int(),
        offsets,
        sorted_groups,
        groups,
        index.group_count,
        chunk_count,
        chunk_length,
    )


def get_sorted_positions(index: Index, plan: SegmentPlan) -> Tensor:
    """The positions of `index` as int32, in the edge order of `plan`."""
    # The entry holds `edge_order`, so its id stays unique.
    key = id(plan.edge_order)
    if (entry := index.permutation_cache.get(key)) is None:
        with disable_inference_mode():
            positions = index.positions.int().index_select(0, plan.edge_order)
        entry = index.permutation_cache[key] = positions, plan.edge_order
    result: Tensor = entry[0]
    return result
