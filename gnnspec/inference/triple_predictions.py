"""Prediction tables for a knowledge graph."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from gnnspec.data import Dataset
from gnnspec.data.cells import read_categories
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.id_index import IdIndex
from gnnspec.data.readers.files import read_table
from gnnspec.data.table import ENDPOINT_COLUMNS, Table
from gnnspec.errors import suggest_similar_name
from gnnspec.inference.ranking import LOGITS_PER_CHUNK, find_top_k
from gnnspec.inference.triples import (
    HEAD,
    RELATION,
    TAIL,
    CandidateScorer,
    KnowledgeGraph,
    LogitChunks,
    compute_log_normalizers,
    split_columns,
)
from gnnspec.runtime.binding import lookup_class_codes


def read_queries(path: Path, dataset: Dataset, graph: KnowledgeGraph) -> tuple[Indices, int | None]:
    """Return the query triples in `path` and the omitted side, if any, which is filled with 0."""
    edges, table = dataset.edges[graph.edge_set], read_table(path)
    attribute = graph.relation_tensor.partition(".")[2]
    if (relation_column := table.find_column(attribute, "relation", "predicate")) is None:
        raise table.make_missing_column_error("relation", "for the relation of each query")
    columns = table.find_endpoint_columns() or [
        table.find_column(*(names[side] for names in ENDPOINT_COLUMNS)) for side in (HEAD, TAIL)
    ]
    if not any(columns):
        raise table.make_missing_column_error("head", "or `tail` for the queries")
    triples, missing_side = np.zeros((3, table.count), np.int64), None
    for side, (name, column) in enumerate(zip((edges.source, edges.target), columns, strict=True)):
        if column is None:
            missing_side = side
        else:
            id_index = IdIndex(dataset.nodes[name], f"node of `{name}`")
            triples[side] = id_index.lookup_rows(table, column, None)[1]
    triples[RELATION] = _read_relations(table, relation_column, graph)
    return triples, missing_side


def _read_relations(table: Table, column: str, graph: KnowledgeGraph) -> Indices:
    values = read_categories(table, column)
    codes = np.array([*lookup_class_codes(graph.relation_names, values.names), -1])[values.codes]
    if (codes < 0).any():
        row = int((codes < 0).argmax())
        name = (*values.names, "")[values.codes[row]]
        message = f"`{name}` is not a relation of `{graph.edge_set}`"
        raise table.make_cell_error(
            row, column, message, suggest_similar_name(name, graph.relation_names)
        )
    return np.asarray(codes)


def list_tail_queries(graph: KnowledgeGraph, heads: Indices | None) -> Indices:
    """Return every relation for each of `heads`, or else each head and relation in the graph."""
    if heads is None:
        return np.unique(graph.triples * np.array([[1], [0], [1]]), axis=1)
    relations = np.arange(len(graph.relation_names))
    return np.stack(np.broadcast_arrays(heads[:, None], 0, relations)).reshape(3, -1)


def compute_ensemble_logits(
    scorers: Sequence[CandidateScorer], triples: Indices, side: int
) -> LogitChunks:
    """Yield logits whose softmax is the mean of the members' probabilities."""
    if len(scorers) == 1:
        yield from scorers[0](triples, side)
        return
    for chunk in split_columns(triples, LOGITS_PER_CHUNK // scorers[0].graph.node_counts[side]):
        logits = (np.concatenate([x for _, x in scorer(chunk, side)]) for scorer in scorers)
        yield chunk, np.logaddexp.reduce([x - compute_log_normalizers(x)[:, None] for x in logits])


def build_triple_table(
    dataset: Dataset,
    scorer: CandidateScorer,
    ensemble: Sequence[CandidateScorer],
    queries: tuple[Indices, int | None],
    top_k: int,
) -> pa.Table:
    """Complete each query with its `top_k` new answers, or score it if it omits no side.

    `ensemble` ranks the answers, and `scorer` computes their probabilities: a softmax over the
    candidates that are not already true answers.
    """
    (triples, missing_side), graph = queries, scorer.graph
    side = TAIL if missing_side is None else missing_side
    results, ranks = [triples[:, :0]], [np.zeros(0, np.int64)]
    probabilities = [np.zeros(0, np.float32)]
    for chunk, logits in compute_ensemble_logits(ensemble, triples, side):
        member_logits = (
            np.concatenate([x for _, x in scorer(chunk, side)]) if ensemble[1:] else logits
        )
        rows, answer_indices = graph.find_answers(chunk, side)
        is_other = (answer_indices != chunk[side, rows]) | (missing_side is not None)
        for values in (logits, member_logits):
            values[rows[is_other], answer_indices[is_other]] = -np.inf
        if missing_side is None:
            rows, answer_indices = np.arange(len(logits)), chunk[side]
            ranks.append(np.count_nonzero(logits >= logits[rows, answer_indices, None], axis=1))
        else:
            rows, answer_indices = find_top_k(logits, top_k)
            ranks.append(np.arange(len(rows)) - rows.searchsorted(rows) + 1)
        results.append(chunk[:, rows])
        results[-1][side] = answer_indices
        probabilities.append(_compute_probabilities(member_logits, rows, answer_indices))
    heads, tails, relations = np.hstack(results)
    edges = dataset.edges[graph.edge_set]
    columns = {
        "src": dataset.nodes[edges.source].ids.take(heads),
        "relation": pa.array(graph.relation_names, pa.string()).take(relations),
        "dst": dataset.nodes[edges.target].ids.take(tails),
        "rank": np.concatenate(ranks),
    }
    return pa.table(columns | {"probability": np.concatenate(probabilities)})


def _compute_probabilities(logits: Array, rows: Indices, columns: Indices) -> Array:
    # A query whose candidates are all true answers has no finite logit, and is not in `rows`.
    scored_rows, indices = np.unique(rows, return_inverse=True)
    normalizers = compute_log_normalizers(logits[scored_rows])
    return np.asarray(np.exp(logits[rows, columns] - normalizers[indices]))
