"""Decides which sums a rewrite may reassociate or distribute over.

`x[src] - x[dst]` is exact for nearby inputs, however large they are, and suffers catastrophic
cancellation if its operands are rounded first. An operand that the reference itself rounds has
already lost that precision.
"""

from gnnspec.compiler.ir.node import Node

_SEARCH_DEPTH = 10
_ROUNDING_OPS = frozenset(
    {"linear", "matmul", "convolve", "embed", "batch_norm", "lstm", "tanh", "sigmoid", "softplus"}
    | {"grouped_matmul", "grouped_outer_sum"}
)
_SELECTING_OPS = frozenset({"concat", "where", "maximum", "minimum", "pad_loops"})


def has_rounding_error(x: Node, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether each element of `x` is known to carry an error of about one unit in its last place,
    or is a learned embedding, which has no offset."""
    if x.op in _ROUNDING_OPS:
        return True
    operands = [arg for arg in x.args if arg.type.dtype == "float"]
    if x.op in ("mul", "div") and any(arg.op == "weight" for arg in operands):
        return True
    # The initial value of a carry does not constrain later iterations.
    if depth == 0 or x.static or x.op == "carry":
        return False
    if x.op in _SELECTING_OPS:
        candidates = [arg for arg in operands if not arg.static]
        return bool(candidates) and all(has_rounding_error(x, depth - 1) for x in candidates)
    # A long sum is nested on the left, so its last operand is checked first.
    return any(has_rounding_error(arg, depth - 1) for arg in reversed(operands))


def may_cancel_exactly(x: Node) -> bool:
    """Whether `x` is a sum or difference whose operands must be combined as written."""
    # Adding a term to a segment sum, as GIN does, only extends a sum that is already rounded.
    extends_sum = x.op == "add" and any(map(_is_scaled_segment_sum, x.args))
    return x.op in ("add", "sub") and not extends_sum and not has_rounding_error(x)


def _is_scaled_segment_sum(x: Node) -> bool:
    return any(
        factor.op == "segment_reduce" and factor.attrs.reducer == "sum"
        for factor in (x.args if x.op == "mul" else (x,))
    )
