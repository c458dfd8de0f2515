"""Reads Python objects: data frames, adjacency matrices and NetworkX graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.source import Source, import_optional, wrap_read_errors
from gnnspec.data.table import ID, Table, convert_to_arrow, normalize_name

MixedEdge = tuple[Any, Any, dict[str, Any], bool]
"""An edge's source, target and attributes, and whether it is directed."""


def get_defining_packages(value: Any) -> set[str]:
    """Return the packages that define `value`'s class and its bases, without importing them."""
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def is_matrix(value: Any) -> bool:
    return not get_defining_packages(value).isdisjoint({"numpy", "scipy", "torch"}) and hasattr(
        value, "shape"
    )


def is_frame(value: Any) -> bool:
    return hasattr(value, "__arrow_c_stream__") or "pandas" in get_defining_packages(value)


def read_frame(frame: Any, name: str) -> Table:
    """Read a pandas, Polars or Arrow table, or a dict of columns."""
    with wrap_read_errors(name, TypeError, ValueError):
        if "pandas" in get_defining_packages(frame):
            columns = {str(key): convert_to_arrow(frame[key], True) for key in frame.columns}
            # Expose the index as a candidate id column, under its name or the empty string.
            columns.setdefault(str(frame.index.name or ""), convert_to_arrow(frame.index, True))
        elif isinstance(frame, Mapping):
            columns = {str(k): convert_to_dense(v) if is_matrix(v) else v for k, v in frame.items()}
        else:
            table = pa.table(frame)
            columns = dict(zip(table.column_names, table.columns, strict=True))
        return Table.from_columns(name, columns, locate=lambda row: f"position {row}")


def convert_to_dense(matrix: Any) -> Any:
    if "torch" in get_defining_packages(matrix):
        return matrix.detach().cpu().to_dense().numpy()
    return matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)


def read_matrix_edges(matrix: Any, name: str, first_id: int = 0) -> Table:
    """Create one edge per nonzero entry, from its row index to its column index."""
    if len(matrix.shape) != 2:
        raise DataError(f"{name}: an adjacency matrix must have 2 axes, got {len(matrix.shape)}")
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocsr(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        entries = entries.tocoo()
        rows, columns, weights = entries.row, entries.col, entries.data
    else:
        rows, columns = np.nonzero(values := convert_to_dense(matrix))
        weights = values[rows, columns]
    rows, columns = rows.astype(np.int64) + first_id, columns.astype(np.int64) + first_id
    return Table.from_columns(
        name,
        {"src": rows, "dst": columns, "weight": weights},
        locate=lambda entry: f"entry ({rows[entry]}, {columns[entry]})",
        fallback_columns={"number": ("weight",)},
    )


def open_matrix(matrix: Any, name: str, first_id: int = 0) -> Source:
    edges = read_matrix_edges(matrix, name, first_id)
    height, width = matrix.shape
    if height != width:
        raise DataError(f"{name}: an adjacency matrix must be square, not {height} by {width}")
    nodes = Table.from_columns(name, {"id": np.arange(height) + first_id})
    return Source.from_tables(name, {"nodes": nodes, "edges": edges})


def open_networkx(graphs: Sequence[Any], name: str, undirected: bool) -> Source:
    """Read one or more NetworkX graphs. Graph ids start at 0."""
    import_optional("networkx", "graphs")
    nodes = [(n, *node) for n, graph in enumerate(graphs) for node in graph.nodes(data=True)]
    edges = [(n, *edge) for n, graph in enumerate(graphs) for edge in graph.edges(data=True)]
    return build_graph_source(name, nodes, edges, [graph.graph for graph in graphs], undirected)


def build_mixed_graph_source(
    name: str,
    nodes: Mapping[Any, dict[str, Any]],
    edges: Sequence[MixedEdge],
    attributes: dict[str, Any],
) -> Source:
    """Read one graph. If any edge is directed, each undirected edge becomes two directed edges."""
    if not nodes:
        raise DataError(f"{name}: the file contains no nodes")
    undirected = not any(edge[3] for edge in edges)
    rows = [(0, source, target, values) for source, target, values, _ in edges]
    if not undirected:
        rows += [(0, b, a, values) for a, b, values, directed in edges if not directed and a != b]
    node_rows = [(0, key, values) for key, values in nodes.items()]
    return build_graph_source(name, node_rows, rows, [attributes], undirected)


def relabel_nodes(
    nodes: Mapping[Any, dict[str, Any]], edges: Sequence[MixedEdge]
) -> tuple[Mapping[Any, dict[str, Any]], Sequence[MixedEdge]]:
    """Replace the numeric node ids of GML and Pajek with labels, if all labels are unique."""
    labels = {key: str(values.get("label", "")).strip() for key, values in nodes.items()}
    if len(set(labels.values()) - {""}) < len(nodes):
        return nodes, edges
    return (
        {labels[key]: values for key, values in nodes.items()},
        [(labels[a], labels[b], values, directed) for a, b, values, directed in edges],
    )


def build_graph_source(
    name: str,
    nodes: Sequence[tuple[Any, ...]],
    edges: Sequence[tuple[Any, ...]],
    graphs: Sequence[dict[str, Any]],
    undirected: bool,
) -> Source:
    """Build tables from `(graph, id, attributes)` and `(graph, src, dst, attributes)` rows."""
    keys = {"id": [row[1] for row in nodes]}
    endpoints = {"src": [row[1] for row in edges], "dst": [row[2] for row in edges]}
    for columns, rows in ((keys, nodes), (endpoints, edges)):
        # Convert ids to text, so ids of any type compare equal across both tables.
        columns |= {key: list(map(str, values)) for key, values in columns.items()}
        if len(graphs) > 1:
            columns["graph"] = [row[0] for row in rows]
    graph_attributes = [(attributes,) for attributes in graphs]
    tables = {
        "nodes": Table.from_columns(
            name,
            _build_attribute_columns(nodes, keys),
            locate=lambda row: f"node `{nodes[row][1]}`",
        ),
        "edges": Table.from_columns(
            name,
            _build_attribute_columns(edges, endpoints),
            locate=lambda row: "edge `{}` to `{}`".format(*edges[row][1:3]),
            undirected=undirected,
        ),
        "graphs": Table.from_columns(
            name,
            _build_attribute_columns(graph_attributes, {"id": range(len(graphs))}),
            locate=lambda row: f"graph {row}",
        ),
    }
    return Source.from_tables(name, tables)


def _build_attribute_columns(
    rows: Sequence[tuple[Any, ...]], keys: Mapping[str, Any]
) -> dict[str, Any]:
    """Build columns from each row's trailing dict. Skip nested dicts, such as drawing styles."""
    names = {n: None for row in rows for n, value in row[-1].items() if not isinstance(value, dict)}
    reserved = {*keys, "graph", ID[0]}
    return dict(keys) | {
        f"{name} attribute" if normalize_name(str(name)) in reserved else str(name): [
            convert_to_dense(value).tolist() if is_matrix(value := row[-1].get(name)) else value
            for row in rows
        ]
        for name in names
    }
