"""The loss, metrics and baseline prediction for each target type."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gnnspec.core.schema import Attribute, Target
from gnnspec.data.dataset import Array
from gnnspec.errors import GnnspecError
from gnnspec.inference import metrics
from gnnspec.inference.records import Scores
from gnnspec.inference.triples import HITS_CUTOFFS, compute_rank_scores
from gnnspec.runtime.derived_inputs import find_relation_input
from gnnspec.training.scaling import fit_scaling
from gnnspec.training.setup import TrainingSetup


class Objective(ABC):
    metrics: tuple[str, ...]
    """The metrics that `compute_scores` can report. The first is the primary metric."""
    selection_metric = "loss"
    """The metric that selects the best epoch, unless the spec sets `select`."""
    baseline_prediction: Array
    """The optimal constant output, used as the baseline prediction."""
    baseline_name: str
    classes: tuple[str, ...] = ()

    @abstractmethod
    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_scores(self, predicted: Array, labels: Array) -> Scores: ...

    def decode_predictions(self, predicted: Array) -> Array:
        """Convert the raw outputs in `predicted` to class indices or numeric values."""
        return predicted


class MulticlassObjective(Objective):
    baseline_name = "majority class"

    def __init__(self, setup: TrainingSetup, attribute: Attribute, device: torch.device) -> None:
        vocabulary = setup.encoding.vocabularies[attribute.tensor]
        self.classes, self._class_count = vocabulary.names, vocabulary.size
        self.metrics = ("accuracy", "macro_f1")
        if self._class_count == 2:
            self.metrics += ("auc",)
        elif setup.program.settings.class_weights is None:
            self.selection_metric = "accuracy"
        labels = setup.get_training_labels(attribute)
        counts = np.bincount(labels[labels >= 0], minlength=self._class_count)
        self.baseline_prediction = np.log(counts + 0.5, dtype=np.float32)
        weights = _resolve_class_weights(setup, attribute, counts)
        self._weights = None if weights is None else torch.tensor(weights, device=device)

    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor:
        if predicted.shape[1] < self._class_count:
            predicted = functional.pad(predicted, (1, 0))
        label_mask = labels >= 0
        # Classes absent from the training split have no logit: they affect the metrics only.
        clamped_labels = torch.where(label_mask, labels, self._class_count).clamp(
            max=self._class_count
        )
        loss_sum = functional.cross_entropy(
            predicted,
            clamped_labels,
            self._weights,
            ignore_index=self._class_count,
            reduction="sum",
        )
        return loss_sum / label_mask.sum()

    def compute_scores(self, predicted: Array, labels: Array) -> Scores:
        scores = metrics.compute_class_scores(self.decode_predictions(predicted), labels)
        if self._class_count == 2:
            scores |= metrics.compute_auc(np.diff(self._pad_logits(predicted))[:, 0], labels == 1)
        return scores

    def decode_predictions(self, predicted: Array) -> Array:
        return np.asarray(self._pad_logits(predicted)[:, : len(self.classes)].argmax(axis=1))

    def _pad_logits(self, predicted: Array) -> Array:
        return (
            np.pad(predicted, ((0, 0), (1, 0)))
            if predicted.shape[1] < self._class_count
            else predicted
        )


class BinaryObjective(Objective):
    """Binary classification with one or more labels per row."""

    baseline_name = "majority label"
    classes = ("false", "true")

    def __init__(self, setup: TrainingSetup, attribute: Attribute, device: torch.device) -> None:
        self.metrics = ("accuracy", "macro_f1", "auc")
        if attribute.shape != (1,):
            self.metrics = ("auc", "accuracy", "macro_f1", "micro_f1")
        labels = setup.get_training_labels(attribute)
        counts = np.stack([(labels == 0).sum(axis=0), (labels == 1).sum(axis=0)])
        self.baseline_prediction = np.log((counts[1] + 0.5) / (counts[0] + 0.5), dtype=np.float32)
        weights = _resolve_class_weights(setup, attribute, counts)
        self._weights = None if weights is None else torch.tensor(weights, device=device)

    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor:
        label_mask = ~labels.isnan()
        weights = label_mask.to(predicted.dtype)
        if self._weights is not None:
            weights *= torch.where(labels == 1, self._weights[1], self._weights[0])
        loss_sum = functional.binary_cross_entropy_with_logits(
            predicted, labels.nan_to_num(), weights, reduction="sum"
        )
        return loss_sum / label_mask.sum()

    def compute_scores(self, predicted: Array, labels: Array) -> Scores:
        predicted, labels = predicted.reshape(len(labels), -1), labels.reshape(len(labels), -1)
        if labels.shape[1] > 1:
            return metrics.compute_multilabel_scores(predicted, labels)
        scores = metrics.compute_class_scores(
            self.decode_predictions(predicted[:, 0]), labels[:, 0].astype(np.int64)
        )
        return scores | metrics.compute_auc(predicted[:, 0], labels[:, 0] == 1)

    def decode_predictions(self, predicted: Array) -> Array:
        return (predicted > 0).astype(np.int64)


class LinkObjective(Objective):
    metrics = ("auc",)
    selection_metric = "auc"
    baseline_name = "destination degree"
    classes = ("no link", "link")

    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(predicted, labels)

    def compute_scores(self, predicted: Array, labels: Array) -> Scores:
        return metrics.compute_auc(predicted[:, 0], labels[:, 0] == 1)

    def decode_predictions(self, predicted: Array) -> Array:
        return (predicted > 0).astype(np.int64)


class RankingObjective(Objective):
    """Typed links. The columns of a prediction are a query's loss and the rank of its answer."""

    metrics = ("mrr", *(f"hits@{cutoff}" for cutoff in HITS_CUTOFFS))
    selection_metric = "mrr"
    baseline_name = "frequency of each node in the relation"
    classes = ("ranked lower", f"in the top {HITS_CUTOFFS[0]}")

    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor:
        return predicted[:, 0].mean()

    def compute_scores(self, predicted: Array, labels: Array) -> Scores:
        return compute_rank_scores(predicted[:, 1])

    def decode_predictions(self, predicted: Array) -> Array:
        return (predicted[:, 1] <= HITS_CUTOFFS[0]).astype(np.int64)


