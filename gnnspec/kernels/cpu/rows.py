"""A feature row, or a strip of one, held in vector registers. Loop nests call these functions.

LLVM's loop vectorizer is unreliable once heads, slices or `exp` are involved. Every width is known
at compile time, so these functions emit vector instructions directly.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from gnnspec.kernels import dropout
from gnnspec.kernels.cpu.elementwise import F32, LOWERINGS, FloatVector
from gnnspec.kernels.cpu.integers import (
    Integer,
    Variable,
    allocate_stack,
    iterate_range,
    make_integer,
    select_smaller,
)
from gnnspec.kernels.cpu.target import LANES, MIN_STRIP_MINED_SIZE
from gnnspec.kernels.cpu.vectors import (
    broadcast_bits,
    load_vector,
    resize_vector,
    shuffle_vectors,
    splat_vector,
    store_vector,
)

_IDENTITIES = {"add": "0", "maximum": "-inf", "minimum": "inf"}
_SUM_BLOCK_LENGTH = 256
"""A float32 sum of this many terms has a relative error below 4e-6."""


@dataclass(frozen=True)
class Row:
    """The last vector is padded to a power of two with arbitrary lanes. LLVM would split a vector
    of any other size into scalars between basic blocks."""

    vectors: list[FloatVector]
    width: int

    @property
    def builder(self) -> Any:
        return self.vectors[0].builder


@cache
def _list_vectors(width: int) -> list[tuple[int, int, int]]:
    """For each vector of a row: its first column, its column count, and its padded size."""
    counts = ((start, min(LANES, width - start)) for start in range(0, width, LANES))
    return [(start, count, 1 << (count - 1).bit_length()) for start, count in counts]


def _make_row(width: int, make_vector: Callable[[int, int, int], FloatVector]) -> Row:
    return Row([make_vector(*layout) for layout in _list_vectors(width)], width)


def apply_elementwise(op: str, *operands: Row) -> Row:
    vectors = zip(*(x.vectors for x in operands), strict=True)
    return Row([LOWERINGS[op](*arguments) for arguments in vectors], operands[0].width)


class RowVariable:
    def __init__(self, initial_value: Row) -> None:
        self._variables = [Variable(vector) for vector in initial_value.vectors]
        self._width = initial_value.width

    def load(self) -> Row:
        return Row([variable.load() for variable in self._variables], self._width)

    def store(self, x: Row) -> None:
        for variable, vector in zip(self._variables, x.vectors, strict=True):
            variable.store(vector)


SegmentSum = tuple[Integer, int, RowVariable | None]
"""The address and width of a row's sum, and the variable that holds it if it is in registers."""


def iterate_strips(
    builder: Any, column_count: int, vector_count: int = 1
) -> Iterator[tuple[Integer, int]]:
    """A loop over strips of `vector_count` vectors, then the remainder. It yields each strip's
    offset in bytes and its lane count, so Python executes the `for` body up to twice."""
    lanes = vector_count * LANES
    full_count = column_count // lanes * lanes
    if full_count:
        for offset in iterate_range(make_integer(builder, 0), 4 * full_count, 4 * lanes):
            yield offset, lanes
    if full_count < column_count:
        yield make_integer(builder, 4 * full_count), column_count - full_count


def iterate_segment(start: Integer, stop: Integer, sums: Sequence[SegmentSum]) -> Iterator[Integer]:
    """A loop over a row's edges.

    For a high-degree row, it adds blocks of each of `sums` in float64.
    """
    builder = start.builder
    if not sums:
        yield from iterate_range(start, stop)
        return
    is_hub = (stop - start).compare(">", _SUM_BLOCK_LENGTH)
    for first in iterate_range(start, stop, _SUM_BLOCK_LENGTH):
        last = select_smaller(first + _SUM_BLOCK_LENGTH, stop)
        yield from iterate_range(first, last)
        with builder.if_then(is_hub, likely=False):
            for address, width, total in sums:
                if total:
                    store(address, total.load())
                _add_block_sum(address, width, first.compare("==", start), last.compare("==", stop))
                if total:
                    total.store(load(address, width))


