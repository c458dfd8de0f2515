"""The interface between the training loop and a batch source."""

from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np

from gnnspec.core.schema import GLOBAL, Target
from gnnspec.data.dataset import Array, Indices
from gnnspec.inference.ranking import Factorizer
from gnnspec.inference.records import Scores
from gnnspec.training.tasks.base import Batch, BatchSource, Shard
from gnnspec.training.tasks.links import (
    GraphView,
    compute_popularity,
    compute_recall,
    sample_ranked_sources,
)


class Task:
    shard = Shard()

    def __init__(self, source: BatchSource) -> None:
        self.source, self.supervision = source, source.supervision
        self.setup, self.model, self.device = source.setup, source.model, source.device
        self.settings, self.targets = source.settings, source.targets
        self.calls_per_epoch, self.is_sharded = source.calls_per_epoch, source.is_sharded
        self.notes = self.supervision.views.notes
        """Messages about the training procedure to show to the user."""
        if not self.targets and GLOBAL not in self.setup.partition.sets:
            self.notes += (
                "no held-out data: the validation loss is the objective on the training data, "
                "with the same random values in every epoch",
            )
        self.final_metrics: tuple[str, ...] = (f"recall@{self.settings.top_k}",)
        """The metrics that `compute_final_scores` reports for a link target."""
        self.iter_evaluation_batches = source.iter_evaluation_batches
        self.compute_outputs, self.find_non_finite = source.compute_outputs, source.find_non_finite
        self.run_probe, self.to_tensor = source.run_probe, source.convert_to_tensor

    def iter_training_batches(self, rng: np.random.Generator) -> Iterable[Batch]:
        if self.settings.known_labels:
            return self._iter_batches_with_hidden_labels(rng)
        return self.source.iter_training_batches(rng, self.shard)

    def _iter_batches_with_hidden_labels(self, rng: np.random.Generator) -> Iterator[Batch]:
        with self.supervision.hide_labels(rng):
            yield from self.source.iter_training_batches(rng, self.shard)

    def compute_final_scores(self, target: Target, split: int, *, baseline: bool = False) -> Scores:
        """Compute the metrics that are too expensive to evaluate after every epoch."""
        if target.attribute is not None or not self.final_metrics:
            return {}
        if target.set in self.supervision.link_histories:
            return self._compute_future_recall(target, split, baseline)
        links = self.supervision.links[target.set]

        @cache
        def get_popularity(view: GraphView) -> Array:
            return compute_popularity(links, view.edge_masks[target.set])

        def get_popularity_scores(view: GraphView, pairs: Indices) -> Array:
            return np.asarray(get_popularity(view)[pairs[1]])

        scorer = get_popularity_scores if baseline else partial(self.source.score_pairs, target)

        def get_factorizer(view: GraphView) -> Factorizer | None:
            return None if baseline else self.source.create_factorizer(target, view)

        periods = self.supervision.views.list_ranking_periods(target.set, split)
        recall = compute_recall(self.setup, links, split, periods, scorer, get_factorizer)
        return {} if recall is None else {self.final_metrics[0]: recall}

    def _compute_future_recall(self, target: Target, split: int, baseline: bool) -> Scores:
        # Deferred import: only sampling requires numba.
        from gnnspec.inference.future_links import compute_future_recall, rank_future_links

        name, dataset, view = target.set, self.setup.dataset, self.supervision.training_view
        links, history = self.supervision.links[name], self.supervision.link_histories[name]
        sources = np.unique((true_pairs := links.positives[split])[0])
        sources = sources[sample_ranked_sources(links, len(sources), self.setup.seed)]
        scorer = history.score_pairs if baseline else partial(self.source.score_pairs, target, view)
        factorizer = None if baseline else self.source.create_factorizer(target, view)
        pairs = rank_future_links(dataset, name, sources, self.settings.top_k, scorer, factorizer)
        true_pairs = true_pairs[:, np.isin(true_pairs[0], sources)]
        return {self.final_metrics[0]: compute_future_recall(dataset, name, true_pairs, pairs)}
