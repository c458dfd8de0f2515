"""`radius` and `nearest` at run time."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gnnspec.core import neighbor_search
from gnnspec.core.neighbor_search import Points
from gnnspec.errors import InputError
from gnnspec.kernels.index import Index, TorchArrays, disable_inference_mode
from gnnspec.nn.sets import Domain, Edges

_BLOCK_PAIRS = {"cpu": 1 << 17, "cuda": 1 << 24}
"""The distance count per block in `nearest`, sized to fit a CPU cache or saturate a GPU."""
_MIN_FILTERED_NODES = 128
"""The minimum mean node count at which `nearest` on a CPU searches each graph separately."""
_GROUPS_PER_NEIGHBOR = 3

Blocks = Iterator[tuple[Tensor, Tensor]]
"""The `src` and `dst` of consecutive chunks of an edge set."""


class TorchFloatArrays(TorchArrays):
    """The PyTorch implementation of `neighbor_search.FloatArrays`."""

    def make_constant(self, values: Any, like: Tensor) -> Tensor:
        return torch.tensor(values, dtype=like.dtype, device=self.device)

    def to_double(self, x: Tensor) -> Tensor:
        return x.double()

    def floor(self, x: Tensor) -> Tensor:
        return x.floor().long()

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp(-limit, limit)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows) if rows.dim() == 1 else x[rows]

    def narrow(self, x: Tensor, axis: int, index: int) -> Tensor:
        return x.narrow(axis, index, 1)

    def transpose(self, x: Tensor, rank: int) -> Tensor:
        return x.mT

    def concat_columns(self, columns: list[Tensor]) -> Tensor:
        return torch.cat(columns, 1)

    def require(self, x: Tensor, condition: Tensor | bool, message: str) -> Tensor:
        if not (condition if isinstance(condition, bool) else condition.all()):
            raise InputError(message)
        return x

    def find_smallest_indices(self, x: Tensor, mask: Tensor, count: int) -> Tensor:
        # The column in the low bits breaks ties.
        keys = _make_sort_keys(x).masked_fill_(~mask, 2**31 - 1) << 32 | self.arange(x.shape[1])
        return keys.topk(count, largest=False).indices


def _make_sort_keys(distances: Tensor) -> Tensor:
    """Integers below 2**31 in the order of `distances`: non-negative floats order as their bits."""
    rounded_distances = distances.float().clamp_min_(0).abs_().nan_to_num_(torch.inf, torch.inf)
    return rounded_distances.view(torch.int32).long()


class EdgePairs(Domain):
    """One row per pair of opposite edges. `index` maps the edges to those rows."""

    def __init__(self, positions: Tensor, dtype: torch.dtype) -> None:
        super().__init__(len(positions) // 2, positions.device, dtype)
        self.index = Index(positions, self.count, dtype)


class NeighborEdges(Edges):
    """Edges sorted by destination. With a cell, `shift` holds each source's periodic image."""

    def __init__(
        self,
        graph: Index,
        src: Tensor,
        dst: Tensor,
        shift: Tensor | None = None,
        pair: Tensor | None = None,
    ) -> None:
        node_count, dtype = len(graph), graph.dtype
        offsets = torch.searchsorted(dst, graph.arrays.arange(node_count + 1))
        super().__init__(Index(src, node_count, dtype), Index.from_csr(dst, offsets, dtype))
        self.shift = None if shift is None else shift.to(dtype)
        self.pairs = None if pair is None else EdgePairs(pair, dtype)


def _run_cached_search(
    search: Callable[..., tuple[Any, ...]], graph: Index, size: float, *operands: Tensor
) -> NeighborEdges:
    """For equal operands, reuses the result cached on `graph`, which a prepared graph owns."""
    if torch.compiler.is_compiling():  # As a decorator, `disable` would import Dynamo at startup.
        reason = "the edge count of a neighbour search depends on the positions"
        eager_search = torch.compiler.disable(_run_eager_search, reason=reason)
        return eager_search(search, graph, size, *operands)  # type: ignore[no-any-return]
    return _run_eager_search(search, graph, size, *operands)


def _run_eager_search(
    search: Callable[..., tuple[Any, ...]], graph: Index, size: float, *operands: Tensor
) -> NeighborEdges:
    with torch._C._DisableFuncTorch(), disable_inference_mode(), torch.no_grad():
        values = [_unwrap_tensor(x).detach() for x in operands]
        key = search, size, *((x.shape, x.dtype) for x in values)
        previous_values, edges = graph.search_cache.get(key, (values, None))
        if edges is None or not all(map(torch.equal, previous_values, values)):
            x, *cell = values
            points = Points(x, x.shape[1], graph.positions, graph.group_count)
            with torch.autocast(x.device.type, enabled=False):
                edges = NeighborEdges(graph, *search(graph, points, size, *cell))
            graph.search_cache[key] = [x.clone() for x in values], edges
    result: NeighborEdges = edges
    return result


