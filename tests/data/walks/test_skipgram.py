"""Tests the skip-gram kernel against autograd on the expected loss."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from gnnspec.data.walks.pairs import extract_context_pairs
from gnnspec.data.walks.skipgram import SkipGram, schedule_rounds
from gnnspec.data.walks.walker import END

NODES, WIDTH, NEGATIVES = 12, 20, 3


def create_inputs(tied):
    rng = np.random.default_rng(0)
    walks = rng.integers(NODES, size=(20_000, 7), dtype=np.int32)
    walks[::3, 4:] = END
    centers, contexts = rng.normal(0, 0.3, (2, NODES, WIDTH)).astype(np.float32)
    noise = np.arange(NODES) / np.arange(NODES).sum()
    radii = rng.integers(1, 4, walks.shape, np.int16)
    return centers, centers if tied else contexts, walks, radii, noise


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_small_updates_match_gradient_of_expected_loss(tied, threads):
    centers, contexts, walks, radii, noise = create_inputs(tied)
    u = torch.tensor(centers, dtype=torch.float64, requires_grad=True)
    v = u if tied else torch.tensor(contexts, dtype=torch.float64, requires_grad=True)
    counts = np.zeros((NODES, NODES))
    np.add.at(counts, tuple(extract_context_pairs(walks, radii)), 1)
    negative_counts = torch.tensor(NEGATIVES * np.outer(counts.sum(axis=1), noise))
    expected = (
        torch.tensor(counts) * softplus(-u @ v.T) + negative_counts * softplus(u @ v.T)
    ).sum()
    expected.backward()

    kernel, learning_rate = SkipGram(noise, NEGATIVES, threads, tied, seed=0), 4e-7
    loss, pairs = kernel.train_walks(
        centers, contexts, walks, radii, learning_rate, np.random.default_rng(1)
    )
    assert pairs == counts.sum()
    assert loss == pytest.approx(expected.item(), rel=0.03)
    for after, before in ((centers, u), (contexts, v)):
        step, gradient = (before.detach().numpy() - after) / learning_rate, before.grad.numpy()
        assert np.linalg.norm(step - gradient) < 0.08 * np.linalg.norm(gradient)


@pytest.mark.parametrize("tied", [False, True])
def test_threaded_training_is_bitwise_equal_to_sequential(tied):
    results = []
    with ThreadPoolExecutor(3) as pool:
        for threads in (None, pool):
            *arrays, noise = create_inputs(tied)
            kernel = SkipGram(noise, NEGATIVES, 3, tied, seed=0)
            kernel.train_walks(*arrays, 0.02, np.random.default_rng(1), threads)
            results.append(arrays[:2])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("groups", "tied"), list(product([1, 2, 5, 16], [False, True])))
def test_blocks_in_a_round_have_disjoint_rows(groups, tied):
    schedule = schedule_rounds(groups, tied)
    all_blocks = sorted(block for blocks in schedule for block in blocks)
    assert all_blocks == list(product(range(groups), repeat=2))
    for blocks in schedule:
        rows = [row for a, b in blocks for row in ({a, b} if tied else (a, ~b))]
        assert len(rows) == len(set(rows))
