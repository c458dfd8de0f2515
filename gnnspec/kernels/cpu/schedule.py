"""Assigns each node of a kernel to a loop nest, and selects the values that are buffered.

A loop nest visits each row of a tile and each of its edges. A segment reduction or a matrix product
is available only to later loop nests. Other values are rematerialized, unless they are expensive.
"""

from collections.abc import Collection

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.kernels.scheduling import KernelSpec

MATMUL_OPS = ("linear", "outer_sum")


class Schedule:
    """`edge_products` are saved by the forward kernel, with their rows in CSR order."""

    def __init__(self, spec: KernelSpec, edge_products: Collection[Node]) -> None:
        self.spec, self.nodes, self.edge_products = spec, spec.list_nodes(), edge_products
        self.prefetched_fields: set[str] = set()
        self.stages: dict[Node, int] = {}
        """The loop nest that completes each reduction or product, or that fills each buffer."""
        self.first_stages: dict[Node, int] = {}
        """The first loop nest that can read each node."""
        for node in self.nodes:
            first = max((self.first_stages[x] for x in spec.list_operands(node)), default=0)
            self.first_stages[node] = first
            if node in spec.arguments:
                continue
            if spec.is_accumulated(node):
                self.stages[node] = first
            elif node.op in ("segment_reduce", "linear"):
                self.stages[node], self.first_stages[node] = first, first + 1

        self.stored = {node for node, _ in spec.outputs if not spec.is_accumulated(node)}
        self.buffered = self._select_buffers(spec)

    def is_sequential(self, node: Node) -> bool:
        """Whether a full tensor of `node` has a tile's rows in consecutive order."""
        return node.domain is self.spec.domain or node in self.edge_products

    def list_stages(self) -> list["Stage"]:
        edge_stores = (self.first_stages[x] for x in self.stored if self.spec.is_on_edges(x))
        return [Stage(self, k) for k in range(1 + max([*self.stages.values(), *edge_stores]))]

    def _select_buffers(self, spec: KernelSpec) -> list[Node]:
        matmuls = [node for node in self.stages if node.op in MATMUL_OPS]
        matmul_operands = {x for node in matmuls for x in node.args if x.domain is not None}
        reading_stages: dict[Node, set[int]] = {node: set() for node in self.nodes}
        buffered_nodes = []
        for node in reversed(self.nodes):
            stages, is_argument = reading_stages[node], node in spec.arguments
            is_matrix = is_argument and self.is_sequential(node) and len(node.shape) == 1
            needs_copy = node in matmul_operands and not is_matrix
            if node in self.stored or needs_copy:
                stages.add(self.first_stages[node])
            is_reused = has_trait(node, Trait.EXPENSIVE) and len(stages) > 1 and not is_argument
            is_row_output = node in self.stored and not spec.is_on_edges(node)
            if node not in self.stages and (needs_copy or is_reused or is_row_output):
                self.stages[node] = min(stages)
            if node in self.stages and not spec.is_accumulated(node):
                buffered_nodes.append(node)
            for operand in [] if node.op in MATMUL_OPS else spec.list_operands(node):
                reading_stages[operand] |= {self.stages[node]} if node in self.stages else stages
        return buffered_nodes[::-1]


class Stage:
    """One loop nest of a schedule, with the matrix products that follow it."""

    def __init__(self, schedule: Schedule, number: int) -> None:
        self.schedule, self.spec, self._number = schedule, schedule.spec, number

    def list_buffers(self) -> list[Node]:
        """The nodes whose buffers the stage fills."""
        return [x for x in self.schedule.buffered if self.schedule.stages[x] == self._number]

    def list_outputs(self) -> list[tuple[Node, int]]:
        """The accumulated outputs and the outputs on edges. All other outputs are buffers."""
        spec = self.spec
        return [
            (node, slot)
            for node, slot in spec.outputs
            if (spec.is_accumulated(node) or spec.is_on_edges(node))
            and self.schedule.first_stages[node] == self._number
        ]

    def is_buffered(self, node: Node) -> bool:
        return self.schedule.stages.get(node, self._number) < self._number

    def is_loaded(self, node: Node) -> bool:
        is_indirect = node.op == "gather" and node.args[1] is not self.spec.segment_index
        return node in self.spec.arguments or is_indirect or self.is_buffered(node)

    def list_operands(self, node: Node) -> list[Node]:
        return [] if self.is_loaded(node) else self.spec.list_operands(node)

    def register_prefetch(self, field: str) -> bool:
        """True for the first loop nest that accesses `field`. Later accesses are cache hits."""
        is_first = field not in self.schedule.prefetched_fields
        self.schedule.prefetched_fields.add(field)
        return is_first
