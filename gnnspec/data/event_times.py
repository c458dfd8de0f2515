"""Resolves the event-time column of each set, and whether later rows are hidden from labels."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnnspec.core.schema import GLOBAL, Schema, Target
from gnnspec.core.settings import Settings, TimeSplit, get_causal_setting
from gnnspec.data import disk
from gnnspec.data.cells import read_normalized_column
from gnnspec.data.dataset import Array, DataError, Dataset
from gnnspec.data.numbers import read_numbers
from gnnspec.data.table import TIME, Table, format_list, normalize_name
from gnnspec.data.time_parts import combine_time_columns
from gnnspec.data.times import is_date_column

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_INSTANT_NAME = re.compile(r"\b(date|datetime|unixtime|ts|when|created)\b|timestamp|\w at$")
_PERIOD_NAME = re.compile(
    r"\b(year|quarter|month|week|day|hour|period|step|timestep|epoch|tick)\b|(time|date)\b|^t$"
    r"|^block (number|height)$|\w dt$|^season$"
)
"""Matches names that often denote a duration or a feature instead of an event time."""
_MAX_UNGROUPED_COLUMNS = 32
"""In a wider table, columns with a numeric suffix are features and are not decoded."""
_CALENDAR_RANGES = (
    (19_000_101, 21_001_231),
    (36_526, 49_310),
    *((6e8 * 1000**power, 2.6e9 * 1000**power) for power in range(4)),
)
"""YYYYMMDD, spreadsheet days of 2000 to 2034, and Unix times of about 1990 to 2050 in s to ns."""
_HEAD_ROWS = 256
_MAX_UNIT_RATIO = 20
_MIN_CALENDAR_VALUE = 1e7
"""Unix times and YYYYMMDD dates exceed this; years and day counts do not."""
_MEDIAN_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class TimeRequest:
    label_sets: tuple[str, ...] = ()
    """The sets whose times are the cutoffs of their labels."""
    causal: bool | None = None
    """The `causal` setting. None enables it if a label set has a time."""
    split_column: str | None = None
    """The column of `split = time(...)`."""
    target_columns: tuple[tuple[str, str], ...] = ()
    """The (set, column) pairs that hold labels, which are never inferred to be a time."""
    stored_columns: Mapping[str, str] | None = None
    """The time columns stored by a run. If not None, no time column is inferred."""
    hides_nodes: bool = True
    """False for a format-1 run, which hides only edges."""
    forecast_sets: tuple[str, ...] = ()
    """The sets with a forecast target, whose cutoff is the last step that the model reads."""


class EventTimes(NamedTuple):
    columns: Mapping[str, str]
    """The time column of each set that has one."""
    required_sets: tuple[str, ...] = ()
    """The sets in which a missing time is an error."""
    timed_sets: tuple[str, ...] = ()
    """The sets whose later rows are hidden from a label."""
    notes: tuple[str, ...] = ()


def build_training_time_request(settings: Settings, targets: Sequence[Target]) -> TimeRequest:
    return TimeRequest(
        tuple(dict.fromkeys(target.set for target in targets if target.horizon is None)),
        get_causal_setting(settings),
        settings.split.column if isinstance(settings.split, TimeSplit) else None,
        tuple(
            (spec_target.set, name)
            for spec_target in targets
            if spec_target.attribute
            for name in spec_target.attribute.columns
        ),
        forecast_sets=tuple(target.set for target in targets if target.horizon),
    )


def build_serving_time_request(
    targets: Sequence[Target],
    time_columns: Mapping[str, str] | None,
    causal: bool,
    seed_time: str | None,
) -> TimeRequest:
    """`time_columns` is None for a format-1 run, and for a model that was exported untrained."""
    label_sets = tuple(
        dict.fromkeys(
            spec_target.set
            for spec_target in targets
            if spec_target.attribute and not spec_target.horizon
        )
    )
    if time_columns is not None:
        forecast_sets = tuple(target.set for target in targets if target.horizon)
        return TimeRequest(
            label_sets, causal, stored_columns=time_columns, forecast_sets=forecast_sets
        )
    return TimeRequest(label_sets, bool(label_sets and seed_time), seed_time, hides_nodes=False)


def has_timed_labels(dataset: Dataset, targets: Sequence[Target]) -> bool:
    """Whether a target attribute has a time cutoff and `dataset` has timed nodes or edges."""
    return any(name != GLOBAL for name in dataset.timed_sets) and any(
        target.attribute and not target.horizon and dataset.sets[target.set].time is not None
        for target in targets
    )


def list_time_candidates(
    table: Table, excluded: Collection[str] = (), include_periods: bool = True
) -> list[str]:
    """Return the conventional time columns, or else all others that could be the event time."""
    excluded = {part for name in excluded for part in table.list_time_components(name)}
    names = [name for name in dict.fromkeys(table.names) if name not in excluded]
    return combine_time_columns(
        table, _list_single_time_columns(table, names, include_periods), names
    )


def _list_single_time_columns(table: Table, names: list[str], include_periods: bool) -> list[str]:
    if conventional := [name for name in names if normalize_name(name) in TIME]:
        return conventional
    if len(names) > _MAX_UNGROUPED_COLUMNS:
        names = [name for name in names if not name[-1:].isdigit()]
    names = [name for name in names if table.names.count(name) == 1]
    instants = [
        name
        for name in names
        if is_date_column(read_normalized_column(table, name))
        or _is_numeric_time(table, name, _INSTANT_NAME)
    ]
    if instants or not include_periods:
        return instants
    keys = table.find_endpoint_columns() or ()
    return [
        name
        for name in names
        if _is_numeric_time(table, name, _PERIOD_NAME)
        or (name not in keys and _has_calendar_values(table, name))
    ]


def _has_calendar_values(table: Table, name: str) -> bool:
    """Whether the first cells of a column that is not an id are all in one calendar range."""
    if _WORD.findall(name.lower())[-1:] in (["id"], ["key"]):
        return False
    # Most columns of a wide table are rejected by their first cell, without being parsed.
    with suppress(ValueError, TypeError, IndexError):
        if abs(float(table[name][0].as_py())) < min(low for low, _ in _CALENDAR_RANGES):
            return False
    try:
        head = read_numbers(Table.from_columns(table.file, {name: table[name][:_HEAD_ROWS]}), name)
    except DataError:
        return False
    values = head[np.isfinite(head)]
    return len(values) > 0 and any(
        low <= values.min() and values.max() <= high for low, high in _CALENDAR_RANGES
    )


def _is_numeric_time(table: Table, name: str, pattern: re.Pattern[str]) -> bool:
    if not pattern.search(" ".join(_WORD.findall(name)).lower()):
        return False
    try:
        read_numbers(table, name)
    except DataError:
        return False
    return True


class TimeResolver:
    def __init__(self, schema: Schema, tables: Mapping[str, Table], request: TimeRequest) -> None:
        self._schema, self._tables, self._request = schema, tables, request
        self._edge_sets = {edges.name: edges for edges in schema.edges}
        self._notes: list[str] = []

    def resolve_times(self) -> EventTimes:
        request = self._request
        if request.stored_columns is not None:
            return self._resolve_stored_times(request.stored_columns)
        if (
            request.forecast_sets
            and request.causal is not False
            and (times := self._resolve_forecast_times()).timed_sets
        ):
            return times
        is_required = request.causal is not False or request.split_column is not None
        label_sets = request.label_sets if is_required else ()
        columns = {
            name: label_column
            for name in label_sets
            if (label_column := self._resolve_label_column(name))
        }
        required_sets = tuple(columns)
        if request.causal and not columns:
            raise DataError(
                "`causal = true` requires labels with a time, but "
                f"{format_list(request.label_sets) or 'a forecast'} has no time column\n"
                'help: name the column with `at "COLUMN"` after the set, or remove `causal`'
            )
        is_causal = bool(columns) and request.causal is not False
        for name in (name for name in self._tables if name not in (*columns, GLOBAL)):
            if is_causal and request.hides_nodes:
                column = None if name in label_sets else self._resolve_context_column(name)
            else:
                column = self._find_sort_column(name)
            columns |= {name: column} if column else {}
        timed_sets = (n for n in columns if request.hides_nodes or n in self._edge_sets)
        return EventTimes(
            columns, required_sets, tuple(timed_sets) if is_causal else (), tuple(self._notes)
        )

    def _resolve_stored_times(self, stored: Mapping[str, str]) -> EventTimes:
        causal, columns = self._request.causal, {}
        for name in (name for name in stored if name in self._tables):
            if causal:
                columns[name] = self._require_column(name, stored[name])
            elif name in self._edge_sets and (
                column := self._tables[name].find_column(stored[name])
            ):
                columns[name] = column
        if not causal:
            return EventTimes(columns)
        label_sets = tuple(name for name in self._request.label_sets if name in columns)
        timed_sets = tuple(name for name in columns if name not in self._request.forecast_sets)
        return EventTimes(columns, label_sets, timed_sets)

    def _resolve_forecast_times(self) -> EventTimes:
        """Only edges are hidden. An undeclared column such as `travel_time` is a feature."""
        columns, forecast_sets = dict[str, str](), self._request.forecast_sets
        for name in (name for name in self._tables if name in self._edge_sets):
            may_be_timed = name not in forecast_sets and self._list_candidates(name, False)
            resolve = self._resolve_context_column if may_be_timed else self._find_sort_column
            columns |= {name: column} if (column := resolve(name)) else {}
        timed_sets = tuple(name for name in columns if name not in forecast_sets)
        return EventTimes(columns, (), timed_sets, tuple(self._notes))

    def _resolve_label_column(self, name: str) -> str | None:
        table, split_column = self._tables[name], self._request.split_column
        names_column = split_column not in (None, TIME[0])
        if name in self._schema.times:
            column = self._get_declared_column(name)
            if split_column and (
                not column or (names_column and table.find_column(split_column) != column)
            ):
                raise DataError(
                    f"`split = time(...)` conflicts with `{self._format_at_clause(name, column)}`\n"
                    "help: name the split's column with `at`, and remove `column = ...`"
                )
            return column
        if split_column and names_column:
            return table.find_column(split_column)
        if self._request.causal is False or not self._request.hides_nodes:
            return table.find_column(*TIME) or self._infer_label_column(name)
        return self._infer_label_column(name)

    def _infer_label_column(self, name: str) -> str | None:
        candidates = self._list_candidates(name, include_periods=False)
        if len(candidates) == 1 and normalize_name(candidates[0].partition("+")[0]) in TIME:
            return candidates[0]
        # A graph's date, or a feature such as `year`, is a cutoff only if another set has a time.
        if not self._request.split_column and (name == GLOBAL or not candidates):
            candidates = candidates or self._list_candidates(name)
            if not candidates or not any(
                map(self._may_have_time_column, self._tables.keys() - {name})
            ):
                return None
        if candidates := candidates or self._list_candidates(name):
            raise self._make_ambiguity_error(name, candidates)
        return None

    def _resolve_context_column(self, name: str) -> str | None:
        """Resolve the time of a set without labels. An inferred column can only hide more rows."""
        if name in self._schema.times:
            return self._get_declared_column(name)
        candidates = self._list_candidates(name)
        if len(candidates) > 1:
            raise self._make_ambiguity_error(name, candidates)
        if not candidates:
            split_column = self._request.split_column
            return self._tables[name].find_column(split_column) if split_column else None
        if normalize_name(candidates[0]) not in TIME:
            self._notes.append(
                f"`{candidates[0]}` is inferred to be the event time of `{name}`: confirm it with "
                f"`{self._format_at_clause(name, candidates[0])}`, or write `at none`"
            )
        return candidates[0]

    def _find_sort_column(self, name: str) -> str | None:
        """Edges are sorted by time even if no row is hidden."""
        if name not in self._edge_sets:
            return None
        if name not in self._schema.times:
            return self._tables[name].find_column(*TIME)
        return self._get_declared_column(name)

    def _may_have_time_column(self, name: str) -> bool:
        if name in self._schema.times:
            return self._schema.times[name] is not None
        return name != GLOBAL and bool(self._list_candidates(name))

    def _list_candidates(self, name: str, include_periods: bool = True) -> list[str]:
        excluded = [column for owner, column in self._request.target_columns if owner == name]
        # Decoding a vector column may run out of memory.
        attributes = (a for a in self._schema.attributes.values() if a.set == name)
        excluded += (a.columns[0] for a in attributes if len(a.columns) == 1 and a.shape > (1,))
        table = self._tables[name]
        excluded_names = set(map(normalize_name, excluded))
        return list_time_candidates(
            table, [n for n in table.names if normalize_name(n) in excluded_names], include_periods
        )

    def _get_declared_column(self, name: str) -> str | None:
        column = self._schema.times[name]
        return None if column is None else self._require_column(name, column)

    def _require_column(self, name: str, column: str) -> str:
        if (match := self._tables[name].find_column(column)) is None:
            raise self._tables[name].make_missing_column_error(column, f"for the time of `{name}`")
        return match

    def _make_ambiguity_error(self, name: str, candidates: Sequence[str]) -> DataError:
        return DataError(
            f"{self._tables[name].file}: {'each of ' * (len(candidates) > 1)}"
            f"{format_list(candidates)} could be the event time of `{name}`\n"
            f"help: write `{self._format_at_clause(name, candidates[0])}` to name the time, or "
            f"`{self._format_at_clause(name, None)}` if the rows have none"
        )

    def _format_at_clause(self, name: str, column: str | None) -> str:
        header = name if name == GLOBAL else f"node {name}"
        if edges := self._edge_sets.get(name):
            arrow = "--" if edges.undirected else "->"
            header = f"edge {name}: {edges.source} {arrow} {edges.target}"
        return f"{header} at {'none' if column is None else json.dumps(column, ensure_ascii=False)}"


def check_event_times(dataset: Dataset, request: TimeRequest) -> None:
    """Reject times that cannot be compared with the labels' times."""
    times = {n: x for n in dataset.timed_sets if (x := dataset.sets[n].time) is not None}
    for label_set in (name for name in request.label_sets if name in times):
        for other in times:
            if have_different_units(times[label_set], times[other]) or have_different_units(
                times[other], times[label_set]
            ):
                first, second = (f"`{n}.{dataset.time_columns[n]}`" for n in (label_set, other))
                raise DataError(
                    f"the times {first} and {second} appear to have different units, so they "
                    "cannot be compared\nhelp: write both as dates, or as numbers in one unit; "
                    f"or declare `{other}` with `at none` if that column is not its event time"
                )
        is_link_set = all(owner != label_set for owner, _ in request.target_columns)
        if label_set in dataset.edges and (request.stored_columns is not None or not is_link_set):
            _check_endpoint_times(dataset, label_set, times[label_set])


