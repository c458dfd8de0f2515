"""Predicts on a loaded graph extended by new nodes and edges, without modifying that graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.sampling.restrictions import check_locality
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.schema import GLOBAL, EdgeSet
from gnnspec.data import Categories, DataError, Dataset, Edges, Rows
from gnnspec.data.attributes import AttributeRequest
from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import Column, Indices
from gnnspec.data.event_times import EventTimes
from gnnspec.data.id_index import IdIndex, find_id_indices
from gnnspec.data.layout import concatenate_ids, require_id_column
from gnnspec.data.loader import Reader
from gnnspec.data.ordering import invert_permutation
from gnnspec.data.readers.source import Source
from gnnspec.data.sampling.adjacency import Adjacency
from gnnspec.data.table import Table, format_list
from gnnspec.inference.predict import Predictions
from gnnspec.runtime.derived_inputs import get_source_tensor, list_known_inputs

_NO_ROWS = np.zeros(0, np.int64)
_ONE_HOP_SETS = ("global", "nodes", "edges", "reverse", "self_loops", "undirected")


def compute_hop_count(program: Program) -> int | None:
    """Return the radius of an output's receptive field, or None if it needs the entire graph."""
    try:
        check_locality(program.roots)
    except SpecError:
        return None
    hop_counts: dict[Node, int] = {}
    for node in sort_topologically(program.roots):
        is_reduction = node.op in ("segment_reduce", "lstm", "degree")
        is_pool = is_reduction and any(x.op in ("batch", "chain") for x in node.args)
        if is_pool or (node.type.dtype == "set" and node.op not in _ONE_HOP_SETS):
            return None
        hop_counts[node] = max((hop_counts[x] for x in node.args), default=0) + is_reduction
    # A condition on neighbors could fail at the boundary of a subgraph.
    if any(hop_counts[requirement] for requirement in program.requirements):
        return None
    return max(hop_counts.values())


