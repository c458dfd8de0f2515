"""Evaluates calls to built-ins and layers. Layer bodies are inlined at the call site."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.binding import (
    Arguments,
    bind_arguments,
    format_layer_signature,
)
from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.compiler.frontend.checker.builtins.registry import (
    CallContext,
    coerce_argument,
    format_signature,
    get_parameters,
)
from gnnspec.compiler.frontend.checker.expressions import ExpressionEvaluator
from gnnspec.compiler.frontend.checker.state import Frame
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Builtin,
    Layer,
    Operand,
    PathSegment,
    Shared,
    Value,
)
from gnnspec.compiler.frontend.checker.weights import Path, make_weight_label
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.core import limits
from gnnspec.core.diagnostics import Diagnostic, Label, Span, SpecError, make_spec_error


class ReturnSignal(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class CallEvaluator(ExpressionEvaluator):
    @abstractmethod
    def run_block(self, body: Sequence[tree.Statement]) -> None: ...

    def build_weight_path(self, label: str, span: Span) -> Path:
        """The weight path of the call at `span`. Paths sort by `span.end`: inner calls first."""
        frame = self.frame
        return (
            *frame.path,
            PathSegment(
                make_weight_label(frame.assignment_target, label), (*frame.iteration_path, span.end)
            ),
        )

    def make_call_context(
        self, name: str, span: Span, path: Path, arguments: dict[str, Operand]
    ) -> CallContext:
        def invoke_callee(callee: Operand, positional: list[Operand], path: Path) -> Value:
            return self.evaluate_call(callee, Arguments(positional, []), span, path)

        return CallContext(name, span, path, self.state, self.frame, arguments, invoke_callee)

    def evaluate_call(
        self, callee: Operand, arguments: Arguments, span: Span, path: Path | None = None
    ) -> Value:
        function = callee.value
        if isinstance(function, Shared):
            path, function = function.path, function.callee
        if not isinstance(function, Builtin | Layer):
            is_shadowed = callee.span.text in self.frame.values and callee.span.text in PREDEFINED
            help_text = (
                f"a local variable shadows the function {callee.quoted}: rename it"
                if is_shadowed
                else None
            )
            raise coercion.make_type_error(callee, "a layer or a function", help_text)
        path = path or self.build_weight_path(function.label, span)
        if isinstance(function, Builtin):
            return self._call_builtin(function, arguments, span, path)
        return self._call_layer(function, arguments, span, path)

    def _call_builtin(self, callee: Builtin, arguments: Arguments, span: Span, path: Path) -> Value:
        parameters = get_parameters(callee.function)
        variadic_arguments: list[Operand] = []
        if parameters and parameters[0].kind is parameters[0].VAR_POSITIONAL:
            variadic_arguments, arguments = arguments.positional, arguments._replace(positional=[])
            parameters = parameters[1:]
        required_names = [
            parameter.name for parameter in parameters if parameter.default is parameter.empty
        ]
        bound_arguments = bind_arguments(
            arguments,
            [parameter.name for parameter in parameters],
            required_names,
            format_signature(callee),
            span,
        )
        values = {
            parameter.name: coerce_argument(parameter, bound_arguments[parameter.name])
            for parameter in parameters
            if parameter.name in bound_arguments
        }
        call = self.make_call_context(callee.name, span, path, bound_arguments)
        result: Value = callee.function(call, *variadic_arguments, **values)
        return result

    def _call_layer(self, layer: Layer, arguments: Arguments, span: Span, path: Path) -> Value:
        definition, caller = layer.definition, self.frame
        self._check_recursion(definition, span)
        parameters = definition.parameters
        required_names = [
            parameter.name.text for parameter in parameters if parameter.default is None
        ]
        parameter_names = [parameter.name.text for parameter in parameters]
        bound_arguments = bind_arguments(
            arguments, parameter_names, required_names, format_layer_signature(definition), span
        )

        attributes = {key: value for key, value in caller.values.items() if isinstance(key, tuple)}
        self.state.count_steps(len(caller.values) // 16, caller, span)
        frame = Frame(layer.module, dict(attributes.items()), path, span, caller, definition)
        frame.in_scan = caller.in_scan
        if layer.module.source.is_library:
            frame.arguments = {name: argument.span for name, argument in bound_arguments.items()}
        self.frame = frame
        errors_before = self.state.failure_count
        try:
            for parameter in parameters:
                name = parameter.name
                frame.assignment_target = name.text
                value = bound_arguments[name.text].value if name.text in bound_arguments else None
                if name.text not in bound_arguments and parameter.default:
                    value = self.evaluate_expression(parameter.default)
                frame.values[name.text], frame.defined_at[name.text] = value, name.span
                self.record_symbol(name.span, value, name.span)
            self.run_block(definition.body)
        except ReturnSignal as returned:
            return returned.value
        except SpecError as error:
            raise SpecError(
                relocate_to_call_site(diagnostic, frame) for diagnostic in error.diagnostics
            ) from None
        finally:
            self.frame = caller
        if self.state.failure_count > errors_before:
            raise AlreadyReportedError
        message = f"`{definition.name.text}` ends without a `return`"
        raise make_spec_error("no-return", message, definition.name.span, help="add `return VALUE`")

    def _check_recursion(self, definition: tree.Definition, span: Span) -> None:
        call_stack = [frame.owner for frame in self.frame.walk_stack()]
        if any(owner is definition for owner in call_stack):
            raise make_spec_error(
                "recursion",
                f"`{definition.name.text}` calls itself",
                span,
                help="a layer cannot be recursive: use `repeat`",
            )
        if len(call_stack) > limits.MAX_CALL_DEPTH:
            raise make_spec_error(
                "limit", f"layers are nested more than {limits.MAX_CALL_DEPTH} deep", span
            )


def relocate_to_call_site(diagnostic: Diagnostic, frame: Frame) -> Diagnostic:
    """Move a library layer's diagnostic to the call site; label the call for a user layer."""
    if frame.call is None or frame.call.source.is_library:
        return diagnostic
    assert isinstance(frame.owner, tree.Definition)
    layer = frame.owner.name.text
    if not frame.module.source.is_library:
        if len(diagnostic.related) > 2:
            return diagnostic
        return replace(diagnostic, related=(*diagnostic.related, Label(frame.call, "in this call")))
    labels = (Label(diagnostic.span, diagnostic.label), *diagnostic.related)
    user_labels = [label for label in labels if not label.span.source.is_library]
    primary = user_labels[0] if user_labels else Label(frame.call)
    inner_labels = [
        Label(x.span, x.text or f"inside `{layer}`") for x in labels if x is not primary
    ]
    return replace(
        diagnostic,
        message=f"in `{layer}`: {diagnostic.message}",
        span=primary.span,
        label=primary.text,
        related=tuple(inner_labels),
    )
