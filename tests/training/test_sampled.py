"""Tests training with each `sampler`, and that chunked prediction is exact."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.inference import predict
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks.base import Shard
from gnnspec.training.trainer import open_trainer
from tests.training.projects import (
    Project,
    make_community_project,
    make_purchase_project,
    make_ring_project,
    sample_community_edges,
)

pytestmark = pytest.mark.usefixtures("cache_directory")

SAMPLERS = [
    "neighbors([4], batch = 32)",
    "importance([4], batch = 32)",
    "layerwise([40], batch = 32)",
    "subgraphs(batch = 20)",
]
parametrize_samplers = pytest.mark.parametrize(
    "sampler", SAMPLERS, ids=lambda s: s.partition("(")[0]
)


def train_and_evaluate(project, seed=0, **overrides):
    with open_trainer(
        project.build_setup(seed, **{k: str(v) for k, v in overrides.items()})
    ) as trainer:
        trainer.fit()
        return trainer, trainer.compute_metrics()["test"]


def make_social_project(root):
    rng, project = np.random.default_rng(0), Project(root)
    community = np.arange(120) % 4
    src, dst = sample_community_edges(
        community, rng, intra_probability=0.4, inter_probability=0.003
    )
    project.write_table("nodes", id=range(120), kind=community)
    project.write_table("edges", src=src, dst=dst, time=rng.permutation(len(src)))
    return project.write_spec("""use std.conv (SAGE)
