"""Elementwise ops. At points where they are not differentiable, the VJPs follow PyTorch."""

import math
from functools import partial

from gnnspec.compiler.ir.builder import apply_aligned as apply
from gnnspec.compiler.ir.builder import get_scalar
from gnnspec.compiler.ir.node import DType, Node, Type
from gnnspec.compiler.ir.registry import (
    VJP,
    Trait,
    broadcast_shapes,
    define_op,
    get_common_domain,
    require_valid,
)

add, sub, mul, div, neg, where = (
    partial(apply, op) for op in ("add", "sub", "mul", "div", "neg", "where")
)
_INT, _PARTIAL, _EXPENSIVE = Trait.PRESERVES_INT, Trait.PARTIAL, Trait.EXPENSIVE


def _define_op(
    name: str,
    vjp: VJP | None,
    traits: Trait = Trait.NONE,
    attributes: str = "",
    dtype: DType | None = None,
) -> None:
    def infer_type(*values: object) -> Type:
        args = [value for value in values if isinstance(value, Node)]
        shape = broadcast_shapes(*(arg.shape for arg in args))
        require_valid(shape is not None, f"operands of {name} do not broadcast", *args)
        return Type(get_common_domain(*args), shape or (), dtype or args[-1].type.dtype)

    traits |= Trait.ELEMENTWISE | Trait.ROWWISE | Trait.FUSABLE
    define_op(name, infer_type, attributes, traits if vjp else traits | Trait.ZERO_GRADIENT, vjp)


def _build_extremum_vjp(comparison: str) -> VJP:
    def compute_vjp(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
        tie_gradient = where(apply("eq", a, b), mul(g, 0.5), g)
        return (
            where(apply(comparison, b, a), 0.0, tie_gradient),
            where(apply(comparison, a, b), 0.0, tie_gradient),
        )

    return compute_vjp


def _compute_pow_vjp(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node | None, ...]:
    if (number := get_scalar(exponent)) is not None:
        return (mul(g, mul(apply("pow", base, number - 1.0), number)) if number else None,)
    # The guards prevent NaN gradients for 0 ** 0, and for 0 ** n with n > 0.
    is_zero = apply("eq", base, 0.0)
    is_constant = apply("and", is_zero, apply("eq", exponent, 0.0))
    slope = mul(exponent, apply("pow", where(is_constant, 1.0, base), sub(exponent, 1.0)))
    is_flat = apply("and", is_zero, apply("ge", exponent, 0.0))
    return mul(g, slope), mul(g, mul(y, apply("log", where(is_flat, 1.0, base))))


_define_op("add", lambda g, y, a, b: (g, g), _INT)
_define_op("sub", lambda g, y, a, b: (g, neg(g)), _INT)
_define_op("mul", lambda g, y, a, b: (mul(g, b), mul(g, a)), _INT)
_define_op("div", lambda g, y, a, b: (div(g, b), neg(mul(div(g, b), y))), _PARTIAL | _EXPENSIVE)
_define_op("pow", _compute_pow_vjp, _PARTIAL | _EXPENSIVE)
_define_op("neg", lambda g, y, x: (neg(g),), _INT)
_define_op("abs", lambda g, y, x: (mul(g, apply("sign", x)),), _INT)
_define_op("sign", None)
_define_op("floor", None)
_define_op("ceil", None)
_define_op("detach", None)
_define_op("exp", lambda g, y, x: (mul(g, y),), _PARTIAL | _EXPENSIVE)
_define_op("log", lambda g, y, x: (div(g, x),), _PARTIAL | _EXPENSIVE)
_define_op("sqrt", lambda g, y, x: (div(g, mul(y, 2.0)),), _PARTIAL | _EXPENSIVE)
_define_op("rsqrt", lambda g, y, x: (mul(g, mul(mul(y, y), mul(y, -0.5))),), _PARTIAL | _EXPENSIVE)
_define_op("sin", lambda g, y, x: (mul(g, apply("cos", x)),), _EXPENSIVE)
_define_op("cos", lambda g, y, x: (mul(g, neg(apply("sin", x))),), _EXPENSIVE)
_define_op("atan", lambda g, y, x: (div(g, add(mul(x, x), 1.0)),), _EXPENSIVE)
_define_op(
    "erf",
    lambda g, y, x: (mul(g, mul(apply("exp", neg(mul(x, x))), 2 / math.sqrt(math.pi))),),
    _EXPENSIVE,
)
_define_op("tanh", lambda g, y, x: (mul(g, sub(1.0, mul(y, y))),), _EXPENSIVE)
_define_op("sigmoid", lambda g, y, x: (mul(g, mul(y, sub(1.0, y))),), _EXPENSIVE)
_define_op("softplus", lambda g, y, x: (mul(g, apply("sigmoid", x)),), _EXPENSIVE)
_define_op("relu", lambda g, y, x: (where(apply("le", y, 0.0), 0.0, g),))
_define_op(
    "leaky_relu",
    lambda g, y, x, slope: (where(apply("gt", x, 0.0), g, mul(g, slope)),),
    attributes="slope",
)
_define_op(
    "elu",
    lambda g, y, x, alpha: (where(apply("gt", x, 0.0), g, mul(g, add(y, alpha))),),
    _EXPENSIVE,
    attributes="alpha",
)
_define_op("maximum", _build_extremum_vjp("gt"), _INT)
_define_op("minimum", _build_extremum_vjp("lt"), _INT)
_define_op("where", lambda g, y, mask, a, b: (None, where(mask, g, 0.0), where(mask, 0.0, g)), _INT)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _define_op(_name, None, _INT, dtype="bool")
for _name in ("and", "or", "not"):
    _define_op(_name, None, Trait.LOGICAL, dtype="bool")
