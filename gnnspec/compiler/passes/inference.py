"""Converts a program to inference mode: removes randomness and freezes batch norm statistics."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.transform import transform_program

_IDENTITY_OPS = ("dropout", "apply_dropout", "detach", "normal", "uniform")


def convert_to_inference(program: Program) -> Program:
    """Removes `detach` too, so all gradients in `program` must already be expanded."""

    def rewrite_node(original_node: Node, node: Node) -> Node:
        if node.op == "batch_norm":
            x, scale, shift, mean, variance = node.args
            gain = builder.mul(scale, builder.apply("rsqrt", builder.add(variance, node.attrs.eps)))
            return builder.add(builder.mul(builder.sub(x, mean), gain), shift)
        if node.op == "training":
            return builder.constant(False, dtype="bool")
        if node.op == "where" and original_node.args[0].op == "training":
            return builder.expand(builder.broadcast(node.args[2], node.domain), node.shape)
        is_shuffle = node.op in ("gather", "segment_reduce") and node.args[1].op == "permutation"
        return node.args[0] if is_shuffle or node.op in _IDENTITY_OPS else node

    return transform_program(program, rewrite_node)
