"""Epoch callbacks, TensorBoard logs and ensembles."""

import json
from statistics import fmean, stdev

import pyarrow.parquet as pq
import pytest

from gnnspec.errors import GnnspecError
from gnnspec.inference.run_directory import read_run
from gnnspec.tools.cli import app
from tests.training.projects import make_community_project


def test_callback_and_tensorboard_receive_each_epoch_until_stopped(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = []

    def record_event(event):
        events.append(event)
        return event.epoch == 5

    run = make_community_project(tmp_path).train(
        on_epoch_end=record_event, tensorboard=tmp_path / "logs"
    )
    assert [(e.loss, e.val) for e in events] == [(e.loss, e.val) for e in run.history.epochs]
    assert [e.epoch for e in events if e.is_best][-1] == run.history.best
    scalars = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("val/accuracy")
    assert [scalar.step for scalar in scalars] == [1, 2, 3, 4, 5]
    assert [s.value for s in scalars] == pytest.approx([e.val["accuracy"] for e in events])


def test_stop_before_first_validation_keeps_trained_weights(tmp_path):
    project = make_community_project(tmp_path)
    stopped = project.train(on_epoch_end=lambda event: event.epoch == 3, validate_every=10)
    assert stopped.metrics == project.train(tmp_path / "other", epochs=3, select="last").metrics


def test_ensemble_members_share_one_split(tmp_path):
    project = make_community_project(tmp_path)
    command = project.build_train_command("--set", "epochs=3", "-q", "--seeds")
    app([*command, "2"], standalone_mode=False)
    members = [project.run / f"seed-{seed}" for seed in range(2)]
    first, second = (pq.read_table(path / "splits" / "person.parquet") for path in members)
    assert first.equals(second)
    losses = [read_run(path).metrics["test"]["loss"] for path in members]
    summary = json.loads((project.run / "metrics.json").read_text())["test"]
    assert (summary["loss"], summary["loss_std"]) == (fmean(losses), stdev(losses))
    assert summary["loss_std"] > 0
    with pytest.raises(GnnspecError, match="seed-1 does not belong"):
        app([*command, "1", "--overwrite"], standalone_mode=False)
    with pytest.raises(GnnspecError, match="contains an ensemble"):
        project.train(overwrite=True)
