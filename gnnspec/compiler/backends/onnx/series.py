"""Fills the missing steps of an input series."""

from gnnspec.compiler.backends.onnx.graph import INT, Tensor, emit_op


def emit_forward_fill(series: Tensor, trailing_only: bool) -> Tensor:
    """Replace each NaN of `[rows, steps, ...]` with the last observed value before it, if any."""
    is_observed = emit_op("Equal", series, series).cast(INT)
    ranks = emit_op("CumSum", is_observed, 1)
    # ONNX has no cumulative maximum. Slot `k` stores the `k`th observed value, and slot 0 is NaN.
    slots = emit_op("Pad", series, [1, 0], float("nan"), [1])
    slots = emit_op("ScatterElements", slots, ranks * is_observed, series, axis=1)
    filled = emit_op("GatherElements", slots, ranks, axis=1)
    if not trailing_only:
        return filled
    return emit_op("Where", ranks == emit_op("ReduceMax", ranks, [1]), filled, series)
