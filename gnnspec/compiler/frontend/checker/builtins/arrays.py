"""Per-row built-ins: shape ops, matrix products and reductions over a feature axis."""

from functools import reduce
from math import prod

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import (
    PREDEFINED,
    CallContext,
    Category,
    Flag,
    Natural,
    Number,
    Numeric,
    Sequence,
    Size,
    Sizes,
    Tensor,
    builtin,
)
from gnnspec.compiler.frontend.checker.values import Builtin, Operand, Symbol, Value
from gnnspec.compiler.ir import builder, decompositions
from gnnspec.compiler.ir.node import TIME, Node
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import broadcast_shapes, make_node, replace_size
from gnnspec.core.diagnostics import Label, Span, SpecError, make_spec_error


def resolve_axis(x: Node, axis: Operand | None) -> int:
    """Return `axis` as a negative IR axis. Integers skip the time axis, which is named `time`."""
    if axis is None:
        return -1
    if axis.value == Symbol("time"):
        if not x.type.timed:
            raise make_spec_error(
                "out-of-range", "`time` requires a value with a time axis", axis.span
            )
        return -len(x.shape)
    index, rank = coercion.to_integer(axis), len(x.type.features)
    if not -rank <= index < rank:
        message = f"shape {format_shape(x.type.features)} has no axis {index}"
        raise make_spec_error(
            "out-of-range", message, axis.span, help="rows are not an axis: use `pool`"
        )
    return index % rank - rank


def resolve_axes(x: Node, axis: Operand | None) -> list[int]:
    """As `resolve_axis`, for one axis or a list of distinct axes."""
    if axis is None or not isinstance(axis.value, tuple):
        return [resolve_axis(x, axis)]
    axes = [resolve_axis(x, Operand(item, axis.span)) for item in axis.value]
    if not axes or len(set(axes)) < len(axes):
        raise make_spec_error(
            "arguments", f"`axis` must list one or more distinct axes, got {axes}", axis.span
        )
    return axes


def _register_reduction(name: str, summary: str) -> None:
    def apply_reduction(
        call: CallContext, x: Operand, axis: Operand | None = None, keep: Flag = False
    ) -> Node:
        if isinstance(x.value, tuple) and x.value and axis is None:
            return _reduce_list(name, x, call)
        value = coercion.to_float_tensor(x)
        is_ambiguous = axis and len(value.type.features) == 1 and not isinstance(axis.value, tuple)
        if axis and is_ambiguous and axis.value not in (-1, Symbol("time")):
            raise _make_axis_error(name, x, axis)
        return _reduce_axes(name, value, resolve_axes(value, axis), keep)

    apply_reduction.__doc__ = (
        f"{summary} over the last axis, one or several `axis`, or a list. Also a reducer."
    )
    PREDEFINED[name] = Builtin(name, apply_reduction)


def _make_axis_error(name: str, x: Operand, axis: Operand) -> SpecError:
    """`max(x, 0)` is ambiguous: it reduces rows in PyTorch, and is a comparison in Python."""
    value = x.span.excerpt
    choices = [f"`{name}({value})` reduces its features", f"`pool({value}, {name})` its rows"]
    choices += [f"`{name}imum({value}, {axis.span.excerpt})` compares"] * (name in ("max", "min"))
    message = f"{x.quoted} has one feature axis, so `{name}` takes no other argument"
    return make_spec_error("arguments", message, axis.span, help="; ".join(choices))


def _reduce_list(name: str, operand: Operand, call: CallContext) -> Node:
    if name not in ("sum", "mean"):
        stacked_items = stack(call, operand)
        return _reduce_axes(name, stacked_items, [-len(stacked_items.type.features)], keep=False)
    values, spans = _flatten_operands((operand,), call)
    coercion.check_broadcastable(values, spans, "add")
    total = reduce(builder.add, values)
    return total if name == "sum" or len(values) == 1 else builder.mul(total, 1 / len(values))


def _reduce_axes(name: str, x: Node, axes: list[int], keep: bool) -> Node:
    result = decompositions.reduce_axes(x, name, axes)
    for axis in [] if keep else sorted(axes):
        result = result if x.shape[axis] == TIME else _squeeze_axis(result, axis)
    return result


def _squeeze_axis(x: Node, axis: int) -> Node:
    shape = list(x.shape)
    del shape[axis]
    return builder.reshape(x, tuple(shape)) if shape not in ([], [TIME]) else x


_register_reduction("sum", "The sum")
_register_reduction("mean", "The mean")
_register_reduction("max", "The maximum")
_register_reduction("min", "The minimum")
_register_reduction("std", "The population standard deviation")
_register_reduction("var", "The population variance")
_register_reduction("logsumexp", "`log(sum(exp(x)))`, without overflow,")


@builtin
def log_softmax(call: CallContext, x: Tensor, axis: Operand | None = None) -> Node:
    """The logarithm of `softmax` over features."""
    return decompositions.log_softmax(x, resolve_axis(x, axis))


