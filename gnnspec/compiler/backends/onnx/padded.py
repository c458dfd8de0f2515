"""Padded lowering, for medium-sized graphs such as a batch of molecules.

Planning tiles would dominate at that size, so each segment reduction reads one padded (ELL) table
of rows. The rows that overflow a group's column are first reduced into one extra row.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gnnspec.compiler.backends.onnx.graph import INT, Tensor, emit_op, sum_leading_axis
from gnnspec.compiler.backends.onnx.lowering import Lowering
from gnnspec.compiler.backends.onnx.neighbors import list_shared_search_nodes
from gnnspec.compiler.backends.onnx.rowwise import REDUCE_OPS
from gnnspec.compiler.backends.onnx.scatter import scatter_rows
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import SEARCH_OPS

_SLOTS_PER_ROW = 2
"""Approximate table slots per input row, so that a high-degree node does not inflate the table."""
_MAX_BLOCK_DEPTH = 512
"""A deeper table is summed in blocks, since float32 error grows with the length of a sum."""


class _PaddedTable:
    """Indexes the input rows followed by extra rows: zeros for the empty groups, the reducer's
    identity for padding, and one row for each group that overflows."""

    def __init__(self, index: Index, has_blocks: bool) -> None:
        """Without `has_blocks`, the depth is at most `_MAX_BLOCK_DEPTH`."""
        xp, positions, sizes = index.xp, index.positions, index.sizes
        self._xp, count, self._order = xp, positions.size(), index.order
        starts = emit_op("CumSum", sizes, 0, exclusive=1)
        max_group_size = emit_op("ReduceMax", emit_op("Concat", sizes, [1], axis=0), keepdims=1)
        depth_limit = count * _SLOTS_PER_ROW // emit_op("Max", index.group_count, 1) + 1
        if has_blocks:
            depth = emit_op("Min", max_group_size, depth_limit)
            block_count = depth // _MAX_BLOCK_DEPTH + 1
            block_depth = (depth + block_count - 1) // block_count
            self.depth, self.sum_lengths = block_count * block_depth, [block_depth, block_count]
        else:
            self.depth = emit_op("Min", max_group_size, depth_limit, [_MAX_BLOCK_DEPTH])
            self.sum_lengths = [self.depth]

        # If a group exceeds `depth`, its last slot is reserved for its extra row.
        overflows = (self.depth < sizes).cast(INT)
        stored_sizes = emit_op("Min", sizes, self.depth) - overflows
        overflow_numbers = xp.cumsum(overflows) * overflows
        extra_rows = overflow_numbers + emit_op("Sign", sizes) + count
        slot = xp.arange(self.depth).unsqueeze(1)
        # `Where` takes several times as long as this arithmetic.
        offsets = (slot < stored_sizes).cast(INT) * (starts - extra_rows + slot)
        self._slots = (offsets + extra_rows).reshape(-1)
        sorted_groups = positions[self._order]
        overflow_slots = xp.nonzero(xp.arange(count) >= (starts + stored_sizes)[sorted_groups])
        self.overflow_rows = self._order[overflow_slots]
        self.overflow_targets = overflow_numbers[sorted_groups[overflow_slots]]
        self.target_count = emit_op("ReduceSum", emit_op("Concat", overflows, [1], axis=0))

    def get_rows(self, source: Index | None) -> Tensor:
        """The row indices in slot-major order, mapped through `source` if there is one."""
        rows = source.positions[self._order] if source else self._order
        row_count = source.group_count if source else rows.size()
        extra_rows = self._xp.arange(self.target_count + 1) + row_count
        return self._xp.concat(rows, extra_rows)[self._slots]


def is_paddable(nodes: Sequence[Node]) -> bool:
    """Whether the input row counts bound the size of every segment reduction."""
    expands_edges = any(node.op in ("compose", "complete") for node in nodes)
    searches = {node for node in nodes if node.op in SEARCH_OPS}
    expands_edges |= searches != set(list_shared_search_nodes(nodes))
    return not expands_edges and not any(
        node.op == "segment_reduce" and node.type.timed for node in nodes
    )


class PaddedLowering(Lowering):
    @cached_property
    def _tables(self) -> dict[Node, _PaddedTable]:
        return {}

    def get_dependencies(self, node: Node) -> Sequence[Node]:
        if self._uses_padded_table(node) and self._is_foldable_gather(node.args[0]):
            return (*node.args[0].args, node.args[1])
        return super().get_dependencies(node)

    def _is_foldable_gather(self, message: Node) -> bool:
        """Whether `message` is a gather that only tables read, so they can index its source."""
        return message.op == "gather" and all(map(self._uses_padded_table, self._users[message]))

    def lower_node(self, node: Node) -> Any:
        if not self._uses_padded_table(node):
            return super().lower_node(node)
        (message, segment_index), reducer = node.args, node.attrs.reducer
        index: Index = self.get_value(segment_index)
        if segment_index not in self._tables:
            # The mean degree of a node set rarely exceeds `_MAX_BLOCK_DEPTH`.
            has_blocks = segment_index.target.op != "nodes"
            self._tables[segment_index] = _PaddedTable(index, has_blocks)
        table = self._tables[segment_index]
        if self._is_foldable_gather(message):
            x, source = map(self.get_value, message.args)
            overflow_rows = source.positions[table.overflow_rows]
        else:
            x, source, overflow_rows = self.get_value(message), None, table.overflow_rows
        overflow = scatter_rows(
            x.gather_rows(overflow_rows), table.overflow_targets, table.target_count, node
        )
        zeros = self.inputs.create_constant(np.zeros((1, *node.shape)))
        x, rows = emit_op("Concat", x, zeros, overflow, axis=0), table.get_rows(source)
        if reducer != "sum":  # An extremum over axis 0 is several times slower.
            rows = emit_op("Transpose", rows.reshape(table.depth, index.group_count))
            return emit_op(REDUCE_OPS[reducer], x.gather_rows(rows), [1], keepdims=0)
        x = x.gather_rows(rows)
        for length in table.sum_lengths:
            x = sum_leading_axis(x.reshape(length, -1), length)
        return x.reshape(-1, *node.shape)

    def _uses_padded_table(self, node: Node) -> bool:
        """For reductions of width 1, scatter is faster than a padded table."""
        is_wide_reduction = (
            node.op == "segment_reduce" and node.type.width > 1 and node.args[1].op != "pair"
        )
        return is_wide_reduction and node.args[1] not in self._sparse_indices
