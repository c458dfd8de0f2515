"""The many-to-one references between the rows of inferred sets."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import Indices
from gnnspec.data.id_index import find_id_indices, sort_unique_ids
from gnnspec.data.layout import find_graph_column
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSchema, InferredSet


@dataclass(frozen=True, eq=False)
class Reference:
    child: InferredSet
    parent: InferredSet
    parent_rows: Indices
    """For each table row of `child`, the table row of `parent` that it references, or -1."""


def list_references(schema: InferredSchema) -> Iterator[Reference]:
    """Yield each edge's endpoints, each row's graph, and each edge's parallel labelled edge."""
    endpoint_rows = {
        edges: [find_endpoint_rows(edges, side) for side in range(2)] for edges in schema.edges
    }
    for edges, (source_rows, target_rows) in endpoint_rows.items():
        yield Reference(edges, edges.source, source_rows)
        yield Reference(edges, edges.target, target_rows)
    graphs = schema.graphs
    if graphs and graphs.keys:
        graph_ids = read_ids(graphs.table, graphs.keys[0])
        for child in (*schema.nodes, *schema.edges):
            if column := find_graph_column(child.table):
                rows = _find_rows([graph_ids], [read_ids(child.table, column)])
                yield Reference(child, graphs, rows)
    for labelled in (edges for edges in schema.edges if edges.targets):
        keys = [pa.array(rows) for rows in endpoint_rows[labelled]]
        for other in (edges for edges in schema.edges if edges is not labelled):
            for step in (1, -1):
                if (other.source, other.target)[::step] == (labelled.source, labelled.target):
                    queries = [pa.array(rows) for rows in endpoint_rows[other][::step]]
                    yield Reference(other, labelled, _find_rows(keys, queries))


def find_endpoint_rows(edges: InferredEdgeSet, side: int) -> Indices:
    """Return the node table row of each edge's source (`side` 0) or destination (1), or -1."""
    nodes, queries = (edges.source, edges.target)[side], [read_ids(edges.table, edges.keys[side])]
    if not nodes.keys:
        return find_id_indices(nodes.ids, queries[0])
    keys = [read_ids(nodes.table, nodes.keys[0])]
    node_graph, edge_graph = find_graph_column(nodes.table), find_graph_column(edges.table)
    if node_graph and edge_graph:
        keys.append(read_ids(nodes.table, node_graph))
        queries.append(read_ids(edges.table, edge_graph))
    return _find_rows(keys, queries)


def _find_rows(keys: list[pa.Array], queries: list[pa.Array]) -> Indices:
    """Return, for each row of the columns `queries`, an equal row of the columns `keys`, or -1."""
    packed_keys = np.zeros(len(keys[0]), np.int64)
    packed_queries = np.zeros(len(queries[0]), np.int64)
    for key, query in zip(keys, queries, strict=True):
        distinct = sort_unique_ids(key)
        packed_keys = packed_keys * (len(distinct) + 1) + find_id_indices(distinct, key) + 1
        packed_queries = packed_queries * (len(distinct) + 1) + find_id_indices(distinct, query) + 1
    distinct_keys, rows = np.unique(packed_keys, return_index=True)
    return np.append(rows, -1)[find_id_indices(pa.array(distinct_keys), pa.array(packed_queries))]
