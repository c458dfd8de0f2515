"""Emits the statements that compute the values of one loop nest, in full or strip by strip."""

from collections.abc import Mapping
from functools import reduce
from itertools import count, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.kernels.cpu.body import VIEW_OPS, Block, Body, get_column_count, locate_operands
from gnnspec.kernels.cpu.frame import Operand
from gnnspec.kernels.cpu.schedule import Stage
from gnnspec.kernels.cpu.target import PREFETCH_DISTANCE

COMBINE_OPS = {"sum": "add", "max": "maximum", "min": "minimum"}
EXPENSIVE_OP_COST = 12
"""The typical number of instructions for one vector of a transcendental function."""


class Strip(NamedTuple):
    """The elements of a value that one iteration of `block` handles."""

    block: Block
    coordinates: tuple[int, ...] = ()
    """The position on each axis. On the last one, it is the first column of the loop."""

    @property
    def is_full_value(self) -> bool:
        return self.block.column_count is None

    def replace_coordinate(self, axis: int, coordinate: int) -> "Strip":
        index = list(self.coordinates)
        index[axis] = coordinate
        return Strip(self.block, tuple(index))

    def compute_flat_index(self, shape: Shape) -> int:
        return sum(k * prod(shape[axis + 1 :]) for axis, k in enumerate(self.coordinates))

    def format_address(self, base: str, shape: Shape) -> str:
        if self.is_full_value:
            return base
        return f"{base} + offset + {4 * self.compute_flat_index(shape)}"

    def format_width(self, shape: Shape) -> str:
        return str(prod(shape)) if self.is_full_value else "lanes"


