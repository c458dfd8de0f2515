"""Rebuilds a program bottom-up, replacing some of its nodes."""

import os
from collections.abc import Callable
from dataclasses import replace

from gnnspec.compiler.ir.node import Node, get_active_arena, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.verifier import verify_nodes

Replacer = Callable[[Node, Node], Node]
"""Given a node and its copy over the new operands, returns its replacement."""


def rebuild_nodes(roots: list[Node], replacer: Replacer) -> list[Node]:
    arena = get_active_arena()
    rebuilt_nodes: dict[Node, Node] = {}
    for node in sort_topologically(roots):
        arena.span, arena.variable = node.span, arena.variables.get(node, "")
        args = tuple(rebuilt_nodes[arg] for arg in node.args)
        copy = node if args == node.args else make_node(node.op, *args, attrs=node.attrs)
        rebuilt_nodes[node] = replacer(node, copy)
        if node in arena.names:
            arena.names.setdefault(rebuilt_nodes[node], arena.names[node])
    return [rebuilt_nodes[root] for root in roots]


def transform_program(program: Program, replacer: Replacer) -> Program:
    return transform_roots(program, lambda roots: rebuild_nodes(roots, replacer))


def transform_roots(program: Program, transform: Callable[[list[Node]], list[Node]]) -> Program:
    with program.arena.activate():
        roots = transform(program.roots)
        if os.environ.get("GNNSPEC_VERIFY_IR"):
            verify_nodes(roots)
    requirement_count = len(program.requirements)
    outputs = dict(zip(program.outputs, roots[requirement_count:], strict=True))
    return replace(program, requirements=tuple(roots[:requirement_count]), outputs=outputs)


def prune_unused_sequences(roots: list[Node]) -> list[Node]:
    """Removes the sequence outputs of each scan that have no user."""
    used_items: dict[Node, set[int]] = {}
    for node in sort_topologically(roots):
        if node.op == "item" and node.args[0].op == "scan":
            used_items.setdefault(node.args[0], set()).add(node.attrs.position)
    retained_items = {
        scan: sorted({*range(scan.attrs.carry_count), *items}) for scan, items in used_items.items()
    }
    if all(
        len(items) + scan.attrs.carry_count == len(scan.args)
        for scan, items in retained_items.items()
    ):
        return roots

    def prune_scan(original_node: Node, rewritten_node: Node) -> Node:
        if original_node.op != "item" or original_node.args[0] not in retained_items:
            return rewritten_node
        scan, positions = rewritten_node.args[0], retained_items[original_node.args[0]]
        carry_count = scan.attrs.carry_count
        results = (scan.args[carry_count + position] for position in positions)
        pruned_scan = make_node("scan", *scan.args[:carry_count], *results, attrs=scan.attrs)
        return make_node(
            "item", pruned_scan, attrs=(positions.index(original_node.attrs.position),)
        )

    return prune_unused_sequences(rebuild_nodes(roots, prune_scan))
