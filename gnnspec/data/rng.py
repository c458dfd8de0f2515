"""Counter-based random numbers for Numba kernels, and O(1) weighted sampling."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gnnspec.data.dataset import Array, Indices
from gnnspec.data.kernel_cache import KernelCache


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    flags = {"contract", "reassoc", "nsz"}
    dispatcher = numba.njit(nogil=True, fastmath=flags, error_model="numpy")(function)
    dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Inline a non-allocating helper without reference counting, which costs about four samples."""
    return cast(F, numba.njit(_nrt=False, forceinline=True, error_model="numpy")(function))


def _define_prefetch(typing: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base_pointer = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(base_pointer, [arguments[1]]), cgutils.voidptr_t)
        operands = [address, *map(cgutils.int32_t, (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, operands)

    return numba.void(array, numba.int64), generate_code


prefetch: Callable[[Array, int], None] = intrinsic(_define_prefetch)
"""Prefetch the element at a flat index, to hide the cache miss of a random access."""


@compile_kernel
def generate_random_bits(stream: int, position: int) -> int:
    """Return SplitMix64's output at `position`, independent of which thread requests it."""
    x = np.uint64(stream) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@compile_kernel
def sample_uniform(stream: int, position: int) -> float:
    return ((generate_random_bits(stream, position) >> 11) & (2**53 - 1)) * 2.0**-53


@compile_kernel
def build_alias_tables(offsets: Indices, weights: Array) -> tuple[Array, Array]:
    """Build Vose alias tables for each segment of `weights` delimited by `offsets`.

    Returns each index's acceptance probability and its alias, relative to the segment start.
    """
    acceptance, aliases = np.ones(len(weights), np.float32), np.zeros(len(weights), np.int32)
    for segment in range(len(offsets) - 1):
        start, size = offsets[segment], offsets[segment + 1] - offsets[segment]
        total = 0.0
        for index in range(size):
            total += weights[start + index]
        height, queue = np.empty(size), np.empty(size, np.int32)
        small_end, large_start = 0, size
        for index in range(size):
            height[index] = weights[start + index] / total * size
            if height[index] < 1:
                queue[small_end] = index
                small_end += 1
            else:
                large_start -= 1
                queue[large_start] = index
        # When `height[donor]` drops below 1, `donor` moves from the large worklist to the small
        # one.
        for cursor in range(size):
            if cursor >= large_start or large_start == size:
                break
            index, donor = queue[cursor], queue[large_start]
            acceptance[start + index], aliases[start + index] = height[index], donor
            height[donor] -= 1 - height[index]
            large_start += height[donor] < 1
    return acceptance, aliases


@compile_inline
def sample_index(
    start: int, size: int, acceptance: Array, aliases: Array, uniform_sample: float
) -> int:
    """Sample an index in `[start, start + size)`. Empty alias tables sample uniformly."""
    scaled = uniform_sample * size
    index = int(scaled)
    if len(acceptance):
        alias = aliases[start + index]
        index = index if scaled - index < acceptance[start + index] else alias
    return start + index
