"""Loads, stores and prefetches of single vector registers, and of raw memory."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from gnnspec.kernels.cpu.elementwise import F32, FloatVector, declare_function, make_constant
from gnnspec.kernels.cpu.integers import I32, Integer
from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES

_BYTE = ir.IntType(8)
_MAX_PREFETCHED_LINES = 16


def splat_vector(builder: Any, number: str, width: int) -> FloatVector:
    return FloatVector(builder, make_constant(number, width))


def load_vector(address: Integer, width: int) -> FloatVector:
    pointer = address.to_pointer(ir.VectorType(F32, width))
    return FloatVector(address.builder, address.builder.load(pointer, align=4))


def store_vector(address: Integer, x: FloatVector) -> None:
    x.builder.store(x.value, address.to_pointer(x.value.type), align=4)


def shuffle_vectors(
    first: FloatVector, lanes: Sequence[int | None], second: FloatVector | None = None
) -> FloatVector:
    """The lanes of `second` are numbered after those of `first`. None is an undefined lane."""
    numbers = [k % len(first) if lane is None else lane for k, lane in enumerate(lanes)]
    if numbers == list(range(len(first))):
        return first
    mask = ir.Constant(ir.VectorType(I32, len(numbers)), numbers)
    other = first if second is None else second
    return FloatVector(first.builder, first.builder.shuffle_vector(first.value, other.value, mask))


def resize_vector(x: FloatVector, width: int) -> FloatVector:
    return shuffle_vectors(x, [None] * width)


def broadcast_bits(bits: Integer, width: int) -> FloatVector:
    """Each lane has the low 32 bits of `bits`."""
    builder = bits.builder
    value = builder.bitcast(builder.trunc(bits.value, I32), ir.VectorType(F32, 1))
    return shuffle_vectors(FloatVector(builder, value), [0] * width)


def fill_zeros(address: Integer, size: Integer | int) -> None:
    operands = [address.to_pointer(_BYTE), _BYTE(0), address.to_operand(size), ir.IntType(1)(0)]
    call_void_intrinsic(address.builder, "llvm.memset.p0.i64", operands)


def prefetch(address: Integer, width: int, level: int = 1) -> None:
    last = min(4 * width, CACHE_LINE_BYTES * _MAX_PREFETCHED_LINES) - 4
    offsets = range(0, last + 1, CACHE_LINE_BYTES)
    # A row that is not an integer number of cache lines may span an extra cache line.
    is_unaligned = CACHE_LINE_BYTES % (4 * width) and width % 16
    for offset in {*offsets, *([last] if is_unaligned else [])}:
        operands = [(address + offset).to_pointer(_BYTE), I32(0), I32(4 - level), I32(1)]
        call_void_intrinsic(address.builder, "llvm.prefetch.p0", operands)


def call_void_intrinsic(builder: Any, name: str, operands: list[Any]) -> None:
    builder.call(declare_function(builder, name, ir.VoidType(), operands), operands)
