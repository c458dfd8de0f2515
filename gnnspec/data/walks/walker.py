"""Random walks for DeepWalk (Perozzi et al., 2014) and node2vec (Grover and Leskovec, 2016)."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from gnnspec.data.dataset import Array, Indices
from gnnspec.data.rng import (
    build_alias_tables,
    compile_inline,
    compile_kernel,
    generate_random_bits,
    prefetch,
    sample_index,
    sample_uniform,
)

END = -1
"""Pads a walk after it reaches a node with no outgoing edges."""

_WALK_BATCH_SIZE = 128
"""The number of walks advanced in lockstep, so that their memory loads overlap."""
_STEPS_PER_TASK = 1 << 15
_MAX_REJECTIONS = 24
"""After this many rejections plus degree / 8, a step falls back to inverse-CDF sampling."""


class Walker:
    """Second-order random walks with return parameter `p` and in-out parameter `q`.

    With previous node `t`, an edge's probability is proportional to its weight, times `1 / p` if it
    returns to `t`, or times `1 / q` if it leads to another node that is not a neighbor of `t`.
    """

    def __init__(
        self,
        index: Indices,
        node_count: int,
        weights: Array | None = None,
        p: float = 1,
        q: float = 1,
    ) -> None:
        if weights is not None:
            index, weights = index[:, weights > 0], weights[weights > 0].astype(np.float64)
        order = np.argsort(index[0] * node_count + index[1], kind="stable")
        self.weighted_in_degrees = np.bincount(index[1], weights, node_count)
        """Weighted in-degree of each node, roughly proportional to its visit frequency."""
        self.offsets = np.append(0, np.bincount(index[0], minlength=node_count).cumsum())
        targets = index[1, order].astype(np.int32)
        weights = np.zeros(0) if weights is None else weights[order]
        self._bias = np.array([1 / p, 1, 1 / q]) / max(1, 1 / q)
        self._graph = _WalkGraph(
            self.offsets,
            targets,
            weights,
            *build_alias_tables(self.offsets if len(weights) else self.offsets[:1], weights),
            _compute_return_fractions(self.offsets, targets, weights)
            if self._bias[0] > 1
            else np.zeros(0, "f4"),
            _build_edge_filter(self.offsets, targets) if q != 1 else np.zeros(0, np.uint8),
        )

    def generate_walks(
        self, starts: Indices, steps: int, seed: int, executor: Executor | None = None
    ) -> Array:
        """Return `[starts, steps + 1]` node IDs. A walk depends only on `seed` and its row."""
        walks = np.empty((len(starts), steps + 1), np.int32)
        walks[:, 0] = starts
        chunk_size = max(_WALK_BATCH_SIZE, _STEPS_PER_TASK // steps)

        def generate_chunk(first_row: int) -> None:
            if (self._bias == 1).all():
                _generate_unbiased_walks(
                    self._graph, walks[first_row : first_row + chunk_size], seed, first_row
                )
            else:
                _generate_biased_walks(
                    self._graph,
                    self._bias,
                    walks[first_row : first_row + chunk_size],
                    seed,
                    first_row,
                )

        list((executor.map if executor else map)(generate_chunk, range(0, len(walks), chunk_size)))
        return walks


class _WalkGraph(NamedTuple):
    """CSR by source with sampling tables. Unused arrays are empty."""

    offsets: Indices
    targets: Array
    weights: Array
    accept_probabilities: Array
    aliases: Array
    return_fractions: Array
    edge_filter: Array


@compile_kernel
def _generate_unbiased_walks(graph: _WalkGraph, walks: Array, seed: int, first_row: int) -> None:
    offsets, targets, _, accept_probabilities, aliases, _, _ = graph
    streams, edges = np.empty((2, _WALK_BATCH_SIZE), np.int64)
    for base in range(0, len(walks), _WALK_BATCH_SIZE):
        rows = walks[base : base + _WALK_BATCH_SIZE]
        for walk_index in range(len(rows)):
            streams[walk_index] = generate_random_bits(seed, first_row + base + walk_index)
        for step in range(1, walks.shape[1]):
            for walk_index in range(len(rows)):
                current, edges[walk_index] = rows[walk_index, step - 1], END
                degree = 0 if current == END else offsets[current + 1] - offsets[current]
                if degree:
                    edges[walk_index] = sample_index(
                        offsets[current],
                        degree,
                        accept_probabilities,
                        aliases,
                        sample_uniform(streams[walk_index], step),
                    )
                    prefetch(targets, edges[walk_index])
            for walk_index in range(len(rows)):
                rows[walk_index, step] = (
                    END if edges[walk_index] == END else targets[edges[walk_index]]
                )


@compile_kernel
def _generate_biased_walks(
    graph: _WalkGraph, bias: Array, walks: Array, seed: int, first_row: int
) -> None:
    """Rejection sampling: propose an edge by weight and accept it with probability `bias`.

    `max(neighbor_bias, distant_bias)` is 1. The part of `return_bias` above 1 is sampled
    separately, as in KnightKing (Yang et al., 2019), so a small `p` does not lower the acceptance
    rate of other edges.
    """
    offsets, targets, _, accept_probabilities, aliases, return_fractions, edge_filter = graph
    return_bias, neighbor_bias, distant_bias = bias[0], bias[1], bias[2]
    min_bias, steps = min(neighbor_bias, distant_bias), walks.shape[1] - 1
    streams, step_counts, rejections, edges = np.empty((4, _WALK_BATCH_SIZE), np.int64)
    previous, current, proposals, active, pending = np.empty((5, _WALK_BATCH_SIZE), np.uint32)
    is_accepted, excess = np.empty(_WALK_BATCH_SIZE, np.bool_), np.zeros(_WALK_BATCH_SIZE)
    for base in range(0, len(walks), _WALK_BATCH_SIZE):
        rows = walks[base : base + _WALK_BATCH_SIZE]
        rows[:, 1:] = END
        count, counter = len(rows), 0
        for walk_index in range(count):
            streams[walk_index], step_counts[walk_index], rejections[walk_index] = (
                generate_random_bits(seed, first_row + base + walk_index),
                0,
                0,
            )
            active[walk_index], previous[walk_index], current[walk_index], excess[walk_index] = (
                walk_index,
                rows[walk_index, 0],
                rows[walk_index, 0],
                0,
            )
        while count:
            active_count, counter = 0, counter + 3
            for walk_index in active[:count]:
                first, degree = (
                    offsets[current[walk_index]],
                    offsets[current[walk_index] + 1] - offsets[current[walk_index]],
                )
                if degree and step_counts[walk_index] < steps:
                    edges[walk_index] = sample_index(
                        first,
                        degree,
                        accept_probabilities,
                        aliases,
                        sample_uniform(streams[walk_index], counter),
                    )
                    prefetch(targets, edges[walk_index])
                    active[active_count] = walk_index
                    active_count += 1
            count, pending_count = active_count, 0
            for walk_index in active[:count]:
                proposals[walk_index] = targets[edges[walk_index]]
            for walk_index in active[:count]:
                variate = (
                    sample_uniform(streams[walk_index], counter + 1) * (1 + excess[walk_index])
                    if step_counts[walk_index]
                    else -1.0
                )
                proposals[walk_index] = (
                    previous[walk_index] if variate >= 1 else proposals[walk_index]
                )
                is_return = proposals[walk_index] == previous[walk_index]
                is_accepted[walk_index] = (is_return & (variate < return_bias)) | (
                    ~is_return & (variate < min_bias)
                )
                pending[pending_count] = walk_index
                pending_count += ~is_return & ~is_accepted[walk_index]
            filter_hits = 0
            for walk_index in pending[:pending_count]:
                byte, bit = _hash_edge(
                    len(edge_filter), previous[walk_index], proposals[walk_index]
                )
                is_accepted[walk_index], pending[filter_hits] = (
                    neighbor_bias < distant_bias,
                    walk_index,
                )
                filter_hits += edge_filter[byte] & bit != 0
            for walk_index in pending[:filter_hits]:
                is_accepted[walk_index] ^= (
                    _find_edge(offsets, targets, previous[walk_index], proposals[walk_index]) >= 0
                )
            for walk_index in active[:count]:
                rejections[walk_index] += 1
                if rejections[walk_index] > _MAX_REJECTIONS and not is_accepted[walk_index]:
                    degree = offsets[current[walk_index] + 1] - offsets[current[walk_index]]
                    if rejections[walk_index] > _MAX_REJECTIONS + degree // 8:
                        variate = sample_uniform(streams[walk_index], counter + 2)
                        edges[walk_index] = _sample_step_by_cdf(
                            graph, bias, previous[walk_index], current[walk_index], variate
                        )
                        proposals[walk_index], is_accepted[walk_index] = (
                            targets[edges[walk_index]],
                            True,
                        )
            active_count = 0
            for walk_index in active[:count]:
                pending[active_count] = walk_index
                active_count += is_accepted[walk_index]
            for walk_index in pending[:active_count]:
                if len(return_fractions):
                    edge = edges[walk_index]
                    if targets[edge] != proposals[walk_index]:
                        edge = _find_edge(
                            offsets, targets, current[walk_index], proposals[walk_index]
                        )
                    excess[walk_index] = (return_bias - 1) * return_fractions[edge]
                (
                    previous[walk_index],
                    current[walk_index],
                    step_counts[walk_index],
                    rejections[walk_index],
                ) = (
                    current[walk_index],
                    proposals[walk_index],
                    step_counts[walk_index] + 1,
                    0,
                )
                rows[walk_index, step_counts[walk_index]] = current[walk_index]


@compile_inline
def _find_edge(offsets: Indices, targets: Array, source: int, target: int) -> int:
    """Binary-search for the last edge from `source` to `target`; return -1 if there is none."""
    low, size = offsets[source], offsets[source + 1] - offsets[source]
    while size > 1:
        half = size >> 1
        low += half * (targets[low + half] <= target)
        size -= half
    return int(low) if size and targets[low] == target else -1


@compile_kernel
def _sample_step_by_cdf(
    graph: _WalkGraph, bias: Array, previous: int, current: int, variate: float
) -> int:
    """Sample the biased distribution by inverse CDF, in time independent of `bias`."""
    offsets, targets, weights = graph[:3]
    first, degree = offsets[current], offsets[current + 1] - offsets[current]
    cumulative_weights, total = np.empty(degree), 0.0
    for index in range(degree):
        target = targets[first + index]
        kind = (
            0
            if target == previous
            else 1
            if _find_edge(offsets, targets, previous, target) >= 0
            else 2
        )
        total += bias[kind] * (weights[first + index] if len(weights) else 1.0)
        cumulative_weights[index] = total
    index = 0
    while index < degree - 1 and cumulative_weights[index] <= variate * total:
        index += 1
    return int(first + index)


@compile_kernel
def _compute_return_fractions(offsets: Indices, targets: Array, weights: Array) -> Array:
    """For each edge u -> v, compute the fraction of v's outgoing weight that returns to u."""
    fractions = np.zeros(len(targets), np.float32)
    for node in range(len(offsets) - 1):
        total = parallel_weight = 0.0
        for edge in range(offsets[node], offsets[node + 1]):
            total += weights[edge] if len(weights) else 1.0
        for edge in range(offsets[node], offsets[node + 1]):
            parallel_weight += weights[edge] if len(weights) else 1.0
            if edge + 1 == offsets[node + 1] or targets[edge + 1] != targets[edge]:
                reverse_edge = _find_edge(offsets, targets, targets[edge], node)
                while reverse_edge >= offsets[targets[edge]] and targets[reverse_edge] == node:
                    fractions[reverse_edge] = parallel_weight / total
                    reverse_edge -= 1
                parallel_weight = 0.0
    return fractions


@compile_kernel
def _build_edge_filter(offsets: Indices, targets: Array) -> Array:
    """Build a Bloom filter that skips the binary search for 15 of 16 non-edges."""
    bits = np.zeros(2 * len(targets) + 1, np.uint8)
    for node in range(len(offsets) - 1):
        for target in targets[offsets[node] : offsets[node + 1]]:
            byte, bit = _hash_edge(len(bits), node, target)
            bits[byte] |= bit
    return bits


@compile_inline
def _hash_edge(size: int, source: int, target: int) -> tuple[int, int]:
    return int(sample_uniform(source, target) * size), 1 << (target & 7)
