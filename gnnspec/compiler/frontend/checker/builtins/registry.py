"""The built-in registry, argument coercion, and the context passed to each call."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.state import Frame, State
from gnnspec.compiler.frontend.checker.values import Builtin, Operand, PathSegment, Symbol, Value
from gnnspec.compiler.frontend.checker.weights import Path
from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.compiler.ir.program import Init
from gnnspec.core.diagnostics import Span, SpecError, make_spec_error

Tensor = Annotated[Node, coercion.to_float_tensor]
Numeric = Annotated[Node, coercion.to_numeric_tensor]
Mask = Annotated[Node, coercion.to_mask]
Category = Annotated[Node, coercion.to_class_tensor]
Sequence = Annotated[Node, coercion.to_sequence]
Edges = Annotated[Node, coercion.to_edge_set]
AnySet = Annotated[Node, coercion.to_set]
Size = Annotated[int, coercion.to_size]
Natural = Annotated[int, coercion.to_non_negative_integer]
Sizes = Annotated[Shape, coercion.to_shape]
Number = Annotated[float, coercion.to_number]
Flag = Annotated[bool, coercion.to_bool]
Text = Annotated[str, coercion.to_string]
Items = Annotated[tuple[Value, ...], coercion.to_list]

PREDEFINED: dict[str, Value] = {
    "true": True,
    "false": False,
    "none": None,
    "pi": math.pi,
    **{word: Symbol(word) for word in ("src", "dst", "time", "glorot", "uniform", "normal")},
}

Function = TypeVar("Function", bound=Callable[..., Any])


def builtin[Function: Callable[..., Any]](function: Function) -> Function:
    name = function.__name__.rstrip("_")
    PREDEFINED[name] = Builtin(name, function)
    return function


@cache
def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[1:]


def coerce_argument(parameter: inspect.Parameter, operand: Operand) -> Any:
    """Apply the annotation's coercion to `operand`. Without one, return the `Operand`."""
    extras = get_args(parameter.annotation)[1:]
    return extras[0](operand) if extras and extras[0] is not type(None) else operand


def format_signature(callee: Builtin) -> str:
    def format_parameter(parameter: inspect.Parameter) -> str:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return "..."
        default = parameter.default
        if default is parameter.empty:
            return parameter.name
        return f"{parameter.name} = {str(getattr(default, 'name', default)).lower()}"

    return f"{callee.name}({', '.join(map(format_parameter, get_parameters(callee.function)))})"


@dataclass
class CallContext:
    name: str
    span: Span
    path: Path
    state: State
    frame: Frame
    arguments: Mapping[str, Operand]
    invoke_callee: Callable[[Operand, list[Operand], Path], Value]

    def get_span(self, parameter: str) -> Span:
        return self.arguments[parameter].span if parameter in self.arguments else self.span

    def quote_argument(self, parameter: str) -> str:
        return f"`{self.get_span(parameter).excerpt}`"

    def make_error(
        self, code: str, parameter: str, message: str, help: str | None = None
    ) -> SpecError:
        return make_spec_error(code, message, self.get_span(parameter), help=help)

    def unify_domains(self, **values: Node) -> list[Node]:
        spans = [self.get_span(parameter) for parameter in values]
        return coercion.unify_domains(list(values.values()), spans, "combine")

    def get_weight(self, leaf: str | None, shape: Shape, init: Init, learned: bool = True) -> Node:
        path = self.path if leaf is None else (*self.path, PathSegment(leaf, ()))
        return self.state.weights.get_or_create_weight(path, shape, init, self.span, learned)
