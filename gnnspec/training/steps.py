"""Runs training steps eagerly, or by replaying CUDA graphs. No step synchronizes with the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnspec.core.diagnostics import make_spec_error
from gnnspec.training.communicator import Communicator
from gnnspec.training.cuda_graph import GraphRecorder, StaticBuffers
from gnnspec.training.device import copy_to_device, make_autocast
from gnnspec.training.evaluation import Evaluator
from gnnspec.training.optimizer import Optimizer
from gnnspec.training.padding import BatchPadder, PaddedBatch
from gnnspec.training.tasks import Batch, BatchLabels

_MAX_GRAPHS = 32
"""Maximum number of CUDA graphs. Steps with additional shapes run eagerly."""
_MAX_CAPTURED_ROWS = 2_000_000
"""Row limit for capture. Larger steps are not launch-bound, and a graph would reserve memory."""
_LABEL_FIELDS = ("labels", "rows", "reverse_rows", "weights")


class StepRunner:
    """Runs the forward pass, the loss, the backward pass and the optimizer eagerly."""

    def __init__(
        self, evaluator: Evaluator, optimizer: Optimizer, communicator: Communicator
    ) -> None:
        self._evaluator, self._optimizer, self._communicator = evaluator, optimizer, communicator
        self._task = evaluator.task
        self._compute_gradients = communicator.create_gradient_function(self._task.model)

    def run_step(self, batch: Batch | None) -> None:
        """`batch` is None on a rank whose shard is empty, which still joins the collectives."""
        if batch and batch.is_on_host:
            batch = self._upload_batch(batch)
        fractions = (
            self._compute_label_fractions(batch) if self._communicator.world_size > 1 else None
        )
        self._optimizer.clear_gradients()
        loss = self._compute_gradients(
            partial(self.compute_loss, batch, fractions), self._optimizer.loss_scale
        )
        self._optimizer.step(loss)

    def compute_loss(
        self, batch: Batch | None, fractions: tuple[Tensor, ...] | None = None
    ) -> Tensor:
        """If `fractions` is set, `batch` is a shard, and every rank must call this method."""
        if batch is None:
            self._count_term_elements({}, fractions is not None)
            return torch.zeros((), device=self._task.device)
        if batch.is_on_host:
            batch = self._upload_batch(batch)
        with make_autocast(self._task.device, self._task.settings):
            outputs = self._task.compute_outputs(batch)
        results = self._evaluator.extract_results(batch, outputs)
        loss = self._evaluator.compute_loss(results, fractions or ())
        for name, count in self._count_term_elements(outputs, fractions is not None).items():
            factor = self._task.settings.loss_terms[name] / max(count, 1)
            loss = loss + outputs[name].sum(dtype=torch.float32) * factor
        if not loss.requires_grad:
            message = "cannot train: the loss does not depend on any trainable weight"
            raise make_spec_error("nothing-to-train", message, self._task.setup.program.span)
        return loss

    def _count_term_elements(self, outputs: Mapping[str, Tensor], is_shard: bool) -> dict[str, int]:
        """Return the element count of each `minimize` term, over all ranks if `is_shard`."""
        names = self._task.settings.loss_terms
        counts = [outputs[name].numel() if outputs else 0 for name in names]
        totals = self._communicator.all_reduce_counts(counts) if is_shard and counts else counts
        return dict(zip(names, totals, strict=True))

    def _upload_batch(self, batch: Batch) -> Batch:
        def upload_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
            return {name: copy_to_device(x, self._task.device) for name, x in tensors.items()}

        return replace(
            batch,
            feed=upload_tensors(batch.feed),
            target_labels=tuple(
                replace(labels, **upload_tensors(_get_label_tensors(labels)))
                for labels in batch.target_labels
            ),
            is_on_host=False,
        )

    def _compute_label_fractions(self, batch: Batch | None) -> tuple[Tensor, ...]:
        """Return this rank's fraction of each target's labels. A loss is a mean over labels."""
        counts = torch.zeros(len(self._task.targets), device=self._task.device)
        for count, batch_labels in zip(counts, batch.target_labels if batch else (), strict=False):
            count.copy_((~batch_labels.labels.isnan()).sum())
        return (counts / self._communicator.all_reduce_tensor(counts).clamp(min=1)).unbind()


@dataclass(frozen=True)
class _StaticStep:
    template: Batch
    buffers: Mapping[object, Tensor]
    """The CUDA graph's static buffer for each tensor that differs between batches."""
    replay: Callable[[], None] | None


