"""Ops on the feature and time axes of each row."""

from itertools import accumulate, pairwise
from math import prod
from typing import Any

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import compute_reduction_vjp, derive_vjp
from gnnspec.compiler.ir.node import TIME, Node, Shape, Type
from gnnspec.compiler.ir.registry import (
    Trait,
    broadcast_shapes,
    define_op,
    get_common_domain,
    make_node,
    replace_size,
    require_valid,
)

_FUSABLE = Trait.ROWWISE | Trait.FUSABLE


def _replace_shape(x: Node, shape: Shape) -> Type:
    return x.type._replace(shape=shape)


def _resize_axis(x: Node, axis: int, size: int) -> Type:
    return _replace_shape(x, replace_size(x.shape, axis, size))


def _infer_reshape(x: Node, shape: Shape) -> Type:
    require_valid(prod(x.shape) == prod(shape), "reshape changes the element count", x, shape)
    return _replace_shape(x, shape)


def _infer_expand(x: Node, shape: Shape) -> Type:
    require_valid(broadcast_shapes(x.shape, shape) == shape, "cannot expand", x, shape)
    return _replace_shape(x, shape)


def _infer_slice(x: Node, axis: int, start: int, stop: int) -> Type:
    require_valid(0 <= start <= stop <= x.shape[axis], "slice is out of range", x, start, stop)
    return _resize_axis(x, axis, stop - start)


def _infer_concat(*operands_and_axis: Any) -> Type:
    *operands, axis = operands_and_axis
    other_sizes = {replace_size(x.shape, axis, 1) for x in operands}
    require_valid(len(other_sizes) == 1, "operands of concat differ in shape", *operands)
    size = sum(x.shape[axis] for x in operands)
    return _resize_axis(operands[0], axis, size)._replace(domain=get_common_domain(*operands))


def _infer_linear(x: Node, weight: Node) -> Type:
    is_valid = weight.domain is None and weight.shape[1:] == x.shape[-1:]
    require_valid(is_valid, "the weight does not match the input width", x, weight)
    return _resize_axis(x, -1, weight.shape[0])


def _infer_matmul(a: Node, b: Node) -> Type:
    batch_shape = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    require_valid(batch_shape is not None and a.shape[-1] == b.shape[-2], "cannot multiply", a, b)
    return Type(get_common_domain(a, b), (*(batch_shape or ()), a.shape[-2], b.shape[-1]))


def _compute_concat_vjp(g: Node, y: Node, *operands_and_axis: Any) -> list[Node]:
    axis = y.attrs.axis
    bounds = pairwise([0, *accumulate(x.shape[axis] for x in y.args)])
    return [builder.slice_axis(g, axis, start, stop) for start, stop in bounds]


def _compute_split_vjp(gradients: dict[int, Node], y: Node, x: Node, sizes: Shape) -> list[Node]:
    zeros = (builder.fill(0, _resize_axis(x, -1, size)) for size in sizes)
    return [builder.concat([gradients.get(index, zero) for index, zero in enumerate(zeros)])]


def _compute_reduce_axis_vjp(g: Node, y: Node, x: Node, reducer: str, axis: int) -> list[Node]:
    return compute_reduction_vjp(
        g,
        y,
        reducer,
        lambda value: builder.expand(value, x.shape),
        lambda value: builder.reduce_axis(value, "sum", axis),
    )


