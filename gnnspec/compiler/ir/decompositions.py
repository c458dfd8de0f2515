"""Composite operations, decomposed into primitive ops once for all backends."""

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold_left

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.builder import add, apply, div, gather, mul, reduce_axis, sub, where
from gnnspec.compiler.ir.node import TIME, Node

Segmented = list[tuple[Node, Node]]
"""Values, each with its segment index. All indices have the same target set."""


def safe_sqrt(x: Node) -> Node:
    """The square root, with a gradient of 0 at 0."""
    is_zero = apply("le", x, 0.0)
    return where(is_zero, 0.0, apply("sqrt", where(is_zero, 1.0, x)))


def segment_sum(segment_operands: Segmented) -> Node:
    return fold_left(
        add, (builder.segment_reduce(x, index, "sum") for x, index in segment_operands)
    )


def segment_mean(segment_operands: Segmented) -> Node:
    count = fold_left(add, (builder.degree(index) for _, index in segment_operands))
    return mul(segment_sum(segment_operands), div(1.0, apply("maximum", count, 1.0)))


def segment_extremum(segment_operands: Segmented, reducer: str) -> Node:
    (x, index), *other_segments = segment_operands
    extremum = builder.segment_reduce(x, index, reducer)
    is_nonempty = builder.is_segment_nonempty(index)
    for x, index in other_segments:
        candidate, has_candidate = (
            builder.segment_reduce(x, index, reducer),
            builder.is_segment_nonempty(index),
        )
        combined_extremum = apply("maximum" if reducer == "max" else "minimum", extremum, candidate)
        extremum = where(has_candidate, where(is_nonempty, combined_extremum, candidate), extremum)
        is_nonempty = apply("or", is_nonempty, has_candidate)
    return extremum


def segment_variance(segment_operands: Segmented) -> Node:
    # A large mean's rounding error can exceed the deviation. Differences from one of the reduced
    # elements are exact.
    shifted_operands = _subtract_segment_max(segment_operands)
    mean = segment_mean(shifted_operands)
    deviations = [(sub(x, gather(mean, index)), index) for x, index in shifted_operands]
    return segment_mean([(mul(deviation, deviation), index) for deviation, index in deviations])


def _subtract_segment_max(segment_operands: Segmented) -> Segmented:
    maximum = apply("detach", segment_extremum(segment_operands, "max"))
    return [(sub(x, gather(maximum, index)), index) for x, index in segment_operands]


def segment_softmax(segment_operands: Segmented) -> list[Node]:
    exponentials = [
        (apply("exp", x), index) for x, index in _subtract_segment_max(segment_operands)
    ]
    total = segment_sum(exponentials)
    return [div(exponential, gather(total, index)) for exponential, index in exponentials]


def segment_logsumexp(segment_operands: Segmented) -> Node:
    """The result is 0 for an empty segment, like the segment maximum."""
    shift = _zero_infinities(apply("detach", segment_extremum(segment_operands, "max")))
    total = segment_sum([(apply("exp", sub(x, gather(shift, i))), i) for x, i in segment_operands])
    count = fold_left(add, (builder.degree(index) for _, index in segment_operands))
    return add(apply("log", where(apply("gt", count, 0.0), total, 1.0)), shift)


def _zero_infinities(x: Node) -> Node:
    return where(apply("eq", sub(x, x), 0.0), x, 0.0)


def reduce_axes(x: Node, reducer: str, axes: Sequence[int]) -> Node:
    """Reduces `axes`, which are kept with size 1. A reduced time axis is removed."""

    def reduce_each_axis(value: Node, reduce: Callable[[Node, int], Node]) -> Node:
        for axis in sorted(axes, reverse=True):
            value = _drop_reduced_time_axis(reduce(value, axis), value, axis)
        return value

    if reducer in ("sum", "max", "min"):
        return reduce_each_axis(x, lambda value, axis: reduce_axis(value, reducer, axis))
    if reducer == "mean":
        return reduce_each_axis(x, mean)
    shift = apply("detach", reduce_axes(x, "max", axes))
    if reducer == "logsumexp":
        shift = _zero_infinities(shift)
        return add(apply("log", reduce_axes(apply("exp", sub(x, shift)), "sum", axes)), shift)
    deviation = sub(sub(x, shift), reduce_each_axis(sub(x, shift), mean))
    variance = reduce_each_axis(mul(deviation, deviation), mean)
    return safe_sqrt(variance) if reducer == "std" else variance


def mean(x: Node, axis: int = -1) -> Node:
    if x.shape[axis] == TIME:
        ones = builder.expand(builder.broadcast(builder.constant(1), x.domain), (TIME, 1))
        steps = builder.reshape(reduce_axis(ones, "sum", -2), (1,))
        return div(reduce_axis(x, "sum", axis), steps)
    return mul(reduce_axis(x, "sum", axis), 1 / x.shape[axis])


def _compute_unshifted_variance(x: Node) -> Node:
    deviation = sub(x, mean(x))
    return mean(mul(deviation, deviation))


