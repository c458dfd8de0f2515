"""Row blocks: tiles of consecutive rows, for regions that need no sort.

Such a region reduces nothing, or reduces the two edges of each pair of opposite edges.
"""

from gnnspec.compiler.backends.onnx.graph import Tensor, emit_op

ELEMENTS_PER_BLOCK = 1 << 17
_MIN_BLOCK_ROWS = 256


class BlockPlan:
    leading_row_count = 0

    def __init__(self, row_count: Tensor, max_width: int, pair_edges: Tensor | None) -> None:
        """`pair_edges` has the two edges of each row, if the rows are pairs."""
        self._pair_edges = pair_edges
        self._block_rows = max(ELEMENTS_PER_BLOCK // max_width, _MIN_BLOCK_ROWS)
        self.tile_count = (row_count + (self._block_rows - 1)) // self._block_rows

    def get_tile(self, tile_index: Tensor) -> "Block":
        start = tile_index * [self._block_rows]
        return Block(self._pair_edges, start, start + self._block_rows)

    def restore_order(self, results: Tensor, on_edges: bool) -> Tensor:
        if not on_edges:
            return results
        assert self._pair_edges is not None
        edges = self._pair_edges.reshape(-1)
        slots = emit_op("Range", 0, edges.size().squeeze(0), 1)
        return results.gather_rows(emit_op("ScatterElements", slots, edges, slots))


class Block:
    def __init__(self, pair_edges: Tensor | None, start: Tensor, stop: Tensor) -> None:
        self._pair_edges, self._rows = pair_edges, slice(start, stop)

    @property
    def shape(self) -> Tensor:
        return emit_op("Shape", self.get_edge_indices())

    def load_groups(self, x: Tensor, axis: int) -> Tensor:
        return x[self._rows].unsqueeze(axis)

    def get_edge_indices(self, positions: Tensor | None = None) -> Tensor:
        edges = self._pair_edges
        assert edges is not None
        if positions is not None:
            edges = positions[edges.reshape(-1)].reshape(-1, 2)
        return edges[self._rows]
