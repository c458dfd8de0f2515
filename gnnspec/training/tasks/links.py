"""The edges that are visible while links are scored, and the ranking of held-out links."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gnnspec.compiler.passes.sampling.causality import check_isolated_nodes
from gnnspec.data import DataError, Edges
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.errors import GnnspecError
from gnnspec.inference.ranking import Factorizer
from gnnspec.training.held_out import HeldOutLinks
from gnnspec.training.setup import TrainingSetup
from gnnspec.training.splits import TRAIN, VAL

_MAX_RANKED_PAIRS = 20_000_000
"""Above this pair count, recall is estimated from a seeded sample of the source nodes."""
_MIN_RANKED_SOURCES = 50
_RANKING_GROUPS = 8
"""The number of graph views for ranking links that another edge set duplicates."""
_MAX_PERIODS = 8
"""The number of views that score a split whose links are not all later than the visible ones."""


@dataclass(frozen=True, eq=False)
class GraphView:
    """A subgraph for message passing. Batch sources cache their inputs by its identity."""

    edge_masks: Mapping[str, Mask]
    """The visible rows of each edge set that has hidden rows."""


class Period(NamedTuple):
    """A view, and for each link set the mask of the source nodes whose links it scores."""

    view: GraphView
    source_masks: Mapping[str, Mask]


class LinkViews:
    """Builds views that exclude the scored links, their duplicates, and all but earlier rows."""

    def __init__(self, setup: TrainingSetup, links: Mapping[str, HeldOutLinks]) -> None:
        self._setup, self._dataset, self._links = setup, setup.dataset, links
        self._timed_links = {n: (x, x.times) for n, x in links.items() if x.times is not None}
        self._views: dict[tuple[int, float], GraphView] = {}
        self._ranking_periods: dict[tuple[str, int], list[Period]] = {}
        self._duplicates = {
            (name, other): rows
            for name, held_out in links.items()
            for other, edges in setup.dataset.edges.items()
            if other != name and (rows := _find_duplicate_edges(held_out, edges)) is not None
        }
        self.notes = tuple(
            f"`{other}` repeats {int((rows >= 0).sum()):,} links of `{name}`, "
            "which are hidden whenever those links are"
            for (name, other), rows in self._duplicates.items()
        )
        if self._timed_links:
            outputs = [setup.program.outputs[target.output] for target in setup.program.targets]
            check_isolated_nodes(outputs, self._dataset.timed_sets)

    def check_duplicate_times(self) -> None:
        """A time cutoff on each link cannot hide a duplicate that has no time."""
        for name, other in self._duplicates:
            if self._dataset.edges[other].time is None:
                raise DataError(
                    f"`{other}` duplicates links of `{name}` without timestamps, which would"
                    f" leak the labels\nhelp: use `reverse({name})` instead of `{other}`"
                )

    def get_training_view(self) -> GraphView:
        """Return the view with every training link, up to the time of the last one."""
        last_times = [
            times[links.split_ids == TRAIN].max() for links, times in self._timed_links.values()
        ]
        if (cutoff := self._find_first_held_out_time(VAL)) <= max(last_times, default=-np.inf):
            cutoff = np.nextafter(max(last_times), np.inf)
        return self._get_split_view(VAL, cutoff)

    def build_epoch_view(self, message_masks: Mapping[str, Mask]) -> GraphView:
        scored_times = (
            times[(links.split_ids == TRAIN) & ~message_masks[name]].min(initial=np.inf)
            for name, (links, times) in self._timed_links.items()
        )
        return self._build_view(message_masks, min(scored_times, default=np.inf))

    def list_periods(self, split: int) -> list[Period]:
        """Group the source nodes by the time of their first link in `split`."""
        split = max(split, VAL)
        first_times = {name: _find_first_times(x, split) for name, x in self._links.items()}
        cutoffs = np.array([self._find_first_held_out_time(split)])
        if any(
            times[links.get_message_mask(split)].max() >= cutoffs[0]
            for links, times in self._timed_links.values()
        ):
            times = np.sort(np.concatenate([x[np.isfinite(x)] for x in first_times.values()]))
            cutoffs = np.unique(times[:: len(times) // _MAX_PERIODS + 1]) if len(times) else cutoffs
        indices = {n: cutoffs[1:].searchsorted(x, "right") for n, x in first_times.items()}
        return [
            Period(self._get_split_view(split, cutoff), {n: x == index for n, x in indices.items()})
            for index, cutoff in enumerate(cutoffs.tolist())
        ]

    def list_ranking_periods(self, name: str, split: int) -> list[Period]:
        """Subdivide the periods so that no candidate pair of a ranked source has a visible row.

        A row that repeats a held-out link is hidden, so a visible row would leak that its pair is a
        negative.
        """
        if (name, split) in self._ranking_periods:
            return self._ranking_periods[name, split]
        links, periods = self._links[name], self.list_periods(split)
        # With times on both sets, rows are hidden by time for links and non-links alike.
        duplicates = {
            other: rows
            for (link_set, other), rows in self._duplicates.items()
            if link_set == name and (links.times is None or self._dataset.edges[other].time is None)
        }
        if duplicates:
            groups = np.arange(len(links.candidates.ranges[0])) % _RANKING_GROUPS
            periods = [
                self._hide_non_links(view, name, source_masks[name] & (groups == group), duplicates)
                for view, source_masks in periods
                for group in range(_RANKING_GROUPS)
            ]
        return self._ranking_periods.setdefault((name, split), periods)

    def _hide_non_links(
        self, view: GraphView, name: str, source_mask: Mask, duplicates: Mapping[str, Indices]
    ) -> Period:
        masks, source_set = dict(view.edge_masks), self._links[name].edges.source
        for other, link_rows in duplicates.items():
            edges = self._dataset.edges[other]
            for node_set, index in zip((edges.source, edges.target), edges.index, strict=True):
                if node_set == source_set:
                    masks[other] = masks[other] & ~(source_mask[index] & (link_rows < 0))
        return Period(GraphView(masks), {name: source_mask})

    def _find_first_held_out_time(self, split: int) -> float:
        held_out_times = (
            float(times[links.split_ids >= split].min(initial=np.inf))
            for links, times in self._timed_links.values()
        )
        return min(held_out_times, default=np.inf)

    def _get_split_view(self, split: int, cutoff: float) -> GraphView:
        # Without links, one view and thus one adjacency serves all splits.
        split = split if self._links else VAL
        if (split, cutoff) not in self._views:
            masks = {name: links.get_message_mask(split) for name, links in self._links.items()}
            self._views[split, cutoff] = self._build_view(masks, cutoff)
        return self._views[split, cutoff]

    def _build_view(self, message_masks: Mapping[str, Mask], cutoff: float) -> GraphView:
        dataset, masks = self._dataset, dict(message_masks)
        for (name, other), rows in self._duplicates.items():
            masks[other] = masks.get(other, True) & (message_masks[name][rows] | (rows < 0))
        labeled_sets = [target.set for target in self._setup.program.targets if target.attribute]
        for name, edges in dataset.edges.items() if self._timed_links else ():
            if dataset.is_time_dependent(name):
                masks[name] = masks.get(name, True) & (
                    dataset.compute_visibility_times(name) < cutoff
                )
            elif edges.time is not None:
                masks[name] = masks.get(name, True) & ~(edges.time >= cutoff)
        if conflicts := [name for name in labeled_sets if name in masks]:
            raise GnnspecError(
                f"cannot predict an attribute of `{conflicts[0]}` with held-out edges\n"
                "help: predict the links and the attribute in separate specs"
            )
        return GraphView(masks)


def compute_popularity(links: HeldOutLinks, edge_mask: Mask) -> Array:
    """Return `log(degree / mean degree)` for each destination node, with add-one smoothing."""
    starts, sizes = links.candidates.ranges
    degrees = (
        np.bincount(links.edges.index[1, edge_mask], minlength=int((starts + sizes).max())) + 1
    )
    return np.asarray(np.log(degrees / degrees.mean()), np.float32)


def sample_ranked_sources(links: HeldOutLinks, source_count: int, seed: int) -> Indices:
    """Return the ascending indices of the sources that recall is estimated from."""
    max_sources = max(
        _MIN_RANKED_SOURCES, _MAX_RANKED_PAIRS // int(links.candidates.ranges[1].max())
    )
    return np.sort(np.random.default_rng(seed).permutation(source_count)[:max_sources])


def compute_recall(
    setup: TrainingSetup,
    links: HeldOutLinks,
    split: int,
    periods: list[Period],
    score_pairs: Callable[[GraphView, Indices], Array],
    get_factorizer: Callable[[GraphView], Factorizer | None],
) -> float | None:
    """Compute recall@k of each source node's links in `split`, averaged over the sources."""
    true_pairs, candidates = links.add_reverse_pairs(links.positives[split]), links.candidates
    sources, relevant_counts = np.unique(true_pairs[0], return_counts=True)
    if not len(sources):
        return None
    sample = sample_ranked_sources(links, len(sources), setup.seed)
    existing_pairs = links.edges.index[:, links.get_message_mask(split)]
    cutoffs = None
    if links.times is not None and setup.dataset.get_node_times(links.edges.target) is not None:
        cutoffs = np.full(len(candidates.ranges[0]), -np.inf)
        np.maximum.at(cutoffs, true_pairs[0], links.get_first_timestamps(true_pairs))
    top_pairs = np.hstack(
        [
            candidates.find_top_pairs(
                partial(score_pairs, view),
                sources[sample][source_masks[candidates.edge_set][sources[sample]]],
                existing_pairs,
                setup.program.settings.top_k,
                get_factorizer(view),
                cutoffs,
            )[0]
            for view, source_masks in periods
        ]
    )
    is_hit = np.isin(candidates.encode_pairs(top_pairs), candidates.encode_pairs(true_pairs))
    hit_counts = np.bincount(sources.searchsorted(top_pairs[0, is_hit]), minlength=len(sources))
    return float((hit_counts / relevant_counts)[sample].mean())


