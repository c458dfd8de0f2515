"""Statistical tests of whether a column is derived from a target, or determines it."""

from bisect import bisect_right
from enum import IntEnum

import numpy as np

from gnnspec.data.dataset import Array, Mask

_MAX_ERROR_RATIO = 0.02
"""Maximum mismatch count of an exact function, relative to the best constant prediction."""
_MAX_NOISY_ERROR_RATIO = 0.25
"""Maximum relative mismatch count of a noisy function: 12.5% error on two balanced classes."""
_MAX_RARE_MISMATCH_RATE = 0.06
_MIN_NOISY_THRESHOLD_ROWS = 80
"""Minimum row count for testing the distribution of mismatch positions."""
_MIN_CORRELATION = 0.9999
_MIN_AFFINE_CORRELATION = 0.999
"""Tolerates a mean that is rounded to two decimals."""
_MIN_EFFECTIVE_ROWS = 2.5
_MIN_CLASS_SEPARATION = 20
"""The distance between class means, in within-class standard deviations, of a jittered copy."""
_MAX_BIN_GAP_RATIO = 8
_MIN_ROWS = 20
_MIN_ROWS_PER_VALUE = 4
_MAX_CATEGORY_CODES = 10
_SIGNIFICANCE_NATS = 5
_MAX_SCREENING_RATIO = 0.5
_MAX_WEAK_CANDIDATES = 32
_MIN_ROWS_PER_BIN = 8
_MAX_BINS = 256
MAX_FORMULA_COLUMNS = 100
_MIN_TERM_WEIGHT = 0.05


class Dependence(IntEnum):
    NONE = 0
    INCONCLUSIVE_COPY = 1
    """The column is a function of the target, but on too few rows for significance."""
    DETERMINES_TARGET = 2
    COPY = 3


def prefilter_columns(values: Array, labels: Array, is_class: bool) -> Mask:
    """Return the mask of the columns of `values` that may depend on or determine `labels`.

    Sorting by one of two dependent variables makes the other's successive differences small (von
    Neumann's ratio test). The rows must be in random order.
    """
    if len(labels) <= _MIN_ROWS:
        return np.ones(values.shape[1], bool)
    order = np.argsort(labels, kind="stable")
    ratios = np.fmin(
        _compute_column_step_ratios(values[order], labels[order], is_class),
        _compute_label_step_ratios(values, labels, is_class),
    )
    # The ratio of an independent column has mean 1 and standard deviation `1 / sqrt(rows)`.
    is_significant = ratios < 1 - 2.5 / np.sqrt(len(labels))
    is_significant[np.argsort(ratios)[_MAX_WEAK_CANDIDATES:]] = False
    return np.asarray(is_significant | (ratios < _MAX_SCREENING_RATIO))


def _compute_column_step_ratios(values: Array, labels: Array, is_class: bool) -> Array:
    steps = np.diff(values, axis=0)
    if is_class:
        steps = steps[labels[1:] == labels[:-1]]
    row_count, step_count = np.array(len(values)), np.array(len(steps))
    if (is_missing := np.isnan(values)).any():
        row_count, step_count = (~is_missing).sum(axis=0), (~np.isnan(steps)).sum(axis=0)
        values, steps = np.nan_to_num(values), np.nan_to_num(steps)
    deviations = np.where(is_missing, 0, values - values.sum(axis=0) / np.maximum(row_count, 1))
    variance = np.einsum("ij,ij->j", deviations, deviations) / np.maximum(row_count, 1)
    step_variance = np.einsum("ij,ij->j", steps, steps) / np.maximum(step_count, 1)
    ratios = np.where(step_count < _MIN_ROWS, 0, step_variance / (2 * variance))
    return np.where(variance > 0, ratios, np.inf)


