"""Proves that a value on undirected edges is equal on each edge and its reverse.

Each node has two value numbers: one for an edge, and one for the reverse edge. The numbering sorts
commutative operands and factors out signs, so `abs(x[src] - x[dst])` has two equal value numbers.
"""

from collections.abc import Hashable
from math import prod
from typing import NamedTuple

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import Trait, has_trait

_COMMUTATIVE_OPS = ("add", "mul", "maximum", "minimum", "eq", "ne", "and", "or")
_ODD_OPS = ("mul", "div", "linear", "reshape", "slice", "expand", "sign", "sin", "tanh", "detach")
"""Negating one operand negates the result."""


class _ValueNumber(NamedTuple):
    number: int
    sign: int


def is_symmetric(value: Node) -> bool:
    return compute_parity(value) == 1


def compute_parity(value: Node) -> int:
    """1 if reversing an edge preserves `value`, -1 if it negates it, and otherwise 0.

    A declared attribute counts as symmetric, since both rows of an edge hold its one value.
    """

    def list_edge_operands(node: Node) -> list[Node]:
        if node.domain is None:
            return []
        if node.op == "gather":
            index = node.args[1]
            is_inherited = index.op == "origin" and node.domain.op != "undirected"
            return [node.args[0]] if is_inherited or index.op == "opposite" else []
        if node.op in ("relabel", "pad_loops"):
            return [node.args[0]]
        return list(node.args) if has_trait(node, Trait.ROWWISE) else []

    keys: dict[Hashable, int] = {}
    numbers: dict[tuple[Node, bool], _ValueNumber] = {}
    for node in sort_topologically([value], list_edge_operands):
        for is_reversed in (False, True):
            reads_reversed = is_reversed != (node.op == "gather" and node.args[1].op == "opposite")
            operands = [numbers[x, reads_reversed] for x in list_edge_operands(node)]
            if node.op == "gather" and node.args[1].op == "opposite":
                numbers[node, is_reversed] = operands[0]
                continue
            key, sign = (
                _build_key(node, operands) if operands else (_build_leaf_key(node, is_reversed), 1)
            )
            numbers[node, is_reversed] = _ValueNumber(keys.setdefault(key, len(keys)), sign)
    forward, backward = numbers[value, False], numbers[value, True]
    return forward.sign * backward.sign if forward.number == backward.number else 0


def _build_leaf_key(node: Node, is_reversed: bool) -> Hashable:
    if node.domain is None or node.op in ("input", "broadcast"):
        return node
    if node.op == "gather":
        values, index = node.args
        if index.op in ("src", "dst"):
            return values, node.domain, (index.op == "src") != is_reversed
        if index.op == "origin" or index.target.op == "global":
            return node
    return node, is_reversed


def _build_key(node: Node, operands: list[_ValueNumber]) -> tuple[Hashable, int]:
    """Return the key of `node` up to its sign, and that sign."""
    sign = 1
    exponent = builder.get_scalar(node.args[1]) if node.op == "pow" else None
    is_even = node.op in ("abs", "cos") or (exponent is not None and exponent % 2 == 0)
    if is_even or node.op in _ODD_OPS:
        sign = 1 if is_even else prod(operand.sign for operand in operands)
        operands = [operand._replace(sign=1) for operand in operands]
    if node.op == "sub" and operands[0] > operands[1]:
        sign, operands = -1, operands[::-1]
    operands = sorted(operands) if node.op in _COMMUTATIVE_OPS else operands
    other_operands = () if has_trait(node, Trait.ROWWISE) else node.args[1:]
    return (node.op, node.attrs, node.type, other_operands, *operands), sign