def _find_first_times(links: HeldOutLinks, split: int) -> Array:
    """Return the time of each source node's first link in `split`, or inf."""
    times = np.full(len(links.candidates.ranges[0]), np.inf)
    if links.times is not None:
        pairs = links.add_reverse_pairs(links.positives[split])
        np.minimum.at(times, pairs[0], links.get_first_timestamps(pairs))
    return times


def _find_duplicate_edges(links: HeldOutLinks, edges: Edges) -> Indices | None:
    """Return the index of the link that each edge of `edges` duplicates, or -1 for none.

    Returns None if no edge of `edges` duplicates a link, in either direction. Such an edge
    set leaks the labels, as reviews do for purchases.
    """
    unique_keys, first_indices = np.unique(
        links.candidates.encode_pairs(links.edges.index), return_index=True
    )
    endpoints = (links.edges.source, links.edges.target)
    rows = np.full(edges.count, -1)
    for index, other_endpoints in (
        (edges.index[::-1], (edges.target, edges.source)),
        (edges.index, (edges.source, edges.target)),
    ):
        if other_endpoints == endpoints:
            keys = links.candidates.encode_pairs(index)
            indices = unique_keys.searchsorted(keys).clip(max=len(unique_keys) - 1)
            rows = np.where(unique_keys[indices] == keys, first_indices[indices], rows)
    if links.times is not None and edges.time is not None:
        # An edge that precedes its link is not a leak.
        rows[edges.time < links.times[rows]] = -1
    return rows if (rows >= 0).any() else None
