"""Tests random walks against their transition probabilities."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gnnspec.data.rng import build_alias_tables
from gnnspec.data.walks.pairs import extract_context_pairs
from gnnspec.data.walks.walker import END, Walker

NODES = 9


def create_irregular_graph(undirected):
    """Self-loops, duplicates and a zero-weight edge. If directed, the last node is a sink."""
    rng = np.random.default_rng(0)
    index = np.hstack([rng.integers(NODES, size=(2, 30)), [[0, 0, 1, 2], [1, 1, 0, 2]]])
    weights = rng.exponential(size=index.shape[1]) * (np.arange(index.shape[1]) != 3)
    if undirected:
        return np.hstack([index, index[::-1]]), np.tile(weights, 2)
    mask = index[0] != NODES - 1
    return index[:, mask], weights[mask]


def assert_distribution(counts, weights):
    """Chi-squared test that the last axis of `counts` is proportional to `weights`."""
    assert not counts[weights == 0].any()
    totals = weights.sum(axis=-1, keepdims=True)
    expected = counts.sum(axis=-1, keepdims=True) * weights / np.where(totals, totals, 1)
    assert (counts[expected < 5] < 25).all()
    chi_squared = np.square(counts - expected)[expected >= 5] / expected[expected >= 5]
    assert chi_squared.sum() < len(chi_squared) + 4 * np.sqrt(2 * len(chi_squared))


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("p", "q"), [(1, 1), (0.25, 4), (4, 0.25), (0.2, 0.5), (3, 1), (1, 3), (50, 80), (1e6, 1e-6)]
)
def test_each_step_has_the_distribution_of_node2vec(p, q, weighted, undirected):
    index, weights = create_irregular_graph(undirected)
    walker = Walker(index, NODES, weights if weighted else None, p, q)
    walks = walker.generate_walks(np.arange(NODES).repeat(6000), 6, seed=1)

    matrix = np.zeros((NODES, NODES))
    np.add.at(matrix, tuple(index), weights if weighted else 1)
    bias = np.where(np.eye(NODES, dtype=bool), 1 / p, np.where(matrix > 0, 1, 1 / q))
    first_step_counts, later_step_counts = np.zeros((NODES,) * 2), np.zeros((NODES,) * 3)
    np.add.at(first_step_counts, tuple(walks[walks[:, 1] != END, :2].T), 1)
    triples = np.lib.stride_tricks.sliding_window_view(walks, 3, axis=1).reshape(-1, 3)
    np.add.at(later_step_counts, tuple(triples[triples[:, 2] != END].T), 1)
    assert_distribution(first_step_counts, matrix)
    assert_distribution(later_step_counts, bias[:, None, :] * matrix[None, :, :])

    is_sink = np.append(matrix.sum(axis=1) == 0, True)
    np.testing.assert_array_equal(walks[:, 1:] == END, is_sink[walks[:, :-1]])


@pytest.mark.parametrize("q", [1, 2])
def test_walks_depend_on_the_seed_and_not_on_the_threads(q):
    walker = Walker(create_irregular_graph(True)[0], NODES, q=q)
    starts = np.zeros(3000, np.int64)
    sequential = walker.generate_walks(starts, 40, seed=5)
    with ThreadPoolExecutor(3) as threads:
        np.testing.assert_array_equal(walker.generate_walks(starts, 40, 5, threads), sequential)
    assert (
        len(np.unique(np.vstack([sequential, walker.generate_walks(starts, 40, seed=6)]), axis=0))
        == 6000
    )


def test_walk_terminates_with_low_acceptance_probability():
    one_edge = np.array([[0, 1], [1, 0]])
    assert Walker(one_edge, 2, p=1e6, q=1e-6).generate_walks(np.array([0]), 4, 0).tolist() == [
        [0, 1, 0, 1, 0]
    ]


def test_alias_tables_reproduce_exact_probabilities():
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(0, 40, 50).cumsum())
    weights = rng.pareto(0.7, offsets[-1]) + 1e-3
    accept_probabilities, aliases = build_alias_tables(offsets, weights)
    for segment in map(slice, offsets[:-1], offsets[1:]):
        size = len(weights[segment])
        probabilities = accept_probabilities[segment] + np.bincount(
            aliases[segment], 1 - accept_probabilities[segment], size
        )
        np.testing.assert_allclose(
            probabilities, size * weights[segment] / weights[segment].sum(), atol=1e-5
        )


def test_context_pairs_are_within_the_window_radius():
    walks, radii = np.array([[5, 6, 7, 8, END]]), np.array([[2, 1, 9, 1, 3]])
    expected = [(5, 6), (5, 7), (6, 5), (6, 7), (7, 5), (7, 6), (7, 8), (8, 7)]
    assert sorted(zip(*extract_context_pairs(walks, radii).tolist(), strict=True)) == expected
