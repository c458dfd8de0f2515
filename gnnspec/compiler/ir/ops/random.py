"""Ops that sample random values in training. A unique `number` prevents hash-consing."""

from gnnspec.compiler.ir.node import Type
from gnnspec.compiler.ir.registry import Trait, define_op

_TRAITS = Trait.RANDOM | Trait.DYNAMIC | Trait.SCOPED | Trait.ZERO_GRADIENT

# The operand is a tensor of zeros. It defines the result type, and is returned in evaluation.
define_op("normal", lambda zeros, loop, number: zeros.type, "loop number", _TRAITS)
define_op("uniform", lambda zeros, loop, number: zeros.type, "loop number", _TRAITS)
# An index that permutes the rows of each graph, and is the identity in evaluation. On undirected
# edges a second operand, `opposite`, pairs the rows that are permuted together.
define_op(
    "permutation",
    lambda graph_index, *_: Type(
        graph_index.domain, dtype="index", endpoints=(graph_index.domain,)
    ),
    "loop number",
    _TRAITS,
)