class GraphAttacher:
    """In an extended set, the rows of the loaded graph are followed by the new rows."""

    def __init__(self, predictions: Predictions) -> None:
        self.model, self.dataset = predictions.model, predictions.dataset
        if self.dataset.graphs.count > 1 or self.dataset.steps is not None:
            raise DataError(
                "rows can be attached only to a single graph without time series"
                ", but the data has"
                f" {'a time series' if self.dataset.steps is not None else 'several graphs'}"
            )
        has_links = any(target.attribute is None for target in self.model.targets)
        is_global = has_links or self.model.primary_set == GLOBAL
        self._hop_count = None if is_global else compute_hop_count(self.model.program)

    def attach_tables(self, source: Source, ids: Table | None) -> Predictions:
        """Return predictions whose input rows are `ids`, or else the new rows."""
        reader = partial(_AttachmentReader, self, ids)
        return Predictions(self.model, self.model.read_dataset(source, reader=reader))

    def build_subgraph(self, added_rows: Mapping[str, Rows], seeds: Indices) -> Dataset:
        """Extract the new rows, and the receptive field of the primary set's rows `seeds`."""
        dataset, primary = self.dataset, self.model.primary_set
        rows = self._find_receptive_field(added_rows, seeds)
        nodes, edges, positions = {}, {}, {}
        for name, loaded_rows in dataset.nodes.items():
            merged_rows = _concatenate_rows(loaded_rows, rows[name], added_rows.get(name))
            order = np.asarray(pc.sort_indices(merged_rows.ids), np.int64)
            nodes[name], positions[name] = merged_rows.take_rows(order), invert_permutation(order)

        def find_positions(name: str, extended_rows: Indices) -> Indices:
            new_offsets = extended_rows - dataset.sets[name].count
            indices = rows[name].searchsorted(extended_rows) + np.maximum(new_offsets, 0)
            return np.asarray(positions[name][indices])

        for name, loaded_edges in dataset.edges.items():
            attached_rows = added_rows.get(name)
            assert attached_rows is None or isinstance(attached_rows, Edges)
            index = np.hstack(
                [
                    loaded_edges.index[:, rows[name]],
                    *([attached_rows.index] if attached_rows else []),
                ]
            )
            endpoints = zip((loaded_edges.source, loaded_edges.target), index, strict=True)
            index = np.stack([find_positions(*endpoint) for endpoint in endpoints])
            merged_edges = _concatenate_rows(loaded_edges, rows[name], attached_rows)
            times = [] if merged_edges.time is None else [merged_edges.time]
            order = np.lexsort([index[1], index[0], *times])
            positions[name], reverse_rows = invert_permutation(order), None
            if loaded_edges.reverse_edge_index is not None:
                reverse_rows = loaded_edges.reverse_edge_index[rows[name]]
                if attached_rows and attached_rows.reverse_edge_index is not None:
                    new_rows = attached_rows.reverse_edge_index + loaded_edges.count
                    reverse_rows = np.append(reverse_rows, new_rows)
                reverse_rows = find_positions(name, reverse_rows)[order]
            edges[name] = replace(
                merged_edges.take_rows(order),
                index=index.take(order, axis=1),
                reverse_edge_index=reverse_rows,
            )
        if primary in nodes:
            order = find_positions(primary, seeds)
            keys = {"id": nodes[primary].ids.take(order)}
            nodes[primary] = replace(nodes[primary], keys=keys, original_order=order)
        elif primary in added_rows:
            order = find_positions(primary, seeds)
            edges[primary] = replace(
                edges[primary], keys=added_rows[primary].keys, original_order=order
            )
        return Dataset(nodes=nodes, edges=edges, graphs=dataset.graphs)

    @cached_property
    def _adjacencies(self) -> dict[tuple[str, int], Adjacency]:
        """For each edge set and side (source 0, destination 1), the edges at each node."""
        adjacencies = {}
        for name, edges in self.dataset.edges.items():
            counts = [self.dataset.nodes[x].count for x in (edges.source, edges.target)]
            adjacencies[name, 0] = Adjacency.from_edge_index(edges.index[::-1], *counts[::-1])
            adjacencies[name, 1] = Adjacency.from_edge_index(edges.index, *counts)
        return adjacencies

    def _find_receptive_field(
        self, added_rows: Mapping[str, Rows], seeds: Indices
    ) -> dict[str, Indices]:
        """Return sorted loaded rows within `_hop_count` undirected hops of `seeds` or new edges."""
        dataset = self.dataset
        if self._hop_count is None:
            return {name: np.arange(rows.count) for name, rows in dataset.sets.items()}
        rows = dict.fromkeys(dataset.sets, _NO_ROWS)

        def add_nodes(name: str, nodes: Indices) -> None:
            rows[name] = np.union1d(rows[name], nodes[nodes < dataset.nodes[name].count])

        def add_endpoints(edges: Edges, index: Indices) -> None:
            add_nodes(edges.source, index[0])
            add_nodes(edges.target, index[1])

        def add_new_endpoints() -> None:
            for edges in (x for x in added_rows.values() if isinstance(x, Edges)):
                add_endpoints(edges, edges.index)

        if self.model.primary_set in dataset.nodes:
            add_nodes(self.model.primary_set, seeds)
        else:
            add_new_endpoints()
        for _ in range(self._hop_count):
            for (name, side), adjacency in self._adjacencies.items():
                edges = dataset.edges[name]
                incident = adjacency.get_incoming_edges(rows[(edges.source, edges.target)[side]])
                rows[name] = np.union1d(rows[name], adjacency.get_edge_rows(incident))
            for name, edges in dataset.edges.items():
                add_endpoints(edges, edges.index[:, rows[name]])
            add_new_endpoints()
        add_new_endpoints()
        return rows


def _concatenate_rows[R: Rows](
    loaded_rows: R, selected_indices: Indices, added_rows: Rows | None
) -> R:
    """Concatenate `loaded_rows[selected_indices]` and `added_rows`; `original_order` is empty."""
    keys = {name: pa.nulls(0) for name in loaded_rows.keys}
    rows = replace(
        loaded_rows.take_rows(selected_indices), keys=keys, original_order=_NO_ROWS, graph=None
    )
    if added_rows is None or not added_rows.count:
        return rows
    columns = {
        name: _concatenate_columns(
            x,
            added_rows.columns[name]
            if name in added_rows.columns
            else _create_missing_column(x, added_rows.count),
        )
        for name, x in rows.columns.items()
    }
    times = np.full(added_rows.count, np.nan) if added_rows.time is None else added_rows.time
    return replace(
        rows,
        count=rows.count + added_rows.count,
        ids=None if rows.ids is None else concatenate_ids([rows.ids, added_rows.ids]),
        columns=columns,
        time=None if rows.time is None else np.append(rows.time, times),
    )


def _create_missing_column(template: Column, row_count: int) -> Column:
    if isinstance(template, Categories):
        return Categories(np.full(row_count, -1), ())
    return np.full((row_count, *template.shape[1:]), np.nan)