class CapturedStepRunner(StepRunner):
    """Replays a CUDA graph for a repeated graph structure, or for a padded batch of graphs."""

    def __init__(self, evaluator: Evaluator, optimizer: Optimizer, recorder: GraphRecorder) -> None:
        super().__init__(evaluator, optimizer, Communicator())
        setup = self._task.setup
        self._recorder = recorder
        self._padder = BatchPadder(setup.program, setup.dataset)
        self._attribute_names = {
            i.name for i in setup.program.interface.inputs if i.role == "attribute"
        }
        self._padded_steps: dict[object, Callable[[PaddedBatch], None]] = {}
        self._static_steps: dict[object, _StaticStep] = {}
        self._previous_batch: Batch | None = None
        self.graph_count = 0

    def run_step(self, batch: Batch | None) -> None:
        assert batch is not None
        if not batch.is_on_host:
            self._run_static_step(batch)
        elif _is_capturable_batch(batch) and (padded := self._padder.pad_batch(batch)):
            if padded.signature not in self._padded_steps:
                self._padded_steps[padded.signature] = self._build_padded_step(padded)
            self._padded_steps[padded.signature](padded)
        else:
            super().run_step(batch)

    def _build_padded_step(self, first_batch: PaddedBatch) -> Callable[[PaddedBatch], None]:
        buffers = StaticBuffers(first_batch.arrays, self._task.device)
        buffers.upload_arrays(first_batch.arrays)
        batch, row_masks = first_batch.unflatten_tensors(buffers.tensors)

        def run_buffered_step() -> None:
            feed = self._task.model.prepare(batch.feed, row_masks=row_masks, loop_free=True)
            StepRunner.run_step(self, replace(batch, feed=feed))

        # A step that is not captured is still padded, so results do not depend on the graph limit.
        run = self._capture_step(run_buffered_step) or run_buffered_step

        def run_padded_step(padded: PaddedBatch) -> None:
            buffers.upload_arrays(padded.arrays)
            run()

        return run_padded_step

    def _run_static_step(self, batch: Batch) -> None:
        values = _flatten_batch(batch)
        shapes = tuple(x.shape for x in values.values() if isinstance(x, Tensor))
        previous_batch, self._previous_batch = self._previous_batch, batch
        if shapes not in self._static_steps and previous_batch and _is_capturable_batch(batch):
            changed_keys = self._find_changed_keys(previous_batch, values)
            if changed_keys is not None:
                self._static_steps[shapes] = self._build_static_step(batch, changed_keys)
        step = self._static_steps.get(shapes)
        if step and step.replay:
            changed_keys = self._find_changed_keys(step.template, values)
            if changed_keys is not None and changed_keys <= step.buffers.keys():
                for key, buffer in step.buffers.items():
                    buffer.copy_(values[key])
                step.replay()
                return
        super().run_step(batch)

    def _find_changed_keys(
        self, previous_batch: Batch, values: Mapping[object, Any]
    ) -> set[object] | None:
        """Return the keys of the attributes and labels that differ from `previous_batch`.

        Return None if any other input differs.
        """
        old_values = _flatten_batch(previous_batch)
        if old_values.keys() != values.keys():
            return None
        keys = {key for key, value in values.items() if value is not old_values[key]}
        is_replaceable = all(
            (isinstance(key, tuple) or key in self._attribute_names)
            and values[key].shape == old_values[key].shape
            for key in keys
        )
        return keys if is_replaceable else None

    def _build_static_step(self, batch: Batch, changed_keys: set[object]) -> _StaticStep:
        values = _flatten_batch(batch)
        buffers = {key: values[key].clone() for key in changed_keys}
        target_labels = tuple(
            replace(labels, **{f: buffers[i, f] for f in _LABEL_FIELDS if (i, f) in buffers})
            for i, labels in enumerate(batch.target_labels)
        )
        feed = {name: buffers.get(name, value) for name, value in batch.feed.items()}
        buffered = replace(batch, feed=feed, target_labels=target_labels) if buffers else batch
        return _StaticStep(batch, buffers, self._capture_step(partial(super().run_step, buffered)))

    def _capture_step(self, run_step: Callable[[], None]) -> Callable[[], None] | None:
        if self.graph_count >= _MAX_GRAPHS:
            return None
        replay = self._recorder.capture_function(run_step)
        self.graph_count += replay is not None
        return replay


def _get_label_tensors(labels: BatchLabels) -> dict[str, Tensor]:
    return {field: x for field in _LABEL_FIELDS if (x := getattr(labels, field)) is not None}


def _flatten_batch(batch: Batch) -> dict[object, Any]:
    """Key each input by its name, and each label tensor by `(target index, field)`."""
    values: dict[object, Any] = dict(batch.feed.items())
    for index, labels in enumerate(batch.target_labels):
        values |= {(index, field): x for field, x in _get_label_tensors(labels).items()}
    return values


def _is_capturable_batch(batch: Batch) -> bool:
    return all(
        max(x.shape, default=0) <= _MAX_CAPTURED_ROWS
        for x in batch.feed.values()
        if isinstance(x, Tensor)
    )
