"""Lowers `scan` and `converge`, the run-time loops, which are not unrolled."""

from collections.abc import Callable
from typing import NamedTuple

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.state import Frame, Key, State
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Operand,
    Value,
    describe_value,
    is_number,
    is_tensor,
)
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import RANDOM
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.registry import broadcast_shapes, make_node
from gnnspec.core.diagnostics import Span, make_spec_error


class TracedBody(NamedTuple):
    """A loop body, traced once with placeholders for the loop-carried state."""

    loop_id: int
    carries: dict[Key, Node]
    next_values: dict[Key, Node]
    assigned: dict[Key, Value]
    """Assigned variables that are not loop-carried."""
    requirements: list[Node]


def _format_key(key: Key) -> str:
    return key if isinstance(key, str) else f"{sets.format_set(key[0])}.{key[1]}"


def trace_body(
    state: State, frame: Frame, run_body: Callable[[], None], span: Span, is_timed: bool
) -> TracedBody:
    """Trace the body until the types of the loop-carried state reach a fixed point. A variable is
    loop-carried if it is defined before the loop and assigned in it. Only the body determines its
    type, since an initial value such as `zeros` has no domain yet."""
    if state.loop is not None:
        raise make_spec_error("loop", "`scan` and `converge` cannot be nested", span)
    loop_id, outer_values, requirement_count = (
        next(state.id_counter),
        frame.values,
        len(state.requirements),
    )
    initial_values: dict[Key, Node] = {}
    while True:
        carries = {
            key: make_node("carry", start, attrs=(loop_id, slot))
            for slot, (key, start) in enumerate(initial_values.items())
        }
        state.arena.names.update({carry: _format_key(key) for key, carry in carries.items()})
        entry_values, failure_count = {**outer_values, **carries}, state.failure_count
        state.loop = loop_id
        try:
            with frame.override_fields(values=dict(entry_values), in_scan=is_timed):
                run_body()
                exit_values = frame.values
        finally:
            state.loop = None
            requirements = state.requirements[requirement_count:]
            del state.requirements[requirement_count:]
        if state.failure_count > failure_count:
            raise AlreadyReportedError
        assigned_values = {
            key: value
            for key, value in exit_values.items()
            if key in carries or key not in entry_values or entry_values[key] is not value
        }
        unified_carries = {
            key: _unify_carry_types(key, initial_values.get(key, outer_values[key]), value, span)
            for key, value in assigned_values.items()
            if key in outer_values and _is_loop_state(outer_values[key], is_timed)
        }
        if {key: start for key, (start, _) in unified_carries.items()} == initial_values:
            next_values = {key: unified_carries[key][1] for key in carries}
            uncarried_values = {
                key: value for key, value in assigned_values.items() if key not in carries
            }
            return TracedBody(loop_id, carries, next_values, uncarried_values, requirements)
        initial_values = {key: start for key, (start, _) in unified_carries.items()}


def _is_loop_state(value: Value, is_timed: bool) -> bool:
    return is_number(value) or (is_tensor(value) and not (is_timed and value.type.timed))


def _unify_carry_types(
    key: Key, initial_value: Value, next_value: Value, span: Span
) -> tuple[Node, Node]:
    """Return the initial and next values of a loop-carried variable, with a common type."""
    if not is_tensor(next_value) and not is_number(next_value):
        raise make_spec_error(
            "loop",
            f"`{_format_key(key)}` is loop-carried state, but is assigned"
            f" {describe_value(next_value)}",
            span,
        )
    initial_carry, updated_value = (
        coercion.to_float_tensor(Operand(value, span)) for value in (initial_value, next_value)
    )
    domain = updated_value.domain or initial_carry.domain
    shape = broadcast_shapes(initial_carry.shape, updated_value.shape)
    if domain and domain.loop is not None:
        raise make_spec_error(
            "loop",
            f"`{_format_key(key)}` is loop-carried state, but `{sets.format_set(domain)}` has"
            " different edges in each iteration",
            span,
            help="pool the value to nodes, or assign the edge value to a new variable",
        )
    moved_value = sets.move_to_domain(initial_carry, domain) if domain else initial_carry
    if (
        moved_value is None
        or shape is None
        or (shape != updated_value.shape and updated_value.op != "constant")
    ):
        raise make_spec_error(
            "loop",
            f"`{_format_key(key)}` enters this loop as {format_type(initial_carry.type)}, but one"
            f" iteration makes it {format_type(updated_value.type)}",
            span,
            help="loop-carried state must keep its set and shape across iterations",
        )
    return builder.expand(builder.broadcast(moved_value, domain), shape), builder.expand(
        builder.broadcast(updated_value, domain), shape
    )


