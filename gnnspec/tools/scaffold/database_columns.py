"""Selects the event time and the input columns of each table of a database."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from gnnspec.data.ages import SECONDS_PER_DAY
from gnnspec.data.dataset import Array, Categories, DataError
from gnnspec.data.event_times import list_time_candidates
from gnnspec.data.numbers import read_numbers
from gnnspec.data.table import TIME, format_list, normalize_name
from gnnspec.data.times import has_dates
from gnnspec.tools.scaffold.columns import (
    FeatureKind,
    InferredAttribute,
    InferredColumns,
    infer_inputs,
    select_candidate_columns,
)
from gnnspec.tools.scaffold.database_keys import DatabaseTable, ForeignKey, is_key_name, split_words
from gnnspec.tools.scaffold.exemptions import is_exempt

_UPDATE_NAME = re.compile(r"\b(last|latest|updated?|modified|edited|changed|deleted)\b")
_CREATION_NAME = re.compile(r"\b(created?|creation|inserted|recorded|logged)\b")
_BIRTH_NAME = re.compile(r"birth|\bborn\b|\bdob\b")
_MIN_UNIX_TIME = 1e8
_MIN_COVERAGE, _FULL_COVERAGE = 0.5, 0.9
_MAX_EARLY_FRACTION = 0.2
_MAX_CATEGORIES = 300
_MIN_ROWS_PER_CATEGORY = 5
_MIN_TEXT_WORDS = 2.5
_TEXT_SAMPLE_SIZE = 1000
_HEAVY_TAIL_RATIO = 20
_DRIFT_SAMPLE_ROWS = 100_000
_MIN_DRIFT_ROWS = 50
_MAX_TIME_CORRELATION = 0.98
_MIN_RELATIVE_COVERAGE = 0.2
"""Threshold on a column's coverage in the training period, relative to the last rows."""
_LAST_ROW_FRACTION = 0.01