def _concatenate_columns(first: Column, second: Column) -> Column:
    if not isinstance(first, Categories) or not isinstance(second, Categories):
        return np.concatenate([np.asarray(first), np.asarray(second)])
    codes = np.where(second.codes < 0, -1, second.codes + len(first.names))
    used_codes, codes = np.unique(np.concatenate([[-1], first.codes, codes]), return_inverse=True)
    all_names = (*first.names, *second.names)
    used_names = np.array([all_names[code] for code in used_codes[1:]], object)
    names, name_codes = np.unique(used_names, return_inverse=True)
    return Categories(np.append(-1, name_codes)[codes[1:]], tuple(names))


@dataclass(frozen=True)
class _ExtendedIdIndex(IdIndex):
    added: Rows | None

    def lookup_rows(
        self, table: Table, column: str, graph: Indices | None
    ) -> tuple[pa.Array, Indices]:
        ids = read_ids(table, column)
        indices = find_id_indices(self.rows.ids, ids)
        if self.added is not None:
            new_indices = find_id_indices(self.added.ids, ids)
            indices = np.where(new_indices < 0, indices, new_indices + self.rows.count)
        if (indices < 0).any():
            row = int(indices.argmin())
            raise table.make_cell_error(row, column, f"`{ids[row]}` is not a {self.description}")
        return ids, indices


class _AttachmentReader(Reader):
    """Reads only the sets that have a table, and returns them within their receptive field."""

    def __init__(self, attacher: GraphAttacher, ids: Table | None, *args: Any) -> None:
        super().__init__(*args)
        self._attacher, self._ids, self._loaded = attacher, ids, attacher.dataset

    def resolve_times(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> EventTimes:
        times = super().resolve_times(*self._filter_sets(node_sets, edge_sets))
        columns = {**self._loaded.time_columns, **times.columns}
        return times._replace(columns=columns, timed_sets=self._loaded.timed_sets)

    def read_sets(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> Dataset:
        added_node_sets, edge_sets = self._filter_sets(node_sets, edge_sets)
        tables, graphs = self._open_keyed_tables(added_node_sets), self._loaded.graphs
        graph_index = IdIndex(graphs, "loaded graph")
        added_rows = {name: self._read_new_nodes(name, tables[name]) for name in added_node_sets}
        nodes: dict[str, IdIndex] = {
            name: _ExtendedIdIndex(
                replace(rows, graph=None),
                f"loaded or attached node of `{name}`",
                added_rows.get(name),
            )
            for name, rows in self._loaded.nodes.items()
        }
        added_rows |= {
            edges.name: self._read_edges(edges, nodes, graph_index) for edges in edge_sets
        }
        source, primary = self.layout.source, self._attacher.model.primary_set
        if unread_tables := source.openers.keys() - source.opened.keys():
            raise DataError(
                f"{source.name}: no set reads {format_list(sorted(unread_tables))}; "
                f"the sets are {format_list([*self._loaded.nodes, *self._loaded.edges])}"
            )
        if self._ids is not None and primary in nodes:
            seeds = nodes[primary].lookup_rows(self._ids, "id", None)[1]
        elif primary in added_rows and self._ids is None:
            seeds = added_rows[primary].original_order + self._loaded.sets[primary].count
        elif primary == GLOBAL and self._ids is None:
            seeds = _NO_ROWS
        else:
            raise DataError(
                f"the model predicts on `{primary}`, so pass "
                + ("`ids`, or " * (primary in nodes) + f"new rows of `{primary}` without `ids`")
            )
        return self._attacher.build_subgraph(added_rows, seeds)

    def _read_new_nodes(self, name: str, table: Table) -> Rows:
        column = require_id_column(table, name)
        ids = read_ids(table, column)
        if (is_loaded := find_id_indices(self._loaded.nodes[name].ids, ids) >= 0).any():
            row = int(is_loaded.argmax())
            raise table.make_cell_error(
                row, column, f"the loaded graph already has the id `{ids[row]}`"
            )
        return self._read_keyed_rows(name, table, ids, {"id": ids}, None)

    def _filter_sets(
        self, node_sets: list[str], edge_sets: list[EdgeSet]
    ) -> tuple[list[str], list[EdgeSet]]:
        return (
            [name for name in node_sets if self.layout._find_node_table_name(name)],
            [edges for edges in edge_sets if self.layout._find_edge_table_name(edges)],
        )

    def _get_requests(self, name: str) -> list[AttributeRequest]:
        # `known` reads only the labels of training rows, so new rows need no label column.
        inputs = list_known_inputs(self._attacher.model.interface)
        labels = {get_source_tensor(input_spec.name) for input_spec in inputs}
        requests = [] if name == GLOBAL else super()._get_requests(name)
        return [request for request in requests if request.attribute.tensor not in labels]
