"""Selects the prediction to explain, and the subgraph that can affect it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.schema import GLOBAL, Target
from gnnspec.data import Categories, DataError, Dataset, Tensors
from gnnspec.data.dataset import Array, Indices, Mask, Rows
from gnnspec.data.known_labels import find_training_rows, reveal_labels
from gnnspec.data.snapshots import Snapshots
from gnnspec.data.tensors import Batch
from gnnspec.inference.ranking import create_empty_pairs_feed, get_pairs_input_name
from gnnspec.inference.trained_model import TrainedModel
from gnnspec.runtime.derived_inputs import find_relation_input, get_source_tensor
from gnnspec.runtime.interface import Interface


@dataclass(frozen=True)
class Query:
    batch: Batch
    """One graph, as of the prediction's time."""
    output_rows: Indices
    """The rows of the output whose mean is the prediction: two for an undirected edge."""
    focus: Mapping[str, Indices]
    """By node set, the dataset rows that the prediction refers to. Empty for a graph."""


def build_query(
    model: TrainedModel, dataset: Dataset, target: Target, key: str, hop_count: int | None
) -> Query:
    """`key` is an id, or the comma-separated key columns of a row or a link."""
    tensors = Tensors(dataset, model.interface, model.encoding)
    feed = create_empty_pairs_feed(model.interface)
    edges = dataset.edges.get(target.set)
    if edges and target.attribute is None:
        endpoints, relation_feed = _parse_link(model, dataset, target.set, key)
        feed |= relation_feed
        graphs = Snapshots.from_rows(dataset, {edges.source: endpoints[:1]}).graphs
        snapshots = Snapshots(graphs, np.array([np.inf]))
    else:
        rows = np.array([_find_row(dataset.sets[target.set], target.set, key)])
        snapshots = Snapshots.from_rows(dataset, {target.set: rows})
        endpoints = edges.index[:, rows[0]] if edges else rows
        if edges and edges.reverse_edge_index is not None:
            rows = np.union1d(rows, edges.reverse_edge_index[rows])
    node_sets = (edges.source, edges.target) if edges else (target.set,) * (target.set != GLOBAL)
    focus = {name: endpoints[np.equal(node_sets, name)] for name in node_sets}
    if training_rows := find_training_rows(tensors):
        # As in `predict`, the label of the predicted row is masked.
        visible_masks = {name: indices >= 0 for name, indices in training_rows.items()}
        if target.set in visible_masks:
            visible_masks[target.set][focus[target.set]] = False
        reveal_labels(tensors, model.interface, visible_masks)
    batch: Batch = snapshots.build_batch(tensors, model.interface)
    if hop_count is not None:
        masks = _mark_receptive_field(dataset, batch, focus, hop_count)
        batch = _filter_batch(batch, masks, model.interface)
    if not all(np.isin(ids, batch.rows[name]).all() for name, ids in focus.items()):
        raise DataError(f"the nodes of `{key}` are not in the same graph")
    if edges and target.attribute is None:
        pair = np.array(
            [[batch.rows[n].searchsorted(row)] for n, row in zip(node_sets, endpoints, strict=True)]
        )
        if edges.reverse_edge_index is not None and not relation_feed:
            pair = np.hstack([pair, pair[::-1]])
        feed[get_pairs_input_name(target.set)], output_rows = pair, np.arange(pair.shape[1])
    else:
        output_rows = batch.rows[target.set].searchsorted(rows)
    feed |= batch.feed
    for input_spec in model.interface.inputs:
        if input_spec.timed and model.is_forecast:
            feed[input_spec.name] = feed[input_spec.name][:, -model.serving.window :].copy()
    return Query(Batch(feed, batch.rows), output_rows, focus)


def _find_row(rows: Rows, set_name: str, key: str) -> int:
    """Match `key` against all key columns joined by commas, and then against each one."""
    columns = [pc.cast(column, pa.string()).fill_null("") for column in rows.keys.values()]
    if not columns:
        return 0
    joined_keys = pc.binary_join_element_wise(*columns, ",")
    for column in (joined_keys, *columns):
        matches = np.flatnonzero(np.asarray(pc.equal(column, key)) & (rows.original_order >= 0))
        if len(pc.unique(joined_keys.take(matches))) > 1:
            raise DataError(
                f"`{key}` matches {len(matches)} rows of `{set_name}`\n"
                f"help: pass `{','.join(rows.keys)}`, such as `{joined_keys[matches[0]]}`"
            )
        if len(matches):
            return int(rows.original_order[matches[0]])
    # A table of molecules may have no id column. Its rows are then numbered from 0.
    is_row_number = "id" not in rows.keys and set_name == GLOBAL and key.isdecimal()
    if is_row_number and int(key) < len(joined_keys) and rows.original_order[int(key)] >= 0:
        return int(rows.original_order[int(key)])
    example_text = f", such as `{joined_keys[0]}`" if len(joined_keys) else ""
    raise DataError(
        f"no row of `{set_name}` has the id `{key}`\n"
        f"help: pass `{','.join(rows.keys)}`{example_text}"
    )


def _parse_link(
    model: TrainedModel, dataset: Dataset, edge_set: str, key: str
) -> tuple[Indices, dict[str, Array]]:
    """Return the two endpoints, and the inputs of a typed pair other than its index."""
    edges, relation = dataset.edges[edge_set], find_relation_input(model.interface, edge_set)
    fields, expected = key.split(","), "SRC,RELATION,DST" if relation else "SRC,DST"
    if len(fields) != expected.count(",") + 1:
        raise DataError(f"the id of a link must be `{expected}`, not `{key}`")
    endpoints = np.array(
        [
            _find_row(dataset.nodes[name], name, field)
            for name, field in ((edges.source, fields[0]), (edges.target, fields[-1]))
        ]
    )
    if relation is None:
        return endpoints, {}
    tensor, column = get_source_tensor(relation.name), Categories(np.zeros(1, int), (fields[1],))
    if model.encoding.vocabularies[tensor].lookup_codes(column)[0] < 0:
        raise DataError(f"`{tensor}` has no class `{fields[1]}`")
    pair_inputs = (x for x in model.interface.inputs if x.set == relation.set and x.role != "index")
    feed = {x.name: np.zeros((1, *x.shape), x.dtype) for x in pair_inputs}
    return endpoints, feed | {relation.name: model.encoding.encode_inputs(tensor, column)}


def _filter_batch(batch: Batch, masks: Mapping[str, Mask], interface: Interface) -> Batch:
    rows = {name: x[masks[name]] if name in masks else x for name, x in batch.rows.items()}
    feed = dict(batch.feed)
    for input_spec in (x for x in interface.inputs if x.name in feed and x.set in masks):
        name, mask = input_spec.name, masks[input_spec.set]
        if input_spec.role == "index":
            endpoints = zip(input_spec.ends, feed[name][:, mask], strict=True)
            feed[name] = np.stack([masks[nodes].cumsum()[ids] - 1 for nodes, ids in endpoints])
        else:
            feed[name] = np.array(mask.sum()) if input_spec.role == "count" else feed[name][mask]
    return Batch(feed, rows)


def _get_batch_endpoints(dataset: Dataset, batch: Batch, edge_set: str) -> list[Indices]:
    """Return the batch rows of the source and the destination of each edge in `batch`."""
    edges = dataset.edges[edge_set]
    return [
        batch.rows[name].searchsorted(index[batch.rows[edge_set]])
        for name, index in zip((edges.source, edges.target), edges.index, strict=True)
    ]


def _mark_receptive_field(
    dataset: Dataset, batch: Batch, focus: Mapping[str, Indices], hop_count: int
) -> dict[str, Mask]:
    """Mark the subgraph induced by the nodes within `hop_count` of `focus`, in any direction."""
    masks = {name: np.isin(batch.rows[name], focus.get(name, ())) for name in dataset.nodes}
    endpoints = {name: _get_batch_endpoints(dataset, batch, name) for name in dataset.edges}
    for _ in range(hop_count):
        previous_masks = {name: mask.copy() for name, mask in masks.items()}
        for name, (sources, targets) in endpoints.items():
            edges = dataset.edges[name]
            masks[edges.target][targets[previous_masks[edges.source][sources]]] = True
            masks[edges.source][sources[previous_masks[edges.target][targets]]] = True
    for name, (sources, targets) in endpoints.items():
        edges = dataset.edges[name]
        masks[name] = masks[edges.source][sources] & masks[edges.target][targets]
    return masks
