"""The definition of every op: attributes, type rule, traits and VJP."""

from gnnspec.compiler.ir.ops import (
    domains,
    elementwise,
    grouped,
    loops,
    movement,
    random,
    rowwise,
    training,
)
from gnnspec.compiler.ir.registry import Trait, select_ops

ELEMENTWISE = select_ops(Trait.ELEMENTWISE)
ROWWISE = select_ops(Trait.ROWWISE)
FUSABLE = select_ops(Trait.FUSABLE)
RANDOM = select_ops(Trait.RANDOM)

__all__ = [
    "domains",
    "elementwise",
    "grouped",
    "loops",
    "movement",
    "random",
    "rowwise",
    "training",
]
