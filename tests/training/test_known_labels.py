"""`known` masks the label of each scored row, so a model cannot copy the label from its input."""

import numpy as np
import pyarrow.csv
import pytest
import torch

import gnnspec
from gnnspec.core.diagnostics import SpecError
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.trainer import open_trainer
from tests.training.projects import Project, make_community_project

NODE_COUNT = 60
SPEC = """graph {
  node v TIME { label: float }
  edge e: v -- v
}
model M {
  labels = known(v.label, hide = 0.4)
  output y = linear(concat(labels, pool(labels[e.src], sum, to = dst)), 1)
}
train {
  predict v.label from y
  split = random(val = 0.2, test = 0.2, seed = 0)
  SETTING
}"""
SOURCES = {
    "full graph": {},
    "graphs": {"graph_count": 3, "setting": "batch = 2"},
    "one batch of graphs": {"graph_count": 3},
    "sampler": {"setting": "sampler = neighbors([all], batch = 16)"},
    "causal": {"is_timed": True},
}


def make_random_label_project(root, seed=0, graph_count=1, is_timed=False, setting=""):
    rng, project, nodes = np.random.default_rng(seed), Project(root), np.arange(NODE_COUNT)
    src, dst = np.nonzero(np.triu(rng.random((NODE_COUNT, NODE_COUNT)) < 0.3, 1))
    src, dst = (x[src % graph_count == dst % graph_count] for x in (src, dst))
    columns = {"graph": nodes % graph_count} if graph_count > 1 else {}
    columns |= {"time": nodes} if is_timed else {}
    project.write_table("nodes", id=nodes, label=rng.normal(size=NODE_COUNT), **columns)
    project.write_table("edges", src=src, dst=dst)
    return project.write_spec(
        SPEC.replace("TIME", 'at "time"' * is_timed).replace("SETTING", setting)
    )


def set_weights(model, own_weight, neighbor_weight):
    """Make `y` the weighted sum of a row's own input and its neighbors', with no scaling."""
    values = {"weight": [[own_weight, neighbor_weight]], "bias": [0], "mean": [0], "scale": [1]}
    model.load_state_dict(
        {name: torch.tensor(values[name.rpartition(".")[2]]) for name in model.state_dict()}
    )


@pytest.mark.parametrize("source", SOURCES)
def test_scored_row_reads_only_other_training_labels(tmp_path, source):
    setup = make_random_label_project(tmp_path, **SOURCES[source]).build_setup()
    labels, split_ids = setup.dataset.get_column("v.label")[:, 0], setup.partition.sets["v"]
    labels, adjacency = labels.astype(np.float32), np.zeros((NODE_COUNT, NODE_COUNT))
    adjacency[*setup.dataset.edges["e"].index] = 1
    adjacency = np.tril(adjacency) if source == "causal" else adjacency

    def run_batches(batches):
        results = [
            trainer.evaluator.extract_results(batch, trainer.task.compute_outputs(batch))[0]
            for batch in batches
        ]
        scored_labels = torch.cat([x.labels for x in results]).numpy()
        predicted = torch.cat([x.predicted for x in results]).detach().numpy()
        return (scored_labels == labels).argmax(axis=1), predicted[:, 0]

    with open_trainer(setup) as trainer:
        set_weights(trainer.model, 100, 1)
        scored_sets = set()
        for epoch in range(3):
            batches = trainer.task.iter_training_batches(np.random.default_rng(epoch))
            rows, predicted = run_batches(batches)
            assert (split_ids[rows] == TRAIN).all() and len(rows) == 15
            visible = (split_ids == TRAIN) & ~np.isin(np.arange(NODE_COUNT), rows)
            np.testing.assert_allclose(predicted, adjacency[rows] @ (labels * visible), atol=1e-5)
            scored_sets.add(frozenset(rows))
            for split in (VAL, TEST):
                rows, predicted = run_batches(trainer.task.iter_evaluation_batches(split))
                expected = adjacency[rows] @ (labels * (split_ids == TRAIN))
                np.testing.assert_allclose(predicted, expected, atol=1e-5)
    assert len(scored_sets) == 3


