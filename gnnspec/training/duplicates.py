"""Detects the duplicate graphs of a dataset, so that all copies are assigned to one split."""

from collections.abc import Collection

import numpy as np

from gnnspec.core.schema import GLOBAL
from gnnspec.data import Dataset
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.ordering import hash_rows

_REFINEMENT_ROUNDS = 4
_MIN_DISTINCT_ROWS = 20
_MIN_DISTINCT_FRACTION = 0.1


def should_deduplicate_rows(distinct_count: int, row_count: int) -> bool:
    """Whether equal rows are copied records rather than independent samples of a small domain."""
    return distinct_count >= max(_MIN_DISTINCT_ROWS, _MIN_DISTINCT_FRACTION * row_count)


def find_duplicate_graphs(dataset: Dataset, input_tensors: Collection[str]) -> Indices:
    """Return, for each graph, the index of its first copy.

    Molecules are compared by canonical SMILES. Other graphs are compared by a Weisfeiler-Lehman
    hash of their structure and of `input_tensors`, which does not depend on node order.
    """
    graph_count = dataset.graphs.count
    if dataset.smiles is not None:
        keys = np.array(dataset.smiles, object)
    elif graph_count >= _MIN_DISTINCT_ROWS:
        keys = _hash_graphs(dataset, input_tensors)
    else:
        return np.arange(graph_count)
    _, first_indices, group_index = np.unique(keys, return_index=True, return_inverse=True)
    if dataset.smiles is None and not should_deduplicate_rows(len(first_indices), graph_count):
        return np.arange(graph_count)
    return np.asarray(first_indices[group_index])


def _hash_graphs(dataset: Dataset, input_tensors: Collection[str]) -> Array:
    hashes = {}
    for salt, (name, rows) in enumerate(dataset.sets.items()):
        columns = [
            column for key, column in rows.columns.items() if f"{name}.{key}" in input_tensors
        ]
        hashes[name] = _mix_bits(hash_rows(columns * bool(rows.count), rows.count), salt)
    for _ in range(_REFINEMENT_ROUNDS):
        sums = {name: hashes[name].copy() for name in dataset.nodes}
        for name, edges in dataset.edges.items():
            endpoints = list(zip((edges.source, edges.target), edges.index, strict=True))
            for salt, (sender, senders) in enumerate(endpoints):
                receiver, receivers = endpoints[1 - salt]
                messages = _mix_bits(hashes[sender][senders] + hashes[name], salt)
                np.add.at(sums[receiver], receivers, messages)
        hashes |= {name: _mix_bits(values, 2) for name, values in sums.items()}
    for name, nodes in dataset.nodes.items():
        assert nodes.graph is not None
        np.add.at(hashes[GLOBAL], nodes.graph, hashes[name])
    return hashes[GLOBAL]


def _mix_bits(values: Array, salt: int) -> Array:
    """Apply the SplitMix64 finalizer, so that sums of different multisets do not collide."""
    values = values + np.uint64(salt + 1)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(values ^ (values >> np.uint64(31)))
