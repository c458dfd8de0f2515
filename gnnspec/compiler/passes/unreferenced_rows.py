"""Masks input rows that no edge reads, so non-finite values cannot reach weight gradients.

A hoisted op also runs on isolated nodes, where its zero gradient times NaN is NaN.
"""

from functools import reduce

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.analysis import predicates

_FLOAT32_LIMIT = 3e38


def mask_unreferenced_inputs(original: Program, optimized_program: Program) -> Program:
    """Zero such rows in inputs that `original` gathers but `optimized_program` reads in full."""
    indices = _find_gathered_inputs(original)
    for x in _find_gathered_inputs(optimized_program):
        indices.pop(x, None)

    def mask_input(original_node: Node, x: Node) -> Node:
        if original_node.op == "common_offset" and original_node.args[0] in indices:
            # `common_offset` ignores non-finite rows, so it needs no masked copy.
            return original_node
        if original_node not in indices:
            return x
        magnitudes = builder.apply("abs", builder.reshape(x, (x.type.width,)))
        is_finite = builder.apply("lt", builder.reduce_axis(magnitudes, "sum"), _FLOAT32_LIMIT)
        is_referenced = reduce(
            _combine_masks, map(builder.is_segment_nonempty, indices[original_node])
        )
        return builder.where(_combine_masks(is_referenced, is_finite), x, 0.0)

    return transform_program(optimized_program, mask_input) if indices else optimized_program


def _combine_masks(first: Node, second: Node) -> Node:
    return builder.apply("or", first, second)


def _find_gathered_inputs(program: Program) -> dict[Node, list[Node]]:
    """Map each float input that reaches weights and outputs only via edges to those indices."""
    nodes, roots = sort_topologically(program.roots), set(program.roots)
    users, learned_nodes = collect_users(nodes), set[Node]()
    for node in nodes:
        if node.op == "weight" or not learned_nodes.isdisjoint(node.args):
            learned_nodes.add(node)
    indices: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        is_rowwise = node.op in ROWWISE or node.op in ("input", "dropout")
        if not is_rowwise or node in learned_nodes or node in roots:
            continue
        groups = [
            [user.args[1]] if _is_partial_gather(user) else indices.get(user)
            for user in users[node]
        ]
        if all(groups):
            indices[node] = list(dict.fromkeys(x for group in groups for x in group or ()))
    return {
        x: group
        for x, group in indices.items()
        if x.op == "input" and x.type.dtype == "float" and not x.type.timed
    }


def _is_partial_gather(x: Node) -> bool:
    if x.op != "gather":
        return False
    index = x.args[1]
    return index.op in ("src", "dst") and index.static and not predicates.is_surjective(index)
