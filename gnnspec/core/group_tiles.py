"""Packs the rows of each group into zero-padded tiles, so that one batched product covers them.

The tile count depends only on the row and group counts, so every shape is static.
"""

from collections.abc import Callable
from typing import NamedTuple

from gnnspec.core.derived_sets import Array, Arrays

_MAX_BASE_TILE_SIZE = 128


class GroupTiles(NamedTuple):
    tile_count: Array
    tile_size: Array
    tile_groups: Array
    slots: Array
    """Each row's position among the `tile_count * tile_size` padded rows."""


def plan_group_tiles(
    xp: Arrays, groups: Array, group_count: Array, minimum: Callable[[Array, Array], Array]
) -> GroupTiles:
    """`groups` has the group of each row. `minimum` returns the smaller of two counts."""
    row_count, sizes = xp.numel(groups), xp.bincount(groups, group_count)
    # `tile_size` balances padding (at most one tile per group) and matrix copies (one per tile).
    tile_size = minimum(row_count // (group_count * 2 + 1), _MAX_BASE_TILE_SIZE)
    tile_size = tile_size + row_count // (group_count * 16 + 1) + 1
    tile_count = minimum(row_count // tile_size + group_count, row_count)
    tiles_per_group = (sizes + (tile_size - 1)) // tile_size
    padding = tiles_per_group * tile_size - sizes
    order = xp.argsort(groups)
    sorted_slots = xp.arange(row_count) + (xp.cumsum(padding) - padding)[groups[order]]
    # Unused tiles belong to the last group.
    tile_groups = xp.cumsum(xp.bincount(xp.cumsum(tiles_per_group)[:-1], tile_count + 1))[:-1]
    return GroupTiles(tile_count, tile_size, tile_groups, xp.scatter(order, sorted_slots))
