"""Delays events with day or month resolution if the label times have a finer resolution."""

from dataclasses import replace
from functools import partial

import numpy as np

from gnnspec.core.schema import GLOBAL
from gnnspec.data import disk
from gnnspec.data.ages import MIN_UNIX_SECONDS, SECONDS_PER_DAY
from gnnspec.data.dataset import Array, DataError, Dataset
from gnnspec.runtime.binding import Binding

_END_OF_DAY_SECONDS = SECONDS_PER_DAY - 1e-3
_MONTH_COUNTS = {"year": 12, "quarter": 3, "month": 1}
_PERIODS = (*_MONTH_COUNTS, "week")
_FIRST_MONDAY_SECONDS = 4 * SECONDS_PER_DAY
_MAX_MIDNIGHT_RATIO = 2
_MIN_GRID_ROWS = 3
_MAX_SAMPLE_ROWS = 1_000_000
_MAX_PERIOD_SAMPLE_ROWS = 10_000
_MAX_UNIX_SECONDS = 1e11


def round_up_event_times(
    dataset: Dataset, label_sets: tuple[str, ...], binding: Binding
) -> Dataset:
    """Shift coarse event times to the end of their period, to prevent temporal leakage."""
    if not dataset.is_causal:
        return dataset
    # A run whose binding has only `end of day` was trained without the other delays.
    is_stored = binding.get_decision("source", "end of day") is not None
    dated_sets = binding.resolve_decision(
        "source", "end of day", partial(_list_date_only_sets, dataset, label_sets)
    )
    mixed_sets: list[str] = binding.resolve_decision(
        "source",
        "midnight is a date",
        lambda: [] if is_stored else _list_mixed_precision_sets(dataset, label_sets),
    )
    periods: dict[str, str] = binding.resolve_decision(
        "source",
        "periods",
        lambda: {} if is_stored else _find_periods(dataset, label_sets),
    )
    nodes, edges, notes = dict(dataset.nodes), dict(dataset.edges), dataset.notes
    unsorted_sets = []
    # With a negative UTC offset, the labels' local day ends after the UTC day.
    lag = binding.get_decision("source", "utc lag") or 0
    for name in (
        name for name in dataset.timed_sets if name in (*dated_sets, *mixed_sets, *periods)
    ):
        times = dataset.sets[name].time
        assert times is not None
        period = periods.get(name, "day")
        if name in periods:
            times = _compute_period_starts(times, period, 1) - 1e-3 + lag
            subject = f"`{dataset.time_columns[name]}` names a {period}, so a row of `{name}`"
        elif name in dated_sets:
            times = times // SECONDS_PER_DAY * SECONDS_PER_DAY + _END_OF_DAY_SECONDS + lag
            subject = f"`{dataset.time_columns[name]}` has no time of day, so a row of `{name}`"
        elif (is_date := times % SECONDS_PER_DAY == 0).any():
            times = times + is_date * (_END_OF_DAY_SECONDS + lag)
            unsorted_sets.append(name)
            subject = f"a row of `{name}` whose `{dataset.time_columns[name]}` has no time of day"
        else:
            continue
        if name in edges:
            edges[name] = replace(edges[name], time=times)
        else:
            nodes[name] = replace(nodes[name], time=times)
        notes += (f"{subject} is visible from the end of its {period}",)
    return replace(dataset, nodes=nodes, edges=edges, notes=notes, unsorted_sets=(*unsorted_sets,))


def _list_date_only_sets(dataset: Dataset, label_sets: tuple[str, ...]) -> list[str]:
    for name in label_sets:
        _check_label_times(dataset, name)
    times = _get_context_times(dataset, label_sets)
    return [name for name, values in times.items() if not _has_time_of_day(values)]


def _list_mixed_precision_sets(dataset: Dataset, label_sets: tuple[str, ...]) -> list[str]:
    """Return the sets in which a time at midnight is probably a date without a time of day."""
    times = _get_context_times(dataset, label_sets)
    return [
        name
        for name, values in times.items()
        if _has_time_of_day(values) and not _is_midnight_a_sample_time(*_count_times_of_day(values))
    ]


