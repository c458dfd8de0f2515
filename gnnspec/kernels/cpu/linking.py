"""Resolves a kernel's steps to machine code and frame indices, and runs them in the driver."""

from array import array
from typing import NamedTuple

from gnnspec.kernels.cpu import cache, threads
from gnnspec.kernels.cpu.frame import HEADER, LOCALS, Operand
from gnnspec.kernels.cpu.memory import get_scratch_memory
from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES

_MIN_PARALLEL_MERGE_BYTES = 96 << 10
_NEXT_PARTITION, _ROW_COUNT, _PARTITION_PROGRAM = map(
    HEADER.index, ("next_partition", "row_count", "partition_program")
)


class Step(NamedTuple):
    function: str
    """The name of a shared routine, or the source of a loop nest."""
    operands: list[Operand]
    result: str = "unused"


class LinkedKernel:
    """`fields` names a call's arguments. Each partition runs `setup_steps`, then `tile_steps` on
    each of its tiles. `accumulators` maps a partition's copy of a result to the result's field."""

    def __init__(
        self,
        fields: list[str],
        accumulators: dict[str, str],
        setup_steps: list[Step],
        tile_steps: list[Step],
    ) -> None:
        clear_steps = [
            Step("clear_accumulator", ["frame", result, f"{result}_size"], copy)
            for copy, result in accumulators.items()
        ]
        merge_steps = [Step("merge_accumulator", step.operands) for step in clear_steps]
        all_steps = [*clear_steps, *setup_steps, *tile_steps]
        names = dict.fromkeys((*LOCALS, *HEADER, *fields, *(step.result for step in all_steps)))
        indices = {name: index for index, name in enumerate(names)}
        self._programs = [
            _encode_program(steps, indices)
            for steps in (clear_steps + setup_steps, tile_steps, merge_steps)
        ]
        setup, tile, self._merge_program = (x.buffer_info()[0] for x in self._programs)
        operands_offset = 8 * len(names)
        frame_bytes = _align_size(operands_offset + 8 * max(len(x.operands) for x in all_steps))
        self._header = len(HEADER) + len(fields), frame_bytes, operands_offset, setup, tile
        self._fixed_bytes = frame_bytes + CACHE_LINE_BYTES * len(all_steps)
        self._driver = cache.load_routine("run_partitions")

    def run(
        self,
        partition_count: int,
        tiling: tuple[int, int, int, int, int, int],
        buffer_bytes: int,
        accumulator_bytes: int,
        arguments: list[int],
    ) -> None:
        """`tiling` is the fields of `HEADER` from `row_count` to `edge_bytes`. The sizes are those
        that one partition reserves."""
        scratch_size = _align_size(self._fixed_bytes + buffer_bytes + accumulator_bytes)
        scratch, _scratch_owner = get_scratch_memory(partition_count * scratch_size)
        table = array(
            "q", [0, partition_count, *tiling, scratch, scratch_size, *self._header, *arguments]
        )
        address = table.buffer_info()[0]
        threads.run_parallel(self._driver, address, partition_count)
        if accumulator_bytes and partition_count > 1:
            # A second run with no rows, in which each partition sums its slice of the copies.
            table[_NEXT_PARTITION] = table[_ROW_COUNT] = 0
            table[_PARTITION_PROGRAM] = self._merge_program
            is_large = accumulator_bytes > _MIN_PARALLEL_MERGE_BYTES
            threads.run_parallel(self._driver, address, partition_count if is_large else 1)


def _align_size(byte_count: int) -> int:
    return (byte_count + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES


def _encode_program(steps: list[Step], indices: dict[str, int]) -> "array[int]":
    program = array("q", [len(steps)])
    for function, operands, result in steps:
        load = cache.load_routine if function.isidentifier() else cache.load_loop_nest
        program.extend((load(function), indices[result], len(operands)))
        for x in operands:
            program.extend((indices[x], 0) if isinstance(x, str) else (indices["zero"], x))
    return program
