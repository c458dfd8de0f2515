"""Region IR: a fused region in its own arena, with positional arguments in place of its operands.

It is the source of truth for kernels, and is stored as text in emitted PyTorch source.
"""

from dataclasses import dataclass
from typing import Self

from gnnspec.compiler.ir.node import Arena, Node, sort_topologically
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.serialization import deserialize_nodes, serialize_nodes
from gnnspec.compiler.ir.transform import rebuild_nodes

ROWS, EDGES = "rows", "edges"
"""The names of the set that a region iterates over, and of the set that it reduces into it."""


@dataclass(frozen=True)
class RegionIR:
    arena: Arena
    outputs: list[Node]
    domain: Node
    segment_index: Node | None
    """Maps each edge to the row that it is reduced into."""
    arguments: dict[Node, int]
    """The position of each argument. A tensor that is gathered is also a node on the source set."""

    @classmethod
    def from_outputs(cls, arena: Arena, outputs: list[Node]) -> Self:
        with arena.activate():
            domain = make_node("nodes", attrs=(ROWS,))
        nodes = sort_topologically(outputs)
        arguments = {x: x.attrs.position for x in nodes if x.op in ("argument", "index_argument")}
        indices = (x for x in arguments if x.op == "index_argument" and x.target is domain)
        return cls(arena, outputs, domain, next(indices, None), arguments)

    @classmethod
    def deserialize(cls, text: str) -> Self:
        with Arena().activate() as arena:
            return cls.from_outputs(arena, deserialize_nodes(text))

    def serialize(self) -> str:
        return serialize_nodes(self.outputs)

    def remove_dropout(self) -> Self:
        """The region as it runs in evaluation mode."""
        with self.arena.activate():
            outputs = rebuild_nodes(
                self.outputs, lambda _, node: node.args[0] if node.op == "apply_dropout" else node
            )
        return self.from_outputs(self.arena, outputs)
