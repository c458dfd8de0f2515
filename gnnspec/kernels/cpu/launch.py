"""Compiles a kernel for the CPU, and launches it on tensors."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.kernels.cpu.codegen import generate_kernel
from gnnspec.kernels.cpu.linking import LinkedKernel
from gnnspec.kernels.cpu.memory import allocate_tensor
from gnnspec.kernels.cpu.sorting import build_csr, permute_by_group
from gnnspec.kernels.index import Index
from gnnspec.kernels.scheduling import KernelSpec

_TILE_BYTES = 128 << 10
_MIN_PARTITION_BYTES = 96 << 10
"""Less memory traffic than this does not amortize another thread."""
_MIN_MATMUL_TILE_ROWS, _MAX_TILE_GROWTH = 72, 8
"""A tile grows by up to this factor to have enough rows to amortize reading a weight."""


class _Output(NamedTuple):
    kind: Literal["rows", "edges", "scatter", "weight"]
    shape: Shape
    row_bytes: int
    index_position: int = 0
    """For a scatter, the position of its index among the arguments."""


class CpuKernel:
    def __init__(self, spec: KernelSpec, edge_products: Collection[Node] = ()) -> None:
        self._layout = layout = generate_kernel(spec, edge_products)
        self._domain = spec.domain
        self.savable, positions = layout.savable, spec.arguments
        self._linked = LinkedKernel(
            layout.fields, layout.accumulators, layout.setup_steps, layout.tile_steps
        )
        self._segment_position = positions[spec.segment_index] if spec.segment_index else None
        self._indices = [(positions[x], spec.is_on_edges(x)) for x in layout.indices]
        users = (node for node in spec.list_nodes() if node.op not in ("linear", "transpose"))
        loaded_nodes = {arg for node in users for arg in node.args}
        self._tensors = [
            (
                positions[x],
                x.domain is None and x in loaded_nodes,
                4 * prod(x.shape[x.domain is None :]),
            )
            for x in layout.tensors
        ]
        self._outputs: list[_Output] = []
        for _, node in sorted({slot: node for node, slot in spec.outputs}.items()):
            row = node.shape, 4 * node.type.width
            if spec.is_scatter(node):
                self._outputs.append(_Output("scatter", *row, positions[node.args[1]]))
            elif spec.is_on_edges(node):
                self._outputs.append(_Output("edges", *row))
            else:
                self._outputs.append(_Output("rows" if node.domain else "weight", *row))
        self._scatters = [output for output in self._outputs if output.kind == "scatter"]
        self._weight_bytes = sum(x.row_bytes for x in self._outputs if x.kind == "weight")
        self._previous_plan: tuple[list[int], tuple[int, ...]] = [], ()

    def _plan_launch(
        self, thread_count: int, row_count: int, edge_count: int, max_degree: int, *sizes: int
    ) -> tuple[int, ...]:
        """The partition count, and the tile, buffer and accumulator bytes of each partition.

        `sizes` has the length and the group count of each scatter's index.
        """
        layout = self._layout
        traffic_bytes = row_count * layout.row_bytes + edge_count * layout.edge_bytes
        partition_count = min(traffic_bytes // _MIN_PARTITION_BYTES, thread_count)
        accumulator_bytes = self._weight_bytes
        for scatter, length, group_count in zip(
            self._scatters, sizes[::2], sizes[1::2], strict=True
        ):
            # Each partition accumulates into its own copy. The copies total less than one row per
            # edge.
            partition_count = min(partition_count, max(2, length // max(group_count, 1)))
            accumulator_bytes += group_count * scatter.row_bytes
        tile_bytes = _TILE_BYTES
        if layout.has_row_matmul:
            preferred_bytes = _MIN_MATMUL_TILE_ROWS * traffic_bytes // max(row_count, 1)
            tile_bytes = min(max(tile_bytes, preferred_bytes), _MAX_TILE_GROWTH * tile_bytes)
        hub_bytes = max_degree * layout.edge_buffer_bytes
        buffer_bytes = layout.packed_bytes + tile_bytes + layout.row_bytes + hub_bytes
        return max(1, partition_count), tile_bytes, buffer_bytes, accumulator_bytes

    def __call__(
        self, arguments: Sequence[Any], row_count: int, saved_nodes: Collection[Node] = ()
    ) -> list[Tensor]:
        layout = self._layout
        edge_count = offsets = max_degree = 0
        if self._segment_position is not None:
            segments: Index = arguments[self._segment_position]
            build_csr(segments)
            edge_count, max_degree = segments.positions.shape[0], segments.max_group_size
            offsets = segments.offsets.data_ptr()
        sizes = [torch.get_num_threads(), row_count, edge_count, max_degree]
        for scatter in self._scatters:
            index = arguments[scatter.index_position]
            sizes += index.positions.shape[0], index.group_count
        previous_sizes, plan = self._previous_plan
        if sizes != previous_sizes:
            self._previous_plan = sizes, (plan := self._plan_launch(*sizes))
        partition_count, tile_bytes, buffer_bytes, accumulator_bytes = plan

        table: list[int] = []
        temporaries = []
        for position, is_one_vector, stride in self._tensors:
            x = arguments[position]
            if x.dtype is not torch.float32 or not x.is_contiguous():
                if x.dtype is torch.float32 and _has_contiguous_rows(x) and not is_one_vector:
                    stride = 4 * x.stride(0)
                else:
                    temporaries.append(x := x.float().contiguous())
            table += x.data_ptr(), stride
        for position, on_edges in self._indices:
            index = arguments[position]
            if position == self._segment_position:
                x = index.order
            else:
                x = permute_by_group(index, segments) if on_edges else index.positions.contiguous()
            temporaries.append(x)
            table.append(x.data_ptr())

        results = []
        for kind, shape, size, position in self._outputs:
            if kind != "weight":
                count = edge_count if kind == "edges" else row_count
                count = arguments[position].group_count if kind == "scatter" else count
                shape, size = (count, *shape), count * size
            results.append(x := allocate_tensor(shape, size))
            table += x.data_ptr(), size
        for node in layout.savable:
            if node in saved_nodes:
                count = row_count if node.domain is self._domain else edge_count
                results.append(allocate_tensor((count, *node.shape), 4 * count * node.type.width))
            table.append(results[-1].data_ptr() if node in saved_nodes else 0)

        self._linked.run(
            partition_count,
            (row_count, edge_count, offsets, tile_bytes, layout.row_bytes, layout.edge_bytes),
            buffer_bytes,
            accumulator_bytes,
            table,
        )
        return results


def _has_contiguous_rows(x: Tensor) -> bool:
    """Whether each row of `x` is contiguous, as in a column slice or a broadcast row."""
    return x.dim() == 2 and x.stride(1) == 1
