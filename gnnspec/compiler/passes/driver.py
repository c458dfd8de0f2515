"""Applies the rewrite rules to a fixed point.

Hash-consing provides CSE, and rebuilding provides DCE.
"""

from collections.abc import Callable

from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.radial import share_radial_values
from gnnspec.compiler.ir.transform import transform_program, transform_roots
from gnnspec.compiler.passes.contraction.factors import is_row_matrix
from gnnspec.compiler.passes.contraction.rules import CONTRACTION_PASSES
from gnnspec.compiler.passes.rules import classes, endpoints, projections, sums, time
from gnnspec.compiler.passes.rules.registry import RULES, Rule, RuleTable

__all__ = [
    "classes",
    "endpoints",
    "optimize_for_backend",
    "optimize_program",
    "projections",
    "sums",
]

Observer = Callable[[Rule, Node], None]
"""Callback that receives each applied rule and the node that it replaces."""

# Real models converge in about six passes. Each pass preserves semantics, so the cap is safe.
_MAX_PASSES = 16
_STEP_FUNCTIONS = ("floor", "ceil", "lt", "le", "gt", "ge", "eq", "ne")


def optimize_program(program: Program, observer: Observer | None = None) -> Program:
    program = time.unpack_states(time.prune_unused_steps(program))
    program = transform_roots(program, share_radial_values)
    return _apply_rules(program, RULES, observer)


def optimize_for_backend(program: Program, observer: Observer | None = None) -> Program:
    """Also reorders contractions, whose grouped ops the sampling passes cannot transform."""
    program = optimize_program(program, observer)
    if not any(map(is_row_matrix, sort_topologically(program.roots))):
        return program
    for rules in (*CONTRACTION_PASSES, RULES):
        program = _apply_rules(program, rules, observer)
    return program


def _apply_rules(program: Program, rules: RuleTable, observer: Observer | None) -> Program:
    for _ in range(_MAX_PASSES):
        previous_program, program = program, _run_pass(program, rules, observer)
        if program.roots == previous_program.roots:
            break
    return program


def _run_pass(program: Program, rules: RuleTable, observer: Observer | None) -> Program:
    users = collect_users(sort_topologically(program.roots))
    roots = set(program.roots)
    shared_nodes: set[Node] = set()

    def rewrite_node(original_node: Node, node: Node) -> Node:
        # `41 * (1 / 41)` is below 1, so a quotient that feeds a step function is not rewritten.
        is_pinned = original_node.op == "div" and any(
            user.op in _STEP_FUNCTIONS for user in users[original_node]
        )
        for rule in () if is_pinned else rules.get(node.op, ()):
            if (result := rule(node, shared_nodes)) is not None and result is not node:
                assert result.type == node.type, f"rule {rule.__name__} changed the node type"
                if observer:
                    observer(rule, original_node)
                node = result
                break
        if len(users[original_node]) + (original_node in roots) > 1:
            shared_nodes.add(node)
        return node

    return transform_program(program, rewrite_node)
