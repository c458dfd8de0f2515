"""Arithmetic, comparison and logical operators: folded on numbers, lowered to IR on tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.arrays import multiply_matrices
from gnnspec.compiler.frontend.checker.values import Operand, Value, is_number, is_tensor
from gnnspec.compiler.ir import builder
from gnnspec.core import limits
from gnnspec.core.diagnostics import Span, make_spec_error


class Operator(NamedTuple):
    primitive: str
    verb: str
    fold: Callable[[Any, Any], Any]


_OPERATORS = {
    "+": Operator("add", "add", operator.add),
    "-": Operator("sub", "subtract", operator.sub),
    "*": Operator("mul", "multiply", operator.mul),
    "/": Operator("div", "divide", operator.truediv),
    "//": Operator("div", "divide", operator.floordiv),
    "%": Operator("div", "divide", operator.mod),
    "**": Operator("pow", "combine", lambda a, b: a**b if 0 <= b <= 64 else math.pow(a, b)),
    "<": Operator("lt", "compare", operator.lt),
    "<=": Operator("le", "compare", operator.le),
    ">": Operator("gt", "compare", operator.gt),
    ">=": Operator("ge", "compare", operator.ge),
    "==": Operator("eq", "compare", operator.eq),
    "!=": Operator("ne", "compare", operator.ne),
    "and": Operator("and", "combine", operator.and_),
    "or": Operator("or", "combine", operator.or_),
}


def apply_unary(symbol: str, operand: Operand) -> Value:
    if symbol == "not":
        value = operand.value
        return (
            not value
            if isinstance(value, bool)
            else builder.apply("not", coercion.to_mask(operand))
        )
    if is_number(operand.value):
        return -operand.value
    return builder.apply("neg", coercion.to_numeric_tensor(operand))


def apply_binary(symbol: str, left: Operand, right: Operand, span: Span) -> Value:
    spans = [left.span, right.span]
    if symbol == "@":
        return multiply_matrices(
            coercion.to_float_tensor(left), coercion.to_float_tensor(right), spans
        )
    primitive, verb, fold = _OPERATORS[symbol]
    a, b = left.value, right.value
    has_tensor = is_tensor(a) or is_tensor(b)
    if primitive in ("eq", "ne") and not (has_tensor and None not in (a, b)):
        return _are_equal(left, right) == (primitive == "eq")
    if not has_tensor:
        if primitive in ("and", "or"):
            return bool(fold(coercion.to_bool(left), coercion.to_bool(right)))
        if isinstance(a, tuple):
            return _apply_list_operator(symbol, left, right, span)
        return fold_constants(fold, (coercion.to_number(left), coercion.to_number(right)), span)

    if primitive == "div" and is_number(b) and b == 0:
        raise make_spec_error("arithmetic", f"`{span.excerpt}` divides by zero", right.span)
    coercions = {
        "and": coercion.to_mask,
        "or": coercion.to_mask,
        "eq": coercion.to_any_tensor,
        "ne": coercion.to_any_tensor,
    }
    x, y = (
        coercions.get(primitive, coercion.to_numeric_tensor)(operand) for operand in (left, right)
    )
    if symbol == "**" and b == 2:
        return builder.mul(x, x)
    result = coercion.apply_elementwise(primitive, [x, y], spans, verb)
    if symbol in ("//", "%"):
        result = builder.apply("floor", result)
    if symbol == "%":
        multiple = coercion.apply_elementwise("mul", [result, y], spans, verb)
        return coercion.apply_elementwise("sub", [x, multiple], spans, verb)
    return result


def fold_constants(function: Callable[..., Any], numbers: tuple[float, ...], span: Span) -> Value:
    try:
        result = function(*numbers)
    except (ArithmeticError, ValueError):
        result = None
    if not isinstance(result, int | float):
        raise make_spec_error("arithmetic", f"`{span.excerpt}` has no finite value", span)
    if abs(result) > (2**62 if isinstance(result, int) else 3.4e38):
        raise make_spec_error("limit", f"`{span.excerpt}` overflows the numeric range", span)
    return result


def _are_equal(left: Operand, right: Operand) -> bool:
    if isinstance(left.value, tuple) and isinstance(right.value, tuple):
        raise coercion.make_type_error(
            left, "a single value to compare", "compare `len(...)` or the items"
        )
    return left.value == right.value


def _apply_list_operator(symbol: str, left: Operand, right: Operand, span: Span) -> Value:
    items = coercion.to_list(left)
    if symbol not in "+*":
        raise coercion.make_type_error(left, "a number or a tensor")
    repeat_count = coercion.to_non_negative_integer(right) if symbol == "*" else 1
    appended_items = coercion.to_list(right) if symbol == "+" else ()
    item_count = max(len(items), 1) * repeat_count + len(appended_items)
    if item_count > limits.MAX_UNROLLED_STEPS:
        raise make_spec_error(
            "limit",
            f"a list may have at most {limits.MAX_UNROLLED_STEPS:,} items, got {item_count:,}",
            span,
        )
    return items * repeat_count + appended_items
