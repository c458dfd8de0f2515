import numpy as np
import pytest
from sklearn import metrics as reference

from gnnspec.inference.metrics import (
    compute_auc,
    compute_class_scores,
    compute_multilabel_scores,
    compute_regression_scores,
)
from gnnspec.training.setup import compute_mean_and_std


def test_class_scores_match_expected_values():
    # F1 is 1/2 for class 0, 4/5 for class 1, and 0 for class 5, which is never predicted.
    scores = compute_class_scores(np.array([0, 1, 1, 1, 0]), np.array([0, 0, 1, 1, 5]))
    assert scores == pytest.approx({"accuracy": 3 / 5, "macro_f1": (0.5 + 0.8) / 3})


@pytest.mark.parametrize("seed", range(5))
def test_auc_equals_fraction_of_concordant_pairs(seed):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(0, 6, 50), rng.random(50) < 0.3
    margins = scores[positive, None] - scores[~positive]
    expected = ((margins > 0) + (margins == 0) / 2).mean()
    assert compute_auc(scores, positive) == pytest.approx({"auc": expected})


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    predicted, labels = rng.choice([0, 1, 2, 6], 40), rng.choice([0, 1, 2, 4], 40)
    assert compute_class_scores(predicted, labels) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(labels, predicted),
            "macro_f1": reference.f1_score(labels, predicted, average="macro"),
        }
    )
    logits, flags = rng.integers(-3, 4, (40, 3)).astype(float), rng.random((40, 3)) < 0.4
    assert compute_multilabel_scores(logits, flags.astype(float)) == pytest.approx(
        {
            "accuracy": 1 - reference.hamming_loss(flags, logits > 0),
            "macro_f1": reference.f1_score(flags, logits > 0, average="macro"),
            "micro_f1": reference.f1_score(flags, logits > 0, average="micro"),
            "auc": reference.roc_auc_score(flags, logits),
        }
    )
    values = rng.normal(size=logits.shape)
    assert compute_regression_scores(logits, values) == pytest.approx(
        {
            "rmse": reference.mean_squared_error(values, logits) ** 0.5,
            "mae": reference.mean_absolute_error(values, logits),
        }
    )


def test_auc_is_omitted_for_single_class():
    assert compute_auc(np.array([1.0, 2.0]), np.array([True, True])) == {}


def test_multilabel_scores_ignore_missing_labels():
    logits = np.array([[2.0, 9.0], [1.0, -1.0], [-1.0, 1.0]])
    labels = np.array([[1, np.nan], [0, 1], [0, 0]])
    expected = {"accuracy": 2 / 5, "macro_f1": 1 / 3, "micro_f1": 2 / 5, "auc": 0.5}
    assert compute_multilabel_scores(logits, labels) == pytest.approx(expected)


def test_regression_scores_ignore_missing_labels():
    scores = compute_regression_scores(
        np.array([[1.0, 9.0], [5.0, 0.0]]), np.array([[4.0, np.nan], [1.0, 0.0]])
    )
    assert scores == pytest.approx({"rmse": (25 / 3) ** 0.5, "mae": 7 / 3})


@pytest.mark.parametrize("block_count", [1, 2, 3])
def test_std_is_exact_for_large_mean_and_one_for_constant_column(block_count):
    values = np.array([[1e6, 7, np.nan], [1e6 + 1, 7, np.nan], [np.nan, 7, np.nan]], np.float32)
    mean, standard_deviation = compute_mean_and_std(np.array_split(values, block_count), (3,))
    assert mean.tolist() == [1e6 + 0.5, 7, 0]
    assert standard_deviation.tolist() == [0.5, 1, 1]
