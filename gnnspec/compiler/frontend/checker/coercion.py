"""Coerces an operand to the expected type, or raises a diagnostic."""

from math import prod

from gnnspec.compiler.frontend.checker.values import (
    Operand,
    Value,
    describe_domain,
    describe_value,
    get_domain_kind,
    is_number,
    is_set,
    is_tensor,
)
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import TIME, Node, Shape
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import broadcast_shapes
from gnnspec.core import limits
from gnnspec.core.diagnostics import Label, Span, SpecError, make_spec_error
from gnnspec.runtime.derived_inputs import KNOWN_SUFFIX

_COMPILE_TIME_HELP = "it must be a compile-time constant; for tensors use `where(condition, a, b)`"


def make_type_error(operand: Operand, expected: str, help: str | None = None) -> SpecError:
    actual = describe_value(operand.value)
    is_literal = operand.span.excerpt in actual.replace("`", " ").split()
    message = f"expected {expected}, but " + (
        f"found {actual}" if is_literal else f"{operand.quoted} is {actual}"
    )
    return make_spec_error("wrong-kind", message, operand.span, help=help)


def to_any_tensor(operand: Operand) -> Node:
    value = operand.value
    if is_tensor(value):
        return value
    if isinstance(value, int | float):
        kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
        return builder.constant(value, dtype=kind)  # type: ignore[arg-type]
    if isinstance(value, tuple) and value and all(map(is_number, value)):
        return builder.concat([to_any_tensor(Operand(item, operand.span)) for item in value])
    help_text = f"read one of its attributes, as in `{operand.span.excerpt}.NAME`"
    raise make_type_error(operand, "a tensor", help_text if is_set(value) else None)


def to_numeric_tensor(operand: Operand) -> Node:
    x = to_any_tensor(operand)
    if x.type.dtype == "class":
        text = operand.span.excerpt
        raise make_spec_error(
            "class-as-number",
            f"{operand.quoted} is a class, not a number",
            operand.span,
            help=f"use `embed({text}, 16)` or `one_hot({text})`",
        )
    return x


def to_float_tensor(operand: Operand) -> Node:
    return builder.cast(to_numeric_tensor(operand), "float")


def to_mask(operand: Operand) -> Node:
    x = to_any_tensor(operand)
    if x.type.dtype != "bool":
        raise make_type_error(
            operand, "a boolean", f"use a comparison, as in `{operand.span.excerpt} > 0`"
        )
    return x


def to_class_tensor(operand: Operand) -> Node:
    if is_tensor(x := operand.value) and x.op == "slice" and x.args[0].op == "one_hot":
        # As a class, `known(label)` has one more code, for the rows whose label is hidden.
        codes = x.args[0].args[0]
        is_known = codes.op == "input" and codes.attrs.name.endswith(KNOWN_SUFFIX)
        if is_known and x.attrs == (-1, 0, codes.type.class_count - 1):
            return codes
    if not is_tensor(operand.value) or operand.value.type.dtype != "class":
        help_text = "declare the attribute as `class[n]`; for numbers use `linear`"
        raise make_type_error(operand, "a class", help_text)
    return operand.value


def to_number(operand: Operand) -> float:
    if not is_number(operand.value):
        raise make_type_error(operand, "a compile-time number")
    return operand.value


def to_integer(operand: Operand) -> int:
    value = operand.value
    if not is_number(value) or value != int(value):
        help_text = "use `//` for floor division" if is_number(value) else None
        raise make_type_error(operand, "an integer", help_text)
    return int(value)


def to_non_negative_integer(operand: Operand) -> int:
    if (value := to_integer(operand)) < 0:
        raise make_type_error(operand, "a non-negative integer")
    return value


def to_size(operand: Operand) -> int:
    if not is_number(operand.value) or operand.value < 1 or operand.value != int(operand.value):
        raise make_type_error(operand, "a size (a positive integer)")
    return int(operand.value)


def to_shape(operand: Operand) -> Shape:
    elements = operand.value if isinstance(operand.value, tuple) else (operand.value,)
    if not elements:
        raise make_type_error(operand, "at least one size")
    return tuple(to_size(Operand(item, operand.span)) for item in elements)


def to_bool(operand: Operand) -> bool:
    if not isinstance(operand.value, bool):
        raise make_type_error(
            operand, "`true` or `false`", _COMPILE_TIME_HELP if is_tensor(operand.value) else None
        )
    return operand.value


def to_string(operand: Operand) -> str:
    if not isinstance(operand.value, str):
        raise make_type_error(operand, "a string in double quotes")
    return operand.value


def to_list(operand: Operand) -> tuple[Value, ...]:
    if not isinstance(operand.value, tuple):
        raise make_type_error(operand, "a list", "write a list as `[a, b]` or `range(3)`")
    return operand.value


def to_set(operand: Operand) -> Node:
    if not is_set(operand.value):
        raise make_type_error(operand, "a node set, an edge set or `global`")
    return operand.value


def to_edge_set(operand: Operand) -> Node:
    if not is_set(operand.value) or not sets.is_edge_set(operand.value):
        raise make_type_error(operand, "an edge set")
    return operand.value


