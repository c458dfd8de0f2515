"""Queries on sets, and the implicit conversion of a value from one domain to another."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.symmetry import is_symmetric

SEARCH_OPS = ("radius", "nearest")
"""The edge sets that a neighbour search computes from positions."""


def is_periodic(edges: Node) -> bool:
    return edges.op == "radius" and len(edges.args) > 2


def is_edge_set(domain: Node | None) -> bool:
    return domain is not None and bool(domain.type.endpoints)


def is_undirected(edges: Node) -> bool:
    match edges.op:
        case "edges":
            return bool(edges.attrs.undirected)
        case "self_loops" | "reverse":
            return is_undirected(edges.args[0])
        case "radius":
            return not is_periodic(edges)
        case "select":
            return is_undirected(edges.args[0]) and is_symmetric(edges.args[1])
        case "between":
            return is_undirected(edges.args[0]) and edges.args[1] is edges.args[2]
    return edges.op in ("undirected", "complete")


def format_set(domain: Node, depth: int = 6) -> str:
    """The source expression of the set."""
    if domain.op in ("nodes", "edges"):
        name: str = domain.attrs.name
        return name
    if domain.op == "global":
        return "global"
    if depth == 0:
        return "..."
    if domain.op in SEARCH_OPS:
        return (
            f"{domain.op}({format_set(domain.type.endpoints[0], depth - 1)}, {domain.attrs[0]:g})"
        )
    parents = domain.args if domain.op == "compose" else domain.args[:1]
    ellipsis = ", ..." if domain.op in ("select", "between") else ""
    return (
        f"{domain.op}({', '.join(format_set(parent, depth - 1) for parent in parents)}{ellipsis})"
    )


def reverse_edges(edges: Node) -> Node:
    return edges.args[0] if edges.op == "reverse" else make_node("reverse", edges)


def build_graph_index(domain: Node) -> Node:
    """The index from each node or edge to its graph."""
    steps = []
    while domain.op != "nodes":
        steps.append(make_node("dst" if is_edge_set(domain) else "origin", domain))
        domain = steps[-1].type.endpoints[0]
    index = make_node("batch", domain, make_node("global"))
    for step in reversed(steps):
        index = make_node("chain", step, index)
    return index


def list_ancestors(domain: Node) -> list[Node]:
    """`domain`, then each set whose values it inherits."""
    ancestors = [domain]
    while ancestors[-1].op in ("reverse", "undirected", "self_loops", "select", "between"):
        ancestors.append(ancestors[-1].args[0])
    return ancestors


def move_to_domain(x: Node, domain: Node, fill: Node | None = None) -> Node | None:
    """`x` on `domain`, or None if that requires pooling or a choice of endpoint.

    `fill` is the value on the loops that `self_loops` adds.
    """
    if x.domain is None or x.domain is domain:
        return x
    if x.domain.op == "global":
        return builder.gather(x, build_graph_index(domain))
    ancestors = list_ancestors(domain)
    if x.domain.op == "reverse" and x.domain not in ancestors:
        x = make_node("relabel", x, x.domain.args[0])
    if x.domain not in ancestors:
        return None
    for step in reversed(ancestors[: ancestors.index(x.domain)]):
        if step.op == "reverse":
            x = make_node("relabel", x, step)
        elif step.op != "self_loops":
            x = builder.gather(x, make_node("origin", step))
        elif fill is None:
            return None
        else:
            x = builder.cast(x, "float")
            filler = builder.broadcast(builder.cast(fill, "float"), step.type.endpoints[0])
            filler = builder.expand(builder.align_axes(filler, x)[0], x.shape)
            x = make_node("pad_loops", x, filler, step)
    return x