def _compute_matmul_vjp(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    a_gradient = make_node("matmul", g, builder.transpose(b))
    if b.domain is None and len(b.shape) == 2:  # Avoids materializing one matrix per row.
        return [a_gradient, make_node("outer_sum", a, g)]
    return [a_gradient, make_node("matmul", builder.transpose(a), g)]


def _compute_embed_vjp(g: Node, y: Node, table: Node, x: Node) -> list[Node]:
    index = make_node("class_index", x, make_node("classes", attrs=table.shape[:1]))
    return [make_node("table_of_rows", builder.segment_reduce(g, index, "sum"))]


def _advance_steps(x: Node, steps: int) -> Node:
    return make_node("flip", make_node("delay", make_node("flip", x), attrs=(steps,)))


def _compute_last_vjp(g: Node, y: Node, x: Node, offset: int) -> list[Node]:
    ones = builder.fill(1, _replace_shape(x, (TIME, *(1,) * len(g.shape))))
    is_read = builder.apply_aligned(
        "ne", _advance_steps(ones, offset) if offset else ones, _advance_steps(ones, offset + 1)
    )
    return [builder.apply_aligned("where", is_read, builder.reshape(g, (1, *g.shape)), 0.0)]


def _decompose_convolve(x: Node, weight: Node, dilation: int) -> Node:
    taps = range(1, weight.shape[1] // x.shape[-1])
    delayed_inputs = [make_node("delay", x, attrs=(dilation * tap,)) for tap in taps]
    return builder.linear(builder.concat([x, *delayed_inputs]), weight)


define_op(
    "cast",
    lambda x, dtype: Type(x.domain, x.shape, dtype),
    "dtype",
    _FUSABLE | Trait.ZERO_GRADIENT,
)
define_op("expand", _infer_expand, "shape", _FUSABLE, lambda g, y, x, shape: [g])
define_op(
    "reshape", _infer_reshape, "shape", _FUSABLE, lambda g, y, x, _: [builder.reshape(g, x.shape)]
)
define_op(
    "slice",
    _infer_slice,
    "axis start stop",
    _FUSABLE,
    lambda g, y, x, axis, start, stop: [
        make_node("pad", g, attrs=(axis, start, x.shape[axis] - stop))
    ],
)
define_op(
    "pad",
    lambda x, axis, before, after: _resize_axis(x, axis, before + x.shape[axis] + after),
    "axis before after",
    _FUSABLE,
    lambda g, y, x, axis, before, after: [
        builder.slice_axis(g, axis, before, before + x.shape[axis])
    ],
)
define_op("concat", _infer_concat, "axis", _FUSABLE, _compute_concat_vjp)
define_op("split", lambda x, sizes: Type(x.domain, dtype="tuple"), "sizes", vjp=_compute_split_vjp)
define_op(
    "transpose",
    lambda x: _replace_shape(x, (*x.shape[:-2], x.shape[-1], x.shape[-2])),
    traits=_FUSABLE,
    vjp=lambda g, y, x: [builder.transpose(g)],
)
define_op(
    "reduce_axis",
    lambda x, reducer, axis: _resize_axis(x, axis, 1),
    "reducer axis",
    _FUSABLE | Trait.EXPENSIVE,
    _compute_reduce_axis_vjp,
)
define_op(
    "linear",
    _infer_linear,
    traits=_FUSABLE,
    vjp=lambda g, y, x, weight: [
        builder.linear(g, builder.transpose(weight)),
        make_node("outer_sum", g, x),
    ],
)
define_op("matmul", _infer_matmul, traits=Trait.ROWWISE, vjp=_compute_matmul_vjp)
define_op(
    "embed",
    lambda table, x: Type(x.domain, table.shape[1:]),
    traits=Trait.ROWWISE,
    vjp=_compute_embed_vjp,
)
define_op(
    "to_class",
    lambda x, class_count: Type(x.domain, (), "class", (), class_count),
    "class_count",
    Trait.ROWWISE | Trait.ZERO_GRADIENT,
)
define_op(
    "one_hot",
    lambda x: Type(x.domain, (x.type.class_count,)),
    traits=Trait.ROWWISE | Trait.ZERO_GRADIENT,
)
# An input that is held in CSR form at run time if it is mostly zeros.
define_op("sparse", lambda x: x.type, vjp=lambda g, y, x: [g])

# The time axis. Steps before the start read as zeros.
define_op("flip", lambda x: x.type, vjp=lambda g, y, x: [make_node("flip", g)])
define_op(
    "delay",
    lambda x, steps: x.type,
    "steps",
    Trait.ROWWISE,
    lambda g, y, x, steps: [_advance_steps(g, steps)],
)
define_op(
    "last",
    lambda x, offset: _replace_shape(x, x.shape[1:]),
    "offset",
    Trait.ROWWISE,
    _compute_last_vjp,
)
define_op(
    "convolve",
    lambda x, weight, dilation: _replace_shape(x, (TIME, weight.shape[0])),
    "dilation",
    vjp=derive_vjp(_decompose_convolve),
)
