"""Built-ins that are random in training and deterministic in evaluation."""

import math

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import (
    PREDEFINED,
    AnySet,
    CallContext,
    Tensor,
    builtin,
)
from gnnspec.compiler.frontend.checker.values import Operand, Symbol
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node, Type
from gnnspec.compiler.ir.registry import make_node

# Nodes belong to one arena, so name resolution replaces this symbol with the `training` op.
PREDEFINED["training"] = Symbol("training")


def _make_random_node(call: CallContext, op: str, *operands: Node) -> Node:
    return make_node(op, *operands, attrs=(call.state.loop, next(call.state.id_counter)))


def _find_opposite_index(domain: Node | None) -> Node | None:
    return make_node("opposite", domain) if domain and sets.is_undirected(domain) else None


@builtin
def noise(call: CallContext, x: Tensor) -> Node:
    """Standard normal values with the set and shape of `x` in training, and 0 in evaluation."""
    zeros = builder.fill(0, x.type)
    values = _make_random_node(call, "normal", zeros)
    if (opposite := _find_opposite_index(x.domain)) is None:
        return values
    reverse_values = builder.gather(values, opposite)
    # A self-loop is its own reverse, so its sum has twice the variance of other edges.
    scale = builder.where(builder.apply("eq", values, reverse_values), 0.5, math.sqrt(0.5))
    shared_values = builder.mul(builder.add(values, reverse_values), scale)
    return builder.where(make_node("training"), shared_values, zeros)


@builtin
def bernoulli(call: CallContext, set: AnySet, p: Tensor) -> Node:
    """For each row of `set`, true with probability `p` in training, and true in evaluation."""
    if p.op == "constant" and not 0 <= p.attrs.value <= 1:
        message = f"the probability `p` must be in [0, 1], got {p.attrs.value:g}"
        raise call.make_error("out-of-range", "p", message)
    p = coercion.coerce_to_domain(p, set, call.get_span("p"), "`bernoulli`")
    zeros = builder.fill(0, Type(set, p.shape))
    values = _make_random_node(call, "uniform", zeros)
    if (opposite := _find_opposite_index(set)) is not None:
        # The fractional part of a sum of uniform values is uniform, for a self-loop too.
        total = builder.add(values, builder.gather(values, opposite))
        values = builder.sub(total, builder.apply("floor", total))
    margin = builder.where(make_node("training"), builder.sub(values, p), builder.sub(zeros, 1.0))
    return builder.apply("lt", margin, 0.0)


@builtin
def shuffle(call: CallContext, x: Operand) -> Node:
    """`x` with the rows of each graph permuted at random in training, and `x` in evaluation."""
    value = coercion.to_any_tensor(x)
    if value.domain is None or value.domain.op == "global":
        raise coercion.make_type_error(x, "a value on nodes or edges")
    indices = filter(
        None, (sets.build_graph_index(value.domain), _find_opposite_index(value.domain))
    )
    return builder.gather(value, _make_random_node(call, "permutation", *indices))
