"""Fills the inputs of `known(...)`. No label is visible until `reveal_labels` is called."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.dataset import Categories, Dataset, Indices, Mask
from gnnspec.data.tensors import Tensors
from gnnspec.runtime.derived_inputs import get_source_tensor, list_known_inputs
from gnnspec.runtime.interface import Interface


def reveal_labels(
    tensors: Tensors, interface: Interface, visible_masks: Mapping[str, Mask]
) -> None:
    """Make exactly the labels of the `visible` rows of each set inputs of the model."""
    for input_spec in list_known_inputs(interface):
        tensor = get_source_tensor(input_spec.name)
        column, mask = tensors.dataset.get_column(tensor), visible_masks[input_spec.set]
        if isinstance(column, Categories):
            vocabulary = tensors.encoding.vocabularies[tensor]
            codes = vocabulary.encode_labels(column)
            values = np.where(mask & (codes >= 0), codes.clip(max=vocabulary.size), vocabulary.size)
        else:
            values = column.astype(np.float32)
            values[~mask] = np.nan
        tensors.replace_stored_array(input_spec.name, values)


def list_training_rows(
    dataset: Dataset, interface: Interface, training_masks: Mapping[str, Mask]
) -> dict[str, tuple[str, ...]]:
    """Return the keys of the training rows of each set whose labels the model reads."""
    return {
        x.set: tuple(_build_row_keys(dataset, x.set).filter(training_masks[x.set]).to_pylist())
        for x in list_known_inputs(interface)
    }


def find_training_rows(tensors: Tensors) -> dict[str, Indices]:
    """Return each row's index in the stored result of `list_training_rows`, or -1 if absent."""
    indices = {}
    for name, keys in tensors.encoding.known_rows.items():
        matches = pc.index_in(_build_row_keys(tensors.dataset, name), pa.array(keys, pa.string()))
        indices[name] = np.asarray(matches.fill_null(-1), np.int64)
    return indices


def _build_row_keys(dataset: Dataset, name: str) -> pa.Array:
    nodes = dataset.nodes[name]
    ids = pc.cast(nodes.ids, pa.string())
    if nodes.graph is None:
        return ids
    graph_ids = pc.cast(dataset.graphs.ids, pa.string()).take(nodes.graph)
    return pc.binary_join_element_wise(graph_ids, ids, "\t")
