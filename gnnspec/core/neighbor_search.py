"""Neighbour search as array code, shared by both backends like `derived_sets`.

Distances are computed in float64, so that backends agree on them for equal float32 positions.
"""

from itertools import product
from typing import Any, NamedTuple, Protocol

from gnnspec.core import limits
from gnnspec.core.derived_sets import Array, Arrays, build_complete_edges, repeat_indices

MAX_EXHAUSTIVE_NODES = 64
"""Up to this node count per graph, testing all pairs is faster than a cell list."""
_SLACK = 1 + 2**-16
"""Widens voxels and image margins, so that rounding cannot lose a pair just within the cutoff."""
_MAX_VOXEL = 2.0**24
_HASH_MODULUS = 2**31
_HASH_MULTIPLIERS = (1839552231, 1575775069, 1349821533, 1156267927)
"""Powers of the generalized golden ratio, times the modulus: adjacent voxels hash uniformly."""
MAX_DIRECT_DIMENSIONS = 3
"""Above this, distances for `nearest` come from a matrix product."""


class FloatArrays(Arrays, Protocol):
    """Arrays also have `@`, `//` and `%` on non-negative divisors, `unsqueeze` and `reshape`."""

    def make_constant(self, values: Any, like: Array) -> Array:
        """`values` in the dtype of `like`."""

    def to_double(self, x: Array) -> Array: ...
    def floor(self, x: Array) -> Array:
        """Returns the floor as integers."""

    def sqrt(self, x: Array) -> Array: ...
    def clamp(self, x: Array, limit: float) -> Array:
        """Clamps to `[-limit, limit]`."""

    def take_rows(self, x: Array, rows: Array) -> Array: ...
    def narrow(self, x: Array, axis: int, index: int) -> Array:
        """The slice at `index`, with `axis` kept."""

    def transpose(self, x: Array, rank: int) -> Array:
        """Swaps the last two of `rank` axes."""

    def concat_columns(self, columns: list[Array]) -> Array: ...
    def require(self, x: Array, condition: Array, message: str) -> Array:
        """Returns `x`, or fails with `message` unless all of `condition` holds."""

    def find_smallest_indices(self, x: Array, mask: Array, count: Array) -> Array:
        """The columns of each row's `count` smallest values in ascending order, as float32.

        Ties are broken by column index. NaN sorts after all numbers, and elements outside `mask`
        sort last.
        """


class Points(NamedTuple):
    positions: Array
    """Of shape `[count, dimension_count]`."""
    dimension_count: int
    graph: Array
    graph_count: Array


class RadiusEdges(NamedTuple):
    """Both directions of each pair, sorted by `dst`, then by `src`, then by `shift`."""

    src: Array
    dst: Array
    shift: Array | None
    """With a cell: the source's image is at `x[src] + shift @ cell`."""
    pair: Array
    """The pair index of each edge."""


def _symmetrize_pairs(
    xp: FloatArrays, node_count: Array, src: Array, dst: Array, shift: Array | None = None
) -> RadiusEdges:
    """Each pair is tested in one direction only, so rounding cannot break the symmetry."""
    pair_count = xp.numel(src)
    forward = xp.arange(pair_count)
    backward = -forward + (pair_count - 1)  # Negated shifts ascend in the opposite order.
    src, dst = xp.concat(src, dst[backward]), xp.concat(dst, src[backward])
    order = xp.argsort(dst * node_count + src)
    if shift is not None:
        shift = xp.take_rows(xp.concat(shift, -xp.take_rows(shift, backward)), order)
    return RadiusEdges(src[order], dst[order], shift, xp.concat(forward, backward)[order])


def _list_columns(xp: FloatArrays, x: Array, column_count: int) -> list[Array]:
    return [xp.narrow(x, 1, column).reshape(-1) for column in range(column_count)]


def _prepare_search(xp: FloatArrays, points: Points, cutoff: float) -> tuple[Points, Array]:
    """The positions and the cutoff in float64. The cutoff is first rounded as the positions are."""
    x = points.positions
    checked_positions = xp.require(
        x, x - x == xp.make_constant(0.0, x), "`radius` requires finite positions"
    )
    return points._replace(positions=xp.to_double(checked_positions)), xp.to_double(
        xp.make_constant(cutoff, x)
    )


