import numpy as np
import pytest
import torch

from gnnspec import GnnspecError, SpecError
from gnnspec.inference import batching
from gnnspec.inference.predict import Predictions
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.trainer import open_trainer
from tests.training.projects import (
    Project,
    make_community_project,
    make_forecast_project,
    make_ring_project,
)

SPLIT_COLUMN = ["train"] * 60 + ["val"] * 30 + ["test"] * 30


def train_project(project, seed=0, **overrides):
    with open_trainer(project.build_setup(seed, **overrides)) as trainer:
        trainer.fit()
    return trainer


def read_column(project, table, name):
    rows = np.genfromtxt(project.data / f"{table}.csv", delimiter=",", names=True, dtype=None)
    return rows[name]


def test_predicted_classes_match_reported_accuracy(tmp_path):
    project = make_community_project(tmp_path, split=SPLIT_COLUMN)
    run = project.train()
    predicted = project.predict("person")
    is_correct = np.array(predicted["label"]) == read_column(project, "nodes", "label")
    assert predicted["id"][:2] == ["p000", "p001"]
    assert run.metrics["test"]["accuracy"] == pytest.approx(is_correct[90:].mean())
    assert run.metrics["test"]["accuracy"] > 0.85
    assert run.baseline["test"]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("logits", ["1", "2"])
def test_two_classes_report_auc(tmp_path, logits):
    project = make_community_project(tmp_path, names=("no", "yes")).edit_spec(
        "classes(person.label)", logits
    )
    trainer = train_project(project.edit_spec("label: class", "label: class[2]"))
    assert trainer.compute_metrics()["test"]["auc"] > 0.9
    assert trainer.compute_metrics(baseline=True)["test"]["auc"] == 0.5


def test_weights_and_scaling_depend_only_on_training_rows(tmp_path):
    labels = ["red", "green", "blue"] * 40
    hints = np.arange(120.0)
    projects = [
        make_community_project(
            tmp_path / name, split=SPLIT_COLUMN, hint=hints, label=labels[:60] + held_out
        )
        for name, held_out in (("a", labels[60:]), ("b", ["red", "", "new"] * 20))
    ]
    first, second = (train_project(project, select="last", epochs="5") for project in projects)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    [scaling] = first.setup.program.scalings
    assert first.model.get_buffer(scaling.mean).item() == 29.5
    assert first.model.get_buffer(scaling.scale).item() == pytest.approx(hints[:60].std())
    # Half of the labelled test rows have a class that is absent from the training split.
    assert second.compute_metrics()["test"]["accuracy"] <= 0.5


def test_seed_determines_weights_and_preserves_global_rng(tmp_path):
    project = make_community_project(tmp_path, split=SPLIT_COLUMN)
    state = torch.get_rng_state()
    first, repeated, other = (
        train_project(project, seed, epochs="5").model.state_dict() for seed in (1, 1, 2)
    )
    assert all(torch.equal(first[name], repeated[name]) for name in first)
    assert not all(torch.equal(first[name], other[name]) for name in first)
    assert torch.equal(state, torch.get_rng_state())


def test_early_stopping_keeps_the_best_validation_epoch(tmp_path):
    noise = np.random.default_rng(0).choice(["a", "b", "c"], 120)
    trainer = train_project(
        make_community_project(tmp_path, label=noise), epochs="500", patience="7", select="loss"
    )
    losses = [epoch.val["loss"] for epoch in trainer.epochs]
    assert trainer.best_epoch == np.argmin(losses) + 1 == len(losses) - 7
    assert trainer.compute_metrics()["val"]["loss"] == min(losses)


def test_validate_every_includes_last_epoch(tmp_path):
    trainer = train_project(make_community_project(tmp_path), epochs="7", validate_every="3")
    assert [n for n, epoch in enumerate(trainer.epochs, 1) if epoch.val] == [3, 6, 7]


