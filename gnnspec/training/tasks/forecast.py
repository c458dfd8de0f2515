"""Time series forecasting from a sliding window. A batch is a disjoint union of graph copies."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gnnspec.core.schema import GLOBAL, Target
from gnnspec.data import DataError, Edges
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.forecast_times import compute_edge_masks, filter_feed
from gnnspec.nn.module import Model
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks.base import (
    DEFAULT_BATCH_SIZE,
    Batch,
    BatchLabels,
    BatchSource,
    Shard,
    split_into_batches,
)
from gnnspec.training.tasks.supervision import LabelArrays, Supervision


class WindowSource(BatchSource):
    def __init__(self, supervision: Supervision, model: Model) -> None:
        super().__init__(supervision, model)
        setup = self.setup
        self._batch_size = self.settings.batch or DEFAULT_BATCH_SIZE
        self._full_feed = setup.tensors.build_feed()
        self._timed_inputs = [i.name for i in setup.program.interface.inputs if i.timed]
        self._prepared_feeds: dict[int, Mapping[str, Any]] = {}

        split_ids, window = setup.partition.steps, self.settings.window
        assert split_ids is not None
        horizon = max(target.horizon or 0 for target in self.targets)
        # An origin is the first forecast step. Its entire horizon must lie in one split.
        origins = np.arange(window, len(split_ids) - horizon + 1)
        self._origins = {
            split: origins[
                (split_ids[origins] == split) & (split_ids[origins + horizon - 1] == split)
            ]
            for split in (TRAIN, VAL, TEST)
        }
        if not len(self._origins[TRAIN]):
            raise DataError(
                f"the series has {(split_ids == TRAIN).sum()} training steps, too few for a "
                f"window of {window} and a horizon of {horizon}\nhelp: reduce `window`"
            )
        self.calls_per_epoch = len(split_into_batches(self._origins[TRAIN], self._batch_size))

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterable[Batch]:
        batches = split_into_batches(rng.permutation(self._origins[TRAIN]), self._batch_size)
        return map(self._build_batch, shard.slice_batches(batches))

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        return map(self._build_batch, split_into_batches(self._origins[split], self._batch_size))

    def _build_batch(self, origins: Indices) -> Batch:
        window_offsets = np.arange(-self.settings.window, 0)
        windows = {
            name: _extract_windows(self._full_feed[name], origins, window_offsets)
            for name in self._timed_inputs
        }
        labels = tuple(self._build_horizon_labels(target, origins) for target in self.targets)
        if self.setup.dataset.is_causal:
            return Batch(self._prepare_past_edges(origins, windows), labels)
        if len(origins) not in self._prepared_feeds:
            copies = self._replicate_static_inputs(len(origins)) | windows
            self._prepared_feeds[len(origins)] = self.model.prepare(self.build_feed(copies))
        feed = {
            **self._prepared_feeds[len(origins)],
            **{n: self.convert_to_tensor(window) for n, window in windows.items()},
        }
        return Batch(feed, labels)

    def _prepare_past_edges(self, origins: Indices, windows: dict[str, Array]) -> Mapping[str, Any]:
        """Prepare one copy of the graph per origin, without edges later than its input window."""
        copy_masks = [compute_edge_masks(self.setup.dataset, x - 1) for x in origins.tolist()]
        masks = {name: np.concatenate([x[name] for x in copy_masks]) for name in copy_masks[0]}
        copies = self._replicate_static_inputs(len(origins)) | windows
        return self.model.prepare(
            self.build_feed(filter_feed(copies, self.setup.program.interface, masks))
        )

    def _build_horizon_labels(self, target: Target, origins: Indices) -> BatchLabels:
        series = self.supervision.labels[target].values
        labels = _extract_windows(series, origins, np.arange(target.horizon or 0))
        rows = np.flatnonzero(~np.isnan(labels).reshape(len(labels), -1).all(axis=1))
        last_values = np.broadcast_to(
            _extract_windows(series, origins, np.array([-1])), labels.shape
        )
        output_rows, edges = [rows], self.setup.dataset.sets[target.set]
        if isinstance(edges, Edges) and edges.reverse_edge_index is not None:
            output_rows += [_tile_index(edges.reverse_edge_index, edges.count, len(origins))[rows]]
        return self.convert_labels(
            LabelArrays(labels[rows], np.stack(output_rows), last_values[rows])
        )

    def _replicate_static_inputs(self, count: int) -> dict[str, Array]:
        """Return the inputs without a time axis, for `count` disjoint copies of the graph."""
        sets = self.setup.dataset.sets
        feed = {}
        for input_spec in self.setup.program.interface.inputs:
            if input_spec.timed or (array := self._full_feed.get(input_spec.name)) is None:
                continue
            if input_spec.role == "index":
                endpoints = zip(array, input_spec.ends, strict=True)
                feed[input_spec.name] = np.stack(
                    [_tile_index(i, sets[e].count, count) for i, e in endpoints]
                )
            elif input_spec.role == "batch":
                feed[input_spec.name] = _tile_index(array, sets[GLOBAL].count, count)
            elif input_spec.role == "count":
                feed[input_spec.name] = np.asarray(array * count)
            else:
                feed[input_spec.name] = np.concatenate([array] * count)
        return feed


def _tile_index(index: Indices, row_count: int, copy_count: int) -> Indices:
    """Concatenate `copy_count` copies of `index`, offsetting each by a further `row_count`."""
    return np.add.outer(np.arange(copy_count) * row_count, index).ravel()


def _extract_windows(series: Array, origins: Indices, offsets: Indices) -> Array:
    """Convert `series` from `[rows, steps, ...]` to `[origins * rows, offsets, ...]`."""
    windows = series.take(np.add.outer(origins, offsets), axis=1).swapaxes(0, 1)
    return np.ascontiguousarray(windows).reshape(-1, *windows.shape[2:])