@builtin
def norm(call: CallContext, x: Tensor, p: Number = 2, axis: Operand | None = None) -> Node:
    """The `p`-norm over the last axis or `axis`, which is kept with size 1."""
    if p <= 0:
        raise call.make_error("out-of-range", "p", f"the norm order `p` must be positive, got {p}")
    return decompositions.norm(x, p, resolve_axes(x, axis))


@builtin
def normalize(call: CallContext, x: Tensor, p: Number = 2, eps: Number = 1e-12) -> Node:
    """`x` scaled to a `p`-norm of 1 along the last axis. A zero vector is unchanged."""
    return builder.div(x, builder.apply("maximum", norm(call, x, p), float(eps)))


@builtin
def dot(call: CallContext, a: Tensor, b: Tensor) -> Node:
    """Sums `a * b` over the last axis, which is kept with size 1."""
    spans = [call.get_span("a"), call.get_span("b")]
    return builder.reduce_axis(coercion.apply_elementwise("mul", [a, b], spans, "multiply"), "sum")


@builtin
def cross(call: CallContext, a: Tensor, b: Tensor, axis: Operand | None = None) -> Node:
    """The cross product along the last axis or `axis`, which has size 3."""
    a, b = call.unify_domains(a=a, b=b)
    vector_axis = resolve_axis(min(a, b, key=lambda x: len(x.type.features)), axis)
    for parameter, x in (("a", a), ("b", b)):
        if x.shape[vector_axis : vector_axis + 1 or None] != (3,):
            message = f"`cross` needs an axis of size 3, but {call.quote_argument(parameter)} has"
            raise call.make_error(
                "shape-mismatch", parameter, f"{message} shape {format_shape(x.shape)}"
            )
    coercion.check_broadcastable([a, b], [call.get_span("a"), call.get_span("b")], "multiply")
    return decompositions.cross(a, b, vector_axis)


@builtin
def outer(call: CallContext, a: Tensor, b: Tensor) -> Node:
    """The outer product of the last axes: maps `[..., m]` and `[..., n]` to `[..., m, n]`."""
    column = builder.reshape_features(a, (*a.type.features, 1))
    row = builder.reshape_features(b, (*b.type.features[:-1], 1, b.shape[-1]))
    spans = [call.get_span("a"), call.get_span("b")]
    return coercion.apply_elementwise("mul", [column, row], spans, "multiply")


@builtin
def matmul(call: CallContext, a: Tensor, b: Tensor) -> Node:
    """The matrix product within each row, by NumPy's rules. Also written `a @ b`."""
    return multiply_matrices(a, b, [call.get_span("a"), call.get_span("b")])


def multiply_matrices(a: Node, b: Node, spans: list[Span]) -> Node:
    a, b = coercion.unify_domains([a, b], spans, "multiply")
    left, right = a.type.features, b.type.features
    inner_size = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner_size or broadcast_shapes(left[:-2], right[:-2]) is None:
        raise make_spec_error(
            "shape-mismatch",
            f"cannot take the matrix product of shapes {format_shape(left)}"
            f" and {format_shape(right)}",
            spans[1],
            label=f"expects {inner_size} features",
            related=[Label(spans[0], f"has {left[-1]} features")],
        )
    if len(left) == len(right) == 1:
        return builder.reduce_axis(builder.mul(a, b), "sum")
    if b.domain is None and len(right) == 2:
        return builder.linear(a, make_node("transpose", b))
    a = builder.reshape_features(a, (1, *left)) if len(left) == 1 else a
    b = builder.reshape_features(b, (*right, 1)) if len(right) == 1 else b
    product = make_node("matmul", *builder.align_axes(a, b))
    if len(left) == 1 or len(right) == 1:
        return _squeeze_axis(product, -2 if len(left) == 1 else -1)
    return product


def _flatten_operands(
    operands: tuple[Operand, ...], call: CallContext
) -> tuple[list[Node], list[Span]]:
    flattened_operands = [
        Operand(item, operand.span)
        for operand in operands
        for item in (operand.value if isinstance(operand.value, tuple) else (operand.value,))
    ]
    if not flattened_operands:
        raise make_spec_error("arguments", f"`{call.name}` needs at least one value", call.span)
    call.state.count_steps(len(flattened_operands), call.frame, call.span)
    spans = [operand.span for operand in flattened_operands]
    return coercion.unify_domains(
        [coercion.to_float_tensor(operand) for operand in flattened_operands], spans, "concatenate"
    ), spans


@builtin
def concat(call: CallContext, *parts: Operand, axis: Operand | None = None) -> Node:
    """Concatenates values, or lists of values, along `axis` (default: the last)."""
    values, spans = _flatten_operands(parts, call)
    concat_axis = resolve_axis(min(values, key=lambda value: len(value.type.features)), axis)
    if axis and axis.value == Symbol("time"):
        raise make_spec_error(
            "out-of-range", "values cannot be concatenated along the time axis", axis.span
        )
    first = replace_size(values[0].type.features, concat_axis, 0)
    for value, span in zip(values, spans, strict=True):
        if replace_size(value.type.features, concat_axis, 0) != first:
            raise make_spec_error(
                "shape-mismatch",
                f"cannot concatenate shapes {format_shape(values[0].shape)}"
                f" and {format_shape(value.shape)}",
                span,
                help="all other axes must have equal sizes; `flatten` merges them into one",
            )
    return builder.concat(values, concat_axis)


