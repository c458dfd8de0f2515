"""Rescales gradient outputs, such as forces, to match the scaling of their potential."""

from collections.abc import Iterable

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import build_gradients
from gnnspec.compiler.ir.node import Node, get_active_arena, sort_topologically
from gnnspec.compiler.ir.registry import make_node

_VIEW_OPS = ("reshape", "slice", "transpose")
_LINEAR_OPS = (*_VIEW_OPS, "neg", "expand", "broadcast", "gather", "segment_reduce", "reduce_axis")


def is_derivative(output: Node) -> bool:
    """Whether `output` is linear in a result of `grad`, and so has the units of its potential."""

    def list_factors(node: Node) -> tuple[Node, ...]:
        return node.args if node.op in ("mul", "matmul") else _list_linear_operands(node)

    return not _index_gradients().keys().isdisjoint(sort_topologically([output], list_factors))


def scale_gradients(potential: Node, scale: Node, roots: list[Node]) -> list[Node]:
    """Rebuild `roots` as if `grad` had been applied to `potential * scale`."""
    gradients, terms, arena = _index_gradients(), _list_terms(potential), get_active_arena()
    rebuilt_nodes: dict[Node, Node] = {}

    def list_dependencies(node: Node) -> Iterable[Node]:
        return gradients[node][:1] if node in gradients else node.args

    for node in sort_topologically(roots, list_dependencies) if gradients else ():
        if node not in gradients:
            args = tuple(rebuilt_nodes[arg] for arg in node.args)
            result = node if args == node.args else make_node(node.op, *args, attrs=node.attrs)
        elif rebuilt_nodes[y := gradients[node][0]] is not y:
            # A second derivative: `y` reads a gradient that was scaled.
            x = _strip_views(gradients[node][1])
            result = build_gradients([(rebuilt_nodes[y], builder.fill(1, y.type))], {x})[x]
            result = builder.reshape(_strip_views(result), node.shape)
            arena.gradients[result] = rebuilt_nodes[y], x
        else:
            result = node if terms.isdisjoint(_list_terms(y)) else builder.mul(node, scale)
        rebuilt_nodes[node] = result
    return [rebuilt_nodes.get(root, root) for root in roots]


def _index_gradients() -> dict[Node, tuple[Node, Node]]:
    """The builder folds consecutive views, so a gradient is identified by its viewed operand."""
    return {_strip_views(g): operands for g, operands in get_active_arena().gradients.items()}


def _strip_views(node: Node) -> Node:
    while node.op in _VIEW_OPS:
        node = node.args[0]
    return node


def _list_terms(node: Node) -> set[Node]:
    """Return the values with rows that `node` is a sum or a constant multiple of."""
    nodes = sort_topologically([node], _list_linear_operands)
    return {x for x in nodes if x.domain is not None and x.op != "broadcast"}


def _list_linear_operands(node: Node) -> tuple[Node, ...]:
    if node.op in ("add", "sub", "concat"):
        return node.args
    if node.op == "mul" and any(x.domain is None for x in node.args):
        return node.args
    return node.args[:1] if node.op in (*_LINEAR_OPS, "div") else ()
