"""Converts a dataset to model input tensors, in full or in batches of graphs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gnnspec.core.schema import AGE, GAP, GLOBAL, RECENCY, Attribute
from gnnspec.data.ages import Clock, compute_recency, compute_time_deltas
from gnnspec.data.dataset import Array, Categories, Dataset, Indices, Mask
from gnnspec.data.encoding import Encoding
from gnnspec.runtime.checks import compute_rounding_residual
from gnnspec.runtime.derived_inputs import KNOWN_SUFFIX, get_source_tensor
from gnnspec.runtime.interface import PARTS_SUFFIX, RESIDUAL_SUFFIX, Input, Interface


@dataclass(frozen=True)
class Batch:
    feed: dict[str, Array]
    rows: Mapping[str, Indices]
    """For each set, the dataset row index of each batch row."""


@dataclass(frozen=True)
class Labels:
    values: Array
    """int64 `[rows]` for a class, otherwise float32 with NaN for a missing value.

    The energy of a potential is float64.
    """
    label_mask: Mask
    """`[rows]`: the labeled rows. A vector label needs one non-missing element."""


class Tensors:
    """Builds input feeds, excluding states and query pairs, which do not come from tables."""

    def __init__(self, dataset: Dataset, interface: Interface, encoding: Encoding) -> None:
        self.dataset = dataset
        self.encoding = encoding
        self._sets = dataset.sets
        self._inputs = {
            i.name: i for i in interface.inputs if i.role != "state" and i.set in self._sets
        }
        self._float64_sets = {o.set for o in interface.outputs if o.name.endswith(PARTS_SUFFIX)}
        self._stored = {
            n: self._encode_input(i) for n, i in self._inputs.items() if i.role == "attribute"
        }

    def has_attribute(self, name: str) -> bool:
        return name in self._stored

    def get_stored_array(self, name: str) -> Array:
        return self._stored[name]

    def replace_stored_array(self, name: str, values: Array) -> None:
        self._stored[name] = values

    def gather_attribute(
        self, name: str, rows: Indices | None = None, cutoffs: Array | None = None
    ) -> Array:
        """Gather `rows` of an input. Compact dtypes, as in bags of words, are upcast only here.

        An age is relative to each row's entry in `cutoffs`, by default to the latest time.
        """
        stored = self._stored[name]
        selected = stored if rows is None else stored.take(rows, axis=0)
        if name.endswith(f".{AGE}"):
            selected = self._clock.compute_ages(selected, cutoffs)
        return np.require(selected, self._inputs[name].dtype, ["C", "W"])

    def build_feed(self) -> dict[str, Array]:
        feed = {}
        for name, input_spec in self._inputs.items():
            rows = self._sets[input_spec.set]
            if input_spec.role == "attribute":
                feed[name] = self.gather_attribute(name)
            elif input_spec.role == "index":
                feed[name] = self.dataset.edges[input_spec.set].index
            elif input_spec.role == "batch":
                feed[name] = np.zeros(rows.count, np.int64) if rows.graph is None else rows.graph
            else:
                feed[name] = np.array(rows.count, np.int64)
        return feed

    def build_batch(self, graphs: Indices) -> Batch:
        """Collate `graphs` in the given order, in time independent of the dataset size."""
        rows, batches, shifts = {GLOBAL: graphs}, {}, {}
        positions = np.arange(len(graphs))
        for name, starts in self.graph_offsets.items():
            sizes = starts[graphs + 1] - starts[graphs]
            batches[name] = positions.repeat(sizes)
            shifts[name] = starts[graphs] - (sizes.cumsum() - sizes)
            rows[name] = np.arange(len(batches[name])) + shifts[name][batches[name]]
        feed = {}
        for name, input_spec in self._inputs.items():
            if input_spec.role == "attribute":
                feed[name] = self.gather_attribute(name, rows[input_spec.set])
            elif input_spec.role == "index":
                edges = self.dataset.edges[input_spec.set]
                shift = np.stack([shifts[edges.source], shifts[edges.target]])
                feed[name] = edges.index.take(rows[input_spec.set], axis=1)
                feed[name] -= shift.take(batches[input_spec.set], axis=1)
            elif input_spec.role == "batch":
                feed[name] = batches[input_spec.set]
            else:
                feed[name] = np.array(len(rows[input_spec.set]), np.int64)
        return Batch(feed, rows)

    def get_labels(self, attribute: Attribute) -> Labels:
        column = self.dataset.get_column(attribute.tensor)
        label_mask = self._sets[attribute.set].get_valid_mask(attribute.name)
        if isinstance(column, Categories):
            return Labels(
                self.encoding.vocabularies[attribute.tensor].encode_labels(column), label_mask
            )
        is_float64 = attribute.kind == "float" and attribute.set in self._float64_sets
        return Labels(column.astype(np.float64 if is_float64 else np.float32), label_mask)

    @cached_property
    def graph_offsets(self) -> dict[str, Indices]:
        """For each set, the CSR offsets of each graph's rows, of length graph count + 1."""
        bounds = np.arange(self.dataset.graphs.count + 1)
        return {
            name: bounds * rows.count if rows.graph is None else np.searchsorted(rows.graph, bounds)
            for name, rows in self._sets.items()
            if name != GLOBAL
        }

    @cached_property
    def _clock(self) -> Clock:
        return Clock.from_dataset(self.dataset)

    def _encode_input(self, input_spec: Input) -> Array:
        if input_spec.name == get_source_tensor(input_spec.name) + KNOWN_SUFFIX:
            hidden_value = input_spec.classes - 1 if input_spec.classes else np.nan
            shape = self._sets[input_spec.set].count, *input_spec.shape
            return np.full(shape, hidden_value, input_spec.dtype)
        if input_spec.name == f"{input_spec.set}.{AGE}":
            return np.asarray(self._sets[input_spec.set].time)
        if input_spec.name == f"{input_spec.set}.{RECENCY}":
            return compute_recency(self.dataset, input_spec.set)
        if input_spec.name == f"{input_spec.set}.{GAP}":
            return compute_time_deltas(self.dataset, input_spec.set)
        if input_spec.name == f"{input_spec.set}.id" and input_spec.set in self.encoding.ids:
            return self.encoding.encode_ids(self.dataset, input_spec.set)
        column = self.dataset.get_column(input_spec.name.removesuffix(RESIDUAL_SUFFIX))
        if isinstance(column, Categories) and input_spec.dtype == "float32":
            return self.encoding.encode_text(input_spec.name, column)
        if isinstance(column, Categories):
            return self.encoding.encode_inputs(input_spec.name, column)
        if input_spec.timed and input_spec.gaps:
            column = forward_fill_series(
                column, trailing_only=self.encoding.series_fill == "trailing"
            )
        if input_spec.name.endswith(RESIDUAL_SUFFIX):
            return np.asarray(compute_rounding_residual(column))
        return column


def mark_trailing_nans(series: Array) -> Mask:
    """Return the mask of the steps after the last observed value in `[rows, steps, ...]`."""
    return np.logical_and.accumulate(np.isnan(series)[:, ::-1], axis=1)[:, ::-1]


def forward_fill_series(series: Array, trailing_only: bool = False) -> Array:
    """Replace each NaN of `[rows, steps, ...]` with the last observed value before it, if any."""
    is_missing = mark_trailing_nans(series) if trailing_only else np.isnan(series)
    if not is_missing.any():
        return series
    steps = np.arange(series.shape[1], dtype=np.int32).reshape(-1, *[1] * (series.ndim - 2))
    latest = np.maximum.accumulate(np.where(is_missing, 0, steps), axis=1)
    return np.take_along_axis(series, latest, axis=1)
