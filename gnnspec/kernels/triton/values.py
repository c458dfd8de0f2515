"""Emits the value of a node on a tile, in the view that its user requests."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.kernels.dropout import get_mask_parameters
from gnnspec.kernels.triton import views
from gnnspec.kernels.triton.elementwise import LOWERINGS
from gnnspec.kernels.triton.precision import HALF_DTYPES, TRITON_DTYPES, Precision
from gnnspec.kernels.triton.source import (
    Parameter,
    Scope,
    SourceBuilder,
    Variable,
    format_float,
    format_shape,
)
from gnnspec.kernels.triton.stages import MAX_SINGLE_ACCUMULATOR_INPUTS, Stage, StagePlan
from gnnspec.kernels.triton.views import View

IDENTITIES = {"sum": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}
MIN_DOT_SIZE = 16


class Rows(NamedTuple):
    """The variables that hold a tile's row numbers, as int64, and which of them are valid."""

    numbers: str
    mask: str
    scope: Scope


class ValueEmitter:
    def __init__(
        self,
        plan: StagePlan,
        stage: Stage,
        dtypes: Mapping[Node, torch.dtype],
        precision: Precision,
    ) -> None:
        self.source = SourceBuilder()
        self.max_lane_count = 1
        self.has_inline_product = False
        self._plan, self._stage, self._dtypes, self._precision = plan, stage, dtypes, precision
        self.scope = Scope.EDGE if stage.index else Scope.TILE
        self._values: dict[object, Variable] = {}
        self._products: dict[Node, list[tuple[View, Variable]]] = {}
        self.softmax_shifts: dict[tuple[Node, bytes, tuple[int, ...]], Variable] = {}
        """For an online softmax, the running maximum that replaces each gathered maximum."""

    def is_in_memory(self, node: Node) -> bool:
        return node in self._stage.available

    def select_view(self, node: Node) -> View:
        """The dense view with the most axes among the nodes that `node` is a reshape of.

        In that view, a broadcast over heads stays a broadcast.
        """

        def list_same_width_operands(x: Node) -> list[Node]:
            is_transparent = x.op in ELEMENTWISE or x.op in ("reshape", "apply_dropout", "expand")
            operands = x.args if is_transparent and not self.is_in_memory(x) else ()
            return [arg for arg in operands if arg.type.width == x.type.width]

        shapes = [x.shape for x in sort_topologically([node], list_same_width_operands)]
        return views.make_dense_view(max(reversed(shapes), key=len))

    def emit_rows(self, index: Node | None = None) -> Rows:
        """The rows that the stage iterates over or, with `index`, the rows that they point to."""
        source, stage = self.source, self._stage
        if stage.index is None:
            if index is None:
                return Rows("row", "is_active", Scope.TILE)
            pointers = f"{source.declare_parameter(Parameter('positions', index))} + row"
        elif index is stage.index:
            return Rows("group", "has_result", Scope.TILE)
        else:
            parameter = Parameter("sorted", index) if index else Parameter("plan", "edge_order")
            pointers = f"{source.declare_parameter(parameter)} + edge"
        numbers = source.assign(self.scope, f"tl.load({pointers}, is_active, 0).to(tl.int64)")
        return Rows(numbers.name, "is_active", self.scope)

    def emit_value(self, node: Node, view: View, index: Node | None = None) -> Variable:
        """With `index`, the value is on the rows that the index points to."""
        view = views.collapse_view(view)
        key = node, view.tobytes(), view.shape, index
        if key not in self._values:
            self.max_lane_count = max(self.max_lane_count, view.size)
            value = self._lower_node(node, view, index)
            if self._dtypes.get(node) in HALF_DTYPES and not self.is_in_memory(node):
                # Users in this stage must read a value bitwise identical to the stored one.
                dtype = f"tl.{TRITON_DTYPES[self._dtypes[node]]}"
                value = self._apply_template(f"{{0}}.to({dtype}).to(tl.float32)", value)
            self._values[key] = value
        return self._values[key]

    def emit_masked_value(self, node: Node, view: View, fill: str) -> Variable:
        """The value with the full shape of the tile, and `fill` in the padding lanes."""
        value = self.emit_value(node, view)
        value = self._apply_template(f"tl.broadcast_to({{0}}, {format_shape(view)})", value)
        mask = self.source.emit_lane_offsets(view)[1]
        return self._apply_template(f"tl.where({mask}, {{0}}, {fill})", value) if mask else value

    def emit_matrix(self, node: Node) -> tuple[Variable, View]:
        """An operand of `tl.dot`, with the element number of each of its columns."""
        view = self.select_view(node)
        view = (
            view if view.size >= MIN_DOT_SIZE else views.make_dense_view(node.shape, MIN_DOT_SIZE)
        )
        value = self.emit_masked_value(node, view, "0.0")
        self.has_inline_product = True
        return self._apply_template(f"tl.reshape({{0}}, [ROWS, {view.size}])", value), view.ravel()

    def _apply_template(self, template: str, *operands: Variable) -> Variable:
        expression = template.format(*(operand.name for operand in operands))
        return self.source.assign(max(operand.scope for operand in operands), expression)

    def _emit_constant(self, value: float, view: View) -> Variable:
        shape = [1] * (view.ndim + 1)
        return self.source.assign(
            Scope.KERNEL, f"tl.full({shape}, {format_float(value)}, tl.float32)"
        )

    def _lower_node(self, node: Node, view: View, index: Node | None) -> Variable:
        if (view < 0).all():
            return self._emit_constant(0, view)
        if self.is_in_memory(node):
            return self._emit_load(node, view, index)

        def emit_operand(x: Node, sources: View) -> Variable:
            return self.emit_value(x, views.compose_view(view, sources), index)

        def emit_broadcast_operand(x: Node) -> Variable:
            return emit_operand(x, np.broadcast_to(views.make_identity_view(x.shape), node.shape))

        if node.op == "constant":
            return self._emit_constant(node.attrs.value, view)
        if node.op in ELEMENTWISE:
            attributes = {name: format_float(x) for name, x in node.attrs._asdict().items()}
            template = LOWERINGS[node.op].format("{0}", "{1}", "{2}", **attributes)
            # Emitting products first keeps loaded operands out of the registers of their loops.
            for x in filter(self._plan.depends_on_gemm, node.args):
                emit_broadcast_operand(x)
            return self._apply_template(template, *map(emit_broadcast_operand, node.args))
        x, attrs = node.args[0], node.attrs
        elements = views.make_identity_view(x.shape)
        match node.op:
            case "reshape" | "cast" | "relabel":
                return self.emit_value(x, view, index)
            case "gather":
                shift = self.softmax_shifts.get((node, view.tobytes(), view.shape))
                return shift or self.emit_value(x, view, node.args[1])
            case "expand":
                return emit_broadcast_operand(x)
            case "transpose":
                return emit_operand(x, elements.swapaxes(-1, -2))
            case "slice":
                return emit_operand(x, elements.take(range(attrs.start, attrs.stop), attrs.axis))
            case "pad" | "concat":
                return self._emit_concatenation(node, view)
            case "reduce_axis":
                return self._emit_axis_reduction(node, view)
            case "linear":
                return self._emit_linear(node, view)
        assert node.op == "apply_dropout", node.op
        columns, (threshold, scale) = (
            self.source.emit_lane_offsets(view)[0],
            get_mask_parameters(attrs.rate),
        )
        template = f"{{0}} * compute_dropout_mask({{1}}, {columns}, {threshold}, {scale})"
        return self._apply_template(template, *map(emit_broadcast_operand, node.args))

    def _emit_load(self, node: Node, view: View, index: Node | None) -> Variable:
        # A weight that is loaded before a matrix product would hold registers during its loop.
        weight_scope = Scope.TILE if self._stage.kind == "gemm" else Scope.KERNEL
        numbers, mask, scope = self.emit_rows(index) if node.domain else (None, None, weight_scope)
        axes = ""
        if node.domain:  # Along a unit axis, a thread would load one copy for each of its lanes.
            axes = f"[:, {', '.join('None' if size == 1 else ':' for size in view.shape)}]"
            view = view.squeeze()
        tensor = Parameter("tensor", node)
        pointers, mask = self.source.emit_address(tensor, node.type.width, view, numbers, mask)
        operands = f"{pointers}, {mask}, 0" if mask else pointers
        return self.source.assign(scope, f"tl.load({operands}).to(tl.float32){axes}")

    def _emit_concatenation(self, node: Node, view: View) -> Variable:
        axis, result = node.attrs.axis, self._emit_constant(0, view)
        start = node.attrs.before if node.op == "pad" else 0
        for x in node.args:
            widths = [(0, 0)] * len(node.shape)
            widths[axis] = start, node.shape[axis] - start - x.shape[axis]
            start += x.shape[axis]
            sources = np.pad(views.make_identity_view(x.shape), widths, constant_values=-1)
            selected_sources = np.where(view >= 0, sources.reshape(-1)[view], -1)
            if (selected_sources >= 0).any():
                mask, value = (
                    self.source.emit_lane_offsets(selected_sources)[1],
                    self.emit_value(x, selected_sources),
                )
                template = f"tl.where({mask}, {{0}}, {{1}})" if mask else "{0}"
                result = self._apply_template(template, value, result)
        return result

    def _emit_axis_reduction(self, node: Node, view: View) -> Variable:
        """The reduced axis uses a unit axis of the tile, or else a new last axis."""
        x, (reducer, axis) = node.args[0], node.attrs
        unit_axes = [k for k, size in enumerate(view.shape) if size == 1] or [view.ndim]
        position = unit_axes[-1 if axis == -1 else 0]
        groups = np.moveaxis(views.make_identity_view(x.shape), axis, -1).reshape(-1, x.shape[axis])
        padding = views.round_up_to_power_of_two(x.shape[axis]) - x.shape[axis]
        groups = np.pad(groups, ((0, 1), (0, padding)), constant_values=-1)
        operand_view = groups[view.squeeze(position) if position < view.ndim else view]
        value = self.emit_masked_value(
            x, np.moveaxis(operand_view, -1, position), IDENTITIES[reducer]
        )
        reduction_template = f'reduce_axis({{0}}, {position + 1}, "{reducer}")'
        return self._apply_template(
            f"tl.reshape({reduction_template}, {format_shape(view)})", value
        )

    def _emit_linear(self, node: Node, view: View) -> Variable:
        """Computes only the columns that `view` selects, in its lane order."""
        columns, products = view.ravel(), self._products.setdefault(node, [])
        product = next((x for other, x in products if np.array_equal(other, columns)), None)
        if product is None:
            padded_columns = np.pad(
                columns, (0, max(0, MIN_DOT_SIZE - view.size)), constant_values=-1
            )
            is_inline = self._plan.is_inline_product(node)
            product = (self._emit_inline_product if is_inline else self._emit_gemm)(
                node, padded_columns
            )
            if view.size < MIN_DOT_SIZE:
                count = MIN_DOT_SIZE // view.size
                blocks = f"tl.reshape({{0}}, [ROWS, {count}, {view.size}])"
                first_block = f"tl.where(tl.arange(0, {count})[None, :, None] == 0, {blocks}, 0.0)"
                product = self._apply_template(f"tl.sum({first_block}, 1)", product)
            products.append((columns, product))
        return self._apply_template(f"tl.reshape({{0}}, {format_shape(view)})", product)

    def _emit_inline_product(self, node: Node, columns: View) -> Variable:
        (x, inputs), weight = self.emit_matrix(node.args[0]), node.args[1]
        is_transposed = weight.op == "transpose"
        tensor = Parameter("tensor", weight.args[0] if is_transposed else weight)
        elements = views.make_identity_view(weight.shape[::-1] if is_transposed else weight.shape)
        elements = np.pad(elements if is_transposed else elements.T, (0, 1), constant_values=-1)
        view = elements[inputs[:, None], columns]
        pointers, mask = self.source.emit_address(tensor, weight.type.width, view, None, None)
        load = f"tl.load({pointers}, {mask}, 0.0)" if mask else f"tl.load({pointers})"
        matrix = self.source.assign(Scope.KERNEL, f"tl.reshape({load}, {list(view.shape)})")
        zeros = f"tl.zeros([ROWS, {columns.size}], tl.float32)"
        template = f'accumulate_dot({{0}}, {{1}}, {zeros}, "{self._precision.dot_mode}")'
        return self._apply_template(template, x, matrix)

    def _emit_gemm(self, node: Node, columns: View) -> Variable:
        x, weight = self._stage.find_storage(node.args[0]), node.args[1]
        size, (offsets, mask) = weight.shape[1], self.source.emit_lane_offsets(columns)
        rows = f"{self.source.declare_parameter(Parameter('tensor', x))} + row[:, None] * {size}"
        packed_weight = self.source.declare_parameter(Parameter("packed", weight))
        # Each step loads 64 bytes of a row. A larger block spills registers on sm_80.
        block_size = 64 // self._precision.operand_dtype.itemsize
        return self.source.assign(
            Scope.TILE,
            f"multiply_rows({rows}, is_active[:, None], {packed_weight} + {offsets} * {size},"
            f" {mask or f'{offsets} >= 0'}, {weight.type.width}, {size}, {block_size},"
            f' "{self._precision.dot_mode}", {size > MAX_SINGLE_ACCUMULATOR_INPUTS})',
        )
