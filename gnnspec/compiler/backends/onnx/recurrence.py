"""Lowers the recurrent ops: `scan` over time, `converge` to a fixed point, and per-segment
`lstm`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from gnnspec.compiler.backends.onnx.graph import (
    FLOAT,
    Scope,
    Tensor,
    emit_full,
    emit_multi_output_op,
    emit_op,
)
from gnnspec.compiler.backends.onnx.guards import add_dependency, emit_assert
from gnnspec.compiler.backends.onnx.inputs import Inputs
from gnnspec.compiler.backends.onnx.loops import (
    IterationResult,
    concat_sequence,
    create_sequence,
    emit_loop,
    emit_sequence_loop,
)
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.compiler.backends.onnx.tiles import TilePlan
from gnnspec.compiler.ir.autodiff import list_loop_body
from gnnspec.compiler.ir.node import Node


class Lowerer(Protocol):
    scope: Scope
    inputs: Inputs
    values: dict[Node, Any]

    def get_value(self, node: Node) -> Any: ...

    def discard_values(self, nodes: Sequence[Node]) -> None: ...


@contextmanager
def _enter_scope(lowerer: Lowerer, scope: Scope) -> Iterator[None]:
    outer_scope, lowerer.scope = lowerer.scope, scope
    yield
    lowerer.scope = outer_scope


def lower_scan(lowerer: Lowerer, node: Node) -> list[Tensor]:
    carry_count, body = node.attrs.carry_count, list_loop_body(node)
    carries, results = node.args[:carry_count], node.args[carry_count:]

    def emit_body(time: Tensor, state: list[Tensor]) -> IterationResult:
        lowerer.values.update(zip(carries, state, strict=True))
        for step in (x for x in body if x.op == "step"):
            sequence, time_axis = lowerer.get_value(step.args[0]), int(step.domain is not None)
            lowerer.values[step] = emit_op("Gather", sequence, time, axis=time_axis)
        with _enter_scope(lowerer, time.scope):
            values = [lowerer.get_value(result) for result in results]
        return IterationResult(values[:carry_count], values[carry_count:])

    initial_state = [lowerer.get_value(carry.args[0]) for carry in carries]
    final_state = emit_loop(
        lowerer.scope, lowerer.inputs.get_step_count(), initial_state, emit_body
    )
    # The VJP of a scan runs a second scan over the same body nodes.
    lowerer.discard_values(body)
    return final_state[:carry_count] + [
        emit_op("Transpose", stack, perm=[1, 0, *range(2, 2 + len(x.shape))]) if x.domain else stack
        for stack, x in zip(final_state[carry_count:], results[carry_count:], strict=True)
    ]


def lower_converge(lowerer: Lowerer, node: Node) -> Tensor:
    carry, next_state, graph_index = node.args
    graphs: Index = lowerer.get_value(graph_index)
    feature_axes = list(range(1, 1 + len(node.shape)))

    def emit_body(iteration: Tensor, state: list[Tensor]) -> IterationResult:
        previous_value, unconverged_mask = state
        lowerer.values[carry] = previous_value
        with _enter_scope(lowerer, iteration.scope):
            next_value = lowerer.get_value(next_state)
        # Compare with `<=` so that NaN counts as not converged.
        is_close = emit_op(
            "LessOrEqual", emit_op("Abs", next_value - previous_value), node.attrs.tolerance
        )
        violation_count = emit_op(
            "ReduceSum", emit_op("Not", is_close).cast(FLOAT), feature_axes, keepdims=0
        )
        per_graph = emit_op(
            "ScatterElements",
            unconverged_mask * 0.0,
            graphs.positions,
            violation_count,
            reduction="add",
        )
        is_active = emit_op("Greater", unconverged_mask[graphs.positions], 0.0).unsqueeze(
            *feature_axes
        )
        unconverged_mask = emit_op("Min", unconverged_mask, per_graph)
        unconverged_total = emit_op(
            "ReduceSum", emit_op("Concat", [0.0], unconverged_mask, axis=0), keepdims=0
        )
        return IterationResult(
            [emit_op("Where", is_active, next_value, previous_value), unconverged_mask],
            condition=emit_op("Greater", unconverged_total, 0.0),
        )

    initial_state = [lowerer.get_value(carry.args[0]), emit_full(1.0, graphs.group_count)]
    state, unconverged_mask = emit_loop(
        lowerer.scope, node.attrs.max_iterations, initial_state, emit_body
    )
    return add_dependency(
        emit_assert(emit_op("Less", unconverged_mask, 0.5), node.attrs.message), state
    )


def lower_lstm(
    scope: Scope,
    plan: TilePlan,
    x: Tensor,
    width: int,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor,
) -> Tensor:
    """Lower `lstm` on tiles for every target. Tiles are never empty; an empty LSTM aborts ORT."""

    def reorder_gates(weight: Tensor) -> Tensor:
        # PyTorch's gates are input, forget, cell, output. ONNX's are input, output, forget, cell.
        rows = [gate * width + row for gate in (0, 3, 1, 2) for row in range(width)]
        return weight.gather_rows(rows).unsqueeze(0)

    biases = emit_op("Concat", reorder_gates(bias), reorder_gates(bias) * 0.0, axis=1)

    def emit_chunk(tile_index: Tensor) -> list[Tensor]:
        steps = x.gather_rows(emit_op("Transpose", plan.get_tile(tile_index).get_edge_indices()))
        inputs = [steps, reorder_gates(input_weight), reorder_gates(hidden_weight), biases]
        return [
            emit_multi_output_op("LSTM", inputs, [FLOAT, FLOAT], hidden_size=width)[1].squeeze(0)
        ]

    zeros = scope.builder.create_constant(np.zeros((1, width)))
    [chunks] = emit_sequence_loop(
        scope, plan.tile_count, [create_sequence(scope, zeros)], emit_chunk
    )
    return plan.restore_order(concat_sequence(chunks), on_edges=False)
