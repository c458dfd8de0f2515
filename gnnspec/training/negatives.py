"""Negative sampling for link prediction."""

from collections.abc import Callable

import numpy as np

from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.inference.ranking import LinkCandidates

_MAX_SAMPLING_ATTEMPTS = 64
"""Rejection sampling limit. A source linked to nearly every node may get no negative."""


class NodeDistribution:
    """A distribution over the sorted `nodes`, proportional to `weights`."""

    def __init__(self, nodes: Indices, weights: Array) -> None:
        self._nodes, self._cdf = nodes, np.append(0, weights.cumsum())

    def sample_nodes(self, starts: Indices, stops: Indices, rng: np.random.Generator) -> Indices:
        """Sample one node from each range `[start, stop)`."""
        first, last = self._nodes.searchsorted([starts, stops])
        indices = self._cdf.searchsorted(rng.uniform(self._cdf[first], self._cdf[last]), "right")
        return np.asarray(self._nodes[np.minimum(indices, last) - 1])


def sample_negatives(
    candidates: LinkCandidates,
    sources: Indices,
    rng: np.random.Generator,
    distribution: NodeDistribution | None = None,
    is_rejected: Callable[[Indices, Indices], Mask] | None = None,
) -> tuple[Indices, Indices]:
    """Pair each source with a random node of its graph, uniformly unless `distribution` is given.

    Returns the accepted pairs and their indices in `sources`. `is_rejected` takes the candidate
    pairs and their indices.
    """
    starts, sizes = (bounds[sources] for bounds in candidates.ranges)
    pairs, pending = np.stack([sources, sources]), np.arange(len(sources))
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        first, size = starts[pending], sizes[pending]
        pairs[1, pending] = (
            distribution.sample_nodes(first, first + size, rng)
            if distribution
            else first + rng.integers(size)
        )
        pending = pending[is_rejected(pairs[:, pending], pending) if is_rejected else slice(0)]
        if not len(pending):
            break
    accepted_indices = np.delete(np.arange(len(sources)), pending)
    return pairs[:, accepted_indices], accepted_indices
