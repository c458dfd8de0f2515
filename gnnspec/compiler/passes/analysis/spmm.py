"""Matches the gather, scale and segment sum pattern of a sparse matrix product (SpMM)."""

from gnnspec.compiler.ir.node import Node


def match_spmm(node: Node) -> tuple[Node, Node, Node | None] | None:
    """Return the dense operand, the gather index and the optional edge weight, or None."""
    if node.op != "segment_reduce" or node.attrs.reducer != "sum":
        return None
    message = node.args[0]
    if message.op == "gather":
        return message.args[0], message.args[1], None
    for x, weight in (message.args, message.args[::-1]) if message.op == "mul" else ():
        if x.op == "gather" and weight.domain and set(weight.shape) == {1}:
            return x.args[0], x.args[1], weight
    return None
