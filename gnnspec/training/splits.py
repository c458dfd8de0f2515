"""Strategies for assigning rows to the training, validation and test splits."""

import numpy as np
from numpy.typing import NDArray

from gnnspec.core.settings import FoldSplit, RandomSplit, TimeSplit
from gnnspec.data import DataError, parse_time
from gnnspec.data.dataset import Array, Indices, Mask

SplitIds = NDArray[np.int8]
"""The split ID of each row, or `NO_SPLIT`."""

NO_SPLIT, TRAIN, VAL, TEST = -1, 0, 1, 2


def assign_random_splits(strata: Indices, split: RandomSplit, rng: np.random.Generator) -> SplitIds:
    """Split each stratum proportionally, with at least one of its rows in the training split."""
    shuffled = rng.permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    rank = np.arange(len(strata)) - starts.repeat(sizes)
    quantile = np.where(rank == 0, 0, (rank + rng.random(len(sizes)).repeat(sizes)))
    quantile /= sizes.repeat(sizes)
    split_ids = np.empty(len(strata), np.int8)
    max_held_out = len(strata) - len(sizes)
    split_ids[order[np.argsort(quantile, kind="stable")]] = _assign_contiguous_splits(
        len(strata), split, max_held_out
    )
    return split_ids


def assign_fold_splits(strata: Indices, split: FoldSplit, seed: int) -> SplitIds:
    shuffled = np.random.default_rng(split.seed).permutation(len(strata))
    folds = np.empty(len(strata), np.int64)
    folds[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(len(strata))
    distance = (folds - (seed if split.fold is None else split.fold)) % split.folds
    return np.select([distance == 0, distance == 1], [TEST, VAL], TRAIN).astype(np.int8)


def assign_priority_splits(priorities: Array, split: RandomSplit) -> SplitIds:
    """Hold out the rows with the highest `priorities`."""
    split_ids = np.empty(len(priorities), np.int8)
    split_ids[np.argsort(priorities)] = _assign_contiguous_splits(
        len(priorities), split, max(len(priorities) - 1, 0)
    )
    return split_ids


def assign_group_splits(groups: Indices, split: RandomSplit, rng: np.random.Generator) -> SplitIds:
    """Assign each group to one split. Oversized groups are assigned to the training split first."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    min_fraction = min((fraction for fraction in (split.val, split.test) if fraction), default=0)
    is_small = sizes <= min_fraction * len(groups) / 2
    order = rng.permutation(len(sizes))
    order = order[np.argsort(is_small[order], kind="stable")]
    ordered_ids = _assign_contiguous_splits(len(groups), split, len(groups) - 1)[
        sizes[order].cumsum() - sizes[order]
    ]
    requested = [
        split_id for split_id, fraction in ((TEST, split.test), (VAL, split.val)) if fraction
    ]
    if not np.isin(requested, ordered_ids).all():
        # A large group spans a whole split. Hold out the smallest groups, at least one per split.
        order = order[np.argsort(sizes[order], kind="stable")]
        ordered_ids, start = np.full(len(sizes), TRAIN, np.int8), 0
        for index, split_id in enumerate(requested):
            row_count = len(groups) * (split.test if split_id == TEST else split.val)
            end = start + int(sizes[order[start:]].cumsum().searchsorted(row_count, "right"))
            end = min(max(min(end, len(sizes) - len(requested) + index), start + 1), len(sizes) - 1)
            ordered_ids[start:end], start = split_id, max(start, end)
    split_ids = np.empty(len(sizes), np.int8)
    split_ids[order] = ordered_ids
    return split_ids[group]


def assign_temporal_splits(
    times: Array, split: TimeSplit, label_mask: Mask | None = None
) -> SplitIds:
    """Split by timestamp. Equal timestamps share a split, and NaN maps to `NO_SPLIT`.

    Fractions count the rows in `label_mask`, by default all.
    """
    label_times = times if label_mask is None else times[label_mask]
    sorted_times = np.append(np.sort(label_times[~np.isnan(label_times)]), np.inf)
    # A fraction never holds out the earliest time, which would leave no training rows.
    second_time_index = int(sorted_times[:-1].searchsorted(sorted_times[0], "right"))

    def resolve_start_time(boundary: float | str, end: float) -> float:
        if isinstance(boundary, str):
            return parse_time(boundary)
        if boundary >= 1:
            return boundary
        row_count = _convert_fraction_to_count(len(sorted_times) - 1, boundary)
        index = max(int(sorted_times.searchsorted(end)) - row_count, second_time_index)
        return min(float(sorted_times[index]), end)

    test_start = resolve_start_time(split.test, np.inf)
    val_start = resolve_start_time(split.val, test_start)
    if val_start > test_start:
        raise DataError(
            "in `split = time(...)`, `val` starts after `test`"
            f": val = {split.val}, test = {split.test}"
        )
    conditions = [times >= test_start, times >= val_start, times < val_start]
    return np.select(conditions, [TEST, VAL, TRAIN], NO_SPLIT).astype(np.int8)


def _convert_fraction_to_count(count: int, fraction: float) -> int:
    return max(1, round(count * fraction)) if fraction else 0


def _assign_contiguous_splits(count: int, split: RandomSplit, max_held_out: int) -> SplitIds:
    """Return the split ID of each of `count` positions, holding out at most `max_held_out`."""
    test_count = min(_convert_fraction_to_count(count, split.test), max_held_out)
    val_count = min(_convert_fraction_to_count(count, split.val), max_held_out - test_count)
    return np.repeat(
        np.array([TRAIN, VAL, TEST], np.int8),
        [count - val_count - test_count, val_count, test_count],
    )
