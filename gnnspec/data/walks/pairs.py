"""Extracts skip-gram (center, context) pairs from random walks."""

import numpy as np

from gnnspec.data.dataset import Array, Indices
from gnnspec.data.walks.walker import END


def extract_context_pairs(walks: Array, radii: Array) -> Indices:
    """Return `[2, pairs]`: each walk node paired with every node within its window radius."""
    pairs = []
    for distance in range(1, min(int(radii.max()), walks.shape[1] - 1) + 1):
        earlier_nodes, later_nodes = walks[:, :-distance], walks[:, distance:]
        forward = (later_nodes != END) & (radii[:, :-distance] >= distance)
        backward = (later_nodes != END) & (radii[:, distance:] >= distance)
        pairs += [
            (earlier_nodes[forward], later_nodes[forward]),
            (later_nodes[backward], earlier_nodes[backward]),
        ]
    return np.hstack(pairs, dtype=np.int64)
