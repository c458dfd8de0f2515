"""Converts model outputs to tables with the original ids and class names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import Attribute, Target
from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import Array, Dataset, Edges, Indices, Rows
from gnnspec.data.encoding import Encoding, Vocabulary
from gnnspec.data.id_index import IdIndex
from gnnspec.data.layout import list_foreign_key_names
from gnnspec.data.readers.files import read_table
from gnnspec.data.table import Table
from gnnspec.runtime.interface import PARTS_SUFFIX, Interface, Output


def build_prediction_tables(
    dataset: Dataset,
    encoding: Encoding,
    targets: Sequence[Target],
    outputs: Mapping[str, Array],
    interface: Interface,
) -> dict[str, pa.Table]:
    """Build one table per set, with one row per input row, in input order.

    An output that is not one of `targets` is written unchanged. `build_link_table` handles links.
    """
    columns: dict[str, dict[str, Array | pa.Array]] = {}
    horizons: dict[str, int] = {}
    for target in targets:
        if (attribute := target.attribute) is None:
            continue
        values = _average_edge_directions(dataset.sets[target.set], outputs[target.output])
        name = target.set
        if attribute.timed:
            name = f"{target.set}.forecast{target.horizon}"
            horizons[name] = target.horizon or 1
            values = values.reshape(len(values) * horizons[name], *attribute.shape)
        columns.setdefault(name, {}).update(_build_target_columns(attribute, values, encoding))
    target_outputs = {target.output for target in targets}
    for output in interface.outputs:
        if output.name not in target_outputs and is_writable(output, dataset):
            values = _average_edge_directions(dataset.sets[output.set], outputs[output.name])
            set_columns = columns.setdefault(output.set, {})
            for name, column in _flatten_to_columns(output.name, values).items():
                set_columns[f"{name}_output" if name in set_columns else name] = column
    return {
        name: _restore_input_order(
            dataset.sets[name.partition(".")[0]], set_columns, horizons.get(name)
        )
        for name, set_columns in columns.items()
    }


def is_writable(output: Output, dataset: Dataset) -> bool:
    """Whether `output` has one row per input row, and is not a state for the next call."""
    return output.set in dataset.sets and not output.name.endswith((".next", PARTS_SUFFIX))


def build_link_table(
    dataset: Dataset, edge_set: str, index: Indices, logits: Array, ranked: bool = False
) -> pa.Table:
    """Build a table of scored pairs.

    If `ranked`, `index` must be grouped by source and sorted by descending score.
    """
    edges = dataset.edges[edge_set]
    columns = {
        "src": dataset.nodes[edges.source].ids.take(index[0]),
        "dst": dataset.nodes[edges.target].ids.take(index[1]),
    }
    if ranked:
        indices = np.arange(index.shape[1])
        starts = np.diff(index[0], prepend=-1) != 0
        columns["rank"] = indices - np.maximum.accumulate(indices * starts) + 1
    return pa.table(columns | {"probability": _compute_sigmoid(logits.reshape(-1))})


def read_pairs(path: Path, dataset: Dataset, edge_set: str) -> Indices:
    """Read the node pairs to score as a `[2, pair_count]` index."""
    edges, table = dataset.edges[edge_set], read_table(path)
    candidates = [
        (a, b)
        for a in list_foreign_key_names(edges.source)
        for b in list_foreign_key_names(edges.target)
    ]
    columns = table.find_endpoint_columns(*candidates)
    if columns is None:
        raise table.make_missing_column_error("src", "and `dst` for the pairs to score")
    endpoints = [
        IdIndex(dataset.nodes[name], f"node of `{name}`").lookup_rows(table, column, None)[1]
        for name, column in zip((edges.source, edges.target), columns, strict=True)
    ]
    return np.stack(endpoints)


def _average_edge_directions(rows: Rows, values: Array) -> Array:
    if isinstance(rows, Edges) and rows.reverse_edge_index is not None and values.dtype.kind == "f":
        return np.asarray((values + values[rows.reverse_edge_index]) / 2)
    return values


def _compute_sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _flatten_to_columns(name: str, values: Array, names: Sequence[str] = ()) -> dict[str, Array]:
    """Flatten each row of `values` into one column per element."""
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    if flat.shape[1] == 1:
        return {name: flat[:, 0]}
    if len(names) != flat.shape[1]:
        names = [f"{name}_{index}" for index in range(flat.shape[1])]
    return dict(zip(names, np.ascontiguousarray(flat.T), strict=True))


def _build_target_columns(
    attribute: Attribute, values: Array, encoding: Encoding
) -> dict[str, Any]:
    """Decode `values` into columns named after the attribute's input columns."""
    name = attribute.name if attribute.timed or len(attribute.columns) > 1 else attribute.columns[0]
    if attribute.kind == "class":
        return _build_class_columns(name, values, encoding.vocabularies[attribute.tensor])
    columns = _flatten_to_columns(name.strip("*_ ") or attribute.name, values, attribute.columns)
    if attribute.kind == "int":
        return {key: column.round().astype(np.int64) for key, column in columns.items()}
    if attribute.kind == "bool":
        probabilities = {f"{key}_p": _compute_sigmoid(column) for key, column in columns.items()}
        return {key: column > 0 for key, column in columns.items()} | probabilities
    return columns


def _build_class_columns(name: str, logits: Array, vocabulary: Vocabulary) -> dict[str, Any]:
    if logits.shape[1] == 1 and vocabulary.size == 2:
        logits = np.hstack([np.zeros_like(logits), logits])
    # A declared size larger than the vocabulary leaves logits with no class.
    logits = logits[:, : len(vocabulary.names)]
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    classes = read_ids(Table.from_columns("the classes", {name: vocabulary.names}), name)
    class_probabilities = zip(vocabulary.names, np.ascontiguousarray(probabilities.T), strict=True)
    return {name: classes.take(logits.argmax(axis=1))} | {
        f"{name}_p_{label}": column for label, column in class_probabilities
    }


def _restore_input_order(rows: Rows, columns: Mapping[str, Any], horizon: int | None) -> pa.Table:
    steps = horizon or 1
    input_rows = np.arange(len(rows.original_order)).repeat(steps)
    step = np.tile(np.arange(steps), len(rows.original_order))
    table = {name: key.take(input_rows) for name, key in rows.keys.items()}
    if horizon:
        table["step"] = step + 1
    indices = pa.array(
        rows.original_order[input_rows] * steps + step, mask=rows.original_order[input_rows] < 0
    )
    for name, column in columns.items():
        table[f"{name}_predicted" if name in table else name] = pa.array(column).take(indices)
    return pa.table(table)
