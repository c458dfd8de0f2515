"""Tests each sampler's distribution against its definition."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from gnnspec.core.settings import Importance, Layerwise, Neighbors, Subgraphs
from gnnspec.data.sampling.adjacency import Adjacency, index_unique_keys
from gnnspec.data.sampling.subgraphs import SubgraphPool
from tests.data.sampling.graphs import SamplingCase, create_table

pytestmark = pytest.mark.usefixtures("cache_directory")

SUM = """graph { node v { x: float } edge e: v -> v }
model M { output y = pass EDGES { message v.x[src] aggregate sum } }"""
SIGNIFICANCE_LEVEL = 1e-4


def create_sum_case(tmp_path, src, dst, nodes, edges="e", **columns):
    x = np.random.default_rng(1).uniform(1, 2, nodes)
    tables = {
        "v": create_table(id=range(nodes), x=x, **columns),
        "e": create_table(src=src, dst=dst, **columns),
    }
    return SamplingCase(tmp_path, SUM.replace("EDGES", edges), tables)


def create_skewed_case(tmp_path, edges="e", nodes=12):
    probability = np.outer(np.linspace(0.9, 0.2, nodes), np.linspace(0.4, 1, nodes))
    src, dst = np.nonzero(np.random.default_rng(0).random(probability.shape) < probability)
    matrix = np.zeros((nodes, nodes))
    matrix[dst, src] = 1
    return create_sum_case(tmp_path, src, dst, nodes, edges), matrix


def get_sampled_edges(sample):
    """Return the sources, destinations and weights of a single-hop sample."""
    [sampled], leaves = sample.sampled_edges.values(), sample.blocks.leaves.values()
    [weights] = (sample.build_input(leaf)[:, 0] for leaf in leaves if leaf.kind == "weight")
    return sampled.sources, sample.get_nodes("v", 0)[0][sampled.targets], weights


def assert_frequencies(counts, probabilities, trials):
    certain = (probabilities == 0) | (probabilities > 1 - 1e-9)
    np.testing.assert_allclose(counts[certain], trials * probabilities[certain])
    counts, probabilities = counts[~certain], probabilities[~certain]
    scores = (counts - trials * probabilities) / np.sqrt(
        trials * probabilities * (1 - probabilities)
    )
    assert 2 * stats.norm.sf(np.abs(scores).max()) * len(scores) > SIGNIFICANCE_LEVEL


def create_star_sampler(count, degree):
    index = np.stack([np.tile(np.arange(degree), count), np.arange(count).repeat(degree)])
    adjacency, nodes = Adjacency.from_edge_index(index, degree, count), np.arange(count)
    return lambda fanout, seed=0: adjacency.sample_edges(
        nodes, adjacency.compute_degrees(nodes), fanout, seed
    )


def test_neighbor_subsets_are_uniformly_distributed():
    actual = Counter(map(tuple, create_star_sampler(8000, 6)(3).sources.reshape(-1, 3)))
    assert set(actual) == set(combinations(range(6), 3))
    assert stats.chisquare(list(actual.values())).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(("degree", "fanout"), [(63, 10), (64, 10), (70, 50)])
def test_neighbours_and_their_pairs_are_uniform_at_any_degree(degree, fanout):
    sampled = create_star_sampler(4000, degree)(fanout).sources.reshape(-1, fanout)
    assert (np.diff(sampled) > 0).all()
    selected = np.zeros((len(sampled), degree))
    np.put_along_axis(selected, sampled, 1, axis=1)
    joint_probabilities = np.full((degree, degree), fanout * (fanout - 1) / (degree * (degree - 1)))
    np.fill_diagonal(joint_probabilities, fanout / degree)
    assert_frequencies(selected.T @ selected, joint_probabilities, len(sampled))


def test_sampling_is_determined_by_the_seed():
    sample_edges = create_star_sampler(50, 20)
    assert np.array_equal(sample_edges(5, 1).sources, sample_edges(5, 1).sources)
    assert not np.array_equal(sample_edges(5, 1).sources, sample_edges(5, 2).sources)


@pytest.mark.parametrize("limit", [50, 2**50])
def test_unique_keys_are_ordered_by_first_occurrence(limit):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(limit, size=300), 1000)
    actual, indices = index_unique_keys(keys, limit)
    assert actual.tolist() == list(dict.fromkeys(keys.tolist()))
    assert np.array_equal(actual[indices], keys)


@pytest.mark.parametrize("edges", ["e", "self_loops(e)"])
@pytest.mark.parametrize("options", [Neighbors(sizes=(2,)), Layerwise(sizes=(3,))], ids=repr)
def test_a_sampled_sum_is_unbiased(options, edges, tmp_path):
    case, _ = create_skewed_case(tmp_path, edges)
    sample, rows = case.create_sampler("y", options), [11, 3, 7]
    sums = torch.stack([case.run_sample(sample(rows, seed))[:, 0] for seed in range(400)])
    error = sums.mean(0) - case.run_full_graph()["y"][rows, 0]
    assert (sums.std(0) > 0).any()
    assert (error.abs() <= 4 * sums.std(0) / 20 + 1e-5).all()


def test_added_self_loop_is_always_sampled(tmp_path):
    case, matrix = create_skewed_case(tmp_path, "self_loops(e)")
    src, dst, weights = get_sampled_edges(
        case.create_sampler("y", Neighbors(sizes=(1,)))(range(12))
    )
    added = np.flatnonzero(np.diag(matrix) == 0)
    assert np.array_equal(weights[(src == dst) & np.isin(dst, added)], np.ones(len(added)))
    np.testing.assert_allclose(np.bincount(dst, weights), matrix.sum(1) + (np.diag(matrix) == 0))


def test_layerwise_samples_by_squared_column_norm(tmp_path):
    case, matrix = create_skewed_case(tmp_path)
    rows, size, trials = [11, 10, 6], 4, 1500
    norms = ((matrix[rows] / matrix[rows].sum(1, keepdims=True)) ** 2).sum(0)
    norms[rows] = 0
    probabilities = norms / norms.sum() * size
    for _ in range(size):
        uncapped = probabilities < 1
        probabilities = np.where(
            uncapped, probabilities * (size - (~uncapped).sum()) / probabilities[uncapped].sum(), 1
        )
    sample, counts = case.create_sampler("y", Layerwise(sizes=(size,))), np.zeros(12)
    for seed in range(trials):
        src, _, weights = get_sampled_edges(sampled := sample(rows, seed))
        new = sampled.get_nodes("v", 1)[0][len(rows) :]
        counts[new] += 1
        assert len(new) == size
        assert len(src) == matrix[np.ix_(rows, [*rows, *new])].sum()
        np.testing.assert_allclose(
            1 / weights, np.where(np.isin(src, rows), 1, probabilities[src]), 1e-5
        )
    assert_frequencies(counts, probabilities, trials)


def compute_expected_visits(first_step, transition, options):
    """Return the expected visit counts of a walk that continues with probability 1 - stop."""
    steps = [
        np.linalg.matrix_power(transition * (1 - options.stop), n) for n in range(options.steps)
    ]
    return first_step @ sum(steps)


def test_importance_weights_nodes_by_visit_count(tmp_path):
    case, matrix = create_skewed_case(tmp_path)
    options = Importance(sizes=("all",), walks=10_000, steps=3, stop=0.3)
    step = matrix / matrix.sum(1, keepdims=True)
    visits = compute_expected_visits(step, step, options) * (1 - np.diag(np.diag(matrix) == 0))
    src, dst, weights = get_sampled_edges(case.create_sampler("y", options)(range(12)))
    actual = np.zeros((12, 12))
    actual[dst, src] = weights / matrix.sum(1)[dst]
    np.testing.assert_allclose(actual, visits / visits.sum(1, keepdims=True), atol=0.015)

    top_k_options = options.model_copy(update={"sizes": (3,)})
    src, dst, weights = get_sampled_edges(case.create_sampler("y", top_k_options)(range(12)))
    assert np.array_equal(np.bincount(dst), np.full(12, 3))
    np.testing.assert_allclose(np.sort(actual[dst, src].reshape(12, 3)), np.sort(actual)[:, -3:])
    np.testing.assert_allclose(np.bincount(dst, weights), matrix.sum(1), 1e-5)


def test_importance_alternates_direction_on_bipartite_graph(tmp_path):
    matrix = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1.0]])
    dst, src = np.nonzero(matrix)
    text = """graph { node w { x: float } node v edge e: w -> v }
        model M { output y = pass e { message w.x[src] aggregate sum } }"""
    tables = {"w": create_table(id=range(4), x=range(4)), "v": create_table(id=range(3))}
    case = SamplingCase(tmp_path, text, tables | {"e": create_table(src=src, dst=dst)})
    options = Importance(sizes=("all",), walks=10_000, steps=3)
    out, back = (m / m.sum(1, keepdims=True) for m in (matrix, matrix.T))
    visits = compute_expected_visits(out, back @ out, options)
    src, dst, weights = get_sampled_edges(case.create_sampler("y", options)(range(3)))
    expected = visits / visits.sum(1, keepdims=True)
    np.testing.assert_allclose(weights / matrix.sum(1)[dst], expected[dst, src], atol=0.015)


def test_subgraphs_match_random_walks_from_uniform_roots(tmp_path, low_size_thresholds):
    _, matrix = create_skewed_case(tmp_path)
    adjacency = Adjacency.from_edge_index(np.stack(np.nonzero(matrix))[::-1], 12, 12)
    pool = SubgraphPool(Subgraphs(batch=1, steps=2, rounds=150), [adjacency], 12, seed=0)
    step, probabilities = matrix / matrix.sum(1, keepdims=True), np.zeros(12)
    for node in range(12):
        avoid_node = np.diag(np.arange(12) != node)
        probabilities[node] = 1 - (avoid_node @ step @ avoid_node @ step @ avoid_node).sum() / 12
    assert_frequencies(pool.count_occurrences(np.arange(12)), probabilities, pool.size)


def test_mean_subgraph_sum_equals_full_graph_sum(tmp_path):
    case, matrix = create_skewed_case(tmp_path, "self_loops(e)")
    options = Subgraphs(batch=3, rounds=20)
    pool = SubgraphPool(
        options, [Adjacency.from_edge_index(np.stack(np.nonzero(matrix))[::-1], 12, 12)], 12, seed=0
    )
    sample, totals, counts = case.create_sampler("y", options), torch.zeros(12), torch.zeros(12)
    for subgraph in range(pool.size):
        members = pool.get_members(subgraph)
        sampled = sample(members, sampler=pool.create_sampler(subgraph))
        assert set(sampled.get_nodes("v", 1)[0]) == set(members)
        totals[members] += case.run_sample(sampled)[:, 0]
        counts[members] += 1
    torch.testing.assert_close(totals / counts, case.run_full_graph()["y"][:, 0])


TIMED = """use std.conv (GCN, SAGE)
graph { node v { x: float[2] } edge e: v -- v { w: float } }
model M { output y = SAGE(GCN(v.x, e, 3), reverse(e), 2, sum) + pool(e.w, max, to = dst) }"""


def test_causal_seed_excludes_later_edges(tmp_path, low_size_thresholds):
    rng = np.random.default_rng(0)
    nodes = {"id": np.arange(15), "x": rng.normal(size=(15, 2)), "time": rng.integers(6, size=15)}
    edges = {name: rng.integers(15, size=50) for name in ("src", "dst")}
    edges |= {"time": rng.integers(6, size=50)}
    edges["w"] = np.sin(edges["src"] * edges["dst"] + edges["time"])
    case = SamplingCase(
        tmp_path, TIMED, {"v": create_table(**nodes), "e": create_table(**edges)}, causal=True
    )
    expected = torch.zeros(15, 2)
    for time in range(6):
        endpoint_times = nodes["time"][[edges["src"], edges["dst"]]]
        is_visible = np.maximum(edges["time"], endpoint_times.max(axis=0)) <= time
        earlier = create_table(**{name: x[is_visible] for name, x in edges.items()})
        snapshot_output = (
            SamplingCase(tmp_path, TIMED, {"v": create_table(**nodes), "e": earlier})
            .run_full_graph()["y"]
            .detach()
        )
        expected[nodes["time"] == time] = snapshot_output[nodes["time"] == time]

    sample = case.create_sampler("y", Neighbors(sizes=("all", "all"), causal=True))(range(15))
    torch.testing.assert_close(case.run_sample(sample), expected)
    exact = case.create_layerwise_inference().compute_outputs(case.create_query("y", range(15)))
    torch.testing.assert_close(torch.from_numpy(exact["y"]), expected)

    sample = case.create_sampler("y", Neighbors(sizes=(2, 2), causal=True))(range(15))
    for hop, sampled in sample.sampled_edges.items():
        is_stored = sampled.positions >= 0
        times = case.dataset.edges["e"].time[
            case.graph.get_adjacency(hop.edges).get_edge_rows(sampled)
        ]
        assert (times < sample.get_nodes("v", hop.level)[1][sampled.targets])[is_stored].all()
