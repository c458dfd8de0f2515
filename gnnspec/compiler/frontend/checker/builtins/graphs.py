"""Built-ins that derive sets and move values between related sets."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import (
    AnySet,
    CallContext,
    Edges,
    Mask,
    Tensor,
    builtin,
)
from gnnspec.compiler.frontend.checker.values import Operand
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import broadcast_shapes, make_node
from gnnspec.core import limits


def _check_homogeneous_edges(call: CallContext, edges: Node) -> Node:
    source_set, target_set = edges.type.endpoints
    if source_set is not target_set:
        raise call.make_error(
            "domain-mismatch",
            "edges",
            f"`{call.name}` requires the same node set at both endpoints, but"
            f" `{sets.format_set(edges)}` goes from `{sets.format_set(source_set)}`"
            f" to `{sets.format_set(target_set)}`",
            help="between two node sets, use a layer that adds no self-loops, such as `SAGE`",
        )
    return edges


def _derive_set(call: CallContext, op: str, *args: Node) -> Node:
    # A neighbour search in the loop already changes per iteration, so its subsets may too.
    is_loop_variant = call.state.loop is not None and any(arg.loop is not None for arg in args)
    if is_loop_variant and args[0].loop is None:
        help_text = "use an edge weight of 0 for the steps where an edge is absent"
        raise call.make_error(
            "loop", "", "a set cannot change inside `scan` or `converge`", help_text
        )
    derived_set = make_node(op, *args)
    call.state.count_steps(len(sets.list_ancestors(derived_set)), call.frame, call.span)
    return derived_set


@builtin
def self_loops(call: CallContext, edges: Edges) -> Node:
    """`edges`, followed by a self-loop on each node that has none."""
    if edges.op == "self_loops":
        return edges
    return _derive_set(call, "self_loops", _check_homogeneous_edges(call, edges))


@builtin
def reverse(call: CallContext, edges: Edges) -> Node:
    """`edges` with source and target swapped."""
    return sets.reverse_edges(edges)


@builtin
def undirected(call: CallContext, edges: Edges) -> Node:
    """Each connected pair once per direction. Values come from the pair's first edge."""
    return _derive_set(call, "undirected", _check_homogeneous_edges(call, edges))


@builtin
def compose(call: CallContext, first: Edges, second: Edges) -> Node:
    """A metapath: the distinct node pairs connected by a `first` edge, then a `second` edge."""
    if first.type.endpoints[1] is not second.type.endpoints[0]:
        raise call.make_error(
            "domain-mismatch",
            "second",
            f"{call.quote_argument('first')} ends at `{sets.format_set(first.type.endpoints[1])}`,"
            f" but {call.quote_argument('second')} starts at"
            f" `{sets.format_set(second.type.endpoints[0])}`",
            help="`reverse` swaps the source and target of an edge set",
        )
    return _derive_set(call, "compose", first, second)


@builtin
def complete(call: CallContext, nodes: AnySet) -> Node:
    """All node pairs within each graph, including self-loops. Limited to 8,192 nodes."""
    if nodes.op == "global" or sets.is_edge_set(nodes):
        raise coercion.make_type_error(call.arguments["nodes"], "a node set")
    graph = sets.build_graph_index(nodes)
    within_limit = builder.apply("le", builder.degree(graph), limits.MAX_COMPLETE_NODES)
    message = f"`complete` takes graphs of up to {limits.MAX_COMPLETE_NODES} nodes"
    call.state.requirements.append(make_node("require", within_limit, attrs=(message,)))
    return _derive_set(call, "complete", nodes, graph)


@builtin
def select(call: CallContext, set: AnySet, keep: Mask) -> Node:
    """The nodes or edges for which `keep` holds. Values on `set` can be used on it."""
    if set.op == "global":
        raise coercion.make_type_error(call.arguments["set"], "a node set or an edge set")
    if keep.shape != (1,):
        message = (
            f"`select` requires one value per row, but `keep` has shape {format_shape(keep.shape)}"
        )
        raise call.make_error("shape-mismatch", "keep", message)
    keep = coercion.coerce_to_domain(keep, set, call.get_span("keep"), "`select`")
    return _derive_set(call, "select", set, builder.broadcast(keep, set))


@builtin
def between(call: CallContext, edges: Edges, nodes: AnySet) -> Node:
    """The edges induced by `nodes`, a selection from one or both endpoint sets of `edges`."""
    if nodes.op != "select" or nodes.args[0] not in edges.type.endpoints:
        expected = f"nodes selected from an endpoint set of `{sets.format_set(edges)}`"
        raise coercion.make_type_error(call.arguments["nodes"], expected)
    endpoints = (
        nodes if endpoint is nodes.args[0] else endpoint for endpoint in edges.type.endpoints
    )
    return _derive_set(call, "between", edges, *endpoints)


@builtin
def source(call: CallContext, edges: Edges) -> Node:
    """The source node set of `edges`."""
    return edges.type.endpoints[0]


@builtin
def target(call: CallContext, edges: Edges) -> Node:
    """The target node set of `edges`."""
    return edges.type.endpoints[1]


@builtin
def set_of(call: CallContext, x: Operand) -> Node | None:
    """The set that `x` is defined on, or `none`."""
    return coercion.to_any_tensor(x).domain


@builtin
def degree(call: CallContext, edges: Edges) -> Node:
    """The in-degree of each node. For out-degree, use `degree(reverse(edges))`."""
    return builder.degree(make_node("dst", edges))


@builtin
def count(call: CallContext, set: AnySet) -> Node:
    """The number of nodes or edges of `set` in each graph."""
    if set.op == "global":
        raise coercion.make_type_error(call.arguments["set"], "a node set or an edge set")
    return builder.degree(sets.build_graph_index(set))


@builtin
def on(call: CallContext, x: Operand, set: AnySet, fill: Operand | None = None) -> Node:
    """Broadcasts `x` to `set`. `fill`, a number or node value, is used for added self-loops."""
    value = coercion.to_any_tensor(x)
    if fill is not None and sets.is_edge_set(set):
        fill_value = coercion.coerce_to_domain(
            coercion.to_float_tensor(fill), set.type.endpoints[1], fill.span, "`fill`"
        )
        value = coercion.to_numeric_tensor(x)
        if broadcast_shapes(value.shape, fill_value.shape) != value.shape:
            shapes = " does not broadcast to ".join(
                format_shape(operand.shape) for operand in (fill_value, value)
            )
            raise call.make_error("shape-mismatch", "fill", f"`fill` shape {shapes}")
        value = sets.move_to_domain(value, set, fill_value) or value
    return builder.broadcast(coercion.coerce_to_domain(value, set, x.span, "`on`"), set)


@builtin
def opposite(call: CallContext, x: Tensor) -> Node:
    """For each row of an undirected edge set, the value of `x` on the reverse edge."""
    if x.domain is None or not sets.is_undirected(x.domain):
        help_text = "declare the edges with `--`, or use `undirected(edges)`"
        raise coercion.make_type_error(
            call.arguments["x"], "a value on undirected edges", help_text
        )
    return builder.gather(x, make_node("opposite", x.domain))
