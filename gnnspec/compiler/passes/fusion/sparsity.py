"""Marks the wide inputs whose first linear map can run as an SpMM."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.rules.projections import WIDE_INPUT_MIN_WIDTH


def _preserves_zeros(node: Node, sparse: set[Node]) -> bool:
    if node.op in ("dropout", "abs", "prefix"):
        return node.loop is None
    if node.op == "where":
        condition, value, fill = node.args
        return condition.shape == (1,) and value in sparse and builder.get_scalar(fill) == 0
    if node.op == "sub":  # The offset of a sparse matrix is almost always 0.
        return node.args[1].op == "common_offset"
    if node.op not in ("mul", "div"):
        return False
    a, b = node.args if node.args[0] in sparse or node.op == "div" else node.args[::-1]
    return a in sparse and (b.shape == (1,) or (b is a and node.op == "mul"))


def _has_dense_result(node: Node) -> bool:
    is_sum = node.op == "reduce_axis" and node.attrs.reducer == "sum"
    return is_sum or node.op in ("linear", "common_offset")


def mark_sparse_inputs(program: Program) -> Program:
    nodes = sort_topologically(program.roots)
    users = collect_users(nodes)
    candidates: set[Node] = set()
    for node in nodes:
        is_wide = (
            node.op == "input"
            and node.type.dtype == "float"
            and node.shape[0] >= WIDE_INPUT_MIN_WIDTH
        )
        if (is_wide and len(node.shape) == 1) or (
            not candidates.isdisjoint(node.args) and _preserves_zeros(node, candidates)
        ):
            candidates.add(node)
    # A value is sparse only if all its users support CSR, since a dropout mask is sampled once.
    sparse_only: set[Node] = set()
    for node in reversed(nodes):
        node_users = users[node]
        has_dense_user = node in program.roots or not all(
            user in sparse_only or _has_dense_result(user) for user in node_users
        )
        if node in candidates and not has_dense_user:
            sparse_only.add(node)

    def mark_operands(original_node: Node, rewritten_node: Node) -> Node:
        if original_node not in sparse_only and not _has_dense_result(original_node):
            return rewritten_node
        args = (
            make_node("sparse", x) if x.op == "input" and x in candidates else x
            for x in rewritten_node.args
        )
        return make_node(rewritten_node.op, *args, attrs=rewritten_node.attrs)

    return transform_program(program, mark_operands)


def find_sparse_nodes(nodes: list[Node]) -> set[Node]:
    """The nodes that may be in CSR form at run time."""
    sparse: set[Node] = set()
    for node in nodes:
        if node.op == "sparse" or (
            not sparse.isdisjoint(node.args) and not _has_dense_result(node)
        ):
            sparse.add(node)
    return sparse
