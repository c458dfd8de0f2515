"""The memory layout that a kernel's steps, the driver and the launcher share.

A call passes a table of int64 fields. Each partition has a frame: `LOCALS`, a copy of the table,
and the results of its steps. A program is a step count followed by the steps. A step is a function
address, the frame index for its result, an operand count, and a frame index and an addend for each
operand.
"""

from gnnspec.kernels.cpu.integers import Integer, load_int64, store_int64

Operand = str | int
"""The name of a frame field, or a literal."""

ENTRY_POINT = "run"
"""The one symbol that each compiled routine or loop nest defines."""
MAX_PREFETCH_STREAMS = 16
LOCALS = (
    *("zero", "unused", "frame", "partition", "cursor"),
    *("first_row", "last_row", "tile_rows", "first_edge", "tile_edges"),
    *("stream_count", "stream_position"),
    # The next address and the end address of each prefetch stream, and of an empty one after them.
    *(f"stream{k}_{bound}" for k in range(MAX_PREFETCH_STREAMS + 1) for bound in ("start", "end")),
)
HEADER = (
    *("next_partition", "partition_count"),
    *("row_count", "edge_count", "offsets", "tile_bytes", "row_bytes", "edge_bytes"),
    *("scratch", "scratch_size"),
    *("field_count", "frame_bytes", "operands_offset", "partition_program", "tile_program"),
)
"""The first fields of the table."""


class Frame:
    """Emits loads and stores of a frame's fields, by name."""

    def __init__(self, address: Integer) -> None:
        self.address = address

    def get_address(self, name: str) -> Integer:
        return self.address + 8 * (*LOCALS, *HEADER).index(name)

    def __getitem__(self, name: str) -> Integer:
        return load_int64(self.get_address(name), 0)

    def __setitem__(self, name: str, number: Integer | int) -> None:
        store_int64(self.get_address(name), 0, number)
