"""Triton functions for generated kernels. They avoid libdevice, which the interpreter lacks."""

import triton
import triton.language as tl

from gnnspec.kernels import dropout

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PACKED_BLOCK_SIZE = tl.constexpr(1024)
_KEY_MULTIPLIER = tl.constexpr(dropout.KEY_MULTIPLIER)
_KEY_MASK = tl.constexpr(dropout.KEY_MASK)
_MIX_MULTIPLIER = tl.constexpr(dropout.MIX_MULTIPLIER)
_MIX_SHIFT = tl.constexpr(dropout.MIX_SHIFT)


@triton.jit
def compute_expm1(x: tl.tensor) -> tl.tensor:
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    series = x * (1 + x * (0.5 + x * (1 / 6 + x * series)))
    return tl.where(tl.abs(x) < 0.3, series, tl.exp(x) - 1)


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    expm1 = compute_expm1(tl.abs(x) * -2.0)
    magnitude = -expm1 / (expm1 + 2)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def compute_atan(x: tl.tensor) -> tl.tensor:
    """A Taylor series, after reducing the argument to at most tan(pi / 8)."""
    magnitude = tl.abs(x)
    ratio = tl.where(magnitude > 1, 1.0 / magnitude, magnitude)
    is_shifted = ratio > 0.41421356
    reduced_argument = tl.where(is_shifted, (ratio - 1) / (ratio + 1), ratio)
    square = reduced_argument * reduced_argument
    series = 1 / 9 - square * (1 / 11 - square * (1 / 13 - square * (1 / 15 - square * (1 / 17))))
    series = 1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * series)))
    angle = reduced_argument * series + tl.where(is_shifted, 0.78539816, 0.0)
    angle = tl.where(magnitude > 1, 1.57079633 - angle, angle)
    return tl.where(x < 0, -angle, angle)


@triton.jit
def compute_softplus(x: tl.tensor) -> tl.tensor:
    exp_term = tl.exp(-tl.abs(x))
    # Dividing by the rounded sum's increment cancels its rounding error.
    increment = (1 + exp_term) - 1
    log1p = tl.where(increment == 0, exp_term, tl.log(1 + exp_term) * (exp_term / increment))
    return tl.where(x > 0, x, 0.0) + log1p


@triton.jit
def compute_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """In float32, `exp(exponent * log(base))` would lose several digits."""
    logarithm = tl.log(tl.abs(base).to(tl.float64))
    magnitude = tl.exp(exponent.to(tl.float64) * logarithm).to(tl.float32)
    magnitude = tl.where(tl.abs(base) == 1, 1.0, magnitude)
    is_odd = tl.floor(exponent * 0.5) * 2 != exponent
    signed_magnitude = tl.where(is_odd, -magnitude, magnitude)
    nonreal_result = tl.where(base == -float("inf"), magnitude, float("nan"))
    power = tl.where(
        base < 0,
        tl.where(tl.floor(exponent) == exponent, signed_magnitude, nonreal_result),
        magnitude,
    )
    return tl.where((exponent == 0) | (base == 1), 1.0, power)


@triton.jit
def reduce_axis(x: tl.tensor, axis: tl.constexpr, reducer: tl.constexpr) -> tl.tensor:
    """The reduced axis is kept with size 1. Unlike in `tl.max`, NaNs propagate."""
    if reducer == "sum":
        result = tl.sum(x, axis, keep_dims=True)
    else:
        nans = tl.sum(tl.where(x != x, x, 0.0), axis, keep_dims=True)
        if reducer == "max":
            result = tl.max(x, axis, keep_dims=True) + nans
        else:
            result = tl.min(x, axis, keep_dims=True) + nans
    return result


@triton.jit
def replace_negative_infinity(maximum: tl.tensor) -> tl.tensor:
    """Replaces a `maximum` of -inf, so `exp` is 0, not NaN, while no score is finite."""
    return tl.where(maximum == -float("inf"), 0.0, maximum)


@triton.jit
def compute_dropout_mask(
    key: tl.tensor, column: tl.tensor, threshold: tl.constexpr, scale: tl.constexpr
) -> tl.tensor:
    """The Triton form of `dropout.compute_mask`."""
    hashes = (key.to(tl.int32, bitcast=True) * _KEY_MULTIPLIER ^ _KEY_MASK) * (2 * column + 1)
    hashes = (hashes ^ (hashes >> _MIX_SHIFT)) * _MIX_MULTIPLIER
    return tl.where(hashes >= threshold, scale, 0.0)


