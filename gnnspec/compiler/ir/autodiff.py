"""Reverse-mode automatic differentiation. It emits ordinary ops, so its result is differentiable.

Each op's VJP is part of its definition. This module traverses the graph and sums over broadcast
axes.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import accumulate
from typing import Any

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, Type, get_active_arena, sort_topologically
from gnnspec.compiler.ir.registry import OPS, VJP, Trait, has_trait, make_node

Seeds = Sequence[tuple[Node, Node]]
"""Results, each with its gradient, which has the same type."""
Tangents = Mapping[Node, tuple[Node, Node]]
"""For nodes that depend on the sources only through a scalar: that scalar and the derivative."""


class NotDifferentiableError(Exception):
    def __init__(self, node: Node) -> None:
        super().__init__(f"cannot differentiate through `{node.op}`")
        self.node = node


def build_gradients(
    seeds: Seeds,
    sources: Container[Node],
    constants: Container[Node] = (),
    tangents: Tangents | None = None,
) -> dict[Node, Node]:
    """The gradient of each source that the results depend on. Sources count as independent, and
    no gradient flows through `constants`."""
    gradient_terms = build_gradient_terms(seeds, sources, constants, tangents)
    return {x: sum_terms(terms) for x, terms in gradient_terms.items()}


def build_gradient_terms(
    seeds: Seeds,
    sources: Container[Node],
    constants: Container[Node] = (),
    tangents: Tangents | None = None,
) -> dict[Node, list[Node]]:
    """As `build_gradients`, with each gradient left as the terms that sum to it."""

    def list_operands(node: Node) -> Sequence[Node]:
        return () if node in sources or node in constants else list_differentiable_operands(node)

    nodes = sort_topologically((result for result, _ in seeds), list_operands)
    active_nodes: set[Node] = set()
    for node in nodes:
        if node in sources or not active_nodes.isdisjoint(list_operands(node)):
            active_nodes.add(node)

    terms: dict[Node, list[Node]] = {}
    item_gradients: dict[Node, dict[int, Node]] = {}
    for result, seed in seeds:
        terms.setdefault(result, []).append(seed)
    arena = get_active_arena()
    for node in reversed(nodes):
        if (
            node in sources
            or node not in active_nodes
            or not (node in terms or node in item_gradients)
        ):
            continue
        arena.span = node.span or arena.span
        if node.op == "item":
            gradients = item_gradients.setdefault(node.args[0], {})
            gradients[node.attrs.position] = builder.add_all(terms[node])
            continue
        if tangents and node in tangents:
            scalar, tangent = tangents[node]
            product = builder.apply_aligned("mul", sum_terms(terms[node]), tangent)
            terms.setdefault(scalar, []).append(sum_to_type(product, scalar.type))
            continue
        if (vjp := OPS[node.op].vjp) is None:
            raise NotDifferentiableError(node)
        gradient = item_gradients.get(node) or sum_terms(terms[node])
        operand_gradients = vjp(gradient, node, *node.args, *node.attrs)
        for operand, term in zip(list_operands(node), operand_gradients, strict=False):
            if term is not None and operand in active_nodes:
                terms.setdefault(operand, []).append(sum_to_type(term, operand.type))
    return {node: terms[node] for node in reversed(nodes) if node in sources and node in terms}


def sum_terms(terms: Sequence[Node]) -> Node:
    """The gradients of slices that tile an axis are concatenated, instead of padded and added."""
    pads = sorted((x for x in terms if x.op == "pad"), key=lambda pad: pad.attrs.before)
    if len(pads) > 1 and len({pad.attrs.axis for pad in pads}) == 1:
        axis = pads[0].attrs.axis
        bounds = list(accumulate((pad.args[0].shape[axis] for pad in pads), initial=0))
        if bounds == [*(pad.attrs.before for pad in pads), pads[0].shape[axis]]:
            concatenation = make_node("concat", *(pad.args[0] for pad in pads), attrs=(axis,))
            terms = [concatenation, *(x for x in terms if x.op != "pad")]
    return builder.add_all(terms)


def list_differentiable_operands(node: Node) -> Sequence[Node]:
    """For a loop, these are the outer nodes that its body reads."""
    if node.type.dtype not in ("float", "tuple") or has_trait(node, Trait.ZERO_GRADIENT):
        return ()
    if not has_trait(node, Trait.LOOP):
        return node.args
    operands = (arg for user in (*list_loop_body(node), node) for arg in user.args)
    return [x for x in dict.fromkeys(operands) if x.loop is None]


def list_loop_body(loop: Node) -> list[Node]:
    def list_inner_operands(node: Node) -> list[Node]:
        return [arg for arg in node.args if arg.loop is not None]

    return sort_topologically(list_inner_operands(loop), list_inner_operands)


def sum_to_type(x: Node, result_type: Type) -> Node:
    """The adjoint of broadcasting a value of `result_type` to the domain and shape of `x`."""
    shape = (1,) * (len(x.shape) - len(result_type.shape)) + result_type.shape
    for axis in range(-len(x.shape), 0):
        if shape[axis] == 1:
            x = builder.reduce_axis(x, "sum", axis)
    x = builder.reshape(x, result_type.shape)
    return make_node("row_sum", x) if x.domain and result_type.domain is None else x


def derive_vjp(decompose: Callable[..., Node]) -> VJP:
    """The VJP of an op that `decompose` expresses in other ops."""

    def compute_vjp(g: Node, y: Node, *operands_and_attributes: Any) -> list[Node | None]:
        gradients = build_gradients([(decompose(*operands_and_attributes), g)], y.args)
        return [gradients.pop(arg, None) for arg in y.args]

    return compute_vjp


def compute_reduction_vjp(
    g: Node,
    y: Node,
    reducer: str,
    expand: Callable[[Node], Node],
    reduce_sum: Callable[[Node], Node],
) -> list[Node]:
    """`expand` copies a result to its operand's elements, and `reduce_sum` sums them."""
    if reducer == "sum":
        return [expand(g)]
    # Tied extrema share the gradient evenly. Avoid dividing by 0 for an empty segment.
    apply = builder.apply_aligned
    is_extremum = apply("eq", y.args[0], expand(y))
    gradient_per_tie = apply("div", g, apply("maximum", reduce_sum(is_extremum), 1.0))
    return [apply("where", is_extremum, expand(gradient_per_tie), 0.0)]
