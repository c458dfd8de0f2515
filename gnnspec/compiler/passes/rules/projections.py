"""Rules that move a linear map towards its input, when it is cheaper there."""

from collections.abc import Callable
from itertools import groupby

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.analysis import predicates, rounding
from gnnspec.compiler.passes.rules import differences
from gnnspec.compiler.passes.rules.registry import SharedNodes, rule

WIDE_INPUT_MIN_WIDTH = 256
"""Minimum width at which reading a linear map's input costs more than writing its output."""
_MAX_TABLE_ROWS = 64
_SEARCH_DEPTH = 8


@rule("linear")
def multiply_weights_first(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """Two consecutive linear maps on edges fold into one, whose weight is their product."""
    x, second = node.args
    inner_product, *bias = x.args if x.op == "add" and x.args[1].domain is None else (x,)
    if (
        inner_product.op != "linear"
        or not is_edge_set(node.domain)
        or inner_product.shape != x.shape
    ):
        return None
    source, first = inner_product.args
    if source.shape[-1] > x.shape[-1] or any(b.shape != x.shape[-1:] for b in bias):
        return None
    product = builder.linear(source, builder.linear(second, make_node("transpose", first)))
    return builder.add(product, builder.linear(bias[0], second)) if bias else product


@rule("linear")
def hoist_projection(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A linear map is distributed over a concatenation, sum or difference, and hoisted above
    gathers and segment sums, to reduce its row count or the width of the sum."""
    x, weight = node.args
    if not _is_hoist_profitable(x, weight.shape[0], shared_nodes, _SEARCH_DEPTH):
        return None
    return predicates.broadcast_like(
        _build_projection(x, weight, shared_nodes, _SEARCH_DEPTH), node
    )


def _is_hoist_profitable(x: Node, output_width: int, shared_nodes: SharedNodes, depth: int) -> bool:
    def is_operand_profitable(y: Node) -> bool:
        return _is_hoist_profitable(y, output_width, shared_nodes, depth - 1)

    if depth == 0 or x.domain is None:
        return False
    if row_scale := predicates.match_row_scale(x):
        # If the unscaled value has other users, scaling the narrower output is cheaper.
        is_narrowed = (
            row_scale[0] in shared_nodes
            and x not in shared_nodes
            and 4 * output_width <= x.shape[-1]
        )
        return is_narrowed or (
            is_operand_profitable(row_scale[0])
            and (x not in shared_nodes or row_scale[0].op == "gather")
        )
    match x.op:
        case "gather" | "broadcast":
            return x.op == "broadcast" or predicates.is_expanding_index(x.args[1])
        case "embed":
            return x.args[0].shape[0] <= _MAX_TABLE_ROWS
        case "concat":
            return x.attrs.axis == -1 and any(
                is_operand_profitable(operand) or is_wide_input(operand) for operand in x.args
            )
        case "neg":
            return is_operand_profitable(x.args[0])
        case "segment_reduce":
            is_sum = x.attrs.reducer == "sum" and x.args[1].op != "batch"
            is_single_use = x not in shared_nodes and x.args[0] not in shared_nodes
            sum_reduces_rows = predicates.has_high_fan_in(x.args[1]) and not is_wide_input(
                x.args[0], ("gather",)
            )
            return (
                is_sum
                and is_single_use
                and not sum_reduces_rows
                and output_width < x.shape[-1]
                and is_operand_profitable(x.args[0])
            )
        case "add" | "sub" if rounding.may_cancel_exactly(x):
            return False
        case "add" | "sub" if all(arg.shape[-1] == x.shape[-1] for arg in x.args):
            profitable_flags = [is_operand_profitable(arg) or arg.domain is None for arg in x.args]
            narrows = any(
                is_operand_profitable(arg) and _is_scaled_reduction(arg) for arg in x.args
            )
            return all(profitable_flags) or (narrows and x not in shared_nodes)
    return False


def is_wide_input(x: Node, transparent_ops: tuple[str, ...] = ()) -> bool:
    while x.op in ("dropout", "div", "mul", "prefix", *transparent_ops):
        x = x.args[0]
    return x.op == "input" and x.shape[-1] >= WIDE_INPUT_MIN_WIDTH


def _is_scaled_reduction(x: Node) -> bool:
    while row_scale := predicates.match_row_scale(x):
        x = row_scale[0]
    return x.op == "segment_reduce"


def _build_projection(x: Node, weight: Node, shared_nodes: SharedNodes, depth: int) -> Node:
    def project_operand(y: Node) -> Node:
        return _build_projection(y, weight, shared_nodes, depth - 1)

    output_width = weight.shape[0]
    if not _is_hoist_profitable(x, output_width, shared_nodes, depth):
        return builder.linear(x, weight)
    if row_scale := predicates.match_row_scale(x):
        return builder.mul(project_operand(row_scale[0]), row_scale[1])
    match x.op:
        case "gather":
            source, index = x.args
            source = (
                predicates.mask_unreferenced_rows(source, index, 1.0)
                if predicates.may_be_infinite(source)
                else source
            )
            return builder.gather(project_operand(source), index)
        case "broadcast":
            return builder.broadcast(project_operand(x.args[0]), x.domain)
        case "embed":
            return make_node("embed", project_operand(x.args[0]), x.args[1])
        case "segment_reduce":
            return builder.segment_reduce(project_operand(x.args[0]), x.args[1], "sum")
        case "concat":
            return _project_concat(x, weight, shared_nodes, depth - 1)
    return builder.apply(x.op, *map(project_operand, predicates.get_unaligned_operands(x)))


def _project_concat(x: Node, weight: Node, shared_nodes: SharedNodes, depth: int) -> Node:
    def is_projected_separately(operand: Node) -> bool:
        return (
            _is_hoist_profitable(operand, weight.shape[0], shared_nodes, depth)
            or is_wide_input(operand)
            or differences.is_centrable(operand, x.args)
        )

    terms, start = list[tuple[Node, bool]](), 0
    for is_separate, group in groupby(x.args, is_projected_separately):
        for operand in group if is_separate else [builder.concat(list(group))]:
            columns = builder.slice_axis(weight, -1, start, start + operand.shape[-1])
            start += operand.shape[-1]
            if differences.is_centrable(operand, x.args):
                pair = differences.centre_operands(operand)
                product = builder.sub(
                    *(_build_projection(y, columns, shared_nodes, 1) for y in pair)
                )
            else:
                product = _build_projection(operand, columns, shared_nodes, depth)
            terms.append((product, False))
    return predicates.build_sum(terms)


@rule("add", "sub")
def add_weights_first(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A sum of two linear maps of the same input folds into one, whose weight is their sum."""
    terms = predicates.collect_terms(node, shared_nodes)
    maps: dict[tuple[Node, tuple[int, ...]], list[tuple[Node, bool]]] = {}
    other_terms = []
    for term, is_negated in terms:
        if term.op == "linear" and term.domain and term not in shared_nodes:
            maps.setdefault((term.args[0], term.shape), []).append((term.args[1], is_negated))
        else:
            other_terms.append((term, is_negated))
    if len(maps) + len(other_terms) == len(terms):
        return None
    merged_terms = [
        (builder.linear(x, predicates.build_sum(weights)), False)
        for (x, _), weights in maps.items()
    ]
    return predicates.broadcast_like(predicates.build_sum([*merged_terms, *other_terms]), node)


def merge_sibling_linears(program: Program, is_materialized: Callable[[Node], bool]) -> Program:
    """Fuse linear maps of the same wide input into one matmul, which reads the input once.

    Fused kernels read one tile at a time, so they do not need this pass.
    """
    siblings: dict[Node, list[Node]] = {}
    for node in sort_topologically(program.roots):
        if node.op == "linear" and node.domain and is_materialized(node.args[0]):
            split_node = sort_topologically([node.args[1]])
            if all(
                dependency.domain is None and dependency.loop is None for dependency in split_node
            ):
                siblings.setdefault(node.args[0], []).append(node.args[1])

    def merge_node(original_node: Node, rewritten_node: Node) -> Node:
        weights = siblings.get(original_node.args[0], []) if original_node.op == "linear" else []
        if len(weights) < 2 or original_node.args[1] not in weights:
            return rewritten_node
        merged_linear = builder.linear(rewritten_node.args[0], builder.concat(weights, -2))
        split_node = make_node(
            "split", merged_linear, attrs=(tuple(weight.shape[0] for weight in weights),)
        )
        return make_node("item", split_node, attrs=(weights.index(original_node.args[1]),))

    return transform_program(program, merge_node)
