"""Checks the `train` block: its `predict` statements and its settings."""

from collections.abc import Mapping

from gnnspec.compiler.frontend.checker.graph import DeclaredGraph
from gnnspec.compiler.frontend.checker.modules import check_unique_names
from gnnspec.compiler.frontend.checker.objectives import resolve_output
from gnnspec.compiler.frontend.checker.scaling import scale_output
from gnnspec.compiler.frontend.checker.statements import Interpreter
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Deferred,
    Poison,
    describe_domain,
    describe_value,
)
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.search_ranges import get_tune_default
from gnnspec.compiler.ir import sets
from gnnspec.compiler.ir.node import Node, Shape, sort_topologically
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.sampling.sampled import build_sampled_program, check_sampler_depth
from gnnspec.core import settings
from gnnspec.core.diagnostics import Diagnostic, Label, Span, SpecError, make_spec_error
from gnnspec.core.schema import REPEATS, Attribute, Target
from gnnspec.errors import suggest_similar_name

SettingExpressions = Mapping[str, tuple[Span, tree.Expression]]
"""Maps each setting to the span of its name and to its value expression."""


def check_target(statement: tree.Predict, graph: DeclaredGraph, interpreter: Interpreter) -> Target:
    state = interpreter.state
    attribute, domain = _resolve_target(statement, graph, interpreter)
    # Naming an attribute as the argument of `known` does not make it an input.
    roots = [*state.requirements, *(output for output, _ in state.outputs.values())]
    unread_labels = state.known.keys() - sort_topologically(roots) if state.known else set()
    known_spans = {span for _, span in state.known.values()}
    for span, read in sorted(state.reads.items(), key=lambda item: item[0] in known_spans):
        if (
            attribute
            and not attribute.timed
            and read not in unread_labels
            and read.attrs.name in graph.attributes
            and _has_shared_columns(graph.attributes[read.attrs.name], attribute)
        ):
            raise make_spec_error(
                "reads-target",
                f"the model reads `{attribute.tensor}`, which is its prediction target",
                span,
                related=[Label(statement.target.span, "the target")],
                help="reading the target leaks labels, so the model will not generalize",
            )
    name = statement.output.text
    output, declared_at = resolve_output(statement.output, interpreter)

    def make_mismatch_error(code: str, actual: str, expected: str, help_text: str) -> SpecError:
        target_text = statement.target.span.excerpt
        message = f"`{name}` has {actual}, but predicting `{target_text}` needs {expected}"
        related_labels = [Label(declared_at, "declared here")]
        return make_spec_error(
            code, message, statement.output.span, related=related_labels, help=help_text
        )

    if output.domain is not domain:
        help_text = "`pool` moves a value to its graph or its nodes, and `x[EDGES.src]` to edges"
        if attribute is None:
            help_text = (
                f"score the two endpoints of each edge in `pairs({statement.target.span.text})`"
            )
        raise make_mismatch_error(
            "domain-mismatch", describe_domain(output.domain), describe_domain(domain), help_text
        )
    shapes = _list_prediction_shapes(attribute, output.shape)
    is_unsized = attribute is not None and attribute.tensor in state.unsized
    is_valid_shape = output.shape in shapes or (is_unsized and len(output.shape) == 1)
    if output.type.dtype != "float" or not is_valid_shape:
        actual = (
            f"shape {format_shape(output.shape)}"
            if not is_valid_shape
            else f"type {output.type.dtype}"
        )
        help_text = (
            f"end with `linear(..., {shapes[0][-1]})`; the output and target are never broadcast"
        )
        raise make_mismatch_error(
            "shape-mismatch", actual, f"floats of shape {format_shape(shapes[0])}", help_text
        )

    if attribute and attribute.kind in ("float", "int"):
        interpreter.set_source_span(declared_at)
        scale_output(name, graph.inputs[attribute.tensor], state, statement.span)
    horizon = output.shape[0] if attribute and attribute.timed else None
    owner = attribute.set if attribute else statement.target.span.text
    return Target(set=owner, attribute=attribute, output=name, horizon=horizon)


def _has_shared_columns(feature: Attribute, target: Attribute) -> bool:
    return feature.set == target.set and not set(feature.columns).isdisjoint(target.columns)


def _resolve_target(
    statement: tree.Predict, graph: DeclaredGraph, interpreter: Interpreter
) -> tuple[Attribute | None, Node]:
    target = statement.target
    if isinstance(target, tree.Name):
        domain = graph.resolve_set(target)
        if not sets.is_edge_set(domain):
            help_text = f"name an attribute, as in `{target.text}.label`, or an edge set for links"
            raise make_spec_error(
                "wrong-kind",
                "a node set cannot be a prediction target",
                target.span,
                help=help_text,
            )
        return None, make_node("edges", *domain.args, attrs=(f"{target.text}.pairs", False))
    assert isinstance(target.owner, tree.Name)
    domain, identifier = graph.resolve_set(target.owner), target.name.text
    attribute = graph.attributes.get(f"{target.owner.text}.{identifier}")
    if attribute is None and isinstance(interpreter.frame.values.get((domain, identifier)), Poison):
        raise AlreadyReportedError
    if attribute is None or attribute.kind == "state":
        candidates = [a.name for a in graph.attributes.values() if a.set == target.owner.text]
        hint = suggest_similar_name(identifier, candidates) or "declare it in the `graph` block"
        message = f"`{target.owner.text}` has no attribute `{identifier}` to predict"
        raise make_spec_error("unknown-name", message, target.name.span, help=hint)
    interpreter.state.sizes_read.add(attribute.tensor)
    return attribute, domain


