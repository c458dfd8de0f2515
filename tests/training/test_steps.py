"""Runs the padding and static-buffer logic of captured steps on the CPU."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec import GnnspecError, SpecError
from gnnspec.training.cuda_graph import preserve_tensors
from gnnspec.training.device import resolve_device
from gnnspec.training.openmp import limit_spin_waits
from gnnspec.training.padding import BatchPadder, choose_bucket_size
from gnnspec.training.trainer import open_trainer
from tests.training.projects import (
    make_community_project,
    make_forecast_project,
    make_normalized_ring_project,
    make_purchase_project,
    make_ring_project,
)


class EagerRecorder:
    """Warms up like `GraphRecorder`, and replays by calling the function on the same tensors."""

    def __init__(self, state):
        self.state = state

    def capture_function(self, function):
        with preserve_tensors(self.state), torch.random.fork_rng([]):
            function()
        return function


def fit_project(project, captured, **overrides):
    with open_trainer(project.build_setup(**overrides), device="cpu") as trainer:
        if captured:
            trainer.capture_steps(EagerRecorder)
        trainer.fit()
    return trainer


def assert_capture_preserves_training(project, **overrides):
    expected, actual = (fit_project(project, captured, **overrides) for captured in (False, True))
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    losses = ([epoch.loss for epoch in trainer.epochs] for trainer in (actual, expected))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    return actual.step_runner.graph_count


def test_padding_preserves_weights_and_batch_norm_statistics(tmp_path):
    graph_count = assert_capture_preserves_training(make_normalized_ring_project(tmp_path))
    assert 1 <= graph_count <= 6


def test_non_finite_padding_row_falls_back_to_unpadded_steps(tmp_path):
    # Every real node has degree 2, but a padding node can have any degree.
    project = make_ring_project(tmp_path).edit_spec(
        "linear(totals, 1)", "linear(pool(bead.mass / (degree(link) == 2), mean), 1)"
    )
    assert assert_capture_preserves_training(project, epochs="2") > 0


@pytest.mark.parametrize(
    ("make_project", "graph_counts"),
    [(make_community_project, {1}), (make_forecast_project, {1, 2}), (make_purchase_project, {0})],
)
def test_repeated_structure_is_captured(tmp_path, make_project, graph_counts):
    assert assert_capture_preserves_training(make_project(tmp_path), epochs="4") in graph_counts


def test_data_dependent_shapes_are_not_padded(tmp_path):
    project = make_ring_project(tmp_path).edit_spec(
        "linear(totals, 1)", "linear(pool(degree(compose(link, link)), mean), 1)"
    )
    assert assert_capture_preserves_training(project, epochs="1") == 0


def test_input_self_loops_are_not_padded(tmp_path):
    project = make_normalized_ring_project(tmp_path)
    with (project.data / "edges.csv").open("a") as file:
        file.write("0,0,1\n")
    assert assert_capture_preserves_training(project, epochs="1") == 0


def test_padding_rows_are_disconnected_and_loop_free(tmp_path):
    with open_trainer(
        make_normalized_ring_project(tmp_path).build_setup(), device="cpu"
    ) as trainer:
        padder = BatchPadder(trainer.setup.program, trainer.setup.dataset)
        for batch, _ in trainer.iter_steps(1):
            arrays = padder.pad_batch(batch).arrays
            source, target = index = arrays["input", "link.index"]
            assert (source != target).all()
            assert (arrays["mask", "bead"][index] == arrays["mask", "link"]).all()
            graphs = arrays["input", "bead.batch"]
            assert (arrays["mask", "global"][graphs] == arrays["mask", "bead"]).all()


def test_bucket_count_is_bounded_and_capacity_includes_padding():
    sizes = {count: choose_bucket_size(count) for count in range(1, 10_000)}
    assert all(count + 2 <= size <= 1.7 * count + 4 for count, size in sizes.items())
    assert len(set(sizes.values())) <= 25


def test_non_finite_step_is_located_after_the_epoch(tmp_path):
    project = make_ring_project(tmp_path).edit_spec(
        "pool(bead.mass, sum)", "pool(log(bead.mass + 2), sum)"
    )
    with pytest.raises(SpecError, match="in epoch 1, the loss") as error:
        fit_project(project, captured=True)
    assert error.value.diagnostics[0].span.text == "log(bead.mass + 2)"


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_training_converges(tmp_path, precision):
    project = make_community_project(tmp_path)
    half, full = (fit_project(project, False, precision=p) for p in (precision, "float32"))
    assert half.epochs[0].loss != full.epochs[0].loss
    assert half.epochs[-1].loss == pytest.approx(full.epochs[-1].loss, abs=0.05)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:999"])
def test_error_reports_invalid_device(name):
    with pytest.raises(GnnspecError, match=f"`{name}`"):
        resolve_device(name)


def test_device_is_reported(tmp_path, capsys):
    project = make_community_project(tmp_path)
    gnnspec.train(project.spec, project.data, project.run, device="cpu", epochs=1)
    assert "training on cpu (" in capsys.readouterr().err


def test_failed_allocation_suggests_a_sampler(tmp_path):
    setup = make_community_project(tmp_path).build_setup()
    with (
        pytest.raises(GnnspecError, match=r"(?s)out of memory on cpu.*sampler.*`batch`"),
        open_trainer(setup, device="cpu"),
    ):
        torch.empty(2**58)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_training_preserves_openmp_thread_count_above_core_count(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    threads = set(Path("/proc/self/task").iterdir())
    with limit_spin_waits():
        assert len(set(Path("/proc/self/task").iterdir()) - threads) > os.cpu_count()
