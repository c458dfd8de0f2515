"""Builds a sorted edge set from table rows, with both directions of each undirected edge."""

from dataclasses import replace
from typing import Any

import numpy as np

from gnnspec.data.dataset import Array, Column, Edges, Indices
from gnnspec.data.ordering import (
    compute_dense_ranks,
    hash_rows,
    invert_permutation,
    mark_run_starts,
    pack_keys,
)
from gnnspec.data.table import Table


def canonicalize_edges(table: Table, input_edges: Edges, undirected: bool) -> Edges:
    """Sort `input_edges`, whose rows are in `table` order, into canonical order.

    Allocation costs more than sorting here, so intermediates use int32 when the indices fit.
    """
    fits_int32 = max(2 * input_edges.count, int(input_edges.index.max(initial=0))) < 1 << 31
    index_dtype: type[np.signedinteger[Any]] = np.int32 if fits_int32 else np.int64
    source, target = input_edges.index.astype(index_dtype)
    time_ranks = (
        None
        if input_edges.time is None
        else compute_dense_ranks(input_edges.time).astype(index_dtype)
    )
    symmetric = undirected or table.undirected
    endpoints = (
        (np.minimum(source, target), np.maximum(source, target)) if symmetric else input_edges.index
    )
    parallel, pair_keys = _find_parallel_rows(pack_keys(time_ranks, *endpoints))
    del endpoints
    # Parallel edges are ordered by their values, so the result is independent of file order.
    value_ranks = None
    if len(parallel) and (values := _get_value_columns(input_edges)):
        value_ranks = np.zeros(input_edges.count, index_dtype)
        value_ranks[parallel] = compute_dense_ranks(
            hash_rows(
                (column_values[parallel] for column_values in values.values()), len(pair_keys)
            )
        )
    # Source indices are grouped by graph, so a graph key is only needed before a time key.
    keys = [
        None if time_ranks is None else input_edges.graph,
        time_ranks,
        source,
        target,
        value_ranks,
    ]
    if not symmetric:
        order = np.argsort(pack_keys(*keys))
        index = np.stack([source[order], target[order]], dtype=np.int64)
        return replace(
            input_edges.take_rows(order), index=index, original_order=invert_permutation(order)
        )

    representative = np.arange(input_edges.count, dtype=index_dtype)
    if len(parallel):
        representative[parallel] = _match_reverse_edges(
            table, input_edges, parallel, pair_keys, value_ranks
        )
    del parallel, pair_keys
    forward = np.flatnonzero(
        representative == np.arange(input_edges.count, dtype=index_dtype)
    ).astype(index_dtype)
    backward = forward[source[forward] != target[forward]]
    origin = np.concatenate([forward, backward])
    keys = [None if key is None else key[origin] for key in keys[:2]] + [
        np.concatenate([source[forward], target[backward]]),
        np.concatenate([target[forward], source[backward]]),
        None if value_ranks is None else value_ranks[origin],
    ]
    order = np.argsort(pack_keys(*keys)).astype(index_dtype)
    index = np.stack([key[order] for key in keys[2:4] if key is not None], dtype=np.int64)
    del keys
    # Output row of each representative edge, in its input direction and reversed.
    position, forward_rows = invert_permutation(order), np.zeros(input_edges.count, index_dtype)
    forward_rows[forward] = position[: len(forward)]
    reverse_rows = forward_rows.copy()
    reverse_rows[backward] = position[len(forward) :]
    reverse_index = None
    if undirected:
        reverse_index = np.concatenate([reverse_rows[forward], forward_rows[backward]])[
            order
        ].astype(np.int64)
    original_order = np.where(
        source == source[representative], forward_rows[representative], reverse_rows[representative]
    )
    return replace(
        input_edges.take_rows(origin[order]),
        index=index,
        original_order=original_order.astype(np.int64),
        reverse_edge_index=reverse_index,
    )


def _get_value_columns(edges: Edges) -> dict[str, Column]:
    return dict(edges.columns) | ({} if edges.split is None else {"split": edges.split})


def _find_parallel_rows(pair_keys: Indices) -> tuple[Indices, Indices]:
    """Return the rows whose `pair_keys` entry is duplicated, and a group id for each."""
    if mark_run_starts(np.sort(pair_keys)).all():
        return np.empty(0, np.int64), np.empty(0, np.int64)
    order = np.argsort(pair_keys)
    starts = mark_run_starts(pair_keys[order])
    shared = ~(starts & np.append(starts[1:], True))
    return order[shared], starts[shared].cumsum()


def _match_reverse_edges(
    table: Table, input_edges: Edges, rows: Indices, pair_keys: Indices, value_ranks: Array | None
) -> Array:
    """Map each of `rows` to the representative row of its undirected edge.

    A node pair's multiplicity is that of its more frequent direction: the kth forward row and the
    kth backward row form one edge.
    """
    backward = (input_edges.index[0] > input_edges.index[1])[rows]
    key = pack_keys(pair_keys, None if value_ranks is None else value_ranks[rows], backward)
    order = np.argsort(key, kind="stable")  # The keys are nearly sorted.
    key, backward = key[order], backward[order]
    # Rows are now sorted by node pair, then by value rank, then with forward rows first.
    starts = np.flatnonzero(mark_run_starts(key - backward))
    sizes = np.diff(starts, append=len(key))
    backward_counts = np.add.reduceat(backward, starts, dtype=np.int64)
    forward_counts = sizes - backward_counts
    pair_starts = np.flatnonzero(mark_run_starts(pair_keys[starts]))
    if len(pair_starts) < len(starts):
        direction_counts = (
            forward_counts,
            backward_counts,
            np.maximum(forward_counts, backward_counts),
        )
        forward_totals, backward_totals, edge_counts = (
            np.add.reduceat(counts, pair_starts) for counts in direction_counts
        )
        if (conflicts := edge_counts > np.maximum(forward_totals, backward_totals)).any():
            _raise_direction_conflict(
                table,
                input_edges,
                np.sort(rows[pair_keys == pair_keys[starts[pair_starts[conflicts.argmax()]]]]),
            )
    indices = np.arange(len(key))
    matched_indices = indices - forward_counts.repeat(sizes)
    matched = backward & ~backward[matched_indices]
    representatives = np.empty_like(rows)
    representatives[order] = rows[order[np.where(matched, matched_indices, indices)]]
    return representatives


def _raise_direction_conflict(table: Table, input_edges: Edges, rows: Indices) -> None:
    """Raise an error for two of `rows` that have opposite directions and different values."""
    backward = input_edges.index[0, rows] > input_edges.index[1, rows]
    hashes = {
        n: hash_rows([column[rows]], len(rows))
        for n, column in _get_value_columns(input_edges).items()
    }
    for i in range(len(rows)):
        for name, values in hashes.items():
            conflict_mask = (values != values[i]) & (backward != backward[i])
            if conflict_mask.any():
                raise table.make_cell_error(
                    rows[conflict_mask.argmax()],
                    table.find_column(name) or name,
                    f"this undirected edge has a reverse edge at {table.locate(rows[i])} "
                    "with a different value",
                    "use the same value in both rows, or declare the edge set with `->`",
                )
