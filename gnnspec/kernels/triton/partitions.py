"""Runs a kernel on ranges of rows, to bound the size of the edge tensors between its stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.index import Index, disable_inference_mode
from gnnspec.kernels.scheduling import KernelSpec
from gnnspec.kernels.triton.segments import get_segment_plan

_MIN_PARTITION_ELEMENTS = 1 << 27
_MIN_EDGES_PER_GROUP = 4
"""Each partition writes a full scatter result, so its edge count must amortize the group count."""


@dataclass(frozen=True, eq=False)
class Partition:
    """A range of rows, with all of their edges."""

    rows: slice
    edges: Tensor


def run_in_partitions(
    spec: KernelSpec,
    edge_width: int,
    run_stages: Callable[[Mapping[Node, Any], int], dict[Node, Tensor]],
    inputs: Mapping[Node, Any],
    row_count: int,
) -> dict[Node, Tensor]:
    """`edge_width` is the width of the widest temporary edge tensor of `run_stages`."""
    assert spec.segment_index is not None
    index = inputs[spec.segment_index]
    group_count = max(x.group_count for node, x in inputs.items() if not node.is_tensor)
    edge_limit = max(_MIN_PARTITION_ELEMENTS // edge_width, _MIN_EDGES_PER_GROUP * group_count)
    if len(index) <= edge_limit:
        return run_stages(inputs, row_count)
    totals: dict[Node, Tensor] = {}
    for partition in _get_partitions(index, edge_limit):
        rows = partition.rows
        selected_inputs = {
            node: _select_input(spec, node, x, partition) for node, x in inputs.items()
        }
        for node, x in run_stages(selected_inputs, rows.stop - rows.start).items():
            if node.domain is None or spec.is_scatter(node):
                totals[node] = totals[node].add_(x) if node in totals else x
                continue
            is_on_edges = spec.is_on_edges(node)
            if node not in totals:
                totals[node] = x.new_empty(len(index) if is_on_edges else row_count, *node.shape)
            totals[node][partition.edges if is_on_edges else rows] = x
    return totals


def _get_partitions(index: Index, edge_limit: int) -> list[Partition]:
    """No row is split, so a partition can exceed `edge_limit` by the size of its first group.

    The first call for an index synchronizes with the host, which allocates each partition.
    """
    key = Partition, edge_limit
    if key not in index.permutation_cache:
        plan = get_segment_plan(index)
        rows = sorted({0, *plan.sorted_groups[edge_limit::edge_limit].tolist(), plan.group_count})
        bounds = zip(pairwise(rows), pairwise(plan.offsets[rows].tolist()), strict=True)
        index.permutation_cache[key] = [
            Partition(slice(*row_range), plan.edge_order[slice(*edge_range)])
            for row_range, edge_range in bounds
        ]
    partitions: list[Partition] = index.permutation_cache[key]
    return partitions


def _select_input(spec: KernelSpec, node: Node, x: Any, partition: Partition) -> Any:
    """The rows of `x` in `partition`. Weights and the sources of gathers are not sliced."""
    if node.domain is not spec.domain and not spec.is_on_edges(node):
        return x
    selection = partition.edges if spec.is_on_edges(node) else partition.rows
    if node.is_tensor:
        return x[selection]
    is_segment_index = node is spec.segment_index
    key = partition, spec.is_on_edges(node), is_segment_index
    if key not in x.permutation_cache:
        start, stop = partition.rows.start, partition.rows.stop
        with disable_inference_mode():
            x.permutation_cache[key] = (
                Index(x.positions[selection] - start, stop - start, x.dtype)
                if is_segment_index
                else Index(x.positions[selection], x.group_count, x.dtype)
            )
    return x.permutation_cache[key]
