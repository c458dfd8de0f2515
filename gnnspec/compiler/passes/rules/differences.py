"""Centres the operands of a wide difference, so that a linear map can distribute over it."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.analysis import predicates, rounding

_MAX_PER_EDGE_WIDTH = 16
"""Up to this input width, a per-edge product costs about as much as gathering its result."""


def is_centrable(x: Node, siblings: tuple[Node, ...]) -> bool:
    """Whether `x` is a wide `a[src] - b[dst]` that is concatenated with one of its own operands.

    A linear map of `siblings` then has rounding error at the magnitude of that operand in the
    reference too. Centring covers the weights that ignore the operand.
    """
    return (
        x.op == "sub"
        and len(x.shape) == 1
        and x.shape[0] > _MAX_PER_EDGE_WIDTH
        and all(predicates.is_expanding_gather(arg) and arg.type == x.type for arg in x.args)
        and any(arg in siblings for arg in x.args)
        and rounding.may_cancel_exactly(x)
    )


def centre_operands(difference: Node) -> list[Node]:
    """Both gathers of `difference`, with the same offset subtracted from their sources."""
    offset = make_node("common_offset", difference.args[0].args[0])
    return [builder.gather(builder.sub(x.args[0], offset), x.args[1]) for x in difference.args]
