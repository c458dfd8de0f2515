"""Builds the links that `future(list(...))` declares, from task rows to later referenced rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import TASK, EdgeSet
from gnnspec.data.ages import infer_day_length
from gnnspec.data.database import Database
from gnnspec.data.dataset import Array, DataError, Dataset, Edges, Indices, Rows
from gnnspec.data.ordering import invert_permutation, mark_run_starts
from gnnspec.data.task_rows import Events

_SOURCES_PER_CHUNK = 1 << 13


class PairEvents:
    """Indexes events by (entity, destination). Queries are (task row, destination) pairs."""

    def __init__(self, database: Database, edge_set: EdgeSet, task: Rows, target: Rows) -> None:
        assert edge_set.future is not None and task.time is not None
        [key], term = database.list_keys(TASK), edge_set.future.value
        events = Events(database, term, database.get_table(key.target).count)
        self.end, self._times, self._task_times = events.end, events.times, task.time
        self.day_length = infer_day_length(*database.get_time_origin(str(term.value)))
        self.task_entities = np.empty(task.count, np.int64)
        self.task_entities[task.original_order] = database.find_parent_rows(key)
        self._width, self._stride = max(target.count, 1), len(events.times) + 1
        destinations = target.original_order[events.values.astype(np.int64)]
        pair_keys = events.entities.astype(np.int64) * self._width + destinations
        self._pair_keys, pair_ranks = np.unique(pair_keys, return_inverse=True)
        # Events are in time order, so these keys sort them by pair and then by time.
        self._event_keys = np.sort(pair_ranks * self._stride + np.arange(len(pair_ranks)))

    def list_pairs(self, sources: Indices, start: float, end: float) -> Indices:
        """Return the pairs of `sources` with an event in (`start`, `end`] from their row's time."""
        keys = self.task_entities[sources] * self._width
        first, last = self._pair_keys.searchsorted([keys, keys + self._width])
        rows = np.arange(len(sources)).repeat(last - first)
        ranks = np.arange(len(rows)) + (last - (last - first).cumsum())[rows]
        times = self._task_times[sources[rows]]
        has_event = self._find_offsets(ranks, times + start) < self._find_offsets(
            ranks, times + end
        )
        return np.stack([sources[rows], self._pair_keys[ranks] % self._width])[:, has_event]

    def summarize_repeats(self, pairs: Indices) -> Array:
        """Return each pair's count of visible events, and the days since the latest or 0."""
        keys, times = (
            self.task_entities[pairs[0]] * self._width + pairs[1],
            self._task_times[pairs[0]],
        )
        ranks = self._pair_keys.searchsorted(keys)
        offsets = self._find_offsets(ranks, times)
        counts = offsets - self._event_keys.searchsorted(ranks * self._stride)
        rows = np.flatnonzero(counts)
        rows = rows[self._pair_keys[ranks[rows]] == keys[rows]]
        latest_times = self._times[self._event_keys[offsets[rows] - 1] % self._stride]
        summary = np.zeros((len(keys), 2), np.float32)
        summary[rows] = np.column_stack(
            [counts[rows], (times[rows] - latest_times) / self.day_length]
        )
        return summary

    def _find_offsets(self, pair_ranks: Indices, times: Array) -> Indices:
        """Return the offset in `_event_keys` after each pair's events up to `times`, inclusive."""
        keys = pair_ranks * self._stride + self._times.searchsorted(times, "right")
        return np.asarray(self._event_keys.searchsorted(keys))


@dataclass(frozen=True, kw_only=True)
class FutureEdges(Edges):
    """Each edge has the time and the split of its task row."""

    events: PairEvents


def get_pair_events(dataset: Dataset, name: str) -> PairEvents:
    edges = dataset.edges[name]
    assert isinstance(edges, FutureEdges)
    return edges.events


def build_future_edges(
    database: Database, edge_set: EdgeSet, task: Rows, target: Rows, has_labels: bool
) -> FutureEdges:
    """The result has no edges unless `has_labels`."""
    assert edge_set.future is not None
    if task.time is None:
        raise DataError(f'`{edge_set.name}` requires a time\nhelp: write `node {TASK} at "time"`')
    events = PairEvents(database, edge_set, task, target)
    window = edge_set.future.days * events.day_length
    sources = np.argsort(task.time, kind="stable")[: task.count * has_labels]
    if (task.time[sources] + window > events.end).any():
        raise DataError(
            f"{database.get_table(TASK).file}: the {edge_set.future.days:g} days after the latest "
            f"time end after the rows of `{edge_set.future.value.value}`, so its links are unknown"
        )
    chunks = np.array_split(sources, len(sources) // _SOURCES_PER_CHUNK + 1)
    index = drop_later_destinations(
        task, target, np.hstack([events.list_pairs(chunk, 0, window) for chunk in chunks])
    )
    return FutureEdges(
        source=TASK,
        target=edge_set.target,
        count=index.shape[1],
        index=index,
        keys=build_link_keys(task, target, index),
        original_order=np.arange(index.shape[1]),
        split=None if task.split is None else task.split[index[0]],
        time=task.time[index[0]],
        events=events,
    )


def drop_later_destinations(task: Rows, target: Rows, pairs: Indices) -> Indices:
    """Filter out the `pairs` whose destination time is later than the task row's time."""
    if target.time is None or task.time is None:
        return pairs
    return pairs[:, target.time[pairs[1]] <= task.time[pairs[0]]]


def build_link_keys(task: Rows, target: Rows, pairs: Indices) -> dict[str, pa.Array]:
    """Identify each pair by the key columns of its task row and of its destination."""
    input_rows = invert_permutation(task.original_order)[pairs[0]]
    keys = {column: values.take(input_rows) for column, values in task.keys.items()}
    column = next(iter(target.keys))
    return keys | {"dst" if column in keys else column: target.ids.take(pairs[1])}


def group_rows_by_time(dataset: Dataset, rows: Indices) -> list[Indices]:
    """Split the task rows `rows` into groups of equal time, each in its original order."""
    times = np.asarray(dataset.nodes[TASK].time)[rows]
    order = np.argsort(times, kind="stable")
    return np.split(rows[order], np.flatnonzero(mark_run_starts(times[order]))[1:])
