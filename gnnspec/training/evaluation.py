"""Computes the loss and metrics of a model over all its targets."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import safetensors.numpy
import torch
from torch import Tensor

from gnnspec.core.diagnostics import SpecError, make_spec_error
from gnnspec.errors import GnnspecError, suggest_similar_name
from gnnspec.inference.records import Scores
from gnnspec.runtime.interface import PARTS_SUFFIX
from gnnspec.training.communicator import Communicator
from gnnspec.training.loss_terms import evaluate_loss_terms
from gnnspec.training.objectives import create_objective
from gnnspec.training.splits import TRAIN
from gnnspec.training.tasks import Batch, BatchLabels, Task


@dataclass(frozen=True)
class TargetResult:
    """The predictions and labels of one target on one split."""

    predicted: Tensor
    labels: Tensor


def _get_full_precision_output(outputs: Mapping[str, Tensor], name: str) -> Tensor:
    parts = outputs.get(name + PARTS_SUFFIX)
    return outputs[name].float() if parts is None else parts.double().sum(1, keepdim=True)


class Evaluator:
    def __init__(self, task: Task, communicator: Communicator | None = None) -> None:
        self.task = task
        self.communicator = communicator or Communicator()
        self.objectives = [
            create_objective(task.setup, spec_target, task.device) for spec_target in task.targets
        ]
        self._target_weights = task.settings.target_weights or (1.0,) * len(task.targets)
        available_metrics = [
            (*objective.metrics, *(() if target.attribute else task.final_metrics))
            for target, objective in zip(task.targets, self.objectives, strict=True)
        ]
        name_counts = Counter(name for names in available_metrics for name in names)
        self._metric_names = [
            {name: f"{target.output}.{name}" if name_counts[name] > 1 else name for name in names}
            for target, names in zip(task.targets, available_metrics, strict=True)
        ]
        """Reported metric names per target. A name used by several targets is prefixed."""
        self.primary_metric = (
            self._metric_names[0][self.objectives[0].metrics[0]] if task.targets else "loss"
        )
        self.selection_metric = self._resolve_selection_metric()
        """The validation metric that selects the best epoch."""

    def compute_loss(
        self, results: Sequence[TargetResult], label_fractions: Sequence[Tensor] = ()
    ) -> Tensor:
        """Return the weighted sum of the per-target losses.

        `label_fractions` holds, per target, the fraction of the batch's labels that is in
        `results`.
        """
        terms = []
        for index, (result, weight) in enumerate(zip(results, self._target_weights, strict=True)):
            if len(result.labels):
                term = self.objectives[index].compute_loss(result.predicted, result.labels)
                term = term * label_fractions[index] if label_fractions else term
                terms.append(term if weight == 1 else term * weight)
        return sum(terms[1:], terms[0]) if terms else torch.zeros((), device=self.task.device)

    def extract_results(self, batch: Batch, outputs: Mapping[str, Tensor]) -> list[TargetResult]:
        return [
            TargetResult(
                batch_labels.extract_predictions(
                    _get_full_precision_output(outputs, target.output)
                ),
                batch_labels.labels,
            )
            for target, batch_labels in zip(self.task.targets, batch.target_labels, strict=True)
        ]

    @torch.no_grad()
    def predict_split(self, split: int, *, baseline: bool = False) -> list[TargetResult]:
        """Return one result per target, or an empty list if `split` has no labelled rows."""
        self.task.model.eval()
        if not self.task.targets or (split == TRAIN and self.task.settings.known_labels):
            return []
        batch_results = []
        labelled_batches = (
            batch for batch in self.task.iter_evaluation_batches(split) if batch.has_labels
        )
        for batch in islice(
            labelled_batches, self.communicator.rank, None, self.communicator.world_size
        ):
            if baseline:
                batch_results.append(
                    [
                        self._predict_baseline(i, batch_labels)
                        for i, batch_labels in enumerate(batch.target_labels)
                    ]
                )
                continue
            batch_results.append(self.extract_results(batch, self.task.compute_outputs(batch)))
            if not all(result.predicted.isfinite().all() for result in batch_results[-1]):
                raise self.make_non_finite_error(batch, "a prediction")
        return [
            TargetResult(
                torch.cat([o.predicted for o in target_results]),
                torch.cat([o.labels for o in target_results]),
            )
            for target_results in zip(*self._all_gather_results(batch_results), strict=True)
        ]

    @torch.no_grad()
    def evaluate_split(self, split: int, *, final: bool = False, baseline: bool = False) -> Scores:
        """Return rank 0's scores on every rank, so rounding cannot desynchronize early stopping."""
        results, local_scores = self.predict_split(split, baseline=baseline), {}
        if results and self.communicator.is_rank_zero:
            local_scores = self._compute_scores(results, split, final, baseline)
        elif not (self.task.targets or baseline) and self.communicator.is_rank_zero:
            local_scores = evaluate_loss_terms(self.task, split)
        scores: Scores = json.loads(self.communicator.broadcast_text(json.dumps(local_scores)))
        return scores

    def _all_gather_results(self, batches: list[list[TargetResult]]) -> list[list[TargetResult]]:
        """Return the batches of all ranks, in their order before round-robin sharding."""
        if self.communicator.world_size == 1:
            return batches
        rank, world_size = self.communicator.rank, self.communicator.world_size
        local_arrays = {
            f"{index * world_size + rank} {target} {name}": tensor.cpu().numpy().copy()
            for index, results in enumerate(batches)
            for target, result in enumerate(results)
            for name, tensor in vars(result).items()
        }
        gathered = {
            name: self.task.to_tensor(array)
            for message in self.communicator.all_gather(safetensors.numpy.save(local_arrays))
            for name, array in safetensors.numpy.load(message).items()
        }
        targets = range(len(self.objectives))
        return [
            [
                TargetResult(
                    gathered[f"{batch_index} {spec_target} predicted"],
                    gathered[f"{batch_index} {spec_target} labels"],
                )
                for spec_target in targets
            ]
            for batch_index in range(len(gathered) // (2 * len(targets)))
        ]

    def _compute_scores(
        self, results: list[TargetResult], split: int, final: bool, baseline: bool
    ) -> Scores:
        scores: Scores = {}
        for target_index, result in enumerate(results):
            if len(result.labels):
                names, target = self._metric_names[target_index], self.task.targets[target_index]
                target_scores = self.objectives[target_index].compute_scores(
                    result.predicted.cpu().numpy(), result.labels.cpu().numpy()
                )
                if final or self.selection_metric in map(names.get, self.task.final_metrics):
                    target_scores |= self.task.compute_final_scores(
                        target, split, baseline=baseline
                    )
                scores |= {names[name]: value for name, value in target_scores.items()}
        scores["loss"] = float(self.compute_loss(results))
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def make_non_finite_error(self, batch: Batch | None, subject: str) -> SpecError:
        """Build the `not-finite` error. Requires the failing call's model mode and RNG state."""
        span = batch and self.task.find_non_finite(batch)
        cause = (
            "the outputs overflow the loss"
            if self.communicator.world_size == 1
            else "in this model"
        )
        return make_spec_error(
            "not-finite",
            f"training stopped: {subject} became NaN or infinite",
            span or self.task.setup.program.span,
            label="first non-finite value" if span else cause,
            help="keep the operands of `log`, `sqrt` and `/` above 0; `standardize` large inputs;"
            " or try a lower `lr`, or `clip = 1`",
        )

    def _predict_baseline(self, target_index: int, batch_labels: BatchLabels) -> TargetResult:
        objective, baseline = self.objectives[target_index], batch_labels.baseline_prediction
        if baseline is None:
            baseline = self.task.to_tensor(objective.baseline_prediction)
            baseline = baseline.expand(len(batch_labels.labels), *baseline.shape)
        elif baseline.isnan().any():
            baseline = torch.where(
                baseline.isnan(), self.task.to_tensor(objective.baseline_prediction), baseline
            )
        return TargetResult(baseline, batch_labels.labels)

    def _resolve_selection_metric(self) -> str:
        select = self.task.settings.select
        if select is None:
            return self.objectives[0].selection_metric if len(self.objectives) == 1 else "loss"
        metric_names = [
            *(name for names in self._metric_names for name in names.values()),
            "loss",
            "last",
        ]
        # `recall@20` is not a valid identifier in a spec, so `recall` is an alias for it.
        select = next((name for name in metric_names if name.startswith(f"{select}@")), select)
        if select not in metric_names:
            hint = (
                suggest_similar_name(select, metric_names)
                or f"choose from {', '.join(metric_names)}"
            )
            raise GnnspecError(f"unknown metric `{select}` for `select`\nhelp: {hint}")
        return select
