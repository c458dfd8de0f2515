"""End-to-end training on walks, and use of the embeddings as features of another spec."""

import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import gnnspec
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.data import DataError, write_tables
from gnnspec.inference.metrics import compute_auc
from gnnspec.inference.predict import Predictions
from gnnspec.runtime import Predictor
from gnnspec.training import trainer as loop
from gnnspec.training.setup import load_training_data
from gnnspec.training.splits import TRAIN
from gnnspec.training.tasks.walks import SkipGramTask
from tests.training.projects import Project, make_community_project, make_ring_project

DOCS = Path(__file__).parents[3] / "docs" / "embeddings.md"
SCORE = "dot(centre[asked.src], nearby[asked.dst])"
SMALL = {"width": "20", "length": "10", "context": "3"}
MINI_BATCH_OVERRIDES = {
    "optimizer": "adam(lr = 0.05)",
    "sampler": "walks(10, window = 3, batch = 30)",
}


@pytest.fixture
def project(tmp_path):
    return make_community_project(tmp_path).write_spec(
        (SPECS_DIRECTORY / "node2vec.gnn").read_text(encoding="utf-8")
    )


def train_project(project, seed=0, **overrides):
    with loop.open_trainer(project.build_setup(seed, **SMALL | overrides)) as trainer:
        trainer.fit()
    return trainer


def test_deepwalk_and_a_linear_classifier_on_cora(shared_data, tmp_path):
    """Runs the three commands in docs/embeddings.md."""
    data = tmp_path / "cora"
    data.mkdir()
    (data / "nodes.parquet").write_bytes((shared_data / "cora/nodes.parquet").read_bytes())
    gnnspec.train(
        SPECS_DIRECTORY / "deepwalk.gnn", shared_data / "cora", tmp_path / "run", quiet=True
    )
    tables = Predictions(tmp_path / "run", shared_data / "cora").build_tables()
    write_tables(tables, data / "vector.parquet")
    [spec] = re.findall(r"```gnn\n(# topics.gnn.*?)```", DOCS.read_text("utf-8"), re.S)
    (tmp_path / "topics.gnn").write_text(spec, encoding="utf-8")
    run = gnnspec.train(tmp_path / "topics.gnn", data, tmp_path / "topics", quiet=True)
    assert run.metrics["test"]["accuracy"] >= 0.67

    feed = {"vertex.id": np.array([7, 3]), "link.pairs.index": np.array([[0], [1]])}
    served = Predictor(tmp_path / "run/model.onnx")(feed)["vector"]
    written = pq.read_table(data / "vector.parquet").take([7, 3]).drop(["id"])
    np.testing.assert_array_equal(served, np.array(list(written.to_pydict().values())).T)
    links = Predictions(tmp_path / "run", shared_data / "karate").build_tables(top_k=2)
    assert links["link"].column_names == ["src", "dst", "rank", "probability"]


@pytest.mark.parametrize(
    ("score", "overrides", "fused"),
    [
        (SCORE, {}, True),
        ("dot(nearby[asked.dst], centre[asked.src])", {"lr_schedule": "cosine()"}, True),
        ("dot(nearby[asked.src], nearby[asked.dst])", {}, True),
        (SCORE, MINI_BATCH_OVERRIDES, False),
        (SCORE + " + param([1])", MINI_BATCH_OVERRIDES, False),
    ],
)
def test_kernel_and_module_embeddings_separate_communities(project, score, overrides, fused):
    trainer = train_project(project.edit_spec(SCORE, score), epochs="20", **overrides)
    assert isinstance(trainer.task, SkipGramTask) == fused
    pairs = np.stack(np.triu_indices(120, 1))
    scores = trainer.model({"vertex.id": np.arange(120), "link.pairs.index": pairs})["score"]
    same_community = pairs[0] % 3 == pairs[1] % 3
    assert compute_auc(scores.detach().numpy()[:, 0], same_community)["auc"] > 0.9
    assert trainer.epochs[-1].loss < trainer.epochs[0].loss


@pytest.mark.parametrize(
    ("score", "overrides"),
    [
        (SCORE + " * 2", {}),
        ("dot(centre[asked.src], nearby[asked.src])", {}),
        ("dot(centre[asked.src], embed(vertex.id, 1)[asked.dst])", {}),
        ("dot(dropout(centre, 0.1)[asked.src], nearby[asked.dst])", {}),
        ("max(centre[asked.src] * nearby[asked.dst])", {}),
        (SCORE, {"clip": "1"}),
        (SCORE, {"optimizer": "sgd(momentum = 0.5)"}),
        (SCORE, {"sampler": "walks(batch = 8)"}),
    ],
)
def test_unsupported_specs_fall_back_from_the_fused_kernel(project, score, overrides):
    with loop.open_trainer(project.edit_spec(SCORE, score).build_setup(**overrides)) as trainer:
        assert not isinstance(trainer.task, SkipGramTask)
        assert "`adam`" in trainer.notes[0]


