"""Generates the rows of the set `task`: labels from `future(...)`, or one row per entity."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import TASK, EdgeSet, Future, Term
from gnnspec.data.ages import infer_day_length
from gnnspec.data.attributes import AttributeRequest, read_attributes
from gnnspec.data.database import Database
from gnnspec.data.dataset import SPLITS, Array, Categories, DataError
from gnnspec.data.numbers import parse_time
from gnnspec.data.table import TIME, Table
from gnnspec.data.times import has_dates

MAX_LABEL_ROWS = 50_000_000
_DEFAULT_MAX_TIMES = 100
"""Without `first`, only this many of the latest label times are generated."""
_HELD_OUT_FRACTION = 0.1
_OPERATORS: dict[str, Callable[..., Array]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "neg": np.negative},
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal},
    **{">": np.greater, ">=": np.greater_equal, "not": np.logical_not},
}


def build_task_table(database: Database, has_labels: bool) -> Table:
    keys = database.list_keys(TASK)
    attributes = [a for a in database.schema.attributes.values() if a.set == TASK]
    futures = {a.columns[0]: a.future for a in attributes if a.future}
    if len(keys) != 1 or (has_labels and not database.schema.futures):
        raise DataError(
            f"{database.source.name}: there is no table `{TASK}`\n"
            "help: pass the task file with --task, or define the label with `future(...)`"
        )
    [key] = keys
    timed_sets = [
        nodes.name
        for nodes in database.schema.nodes
        if nodes.name != TASK and database.resolve_time(nodes.name)
    ]
    if not timed_sets:
        raise DataError("no table has a time\nhelp: declare one with `at`, or pass --task")
    if has_labels:
        entities, times, columns = _build_labels(database, key, futures)
    else:
        entities, columns = np.arange(database.get_table(key.target).count), {}
        latest = (np.fmax.reduce(database.read_times(name), initial=-np.inf) for name in timed_sets)
        times = np.full(len(entities), max(latest))
    if has_dates(*database.get_time_origin(timed_sets[0])):
        times = (times * 1e6).round().astype(np.int64).astype("datetime64[us]")
    time_column = database.schema.times.get(TASK) or TIME[0]
    ids = database.read_primary_keys(key.target).take(entities)
    table = Table.from_columns(
        f"the rows of `{TASK}`", {str(key.key): ids, time_column: times, **columns}
    )
    return replace(table, binding=database.binding, scope=TASK)


def _build_labels(
    database: Database, key: EdgeSet, futures: dict[str, Future]
) -> tuple[Array, Array, dict[str, Any]]:
    """Return the entity row, the time, and the label and split columns of each label row."""
    entity_count = database.get_table(key.target).count
    events = {
        term: Events(database, term, entity_count)
        for future in database.schema.futures.values()
        for term in _iter_aggregates(future.value)
    }
    schedule = next(iter(database.schema.futures.values()))
    day_length = infer_day_length(*database.get_time_origin(str(next(iter(events)).value)))
    label_times = _choose_label_times(
        schedule,
        day_length,
        start=min(rows.start for rows in events.values()),
        end=min(rows.end for rows in events.values()),
    )
    # Including an entity before its first event would leak that it has a later event.
    first_times = np.min([rows.first_times for rows in events.values()], axis=0)
    if database.resolve_time(key.target):
        first_times = database.read_times(key.target)
    counts = np.sort(first_times).searchsorted(label_times, "right")
    if counts.sum() > MAX_LABEL_ROWS:
        raise DataError(
            f"`future` defines {int(counts.sum()):,} label rows; the limit is {MAX_LABEL_ROWS:,}\n"
            "help: pass a later `first`, or more `days`"
        )
    entities, labels = [], {column: list[Array]() for column in futures}
    for time in label_times:
        entities.append(np.flatnonzero(first_times <= time))
        window = time, time + schedule.days * day_length
        values = {t: rows.aggregate_window(*window) for t, rows in events.items() if t.op != "list"}
        for column, future in futures.items():
            labels[column].append(_evaluate_term(future.value, values.__getitem__)[entities[-1]])
    held_out_count = max(1, int(len(label_times) * _HELD_OUT_FRACTION))
    splits = np.repeat(range(3), [len(label_times) - 2 * held_out_count, *[held_out_count] * 2])
    columns: dict[str, Any] = {column: np.concatenate(chunks) for column, chunks in labels.items()}
    columns["split"] = pa.array(SPLITS).take(splits.repeat(counts))
    return np.concatenate(entities), label_times.repeat(counts), columns


def _choose_label_times(future: Future, day_length: float, start: float, end: float) -> Array:
    """Generate label times backward from the last, `future.days` apart, so windows are disjoint."""
    step = future.days * day_length
    unit = day_length if future.days % 1 == 0 else step
    last = end // unit * unit - step if future.last is None else parse_time(str(future.last))
    if last + step > end:
        raise DataError(
            f"the window of {future.days:g} days after `last = {future.last}` ends after the data"
        )
    first = start + step if future.first is None else parse_time(str(future.first))
    count = max(0, int((last - max(first, start)) // step) + 1)
    count = min(count, _DEFAULT_MAX_TIMES) if future.first is None else count
    if count > MAX_LABEL_ROWS:
        raise DataError(
            f"the data spans {count:,} label windows of {future.days:g} days; the limit is "
            f"{MAX_LABEL_ROWS:,} label rows\nhelp: pass a later `first`, or more `days`"
        )
    if count < len(SPLITS):
        raise DataError(
            f"the data spans {count:,} label windows of {future.days:g} days; at least "
            f"{len(SPLITS)} are required, one for each split\nhelp: change `days` or `first`"
        )
    return np.asarray(last - step * np.arange(count)[::-1])


def _iter_aggregates(term: Term) -> Iterator[Term]:
    if term.path:
        yield term
    else:
        for operand in term.operands:
            yield from _iter_aggregates(operand)


def _evaluate_term(term: Term, read_leaf: Callable[[Term], Any]) -> Any:
    """Evaluate to float64 with SQL's three-valued logic, in which NaN is null."""
    if term.path or term.op in ("attribute", "key"):
        return read_leaf(term)
    if term.op == "constant":
        return term.value
    operands = [_evaluate_term(operand, read_leaf) for operand in term.operands]
    for column, text in (operands, operands[::-1]) if len(operands) == 2 else ():
        if isinstance(column, Categories) and isinstance(text, str):
            operands = [
                _convert_to_numbers(column),
                column.names.index(text) if text in column.names else -1,
            ]
    is_null = np.isnan(operands[0]) | np.isnan(operands[-1])
    if term.op in ("and", "or"):
        left, right = (x == 0 if term.op == "and" else np.abs(x) > 0 for x in operands)
        is_decided = left | right
        return np.where(is_decided, term.op == "or", np.where(is_null, np.nan, term.op == "and"))
    with np.errstate(all="ignore"):
        result = np.asarray(_OPERATORS[term.op](*operands), np.float64)
    return np.where(is_null | np.isinf(result), np.nan, result)


