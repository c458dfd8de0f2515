"""Restricts the body of a `pass` over selected edges to the selected rows.

The checker evaluates `sin(r) / r` on the set of `r`, and gathers the selected rows afterwards.
Excluded rows would then contribute NaN to gradients, and count in `batch_norm`. This module moves
each such gather to the operands that the body read.
"""

from collections.abc import Collection, Iterable, Iterator

from gnnspec.compiler.frontend.checker.values import Value
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node, get_active_arena, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.registry import make_node

_RESTRICTABLE_OPS = ROWWISE | {"dropout", "batch_norm"}


def list_selections(edges: Node) -> list[Node]:
    """The sets that filter rows, among `edges` and its ancestors, innermost first."""
    return [x for x in sets.list_ancestors(edges) if x.op in ("select", "between")]


def flatten_nodes(values: Iterable[Value]) -> Iterator[Node]:
    for value in values:
        if isinstance(value, tuple):
            yield from flatten_nodes(value)
        elif isinstance(value, Node):
            yield value


def restrict_body(
    roots: list[Node], edges: Node, outer_nodes: Collection[Node]
) -> dict[Node, Node]:
    """Maps each node of a body to its replacement. `outer_nodes` are defined before the body."""
    selections = list_selections(edges)
    boundary = {*outer_nodes, *sets.list_ancestors(edges)}
    replacements: dict[Node, Node] = {}
    for original_node in sort_topologically(roots, lambda x: () if x in boundary else x.args):
        if original_node in boundary:
            continue
        args = [replacements.get(arg, arg) for arg in original_node.args]
        if _is_origin_gather(original_node) and original_node.domain in selections:
            replacements[original_node] = _restrict_value(args[0], args[1].args[0], boundary)
        elif original_node.op == "require" and sets.is_edge_set(args[0].domain):
            is_inherited = sets.move_to_domain(args[0], selections[0]) is not None
            condition = _restrict_value(args[0], selections[0], boundary) if is_inherited else None
            replacements[original_node] = _copy_node(original_node, [condition or args[0]])
        else:
            replacements[original_node] = _copy_node(original_node, args)
    return replacements


def _is_origin_gather(x: Node) -> bool:
    return x.op == "gather" and x.args[1].op == "origin"


def _restrict_value(value: Node, selection: Node, boundary: Collection[Node]) -> Node:
    """`value` on `selection`, computed from the selected rows of its operands."""

    def list_row_operands(x: Node) -> list[Node]:
        if x in boundary:
            return []
        if x.op == "relabel" or _is_origin_gather(x):
            return [x.args[0]] if sets.move_to_domain(x.args[0], selection) else []
        return [arg for arg in x.args if arg.domain] if x.op in _RESTRICTABLE_OPS else []

    restricted_nodes: dict[Node, Node] = {}
    for x in sort_topologically([value], list_row_operands):
        if not list_row_operands(x):
            moved_value = sets.move_to_domain(x, selection)
            assert moved_value is not None
            restricted_nodes[x] = builder.broadcast(moved_value, selection)
        elif x.op in _RESTRICTABLE_OPS:
            restricted_nodes[x] = _copy_node(x, [restricted_nodes.get(arg, arg) for arg in x.args])
        else:
            restricted_nodes[x] = restricted_nodes[x.args[0]]
    return restricted_nodes[value]


def _copy_node(node: Node, args: list[Node]) -> Node:
    """`node` over `args`, with its source span and names."""
    arena = get_active_arena()
    arena.span, arena.variable = node.span, arena.variables.get(node, "")
    copy = make_node(node.op, *args, attrs=node.attrs)
    if node in arena.names:
        arena.names.setdefault(copy, arena.names[node])
    return copy
