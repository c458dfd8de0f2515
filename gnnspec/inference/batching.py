"""Chooses the inference batch size, in graphs."""

from gnnspec.data import Dataset

_ROWS_PER_CALL = 50_000
_SEARCH_EDGES_PER_NODE = 32
"""Assumed for data without edges, where the model builds them with `radius` or `nearest`."""


def choose_inference_batch_size(dataset: Dataset) -> int:
    """Return a graph count that amortizes per-call overhead and bounds memory."""
    rows = sum(rows.count for rows in dataset.sets.values())
    if not dataset.edges:
        rows += _SEARCH_EDGES_PER_NODE * sum(nodes.count for nodes in dataset.nodes.values())
    return max(1, _ROWS_PER_CALL * dataset.graphs.count // max(rows, 1))
