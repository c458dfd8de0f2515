"""Rewrites for values with a time axis."""

from itertools import accumulate, pairwise

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import TIME, Node, collect_users, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.rules.registry import SharedNodes, rule

_MAX_DELAY = 1024
"""A convolution pads by its maximum delay, regardless of the sequence length."""


@rule("linear")
def convolve_over_time(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A linear map of uniformly delayed copies of a value is a convolution, with fewer copies."""
    concatenation, weight = node.args
    if (
        concatenation.op != "concat"
        or concatenation.attrs.axis != -1
        or len(concatenation.shape) != 2
    ):
        return None
    x, *delayed_inputs = concatenation.args
    if x.domain is None or any(
        copy.op != "delay" or copy.args[0] is not x for copy in delayed_inputs
    ):
        return None
    delays = [copy.attrs.steps for copy in delayed_inputs]
    if delays[-1] > _MAX_DELAY or delays != [delays[0] * (k + 1) for k in range(len(delays))]:
        return None
    return make_node("convolve", x, weight, attrs=(delays[0],))


def _is_stepwise(node: Node) -> bool:
    """Whether each time step of `node` depends only on the same step of its operands."""
    if not node.type.timed or node.domain is None or node.op in ("delay", "expand"):
        return False
    rank = 3 if node.op == "linear" else len(node.shape)
    if any(x.domain is None and (x.type.timed or len(x.shape) >= rank) for x in node.args):
        return False
    return node.op in ROWWISE or node.op in ("gather", "segment_reduce", "relabel")


def _rebuild_untimed(node: Node, args: list[Node]) -> Node:
    """Rebuild the stepwise `node` on `args`, which have no time axis."""
    if node.op == "reshape":
        return builder.reshape(args[0], node.type.features)
    return make_node(node.op, *args, attrs=node.attrs)


def _drop_first_axis(x: Node) -> Node:
    """Remove the size-1 axis that an untimed operand has in place of the time axis."""
    return builder.reshape(x, x.shape[1:]) if x.is_tensor and x.domain else x


def _is_last_step(node: Node) -> bool:
    return node.op == "last" and node.attrs.offset == 0


def prune_unused_steps(program: Program) -> Program:
    """Compute only the last time step of values whose earlier steps are unused."""
    nodes = sort_topologically(program.roots)
    users, roots = collect_users(nodes), set(program.roots)
    last_step_only: set[Node] = set()
    for node in reversed(nodes):
        consumers = (
            _is_last_step(user) or (user in last_step_only and user.op != "delay")
            for user in users[node]
        )
        if (_is_stepwise(node) or node.op == "delay") and node not in roots and all(consumers):
            last_step_only.add(node)
    last_step_values: dict[Node, Node] = {}

    def get_last_step(original_node: Node, rewritten_node: Node) -> Node:
        if not original_node.type.timed:
            return _drop_first_axis(rewritten_node)
        return last_step_values.get(original_node) or make_node("last", rewritten_node, attrs=(0,))

    def rewrite_node(original_node: Node, rewritten_node: Node) -> Node:
        if original_node in last_step_only and original_node.op == "delay":
            last_step_values[original_node] = make_node(
                "last", rewritten_node.args[0], attrs=original_node.attrs
            )
        elif original_node in last_step_only:
            last_step_values[original_node] = _rebuild_untimed(
                original_node, list(map(get_last_step, original_node.args, rewritten_node.args))
            )
        return (
            last_step_values.get(original_node.args[0], rewritten_node)
            if _is_last_step(original_node)
            else rewritten_node
        )

    return transform_program(program, rewrite_node) if last_step_only else program


def unpack_states(program: Program) -> Program:
    """Split a scan state that each step slices and concatenates into one carry per slice."""
    nodes = sort_topologically(program.roots)
    users = collect_users(nodes)
    slice_bounds: dict[Node, list[tuple[int, int]]] = {}
    for scan in (node for node in nodes if node.op == "scan"):
        state_count = scan.attrs.carry_count
        for carry, next_state in zip(
            scan.args[:state_count], scan.args[state_count:], strict=False
        ):
            if next_state.op == "concat" and next_state.attrs.axis == -1:
                bounds = list(pairwise([0, *accumulate(x.shape[-1] for x in next_state.args)]))
                expected_slices = [("slice", (-1, *pair)) for pair in bounds]
                is_result = carry in scan.args[state_count:]
                consumers = [user for user in users[carry] if user is not scan or is_result]
                if all((user.op, user.attrs) in expected_slices for user in consumers):
                    slice_bounds[carry] = bounds

    def make_carry_slice(carry: Node, start: int, stop: int) -> Node:
        initial_value = builder.slice_axis(carry.args[0], -1, start, stop)
        return make_node(
            "carry", initial_value, attrs=(carry.attrs.loop, (carry.attrs.slot, start))
        )

    def rewrite_node(original_node: Node, rewritten_node: Node) -> Node:
        if original_node.op == "slice" and original_node.args[0] in slice_bounds:
            return make_carry_slice(
                rewritten_node.args[0], original_node.attrs.start, original_node.attrs.stop
            )
        if original_node.op != "item" or original_node.args[0].op != "scan":
            return rewritten_node
        scan, (loop, state_count) = rewritten_node.args[0], original_node.args[0].attrs
        carries, results, result_ranges = list[Node](), list[Node](), []
        for k, result in enumerate(scan.args[state_count:]):
            bounds = slice_bounds.get(original_node.args[0].args[k]) if k < state_count else None
            if k < state_count:
                carries += (
                    [make_carry_slice(scan.args[k], *b) for b in bounds]
                    if bounds
                    else [scan.args[k]]
                )
            result_ranges.append(range(len(results), len(results) + len(bounds or [result])))
            results += result.args if bounds else [result]
        unpacked_scan = make_node("scan", *carries, *results, attrs=(loop, len(carries)))
        items = [
            make_node("item", unpacked_scan, attrs=(k,))
            for k in result_ranges[original_node.attrs.position]
        ]
        return builder.concat(items)

    return transform_program(program, rewrite_node) if slice_bounds else program


def fold_time_into_rows(program: Program, primitives: frozenset[str]) -> Program:
    """Fold the time axis of stepwise node ops into the row axis, so that kernels can fuse them."""

    def fold_operand(x: Node, steps: Node) -> Node:
        if x.domain is None:
            return x
        if x.op == "steps_of_rows":
            return x.args[0]
        return make_node("rows_of_steps", builder.expand(x, (TIME, *x.shape[1:])), steps)

    def rewrite_node(original_node: Node, node: Node) -> Node:
        if node.op not in primitives or node.op not in ROWWISE or not _is_stepwise(node):
            return node
        # Keep edge sums as SpMM, and avoid copying a wide untimed operand for each step.
        if is_edge_set(node.domain) or any(
            x.domain and not x.type.timed and x.type.width > 1 for x in node.args
        ):
            return node
        assert node.domain is not None
        steps = make_node("steps", node.domain)
        result = _rebuild_untimed(node, [fold_operand(x, steps) for x in node.args])
        return make_node("steps_of_rows", result, node.domain)

    return transform_program(program, rewrite_node)
