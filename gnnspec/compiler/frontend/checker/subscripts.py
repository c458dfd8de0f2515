"""Subscripts: endpoint gathers, table lookups by class, and indexing of features or lists."""

from math import prod

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.values import Operand, Symbol, Value, is_tensor
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.diagnostics import Span, make_spec_error

Subscript = Operand | tuple[int | None, int | None, Span]
"""An index, or a slice as (start, stop, span)."""

ENDPOINTS = (Symbol("src"), Symbol("dst"))


def apply_subscripts(owner: Operand, subscripts: list[Subscript], edges: Node | None) -> Value:
    first = subscripts[0]
    if (
        len(subscripts) == 1
        and isinstance(first, Operand)
        and (endpoint := _resolve_endpoint(first, edges))
    ):
        x = coercion.to_any_tensor(owner)
        context = f"reading the `{endpoint.op}` endpoint of `{format_set(endpoint.args[0])}`"
        return builder.gather(
            coercion.coerce_to_domain(x, endpoint.type.endpoints[0], owner.span, context), endpoint
        )
    if len(subscripts) == 1 and isinstance(first, Operand) and _is_class_tensor(first.value):
        return _lookup_table(owner, first)
    if isinstance(owner.value, tuple) and len(subscripts) == 1:
        if isinstance(first, Operand):
            return owner.value[_normalize_index(first, len(owner.value))]
        return owner.value[first[0] : first[1]]
    return _slice_features(owner, subscripts)


def _is_class_tensor(value: Value) -> bool:
    return is_tensor(value) and value.type.dtype == "class"


def _lookup_table(owner: Operand, index: Operand) -> Node:
    """For each row, return the slice of the table at the row's class index."""
    table, class_ids = coercion.to_float_tensor(owner), coercion.to_class_tensor(index)
    count, *shape = table.shape
    if table.domain or count != class_ids.type.class_count:
        expected = f"a table on no set, with a first axis of {class_ids.type.class_count}"
        help_text = f"create one with `param([classes({index.span.excerpt}), ...])`"
        raise coercion.make_type_error(owner, expected, help_text)
    embeddings = make_node("embed", builder.reshape(table, (count, prod(shape))), class_ids)
    return builder.reshape_features(embeddings, tuple(shape) or (1,))


def _resolve_endpoint(operand: Operand, edges: Node | None) -> Node | None:
    if isinstance(operand.value, Node) and operand.value.type.dtype == "index":
        return operand.value
    if not isinstance(operand.value, Symbol) or operand.value not in ENDPOINTS:
        return None
    if edges is None:
        raise make_spec_error(
            "no-edge-set",
            f"`{operand.value.name}` requires an edge set, but none is in scope",
            operand.span,
            help=f"name one, as in `x[EDGES.{operand.value.name}]`, or move this into a `pass`",
        )
    return make_node(operand.value.name, edges)


def _normalize_index(operand: Operand, length: int) -> int:
    index = coercion.to_integer(operand)
    if not -length <= index < length:
        message = f"index {index} is out of range for length {length}"
        raise make_spec_error("out-of-range", message, operand.span, help="indices start at 0")
    return index % length


def _slice_features(owner: Operand, subscripts: list[Subscript]) -> Node:
    x = coercion.to_numeric_tensor(owner)
    features = x.type.features
    if len(subscripts) > len(features):
        raise make_spec_error(
            "shape-mismatch",
            f"{owner.quoted} has shape {format_shape(features)}: too few axes for"
            f" {len(subscripts)} subscripts",
            owner.span,
            help="subscripts index only feature axes, so PyTorch's `x[:, :4]` is `x[:4]`",
        )
    output_shape = list(features[len(subscripts) :])
    for axis, subscript in reversed(list(enumerate(subscripts))):
        if isinstance(subscript, Operand):
            start = _normalize_index(subscript, features[axis])
            stop = start + 1
        else:
            start, stop, _ = slice(subscript[0], subscript[1]).indices(features[axis])
            if start >= stop or any(abs(bound or 0) > features[axis] for bound in subscript[:2]):
                message = f"this slice is empty or out of range for size {features[axis]}"
                raise make_spec_error("out-of-range", message, subscript[2])
            output_shape.insert(0, stop - start)
        x = builder.slice_axis(x, axis - len(features), start, stop)
    return builder.reshape_features(x, tuple(output_shape) or (1,))
