"""Rules that hoist computation from edges to their endpoints, and from nodes to their graphs."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.ops import ELEMENTWISE, ROWWISE
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.rules.registry import SharedNodes, rule


@rule("gather")
def gather_via_nodes(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A per-graph value is gathered to nodes first, where it can combine with per-node terms."""
    x, index = node.args
    if predicates.is_edge_to_graph_index(index):
        return builder.gather(builder.gather(x, index.args[1]), index.args[0])
    return builder.gather(x, index)


@rule(*ROWWISE)
def compute_constants_once(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A value that is constant across rows is computed once instead of once per row."""
    if all(arg.op != "broadcast" for arg in node.args) or node.type.timed:
        return None
    args = [arg.args[0] if arg.op == "broadcast" else arg for arg in node.args]
    if node.op not in ELEMENTWISE and any(arg.domain for arg in args):
        return None
    return builder.broadcast(make_node(node.op, *args, attrs=node.attrs), node.domain)


@rule(*ROWWISE)
def compute_before_gather(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """An op on one endpoint of an edge is computed once per node instead of once per edge."""
    gathers = [arg for arg in node.args if arg.domain]
    if not gathers or not all(
        predicates.is_expanding_gather(x) and x.args[1] is gathers[0].args[1] for x in gathers
    ):
        return None
    index = gathers[0].args[1]

    def hoist_operand(arg: Node) -> Node:
        if arg.domain is None:
            return arg
        # Isolated nodes are evaluated too, and their zero gradient times an infinity is NaN.
        x = arg.args[0]
        return (
            predicates.mask_unreferenced_rows(x, index, 1.0)
            if predicates.is_partial_op(node) or predicates.may_be_infinite(x)
            else x
        )

    return builder.gather(
        make_node(node.op, *map(hoist_operand, node.args), attrs=node.attrs), index
    )


@rule("div")
def invert_before_gather(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """One reciprocal per node replaces one division per edge, and can be factored out of a sum."""
    x, divisor = predicates.get_unaligned_operands(node)
    if not predicates.is_expanding_gather(divisor) or x.domain is None:
        return None
    inverse = builder.div(1.0, divisor)
    return builder.mul(x, compute_before_gather(inverse, shared_nodes) or inverse)


@rule("div")
def invert_static_divisor(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A divisor that depends only on graph structure is inverted once and becomes a factor."""
    x, divisor = predicates.get_unaligned_operands(node)
    if x.static or not divisor.static or divisor.domain is None or divisor.type.width != 1:
        return None
    return predicates.broadcast_like(builder.mul(x, builder.div(1.0, divisor)), node)


@rule("where", "mul")
def drop_zero_degree_guards(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """With self loops every degree is positive, so zero-degree guards are redundant."""
    if node.op == "where":
        return (
            predicates.broadcast_like(node.args[1], node)
            if predicates.is_always_true(node.args[0])
            else None
        )
    for value, factor in (node.args, node.args[::-1]):
        if factor.op == "cast" and predicates.is_always_true(factor.args[0]):
            return predicates.broadcast_like(value, node)
    return None


@rule("mul")
def group_factors_by_endpoint(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """Factors gathered from the same endpoint are multiplied per node, before the gather."""
    by_endpoint: dict[Node, list[Node]] = {}
    other_factors: list[Node] = []
    for factor in predicates.collect_factors(node, shared_nodes):
        (
            by_endpoint.setdefault(factor.args[1], [])
            if predicates.is_expanding_gather(factor)
            else other_factors
        ).append(factor)
    if all(len(group) == 1 for group in by_endpoint.values()):
        return None
    products = []
    for first, *remaining_factors in by_endpoint.values():
        for factor in remaining_factors:
            first = builder.mul(first, factor)
            first = compute_before_gather(first, shared_nodes) or first
        products.append(first)
    return predicates.broadcast_like(predicates.build_product([*products, *other_factors]), node)


@rule("add", "sub")
def group_terms_by_endpoint(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """Learned terms gathered from the same endpoint, and any bias, are added per node."""
    by_endpoint: dict[Node, list[tuple[Node, bool]]] = {}
    biases, other_terms = [], []
    for term in predicates.collect_terms(node, shared_nodes):
        if predicates.is_expanding_gather(term[0]):
            by_endpoint.setdefault(term[0].args[1], []).append((term[0].args[0], term[1]))
        elif term[0].domain is None and predicates.is_learned(term[0]):
            biases.append(term)
        else:
            other_terms.append(term)
    if not by_endpoint or not all(
        any(predicates.is_learned(x) for x, _ in g) for g in by_endpoint.values()
    ):
        return None
    if not biases and all(len(group) == 1 for group in by_endpoint.values()):
        return None
    max(by_endpoint.items(), key=lambda item: item[0].op == "dst")[1].extend(biases)
    gathered_terms = [
        (builder.gather(predicates.build_sum(g), index), False) for index, g in by_endpoint.items()
    ]
    return predicates.broadcast_like(predicates.build_sum([*other_terms, *gathered_terms]), node)
