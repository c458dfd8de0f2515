"""Scatter-based segment reductions, used for GPUs, width-1 values and unoptimized exports."""

from collections import Counter
from collections.abc import Sequence

from gnnspec.compiler.backends.onnx.graph import (
    DOUBLE,
    FLOAT,
    Tensor,
    emit_full,
    emit_op,
    emit_shape,
)
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.compiler.ir.node import Node

_REDUCER_IDENTITY = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}
_MAX_PLANNED_SELECTIONS = 32


def find_sparse_indices(nodes: Sequence[Node]) -> set[Node]:
    """The segment indices of sets that are one of very many selections from the same parent.

    Such a set has few rows on average, so a scatter costs about as much as sorting for a table.
    """
    indices = {node.args[1] for node in nodes if node.op == "segment_reduce"}
    selections = {x.domain for x in indices if x.domain and x.domain.op == "select"}
    counts = Counter(selection.args[0] for selection in selections)
    sparse = {x for x in selections if counts[x.args[0]] > _MAX_PLANNED_SELECTIONS}
    return {index for index in indices if index.domain in sparse}


def emit_scatter_reduce(x: Tensor, index: Index, node: Node, fill_empty: bool) -> Tensor:
    """If `fill_empty` is false, the max or min of an empty segment remains infinite."""
    result = scatter_rows(x, index.positions, index.group_count, node)
    if node.attrs.reducer == "sum" or not fill_empty:
        return result
    degree = index.degree.unsqueeze(*range(2, 1 + len(node.shape)))
    return emit_op("Where", emit_op("Greater", degree, 0.0), result, 0.0)


def scatter_rows(x: Tensor, positions: Tensor, row_count: Tensor, node: Node) -> Tensor:
    """Reduce the rows of `x` into `row_count` rows, which start at the identity of the reducer."""
    reducer, row_shape = getattr(node.attrs, "reducer", "sum"), _get_row_shape(x, node)
    # ScatterND needs no expanded index, but it loses updates when it runs on multiple threads.
    expanded_index = positions.unsqueeze(*range(1, 1 + len(node.shape)))
    if set(node.shape) != {1}:
        expanded_index = emit_op("Expand", expanded_index, emit_shape(positions.size(), *row_shape))
    initial_value = emit_full(_REDUCER_IDENTITY[reducer], row_count, *row_shape)
    if reducer != "sum":
        return emit_op("ScatterElements", initial_value, expanded_index, x, reduction=reducer)
    # Scatter adds one row at a time, which in float32 has a 1% error after a million rows.
    operands = initial_value.cast(DOUBLE), expanded_index, x.cast(DOUBLE)
    return emit_op("ScatterElements", *operands, reduction="add").cast(FLOAT)


def _get_row_shape(x: Tensor, node: Node) -> list[Tensor | int]:
    return [*([x.size(1)] if node.type.timed else []), *node.type.features]
