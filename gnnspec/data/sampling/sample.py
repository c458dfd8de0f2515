"""Expands seeds hop by hop into the inputs of a `Blocks` program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.passes.sampling.blocks import Blocks, Hop, Leaf
from gnnspec.core.schema import RECENCY, REPEATS
from gnnspec.core.settings import Neighbors
from gnnspec.data import Tensors
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.future_links import get_pair_events
from gnnspec.data.rng import generate_random_bits
from gnnspec.data.sampling import loops
from gnnspec.data.sampling.adjacency import SampledEdges, index_unique_keys
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.samplers import (
    HopRequest,
    HopSampler,
    get_fanout,
    sample_neighbors,
    take_all_edges,
)
from gnnspec.data.sampling.seeds import Query, Seeds

_EMPTY_INDICES = np.zeros(0, np.int64)
_DTYPES = {"float": np.float32, "int": np.int64, "class": np.int64, "bool": np.bool_}


PrecomputedLookup = Callable[[Node], Array]
"""Returns a value precomputed on the full graph. Only previously requested rows are valid."""


@dataclass(frozen=True)
class FullGraph:
    """The full graph, its attributes and its precomputed values."""

    graph: Graph
    tensors: Tensors
    get_precomputed: PrecomputedLookup

    def gather_value(self, node: Node, rows: Indices, before: Array | None = None) -> Array:
        dataset = self.graph.dataset
        if node.op == "input":
            if (
                not self.tensors.has_attribute(node.attrs.name)
                or not dataset.sets[get_domain_name(node)].count
            ):
                # State is zero-initialized, and an added self-loop reads a dummy row.
                return self.create_zeros(node, len(rows))
            if is_zero_copy(self.tensors, node):
                return _gather_rows(self.get_full_array(node), rows)
            cutoffs = None if before is None else np.nextafter(before, -np.inf)
            values = self.tensors.gather_attribute(node.attrs.name, rows, cutoffs)
            if before is not None and node.attrs.name.endswith(f".{RECENCY}"):
                values -= self._count_hidden_edges(node.args[0], rows, before)[:, None]
            return values
        if node.op != "degree":
            return _gather_rows(self.get_precomputed(node), rows)
        index = node.args[0]
        if index.op == "batch":
            degrees = np.diff(self.tensors.graph_offsets[format_set(index.args[0])])[rows]
        else:
            adjacency = self.graph.get_adjacency(index.args[0], transposed=index.op == "src")
            degrees = adjacency.compute_total_degrees(rows, before)
        return degrees.astype(np.float32)[:, None]

    def _count_hidden_edges(self, edges: Node, rows: Indices, before: Array) -> Indices:
        """For each of `rows`, count the hidden edges into its destination."""
        adjacency = self.graph.get_adjacency(edges)
        targets = self.graph.dataset.edges[format_set(edges)].index[1, rows]
        return adjacency.compute_degrees(targets) - adjacency.compute_degrees(targets, before)

    def get_full_array(self, node: Node) -> Array:
        """Return all rows without copying. Requires `is_zero_copy` to be true for `node`."""
        return (
            self.tensors.get_stored_array(node.attrs.name)
            if node.op == "input"
            else self.get_precomputed(node)
        )

    def create_zeros(self, node: Node, row_count: int) -> Array:
        steps = [len(self.graph.dataset.steps or ())] * node.type.timed
        return np.zeros((row_count, *steps, *node.type.features), _DTYPES[node.type.dtype])


def _gather_rows(stored: Array, rows: Indices) -> Array:
    if stored.dtype != np.float32 or not stored.flags.c_contiguous or not len(rows):
        return stored.take(rows, axis=0)
    flat, output = (
        stored.reshape(len(stored), -1),
        np.empty((len(rows), *stored.shape[1:]), np.float32),
    )
    flat.flags.writeable = False
    loops.gather_rows(flat, np.require(rows, np.int64, ["C", "W"]), output.reshape(len(rows), -1))
    return output


def is_zero_copy(tensors: Tensors, node: Node) -> bool:
    """Whether `node` is stored in the dtype and layout that the model takes."""
    if node.op != "input":
        return node.op != "degree" and node.type.dtype == "float"
    return (
        tensors.has_attribute(node.attrs.name)
        and tensors.get_stored_array(node.attrs.name).dtype == np.float32
    )


class Sample:
    """The nodes of each level and the edges of each hop. Seed nodes come first, in order."""

    def __init__(
        self, blocks: Blocks, full_graph: FullGraph, query: Query, sampler: HopSampler, seed: int
    ) -> None:
        self.blocks, self.full_graph, self._query = blocks, full_graph, query
        self._sampler, self._seed, self._depth = sampler, seed, blocks.depth
        self._node_counts = {
            name: nodes.count for name, nodes in full_graph.graph.dataset.nodes.items()
        }
        # Each (timestamp, node) pair has a row, with key time_index * node_count + node.
        times = [seeds.before for seeds in query.values() if seeds.before is not None]
        self._times = np.unique(np.concatenate([*times, [np.inf]])) if times else None
        self._keys = dict.fromkeys(self._node_counts, _EMPTY_INDICES)
        self._level_sizes: list[dict[str, int]] = []
        self.endpoints: dict[Hop, tuple[Indices, Indices]] = {}
        self.sampled_edges: dict[Hop, SampledEdges] = {}

        for name in self._node_counts.keys() & query.keys():
            self._keys[name] = self._encode_keys(name, query[name].ids, query[name].before)
        for hop in (hop for hop in blocks.hops if hop.is_query):
            seeds = query.get(
                format_set(hop.edges), Seeds(np.zeros((2, 0), np.int64), _EMPTY_INDICES)
            )
            source, target = (
                self._insert_keys(
                    format_set(endpoint), self._encode_keys(format_set(endpoint), ids, seeds.before)
                )
                for endpoint, ids in zip(hop.edges.type.endpoints, seeds.ids, strict=True)
            )
            self.endpoints[hop] = source, target
        for level in range(self._depth + 1):
            self._level_sizes.append({name: len(keys) for name, keys in self._keys.items()})
            for hop_index, hop in enumerate(blocks.hops):
                if hop.level == level and not hop.is_query:
                    self._sample_hop(hop, sampler, generate_random_bits(seed, hop_index))

    def resample_blocks(self, blocks: Blocks) -> "Sample":
        """Repeat the sampling with the same seed for an equivalent `blocks` program."""
        return Sample(blocks, self.full_graph, self._query, self._sampler, self._seed)

    def get_nodes(self, name: str, level: int) -> tuple[Indices, Array | None]:
        """Return each row's node ID in the full graph and its time cutoff."""
        keys = self._keys[name][: self._level_sizes[level][name]]
        if self._times is None:
            return keys, None
        time_indices, nodes = np.divmod(keys, self._node_counts[name])
        return nodes, self._times[time_indices]

    def count_rows(self, leaf: Leaf) -> int:
        if leaf.placement is None:
            return self.full_graph.graph.dataset.graphs.count
        assert isinstance(leaf.placement, int)
        name = format_set(leaf.node)
        return (
            self._node_counts
            if self._uses_full_graph(name, leaf.placement)
            else self._level_sizes[leaf.placement]
        )[name]

    def build_input(self, leaf: Leaf) -> Array:
        kind, node, location = leaf
        if kind == "count":
            return np.array(self.count_rows(leaf))
        if isinstance(location, Hop):
            return self._build_edge_input(leaf, location)
        if location is None:
            return self.full_graph.gather_value(
                node, np.arange(self.full_graph.graph.dataset.graphs.count)
            )
        if kind == "value" and self._uses_full_graph(get_domain_name(node), location):
            return self.full_graph.get_full_array(node)
        if kind == "value":
            return self.full_graph.gather_value(
                node, *self.get_nodes(get_domain_name(node), location)
            )
        nodes, _ = self.get_nodes(format_set(node), location)
        graph = self.full_graph.graph.dataset.nodes[format_set(node)].graph
        return np.zeros_like(nodes) if graph is None else graph[nodes]

    def build_feed(self) -> dict[str, Array]:
        return {name: self.build_input(leaf) for name, leaf in self.blocks.leaves.items()}

    def _uses_full_graph(self, name: str, level: int) -> bool:
        return level == self._depth and name in self.blocks.in_place

    def _build_edge_input(self, leaf: Leaf, hop: Hop) -> Array:
        if leaf.kind == "index":
            return np.stack(self.endpoints[hop])
        if leaf.kind == "weight":
            sampled_edges = self.sampled_edges[hop]
            return np.asarray(
                sampled_edges.scales if sampled_edges.weights is None else sampled_edges.weights,
                np.float32,
            )[:, None]
        if hop.is_query and leaf.node.op == "input" and leaf.node.attrs.name.endswith(REPEATS):
            seeds = self._query.get(
                name := format_set(hop.edges), Seeds(np.zeros((2, 0), np.int64))
            )
            events = get_pair_events(self.full_graph.graph.dataset, name.removesuffix(".pairs"))
            return events.summarize_repeats(seeds.ids)
        if hop.is_query:
            rows = (
                self._query[name].rows
                if (name := format_set(hop.edges)) in self._query
                else _EMPTY_INDICES
            )
            assert rows is not None
        else:
            rows = self.full_graph.graph.get_adjacency(hop.edges).get_edge_rows(
                self.sampled_edges[hop]
            )
        if leaf.kind == "is_loop":
            return (rows < 0).astype(np.float32)[:, None]
        _, before = self.get_nodes(format_set(hop.edges.type.endpoints[1]), hop.level)
        before = None if before is None else before[self.endpoints[hop][1]]
        return self.full_graph.gather_value(leaf.node, np.maximum(rows, 0), before)

    def _encode_keys(self, name: str, nodes: Indices, before: Array | None) -> Indices:
        if self._times is None:
            return np.array(nodes, np.int64)
        time_indices = self._times.searchsorted(np.inf if before is None else before)
        return np.asarray(time_indices * self._node_counts[name] + nodes)

    def _insert_keys(self, name: str, keys: Array) -> Indices:
        """Return the row index of each key, appending rows for new keys."""
        limit = self._node_counts[name] * (1 if self._times is None else len(self._times))
        self._keys[name], indices = index_unique_keys(keys, limit, self._keys[name])
        return indices

    def _sample_hop(self, hop: Hop, sampler: HopSampler, seed: int) -> None:
        source, target = map(format_set, hop.edges.type.endpoints)
        graph, (nodes, before) = self.full_graph.graph, self.get_nodes(target, hop.level)
        adjacency = graph.get_adjacency(hop.edges)
        degrees = adjacency.compute_degrees(nodes, before)
        batch_nodes, _ = self.get_nodes(source, hop.level)
        sampled_edges = sampler(HopRequest(graph, hop, nodes, degrees, batch_nodes, seed, before))
        if adjacency.original_positions is not None and self.blocks.reads_edge_order:
            sampled_edges = sampled_edges.sort_edges(
                adjacency.original_positions[sampled_edges.positions]
            )
        if adjacency.adds_loops:
            sampled_edges = sampled_edges.add_self_loops(
                nodes, adjacency.lacks_self_loop(nodes, degrees)
            )
        self.sampled_edges[hop] = sampled_edges
        if self._uses_full_graph(source, hop.source_level):
            self.endpoints[hop] = sampled_edges.sources, sampled_edges.targets
            return
        keys = sampled_edges.sources
        if before is not None:
            time_indices = self._keys[target][: len(nodes)] // max(self._node_counts[target], 1)
            keys = keys + (time_indices * self._node_counts[source])[sampled_edges.targets]
        self.endpoints[hop] = self._insert_keys(source, keys), sampled_edges.targets


