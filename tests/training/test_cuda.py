"""Training on a GPU. `test_steps.py` covers the same padding logic on the CPU."""

import numpy as np
import pytest
import torch
from torch import distributed

from gnnspec import GnnspecError, SpecError
from gnnspec.training import trainer as trainer_module
from gnnspec.training.communicator import Communicator
from gnnspec.training.distributed import ProcessGroup
from gnnspec.training.steps import StepRunner
from gnnspec.training.trainer import open_trainer
from tests.training.projects import (
    add_sampler,
    make_community_project,
    make_forecast_project,
    make_normalized_ring_project,
    make_purchase_project,
    make_ring_project,
    make_walk_project,
)

pytestmark = pytest.mark.gpu

CAPTURED_PROJECTS = {
    "full_graph": make_community_project,
    "graphs": make_normalized_ring_project,
    "forecast": make_forecast_project,
}
PROJECTS = CAPTURED_PROJECTS | {
    "links": make_purchase_project,
    "walks": make_walk_project,
    "neighbors": lambda root: add_sampler(
        make_community_project(root), "neighbors([3], batch = 31)"
    ),
    "sampled_links": lambda root: add_sampler(
        make_purchase_project(root), "neighbors([3], batch = 99)"
    ),
}


def fit_project(project, captured=True, communicator=None, device="cuda", **overrides):
    setup = project.build_setup(**{"epochs": "4", "select": "last", **overrides})
    with open_trainer(setup, communicator, device) as trainer:
        if not captured:
            trainer.step_runner = StepRunner(trainer.evaluator, trainer.optimizer, Communicator())
        trainer.fit()
    return trainer


def assert_same_weights(actual, expected, **tolerances):
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), check_device=False, **tolerances
    )


@pytest.mark.parametrize("name", CAPTURED_PROJECTS)
def test_captured_steps_match_eager_steps(tmp_path, name):
    project = PROJECTS[name](tmp_path)
    captured, eager = fit_project(project), fit_project(project, captured=False)
    assert captured.step_runner.graph_count > 0
    # Padding changes the order of summation. Otherwise the same kernels run, dropout included.
    assert_same_weights(captured, eager, **({} if name == "graphs" else {"rtol": 0, "atol": 0}))


def test_padded_steps_match_the_cpu(tmp_path):
    project = make_normalized_ring_project(tmp_path)
    assert_same_weights(
        fit_project(project), fit_project(project, device="cpu"), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("name", PROJECTS)
def test_resume_is_exact(tmp_path, monkeypatch, name):
    project, checkpoint = PROJECTS[name](tmp_path), tmp_path / "checkpoint.safetensors"
    monkeypatch.setattr(trainer_module, "CHECKPOINT_SECONDS", 0)
    expected = fit_project(project)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), open_trainer(expected.setup) as stopped:
        stopped.fit(checkpoint, interrupt)
    assert checkpoint.exists()
    with open_trainer(expected.setup) as resumed:
        resumed.fit(checkpoint)
    assert resumed.device.type == "cuda"
    assert_same_weights(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", PROJECTS)
def test_step_does_not_synchronize(tmp_path, name):
    with open_trainer(PROJECTS[name](tmp_path).build_setup()) as trainer:
        for epoch in (1, 2):
            trainer.train_epoch(epoch, 1.0)
        for batch, seed in trainer.iter_steps(2):
            torch.cuda.set_sync_debug_mode("error")
            try:
                trainer.set_seed(seed)
                trainer.step_runner.run_step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        loss_sum, failed_step_count = trainer.optimizer.totals.tolist()
    assert loss_sum > 0 and failed_step_count == 0


@pytest.mark.parametrize("name", ["graphs", "links", "neighbors"])
def test_run_directory_is_written(tmp_path, name):
    project = PROJECTS[name](tmp_path)
    run = project.train(device="cuda:0", epochs=2)
    assert np.isfinite(run.metrics["test"]["loss"])
    assert (project.run / "model.onnx").exists()


def test_skip_gram_kernel_updates_device_weights(tmp_path):
    project = make_walk_project(tmp_path).edit_spec("adam(", "sgd(").edit_spec(" batch = 50,", "")
    trainer = fit_project(project)
    assert isinstance(trainer.task, trainer_module.CustomTrainingLoop)
    assert_same_weights(trainer, fit_project(project, device="cpu"))


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_reduced_precision_approximates_float32(tmp_path, precision):
    project = make_normalized_ring_project(tmp_path)
    reduced, full = (fit_project(project, precision=p) for p in (precision, "float32"))
    assert reduced.step_runner.graph_count > 0
    assert reduced.epochs[-1].loss == pytest.approx(full.epochs[-1].loss, rel=0.05)
    assert torch.get_float32_matmul_precision() == "highest"


def test_non_finite_loss_is_located(tmp_path):
    project = make_ring_project(tmp_path)
    project.edit_spec("pool(bead.mass, sum)", "pool(log(bead.mass + 2), sum)")
    with pytest.raises(SpecError, match="in epoch 1, the loss") as error:
        fit_project(project)
    assert error.value.diagnostics[0].span.text == "log(bead.mass + 2)"


def test_out_of_memory_suggests_a_sampler(tmp_path):
    with (
        pytest.raises(GnnspecError, match=r"(?s)out of memory on cuda.*sampler"),
        open_trainer(make_community_project(tmp_path).build_setup()),
    ):
        torch.empty(2**40, device="cuda")


def test_one_rank_nccl_matches_single_process(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    project = make_normalized_ring_project(tmp_path)
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        communicator = ProcessGroup(torch.device("cuda", 0))
        parallel = fit_project(project, communicator=communicator)
        assert communicator.all_reduce_tensor(torch.ones(2, device="cuda")).tolist() == [1, 1]
    finally:
        distributed.destroy_process_group()
    assert_same_weights(parallel, fit_project(project, captured=False))
