"""Elementwise built-ins."""

import math
from collections.abc import Callable

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import (
    PREDEFINED,
    CallContext,
    Mask,
    Number,
    Tensor,
    Text,
    builtin,
)
from gnnspec.compiler.frontend.checker.values import Builtin, Operand, Value, is_number
from gnnspec.compiler.ir import builder, decompositions
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node


def _register_unary(
    name: str,
    summary: str,
    fold: Callable[[float], float] | None = None,
    decompose: Callable[[Node], Node] | None = None,
) -> None:
    def apply_unary(call: CallContext, x: Operand) -> Value:
        if fold is None or not is_number(x.value):
            if decompose:
                return decompose(coercion.to_float_tensor(x))
            return builder.apply(name, coercion.to_numeric_tensor(x))
        try:
            return fold(x.value)
        except (ArithmeticError, ValueError):
            raise call.make_error(
                "arithmetic", "x", f"`{call.span.excerpt}` has no finite value"
            ) from None

    apply_unary.__doc__ = summary
    PREDEFINED[name] = Builtin(name, apply_unary)


_register_unary("abs", "Absolute value.", abs)
_register_unary("sign", "-1, 0 or 1.")
_register_unary("floor", "Rounds down.", math.floor)
_register_unary("ceil", "Rounds up.", math.ceil)
_register_unary(
    "round",
    "Rounds to the nearest integer, and ties to even.",
    round,
    decompositions.round_half_to_even,
)
_register_unary("exp", "Exponential.", math.exp)
_register_unary("log", "Natural logarithm.", math.log)
_register_unary("sqrt", "Square root.", math.sqrt)
_register_unary("rsqrt", "`1 / sqrt(x)`.", lambda x: 1 / math.sqrt(x))
_register_unary("sin", "Sine.", math.sin)
_register_unary("cos", "Cosine.", math.cos)
_register_unary(
    "acos", "Inverse cosine. Its gradient is 0 at -1 and 1.", math.acos, decompositions.acos
)
_register_unary("erf", "The error function.", math.erf)
_register_unary("tanh", "Hyperbolic tangent.")
_register_unary("sigmoid", "`1 / (1 + exp(-x))`.")
_register_unary("relu", "`maximum(x, 0)`.")
_register_unary("softplus", "`log(1 + exp(x))`.")
_register_unary("detach", "`x`, through which no gradient flows.")


@builtin
def identity(call: CallContext, x: Operand) -> Value:
    """Returns `x` unchanged: the identity activation."""
    return x.value


@builtin
def leaky_relu(call: CallContext, x: Tensor, slope: Number = 0.01) -> Node:
    """`x` where `x > 0`, otherwise `slope * x`."""
    return builder.apply("leaky_relu", x, attrs=(float(slope),))


@builtin
def elu(call: CallContext, x: Tensor, alpha: Number = 1.0) -> Node:
    """`x` where `x > 0`, otherwise `alpha * (exp(x) - 1)`."""
    return builder.apply("elu", x, attrs=(float(alpha),))


@builtin
def gelu(call: CallContext, x: Tensor) -> Node:
    """The Gaussian error linear unit, in its exact form."""
    return decompositions.gelu(x)


@builtin
def silu(call: CallContext, x: Tensor) -> Node:
    """`x * sigmoid(x)`."""
    return builder.mul(x, builder.apply("sigmoid", x))


@builtin
def pow_(call: CallContext, x: Tensor, exponent: Tensor) -> Node:
    """`x ** exponent`."""
    spans = [call.get_span("x"), call.get_span("exponent")]
    return coercion.apply_elementwise("pow", [x, exponent], spans, "combine")


@builtin
def atan2(call: CallContext, y: Tensor, x: Tensor) -> Node:
    """The angle of the point `(x, y)`, in `(-pi, pi]`. It is 0 at the origin."""
    y, x = call.unify_domains(y=y, x=x)
    coercion.check_broadcastable([y, x], [call.get_span("y"), call.get_span("x")], "combine")
    return decompositions.atan2(y, x)


def _apply_extremum(op: str, a: Operand, b: Operand) -> Value:
    if is_number(a.value) and is_number(b.value):
        return (max if op == "maximum" else min)(a.value, b.value)
    values = [coercion.to_numeric_tensor(a), coercion.to_numeric_tensor(b)]
    return coercion.apply_elementwise(op, values, [a.span, b.span], "compare")


@builtin
def maximum(call: CallContext, a: Operand, b: Operand) -> Value:
    """The elementwise maximum of `a` and `b`."""
    return _apply_extremum("maximum", a, b)


@builtin
def minimum(call: CallContext, a: Operand, b: Operand) -> Value:
    """The elementwise minimum of `a` and `b`."""
    return _apply_extremum("minimum", a, b)


@builtin
def clamp(
    call: CallContext, x: Operand, min: Operand | None = None, max: Operand | None = None
) -> Value:
    """Clamps `x` to `[min, max]`. Either bound may be omitted."""
    for op, comparison, bound in (("maximum", "lt", min), ("minimum", "gt", max)):
        if bound is None or bound.value is None:
            continue
        if is_number(x.value):
            x = Operand(_apply_extremum(op, x, bound), x.span)
            continue
        # Unlike `maximum`, this propagates the full gradient when `x` equals the bound.
        values, spans = (
            [coercion.to_numeric_tensor(x), coercion.to_numeric_tensor(bound)],
            [x.span, bound.span],
        )
        out_of_range = coercion.apply_elementwise(comparison, values, spans, "compare")
        clamped_value, limit = coercion.unify_domains(values, spans, "compare")
        x = Operand(builder.where(out_of_range, limit, clamped_value), x.span)
    return x.value


@builtin
def where(call: CallContext, condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where `condition` holds, and `b` elsewhere."""
    if isinstance(condition.value, bool):
        return a.value if condition.value else b.value
    values = [
        coercion.to_mask(condition),
        coercion.to_numeric_tensor(a),
        coercion.to_numeric_tensor(b),
    ]
    return coercion.apply_elementwise(
        "where", values, [condition.span, a.span, b.span], "choose between"
    )


@builtin
def float_(call: CallContext, x: Operand) -> Node:
    """Casts an `int`, `bool` or class index to `float`."""
    return builder.cast(coercion.to_any_tensor(x), "float")


@builtin
def dropout(call: CallContext, x: Tensor, p: Number = 0.5) -> Node:
    """In training, zeroes each element with probability `p`; scales the rest by `1 / (1 - p)`."""
    if not 0 <= p < 1:
        raise call.make_error("out-of-range", "p", f"dropout rate `p` must be in [0, 1), got {p}")
    if p == 0:
        return x
    return make_node("dropout", x, attrs=(call.state.loop, next(call.state.id_counter), float(p)))


@builtin
def require(call: CallContext, condition: Mask, message: Text) -> None:
    """Fails with `message` unless all of `condition` is true; at compile time if constant."""
    if condition.op != "constant":
        call.state.requirements.append(make_node("require", condition, attrs=(message,)))
    elif not condition.attrs.value:
        raise call.make_error("requirement", "condition", message)
