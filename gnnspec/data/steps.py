"""Detects the step column of a wide series table, and sorts the table's rows by that column."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from gnnspec.data.cells import is_text, read_normalized_column
from gnnspec.data.dataset import Array, DataError
from gnnspec.data.numbers import compute_numeric_fraction, read_numbers, read_times
from gnnspec.data.ordering import mark_run_starts
from gnnspec.data.table import TIME, Table, normalize_name
from gnnspec.data.times import is_date_column

_CALENDAR_UNITS = ("year", "quarter", "month", "week", "day", "hour", "minute")
_INDEX_NAMES = ("", "unnamed 0")
STEP = (*TIME, "step", "time step", "period", "t", *_CALENDAR_UNITS, *_INDEX_NAMES)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?:FY ?)?(?P<year>\d{4})"
_SHORT_YEAR = r"(?:FY ?|')?(?P<year>\d{4}|\d\d)"
_PERIOD_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/_. ]*[QHSMWP](?P<number>\d\d?)",
        rf"[QHSMWP](?P<number>\d\d?)[-/_, ]+{_SHORT_YEAR}",
        rf"(?P<number>\d)[QH][-/_ ]*{_SHORT_YEAR}",
        rf"(?P<number>\d\d?)[-/]{_YEAR}",
        r"(?P<prefix>[^\W\d]+)[-# ]*(?P<number>\d+)",
    )
]
"""Match `2020Q1`, `Q1 2020`, `1Q20`, `03/2020` and `week 3`."""


def find_step_column(table: Table, headers: Collection[str] = ()) -> str | None:
    """Detect the step column by name, or else by content. `headers` lists the value columns."""
    names = [name for name in table.names if name not in headers]
    named = [column for name in STEP if (column := table.find_column(name)) in names]
    index_columns = {table.find_column(name) for name in _INDEX_NAMES}
    # pandas writes its row numbers in file order, so any other step column takes precedence.
    if explicit := [name for name in named if name not in index_columns]:
        return explicit[0]
    others = [name for name in names if name not in index_columns]
    if date_column := next((name for name in others if is_date_column(table[name][:1])), None):
        return date_column
    first = next((name for name in table.names if name not in index_columns), None)
    for name in others if headers else others[:1]:
        if _is_step_sequence(table, name, is_first=name == first and bool(headers)):
            return name
    return next(iter(named), None)


def _is_step_sequence(table: Table, name: str, is_first: bool) -> bool:
    """Whether a non-value column holds steps. The first column has a less strict criterion."""
    column = read_normalized_column(table, name)
    if column.null_count or table.count < 2:
        return False
    if compute_numeric_fraction(table, name) == 0:
        return is_first or _parse_periods(column) is not None
    try:
        values = read_numbers(table, name).astype(np.float64)
    except DataError:
        return False
    differences, intervals = np.diff(values), np.diff(np.sort(values))
    is_regular = intervals[0] > 0 and (intervals == intervals[0]).all()
    return bool(is_first and (is_regular or (differences > 0).all() or (differences < 0).all()))


def list_step_columns(table: Table, headers: Collection[str]) -> list[str]:
    """Return the columns that order the rows: one, or several such as `year` and `quarter`."""

    def infer_columns() -> list[str]:
        name = find_step_column(table, headers)
        calendar = [table.find_column(unit) for unit in _CALENDAR_UNITS]
        columns = [column for column in calendar if column and column not in headers]
        if name not in columns:
            return [] if name is None else [name]
        date_columns = [n for n in table.names if n not in headers and is_date_column(table[n][:1])]
        return date_columns[-1:] or columns

    stored = table.resolve_decision("step columns", infer_columns)
    columns = [column for name in stored if (column := table.find_column(name)) is not None]
    if stored and len(columns) == len(stored):
        return columns
    if not (columns := infer_columns()) and stored and stored[0] not in _INDEX_NAMES:
        raise table.make_missing_column_error(stored[0], "for the order of the steps")
    return columns


def read_steps(table: Table, columns: list[str]) -> tuple[Array, Array, pa.Array]:
    """Return the sorted steps as `[steps, keys]`, their row indices, and their labels."""
    if not columns:
        steps = np.arange(table.count)
        return steps[:, None], steps, pa.array(steps)
    keys = np.column_stack([_read_step_keys(table, name) for name in columns])
    if keys.shape[1] == 1 and table.count > 3 and _is_cyclic(table, columns[0]):
        keys = _unwrap_cycle(keys[:, 0])[:, None]
    order = np.lexsort(keys.T[::-1])
    keys, name = keys[order], columns[-1]
    if not (is_first := np.any([mark_run_starts(key) for key in keys.T], axis=0)).all():
        duplicate = int(is_first.argmin())
        raise table.make_cell_error(
            order[duplicate], name, f"{table.locate(order[duplicate - 1])} has the same time"
        )
    if keys.shape[1] > 1:
        return keys, order, pa.array(np.arange(table.count))
    times = keys[:, 0]
    intervals = np.diff(times)
    # Months and years vary slightly in length, whereas a missing row doubles an interval.
    if len(intervals) and intervals.max() > 1.5 * np.median(intervals):
        location = table.format_location(order[intervals.argmax() + 1], name)
        table.notes.append(f"{location}: steps are missing before this row; each row is one step")
    if is_date_column(read_normalized_column(table, name)):
        return keys, order, pa.array((times * 1e6).round().astype("datetime64[us]"))
    return keys, order, pa.array(times if (times % 1).any() else times.astype(np.int64))


def _is_cyclic(table: Table, name: str) -> bool:
    """Whether column `name` counts a cyclic calendar unit, such as months or weeks."""
    label, units = str(table[name][0]).strip().lower(), _CALENDAR_UNITS[1:]
    return normalize_name(name) in units or label.startswith((*_MONTHS, *units))


def _unwrap_cycle(steps: Array) -> Array:
    """Unwrap `steps`, ascending or descending, where they wrap around to 0 or 1."""
    differences = np.diff(steps)
    direction = 1 if (differences == 1).sum() >= (differences == -1).sum() else -1
    breaks = np.flatnonzero(differences != direction)
    if not 0 < 2 * len(breaks) < len(differences) or (differences[breaks] * direction >= 0).any():
        return steps
    is_restart = np.isin(steps[breaks + (direction == 1)], (0, 1)).all()
    return np.asarray(steps[0] + direction * np.arange(len(steps))) if is_restart else steps


def _read_step_keys(table: Table, name: str) -> Array:
    column = read_normalized_column(table, name)
    if not is_text(column) or column.null_count or is_date_column(column):
        return read_times(table, name)
    if (periods := _parse_periods(column)) is not None:
        return periods
    if compute_numeric_fraction(table, name) == 0:
        raise table.make_cell_error(
            0,
            name,
            "the steps cannot be ordered by this column",
            "write dates, numbers or periods such as 2024Q1; or remove it to use the row order",
        )
    return read_times(table, name)


def _parse_periods(column: pa.ChunkedArray) -> Array | None:
    """Parse period labels or month names to `[rows, keys]` sort keys, if all have one form."""
    if not is_text(column):
        return None
    labels = column.to_pylist()
    if all(label.isalpha() and label[:3].lower() in _MONTHS for label in labels):
        return np.array([_MONTHS.index(label[:3].lower()) + 1 for label in labels], np.float64)
    for pattern in _PERIOD_PATTERNS:
        matches = [match for label in labels if (match := pattern.fullmatch(label))]
        if len(matches) < len(labels):
            continue
        numbers = np.array([float(match["number"]) for match in matches])
        if "year" not in pattern.groupindex:
            # The day numbers in `Jan 31` and `Feb 1` are not valid sort keys.
            return numbers if len({match["prefix"].lower() for match in matches}) == 1 else None
        years = np.array([float(match["year"]) for match in matches])
        # Two-digit years follow POSIX: 69 to 99 are in the 1900s.
        years = np.where(years < 100, (years - 69) % 100 + 1969, years)
        return np.column_stack([years, numbers])
    return None
