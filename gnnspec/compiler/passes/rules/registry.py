"""The rule registry. A rule maps a node and the set of multi-user nodes to a replacement or
None."""

from collections.abc import Callable, Container

from gnnspec.compiler.ir.node import Node

SharedNodes = Container[Node]
Rule = Callable[[Node, SharedNodes], Node | None]
RuleTable = dict[str, list[Rule]]
"""Rules keyed by primitive name, in the order in which they are tried."""

RULES: RuleTable = {}


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register_rule(function: Rule) -> Rule:
        for primitive in primitives:
            RULES.setdefault(primitive, []).append(function)
        return function

    return register_rule
