"""Multi-key sorting by packing the keys into one 64-bit integer."""

from collections.abc import Iterable

import numpy as np

from gnnspec.data.dataset import Array, Categories, Column, Indices, Mask


def mark_run_starts(ordered: Array) -> Mask:
    """Return the mask of elements that start a run of equal values."""
    starts = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    return starts


def invert_permutation(order: Array) -> Array:
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order), dtype=order.dtype)
    return positions


def compute_dense_ranks(values: Array) -> Indices:
    """Return the zero-based dense rank of each of `values`."""
    return np.unique(values, return_inverse=True)[1].astype(np.int64, copy=False)


def pack_keys(*keys: Array | None) -> Indices:
    """Pack non-negative integer `keys` into one lexicographic sort key, skipping None."""
    first_key, *other_keys = (key for key in keys if key is not None)
    packed_key = first_key.astype(np.int64)
    for key in other_keys:
        span = int(key.max(initial=0)) + 1
        if (int(packed_key.max(initial=0)) + 1) * span >= 1 << 63:
            packed_key = compute_dense_ranks(packed_key)
        packed_key *= span
        packed_key += key
    return packed_key


def hash_rows(columns: Iterable[Column], count: int) -> Array:
    """Return a 64-bit hash of each row's values."""
    hashes = np.zeros(count, np.uint64)
    for column in columns:
        values = column.codes if isinstance(column, Categories) else column
        for component in values.reshape(count, -1).T:
            # Canonicalize the bit patterns: adding 0.0 maps -0.0 to 0.0, and NaNs map to one value.
            hashes ^= np.where(
                np.isnan(component), np.nan, component.astype(np.float64) + 0.0
            ).view(np.uint64)
            for _ in range(2):
                hashes ^= hashes >> np.uint64(32)
                hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes
