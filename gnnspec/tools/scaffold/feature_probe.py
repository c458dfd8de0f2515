"""A linear probe that decides whether the features suffice or id embeddings are needed."""

from collections.abc import Iterator

import numpy as np

from gnnspec.data.dataset import Array, Categories
from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSet
from gnnspec.tools.scaffold.plan import ScaffoldPlan
from gnnspec.tools.scaffold.references import find_endpoint_rows

_SUFFICIENT_FEATURE_WIDTH = 32
_MIN_R_SQUARED = 0.1
_MAX_ROWS = 20_000
_MAX_EDGES = 200_000
_MAX_CLASSES = 50


def needs_id_embeddings(plan: ScaffoldPlan) -> bool:
    """Id embeddings capture communities and preferences, but make the model transductive."""
    width = sum(attribute.width for nodes in plan.schema.nodes for attribute in nodes.inputs)
    if not width or width >= _SUFFICIENT_FEATURE_WIDTH or not plan.schema.edges:
        return not width
    inferred_set = plan.labelled_sets[0]
    if isinstance(inferred_set, InferredEdgeSet):
        return not (inferred_set.source.inputs and inferred_set.target.inputs)
    plan.depends_on_labels = True
    return not inferred_set.keys or _compute_adjusted_r_squared(plan, inferred_set) < _MIN_R_SQUARED


def _compute_adjusted_r_squared(plan: ScaffoldPlan, inferred_set: InferredSet) -> float:
    """The adjusted R² of regressing the set's first target on node and neighbour features."""
    rows = plan.training_rows[inferred_set][:: 1 + plan.training_label_count // _MAX_ROWS]
    blocks = [
        np.zeros((len(rows), 1)),
        *_read_features(inferred_set, rows),
        *_aggregate_neighbor_features(plan, inferred_set, rows),
    ]
    x, y = (
        np.hstack(blocks),
        np.hstack(_read_centred_columns(inferred_set, inferred_set.targets[0], rows)),
    )
    weights, _, rank, _ = np.linalg.lstsq(x, y, rcond=None)
    residual_variance = np.square(y - x @ weights).sum() / max(len(y) - rank - 1, 1)
    return float(1 - residual_variance / max(np.square(y).sum() / max(len(y) - 1, 1), 1e-30))


def _aggregate_neighbor_features(
    plan: ScaffoldPlan, inferred_set: InferredSet, rows: Array
) -> Iterator[Array]:
    """Yield the mean edge and sender features of `rows` for each incoming edge direction."""
    row_to_sample = np.full(inferred_set.table.count + 1, -1)
    row_to_sample[rows] = np.arange(len(rows))
    for edges in plan.schema.edges:
        endpoints = (edges.source, edges.target)
        for side, (receiver, sender) in enumerate((endpoints, endpoints[::-1])):
            if receiver is not inferred_set:
                continue
            receiver_indices = row_to_sample[find_endpoint_rows(edges, side)]
            edge_indices = np.flatnonzero(receiver_indices >= 0)
            edge_indices = edge_indices[:: 1 + len(edge_indices) // _MAX_EDGES]
            messages = _read_features(edges, edge_indices)
            if sender.inputs:
                messages += _read_features(
                    sender, find_endpoint_rows(edges, 1 - side)[edge_indices]
                )
            yield from (
                _compute_segment_means(block, receiver_indices[edge_indices], len(rows))
                for block in messages
            )


def _compute_segment_means(values: Array, segment_ids: Array, segment_count: int) -> Array:
    sums = np.column_stack([np.bincount(segment_ids, column, segment_count) for column in values.T])
    return np.asarray(
        sums / np.maximum(np.bincount(segment_ids, minlength=segment_count), 1)[:, None]
    )


def _read_features(inferred_set: InferredSet, rows: Array) -> list[Array]:
    return [
        block
        for attribute in inferred_set.inputs
        if len(rows)
        for block in _read_centred_columns(inferred_set, attribute, rows)
    ]


def _read_centred_columns(
    inferred_set: InferredSet, attribute: InferredAttribute, rows: Array
) -> list[Array]:
    """Encode each column as zero-mean numbers, with missing values imputed as 0."""
    blocks = []
    for name in (
        name for pattern in attribute.columns for name in inferred_set.table.match_columns(pattern)
    ):
        values = inferred_set.columns[name]
        values = values.codes[rows, None] if isinstance(values, Categories) else values[rows]
        values = np.delete(values, attribute.excluded_components, axis=1)
        if attribute.is_class and values.shape[1] == 1:
            classes, counts = np.unique(values, return_counts=True)
            values = values == classes[np.argsort(-counts, kind="stable")[:_MAX_CLASSES]]
        elif attribute.feature_kind == "counts":
            values = np.log1p(values.astype(np.float64))
        masked_values = np.ma.masked_invalid(values.astype(np.float64))
        blocks.append(np.ma.filled(masked_values - masked_values.mean(axis=0), 0))
    return blocks