def _move_requirement_to_nodes(check: Node) -> Node:
    """Count violations per node, since edges that differ between steps cannot form a sequence."""
    condition = check.args[0]
    if condition.domain is None or condition.domain.loop is None:
        return check
    violations = builder.apply("not", condition)
    counts = builder.segment_reduce(violations, make_node("dst", condition.domain), "sum")
    return make_node("require", builder.apply("eq", counts, 0.0), attrs=check.attrs)


def build_scan(state: State, frame: Frame, body: TracedBody, span: Span) -> None:
    sequences = {
        key: value
        for key, value in body.assigned.items()
        if is_tensor(value) and value.domain and value.domain.loop is None
    }
    body = body._replace(requirements=list(map(_move_requirement_to_nodes, body.requirements)))
    conditions = [
        requirement
        for requirement in body.requirements
        if requirement.args[0].domain and requirement.loop is not None
    ]
    results = [
        *body.next_values.values(),
        *sequences.values(),
        *(requirement.args[0] for requirement in conditions),
    ]
    if not any(
        node.op == "step" and node.loop == body.loop_id for node in sort_topologically(results)
    ):
        help_text = "read an attribute declared as `float[time]`, or use `repeat n shared`"
        raise make_spec_error(
            "loop", "this `scan` reads no value with a time axis", span, help=help_text
        )
    if any(result.type.dtype == "class" or result.type.timed for result in results):
        raise make_spec_error("loop", "a class cannot be assigned inside `scan`", span)
    if any(check.loop is not None for check in body.requirements if check not in conditions):
        raise make_spec_error("loop", "inside `scan`, `require` needs a value on a set", span)
    scan_node = make_node(
        "scan", *body.carries.values(), *results, attrs=(body.loop_id, len(body.carries))
    )
    items = iter([make_node("item", scan_node, attrs=(index,)) for index in range(len(results))])
    for key in body.assigned:
        frame.values.pop(key, None)
    for key in (*body.carries, *sequences):
        frame.values[key] = item = next(items)
        state.arena.names[item] = _format_key(key)
    state.requirements += (
        make_node("require", next(items), attrs=requirement.attrs) for requirement in conditions
    )
    state.requirements += (check for check in body.requirements if check not in conditions)


def build_converge(
    state: State, frame: Frame, body: TracedBody, span: Span, tolerance: float, max_iterations: int
) -> None:
    if len(body.carries) != 1:
        raise make_spec_error(
            "loop",
            f"`converge` requires exactly one loop-carried value, got {len(body.carries)}",
            span,
            help="assign one variable before and inside the block; combine values with `concat`",
        )
    [(key, carry)] = body.carries.items()
    loop_variant_nodes = [
        node for node in sort_topologically([body.next_values[key]]) if node.loop == body.loop_id
    ]
    if any(node.op in ("dropout", "batch_norm") for node in loop_variant_nodes):
        message = "`dropout` and `batch_norm` change on every iteration, so this cannot converge"
        raise make_spec_error(
            "loop", message, span, help="move `dropout` and `batch_norm` out of the block"
        )
    if any(node.op in RANDOM for node in loop_variant_nodes):
        message = "a random value changes on every iteration, so this cannot converge"
        raise make_spec_error(
            "loop", message, span, help="sample the random value before the block"
        )
    if carry.domain is None or carry.domain.op == "global":
        raise make_spec_error(
            "loop", f"`{_format_key(key)}` must be on nodes or edges to converge", span
        )
    if any(check.loop is not None for check in body.requirements):
        raise make_spec_error("loop", "`require` cannot read the state inside `converge`", span)
    message = (
        f"`{_format_key(key)}` did not converge to within {tolerance:g} in {max_iterations} rounds"
    )
    attrs = (body.loop_id, float(tolerance), max_iterations, message)
    graphs = sets.build_graph_index(carry.domain)
    for other in body.assigned:
        frame.values.pop(other, None)
    frame.values[key] = result = make_node(
        "converge", carry, body.next_values[key], graphs, attrs=attrs
    )
    state.arena.names[result] = _format_key(key)
    state.requirements += body.requirements
