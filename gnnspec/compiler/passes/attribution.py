"""Rewrites a program so that its output is differentiable in every attribute and edge.

Each rewritten input `NAME` adds a float input `NAME.relaxed`. For an edge set `E`,
`E.index.relaxed` scales each edge's messages. For a class attribute, the relaxed input scales the
embedding or one-hot vector. For any other attribute, it replaces the value. The rows of derived
sets are unchanged.
"""

from collections.abc import Collection
from dataclasses import replace

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import format_set, is_edge_set, list_ancestors, move_to_domain
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.inference import convert_to_inference
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input

RELAXED_SUFFIX = ".relaxed"
_MOVEMENT_OPS = ("gather", "relabel", "step", "last", "reshape", "slice", "expand")
_NORMALIZER_OPS = ("gt", "ge", "lt", "le", "eq", "ne", "where", "maximum", "div", "rsqrt", "pow")
_LOCAL_SET_OPS = ("nodes", "edges", "self_loops", "reverse", "undirected", "select", "between")


def relax_inputs(program: Program, attributes: bool = True) -> Program:
    """Without `attributes`, only messages are masked, as by the `explain` mode of PyG's layers."""
    nodes = sort_topologically(program.roots)
    relaxation = _Relaxation(nodes, attributes)
    relaxed_program = transform_program(program, relaxation.rewrite_node)
    inputs = [
        Input(
            x.attrs.name,
            "attribute",
            format_set(x.args[0]),
            "float32",
            x.type.features,
            x.type.timed,
            gaps=True,
        )
        for x in sort_topologically(relaxed_program.roots)
        if x.op == "input" and x.attrs.name.endswith(RELAXED_SUFFIX)
    ]
    interface = replace(program.interface, inputs=(*program.interface.inputs, *inputs))
    return replace(relaxed_program, interface=interface)


def relax_output(program: Program, name: str) -> Program:
    """Return the relaxed inference program of the single output `name`."""
    outputs = tuple(output for output in program.interface.outputs if output.name == name)
    program = replace(
        program,
        outputs={name: program.outputs[name]},
        interface=replace(program.interface, outputs=outputs),
    )
    # `detach` marks the shift of a softmax, which `relax_inputs` must recognize.
    return convert_to_inference(relax_inputs(program))


def count_hops(roots: Collection[Node]) -> int | None:
    """Return an upper bound on the radius of the receptive field, or None if it is unbounded."""
    hops: dict[Node, int] = {}
    for node in sort_topologically(roots):
        if node.op in ("scan", "converge") or (
            node.type.dtype == "set" and node.op not in _LOCAL_SET_OPS
        ):
            return None
        is_reduction = node.op in ("segment_reduce", "degree", "lstm", "rank")
        hops[node] = max((hops[operand] for operand in node.args), default=0) + is_reduction
    return max(hops.values())


