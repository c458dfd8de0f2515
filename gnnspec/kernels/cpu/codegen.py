"""Generates a CPU kernel as programs of steps, each of which calls a loop nest or a routine.

Only the loop nests are specific to a region, and kernels share those that have the same source.
"""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.cpu.frame import MAX_PREFETCH_STREAMS, Operand
from gnnspec.kernels.cpu.linking import Step
from gnnspec.kernels.cpu.loop_nest import LoopNest
from gnnspec.kernels.cpu.schedule import MATMUL_OPS, Schedule, Stage
from gnnspec.kernels.cpu.target import (
    BLOCK_ROWS,
    CACHE_LINE_BYTES,
    count_packed_bytes,
    count_panels,
)
from gnnspec.kernels.scheduling import KernelSpec


class _Stream(NamedTuple):
    """A tensor whose next tile is prefetched during the matrix products of the current one."""

    field: str
    stride: Operand
    node: Node


@dataclass(frozen=True)
class KernelLayout:
    fields: list[str]
    """An address and a stride for each tensor, an address for each
    index, an address and a size for each slot, and an address or 0 for each savable value."""
    accumulators: dict[str, str]
    setup_steps: list[Step]
    tile_steps: list[Step]
    tensors: list[Node]
    indices: list[Node]
    savable: list[Node]
    """Buffered values that are also written out in full if they are given an address."""
    row_bytes: int
    edge_bytes: int
    edge_buffer_bytes: int
    packed_bytes: int
    has_row_matmul: bool


def generate_kernel(spec: KernelSpec, edge_products: Collection[Node]) -> KernelLayout:
    schedule = Schedule(spec, edge_products)
    nodes = schedule.nodes
    tensors = [node for node in nodes if node in spec.arguments]
    movements = (x for x in nodes if x.op in ("gather", "segment_reduce") and x not in tensors)
    used_indices = [spec.segment_index, *(x.args[1] for x in movements)]
    indices = list(dict.fromkeys(filter(None, used_indices)))
    names = {node: f"{node.op}{number}" for number, node in enumerate((*nodes, *indices))}
    slots = {
        node: slot
        for node, slot in spec.outputs
        if not spec.is_accumulated(node) and not spec.is_on_edges(node)
    }
    savable_nodes = [
        node
        for node in schedule.buffered
        if node.op in ("segment_reduce", "linear")
        and schedule.is_sequential(node)
        and node not in (*slots, *tensors)
    ]
    output_slots = sorted({slot for _, slot in spec.outputs})
    fields = [
        *(name for x in tensors for name in (names[x], f"{names[x]}_stride")),
        *(names[index] for index in indices),
        *(name for slot in output_slots for name in (f"out{slot}", f"out{slot}_size")),
        *(f"{names[node]}_saved" for node in savable_nodes),
    ]

    accumulators = {f"local{k}": f"out{k}" for x, k in spec.outputs if spec.is_accumulated(x)}
    matmuls = [x for x in schedule.stages if x.op in MATMUL_OPS and x not in spec.arguments]
    weights = list(dict.fromkeys(x.args[1] for x in matmuls if x.op == "linear"))
    setup_steps = [step for weight in weights for step in _pack_weight(weight, names)]

    full_tensors = {node: f"{names[node]}_saved" for node in savable_nodes}
    full_tensors |= {node: f"out{slot}" for node, slot in slots.items()}
    tile_steps = [
        Step(
            "reserve_buffer",
            ["frame", *_get_tile_range(spec, x), 4 * x.type.width, full_tensors.get(x, 0)],
            f"{names[x]}_tile",
        )
        for x in schedule.buffered
    ]
    sequential_tensors = [x for x in tensors if schedule.is_sequential(x)]
    streams = [_Stream(names[x], f"{names[x]}_stride", x) for x in sequential_tensors]
    streams += (_Stream(field, 4 * x.type.width, x) for x, field in full_tensors.items())
    streams = [x for x in streams if 4 * x.node.type.width >= CACHE_LINE_BYTES and matmuls]
    del streams[MAX_PREFETCH_STREAMS:]
    tile_steps += (
        Step(
            "queue_prefetch", ["frame", field, stride, 4 * x.type.width, *_get_tile_range(spec, x)]
        )
        for field, stride, x in streams
    )
    prefetch_bytes = {x: _choose_prefetch_bytes(x, matmuls, streams) for x in matmuls}
    for stage in schedule.list_stages():
        if function := LoopNest(stage, names).format_function():
            tile_steps.append(Step(*function))
        tile_steps += _multiply_matrices(stage, names, prefetch_bytes)

    def count_bytes(values: list[Node], on_edges: bool) -> int:
        return sum(4 * x.type.width for x in values if spec.is_on_edges(x) == on_edges)

    gathers = [x for x in nodes if x.op == "gather" and x.args[1] is not spec.segment_index]
    scattered_nodes = [x.args[0] for x, _ in spec.outputs if spec.is_scatter(x)]
    accessed_nodes = [*schedule.buffered, *gathers, *scattered_nodes, *sequential_tensors]
    return KernelLayout(
        fields,
        accumulators,
        setup_steps,
        tile_steps,
        tensors,
        indices,
        savable_nodes,
        row_bytes=16 + count_bytes(accessed_nodes, on_edges=False),
        edge_bytes=16 + count_bytes(accessed_nodes, on_edges=True),
        edge_buffer_bytes=count_bytes(schedule.buffered, on_edges=True),
        packed_bytes=sum(count_packed_bytes(*x.shape[::-1]) for x in weights),
        has_row_matmul=any(x.args[0].domain is spec.domain for x in matmuls),
    )