class TimeSelector:
    """Sets the `time` of each table, and excludes its other time columns."""

    def __init__(self, tables: Sequence[DatabaseTable], task: DatabaseTable | None) -> None:
        self._tables, self._task = tables, task
        self._times: dict[DatabaseTable, Array] = {}
        self._label_range: tuple[float, float] | None = None
        """The range of the task's times, if they are plain numbers."""

    def select_times(self, overrides: Mapping[str, str]) -> dict[DatabaseTable, Array]:
        """Return the times of each timed table's rows.

        `overrides` maps set names to a column, a foreign key's column, or `none`.
        """
        names = [table.name for table in self._tables]
        if unknown := [name for name in overrides if name not in names]:
            raise DataError(
                f"--at: there is no set {format_list(unknown)}; the sets are {format_list(names)}"
            )
        candidates = {}
        for table in sorted(self._tables, key=lambda table: table is not self._task):
            candidates[table] = self._read_candidates(table)
            self._select_table_time(table, candidates[table], overrides.get(table.name))
            if table is self._task and isinstance(table.time, str):
                times = self._times[table]
                if not has_dates(table.table, table.time) and np.nanmax(times) < _MIN_UNIX_TIME:
                    self._label_range = np.nanmin(times), np.nanmax(times)
        unresolved_tables = [table for table in self._tables if table.name not in overrides]
        for table in unresolved_tables:
            if isinstance(table.time, str) and self._is_later_than_children(table):
                table.excluded_columns[table.time] = "later than the rows that reference it"
                table.time = None
                del self._times[table]
        for _ in self._tables:
            for table in self._tables:
                if isinstance(table.time, ForeignKey) or (
                    table in unresolved_tables and not table.time
                ):
                    self._inherit_time(table, is_fixed=table not in unresolved_tables)
        for table in unresolved_tables:
            if not table.time and table.parents and not table.children:
                self._select_update_time(table, candidates[table])
        for table in self._tables:
            self._exclude_other_times(table, candidates[table])
        return self._times

    def _read_candidates(self, table: DatabaseTable) -> dict[str, Array]:
        excluded = [
            *table.key_columns,
            *(column_name for target in table.targets for column_name in target.columns),
        ]
        names = [column_name for column_name in table.table.names if column_name not in excluded]
        dates = [name for name in names if has_dates(table.table, name)]
        numbers: list[str] = []
        accepts_periods = bool(self._label_range) or (table is self._task and not dates)
        while additional_candidates := list_time_candidates(
            table.table, [*excluded, *dates, *numbers], accepts_periods
        ):
            numbers += additional_candidates
        candidates = {name: read_numbers(table.table, name).astype(np.float64) for name in dates}
        for name in numbers:
            with suppress(DataError):
                values = read_numbers(table.table, name).astype(np.float64)
                if np.isfinite(values).any() and (
                    table is self._task or self._is_time_column(values)
                ):
                    candidates[name] = values
        return candidates

    def _is_time_column(self, values: Array) -> bool:
        if self._label_range is None:
            return bool(np.nanmedian(values) > _MIN_UNIX_TIME)
        start, end = self._label_range
        return bool(np.nanmin(values) <= end and start <= np.nanmax(values))

    def _select_table_time(
        self, table: DatabaseTable, candidates: Mapping[str, Array], override: str | None
    ) -> None:
        """Select the earliest of the complete columns: later timestamps would leak an outcome.

        A name such as `created_at` has priority, since an earlier date may be a parent's.
        """
        if override is None:
            ranks = {
                name: (
                    coverage < _FULL_COVERAGE,
                    normalize_name(name) not in TIME,
                    not _is_creation_time(table, name, x),
                    np.nanmedian(x),
                )
                for name, x in candidates.items()
                if len(x) and (coverage := np.isfinite(x).mean()) >= _MIN_COVERAGE
                if not _UPDATE_NAME.search(words := " ".join(split_words(name)))
                and not _BIRTH_NAME.search(words)
            }
            table.time = min(ranks, key=ranks.__getitem__, default=None)
        elif column := table.table.find_column(override):
            table.time = next((key for key in table.parents if key.column == column), column)
        elif override != "none":
            raise table.table.make_missing_column_error(override, "for --at")
        if isinstance(table.time, str):
            self._times[table] = read_numbers(table.table, table.time).astype(np.float64)

    def _is_later_than_children(self, table: DatabaseTable) -> bool:
        """Whether `table` is later than its task rows or, for a bulk import, any child rows."""
        times = self._times[table]
        is_import = not self._label_range and _is_bulk_import(times)
        keys = [key for key in table.children if is_import or key.child is self._task]
        return any(self._is_later_than_child(times, key) for key in keys)

    def _is_later_than_child(self, times: Array, key: ForeignKey) -> bool:
        """Whether the parent's `times` would mask many rows of `key.child` as future rows."""
        if not isinstance(key.child.time, str):
            return False
        parent_times = np.append(np.nan_to_num(times, nan=np.inf), -np.inf)[key.parent_rows]
        is_early = self._times[key.child] < parent_times
        return bool(is_early.sum() > _MAX_EARLY_FRACTION * len(is_early))

    def _inherit_time(self, table: DatabaseTable, is_fixed: bool) -> None:
        """Inherit the latest parent's time, unless that time would mask the events of `table`."""
        times = {}
        for key in table.parents:
            if key.parent not in self._times or _inherits_time_from(key.parent, table):
                continue
            values = np.append(self._times[key.parent], np.nan)[key.parent_rows]
            hides_events = any(self._is_later_than_child(values, other) for other in table.children)
            if np.isfinite(values).any() and (key is table.time if is_fixed else not hides_events):
                times[key] = values
        if times:
            table.time = key = max(times, key=lambda key: float(np.nanmedian(times[key])))
            self._times[table] = times[key]

    def _select_update_time(self, table: DatabaseTable, candidates: Mapping[str, Array]) -> None:
        """Events with only a modification time become visible at that time, instead of always."""
        for name, values in candidates.items():
            days = np.unique(values[np.isfinite(values)] // SECONDS_PER_DAY)
            is_birth = _BIRTH_NAME.search(" ".join(split_words(name)))
            if len(days) > 2 and np.isfinite(values).mean() >= _FULL_COVERAGE and not is_birth:
                table.time, self._times[table] = name, values
                return

    def _exclude_other_times(self, table: DatabaseTable, candidates: Mapping[str, Array]) -> None:
        times = self._times.get(table, np.inf)
        for name, values in candidates.items():
            is_update = _UPDATE_NAME.search(" ".join(split_words(name)))
            is_later = 2 * (values > times).sum() > np.isfinite(values).sum()
            reason = "filled in after the row's time" if is_update or is_later else "dates"
            if name != table.time:
                table.excluded_columns.setdefault(name, reason)


def _is_bulk_import(times: Array) -> bool:
    day_counts = np.unique(times // SECONDS_PER_DAY, return_counts=True)[1]
    return bool(2 * day_counts.max() > len(times))


def _is_creation_time(table: DatabaseTable, column: str, times: Array) -> bool:
    """Whether `column` is a creation time, such as `created_at` or `orders.order_date`."""
    if _CREATION_NAME.search(" ".join(split_words(column))):
        return not _is_bulk_import(times)
    return normalize_name(column) in {noun + word for noun in table.nouns for word in TIME}


def _inherits_time_from(table: DatabaseTable, ancestor: DatabaseTable) -> bool:
    while table is not ancestor and isinstance(table.time, ForeignKey):
        table = table.time.parent
    return table is ancestor


def select_inputs(table: DatabaseTable) -> None:
    """Set `table.inputs`, with one attribute for each column."""
    used_columns = [
        *table.key_columns,
        table.time,
        *(column_name for target in table.targets for column_name in target.columns),
    ]
    for column in dict.fromkeys(table.table.names):
        if column in used_columns or column in table.excluded_columns:
            continue
        if is_key_name(column):
            table.excluded_columns[column] = "a key into an absent table"
        elif _UPDATE_NAME.search(" ".join(split_words(column))) and "name" not in column.lower():
            table.excluded_columns[column] = "filled in after the row's time"
        elif attribute := _infer_input(table, column):
            table.inputs.append(attribute)
    # The keys of a shared event, such as a race's season, would identify a time period.
    is_shared_event = table.time and len(table.children) > 1 and not table.targets
    for key in () if is_shared_event else table.parents:
        # A small lookup table, such as a list of statuses, is a category of its child.
        row_limit = min(_MAX_CATEGORIES, table.table.count / _MIN_ROWS_PER_CATEGORY)
        is_entity = any(other.child.targets for other in key.parent.children)
        is_lookup = 1 < key.parent.table.count <= row_limit and not key.parent.time
        if (
            is_lookup
            and not is_entity
            and all(key.column not in target.columns for target in table.targets)
        ):
            table.inputs.append(InferredAttribute(key.column, "class", (key.column,), "category"))


def exclude_drifting_inputs(
    table: DatabaseTable, times: Array, training_end: float, keep: Sequence[str]
) -> None:
    """Exclude the numeric columns whose later values the training period does not represent."""
    rows = np.arange(0, table.table.count, table.table.count // _DRIFT_SAMPLE_ROWS + 1)
    rows = rows[times[rows] <= training_end]
    if len(rows) < _MIN_DRIFT_ROWS:
        return
    rows = rows[np.argsort(times[rows], kind="stable")]
    last_row_count = max(int(len(rows) * _LAST_ROW_FRACTION), _MIN_DRIFT_ROWS)
    for attribute in [x for x in table.inputs if x.type == "float"]:
        if is_exempt(keep, table.name, attribute.columns[0]):
            continue
        values = read_numbers(table.table, attribute.columns[0])[rows].astype(np.float64)
        is_present = np.isfinite(values)
        if is_present.mean() <= _MIN_RELATIVE_COVERAGE * is_present[-last_row_count:].mean():
            reason = "empty for most of the training period"
        elif (
            abs(_compute_correlation(values[is_present], times[rows][is_present]))
            > _MAX_TIME_CORRELATION
        ):
            reason = "a function of the row's time, so later values are out of range"
        else:
            continue
        table.inputs.remove(attribute)
        table.excluded_columns[attribute.columns[0]] = reason


def _compute_correlation(x: Array, y: Array) -> float:
    """Return Pearson's coefficient, or 0 if either argument is constant."""
    x, y = x - x.mean(), y - y.mean()
    return float(x @ y / (np.sqrt((x @ x) * (y @ y)) or np.inf))


def _infer_input(table: DatabaseTable, column: str) -> InferredAttribute | None:
    columns = InferredColumns(table.table)
    _, reasons = select_candidate_columns(columns, [column])
    values = columns.get(column)
    if isinstance(values, Categories) and len(values.names) > 1:
        sample = values.names[:: len(values.names) // _TEXT_SAMPLE_SIZE + 1]
        is_category = len(values.names) <= min(
            _MAX_CATEGORIES, max(table.table.count / _MIN_ROWS_PER_CATEGORY, 3)
        )
        if not is_category and np.mean([len(x.split()) for x in sample]) >= _MIN_TEXT_WORDS:
            return InferredAttribute(column, "text", (column,), "words")
        if not is_category and 2 * _MIN_ROWS_PER_CATEGORY * len(values.names) > table.table.count:
            reasons.setdefault(column, "too few rows for each category")
    if reasons:
        table.excluded_columns |= reasons
        return None
    [attribute] = infer_inputs(columns, [column], {})
    if attribute.is_class:
        return attribute
    magnitudes = np.abs(np.asarray(values, np.float32))
    # Only `standardize` accepts missing values, and NaN fails this comparison.
    is_heavy_tailed = magnitudes.max() > _HEAVY_TAIL_RATIO * max(float(np.median(magnitudes)), 1)
    kind: FeatureKind = "counts" if is_heavy_tailed else "numbers"
    return InferredAttribute(column, attribute.type, (column,), kind, attribute.width)
