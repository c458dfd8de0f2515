"""Receptive field analysis: the maximum number of hops from an input to each output."""

from collections.abc import Iterable
from typing import NamedTuple

from gnnspec.compiler.backends.svg.named_values import get_tensor_operands
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import is_edge_set, list_ancestors

_PROBE_ITERATIONS = 6
"""A depth that still increases after this many run-time loop iterations is assumed unbounded."""


class ReceptiveField(NamedTuple):
    """Hop counts: one for a node value, and one per endpoint read for an edge value."""

    src: int | None = None
    dst: int | None = None
    is_global: bool = False

    @property
    def hops(self) -> int:
        return max(self.src or 0, self.dst or 0)


class Depth(NamedTuple):
    hops: int
    is_unbounded: bool
    """Whether the depth grows with each run-time loop iteration. `hops` then counts one."""
    is_global: bool


def compute_depths(nodes: list[Node], outputs: Iterable[Node]) -> dict[Node, Depth]:
    next_carry: dict[Node, Node] = {}
    for loop in nodes:
        if loop.op == "converge":
            next_carry[loop.args[0]] = loop.args[1]
        elif loop.op == "item" and (scan := loop.args[0]).op == "scan":
            next_carry |= zip(
                scan.args[: scan.attrs.carry_count],
                scan.args[scan.attrs.carry_count :],
                strict=False,
            )
    iterations = [_propagate_receptive_fields(nodes, {})]
    for _ in range(2 * _PROBE_ITERATIONS if next_carry else 0):
        iterations.append(
            _propagate_receptive_fields(
                nodes,
                {carry: iterations[-1].get(x, ReceptiveField()) for carry, x in next_carry.items()},
            )
        )
    depths = {}
    for output in outputs:
        first, middle, last = (
            iterations[index].get(output, ReceptiveField())
            for index in (0, len(iterations) // 2, -1)
        )
        is_unbounded = last.hops > middle.hops
        depths[output] = Depth((first if is_unbounded else last).hops, is_unbounded, last.is_global)
    return depths


def _propagate_receptive_fields(
    nodes: list[Node], loop_carried: dict[Node, ReceptiveField]
) -> dict[Node, ReceptiveField]:
    fields: dict[Node, ReceptiveField] = {}
    for node in (node for node in nodes if not node.static):
        sources = node.args if node.type.dtype == "set" else get_tensor_operands(node)
        field = _join_receptive_fields(
            [loop_carried.get(node, ReceptiveField()), *(fields[x] for x in sources if x in fields)]
        )
        if node.op in ("gather", "segment_reduce", "lstm", "rank"):
            field = _apply_index_op(node, field)
        elif node.op == "relabel":
            field = field._replace(src=field.dst, dst=field.src)
        # A set computed at run time inherits the receptive field of its operands.
        fields[node] = (
            _join_receptive_fields([field, fields[node.domain]]) if node.domain in fields else field
        )
    return fields


def _join_receptive_fields(fields: list[ReceptiveField]) -> ReceptiveField:
    return ReceptiveField(
        max((field.src for field in fields if field.src is not None), default=None),
        max((field.dst for field in fields if field.dst is not None), default=None),
        any(field.is_global for field in fields),
    )


def _apply_index_op(node: Node, field: ReceptiveField) -> ReceptiveField:
    index = node.args[1]
    if index.type.endpoints[0].op == "global":
        if node.op == "gather":
            return ReceptiveField(is_global=field.is_global or field.dst is not None)
        return ReceptiveField(None, field.hops, field.is_global or node.op == "rank")
    if index.op == "opposite":
        return field._replace(src=field.dst, dst=field.src)
    if index.op == "origin" and index.args[0].op == "undirected" and field[:2] != (None, None):
        return field._replace(src=field.hops, dst=field.hops)
    if index.op not in ("src", "dst") or node.op == "rank":
        return field
    if node.op == "gather":
        src, dst = (field.hops, None) if index.op == "src" else (None, field.hops)
        return ReceptiveField(src, dst, field.is_global)
    receiver_hops, sender_hops = (
        (field.src, field.dst) if index.op == "src" else (field.dst, field.src)
    )
    hops = max(
        receiver_hops or 0,
        0 if sender_hops is None else sender_hops + _count_metapath_hops(index.args[0]),
    )
    return field._replace(src=None, dst=hops)


def _count_metapath_hops(edges: Node) -> int:
    """The number of input graph edges that one edge of the metapath `edges` spans."""
    hop_count, pending = 0, {edges: 1}
    while pending:
        edge_set, multiplicity = pending.popitem()
        if (root_set := list_ancestors(edge_set)[-1]).op != "compose":
            hop_count += multiplicity
            continue
        for operand in filter(is_edge_set, root_set.args):
            pending[operand] = pending.get(operand, 0) + multiplicity
    return hop_count