def _list_prediction_shapes(attribute: Attribute | None, output_shape: Shape) -> list[Shape]:
    """Return the valid prediction shapes, the default first."""
    if attribute is None:
        return [(1,)]
    if attribute.kind == "class":
        return [(attribute.classes or 2,), *([(1,)] if attribute.classes == 2 else [])]
    if attribute.timed:
        horizon = max(output_shape[0], 1)
        return [*([(horizon,)] if attribute.shape == (1,) else []), (horizon, *attribute.shape)]
    return [attribute.shape]


def check_settings(expressions: SettingExpressions, interpreter: Interpreter) -> settings.Settings:
    values = {}
    for name, (_, expression) in expressions.items():
        with interpreter.state.recover_from_errors():
            values[name] = _evaluate_setting(expression, interpreter)
    try:
        return settings.parse_settings(values)
    except settings.SettingsError as errors:
        raise make_setting_error(errors.diagnostics, expressions) from None


def check_sampler(program: Program, expressions: SettingExpressions) -> None:
    """Check that the model is valid under sampling, and that the sampler covers its depth."""
    _check_future_links(program, expressions)
    if not isinstance(sampler := program.settings.sampler, settings.Sampler) or not program.targets:
        return
    # Which sets have times depends on the data, but the sampler's `causal` fixes the depth.
    set_names = [x.name for x in program.schema.nodes] + [x.name for x in program.schema.edges]
    timed_sets = set_names if settings.is_causal(sampler) else ()
    blocks = build_sampled_program(program, sampler, timed_sets=timed_sets).blocks
    if depth_error := check_sampler_depth(blocks, sampler):
        raise make_setting_error([depth_error], expressions)


def _check_future_links(program: Program, expressions: SettingExpressions) -> None:
    """Declared links are labels: they pass no messages, and are scored at their rows' times."""
    future_links = program.schema.future_links
    for node in sort_topologically(program.roots):
        is_repeats = node.op == "input" and node.attrs.name.endswith(REPEATS)
        if is_repeats and node.attrs.name.partition(".")[0] not in future_links:
            message = "`repeats` requires links that `future` defines"
            raise make_spec_error("wrong-kind", message, node.span or program.span)
        edges = next(
            (x for x in node.args if x.op == "edges" and x.attrs.name in future_links), None
        )
        if edges:
            raise make_spec_error(
                "reads-target",
                f"the model reads `{edges.attrs.name}`, whose links are in the future",
                node.span or program.span,
                help=f"only `pairs({edges.attrs.name})` is available",
            )
    link_sets = {target.set for target in program.targets if target.attribute is None}
    if link_sets.isdisjoint(future_links):
        return
    if link_sets - future_links.keys():
        message = "links that `future` defines cannot be trained together with other links"
        raise make_spec_error("mixed-targets", message, program.span)
    sampler = program.settings.sampler
    if sampler and not isinstance(sampler, settings.Neighbors):
        message = "links that `future` defines support only the sampler `neighbors`"
        raise make_spec_error("setting", message, expressions["sampler"][1].span)
    if settings.get_causal_setting(program.settings) is False:
        message = "links that `future` defines are always scored on their past: remove `causal`"
        raise make_spec_error(
            "setting", message, (expressions.get("causal") or expressions["sampler"])[1].span
        )


def make_setting_error(
    diagnostics: list[settings.SettingDiagnostic], expressions: SettingExpressions
) -> SpecError:
    return SpecError(
        Diagnostic(
            "setting",
            diagnostic.message,
            _find_diagnostic_span(diagnostic, expressions),
            help=diagnostic.help,
        )
        for diagnostic in diagnostics
    )


def _find_diagnostic_span(
    diagnostic: settings.SettingDiagnostic, expressions: SettingExpressions
) -> Span:
    name, value = expressions.get(diagnostic.setting) or next(iter(expressions.values()))
    if diagnostic.setting not in settings.SETTING_NAMES:
        return name
    for index, argument in enumerate(value.arguments if isinstance(value, tree.Call) else ()):
        if diagnostic.argument == (argument.name.text if argument.name else index):
            return argument.span
    return value.span


def _evaluate_setting(expression: tree.Expression, interpreter: Interpreter) -> object:
    """Evaluate a setting to plain Python data. An unbound name evaluates to its own text."""
    frame, expression = interpreter.frame, get_tune_default(expression)
    match expression:
        case tree.Call(callee=tree.Name(text=name)):
            positional = (
                _evaluate_setting(a.value, interpreter) for a in expression.arguments if not a.name
            )
            keyword_arguments = [(a.name, a.value) for a in expression.arguments if a.name]
            check_unique_names(identifier for identifier, _ in keyword_arguments)
            options = {
                identifier.text: _evaluate_setting(value, interpreter)
                for identifier, value in keyword_arguments
            }
            return settings.Call(name, tuple(positional), options)
        case tree.List():
            return [_evaluate_setting(item, interpreter) for item in expression.items]
        case tree.Field():
            return expression.span.text
        case tree.Name(text=identifier) if identifier not in ("true", "false", "none"):
            if identifier not in frame.values and not isinstance(
                frame.module.names.get(identifier), Deferred
            ):
                return identifier
    value = interpreter.evaluate_expression(expression)
    for item in value if isinstance(value, tuple) else (value,):
        if not isinstance(item, int | float | str | None):
            raise make_spec_error(
                "setting", f"a setting cannot be {describe_value(item)}", expression.span
            )
    return list(value) if isinstance(value, tuple) else value
