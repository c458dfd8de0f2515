"""Builds an explanation as tables, shared by the text and HTML renderers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod

from gnnspec.compiler.backends.onnx.description import describe_interface
from gnnspec.compiler.backends.svg.dataflow import Box, build_dataflow
from gnnspec.compiler.backends.svg.named_values import (
    get_user_span,
    iter_named_tensors,
    list_source_nodes,
)
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.passes import optimize_for_backend
from gnnspec.compiler.passes.inference import convert_to_inference
from gnnspec.core.diagnostics import Span
from gnnspec.runtime.interface import Interface
from gnnspec.tools.explain.costs import CostKey, count_operations
from gnnspec.tools.explain.memory import (
    MIN_OVERSIZE_RATIO,
    GraphSize,
    find_oversized_values,
    format_bytes,
    list_stored_values,
)
from gnnspec.tools.explain.receptive_field import Depth, compute_depths
from gnnspec.tools.explain.rewrites import (
    CompiledProgram,
    compile_explained_program,
    list_optimizations,
)

Cell = str | int | Span
"""A `Span` cell is rendered as its line number."""

_MAX_LISTED_ITEMS = 12


@dataclass(frozen=True)
class Section:
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[Cell, ...]]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Explanation:
    name: str
    summary: Sequence[str]
    sections: Sequence[Section]
    sources: Mapping[str, str]
    """Non-library source files, with the main spec first."""
    flow: Sequence[Box] = ()

    def format_cell(self, cell: Cell) -> str:
        if isinstance(cell, Span):
            name = cell.source.path.name
            return str(cell.line) if name == next(iter(self.sources)) else f"{name}:{cell.line}"
        return f"{cell:,}" if isinstance(cell, int) else cell


def explain_program(program: Program, counts: Mapping[str, int] | None = None) -> Explanation:
    """`counts` maps each set name to its row count, and `time` to the step count."""
    size, compiled = GraphSize.resolve(program, counts or {}), compile_explained_program(program)
    nodes, flow = list_source_nodes(program), build_dataflow(program)
    tensors = iter_named_tensors(program, nodes)
    outputs = {name: node for name, node, assignment in tensors if assignment.kind == "output"}
    depth_by_output = compute_depths(nodes, outputs.values())
    hops = format_count(max(output_depth.hops for output_depth in depth_by_output.values()), "hop")
    parameter_count = sum(
        prod(weight.shape) for weight in program.weights.values() if weight.learned
    )
    is_unbounded = any(depth.is_unbounded for depth in depth_by_output.values())
    summary = [
        program.span.source.path.name,
        format_count(parameter_count, "parameter"),
        f"{'at least ' * is_unbounded}{hops} deep",
        *(f"{name} = {value}" for name, value in program.overrides.items()),
    ]
    sections = [
        *build_interface_sections(
            program.interface, describe_interface(program.interface, program.targets)
        ),
        *_build_loss_sections(program),
        _build_values_section(program, nodes, size),
        _build_order_section(program, flow),
        _build_parameters_section(program, nodes, parameter_count),
        Section(
            "Depth",
            ("output", "reach"),
            [(n, _format_depth(depth_by_output[x])) for n, x in outputs.items()],
        ),
        _build_cost_section(program),
        _build_memory_section(program, compiled, size),
        _build_optimiser_section(program, compiled),
    ]
    sources = {name: file.text for name, file in program.sources.items() if not file.is_library}
    return Explanation(program.name, summary, sections, sources, flow)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_truncated_items(
    items: Iterable[str], separator: str = ", ", max_items: int = _MAX_LISTED_ITEMS
) -> str:
    item_list = list(items)
    return separator.join(
        item_list
        if len(item_list) <= max_items
        else [*item_list[: max_items - 2], "...", item_list[-1]]
    )


def build_interface_sections(
    interface: Interface, descriptions: Mapping[str, str]
) -> list[Section]:
    names_by_title = {
        "Inputs": [input_spec.name for input_spec in interface.inputs],
        "Outputs": [output.name for output in interface.outputs],
    }
    return [
        Section(title, ("name", "tensor"), [(name, descriptions[name]) for name in names])
        for title, names in names_by_title.items()
    ]


def _build_loss_sections(program: Program) -> list[Section]:
    settings = program.settings
    rows = [(name, f"{factor:g} times its mean") for name, factor in settings.loss_terms.items()]
    rows += (
        (name, f"known labels; each epoch hides and scores {fraction:.0%}")
        for name, fraction in settings.known_labels.items()
    )
    return [Section("Objective", ("name", "use in training"), rows)] if rows else []


def _get_line_sort_key(span: Span, program: Program) -> tuple[bool, str, int]:
    return span.source is not program.span.source, str(span.source.path), span.line


def _build_values_section(program: Program, nodes: list[Node], size: GraphSize) -> Section:
    types: dict[tuple[Span, str], dict[str, int]] = {}
    for name, node, assignment in iter_named_tensors(program, nodes):
        span = assignment.site[-1]
        # A `message` statement is reported at the `aggregate` statement that follows it.
        is_unnamed = assignment.kind == "message" and not span.text.startswith("aggregate")
        if not (span.source.is_library or is_unnamed):
            name = name.partition("[")[0] + "[...]" if "[" in name else name
            types.setdefault((span, name), {})[format_type(node.type)] = size.count_bytes(node)
    keys = sorted(types, key=lambda key: (_get_line_sort_key(key[0], program), key[0].start))
    rows = [
        (*key, join_truncated_items(types[key], "; ", 4), format_bytes(max(types[key].values())))
        for key in keys
    ]
    return Section("Values", ("line", "name", "shape and set", "memory"), rows)


def _build_memory_section(program: Program, compiled: CompiledProgram, size: GraphSize) -> Section:
    stored = list_stored_values(compiled.units)
    oversized = set(find_oversized_values(compiled.program, stored))
    lines: dict[tuple[bool, str, int], list[Node]] = {}
    for x in stored:
        lines.setdefault(_get_line_sort_key(x.span or program.span, program), []).append(x)
    rows: list[tuple[Cell, ...]] = []
    for _, values in sorted(lines.items()):
        largest = max(values, key=lambda x: (x in oversized, size.count_bytes(x)))
        description = format_type(largest.type) + ", oversized" * (largest in oversized)
        total = format_bytes(sum(map(size.count_bytes, values)))
        rows.append((largest.span or program.span, total, description))
    counts = ", ".join(f"{name}={count:,}" for name, count in size.counts.items())
    notes = [
        f"For {counts}; `--size` changes these. One forward pass in PyTorch stores"
        f" {format_bytes(sum(map(size.count_bytes, stored)))} besides its inputs and weights. Other"
        " values are fused or rewritten, and never stored."
    ]
    notes += [
        f"oversized: each row is at least {MIN_OVERSIZE_RATIO} times as wide as those of its"
        " inputs and consumers. If only sums and products are applied to it, it is not stored."
    ] * bool(oversized)
    return Section("Memory", ("line", "stored", "largest"), rows, notes)


def _build_order_section(program: Program, flow: Sequence[Box]) -> Section:
    rows: dict[tuple[Cell, ...], None] = {}
    for site, stages in program.outline.orders.items():
        order = ", then ".join(" with ".join(map(format_set, stage)) for stage in stages)
        rows[get_user_span(site), order] = None
    if rows:
        return Section("Update order", ("line", "order"), list(rows))
    domain_groups = groupby(format_set(box.root_set) for box in flow if box.kind != "input")
    order = join_truncated_items((domain for domain, _ in domain_groups), ", then ")
    return Section("Update order", (), [], [f"Top to bottom: {order}."])


def _build_parameters_section(program: Program, nodes: list[Node], parameter_count: int) -> Section:
    """Weights are grouped by the call site that creates them."""
    spans = {node.attrs.number: node.span for node in nodes if node.op == "weight"}
    names: dict[Span, dict[str, None]] = {}
    sizes: Counter[Span] = Counter()
    for weight_id, weight in program.weights.items():
        if weight.learned:
            span = spans.get(weight_id) or weight.span
            names.setdefault(span, {})[weight.name.partition(".")[0]] = None
            sizes[span] += prod(weight.shape)
    rows: list[tuple[Cell, ...]] = [
        (span, join_truncated_items(names[span], max_items=3), sizes[span])
        for span in sorted(names, key=lambda span: _get_line_sort_key(span, program))
    ]
    notes = [
        f"The size of `{name}` is inferred from the data; counts use a small placeholder size."
        for name in program.unsized
    ]
    return Section(
        "Parameters", ("line", "weights", "count"), [*rows, ("", "all", parameter_count)], notes
    )


def _format_depth(depth: Depth) -> str:
    loop_suffix = ", and more with each time step or round of `converge`" * depth.is_unbounded
    global_suffix = "; the entire graph through `global`" * depth.is_global
    return f"{format_count(depth.hops, 'hop')}{loop_suffix}{global_suffix}"


def _build_cost_section(program: Program) -> Section:
    inference_program = convert_to_inference(program)
    original_costs, optimized_costs = (
        count_operations(inference_program),
        count_operations(optimize_for_backend(inference_program)),
    )

    def format_key(key: CostKey) -> str:
        row = {None: "call", "global": "graph"}.get(key.domain, f"row of {key.domain}")
        return f"{row} and {key.unit}" if key.unit else row

    keys = sorted(
        {*original_costs, *optimized_costs}, key=lambda key: (key.domain is None, format_key(key))
    )
    rows = [(format_key(key), original_costs[key], optimized_costs[key]) for key in keys]
    note = "Operations in one forward pass on dense inputs. A multiply-add counts as one."
    return Section("Cost", ("for each", "as written", "optimised"), rows, [note])


def _build_optimiser_section(program: Program, compiled: CompiledProgram) -> Section:
    optimizations = sorted(
        list_optimizations(compiled),
        key=lambda optimization: _get_line_sort_key(optimization.span, program),
    )
    rows: list[tuple[Cell, ...]] = []
    for _, group in groupby(
        optimizations, lambda optimization: _get_line_sort_key(optimization.span, program)
    ):
        line_optimizations = list(group)
        counts = Counter(optimization.name for optimization in line_optimizations)
        labels = (
            name if count == 1 else f"{name} ({count} times)" for name, count in counts.items()
        )
        rows.append((line_optimizations[0].span, "; ".join(labels)))
    names: dict[str, dict[str, None]] = {}
    for optimization in optimizations:
        names.setdefault(optimization.description, {})[optimization.name] = None
    notes = [
        f"{join_truncated_items(rule_names, max_items=3)}: {description}"
        for description, rule_names in names.items()
    ]
    return Section("Optimiser", ("line", "changes"), rows, notes or ["No changes."])
