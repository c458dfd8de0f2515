"""Detects bounded, residual, exposure-scaled and antisymmetric outputs.

Adding the label mean to such an output would violate its form.
"""

from collections.abc import Mapping
from math import inf

from gnnspec.compiler.ir import builder, sets, symmetry
from gnnspec.compiler.ir.node import Node, sort_topologically

Interval = tuple[float, float]

_UNBOUNDED = (-inf, inf)
_OP_BOUNDS: dict[str, Interval] = {
    "sigmoid": (0, 1),
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), (-1, 1)),
    **dict.fromkeys(("softplus", "relu", "exp", "abs", "sqrt"), (0, inf)),
}
_COPY_OPS = ("reshape", "slice", "expand", "broadcast", "gather", "relabel", "last")


def compute_bounds(output: Node) -> Interval:
    """An interval that contains every element of `output`, whatever the weights and inputs."""
    bounds: dict[Node, Interval] = {}
    for node in sort_topologically([output]):
        bounds[node] = _compute_node_bounds(node, bounds)
    return bounds[output]


def _compute_node_bounds(node: Node, bounds: Mapping[Node, Interval]) -> Interval:
    operands = [bounds[arg] for arg in node.args]
    match node.op, operands:
        case "constant", _ if abs(node.attrs.value) < inf:
            return node.attrs.value, node.attrs.value
        case "neg", [(low, high)]:
            return -high, -low
        case "add", [a, b]:
            return a[0] + b[0], a[1] + b[1]
        case "sub", [a, b]:
            return a[0] - b[1], a[1] - b[0]
        case "mul", _ if node.args[0] is node.args[1]:
            return 0, inf
        case "mul", [a, b]:
            products = [x * y if x and y else 0 for x in a for y in b]
            return min(products), max(products)
        case "div", [(low, high), (divisor, upper_divisor)] if divisor == upper_divisor > 0:
            return low / divisor, high / divisor
        case "div", [(low, _), _] if _is_normalization(node):
            return (0 if low >= 0 else -1), 1
        case "maximum" | "minimum", [a, b]:
            select = max if node.op == "maximum" else min
            return select(a[0], b[0]), select(a[1], b[1])
        case "where", [_, a, b]:
            condition, _, x = node.args
            is_clamp = condition.op in ("lt", "gt") and condition.args[0] is x
            if is_clamp and bounds[condition.args[1]] == a and a[0] == a[1]:
                select = max if condition.op == "lt" else min
                return select(a[0], b[0]), select(a[1], b[1])
            return min(a[0], b[0]), max(a[1], b[1])
    return operands[0] if node.op in _COPY_OPS else _OP_BOUNDS.get(node.op, _UNBOUNDED)


def _is_normalization(quotient: Node) -> bool:
    """Whether `quotient` is a `softmax`, or a `normalize` with p = 2."""
    x, total = quotient.args
    while total.op in (*_COPY_OPS, "maximum", "where", "sqrt"):
        total = total.args[-1 if total.op == "where" else 0]
    if total.op not in ("reduce_axis", "segment_reduce") or total.attrs.reducer != "sum":
        return False
    summand = total.args[0]
    return summand is x if x.op == "exp" else summand.op == "mul" and summand.args == (x, x)


def is_log_softmax(output: Node) -> bool:
    if output.op != "sub" or output.args[1].op != "log":
        return False
    total = output.args[1].args[0]
    summand = total.args[0] if total.op == "reduce_axis" else total
    return summand.op == "exp" and summand.args[0] is output.args[0]


def find_constant_branch(output: Node) -> float | None:
    """The constant that `output` takes on some rows, as in `where(is_open, sales, 0)`."""
    values = map(builder.get_scalar, output.args[1:]) if output.op == "where" else ()
    return next((value for value in values if value is not None), None)


def find_residual_input(output: Node) -> Node | None:
    """The float input that `output` adds an update to, as in `x + update`."""

    def list_terms(node: Node) -> tuple[Node, ...]:
        if node.op == "add":
            return node.args
        return node.args[:1] if node.op in (*_COPY_OPS, "sub") else ()

    return next(filter(_is_float_input, sort_topologically([output], list_terms)), None)


def find_exposure(output: Node) -> Node | None:
    """The float input or row count that multiplies a rate, as in `area * mlp(h, [16, 1])`."""
    if output.op != "mul" or any(arg.domain is None for arg in output.args):
        return None
    return next((x for x in output.args if x.op == "degree" or _is_float_input(x)), None)


def _is_float_input(node: Node) -> bool:
    return node.op == "input" and node.type.dtype == "float"


def is_antisymmetric(output: Node) -> bool:
    """Whether reversing an edge negates `output`."""
    return sets.is_edge_set(output.domain) and symmetry.compute_parity(output) == -1