def _add_block_sum(address: Integer, width: int, is_first: Any, is_last: Any) -> None:
    """Moves a block's sum to a float64 total, which replaces it after the last block.

    It loops over lanes in memory, which keeps the rarely executed code small.
    """
    builder, double = address.builder, ir.DoubleType()
    totals = allocate_stack(builder, 8 * width)
    for lane in iterate_range(make_integer(builder, 0), width):
        block_pointer = (address + lane * 4).to_pointer(F32)
        total_pointer = (totals + lane * 8).to_pointer(double)
        previous_total = builder.select(is_first, double(0), builder.load(total_pointer))
        total = builder.fadd(previous_total, builder.fpext(builder.load(block_pointer), double))
        builder.store(total, total_pointer)
        builder.store(builder.select(is_last, builder.fptrunc(total, F32), F32(0)), block_pointer)


def splat(builder: Any, number: str, width: int) -> Row:
    return _make_row(width, lambda start, count, size: splat_vector(builder, number, size))


def splat_bits(bits: Integer, width: int) -> Row:
    return _make_row(width, lambda start, count, size: broadcast_bits(bits, size))


def make_identity(builder: Any, op: str, width: int) -> Row:
    return splat(builder, _IDENTITIES[op], width)


def load(address: Integer, width: int) -> Row:
    return _make_row(
        width,
        lambda start, count, size: resize_vector(load_vector(address + 4 * start, count), size),
    )


def store(address: Integer, x: Row) -> None:
    for (start, count, _), vector in zip(_list_vectors(x.width), x.vectors, strict=True):
        store_vector(address + 4 * start, resize_vector(vector, count))


def accumulate(address: Integer, x: Row) -> None:
    store(address, apply_elementwise("add", load(address, x.width), x))


def fill_row(address: Integer, width: int, value: Row) -> None:
    """Fills `width` columns at `address` with the single-column row `value`."""
    for offset, lanes in iterate_strips(address.builder, width, 2):
        store(address + offset, repeat_lane(value, 0, lanes))


def accumulate_row(address: Integer, source: Integer, width: int) -> None:
    for offset, lanes in iterate_strips(address.builder, width):
        accumulate(address + offset, load(source + offset, lanes))


def zero_if_empty(x: Row, count: Integer) -> Row:
    builder, is_nonempty = x.builder, count.compare(">", 0)
    values = (builder.select(is_nonempty, y.value, y.to_operand(0)) for y in x.vectors)
    return Row([FloatVector(builder, value) for value in values], x.width)


