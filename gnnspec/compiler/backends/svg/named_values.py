"""Collects the named tensors of a spec that its outputs depend on."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.outline import Assignment, Site
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Span


class NamedTensor(NamedTuple):
    name: str
    node: Node
    assignment: Assignment


def get_tensor_operands(node: Node) -> Sequence[Node]:
    """Return the tensor operands of `node`. A scan result does not depend on the other results."""
    if node.op == "item" and (scan := node.args[0]).op == "scan":
        return [scan.args[scan.attrs.carry_count + node.attrs.position]]
    return [arg for arg in node.args if arg.type.dtype not in ("set", "index")]


def list_source_nodes(program: Program) -> list[Node]:
    """Return the unoptimized nodes that the outputs depend on, in creation order."""

    def get_dependencies(node: Node) -> Sequence[Node]:
        if node.op == "item" and (scan := node.args[0]).op == "scan":
            return [
                *get_tensor_operands(node),
                *scan.args[scan.attrs.carry_count : 2 * scan.attrs.carry_count],
            ]
        return node.args

    outputs = (a.value for a in program.outline.assignments if a.kind == "output")
    live_nodes = set(
        sort_topologically((x for x in outputs if isinstance(x, Node)), get_dependencies)
    )
    return [node for node in list(program.arena.nodes.values()) if node in live_nodes]


def iter_named_tensors(program: Program, nodes: Sequence[Node]) -> Iterator[NamedTensor]:
    live_nodes = {node for node in nodes if node.is_tensor}
    for assignment in program.outline.assignments:
        value = assignment.value
        items: list[tuple[str, Any]] = [(assignment.name, value)]
        if isinstance(value, tuple):
            items = [(f"{assignment.name}[{index}]", item) for index, item in enumerate(value)]
        for name, item in items:
            if isinstance(item, Node) and item in live_nodes:
                yield NamedTensor(name, item, assignment)


def get_user_span(site: Site) -> Span:
    """Return the innermost span of `site` that is in user code, not in the standard library."""
    return next((span for span in reversed(site) if not span.source.is_library), site[0])
