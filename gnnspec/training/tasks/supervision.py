"""Selects the labeled rows and links of each step, and the subgraph that is visible to them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gnnspec.core.schema import GLOBAL, Target
from gnnspec.core.settings import is_causal
from gnnspec.data import DataError
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.event_times import has_timed_labels
from gnnspec.data.known_labels import reveal_labels
from gnnspec.data.sampling.seeds import Query, Seeds, create_link_seeds, create_seeds
from gnnspec.inference.ranking import get_pairs_input_name
from gnnspec.training.held_out import HeldOutLinks
from gnnspec.training.history_baseline import LinkHistory, compute_history_baseline
from gnnspec.training.negatives import NodeDistribution
from gnnspec.training.setup import TrainingSetup
from gnnspec.training.splits import NO_SPLIT, TRAIN
from gnnspec.training.tasks.links import GraphView, LinkViews, compute_popularity


@dataclass(frozen=True)
class SeedBatch:
    """The rows or node pairs of one set that contribute to a loss."""

    seeds: Seeds
    is_symmetric: bool = False
    """Whether each prediction is averaged with that of the reverse edge."""
    is_link: Mask | None = None
    weights: Array | None = None
    baseline: Array | None = None
    output_rows: Indices | None = None
    """The output row of each seed, then of each reverse edge. None means query order."""

    @classmethod
    def from_pairs(cls, positives: Indices, negatives: Indices) -> Self:
        pairs = np.hstack([positives, negatives])
        return cls(Seeds(pairs), is_link=np.arange(pairs.shape[1]) < positives.shape[1])

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, selected: Indices) -> "SeedBatch":
        is_link, weights, baseline = (
            None if x is None else x[selected] for x in (self.is_link, self.weights, self.baseline)
        )
        return SeedBatch(self.seeds[selected], self.is_symmetric, is_link, weights, baseline)

    @property
    def rows(self) -> Indices:
        return self.seeds.ids if self.seeds.rows is None else self.seeds.rows


Step = Mapping[str, SeedBatch]
"""Keyed by set name, or by `EDGES.pairs` for links."""


class LabelArrays(NamedTuple):
    """The contents of a `BatchLabels`, on the host."""

    values: Array
    output_rows: Indices
    """`[1, count]`, or `[2, count]` with the reverse edges."""
    baseline: Array | None = None
    weights: Array | None = None


def get_pair_set_name(edge_set: str) -> str:
    return get_pairs_input_name(edge_set).removesuffix(".index")


class Supervision:
    def __init__(self, setup: TrainingSetup) -> None:
        self.setup, self._dataset = setup, setup.dataset
        self._settings, targets = setup.program.settings, setup.program.targets
        self.labels = {t: setup.tensors.get_labels(t.attribute) for t in targets if t.attribute}
        self._history_baselines = {t: compute_history_baseline(setup, t) for t in self.labels}
        self.links = {name: HeldOutLinks(setup, name) for name in setup.partition.links}
        self.link_histories = {
            name: LinkHistory(self._dataset, name)
            for name in self.links
            if name in setup.program.schema.future_links
        }
        """The baseline of each declared link set. These links are labels, not view edges."""
        self.views = LinkViews(setup, {} if self.link_histories else self.links)
        self.training_view = self.views.get_training_view()
        self._has_label_cutoffs = has_timed_labels(setup.dataset, targets)
        timed_links = [name for name in self.links if name in setup.dataset.timed_sets]
        scores_all_links = is_causal(self._settings.sampler) or self._settings.hide == 0
        self._has_link_cutoffs = bool(self.link_histories or (timed_links and scores_all_links))
        if self._has_link_cutoffs:
            self.views.check_duplicate_times()
            if untimed_links := self.links.keys() - timed_links:
                raise DataError(
                    f"each link is restricted to its past, but `{min(untimed_links)}` has "
                    f"no time column"
                    "\nhelp: name the column with `at`, or predict these links in a separate spec"
                )
        self._mask_fraction = 0 if self._has_link_cutoffs else self._settings.hide
        reveal_labels(setup.tensors, setup.program.interface, setup.training_masks)

    @contextmanager
    def hide_labels(self, rng: np.random.Generator) -> Iterator[None]:
        """Hide a random subset of the labels that `known` reads, and score only those rows."""
        setup, labels, hidden = self.setup, self.labels, {}
        fractions = {n.partition(".")[0]: x for n, x in self._settings.known_labels.items()}
        for name, fraction in fractions.items():
            rows = rng.permutation(np.flatnonzero(self.labeled_splits[name] == TRAIN))
            hidden[name] = np.zeros(self._dataset.sets[name].count, bool)
            hidden[name][rows[: math.ceil(fraction * len(rows))]] = True
        self.labels = {
            target: replace(x, label_mask=x.label_mask & hidden.get(target.set, True))
            for target, x in labels.items()
        }
        visible_masks = {name: setup.training_masks[name] & ~mask for name, mask in hidden.items()}
        reveal_labels(setup.tensors, setup.program.interface, visible_masks)
        try:
            yield
        finally:
            self.labels = labels
            reveal_labels(setup.tensors, setup.program.interface, setup.training_masks)

    @property
    def has_seed_cutoffs(self) -> bool:
        """Whether visible rows differ between seeds, so a step cannot use a single view."""
        return self._has_label_cutoffs or self._has_link_cutoffs

    @cached_property
    def labeled_splits(self) -> dict[str, Array]:
        """For each label set, the split of each labeled row, in one direction if undirected."""
        if not self.setup.program.targets:
            # `minimize` needs no labels, so every graph is a seed.
            all_graphs = np.full(self._dataset.graphs.count, TRAIN, np.int8)
            return {GLOBAL: self.setup.partition.sets.get(GLOBAL, all_graphs)}
        result = {}
        for name in dict.fromkeys(target.set for target in self.labels):
            is_seed = np.any(
                [x.label_mask for spec_target, x in self.labels.items() if spec_target.set == name],
                axis=0,
            )
            if (reverse_rows := self.get_reverse_edge_index(name)) is not None:
                is_seed &= reverse_rows >= np.arange(len(reverse_rows))
            result[name] = np.where(is_seed, self.setup.partition.sets[name], NO_SPLIT)
        return result

    def get_reverse_edge_index(self, name: str) -> Indices | None:
        edges = self._dataset.edges.get(name)
        return edges.reverse_edge_index if edges else None

    def create_seed_batch(self, name: str, rows: Indices) -> SeedBatch:
        is_timed = self._has_label_cutoffs and self._dataset.sets[name].time is not None
        seeds = create_seeds(self._dataset, name, rows, is_timed)
        return SeedBatch(seeds, self.get_reverse_edge_index(name) is not None)

    def select_labeled_seeds(self, split: int) -> dict[str, SeedBatch]:
        return {
            name: self.create_seed_batch(name, np.flatnonzero(split_ids == split))
            for name, split_ids in self.labeled_splits.items()
        }

    def estimate_link_count(self) -> int:
        """Estimate the largest number of links that any set scores in one epoch."""
        counts = (links.positives[TRAIN].shape[1] for links in self.links.values())
        return int(max(counts, default=0) * (self._mask_fraction or 1))

    def sample_epoch_links(
        self, rng: np.random.Generator
    ) -> tuple[GraphView, dict[str, SeedBatch]]:
        """Return the graph of one epoch, and the links to score on it."""
        message_masks, step = {}, {}
        for name, links in self.links.items():
            message_masks[name], pairs = links.sample_supervision_links(self._mask_fraction, rng)
            pairs = links.randomize_direction(pairs, rng)
            before = links.get_first_timestamps(pairs) if self._has_link_cutoffs else None
            seeds = (
                create_link_seeds(self._dataset, pairs)
                if self.link_histories
                else Seeds(pairs, None, before)
            )
            step[get_pair_set_name(name)] = SeedBatch(seeds)
        if self.links and self._mask_fraction:
            return self.views.build_epoch_view(message_masks), step
        return self.training_view, step

    def add_negatives(
        self, step: Step, rng: np.random.Generator, distribution: NodeDistribution | None = None
    ) -> Step:
        """Add negatives to `step`. Each inherits the source, time and weight of its positive."""
        step = dict(step)
        for name, links in self.links.items():
            positives = step[get_pair_set_name(name)]
            origins = np.arange(len(positives)).repeat(self._settings.negatives)
            negatives, accepted_indices = links.sample_training_negatives(
                positives.seeds.ids[:, origins], rng, distribution
            )
            pairs = positives[np.append(np.arange(len(positives)), origins[accepted_indices])]
            pairs.seeds.ids[:, len(positives) :] = negatives
            is_link = np.arange(len(pairs)) < len(positives)
            step[get_pair_set_name(name)] = replace(pairs, is_link=is_link)
        return step

    def plan_evaluation(self, split: int) -> list[tuple[GraphView, Step]]:
        """Return steps that cover `split`. The last step contains the attribute labels."""
        periods, labeled = self.views.list_periods(split), self.select_labeled_seeds(split)
        plan: list[tuple[GraphView, Step]] = []
        for period in periods:
            is_last = period is periods[-1]
            step = {name: x if is_last else x[np.arange(0)] for name, x in labeled.items()}
            for name, links in self.links.items():
                if name in self.link_histories:
                    step[get_pair_set_name(name)] = self._select_future_links(name, split)
                    continue
                positives, negatives = (
                    np.zeros((2, 0), np.int64)
                    if split == TRAIN
                    else pairs[split][:, period.source_masks[name][pairs[split][0]]]
                    for pairs in (links.positives, links.negatives)
                )
                batch = SeedBatch.from_pairs(positives, negatives)
                popularity = compute_popularity(links, period.view.edge_masks[name])
                step[get_pair_set_name(name)] = replace(
                    batch,
                    is_symmetric=links.candidates.undirected,
                    baseline=popularity[batch.seeds.ids[1], None],
                )
            plan.append((period.view, step))
        return plan

    def _select_future_links(self, name: str, split: int) -> SeedBatch:
        links, no_pairs = self.links[name], np.zeros((2, 0), np.int64)
        batch = SeedBatch.from_pairs(
            *(no_pairs if split == TRAIN else x[split] for x in (links.positives, links.negatives))
        )
        return replace(
            batch,
            seeds=create_link_seeds(self._dataset, batch.seeds.ids),
            baseline=self.link_histories[name].score_pairs(batch.seeds.ids)[:, None],
        )

    def build_query(self, step: Step) -> Query:
        """Return the seeds of `step` by set. A symmetric set's reverse edges follow its seeds."""
        query = {}
        for name, batch in step.items():
            seeds = query[name] = batch.seeds
            if batch.is_symmetric:
                rows, reverse_rows = seeds.rows, self.get_reverse_edge_index(name)
                query[name] = Seeds(
                    np.hstack([seeds.ids, seeds.ids[::-1]]),
                    None
                    if rows is None or reverse_rows is None
                    else np.append(rows, reverse_rows[rows]),
                    None if seeds.before is None else np.tile(seeds.before, 2),
                )
        return query

    def select_labels(self, target: Target, step: Step) -> LabelArrays:
        batch = step[target.set if target.attribute else get_pair_set_name(target.set)]
        if batch.is_link is None:
            labels = self.labels[target]
            selected = np.flatnonzero(labels.label_mask[batch.rows])
            values = labels.values[batch.rows[selected]]
            if (history := self._history_baselines[target]) is not None:
                batch = replace(batch, baseline=history[batch.rows[selected]])
        else:
            selected, values = np.arange(len(batch)), batch.is_link.astype(np.float32)[:, None]
        output_rows = (
            np.add.outer(np.arange(1 + batch.is_symmetric) * len(batch), selected)
            if batch.output_rows is None
            else batch.output_rows.take(selected, axis=1)
        )
        weights = None if batch.weights is None else batch.weights[selected]
        return LabelArrays(values, output_rows, batch.baseline, weights)