def apply_dropout(x: Row, key: Row, rate: float, offset: Integer | None = None) -> Row:
    """The vector form of `dropout.compute_mask`, for a strip at `offset` bytes into its row."""
    builder, (threshold, scale) = x.builder, dropout.get_mask_parameters(rate)

    def mask_vector(start: int, count: int, size: int) -> FloatVector:
        y, keys = x.vectors[start // LANES], shuffle_vectors(key.vectors[0], [0] * size).to_bits()
        odd_numbers = ir.Constant(keys.type, list(range(2 * start + 1, 2 * (start + size), 2)))
        if offset:
            odd_numbers = builder.add(odd_numbers, broadcast_bits(offset // 2, size).to_bits())
        hashes = builder.mul(keys, y.make_int_vector(dropout.KEY_MULTIPLIER))
        hashes = builder.mul(builder.xor(hashes, y.make_int_vector(dropout.KEY_MASK)), odd_numbers)
        hashes = builder.xor(hashes, builder.ashr(hashes, y.make_int_vector(dropout.MIX_SHIFT)))
        hashes = builder.mul(hashes, y.make_int_vector(dropout.MIX_MULTIPLIER))
        is_retained = builder.icmp_signed(">=", hashes, y.make_int_vector(threshold))
        factors = builder.select(is_retained, y.to_operand(scale), y.to_operand(0))
        return y * FloatVector(builder, factors)

    return _make_row(x.width, mask_vector)


def shuffle(columns: Any, *operands: Row) -> Row:
    """Selects `columns` of the concatenation of `operands`."""
    sources = [(x.vectors[k // LANES], k % LANES) for x in operands for k in range(x.width)]
    selected = [sources[column] for column in np.ravel(columns)]
    return _make_row(
        len(selected),
        lambda start, count, size: _gather_lanes(selected[start : start + count], size),
    )


def _gather_lanes(sources: list[tuple[FloatVector, int]], size: int) -> FloatVector:
    """Each source is a vector and one of its lanes."""
    first, *others = dict.fromkeys(vector for vector, _ in sources)
    padding: list[int | None] = [None] * (size - len(sources))
    lanes = [lane if vector is first else None for vector, lane in sources]
    result = first
    for other in others:
        width = max(len(result), len(other))
        lanes = [
            width + lane if vector is other else previous
            for (vector, lane), previous in zip(sources, lanes, strict=True)
        ]
        result = shuffle_vectors(
            resize_vector(result, width), lanes + padding, resize_vector(other, width)
        )
        lanes = [None if lane is None else k for k, lane in enumerate(lanes)]
    return shuffle_vectors(result, lanes + padding)


def _make_column_indices(x: Row, size: int, stride: int) -> Any:
    """The column indices of `x` as `[outer, size, stride]`. Ops act on the middle axis."""
    return np.arange(x.width).reshape(-1, size, stride)


def repeat_axis(x: Row, copy_count: int, stride: int) -> Row:
    return shuffle(np.repeat(_make_column_indices(x, 1, stride), copy_count, axis=1), x)


def repeat_lane(x: Row, lane: int, width: int) -> Row:
    return shuffle([lane] * width, x)


def slice_axis(x: Row, size: int, stride: int, start: int, stop: int) -> Row:
    return shuffle(_make_column_indices(x, size, stride)[:, start:stop], x)


def pad_axis(x: Row, size: int, stride: int, before: int, after: int) -> Row:
    widths = ((0, 0), (before, after), (0, 0))
    columns = np.pad(_make_column_indices(x, size, stride), widths, constant_values=x.width)
    return shuffle(columns, x, splat(x.builder, "0", 1))


def transpose(x: Row, row_count: int, column_count: int) -> Row:
    return shuffle(_make_column_indices(x, row_count, column_count).swapaxes(1, 2), x)


def concat(outer_size: int, *operands: Row) -> Row:
    ends = np.cumsum([x.width for x in operands])
    columns = np.split(np.arange(ends[-1]), ends[:-1])
    return shuffle(np.hstack([x.reshape(outer_size, -1) for x in columns]), *operands)


def reduce_axis(x: Row, op: str, size: int, stride: int) -> Row:
    """Strip-mined loops combine elements in the same order. A rematerialized value is then bitwise
    identical in either form, which the VJP of a maximum relies on."""
    if stride > 1:
        terms = (slice_axis(x, size, stride, k, k + 1) for k in range(size))
        return reduce(lambda a, b: apply_elementwise(op, a, b), terms)
    if size < MIN_STRIP_MINED_SIZE:
        return _reduce_pairwise(x, op, size)
    reduction = StripReduction(x.builder, op, x.width // size)
    for row, columns in enumerate(_make_column_indices(x, size, 1)):
        reduction.update(row, shuffle(columns, x))
    return reduction.finish()


class StripReduction:
    """Reduces each of `row_count` rows over its columns, given as consecutive strips."""

    def __init__(self, builder: Any, op: str, row_count: int) -> None:
        self._op, self._identity = op, make_identity(builder, op, LANES)
        self._totals = [RowVariable(self._identity) for _ in range(row_count)]

    def update(self, row: int, strip: Row) -> None:
        total = self._totals[row].load()
        for start in range(0, strip.width, LANES):
            vector = shuffle(np.arange(start, start + LANES), strip, self._identity)
            total = apply_elementwise(self._op, total, vector)
        self._totals[row].store(total)

    def finish(self) -> Row:
        totals = concat(1, *(total.load() for total in self._totals))
        return _reduce_pairwise(totals, self._op, LANES)


def _reduce_pairwise(x: Row, op: str, size: int) -> Row:
    if size == 1:
        return x
    columns, power_of_two = _make_column_indices(x, size, 1), 1 << (size.bit_length() - 1)
    if power_of_two == size:
        halves = (shuffle(half, x) for half in np.split(columns, 2, axis=1))
        return _reduce_pairwise(apply_elementwise(op, *halves), op, size // 2)
    chunks = np.split(columns, [power_of_two], axis=1)
    return apply_elementwise(
        op, *(_reduce_pairwise(shuffle(chunk, x), op, chunk.shape[1]) for chunk in chunks)
    )
