"""Operation counts of one forward pass, per row of each set. A multiply-add counts as one."""

from collections import Counter
from typing import NamedTuple

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.ops.grouped import GROUPED_OPS
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set


class CostKey(NamedTuple):
    domain: str | None
    """None for operations that run once per call."""
    unit: str = ""
    """The enclosing loop's unit ("round" or "time step"), or empty outside loops."""


def count_operations(program: Program) -> Counter[CostKey]:
    """Static nodes are excluded, because a prepared graph precomputes them."""
    nodes = [node for node in sort_topologically(program.roots) if not node.static]
    converge_loops = {node.attrs.loop for node in nodes if node.op == "converge"}
    totals: Counter[CostKey] = Counter()
    for node in nodes:
        if operation_count := _count_node_operations(node):
            iterated_node = (
                node.args[0] if node.op in ("segment_reduce", "lstm", "reduce_axis") else node
            )
            iterated_node = node.args[2] if node.op in GROUPED_OPS else iterated_node
            is_timed = iterated_node.type.timed or node.loop is not None
            unit = "round" if node.loop in converge_loops else "time step" if is_timed else ""
            totals[
                CostKey(format_set(iterated_node.domain) if iterated_node.domain else None, unit)
            ] += operation_count
    return totals


def _count_node_operations(node: Node) -> int:
    match node.op:
        case "linear" | "matmul" | "grouped_matmul":
            return node.type.width * abs(node.args[0].shape[-1])
        case "grouped_outer_sum":
            return node.type.width * node.args[0].shape[1]
        case "segment_reduce" | "reduce_axis":
            return node.args[0].type.width
        case "lstm":
            return node.args[2].type.width + node.args[3].type.width
    return node.type.width if node.op in ELEMENTWISE else 0
