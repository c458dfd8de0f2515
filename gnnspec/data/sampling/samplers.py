"""Single-hop samplers. Edge weights make a sampled sum estimate the full-graph sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from gnnspec.compiler.passes.sampling.blocks import Hop
from gnnspec.core import settings
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.sampling import loops
from gnnspec.data.sampling.adjacency import Adjacency, SampledEdges, index_unique_keys
from gnnspec.data.sampling.graph import Graph


@dataclass(frozen=True)
class HopRequest:
    graph: Graph
    hop: Hop
    nodes: Indices
    """Destination node IDs."""
    degrees: Indices
    """The number of visible incoming edges of each node."""
    batch_nodes: Indices
    """Source nodes that are already in the batch."""
    seed: int
    before: Array | None = None
    """The time cutoff of each node."""

    @property
    def adjacency(self) -> Adjacency:
        return self.graph.get_adjacency(self.hop.edges)


HopSampler = Callable[[HopRequest], SampledEdges]


def take_all_edges(request: HopRequest) -> SampledEdges:
    return request.adjacency.sample_edges(request.nodes, request.degrees)


def create_hop_sampler(
    options: settings.Neighbors | settings.Importance | settings.Layerwise,
) -> HopSampler:
    if isinstance(options, settings.Importance):
        return partial(sample_important_neighbors, options)
    if isinstance(options, settings.Layerwise):
        return partial(sample_layerwise_edges, options)
    return partial(sample_neighbors, options)


def _get_hop_fanout(sizes: settings.Fanouts, hop: Hop) -> int | Literal["all"]:
    """Return the fanout of `hop`; "all" for the hops that time cutoffs add for weighted degrees."""
    return sizes[hop.level] if hop.level < len(sizes) else "all"


def _get_walk_arrays(adjacency: Adjacency, is_timed: bool) -> tuple[Indices, Array, Array]:
    times = adjacency.times if is_timed else None
    return adjacency.offsets, adjacency.sources, np.zeros(0) if times is None else times


def get_fanout(options: settings.Neighbors, hop: Hop) -> int | None:
    size = _get_hop_fanout(options.sizes, hop)
    return None if size == "all" else size


def sample_neighbors(options: settings.Neighbors, request: HopRequest) -> SampledEdges:
    """Hamilton, Ying and Leskovec (2017): a uniform subset of each node's edges, or the latest."""
    fanout = get_fanout(options, request.hop)
    if options.recent and fanout:
        return request.adjacency.take_latest_edges(request.nodes, request.degrees, fanout)
    return request.adjacency.sample_edges(request.nodes, request.degrees, fanout, request.seed)


def sample_important_neighbors(options: settings.Importance, request: HopRequest) -> SampledEdges:
    """Ying et al. (2018): the nodes most visited by random walks, weighted by visit count."""
    if request.hop.level >= len(options.sizes):
        all_edges = take_all_edges(request)
        return replace(all_edges, weights=np.ones(len(all_edges.sources), np.float32))
    adjacency, nodes, edges = request.adjacency, request.nodes, request.hop.edges
    size, max_visits = _get_hop_fanout(options.sizes, request.hop), options.walks * options.steps
    fanout = max_visits if size == "all" else min(size, max_visits)
    forward = _get_walk_arrays(adjacency, request.before is not None)
    excluded, backward = np.full(len(nodes), -1), (forward[0][:0], forward[1][:0], forward[2][:0])
    if edges.type.endpoints[0] is edges.type.endpoints[1]:
        # Visits to the start node count only if it has a self-loop.
        excluded = np.where(adjacency.lacks_self_loop(nodes, request.degrees), nodes, -1)
    else:
        reverse = request.graph.get_adjacency(edges, transposed=True)
        backward = _get_walk_arrays(reverse, request.before is not None)
    visited, histogram = np.zeros((2, max_visits + 1), np.int64)
    offsets = np.zeros(len(nodes) + 1, np.int64)
    sources, frequencies = (
        np.empty(len(nodes) * fanout, np.int64),
        np.empty(len(nodes) * fanout, np.float32),
    )
    loops.find_most_visited(
        nodes,
        excluded,
        np.full(len(nodes), np.inf) if request.before is None else request.before,
        forward,
        backward,
        (options.walks, options.steps, float(options.stop), fanout),
        request.seed,
        (np.zeros(adjacency.source_count, np.int32), visited, histogram),
        (offsets, sources, frequencies),
    )
    edge_count, targets = offsets[-1], np.arange(len(nodes)).repeat(np.diff(offsets))
    weights = frequencies[:edge_count] * request.degrees[targets]
    return SampledEdges(
        offsets, targets, sources[:edge_count], np.zeros(edge_count, np.int64), weights
    )


def sample_layerwise_edges(options: settings.Layerwise, request: HopRequest) -> SampledEdges:
    """Zou et al. (2019): sample nodes by squared column norm of the row-normalized adjacency.

    All edges from a sampled node into the layer are included.
    """
    all_edges, size = take_all_edges(request), _get_hop_fanout(options.sizes, request.hop)
    # A node has one row for each time cutoff.
    batch_nodes = request.batch_nodes if request.before is None else np.unique(request.batch_nodes)
    candidates, indices = index_unique_keys(
        all_edges.sources, request.adjacency.source_count, batch_nodes
    )
    batch_node_count = len(batch_nodes)
    norms = np.bincount(indices, 1 / request.degrees[all_edges.targets] ** 2, len(candidates))[
        batch_node_count:
    ]
    probabilities = np.ones(len(candidates))
    if size != "all" and size < len(norms):
        probabilities[batch_node_count:] = _compute_inclusion_probabilities(norms, size)
    # Systematic sampling preserves each inclusion probability and selects exactly `size` nodes.
    rng = np.random.default_rng(request.seed % 2**63)
    order, node_mask = rng.permutation(np.flatnonzero(probabilities < 1)), probabilities >= 1
    node_mask[order] = (
        np.diff(np.floor(probabilities[order].cumsum() + rng.random()), prepend=0) > 0
    )
    edge_mask = node_mask[indices]
    return all_edges.filter_edges(edge_mask, 1 / probabilities[indices[edge_mask]])


def _compute_inclusion_probabilities(scores: Array, total: int) -> Array:
    """Return probabilities proportional to `scores`, capped at 1, that sum to `total`."""
    sorted_scores = np.sort(scores)
    tail_sums = sorted_scores.cumsum()[::-1][:total]
    factors = (total - np.arange(total)) / tail_sums
    return np.asarray(
        np.minimum(scores * factors[np.argmax(factors * sorted_scores[::-1][:total] <= 1)], 1)
    )
