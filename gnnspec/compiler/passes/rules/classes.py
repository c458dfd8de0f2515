"""A rule that replaces per-row computation on a class attribute with a lookup table."""

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.rules.registry import SharedNodes, rule

_MAX_CLASS_COUNT = 64
_SEARCH_DEPTH = 8


@rule("linear")
def tabulate_by_class(node: Node, shared_nodes: SharedNodes) -> Node | None:
    """A network whose only input is a class is evaluated once per class, as a lookup table."""
    if node.args[0].op in ("one_hot", "embed") or not _depends_only_on_classes(node, _SEARCH_DEPTH):
        return None
    subgraph = sort_topologically([node], _get_computed_operands)
    classes = {
        x.args[-1]
        for subgraph_node in subgraph
        for x in subgraph_node.args
        if x.op in ("one_hot", "embed")
    }
    if len(classes) != 1:
        return None
    tables: dict[Node, Node] = {}
    for subgraph_node in subgraph:
        if subgraph_node.op == "embed":
            tables[subgraph_node] = subgraph_node.args[0]
        elif subgraph_node.op == "linear" and subgraph_node.args[0].op == "one_hot":
            tables[subgraph_node] = make_node("transpose", subgraph_node.args[1])
        else:
            tables[subgraph_node] = make_node(
                subgraph_node.op,
                *(tables.get(x, x) for x in subgraph_node.args),
                attrs=subgraph_node.attrs,
            )
    return make_node("embed", tables[node], *classes)


def _get_computed_operands(x: Node) -> list[Node]:
    return [] if x.op == "embed" else [a for a in x.args if a.domain and a.op != "one_hot"]


def _depends_only_on_classes(x: Node, depth: int) -> bool:
    if depth == 0 or x.domain is None or len(x.shape) != 1:
        return False
    if x.op == "embed" or (x.op == "linear" and x.args[0].op == "one_hot"):
        return (x if x.op == "embed" else x.args[0]).args[-1].type.class_count <= _MAX_CLASS_COUNT
    # Unused classes are evaluated too, and their zero gradient times an infinity would be NaN.
    if (x.op not in ELEMENTWISE and x.op != "linear") or predicates.is_partial_op(x):
        return False
    return all(arg.domain is None or _depends_only_on_classes(arg, depth - 1) for arg in x.args)
