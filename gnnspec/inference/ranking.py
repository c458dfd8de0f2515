"""Scores and ranks candidate links, for both training and serving."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gnnspec.data import Dataset
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.runtime.interface import Interface

Scorer = Callable[[Indices], Array]
"""Maps pairs `[2, Q]` to logits `[Q]`."""
Factorizer = Callable[[Indices], Mapping[str, Array]]
"""Maps pairs `[2, Q]` to the outputs of a factorized score: `dst.query`, `dst.candidates`, ..."""

LOGITS_PER_CHUNK = 1 << 21
_PAIRS_PER_CALL = 500_000
_GROUPS_PER_RESULT = 16


def get_pairs_input_name(edge_set: str) -> str:
    return f"{edge_set}.pairs.index"


def create_empty_pairs_feed(interface: Interface) -> dict[str, Array]:
    """Return the inputs for zero query pairs, on every edge set that has them."""
    return {
        x.name: np.zeros((2, 0) if x.role == "index" else (0, *x.shape), x.dtype)
        for x in interface.inputs
        if x.set.endswith(".pairs")
    }


@dataclass(frozen=True)
class LinkCandidates:
    """The candidate destinations of each source node: the other nodes in the same graph."""

    dataset: Dataset
    edge_set: str

    @cached_property
    def undirected(self) -> bool:
        return self.dataset.edges[self.edge_set].reverse_edge_index is not None

    @cached_property
    def ranges(self) -> tuple[Indices, Indices]:
        """Per source, the first candidate destination and the candidate count."""
        edges = self.dataset.edges[self.edge_set]
        sources, targets = self.dataset.nodes[edges.source], self.dataset.nodes[edges.target]
        if sources.graph is None or targets.graph is None:
            return np.zeros(sources.count, np.int64), np.full(sources.count, targets.count)
        starts = targets.graph.searchsorted(sources.graph, "left")
        return starts, targets.graph.searchsorted(sources.graph, "right") - starts

    @cached_property
    def _destination_times(self) -> Array:
        return self.dataset.compute_visibility_times(self.dataset.edges[self.edge_set].target)

    def encode_pairs(self, pairs: Indices) -> Indices:
        """Encode each ordered pair as an integer key that sorts by source."""
        width = self.dataset.nodes[self.dataset.edges[self.edge_set].target].count
        return np.asarray(pairs[0] * width + pairs[1])

    def is_loop(self, pairs: Indices) -> Mask:
        edges = self.dataset.edges[self.edge_set]
        return np.asarray((pairs[0] == pairs[1]) & (edges.source == edges.target))

    def score_pairs(self, scorer: Scorer, pairs: Indices) -> Array:
        """Score `pairs` in bounded-size chunks, averaging both directions if undirected."""
        call_count = max(1, -(-pairs.shape[1] // _PAIRS_PER_CALL))
        logits = []
        for chunk in np.array_split(pairs, call_count, axis=1):
            queries = np.hstack([chunk, chunk[::-1]] if self.undirected else [chunk])
            logits.append(scorer(queries).reshape(1 + self.undirected, -1).mean(axis=0))
        return np.concatenate(logits)

    def find_top_pairs(
        self,
        scorer: Scorer,
        sources: Indices,
        excluded_edges: Indices,
        count: int,
        factorizer: Factorizer | None = None,
        cutoffs: Array | None = None,
    ) -> tuple[Indices, Array]:
        """Return each source's top `count` pairs and logits, in descending order of logit.

        `excluded_edges` are skipped. `sources` must be sorted in ascending order. With a
        `factorizer`, `scorer` runs only on the pairs that are returned. `cutoffs` has a time for
        each source node, and later destinations are skipped.
        """
        starts, sizes = self.ranges
        width = max(1, int(sizes.max(initial=0)))
        excluded_edges = excluded_edges[:, np.isin(excluded_edges[0], sources)]
        excluded_edges = excluded_edges[:, np.argsort(excluded_edges[0], kind="stable")]
        is_dense = self.dataset.graphs.count == 1 and len(sources) and sizes.any()
        factors = self._compute_factors(factorizer, sources) if factorizer and is_dense else None
        best_pairs, best_logits = [np.zeros((2, 0), np.int64)], [np.zeros(0, np.float32)]
        chunk_size = max(1, (LOGITS_PER_CHUNK if factors else _PAIRS_PER_CALL) // width)
        for first in range(0, len(sources), chunk_size):
            chunk = sources[first : first + chunk_size]
            chunk_edges = excluded_edges[
                :, slice(*excluded_edges[0].searchsorted([chunk[0], chunk[-1] + 1]))
            ]
            loops = np.stack([chunk, chunk])
            chunk_edges = np.hstack([chunk_edges, loops[:, self.is_loop(loops)]])
            excluded_indices = (
                chunk.searchsorted(chunk_edges[0]),
                chunk_edges[1] - starts[chunk_edges[0]],
            )
            if factors:
                logits = factors[0][first : first + chunk_size] @ factors[1].T
                logits[excluded_indices] = -np.inf
            else:
                candidate_mask = np.arange(width) < sizes[chunk, None]
                candidate_mask[excluded_indices] = False
                row, column = np.nonzero(candidate_mask)
                logits = np.full(candidate_mask.shape, -np.inf, np.float32)
                logits[candidate_mask] = self.score_pairs(
                    scorer, np.stack([chunk[row], starts[chunk][row] + column])
                )
            if cutoffs is not None and len(times := self._destination_times):
                chunk_times = times.take(starts[chunk, None] + np.arange(width), mode="clip")
                logits[chunk_times > cutoffs[chunk, None]] = -np.inf
            row, column = find_top_k(logits, count)
            best_pairs.append(np.stack([chunk[row], starts[chunk][row] + column]))
            best_logits.append(logits[row, column])
        pairs = np.hstack(best_pairs)
        if not factors:
            return pairs, np.concatenate(best_logits)
        # The factors omit a constant for each source.
        logits = self.score_pairs(scorer, pairs)
        order = np.lexsort((-logits, pairs[0]))
        return pairs[:, order], logits[order]

    def _compute_factors(self, factorizer: Factorizer, sources: Indices) -> tuple[Array, Array]:
        """Return a query for each source and a vector for each destination node."""
        # The node at the ranked endpoint is not read.
        outputs = factorizer(np.stack([sources, sources * self.undirected]))
        queries, candidates = outputs["dst.query"], outputs["dst.candidates"]
        if not self.undirected:
            return queries, candidates
        if np.array_equal(candidates, outputs["src.candidates"]):
            return queries + outputs["src.query"], candidates
        return (
            np.hstack([queries, outputs["src.query"]]),
            np.hstack([candidates, outputs["src.candidates"]]),
        )


def find_top_k(values: Array, count: int) -> tuple[Indices, Indices]:
    """Return the sorted indices of each row's top `count` values above -inf; ties keep order."""
    # The top values of any subset of a row bound its top values from below. Maxima over strided
    # groups are a tight bound, and take one vectorized pass.
    group_size = max(1, values.shape[1] // (_GROUPS_PER_RESULT * count))
    group_count = values.shape[1] // group_size
    groups = values[:, : group_size * group_count].reshape(len(values), group_size, group_count)
    pivot_index = max(group_count - count, 0)
    threshold = np.partition(groups.max(axis=1), pivot_index, axis=1)[:, pivot_index, None]
    threshold = np.maximum(threshold, np.finfo(values.dtype).min)
    row, column = np.divmod(np.flatnonzero(values >= threshold), values.shape[1])
    order = np.lexsort((-values[row, column], row))
    row, column = row[order], column[order]
    in_top_k = np.arange(len(row)) - row.searchsorted(row) < count
    return row[in_top_k], column[in_top_k]
