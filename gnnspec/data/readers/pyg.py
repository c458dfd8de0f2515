"""Reads PyTorch Geometric's `Data`, `HeteroData` and `Batch`, and lists and datasets of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gnnspec.data.dataset import SPLITS, Array, DataError
from gnnspec.data.readers.objects import convert_to_dense, is_matrix
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table
from gnnspec.runtime.binding import PYG_EDGE_COLUMNS, PYG_NODE_COLUMNS

_NAME = "the PyG data"


def open_pyg(graphs: Sequence[Any]) -> Source:
    """Read PyG graphs. Node ids start at 0 within each graph, and graph ids start at 0."""
    is_heterogeneous = hasattr(graphs[0], "node_types")
    node_stores = {kind: [g[kind] for g in graphs] for kind in _list_store_types(graphs, "node")}
    edge_stores = {kind: [g[kind] for g in graphs] for kind in _list_store_types(graphs, "edge")}
    if not is_heterogeneous:
        node_stores, edge_stores = {"nodes": list(graphs)}, {("", "edges", ""): list(graphs)}
    tables = {}
    graph_columns = _collect_attributes(graphs, [1] * len(graphs))
    for kind, stores in node_stores.items():
        counts = [store.num_nodes or 0 for store in stores]
        columns = {k: v for k, v in _collect_attributes(stores, counts).items() if "edge" not in k}
        columns["id"] = np.concatenate([np.arange(count) for count in counts])
        tables[kind] = _build_table(columns, counts, PYG_NODE_COLUMNS)
    relations = Counter(kind[1] for kind in edge_stores)
    for kind, stores in edge_stores.items():
        if any(getattr(store, "edge_index", None) is None for store in stores):
            raise DataError(f"{_NAME}: there is no `edge_index`")
        counts = [store.edge_index.shape[1] for store in stores]
        columns = _collect_attributes(stores, counts)
        columns = {
            k: v for k, v in columns.items() if is_heterogeneous or "edge" in k or k == "time"
        }
        columns["src"], columns["dst"] = np.hstack(
            [convert_to_dense(store.edge_index) for store in stores]
        )
        name = kind[1] if relations[kind[1]] == 1 else "_".join(kind)
        tables[name] = _build_table(columns, counts, PYG_EDGE_COLUMNS)
    graph_columns["id"] = np.arange(len(graphs))
    tables["graphs"] = _build_table(graph_columns, [len(graphs)], {"target": ("y",)})
    return Source.from_tables(_NAME, tables)


def _list_store_types(graphs: Sequence[Any], element: str) -> list[Any]:
    return list(getattr(graphs[0], f"{element}_types", ()))


def _collect_attributes(stores: Sequence[Any], counts: list[int]) -> dict[str, Array]:
    """Concatenate the tensors whose row count in each of `stores` matches `counts`."""
    columns = {}
    for key in stores[0].keys():  # noqa: SIM118 (iterating a `Data` yields pairs)
        values = [getattr(store, key, None) for store in stores]
        if "index" not in key and all(is_matrix(v) or isinstance(v, int | float) for v in values):
            arrays = [np.atleast_1d(convert_to_dense(value)) for value in values]
            if [len(array) for array in arrays] == counts and key != "num_nodes":
                columns[key] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return columns


def _build_table(
    columns: dict[str, Array], counts: list[int], fallback_columns: dict[str, Any]
) -> Table:
    masks = {split: columns.pop(f"{split}_mask") for split in SPLITS if f"{split}_mask" in columns}
    if masks:
        # Some datasets store several splits as mask columns. Use the first.
        split_masks = [mask.reshape(len(mask), -1)[:, 0].astype(bool) for mask in masks.values()]
        columns["split"] = np.select(split_masks, list(masks), "")
    if len(counts) > 1:
        columns["graph"] = np.arange(len(counts)).repeat(counts)
    return Table.from_columns(
        _NAME, columns, locate=lambda row: f"position {row}", fallback_columns=fallback_columns
    )
