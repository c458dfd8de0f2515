"""Neighbour tiles: groups of similar size, reduced together as one dense block of edge slots.

Each small size has its own tiles. Larger sizes are rare, so they share tiles, in which a shorter
group is padded by repeating some of its edges once. Duplicates change no maximum or minimum. A sum
weights both copies by 0.5, which is exact and, unlike a weight of 0, preserves an infinity.
"""

import math
from functools import cached_property
from typing import NamedTuple

from gnnspec.compiler.backends.onnx.graph import (
    DOUBLE,
    FLOAT,
    INT,
    INT32,
    Tensor,
    emit_full,
    emit_multi_output_op,
    emit_op,
)
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.core import derived_sets

ELEMENTS_PER_TILE = 1 << 20
"""Approximate size of a tile's widest value. A larger group forms a tile of its own."""
_MIN_TILE_SLOTS, _MAX_TILE_SLOTS = 1024, 32768
_MIN_EXACT_SIZE, _MAX_EXACT_SIZE = 6.0, 256.0
_SIZE_CLASS_RATIO = 1.6
"""The ratio of the group sizes that share a tile. It is below 2, so no edge has three slots."""
_MAX_FLOAT32_SUM_LENGTH = 1024
"""A larger group is a hub: it forms a tile of its own, and is summed in blocks."""
_HUB_BLOCK_LENGTH = 256
_SORT_PARTITIONS = 4
"""Number of partitions for the edge sort, since `TopK` uses one thread per partition."""


class _TileColumns(NamedTuple):
    """One element per tile. Each of its groups has `block_count * block_length` slots."""

    group_start: Tensor
    group_stop: Tensor
    block_count: Tensor
    block_length: Tensor

    @property
    def group_count(self) -> Tensor:
        return self.group_stop - self.group_start

    @property
    def group_size(self) -> Tensor:
        return self.block_count * self.block_length


