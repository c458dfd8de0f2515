"""Emits a program as a Python module: the source that `compile` runs and `-o model.py` writes."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from textwrap import indent

from gnnspec.compiler.backends.pytorch.blocks import Block, make_identifier, suggest_name
from gnnspec.compiler.backends.pytorch.expressions import format_literal
from gnnspec.compiler.backends.pytorch.functions import RegionFunctions, format_function
from gnnspec.compiler.backends.pytorch.layout import wrap_source
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.compiler.passes import optimize_for_backend
from gnnspec.compiler.passes.fusion.kernels import partition_kernels
from gnnspec.compiler.passes.fusion.legalization import share_dropout_keys
from gnnspec.compiler.passes.fusion.regions import Region, Unit
from gnnspec.compiler.passes.unreferenced_rows import mask_unreferenced_inputs
from gnnspec.runtime.interface import Input, Output

_IMPORTS = {
    "types": ["SimpleNamespace"],
    "gnnspec.nn": [
        *("Index", "Input", "Interface", "Model", "Output"),
        *("constant", "fused", "normal", "ops", "uniform"),
    ],
}
TITLE_SUFFIX = ', compiled by gnnspec."""'
"""Identifies an emitted file, which a later export may replace."""
_IR_COMMENT = "# Kernels are generated from this region IR. An edited function runs as written."
_IMPORTED = {name for names in _IMPORTS.values() for name in names}


def get_class_name(program: Program) -> str:
    return make_identifier(program.name, _IMPORTED)


def emit_source(
    program: Program, optimize: bool = True, instrument: Callable[[Node, str], str] | None = None
) -> str:
    program.require_sizes()
    units: Sequence[Unit]
    if optimize:
        program = mask_unreferenced_inputs(program, optimize_for_backend(program))
        program, units = partition_kernels(program)
    else:
        program = share_dropout_keys(program)
        units = program.list_nodes()
    functions = RegionFunctions(program)
    dynamic_units = [unit for unit in units if isinstance(unit, Region) or not unit.static]

    def make_forward_block(external_names: dict[Node, str]) -> Block:
        return Block(
            program,
            dynamic_units,
            program.roots,
            external_names,
            dtype="graph.dtype",
            sparse_products=optimize,
            call_region=functions.get_name,
            instrument=instrument,
        )

    fields = _name_graph_fields(make_forward_block({}).find_external_operands(), program)
    endpoint_indices = [
        node
        for node in sort_topologically(program.roots)
        if _is_endpoint_index(node) and node.args[0] in fields
    ]
    external_names = {node: f"graph.{name}" for node, name in fields.items()}
    external_names |= {
        node: f"{external_names[node.args[0]]}.{node.op}" for node in endpoint_indices
    }
    body = make_forward_block(external_names)
    results = program.outputs
    statements = body.emit_lines()
    # Static values are cached between calls, and a caller may mutate an output.
    return_expression = ", ".join(
        f"{format_literal(name)}: {body.expressions.emit_operand(x)}{'.clone()' * x.static}"
        for name, x in results.items()
    )
    statements = [
        "feed, graph = self.load_inputs(feed)",
        *statements,
        f"return {{{return_expression}}}",
    ]

    static = sort_topologically(fields)
    index = Block(
        program,
        static,
        list(fields),
        {},
        dtype="input_graph.dtype",
        sparse_products=optimize,
        instrument=instrument,
    )
    indexing = index.emit_lines()
    field_arguments = [
        f"{name}={index.expressions.emit_operand(node)}" for node, name in fields.items()
    ]
    field_arguments = ["dtype=input_graph.dtype", "row_masks={}", *field_arguments]
    indexing.append(f"return SimpleNamespace({', '.join(field_arguments)})")

    methods = [
        _emit_declarations(program),
        format_function("__init__(self)", ["super().__init__()", *_emit_weights(program)]),
        format_function("index_graph(self, input_graph)", indexing),
        format_function("forward(self, feed)", statements),
    ]
    model = f"class {get_class_name(program)}(Model):\n" + indent("\n\n".join(methods), "    ")
    code = "\n\n\n".join([*functions.definitions, model])
    title = f'"""The model {get_class_name(program)}{TITLE_SUFFIX}'
    source = wrap_source(f"{title}\n\n{_emit_imports(code)}\n\n\n{code}\n")
    ir_section = "\n\n".join([_IR_COMMENT, *functions.ir_statements])
    return f"{source}\n\n{ir_section}\n" if functions.ir_statements else source


def _is_endpoint_index(node: Node) -> bool:
    return node.op in ("src", "dst")


def _name_graph_fields(static_operands: list[Node], program: Program) -> dict[Node, str]:
    """Names the static values that `forward` reads. An edge set provides both endpoint indices."""
    fields: dict[Node, str] = {}
    used_names = {"dtype", "row_masks"}
    for node in dict.fromkeys(
        node.args[0] if _is_endpoint_index(node) else node for node in static_operands
    ):
        fields[node] = make_identifier(suggest_name(node, program), used_names)
        used_names.add(fields[node])
    return fields


def _emit_imports(code: str) -> str:
    def is_used(name: str) -> bool:
        return re.search(rf"(?<![\w.]){name}(?=[.(),\n])", code) is not None

    lines = [
        f"from {module} import {', '.join(referenced_names)}"
        for module, names in _IMPORTS.items()
        if (referenced_names := [name for name in names if is_used(name)])
    ]
    libraries = {"torch": "import torch", "F": "import torch.nn.functional as F"}
    groups = [lines[:1], [line for name, line in libraries.items() if is_used(name)], lines[1:]]
    return "\n\n".join("\n".join(group) for group in groups if group)


def _emit_declarations(program: Program) -> str:
    def format_value(value: object) -> str:
        if isinstance(value, tuple) and len(value) > 1:
            return f"({', '.join(map(format_literal, value))})"
        return format_literal(value)

    def format_record(entry: Input | Output) -> str:
        fields = [
            format_literal(value)
            if field.default is dataclasses.MISSING
            else f"{field.name}={format_value(value)}"
            for field in dataclasses.fields(entry)
            if (value := getattr(entry, field.name)) != field.default
        ]
        return f"        {type(entry).__name__}({', '.join(fields)}),"

    lines = ["interface = Interface("]
    for side in ("inputs", "outputs"):
        lines += [f"    {side}=(", *map(format_record, getattr(program.interface, side)), "    ),"]
    lines.append(")")
    if sparse := [node.args[0].attrs.name for node in program.list_nodes() if node.op == "sparse"]:
        lines.append(f"sparse_inputs = ({', '.join(map(format_literal, sparse))},)")
    if any(node.op == "training" or has_trait(node, Trait.RANDOM) for node in program.list_nodes()):
        lines.append("reads_training_mode = True")
    return "\n".join(lines)


def _emit_weights(program: Program) -> list[str]:
    lines = []
    for weight in program.weights.values():
        arguments = ", ".join(map(str, (float(f"{weight.init.size:.7g}"), *weight.shape)))
        buffer = "" if weight.learned else ", learned=False"
        initializer = f"{weight.init.kind}({arguments})"
        lines.append(f"self.add_weight({format_literal(weight.name)}, {initializer}{buffer})")
    return lines
