"""The body of a loop over rows or edges, and which of its values are strip-mined.

A narrow value is one LLVM vector. Unrolling a wide one in the same way costs compile time and
register spills, so it is computed in a loop over strips of its last axis. A body is a sequence of
phases. Each has statements on full values, then one strip loop for each column count. A value that
needs all columns of a strip-mined operand is in a later phase than that operand.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.cpu.target import MIN_STRIP_MINED_SIZE

VIEW_OPS = ("reshape", "cast")
_MAX_UNROLLED_LOOP_COST = 16
"""A strip loop with at most this many vector instructions takes two vectors in each iteration."""


@dataclass(eq=False)
class Block:
    """The statements of a phase, or of one of its strip loops."""

    body: "Body"
    phase: int
    column_count: int | None
    lines: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The variable that holds each expression."""
    extra_cost: int = 0
    """Vector instructions beyond one for each line."""

    def format_lines(self) -> list[str]:
        if self.column_count is None:
            return self.lines
        vector_count = 2 if len(self.lines) + self.extra_cost <= _MAX_UNROLLED_LOOP_COST else 1
        header = f"for offset, lanes in iterate_strips({self.column_count}, {vector_count}):"
        return [header, *indent_lines(self.lines)]


class Body:
    """`is_loaded` returns whether a node is read from memory instead of being computed, and
    `contains` whether the node is evaluated in this body."""

    def __init__(
        self,
        allows_strips: bool,
        is_loaded: Callable[[Node], bool],
        contains: Callable[[Node], bool],
    ) -> None:
        self._allows_strips, self._is_loaded, self._contains = allows_strips, is_loaded, contains
        self._blocks: defaultdict[int, dict[int | None, Block]] = defaultdict(dict)
        self._phases: dict[Node, int] = {}
        self._boundaries: dict[Node, set[int]] = {}

    def get_block(self, phase: int, column_count: int | None = None) -> Block:
        return self._blocks[phase].setdefault(column_count, Block(self, phase, column_count))

    def format_lines(self) -> list[str]:
        blocks = [block for phase in self._blocks.values() for block in phase.values()]
        blocks.sort(key=lambda block: (block.phase, block.column_count is not None))
        return [line for block in blocks for line in block.format_lines()]

    def is_wide(self, node: Node) -> bool:
        return self._allows_strips and get_column_count(node) >= MIN_STRIP_MINED_SIZE

    def is_in_memory(self, node: Node) -> bool:
        """Whether the body can address the node without storing it first."""
        return (
            self._is_loaded(node)
            or not self._contains(node)
            or node.op == "gather"
            or (node.op in VIEW_OPS and self.is_in_memory(node.args[0]))
        )

    def is_strip_mined(self, node: Node) -> bool:
        if not self.is_wide(node) or self.is_in_memory(node) or node.op == "transpose":
            return False
        return node.op != "reshape" or node.shape[-1:] == node.args[0].shape[-1:]

    def reduces_strips(self, node: Node) -> bool:
        is_reduction = node.op == "reduce_axis" and not self.is_in_memory(node)
        return is_reduction and node.attrs.axis == -1 and self.is_wide(node.args[0])

    def get_phase(self, node: Node) -> int:
        if node not in self._phases:
            self._phases[node] = 0 if self.is_in_memory(node) else self._compute_phase(node)
        return self._phases[node]

    def _compute_phase(self, node: Node) -> int:
        if self.reduces_strips(node):
            # An operand of several column ranges is stored first, which fixes the order of the sum.
            return self.get_phase(node.args[0]) + 1 + (len(self.get_boundaries(node.args[0])) > 2)
        needs_full_rows = not self.is_strip_mined(node)
        return max(
            (self.get_phase(x) + (needs_full_rows and self.is_strip_mined(x)) for x in node.args),
            default=0,
        )

    def get_boundaries(self, node: Node) -> set[int]:
        """The ends of column ranges that each come from one operand of every concatenation."""
        if node not in self._boundaries:
            size = get_column_count(node)
            inner = self._find_operand_boundaries(node) if self.is_strip_mined(node) else []
            self._boundaries[node] = {0, size, *(k for k in inner if 0 < k < size)}
        return self._boundaries[node]

    def _find_operand_boundaries(self, node: Node) -> list[int]:
        operands = locate_operands(node) or [(x, 0) for x in node.args if get_column_count(x) > 1]
        return [start + k for x, start in operands for k in self.get_boundaries(x)]


def locate_operands(node: Node, axis: int = -1) -> list[tuple[Node, int]]:
    """For an op that shifts its operands along `axis`, the position at which each one starts."""
    if node.op not in ("concat", "slice", "pad") or node.attrs.axis != axis:
        return []
    if node.op == "concat":
        starts = accumulate((x.shape[axis] for x in node.args), initial=0)
        return list(zip(node.args, starts, strict=False))
    return [(node.args[0], node.attrs.before if node.op == "pad" else -node.attrs.start)]


def get_column_count(node: Node) -> int:
    return node.shape[-1] if node.shape else 1


def indent_lines(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
