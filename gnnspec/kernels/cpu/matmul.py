"""Register-blocked matrix products on a tile, as routines that all kernels share.

Strides are in bytes. The products are compute-bound, so their inner loop also prefetches the next
tile's rows, `prefetch_step` bytes in each iteration.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from gnnspec.kernels.cpu.elementwise import FloatVector, declare_function
from gnnspec.kernels.cpu.frame import Frame
from gnnspec.kernels.cpu.integers import (
    I32,
    Integer,
    Variable,
    allocate_stack,
    iterate_range,
    load_int64,
    make_integer,
    select_integer,
    select_smaller,
    store_int64,
)
from gnnspec.kernels.cpu.target import BLOCK_ROWS, LANES, PANEL_COLUMNS, PANEL_VECTORS
from gnnspec.kernels.cpu.vectors import (
    broadcast_bits,
    call_void_intrinsic,
    load_vector,
    prefetch,
    shuffle_vectors,
    splat_vector,
    store_vector,
)

_PANEL_ROW_BYTES = 4 * PANEL_COLUMNS
_MAX_NARROW_BLOCK_ROWS = 8
"""Enough independent accumulators of one vector to hide the latency of a multiply-add."""
_CHUNK_ROWS = 144
"""A product visits every panel for this many rows of the tile, which stay in the L2 cache."""


def pack_weight(
    packed: Integer,
    source: Integer,
    inner_stride: Integer,
    column_stride: Integer,
    inner: Integer,
    width: Integer,
) -> None:
    """Copies an `[inner, width]` matrix into panels. One of its two strides is 4."""
    builder = packed.builder
    zero = make_integer(builder, 0)
    for first in iterate_range(zero, width, LANES):
        panel_start = first & -PANEL_COLUMNS
        target = packed + (panel_start * inner + first - panel_start) * 4
        with builder.if_else(column_stride.compare("==", 4)) as (contiguous, transposed):
            with contiguous:
                _copy_columns(target, source + first * 4, inner_stride, inner, width - first)
            with transposed:
                columns = [
                    source + select_smaller(first + lane, width - 1) * column_stride
                    for lane in range(LANES)
                ]
                for k in iterate_range(zero, inner):
                    elements = [column + k * inner_stride for column in columns]
                    store_vector(target + k * _PANEL_ROW_BYTES, _gather_vector(elements))


def _gather_vector(addresses: list[Integer]) -> FloatVector:
    builder = addresses[0].builder
    vector = splat_vector(builder, "0", len(addresses)).value
    for lane, address in enumerate(addresses):
        element = builder.load(address.to_pointer(vector.type.element))
        vector = builder.insert_element(vector, element, I32(lane))
    return FloatVector(builder, vector)


def _copy_columns(
    target: Integer, source: Integer, stride: Integer, row_count: Integer, column_count: Integer
) -> None:
    """Copies at most one vector of each row into a panel."""
    mask = _make_mask(column_count)
    for row in iterate_range(make_integer(target.builder, 0), row_count):
        store_vector(target + row * _PANEL_ROW_BYTES, _load_masked(source + row * stride, mask))


def multiply_by_weight(
    frame: Integer,
    prefetch_step: Integer,
    first: Integer,
    count: Integer,
    matrix_rows: Integer,
    c: Integer,
    a: Integer,
    a_stride: Integer,
    packed: Integer,
    inner: Integer,
    width: Integer,
) -> None:
    """`C = A B` for `count` rows from `first`, each of which is `matrix_rows` rows of A and C."""
    zero, stop = make_integer(c.builder, 0), (first + count) * matrix_rows
    for top in iterate_range(first * matrix_rows, stop, _CHUNK_ROWS):
        for column in iterate_range(zero, width, PANEL_COLUMNS):
            _multiply_panel(
                Frame(frame),
                prefetch_step,
                c=(c + (top * width + column) * 4, width * 4),
                a=(a + top * a_stride, a_stride, zero + 4),
                panel=packed + column * inner * 4,
                shape=(select_smaller(stop - top, _CHUNK_ROWS), inner, width - column),
                accumulates=False,
            )


def accumulate_outer_products(
    frame: Integer,
    prefetch_step: Integer,
    first: Integer,
    count: Integer,
    matrix_rows: Integer,
    c: Integer,
    a: Integer,
    a_stride: Integer,
    b: Integer,
    b_stride: Integer,
    height: Integer,
    width: Integer,
) -> None:
    """`C += A.T B`, over the same rows of A and B as in `multiply_by_weight`."""
    zero, stop = make_integer(c.builder, 0), (first + count) * matrix_rows
    panel = allocate_stack(c.builder, _CHUNK_ROWS * _PANEL_ROW_BYTES)
    for top in iterate_range(first * matrix_rows, stop, _CHUNK_ROWS):
        inner = select_smaller(stop - top, _CHUNK_ROWS)
        for column in iterate_range(zero, width, PANEL_COLUMNS):
            source, column_count = b + top * b_stride + column * 4, width - column
            for lane in iterate_range(zero, select_smaller(column_count, PANEL_COLUMNS), LANES):
                offset = lane * 4
                _copy_columns(panel + offset, source + offset, b_stride, inner, column_count - lane)
            _multiply_panel(
                Frame(frame),
                prefetch_step,
                c=(c + column * 4, width * 4),
                a=(a + top * a_stride, zero + 4, a_stride),
                panel=panel,
                shape=(height, inner, column_count),
                accumulates=True,
            )


def _multiply_panel(
    frame: Frame,
    prefetch_step: Integer,
    c: tuple[Integer, Integer],
    a: tuple[Integer, Integer, Integer],
    panel: Integer,
    shape: tuple[Integer, Integer, Integer],
    accumulates: bool,
) -> None:
    """`c` and `a` are an address and its strides. `shape` is `(rows, inner, columns)`."""
    builder, (row_count, inner, column_count) = panel.builder, shape
    column_count = select_smaller(column_count, PANEL_COLUMNS)
    for vector_count in range(1, PANEL_VECTORS + 1):
        height = _MAX_NARROW_BLOCK_ROWS if vector_count == 1 else BLOCK_ROWS
        with builder.if_then(((column_count + (LANES - 1)) // LANES).compare("==", vector_count)):
            for top in iterate_range(make_integer(builder, 0), row_count, height):
                # A partial block repeats its last row, which stores the same result.
                rows = [select_smaller(top + offset, row_count - 1) for offset in range(height)]
                sums = _multiply_block(
                    [a[0] + row * a[1] for row in rows],
                    a[2],
                    panel,
                    inner,
                    vector_count,
                    _advance_stream(frame, prefetch_step, inner),
                )
                _store_block([c[0] + row * c[1] for row in rows], sums, column_count, accumulates)


def _advance_stream(frame: Frame, step: Integer, count: Integer) -> tuple[Integer, Integer]:
    """The address and step of the next `count` prefetches. After the last stream, the step is 0."""
    position = frame["stream_position"]
    stream = frame.get_address("stream0_start") + position * 16
    start, end = load_int64(stream, 0), load_int64(stream, 1)
    remaining_count = frame["stream_count"] - position
    step = select_integer(remaining_count, step, remaining_count)
    store_int64(stream, 0, next_start := start + step * count)
    with step.builder.if_then(next_start.compare(">", end)):
        frame["stream_position"] = position + 1
    return start, step


def _multiply_block(
    rows: list[Integer],
    inner_stride: Integer,
    panel: Integer,
    inner_size: Integer,
    vector_count: int,
    stream: tuple[Integer, Integer],
) -> list[list[FloatVector]]:
    builder = panel.builder
    sums = [
        [Variable(splat_vector(builder, "0", LANES)) for _ in range(vector_count)] for _ in rows
    ]
    for k in iterate_range(make_integer(builder, 0), inner_size):
        prefetch(stream[0] + k * stream[1], 1, level=2)
        right = [
            load_vector(panel + k * _PANEL_ROW_BYTES + 4 * LANES * vector, LANES)
            for vector in range(vector_count)
        ]
        offset = k * inner_stride
        for row, totals in zip(rows, sums, strict=True):
            left = shuffle_vectors(load_vector(row + offset, 1), [0] * LANES)
            for factor, total in zip(right, totals, strict=True):
                total.store(left.call_intrinsic("fmuladd", factor, total.load()))
    return [[total.load() for total in totals] for totals in sums]


def _store_block(
    rows: list[Integer], sums: list[list[FloatVector]], column_count: Integer, accumulates: bool
) -> None:
    def store_vectors(
        vectors: range,
        load_result: Callable[[Integer], FloatVector] = lambda address: load_vector(address, LANES),
        store_result: Callable[[Integer, FloatVector], None] = store_vector,
    ) -> None:
        for vector in vectors:
            # All loads precede the stores, since rows may repeat.
            addresses = [row + 4 * LANES * vector for row in rows]
            values = [
                totals[vector] + load_result(address) if accumulates else totals[vector]
                for address, totals in zip(addresses, sums, strict=True)
            ]
            for address, value in zip(addresses, values, strict=True):
                store_result(address, value)

    last = len(sums[0]) - 1
    store_vectors(range(last))
    remainder = column_count - last * LANES
    # A masked store is many times slower than a plain one on some CPUs.
    with remainder.builder.if_else(remainder.compare("==", LANES)) as (full, masked):
        with full:
            store_vectors(range(last, last + 1))
        with masked:
            mask = _make_mask(remainder)
            store_vectors(
                range(last, last + 1),
                partial(_load_masked, mask=mask),
                partial(_store_masked, mask=mask),
            )


def _make_mask(lane_count: Integer) -> Any:
    bounds = broadcast_bits(lane_count, LANES).to_bits()
    return lane_count.builder.icmp_signed("<", ir.Constant(bounds.type, list(range(LANES))), bounds)


def _load_masked(address: Integer, mask: Any) -> FloatVector:
    builder, zeros = address.builder, splat_vector(address.builder, "0", LANES).value
    operands = [address.to_pointer(zeros.type), I32(4), mask, zeros]
    function = declare_function(builder, f"llvm.masked.load.v{LANES}f32.p0", zeros.type, operands)
    return FloatVector(builder, builder.call(function, operands))


def _store_masked(address: Integer, x: FloatVector, mask: Any) -> None:
    operands = [x.value, address.to_pointer(x.value.type), I32(4), mask]
    call_void_intrinsic(address.builder, f"llvm.masked.store.v{LANES}f32.p0", operands)