def _drop_reduced_time_axis(reduction: Node, x: Node, axis: int) -> Node:
    """Removes a reduced time axis, so that `reduction` broadcasts against `x`."""
    return builder.reshape(reduction, reduction.shape[1:]) if x.shape[axis] == TIME else reduction


def _subtract_max(x: Node, axis: int) -> Node:
    return sub(x, _drop_reduced_time_axis(apply("detach", reduce_axis(x, "max", axis)), x, axis))


def softmax(x: Node, axis: int = -1) -> Node:
    exponentials = apply("exp", _subtract_max(x, axis))
    return div(
        exponentials, _drop_reduced_time_axis(reduce_axis(exponentials, "sum", axis), x, axis)
    )


def log_softmax(x: Node, axis: int = -1) -> Node:
    shifted_logits = _subtract_max(x, axis)
    return sub(
        shifted_logits,
        _drop_reduced_time_axis(
            apply("log", reduce_axis(apply("exp", shifted_logits), "sum", axis)), x, axis
        ),
    )


def norm(x: Node, order: float, axes: Sequence[int] = (-1,)) -> Node:
    if order == 1:
        return reduce_axes(apply("abs", x), "sum", axes)
    if order == 2:
        return safe_sqrt(reduce_axes(mul(x, x), "sum", axes))
    total = reduce_axes(apply("pow", apply("abs", x), order), "sum", axes)
    is_zero = apply("le", total, 0.0)
    return where(is_zero, 0.0, apply("pow", where(is_zero, 1.0, total), 1 / order))


def layer_norm(x: Node, scale: Node, shift: Node, eps: float) -> Node:
    normalized_values = mul(
        sub(x, mean(x)), apply("rsqrt", add(_compute_unshifted_variance(x), eps))
    )
    return add(mul(normalized_values, scale), shift)


def gelu(x: Node) -> Node:
    return mul(mul(x, 0.5), add(apply("erf", mul(x, math.sqrt(0.5))), 1.0))


def round_half_to_even(x: Node) -> Node:
    lower = apply("floor", x)
    fraction, half = sub(x, lower), mul(lower, 0.5)
    is_odd_tie = apply("and", apply("eq", fraction, 0.5), apply("ne", apply("floor", half), half))
    return add(lower, apply("or", apply("gt", fraction, 0.5), is_odd_tie))


def atan2(y: Node, x: Node) -> Node:
    """The angle of `(x, y)` in `(-pi, pi]`. At the origin, the result and gradient are 0."""
    # Dividing by the larger coordinate keeps the ratio and its derivatives finite.
    is_steep = apply("gt", apply("abs", y), apply("abs", x))
    numerator, denominator = where(is_steep, apply("neg", x), y), where(is_steep, y, x)
    is_origin = apply("and", apply("eq", x, 0.0), apply("eq", y, 0.0))
    angle = apply("atan", div(numerator, where(is_origin, 1.0, denominator)))
    offset = where(is_steep, math.pi / 2, mul(apply("lt", x, 0.0), math.pi))
    offset = where(apply("lt", y, 0.0), apply("neg", offset), offset)
    return where(is_origin, 0.0, add(angle, offset))


def acos(x: Node) -> Node:
    """The arccosine of `x`, with a gradient of 0 at -1 and 1, the cosines of collinear vectors."""
    squared_sine = mul(sub(1.0, x), add(x, 1.0))
    is_zero = apply("eq", squared_sine, 0.0)
    return atan2(where(is_zero, 0.0, apply("sqrt", where(is_zero, 1.0, squared_sine))), x)


def cross(a: Node, b: Node, axis: int) -> Node:
    a_components, b_components = (
        [builder.slice_axis(x, axis, i, i + 1) for i in range(3)] for x in (a, b)
    )
    components = [
        sub(
            mul(a_components[i - 2], b_components[i - 1]),
            mul(a_components[i - 1], b_components[i - 2]),
        )
        for i in range(3)
    ]
    return builder.concat(components, axis)


def split_chunks(x: Node, count: int) -> list[Node]:
    size = x.shape[-1] // count
    return [builder.slice_axis(x, -1, index * size, (index + 1) * size) for index in range(count)]


def gru(input_gates: Node, state_gates: Node, state: Node) -> Node:
    """Gates are in PyTorch's order: reset, update, new."""
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        split_chunks(input_gates, 3),
        split_chunks(state_gates, 3),
    )
    reset = apply("sigmoid", add(x_reset, h_reset))
    update = apply("sigmoid", add(x_update, h_update))
    candidate = apply("tanh", add(x_new, mul(reset, h_new)))
    return add(candidate, mul(update, sub(state, candidate)))


def lstm(gates: Node, cell: Node) -> tuple[Node, Node]:
    """Gates are in PyTorch's order: input, forget, new, output."""
    input_gate, forget_gate, candidate, output_gate = split_chunks(gates, 4)
    cell = add(
        mul(apply("sigmoid", forget_gate), cell),
        mul(apply("sigmoid", input_gate), apply("tanh", candidate)),
    )
    return mul(apply("sigmoid", output_gate), apply("tanh", cell)), cell