def _unwrap_tensor(x: Tensor) -> Tensor:
    """The value of `x` without the wrappers of `torch.func`'s differentiation transforms."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(x):
        if functorch.is_batchedtensor(x):
            raise InputError("`vmap` cannot batch a neighbour search; pass a batch of graphs")
        x = functorch.get_unwrapped(x)
    return x


def _find_radius_neighbors(
    graph: Index, points: Points, cutoff: float, cell: Tensor | None = None
) -> neighbor_search.RadiusEdges:
    xp = TorchFloatArrays(graph.device)
    if cell is not None and cell.any():
        return neighbor_search.find_periodic_pairs(xp, points, cutoff, cell)
    is_small = graph.max_group_size <= neighbor_search.MAX_EXHAUSTIVE_NODES
    search = neighbor_search.find_pairs_exhaustively if is_small else neighbor_search.find_pairs
    edges = search(xp, points, cutoff)
    if cell is None:
        return edges
    return edges._replace(shift=cell.new_zeros(len(edges.src), points.dimension_count))


def _find_nearest_neighbors(graph: Index, points: Points, k: int) -> tuple[Tensor, ...]:
    xp = TorchFloatArrays(graph.device)
    x, min_size = points.positions, max(_MIN_FILTERED_NODES, _GROUPS_PER_NEIGHBOR * (k + 1))
    is_large = x.is_cpu and len(graph) >= min_size * graph.group_count
    blocks = (
        _find_neighbors_per_graph(xp, graph, x, k)
        if is_large and x.isfinite().all()
        else _find_neighbors_per_block(xp, graph, points, k)
    )
    empty_index = graph.positions[:0]
    src, dst = map(torch.cat, zip((empty_index, empty_index), *blocks, strict=True))
    by_destination = xp.argsort(dst)
    return src[by_destination], dst[by_destination]


def _find_neighbors_per_graph(xp: TorchArrays, graph: Index, x: Tensor, k: int) -> Blocks:
    """Selects among the few candidates within an upper bound on each k-th distance.

    The bound is the (k + 1)-th smallest of the minima of disjoint groups of candidates.
    """
    for rows in graph.order.split(graph.sizes.tolist()):
        if (count := len(rows)) < 2:
            continue
        cloud = x.index_select(0, rows).double()
        norms, group_count = cloud.square().sum(1), min(count, _GROUPS_PER_NEIGHBOR * (k + 1))
        transposed_points, rounding_error = cloud.T.contiguous(), 1e-14 * norms.max()
        # An extra column adds the norms within the product, which saves a pass over the scores.
        left = F.pad(cloud, (0, 1), value=1.0)
        right = torch.cat([-2 * transposed_points, norms.unsqueeze(0)])
        for queries in xp.arange(count).split(max(16, 2 * _BLOCK_PAIRS["cpu"] // count)):
            scores = left.index_select(0, queries) @ right
            groups = scores[:, : count - count % group_count].unflatten(1, (-1, group_count))
            # NumPy's vectorized sort is faster than `kthvalue`.
            bounds = torch.from_numpy(np.sort(groups.amin(1).numpy())[:, min(k, count - 1)])
            # The margin admits the candidates that tie with the bound in float32.
            bounds += (bounds + norms[queries]).abs() * 2**-22 + rounding_error
            elements = torch.from_numpy(np.flatnonzero(scores.numpy() <= bounds.numpy()[:, None]))
            query = elements // count
            src, dst = elements - query * count, query + queries[0]
            if x.shape[1] <= neighbor_search.MAX_DIRECT_DIMENSIONS:
                squares = (
                    (axis.take(src) - axis.take(dst)).square_() for axis in transposed_points
                )
                distances = reduce(torch.add, squares)
            else:
                distances = scores.take(elements) + norms.take(dst)
            keys = _make_sort_keys(distances).masked_fill_(src == dst, 2**31 - 1)
            order, sizes = xp.argsort(query << 31 | keys), xp.bincount(query, len(queries))
            ranks = xp.arange(min(k, count - 1))
            selected_indices = order.take((sizes.cumsum(0) - sizes).unsqueeze(1) + ranks).view(-1)
            yield rows.take(src.take(selected_indices)), rows.take(dst.take(selected_indices))


def _find_neighbors_per_block(xp: TorchFloatArrays, graph: Index, points: Points, k: int) -> Blocks:
    """Search blocks of nodes in graph order, each against only the graphs that it overlaps."""
    order, offsets = graph.order, graph.offsets.tolist()
    groups = graph.positions[order].tolist()
    pair_count = _BLOCK_PAIRS.get(graph.device.type, _BLOCK_PAIRS["cpu"])
    block_size = max(1, min(pair_count // max(graph.max_group_size, 1), int(pair_count**0.5)))
    for start in range(0, len(graph), block_size):
        stop = min(start + block_size, len(graph))
        rows = order[offsets[groups[start]] : offsets[groups[stop - 1] + 1]]
        yield neighbor_search.find_block_neighbors(
            xp, points, order[start:stop], rows, min(k, len(rows))
        )


def radius(x: Tensor, graph: Index, cutoff: float, *cell: Tensor) -> NeighborEdges:
    return _run_cached_search(_find_radius_neighbors, graph, cutoff, x, *cell)


def nearest(x: Tensor, graph: Index, k: int) -> NeighborEdges:
    return _run_cached_search(_find_nearest_neighbors, graph, k, x)