def find_pairs_exhaustively(xp: FloatArrays, points: Points, cutoff: float) -> RadiusEdges:
    """As `find_pairs`, by testing all pairs. It has fewer ops, so it is faster on small graphs."""
    points, radius = _prepare_search(xp, points, cutoff)
    src, dst = build_complete_edges(xp, points.graph, points.graph_count)
    difference = xp.take_rows(points.positions, dst) - xp.take_rows(points.positions, src)
    ones = xp.make_constant([[1.0]] * points.dimension_count, difference)
    is_near = ((difference * difference) @ ones).reshape(-1) < radius * radius
    selected_indices = xp.nonzero(is_near & (src < dst))
    return _symmetrize_pairs(
        xp, xp.numel(points.graph), src[selected_indices], dst[selected_indices]
    )


def find_pairs(xp: FloatArrays, points: Points, cutoff: float) -> RadiusEdges:
    points, radius = _prepare_search(xp, points, cutoff)
    count = xp.numel(points.graph)
    return _symmetrize_pairs(xp, count, *_search_cell_list(xp, points, xp.arange(count), radius))


def find_periodic_pairs(xp: FloatArrays, points: Points, cutoff: float, cell: Array) -> RadiusEdges:
    """Every image within `cutoff` of the unit cell becomes a point of a non-periodic search."""
    points, radius = _prepare_search(xp, points, cutoff)
    x, size, cell = points.positions, points.dimension_count, xp.to_double(cell)
    dual = xp.take_rows(_compute_dual_basis(xp, cell, size), points.graph)
    fractions = (dual @ x.unsqueeze(2)).reshape(-1, size)
    squared_norms = ((dual * dual) @ xp.make_constant([[1.0]] * size, x)).reshape(-1, size)
    margins = xp.sqrt(squared_norms) * (radius * xp.make_constant(_SLACK, x))
    max_margin = xp.make_constant(float(limits.MAX_PERIODIC_IMAGES_PER_AXIS // 2), x)
    message = (
        "the nonzero rows of `cell` must be finite and linearly independent, and `cutoff` may span"
        f" at most {limits.MAX_PERIODIC_IMAGES_PER_AXIS // 2} cells"
    )
    margins = xp.require(margins, margins < max_margin, message)
    first_shifts = -xp.floor(fractions + margins)
    axis_counts = _list_columns(xp, -xp.floor(fractions - margins) - first_shifts + 1, size)
    home_shifts = -xp.floor(fractions)

    # The images of a point are numbered by their shifts, in lexicographic order.
    image_counts, home_numbers = axis_counts[0] * 0 + 1, axis_counts[0] * 0
    for count, home_offset in zip(
        axis_counts, _list_columns(xp, home_shifts - first_shifts, size), strict=True
    ):
        image_counts, home_numbers = image_counts * count, home_numbers * count + home_offset
    owners, numbers = repeat_indices(xp, _check_candidate_count(xp, image_counts))
    digits: list[Array] = []
    for count in reversed(axis_counts):
        radix = count[owners]
        digits.insert(0, (numbers % radix).unsqueeze(1))
        numbers = numbers // radix
    shifts = xp.take_rows(first_shifts, owners) + xp.concat_columns(digits)
    graph = points.graph[owners]
    offsets = (xp.to_double(shifts).unsqueeze(1) @ xp.take_rows(cell, graph)).reshape(-1, size)
    images = points._replace(positions=xp.take_rows(x, owners) + offsets, graph=graph)

    centers = xp.cumsum(image_counts) - image_counts + home_numbers
    image, dst = _search_cell_list(xp, images, centers, radius)
    image = image[xp.argsort(dst * xp.numel(owners) + image)]
    shift = xp.take_rows(shifts, image) - xp.take_rows(home_shifts, dst)
    return _symmetrize_pairs(xp, xp.numel(points.graph), owners[image], dst, shift)


def _compute_dual_basis(xp: FloatArrays, cell: Array, size: int) -> Array:
    """The rows whose dot products with a position are its fractional coordinates.

    This is `inverse(cell @ cell.T) @ cell` by Gauss-Jordan elimination. A zero row stays zero.
    """
    identity = xp.make_constant([[float(i == j) for j in range(size)] for i in range(size)], cell)
    gram = cell @ xp.transpose(cell, 3)
    gram = gram + xp.to_double(gram == xp.make_constant(0.0, cell)) * identity
    for axis in range(size):
        column = xp.narrow(gram, 2, axis)
        factors = (column - xp.narrow(identity, 1, axis)) / xp.narrow(column, 1, axis)
        gram, cell = (x - factors * xp.narrow(x, 1, axis) for x in (gram, cell))
    return cell


def _check_candidate_count(xp: FloatArrays, counts: Array) -> Array:
    message = (
        f"`radius` would test more than {limits.MAX_NEIGHBOR_CANDIDATES:,} pairs: reduce `cutoff`"
        " or the batch size, or check the units of the positions"
    )
    return xp.require(counts, xp.sum(counts) < limits.MAX_NEIGHBOR_CANDIDATES + 1, message)


def _search_cell_list(
    xp: FloatArrays, points: Points, centers: Array, radius: Array
) -> tuple[Array, Array]:
    """Each earlier point near `points[centers[i]]`, with that `i`, sorted by `i`.

    Voxels are hashed to one bucket per point, so empty voxels use no memory.
    """
    x, point_count = points.positions, xp.numel(points.graph)
    columns = _list_columns(xp, x, points.dimension_count)
    graph_multiplier, *multipliers = _HASH_MULTIPLIERS[: 1 + len(columns)]
    keys, voxel_size = points.graph * graph_multiplier, radius * xp.make_constant(_SLACK, x)
    for column, multiplier in zip(columns, multipliers, strict=False):
        keys = keys + xp.floor(xp.clamp(column / voxel_size, _MAX_VOXEL)) * multiplier
    adjacent_keys = [
        sum(step * multiplier for step, multiplier in zip(steps, multipliers, strict=True))
        for steps in product((-1, 0, 1), repeat=len(multipliers))
    ]
    query_keys = (keys[centers].unsqueeze(1) + xp.make_constant(adjacent_keys, keys)).reshape(-1)

    buckets, query_buckets = (
        key % _HASH_MODULUS * point_count // _HASH_MODULUS for key in (keys, query_keys)
    )
    order, sizes = xp.argsort(buckets), xp.bincount(buckets, point_count)
    query, offset = repeat_indices(xp, _check_candidate_count(xp, sizes[query_buckets]))
    candidates = order[(xp.cumsum(sizes) - sizes)[query_buckets][query] + offset]
    # Filtering hash collisions also removes the duplicates from two voxels in one bucket.
    dst = query // len(adjacent_keys)
    selected_indices = xp.nonzero(
        (keys[candidates] == query_keys[query]) & (candidates < centers[dst])
    )
    candidates, dst = candidates[selected_indices], dst[selected_indices]

    center = centers[dst]
    first, *other_differences = (column[candidates] - column[center] for column in columns)
    squared_distances = sum((other * other for other in other_differences), first * first)
    # Points within the cutoff have adjacent voxels, so equal keys imply that they are in one graph.
    selected_indices = xp.nonzero(squared_distances < radius * radius)
    return candidates[selected_indices], dst[selected_indices]


def find_block_neighbors(
    xp: FloatArrays, points: Points, queries: Array, candidates: Array, k: Array
) -> tuple[Array, Array]:
    """`src` and `dst` from the `k` nearest `candidates` to each of `queries`, nearest first.

    Both are vectors of rows, and the candidates of each graph are in ascending order. `k` is at
    most their count. Candidates in another graph than the query's are excluded.
    """
    a, b = (xp.to_double(xp.take_rows(points.positions, rows)) for rows in (queries, candidates))
    size = points.dimension_count
    if size <= MAX_DIRECT_DIMENSIONS:
        pairs = zip(_list_columns(xp, a, size), _list_columns(xp, b, size), strict=True)
        first, *other_differences = (row.unsqueeze(1) - column for row, column in pairs)
        distances = sum((other * other for other in other_differences), first * first)
    else:
        ones = xp.make_constant([[1.0]] * size, a)
        distances = (a * a) @ ones + ((b * b) @ ones).reshape(-1) - (a + a) @ xp.transpose(b, 2)

    def is_neighbor(src: Array) -> Array:
        graph = points.graph
        same_graph = xp.take_rows(graph, src) == graph[queries].unsqueeze(1)
        return same_graph & (src != queries.unsqueeze(1))

    columns = xp.find_smallest_indices(distances, is_neighbor(candidates), k)
    src = xp.take_rows(candidates, columns)
    selected_indices = xp.nonzero(is_neighbor(src).reshape(-1))
    return src.reshape(-1)[selected_indices], queries[selected_indices // k]
