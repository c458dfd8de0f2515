"""Syntax tree node types. Every node stores its source span."""

from collections.abc import Iterator

from pydantic import InstanceOf

from gnnspec.core.diagnostics import Span
from gnnspec.core.schema import Record


class Syntax(Record):
    span: InstanceOf[Span]

    def iter_children(self) -> Iterator["Syntax"]:
        for value in self.__dict__.values():
            for child in value if isinstance(value, tuple) else (value,):
                if isinstance(child, Syntax):
                    yield child

    def walk_subtree(self) -> Iterator["Syntax"]:
        stack: list[Syntax] = [self]
        while stack:
            yield (node := stack.pop())
            stack.extend(reversed(list(node.iter_children())))


class Expression(Syntax):
    pass


class Statement(Syntax):
    pass


class Name(Expression):
    text: str


class Literal(Expression):
    value: int | float | str


class List(Expression):
    items: tuple[Expression, ...]


class Comprehension(Expression):
    """A list comprehension: `[item for names in iterable if condition]`."""

    item: Expression
    names: tuple[Name, ...]
    iterable: Expression
    condition: Expression | None


class Group(Expression):
    inner: Expression


class Unary(Expression):
    operator: str
    operand: Expression


class Binary(Expression):
    left: Expression
    operator: str
    right: Expression


class Field(Expression):
    owner: Expression
    name: Name


class Argument(Syntax):
    name: Name | None
    value: Expression


class Call(Expression):
    callee: Expression
    arguments: tuple[Argument, ...]


class Slice(Expression):
    start: Expression | None
    stop: Expression | None


class Index(Expression):
    value: Expression
    subscripts: tuple[Expression, ...]


class Pass(Expression):
    edges: Expression
    body: tuple[Statement, ...]


class Assign(Statement):
    targets: tuple[Name | Field, ...]
    operator: str
    value: Expression


class Command(Statement):
    call: Call


class Output(Statement):
    name: Name
    value: Expression


class Return(Statement):
    value: Expression


class Order(Statement):
    stages: Expression


class Compound(Statement):
    body: tuple[Statement, ...]


class Repeat(Compound):
    count: Expression
    shared: bool


class For(Compound):
    names: tuple[Name, ...]
    iterable: Expression


class If(Compound):
    condition: Expression
    else_body: tuple[Statement, ...]


class Scan(Compound):
    pass


class Converge(Compound):
    arguments: tuple[Argument, ...]


class Message(Statement):
    value: Expression


class Aggregate(Statement):
    reducers: Expression
    name: Name | None


class Update(Statement):
    value: Expression


class Use(Syntax):
    module: tuple[Name, ...]
    names: tuple[Name, ...]


class Const(Syntax):
    name: Name
    value: Expression


class Attribute(Syntax):
    name: Name
    kind: Name
    sizes: List | None
    columns: Expression | None
    definition: Call | None = None
    """The `future(...)` call that computes a label."""


class Set(Syntax):
    """A node set, an edge set (which has `endpoints`) or `global`."""

    name: Name
    endpoints: tuple[Name, Name] | None = None
    undirected: bool = False
    key: Literal | None = None
    """The column of a node set's primary key, or of the foreign key that defines an edge set."""
    at: Literal | Name | None = None
    """The event time: a column name, a foreign key's edge set, or `none`."""
    attributes: tuple[Attribute, ...]
    definition: Call | None = None
    """The `future(...)` call that computes the links of an edge set."""


class Graph(Syntax):
    sets: tuple[Set, ...]


class Parameter(Syntax):
    name: Name
    default: Expression | None


class Definition(Syntax):
    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]


class Layer(Definition):
    pass


class Model(Definition):
    pass


class Predict(Syntax):
    target: Name | Field
    output: Name


class Minimize(Syntax):
    value: Expression


class Setting(Syntax):
    name: Name
    value: Expression


class Train(Syntax):
    entries: tuple[Predict | Minimize | Setting, ...]


class File(Syntax):
    declarations: tuple[Use | Const | Graph | Layer | Model | Train, ...]
