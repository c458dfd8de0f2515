"""Lowers row-wise primitives, for tensors with any number of leading row axes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gnnspec.compiler.backends.onnx.elementwise import OPERATORS
from gnnspec.compiler.backends.onnx.graph import BOOL, FLOAT, INT, Tensor, emit_op, emit_shape
from gnnspec.compiler.ir.builder import get_scalar
from gnnspec.compiler.ir.node import TIME, Node

DTYPES = {"float": FLOAT, "int": INT, "class": INT, "bool": BOOL}
_MAX_SHORT_AXIS_SIZE = 4
REDUCE_OPS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}


class Layout(NamedTuple):
    row_axis_count: int
    rank: int
    """The rank of the first operand, row axes included. Emitted axes are non-negative."""
    get_step_count: Callable[[], Tensor]


def lower_rowwise(
    node: Node, args: Sequence[Tensor], row_axis_count: int, get_step_count: Callable[[], Tensor]
) -> Tensor:
    """`row_axis_count` applies to operands that have a domain."""
    row_axis_count = row_axis_count if node.domain else 0
    layout = Layout(row_axis_count, row_axis_count + len(node.args[0].shape), get_step_count)
    return ROWWISE_LOWERINGS[node.op](node, layout, *args)


def _align_operand(node: Node, layout: Layout, operand: Node, x: Tensor) -> Tensor:
    """Avoid broadcasts that ONNX Runtime runs row by row, which is slow if the rows are short."""
    if not (node.domain and node.shape):
        return x
    if operand.domain is None and node.shape[-1] == 1:
        return x.unsqueeze(*range(layout.row_axis_count + len(node.shape) - len(operand.shape)))
    if operand.domain and operand.shape[-1:] == (1,) and 1 < node.shape[-1] <= _MAX_SHORT_AXIS_SIZE:
        last_axis = layout.row_axis_count + len(operand.shape) - 1
        return emit_op("Concat", *[x] * node.shape[-1], axis=last_axis)
    return x


def _lower_elementwise(node: Node, layout: Layout, *args: Tensor) -> Tensor:
    args = tuple(_align_operand(node, layout, *pair) for pair in zip(node.args, args, strict=True))
    first_op, *remaining_ops = OPERATORS[node.op]
    attributes: dict[str, Any] = dict(zip(["alpha"], node.attrs, strict=False))
    x = emit_op(first_op, *args, **attributes)
    for op_type in remaining_ops:
        x = emit_op(op_type, x)
    return x


def _lower_atan(node: Node, layout: Layout, x: Tensor) -> Tensor:
    """ONNX Runtime has no CUDA kernel for `Atan`, so this refines a rational estimate."""
    angle = x / (emit_op("Abs", x) + 1.0) * 1.5707964
    # Each iteration adds `tan(error)`, so convergence is cubic: 0.07, 1e-4, 1e-12.
    for _ in range(2):
        sine, cosine = emit_op("Sin", angle), emit_op("Cos", angle)
        angle = angle + (x * cosine - sine) / (cosine + x * sine)
    return angle


def _lower_div(node: Node, layout: Layout, x: Tensor, divisor: Tensor) -> Tensor:
    # ONNX Runtime 1.17 can crash while it fuses `Div(1, x)` into a following `Mul`.
    if get_scalar(node.args[0]) == 1 and divisor.constant_value is None:
        return emit_op("Reciprocal", divisor)
    return _lower_elementwise(node, layout, x, divisor)


def _lower_softplus(node: Node, layout: Layout, x: Tensor) -> Tensor:
    """ONNX Runtime does not vectorize `Softplus`, which takes longer than these ten operators."""
    exp_term = emit_op("Exp", -emit_op("Abs", x))
    rounded_sum = exp_term + 1.0
    # Compensating the sum's rounding error preserves relative precision for very negative `x`.
    return emit_op("Relu", x) + (emit_op("Log", rounded_sum) + (exp_term - (rounded_sum - 1.0)))


def _lower_reshape(node: Node, layout: Layout, x: Tensor) -> Tensor:
    sizes = (0 if size == TIME else size for size in node.shape)
    return x.reshape(*[0] * layout.row_axis_count, *sizes)


def _lower_expand(node: Node, layout: Layout, x: Tensor) -> Tensor:
    x = _align_operand(node, layout, node.args[0], x)
    sizes = [layout.get_step_count() if size == TIME else size for size in node.shape]
    return emit_op("Expand", x, emit_shape(*sizes) if node.type.timed else sizes)


def _lower_pad(node: Node, layout: Layout, x: Tensor) -> Tensor:
    pads = np.zeros((2, layout.rank), dtype=np.int64)
    pads[:, node.attrs.axis] = node.attrs.before, node.attrs.after
    return emit_op("Pad", x, pads.ravel())


def _lower_last(node: Node, layout: Layout, x: Tensor) -> Tensor:
    offset, axis = node.attrs.offset, layout.row_axis_count
    tail = emit_op("Slice", x, [-1 - offset], [2**62], [axis])
    tail = _emit_delay(tail, offset, axis, layout.rank) if offset else tail
    return emit_op("Gather", tail, -1, axis=axis)


def _emit_delay(x: Tensor, steps: int, axis: int, rank: int) -> Tensor:
    pads = np.zeros(2 * rank, dtype=np.int64)
    pads[axis] = steps
    return emit_op("Slice", emit_op("Pad", x, pads), [0], [-steps], [axis])


def lower_convolve(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """Lower to a matmul: inside an `If`, the two transposes for `Conv` dominate its cost."""
    input_width = node.args[1].shape[1]
    delays = np.arange(input_width // node.args[0].shape[1]) * node.attrs.dilation
    padded_input = emit_op("Pad", x, [0, delays[-1], 0, 0, 0, 0])
    step_indices = emit_op("Range", delays[-1], padded_input.size(1).squeeze(0), 1).unsqueeze(1)
    windows = emit_op("Gather", padded_input, step_indices - delays, axis=1).reshape(
        0, 0, input_width
    )
    return emit_op("MatMul", windows, emit_op("Transpose", weight))


ROWWISE_LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "atan": _lower_atan,
    "div": _lower_div,
    "softplus": _lower_softplus,
    "cast": lambda node, layout, x: x.cast(DTYPES[node.attrs.dtype]),
    "reshape": _lower_reshape,
    "expand": _lower_expand,
    "pad": _lower_pad,
    "slice": lambda node, layout, x: emit_op(
        "Slice", x, [node.attrs.start], [node.attrs.stop], [layout.rank + node.attrs.axis]
    ),
    "concat": lambda node, layout, *args: emit_op(
        "Concat", *args, axis=layout.rank + node.attrs.axis
    ),
    "transpose": lambda node, layout, x: emit_op(
        "Transpose", x, perm=[*range(layout.rank - 2), layout.rank - 1, layout.rank - 2]
    ),
    "reduce_axis": lambda node, layout, x: emit_op(
        REDUCE_OPS[node.attrs.reducer], x, [layout.rank + node.attrs.axis], keepdims=1
    ),
    "linear": lambda node, layout, x, weight: emit_op("MatMul", x, emit_op("Transpose", weight)),
    "matmul": lambda node, layout, a, b: emit_op("MatMul", a, b),
    "embed": lambda node, layout, table, x: table.gather_rows(x),
    "to_class": lambda node, layout, x: x.squeeze(layout.row_axis_count),
    "one_hot": lambda node, layout, x: (
        x.unsqueeze(layout.row_axis_count) == np.arange(node.shape[0])
    ).cast(FLOAT),
    "last": _lower_last,
    "delay": lambda node, layout, x: _emit_delay(
        x, node.attrs.steps, layout.row_axis_count, layout.rank
    ),
}
"""Each function takes the node, its `Layout` and its lowered operands."""
ROWWISE_LOWERINGS |= {op: _lower_elementwise for op in OPERATORS if op not in ROWWISE_LOWERINGS}
