"""The baseline of a task: the mean of each entity's own most recent earlier labels."""

import numpy as np

from gnnspec.core.schema import TASK, Schema, Target
from gnnspec.data.dataset import Array, Dataset, Indices
from gnnspec.data.future_links import get_pair_events
from gnnspec.data.ordering import compute_dense_ranks, pack_keys
from gnnspec.training.setup import TrainingSetup

HISTORY_LENGTH = 10


def has_history_baseline(schema: Schema, target: Target) -> bool:
    has_key = any(key.source == TASK for key in schema.foreign_keys.values())
    return has_key and (target.set == TASK or target.set in schema.future_links)


class LinkHistory:
    """Scores a declared link by its frequency for the entity over the previous ten label times.

    Ties are broken by the destination's link count at the previous label time.
    """

    def __init__(self, dataset: Dataset, name: str) -> None:
        task, links = dataset.nodes[TASK], dataset.edges[name]
        self._entities = get_pair_events(dataset, name).task_entities
        self._time_ranks = compute_dense_ranks(np.asarray(task.time))
        self._destination_count = dataset.nodes[links.target].count
        self._stride = int(self._time_ranks.max(initial=0)) + HISTORY_LENGTH + 1
        self._keys = [np.sort(keys) for keys in self._encode_pairs(links.index)]

    def score_pairs(self, pairs: Indices) -> Array:
        own_count, total_count = (
            stored.searchsorted(keys) - stored.searchsorted(keys - length)
            for stored, keys, length in zip(
                self._keys, self._encode_pairs(pairs), (HISTORY_LENGTH, 1), strict=True
            )
        )
        return np.asarray(own_count - 1 / np.log2(total_count + 2), np.float32)

    def _encode_pairs(self, pairs: Indices) -> tuple[Indices, Indices]:
        """Return sort keys by entity, destination and time, and by destination and time."""
        keys = pairs[1] * self._stride + self._time_ranks[pairs[0]]
        return self._entities[pairs[0]] * (self._destination_count * self._stride) + keys, keys


def compute_history_baseline(setup: TrainingSetup, target: Target) -> Array | None:
    """Return a prediction for each task row in the output's units, or None for other targets.

    An entity with no earlier label gets the mean of the training labels. For classes that mean
    also counts as one label, which keeps the logits finite.
    """
    dataset, schema, attribute = setup.dataset, setup.program.schema, target.attribute
    if not attribute or not has_history_baseline(schema, target):
        return None
    rows = dataset.nodes[TASK]
    keys = [edges for edges in dataset.edges.values() if edges.source == TASK]
    if rows.time is None or not keys:
        return None
    entities = np.zeros((len(keys), rows.count), np.int64)
    for entity_rows, edges in zip(entities, keys, strict=True):
        entity_rows[edges.index[0]] = edges.index[1] + 1
    labels = setup.tensors.get_labels(attribute)
    values = labels.values
    if attribute.kind == "class":
        class_count = setup.encoding.vocabularies[attribute.tensor].size
        values = (values[:, None] == np.arange(class_count)).astype(np.float32)
    prior = np.nanmean(values[labels.label_mask & setup.training_masks[TASK]], axis=0)

    groups = compute_dense_ranks(pack_keys(*entities))
    sort_keys = groups * rows.count + compute_dense_ranks(rows.time)
    history = np.flatnonzero(labels.label_mask & entities.all(axis=0))
    history = history[np.argsort(sort_keys[history], kind="stable")]
    end_offsets = sort_keys[history].searchsorted(sort_keys)
    starts = np.maximum(
        sort_keys[history].searchsorted(groups * rows.count), end_offsets - HISTORY_LENGTH
    )
    totals = np.zeros((len(history) + 1, *values.shape[1:]))
    np.cumsum(np.nan_to_num(values[history] - prior), axis=0, dtype=np.float64, out=totals[1:])
    counts = (end_offsets - starts).reshape(-1, *[1] * (values.ndim - 1))
    is_class = attribute.kind in ("class", "bool")
    means = prior + (totals[end_offsets] - totals[starts]) / np.maximum(counts + is_class, 1)
    if is_class:
        means = means.clip(1e-6, 1 - 1e-6)
        means = np.log(means / (1 - means) if attribute.kind == "bool" else means)
    return np.asarray(means, np.float32)
