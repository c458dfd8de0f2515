"""The op registry, and the hash-consing constructor of nodes.

Axes are feature axes, counted from the last as -1, so they mean the same with or without a domain.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from itertools import zip_longest
from typing import Any

from gnnspec.compiler.ir.node import Node, Shape, Type, get_active_arena

TypeRule = Callable[..., Type]
"""Maps a node's operands, then its attributes, to its type. Invalid ones raise `IRError`."""
VJP = Callable[..., Sequence[Node | None]]
"""Maps the result's gradient, the result, the operands and the attributes to one gradient for each
operand. A gradient may keep the result's broadcast shape, and trailing ones may be omitted."""


class IRError(Exception):
    """Malformed IR. It indicates a compiler bug, never an error in a spec."""


class Trait(Flag):
    NONE = 0
    ROWWISE = auto()
    """Each result row is a deterministic function of the same row of the operands."""
    ELEMENTWISE = auto()
    FUSABLE = auto()
    """Every kernel backend lowers the op."""
    PARTIAL = auto()
    """Finite operands can give a non-finite result or gradient."""
    EXPENSIVE = auto()
    """Loading the result from cache is cheaper than rematerializing it."""
    PRESERVES_INT = auto()
    """Integer operands give an integer result. Without this trait they are cast to float."""
    LOGICAL = auto()
    """The operands are `bool`."""
    DYNAMIC = auto()
    """The result is not determined by the graph structure, even if the operands are."""
    RANDOM = auto()
    """The op draws from the global generator. Its `number` attribute orders the draws."""
    SCOPED = auto()
    """The op is evaluated in the loop that its `loop` attribute names."""
    LOOP = auto()
    """The op runs the loop that its `loop` attribute names."""
    ZERO_GRADIENT = auto()
    """No gradient flows to the operands."""


@dataclass(frozen=True)
class OpDef:
    name: str
    infer_type: TypeRule
    attributes: type[tuple[Any, ...]]
    traits: Trait
    vjp: VJP | None


OPS: dict[str, OpDef] = {}


def define_op(
    name: str,
    infer_type: TypeRule,
    attributes: str = "",
    traits: Trait = Trait.NONE,
    vjp: VJP | None = None,
    defaults: Sequence[Any] = (),
) -> None:
    """`attributes` lists the field names of `node.attrs`, separated by spaces."""
    record = namedtuple("Attributes", attributes, defaults=defaults)  # type: ignore[misc]
    OPS[name] = OpDef(name, infer_type, record, traits, vjp)


def select_ops(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, definition in OPS.items() if trait in definition.traits)


def has_trait(node: Node, trait: Trait) -> bool:
    return trait in OPS[node.op].traits


def make_node(op: str, *args: Node, attrs: tuple[Any, ...] = ()) -> Node:
    arena, definition = get_active_arena(), OPS[op]
    attributes = definition.attributes(*attrs)
    # By value, 0.0 equals -0.0 and NaN differs from itself.
    key = (op, args, tuple([a.hex() if type(a) is float else a for a in attributes]))
    if (node := arena.nodes.get(key)) is None:
        result_type = definition.infer_type(*args, *attributes)
        # The length of the time axis is not part of the graph structure.
        is_dynamic = Trait.DYNAMIC in definition.traits or result_type.timed
        node = arena.nodes[key] = Node(
            op,
            args,
            attributes,
            result_type,
            arena.span,
            static=not is_dynamic and all(arg.static for arg in args),
            loop=_find_loop(definition, args, attributes),
        )
        arena.variables[node] = arena.variable
    return node


def _find_loop(definition: OpDef, args: tuple[Node, ...], attributes: Any) -> int | None:
    if Trait.LOOP in definition.traits:
        return None
    if Trait.SCOPED in definition.traits:
        loop: int | None = attributes.loop
        return loop
    return next((arg.loop for arg in args if arg.loop is not None), None)


def require_valid(condition: object, message: str, *operands: object) -> None:
    if not condition:
        raise IRError(f"{message}: {', '.join(map(repr, operands))}")


def get_common_domain(*operands: Node) -> Node | None:
    domains = {operand.domain for operand in operands} - {None}
    require_valid(len(domains) <= 1, "operands have different domains", *operands)
    return domains.pop() if domains else None


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    result = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        distinct_sizes = set(sizes) - {1}
        if len(distinct_sizes) > 1:
            return None
        result.append(distinct_sizes.pop() if distinct_sizes else 1)
    return tuple(reversed(result))


def replace_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
