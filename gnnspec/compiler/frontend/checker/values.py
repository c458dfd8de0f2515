"""The checker's compile-time value types, and their descriptions in diagnostics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.sets import format_set, is_edge_set
from gnnspec.core.diagnostics import Source, Span


class PathSegment(NamedTuple):
    """One call in a weight path: its name component and its source position."""

    label: str
    site: tuple[int, ...]


@dataclass(frozen=True)
class Symbol:
    """A predefined name that is valid only as an argument, such as `dst` or `glorot`."""

    name: str


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    function: Callable[..., Any]

    @property
    def label(self) -> str:
        return self.name


@dataclass(eq=False)
class Module:
    source: Source
    names: dict[str, "Value | Deferred"] = field(default_factory=dict)
    defined_at: dict[str, Span] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Layer:
    definition: tree.Definition
    module: Module

    @property
    def label(self) -> str:
        """The weight name component. `state = dict(...)` must not produce `state_dict`."""
        name = self.definition.name.text
        return name if name[0].isascii() and name[0].isupper() else f"{name}_layer"


@dataclass(frozen=True, eq=False)
class Shared:
    """A callee whose calls all use the weights at `path`."""

    callee: Layer | Builtin
    path: tuple[PathSegment, ...]


@dataclass(frozen=True)
class LstmReducer:
    width: int | None


@dataclass(eq=False)
class Deferred:
    """A `const`, evaluated when it is first read."""

    expression: tree.Expression
    module: Module
    started: bool = False
    result: "tuple[Value] | None" = None


class Poison:
    """The value of an expression with a reported error. Reading it adds no diagnostic."""


class AlreadyReportedError(Exception):
    pass


type Callee = Builtin | Layer | Shared
type Value = (
    Node | int | float | str | tuple["Value", ...] | Symbol | Callee | LstmReducer | Poison | None
)


class Operand(NamedTuple):
    """A value and the source span to report if it has the wrong type."""

    value: Value
    span: Span

    @property
    def quoted(self) -> str:
        return f"`{self.span.excerpt}`"


def is_number(value: Value) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_tensor(value: Value) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.is_tensor


def is_set(value: Value) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.type.dtype == "set"


def get_domain_kind(domain: Node) -> str:
    return "global" if domain.op == "global" else "edge" if is_edge_set(domain) else "node"


def describe_domain(domain: Node | None) -> str:
    if domain is None:
        return "on no set"
    if domain.op == "global":
        return "one row per graph"
    return f"one row per `{format_set(domain)}` {get_domain_kind(domain)}"


def describe_value(value: Value) -> str:
    match value:
        case Node() if value.is_tensor:
            return f"a tensor, {format_type(value.type)}"
        case Node() if value.type.dtype == "index":
            return f"an endpoint of the `{format_set(value.args[0])}` edges"
        case Node() if value.op == "global":
            return "the set of graphs"
        case Node() if is_edge_set(value):
            source, target = map(format_set, value.type.endpoints)
            return f"the edge set `{format_set(value)}`, from `{source}` to `{target}`"
        case Node():
            return f"the node set `{format_set(value)}`"
        case bool() | None:
            return f"`{str(value).lower()}`"
        case int() | float():
            return f"the number {value}"
        case str():
            return "a string"
        case tuple():
            return f"a list of {len(value)}"
        case Symbol(name):
            return f"the symbol `{name}`"
        case Builtin(name):
            return f"the function `{name}`"
        case Layer(definition):
            return f"the layer `{definition.name.text}`"
        case Shared():
            return "a shared layer"
    return "a reducer" if isinstance(value, LstmReducer) else "unknown"