def check_shape_limits(shape: Shape, span: Span) -> None:
    if len(shape) > limits.MAX_AXES or abs(prod(shape)) > limits.MAX_ROW_WIDTH:
        raise make_spec_error(
            "limit",
            f"a row may have at most {limits.MAX_AXES} axes and {limits.MAX_ROW_WIDTH:,} elements"
            f", got {len(shape)} axes and {abs(prod(shape)):,} elements",
            span,
            label=f"this has shape {format_shape(shape[: limits.MAX_AXES + 1])}",
        )


def coerce_to_domain(x: Node, domain: Node, span: Span, context: str) -> Node:
    """Move `x` to `domain`, as `context` requires. A value without a domain is unchanged."""
    if (moved_value := sets.move_to_domain(x, domain)) is not None:
        return moved_value
    assert x.domain is not None
    raise make_spec_error(
        "domain-mismatch",
        f"{context} needs {describe_domain(domain)}, but `{span.excerpt}` has"
        f" {describe_domain(x.domain)}",
        span,
        help=suggest_domain_conversion(span, x.domain, domain),
    )


def unify_domains(values: list[Node], spans: list[Span], verb: str) -> list[Node]:
    """Move `values` to their finest domain, provided that the others broadcast to it."""
    with_domain = [(x, span) for x, span in zip(values, spans, strict=True) if x.domain is not None]
    candidates = list(dict.fromkeys(x.domain for x, _ in with_domain if x.domain))
    if len(candidates) < 2:
        return values
    for domain in sorted(candidates, key=lambda domain: -len(sets.list_ancestors(domain))):
        moved_values = [
            x for value in values if (x := sets.move_to_domain(value, domain)) is not None
        ]
        if len(moved_values) == len(values):
            return moved_values
    non_global = [
        (x.domain, span) for x, span in with_domain if x.domain and x.domain.op != "global"
    ]
    domain, span = non_global[0]
    other, other_span = next(pair for pair in non_global if pair[0] is not domain)
    if domain in sets.list_ancestors(other):
        domain, span, other, other_span = other, other_span, domain, span
    kinds = [get_domain_kind(domain), get_domain_kind(other)]
    names = (
        kinds
        if kinds[0] != kinds[1]
        else [f"`{sets.format_set(operand_domain)}`" for operand_domain in (domain, other)]
    )
    raise make_spec_error(
        "domain-mismatch",
        f"cannot {verb} {names[0]} values and {names[1]} values",
        other_span,
        label=describe_domain(other),
        related=[Label(span, describe_domain(domain))],
        help=suggest_domain_conversion(other_span, other, domain),
    )


def suggest_domain_conversion(span: Span, from_domain: Node, to_domain: Node) -> str:
    value = span.excerpt if span.excerpt.replace(".", "_").isidentifier() else f"({span.excerpt})"
    if to_domain.op == "global":
        return f"pool it to its graph: `pool({value}, mean)`"
    if to_domain in from_domain.type.endpoints:
        endpoint = "dst" if to_domain is from_domain.type.endpoints[1] else "src"
        return f"pool the edges to their nodes first: `pool({value}, sum, to = {endpoint})`"
    if from_domain in to_domain.type.endpoints:
        endpoint = "src" if from_domain is to_domain.type.endpoints[0] else "dst"
        return f"gather it at an edge endpoint: `{value}[{endpoint}]`"
    if from_domain in sets.list_ancestors(to_domain):
        return (
            "set a fill value for the added self-loops:"
            f" `on({value}, {sets.format_set(to_domain)}, fill = 1)`"
        )
    if sets.is_edge_set(to_domain) and not sets.is_edge_set(from_domain):
        source, target = map(sets.format_set, to_domain.type.endpoints)
        return (
            f"`{sets.format_set(to_domain)}` connects `{source}` to `{target}`,"
            f" not `{sets.format_set(from_domain)}`"
        )
    if sets.is_edge_set(from_domain):
        return f"pool it to nodes first: `pool({value}, sum, to = dst)`"
    return f"send it along an edge set: `pass EDGES {{ message {value}[src] aggregate sum }}`"


def check_broadcastable(values: list[Node], spans: list[Span], verb: str) -> None:
    shape: Shape = ()
    for index, x in enumerate(values):
        if (broadcast_shape := broadcast_shapes(shape, x.type.features)) is None:
            conflict_index = next(
                i
                for i in range(index)
                if broadcast_shapes(values[i].type.features, x.type.features) is None
            )
            first, second = (format_shape(operand.shape) for operand in (values[conflict_index], x))
            raise make_spec_error(
                "shape-mismatch",
                f"cannot {verb} shapes {first} and {second}",
                spans[index],
                label=f"shape {second}",
                related=[Label(spans[conflict_index], f"shape {first}")],
                help="sizes must be equal or 1, aligned from the last axis;"
                " `linear` changes a width",
            )
        shape = broadcast_shape


def apply_elementwise(op: str, values: list[Node], spans: list[Span], verb: str) -> Node:
    values = unify_domains(values, spans, verb)
    check_broadcastable(values, spans, verb)
    return builder.apply(op, *values)


def to_sequence(operand: Operand) -> Node:
    x = to_float_tensor(operand)
    if x.shape[0] != TIME:
        help_text = "declare an attribute as `float[time]`; inside `scan` a value is one step"
        raise make_type_error(operand, "a value with a time axis", help_text)
    return x
