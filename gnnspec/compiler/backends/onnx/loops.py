"""ONNX `Loop` nodes, from Python functions that build their bodies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gnnspec.compiler.backends.onnx.graph import BOOL, INT, Scope, Tensor, emit_op


class IterationResult(NamedTuple):
    state: Sequence[Tensor]
    scan_outputs: Sequence[Tensor] = ()
    """Scan outputs: same shape in every iteration, stacked along a new leading axis."""
    condition: Tensor | None = None


def emit_loop(
    scope: Scope,
    trip_count: Tensor | int,
    state: Sequence[Tensor],
    body: Callable[[Tensor, list[Tensor]], IterationResult],
) -> list[Tensor]:
    """Return the final state, then the scan outputs. `body` receives a scalar iteration index."""
    body_scope = scope.create_child()
    iteration, condition = body_scope.create_tensor(INT), body_scope.create_tensor(BOOL)
    carry_tensors = [body_scope.create_tensor(x.dtype) for x in state]
    for body_input, initial_value in zip(carry_tensors, state, strict=True):
        body_input.value.is_sequence = initial_value.value.is_sequence
    result = body(iteration, carry_tensors)
    iteration.value.shape = condition.value.shape = []
    inputs = [x.value for x in (iteration, condition, *carry_tensors)]
    outputs = [*result.state, *result.scan_outputs]
    graph = body_scope.build_graph(
        inputs, [condition if result.condition is None else result.condition, *outputs]
    )
    limit = trip_count.squeeze(0) if isinstance(trip_count, Tensor) else trip_count
    return scope.emit_node("Loop", [limit, True, *state], [x.dtype for x in outputs], body=graph)


def _annotate_sequence(x: Tensor) -> Tensor:
    x.value.is_sequence = True
    return x


def create_sequence(scope: Scope, first_chunk: Tensor) -> Tensor:
    [sequence] = scope.emit_node("SequenceConstruct", [first_chunk], [first_chunk.dtype])
    return _annotate_sequence(sequence)


def emit_sequence_loop(
    scope: Scope,
    trip_count: Tensor,
    sequences: Sequence[Tensor],
    emit_chunks: Callable[[Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    """In each iteration, append one result of `emit_chunks` to each of the ONNX `sequences`."""

    def emit_body(iteration: Tensor, state: list[Tensor]) -> IterationResult:
        pairs = zip(state, emit_chunks(iteration), strict=True)
        return IterationResult(
            [_annotate_sequence(emit_op("SequenceInsert", sequence, x)) for sequence, x in pairs]
        )

    return list(map(_annotate_sequence, emit_loop(scope, trip_count, sequences, emit_body)))


def concat_sequence(sequence: Tensor) -> Tensor:
    return emit_op("ConcatFromSequence", sequence, axis=0)
