"""Scores held-out links against sampled non-links, on the graph without the held-out links."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gnnspec.core.schema import Target
from gnnspec.data import Dataset, Edges, Tensors
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.errors import GnnspecError
from gnnspec.inference import metrics
from gnnspec.inference.link_scorers import create_candidate_scorer
from gnnspec.inference.predict import Predictions, create_ensemble_scorer
from gnnspec.inference.ranking import LinkCandidates
from gnnspec.inference.triple_predictions import compute_ensemble_logits
from gnnspec.inference.triples import KnowledgeGraph, compute_rank_scores, rank_triples
from gnnspec.runtime.derived_inputs import find_relation_input

_NEGATIVE_DRAW_COUNT = 8
"""Negative sampling attempts per link. A link gets no negative if all are rejected."""


def evaluate_links(
    members: Sequence[Predictions], target: Target, split_ids: Array, split_id: int
) -> dict[str, Any]:
    """Score the new links of split `split_id`, with messages passed on earlier splits only."""
    if split_id == 0:
        raise GnnspecError("training links are the model's input, so they cannot be scored")
    if find_relation_input(members[0].model.interface, target.set):
        return _evaluate_triples(members, target.set, split_ids, split_id)
    dataset = members[0].dataset
    edges, candidates = dataset.edges[target.set], LinkCandidates(dataset, target.set)
    keys, is_visible = candidates.encode_pairs(edges.index), split_ids < split_id
    is_scored = (split_ids == split_id) & ~np.isin(keys, keys[is_visible])
    is_scored &= ~candidates.is_loop(edges.index)
    if candidates.undirected:
        is_scored &= edges.index[0] < edges.index[1]
    rows = np.flatnonzero(is_scored)
    rows = rows[np.unique(keys[rows], return_index=True)[1]]
    if not len(rows):
        return {}
    rng, positives = np.random.default_rng(0), edges.index[:, rows]
    if candidates.undirected:
        positives = np.where(rng.random(len(rows)) < 0.5, positives, positives[::-1])
    negatives = _sample_non_links(candidates, positives[0], keys, rng)
    hidden_keys = np.setdiff1d(keys[~is_visible], keys[is_visible])
    start_time = _find_start_time(edges, is_visible, is_scored)
    visible_members = [
        Predictions(member.model, _hide_links(member.dataset, target.set, hidden_keys, start_time))
        for member in members
    ]
    scorer = create_ensemble_scorer(visible_members, target)
    logits = scorer(np.hstack([positives, negatives]))
    is_link = np.arange(len(logits)) < len(rows)
    scores = metrics.compute_auc(logits, is_link)
    return scores | metrics.compute_average_precision(logits, is_link) | {"row_count": len(rows)}


def _evaluate_triples(
    members: Sequence[Predictions], name: str, split_ids: Array, split_id: int
) -> dict[str, Any]:
    dataset, is_visible, scorers = members[0].dataset, split_ids < split_id, []
    edges, is_scored = dataset.edges[name], split_ids == split_id
    if not is_scored.any():
        return {}
    keys = LinkCandidates(dataset, name).encode_pairs(edges.index)
    hidden_keys = np.setdiff1d(keys[~is_visible], keys[is_visible])
    start_time = _find_start_time(edges, is_visible, is_scored)
    for member in members:
        model = member.model
        graph = KnowledgeGraph(
            Tensors(member.dataset, model.interface, model.encoding), model.interface, name
        )
        visible_dataset = _hide_links(member.dataset, name, hidden_keys, start_time)
        # A node pair can have both a visible and a held-out triple, so filter triples by row.
        visible_triples = member.dataset.edges[name].filter_rows(is_visible)
        visible_dataset = replace(
            visible_dataset, edges={**visible_dataset.edges, name: visible_triples}
        )
        tensors = Tensors(visible_dataset, model.interface, model.encoding)
        scorers.append(create_candidate_scorer(model, tensors, model.targets[0], graph))
    triples = graph.select_new_triples(is_scored, is_visible)
    ranks = rank_triples(graph, triples, partial(compute_ensemble_logits, scorers))[:, 1]
    return compute_rank_scores(ranks) | {"row_count": triples.shape[1]} if len(ranks) else {}


def _find_start_time(edges: Edges, is_visible: Mask, is_scored: Mask) -> float:
    """Return the time of the first scored link if no visible link is later, or else inf."""
    if edges.time is None or not (edges.time[is_visible] <= edges.time[is_scored].min()).all():
        return np.inf
    return float(edges.time[is_scored].min())


def _sample_non_links(
    candidates: LinkCandidates, sources: Indices, link_keys: Indices, rng: np.random.Generator
) -> Indices:
    starts, sizes = (x[sources, None] for x in candidates.ranges)
    destinations = starts + rng.integers(sizes, size=(len(sources), _NEGATIVE_DRAW_COUNT))
    pairs = np.stack(np.broadcast_arrays(sources[:, None], destinations))
    is_valid = ~np.isin(candidates.encode_pairs(pairs), link_keys) & ~candidates.is_loop(pairs)
    return np.asarray(pairs[:, is_valid & (is_valid.cumsum(axis=1) == 1)])


def _hide_links(dataset: Dataset, name: str, hidden_keys: Indices, start_time: float) -> Dataset:
    """Remove the pairs `hidden_keys` from each edge set, and timed edges from `start_time` on."""
    links, candidates = dataset.edges[name], LinkCandidates(dataset, name)
    for other_name, other in dataset.edges.items():
        is_hidden = np.zeros(other.count, bool)
        for step in (1,) if other_name == name else (1, -1):
            if (other.source, other.target)[::step] == (links.source, links.target):
                is_hidden |= np.isin(candidates.encode_pairs(other.index[::step]), hidden_keys)
        if other.time is not None and start_time < np.inf:
            is_hidden |= other.time >= start_time
        dataset = dataset.filter_edges(other_name, ~is_hidden)
    return dataset