@builtin
def stack(call: CallContext, *parts: Operand) -> Node:
    """Stacks values of one shape along a new first axis."""
    values, spans = _flatten_operands(parts, call)
    coercion.check_broadcastable(values, spans, "stack")
    rank = max(len(value.type.features) for value in values) + 1
    unsqueezed_operands = [
        builder.reshape_features(x, (1,) * (rank - len(x.type.features)) + x.type.features)
        for x in values
    ]
    return builder.concat(unsqueezed_operands, -rank)


@builtin
def split(call: CallContext, x: Numeric, parts: Size) -> Value:
    """Splits the last axis into a list of `parts` equal chunks."""
    if x.shape[-1] % parts:
        message = f"width {x.shape[-1]} is not divisible by `parts` = {parts}"
        raise call.make_error("shape-mismatch", "parts", message)
    call.state.count_steps(parts, call.frame, call.span)
    return tuple(decompositions.split_chunks(x, parts))


@builtin
def reshape(call: CallContext, x: Numeric, shape: Operand) -> Node:
    """Reshapes the feature axes to `shape`. One size may be -1, and is inferred."""
    requested_sizes = shape.value if isinstance(shape.value, tuple) else (shape.value,)
    inferred_axis = requested_sizes.index(-1) if -1 in requested_sizes else None
    fixed_sizes = tuple(
        1 if index == inferred_axis else size for index, size in enumerate(requested_sizes)
    )
    output_shape = coercion.to_shape(Operand(fixed_sizes, shape.span))
    coercion.check_shape_limits(output_shape, shape.span)
    if inferred_axis is not None and x.type.width % prod(output_shape) == 0:
        output_shape = replace_size(output_shape, inferred_axis, x.type.width // prod(output_shape))
    if prod(output_shape) != x.type.width:
        message = f"{call.quote_argument('x')} has {x.type.width} elements per row,"
        message += " which is incompatible with"
        raise call.make_error("shape-mismatch", "shape", f"{message} shape {list(requested_sizes)}")
    return builder.reshape_features(x, output_shape)


@builtin
def flatten(call: CallContext, x: Numeric) -> Node:
    """Flattens all feature axes into one."""
    return builder.flatten(x)


@builtin
def transpose(call: CallContext, x: Numeric) -> Node:
    """Swaps the last two axes."""
    if len(x.type.features) < 2:
        raise call.make_error(
            "shape-mismatch",
            "x",
            f"{call.quote_argument('x')} has only one feature axis, but `transpose` requires two",
        )
    return make_node("transpose", x)


@builtin
def zeros(call: CallContext, shape: Sizes) -> Node:
    """Zeros on no set. Also an `init`."""
    return builder.constant(0, shape)


@builtin
def ones(call: CallContext, shape: Sizes) -> Node:
    """Ones on no set. Also an `init`."""
    return builder.constant(1, shape)


@builtin
def eye(call: CallContext, size: Size) -> Node:
    """The identity matrix, on no set."""
    indices = linspace(call, 0, size - 1, size)
    return builder.cast(builder.apply("eq", builder.reshape(indices, (size, 1)), indices), "float")


@builtin
def linspace(call: CallContext, start: Number, stop: Number, count: Size) -> Node:
    """`count` evenly spaced numbers from `start` to `stop` inclusive, on no set."""
    call.state.count_steps(count, call.frame, call.span)
    step = (stop - start) / max(count - 1, 1)
    return builder.concat([builder.constant(start + step * index) for index in range(count)])


@builtin
def one_hot(call: CallContext, x: Category) -> Node:
    """The one-hot encoding of a class."""
    return make_node("one_hot", x)


@builtin
def width(call: CallContext, x: Numeric) -> int:
    """The size of the last axis."""
    return x.shape[-1]


@builtin
def shape(call: CallContext, x: Numeric) -> Value:
    """The sizes of the feature axes, as a list."""
    return x.type.features


@builtin
def classes(call: CallContext, x: Category) -> int:
    """The class count of an attribute. This does not count as a read of the attribute."""
    call.state.reads.pop(call.get_span("x"), None)
    return x.type.class_count


@builtin
def delay(call: CallContext, x: Sequence, steps: Natural = 1) -> Node:
    """`x` shifted forward in time by `steps`, padded with zeros at the start."""
    return make_node("delay", x, attrs=(steps,)) if steps else x


@builtin
def last(call: CallContext, x: Sequence) -> Node:
    """The final time step."""
    return make_node("last", x, attrs=(0,))
