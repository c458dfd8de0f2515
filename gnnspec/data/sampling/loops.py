"""Numba kernels for sampling. Callers allocate every array, which reduces compile time.

Indices are cast to unsigned to skip numba's negative-index wraparound check.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gnnspec.data.dataset import Array, Indices
from gnnspec.data.rng import (
    compile_inline,
    compile_kernel,
    generate_random_bits,
    prefetch,
    sample_uniform,
)

EDGE_PADDING = 16


@compile_inline
def _sample_index(stream: int, position: int, limit: int) -> int:
    return int(sample_uniform(stream, position) * limit)


@compile_inline
def _advance_lcg(state: int) -> int:
    """Advance Knuth's LCG. Callers use only the high bits and seed `state` with a hash."""
    return state * 6364136223846793005 + 1442695040888963407


@compile_inline
def _scale_to_range(state: int, limit: int) -> int:
    return (state >> 32 & 0xFFFFFFFF) * limit >> 32


@compile_inline
def _count_earlier_edges(offsets: Indices, times: Array, node: int, before: float) -> int:
    """Binary search in the sorted times of `node`'s edges. Empty `times` counts every edge."""
    low, high = offsets[node], offsets[node + 1]
    while len(times) and low < high:
        middle = (low + high) >> 1
        if times[middle] < before:
            low = middle + 1
        else:
            high = middle
    return int(high - offsets[node])


@compile_kernel
def compute_degrees_before(
    nodes: Indices, before: Array, offsets: Indices, times: Array, degrees: Indices
) -> None:
    for row in range(len(nodes)):
        degrees[row] = _count_earlier_edges(offsets, times, nodes[row], before[row])


@compile_kernel
def assign_sorted_indices(groups: Indices, cursors: Indices, indices: Indices) -> None:
    """Compute the output indices of one chunk of a stable counting sort."""
    for row in range(len(groups)):
        indices[row] = cursors[groups[row]]
        cursors[groups[row]] += 1


@compile_kernel
def gather_rows(stored: Array, rows: Indices, output: Array) -> None:
    """Gather `rows` of `stored`, prefetching 8 rows ahead because access is random."""
    width = stored.shape[1]
    for i in range(len(rows)):
        prefetch_offset = rows[min(i + 8, len(rows) - 1)] * width
        for line in range(0, min(width, 256), 16):
            prefetch(stored, prefetch_offset + line)
        row = rows[i]
        for column in range(width):
            output[i, column] = stored[row, column]


@compile_kernel
def compute_degrees(nodes: Indices, offsets: Indices, degrees: Indices) -> None:
    for row in range(len(nodes)):
        degrees[row] = offsets[nodes[row] + 1] - offsets[nodes[row]]


@compile_kernel
def compute_sample_offsets(degrees: Indices, fanout: int, offsets: Indices, scales: Array) -> int:
    """Fill CSR `offsets` for up to `fanout` edges per node, and `scales` with degree / count."""
    total = offsets[0] = 0
    for row in range(len(degrees)):
        count = min(degrees[row], fanout)
        total += count
        offsets[row + 1], scales[row] = total, degrees[row] / max(count, 1)
    return total


@compile_kernel
def sample_neighbors(
    nodes: Indices,
    degrees: Indices,
    adjacency: tuple[Indices, Array],
    seed: int,
    outputs: tuple[Indices, Indices, Indices, Indices],
) -> None:
    """Sample a sorted uniform subset of each node's edges, with the size given by `offsets`.

    The per-edge output arrays must have `EDGE_PADDING` extra elements.
    """
    (starts, neighbours), (offsets, targets, sources, positions) = adjacency, outputs
    for row in range(len(nodes)):
        prefetch(starts, nodes[min(row + 8, len(nodes) - 1)])
        first, start, degree = offsets[row], starts[nodes[row]], degrees[row]
        count = offsets[row + 1] - first
        prefetch(neighbours, start)
        prefetch(neighbours, start + degree - 1)
        # A constant trip count vectorizes and avoids branch mispredictions.
        for slot in range(EDGE_PADDING):
            targets[np.uint64(first + slot)] = row
        for slot in range(EDGE_PADDING):
            positions[np.uint64(first + slot)] = start + slot
        for slot in range(EDGE_PADDING, count):
            targets[first + slot], positions[first + slot] = row, start + slot
        if count == degree:
            continue
        state = generate_random_bits(seed, nodes[row])
        # Floyd's algorithm consumes one random number per sampled edge.
        if degree < 64:
            selected_bits = 0
            for last in range(degree - count, degree):
                state = _advance_lcg(state)
                candidate = 1 << _scale_to_range(state, last + 1)
                selected_bits |= 1 << last if selected_bits & candidate else candidate
            for slot in range(count):
                positions[np.uint64(first + slot)] = start + trailing_zeros(selected_bits)
                selected_bits &= selected_bits - 1
        elif count * count < 16 * degree:
            for slot in range(count):
                state, last = _advance_lcg(state), degree - count + slot
                candidate, is_duplicate = start + _scale_to_range(state, last + 1), False
                for earlier_slot in range(first, first + slot):
                    is_duplicate |= positions[np.uint64(earlier_slot)] == candidate
                candidate = start + last if is_duplicate else candidate
                for earlier_slot in range(first, first + slot):
                    other = positions[np.uint64(earlier_slot)]
                    positions[np.uint64(earlier_slot)], candidate = (
                        min(other, candidate),
                        max(other, candidate),
                    )
                positions[first + slot] = candidate
        else:
            for edge in range(degree):
                state = _advance_lcg(state)
                if _scale_to_range(state, degree - edge) < count:
                    positions[first] = start + edge
                    first, count = first + 1, count - 1
    # A separate loop allows the independent memory loads to overlap.
    for edge in range(offsets[len(nodes)]):
        sources[edge] = neighbours[np.uint64(positions[edge])]


