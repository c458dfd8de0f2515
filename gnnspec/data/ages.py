"""Computes the inputs of the built-ins `age`, `recency` and `gap` from event times."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from gnnspec.core.schema import Schema
from gnnspec.data.dataset import MAX_TIME, Array, Dataset
from gnnspec.data.numbers import read_numbers
from gnnspec.data.ordering import mark_run_starts
from gnnspec.data.table import Table
from gnnspec.data.times import has_dates

SECONDS_PER_DAY = 86_400.0
MIN_UNIX_SECONDS = 1e8
_FIRST_GAP = 1e9
_YYYYMMDD_RANGE = 19_000_101, 21_001_231


def infer_day_length(table: Table, column: str) -> float:
    """Return one day in the unit of `column`, or 1 if `column` has no dates or Unix times."""
    if has_dates(table, column):
        return SECONDS_PER_DAY
    times = read_numbers(table, column).astype(np.float64)
    times = times[np.isfinite(times)]
    if len(times) and _YYYYMMDD_RANGE[0] <= times.min() and times.max() <= _YYYYMMDD_RANGE[1]:
        raise table.make_cell_error(
            0,
            column,
            "day differences cannot be computed from YYYYMMDD numbers",
            "write dates as 2024-01-31",
        )
    magnitude = np.abs(times).max(initial=0)
    scales = [1000.0**power for power in range(4) if magnitude > MIN_UNIX_SECONDS * 1000**power]
    return SECONDS_PER_DAY * scales[-1] if scales else 1.0


def list_timed_inputs(schema: Schema, tensor_names: Collection[str]) -> list[tuple[str, ...]]:
    """Return set names for each `age` or `recency` input; at least one set must be timed."""
    sources = {edges.name: edges.source for edges in schema.edges}
    return [
        (attribute.set,) if attribute.kind == "age" else (attribute.set, sources[attribute.set])
        for tensor, attribute in schema.attributes.items()
        if tensor in tensor_names and attribute.kind in ("age", "recency")
    ]


@dataclass(frozen=True)
class Clock:
    now: float
    """The latest time in the data, used as the default for a label without a time."""
    day_length: float

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        assert dataset.binding is not None
        times = [rows.time for rows in dataset.sets.values() if rows.time is not None]
        now = max(np.fmax.reduce(values, initial=-np.inf) for values in times)
        return cls(float(now), dataset.binding.get_decision("source", "day length"))

    def compute_ages(self, times: Array, cutoffs: Array | None) -> Array:
        """Compute the ages in float64. A row with a missing time has age 0."""
        end_times = self.now if cutoffs is None else np.where(cutoffs < MAX_TIME, cutoffs, self.now)
        return np.asarray(np.fmax((end_times - times) / self.day_length, 0))[:, None]


def _sort_edges_by_time(dataset: Dataset, name: str) -> tuple[Array, Array]:
    """Return the rows of the edge set `name` by destination and then time, and each row's time."""
    edges = dataset.edges[name]
    times = np.full(edges.count, -np.inf)
    if edges.time is not None:
        times = np.maximum(times, edges.time)
    if (source_times := dataset.nodes[edges.source].time) is not None:
        times = np.maximum(times, source_times[edges.index[0]])
    return np.lexsort((times, edges.index[1])), times


def compute_time_deltas(dataset: Dataset, name: str) -> Array:
    """For each edge of the set `name`, return the days since its destination's previous edge."""
    order, times = _sort_edges_by_time(dataset, name)
    days = np.diff(times[order], prepend=np.nan) / Clock.from_dataset(dataset).day_length
    days[mark_run_starts(dataset.edges[name].index[1, order])] = _FIRST_GAP
    gaps = np.empty((len(order), 1), np.float32)
    gaps[order, 0] = np.fmin(days, _FIRST_GAP)
    return gaps


def compute_recency(dataset: Dataset, name: str) -> Array:
    """For each edge of the set `name`, count the later edges into its destination."""
    edges, (order, _) = dataset.edges[name], _sort_edges_by_time(dataset, name)
    end_offsets = np.bincount(edges.index[1]).cumsum()
    recency = np.empty((edges.count, 1), np.int32)
    recency[order, 0] = end_offsets[edges.index[1, order]] - np.arange(1, edges.count + 1)
    return recency
