"""Ops whose result differs between training and evaluation."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import derive_vjp, sum_to_type
from gnnspec.compiler.ir.builder import apply_aligned as apply
from gnnspec.compiler.ir.node import Node, Type
from gnnspec.compiler.ir.registry import Trait, define_op, make_node

_RANDOM = Trait.RANDOM | Trait.DYNAMIC | Trait.SCOPED


def _decompose_batch_norm(
    x: Node, scale: Node, shift: Node, mean: Node, variance: Node, eps: float, momentum: float
) -> Node:
    row_count = sum_to_type(builder.fill(1, x.type), scale.type)
    # A single row has no variance, so it uses the running statistics.
    uses_batch = apply("and", make_node("training"), apply("gt", row_count, 1.0))

    def select_mean(values: Node, running_statistic: Node) -> Node:
        batch_mean = apply("div", sum_to_type(values, scale.type), apply("maximum", row_count, 1.0))
        return apply("where", uses_batch, batch_mean, apply("detach", running_statistic))

    centered_values = apply("sub", x, select_mean(x, mean))
    variance = select_mean(apply("mul", centered_values, centered_values), variance)
    gain = apply("mul", scale, apply("rsqrt", apply("add", variance, eps)))
    return apply("add", apply("mul", centered_values, gain), shift)


define_op("training", lambda: Type(None, (1,), "bool"), traits=Trait.DYNAMIC)
# A unique `number` prevents hash-consing of separate dropouts.
define_op(
    "dropout",
    lambda x, loop, number, rate: x.type,
    "loop number rate",
    _RANDOM,
    lambda g, y, *_: [builder.apply_dropout(g, y)],
)
# One random key for each row. It has no value in evaluation, where `apply_dropout` is the identity.
define_op(
    "dropout_keys",
    lambda *values: Type(values[0] if isinstance(values[0], Node) else None, (1,)),
    "loop number",
    _RANDOM,
)
# The mask is a hash of the row's key and the column, so kernels rematerialize it.
define_op(
    "apply_dropout",
    lambda x, keys, rate: x.type,
    "rate",
    Trait.FUSABLE,
    lambda g, y, x, keys, rate: [make_node("apply_dropout", g, keys, attrs=(rate,))],
)
define_op(
    "batch_norm",
    lambda x, scale, shift, mean, variance, eps, momentum: x.type,
    "eps momentum",
    Trait.DYNAMIC,
    derive_vjp(_decompose_batch_norm),
)
