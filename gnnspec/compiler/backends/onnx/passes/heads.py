"""Flattens attention heads for ONNX Runtime, which broadcasts and sums short axes very slowly.

Per-head broadcasts and per-head sums become matmuls with a block matrix.
"""

from math import prod

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.analysis import predicates

_MAX_HEADS = 32
_MAX_MATRIX_ELEMENTS = 128


def flatten_heads(program: Program) -> Program:
    def flatten_node(original_node: Node, node: Node) -> Node:
        if node.op == "reshape":
            return builder.reshape(node.args[0], node.shape)
        if node.domain is None or len(node.shape) < 2 or node.type.timed:
            return node
        flattened_node = _flatten_op(original_node, node)
        return node if flattened_node is None else builder.reshape(flattened_node, node.shape)

    return transform_program(program, flatten_node)


def _flatten_op(original_node: Node, node: Node) -> Node | None:
    if node.op in ("gather", "segment_reduce"):
        return make_node(node.op, builder.flatten(node.args[0]), node.args[1], attrs=node.attrs)
    if node.op == "matmul":
        return _flatten_matvec(*node.args)
    shape = node.args[0].shape if node.op == "reduce_axis" else node.shape
    head_count = prod(shape[:-1])
    # The block matrix's zeros would turn an infinity in one head into NaN in all other heads.
    can_use_block_matrix = head_count <= _MAX_HEADS and not any(
        map(predicates.may_be_infinite, original_node.args)
    )
    blocks = make_node("blocks", attrs=(head_count, shape[-1]))
    is_last_axis_sum = (
        node.op == "reduce_axis" and node.attrs.reducer == "sum" and node.attrs.axis == -1
    )
    if is_last_axis_sum and can_use_block_matrix:
        x = builder.flatten(node.args[0])
        for value, weight in (x.args, x.args[::-1]) if x.op == "mul" else ():
            if weight.domain is None and value.shape == x.shape:
                return builder.linear(value, builder.mul(blocks, weight))
        return builder.linear(x, blocks)
    if node.op not in ELEMENTWISE:
        return None
    args = []
    for arg in node.args:
        if arg.type.width in (1, node.type.width):
            args.append(builder.flatten(arg))
        elif arg.shape == (*shape[:-1], 1) and arg.type.dtype == "float" and can_use_block_matrix:
            args.append(builder.linear(builder.flatten(arg), make_node("transpose", blocks)))
        else:
            return None
    return make_node(node.op, *args, attrs=node.attrs)


def _flatten_matvec(matrix: Node, vector: Node) -> Node | None:
    """Treat each row of a small `matrix` as a head, to avoid `MatMul`'s per-matrix overhead."""
    if (
        matrix.domain is None
        or vector.domain is None
        or len(matrix.shape) != 2
        or vector.shape[1] != 1
    ):
        return None
    if matrix.type.width > _MAX_MATRIX_ELEMENTS or predicates.may_be_infinite(matrix):
        return None
    flat_vector = builder.flatten(vector)
    copies = builder.concat(
        [flat_vector.args[0] if flat_vector.op == "gather" else flat_vector] * matrix.shape[0]
    )
    copies = builder.gather(copies, flat_vector.args[1]) if flat_vector.op == "gather" else copies
    return builder.linear(
        builder.mul(builder.flatten(matrix), copies), make_node("blocks", attrs=matrix.shape)
    )