class ValueEmitter:
    """Names are numbered in order of use, so equal loop nests have equal source."""

    def __init__(self, stage: Stage, fields: Mapping[Node, str], unrolls_edges: bool) -> None:
        self._stage, self._spec, self._fields = stage, stage.spec, fields
        is_on_edges = stage.spec.is_on_edges
        self.row_body = Body(True, stage.is_loaded, lambda x: not is_on_edges(x))
        self.edge_body = Body(not unrolls_edges, stage.is_loaded, is_on_edges)
        self.prologue: list[str] = []
        self.parameters: dict[Operand, str] = {}
        self._numbers = count()
        self._values: dict[Node, str] = {}
        self._addresses: dict[Node, str] = {}
        self._strips: dict[tuple[Node, int | None, tuple[int, ...]], tuple[str, Block]] = {}
        self._spills: dict[str, str] = {}

    def get_body(self, node: Node) -> Body:
        return self.edge_body if self._spec.is_on_edges(node) else self.row_body

    def get_parameter(self, operand: Operand) -> str:
        return self.parameters.setdefault(operand, f"p{len(self.parameters)}")

    def define_variable(self, lines: list[str], expression: str) -> str:
        name = f"t{next(self._numbers)}"
        lines.append(f"{name} = {expression}")
        return name

    def _intern_value(self, block: Block, expression: str) -> str:
        if expression.isidentifier():
            return expression
        if expression not in block.variables:
            block.variables[expression] = self.define_variable(block.lines, expression)
        return block.variables[expression]

    def allocate_row(self, width: int) -> str:
        return self.define_variable(self.prologue, f"allocate_stack({4 * width})")

    def _get_index_variable(self, node: Node) -> str:
        return "edge" if self._spec.is_on_edges(node) else "row"

    def format_buffer_address(self, node: Node) -> str:
        base = self.get_parameter(f"{self._fields[node]}_tile")
        return f"{base} + {self._get_index_variable(node)} * {4 * node.type.width}"

    def emit_indirect_address(self, field: str, stride: str, index: Node | None, node: Node) -> str:
        """The address of the row that `index` selects, or of the edge for the segment index."""
        assert index is not None
        base, table = self.get_parameter(field), self.get_parameter(self._fields[index])
        block, on_edges = self.get_body(node).get_block(0), self._spec.is_on_edges(node)
        position, length = ("edge", "edge_count") if on_edges else ("row", "row_count")
        load = "load_int32" if on_edges and index is not self._spec.segment_index else "load_int64"
        if self._stage.register_prefetch(field):
            last = f"{self.get_parameter(length)} - 1"
            later = f"{load}({table}, select_smaller({position} + {PREFETCH_DISTANCE}, {last}))"
            address = f"{base} + {self._intern_value(block, later)} * {stride}"
            block.lines.append(f"prefetch({address}, {node.type.width})")
        return f"{base} + {self._intern_value(block, f'{load}({table}, {position})')} * {stride}"

    def emit_address(self, node: Node) -> str:
        """The address of the node's row. A row without a buffer is stored on the stack."""
        if node not in self._addresses:
            block = self.get_body(node).get_block(0)
            self._addresses[node] = self._intern_value(block, self._emit_row_address(node))
        return self._addresses[node]

    def _emit_row_address(self, node: Node) -> str:
        spec = self._spec
        if self._stage.is_buffered(node):
            return self.format_buffer_address(node)
        if node in spec.arguments and node.domain is None:
            return self.get_parameter(self._fields[node])
        if node in spec.arguments:
            stride = self.get_parameter(f"{self._fields[node]}_stride")
            if self._stage.schedule.is_sequential(node):
                base = self.get_parameter(self._fields[node])
                return f"{base} + {self._get_index_variable(node)} * {stride}"
            return self.emit_indirect_address(self._fields[node], stride, spec.segment_index, node)
        if self._stage.is_loaded(node):
            field = self._fields[node.args[0]]
            stride = self.get_parameter(f"{field}_stride")
            return self.emit_indirect_address(field, stride, node.args[1], node)
        if node.op in (*VIEW_OPS, "gather"):
            return self.emit_address(node.args[0])
        self.emit_store(node, address := self.allocate_row(node.type.width))
        return address

    def skip_views(self, node: Node) -> Node:
        while node.op in VIEW_OPS and not self._stage.is_loaded(node):
            node = node.args[0]
        return node

    def list_strips(self, node: Node) -> list[Strip]:
        """Strips that cover the node, in the earliest blocks that can compute them."""
        body = self.get_body(node)
        phase = body.get_phase(node)
        if not body.is_wide(node) or node.op == "transpose":
            return [Strip(body.get_block(phase))]
        return [
            Strip(body.get_block(phase, stop - start), (*index, start))
            for start, stop in pairwise(sorted(body.get_boundaries(node)))
            for index in product(*map(range, node.shape[:-1]))
        ]

    def emit_store(self, node: Node, address: str, reducer: str | None = None) -> None:
        """Stores the node at `address`, or combines it with the stored row by `reducer`."""
        node = self.skip_views(node)
        address = self._intern_value(self.get_body(node).get_block(0), address)
        for strip in self.list_strips(node):
            target = strip.format_address(address, node.shape)
            if reducer:
                total = f"load({target}, {strip.format_width(node.shape)})"
                value = self.emit_reduction_step(reducer, total, node, strip)
            else:
                value = self._emit_operand(node, node.shape, strip)
            strip.block.lines.append(f"store({target}, {value})")

    def emit_reduction_step(self, reducer: str, total: str, x: Node, strip: Strip) -> str:
        if reducer == "sum" and x.op == "mul" and not self._stage.is_loaded(x):
            factors = ", ".join(self._emit_operand(arg, x.shape, strip) for arg in x.args)
            return f"fma_({factors}, {total})"
        return f"{COMBINE_OPS[reducer]}_({total}, {self._emit_operand(x, x.shape, strip)})"

    def _emit_operand(self, x: Node, shape: Shape, strip: Strip) -> str:
        """`strip` of `x`, after it is broadcast to `shape`."""
        if x.op == "constant":
            return self._emit_constant(x.attrs.value, strip.format_width(shape))
        if not strip.is_full_value:
            index = strip.coordinates[len(strip.coordinates) - len(x.shape) :]
            index = tuple(k if size > 1 else 0 for k, size in zip(index, x.shape, strict=True))
            return self._emit_strip(x, Strip(strip.block, index))
        value, sizes = self.emit_value(x), (1,) * (len(shape) - len(x.shape)) + x.shape
        for axis in reversed(range(len(shape))):
            if sizes[axis] != shape[axis]:
                repeated_value = f"repeat_axis({value}, {shape[axis]}, {prod(shape[axis + 1 :])})"
                value = self._intern_value(strip.block, repeated_value)
        return value

    def _emit_constant(self, number: float, width: str) -> str:
        """Most constants are parameters, so loop nests with different constants share code."""
        if number in (0, 1):
            return f'splat("{float(number)}", {width})'
        bits = int(np.array(number, np.float32).view(np.int32))
        return f"splat_bits({self.get_parameter(bits)}, {width})"

    def _emit_elementwise(self, node: Node, strip: Strip) -> str:
        operands = [self._emit_operand(arg, node.shape, strip) for arg in node.args]
        if node.op == "expand":
            return operands[0]
        width = strip.format_width(node.shape)
        operands += (self._emit_constant(number, width) for number in node.attrs)
        strip.block.extra_cost += EXPENSIVE_OP_COST * has_trait(node, Trait.EXPENSIVE)
        return f"{node.op}_({', '.join(operands)})"

    def emit_value(self, node: Node) -> str:
        """A variable that holds all of the node's elements."""
        if node not in self._values:
            body = self.get_body(node)
            block = body.get_block(body.get_phase(node) + body.is_strip_mined(node))
            self._values[node] = self._intern_value(block, self._emit_full_value(node, block))
        return self._values[node]

    def _emit_full_value(self, node: Node, block: Block) -> str:
        body = self.get_body(node)
        if node.op == "constant":
            return self._emit_constant(node.attrs.value, str(node.type.width))
        if self._stage.is_loaded(node) or body.is_strip_mined(node):
            return f"load({self.emit_address(node)}, {node.type.width})"
        if node.op in ELEMENTWISE or node.op == "expand":
            return self._emit_elementwise(node, Strip(block))
        if body.reduces_strips(node):
            return self._emit_strip_reduction(node)
        x, attrs = node.args[0], node.attrs
        value = self.emit_value(x)
        match node.op:
            case "gather" | "reshape" | "cast":
                return value
            case "apply_dropout":
                return f"apply_dropout({value}, {self.emit_value(node.args[1])}, {attrs.rate})"
            case "transpose":
                return f"transpose({value}, {x.shape[-2]}, {x.shape[-1]})"
            case "slice":
                return (
                    f"slice_axis({value}, {_format_axis_layout(node)}, {attrs.start}, {attrs.stop})"
                )
            case "pad":
                return (
                    f"pad_axis({value}, {_format_axis_layout(node)}, {attrs.before}, {attrs.after})"
                )
            case "reduce_axis":
                combine_op = COMBINE_OPS[attrs.reducer]
                return f'reduce_axis({value}, "{combine_op}", {_format_axis_layout(node)})'
        assert node.op == "concat", node.op
        operands = ", ".join(map(self.emit_value, node.args))
        return f"concat({prod(node.shape[: attrs.axis])}, {operands})"

    def _emit_strip_reduction(self, node: Node) -> str:
        body, x = self.get_body(node), node.args[0]
        phase, size = body.get_phase(node) - 1, x.shape[-1]
        reduction = self.define_variable(
            body.get_block(phase).lines,
            f'StripReduction("{COMBINE_OPS[node.attrs.reducer]}", {node.type.width})',
        )
        emit_strip = self._load_strip if len(body.get_boundaries(x)) > 2 else self._emit_strip
        block = body.get_block(phase, size)
        for row, index in enumerate(product(*map(range, x.shape[:-1]))):
            value = emit_strip(x, Strip(block, (*index, 0)))
            block.lines.append(f"{reduction}.update({row}, {value})")
        return f"{reduction}.finish()"

    def _load_strip(self, node: Node, strip: Strip) -> str:
        address = strip.format_address(self.emit_address(node), node.shape)
        return self._intern_value(strip.block, f"load({address}, lanes)")

    def _emit_strip(self, node: Node, strip: Strip) -> str:
        block = strip.block
        if node.op == "constant":
            return self._emit_constant(node.attrs.value, "lanes")
        if get_column_count(node) == 1:
            lane = strip.compute_flat_index(node.shape)
            return self._intern_value(block, f"repeat_lane({self.emit_value(node)}, {lane}, lanes)")
        if not block.body.is_strip_mined(node):
            return self._load_strip(node, strip)
        key = node, block.column_count, strip.coordinates
        if key not in self._strips or self._strips[key][1].phase > block.phase:
            value = self._intern_value(block, self._compute_strip(node, strip))
            if node.op not in ELEMENTWISE and node.op not in ("reduce_axis", "apply_dropout"):
                return value  # `node` only selects operand elements, so it is not cached.
            self._strips[key] = value, block
        value, source_block = self._strips[key]
        if source_block is block:
            return value
        if value not in self._spills:
            self._spills[value] = self.allocate_row(block.column_count or 0)
            source_block.lines.append(f"store({self._spills[value]} + offset, {value})")
        return self._intern_value(block, f"load({self._spills[value]} + offset, lanes)")

    def _compute_strip(self, node: Node, strip: Strip) -> str:
        if node.op in ELEMENTWISE or node.op == "expand":
            return self._emit_elementwise(node, strip)
        x, attrs = node.args[0], node.attrs
        if node.op in VIEW_OPS:
            index = np.unravel_index(strip.compute_flat_index(node.shape), x.shape)
            return self._emit_strip(x, Strip(strip.block, tuple(map(int, index))))
        if node.op == "apply_dropout":
            operands = f"{self._emit_strip(x, strip)}, {self.emit_value(node.args[1])}"
            offset = f"offset + {4 * strip.compute_flat_index(node.shape)}"
            return f"apply_dropout({operands}, {attrs.rate}, {offset})"
        if node.op == "reduce_axis":
            terms = (
                self._emit_strip(x, strip.replace_coordinate(attrs.axis, k))
                for k in range(x.shape[attrs.axis])
            )
            op = COMBINE_OPS[attrs.reducer]
            return reduce(lambda a, b: self._intern_value(strip.block, f"{op}_({a}, {b})"), terms)
        for operand, start in locate_operands(node, attrs.axis):
            if 0 <= (position := strip.coordinates[attrs.axis] - start) < operand.shape[attrs.axis]:
                return self._emit_strip(operand, strip.replace_coordinate(attrs.axis, position))
        assert node.op == "pad", node.op
        return self._emit_constant(0, "lanes")


def _format_axis_layout(node: Node) -> str:
    """The size of the operand's axis `node.attrs.axis`, and its stride in elements."""
    shape, axis = node.args[0].shape, node.attrs.axis
    return f"{shape[axis]}, {prod(shape[len(shape) + axis + 1 :])}"
