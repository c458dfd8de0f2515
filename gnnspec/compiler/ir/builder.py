"""Builds well-typed nodes: aligns axes, promotes dtypes and elides identity operations."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

from gnnspec.compiler.ir.node import TIME, DType, Node, Shape, Type
from gnnspec.compiler.ir.registry import (
    OPS,
    Trait,
    broadcast_shapes,
    has_trait,
    make_node,
    replace_size,
)

Operand = Node | float


def constant(value: float, shape: Shape = (1,), dtype: DType = "float") -> Node:
    convert = {"float": float, "int": int, "bool": bool}[dtype]
    return make_node("constant", attrs=(convert(value), shape, dtype))


def make_argument(position: int, result_type: Type) -> Node:
    domain = [result_type.domain] if result_type.domain else []
    return make_node("argument", *domain, attrs=(position, result_type.shape, result_type.dtype))


def get_scalar(node: Node) -> float | None:
    """The value of `node` if it is a scalar constant."""
    if node.op == "constant" and node.shape == (1,):
        value: float = node.attrs.value
        return value
    return None


def is_literal(operand: Node, user: Node) -> bool:
    """Whether `operand` can be emitted as a Python literal in the expression of `user`."""
    if (
        get_scalar(operand) is None
        or operand.type.dtype == "bool"
        or not has_trait(user, Trait.ELEMENTWISE)
    ):
        return False
    values = user.args[1:] if user.op == "where" else user.args
    return any(get_scalar(other) is None for other in values)


def cast(x: Node, dtype: DType) -> Node:
    if x.type.dtype == dtype:
        return x
    if x.op == "constant":
        return constant(x.attrs.value, x.shape, dtype)
    if x.type.dtype == "class":
        return cast(reshape(make_node("cast", x, attrs=("int",)), (1,)), dtype)
    return make_node("cast", x, attrs=(dtype,))


def reshape(x: Node, shape: Shape) -> Node:
    if x.op == "reshape":
        x = x.args[0]
    if x.op == "constant":
        return constant(x.attrs.value, shape, x.type.dtype)
    return x if x.shape == shape else make_node("reshape", x, attrs=(shape,))


def reshape_features(x: Node, features: Shape) -> Node:
    """Reshapes the feature axes and preserves the time axis."""
    return reshape(x, (TIME, *features) if x.type.timed else features)


def align_axes(*values: Node) -> list[Node]:
    """Reshapes the values that have a domain to the same rank, with the time axis first."""
    rank = max(len(value.type.features) for value in values)
    has_time_axis = any(value.type.timed for value in values)

    def align_value(value: Node) -> Node:
        if value.domain is None:
            return value
        features = value.type.features
        time = (TIME,) if value.type.timed else (1,) * has_time_axis
        return reshape(value, (*time, *(1,) * (rank - len(features)), *features))

    return [align_value(value) for value in values]


def expand(x: Node, shape: Shape) -> Node:
    if x.op == "constant":
        return constant(x.attrs.value, shape, x.type.dtype)
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else make_node("expand", x, attrs=(shape,))


def broadcast(x: Node, domain: Node | None) -> Node:
    return x if x.domain is not None or domain is None else make_node("broadcast", x, domain)


def apply(op: str, *operands: Operand, attrs: tuple[float, ...] = ()) -> Node:
    return make_node(op, *align_axes(*_promote_operands(op, operands)), attrs=attrs)


def apply_aligned(op: str, *operands: Operand) -> Node:
    """As `apply`, for operands whose axes are already aligned.

    Aligning twice would treat the placeholder for a missing time axis as a feature axis.
    """
    return make_node(op, *_promote_operands(op, operands))


def _promote_operands(op: str, operands: tuple[Operand, ...]) -> list[Node]:
    values = [
        x if isinstance(x, Node) else constant(x, dtype="int" if isinstance(x, int) else "float")
        for x in operands
    ]
    conditions, values = (values[:1], values[1:]) if op == "where" else ([], values)
    traits = OPS[op].traits
    dtype: DType = "bool" if Trait.LOGICAL in traits else "float"
    if Trait.PRESERVES_INT in traits and all(x.type.dtype in ("int", "class") for x in values):
        dtype = "int"
    return [*conditions, *(cast(x, dtype) for x in values)]


def add(a: Operand, b: Operand) -> Node:
    return apply("add", a, b)


def add_all(terms: Sequence[Node]) -> Node:
    """The sum of terms whose axes are aligned."""
    return reduce(partial(apply_aligned, "add"), terms)


def sub(a: Operand, b: Operand) -> Node:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Node:
    return apply("mul", a, b)


def div(a: Operand, b: Operand) -> Node:
    return apply("div", a, b)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition, a, b)


def linear(x: Node, weight: Node) -> Node:
    return make_node("linear", cast(x, "float"), weight)


def slice_axis(x: Node, axis: int, start: int, stop: int) -> Node:
    if x.op == "slice" and x.attrs.axis == axis:
        return slice_axis(x.args[0], axis, x.attrs.start + start, x.attrs.start + stop)
    is_full_range = start == 0 and stop == x.shape[axis]
    return x if is_full_range else make_node("slice", x, attrs=(axis, start, stop))


def concat(operands: list[Node], axis: int = -1) -> Node:
    """Concatenates along `axis`, broadcasting over the domain and the other axes."""
    if len(operands) == 1:
        return operands[0]
    domain = next((operand.domain for operand in operands if operand.domain), None)
    operands = align_axes(*(broadcast(cast(operand, "float"), domain) for operand in operands))
    other_sizes = broadcast_shapes(*(replace_size(operand.shape, axis, 1) for operand in operands))
    assert other_sizes is not None
    operands = [
        expand(operand, replace_size(other_sizes, axis, operand.shape[axis]))
        for operand in operands
    ]
    return make_node("concat", *operands, attrs=(axis,))


def reduce_axis(x: Node, reducer: str, axis: int = -1) -> Node:
    x = cast(x, "float")
    return x if x.shape[axis] == 1 else make_node("reduce_axis", x, attrs=(reducer, axis))


def gather(x: Node, index: Node) -> Node:
    if x.op == "broadcast":
        return broadcast(x.args[0], index.domain)
    return x if x.domain is None else make_node("gather", x, index)


def segment_reduce(x: Node, index: Node, reducer: str) -> Node:
    return make_node(
        "segment_reduce", broadcast(cast(x, "float"), index.domain), index, attrs=(reducer,)
    )


def make_grouped_node(
    op: str, left: Node, right: Node, groups: Node, source: Node | None, target: Node | None
) -> Node:
    indices = filter(None, (groups, source, target))
    return make_node(op, left, right, *indices, attrs=(source is not None, target is not None))


def degree(index: Node) -> Node:
    return make_node("degree", index)


def is_segment_nonempty(index: Node) -> Node:
    """For each row of `index.target`, whether its segment has at least one element."""
    return apply("gt", degree(index), 0.0)


def transpose(x: Node) -> Node:
    return x.args[0] if x.op == "transpose" else make_node("transpose", x)


def fill(value: float, result_type: Type) -> Node:
    scalar = constant(value, (1,) * len(result_type.shape))
    return expand(broadcast(scalar, result_type.domain), result_type.shape)


def apply_dropout(x: Node, dropout: Node) -> Node:
    """Applies the random mask of the `dropout` node to `x`."""
    domain = [dropout.domain] if dropout.domain else []
    keys = make_node("dropout_keys", *domain, attrs=(dropout.attrs.loop, dropout.attrs.number))
    return make_node("apply_dropout", x, keys, attrs=(dropout.attrs.rate,))


def flatten(x: Node) -> Node:
    return reshape_features(x, (prod(x.type.features),))
