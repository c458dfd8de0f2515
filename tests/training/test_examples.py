import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import gnnspec
from gnnspec.inference.run_directory import read_run
from gnnspec.training.progress import Progress
from gnnspec.training.setup import check_trainable
from gnnspec.training.sweep import run_sweep

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = runpy.run_path(str(EXAMPLES / "reproduce.py"))["ROWS"]

ONNXRUNTIME_SCRIPT = """
import sys, numpy, onnxruntime
feed = dict(numpy.load(sys.argv[2]))
print(*onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)[0].argmax(axis=1))
assert "torch" not in sys.modules and "gnnspec" not in sys.modules
"""


def run_script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_karate_example_can_be_rerun(tmp_path, monkeypatch, capsys):
    for _ in range(2):
        run_script(monkeypatch, "karate/run.py", "-o", tmp_path)
        stdout = capsys.readouterr().out
        assert stdout.count("%  ") == 34
        assert stdout.count("(missed)") <= 3


def test_gcn_reaches_cora_accuracy_over_ten_seeds(shared_data):
    spec, progress = EXAMPLES / "cora/gcn.gnn", Progress(quiet=True)
    [trial] = run_sweep(spec, shared_data / "cora", {}, {}, range(10), progress).trials
    assert trial.summarize_metric("test", "accuracy")[0] >= 0.81


def test_cora_onnx_accuracy_matches_using_only_onnxruntime(shared_data, tmp_path):
    run = gnnspec.train(EXAMPLES / "cora/gcn.gnn", shared_data / "cora", tmp_path, quiet=True)
    nodes = pq.read_table(shared_data / "cora/nodes.parquet").to_pydict()
    edges = np.loadtxt(shared_data / "cora/edges.csv", np.int64, delimiter=",", skiprows=1).T
    feed = {
        "paper.words": np.float32(nodes["words"]),
        "cites.index": np.hstack([edges, edges[::-1]]),
    }
    np.savez(tmp_path / "feed.npz", **feed)
    command = [
        sys.executable,
        "-c",
        ONNXRUNTIME_SCRIPT,
        tmp_path / "model.onnx",
        tmp_path / "feed.npz",
    ]
    is_correct = np.array(subprocess.check_output(command).split(), int) == nodes["label"]
    assert is_correct[np.array(nodes["split"]) == "test"].mean() == run.metrics["test"]["accuracy"]


def test_graph_net_schedule_affects_loss(shared_data, tmp_path):
    spec, data = EXAMPLES / "mutag/graph_net.gnn", shared_data / "mutag"
    default_run, reordered_run = (
        gnnspec.train(spec, data, tmp_path / str(n), quiet=True, epochs=20, schedule=schedule)
        for n, schedule in enumerate(["[bond, atom, global]", "[atom, bond, global]"])
    )
    assert default_run.history.epochs[0].loss != reordered_run.history.epochs[0].loss
    for run in (default_run, reordered_run):
        assert run.metrics["val"]["auc"] > 0.8


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.model.spec)
def test_results_table_models_type_check(row):
    for model in (row.model, row.without_graph):
        overrides = {name: value.format(seed=0) for name, value in model.overrides.items()}
        assert check_trainable(EXAMPLES / f"{model.spec}.gnn", overrides).weights


def test_results_script_prints_table_rows(shared_data, tmp_path, monkeypatch, capsys):
    rows = {"mutag/gin": "mutag | GIN", "karate/init": "karate"}
    run_script(monkeypatch, "reproduce.py", *rows, "--seeds", "1", "-o", tmp_path)
    stdout = capsys.readouterr().out
    for name, title in rows.items():
        accuracy = read_run(tmp_path / name / "seed0").metrics["test"]["accuracy"]
        assert f"| {title} | accuracy | 1 | {accuracy:.3f} |" in stdout