@pytest.mark.parametrize(
    ("weights", "expected_probability"), [("none", 0.1), ("balanced", 0.5), ("[1, 3]", 0.25)]
)
@pytest.mark.parametrize("kind", ["class[2]", "bool"])
def test_class_weights_shift_optimal_constant_prediction(
    tmp_path, kind, weights, expected_probability
):
    project = make_community_project(
        tmp_path, label=([0] * 9 + [1]) * 12, split=SPLIT_COLUMN
    ).write_spec(f"""
graph {{ node person {{ hint: float, label: {kind} }} }}
model M {{ output y = person.hint * 0 + param([1], init = zeros) }}
train {{ predict person.label from y  select = last  optimizer = sgd(lr = 3)  epochs = 60 }}
""")
    [logit] = train_project(project, class_weights=weights).model.parameters()
    assert logit.sigmoid().item() == pytest.approx(expected_probability, abs=1e-3)


@pytest.mark.parametrize(
    ("loss", "expected"), [("mse", 1.0), ("mae", 0.5 * 3**0.5), ("huber", 3**0.5 / 4)]
)
def test_regression_loss_does_not_broadcast(tmp_path, loss, expected):
    project = Project(tmp_path)
    y = np.array([0, 0, 0, 4] * 5)
    project.write_table("nodes", id=range(20), x=(y - 1) / 3**0.5, y=y, split=["train"] * 20)
    project.write_spec("""
graph { node v { x: float, y: float } }
model M { output guess = v.x * param([1], init = zeros) }
train { predict v.y from guess  select = last  optimizer = sgd(lr = 0.5)  epochs = 30 }
""")
    first, *_, last = (epoch.loss for epoch in train_project(project, loss=loss).epochs)
    # The initial standardized errors are 1/sqrt(3) and sqrt(3), in a 3:1 ratio.
    assert first == pytest.approx(expected)
    # If the loss broadcast to 20 x 20 pairs, no weight could reduce it to near 0.
    assert last < (0.4 if loss == "mae" else 1e-3)


def test_l2mae_is_the_mean_length_of_the_error(tmp_path):
    project = Project(tmp_path)
    # Both components have a mean of 0 and a standard deviation of sqrt(12.5).
    y = [[3.0, 4.0], [-3.0, -4.0], [4.0, -3.0], [-4.0, 3.0]]
    project.write_table("nodes", id=range(4), x=range(4), y=y, split=["train"] * 4)
    project.write_spec("""
graph { node v { x: float, y: float[2] } }
model M { output guess = v.x * param([2], init = zeros) }
train { predict v.y from guess  loss = l2mae  epochs = 1 }
""")
    assert train_project(project).epochs[0].loss == pytest.approx(5 / 12.5**0.5)


def test_graph_regression_predicts_in_original_units(tmp_path, monkeypatch):
    project = make_ring_project(tmp_path)
    run = project.train()
    assert run.metrics["test"]["rmse"] < 5 < 100 < run.baseline["test"]["rmse"]
    monkeypatch.setattr(batching, "_ROWS_PER_CALL", 100)
    assert project.predict("global")["price"] == pytest.approx(
        read_column(project, "graphs", "price"), abs=15
    )


def test_node_edge_and_graph_targets_train_jointly(tmp_path, monkeypatch):
    lines = "predict global.flags from flags predict bead.heavy from heavy"
    project = make_ring_project(tmp_path).edit_spec(
        "epochs = 40", f"epochs = 60 {lines} predict link.load from load"
    )
    monkeypatch.setattr(batching, "_ROWS_PER_CALL", 50)
    scores = project.train().metrics["test"]
    assert scores["price.rmse"] < 20
    assert scores["flags.auc"] > 0.95 and scores["micro_f1"] > 0.85
    assert scores["heavy.accuracy"] > 0.9
    # Each edge direction reads only its source node, so only the mean of both fits the label.
    assert scores["load.rmse"] < 0.05
    assert project.predict("link")["load"] == pytest.approx(
        read_column(project, "edges", "load"), abs=0.1
    )


