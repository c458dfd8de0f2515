import csv
import errno
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from gnnspec.runtime import Predictor
from gnnspec.tools import cli
from tests.training.projects import make_community_project


@pytest.fixture
def gnnspec(capsys):
    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.run_cli([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.out + output.err

    return run_command


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = make_community_project(tmp_path_factory.mktemp("trained"))
    project.train()
    return project


def test_check_reports_every_file(gnnspec, trained_project, tmp_path):
    (tmp_path / "bad.gnn").write_text(trained_project.spec.read_text().replace("relu", "rleu"))
    (tmp_path / "layers.gnn").write_text("layer Twice(x) { return 2 * x }")
    specs = [
        tmp_path / "bad.gnn",
        tmp_path / "absent.gnn",
        tmp_path / "layers.gnn",
        trained_project.spec,
    ]
    output = gnnspec("check", *specs, status=1)
    assert "bad.gnn:9:15" in output
    assert "absent.gnn: cannot read" in output
    assert output.count(": ok") == 2


def test_train_shows_progress_and_metrics(gnnspec, tmp_path):
    project = make_community_project(tmp_path)
    output = gnnspec(
        *project.build_train_command("--seed", "3", "--set", "epochs=4", "--set", "width = 2 * 3")
    )
    accuracy = json.loads((project.run / "metrics.json").read_text())["test"]["accuracy"]
    assert "epoch 1/4" in output
    assert f"{accuracy:.4f}" in output
    assert json.loads((project.run / "run.json").read_text())["job"]["seed"] == 3
    assert "--overwrite" in gnnspec(*project.build_train_command(), status=1)
    assert "epoch 1/" not in gnnspec(*project.build_train_command("--overwrite", "--quiet"))


def test_predict_accepts_run_directory_or_onnx_file(gnnspec, trained_project, tmp_path):
    (tmp_path / "alone.onnx").write_bytes((trained_project.run / "model.onnx").read_bytes())
    gnnspec(
        "predict", trained_project.run, "--data", trained_project.data, "-o", tmp_path / "a.csv"
    )
    gnnspec(
        "predict",
        tmp_path / "alone.onnx",
        "--data",
        trained_project.data,
        "-o",
        tmp_path / "b.parquet",
    )
    with (tmp_path / "a.csv").open() as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert labels == pq.read_table(tmp_path / "b.parquet")["label"].to_pylist()
    assert set(labels) == {"red", "green", "blue"}


def test_compile_accepts_spec_or_run_directory(gnnspec, trained_project, tmp_path):
    size_options = ("--set", "person.label=3")
    gnnspec("compile", trained_project.spec, *size_options, "-o", tmp_path / "model.py")
    assert gnnspec("compile", trained_project.run) == (tmp_path / "model.py").read_text()
    gnnspec("compile", trained_project.run, "-o", tmp_path / "run.onnx", "--target", "gpu")
    assert Predictor(tmp_path / "run.onnx").metadata["trained"]
    assert "untrained" in gnnspec(
        "compile", trained_project.spec, *size_options, "-o", tmp_path / "new.onnx"
    )
    arguments = ("--data", trained_project.data, "-o", tmp_path / "predictions.csv")
    assert "untrained" in gnnspec("predict", tmp_path / "new.onnx", *arguments)


def test_sweep_ranks_by_validation_and_tolerates_divergence(gnnspec, trained_project):
    optimizers = "optimizer=sgd(1e-9, momentum = 0), adam(0.05), sgd(1e30)"
    options = ("--vary", optimizers, "--vary", "width=8,16", "--seeds", "2", "--set", "epochs=25")
    output = gnnspec(
        "sweep", trained_project.spec, "--data", trained_project.data, *options, "-q"
    ).splitlines()
    assert output[0].split() == ["optimizer", "width", "val", "accuracy", "test", "accuracy"]
    ranked = [line.split("  ")[0] for line in output[1:7]]
    assert ranked == ["adam(0.05)"] * 2 + ["sgd(1e-9, momentum = 0)"] * 2 + ["sgd(1e30)"] * 2
    assert output[7].startswith("best by validation: --set 'optimizer=adam(0.05)' --set width=")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("train SPEC --data DATA -o OUT --set width", "NAME=VALUE"),
        ("train SPEC --data DATA -o OUT --set width=1 --set width=2", "twice"),
        ("train SPEC --data DATA -o OUT --set widht=1", "did you mean `width`?"),
        ("train SPEC --data absent -o OUT", "absent"),
        ("train SPEC --data DATA -o SPEC", "is a file"),
        ("train SPEC --data DATA -o SPEC/run", "Not a directory"),
        ("predict DATA --data DATA -o OUT.csv", "is not a run"),
        ("predict absent.onnx --data DATA -o OUT.csv", "absent.onnx"),
        ("predict RUN --data DATA -o OUT.xlsx", ".parquet"),
        ("predict RUN --data DATA -o OUT.csv --top 3", "predicts links"),
        ("predict RUN --data DATA -o DATA/nodes.csv", "would overwrite"),
        ("compile RUN -o OUT.txt", ".onnx or .py"),
        ("compile RUN -o OUT.py --target gpu", "no effect"),
        ("compile RUN --set width=3", "cannot change a trained run"),
        ("compile SPEC -o OUT.onnx", "is inferred from data"),
        ("sweep SPEC --data DATA --vary width=1,2 --set width=3", "both varied and set"),
        ("sweep SPEC --data DATA --vary width=1,,2", "--vary"),
    ],
)
def test_invalid_arguments_report_error_and_write_nothing(
    gnnspec, trained_project, tmp_path, arguments, expected_message
):
    paths = {
        "SPEC": trained_project.spec,
        "DATA": trained_project.data,
        "RUN": trained_project.run,
        "OUT": tmp_path / "o",
    }
    argv = arguments.split()
    for name, path in paths.items():
        argv = [
            str(path) + argument[len(name) :] if argument.startswith(name) else argument
            for argument in argv
        ]
    assert expected_message in gnnspec(*argv, status=1)
    assert not list(tmp_path.iterdir())


def test_reports_full_disk_and_allocation_failure(gnnspec, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project = make_community_project(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", raise_disk_full)
        assert "No space left" in gnnspec(
            *project.build_train_command("--set", "epochs=1"), status=1
        )
    monkeypatch.setattr("gnnspec.training.trainer.build_module", lambda _: torch.empty(2**60))
    assert "out of memory" in gnnspec(*project.build_train_command(), status=1)
    assert not project.run.exists()


def test_check_and_predict_never_import_torch(trained_project, tmp_path):
    predict = [
        "predict",
        trained_project.run,
        "--data",
        trained_project.data,
        "-o",
        tmp_path / "out.csv",
    ]
    for arguments, forbidden_modules in (
        (["check", trained_project.spec], "torch numpy"),
        (predict, "torch"),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "gnnspec", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        assert "typer" in imported
        assert not imported & set(forbidden_modules.split())
