"""Run directories: contents, overwrite protection, resumption and corruption detection."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec import GnnspecError
from gnnspec.inference import run_directory
from gnnspec.inference.predict import Predictions
from gnnspec.runtime import Predictor
from gnnspec.tools.cli import run_cli
from gnnspec.training import trainer
from tests.training.projects import (
    Project,
    make_community_project,
    make_forecast_project,
    make_purchase_project,
    make_ring_project,
)

FILES = {
    "spec",
    "splits",
    "weights.safetensors",
    "model.onnx",
    "metrics.json",
    "report.html",
    "run.json",
}


class Killed(BaseException):
    pass


def read_files(run):
    return {p.relative_to(run).as_posix(): p.read_bytes() for p in run.rglob("*") if p.is_file()}


def read_weights(run):
    return (run / "weights.safetensors").read_bytes()


def interrupt_training(project, monkeypatch, epoch_count, **options):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "_CHECKPOINT_TIME_FRACTION", float("inf"))

    def interrupt_at_epoch(self, completed_epochs, *_):
        if len(completed_epochs) == epoch_count:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("gnnspec.training.progress.Progress.report_epoch", interrupt_at_epoch)
        project.train(**options)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = make_community_project(tmp_path_factory.mktemp("finished"))
    (project.root / "mine.gnn").write_text(
        "use std.conv (GCN)\nlayer Mine(x, e) { return GCN(x, e, 4) }"
    )
    project.edit_spec("graph {", "use mine (Mine)\ngraph {").edit_spec(
        "(x, around)", "(Mine(x, knows), around)"
    )
    project.train(width=8)
    return project


@pytest.fixture
def project(trained_project, tmp_path):
    return Project(shutil.copytree(trained_project.root, tmp_path / "copy"))


def test_run_contains_exactly_the_expected_files(trained_project):
    assert {path.name for path in trained_project.run.iterdir()} == FILES
    assert set(read_files(trained_project.run / "spec")) >= {
        "model.gnn",
        "mine.gnn",
        "std/conv.gnn",
    }
    metrics = json.loads((trained_project.run / "metrics.json").read_text())
    assert {split: set(scores) for split, scores in metrics.items()} == {
        split: {"accuracy", "macro_f1", "loss"} for split in ("val", "test")
    }


def test_a_moved_run_loads_in_a_new_process_with_the_same_outputs(trained_project, tmp_path):
    run = shutil.copytree(trained_project.run, tmp_path / "elsewhere")
    feed = {"person.hint": [[0.5], [2.0], [1.0]], "knows.index": [[0, 1], [1, 0]]}
    script = (
        "import sys, json, gnnspec;"
        "print(gnnspec.load(sys.argv[1])(json.loads(sys.argv[2]))['side'].tolist())"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, run, json.dumps(feed)])
    served = Predictor(run / "model.onnx")({name: np.array(x) for name, x in feed.items()})
    np.testing.assert_allclose(json.loads(stdout), served["side"], rtol=1e-4, atol=1e-5)


def test_run_loads_its_stored_standard_library(trained_project, tmp_path, monkeypatch):
    monkeypatch.setattr("gnnspec.compiler.frontend.checker.analysis.SPECS_DIRECTORY", tmp_path)
    with pytest.raises(GnnspecError, match=r"std\.conv"):
        gnnspec.compile(trained_project.root / "model.gnn")
    assert gnnspec.load(trained_project.run).trained


def test_a_loaded_run_exports_with_its_vocabularies(trained_project, tmp_path):
    gnnspec.export(gnnspec.load(trained_project.run), tmp_path / "again.onnx", target="gpu")
    reexported = (
        Predictions(tmp_path / "again.onnx", trained_project.data)
        .build_tables()["person"]
        .to_pydict()
    )
    assert reexported["label"] == trained_project.predict("person")["label"]
    assert Predictor(tmp_path / "again.onnx").metadata["extra"]["encoding"]["vocabularies"]


def test_finished_run_is_replaced_only_with_overwrite(project):
    for notes in ("notes.txt", "spec/draft.gnn"):
        (project.run / notes).write_text("mine")
    before = read_files(project.run)
    with pytest.raises(GnnspecError, match="--overwrite"):
        project.train()
    with pytest.raises(GnnspecError, match="different --set and seed"):
        project.train(resume=True, seed=1)
    with pytest.raises(GnnspecError, match="NaN"):
        project.train(overwrite=True, optimizer="sgd(lr = 1e30)")
    project.train(resume=True, width=8)
    assert read_files(project.run) == before

    project.train(overwrite=True, epochs=2)
    assert read_weights(project.run) != before["weights.safetensors"]
    assert read_files(project.run).items() >= {("notes.txt", b"mine"), ("spec/draft.gnn", b"mine")}


@pytest.mark.parametrize(
    "name", ["spec/notes.txt", "model.onnx", "run.json", "unfinished/novel.txt"]
)
def test_user_files_are_never_overwritten(tmp_path, name):
    project = make_community_project(tmp_path)
    (project.run / name).parent.mkdir(parents=True)
    (project.run / name).write_text("mine")
    with pytest.raises(GnnspecError, match="is not a run"):
        project.train(overwrite=True)
    assert read_files(project.run) == {name: b"mine"}


def test_external_weights_move_with_the_onnx_file(tmp_path, monkeypatch):
    monkeypatch.setattr("gnnspec.inference.export.external.INLINE_BYTES", 1000)
    project = make_community_project(tmp_path)
    for seed in (0, 1):
        project.train(overwrite=True, seed=seed, width=256, epochs=1)
        assert len(list(project.run.glob("*.data"))) == 1
        assert len(project.predict("person")["label"]) == 120


def test_rejects_concurrent_training_in_one_directory(tmp_path):
    project = make_community_project(tmp_path)
    with run_directory.lock_run_directory(project.run, resume=False, overwrite=False):
        for options in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(GnnspecError, match="another training job"):
                project.train(**options)


@pytest.mark.parametrize(
    "create_project",
    [make_community_project, make_ring_project, make_purchase_project, make_forecast_project],
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, create_project):
    project = create_project(tmp_path)
    settings = {"epochs": 12, "lr_schedule": "plateau(1)", "optimizer": "adam(lr = 0.5)"}
    uninterrupted = project.train(tmp_path / "whole", **settings)
    interrupt_training(project, monkeypatch, 3, **settings)
    interrupt_training(project, monkeypatch, 8, resume=True, **settings)
    with pytest.raises(GnnspecError, match="has not finished"):
        gnnspec.load(project.run)
    with pytest.raises(GnnspecError, match="pass --resume"):
        project.train(**settings)

    epochs = []
    monkeypatch.setattr(
        "gnnspec.training.progress.Progress.report_epoch",
        lambda self, completed_epochs, *_: epochs.append(len(completed_epochs)),
    )
    assert project.train(resume=True, **settings) == uninterrupted
    assert epochs == [9, 10, 11, 12]
    assert read_weights(project.run) == read_weights(tmp_path / "whole")


def test_resume_rejects_changed_data_and_corrupt_checkpoint(tmp_path, monkeypatch):
    project = make_community_project(tmp_path)
    interrupt_training(project, monkeypatch, 2)
    with pytest.raises(GnnspecError, match="different data"):
        make_community_project(tmp_path, hint=range(120)).train(resume=True)
    checkpoint = project.run / "unfinished/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    with pytest.raises(GnnspecError, match="corrupt"):
        make_community_project(tmp_path).train(resume=True)
    assert len(project.train(overwrite=True, epochs=2).history.epochs) == 2


def test_training_resumes_after_process_is_killed(tmp_path):
    project = make_ring_project(tmp_path)
    command = [
        sys.executable,
        "-m",
        "gnnspec",
        *project.build_train_command("--set", "epochs=100", "-q"),
    ]
    script = (
        "import gnnspec.training.trainer as t, gnnspec.tools.cli as c;"
        "t.CHECKPOINT_SECONDS = 0; c.main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, *command[3:]]) as process:
        while not (project.run / "unfinished/checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not (project.run / "run.json").exists()
    subprocess.run([*command, "--resume"], check=True, capture_output=True)
    project.train(tmp_path / "whole", epochs=100)
    assert read_weights(project.run) == read_weights(tmp_path / "whole")
    assert {path.name for path in project.run.iterdir()} == FILES


@pytest.mark.parametrize("error_type", [Killed, OSError])
def test_failure_at_any_rename_leaves_a_complete_or_resumable_run(
    project, tmp_path, monkeypatch, error_type
):
    project.edit_spec("use mine (Mine)", "").edit_spec("Mine(x, knows)", "x")
    # The ONNX file is irrelevant here, and verifying it dominates the run time.
    monkeypatch.setattr(
        "gnnspec.api.export", lambda _, path, **__: run_directory.write_text(path, "onnx")
    )
    old = shutil.copytree(project.run, tmp_path / "old")
    project.train(new := tmp_path / "new", epochs=1)
    replace, allowed = os.replace, 0

    def rename_or_fail(source, target):
        nonlocal remaining
        if (remaining := remaining - 1) < 0:
            raise error_type
        replace(source, target)

    while True:
        remaining = allowed = allowed + 1
        with monkeypatch.context() as patch, suppress(error_type):
            patch.setattr(os, "replace", rename_or_fail)
            if error_type is Killed:
                patch.setattr(run_directory.RunWriter, "abort_run", lambda self: None)
            project.train(overwrite=True, epochs=1)
            break
        if (project.run / "run.json").exists():
            assert read_files(old).items() <= read_files(project.run).items()
        project.train(resume=True, overwrite=error_type is OSError, epochs=1)
        assert read_files(project.run) == read_files(new)
        shutil.rmtree(project.run)
        shutil.copytree(old, project.run)
    assert allowed > 10


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("run.json", lambda b: b[:50], "corrupt"),
        ("run.json", lambda b: b.replace(b'"seed"', b'"sed"'), "corrupt, at `job.se"),
        ("run.json", lambda b: b.replace(b'"format":1', b'"format":2', 1), "not format 1"),
        ("run.json", lambda b: b.replace(b'"width":"8"', b'"width":"9"'), "modified after"),
        ("spec/std/conv.gnn", lambda b: b.replace(b"mean", b"max"), "modified after"),
        ("weights.safetensors", lambda b: b[:-9], "corrupt"),
        ("weights.safetensors", lambda b: b[:-4] + b"oops", "checksum"),
        ("weights.safetensors", None, "weights.safetensors"),
        ("spec/model.gnn", None, "the file is missing"),
        ("run.json", None, "is not a run"),
    ],
)
def test_load_reports_corrupt_run(project, name, corrupt, message):
    path = Path(project.run / name)
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(GnnspecError, match=message):
        gnnspec.load(project.run)


@pytest.mark.parametrize("name", ["model.onnx", "weights.safetensors", "spec/mine.gnn"])
def test_detects_single_bit_corruption(project, name):
    content = bytearray((project.run / name).read_bytes())
    content[len(content) // 2] ^= 1
    (project.run / name).write_bytes(content)
    with pytest.raises(GnnspecError, match="corrupt"):
        project.train(resume=True, width=8)
    with pytest.raises(GnnspecError, match="corrupt"):
        project.predict("person") if name == "model.onnx" else gnnspec.load(project.run)


def test_run_loads_after_line_ending_and_json_format_changes(project):
    spec, manifest = project.run / "spec/model.gnn", project.run / "run.json"
    spec.write_bytes(spec.read_bytes().replace(b"\n", b"\r\n"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2))
    assert gnnspec.load(project.run).trained


def test_a_closed_pipe_does_not_stop_training(tmp_path):
    project = make_community_project(tmp_path)
    command = [sys.executable, "-m", "gnnspec", *project.build_train_command("--set", "epochs=2")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        process.stderr.close()
    assert gnnspec.load(project.run).trained


def test_a_loaded_model_is_in_evaluation_mode(trained_project):
    model = gnnspec.load(trained_project.run)
    feed = trained_project.build_setup(width="8").tensors.build_feed()
    assert torch.equal(model(feed)["side"], model(feed)["side"])


def test_outputs_replace_neither_run_files_nor_user_scripts(tmp_path, capsys):
    project = make_community_project(tmp_path)
    project.train(epochs=1)
    (script := tmp_path / "train.py").write_text("print('hello')\n", encoding="utf-8")
    outputs = {
        script: "compile",
        project.run / "model.onnx": "compile",
        project.run / "report.html": "explain",
    }
    for path, command in outputs.items():
        content = path.read_bytes()
        with pytest.raises(SystemExit, match="1"):
            run_cli([command, str(project.run), "-o", str(path)])
        assert f"error: {path}" in capsys.readouterr().err
        assert path.read_bytes() == content
    for _ in range(2):
        gnnspec.export(gnnspec.load(project.run), tmp_path / "emitted.py")