@pytest.mark.parametrize("features", ["labels", "embed(labels, 8)"])
def test_classes_are_learned_from_neighboring_labels(tmp_path, features):
    project = make_community_project(tmp_path).write_spec(f"""
graph {{ node person {{ label: class }} edge knows: person -- person }}
layer Around(label, edges) {{
  labels = known(label)
  return pass edges {{ message {features}[src] aggregate mean }}
}}
model M {{ output side = linear(Around(person.label, knows), classes(person.label)) }}
train {{ predict person.label from side  epochs = 40  optimizer = adam(lr = 0.1) }}""")
    with open_trainer(project.build_setup()) as trainer:
        trainer.fit()
        assert trainer.compute_metrics()["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("concat(labels,", "concat(v.label,", "which is its prediction target"),
        ("hide = 0.4", "hide = 0", r"`hide` must be in \(0, 1\)"),
        ("known(v.label", "known(2 * v.label", "a declared node attribute"),
        ("predict v.label from y", "minimize y", "is not predicted"),
    ],
)
def test_invalid_uses_are_rejected(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=message):
        gnnspec.compile(make_random_label_project(tmp_path).edit_spec(old, new).spec)


@pytest.mark.parametrize("source", ["full graph", "graphs", "causal"])
def test_prediction_is_independent_of_target_and_held_out_labels(tmp_path, source):
    project = make_random_label_project(tmp_path, **SOURCES[source])
    run, setup = project.train(epochs=1), project.build_setup()
    order = setup.dataset.nodes["v"].original_order
    split_ids, nodes = setup.partition.sets["v"][order], project.data / "nodes.csv"
    original = pyarrow.csv.read_csv(nodes)

    def predict_with_changed_labels(is_changed, **options):
        labels = pyarrow.array(original["label"].to_numpy() + 10 * is_changed)
        pyarrow.csv.write_csv(original.set_column(1, "label", labels), nodes)
        return gnnspec.predict(project.run, project.data, **options)["label"].to_numpy()

    expected = predict_with_changed_labels(False)
    errors = (expected - original["label"].to_numpy())[split_ids == TEST]
    assert np.abs(errors).mean() == pytest.approx(run.metrics["test"]["mae"], rel=1e-4)
    np.testing.assert_array_equal(predict_with_changed_labels(split_ids != TRAIN), expected)
    row = np.flatnonzero(split_ids == TRAIN)[5]
    actual = predict_with_changed_labels(np.arange(NODE_COUNT) == row)
    assert actual[row] == expected[row] and (actual != expected).any()
    if source == "causal":
        np.testing.assert_array_equal(actual[:row], expected[:row])
    selected = predict_with_changed_labels(np.arange(NODE_COUNT) == row, ids=[int(row)])
    assert selected == pytest.approx(expected[row], abs=1e-5)


def test_a_prediction_does_not_depend_on_the_other_graphs_in_the_data(tmp_path):
    project = make_random_label_project(tmp_path, graph_count=3)
    project.train(epochs=1)
    expected = gnnspec.predict(project.run, project.data)["label"].to_numpy()[1::3]
    for name in ("nodes", "edges"):
        table = pyarrow.csv.read_csv(path := project.data / f"{name}.csv")
        pyarrow.csv.write_csv(table.filter(table[0].to_numpy() % 3 == 1), path)
    actual = gnnspec.predict(project.run, project.data)["label"].to_numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_data_without_the_label_column_is_predicted_with_no_visible_label(tmp_path):
    project = make_random_label_project(tmp_path)
    project.train(epochs=1)
    project.write_table("nodes", id=range(NODE_COUNT), label=[""] * NODE_COUNT)
    expected = project.predict("v")
    project.write_table("nodes", id=range(NODE_COUNT))
    assert project.predict("v") == expected
