"""The training loop. Each epoch is seeded separately, so a resumed run is reproduced exactly."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from gnnspec.core.diagnostics import SpecError, make_spec_error
from gnnspec.errors import GnnspecError
from gnnspec.inference.records import Epoch, History, Scores, parse_record
from gnnspec.inference.weights import restore_tensors, save_tensors, zero_unseen_embeddings
from gnnspec.kernels import expect_call_count
from gnnspec.nn import build_module
from gnnspec.nn.module import Model
from gnnspec.training.communicator import Communicator
from gnnspec.training.cuda_graph import GraphRecorder, snapshot_tensors
from gnnspec.training.device import describe_device, resolve_device, use_device
from gnnspec.training.evaluation import Evaluator
from gnnspec.training.metrics import compute_minimization_score
from gnnspec.training.openmp import limit_spin_waits
from gnnspec.training.optimizer import Optimizer, compute_lr_scale
from gnnspec.training.scaling import fit_scaling
from gnnspec.training.setup import TrainingSetup
from gnnspec.training.splits import TEST, VAL
from gnnspec.training.steps import CapturedStepRunner, StepRunner
from gnnspec.training.tasks import Batch, create_task
from gnnspec.training.tasks.base import Shard

WeightLoader = Callable[[Model], None]
"""Overwrites the initial weights of a model."""

CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_TIME_FRACTION = 0.02
"""Maximum fraction of the wall-clock time spent writing checkpoints."""


@runtime_checkable
class CustomTrainingLoop(Protocol):
    """A task that updates the weights itself, bypassing autograd and the optimizer."""

    def train_epoch(self, rng: np.random.Generator, epoch: int, lr_scale: float) -> float:
        """Train for the 1-based `epoch` and return its loss."""


class Trainer:
    """Trains and evaluates one model. Create instances with `open_trainer`."""

    def __init__(
        self,
        setup: TrainingSetup,
        device: torch.device,
        communicator: Communicator,
        load_weights: WeightLoader | None = None,
    ) -> None:
        self.setup = setup
        self.communicator = communicator
        self.settings = setup.program.settings
        self.device = device
        self.set_seed(setup.seed)
        self.model = _initialize_model(setup).to(device)
        if load_weights:
            load_weights(self.model)
        self.model.check_values = False
        self.task = create_task(setup, self.model)
        self.task.shard = Shard(communicator.rank, communicator.world_size)
        self.evaluator = Evaluator(self.task, communicator)
        optimized_module = (
            torch.nn.Module() if isinstance(self.task, CustomTrainingLoop) else self.model
        )
        self.optimizer = Optimizer(optimized_module, self.settings, device)
        self.epochs: list[Epoch] = []
        self.best_epoch = 0
        self._weights = self.model.state_dict()
        self._best_weights = {name: weight.clone() for name, weight in self._weights.items()}
        self.step_runner = self._eager_runner = StepRunner(
            self.evaluator, self.optimizer, communicator
        )
        # Samples have data-dependent shapes, and DDP reads its unused weights on the host.
        if (
            device.type == "cuda"
            and type(communicator) is Communicator
            and not self.settings.sampler
        ):
            self.capture_steps(GraphRecorder)

    def capture_steps(self, create_recorder: Callable[[list[Tensor]], GraphRecorder]) -> None:
        recorder = create_recorder(self._get_step_state())
        self.step_runner = CapturedStepRunner(self.evaluator, self.optimizer, recorder)

    @property
    def history(self) -> History:
        return History(epochs=tuple(self.epochs), best=self.best_epoch)

    @property
    def ranking_metric(self) -> str:
        """The validation metric that compares settings, which may change the loss's scale."""
        metric = self.evaluator.selection_metric
        return self.evaluator.primary_metric if metric in ("loss", "last") else metric

    @property
    def description(self) -> str:
        return f"training on {describe_device(self.device)} in {self.settings.precision}"

    @property
    def notes(self) -> tuple[str, ...]:
        if self.communicator.world_size == 1 or self.task.is_sharded:
            return self.task.notes
        redundancy_note = (
            "this job cannot be sharded, "
            f"so all {self.communicator.world_size} ranks run the full computation"
        )
        return *self.task.notes, redundancy_note

    def fit(
        self, checkpoint: Path | None = None, on_epoch_end: Callable[[], bool | None] | None = None
    ) -> None:
        """Train, resuming from `checkpoint` if it exists, then load the best weights.

        Training stops when `on_epoch_end` returns True. In distributed training, only rank 0
        receives `checkpoint`.
        """
        history = self.history
        if checkpoint and checkpoint.exists():
            history = parse_record(
                History, restore_tensors(checkpoint, self._get_checkpoint_state()), checkpoint
            )
        history = History.model_validate_json(
            self.communicator.broadcast_text(history.model_dump_json())
        )
        self.epochs, self.best_epoch = list(history.epochs), history.best
        self.communicator.broadcast_tensors(self._get_checkpoint_state().values())
        next_checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS
        while not self._should_stop():
            self._run_epoch()
            if checkpoint and (now := time.monotonic()) >= next_checkpoint_time:
                save_tensors(
                    checkpoint, self._get_checkpoint_state(), self.history.model_dump_json()
                )
                elapsed = time.monotonic() - now
                next_checkpoint_time = now + max(
                    CHECKPOINT_SECONDS, elapsed / _CHECKPOINT_TIME_FRACTION
                )
            if on_epoch_end and on_epoch_end():
                break
        if not self.best_epoch:  # Stopped before the first validation.
            self._select_current_epoch()
        self.model.load_state_dict(self._best_weights)
        self.model.trained = True

    def compute_metrics(self, *, baseline: bool = False) -> dict[str, Scores]:
        splits = {"val": VAL, "test": TEST}
        return {
            name: self.evaluator.evaluate_split(split, final=True, baseline=baseline)
            for name, split in splits.items()
        }

    def _should_stop(self) -> bool:
        epochs_since_best, patience = len(self.epochs) - self.best_epoch, self.settings.patience
        if len(self.epochs) >= self.settings.epochs:
            return True
        return bool(
            patience and self.best_epoch and self.epochs[-1].val and epochs_since_best >= patience
        )

    def _run_epoch(self) -> None:
        epoch = len(self.epochs) + 1
        previous_scale = self.epochs[-1].lr_scale if self.epochs else 1.0
        epochs_since_best = (
            epoch - 1 - self.best_epoch
            if self.best_epoch and self.epochs[self.best_epoch - 1].val
            else 0
        )
        scale = compute_lr_scale(self.settings, epoch, previous_scale, epochs_since_best)
        loss = self.train_epoch(epoch, scale)
        # Resynchronize: running statistics differ by rank, and rounding differs by processor.
        self.communicator.broadcast_tensors(self._weights.values())
        should_validate = epoch % self.settings.validate_every == 0 or epoch == self.settings.epochs
        val = self.evaluator.evaluate_split(VAL) if should_validate else {}
        self.epochs.append(Epoch(loss=loss, lr_scale=scale, val=val))
        if should_validate and self._is_improvement(val):
            self._select_current_epoch()

    def _select_current_epoch(self) -> None:
        self.best_epoch = len(self.epochs)
        torch._foreach_copy_(list(self._best_weights.values()), list(self._weights.values()))

    def train_epoch(self, epoch: int, lr_scale: float) -> float:
        """Run the steps of `epoch`. Their mean loss is read from the device once, at the end."""
        self.model.train()
        if isinstance(self.task, CustomTrainingLoop):
            return self.task.train_epoch(self._create_rng(epoch), epoch, lr_scale)
        may_pad = self.step_runner is not self._eager_runner and self.task.calls_per_epoch > 1
        restore_state = snapshot_tensors(self._get_step_state()) if may_pad else None
        loss, failed_step = self._run_steps(self.step_runner, epoch, lr_scale)
        if failed_step is not None and restore_state:
            # The non-finite value may have come from a padding row, so retry without padding.
            restore_state()
            loss, failed_step = self._run_steps(self._eager_runner, epoch, lr_scale)
        if failed_step is not None:
            raise self._make_non_finite_error(epoch, failed_step)
        return loss

    def _run_steps(
        self, runner: StepRunner, epoch: int, lr_scale: float
    ) -> tuple[float, int | None]:
        """Return the mean loss, and the index of the first non-finite step on any rank."""
        self.optimizer.begin_epoch(lr_scale)
        can_stop_early = self.device.type == "cpu" and self.communicator.world_size == 1
        step_count = 0
        for batch, seed in self.iter_steps(epoch):
            self.set_seed(seed)
            self.optimizer.begin_step((epoch - 1) * self.task.calls_per_epoch + step_count)
            runner.run_step(batch)
            step_count += 1
            if can_stop_early and self.optimizer.totals[1]:
                break
        if not step_count:
            raise GnnspecError("cannot train: the training split has no labels")
        messages = self.communicator.all_gather(json.dumps(self.optimizer.totals.tolist()).encode())
        loss_sums, failed_step_counts = zip(*map(json.loads, messages), strict=True)
        failed_step = step_count - int(max(failed_step_counts))
        return sum(loss_sums) / step_count, failed_step if failed_step < step_count else None

    def iter_steps(self, epoch: int) -> Iterator[tuple[Batch | None, int]]:
        """Yield this rank's shard of each batch of `epoch`, and the seed of its step.

        A rank whose shard has no labels yields None, so that it still joins the collectives.
        """
        rng = self._create_rng(epoch)
        for batch in chain(self.task.iter_training_batches(rng), repeat(None)):
            has_labels = batch is not None and batch.has_labels
            labelled_rank_count, active_rank_count = self.communicator.all_reduce_counts(
                [has_labels, batch is not None]
            )
            if not active_rank_count:
                return
            if labelled_rank_count:
                yield (
                    batch if has_labels else None,
                    int(rng.integers(2**63)) + self.communicator.rank,
                )

    def _create_rng(self, epoch: int) -> np.random.Generator:
        return np.random.default_rng([self.setup.seed, epoch])

    def _make_non_finite_error(self, epoch: int, step_index: int) -> SpecError:
        """Repeat the failed step to locate the cause. No weight has changed since that step."""
        batch, seed = next(islice(self.iter_steps(epoch), step_index, None))
        self.set_seed(seed)
        subject = "a gradient" if self._eager_runner.compute_loss(batch).isfinite() else "the loss"
        self.set_seed(seed)
        error = self.evaluator.make_non_finite_error(batch, f"in epoch {epoch}, {subject}")
        # Barrier: `torchrun` stops every rank when any rank exits.
        self.communicator.all_gather(b"")
        return error

    def _get_step_state(self) -> list[Tensor]:
        """Return every tensor that a step updates in place."""
        return [*self._weights.values(), *self.optimizer.state.values(), self.optimizer.totals]

    def _is_improvement(self, val_scores: Scores) -> bool:
        """Whether `val_scores` is empty or the best so far, with ties broken by loss."""
        if not self.best_epoch or not val_scores or self.evaluator.selection_metric == "last":
            return True

        def get_sort_key(scores: Scores) -> list[float]:
            names = (self.evaluator.selection_metric, "loss")
            return [
                compute_minimization_score(name, scores[name]) if name in scores else math.inf
                for name in names
            ]

        return get_sort_key(val_scores) < get_sort_key(self.epochs[self.best_epoch - 1].val)

    def _get_checkpoint_state(self) -> dict[str, Tensor]:
        groups = {"now": self._weights, "best": self._best_weights, "step": self.optimizer.state}
        return {
            f"{group}/{name}": tensor
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    def set_seed(self, seed: int) -> None:
        # `torch.manual_seed` seeds every device type, which is slower than a small step.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


@contextmanager
def open_trainer(
    setup: TrainingSetup,
    communicator: Communicator | None = None,
    device: str | None = None,
    load_weights: WeightLoader | None = None,
) -> Iterator[Trainer]:
    """Yield a `Trainer` in deterministic mode, and restore the caller's RNG state on exit."""
    resolved_device = resolve_device(device)
    with use_device(resolved_device, setup.program.settings), limit_spin_waits():
        trainer = Trainer(setup, resolved_device, communicator or Communicator(), load_weights)
        with expect_call_count(trainer.settings.epochs * trainer.task.calls_per_epoch):
            yield trainer


def _initialize_model(setup: TrainingSetup) -> Model:
    program = setup.program
    model = build_module(program)
    zero_unseen_embeddings(model, setup.encoding)
    if next(model.parameters(), None) is None:
        raise make_spec_error(
            "nothing-to-train", f"`{program.name}` has no trainable weights", program.span
        )
    for scaling in program.scalings:
        fitted = fit_scaling(setup, program.schema.attributes[scaling.attribute])
        values = {scaling.mean: fitted.mean, scaling.scale: fitted.scale, **fitted.offsets}
        for name, value in values.items():
            model.get_buffer(name).copy_(torch.from_numpy(value))
    return model
