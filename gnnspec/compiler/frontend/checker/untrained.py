"""Detects the learned weights that receive no gradient from any loss."""

from collections.abc import Iterable

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.core.diagnostics import Diagnostic, Source, Span

_MAX_LISTED_NAMES = 4


def find_untrained_weights(program: Program) -> list[Diagnostic]:
    """Return one warning for each line of the user's spec that creates such weights."""
    output_names = [*(target.output for target in program.targets), *program.settings.loss_terms]
    if not output_names:
        return []
    predicted = [program.outputs[name] for name in output_names]
    trained_nodes = set(sort_topologically(predicted, _get_differentiable_operands))
    untrained_weights = {
        node: weight
        for node in sort_topologically(program.outputs.values())
        if node.op == "weight"
        and node not in trained_nodes
        and (weight := program.weights[node.attrs.number]).learned
    }
    call_sites = _find_call_sites(program) if untrained_weights else {}
    lines: dict[tuple[Source, int], tuple[Span, list[str]]] = {}
    for node, weight in untrained_weights.items():
        span = call_sites.get(node, weight.span) if weight.span.source.is_library else weight.span
        lines.setdefault((span.source, span.line), (span, []))[1].append(f"`{weight.name}`")
    return [
        Diagnostic(
            "untrained-weight",
            f"no loss reaches {', '.join(names[:_MAX_LISTED_NAMES])}"
            f"{', ...' * (len(names) > _MAX_LISTED_NAMES)}",
            span,
            label="training leaves these weights at their initial values",
            help="use this value in an output that the `train` block names, or remove it",
            severity="warning",
        )
        for span, names in sorted(lines.values(), key=lambda line: line[0].start)
    ]


def _get_differentiable_operands(node: Node) -> Iterable[Node]:
    return (
        node.args
        if node.type.dtype in ("float", "tuple") and not has_trait(node, Trait.ZERO_GRADIENT)
        else ()
    )


def _find_call_sites(program: Program) -> dict[Node, Span]:
    """Map each node to the model's statement or layer call that first uses it."""
    sites: dict[Node, Span] = {}
    for assignment in program.outline.assignments:
        if isinstance(assignment.value, Node):
            for node in sort_topologically(
                [assignment.value], lambda x: () if x in sites else x.args
            ):
                sites.setdefault(node, assignment.site[0])
    return sites
