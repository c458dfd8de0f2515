"""Lowers a program into one scope. Segment reductions use scatter unless a subclass overrides."""

from collections.abc import Mapping, Sequence
from typing import Any

from gnnspec.compiler.backends.onnx.graph import Tensor, emit_op
from gnnspec.compiler.backends.onnx.guards import add_dependency
from gnnspec.compiler.backends.onnx.inputs import Inputs
from gnnspec.compiler.backends.onnx.ops import LOWERINGS
from gnnspec.compiler.backends.onnx.scatter import find_sparse_indices
from gnnspec.compiler.backends.onnx.tiles import TilePlan
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import Trait, has_trait


class Lowering:
    def __init__(self, program: Program, inputs: Inputs, weights: Mapping[int, Tensor]) -> None:
        self.program, self.inputs, self.weights = program, inputs, weights
        self.nodes = sort_topologically(program.roots)
        self._users = collect_users(self.nodes)
        self._sparse_indices = find_sparse_indices(self.nodes)
        self.scope = inputs.scope
        self.values: dict[Node, Any] = {}
        self._plans: dict[tuple[int, bool], TilePlan] = {}

    def lower_outputs(self) -> list[Tensor]:
        results = [self.get_value(node) for node in self.program.outputs.values()]
        for check in self.program.requirements:
            results[0] = add_dependency(self.get_value(check), results[0])
        return results

    def get_value(self, node: Node) -> Any:
        def get_unlowered_dependencies(user: Node) -> list[Node]:
            return [
                operand for operand in self.get_dependencies(user) if operand not in self.values
            ]

        for dependency in (
            () if node in self.values else sort_topologically([node], get_unlowered_dependencies)
        ):
            if dependency not in self.values:
                self.values[dependency] = self.lower_node(dependency)
        return self.values[node]

    def get_dependencies(self, node: Node) -> Sequence[Node]:
        """The dependencies of `lower_node(node)`. Lowering them first bounds the recursion
        depth."""
        if has_trait(node, Trait.LOOP):
            body = sort_topologically(
                node.args, lambda body_node: body_node.args if body_node.loop is not None else ()
            )
            return [operand for operand in body if operand.loop is None]
        return self._match_gemm(node) or _match_lookup(node) or node.args

    def lower_node(self, node: Node) -> Any:
        if operands := self._match_gemm(node):
            return emit_op("Gemm", *map(self.get_value, operands), transB=1)
        if operands := _match_lookup(node):
            table, index, class_index = map(self.get_value, operands)
            count, width = node.args[1].shape
            # Clamp an invalid index so that it stays out of range instead of overflowing.
            clamped_positions = emit_op("Min", index.positions, index.group_count)
            rows = table.reshape(-1, width).gather_rows(clamped_positions * count + class_index)
            return rows.unsqueeze(1)
        args = () if has_trait(node, Trait.LOOP) else map(self.get_value, node.args)
        return LOWERINGS[node.op](self, node, *args)

    def _match_gemm(self, node: Node) -> tuple[Node, ...]:
        """Match an `add` that fuses into one `Gemm`, and return its input, weight and addend."""
        for product, addend in (node.args, node.args[::-1]) if node.op == "add" else ():
            is_single_use = product.op == "linear" and len(self._users[product]) == 1
            if (
                is_single_use
                and product.domain
                and product.type == node.type
                and len(node.shape) == 1
            ):
                return (*product.args, addend)
        return ()

    def is_only_gathered_by_segment(self, node: Node) -> bool:
        """Whether all users gather `node` by its segment index, so no empty segment is read."""
        users = self._users[node]
        gathers_back = (user.op == "gather" and user.args[1] is node.args[1] for user in users)
        return node not in self.program.roots and all(gathers_back)

    def discard_values(self, nodes: Sequence[Node]) -> None:
        """Discard the values of a loop body, which are not visible outside its scope."""
        for node in nodes:
            self.values.pop(node, None)

    def get_tile_plan(self, index: Node, is_padded: bool = True) -> TilePlan:
        lowered_index = self.get_value(index)
        if (key := (id(lowered_index), is_padded)) not in self._plans:
            widths = (x.type.width for x in self.nodes if x.domain is index.domain)
            self._plans[key] = TilePlan(lowered_index, max(widths), is_padded)
        return self._plans[key]


def _match_lookup(node: Node) -> tuple[Node, ...]:
    """Match `one_hot(kind) @ x[index]`, a lookup within a row. Return `x`, `index` and `kind`."""
    if node.op != "matmul" or len(node.shape) != 2 or node.shape[0] != 1:
        return ()
    one_hot, gathered_table = (x.args[0] if x.op == "reshape" else x for x in node.args)
    return (
        (*gathered_table.args, *one_hot.args)
        if (one_hot.op, gathered_table.op) == ("one_hot", "gather")
        else ()
    )
