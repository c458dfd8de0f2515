"""Selects each set's event-time column, preferring the candidate that masks more future rows."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_all_true, is_text
from gnnspec.data.dataset import Array, DataError
from gnnspec.data.event_times import list_time_candidates
from gnnspec.data.numbers import read_numbers
from gnnspec.data.table import TIME, format_list, normalize_name
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSchema, InferredSet

_MIN_LABEL_COVERAGE = 0.9
"""A date with lower label coverage, such as a cancellation date, leaks the outcome."""
_MIN_CONTEXT_COVERAGE = 0.5
_MIN_INSTANT = 1e7
"""Lower bound on the magnitude of Unix timestamps and YYYYMMDD dates."""
_UNIX_EPOCH_SERIAL_DAY = 25_569
_BIRTH_PATTERN = re.compile(r"birth|born|^dob$")
_HEAD_ROWS = 256
_DATE_LIKE_PATTERN = (
    r"^\D{0,10}\d{1,2}[^\d.]{1,12}(\d\d?\D)?(19|20)\d\d(\D|$)|^(19|20)\d\d[^\d.]+\d"
    r"|^(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d"
)
"""Matches a year preceded or followed by a day or month, or a YYYYMMDDhhmm timestamp."""
_STEP_PATTERN = re.compile(r"year|quarter|period|step|timestep|epoch|tick|t")

_Times = dict[str, Array]


def select_time_columns(
    schema: InferredSchema, target_sets: Collection[InferredSet], overrides: Mapping[str, str]
) -> None:
    """Set `time_column` of each set. `overrides` maps set names to a column name or `none`."""
    names = {inferred_set.name for inferred_set in schema.all_sets}
    if unknown_names := [name for name in overrides if name not in names]:
        raise DataError(
            f"--at: there is no set {format_list(unknown_names)}; "
            f"the sets are {format_list(sorted(names))}"
        )
    candidates = {inferred_set: _read_candidates(inferred_set) for inferred_set in schema.all_sets}
    label_times: _Times = {}
    for inferred_set in sorted(candidates, key=lambda item: item not in target_sets):
        instants, periods = candidates[inferred_set]
        if inferred_set.name in overrides:
            column = _resolve_override(inferred_set, overrides[inferred_set.name])
        elif inferred_set in target_sets:
            others = [times for other, times in candidates.items() if other is not inferred_set]
            column = _select_label_time(inferred_set, instants, periods, others)
        else:
            column = _select_context_time(inferred_set, instants, periods, label_times)
        if not column and inferred_set.name not in overrides:
            has_other_time = any(x[0] for s, x in candidates.items() if s is not inferred_set)
            _reject_incomplete_time(
                inferred_set, instants, target_sets, bool(label_times), has_other_time
            )
            if label_times and not instants:
                _reject_unknown_time_format(inferred_set)
        if column and inferred_set in target_sets:
            label_times[column] = read_numbers(inferred_set.table, column)
        inferred_set.time_column = column
        inferred_set.date_columns = list(instants)
        inferred_set.declares_time = bool(column or instants or periods)
        rejected_columns = [name for name in (instants or periods) if name != column]
        if (
            inferred_set.name not in overrides
            and rejected_columns
            and (column or label_times or instants)
        ):
            choice = f"`{column}` is the event time" if column else "the rows have no event time"
            inferred_set.notes.append(
                f"{choice}; if it is {format_list(rejected_columns)}, change `at`"
            )


def _reject_incomplete_time(
    inferred_set: InferredSet,
    instants: _Times,
    target_sets: Collection[InferredSet],
    has_timed_labels: bool,
    has_other_time: bool,
) -> None:
    """Reject a date with many empty cells if ignoring it would expose later rows to labels."""
    names = [name for name in instants if not _BIRTH_PATTERN.search(normalize_name(name))]
    if inferred_set in target_sets:
        label_mask = inferred_set.compute_label_mask()
        names = [
            name
            for name in names
            if has_other_time
            and np.isfinite(instants[name][label_mask]).mean() >= _MIN_CONTEXT_COVERAGE
        ]
    elif not has_timed_labels:
        return
    if names:
        option = f"--at {inferred_set.name}="
        raise DataError(
            f"{inferred_set.table.file}: the time column candidate `{names[0]}` "
            "has too many missing values"
            f"\nhelp: add the missing timestamps, pass `{option}{names[0]}` to use the column, "
            f"or pass `{option}none` if the rows have no event time"
        )


def _reject_unknown_time_format(inferred_set: InferredSet) -> None:
    """Reject a set that would be always visible, although each cell of a column has a year."""
    table = inferred_set.table
    for name in (name for name in table.names if name not in inferred_set.keys):
        cells = table[name][:_HEAD_ROWS].drop_null()
        if _BIRTH_PATTERN.search(normalize_name(name)) or not (
            is_text(cells) or pa.types.is_integer(cells.type)
        ):
            continue
        has_year = pc.match_substring_regex(cells.cast(pa.string()), _DATE_LIKE_PATTERN)
        if len(cells) and is_all_true(has_year):
            raise table.make_cell_error(
                0,
                name,
                f"`{cells[0]}` could be an event time, but is not in a known date format",
                f"write dates as 2024-01-31, or pass `--at {inferred_set.name}=none` if the rows "
                "have no event time",
            )


def _read_candidates(inferred_set: InferredSet) -> tuple[_Times, _Times]:
    """Return the columns that hold timestamps, and those that hold either periods or features."""
    table, instants, periods = inferred_set.table, _Times(), _Times()
    excluded = [*inferred_set.keys, *inferred_set.split_columns]
    excluded += (name for target in inferred_set.targets for name in target.columns)
    while names := list_time_candidates(table, excluded):
        instant_names = list_time_candidates(table, excluded, include_periods=False)
        for name in names:
            # An unparsable column remains a candidate, so that the loader reports the invalid cell.
            values = np.zeros(table.count)
            with suppress(DataError):
                values = read_numbers(table, name).astype(np.float64)
            if np.isfinite(values).any():
                is_instant = name in instant_names or np.nanmedian(values) > _MIN_INSTANT
                (instants if is_instant else periods)[name] = values
        excluded += names
    return instants, periods


def _resolve_override(inferred_set: InferredSet, name: str) -> str | None:
    column = inferred_set.table.find_column(name)
    if column is None and name != "none":
        raise inferred_set.table.make_missing_column_error(name, "for --at")
    return column


def _select_label_time(
    inferred_set: InferredSet,
    instants: _Times,
    periods: _Times,
    other_candidates: list[tuple[_Times, _Times]],
) -> str | None:
    """Select the conventionally named column, or else the column with the earliest times."""
    label_mask = inferred_set.compute_label_mask()

    def filter_eligible_times(times: _Times) -> _Times:
        return {
            name: values
            for name, values in times.items()
            if np.isfinite(values[label_mask]).sum() >= _MIN_LABEL_COVERAGE * label_mask.sum()
            and not _BIRTH_PATTERN.search(normalize_name(name))
        }

    eligible_times = filter_eligible_times(instants) or {
        name: values
        for name, values in filter_eligible_times(periods).items()
        if _is_edge_step(inferred_set, name)
        or any(
            _overlaps_time_range(values, other_instants)
            or _has_same_unit_suffix(name, other_periods | other_instants)
            for other_instants, other_periods in other_candidates
        )
    }
    return min(
        eligible_times,
        key=lambda name: (
            normalize_name(name.partition("+")[0]) not in TIME,
            np.nanmedian(eligible_times[name]),
            name,
        ),
        default=None,
    )


def _select_context_time(
    inferred_set: InferredSet, instants: _Times, periods: _Times, label_times: _Times
) -> str | None:
    """Select the latest of the most complete columns, which delays each row's visibility most."""
    eligible_times = {
        name: values
        for name, values in instants.items()
        if np.isfinite(values).mean() >= _MIN_CONTEXT_COVERAGE
    } or {
        name: values
        for name, values in periods.items()
        if _has_same_unit_suffix(name, label_times)
        or _overlaps_time_range(values, label_times)
        or (
            np.nanmin(values) > _UNIX_EPOCH_SERIAL_DAY
            and _overlaps_time_range((values - _UNIX_EPOCH_SERIAL_DAY) * 86_400, label_times)
        )
        or (label_times and _is_edge_step(inferred_set, name))
    }

    def rank_column(name: str) -> tuple[bool, float, str]:
        values = eligible_times[name]
        is_complete = bool(np.isfinite(values).mean() >= _MIN_LABEL_COVERAGE)
        return is_complete, np.nanmedian(values), name

    return max(eligible_times, key=rank_column, default=None)


def _is_edge_step(inferred_set: InferredSet, name: str) -> bool:
    return isinstance(inferred_set, InferredEdgeSet) and bool(
        _STEP_PATTERN.fullmatch(normalize_name(name))
    )


def _overlaps_time_range(values: Array, times: _Times) -> bool:
    return any(
        np.nanmin(other) <= np.nanmax(values) and np.nanmin(values) <= np.nanmax(other)
        for other in times.values()
    )


def _has_same_unit_suffix(name: str, times: _Times) -> bool:
    """Whether `name` ends in the same word as one of `times`, like `signup_day` and `order_day`."""
    last_words = [
        [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)[-1:]]
        for column in (name, *times)
        for part in column.split("+")
    ]
    return last_words[0] != ["time"] and last_words[0] in last_words[name.count("+") + 1 :]
