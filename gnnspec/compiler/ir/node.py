"""IR nodes. Sets, indices and tensors are all nodes, and equal nodes are hash-consed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, Literal, NamedTuple

from gnnspec.core.diagnostics import Span

TIME = -1
"""The length of the time axis, which is known only at run time. It is always the first axis."""

Shape = tuple[int, ...]
DType = Literal["float", "int", "bool", "class", "index", "set", "tuple"]


class Type(NamedTuple):
    domain: "Node | None" = None
    """The set whose elements are the rows. A value without a domain has no row axis."""
    shape: Shape = ()
    dtype: DType = "float"
    endpoints: "tuple[Node, ...]" = ()
    """The two node sets of an edge set, or the target set of an index."""
    class_count: int = 0

    @property
    def timed(self) -> bool:
        return self.shape[:1] == (TIME,)

    @property
    def features(self) -> Shape:
        return self.shape[1:] if self.timed else self.shape

    @property
    def width(self) -> int:
        return prod(self.features)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    op: str
    args: tuple["Node", ...]
    attrs: Any
    """A named tuple, whose fields the op's definition lists."""
    type: Type
    span: Span | None
    static: bool
    """Whether the value depends only on the graph structure."""
    loop: int | None
    """The number of the run-time loop whose body contains the node."""

    @property
    def domain(self) -> "Node | None":
        return self.type.domain

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def target(self) -> "Node":
        """The set that an index points into."""
        return self.type.endpoints[0]

    @property
    def is_tensor(self) -> bool:
        return self.type.dtype not in ("index", "set", "tuple")

    def __repr__(self) -> str:
        return f"<{self.op} {tuple(self.attrs)} {self.shape}>"


class Arena:
    """The hash-consing table of one program, with the source names of its nodes."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.names: dict[Node, str] = {}
        self.span: Span | None = None
        self.variable = ""
        self.variables: dict[Node, str] = {}
        """The variable whose assignment created each node. It names the node in emitted code."""
        self.gradients: dict[Node, tuple[Node, Node]] = {}
        """The `y` and `x` of each `grad(y, x)` in the unoptimized program."""
        self._generated_loops = count(-1, -1)

    def allocate_loop(self) -> int:
        """Return a negative id for a generated loop. The checker's loop ids are non-negative."""
        return next(self._generated_loops)

    @contextmanager
    def activate(self) -> Iterator["Arena"]:
        token = _ARENA.set(self)
        try:
            yield self
        finally:
            _ARENA.reset(token)


_ARENA: ContextVar[Arena] = ContextVar("arena")
get_active_arena = _ARENA.get


def get_operands(node: Node) -> tuple[Node, ...]:
    return node.args


def sort_topologically(
    roots: Iterable[Node], get_dependencies: Callable[[Node], Iterable[Node]] = get_operands
) -> list[Node]:
    """All transitive dependencies of `roots`, each after its own operands."""
    sorted_nodes: list[Node] = []
    visited_nodes: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending_operands = stack[-1]
        for operand in pending_operands:
            if operand not in visited_nodes:
                visited_nodes.add(operand)
                stack.append((operand, iter(get_dependencies(operand))))
                break
        else:
            stack.pop()
            if node is not None:
                sorted_nodes.append(node)
    return sorted_nodes


def collect_users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Maps each node to its users. `nodes` must be in topological order."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users[node] = []
        for operand in dict.fromkeys(node.args):
            users.setdefault(operand, []).append(node)
    return users
