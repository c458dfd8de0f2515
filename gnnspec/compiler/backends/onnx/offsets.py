"""Lowers `common_offset`."""

from math import inf

from gnnspec.compiler.backends.onnx.graph import FLOAT, INT, Tensor, emit_op
from gnnspec.compiler.ir.ops.movement import OFFSET_SAMPLE_ROWS


def lower_common_offset(x: Tensor) -> Tensor:
    def emit_offsets(stride: Tensor) -> tuple[Tensor, Tensor]:
        # The added row of zeros is not counted. It guarantees non-empty reductions.
        rows = emit_op("Pad", emit_op("Slice", x, [0], [2**62], [0], stride), [0, 0, 1, 0])
        magnitudes = emit_op("ReduceL1", rows, [1])
        is_counted = emit_op("Greater", magnitudes, 0.0) & (magnitudes < inf)
        low, high = (
            emit_op(op, emit_op("Where", is_counted, rows, identity), [0], keepdims=0)
            for op, identity in (("ReduceMin", inf), ("ReduceMax", -inf))
        )
        is_clustered = high - low < emit_op("Max", low, -high)
        offsets = emit_op("Where", low >= 0.0, low, high)
        return emit_op("Where", is_clustered & (high >= low), offsets, 0.0), is_clustered

    stride = x.size() // OFFSET_SAMPLE_ROWS + 1
    may_have_offset = emit_op("ReduceMax", emit_offsets(stride)[1].cast(FLOAT)).cast(INT)
    return emit_offsets(stride - (stride - 1) * may_have_offset)[0]