def test_zero_target_weight_leaves_parameters_unchanged(tmp_path):
    project = make_ring_project(tmp_path).edit_spec("epochs = 40", "predict bead.heavy from heavy")
    early, late = (
        train_project(project, target_weights="[1, 0]", epochs=epochs).model.state_dict()
        for epochs in "13"
    )
    updated = {name.split("_")[0] for name in early if not torch.equal(early[name], late[name])}
    assert updated == {"price"}


def test_batch_norm_trains_on_batches_of_one_row(tmp_path):
    project = make_ring_project(tmp_path, count=11).edit_spec(
        "linear(totals, 1)", "linear(batch_norm(totals), 1)"
    )
    assert all(
        np.isfinite(epoch.loss) for epoch in train_project(project, batch="1", epochs="2").epochs
    )


def test_forecast_uses_graph_and_predicts_next_step(tmp_path):
    project = make_forecast_project(tmp_path)
    run = project.train()
    # Seven of eight stations are exactly predictable, so the optimal RMSE is 10 / sqrt(8).
    assert run.metrics["test"]["rmse"] < 4.5 < 10 < run.baseline["test"]["rmse"]
    [forecast] = Predictions(project.run, project.data).build_tables().values()
    latest = [read_column(project, "series", f"s{n}")[-1] for n in range(7)]
    assert forecast["level"].to_pylist()[1:] == pytest.approx(latest, abs=1.5)


def test_forecast_windows_exclude_later_splits(tmp_path):
    project = make_forecast_project(tmp_path).edit_spec("before), 1)", "before), 2)")
    project.write_table(
        "series", time=range(20), **{f"s{n}": np.arange(20) + 100 * n for n in range(8)}
    )
    with open_trainer(project.build_setup(split="time(val = 0.2, test = 0.2)")) as trainer:
        for split, origins in ((TRAIN, range(3, 11)), (VAL, range(12, 15)), (TEST, range(16, 19))):
            [batch] = trainer.task.iter_evaluation_batches(split)
            steps = torch.cat([batch.feed["station.level"], batch.target_labels[0].labels], 1)[
                ..., 0
            ]
            expected = [[t + k + 100 * n for k in range(-3, 2)] for t in origins for n in range(8)]
            assert steps.tolist() == expected
            src, dst = batch.feed["feeds.index"]
            assert len(src) == 7 * len(origins)
            assert (steps[dst] - steps[src] == 100).all()
        [scaling] = trainer.setup.program.scalings
        assert trainer.model.get_buffer(scaling.mean).item() == 355.5


@pytest.mark.parametrize(
    ("line", "subject"),
    [("h = log(h - 100)", "the loss"), ("h = sqrt(h * h)", "a gradient")],
)
def test_nan_stops_training_and_reports_source_line(tmp_path, line, subject):
    project = make_community_project(tmp_path).edit_spec(
        "  output side", f"  {line}\n  output side"
    )
    with pytest.raises(SpecError, match=f"in epoch 1, {subject} became NaN") as raised:
        project.train()
    assert raised.value.diagnostics[0].span.text in line
    assert raised.value.diagnostics[0].span.line == 10
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("make_project", "overrides", "expected_message"),
    [
        (make_community_project, {"batch": 8}, "`batch` has no effect"),
        (make_community_project, {"select": "acuracy"}, "did you mean `accuracy`"),
        (make_community_project, {"class_weights": [1, 2]}, "has 3 classes"),
        (make_community_project, {"seed": -1}, "the seed must be"),
        (make_forecast_project, {"window": 500}, "too few for a window of 500"),
    ],
)
def test_incompatible_settings_create_no_run_directory(
    tmp_path, make_project, overrides, expected_message
):
    project = make_project(tmp_path)
    with pytest.raises(GnnspecError, match=expected_message):
        project.train(**overrides)
    assert not project.run.exists()
