"""GraphSAINT (Zeng et al., 2020): presampled subgraphs with node and pair occurrence counts.

Training samples from the same pool that was counted, so the normalization is exact.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gnnspec.core.settings import Subgraphs
from gnnspec.data import disk
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.sampling import loops
from gnnspec.data.sampling.adjacency import (
    Adjacency,
    SampledEdges,
    compute_offsets,
    index_unique_keys,
)
from gnnspec.data.sampling.samplers import HopRequest, HopSampler, take_all_edges


class SubgraphPool:
    def __init__(
        self, options: Subgraphs, relations: Sequence[Adjacency], node_count: int, seed: int
    ) -> None:
        rng, members, sizes = np.random.default_rng(seed), disk.ArrayBuilder(), []
        for _ in range(options.rounds):
            for roots in np.array_split(
                rng.permutation(node_count), -(-node_count // options.batch)
            ):
                visited = [roots]
                for _ in range(options.steps):
                    visited.append(_advance_walks(visited[-1], relations, rng))
                unique_nodes = index_unique_keys(np.concatenate(visited), node_count)[0]
                members.append_chunk(unique_nodes.astype(np.int32))
                sizes.append(len(unique_nodes))
        self._members = Adjacency(
            compute_offsets(np.array(sizes)), members.build_array(), node_count
        )
        self._subgraphs_by_node = self._members.build_transpose()
        self.node_count, self.size = node_count, len(sizes)
        self.subgraphs_per_epoch = max(1, round(node_count * self.size / sum(sizes)))
        """The number of subgraphs whose node counts sum to approximately `node_count`."""

    def get_members(self, subgraph: int) -> Indices:
        start, end = self._members.offsets[subgraph : subgraph + 2]
        return self._members.sources[start:end].astype(np.int64)

    def build_node_mask(self, subgraph: int) -> Mask:
        node_mask = np.zeros(self.node_count, bool)
        node_mask[self.get_members(subgraph)] = True
        return node_mask

    def count_occurrences(self, nodes: Indices) -> Indices:
        """Count the subgraphs that contain each node."""
        return self._subgraphs_by_node.compute_degrees(nodes)

    def count_pair_occurrences(self, first_nodes: Array, second_nodes: Array) -> Indices:
        """Count the subgraphs that contain each pair. Fastest when grouped by `first_nodes`."""
        pair_counts, subgraphs = np.empty(len(first_nodes), np.int64), self._subgraphs_by_node
        pairs = np.array([first_nodes, second_nodes], np.int64)
        markers = np.full(self.size, -1)
        loops.count_shared_subgraphs(
            pairs[0], pairs[1], subgraphs.offsets, subgraphs.sources, markers, pair_counts
        )
        return pair_counts

    def create_sampler(self, subgraph: int) -> HopSampler:
        return partial(self._sample_induced_edges, self.build_node_mask(subgraph))

    def _sample_induced_edges(self, node_mask: Mask, request: HopRequest) -> SampledEdges:
        all_edges = take_all_edges(request)
        edge_mask = node_mask[all_edges.sources]
        targets = request.nodes[all_edges.targets[edge_mask]]
        weights = self.count_occurrences(targets) / self.count_pair_occurrences(
            targets, all_edges.sources[edge_mask]
        )
        return all_edges.filter_edges(edge_mask, weights)


def _advance_walks(
    nodes: Indices, relations: Sequence[Adjacency], rng: np.random.Generator
) -> Indices:
    """Step along a uniformly random incoming edge. Nodes with in-degree 0 are unchanged."""
    degrees = [relation.compute_degrees(nodes) for relation in relations]
    choices = rng.integers(np.maximum(sum(degrees, np.zeros_like(nodes)), 1))
    next_nodes = nodes.copy()
    for relation, degree in zip(relations, degrees, strict=True):
        in_relation = (choices >= 0) & (choices < degree)
        next_nodes[in_relation] = relation.sources[
            relation.offsets[nodes[in_relation]] + choices[in_relation]
        ]
        choices -= degree
    return next_nodes