@compile_kernel
def assign_key_indices(
    keys: Indices, table: Array, is_direct: bool, unique_keys: Indices, count: int, indices: Indices
) -> int:
    """Index `keys` by first occurrence, appending to the `count` entries of `unique_keys`.

    `table` stores index + 1. It is direct-addressed if `is_direct`; otherwise it is a hash table
    whose size is a power of two.
    """
    mask = len(table) - 1
    for row in range(len(keys)):
        key = slot = keys[row]
        if not is_direct:
            slot = (key * 0x1E3779B97F4A7C15 >> 32) & mask
            while table[slot] and unique_keys[table[slot] - 1] != key:
                slot = (slot + 1) & mask
        # Branchless, because `is_new` is unpredictable.
        entry = table[np.uint64(slot)]
        unique_keys[np.uint64(count)] = key
        is_new = entry == 0
        count += is_new
        entry |= count & -np.int64(is_new)
        table[np.uint64(slot)], indices[row] = entry, entry - 1
    return count


@compile_kernel
def find_most_visited(
    nodes: Indices,
    excluded: Indices,
    before: Array,
    forward: tuple[Indices, Array, Array],
    backward: tuple[Indices, Array, Array],
    parameters: tuple[int, int, float, int],
    seed: int,
    scratch: tuple[Array, Indices, Indices],
    results: tuple[Indices, Indices, Array],
) -> None:
    """For each node, select the most visited nodes of its random walks, with normalized counts.

    On a bipartite edge set, a walk follows `backward` before each step after the first. Ties are
    broken by first visit, and visits to `excluded[row]` are not counted. A walk follows only edges
    earlier than `before[row]`.
    """
    (walk_count, steps, stop_probability, fanout), (visits, visited, histogram) = (
        parameters,
        scratch,
    )
    offsets, sources, frequencies = results
    for row in range(len(nodes)):
        stream, counter, unique_count = generate_random_bits(seed, nodes[row]), 0, 0
        for _ in range(walk_count):
            node = nodes[row]
            for step in range(steps):
                counter += 3
                if step and sample_uniform(stream, counter) < stop_probability:
                    break
                if step and len(backward[0]):
                    degree = _count_earlier_edges(backward[0], backward[2], node, before[row])
                    node = backward[1][
                        backward[0][node] + _sample_index(stream, counter + 1, degree)
                    ]
                start = forward[0][node]
                degree = _count_earlier_edges(forward[0], forward[2], node, before[row])
                if not degree:
                    break
                node = forward[1][start + _sample_index(stream, counter + 2, degree)]
                if node != excluded[row]:
                    visited[unique_count] = node
                    unique_count += visits[node] == 0
                    visits[node] += 1
        threshold = 0
        for slot in range(unique_count):
            histogram[visits[visited[slot]]] += 1
            threshold = max(threshold, visits[visited[slot]])
        remaining = min(fanout, unique_count)
        while histogram[threshold] < remaining:
            remaining -= histogram[threshold]
            threshold -= 1
        cursor, total = offsets[row], 0
        for slot in range(unique_count):
            count = visits[visited[slot]]
            if count > threshold or (count == threshold and remaining > 0):
                remaining -= count == threshold
                sources[cursor], frequencies[cursor] = visited[slot], count
                cursor, total = cursor + 1, total + count
            visits[visited[slot]] = histogram[count] = 0
        for slot in range(offsets[row], cursor):
            frequencies[slot] /= total
        offsets[row + 1] = cursor


@compile_kernel
def count_shared_subgraphs(
    first_nodes: Indices,
    second_nodes: Indices,
    offsets: Indices,
    subgraph_ids: Array,
    markers: Indices,
    pair_counts: Indices,
) -> None:
    """Count the subgraphs that contain both nodes of each pair. `markers` must be all -1."""
    for pair in range(len(first_nodes)):
        node, other = first_nodes[pair], second_nodes[pair]
        if pair == 0 or node != first_nodes[pair - 1]:
            for slot in range(offsets[node], offsets[node + 1]):
                markers[subgraph_ids[slot]] = node
        count = 0
        for slot in range(offsets[other], offsets[other + 1]):
            count += markers[subgraph_ids[slot]] == node
        pair_counts[pair] = count