class _Relaxation:
    def __init__(self, nodes: list[Node], relaxes_attributes: bool) -> None:
        self._users = collect_users(nodes)
        self._relaxes_attributes = relaxes_attributes
        self._geometric_inputs = {
            source
            for node in nodes
            if node.op == "radius"
            for source in sort_topologically(node.args, _get_unlearned_operands)
            if source.op == "input" and source.type.dtype == "float"
        }
        """Scaling positions towards zero would make all points coincide, so they stay fixed."""

    def rewrite_node(self, original_node: Node, node: Node) -> Node:
        if original_node.type.dtype in ("set", "index") or original_node.op == "require":
            return original_node
        if self._relaxes_attributes:
            node = self._relax_operands(original_node, node)
        if node.op in ("segment_reduce", "lstm") and not self._is_normalizer(original_node):
            message, index, *weights = node.args
            if (mask := _get_edge_mask(index.domain)) is not None:
                masked_message = builder.mul(message, mask)
                return make_node(node.op, masked_message, index, *weights, attrs=node.attrs)
        return node

    def _relax_operands(self, original_node: Node, node: Node) -> Node:
        match original_node.op:
            case "input" if original_node.type.dtype == "float":
                return self._move_relaxed_input(original_node) or node
            case "cast" if (
                original_node.type.dtype == "float" and not original_node.args[0].type.class_count
            ):
                return self._move_relaxed_input(original_node.args[0]) or node
            case "embed" | "one_hot":
                gate = self._move_relaxed_input(original_node.args[-1])
                return node if gate is None else builder.mul(node, gate)
            case "div" if _is_row_norm(original_node.args[1], original_node.args[0]):
                # A normalized row is constant on the path from zero, so its gradient would be zero.
                return make_node("div", node.args[0], original_node.args[1])
        if original_node.op in _NORMALIZER_OPS or not node.is_tensor:
            return node
        operands = [
            _relax_degree(x) if self._is_degree_feature(x, original_node) else x for x in node.args
        ]
        return (
            node
            if tuple(operands) == node.args
            else make_node(node.op, *operands, attrs=node.attrs)
        )

    def _is_degree_feature(self, operand: Node, user: Node) -> bool:
        is_count = user.op == "add" and any(x.op in _NORMALIZER_OPS for x in self._users[user])
        return operand.op == "degree" and not is_count

    def _move_relaxed_input(self, x: Node) -> Node | None:
        """Apply to the relaxed input the movement ops that compute `x` from an input."""
        if x.op == "input":
            if x in self._geometric_inputs or x.attrs.name.endswith(RESIDUAL_SUFFIX):
                return None
            shape = (*x.shape, 1) if x.type.class_count else x.shape
            return _make_relaxed_input(x.args[0], x.attrs.name, shape)
        if x.op not in _MOVEMENT_OPS or (source := self._move_relaxed_input(x.args[0])) is None:
            return None
        return make_node(x.op, source, *x.args[1:], attrs=x.attrs)

    def _is_normalizer(self, reduction: Node) -> bool:
        """Whether `reduction` is part of a softmax, or a weighted degree that divides messages."""
        users, message = self._users[reduction], reduction.args[0]
        if users and all(user.op == "detach" for user in users):
            return True
        if message.op == "exp" and message.args[0].op == "sub":
            shift = message.args[0].args[1]
            return shift.op == "gather" and shift.args[0].op == "detach"
        is_weight = not any(x.op == "weight" for x in sort_topologically([message]))
        return (
            message.shape == (1,)
            and any(user.op in _NORMALIZER_OPS for user in users)
            and is_weight
        )


def _get_unlearned_operands(node: Node) -> tuple[Node, ...]:
    return () if node.op == "linear" else node.args


def _make_relaxed_input(domain: Node, name: str, shape: tuple[int, ...]) -> Node:
    return make_node("input", domain, attrs=(name + RELAXED_SUFFIX, shape, "float", 0))


def _get_edge_mask(domain: Node | None) -> Node | None:
    """Return the mask on `domain`, if its rows are a declared edge set or added self-loops."""
    if domain is None or not is_edge_set(domain):
        return None
    edges = list_ancestors(domain)[-1]
    if edges.op != "edges" or edges.attrs.name.endswith(".pairs"):
        return None
    mask = _make_relaxed_input(edges, f"{edges.attrs.name}.index", (1,))
    return move_to_domain(mask, domain, builder.constant(1))


def _relax_degree(degree: Node) -> Node:
    [index] = degree.args
    mask = _get_edge_mask(index.domain)
    return degree if mask is None else builder.segment_reduce(mask, index, "sum")


def _is_row_norm(divisor: Node, dividend: Node) -> bool:
    """Whether `divisor` reduces the features of `dividend`, and neither reads a weight."""
    if dividend.domain is None or divisor.shape[-1] != 1 or dividend.shape[-1] == 1:
        return False
    nodes = sort_topologically([divisor], lambda x: x.args if x is not dividend else ())
    ops = {node.op for node in nodes}
    return (
        dividend in nodes
        and "reduce_axis" in ops
        and not any(x.op in ("weight", "segment_reduce") for x in sort_topologically([divisor]))
    )