def test_seeded_and_resumed_training_is_reproducible(project, monkeypatch):
    uninterrupted, other = train_project(project).model, train_project(project, seed=1).model
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    checkpoint = project.root / "checkpoint"
    with loop.open_trainer(project.build_setup(**SMALL)) as first, pytest.raises(ZeroDivisionError):
        first.fit(checkpoint, lambda: 1 / (len(first.epochs) - 4) == 0)
    with loop.open_trainer(project.build_setup(**SMALL)) as second:
        epochs = []
        second.fit(checkpoint, lambda: epochs.append(len(second.epochs)))
    assert epochs[0] > 1
    torch.testing.assert_close(
        second.model.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(next(uninterrupted.parameters()), next(other.parameters()))


def sample_epoch_pairs(setup):
    """Return the positive and negative pairs of one epoch."""
    with loop.open_trainer(setup) as trainer:
        batches = list(trainer.task.iter_training_batches(np.random.default_rng(0)))
    pairs = torch.hstack([batch.feed["link.pairs.index"] for batch in batches]).numpy()
    labels = torch.cat([batch.target_labels[0].labels[:, 0] for batch in batches]).numpy()
    return pairs[:, labels == 1], pairs[:, labels == 0]


def test_walks_exclude_held_out_links_and_negatives_are_degree_weighted(project):
    setup = project.build_setup(held_out="0.2", context="1", optimizer="adam", negatives="20")
    positives, negatives = sample_epoch_pairs(setup)
    train_edges = setup.dataset.edges["link"].index[:, setup.partition.sets["link"] == TRAIN]
    assert set(zip(*positives, strict=True)) == set(zip(*train_edges, strict=True))
    noise_weights = np.bincount(train_edges[1], minlength=120) ** 0.75
    expected = 20 * positives.shape[1] * noise_weights / noise_weights.sum()
    assert (abs(np.bincount(negatives[1], minlength=120) - expected) <= 5 * expected**0.5).all()


def test_negatives_are_sampled_within_each_graph(project):
    spec = project.spec.read_text(encoding="utf-8")
    setup = make_ring_project(project.root / "many").write_spec(spec).build_setup(**SMALL)
    graph = setup.dataset.nodes["vertex"].graph
    for sources, targets in sample_epoch_pairs(setup):
        np.testing.assert_array_equal(graph[sources], graph[targets])


def test_edge_weights_are_read_from_specified_column(project):
    project.write_table("nodes", id="abcd")
    project.write_table("edges", src="aab", dst="bcd", weight=[2, 0, 1])
    positives, _ = sample_epoch_pairs(project.build_setup(weighted="true"))
    assert set(positives.ravel()) == {0, 1, 3}
    positives, _ = sample_epoch_pairs(project.build_setup(sampler="walks(weight = link.weight)"))
    assert set(positives.ravel()) == {0, 1, 3}
    assert set(sample_epoch_pairs(project.build_setup())[0].ravel()) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2], "is -2 on the edge from `a` to `c`"),
        ([1, ""], "is missing on the edge from `a` to `c`"),
        ([0, 0], "has walk weight 0"),
    ],
)
def test_rejects_invalid_edge_weights(project, weights, message):
    project.write_table("nodes", id="abc")
    project.write_table("edges", src="aa", dst="bc", weight=weights)
    with pytest.raises(DataError, match=message):
        project.train(weighted=True)
    assert not project.run.exists()


def test_divergence_is_reported(project):
    with pytest.raises(gnnspec.SpecError, match="NaN or infinite"):
        train_project(project, optimizer="sgd(lr = 100)")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight = weighted", "weight = link.wieght", "did you mean `link.weight`"),
        ("negatives = 5", "hide = 0.1", "`hide` has no effect"),
        ("p = p", "p = 0", "`p` must be a number from"),
        ("walks(length", "walks(5000", "`length` must be"),
    ],
)
def test_rejects_invalid_walk_settings(project, old, new, message):
    with pytest.raises(gnnspec.SpecError, match=message):
        check_file(project.edit_spec(old, new).spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("cora/gcn", "exactly one predicted edge set"), ("online_retail/sage", "cannot continue")],
)
def test_walks_require_homogeneous_edge_set(spec, message):
    with pytest.raises(gnnspec.SpecError, match=message):
        check_file(SPECS_DIRECTORY.parent / f"examples/{spec}.gnn", {"sampler": "walks()"})


def test_a_table_of_vectors_is_joined_by_id(tmp_path):
    project = Project(tmp_path)
    project.write_table("nodes", id="bac", label="xyx")
    project.write_spec("""
        graph { node n { vector: float[2], label: class } }
        model M { output y = linear(n.vector, 2) }
    """)

    def read_vectors(ids, second_component):
        project.write_table("vectors", id=ids, vector_0=range(len(ids)), vector_1=second_component)
        return (
            load_training_data(check_file(project.spec), project.data)
            .get_column("n.vector")
            .tolist()
        )

    assert read_vectors("czab", [5, 6, 7, 8]) == [[2, 7], [3, 8], [0, 5]]
    for ids, second_component, message in [
        ("ca", [1, 2], r"nodes.csv, \w+ 2, column `id`: `b` has no row in .*vectors.csv"),
        ("cabc", [1, 2, 3, 4], r"vectors.csv, \w+ 5, column `id`: the id `c` is repeated"),
        ("cab", [1, 2, ""], r"vectors.csv, \w+ 4, column `vector_1`: the value is missing"),
    ]:
        with pytest.raises(DataError, match=message):
            read_vectors(ids, second_component)
