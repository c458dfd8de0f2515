"""Scores and ranks the links that `future(list(...))` declares, each at its task row's time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.bilinear import build_factor_program
from gnnspec.compiler.passes.sampling.stages import split_into_stages
from gnnspec.core.schema import REPEATS, TASK, Target
from gnnspec.data import Dataset, Tensors, build_link_table
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.future_links import (
    build_link_keys,
    drop_later_destinations,
    get_pair_events,
    group_rows_by_time,
)
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.sample import Runner
from gnnspec.data.sampling.seeds import Seeds, create_link_seeds
from gnnspec.inference.layerwise import LayerwiseInference
from gnnspec.inference.ranking import Factorizer, LinkCandidates, Scorer


class FutureLinkScorer:
    def __init__(
        self,
        program: Program,
        target: Target,
        graph: Graph,
        tensors: Tensors,
        runner: Runner,
        refresh: Callable[[LayerwiseInference], LayerwiseInference] = lambda inference: inference,
    ) -> None:
        """`refresh` updates a `LayerwiseInference` before each use, since weights may change."""
        self._program, self._target, self._dataset = program, target, graph.dataset
        self._context, self._refresh = (graph, tensors, runner), refresh
        self._pair_set = f"{target.set}.pairs"

    def score_pairs(self, pairs: Indices) -> Array:
        query = {self._pair_set: create_link_seeds(self._dataset, pairs)}
        return self._refresh(self._score_inference).compute_outputs(query)[self._target.output]

    @cached_property
    def factorizer(self) -> Factorizer | None:
        """None if the score has no factorization. The pairs of one call must have one time."""
        if (program := build_factor_program(self._program, self._target, False)) is None:
            return None
        inputs = (x for x in sort_topologically(program.outputs.values()) if x.op == "input")
        if any(x.attrs.name.endswith(REPEATS) for x in inputs):
            return None
        inference = LayerwiseInference(split_into_stages(program), *self._context)
        name = self._dataset.edges[self._target.set].target
        candidates = np.arange(self._dataset.nodes[name].count)

        def compute_factors(pairs: Indices) -> dict[str, Array]:
            seeds = create_link_seeds(self._dataset, pairs)
            assert seeds.before is not None
            candidate_seeds = Seeds(candidates, None, np.full(len(candidates), seeds.before[0]))
            query = {self._pair_set: seeds, name: candidate_seeds}
            return self._refresh(inference).compute_outputs(query)

        return compute_factors

    @cached_property
    def _score_inference(self) -> LayerwiseInference:
        outputs = {self._target.output: self._program.outputs[self._target.output]}
        stages = split_into_stages(replace(self._program, outputs=outputs))
        return LayerwiseInference(stages, *self._context)


def rank_future_links(
    dataset: Dataset,
    name: str,
    sources: Indices,
    count: int,
    scorer: Scorer,
    factorizer: Factorizer | None,
) -> Indices:
    """Return the top `count` pairs of each of the ascending task rows `sources`, in rank order."""
    candidates, events = LinkCandidates(dataset, name), get_pair_events(dataset, name)
    task, target = dataset.nodes[TASK], dataset.nodes[dataset.edges[name].target]
    scored_pairs = []
    for rows in group_rows_by_time(dataset, sources):
        # The factorized score omits the `repeats` term, so pairs with past events use `scorer`.
        repeats = drop_later_destinations(task, target, events.list_pairs(rows, -np.inf, 0))
        scored_pairs += [
            candidates.find_top_pairs(scorer, rows, repeats, count, factorizer, task.time),
            (repeats, candidates.score_pairs(scorer, repeats)),
        ]
    pairs, logits = (np.hstack(arrays) for arrays in zip(*scored_pairs, strict=True))
    pairs = pairs[:, np.lexsort((pairs[1], -logits, pairs[0]))]
    return pairs[:, np.arange(pairs.shape[1]) - pairs[0].searchsorted(pairs[0]) < count]


def compute_future_recall(dataset: Dataset, name: str, links: Indices, top_pairs: Indices) -> float:
    """Return the fraction of each source's `links` in `top_pairs`, averaged over sources."""
    sources, link_counts = np.unique(links[0], return_counts=True)
    encode_pairs = LinkCandidates(dataset, name).encode_pairs
    hit_sources = top_pairs[0, np.isin(encode_pairs(top_pairs), encode_pairs(links))]
    return float((1 / link_counts[sources.searchsorted(hit_sources)]).sum() / len(sources))


def build_future_link_table(dataset: Dataset, name: str, pairs: Indices, logits: Array) -> pa.Table:
    """List the ranked `pairs` in the input order of their task rows."""
    table, task = build_link_table(dataset, name, pairs, logits, ranked=True), dataset.nodes[TASK]
    columns = build_link_keys(task, dataset.nodes[dataset.edges[name].target], pairs)
    columns |= {column: table[column] for column in ("rank", "probability")}
    input_rows = np.argsort(task.original_order)[pairs[0]]
    return pa.table(columns).take(np.argsort(input_rows, kind="stable"))
