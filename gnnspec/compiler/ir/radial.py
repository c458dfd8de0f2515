"""Functions of the distance on neighbour-search edges, which dominate a potential's compute cost.

Forward-mode differentiation makes their derivatives functions of the distance too. Values and
derivatives are then computed once for each pair of opposite `radius` edges.
"""

from collections.abc import Container, Sequence

from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.autodiff import Tangents, build_gradients, list_differentiable_operands
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import rebuild_nodes

_MIN_INPUT_WIDTH = 48
"""With a narrower input, a linear map costs less than storing and gathering its result."""
_SEARCH_DEPTH = 8


def build_radial_tangents(y: Node, x: Node, constants: Container[Node]) -> Tangents:
    """The derivatives of the edge values in `y` that depend on `x` through one scalar per edge."""
    tangents: dict[Node, tuple[Node, Node]] = {}
    for scalar, values in _group_by_scalar(y, x, constants).items():
        # A VJP is linear in its seeds, so its VJP is a JVP, which no longer reads those seeds.
        seeds = [(value, builder.make_argument(k, value.type)) for k, value in enumerate(values)]
        if vjp := build_gradients(seeds, {scalar}, constants).get(scalar):
            jvps = build_gradients([(vjp, builder.fill(1, vjp.type))], {seed for _, seed in seeds})
            tangents |= {value: (scalar, jvps[seed]) for value, seed in seeds if seed in jvps}
    return tangents


def _group_by_scalar(y: Node, x: Node, constants: Container[Node]) -> dict[Node, list[Node]]:
    """For each scalar on edges, its row-wise functions that are read by other kinds of nodes."""

    def list_operands(node: Node) -> Sequence[Node]:
        return () if node is x or node in constants else list_differentiable_operands(node)

    # The keys are the nodes that depend on `x`.
    scalars: dict[Node, Node | None] = {}
    groups: dict[Node, dict[Node, None]] = {}
    for node in sort_topologically([y], list_operands):
        operands = [arg for arg in list_operands(node) if arg in scalars]
        if not operands and node is not x:
            continue
        operand_scalars = {scalars[arg] for arg in operands}
        if node.op in ROWWISE and len(operand_scalars) == 1 and None not in operand_scalars:
            scalars[node] = operand_scalars.pop()
            continue
        scalars[node] = node if _is_edge_scalar(node) else None
        for arg in operands:
            if (scalar := scalars[arg]) and scalar is not arg:
                groups.setdefault(scalar, {})[arg] = None
    return {scalar: list(values) for scalar, values in groups.items()}


def _is_edge_scalar(node: Node) -> bool:
    if not node.is_tensor or node.domain is None or node.shape != (1,):
        return False
    return sets.list_ancestors(node.domain)[-1].op in sets.SEARCH_OPS


def share_radial_values(roots: list[Node]) -> list[Node]:
    if not any(node.op == "radius" for node in sort_topologically(roots)):
        return roots

    def rewrite_node(original_node: Node, node: Node) -> Node:
        if node.domain is None or node.domain.op != "radius":
            return node
        pairs = make_node("edge_pairs", node.domain)
        index = make_node("pair", pairs)
        if _is_squared_distance(node):
            # The values of both edges are bitwise equal, so their mean is exact.
            mean = builder.mul(builder.segment_reduce(node, index, "sum"), 0.5)
            return builder.gather(mean, index)
        operands = [arg for arg in node.args if arg.domain and arg.op != "broadcast"]
        is_radial = operands and all(x.op == "gather" and x.args[1] is index for x in operands)
        if not is_radial or node.op not in ROWWISE:
            return node
        args = (builder.broadcast(x.args[0], pairs) if x.domain else x for x in node.args)
        return builder.gather(make_node(node.op, *args, attrs=node.attrs), index)

    rewritten_nodes = rebuild_nodes(roots, rewrite_node)
    is_profitable = any(
        node.op == "linear"
        and node.domain is not None
        and node.domain.op == "edge_pairs"
        and node.args[0].shape[-1] >= _MIN_INPUT_WIDTH
        for node in sort_topologically(rewritten_nodes)
    )
    return rewritten_nodes if is_profitable else roots


def _is_squared_distance(node: Node) -> bool:
    if node.op != "reduce_axis" or node.shape != (1,):
        return False
    square = node.args[0]
    is_square = (square.op == "mul" and square.args[0] is square.args[1]) or (
        square.op == "pow" and builder.get_scalar(square.args[1]) == 2
    )
    return is_square and _is_antisymmetric(square.args[0], _SEARCH_DEPTH)


def _is_antisymmetric(x: Node, depth: int) -> bool:
    """Whether the value on each edge is exactly the negative of that on its opposite edge."""
    if x.op == "image_shift" or depth == 0:
        return x.op == "image_shift"
    if x.op == "sub" and all(arg.op == "gather" for arg in x.args):
        (first, first_index), (second, second_index) = (arg.args for arg in x.args)
        return first is second and {first_index.op, second_index.op} == {"src", "dst"}
    if x.op in ("add", "sub"):
        return all(_is_antisymmetric(arg, depth - 1) for arg in x.args)
    if x.op in ("mul", "div"):
        factor = x.args[1]
        is_per_graph = factor.op == "gather" and factor.args[1].target.op == "global"
        return (is_per_graph or factor.domain is None) and _is_antisymmetric(x.args[0], depth - 1)
    is_odd = x.op in ("neg", "reshape") or (x.op == "reduce_axis" and x.attrs.reducer == "sum")
    return is_odd and _is_antisymmetric(x.args[0], depth - 1)