graph { node person { kind: class } edge knows: person -- person }
model Friends {
  h = SAGE(embed(person.kind, 8), knows, 8)
  output score = dot(h[pairs(knows).src], h[pairs(knows).dst]) + param([1], init = zeros)
}
train {
  predict knows from score
  optimizer = adam(lr = 0.03)
}""")


@parametrize_samplers
def test_each_sampler_learns_node_labels(sampler, tmp_path):
    assert (
        train_and_evaluate(make_community_project(tmp_path), sampler=sampler, epochs=10)[1][
            "accuracy"
        ]
        > 0.9
    )


@parametrize_samplers
def test_each_sampler_learns_links(sampler, tmp_path):
    assert (
        train_and_evaluate(
            make_social_project(tmp_path),
            sampler=sampler,
            epochs=12,
            split="random",
            causal="false",
        )[1]["auc"]
        > 0.85
    )


def test_sampler_learns_bipartite_links(tmp_path):
    scores = train_and_evaluate(
        make_purchase_project(tmp_path), sampler="neighbors([5], batch = 64)", epochs=15
    )[1]
    assert scores["auc"] > 0.8
    assert scores["recall@8"] > 0.7


def make_edge_label_project(root):
    project = make_ring_project(root, count=6).edit_spec("  batch = 12\n", "")
    lines = "predict link.load from load\npredict bead.heavy from heavy"
    return project.edit_spec("predict global.price from price", lines).edit_spec(
        "  output flags =", "  f ="
    )


@pytest.mark.parametrize(
    ("make_project", "sampler"),
    [
        (make_community_project, "neighbors([2])"),
        (make_social_project, "subgraphs()"),
        (make_edge_label_project, "neighbors([])"),
    ],
)
def test_validation_scores_match_full_graph(make_project, sampler, tmp_path):
    project = make_project(tmp_path)
    with open_trainer(project.build_setup(sampler=sampler, epochs="2")) as trainer:
        trainer.fit()
        with open_trainer(project.build_setup()) as full_graph_trainer:
            full_graph_trainer.model.load_state_dict(trainer.model.state_dict())
            for split in (VAL, TEST):
                actual, expected = (
                    t.evaluator.evaluate_split(split, final=True)
                    for t in (trainer, full_graph_trainer)
                )
                assert actual == pytest.approx(expected, rel=1e-4)


def test_seed_determines_weights(tmp_path):
    project = make_community_project(tmp_path)
    runs = [
        train_and_evaluate(project, s, sampler=SAMPLERS[0], epochs=2)[0].model for s in (1, 1, 2)
    ]
    first, repeated, other = (torch.cat([w.flatten() for w in m.parameters()]) for m in runs)
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("sampler", [SAMPLERS[n] for n in (0, 1, 3)])
def test_three_shards_concatenate_to_unsharded_batch(sampler, tmp_path):
    with open_trainer(make_social_project(tmp_path).build_setup(sampler=sampler)) as trainer:

        def predict_first_batch(shard):
            trainer.task.shard = shard
            batch = next(iter(trainer.task.iter_training_batches(np.random.default_rng(0))))
            return batch.target_labels[0].extract_predictions(
                trainer.task.compute_outputs(batch)["score"]
            )

        shard_predictions = [predict_first_batch(Shard(rank, 3)) for rank in range(3)]
        torch.testing.assert_close(torch.cat(shard_predictions), predict_first_batch(Shard()))


def test_subgraph_loss_weights_are_unbiased(tmp_path):
    with open_trainer(make_community_project(tmp_path).build_setup(sampler=SAMPLERS[3])) as trainer:
        task, totals = trainer.task, np.zeros(120)
        task.source.subgraph_pool.subgraphs_per_epoch = task.source.subgraph_pool.size
        for batch in task.iter_training_batches(np.random.default_rng(0)):
            [batch_labels], (nodes, _) = (
                batch.target_labels,
                batch.feed["sample"].sample.get_nodes("person", 0),
            )
            totals[nodes[batch_labels.rows]] += batch_labels.weights.numpy() / len(
                batch_labels.rows
            )
        output = torch.ones(len(nodes), 1, requires_grad=True)
        batch_labels.extract_predictions(output).sum().backward()
        assert torch.equal(output.grad[batch_labels.rows, 0], batch_labels.weights)
        training_mask = task.setup.partition.sets["person"] == TRAIN
        np.testing.assert_allclose(
            totals / task.source.subgraph_pool.size, training_mask / training_mask.sum(), 1e-5
        )


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "neighbors([all], batch = 40)", "split": "random", "causal": "false"},
        {"sampler": "neighbors([all], batch = 40)"},
        {"sampler": "neighbors([all], batch = 40, causal = true)"},
    ],
    ids=["random", "by time", "causal"],
)
def test_samples_exclude_supervision_links_and_later_edges(options, tmp_path):
    with open_trainer(make_social_project(tmp_path).build_setup(**options)) as trainer:
        edges, split_ids = (
            trainer.setup.dataset.edges["knows"],
            trainer.setup.partition.sets["knows"],
        )
        timestamp_by_pair = dict(zip(map(tuple, edges.index.T), edges.time, strict=True))
        for batch in trainer.task.iter_training_batches(np.random.default_rng(0)):
            sample, is_link = batch.feed["sample"].sample, batch.target_labels[0].labels[:, 0] == 1
            [(hop, sampled_edges)] = sample.sampled_edges.items()
            rows = sample.full_graph.graph.get_adjacency(hop.edges).get_edge_rows(sampled_edges)
            assert (split_ids[rows] == TRAIN).all()
            nodes, _ = sample.get_nodes("person", 0)
            [query_pairs] = (
                np.stack(endpoints) for hop, endpoints in sample.endpoints.items() if hop.is_query
            )
            for endpoints in query_pairs[:, is_link].T:
                message_rows, link = (
                    rows[np.isin(sampled_edges.targets, endpoints)],
                    tuple(nodes[endpoints]),
                )
                assert link not in map(tuple, edges.index[:, message_rows].T)
                assert (
                    "split" in options or (edges.time[message_rows] < timestamp_by_pair[link]).all()
                )
            assert not any(
                split_ids[(p == edges.index.T).all(1)] == TRAIN
                for p in nodes[query_pairs[:, ~is_link]].T
                if tuple(p) in timestamp_by_pair
            )


def assert_same_table(actual, expected):
    assert list(actual) == list(expected)
    for name, column in expected.items():
        assert actual[name] == (
            pytest.approx(column, abs=1e-5) if type(column[0]) is float else column
        )


@pytest.mark.parametrize(
    ("make_project", "sampler", "sets"),
    [
        (make_community_project, "neighbors([4])", ["person"]),
        (make_social_project, "neighbors([4])", ["knows"]),
        (make_edge_label_project, "none", ["link", "bead", "global"]),
    ],
)
def test_chunked_predictions_match_single_call(make_project, sampler, sets, tmp_path, request):
    project = make_project(tmp_path)
    if make_project is make_social_project:  # Nodes with equal `kind` would have tied scores.
        project.edit_spec("person.kind", "person.id")
    project.train(sampler=sampler, epochs=2)
    expected = predict.Predictions(project.run, project.data).build_tables()
    request.getfixturevalue("low_size_thresholds")
    chunked = predict.Predictions(project.run, project.data)
    assert chunked._chunked
    actual = chunked.build_tables()
    assert list(actual) == sets
    for name in sets:
        assert_same_table(actual[name].to_pydict(), expected[name].to_pydict())


def test_reports_model_that_requires_full_graph(tmp_path, low_size_thresholds):
    project = make_community_project(tmp_path).edit_spec(
        "concat(x, around)", "concat(x, rank(around) / 99)"
    )
    project.train(epochs=1)
    predictions = predict.Predictions(project.run, project.data)
    assert "cannot run in chunks: `rank`" in predictions.notes[0]
    assert predictions.build_tables()["person"].num_rows == 120


def test_causal_predictions_ignore_later_edges(tmp_path):
    project = make_community_project(tmp_path, time=np.arange(120) % 10)
    ids = np.array([f"p{n:03}" for n in range(120)])
    ring = {"src": ids, "dst": np.roll(ids, 3), "time": np.arange(120) % 7}
    project.write_table("edges", **ring)
    project.train(sampler="neighbors([3], causal = true)", split="time", epochs=2)
    before = np.array(project.predict("person")["label_p_red"])
    later = {"src": ids[:60], "dst": ids[60:], "time": np.full(60, 8)}
    project.write_table("edges", **{name: np.append(ring[name], later[name]) for name in ring})
    changed = np.abs(np.array(project.predict("person")["label_p_red"]) - before) > 1e-6
    assert np.array_equal(changed, np.arange(120) % 10 >= 8)


def test_chunked_prediction_does_not_import_torch(tmp_path, monkeypatch):
    project = make_community_project(tmp_path)
    project.train(epochs=1)
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))
    script = f"""if True:
        import sys, pathlib
        from gnnspec.inference import predict
        predict.CHUNKING_THRESHOLD_ELEMENTS = 0
        run = pathlib.Path({str(project.run)!r})
        predict.Predictions(run, {str(project.data)!r}).build_tables()
        assert "gnnspec.inference.chunked" in sys.modules and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=SPECS_DIRECTORY.parent)