def have_different_units(smaller_times: Array, larger_times: Array) -> bool:
    smaller_times, larger_times = (
        np.abs(x[:: len(x) // _MEDIAN_SAMPLE_ROWS + 1]) for x in (smaller_times, larger_times)
    )
    smaller_times, larger_times = (
        smaller_times[np.isfinite(smaller_times)],
        larger_times[np.isfinite(larger_times)],
    )
    if not len(smaller_times) or not len(larger_times):
        return False
    return bool(
        np.median(larger_times) > max(_MIN_CALENDAR_VALUE, smaller_times.max() * _MAX_UNIT_RATIO)
    )


def _check_endpoint_times(dataset: Dataset, name: str, times: Array) -> None:
    """Reject a labeled edge whose time is earlier than the time of either endpoint."""
    edges = dataset.edges[name]
    for rows in disk.iterate_slices(edges.count):
        if (is_early := dataset.compute_visibility_times(name, rows) > times[rows]).any():
            source, target = edges.index[:, rows.start + int(is_early.argmax())]
            raise DataError(
                f"the `{name}` edge from `{dataset.nodes[edges.source].ids[source]}` to "
                f"`{dataset.nodes[edges.target].ids[target]}` is earlier than one of its endpoints"
                "\nhelp: correct the times, or declare the node set with `at none`"
            )


def describe_event_times(dataset: Dataset) -> list[str]:
    """Return the messages that list the timed sets and the always-visible sets."""
    if not dataset.is_causal:
        return []
    time_columns_text = ", ".join(
        f"`{name}` at `{dataset.time_columns[name]}`" for name in dataset.timed_sets
    )
    visible_sets_text = format_list(
        n for n in (*dataset.nodes, *dataset.edges) if n not in dataset.timed_sets
    )
    notes = [
        f"each label sees only its past; timed: {time_columns_text}; always visible: "
        f"{visible_sets_text or 'none'}"
    ]
    for name in dataset.timed_sets:
        times = dataset.sets[name].time
        if times is not None and (count := int(np.isnan(times).sum())):
            notes.append(
                f"`{dataset.time_columns[name]}` is missing in {count} of the rows of `{name}`, "
                "which are hidden from every label with a time"
            )
    return notes
