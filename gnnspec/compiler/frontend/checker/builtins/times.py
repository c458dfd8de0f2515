"""Built-ins that relate a row's event time to the time of the label being predicted."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import AnySet, CallContext, Edges, builtin
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.schema import AGE, GAP, RECENCY, REPEATS


def _read_computed_input(call: CallContext, parameter: str, domain: Node, attribute: str) -> Node:
    if domain.op not in ("nodes", "edges") or "." in domain.attrs.name:
        raise coercion.make_type_error(call.arguments[parameter], "a declared node or edge set")
    return _make_computed_input(call, domain, attribute, 1)


def _make_computed_input(call: CallContext, domain: Node, attribute: str, width: int) -> Node:
    name = f"{domain.attrs.name}.{attribute}"
    call.state.sizes_read.add(name)
    # `standardize` accepts only a bare input, and a computed input has no column to fit.
    value = make_node("input", domain, attrs=(name, (width,), "float", 0))
    return builder.apply("maximum", value, 0.0)


@builtin
def age(call: CallContext, set: AnySet) -> Node:
    """The days from each row's time to the time of the label being predicted."""
    return _read_computed_input(call, "set", set, AGE)


@builtin
def recency(call: CallContext, edges: Edges) -> Node:
    """For each edge, the number of later visible edges into its destination: 0 for the latest."""
    return _read_computed_input(call, "edges", edges, RECENCY)


@builtin
def gap(call: CallContext, edges: Edges) -> Node:
    """For each edge, the days since the previous edge into its destination: 1e9 for the first."""
    return _read_computed_input(call, "edges", edges, GAP)


@builtin
def repeats(call: CallContext, edges: Edges) -> Node:
    """For each pair of the declared links `edges`, the number of the entity's visible events with
    that destination, and the days since the latest. Both are 0 if there is none."""
    if edges.op != "edges" or "." in edges.attrs.name:
        raise coercion.make_type_error(call.arguments["edges"], "links that `future` defines")
    pairs = make_node("edges", *edges.args, attrs=(f"{edges.attrs.name}.pairs", False))
    return _make_computed_input(call, pairs, REPEATS, 2)
