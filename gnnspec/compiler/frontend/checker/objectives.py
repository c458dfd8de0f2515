"""Checks `minimize` statements, and the uses of `known` and typed `pairs` against the targets."""

from collections.abc import Mapping, Sequence

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.state import State
from gnnspec.compiler.frontend.checker.statements import Interpreter
from gnnspec.compiler.frontend.checker.values import AlreadyReportedError
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.core.diagnostics import Span, make_spec_error
from gnnspec.core.schema import Attribute, Target
from gnnspec.core.settings import Settings
from gnnspec.errors import suggest_similar_name


def check_loss_terms(
    statements: Sequence[tree.Minimize], settings: Settings, interpreter: Interpreter
) -> dict[str, float]:
    """Return the coefficient of each output that `statements` add to the loss."""
    coefficients: dict[str, float] = {}
    for line in statements:
        with interpreter.state.recover_from_errors():
            for name, coefficient in _collect_terms(line.value, 1.0, interpreter):
                coefficients[name] = coefficients.get(name, 0.0) + coefficient
            if settings.sampler:
                raise make_spec_error(
                    "cannot-sample",
                    "`minimize` averages an output over all rows, but a `sampler` computes only"
                    " the rows that are predicted",
                    line.span,
                    help="remove the `sampler` setting",
                )
    return coefficients


def _collect_terms(
    expression: tree.Expression, factor: float, interpreter: Interpreter
) -> list[tuple[str, float]]:
    def evaluate_number(operand: tree.Expression) -> float:
        return coercion.to_number(interpreter.evaluate_operand(operand))

    outputs = interpreter.state.outputs
    match expression:
        case tree.Name():
            return [(_resolve_output(expression, interpreter), factor)]
        case tree.Group(inner=inner_expression):
            return _collect_terms(inner_expression, factor, interpreter)
        case tree.Unary(operator="-", operand=operand):
            return _collect_terms(operand, -factor, interpreter)
        case tree.Binary(left=left, operator="+" | "-" as operator, right=right):
            return [
                *_collect_terms(left, factor, interpreter),
                *_collect_terms(right, factor if operator == "+" else -factor, interpreter),
            ]
        case tree.Binary(left=left, operator="*", right=right):
            term, number = (left, right) if _reads_output(left, outputs) else (right, left)
            if not _reads_output(number, outputs):
                return _collect_terms(term, factor * evaluate_number(number), interpreter)
        case tree.Binary(left=left, operator="/", right=right) if not _reads_output(right, outputs):
            if not (divisor := evaluate_number(right)):
                raise make_spec_error("out-of-range", "division by zero", right.span)
            return _collect_terms(left, factor / divisor, interpreter)
    raise make_spec_error(
        "wrong-kind",
        "`minimize` takes a sum of outputs, each with an optional constant factor",
        expression.span,
        help="compute the value in the model, as `output NAME = ...`, then write `minimize NAME`",
    )


def _reads_output(expression: tree.Expression, outputs: Mapping[str, object]) -> bool:
    return any(isinstance(x, tree.Name) and x.text in outputs for x in expression.walk_subtree())


def _resolve_output(name: tree.Name, interpreter: Interpreter) -> str:
    output, _ = resolve_output(name, interpreter)
    if output.type.dtype != "float":
        message = f"`{name.text}` has type {output.type.dtype}, but `minimize` needs floats"
        raise make_spec_error("wrong-kind", message, name.span)
    return name.text


def resolve_output(name: tree.Name, interpreter: Interpreter) -> tuple[Node, Span]:
    """Return the output called `name`, and the span of its declaration."""
    state = interpreter.state
    if name.text not in state.outputs:
        if state.failure_count:
            raise AlreadyReportedError
        hint = (
            suggest_similar_name(name.text, state.outputs)
            or f"declare it in the model: `output {name.text} = ...`"
        )
        message = f"the model has no output `{name.text}`"
        raise make_spec_error("unknown-name", message, name.span, help=hint)
    interpreter.record_symbol(name.span, *state.outputs[name.text])
    return state.outputs[name.text]


def check_known_labels(state: State, targets: Sequence[Target]) -> dict[str, float]:
    """Return the `hide` fraction of each target that the model reads through `known`."""
    predicted = {target.attribute.tensor for target in targets if target.attribute}
    for label, (_, span) in state.known.items():
        if label.attrs.name not in predicted:
            raise make_spec_error(
                "wrong-kind",
                f"`known` reads a prediction target, but `{label.attrs.name}` is not predicted",
                span,
                help="read the attribute directly, or add a `predict` statement for it",
            )
    return {label.attrs.name: hide for label, (hide, _) in state.known.items()}


def check_typed_pairs(state: State, targets: Sequence[Target], settings: Settings) -> None:
    for queries, (relation, span) in state.relations.items():
        target = next((x for x in targets if state.outputs[x.output][0].domain is queries), None)
        if target is None:
            continue
        nodes = sort_topologically([state.outputs[target.output][0]])
        if not any(x.op == "input" and x.domain is queries and x.type.class_count for x in nodes):
            attribute = relation.attrs.name.partition(".")[2]
            message = f"`{target.output}` does not depend on the relation of each pair"
            help_text = (
                f"read it from the pairs, as in `embed(PAIRS.{attribute}, 64)`, or remove `by`"
            )
            raise make_spec_error("wrong-kind", message, span, help=help_text)
        if len(targets) > 1:
            message = "links with a relation cannot be trained together with other targets"
            help_text = "move the other `predict` statements to a separate spec"
            raise make_spec_error("mixed-targets", message, span, help=help_text)
        if settings.sampler:
            message = "links with a relation are ranked among all nodes, which a `sampler` omits"
            help_text = "remove the `sampler` setting; `batch` and `negatives` bound each step"
            raise make_spec_error("cannot-sample", message, span, help=help_text)


def describe_derived_inputs(
    roots: Sequence[Node], attributes: Mapping[str, Attribute]
) -> dict[str, Attribute]:
    """Return an attribute for each input that `known` or typed `pairs` created."""
    return {
        node.attrs.name: Attribute(
            set=node.args[0].attrs.name,
            name=(name := node.attrs.name.rpartition(".")[2]),
            kind=node.attrs.dtype,
            shape=node.shape,
            columns=(name,),
        )
        for node in sort_topologically(roots)
        if node.op == "input" and node.attrs.name not in attributes
    }
