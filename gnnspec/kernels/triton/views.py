"""Views: the compile-time mapping from the lanes of a tile to the elements of a node's row.

A view is an integer array with one entry for each lane of a row, and a power of two on each axis.
An entry is a flat element number, or -1 for padding. Reshapes, slices, concatenations and
broadcasts only transform the view that is passed to their operands, so they emit no shuffle.
"""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnnspec.compiler.ir.node import Shape

View = NDArray[np.int64]


def round_up_to_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def count_lanes(shape: Shape) -> int:
    return prod(map(round_up_to_power_of_two, shape))


def make_dense_view(shape: Shape, min_last_size: int = 1) -> View:
    sizes = [round_up_to_power_of_two(size) for size in shape]
    sizes[-1] = max(sizes[-1], min_last_size)
    padding = [(0, padded_size - size) for padded_size, size in zip(sizes, shape, strict=True)]
    return np.pad(make_identity_view(shape), padding, constant_values=-1)


def make_identity_view(shape: Shape) -> View:
    return np.arange(prod(shape)).reshape(shape)


def compose_view(view: View, sources: View) -> View:
    """The operand's view, given the operand element (or -1) of each element of the result."""
    return collapse_view(np.where(view >= 0, sources.reshape(-1)[view], -1))


def collapse_view(view: View) -> View:
    """Shrinks each axis along which the view is constant to size 1, so that it broadcasts."""
    for axis in range(view.ndim):
        merged_view = view.max(axis, keepdims=True)
        if ((view == merged_view) | (view < 0)).all():
            view = merged_view
    return view


def split_view(view: View, max_lane_count: int) -> list[View]:
    """Splits the leading axes until each block is small enough. All-padding blocks are omitted."""
    if view.size <= max_lane_count:
        return [view] if (view >= 0).any() else []
    axis = next(axis for axis, size in enumerate(view.shape) if size > 1)
    return [block for half in np.split(view, 2, axis) for block in split_view(half, max_lane_count)]


class AffineView(NamedTuple):
    base: int
    strides: list[int]
    bounds: list[tuple[int, int]]
    """For each axis, the range of lanes that are not padding."""


def match_affine_view(view: View) -> AffineView | None:
    """Matches a non-empty `view` as a strided box, or returns None."""
    if view.ndim == 0:
        return AffineView(int(view), [], [])
    lanes = np.argwhere(view >= 0)
    first, stop = lanes.min(0), lanes.max(0) + 1
    box = view[tuple(map(slice, first, stop))]
    strides = [
        int(box.take(1, axis).flat[0] - box.flat[0]) if size > 1 else 0
        for axis, size in enumerate(box.shape)
    ]
    base = int(box.flat[0] - first @ strides)
    if len(lanes) != box.size or (base + lanes @ strides != box.reshape(-1)).any():
        return None
    return AffineView(base, strides, list(zip(first.tolist(), stop.tolist(), strict=True)))
