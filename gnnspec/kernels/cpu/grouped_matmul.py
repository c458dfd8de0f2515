"""The routines of `grouped`, which each process one tile.

A row of `left` is `[batch, m, k]`. `order` sorts the rows by group. For each position in that
order, `left_rows` has the row of `left`, and `right_rows` that of `right` or of the result.
"""

from collections.abc import Iterator

from llvmlite import ir

from gnnspec.kernels.cpu import matmul
from gnnspec.kernels.cpu.driver import reserve_bytes
from gnnspec.kernels.cpu.frame import Frame
from gnnspec.kernels.cpu.integers import (
    Integer,
    iterate_range,
    load_int32,
    load_int64,
    make_integer,
    select_integer,
    select_larger,
    select_smaller,
)
from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES, LANES, PREFETCH_DISTANCE
from gnnspec.kernels.cpu.vectors import load_vector, prefetch, store_vector


class _Run:
    """One head of the rows of one group that are in the tile."""

    def __init__(
        self, frame: Frame, group: Integer, offsets: Integer, head: Integer, batch: Integer
    ) -> None:
        self._frame, self._head, self._batch = frame, head, batch
        self._start = select_larger(load_int64(offsets, group), frame["first_row"])
        self.count = select_smaller(load_int64(offsets, group + 1), frame["last_row"]) - self._start
        self.matrix_number = group * batch + head

    def iterate_rows(
        self, tensor: Integer, rows: Integer, size: Integer
    ) -> Iterator[tuple[Integer, Integer]]:
        """Yields the address of each row of `size` bytes in `tensor`, and its index in the run."""
        zero = make_integer(tensor.builder, 0)

        def locate_row(position: Integer) -> Integer:
            return tensor + (load_int32(rows, position) * self._batch + self._head) * size

        for row in iterate_range(zero, self.count):
            later = self._start + row + PREFETCH_DISTANCE
            later_row = locate_row(select_smaller(later, self._frame["row_count"] - 1))
            for offset in iterate_range(zero, size, CACHE_LINE_BYTES):
                prefetch(later_row + offset, 1)
            yield locate_row(self._start + row), row

    def gather_rows(self, tensor: Integer, rows: Integer, size: Integer, tile: Integer) -> None:
        for source, row in self.iterate_rows(tensor, rows, size):
            _copy_floats(tile + row * size, source, size // 4)


def _iterate_vectors(count: Integer) -> Iterator[tuple[Integer, int]]:
    """Yields the first element and the lane count of full vectors, then of single elements."""
    vector_end = count & -LANES
    for first in iterate_range(make_integer(count.builder, 0), vector_end, LANES):
        yield first, LANES
    for first in iterate_range(vector_end, count):
        yield first, 1


def _copy_floats(target: Integer, source: Integer, count: Integer) -> None:
    for first, lanes in _iterate_vectors(count):
        store_vector(target + first * 4, load_vector(source + first * 4, lanes))


def _accumulate_in_float64(target: Integer, source: Integer, count: Integer) -> None:
    """Adds `source` to the float64 `target`. Float32 loses accuracy at high-degree nodes."""
    builder = target.builder
    for first, lanes in _iterate_vectors(count):
        vector_type = ir.VectorType(ir.DoubleType(), lanes)
        pointer = (target + first * 8).to_pointer(vector_type)
        terms = builder.fpext(load_vector(source + first * 4, lanes).value, vector_type)
        builder.store(builder.fadd(builder.load(pointer, align=8), terms), pointer, align=8)


def _iterate_runs(
    frame: Frame, order: Integer, groups: Integer, offsets: Integer, batch: Integer
) -> Iterator[_Run]:
    zero = make_integer(order.builder, 0)
    first, last = (
        load_int64(groups, load_int64(order, position))
        for position in (frame["first_row"], frame["last_row"] - 1)
    )
    for group in iterate_range(first, last + 1):
        size = load_int64(offsets, group + 1) - load_int64(offsets, group)
        for head in iterate_range(zero, select_integer(size, batch, zero)):
            yield _Run(frame, group, offsets, head, batch)


def multiply_groups(
    frame: Integer,
    result: Integer,
    left: Integer,
    matrices: Integer,
    order: Integer,
    left_rows: Integer,
    right_rows: Integer,
    groups: Integer,
    offsets: Integer,
    batch: Integer,
    m: Integer,
    k: Integer,
    n: Integer,
    partial_sum_bytes: Integer,
) -> None:
    """If `partial_sum_bytes` is not 0, each partition adds its rows to its own float64 result."""
    zero, fields = make_integer(frame.builder, 0), Frame(frame)
    a, c = (reserve_bytes(frame, fields["tile_rows"] * m * size * 4) for size in (k, n))
    packed = fields["cursor"]
    for run in _iterate_runs(fields, order, groups, offsets, batch):
        run.gather_rows(left, left_rows, m * k * 4, a)
        matmul.pack_weight(packed, matrices + run.matrix_number * k * n * 4, n * 4, zero + 4, k, n)
        matmul.multiply_by_weight(frame, zero, zero, run.count, m, c, a, k * 4, packed, k, n)
        with frame.builder.if_else(partial_sum_bytes.compare("!=", 0)) as (summed, stored):
            with summed:
                partial_sums = result + fields["partition"] * partial_sum_bytes
                for target, row in run.iterate_rows(partial_sums, right_rows, m * n * 8):
                    _accumulate_in_float64(target, c + row * m * n * 4, m * n)
            with stored:
                for target, row in run.iterate_rows(result, right_rows, m * n * 4):
                    _copy_floats(target, c + row * m * n * 4, m * n)


def accumulate_group_products(
    frame: Integer,
    result: Integer,
    left: Integer,
    right: Integer,
    order: Integer,
    left_rows: Integer,
    right_rows: Integer,
    groups: Integer,
    offsets: Integer,
    batch: Integer,
    m: Integer,
    k: Integer,
    n: Integer,
) -> None:
    zero, fields = make_integer(frame.builder, 0), Frame(frame)
    a, b = (reserve_bytes(frame, fields["tile_rows"] * m * size * 4) for size in (k, n))
    for run in _iterate_runs(fields, order, groups, offsets, batch):
        run.gather_rows(left, left_rows, m * k * 4, a)
        run.gather_rows(right, right_rows, m * n * 4, b)
        c = result + run.matrix_number * k * n * 4
        matmul.accumulate_outer_products(
            frame, zero, zero, run.count, m, c, a, k * 4, b, n * 4, k, n
        )
