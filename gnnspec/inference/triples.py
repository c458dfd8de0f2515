"""Ranks the heads and tails of a knowledge graph's triples, for both training and serving."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gnnspec.core.schema import Target
from gnnspec.data import Categories, DataError, Tensors
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.inference.ranking import LOGITS_PER_CHUNK, get_pairs_input_name
from gnnspec.inference.records import Scores
from gnnspec.runtime.derived_inputs import INVERSE, find_relation_input, get_source_tensor
from gnnspec.runtime.interface import Interface

HEAD, TAIL, RELATION = range(3)
"""The rows of a `[3, count]` array of triples. `HEAD` and `TAIL` also name the side to rank."""
FACTOR_PREFIXES = ("src", "dst")
"""By side, the prefix of the outputs of a factorized score."""
HITS_CUTOFFS = (10, 3, 1)
_TRIPLES_PER_CALL = 100_000

LogitChunks = Iterator[tuple[Indices, Array]]
"""Consecutive chunks of triples, each with the logit of every candidate: `[count, nodes]`."""


class KnowledgeGraph:
    """The triples of a typed link target."""

    def __init__(self, tensors: Tensors, interface: Interface, edge_set: str) -> None:
        relation_input, dataset = find_relation_input(interface, edge_set), tensors.dataset
        assert relation_input is not None
        if dataset.graphs.count > 1:
            raise DataError(
                f"`pairs({edge_set}, by = ...)` ranks the nodes of one graph, but the data has "
                f"{dataset.graphs.count} graphs\nhelp: remove the `graph` column"
            )
        self.edge_set, self.relation_tensor = edge_set, get_source_tensor(relation_input.name)
        self._relation_input = relation_input.name
        self._input_names = {input_spec.name for input_spec in interface.inputs}
        edges, column = dataset.edges[edge_set], dataset.get_column(self.relation_tensor)
        assert isinstance(column, Categories)
        if missing_count := int((column.codes < 0).sum()):
            raise DataError(f"`{self.relation_tensor}` is empty in {missing_count} rows")
        self.relation_names = column.names
        self._relation_codes = tensors.encoding.encode_inputs(
            self.relation_tensor, Categories(np.arange(len(column.names)), column.names)
        )
        self.triples: Indices = np.vstack([edges.index, column.codes])
        """One triple for each row of the edge set. A relation indexes `relation_names`."""
        self.node_counts = dataset.nodes[edges.source].count, dataset.nodes[edges.target].count
        self._sorted_keys = [np.unique(self.encode_triples(self.triples, x)) for x in (HEAD, TAIL)]

    def encode_triples(self, triples: Indices, side: int = TAIL) -> Indices:
        """Return a key per triple. The answers on `side` of one query have consecutive keys."""
        queries = triples[1 - side] * len(self.relation_names) + triples[RELATION]
        return np.asarray(queries * self.node_counts[side] + triples[side])

    def select_new_triples(self, row_mask: Mask, seen_mask: Mask) -> Indices:
        """Return the distinct triples that `row_mask` selects and `seen_mask` does not."""
        keys = self.encode_triples(self.triples)
        rows = np.flatnonzero(row_mask & ~np.isin(keys, keys[seen_mask]))
        return self.triples[:, rows[np.unique(keys[rows], return_index=True)[1]]]

    def find_answers(self, triples: Indices, side: int) -> tuple[Indices, Indices]:
        """Return `(index in triples, node)` for each node that is a true answer to a query."""
        keys, first_keys = (
            self._sorted_keys[side],
            self.encode_triples(triples, side) - triples[side],
        )
        starts = keys.searchsorted(first_keys)
        counts = keys.searchsorted(first_keys + self.node_counts[side]) - starts
        queries = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(queries)) + (starts - counts.cumsum() + counts)[queries]
        return queries, keys[positions] - first_keys[queries]

    def build_feed(self, triples: Indices, sides: Indices | int) -> dict[str, Array]:
        """Return the inputs of the query pairs. `sides` is the side that each triple ranks."""
        is_inverse = np.broadcast_to(np.equal(sides, HEAD), triples.shape[1:])
        feed = {
            get_pairs_input_name(self.edge_set): triples[:RELATION],
            self._relation_input: self._relation_codes[triples[RELATION]],
            f"{self.edge_set}.pairs.{INVERSE}": is_inverse[:, None],
        }
        return {name: x.copy(order="C") for name, x in feed.items() if name in self._input_names}


@dataclass(frozen=True)
class CandidateScorer:
    graph: KnowledgeGraph
    target: Target
    compute_outputs: Callable[[dict[str, Array]], Mapping[str, Array]]
    """Runs the model, or its factorization, on the inputs of the query pairs."""
    is_factorized: bool

    def __call__(self, triples: Indices, side: int) -> LogitChunks:
        """The logits of one query are exact up to a constant."""
        node_count = self.graph.node_counts[side]
        if not self.is_factorized:
            for chunk in split_columns(triples, _TRIPLES_PER_CALL // node_count):
                candidates = replace_side(chunk, side, np.arange(node_count))
                logits = self.compute_outputs(self.graph.build_feed(candidates, side))
                yield chunk, logits[self.target.output].reshape(-1, node_count)
            return
        for batch in split_columns(triples, _TRIPLES_PER_CALL):
            outputs = self.compute_outputs(self.graph.build_feed(batch, side))
            queries, candidates = (
                outputs[f"{FACTOR_PREFIXES[side]}.{name}"] for name in ("query", "candidates")
            )
            for rows in split_columns(np.arange(len(queries)), LOGITS_PER_CHUNK // node_count):
                yield batch[:, rows], queries[rows] @ candidates.T


def split_columns(values: Indices, max_count: int) -> list[Indices]:
    """Split the last axis into chunks of at most `max_count` elements, and at least one."""
    step = max(1, max_count)
    return [values[..., start : start + step] for start in range(0, values.shape[-1], step)]


def replace_side(triples: Indices, side: int, nodes: Indices) -> Indices:
    """Repeat each triple for each of its `nodes`, which has shape `[k]` or `[count, k]`."""
    result = triples.repeat(nodes.shape[-1], axis=1)
    result[side] = np.broadcast_to(nodes, (triples.shape[1], nodes.shape[-1])).ravel()
    return result


def compute_log_normalizers(logits: Array) -> Array:
    maxima = logits.max(axis=1)
    return np.asarray(maxima + np.log(np.exp(logits - maxima[:, None]).sum(axis=1)))


def rank_triples(
    graph: KnowledgeGraph, triples: Indices, scorer: Callable[[Indices, int], LogitChunks]
) -> Array:
    """Return the cross-entropy and the filtered rank of each tail, then of each head.

    Other true answers are not counted, and candidates that tie share their mean rank.
    """
    results = [np.zeros((0, 2))]
    for side in (TAIL, HEAD):
        for chunk, logits in scorer(triples, side):
            true_logits = logits[np.arange(len(logits)), chunk[side]]
            losses = compute_log_normalizers(logits) - true_logits
            logits[graph.find_answers(chunk, side)] = -np.inf
            higher_counts = np.count_nonzero(logits > true_logits[:, None], axis=1)
            tie_counts = np.count_nonzero(logits == true_logits[:, None], axis=1)
            results.append(np.stack([losses, 1 + higher_counts + tie_counts / 2], axis=1))
    return np.concatenate(results, dtype=np.float32)


def compute_rank_scores(ranks: Array) -> Scores:
    hits = {f"hits@{cutoff}": float((ranks <= cutoff).mean()) for cutoff in HITS_CUTOFFS}
    return {"mrr": float(np.mean(1 / ranks, dtype=np.float64))} | hits