class RegressionObjective(Objective):
    """Errors are divided by the target's standard deviation, so the loss is scale-invariant."""

    metrics = ("rmse", "mae")

    def __init__(self, setup: TrainingSetup, attribute: Attribute, device: torch.device) -> None:
        self.baseline_name = "last observed value" if attribute.timed else "training mean"
        self.baseline_prediction, _ = setup.compute_mean_and_std(attribute)
        self._error_unit = torch.tensor(fit_scaling(setup, attribute).error_unit, device=device)
        self._loss_kind = setup.program.settings.loss

    def compute_loss(self, predicted: Tensor, labels: Tensor) -> Tensor:
        label_mask = ~labels.isnan()
        errors = torch.where(label_mask, predicted - labels, 0).float() / self._error_unit
        if self._loss_kind == "l2mae":
            lengths: Tensor = torch.linalg.vector_norm(errors, dim=-1)
            return lengths.sum() / label_mask.any(-1).sum()
        if self._loss_kind == "huber":
            element_losses = functional.huber_loss(
                errors, torch.zeros_like(errors), reduction="none"
            )
        else:
            element_losses = errors.square() if self._loss_kind == "mse" else errors.abs()
        return element_losses.sum() / label_mask.sum()

    def compute_scores(self, predicted: Array, labels: Array) -> Scores:
        return metrics.compute_regression_scores(predicted, labels)


def create_objective(setup: TrainingSetup, target: Target, device: torch.device) -> Objective:
    if target.attribute is None:
        is_typed = find_relation_input(setup.program.interface, target.set) is not None
        return RankingObjective() if is_typed else LinkObjective()
    if target.attribute.kind == "class":
        return MulticlassObjective(setup, target.attribute, device)
    if target.attribute.kind == "bool":
        return BinaryObjective(setup, target.attribute, device)
    return RegressionObjective(setup, target.attribute, device)


def _resolve_class_weights(
    setup: TrainingSetup, attribute: Attribute, counts: Array
) -> Array | None:
    """Resolve the `class_weights` setting. `counts` has one row per class."""
    class_weights = setup.program.settings.class_weights
    if class_weights is None:
        return None
    if class_weights == "balanced":
        mean_count = counts.sum(axis=0) / np.maximum((counts > 0).sum(axis=0), 1)
        return np.asarray(mean_count / np.maximum(counts, 1), np.float32)
    if len(class_weights) != len(counts):
        raise GnnspecError(
            f"`class_weights` has {len(class_weights)} elements, "
            f"but `{attribute.tensor}` has {len(counts)} classes"
        )
    return np.array(class_weights, np.float32)
