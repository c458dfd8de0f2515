"""Compares two `torchrun` processes on loopback with single-process training."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gnnspec.inference.run_directory import WEIGHTS, read_run
from gnnspec.training.communicator import Communicator
from tests.training.distributed.worker import record_training
from tests.training.projects import (
    Project,
    add_sampler,
    make_community_project,
    make_forecast_project,
    make_purchase_project,
    make_ring_project,
    make_walk_project,
)

ROOT = Path(__file__).parents[3]
TIMEOUT_SECONDS = 600


def start_torchrun(*arguments):
    command = [
        sys.executable,
        "-m",
        "tests.training.distributed.loopback",
        "--nproc-per-node=2",
        *arguments,
    ]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_exit(process):
    try:
        return process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.terminate()


def make_multi_target_project(root):
    """Graph, node and edge targets, so that each rank's label fraction differs by target."""
    extra_targets = "from price\n  predict bead.heavy from heavy\n  predict link.load from load"
    return make_ring_project(root, 41).edit_spec("from price", extra_targets)


def make_missing_label_project(root):
    project = make_ring_project(root, 41)
    up = [("", "true", "false", "false")[n % 4] for n in range(41)]
    project.write_table("graphs", id=range(41), up=up, big=np.arange(41) % 3 == 0)
    return project.edit_spec("global.price from price", "global.flags from flags")


def make_project_without_dropout(root):
    return make_community_project(root).edit_spec(", 0.1)", ", 0)")


PROJECTS = {
    "graphs": make_multi_target_project,
    "missing_labels": make_missing_label_project,
    # Some batches contain one graph, so the shard of rank 1 is empty.
    "idle": lambda root: make_ring_project(root, 41).edit_spec("batch = 12", "batch = 2"),
    "forecast": lambda root: make_forecast_project(root).edit_spec(
        "window = 3", "window = 3  batch = 2"
    ),
    "links": lambda root: make_purchase_project(root).edit_spec("top_k", "batch = 51  top_k"),
    "walks": make_walk_project,
    "neighbors": lambda root: add_sampler(
        make_project_without_dropout(root), "neighbors([3], batch = 31)"
    ),
    "full_graph": make_project_without_dropout,
}


def load_rank_results(project, rank):
    record = json.loads((project.root / f"{rank}.json").read_text())
    return dict(np.load(project.root / f"{rank}.npz")), record


def test_two_ranks_match_single_process(tmp_path, subtests):
    for name, make_project in PROJECTS.items():
        project = make_project(tmp_path / name)
        text = project.spec.read_text(encoding="utf-8")
        project.edit_spec(text[text.index("epochs =") :].partition("\n")[0], "epochs = 2")
    process = start_torchrun("-m", "tests.training.distributed.worker", tmp_path)
    _, stderr = wait_for_exit(process)
    assert process.returncode == 0, stderr

    for name in PROJECTS:
        with subtests.test(name):
            assert_matches_single_process(Project(tmp_path / name), is_sharded=name != "full_graph")
    seed_error, connection_error = json.loads((tmp_path / "errors.json").read_text())
    assert "processes 0 and 1 have a different seed" in seed_error
    assert "lost contact" in connection_error
    assert not list(tmp_path.glob("*/run"))


def assert_matches_single_process(project, is_sharded):
    expected, single_process = record_training(project, Communicator())
    (gradients, first), (rank_one_gradients, second) = (
        load_rank_results(project, 0),
        load_rank_results(project, 1),
    )
    assert gradients.keys() == expected.keys()
    assert any(gradient.any() for gradient in expected.values())
    for name, gradient in expected.items():
        np.testing.assert_allclose(gradients[name], gradient, rtol=1e-4, atol=1e-5, err_msg=name)
        np.testing.assert_array_equal(gradients[name], rank_one_gradients[name])
    assert first["losses"] == pytest.approx(single_process["losses"], rel=1e-4)
    for kind in ("metrics", "baseline"):
        assert first[kind] == second[kind]
        for split, scores in single_process[kind].items():
            assert first[kind][split] == pytest.approx(scores, rel=1e-3)
    assert 0 < second["labels"] <= single_process["labels"]
    assert first["labels"] + second["labels"] == single_process["labels"] * (1 if is_sharded else 2)
    assert bool(first["notes"]) != is_sharded


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_job_fails_on_killed_worker_and_resumes(tmp_path):
    project = make_ring_project(tmp_path).edit_spec("epochs = 40", "epochs = 25  select = last")
    # Epochs are short, so the job would finish within the default checkpoint interval.
    program = tmp_path / "eager.py"
    program.write_text(
        "from gnnspec.tools import cli\nfrom gnnspec.training import trainer\n"
        "trainer.CHECKPOINT_SECONDS = 0\ncli.main()\n"
    )
    process = start_torchrun(program, *project.build_train_command())
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (project.run / "unfinished/checkpoint.safetensors").exists():
        assert process.poll() is None and time.monotonic() < deadline, wait_for_exit(process)
        time.sleep(0.005)
    workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    wait_for_exit(process)
    assert process.returncode != 0
    assert not (project.run / "run.json").exists()

    process = start_torchrun("-m", "gnnspec", *project.build_train_command("--resume"))
    stdout, stderr = wait_for_exit(process)
    assert process.returncode == 0, stderr
    assert stdout.count("selected epoch 25 of 25") == 1
    assert "epoch 1/25" not in stderr
    single_process = project.train(tmp_path / "alone")
    resumed = read_run(project.run)
    assert resumed.metrics["test"] == pytest.approx(single_process.metrics["test"], abs=0.01)
    losses = [[epoch.loss for epoch in run.history.epochs] for run in (resumed, single_process)]
    np.testing.assert_allclose(*losses, rtol=1e-3, atol=1e-6)
    weights, expected = (
        safetensors.numpy.load_file(r / WEIGHTS) for r in (project.run, tmp_path / "alone")
    )
    for name, weight in expected.items():
        np.testing.assert_allclose(weights[name], weight, atol=1e-3)
