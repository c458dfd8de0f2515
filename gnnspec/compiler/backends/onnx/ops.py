"""The ONNX lowering table. Each function takes the lowerer, the node and its lowered operands."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast

import numpy as np

from gnnspec.compiler.backends.onnx import grouped, neighbors, recurrence
from gnnspec.compiler.backends.onnx.graph import (
    DOUBLE,
    FLOAT,
    Tensor,
    emit_multi_output_op,
    emit_op,
    emit_shape,
)
from gnnspec.compiler.backends.onnx.guards import emit_assert
from gnnspec.compiler.backends.onnx.offsets import lower_common_offset
from gnnspec.compiler.backends.onnx.rowwise import ROWWISE_LOWERINGS, lower_convolve, lower_rowwise
from gnnspec.compiler.backends.onnx.scatter import emit_scatter_reduce
from gnnspec.compiler.backends.onnx.sets import EdgeSet, Index, RowSet
from gnnspec.compiler.backends.onnx.tiles import TilePlan
from gnnspec.compiler.ir.node import Node
from gnnspec.core import derived_sets


class Lowerer(recurrence.Lowerer, Protocol):
    weights: Mapping[int, Tensor]

    def get_tile_plan(self, index: Node, is_padded: bool) -> TilePlan: ...

    def is_only_gathered_by_segment(self, node: Node) -> bool: ...


def _apply_to_operands(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda lowerer, node, *args: function(*args)


def _lower_rowwise(lowerer: Lowerer, node: Node, *args: Tensor) -> Tensor:
    return lower_rowwise(node, args, 1, lowerer.inputs.get_step_count)


def _lower_view(lowerer: Lowerer, node: Node, x: Tensor, *sets: RowSet) -> Tensor:
    return x


def _lower_classes(lowerer: Lowerer, node: Node) -> RowSet:
    count = lowerer.inputs.create_constant(np.array([node.attrs.class_count]))
    return RowSet(lowerer.inputs.xp, lambda: count)


def _lower_pad_loops(
    lowerer: Lowerer, node: Node, x: Tensor, fill: Tensor, loops: EdgeSet
) -> Tensor:
    loop_nodes = loops.dst.positions[lowerer.get_value(node.args[2].args[0]).count :]
    return emit_op("Concat", x, fill.gather_rows(loop_nodes), axis=0)


def _append_zero_rows(x: Tensor, row_count: Tensor | int, feature_rank: int) -> Tensor:
    pads = [0] * (1 + feature_rank), [0] * feature_rank
    if isinstance(row_count, int):
        return emit_op("Pad", x, [*pads[0], row_count, *pads[1]])
    return emit_op("Pad", x, emit_shape(*pads[0], row_count, *pads[1]))


def _lower_outer_sum(lowerer: Lowerer, node: Node, *args: Tensor) -> Tensor:
    # In old runtimes a matmul over zero rows returns uninitialised memory.
    pairs = zip(args, node.shape, strict=True)
    a, b = (_append_zero_rows(x.reshape(-1, width), 1, 1) for x, width in pairs)
    return emit_op("Gemm", a, b, transA=1)


def _lower_segment_reduce(lowerer: Lowerer, node: Node, x: Tensor, index: Index) -> Tensor:
    if node.args[1].op == "pair":
        return neighbors.sum_pairs(x, cast(neighbors.EdgePairs, index.codomain))
    return emit_scatter_reduce(x, index, node, not lowerer.is_only_gathered_by_segment(node))


def _lower_rank(lowerer: Lowerer, node: Node, x: Tensor, index: Index) -> Tensor:
    ranks: Tensor = derived_sets.compute_segment_ranks(
        index.xp, x.squeeze(1), index.positions, index.group_count
    )
    return ranks.cast(FLOAT).unsqueeze(1)


def _lower_split(lowerer: Lowerer, node: Node, x: Tensor) -> list[Tensor]:
    sizes, last_axis = node.attrs.sizes, len(node.args[0].shape) - (node.domain is None)
    return emit_multi_output_op("Split", [x, sizes], [x.dtype] * len(sizes), axis=last_axis)


LOWERINGS: dict[str, Callable[..., Any]] = {
    # Sets and indices.
    "global": lambda lowerer, node: lowerer.inputs.get_row_set("global"),
    "nodes": lambda lowerer, node: lowerer.inputs.get_row_set(node.attrs.name),
    "edges": lambda lowerer, node, *endpoints: lowerer.inputs.get_edge_set(
        node.attrs.name, *endpoints
    ),
    "batch": lambda lowerer, node, nodes, graphs: lowerer.inputs.get_batch_index(
        node.domain.attrs.name, graphs
    ),
    "self_loops": _apply_to_operands(EdgeSet.self_loops),
    "reverse": _apply_to_operands(EdgeSet.reverse),
    "undirected": _apply_to_operands(EdgeSet.undirected),
    "compose": _apply_to_operands(EdgeSet.compose),
    "between": _apply_to_operands(EdgeSet.between),
    "opposite": _apply_to_operands(EdgeSet.opposite),
    "complete": _apply_to_operands(RowSet.complete),
    "chain": _apply_to_operands(Index.chain),
    "select": lambda lowerer, node, parent, mask: parent.select(mask),
    "radius": lambda lowerer, node, *args: neighbors.lower_radius_search(
        lowerer.get_value(node.type.endpoints[0]), node, *args
    ),
    "nearest": lambda lowerer, node, *args: neighbors.lower_knn_search(
        lowerer.scope, lowerer.get_value(node.type.endpoints[0]), node, *args
    ),
    "edge_pairs": _apply_to_operands(neighbors.EdgePairs),
    "pair": lambda lowerer, node, pairs: pairs.index,
    "image_shift": lambda lowerer, node, edges: edges.shift,
    "src": lambda lowerer, node, edges: edges.src,
    "dst": lambda lowerer, node, edges: edges.dst,
    "origin": lambda lowerer, node, derived: derived.origin,
    "steps": lambda lowerer, node, rows: RowSet(
        rows.xp, lambda: rows.count * lowerer.inputs.get_step_count()
    ),
    "classes": _lower_classes,
    "class_index": lambda lowerer, node, x, classes: Index(classes.xp, lambda: x, classes),
    # Leaf nodes.
    "input": lambda lowerer, node, domain: lowerer.inputs.get_attribute(node.attrs.name),
    "weight": lambda lowerer, node: lowerer.weights[node.attrs.number],
    "constant": lambda lowerer, node: lowerer.inputs.create_constant(
        np.full(node.shape, node.attrs.value)
    ),
    "blocks": lambda lowerer, node: lowerer.inputs.create_constant(
        np.repeat(np.eye(node.attrs.head_count), node.attrs.head_size, axis=1)
    ),
    "require": lambda lowerer, node, condition: emit_assert(condition, node.attrs.message),
    # Movement between domains.
    "relabel": _lower_view,
    "sparse": _lower_view,
    "rows_of_table": _lower_view,
    "table_of_rows": _lower_view,
    "broadcast": lambda lowerer, node, x, domain: emit_op(
        "Expand", x, emit_op("Concat", domain.count, [1] * len(node.shape), axis=0)
    ),
    "row_sum": lambda lowerer, node, x: emit_op("ReduceSum", x.cast(DOUBLE), [0], keepdims=0).cast(
        FLOAT
    ),
    "common_offset": _apply_to_operands(lower_common_offset),
    "outer_sum": _lower_outer_sum,
    "gather": lambda lowerer, node, x, index: x.gather_rows(index.positions),
    "segment_reduce": _lower_segment_reduce,
    "grouped_matmul": lambda lowerer, *args: grouped.lower_grouped_matmul(*args),
    "grouped_outer_sum": lambda lowerer, *args: grouped.lower_grouped_outer_sum(*args),
    "degree": lambda lowerer, node, index: index.degree,
    "rank": _lower_rank,
    "lstm": lambda lowerer, node, x, index, *weights: recurrence.lower_lstm(
        lowerer.scope,
        lowerer.get_tile_plan(node.args[1], is_padded=False),
        x,
        node.shape[0],
        *weights,
    ),
    "prefix": lambda lowerer, node, x, domain: emit_op("Slice", x, [0], domain.count),
    "pad_rows": lambda lowerer, node, x, domain: _append_zero_rows(
        x, domain.count - x.size(), len(node.shape)
    ),
    "pad_loops": _lower_pad_loops,
    "rows_of_steps": lambda lowerer, node, x, steps: x.reshape(steps.count, *node.shape),
    "steps_of_rows": lambda lowerer, node, x, domain: x.reshape(
        domain.count, lowerer.inputs.get_step_count(), *node.type.features
    ),
    # The time axis, tuples and loops. A loop lowers its own operands.
    "flip": lambda lowerer, node, x: emit_op(
        "Slice", x, [-1], [-(2**62)], [int(node.domain is not None)], [-1]
    ),
    "convolve": lambda lowerer, node, x, weight: lower_convolve(node, x, weight),
    "split": _lower_split,
    "item": lambda lowerer, node, items: items[node.attrs.position],
    "scan": recurrence.lower_scan,
    "converge": recurrence.lower_converge,
}
LOWERINGS |= dict.fromkeys(ROWWISE_LOWERINGS, _lower_rowwise)