def _compute_label_step_ratios(values: Array, labels: Array, is_class: bool) -> Array:
    codes = _encode_values(labels).astype(np.int32)
    steps = np.diff(codes[np.argsort(np.ascontiguousarray(values.T), axis=1)], axis=1)
    if is_class:
        expected = 1 - np.square(np.bincount(codes) / len(codes)).sum()
        return np.asarray(np.count_nonzero(steps, axis=1) / steps.shape[1] / expected)
    return np.asarray(np.square(steps).mean(axis=1) / (2 * codes.var()))


def measure_dependence(
    values: Array, labels: Array, is_class: bool, is_categorical: bool, test_count: int
) -> Dependence:
    """Classify the dependence between `values`, which may be NaN, and the sorted `labels`.

    `is_class` and `is_categorical` mark `labels` and `values` as unordered codes. `test_count` is
    the number of columns that are tested, for the Bonferroni correction.
    """
    min_information = np.log(test_count) + _SIGNIFICANCE_NATS
    is_present = np.isfinite(values)
    x, y = values[is_present], labels[is_present]
    x_codes, y_codes = _encode_values(x), _encode_values(y)
    dependence = Dependence.NONE
    if x_codes.any() and y_codes.any():
        is_discrete = is_class or _is_discrete(y_codes)
        is_numeric = not is_class and not is_categorical
        information = _compute_function_information(y_codes, x_codes) if is_discrete else None
        if (
            (information is not None and information > min_information)
            or (
                np.array_equal(x, y) and len(x) * _compute_entropy(x_codes) > np.log(test_count) + 1
            )
            or (is_discrete and _is_noisy_copy(x_codes, y_codes, min_information))
            or (is_discrete and not is_categorical and _is_jittered_copy(x, y_codes))
            or (is_numeric and _is_numeric_transform(x, x_codes, y))
            or (is_numeric and _is_noisy_monotonic_copy(x_codes))
            or (not is_class and _is_binned_copy(x_codes, y))
            or (not is_discrete and _has_noisy_thresholds(y_codes, x_codes, min_information))
        ):
            return Dependence.COPY
        order = np.argsort(x, kind="stable")
        # Sorting keeps tied values in label order, which would look like a monotonic function.
        if (
            is_numeric
            and 2 * x_codes.max() > len(x)
            and _is_numeric_transform(y[order], y_codes[order], x[order])
        ):
            return Dependence.DETERMINES_TARGET
        if information is not None:
            dependence = Dependence.INCONCLUSIVE_COPY
    if _determines_labels(
        values, _encode_values(labels), is_class, is_categorical, min_information
    ):
        return Dependence.DETERMINES_TARGET
    return dependence