@triton.jit
def accumulate_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    """`mode` is `Precision.dot_mode`."""
    if mode == "bfloat16" or mode == "float16":
        dtype: tl.constexpr = tl.bfloat16 if mode == "bfloat16" else tl.float16
        if IS_INTERPRETED:  # NumPy has no bfloat16 product.
            total = tl.dot(a.to(dtype).to(tl.float32), b.to(dtype).to(tl.float32), total)
        else:
            total = tl.dot(a.to(dtype), b.to(dtype), total)
    elif IS_INTERPRETED:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=mode)
    return total


@triton.jit
def split_tf32(x: tl.tensor) -> tl.tuple:
    """Returns `x` rounded to TF32, and the remainder. Both are 0 where `x` is not finite."""
    finite = tl.where(tl.abs(x) < 3.4e38, x, 0.0)
    high = ((finite.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)
    return high, finite - high


@triton.jit
def pack_weight(
    weight: tl.tensor,
    packed: tl.tensor,
    size: tl.constexpr,
    inner_size: tl.constexpr,
    is_transposed: tl.constexpr,
    mode: tl.constexpr,
) -> None:
    """Writes a weight as `[outputs, inputs]`, in the layout and type that tensor cores read.

    For "tf32x3" it writes the leading bits, followed by the remainders.
    """
    element = tl.program_id(0) * PACKED_BLOCK_SIZE + tl.arange(0, PACKED_BLOCK_SIZE)
    source = element
    if is_transposed:
        source = element % inner_size * (size // inner_size) + element // inner_size
    value = tl.load(weight + source, element < size, 0.0).to(tl.float32)
    if mode == "tf32x3":
        high, low = split_tf32(value)
        value = tl.where(high == 0, value, high)
        tl.store(packed + size + element, low, element < size)
    tl.store(packed + element, value, element < size)


@triton.jit
def multiply_rows(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    column_pointers: tl.tensor,
    column_mask: tl.tensor,
    weight_size: tl.constexpr,
    inner_size: tl.constexpr,
    block_size: tl.constexpr,
    mode: tl.constexpr,
    sums_blocks: tl.constexpr,
) -> tl.tensor:
    """Multiplies contiguous rows, `[R, 1]` pointers, by a packed weight, `[1, N]` pointers.

    With `sums_blocks`, "tf32x3" adds the product of each block outside the tensor cores.
    """
    total = tl.zeros([row_pointers.shape[0], column_pointers.shape[1]], tl.float32)
    for first in range(0, inner_size, block_size):
        inner_indices = first + tl.arange(0, block_size)
        a_mask, b_mask = row_mask, column_mask
        if inner_size % block_size != 0:
            a_mask = row_mask & (inner_indices < inner_size)[None, :]
            b_mask = column_mask & (inner_indices < inner_size)[:, None]
        a = tl.load(row_pointers + inner_indices[None, :], a_mask, 0.0)
        b = tl.load(column_pointers + inner_indices[:, None], b_mask, 0.0)
        if mode == "tf32x3":
            # Triton's own "tf32x3" splits the weight in every program, and needs more registers.
            b_low = tl.load(column_pointers + weight_size + inner_indices[:, None], b_mask, 0.0)
            high, low = split_tf32(a.to(tl.float32))
            product = tl.zeros_like(total) if sums_blocks else total
            product = accumulate_dot(low, b, accumulate_dot(high, b_low, product, "tf32"), "tf32")
            product = accumulate_dot(tl.where(high == 0, a, high), b, product, "tf32")
            total = total + product if sums_blocks else product
        else:
            total = accumulate_dot(a, b, total, mode)
    return total


@triton.jit
def locate_segments(
    item: tl.tensor,
    offsets: tl.tensor,
    sorted_groups: tl.tensor,
    group_order: tl.tensor,
    group_count: tl.tensor,
    chunk_count: tl.tensor,
    chunk_length: tl.tensor,
) -> tl.tuple:
    """Returns each work item's group, first edge and length, and whether it has a result.

    The first `chunk_count` items are the chunks of `SegmentPlan`, and the others are groups.
    """
    is_chunk = item < chunk_count
    is_group = ~is_chunk & (item - chunk_count < group_count)
    chunk_start = item * chunk_length
    chunk_group = tl.load(sorted_groups + chunk_start, is_chunk, 0)
    group = tl.where(is_chunk, chunk_group, tl.load(group_order + item - chunk_count, is_group, 0))
    first = tl.load(offsets + group, is_chunk | is_group, 0)
    end = tl.load(offsets + group + 1, is_chunk | is_group, 0)
    is_hub = end - first > chunk_length
    has_result = is_group | (is_chunk & is_hub & (chunk_start > first))
    start = tl.where(is_chunk, chunk_start, first)
    length = tl.where(
        is_hub, tl.minimum(end - start, chunk_length - start % chunk_length), end - start
    )
    return group.to(tl.int64), start, tl.where(has_result, length, 0), has_result
