"""Segment built-ins, which group rows by edge endpoint or by graph."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.arrays import resolve_axis
from gnnspec.compiler.frontend.checker.builtins.learned import make_uniform_init
from gnnspec.compiler.frontend.checker.builtins.registry import CallContext, Size, Tensor, builtin
from gnnspec.compiler.frontend.checker.subscripts import ENDPOINTS
from gnnspec.compiler.frontend.checker.values import (
    Builtin,
    LstmReducer,
    Operand,
    Symbol,
    Value,
    describe_domain,
    is_set,
)
from gnnspec.compiler.ir import builder, decompositions, sets
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.diagnostics import make_spec_error

_REDUCERS = "a reducer: `sum`, `mean`, `max`, `min`, `std`, `var`, `logsumexp` or `lstm(...)`"


def _resolve_segment(call: CallContext, x: Operand, grouping: Operand | None) -> tuple[Node, Node]:
    """Return `x` as a tensor, and the segment index that `to` or `per` selects for its set."""
    value = coercion.to_float_tensor(x)
    if grouping and isinstance(grouping.value, Node) and grouping.value.type.dtype == "index":
        edges = grouping.value.args[0]
        return builder.broadcast(
            coercion.coerce_to_domain(value, edges, x.span, grouping.quoted), edges
        ), grouping.value
    endpoint = (
        grouping.value
        if grouping and isinstance(grouping.value, Symbol) and grouping.value in ENDPOINTS
        else None
    )
    if grouping and not endpoint and not (is_set(grouping.value) and grouping.value.op == "global"):
        raise coercion.make_type_error(grouping, "`dst`, `src` or `global`")
    if endpoint and (pass_state := call.frame.pass_state):
        value = builder.broadcast(
            sets.move_to_domain(value, pass_state.edges) or value, pass_state.edges
        )
    domain = value.domain
    if domain is None or domain.op == "global" or (endpoint and not sets.is_edge_set(domain)):
        raise make_spec_error(
            "domain-mismatch",
            f"`{call.name}` needs a value on {'edges' if endpoint else 'nodes or edges'} here,"
            f" but {x.quoted} {'is' if domain is None else 'has'} {describe_domain(domain)}",
            x.span,
            help="gather a node value with `x[EDGES.src]`; broadcast a constant with `on`",
        )
    return value, make_node(endpoint.name, domain) if endpoint else sets.build_graph_index(domain)


def _resolve_segments(
    call: CallContext, x: Operand, grouping: Operand | None
) -> decompositions.Segmented:
    items = x.value if isinstance(x.value, tuple) and x.value else (x.value,)
    call.state.count_steps(20 * len(items), call.frame, call.span)
    segments = [_resolve_segment(call, Operand(item, x.span), grouping) for item in items]
    first, index = segments[0]
    for value, other in segments:
        if other.type.endpoints != index.type.endpoints:
            set_names = " and ".join(
                f"`{sets.format_set(i.type.endpoints[0])}`" for i in (index, other)
            )
            raise make_spec_error(
                "domain-mismatch", f"the list items reduce to different sets: {set_names}", x.span
            )
        if value.shape != first.shape:
            shapes = " and ".join(format_shape(operand.shape) for operand in (first, value))
            raise make_spec_error("shape-mismatch", f"this list mixes shapes {shapes}", x.span)
    return segments


def reduce_segments(
    call: CallContext, segments: decompositions.Segmented, reducers: Operand
) -> Node:
    items = reducers.value if isinstance(reducers.value, tuple) else (reducers.value,)
    call.state.count_steps(len(items) * len(segments), call.frame, call.span)
    results = [
        _apply_reducer(call, segments, Operand(reducer, reducers.span), index)
        for index, reducer in enumerate(items or (None,))
    ]
    outline = call.state.outline
    for x in (x for x, _ in segments if sets.is_edge_set(x.domain)):
        outline.record_assignment("message", "message", x, call.frame.get_site(call.span))
    for reducer, result in zip(items, results, strict=True):
        outline.reducers[result] = reducer.name if isinstance(reducer, Builtin) else "lstm"
    return builder.concat(results)


def _apply_reducer(
    call: CallContext, segments: decompositions.Segmented, reducer: Operand, reducer_index: int
) -> Node:
    match reducer.value:
        case Builtin("sum"):
            return decompositions.segment_sum(segments)
        case Builtin("mean"):
            return decompositions.segment_mean(segments)
        case Builtin("max" | "min" as kind):
            return decompositions.segment_extremum(segments, kind)
        case Builtin("logsumexp"):
            return decompositions.segment_logsumexp(segments)
        case Builtin("var"):
            return decompositions.segment_variance(segments)
        case Builtin("std"):
            return decompositions.safe_sqrt(decompositions.segment_variance(segments))
        case Builtin("lstm") | LstmReducer():
            (x, index), *other_segments = segments
            if other_segments or len(x.shape) > 1:
                message = (
                    "`lstm` reduces one value with one feature axis"
                    f", got {len(segments)} value(s), the first of shape {format_shape(x.shape)}"
                )
                raise make_spec_error(
                    "shape-mismatch",
                    message,
                    reducer.span,
                    help="apply `flatten` to the value first",
                )
            width = getattr(reducer.value, "width", None) or x.shape[0]
            shapes = {
                "weight_ih": (4 * width, x.shape[0]),
                "weight_hh": (4 * width, width),
                "bias": (4 * width,),
            }
            suffix = f"_{reducer_index + 1}" if reducer_index else ""
            weights = (
                call.get_weight(n + suffix, shape, make_uniform_init(width))
                for n, shape in shapes.items()
            )
            return make_node("lstm", x, index, *weights)
    raise coercion.make_type_error(reducer, _REDUCERS)


@builtin
def lstm(call: CallContext, width: Size = 0) -> LstmReducer:
    """A reducer: an LSTM's final hidden state over each group's rows, in input order. `width`
    defaults to the input width."""
    return LstmReducer(width)


@builtin
def pool(call: CallContext, x: Operand, reducer: Operand, to: Operand | None = None) -> Node:
    """Reduces nodes or edges to their graph, or edges `to = dst` or `src`. A list of values on
    several sets is reduced jointly; the results of a list of reducers are concatenated."""
    return reduce_segments(call, _resolve_segments(call, x, to), reducer)


@builtin
def softmax(
    call: CallContext, x: Operand, per: Operand | None = None, axis: Operand | None = None
) -> Value:
    """Normalises over features, or within each group `per = dst`, `src` or `global`. A list of
    values on several sets is normalised jointly, and returns a list."""
    if per is None:
        value = coercion.to_float_tensor(x)
        if axis is None and value.shape[-1] == 1 and value.domain:
            grouping = "dst" if sets.is_edge_set(value.domain) else "global"
            help_text = (
                f"to normalise across rows, write `softmax({x.span.excerpt}, per = {grouping})`"
            )
            message = "a softmax over one feature is always 1"
            raise call.make_error("shape-mismatch", "x", message, help_text)
        return decompositions.softmax(value, resolve_axis(value, axis))
    if axis is not None:
        raise call.make_error(
            "arguments", "axis", "`softmax` accepts either `per` or `axis`, not both"
        )
    weights = decompositions.segment_softmax(_resolve_segments(call, x, per))
    return tuple(weights) if isinstance(x.value, tuple) else weights[0]


@builtin
def rank(call: CallContext, x: Tensor, per: Operand | None = None) -> Node:
    """Each row's rank in its graph or group: 0 for the largest, with ties in row order."""
    if x.shape != (1,):
        message = f"`rank` requires one value per row, but {call.quote_argument('x')} has shape"
        raise call.make_error("shape-mismatch", "x", f"{message} {format_shape(x.shape)}")
    return make_node("rank", *_resolve_segment(call, Operand(x, call.get_span("x")), per))