def find_affine_columns(values: Array, expected: Array) -> Mask:
    """Return the mask of the columns of `values` that are an affine function of `expected`."""
    is_present = np.isfinite(values) & np.isfinite(expected)[:, None]
    counts = is_present.sum(axis=0)
    with np.errstate(all="ignore"):
        x, y = (np.where(is_present, z, 0.0) for z in (values, expected[:, None]))
        x, y = (np.where(is_present, z - z.sum(axis=0) / counts, 0) for z in (x, y))
        products = x * y
        correlations = products.sum(axis=0) / np.sqrt((x * x).sum(axis=0) * (y * y).sum(axis=0))
        # A few shared outliers can bring the correlation of unrelated columns close to 1.
        effective_counts = np.square(products.sum(axis=0)) / np.square(products).sum(axis=0)
    return np.asarray(
        (np.abs(correlations) > _MIN_AFFINE_CORRELATION)
        & (counts >= _MIN_ROWS // 2)
        & (effective_counts >= _MIN_EFFECTIVE_ROWS)
    )


def find_formula_terms(values: Array, results: Array) -> list[int]:
    """Return the columns of `values` whose weighted sum, or product of powers, is `results`."""
    for transform in (np.asarray, np.log):
        with np.errstate(all="ignore"):
            y, terms = transform(results), transform(values)
        columns = np.flatnonzero(np.isfinite(terms).sum(axis=0) > 0.9 * len(terms))
        matrix = np.column_stack([y, terms[:, columns]])
        matrix = matrix[np.isfinite(matrix).all(axis=1)]
        if len(columns) < 2 or len(matrix) < _MIN_ROWS + 2 * len(columns):
            continue
        if len(matrix) - np.unique(matrix[:, 0], return_counts=True)[1].max() < _MIN_ROWS // 2:
            continue
        matrix = (matrix - matrix.mean(axis=0)) / np.maximum(matrix.std(axis=0), 1e-30)
        weights = np.linalg.lstsq(matrix[:, 1:], matrix[:, 0])[0]
        if (matrix[:, 1:] @ weights).std() > _MIN_CORRELATION:
            return [int(column) for column in columns[np.abs(weights) > _MIN_TERM_WEIGHT]]
    return []


def _encode_values(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1]


def _is_discrete(codes: Array) -> bool:
    return bool(len(codes) >= _MIN_ROWS_PER_VALUE * (codes.max() + 1))


def _predict_modes(arguments: Array, results: Array) -> Array:
    """Return each row's mode of `results`, grouped by `arguments`. Both arrays hold codes."""
    span = results.max() + 1
    pairs, counts = np.unique(arguments * span + results, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // span))]
    distinct, first = np.unique(pairs // span, return_index=True)
    return np.asarray((pairs[first] % span)[distinct.searchsorted(arguments)])


def _compute_error_ratio(predictions: Array, results: Array) -> float:
    """Return the mismatch count, relative to that of the best constant prediction."""
    baseline = len(results) - np.bincount(results).max()
    return float(np.count_nonzero(predictions != results) / baseline) if baseline else np.inf


def _compute_mutual_information(predictions: Array, results: Array) -> float:
    """Return the mutual information of `predictions` and `results` in nats, times the row count."""
    pairs = predictions * (results.max() + 1) + results
    return len(results) * (
        _compute_entropy(predictions) + _compute_entropy(results) - _compute_entropy(pairs)
    )


def _compute_function_information(arguments: Array, results: Array) -> float | None:
    """Return the log odds against independence if `results` are a function of `arguments`.

    Both are dense codes. The first row of each argument defines the function, and each other row
    confirms it.
    """
    if _compute_error_ratio(_predict_modes(arguments, results), results) > _MAX_ERROR_RATIO:
        return None
    argument_count = arguments.max() + 1
    return float(
        (len(results) - argument_count) * _compute_entropy(results) - np.log(argument_count)
    )


def _compute_entropy(codes: Array) -> float:
    probabilities = np.unique(codes, return_counts=True)[1] / len(codes)
    return float(-(probabilities * np.log(probabilities)).sum())


def _is_noisy_copy(codes: Array, classes: Array, min_information: float) -> bool:
    """Whether `codes` are a function of `classes` with mismatches.

    The error is balanced over the function's values, so a copy of a rare class is also detected.
    """
    predictions = _predict_modes(classes, codes)
    counts = np.bincount(predictions)
    is_frequent = counts >= _MIN_ROWS // 2
    if (value_count := is_frequent.sum()) < 2:
        return False
    error_rates = np.bincount(predictions, predictions != codes)[is_frequent] / counts[is_frequent]
    function_cost = (classes.max() + 1) * np.log(np.count_nonzero(counts))
    return bool(
        error_rates.mean() <= _MAX_NOISY_ERROR_RATIO * (1 - 1 / value_count)
        and _compute_mutual_information(predictions, codes) - function_cost > min_information
    )


def _is_noisy_monotonic_copy(ranks: Array) -> bool:
    """Whether `ranks`, in label order, are monotonic after the removal of a few rows."""
    baseline = len(ranks) - np.bincount(ranks).max()
    if baseline < 2 * _MIN_ROWS or ranks.max() < _MAX_CATEGORY_CODES:
        return False
    for sequence in (ranks, -ranks):
        # Patience sorting finds the length of the longest non-decreasing subsequence.
        tails: list[int] = []
        for rank in sequence.tolist():
            index = bisect_right(tails, rank)
            tails[index : index + 1] = [rank]
        if len(ranks) - len(tails) <= _MAX_NOISY_ERROR_RATIO * baseline:
            return True
    return False


def _has_noisy_thresholds(ranks: Array, classes: Array, min_information: float) -> bool:
    """Whether `classes` are intervals of `ranks`, with mismatches at random positions.

    A predictive feature has mismatches near the thresholds, whereas a noisy copy has uniformly
    distributed mismatches.
    """
    order = np.argsort(ranks, kind="stable")
    ranks, classes, counts = ranks[order], classes[order], np.bincount(ranks)
    positions = (counts.cumsum() - (counts + 1) // 2)[ranks]
    bin_size = max(_MIN_ROWS_PER_BIN, len(ranks) // _MAX_BINS)
    predictions = _predict_modes(positions // bin_size, classes)
    if _compute_error_ratio(predictions, classes) > 3 * _MAX_NOISY_ERROR_RATIO:
        return False
    _refine_thresholds(predictions, ranks, classes, bin_size)
    is_mismatch = predictions != classes
    if is_mismatch.any() and len(ranks) < _MIN_NOISY_THRESHOLD_ROWS:
        return False
    # With rare classes, a few mismatches are a large fraction of the baseline mismatch count.
    max_ratio = _MAX_NOISY_ERROR_RATIO * (2 if is_mismatch.mean() < _MAX_RARE_MISMATCH_RATE else 1)
    if _compute_error_ratio(predictions, classes) > max_ratio:
        return False
    boundaries = np.flatnonzero(np.diff(predictions)) + 0.5
    function_cost = len(boundaries) * np.log(len(ranks) / bin_size * (classes.max() + 1))
    if _compute_mutual_information(predictions, classes) - function_cost <= min_information:
        return False
    distances = np.abs(positions[:, None] - boundaries).min(axis=1)
    is_far = np.zeros(len(ranks), bool)
    for prediction in np.unique(predictions):
        mask = predictions == prediction
        is_far[mask] = distances[mask] >= np.median(distances[mask])
    # Half of the random mismatches are in the half of the rows that is farther from a threshold.
    return bool(4 * (is_mismatch & is_far).sum() > is_mismatch.sum())


def _refine_thresholds(predictions: Array, ranks: Array, classes: Array, radius: int) -> None:
    """Move each step of `predictions` by up to `radius` rows, to minimize the mismatches."""
    steps = np.flatnonzero(np.diff(predictions)) + 1
    for step, below, above in zip(steps, predictions[steps - 1], predictions[steps], strict=True):
        start, stop = max(int(step) - radius, 0), min(int(step) + radius, len(ranks) - 1)
        window = classes[start:stop]
        gains = np.cumsum((window == below).astype(np.int64) - (window == above))
        # A threshold cannot lie between equal values.
        gains = np.where(np.diff(ranks[start : stop + 1]) > 0, gains, -len(ranks))
        if len(gains):
            cut = start + int(gains.argmax()) + 1
            predictions[cut:step], predictions[step:cut] = above, below


def _is_jittered_copy(values: Array, classes: Array) -> bool:
    """Whether `values` are a constant per class plus negligible noise."""
    counts = np.bincount(classes)
    means = np.bincount(classes, values) / counts
    is_frequent = counts > _MIN_ROWS_PER_VALUE
    if len(values) < _MIN_ROWS or is_frequent.sum() < 2:
        return False
    variances = np.bincount(classes, np.square(values - means[classes])) / np.maximum(counts - 1, 1)
    deviation = np.sqrt(np.average(variances[is_frequent], weights=counts[is_frequent]))
    return bool(np.diff(np.sort(means[is_frequent])).max() > _MIN_CLASS_SEPARATION * deviation)


def _is_numeric_transform(values: Array, ranks: Array, labels: Array) -> bool:
    """Whether `values` are an affine, monotonic or unimodal function of the sorted `labels`."""
    correlation = abs(np.corrcoef(values, labels)[0, 1])
    if len(values) < _MIN_ROWS:
        return bool(len(values) > _MIN_ROWS_PER_VALUE and correlation > 1 - 1e-9)
    rank_correlation = abs(np.corrcoef(ranks, _encode_values(labels))[0, 1])
    # One shared outlier can bring the correlation of unrelated columns close to 1.
    if max(correlation, rank_correlation) > _MIN_CORRELATION and rank_correlation > 0.99:
        return True
    directions = np.sign(np.diff(values))
    directions = directions[directions != 0]
    max_turn_count = (len(directions) >= 50) + _MAX_ERROR_RATIO * len(directions) // 2 * 2
    return len(directions) >= _MIN_ROWS - 1 and bool(
        np.count_nonzero(np.diff(directions)) <= max_turn_count
    )


def _is_binned_copy(codes: Array, labels: Array) -> bool:
    """Whether `codes` partition the sorted `labels` into adjacent intervals.

    If the labels were derived from the codes, the intervals would overlap or be non-contiguous.
    """
    boundaries = np.flatnonzero(np.diff(codes))
    if len(boundaries) != codes.max() or len(codes) - np.bincount(codes).max() < _MIN_ROWS // 2:
        return False
    if len(codes) < _MIN_ROWS_PER_VALUE * (len(boundaries) + 1):
        return False
    distinct = np.unique(labels)
    spacings, ratios = np.diff(distinct), []
    for index in distinct.searchsorted(labels[boundaries]).clip(max=len(spacings) - 1):
        nearby_spacings = np.append(
            spacings[max(index - 5, 0) : index], spacings[index + 1 : index + 6]
        )
        ratios.append(spacings[index] / nearby_spacings.mean() if len(nearby_spacings) else 1)
    return bool(np.median(ratios) < _MAX_BIN_GAP_RATIO)


def _determines_labels(
    values: Array, classes: Array, is_class: bool, is_categorical: bool, min_information: float
) -> bool:
    """Whether `classes` is a lookup, threshold or missing-value function of `values`.

    `classes` holds the dense codes of the labels. NaN counts as a distinct value.
    """
    if len(classes) < 2 * _MIN_ROWS or len(classes) - np.bincount(classes).max() < _MIN_ROWS // 2:
        return False
    codes = _encode_values(values)
    if (_compute_function_information(codes, classes) or 0) > min_information:
        return True
    if not is_class and not _is_discrete(classes):
        return False
    # Test whether the missing-value mask or the mask of the mode is a noisy copy of the classes.
    for mask in (np.isnan(values), codes == np.bincount(codes).argmax()):
        if _is_noisy_copy(mask.astype(np.int64), classes, min_information):
            return is_class
    if not is_categorical:
        return _has_exact_thresholds(codes, classes, min_information) or _has_noisy_thresholds(
            codes, classes, min_information
        )
    predictions = _predict_modes(codes, classes)
    function_cost = (codes.max() + 1) * np.log(classes.max() + 1)
    return bool(
        _compute_error_ratio(predictions, classes) <= _MAX_NOISY_ERROR_RATIO
        and _compute_mutual_information(predictions, classes) - function_cost > min_information
    )


def _has_exact_thresholds(ranks: Array, classes: Array, min_information: float) -> bool:
    """Whether `classes` are a few intervals of `ranks`. A mismatch adds two intervals."""
    # Ties are shuffled, so that a value with several classes adds many intervals.
    order = np.lexsort((np.random.default_rng(0).random(len(ranks)), ranks))
    boundary_count = np.count_nonzero(np.diff(classes[order]))
    mismatch_count = _MAX_ERROR_RATIO * (len(classes) - np.bincount(classes).max())
    function_cost = boundary_count * np.log(len(classes))
    return bool(
        boundary_count <= 2 * (classes.max() + mismatch_count)
        and len(classes) * _compute_entropy(classes) - function_cost > min_information
    )
