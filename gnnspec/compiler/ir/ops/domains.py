"""Ops that produce sets and indices, and the leaves of a program.

An index maps each row of its domain to a row of its target set.
"""

from gnnspec.compiler.ir.node import Node, Type
from gnnspec.compiler.ir.registry import Trait, define_op, require_valid


def _make_set_type(*endpoints: Node) -> Type:
    return Type(dtype="set", endpoints=endpoints)


def _make_index_type(domain: Node | None, target: Node) -> Type:
    return Type(domain, dtype="index", endpoints=(target,))


def _infer_chain(first: Node, second: Node) -> Type:
    require_valid(first.target is second.domain, "indices do not compose", first, second)
    return _make_index_type(first.domain, second.target)


define_op("global", _make_set_type)
# `relative_size` estimates the row count against the other node sets, for the cost model.
define_op("nodes", lambda name, size: _make_set_type(), "name relative_size", defaults=[1])
define_op("edges", lambda src, dst, name, undirected: _make_set_type(src, dst), "name undirected")
define_op("self_loops", lambda edges: edges.type)  # Original edges, then the added self-loops.
define_op("reverse", lambda edges: _make_set_type(*reversed(edges.type.endpoints)))
define_op("undirected", lambda edges: edges.type)
define_op("compose", lambda a, b: _make_set_type(a.type.endpoints[0], b.type.endpoints[1]))
define_op("complete", lambda nodes, graph_index: _make_set_type(nodes, nodes))
# The operands are the positions, their graph index and, for `radius`, an optional cell.
define_op("radius", lambda x, *_: _make_set_type(x.domain, x.domain), "cutoff")
define_op("nearest", lambda x, *_: _make_set_type(x.domain, x.domain), "k")
# Integers: on periodic `radius` edges, the source's image is at `x[src] + shift @ cell`.
define_op("image_shift", lambda edges: Type(edges, edges.args[0].shape), traits=Trait.ZERO_GRADIENT)
# One row per pair of opposite edges of a `radius`. `pair` maps the edges to those rows.
define_op("edge_pairs", lambda edges: _make_set_type())
define_op("pair", lambda pairs: _make_index_type(pairs.args[0], pairs))
define_op("select", lambda parent, mask: parent.type)
define_op("between", lambda edges, src, dst: _make_set_type(src, dst))
define_op("steps", lambda domain: _make_set_type())  # One row for each time step of each row.
define_op("classes", lambda class_count: _make_set_type(), "class_count")

define_op("src", lambda edges: _make_index_type(edges, edges.type.endpoints[0]))
define_op("dst", lambda edges: _make_index_type(edges, edges.type.endpoints[1]))
define_op("batch", _make_index_type)
define_op("origin", lambda derived: _make_index_type(derived, derived.args[0]))
define_op("opposite", lambda edges: _make_index_type(edges, edges))
define_op("chain", _infer_chain)
define_op("class_index", lambda x, classes: _make_index_type(x.domain, classes))

define_op(
    "input",
    lambda domain, name, shape, dtype, class_count: Type(domain, shape, dtype, (), class_count),
    "name shape dtype class_count",
    Trait.DYNAMIC,
)
# The arguments of region IR. A tensor argument's only operand is its domain, if it has one.
define_op(
    "argument",
    lambda *values: Type(values[0] if len(values) == 4 else None, *values[-2:]),
    "position shape dtype",
    Trait.DYNAMIC,
)
define_op("index_argument", lambda domain, target, _: _make_index_type(domain, target), "position")
define_op("weight", lambda number, shape: Type(None, shape), "number shape", Trait.DYNAMIC)
define_op("constant", lambda value, shape, dtype: Type(None, shape, dtype), "value shape dtype")
# Row `h` is 1 in the `head_size` columns of head `h`, and 0 elsewhere.
define_op("blocks", lambda heads, size: Type(None, (heads, heads * size)), "head_count head_size")
define_op("require", lambda condition, message: Type(dtype="tuple"), "message")
