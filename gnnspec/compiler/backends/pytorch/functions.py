"""Emits each fused region twice: as a readable function, and as the region IR of its kernels."""

import ast
import hashlib
from textwrap import dedent, indent

from gnnspec.compiler.backends.pytorch.blocks import Block, make_identifier, suggest_name
from gnnspec.compiler.backends.pytorch.expressions import ExpressionEmitter
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.compiler.passes.fusion.outlining import outline_region
from gnnspec.compiler.passes.fusion.regions import Region


def format_function(header: str, lines: list[str]) -> str:
    return f"def {header}:\n" + indent("\n".join(lines), "    ")


def compute_function_checksum(source: str) -> str:
    """A checksum of the code in `source`, independent of formatting and comments."""
    [function] = ast.parse(dedent(source)).body
    return hashlib.sha256(ast.unparse(function).encode()).hexdigest()[:12]


def emit_reference_function(region: RegionIR, name: str) -> str:
    """A function with one statement for each node, which returns a tuple of the outputs."""
    names = {node: f"arguments[{position}]" for node, position in region.arguments.items()}
    nodes = sort_topologically(region.outputs)
    keys = {node.args[1] for node in nodes if node.op == "apply_dropout"}
    first_float = next(x for x in names if x.type.dtype == "float" and x not in keys)
    emitter, lines = ExpressionEmitter(None, names.get, f"{names[first_float]}.dtype"), []
    for number, node in enumerate(nodes):
        if node not in names and node.op not in ("nodes", "constant"):
            lines.append(f"value{number} = {emitter.emit_value(node)}")
            names[node] = f"value{number}"
    lines.append(f"return ({', '.join(names[node] for node in region.outputs)},)")
    return format_function(f"{name}(*arguments)", lines)


class RegionFunctions:
    """Regions with the same region IR share one function."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._names: dict[str, str] = {}
        self.definitions: list[str] = []
        self.ir_statements: list[str] = []

    def get_name(self, region: Region) -> str:
        text = outline_region(region).serialize()
        if text not in self._names:
            arena, last = self._program.arena, region.outputs[-1]
            node_names = [
                arena.names[node] for node in (*region.nodes, last) if node in arena.names
            ]
            variable = node_names[-1] if node_names else arena.variables[last] or "rows"
            verb = "aggregate" if region.index else "compute"
            # No local variable starts with an underscore, so none shadows a function.
            used_names = (name[1:] for name in self._names.values())
            name = self._names[text] = "_" + make_identifier(f"{verb}_{variable}", used_names)
            self.definitions.append(source := self._emit_function(region, name))
            checksum = compute_function_checksum(source)
            self.ir_statements.append(f'{name}.attach_ir("{checksum}", """\n{text}\n""")')
        return self._names[text]

    def _emit_function(self, region: Region, name: str) -> str:
        parameters: dict[Node, str] = {}
        for node in region.inputs:
            suggestion = suggest_name(node, self._program)
            parameters[node] = make_identifier(suggestion, parameters.values())
        floats = (x for x in region.inputs if x.type.dtype == "float" and x.op != "dropout_keys")
        block = Block(
            self._program,
            region.nodes,
            region.outputs,
            parameters,
            dtype=f"{parameters[next(floats)]}.dtype",
            sparse_products=True,
            loop=region.loop,
        )
        lines = block.emit_lines()
        lines.append(f"return {', '.join(map(block.expressions.emit_operand, region.outputs))}")
        return "@fused\n" + format_function(f"{name}({', '.join(parameters.values())})", lines)
