"""Mini-batches of graphs. If labels have times, each graph is a snapshot at one of them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gnnspec.core.diagnostics import SpecError
from gnnspec.data.dataset import Indices
from gnnspec.data.event_times import has_timed_labels
from gnnspec.data.sampling.seeds import Seeds
from gnnspec.data.snapshots import SnapshotBatch, Snapshots, check_snapshot_cost
from gnnspec.inference.batching import choose_inference_batch_size
from gnnspec.nn.module import Model
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks.base import (
    DEFAULT_BATCH_SIZE,
    Batch,
    BatchSource,
    Shard,
    split_into_batches,
)
from gnnspec.training.tasks.supervision import SeedBatch, Supervision


class GraphBatchSource(BatchSource):
    def __init__(
        self, supervision: Supervision, model: Model, snapshot_cause: SpecError | None = None
    ) -> None:
        """`snapshot_cause` is the reason that timed labels cannot use receptive fields."""
        super().__init__(supervision, model)
        dataset, tensors = self.setup.dataset, self.setup.tensors
        self._is_timed = has_timed_labels(dataset, self.targets)
        self._snapshots = {
            split: Snapshots.from_rows(
                dataset, {n: x.rows for n, x in supervision.select_labeled_seeds(split).items()}
            )
            for split in (TRAIN, VAL, TEST)
        }
        self._batch_size = self.settings.batch or DEFAULT_BATCH_SIZE
        self._inference_batch_size = choose_inference_batch_size(dataset)
        if snapshot_cause:
            for snapshots in self._snapshots.values():
                check_snapshot_cost(tensors, snapshots, snapshot_cause)
            self._inference_batch_size = self._snapshots[TRAIN].choose_batch_size(tensors)
            self._batch_size = self.settings.batch or min(
                self._batch_size, self._inference_batch_size
            )
        self._prepared_batches: dict[int, Batch] = {}
        self.calls_per_epoch = -(-len(self._snapshots[TRAIN]) // self._batch_size)

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterable[Batch]:
        if self.calls_per_epoch == shard.world_size == 1 and not self.settings.known_labels:
            return [self._get_full_batch(TRAIN)]
        batches = split_into_batches(rng.permutation(len(self._snapshots[TRAIN])), self._batch_size)
        return (self._build_batch(x, TRAIN, on_host=True) for x in shard.slice_batches(batches))

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        indices = np.arange(len(self._snapshots[split]))
        batches = split_into_batches(indices, self._inference_batch_size)
        if len(batches) == 1:
            return [self._get_full_batch(split)]
        return (self._build_batch(indices, split) for indices in batches)

    def _get_full_batch(self, split: int) -> Batch:
        """Return all of `split` as one batch, cached so that its indices are built once."""
        if split not in self._prepared_batches:
            batch = self._build_batch(np.arange(len(self._snapshots[split])), split)
            self._prepared_batches[split] = replace(batch, feed=self.model.prepare(batch.feed))
        return self._prepared_batches[split]

    def _build_batch(self, indices: Indices, split: int, on_host: bool = False) -> Batch:
        setup, snapshots, step = self.setup, self._snapshots[split][indices], {}
        batch = (
            snapshots.build_batch(setup.tensors, setup.program.interface)
            if self._is_timed
            else setup.tensors.build_batch(snapshots.graphs)
        )
        for name, split_ids in self.supervision.labeled_splits.items():
            rows = batch.rows[name]
            is_seed = split_ids[rows] == split
            if isinstance(batch, SnapshotBatch):
                is_seed &= batch.get_current_mask(setup.dataset, name)
            output_rows = [selected := np.flatnonzero(is_seed)]
            if (reverse_rows := self.supervision.get_reverse_edge_index(name)) is not None:
                # An edge and its reverse are in the same ascending run of `rows`.
                run_offsets = np.cumsum(np.diff(rows, prepend=-1) <= 0) * len(reverse_rows)
                keys = (run_offsets + reverse_rows[rows])[selected]
                output_rows.append((run_offsets + rows).searchsorted(keys))
            step[name] = SeedBatch(Seeds(rows[selected]), output_rows=np.stack(output_rows))
        return Batch(
            self.build_feed(batch.feed, on_host), self.build_labels(step, on_host), on_host
        )