class TilePlan:
    leading_row_count = 1
    """The rows of zeros before the results of the tiles. Empty groups read them."""

    def __init__(self, index: Index, max_width: int, is_padded: bool) -> None:
        """Unless `is_padded`, the groups of each tile have equal sizes."""
        self._slot_limit = min(
            max(ELEMENTS_PER_TILE // max_width, _MIN_TILE_SLOTS), _MAX_TILE_SLOTS
        )
        self._xp, self._index, self._is_padded = index.xp, index, is_padded
        self.index_dtype = INT if index.xp.counts_in_floats else INT32
        """On CPU, int32 indices halve the memory traffic of sorting and slicing."""

    @cached_property
    def nonempty_groups(self) -> Tensor:
        """The non-empty groups in tile order, which is ascending size."""
        sizes = self._index.sizes
        by_size = self._xp.argsort(sizes)
        return by_size[self._xp.nonzero(sizes[by_size] >= 1)]

    @property
    def _sizes(self) -> Tensor:
        return self._index.sizes[self.nonempty_groups]

    @cached_property
    def _min_padded_size(self) -> Tensor:
        """The smallest group size that is padded. The threshold increases with the edge count."""
        limit = emit_op("Sqrt", self._index.positions.size().cast(FLOAT)) * (1 / 16)
        return emit_op("Clip", limit, _MIN_EXACT_SIZE, _MAX_EXACT_SIZE).cast(INT) + 1

    @cached_property
    def _columns(self) -> _TileColumns:
        xp, sizes = self._xp, self._sizes
        size_classes = sizes
        if self._is_padded:
            clamped_sizes = emit_op("Min", sizes, self._min_padded_size)
            excess = emit_op("Log", sizes.cast(FLOAT) / clamped_sizes.cast(FLOAT))
            size_classes = clamped_sizes + (excess * (1 / math.log(_SIZE_CLASS_RATIO))).cast(INT)
        run_starts = derived_sets.find_run_starts(xp, size_classes)
        run_stops = xp.concat(run_starts, sizes.size())[1:]
        max_sizes = sizes[run_stops - 1]
        is_small = (max_sizes < _MAX_FLOAT32_SUM_LENGTH + 1).cast(INT)
        groups_per_tile = emit_op("Max", emit_op("Div", self._slot_limit, max_sizes) * is_small, 1)
        run, tile_in_run = derived_sets.repeat_indices(
            xp, _divide_rounding_up(run_stops - run_starts, groups_per_tile)
        )
        group_start = run_starts[run] + tile_in_run * groups_per_tile[run]
        group_stop = emit_op("Min", group_start + groups_per_tile[run], run_stops[run])
        max_size = sizes[group_stop - 1]
        if not self._is_padded:
            return _TileColumns(group_start, group_stop, max_size * 0 + 1, max_size)
        is_hub = (max_size >= _MAX_FLOAT32_SUM_LENGTH + 1).cast(INT)
        block_count = max_size // _HUB_BLOCK_LENGTH * is_hub + 1
        block_length = _divide_rounding_up(max_size, block_count)
        return _TileColumns(group_start, group_stop, block_count, block_length)

    @cached_property
    def _slot_counts(self) -> Tensor:
        """The number of slots of each non-empty group."""
        columns = self._columns
        return columns.group_size[derived_sets.repeat_indices(self._xp, columns.group_count)[0]]

    @cached_property
    def _slot_offsets(self) -> Tensor:
        """The first slot of each non-empty group, followed by the total slot count."""
        return self._xp.cumsum(emit_op("Concat", [0], self._slot_counts, axis=0))

    @cached_property
    def _sorted_edges(self) -> tuple[Tensor, Tensor]:
        """Edge indices and their slots. The sort is stable within each group.

        Up to `_SORT_PARTITIONS` sentinel edges have indices and slots after all others.
        """
        xp, positions, group_count = self._xp, self._index.positions, self._index.group_count
        count, groups = positions.size(), xp.concat(self.nonempty_groups, group_count)
        starts = emit_op(
            "ScatterElements", emit_full(0, group_count + 1), groups, self._slot_offsets
        )
        if self._index.has_known_order:
            order, sizes = self._index.order, self._index.sizes
            displacements = starts[:-1] - emit_op("CumSum", sizes, 0, exclusive=1)
            return order, xp.arange(count) + displacements[positions[order]]
        # Pad with a sentinel group so that the partitions are equal in length and non-empty.
        length = count // _SORT_PARTITIONS + 1
        padding = emit_op("Expand", group_count, length * _SORT_PARTITIONS - count)
        keys = xp.concat(positions, padding).reshape(_SORT_PARTITIONS, length)
        keys = keys.cast(self.index_dtype)
        keys, local_order = emit_multi_output_op(
            "TopK", [keys, length], [keys.dtype, INT], largest=0, axis=1
        )
        partition = [[k] for k in range(_SORT_PARTITIONS)]

        # Each partition now has one run per group. Prefix sums compute each run's displacement.
        runs = (keys.cast(INT) + (group_count + 1) * partition).reshape(-1)
        lengths = xp.bincount(runs, (group_count + 1) * _SORT_PARTITIONS)
        run_offsets = emit_op("CumSum", lengths, 0, exclusive=1).reshape(_SORT_PARTITIONS, -1)
        partition_offsets = emit_op("CumSum", lengths.reshape(_SORT_PARTITIONS, -1), 0, exclusive=1)
        displacements = (starts + partition_offsets - run_offsets).reshape(-1)
        edges = (local_order + length * partition).reshape(-1)
        return edges, xp.arange(runs.size()) + displacements[runs]

    @cached_property
    def _repeated_slots(self) -> tuple[Tensor, Tensor]:
        """The padding slots, and the slots whose edges they repeat."""
        group, offset = derived_sets.repeat_indices(self._xp, self._slot_counts - self._sizes)
        original_slots = self._slot_offsets[group] + offset
        return original_slots + self._sizes[group], original_slots

    @cached_property
    def slot_edges(self) -> Tensor:
        """The edge index of each slot."""
        edges, slots = self._sorted_edges
        zeros = emit_full(0, self._slot_offsets[-1:] + _SORT_PARTITIONS)
        edges = emit_op("ScatterElements", zeros, slots, edges)[: self._slot_offsets[-1:]]
        if not self._is_padded:
            return edges
        padding_slots, original_slots = self._repeated_slots
        return emit_op("ScatterElements", edges, padding_slots, edges[original_slots])

    @cached_property
    def slot_weights(self) -> Tensor:
        """The weight of each slot in a sum."""
        slots = self._xp.concat(*self._repeated_slots)
        ones = emit_full(1.0, self._slot_offsets[-1:])
        return emit_op("ScatterElements", ones, slots, emit_full(0.5, slots.size()))

    def restore_order(self, results: Tensor, on_edges: bool) -> Tensor:
        """Reorder the concatenated `results` of the tiles by edge, or else by group."""
        xp, index, groups = self._xp, self._index, self.nonempty_groups
        if on_edges:
            return results.gather_rows(
                xp.scatter(*self._sorted_edges)[: index.positions.size()] + 1
            )
        rows = xp.arange(groups.size()) + 1
        return results.gather_rows(emit_op("ScatterElements", index.sizes * 0, groups, rows))

    @property
    def tile_count(self) -> Tensor:
        return self._columns.group_start.size()

    @cached_property
    def table(self) -> Tensor:
        """One row per tile: its groups, slots and shape, and the shapes that its sums use."""
        tiles = self._columns
        total_block_count, one = tiles.group_count * tiles.block_count, tiles.block_count * 0 + 1
        columns = (
            *(tiles.group_start, tiles.group_stop),
            *(self._slot_offsets[tiles.group_start], self._slot_offsets[tiles.group_stop]),
            *(tiles.group_count, tiles.group_size),
            *(total_block_count, one, tiles.block_length),
            *(total_block_count, tiles.block_length, -one),
            *(one, tiles.block_count),
            *(tiles.block_count, -one),
        )
        return emit_op("Transpose", emit_op("Concat", *columns, axis=0).reshape(len(columns), -1))

    @cached_property
    def exact_tile_count(self) -> Tensor:
        """The number of leading tiles, which have no padding and no hub."""
        return self._xp.sum((self._columns.group_size < self._min_padded_size).cast(INT))

    def get_tile(self, tile_index: Tensor) -> "Tile":
        return Tile(self, self.table.gather_rows(tile_index))


def _divide_rounding_up(x: Tensor, divisor: Tensor) -> Tensor:
    return (x + divisor - 1) // divisor


class Tile:
    def __init__(self, plan: TilePlan, table_row: Tensor) -> None:
        self._plan, sizes = plan, [1, 1, 1, 1, 2, 3, 3, 2, 2]
        fields = emit_multi_output_op("Split", [table_row, sizes], [INT] * len(sizes))
        self._group_start, self._group_stop, self._slot_start, self._slot_stop = fields[:4]
        self.shape, *self._block_shapes = fields[4:]
        """`shape` is `[group_count, group_size]`."""

    def load_groups(self, x: Tensor, axis: int) -> Tensor:
        """The rows of `x` at the tile's groups, with a dimension of size 1 inserted at `axis`."""
        groups = self._plan.nonempty_groups.unsqueeze(axis)
        return x.gather_rows(
            emit_op("Slice", groups, self._group_start, self._group_stop, [1 - axis])
        )

    def get_edge_indices(self, positions: Tensor | None = None) -> Tensor:
        """`positions` at the tile's edges (default: the edge indices), shaped `[groups, size]`."""
        edges = self._plan.slot_edges
        indices = (edges if positions is None else positions[edges]).cast(self._plan.index_dtype)
        return emit_op("Reshape", indices[self._slot_start : self._slot_stop], self.shape)

    def sum_padded_groups(self, x: Tensor, scale: Tensor | None) -> Tensor:
        """Sum each group of `x * scale`, where `scale` has one element per slot.

        Each block is summed in float32. Only a hub has several, which are added in float64.
        """
        weights_shape, blocks_shape, ones_shape, totals_shape = self._block_shapes
        weights = self._plan.slot_weights[self._slot_start : self._slot_stop]
        weights = emit_op("Reshape", weights, weights_shape)
        weights = weights * emit_op("Reshape", scale, weights_shape) if scale else weights
        totals = emit_op("Reshape", weights @ emit_op("Reshape", x, blocks_shape), totals_shape)
        ones = emit_op("Expand", 1.0, ones_shape).cast(DOUBLE)
        return (ones @ totals.cast(DOUBLE)).cast(FLOAT)
