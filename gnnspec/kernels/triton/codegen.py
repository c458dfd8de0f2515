"""Generates the Triton kernels of one stage.

A program owns a tile of `ROWS` work items, so every value is a `[ROWS, ...]` block. In a segment
stage the items are groups, and the program steps through their edges together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.triton import views
from gnnspec.kernels.triton.elementwise import LOWERINGS
from gnnspec.kernels.triton.functions import PACKED_BLOCK_SIZE
from gnnspec.kernels.triton.precision import Precision
from gnnspec.kernels.triton.source import (
    KernelSource,
    Parameter,
    Scope,
    SourceBuilder,
    format_axis_subscript,
    format_shape,
    indent_lines,
)
from gnnspec.kernels.triton.stages import Stage, StagePlan
from gnnspec.kernels.triton.values import IDENTITIES, MIN_DOT_SIZE, ValueEmitter
from gnnspec.kernels.triton.views import View

Block = list[tuple[Node, View]]
"""The columns of each result that a program computes together."""
_REDUCTION_OPS = ("segment_reduce", "row_sum", "outer_sum")
_COMBINE = {"sum": LOWERINGS["add"], "max": LOWERINGS["maximum"], "min": LOWERINGS["minimum"]}
_PLAN_FIELDS = (
    *("offsets", "sorted_groups", "group_order"),
    *("group_count", "chunk_count", "chunk_length"),
)


@dataclass
class TileConfig:
    lane_count: int
    """The preferred number of elements in the widest block."""
    warp_count: int
    unroll_factor: int = 1


TILE_CONFIGS = {
    "map": TileConfig(1024, 4),
    "gemm": TileConfig(0, 8),  # Each warp has 16 rows. Four warps spill registers on sm_80.
    "segment": TileConfig(512, 4, unroll_factor=4),
    "inline_product": TileConfig(2048, 4),
    "merge": TileConfig(1024, 4),
}
_MAX_TILE_ROWS = 128


class StageEmitter:
    def __init__(
        self,
        plan: StagePlan,
        stage: Stage,
        dtypes: Mapping[Node, torch.dtype],
        precision: Precision,
    ) -> None:
        self._plan, self._stage, self._dtypes, self._precision = plan, stage, dtypes, precision
        self._values = ValueEmitter(plan, stage, dtypes, precision)
        self._source = self._values.source
        self._tile_epilogue: list[str] = []
        self._kernel_epilogue: list[str] = []
        self._views: dict[Node, View] = {}
        self._softmax_views: dict[Node, tuple[Node, View]] = {}
        """For each online sum, its maximum and the view that broadcasts against the sum."""
        self._running_maxima: dict[object, tuple[str, str]] = {}

    def emit_kernels(self) -> list[KernelSource]:
        """The stage's kernel and, for a segment stage, the kernel that reduces its hubs."""
        blocks = self._list_blocks()
        if len(blocks) > 1 and (strides := self._find_block_strides(blocks)):
            self._emit_block(blocks[0])
            return [self._assemble_kernel(len(blocks), strides)]
        # Finishing one block of every result first lets its product's registers be reused.
        for block in blocks:
            self._emit_block(block)
        return [
            self._assemble_kernel(),
            *([self._emit_merge_kernel()] if self._stage.index else []),
        ]

    def _list_blocks(self) -> list[Block]:
        results = self._stage.results
        result_views = [
            self._values.select_view(x.args[0] if x.op in _REDUCTION_OPS else x) for x in results
        ]
        if self._stage.kind != "gemm":
            return [list(zip(results, result_views, strict=True))]
        width = self._plan.get_block_width(results)
        return [
            [(node, view) for node, view in zip(results, block, strict=True) if view is not None]
            for block in zip_longest(*(views.split_view(view, width) for view in result_views))
        ]

    def _find_block_strides(self, blocks: list[Block]) -> list[int] | None:
        """The stride of each base offset, if the code of the blocks differs only in those offsets.

        Each block then has its own programs, so code size and register use do not grow with width.
        """
        sources = []
        for block in blocks:
            emitter = StageEmitter(self._plan, self._stage, self._dtypes, self._precision)
            emitter._emit_block(block)
            source = emitter._source
            code = source.lines, source.parameters, source.table, emitter._kernel_epilogue
            sources.append((code, source.bases))
        if any(code != sources[0][0] for code, _ in sources):
            return None
        strides = np.diff([bases for _, bases in sources], axis=0)
        return list(map(int, strides[0])) if (strides == strides[0]).all() else None

    def _emit_block(self, block: Block) -> None:
        emitters = {
            "segment_reduce": self._emit_segment_reduction,
            "row_sum": self._emit_row_sum,
            "outer_sum": self._emit_outer_sum,
        }
        for node, view in block:
            emitters.get(node.op, self._emit_store)(node, view)

    def _format_store(
        self, parameter: Parameter, node: Node, view: View, value: str, rows: str, mask: str | None
    ) -> str:
        pointers, mask = self._source.emit_address(parameter, node.type.width, view, rows, mask)
        value = f"({value} != 0)" if node.type.dtype == "bool" else value
        return f"tl.store({pointers}, {value}, {mask})"

    def _emit_store(self, node: Node, view: View) -> None:
        value, rows = self._values.emit_value(node, view), self._values.emit_rows()
        store = self._format_store(Parameter("tensor", node), node, view, value.name, *rows[:2])
        self._source.lines[rows.scope].append(store)

    def _emit_active_value(self, node: Node, view: View, fill: str) -> str:
        value = self._values.emit_value(node, view)
        return f"tl.where(is_active{format_axis_subscript(0, view.ndim + 1)}, {value.name}, {fill})"

    def _emit_accumulator(self, scope: Scope, shape: str, reducer: str) -> str:
        initial_value = f"tl.full({shape}, {IDENTITIES[reducer]}, tl.float32)"
        return self._source.assign(scope, initial_value, is_mutable=True).name

    def _emit_segment_reduction(self, node: Node, view: View) -> None:
        x, reducer = node.args[0], node.attrs.reducer
        self._views[node] = view
        if reducer == "max":
            total = self._emit_running_maximum(node, view)[0]
        else:
            total = previous_total = self._emit_accumulator(Scope.TILE, format_shape(view), reducer)
            if power := self._plan.softmax_sums.get(node):
                previous_total = f"{total} * {self._emit_softmax_correction(node, power)}"
            value = self._emit_active_value(x, view, IDENTITIES[reducer])
            self._source.lines[Scope.EDGE].append(
                f"{total} = {_COMBINE[reducer].format(previous_total, value)}"
            )
        if reducer != "sum":
            total = f"tl.where(length{format_axis_subscript(0, view.ndim + 1)} > 0, {total}, 0.0)"
        for kind, rows, mask in (("tensor", "group", "is_group"), ("partial", "chunk", "is_chunk")):
            parameter = Parameter(kind, node)  # type: ignore[arg-type]
            self._tile_epilogue.append(self._format_store(parameter, node, view, total, rows, mask))

    def _emit_running_maximum(self, node: Node, view: View) -> tuple[str, str]:
        """Returns the maximum up to and including the current edge, and the one before it."""
        key = node, view.tobytes(), view.shape
        if key not in self._running_maxima:
            total = self._emit_accumulator(Scope.TILE, format_shape(view), "max")
            value = self._emit_active_value(node.args[0], view, IDENTITIES["max"])
            previous_maximum = self._source.assign(Scope.EDGE, total, is_mutable=True).name
            self._source.lines[Scope.EDGE].append(
                f"{total} = {_COMBINE['max'].format(total, value)}"
            )
            self._running_maxima[key] = total, previous_maximum
        return self._running_maxima[key]

    def _emit_softmax_correction(self, node: Node, power: Node) -> str:
        """An online softmax: when the maximum grows, the running sum is rescaled."""
        maximum = self._plan.find_softmax_maximum(power)
        assert maximum is not None
        view = _find_factor_view(node.args[0], self._views[node], power)
        assert view is not None
        self._softmax_views[node] = maximum, view
        current_maximum, previous_maximum = self._emit_running_maximum(maximum, view)
        shift = self._source.assign(Scope.EDGE, f"replace_negative_infinity({current_maximum})")
        self._values.softmax_shifts[power.args[0].args[1], view.tobytes(), view.shape] = shift
        return self._source.assign(Scope.EDGE, f"tl.exp({previous_maximum} - {shift.name})").name

    def _emit_row_sum(self, node: Node, view: View) -> None:
        value = self._emit_active_value(node.args[0], view, "0.0")
        if self._stage.kind == "gemm":  # A full block of accumulators would cause register spills.
            total = result = self._emit_accumulator(Scope.KERNEL, format_shape(view, "1"), "sum")
            value = f'reduce_axis({value}, 0, "sum")'
        else:
            total = self._emit_accumulator(Scope.KERNEL, format_shape(view), "sum")
            result = f'reduce_axis({total}, 0, "sum")'
        self._source.lines[self._values.scope].append(f"{total} += {value}")
        self._emit_partial_store(node, view, result)

    def _emit_outer_sum(self, node: Node, _: View) -> None:
        (a, a_columns), (b, b_columns) = map(self._values.emit_matrix, node.args)
        a_rows, b_rows = (f"tl.where(is_active[:, None], {x.name}, 0.0)" for x in (a, b))
        shape = f"[{a_columns.size}, {b_columns.size}]"
        total = self._emit_accumulator(Scope.KERNEL, shape, "sum")
        zeros, mode = f"tl.zeros({shape}, tl.float32)", self._precision.dot_mode
        operands = f'tl.trans({a_rows}), {b_rows}, {zeros}, "{mode}"'
        # Tensor cores truncate when they accumulate, so long sums are added outside the product.
        update = f"{total} = tl.fma(accumulate_dot({operands}), 1.0, {total})"
        self._source.lines[self._values.scope].append(update)
        is_element = (a_columns[:, None] >= 0) & (b_columns >= 0)
        view = np.where(is_element, a_columns[:, None] * node.shape[1] + b_columns, -1)
        self._emit_partial_store(node, view, f"{total}[None, :, :]")

    def _emit_partial_store(self, node: Node, view: View, value: str) -> None:
        program = self._source.assign(Scope.KERNEL, "program + tl.zeros([1], tl.int64)")
        store = self._format_store(
            Parameter("partial", node), node, view, value, program.name, None
        )
        self._kernel_epilogue.append(store)

    def _assemble_kernel(self, block_count: int = 1, strides: Sequence[int] = ()) -> KernelSource:
        source, values, kind = self._source, self._values, self._stage.kind
        has_product = values.has_inline_product and kind != "gemm"
        config = TILE_CONFIGS["inline_product" if has_product else kind]
        min_row_count = (
            16 * config.warp_count if kind == "gemm" else MIN_DOT_SIZE if has_product else 1
        )
        row_count = min(
            max(config.lane_count // values.max_lane_count, min_row_count), _MAX_TILE_ROWS
        )
        count = source.declare_parameter(Parameter("count"))
        if self._stage.index:
            body = [
                "item = tile * ROWS + tl.arange(0, ROWS)",
                f"segments = locate_segments(item, {_declare_plan(source)})",
                "group, start, length, has_result = segments",
                "is_chunk = has_result & (item < chunk_count)",
                "is_group = has_result & (item >= chunk_count)",
                "chunk = item.to(tl.int64)",
                *source.lines[Scope.TILE],
                f"for first_step in range(0, tl.max(length), {config.unroll_factor}):",
                f"    for step in tl.static_range({config.unroll_factor}):",
                "        is_active, edge = first_step + step < length, start + first_step + step",
                *indent_lines(indent_lines(source.lines[Scope.EDGE])),
                *self._tile_epilogue,
            ]
        else:
            body = [
                "row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)",
                f"is_active = row < {count}",
                *source.lines[Scope.TILE],
            ]
        # With a matmul, a tile loop would hoist addresses and raise register pressure.
        if is_persistent := bool(self._kernel_epilogue) and kind != "gemm":
            loop = f"for tile in range(program, tl.cdiv({count}, ROWS), tl.num_programs(0)):"
            body = [loop, *indent_lines(body), *self._kernel_epilogue]
        else:
            body = ["tile = program", *body, *self._kernel_epilogue]
        text = source.format_function(f"{kind}_stage", row_count, body, block_count, strides)
        return KernelSource(
            text,
            list(source.parameters),
            source.table,
            row_count,
            config.warp_count,
            is_persistent,
            block_count,
        )

    def _emit_merge_kernel(self) -> KernelSource:
        """Program `k` reduces the partial results of the hub, if any, that start at chunk `k`."""
        source, body = SourceBuilder(), []
        _declare_plan(source)

        def format_load(node: Node, view: View, fill: str, is_partial: bool) -> str:
            parameter = Parameter("partial" if is_partial else "tensor", node)
            rows, mask = ("chunk", "is_active") if is_partial else ("group", None)
            pointers, mask = source.emit_address(parameter, node.type.width, view, rows, mask)
            return f"tl.load({pointers}, {mask}, {fill})" if mask else f"tl.load({pointers})"

        def emit_merge(
            name: str, node: Node, view: View, scales: tuple[str, str] = ("", "")
        ) -> None:
            reducer, shape = node.attrs.reducer, format_shape(view)
            # With a million edges, a float32 sum of the partial results would lose precision.
            fill, dtype = IDENTITIES[reducer], "tl.float64" if reducer == "sum" else "tl.float32"
            first_part = format_load(node, view, fill, False) + scales[0]
            partial = format_load(node, view, fill, True) + scales[1]
            reduction_expression = f'reduce_axis({name}_lanes, 0, "{reducer}").to(tl.float32)'
            body.extend([
                f"{name}_lanes = tl.full({shape}, {fill}, {dtype})",
                "for first in range(first_chunk, stop_chunk, ROWS):",
                "    chunk = tl.cast(first, tl.int64) + tl.arange(0, ROWS)",
                "    is_active = chunk < stop_chunk",
                f"    {name}_lanes = {_COMBINE[reducer].format(f'{name}_lanes', partial)}",
                f"{name} = {_COMBINE[reducer].format(reduction_expression, first_part)}",
            ])  # fmt: skip

        stores = []
        for number, (node, view) in enumerate(self._views.items()):
            scales = "", ""
            if node in self._softmax_views:
                maximum, maximum_view = self._softmax_views[node]
                emit_merge(f"maximum{number}", maximum, maximum_view)
                first, partial_scale = (
                    f" * tl.exp({format_load(maximum, maximum_view, IDENTITIES['max'], is_partial)}"
                    f" - replace_negative_infinity(maximum{number}))"
                    for is_partial in (False, True)
                )
                scales = first, partial_scale
            emit_merge(f"total{number}", node, view, scales)
            tensor = Parameter("tensor", node)
            pointers, mask = source.emit_address(tensor, node.type.width, view, "group", None)
            stores.append(f"tl.store({pointers}, total{number}, {mask})")
        lines = [
            "first_chunk = program",
            "hub = tl.load(sorted_groups + first_chunk * chunk_length)",
            "start, end = tl.load(offsets + hub), tl.load(offsets + hub + 1)",
            "if (end - start > chunk_length) & (start // chunk_length + 1 == first_chunk):",
            "    stop_chunk, group = tl.cdiv(end, chunk_length), hub + tl.zeros([1], tl.int64)",
            # Every thread must read the first part before any thread overwrites it.
            *indent_lines([*body, "tl.debug_barrier()", *stores]),
        ]
        config = TILE_CONFIGS["merge"]
        lane_count = max(view.size for view in self._views.values())
        row_count = min(max(config.lane_count // lane_count, 1), _MAX_TILE_ROWS)
        text = source.format_function("merge_hubs", row_count, lines)
        return KernelSource(text, list(source.parameters), source.table, 1, config.warp_count)


def emit_packing_kernel(weight: Node, precision: Precision) -> KernelSource:
    """`weight` is the second operand of a `linear`: an argument, or its transpose."""
    is_transposed = weight.op == "transpose"
    sizes = f"{weight.type.width}, {weight.shape[1]}"
    call = f'pack_weight(weight, packed, {sizes}, {is_transposed}, "{precision.dot_mode}")'
    tensor = Parameter("tensor", weight.args[0] if is_transposed else weight)
    text = f"def pack_stage(weight, packed):\n    {call}\n"
    return KernelSource(text, [tensor, Parameter("packed", weight)], [], PACKED_BLOCK_SIZE.value, 4)


def _declare_plan(source: SourceBuilder) -> str:
    return ", ".join(source.declare_parameter(Parameter("plan", name)) for name in _PLAN_FIELDS)


def _find_factor_view(node: Node, view: View, factor: Node) -> View | None:
    """The view in which `factor` is evaluated, as a factor of the product `node` in `view`."""
    if node is factor:
        return views.collapse_view(view)
    for x in node.args if node.op in ("mul", "reshape", "expand") else ():
        shape = x.shape if node.op == "reshape" else node.shape
        sources = np.broadcast_to(views.make_identity_view(x.shape), shape)
        if (result := _find_factor_view(x, views.compose_view(view, sources), factor)) is not None:
            return result
    return None