class _EdgeLimitError(Exception):
    pass


def build_bounded_sample(
    blocks: Blocks,
    full_graph: FullGraph,
    query: Query,
    max_edges: int,
    recent_neighbors: Neighbors | None = None,
) -> Sample | None:
    """Return the full or `recent` receptive field, or None if a hop exceeds `max_edges`."""

    def take_edges(request: HopRequest) -> SampledEdges:
        fanout = get_fanout(recent_neighbors, request.hop) if recent_neighbors else None
        degrees = request.degrees if fanout is None else request.degrees.clip(max=fanout)
        if degrees.sum() > max_edges:
            raise _EdgeLimitError
        return (
            sample_neighbors(recent_neighbors, request)
            if recent_neighbors
            else take_all_edges(request)
        )

    if sum(map(len, query.values())) > max_edges:
        return None
    try:
        return Sample(blocks, full_graph, query, take_edges, 0)
    except _EdgeLimitError:
        return None


class Runner(Protocol):
    def specialize_blocks(self, blocks: Blocks) -> Blocks:
        """Return an equivalent program that is optimized for this runner."""

    def run_inference(self, sample: Sample) -> Mapping[str, Array]:
        """Run `sample.blocks` in evaluation mode."""


def get_domain_name(value: Node) -> str:
    assert value.domain is not None
    return format_set(value.domain)
