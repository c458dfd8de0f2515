"""Evaluation metrics. A metric that is undefined for the labels is omitted."""

import numpy as np

from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.inference.records import Scores


def compute_class_scores(predicted: Indices, labels: Indices) -> Scores:
    """Return accuracy and macro-F1, averaged over the classes in `labels` or `predicted`."""
    class_count = int(max(predicted.max(), labels.max())) + 1
    true_positives = np.bincount(labels[predicted == labels], minlength=class_count)
    f1_denominators = np.bincount(labels, minlength=class_count) + np.bincount(
        predicted, minlength=class_count
    )
    is_present = f1_denominators > 0
    return {
        "accuracy": float(true_positives.sum() / len(labels)),
        "macro_f1": float((2 * true_positives[is_present] / f1_denominators[is_present]).mean()),
    }


def compute_auc(scores: Array, is_positive: Mask) -> Scores:
    """Return ROC AUC: the probability that a positive outscores a negative. Ties count as 0.5."""
    negatives, positives = np.sort(scores[~is_positive]), np.sort(scores[is_positive])
    if not len(negatives) or not len(positives):
        return {}
    doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(
        positives, "right"
    )
    return {"auc": float(doubled_ranks.mean() / (2 * len(negatives)))}


def compute_multilabel_scores(logits: Array, labels: Array) -> Scores:
    """`logits` and `labels` have shape `[rows, labels]`. NaN in `labels` is a missing label."""
    label_mask, is_positive = ~np.isnan(labels), labels == 1
    predicted = (logits > 0) & label_mask
    true_positives = (predicted & is_positive).sum(axis=0)
    f1_denominators = predicted.sum(axis=0) + is_positive.sum(axis=0)
    scores = {"accuracy": float((predicted == is_positive)[label_mask].mean())}
    if (is_present := f1_denominators > 0).any():
        scores["macro_f1"] = float(
            (2 * true_positives[is_present] / f1_denominators[is_present]).mean()
        )
        scores["micro_f1"] = float(2 * true_positives.sum() / f1_denominators.sum())
    auc_values = [
        auc
        for column, rows in enumerate(label_mask.T)
        for auc in compute_auc(logits[rows, column], is_positive[rows, column]).values()
    ]
    return scores | ({"auc": float(np.mean(auc_values))} if auc_values else {})


def compute_regression_scores(predicted: Array, labels: Array) -> Scores:
    errors = (predicted - labels)[~np.isnan(labels)].astype(np.float64)
    return {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}


def compute_average_precision(scores: Array, is_positive: Mask) -> Scores:
    """Return the mean over positives of the precision at the positive's score as the threshold."""
    all_scores, positives = np.sort(scores), np.sort(scores[is_positive])
    if not len(positives):
        return {}
    true_positives = len(positives) - positives.searchsorted(positives)
    predicted_positives = len(all_scores) - all_scores.searchsorted(positives)
    return {"average_precision": float((true_positives / predicted_positives).mean())}


def compute_r2(predicted: Array, labels: Array) -> Scores:
    """Return the coefficient of determination of one column. NaN in `labels` is a missing label."""
    label_mask = ~np.isnan(labels)
    predicted, labels = predicted[label_mask], labels[label_mask].astype(np.float64)
    if not len(labels) or labels.min() == labels.max():
        return {}
    return {"r2": float(1 - np.square(predicted - labels).mean() / labels.var())}


def compute_precision_and_recall(is_predicted: Mask, is_positive: Mask) -> Scores:
    true_positives = int((is_predicted & is_positive).sum())
    predicted_count, positive_count = int(is_predicted.sum()), int(is_positive.sum())
    denominators = {
        "precision": predicted_count,
        "recall": positive_count,
        "f1": (predicted_count + positive_count) / 2,
    }
    return {name: true_positives / count for name, count in denominators.items() if count}
