"""Emits one loop nest of a CPU kernel: a loop over a tile's rows, and over their edges."""

from collections.abc import Callable, Mapping
from functools import partial

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.kernels.cpu.body import indent_lines
from gnnspec.kernels.cpu.frame import Operand
from gnnspec.kernels.cpu.schedule import MATMUL_OPS, Stage
from gnnspec.kernels.cpu.target import LANES
from gnnspec.kernels.cpu.values import COMBINE_OPS, EXPENSIVE_OP_COST, ValueEmitter

_MAX_UNROLLED_COST = 64
"""An edge loop of up to this many vector instructions is unrolled, to reduce in registers."""


class LoopNest:
    """`fields` names the frame field of each tensor and index."""

    def __init__(self, stage: Stage, fields: Mapping[Node, str]) -> None:
        self._stage, self._spec = stage, stage.spec
        self._row_prologue: list[str] = []
        self._row_epilogue: list[str] = []
        self._epilogue: list[str] = []
        self._segment_sums: list[str] = []
        tasks = self._list_tasks()
        nodes = sort_topologically((x for x, _ in tasks), stage.list_operands)
        self._values = values = ValueEmitter(stage, fields, self._should_unroll_edges(nodes))

        # Emit in phase order, so that a strip loop can reuse the values of earlier strip loops.
        def get_phase(node: Node) -> int:
            return values.get_body(node).get_phase(node)

        phases = [(get_phase(values.skip_views(x)), emit) for x, emit in tasks]
        phases += [
            (get_phase(x) - 1, partial(values.emit_value, x))
            for x in nodes
            if values.get_body(x).reduces_strips(x)
        ]
        for _, emit in sorted(phases, key=lambda pair: pair[0]):
            emit()

    def _list_tasks(self) -> list[tuple[Node, Callable[[], object]]]:
        """Each value that the loop nest stores or reduces, with its emitter function."""
        spec, stage = self._spec, self._stage
        tasks: list[tuple[Node, Callable[[], object]]] = []
        for node in stage.list_buffers():
            if node in spec.arguments or node.op not in ("linear", "segment_reduce"):
                tasks.append((node, partial(self._emit_buffer_store, node)))
            elif node.op == "segment_reduce":
                tasks.append((node.args[0], partial(self._emit_segment_reduction, node)))
        for node, slot in stage.list_outputs():
            if not spec.is_accumulated(node):
                tasks.append((node, partial(self._emit_edge_store, node, f"out{slot}")))
            elif node.op not in MATMUL_OPS:
                tasks.append((node.args[0], partial(self._emit_accumulation, node, f"local{slot}")))
        return tasks

    def _should_unroll_edges(self, nodes: list[Node]) -> bool:
        cost = sum(
            -(-x.type.width // LANES)
            * (EXPENSIVE_OP_COST if has_trait(x, Trait.EXPENSIVE) and not is_loaded else 1)
            for x in nodes
            for is_loaded in [self._stage.is_loaded(x)]
            if self._spec.is_on_edges(x) and x.op != "reshape"
        )
        has_reduction = any(x.op == "segment_reduce" for x in self._stage.list_buffers())
        return has_reduction and cost <= _MAX_UNROLLED_COST

    def format_function(self) -> tuple[str, list[Operand]] | None:
        """The source of `run_loop_nest` and its operands, or None if it has no effect."""
        values = self._values
        body = [*self._row_prologue, *values.row_body.format_lines()]
        if edge_lines := values.edge_body.format_lines():
            offsets = values.get_parameter("offsets")
            body = [
                f"start, stop = load_int64({offsets}, row), load_int64({offsets}, row + 1)",
                *body,
                f"for edge in iterate_segment(start, stop, [{', '.join(self._segment_sums)}]):",
                *indent_lines(edge_lines),
                *self._row_epilogue,
            ]
        if not body:
            return None
        first, last = map(values.get_parameter, ("first_row", "last_row"))
        loop = [f"for row in iterate_range({first}, {last}):", *indent_lines(body)]
        signature = f"def run_loop_nest({', '.join(values.parameters.values())}):"
        lines = [signature, *indent_lines([*values.prologue, *loop, *self._epilogue])]
        return "\n".join(lines), list(values.parameters)

    def _emit_buffer_store(self, node: Node) -> None:
        self._values.emit_store(node, self._values.format_buffer_address(node))

    def _emit_edge_store(self, node: Node, field: str) -> None:
        stride, index = str(4 * node.type.width), self._spec.segment_index
        self._values.emit_store(
            node, self._values.emit_indirect_address(field, stride, index, node)
        )

    def _emit_segment_reduction(self, node: Node) -> None:
        values, reducer, width = self._values, node.attrs.reducer, node.type.width
        x, total = values.skip_views(node.args[0]), None
        address = values.define_variable(self._row_prologue, values.format_buffer_address(node))
        identity = f'make_identity("{COMBINE_OPS[reducer]}", 1)'
        if reducer != "sum":
            identity = f"zero_if_empty({identity}, stop - start)"
        if values.edge_body.is_wide(x):
            self._row_prologue.append(f"fill_row({address}, {width}, {identity})")
            values.emit_store(x, address, reducer)
        else:
            initial_value = f"repeat_lane({identity}, 0, {width})"
            total = self._emit_reduction(self._row_prologue, initial_value, reducer, x)
            self._row_epilogue.append(f"store({address}, {total}.load())")
        if reducer == "sum":
            self._segment_sums.append(f"({address}, {width}, {total})")

    def _emit_reduction(self, lines: list[str], initial_value: str, reducer: str, x: Node) -> str:
        """Reduces a narrow value in registers. `lines` is where the total is initialized."""
        values = self._values
        total = values.define_variable(lines, f"RowVariable({initial_value})")
        [strip] = values.list_strips(x)
        value = values.emit_reduction_step(reducer, f"{total}.load()", x, strip)
        strip.block.lines.append(f"{total}.store({value})")
        return total

    def _emit_accumulation(self, node: Node, field: str) -> None:
        values, width = self._values, node.type.width
        x, target = values.skip_views(node.args[0]), values.get_parameter(field)
        if node.op == "segment_reduce":
            address = values.emit_indirect_address(field, str(4 * width), node.args[1], x)
            values.emit_store(x, address, "sum")
        elif node.op != "row_sum":
            values.emit_store(x, f"{target} + row * {4 * width}", "sum")
        elif values.get_body(x).is_wide(x):
            # A per-tile sum has less rounding error than a per-partition sum.
            total = values.allocate_row(width)
            values.prologue.append(f'fill_row({total}, {width}, splat("0", 1))')
            values.emit_store(x, total, "sum")
            self._epilogue.append(f"accumulate_row({target}, {total}, {width})")
        else:
            total = self._emit_reduction(values.prologue, f'splat("0", {width})', "sum", x)
            self._epilogue.append(f"accumulate({target}, {total}.load())")
