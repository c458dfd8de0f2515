"""Grid layout of a dataflow graph: one column per set, with rows in execution order.

A box with a source in another column occupies an exclusive row, so that no arrow crosses a box.
"""

from collections.abc import Sequence
from itertools import count, groupby
from typing import NamedTuple

from gnnspec.compiler.backends.svg.dataflow import Box
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.outline import Loop


class Frame(NamedTuple):
    loop: Loop
    first_row: int
    last_row: int


class Grid:
    def __init__(self, boxes: Sequence[Box]) -> None:
        self.column_sets = _order_columns(boxes)
        self.column = {box: self.column_sets.index(box.root_set) for box in boxes}
        self.row: dict[Box, int] = {}
        self.frames: list[Frame] = []
        self.below: dict[Box, Box] = {}
        """The next box in the same column."""
        self._assign_rows(boxes)
        self.readers: dict[Box, list[Box]] = {box: [] for box in boxes}
        for box in boxes:
            for source in box.sources:
                self.readers[source].append(box)
        self.track: dict[Box, int] = {}
        """Routing track, left of the column, of each box whose arrows bypass the box below."""
        self._assign_tracks(boxes)

    def needs_track(self, source: Box, reader: Box) -> bool:
        """Return whether the arrow is a back edge or is blocked by another box in its column."""
        if self.row[reader] <= self.row[source]:
            return True
        blocker = self.below.get(source, reader)
        return blocker is not reader and self.row[blocker] <= self.row[reader]

    def _assign_rows(self, boxes: Sequence[Box]) -> None:
        reserved_rows: set[int] = set()
        last_in_column: dict[int, Box] = {}
        height = 0
        for loop, group in groupby(boxes, lambda box: box.loop):
            top = height
            for box in group:
                column = self.column[box]
                predecessors = [*box.sources, last_in_column.get(column, box)]
                row = max(
                    [top, *(self.row[other] + 1 for other in predecessors if other in self.row)]
                )
                if any(self.column[source] != column for source in box.sources):
                    reserved_rows.add(row := height)
                else:
                    row = next(
                        candidate_row
                        for candidate_row in count(row)
                        if candidate_row not in reserved_rows
                    )
                if column in last_in_column:
                    self.below[last_in_column[column]] = box
                self.row[box], last_in_column[column], height = row, box, max(height, row + 1)
            if loop:
                self.frames.append(Frame(loop, top, height - 1))

    def _assign_tracks(self, boxes: Sequence[Box]) -> None:
        """Assign the innermost track to the interval that ends first, to reduce line crossings."""
        intervals = {
            box: (
                min(self.row[box], *(row - 1 for row in reader_rows)),
                max(self.row[box] + 1, *reader_rows),
            )
            for box in boxes
            if (
                reader_rows := [
                    self.row[reader_box]
                    for reader_box in self.readers[box]
                    if self.needs_track(box, reader_box)
                ]
            )
        }
        busy_until: dict[tuple[int, int], int] = {}
        for box in sorted(intervals, key=lambda box: intervals[box][1]):
            (start, end), column = intervals[box], self.column[box]
            track = next(
                candidate_track
                for candidate_track in count(1)
                if busy_until.get((column, candidate_track), start) <= start
            )
            self.track[box], busy_until[column, track] = track, end


def _order_columns(boxes: Sequence[Box]) -> list[Node]:
    """Return the column order: each node set, then its incident edge sets, and `global` last."""
    used_sets = dict.fromkeys(box.root_set for box in boxes)
    ordered_sets: list[Node] = []
    for nodes in (root_set for root_set in used_sets if root_set.op == "nodes"):
        edges = [root_set for root_set in used_sets if nodes in root_set.type.endpoints]
        # Homogeneous edge sets precede their node set, so the node set is adjacent to `global`.
        homogeneous = [root_set for root_set in edges if set(root_set.type.endpoints) == {nodes}]
        ordered_sets += [*homogeneous, nodes, *edges]
    return sorted(
        dict.fromkeys([*ordered_sets, *used_sets]), key=lambda root_set: root_set.op == "global"
    )
