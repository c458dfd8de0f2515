"""Skip-gram with negative sampling (Mikolov et al., 2013), by in-place SGD on two tables.

Nodes are partitioned into groups. Threads run concurrently only on blocks of pairs that share no
table row, so the result is independent of thread scheduling.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gnnspec.data.dataset import Array, Indices
from gnnspec.data.rng import (
    build_alias_tables,
    compile_kernel,
    prefetch,
    sample_index,
    sample_uniform,
)
from gnnspec.data.walks.walker import END

NEGATIVE_WEIGHT = 5
"""Loss weight of each negative sample; the number of samples is divided by the same factor."""
_FLOATS_PER_LINE = 16
_MAX_THREADS = 8
"""Every block scans all walks, so more groups would only increase the scan cost."""

Block = tuple[int, int]
"""(group of the center nodes, group of the context and negative nodes)."""


class _NoiseDistribution(NamedTuple):
    """The negative-sampling distribution restricted to one group, as alias tables."""

    nodes: Indices
    accept_probabilities: Array
    aliases: Array
    samples_per_pair: float


class SkipGram:
    def __init__(
        self, noise: Array, negatives: int, thread_count: int, tied: bool, seed: int
    ) -> None:
        """`noise` is the negative-sampling distribution; `tied` means one shared table."""
        thread_count = min(thread_count, _MAX_THREADS)
        group_count = 2 * thread_count if tied and thread_count > 1 else thread_count
        self._groups = (np.random.default_rng(seed).permutation(len(noise)) % group_count).astype(
            np.int8
        )
        self._rounds = schedule_rounds(group_count, tied)
        self._noise = []
        for group in range(group_count):
            nodes = np.flatnonzero((self._groups == group) & (noise > 0))
            tables = build_alias_tables(np.array([0, len(nodes)]), noise[nodes])
            self._noise.append(
                _NoiseDistribution(nodes, *tables, noise[nodes].sum() * negatives / NEGATIVE_WEIGHT)
            )

    def train_walks(
        self,
        centers: Array,
        contexts: Array,
        walks: Array,
        radii: Array,
        learning_rate: float,
        rng: np.random.Generator,
        executor: Executor | None = None,
    ) -> tuple[float, int]:
        """Train on each walk node paired with the nodes within its window radius.

        Returns the loss summed over positive and negative pairs, and the positive pair count.
        """
        groups = np.where(walks == END, np.int8(END), self._groups[walks])
        kernel = _build_kernel(centers.shape[1])

        def run_block(block: Block, seed: int) -> Any:
            noise = self._noise[block[1]]
            return kernel(
                centers, contexts, walks, groups, radii, *block, noise, learning_rate, seed
            )

        results = []
        for blocks in self._rounds:
            seeds = rng.integers(2**63, size=len(blocks))
            results += list((executor.map if executor else map)(run_block, blocks, seeds))
        return sum(loss for loss, _ in results), sum(pairs for _, pairs in results)


def schedule_rounds(group_count: int, is_tied: bool) -> list[list[Block]]:
    """Schedule all blocks into rounds such that the blocks of a round share no table row."""
    schedule: list[tuple[list[Block], set[int]]] = []
    for shift, center in product(range(group_count), repeat=2):
        context = (center + shift) % group_count
        rows = {center, context if is_tied else group_count + context}
        available_round = next((round_ for round_ in schedule if round_[1].isdisjoint(rows)), None)
        if available_round is None:
            schedule.append(available_round := ([], set()))
        available_round[0].append((center, context))
        available_round[1].update(rows)
    return [blocks for blocks, _ in schedule]


@cache
def _build_kernel(width: int) -> Callable[..., tuple[float, int]]:
    """Specialize the kernel on `width`, so that the per-row loops unroll and vectorize."""

    @compile_kernel
    def train_block(
        centers: Array,
        contexts: Array,
        walks: Array,
        groups: Array,
        radii: Array,
        center_group: int,
        context_group: int,
        noise: _NoiseDistribution,
        learning_rate: float,
        seed: int,
    ) -> tuple[float, int]:
        nodes, accept_probabilities, aliases, samples_per_pair = noise
        length, max_window = walks.shape[1], 2 * int(radii.max())
        max_targets = max_window + int(max_window * samples_per_pair) + 2
        targets = np.empty((length, max_targets), np.uint32)
        sources, positive_counts, counts = np.empty((3, length + 1), np.uint32)
        steps, center_update = np.empty(max_targets, np.float32), np.empty(width, np.float32)
        loss, pair_count, counter = 0.0, 0, 0
        for walk_index in range(len(walks)):
            walk, group, size, center_count = walks[walk_index], groups[walk_index], length, 0
            while walk[size - 1] == END:
                size -= 1
            # Collect the rows of the entire walk first, so that they can be prefetched.
            for i in range(size):
                if group[i] == center_group:
                    low, high = (
                        max(0, i - radii[walk_index, i]),
                        min(size, i + radii[walk_index, i] + 1),
                    )
                    count = 0
                    for j in range(low, high):
                        targets[center_count, count] = walk[j]
                        count += (group[j] == context_group) & (j != i)
                    sources[center_count], positive_counts[center_count] = walk[i], count
                    counter += 1
                    for _ in range(
                        int((high - low - 1) * samples_per_pair + sample_uniform(seed, counter))
                    ):
                        counter += 1
                        index = sample_index(
                            0,
                            len(nodes),
                            accept_probabilities,
                            aliases,
                            sample_uniform(seed, counter),
                        )
                        targets[center_count, count] = nodes[index]
                        count += 1
                    counts[center_count] = count
                    center_count += 1

            for center_index in range(center_count):
                if center_index + 1 < center_count:
                    for k in range(0, width, _FLOATS_PER_LINE):
                        prefetch(centers, sources[center_index + 1] * width + k)
                    for target_index in range(counts[center_index + 1]):
                        for k in range(0, width, _FLOATS_PER_LINE):
                            prefetch(contexts, targets[center_index + 1, target_index] * width + k)
                source, count, positive_count = (
                    sources[center_index],
                    counts[center_index],
                    positive_counts[center_index],
                )
                for target_index in range(count):
                    target, score = targets[center_index, target_index], np.float32(0)
                    for k in range(width):
                        score += centers[source, k] * contexts[target, k]
                    steps[target_index] = score
                for target_index in range(count):
                    sign, weight = (
                        (1, 1) if target_index < positive_count else (-1, NEGATIVE_WEIGHT)
                    )
                    margin = np.float32(sign) * steps[target_index]
                    odds = math.exp(-abs(margin))
                    loss += weight * (math.log(np.float32(1) + odds) - min(margin, 0))
                    steps[target_index] = (
                        learning_rate * sign * weight * (odds if margin > 0 else 1) / (1 + odds)
                    )
                for k in range(width):
                    center_update[k] = 0
                for target_index in range(count):
                    target, step = targets[center_index, target_index], steps[target_index]
                    for k in range(width):
                        previous_value = contexts[target, k]
                        center_update[k] += step * previous_value
                        contexts[target, k] = previous_value + step * centers[source, k]
                for k in range(width):
                    centers[source, k] += center_update[k]
                pair_count += positive_count
        return loss, pair_count

    return train_block