def _find_periods(dataset: Dataset, label_sets: tuple[str, ...]) -> dict[str, str]:
    """Return the calendar period that each set's times align to, unless label times also do."""

    def is_aligned(times: Array, period: str) -> bool:
        times = times[:: 1 + len(times) // _MAX_PERIOD_SAMPLE_ROWS]
        return np.array_equal(times, _compute_period_starts(times, period, 0), equal_nan=True)

    periods, label_times = {}, _list_label_times(dataset, label_sets)
    for name, times in _get_unlabeled_times(dataset, label_sets).items():
        period = next((x for x in _PERIODS if is_aligned(times, x)), None)
        # One date on the first of a month is insufficient to infer a period.
        if (
            period
            and np.nanmin(times) < np.nanmax(times)
            and not all(is_aligned(x, period) for x in label_times)
        ):
            periods[name] = period
    return periods


def _compute_period_starts(times: Array, period: str, offset: int) -> Array:
    """Return the Unix start time of the period of each of `times`, shifted by `offset` periods."""
    if period == "week":
        length = 7 * SECONDS_PER_DAY
        return np.asarray(times - (times - _FIRST_MONDAY_SECONDS) % length + offset * length)
    month_count = _MONTH_COUNTS[period]
    is_valid = np.abs(times) < _MAX_UNIX_SECONDS
    seconds = np.where(is_valid, times, 0).astype("datetime64[s]")
    months = (
        seconds.astype("datetime64[M]").astype(np.int64) // month_count + offset
    ) * month_count
    starts = months.astype("datetime64[M]").astype("datetime64[s]").astype(np.float64)
    return np.where(is_valid, starts, np.nan)


def _list_label_times(dataset: Dataset, label_sets: tuple[str, ...]) -> list[Array]:
    times = (dataset.sets[name].time for name in label_sets if name in dataset.timed_sets)
    return [values for values in times if values is not None]


def _get_context_times(dataset: Dataset, label_sets: tuple[str, ...]) -> dict[str, Array]:
    """Return the Unix times of the sets without labels, if a label has a time of day."""
    has_time_of_day = any(map(_has_time_of_day, _list_label_times(dataset, label_sets)))
    return _get_unlabeled_times(dataset, label_sets) if has_time_of_day else {}


def _get_unlabeled_times(dataset: Dataset, label_sets: tuple[str, ...]) -> dict[str, Array]:
    times = {n: x for n in dataset.timed_sets if (x := dataset.sets[n].time) is not None}
    # The endpoints of a labeled edge must be visible at that edge's time.
    labeled_edges = [dataset.edges[name] for name in label_sets if name in dataset.edges]
    exempt_sets = {GLOBAL, *label_sets, *(n for x in labeled_edges for n in (x.source, x.target))}
    return {
        name: values
        for name, values in times.items()
        if name not in exempt_sets and np.fmax.reduce(values, initial=0) > MIN_UNIX_SECONDS
    }


def _check_label_times(dataset: Dataset, name: str) -> None:
    """Reject a date on the same day as date-times, since their order is undefined.

    A labeled row's single timestamp is both its input cutoff and its event time for other rows.
    """
    times = dataset.sets[name].time
    if name == GLOBAL or times is None or not np.fmax.reduce(times, initial=0) > MIN_UNIX_SECONDS:
        return
    midnight_count, other_count = _count_times_of_day(times)
    if not other_count or midnight_count <= _MAX_MIDNIGHT_RATIO * (other_count + _MIN_GRID_ROWS):
        return
    days, seconds = np.divmod(times, SECONDS_PER_DAY)
    if len(shared_days := np.intersect1d(days[seconds == 0], days[seconds > 0])):
        raise DataError(
            f"`{name}`, column `{dataset.time_columns[name]}`: some rows of "
            f"{np.datetime64(int(shared_days[0]), 'D')} have a time of day and others have none, "
            "so their order is unknown\nhelp: add the missing times, or write only dates"
        )


def _count_times_of_day(times: Array) -> tuple[int, int]:
    """Return the number of sampled times at midnight, and at the most frequent other time."""
    seconds = times[:: 1 + len(times) // _MAX_SAMPLE_ROWS] % SECONDS_PER_DAY
    counts = np.unique(seconds[seconds > 0], return_counts=True)[1]
    return int((seconds == 0).sum()), int(counts.max(initial=0))


def _is_midnight_a_sample_time(midnight_count: int, other_count: int) -> bool:
    """Whether midnight is a regular sample time, as in hourly data."""
    return other_count >= _MIN_GRID_ROWS and midnight_count <= _MAX_MIDNIGHT_RATIO * other_count


def _has_time_of_day(times: Array) -> bool:
    return any(
        (times[rows] % SECONDS_PER_DAY > 0).any() for rows in disk.iterate_slices(len(times))
    )
