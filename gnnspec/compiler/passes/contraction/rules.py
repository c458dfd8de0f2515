"""Rules that reorder a sum of products if that at least halves the elements computed per row."""

from functools import wraps

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.contraction.factors import (
    Axes,
    Factor,
    Product,
    gather_factor,
    is_groupable,
    label_axes,
)
from gnnspec.compiler.passes.contraction.ordering import Contraction, arrange_axes
from gnnspec.compiler.passes.rules.registry import RuleTable, SharedNodes


def _expand_product(x: Node, axes: Axes, shared_nodes: SharedNodes) -> Product | None:
    if x.domain is None or x.type.timed:
        return None
    product = Product(x.domain, shared_nodes)
    product.expand(x, axes)
    if index := product.segment_index:
        product.factors = [
            gather_factor(factor, index)
            if (factor.groups or factor.node).domain is x.domain
            else factor
            for factor in product.factors
        ]
    # Summing an axis that no factor has would multiply by its size.
    labelled_axes = {axis for factor in product.factors for axis in factor.axes}
    is_complete = labelled_axes.issuperset([*axes, *product.summed_axes])
    return product if is_complete and product.cost and len(product.factors) > 1 else None


def _restore_layout(result: Factor, axes: Axes, node: Node) -> Node:
    x = builder.reshape(arrange_axes(result.node, result.axes, axes), node.shape)
    return builder.broadcast(x, node.domain)


def reorder_products(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """Products are contracted in their cheapest order. A matrix that belongs to a class or a graph
    is applied to all of its rows at once, instead of being copied for each."""
    axes = label_axes(node.shape)
    if (product := _expand_product(node, axes, shared_nodes)) is None:
        return None
    contraction = Contraction(product.factors, axes)
    result = contraction.build_row_product()
    if index := product.segment_index:
        result = Factor(builder.segment_reduce(result.node, index, "sum"), result.axes)
    return _restore_layout(result, axes, node) if 2 * contraction.cost <= product.cost else None


def sum_outer_products(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A sum of outer products is one matrix product for each segment."""
    x, index = node.args
    while x.op == "reshape":
        x = x.args[0]
    axes = label_axes(x.shape)
    is_candidate = node.attrs.reducer == "sum" and is_groupable(index, x.type.width)
    if not is_candidate or (product := _expand_product(x, axes, shared_nodes)) is None:
        return None
    if product.segment_index:
        index = make_node("chain", product.segment_index, index)
    contraction = Contraction(product.factors, axes)
    result = contraction.build_segment_sum(index)
    if result is None or 2 * contraction.cost > product.cost:
        return None
    return _restore_layout(result, axes, node)


@wraps(sum_outer_products)
def _sum_outer_products_by_graph(node: Node, shared_nodes: SharedNodes) -> Node | None:
    return None if node.args[1].op in ("src", "dst") else sum_outer_products(node, shared_nodes)


CONTRACTION_PASSES: list[RuleTable] = [
    {
        "matmul": [reorder_products],
        "reduce_axis": [reorder_products],
        "segment_reduce": [_sum_outer_products_by_graph],
    },
    # Per-node sums are rewritten last, since a contraction or an outer sum may eliminate them.
    {"segment_reduce": [sum_outer_products]},
]