def _convert_to_numbers(column: Any) -> Any:
    if isinstance(column, Categories):
        return np.where(column.codes < 0, np.nan, column.codes)
    return column


class Events:
    """The rows that one aggregate reads, sorted by time."""

    def __init__(self, database: Database, term: Term, entity_count: int) -> None:
        name = str(term.value)
        self._reducer, self._entity_count = term.op, entity_count
        times, table = database.read_times(name), database.get_table(name)
        if not np.isfinite(times).any():
            raise DataError(f"{table.file}: no row of `{name}` has a time")
        self.start, self.end = float(np.nanmin(times)), float(np.nanmax(times))
        entities = np.arange(table.count)
        for key_name in term.path:
            parent_rows = database.find_parent_rows(database.schema.foreign_keys[key_name])
            entities = np.append(parent_rows, -1)[entities]

        def read_attribute(leaf: Term) -> Any:
            if leaf.op == "key":
                rows = database.find_parent_rows(database.schema.foreign_keys[str(leaf.value)])
                return np.where(rows < 0, np.nan, rows)
            attribute = database.schema.attributes[str(leaf.value)]
            request = AttributeRequest(attribute, is_target=False, allow_missing=True)
            column = read_attributes(table, [request])[attribute.name]
            return column if isinstance(column, Categories) else column[:, 0].astype(np.float64)

        values, condition = (
            np.broadcast_to(
                _convert_to_numbers(_evaluate_term(operand, read_attribute)), table.count
            )
            for operand in term.operands
        )
        is_event = (entities >= 0) & np.isfinite(times)
        self.first_times = np.full(entity_count, np.inf)
        np.minimum.at(self.first_times, entities[is_event], times[is_event])
        rows = np.flatnonzero(is_event & (np.abs(condition) > 0) & ~np.isnan(values))
        rows = rows[np.argsort(times[rows], kind="stable")]
        self.times, self.entities, self.values = times[rows], entities[rows], values[rows]

    def aggregate_window(self, start: float, end: float) -> Array:
        """Aggregate each entity's rows in (`start`, `end`]. An empty mean or extremum is NaN."""
        rows = slice(*self.times.searchsorted([start, end], "right"))
        entities, values = self.entities[rows], self.values[rows]
        if self._reducer in ("max", "min"):
            extrema = np.full(self._entity_count, np.nan)
            (np.fmax if self._reducer == "max" else np.fmin).at(extrema, entities, values)
            return extrema
        if self._reducer == "distinct":
            entities = np.unique(np.stack([entities, values]), axis=1)[0].astype(np.int64)
        counts = np.bincount(entities, minlength=self._entity_count).astype(np.float64)
        if self._reducer in ("count", "distinct"):
            return counts
        sums = np.bincount(entities, values, self._entity_count)
        return sums if self._reducer == "sum" else sums / np.where(counts > 0, counts, np.nan)
