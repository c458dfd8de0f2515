"""Rules that hoist computation out of a segment reduction, so that it runs once per segment."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.rules.projections import WIDE_INPUT_MIN_WIDTH, is_wide_input
from gnnspec.compiler.passes.rules.registry import SharedNodes, rule

_SEARCH_DEPTH = 6


def _is_segment_constant(x: Node, index: Node) -> bool:
    return x.domain is None or x.op == "broadcast" or (x.op == "gather" and x.args[1] is index)


def _get_segment_value(x: Node, index: Node) -> Node:
    """The per-segment value of `x`. The result is 0 for an empty segment, for any `x`."""
    value = x if x.domain is None else x.args[0]
    if value.domain is None and predicates.is_partial_op(value):
        value = builder.broadcast(value, index.type.endpoints[0])
    return predicates.mask_unreferenced_rows(value, index, 0.0)


@rule("segment_reduce")
def sum_edges_via_nodes(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """An edge-to-graph sum is computed via per-node sums, which other ops often reuse."""
    x, index = node.args
    if node.attrs.reducer != "sum" or not predicates.is_edge_to_graph_index(index):
        return None
    return builder.segment_reduce(
        builder.segment_reduce(x, index.args[0], "sum"), index.args[1], "sum"
    )


@rule("segment_reduce")
def pull_factors_out_of_sum(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A factor that is constant within a segment is applied once, to the segment's sum."""
    x, index = node.args
    if node.attrs.reducer != "sum":
        return None
    factors = predicates.collect_factors(x, shared_nodes)
    hoisted_factors = [
        _get_segment_value(factor, index)
        for factor in factors
        if _is_segment_constant(factor, index)
    ]
    remaining_factors = [factor for factor in factors if not _is_segment_constant(factor, index)]
    if not hoisted_factors:
        return None
    total = (
        builder.segment_reduce(predicates.build_product(remaining_factors), index, "sum")
        if remaining_factors
        else builder.degree(index)
    )
    return predicates.broadcast_like(predicates.build_product([total, *hoisted_factors]), node)


@rule("segment_reduce")
def pull_terms_out_of_reduction(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A learned term that is constant within a segment is added once, after the reduction."""
    x, index = node.args
    terms = predicates.collect_terms(x, shared_nodes)
    hoisted_terms = [
        signed_term
        for signed_term in terms
        if _is_segment_constant(signed_term[0], index) and predicates.is_learned(signed_term[0])
    ]
    remaining_terms = [term for term in terms if term not in hoisted_terms]
    if (
        not hoisted_terms
        or not remaining_terms
        or (
            x in shared_nodes
            and not all(
                predicates.is_expanding_gather(signed_term) for signed_term, _ in remaining_terms
            )
        )
    ):
        return None
    offset = predicates.build_sum(
        [
            (signed_term if signed_term.domain is None else signed_term.args[0], is_negated)
            for signed_term, is_negated in hoisted_terms
        ]
    )
    if node.attrs.reducer == "sum":
        # An isolated node's term may be NaN, which a degree of 0 would not cancel.
        offset = predicates.mask_unreferenced_rows(offset, index, 0.0)
        offset = builder.mul(offset, builder.degree(index))
    else:
        offset = predicates.mask_unreferenced_rows(
            builder.broadcast(offset, node.domain), index, 0.0
        )
    reduction = builder.segment_reduce(
        predicates.build_sum(remaining_terms), index, node.attrs.reducer
    )
    return predicates.broadcast_like(builder.add(reduction, offset), node)


@rule("segment_reduce")
def project_after_sum(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A linear map on edges, or a widening one on nodes, is applied after the segment sum."""
    x, index = node.args
    if node.attrs.reducer != "sum" or not _is_sink_profitable(
        x, shared_nodes, _SEARCH_DEPTH, gather_index=None
    ):
        return None
    return predicates.broadcast_like(
        _build_projected_sum(x, [], index, None, shared_nodes, _SEARCH_DEPTH), node
    )


def _is_sink_profitable(
    x: Node, shared_nodes: SharedNodes, depth: int, gather_index: Node | None
) -> bool:
    if depth == 0 or x.domain is None or x in shared_nodes:
        return False
    if row_scale := predicates.match_row_scale(x):
        return _is_sink_profitable(row_scale[0], shared_nodes, depth - 1, gather_index)
    match x.op:
        case "linear" if gather_index and predicates.has_high_fan_in(gather_index):
            return not is_wide_input(x.args[0])
        case "linear":
            width = x.args[0].shape[-1]
            return (
                width < WIDE_INPUT_MIN_WIDTH and 2 * width <= x.shape[-1]
                if gather_index
                else width < WIDE_INPUT_MIN_WIDTH
            )
        case "gather":
            is_first = not gather_index and predicates.is_expanding_gather(x)
            return is_first and _is_sink_profitable(x.args[0], shared_nodes, depth - 1, x.args[1])
        case "add" | "sub":
            profitable_flags = [
                _is_sink_profitable(arg, shared_nodes, depth - 1, gather_index) for arg in x.args
            ]
            is_bias = [arg.domain is None for arg in x.args]
            return any(profitable_flags) and (
                not gather_index or all(map(max, profitable_flags, is_bias))
            )
    return False


def _build_projected_sum(
    x: Node,
    scales: list[Node],
    index: Node,
    source: Node | None,
    shared_nodes: SharedNodes,
    depth: int,
) -> Node:
    """Build the segment sum of `x` times `scales`. If `source` is set, it gathers `x` first."""

    def gather_to_edges(y: Node) -> Node:
        return builder.gather(y, source) if source else y

    def sum_operand(y: Node, extra_scale: Node | None = None) -> Node:
        factors = [*scales, gather_to_edges(extra_scale)] if extra_scale else scales
        return _build_projected_sum(y, factors, index, source, shared_nodes, depth - 1)

    def build_segment_sum(y: Node) -> Node:
        return builder.segment_reduce(
            predicates.build_product([gather_to_edges(y), *scales]), index, "sum"
        )

    if not _is_sink_profitable(x, shared_nodes, depth, gather_index=source):
        return build_segment_sum(x)
    if row_scale := predicates.match_row_scale(x):
        return sum_operand(*row_scale)
    match x.op:
        case "linear":
            return builder.linear(build_segment_sum(x.args[0]), x.args[1])
        case "gather":
            return _build_projected_sum(
                x.args[0], scales, index, x.args[1], shared_nodes, depth - 1
            )
    return builder.apply(x.op, *map(sum_operand, predicates.get_unaligned_operands(x)))