def _get_tile_range(spec: KernelSpec, node: Node) -> tuple[str, str]:
    """The fields with the tile's first position in the node's domain, and with its length."""
    return ("first_edge", "tile_edges") if spec.is_on_edges(node) else ("first_row", "tile_rows")


def _pack_weight(weight: Node, names: dict[Node, str]) -> list[Step]:
    """A weight is `[out, in]`, and is packed as `[in, out]`."""
    source = weight.args[0] if weight.op == "transpose" else weight
    packed, stride = f"{names[weight]}_packed", f"{names[source]}_stride"
    strides: list[Operand] = [4, stride] if source is weight else [stride, 4]
    return [
        Step("reserve_bytes", ["frame", count_packed_bytes(*weight.shape[::-1])], packed),
        Step("pack_weight", [packed, names[source], *strides, *weight.shape[::-1]]),
    ]


def _choose_prefetch_bytes(matmul: Node, matmuls: list[Node], streams: list[_Stream]) -> int:
    """The bytes to prefetch per iteration, so that `streams` are distributed over `matmuls`."""
    domain = matmul.args[0].domain
    iteration_count = sum(
        x.args[0].type.width * count_panels(x.shape[-1])
        for x in matmuls
        if x.args[0].domain is domain
    )
    row_bytes = sum(4 * x.node.type.width for x in streams if x.node.domain is domain)
    return min(ceil(BLOCK_ROWS * row_bytes / iteration_count), CACHE_LINE_BYTES)


def _multiply_matrices(
    stage: Stage, names: dict[Node, str], prefetch_bytes: dict[Node, int]
) -> list[Step]:
    spec = stage.spec

    def list_row_operands(matmul: Node) -> list[Operand]:
        x = matmul.args[0]
        return ["frame", prefetch_bytes[matmul], *_get_tile_range(spec, x), prod(x.shape[:-1])]

    def list_matrix_operands(x: Node) -> list[Operand]:
        if x in stage.schedule.stages:
            return [f"{names[x]}_tile", 4 * x.shape[-1]]
        return [names[x], f"{names[x]}_stride"]

    steps = []
    for node in stage.list_buffers():
        if node.op == "linear" and node not in spec.arguments:
            x, weight = node.args
            operands = [*list_row_operands(node), f"{names[node]}_tile", *list_matrix_operands(x)]
            operands += [f"{names[weight]}_packed", *weight.shape[::-1]]
            steps.append(Step("multiply_by_weight", operands))
    for node, slot in stage.list_outputs():
        if node.op == "outer_sum":
            a, b = node.args
            operands = [*list_row_operands(node), f"local{slot}"]
            operands += [*list_matrix_operands(a), *list_matrix_operands(b)]
            steps.append(Step("accumulate_outer_products", [*operands, *node.shape]))
    return steps
