"""Emits IR nodes as Python statements, preserving the spec's variable names."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from gnnspec.compiler.backends.pytorch.expressions import (
    ATOM,
    ExpressionEmitter,
    format_literal,
    list_emitted_operands,
)
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.ops import RANDOM
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.passes.analysis.spmm import match_spmm
from gnnspec.compiler.passes.fusion.regions import Region, Unit

_RESERVED = {"F", "feed", "graph", "input_graph", "ops", "self", "step", "torch", *keyword.kwlist}
_RESERVED |= set(dir(builtins))
_MAX_INLINE_SIZE = 4
_ALWAYS_INLINE = ("weight", "input", "sparse", "src", "dst", "origin", "item")
# Ops that consume random numbers or have other side effects, and must stay in order.
_NEVER_INLINE = (*RANDOM, "batch_norm", "require", "scan", "converge", "split")
_NAME_SUFFIXES = {
    **dict.fromkeys(("linear", "matmul", "grouped_matmul", "embed"), "projected"),
    **dict.fromkeys(("add", "sub", "broadcast"), "term"),
    **dict.fromkeys(("mul", "div"), "scaled"),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"), "mask"),
    **dict.fromkeys(("dropout", "apply_dropout"), "dropped"),
    **dict.fromkeys(("slice", "item"), "slice"),
    **{
        "segment_reduce": "pooled",
        "grouped_outer_sum": "pooled",
        "gather": "gathered",
        "concat": "concatenated",
        "where": "selected",
    },
}


def make_identifier(text: str, used_names: Iterable[str] = ()) -> str:
    base_name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_").lstrip("_0123456789") or "x"
    name, suffix, reserved_names = base_name, 1, set(used_names)
    while name in reserved_names or name in _RESERVED:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name


def suggest_name(node: Node, program: Program) -> str:
    if node.op == "weight":
        return "_".join(program.weights[node.attrs.number].name.split(".")[-2:]).replace(
            "_linear", ""
        )
    if node.type.dtype == "index":
        return node.op if node.op in ("src", "dst", "batch") else "index"
    if name := program.arena.names.get(node):
        return name
    if node.op in ("input", "sparse"):
        return str((node if node.op == "input" else node.args[0]).attrs.name)
    if node.type.dtype == "set":
        return "graphs" if node.op == "global" else format_set(node, depth=2)
    if node.op in ("slice", "reshape", "step", "apply_dropout", "dropout", "relu", "rows_of_table"):
        operand = node.args[0]
        if operand.op in ("weight", "sparse") or operand in program.arena.names:
            return suggest_name(operand, program)
    if node.op == "degree":
        return "degree"
    while node.op in ("reshape", "expand", "cast", "relabel"):
        node = node.args[0]
    is_factor = node.op in ("mul", "div") and node.shape == (1,)
    suffix = "factor" if is_factor else _NAME_SUFFIXES.get(node.op, node.op)
    return f"{program.arena.variables.get(node, '')}_{suffix}"


def get_unit_outputs(unit: Unit) -> Sequence[Node]:
    return unit.outputs if isinstance(unit, Region) else (unit,)


class Block:
    """One function body. `external_names` maps nodes defined outside it to their names."""

    def __init__(
        self,
        program: Program,
        units: Sequence[Unit],
        results: Sequence[Node],
        external_names: Mapping[Node, str],
        *,
        dtype: str,
        sparse_products: bool,
        call_region: Callable[[Region], str] | None = None,
        instrument: Callable[[Node, str], str] | None = None,
        loop: int | None = None,
    ) -> None:
        self._program, self._all_units, self._results = program, units, results
        self._options = {"dtype": dtype, "sparse_products": sparse_products}
        self._call_region, self._instrument = call_region, instrument
        self._names = dict(external_names)
        self._live_names = set(external_names.values())
        self.expressions = ExpressionEmitter(program, self._names.get, dtype)
        local_units = [unit for unit in units if unit.loop == loop and unit not in external_names]
        if sparse_products:
            local_nodes = {unit for unit in local_units if isinstance(unit, Node)}
            for node in local_nodes:
                if (product := match_spmm(node)) and node.args[0] in local_nodes:
                    self.expressions.products[node] = product
        self._local_units = self._eliminate_dead_units(local_units)

    def _get_operands(self, unit: Unit) -> list[Node]:
        if isinstance(unit, Region):
            return unit.inputs
        if product := self.expressions.products.get(unit):
            return [unit.args[1], *filter(None, product)]
        if unit.op not in ("scan", "converge"):
            return list_emitted_operands(unit)
        body = [body_unit for body_unit in self._all_units if body_unit.loop == unit.attrs.loop]
        body_operands = (
            node
            for body_unit in body
            for node in (body_unit.inputs if isinstance(body_unit, Region) else body_unit.args)
        )
        return [node for node in (*body_operands, *unit.args) if node.loop is None]

    def _eliminate_dead_units(self, units: list[Unit]) -> list[Unit]:
        live_nodes, live_units = set(self._results), []
        for unit in reversed(units):
            if not live_nodes.isdisjoint(get_unit_outputs(unit)):
                live_units.append(unit)
                live_nodes.update(self._get_operands(unit))
        return live_units[::-1]

    def find_external_operands(self) -> list[Node]:
        defined_nodes = {node for unit in self._local_units for node in get_unit_outputs(unit)}
        used_nodes = [
            *(node for unit in self._local_units for node in self._get_operands(unit)),
            *self._results,
        ]
        return [node for node in dict.fromkeys(used_nodes) if node not in defined_nodes]

    def _select_statements(self) -> list[tuple[Unit, set[Node]]]:
        """Return the units that are not inlined, each with its non-inlined operands."""
        use_counts = Counter(
            [*(n for unit in self._local_units for n in self._get_operands(unit)), *self._results]
        )
        for unit in self._local_units:
            if isinstance(unit, Node) and unit.op in ("scan", "converge"):
                use_counts.update(
                    self._get_operands(unit)
                )  # An inlined operand would be recomputed per iteration.
        inlined_nodes: dict[Node, tuple[int, set[Node]]] = {}
        statements = []
        for unit in self._local_units:
            operand_entries = [
                inlined_nodes.get(node, (0, {node})) for node in self._get_operands(unit)
            ]
            size, operands = (
                1 + sum(entry[0] for entry in operand_entries),
                set[Node]().union(*(entry[1] for entry in operand_entries)),
            )
            if isinstance(unit, Node) and self._should_inline_node(unit, use_counts[unit], size):
                inlined_nodes[unit] = (0 if unit.op in _ALWAYS_INLINE else size), operands
            else:
                statements.append((unit, operands))
        self._returned_nodes = set[Node]().union(
            *(inlined_nodes.get(n, (0, {n}))[1] for n in self._results)
        )
        return statements

    def _should_inline_node(self, node: Node, use_count: int, size: int) -> bool:
        if node.op in _NEVER_INLINE or (self._instrument and node.is_tensor):
            return False
        is_named = node in self._program.arena.names
        if node.op in _ALWAYS_INLINE and not (is_named and node.op == "item"):
            return True
        return use_count == 1 and size <= _MAX_INLINE_SIZE and not is_named

    def emit_lines(self) -> list[str]:
        statements = self._select_statements()
        last_use = {node: i for i, (_, operands) in enumerate(statements) for node in operands}
        defined_nodes: set[Node] = set()
        lines = []
        for position, (unit, operands) in enumerate(statements):
            prelude, value = self._emit_unit(unit)
            for node in operands & defined_nodes:
                if last_use[node] == position and node not in self._returned_nodes:
                    self._live_names.discard(
                        self._names[node]
                    )  # The dead variable's name is reusable.
            if isinstance(unit, Node) and unit.op == "require":
                lines.append(value)
                continue
            defined_nodes.update(get_unit_outputs(unit))
            targets = ", ".join(self._assign_name(node) for node in get_unit_outputs(unit))
            lines += [*prelude, f"{targets} = {value}"]
        return lines

    def _assign_name(self, node: Node) -> str:
        name = self._names[node] = make_identifier(
            suggest_name(node, self._program), self._live_names
        )
        self._live_names.add(name)
        return name

    def _emit_unit(self, unit: Unit) -> tuple[list[str], str]:
        if isinstance(unit, Region):
            assert self._call_region is not None
            arguments = ", ".join(map(self.expressions.emit_operand, unit.inputs))
            return [], f"{self._call_region(unit)}({arguments})"
        if unit.op in ("scan", "converge"):
            return self._emit_loop(unit)
        value = self.expressions.emit_value(unit)
        return [], self._instrument(unit, value) if self._instrument and unit.is_tensor else value

    def _emit_loop(self, loop: Node) -> tuple[list[str], str]:
        format_operand = self.expressions.emit_operand
        state_count = loop.attrs.carry_count if loop.op == "scan" else 1
        carries = loop.args[:state_count]
        results = loop.args[state_count:] if loop.op == "scan" else loop.args[1:2]
        body = [unit for unit in self._all_units if unit.loop == loop.attrs.loop]
        steps = [unit for unit in body if isinstance(unit, Node) and unit.op == "step"]
        external_names = {node: format_operand(node, ATOM) for node in self._get_operands(loop)}
        for node in (*carries, *steps):
            used_names = {*self._live_names, *external_names.values()}
            external_names[node] = make_identifier(suggest_name(node, self._program), used_names)
        body_block = Block(
            self._program,
            body,
            results,
            external_names,
            call_region=self._call_region,
            instrument=self._instrument,
            loop=loop.attrs.loop,
            **self._options,  # type: ignore[arg-type]
        )
        body_block._live_names |= self._live_names
        lines = body_block.emit_lines()
        return_expression = ", ".join(map(body_block.expressions.emit_operand, results))
        lines.append(
            f"return [{return_expression}]" if loop.op == "scan" else f"return {return_expression}"
        )
        header = f"def step({', '.join(external_names[node] for node in (*carries, *steps))}):"
        initial_states, sequences = (
            ", ".join(format_operand(n.args[0]) for n in nodes) for nodes in (carries, steps)
        )
        if loop.op == "scan":
            call = f"ops.scan(step, [{initial_states}], [{sequences}])"
        else:
            attributes = loop.attrs.tolerance, loop.attrs.max_iterations, loop.attrs.message
            options = ", ".join(map(format_literal, attributes))
            call = (
                f"ops.converge(step, {initial_states}, {format_operand(loop.args[2])}, {options})"
            )
        return ["", header, *(f"    {line}" for line in lines), ""], call
