"""Detects values that may be infinite or NaN although all inputs are finite, such as `log(x)`.

A matmul with a 0/1 matrix propagates such a value to every row, and ONNX Runtime's max reduction
ignores NaN.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.analysis import predicates

_EPSILON = 1e-30


def find_maybe_nonfinite(nodes: Sequence[Node], input_names: Collection[str] = ()) -> set[Node]:
    """`nodes` must be topologically sorted. The inputs in `input_names` may be non-finite."""
    lower_bounds: dict[Node, float] = {}
    maybe_nonfinite: set[Node] = set()
    for node in nodes:
        lower_bounds[node] = _compute_lower_bound(node, [lower_bounds[arg] for arg in node.args])
        has_nonfinite_operand = node.type.dtype in (
            "float",
            "tuple",
        ) and not maybe_nonfinite.isdisjoint(node.args)
        is_nonfinite_input = node.op == "input" and node.attrs.name in input_names
        if (
            has_nonfinite_operand
            or is_nonfinite_input
            or _may_introduce_nonfinite(node, lower_bounds)
        ):
            maybe_nonfinite.add(node)
    return maybe_nonfinite


def _may_introduce_nonfinite(x: Node, lower_bounds: Mapping[Node, float]) -> bool:
    """Whether `x` may produce a non-finite value from finite operands."""
    if not (x.is_tensor and x.domain and predicates.is_partial_op(x)):
        return False
    last_operand = x.args[-1]
    # A divisor without a domain affects all rows equally, so it needs no per-row isolation.
    return x.op in ("exp", "pow") or not (
        lower_bounds[last_operand] > 0 or last_operand.domain is None
    )


def _compute_lower_bound(x: Node, operand_bounds: list[float]) -> float:
    """Compute a lower bound on `x` from `operand_bounds`."""
    match x.op:
        case "constant":
            return float(x.attrs.value)
        case "degree":
            return float(predicates.is_surjective(x.args[0]))
        case "gather" | "reshape" | "broadcast" | "expand" | "slice":
            return operand_bounds[0]
        case "abs" | "relu" | "exp" | "sigmoid" | "softplus" | "sqrt" | "rsqrt":
            return 0
        case "maximum":
            return max(operand_bounds)
        case "add":
            return sum(operand_bounds)
        case "mul" if x.args[0] is x.args[1]:
            return 0
        case "mul" if min(operand_bounds) >= 0:
            return math.prod(operand_bounds)
        case "div" if operand_bounds[0] >= 0 and operand_bounds[1] > 0:
            return operand_bounds[0] / (builder.get_scalar(x.args[1]) or math.inf)
        case "log" if operand_bounds[0] > 0:
            return math.log(operand_bounds[0])
        case "reduce_axis" | "segment_reduce" if operand_bounds[0] >= 0:
            return 0
        case "where":
            condition = x.args[0]
            is_positive_guard = condition.op == "le" and condition.args[0] is x.args[2]
            return min(
                operand_bounds[1],
                _EPSILON
                if is_positive_guard and builder.get_scalar(condition.args[1]) == 0
                else operand_bounds[2],
            )
    return -math.inf


def propagate_nans(program: Program, input_names: Collection[str] = ()) -> Program:
    """Make each max or min reduction return NaN if any reduced element is NaN."""
    maybe_nonfinite = find_maybe_nonfinite(sort_topologically(program.roots), input_names)
    # Skip the maxima of softmaxes, where NaN propagates through the sum.
    softmax_maxima = {
        x.args[0].args[1].args[0] for x in maybe_nonfinite if predicates.is_softmax_numerator(x)
    }

    def rewrite_node(original_node: Node, node: Node) -> Node:
        is_extremum = (
            original_node.op in ("segment_reduce", "reduce_axis")
            and original_node.attrs.reducer != "sum"
        )
        if (
            not is_extremum
            or original_node not in maybe_nonfinite
            or original_node in softmax_maxima
        ):
            return node
        x = node.args[0]
        nans = builder.where(builder.apply("ne", x, x), x, 0.0)
        if original_node.op == "segment_reduce":
            return builder.add(node, builder.segment_reduce(nans, node.args[1], "sum"))
        return builder.add(node, builder.reduce_axis(nans, "sum", node.attrs.axis))

    return transform_program(program, rewrite_node)
