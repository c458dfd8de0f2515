"""Computes the positional encodings of graph transformers, which a spec declares as attributes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gnnspec.core.schema import Attribute, Schema, Target
from gnnspec.data.dataset import Array, DataError, Dataset, Indices
from gnnspec.runtime.binding import Binding

RANDOM_WALK, LAPLACIAN = "@random_walk", "@laplacian"
"""The reserved column names."""

MAX_NODES = 4096
"""The maximum node count per graph, since the eigendecomposition is dense."""
_BASIS_CONVENTION = "largest entry positive"
_TOLERANCE = 1e-8
"""The tolerance within which eigenvalues or squared eigenvector entries compare equal."""


def is_positional_encoding(attribute: Attribute) -> bool:
    return attribute.columns in ((RANDOM_WALK,), (LAPLACIAN,))


def list_encoded_edge_sets(schema: Schema, attributes: Iterable[Attribute]) -> list[str]:
    """Return the edge sets with both endpoints in the node set of one of `attributes`."""
    names = {attribute.set for attribute in attributes}
    return [e.name for e in schema.edges if e.source == e.target and e.source in names]


def attach_encodings(
    dataset: Dataset,
    schema: Schema,
    attributes: Sequence[Attribute],
    targets: Sequence[Target],
    binding: Binding,
) -> Dataset:
    nodes = dict(dataset.nodes)
    for name in dict.fromkeys(attribute.set for attribute in attributes):
        requested = [attribute for attribute in attributes if attribute.set == name]
        edge_sets = list_encoded_edge_sets(schema, requested)
        for attribute in requested:
            _check_encoding(dataset, attribute, edge_sets, targets, binding)
        rows = nodes[name]
        graph = np.zeros(rows.count, np.int64) if rows.graph is None else rows.graph
        if (size := int(np.bincount(graph).max(initial=0))) > MAX_NODES:
            raise DataError(
                f"`{requested[0].tensor}` can be computed for graphs of up to {MAX_NODES:,} nodes, "
                f"but one has {size:,}\nhelp: precompute the encoding, and read it from a column"
            )
        index = np.hstack([dataset.edges[edges].index for edges in edge_sets])
        columns = _compute_encodings(requested, graph, index)
        nodes[name] = replace(rows, columns={**rows.columns, **columns})
    return replace(dataset, nodes=nodes)


def _check_encoding(
    dataset: Dataset,
    attribute: Attribute,
    edge_sets: list[str],
    targets: Sequence[Target],
    binding: Binding,
) -> None:
    subject = f'`{attribute.tensor}` (`from "{attribute.columns[0]}"`)'
    if attribute.kind != "float" or attribute.timed or len(attribute.shape) != 1:
        raise DataError(
            f"{subject} must have the type `float[n]`"
            f", got `{attribute.kind}{list(attribute.shape)}`"
            f"{' with a time axis' * attribute.timed}"
        )
    if not edge_sets:
        raise DataError(f"{subject} must be on a node set that has edges to itself")
    if links := [
        target.set for target in targets if target.attribute is None and target.set in edge_sets
    ]:
        raise DataError(
            f"{subject} would leak the held-out links of `{links[0]}`\nhelp: remove the attribute"
        )
    if timed_sets := [name for name in edge_sets if dataset.is_time_dependent(name)]:
        raise DataError(
            f"{subject} would leak the future edges of `{timed_sets[0]}`\n"
            "help: remove the attribute, or set `causal = false`"
        )
    if attribute.columns == (LAPLACIAN,):
        stored = binding.resolve_decision(
            attribute.set, "eigenvector basis", lambda: _BASIS_CONVENTION
        )
        if stored != _BASIS_CONVENTION:
            raise DataError(
                f"{subject} was trained with the unknown sign convention `{stored}`\n"
                "help: a newer gnnspec wrote this run; upgrade"
            )


def _compute_encodings(
    attributes: Sequence[Attribute], graph: Indices, index: Indices
) -> dict[str, Array]:
    """`graph` is ascending. Edges are treated as undirected, and duplicates count once."""
    columns = {a.name: np.zeros((len(graph), *a.shape), np.float32) for a in attributes}
    index = index[:, index[0].argsort()]
    bounds = np.append(np.flatnonzero(np.diff(graph, prepend=-1)), len(graph))
    edge_bounds = index[0].searchsorted(bounds)
    for (start, end), edges in zip(pairwise(bounds), pairwise(edge_bounds), strict=True):
        sources, destinations = index[:, slice(*edges)] - start
        adjacency = np.zeros((end - start, end - start))
        adjacency[sources, destinations] = adjacency[destinations, sources] = 1
        scale = np.maximum(adjacency.sum(axis=1), 1) ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh(-scale[:, None] * adjacency * scale)
        for attribute in attributes:
            width = attribute.shape[0]
            if attribute.columns == (RANDOM_WALK,):
                # The powers of the transition and normalized adjacency matrices share a diagonal.
                values = eigenvectors**2 @ (-eigenvalues[:, None]) ** np.arange(1, width + 1)
            else:
                values = _select_eigenvectors(1 + eigenvalues, eigenvectors, width)
            # Preserve exact zeros, since `standardize` would amplify their rounding error.
            columns[attribute.name][start:end] = values.round(11)
    return columns


def _select_eigenvectors(eigenvalues: Array, eigenvectors: Array, count: int) -> Array:
    """Return canonical eigenvectors of the `count` smallest non-zero eigenvalues, padded with 0.

    In each eigenspace, pivoted Gram-Schmidt takes the unit vector with the largest possible entry.
    That fixes signs and rotations by the graph alone. Ties are broken by the largest heat kernel
    signature, and then by the lowest node id.
    """
    result, column = np.zeros((len(eigenvalues), count)), 0
    signatures = eigenvectors**2 @ np.exp(-2 * eigenvalues)
    starts = np.flatnonzero(np.diff(eigenvalues, prepend=0) > _TOLERANCE)
    for start, end in pairwise([*starts, len(eigenvalues)]):
        basis = eigenvectors[:, start:end]
        for _ in range(min(end - start, count - column)):
            squared_norms = np.square(basis).sum(axis=1)
            scores = signatures * (squared_norms > squared_norms.max() - _TOLERANCE)
            pivot = np.argmax(scores > scores.max() - _TOLERANCE)
            direction = basis[pivot] / np.sqrt(squared_norms[pivot])
            result[:, column] = vector = basis @ direction
            basis, column = basis - np.outer(vector, direction), column + 1
    return result
