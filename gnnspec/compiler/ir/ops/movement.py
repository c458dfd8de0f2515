"""Ops that move values between domains: gathers, segment reductions and related ops."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import compute_reduction_vjp
from gnnspec.compiler.ir.node import TIME, Node, Type
from gnnspec.compiler.ir.registry import Trait, define_op, make_node, require_valid

OFFSET_SAMPLE_ROWS = 16
"""If this many rows have no `common_offset`, the others need not be read."""


def _replace_domain(x: Node, domain: Node | None) -> Type:
    return x.type._replace(domain=domain)


def _infer_gather(x: Node, index: Node) -> Type:
    require_valid(x.domain is index.target, "gather reads outside the index target", x, index)
    return _replace_domain(x, index.domain)


def _infer_segment_reduce(x: Node, index: Node, reducer: str) -> Type:
    require_valid(x.domain is index.domain, "operand and index domains differ", x, index)
    require_valid(reducer in ("sum", "max", "min"), "unknown reducer", reducer)
    return _replace_domain(x, index.target)


def _infer_outer_sum(a: Node, b: Node) -> Type:
    is_paired = a.domain is b.domain and a.shape[:-1] == b.shape[:-1]
    require_valid(is_paired, "operands of outer_sum differ before the last axis", a, b)
    return Type(None, (a.shape[-1], b.shape[-1]))


def _compute_segment_reduce_vjp(g: Node, y: Node, x: Node, index: Node, reducer: str) -> list[Node]:
    return compute_reduction_vjp(
        g,
        y,
        reducer,
        lambda value: builder.gather(value, index),
        lambda value: builder.segment_reduce(value, index, "sum"),
    )


def _compute_pad_loops_vjp(g: Node, y: Node, x: Node, fill: Node, loops: Node) -> list[Node]:
    assert x.domain is not None
    ones = builder.broadcast(builder.constant(1, (1,) * len(g.shape)), x.domain)
    is_original = builder.apply_aligned("gt", make_node("pad_rows", ones, loops), 0.0)
    on_loops = builder.apply_aligned("where", is_original, 0.0, g)
    return [
        make_node("prefix", g, x.domain),
        builder.segment_reduce(on_loops, make_node("dst", loops), "sum"),
    ]


define_op("broadcast", _replace_domain, vjp=lambda g, y, x, domain: [g])
define_op(
    "row_sum",
    lambda x: _replace_domain(x, None),
    vjp=lambda g, y, x: [builder.broadcast(g, x.domain)],
)
# Per column: the value nearest to 0 if all values are within a factor of 2, and otherwise 0.
# Subtracting this offset is exact (Sterbenz's lemma). Non-finite rows are ignored, and so are rows
# of zeros, which replace the non-finite rows that no edge reads.
define_op("common_offset", lambda x: _replace_domain(x, None), traits=Trait.ZERO_GRADIENT)
# `a.T @ b` over all rows and leading axes: the weight gradient of `linear`.
define_op(
    "outer_sum",
    _infer_outer_sum,
    vjp=lambda g, y, a, b: [builder.linear(b, g), builder.linear(a, builder.transpose(g))],
)
define_op(
    "gather",
    _infer_gather,
    traits=Trait.FUSABLE,
    vjp=lambda g, y, x, index: [builder.segment_reduce(g, index, "sum")],
)
define_op(
    "segment_reduce", _infer_segment_reduce, "reducer", Trait.FUSABLE, _compute_segment_reduce_vjp
)
define_op("degree", lambda index: Type(index.target, (1,)))
# 0 for the largest value of each segment. Ties are broken by row index.
define_op("rank", lambda x, index: x.type, traits=Trait.ZERO_GRADIENT)
# The step count differs between segments, so no other op can express the VJP of `lstm`.
define_op("lstm", lambda x, index, ih, hh, bias: Type(index.target, hh.shape[1:]))

# Between an edge set and its reverse, which has the same rows.
define_op("relabel", _replace_domain, vjp=lambda g, y, x, _: [make_node("relabel", g, x.domain)])
# Conversions between a set and a prefix of its rows. `pad_rows` appends zeros.
define_op("prefix", _replace_domain, vjp=lambda g, y, x, _: [make_node("pad_rows", g, x.domain)])
define_op("pad_rows", _replace_domain, vjp=lambda g, y, x, _: [make_node("prefix", g, x.domain)])
define_op("pad_loops", lambda x, fill, loops: _replace_domain(x, loops), vjp=_compute_pad_loops_vjp)

# Views that turn the first feature axis into rows, and back.
define_op(
    "rows_of_steps",
    lambda x, steps: x.type._replace(domain=steps, shape=x.shape[1:]),
    vjp=lambda g, y, x, steps: [make_node("steps_of_rows", g, x.domain)],
)
define_op(
    "steps_of_rows",
    lambda x, domain: x.type._replace(domain=domain, shape=(TIME, *x.shape)),
    vjp=lambda g, y, x, domain: [make_node("rows_of_steps", g, x.domain)],
)
define_op(
    "rows_of_table",
    lambda table, classes: Type(classes, table.shape[1:]),
    vjp=lambda g, y, table, classes: [make_node("table_of_rows", g)],
)
define_op(
    "table_of_rows",
    lambda x: Type(None, (x.domain.attrs.class_count, *x.shape)),
    vjp=lambda g, y, x: [make_node("rows_of_table", g, x.domain)],
)
