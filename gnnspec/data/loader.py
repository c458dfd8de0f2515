"""Loads a data source according to a spec's graph schema."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import GLOBAL, TASK, Attribute, EdgeSet, Schema, Target
from gnnspec.data.ages import infer_day_length, list_timed_inputs
from gnnspec.data.attributes import AttributeRequest, read_attributes
from gnnspec.data.cells import read_ids, read_normalized_column
from gnnspec.data.database import Database, is_database
from gnnspec.data.dataset import DataError, Dataset, Edges, Indices, Rows
from gnnspec.data.edges import canonicalize_edges
from gnnspec.data.encoding import is_id_table
from gnnspec.data.event_times import (
    EventTimes,
    TimeRequest,
    TimeResolver,
    check_event_times,
    describe_event_times,
)
from gnnspec.data.forecast_times import drop_future_edges
from gnnspec.data.future_links import build_future_edges
from gnnspec.data.id_index import IdIndex, find_id_indices, sort_unique_ids
from gnnspec.data.layout import Layout, find_graph_column, require_id_column
from gnnspec.data.numbers import read_numbers, read_times
from gnnspec.data.ordering import mark_run_starts, pack_keys
from gnnspec.data.positional import attach_encodings, is_positional_encoding, list_encoded_edge_sets
from gnnspec.data.series import read_series
from gnnspec.data.split_columns import open_split_table, read_predefined_split
from gnnspec.data.table import Table
from gnnspec.data.task_files import check_task_set
from gnnspec.data.task_rows import build_task_table
from gnnspec.data.whole_days import round_up_event_times
from gnnspec.runtime.binding import Binding
from gnnspec.runtime.derived_inputs import get_source_tensor, list_known_inputs
from gnnspec.runtime.interface import Interface


def read_dataset(
    source: Any,
    schema: Schema,
    interface: Interface,
    targets: Sequence[Target] = (),
    extra_tensors: Iterable[str] = (),
    split: str = "split",
    times: TimeRequest | None = None,
    binding: Binding | None = None,
    reader: "Callable[..., Reader] | None" = None,
) -> Dataset:
    """Read the model's inputs, its targets and the tensors named in `extra_tensors`.

    `source` is a path or a Python object. `split` names the column for `Rows.split`, which is read
    only for sets with targets. Without `times`, only edges have a time, as their sort key.
    """
    extra_tensors = set(extra_tensors)
    times = times or TimeRequest()
    required = {i.name for i in interface.inputs if not i.gaps}
    predicted = {target.attribute.tensor for target in targets if target.attribute}
    tensor_names = {get_source_tensor(i.name) for i in interface.inputs} | predicted | extra_tensors
    optional = {get_source_tensor(i.name) for i in list_known_inputs(interface)} - predicted
    requests = [
        AttributeRequest(
            attribute,
            tensor in predicted,
            allow_missing=tensor not in required,
            is_optional=tensor in optional,
        )
        for tensor, attribute in schema.attributes.items()
        if tensor in tensor_names
        and attribute.kind not in ("state", "age", "recency")
        and not is_id_table(attribute, schema)
    ]
    encodings = [r.attribute for r in requests if is_positional_encoding(r.attribute)]
    requests = [request for request in requests if request.attribute not in encodings]
    sets = {name.partition(".")[0] for name in tensor_names} | {
        spec_target.set for spec_target in targets
    }
    sets.update(list_encoded_edge_sets(schema, encodings))
    sets |= {output.set.partition(".")[0] for output in interface.outputs}
    edge_sets = [edges for edges in schema.edges if edges.name in sets]
    sets |= {endpoint for edges in edge_sets for endpoint in (edges.source, edges.target)}
    sets |= {endpoint for i in interface.inputs for endpoint in i.ends}
    layout = Layout.open(source, schema, binding)
    check_task_set(layout.source, schema)
    if is_database(schema):
        layout = Database(layout.source, schema, layout.binding)
        layout.create_task_table = partial(build_task_table, layout, has_labels=bool(targets))
    split_sets = {spec_target.set for spec_target in targets}
    if future_links := tuple(edges.name for edges in edge_sets if edges.future):
        # Future links inherit their time and split from the task rows.
        label_sets = [name for name in (TASK, *times.label_sets) if name not in future_links]
        times = replace(times, label_sets=tuple(dict.fromkeys(label_sets)))
        split_sets |= {TASK} if targets else set()
    set_reader = (reader or Reader)(layout, requests, split_sets, split, times)
    node_sets = [nodes.name for nodes in schema.nodes if nodes.name in sets]
    event_times = set_reader.times = set_reader.resolve_times(node_sets, edge_sets)
    for names in list_timed_inputs(schema, tensor_names):
        event_times = set_reader.times = set_reader.require_time(names)
    dataset = replace(
        set_reader.read_sets(node_sets, edge_sets),
        time_columns=dict(event_times.columns),
        timed_sets=event_times.timed_sets,
    )
    check_event_times(dataset, times)
    dataset = round_up_event_times(dataset, times.label_sets, layout.binding)
    dataset = attach_encodings(dataset, schema, encodings, targets, layout.binding)
    time_notes = (*describe_event_times(dataset), *event_times.notes) if targets else ()
    dataset = replace(
        dataset,
        notes=(*dataset.notes, *time_notes),
        timed_sets=(*dataset.timed_sets, *future_links),
    )
    series_requests = [request for request in requests if request.attribute.timed]
    if series_requests:
        dataset = _attach_series(layout, dataset, series_requests)
        dataset = drop_future_edges(dataset) if times.forecast_sets else dataset
    notes = (note for table in layout.source.opened.values() for note in table.notes)
    files = (
        layout.source.name,
        *dataset.files,
        *(spec_target.file for spec_target in layout.source.opened.values()),
    )
    dataset = replace(dataset, notes=tuple(dict.fromkeys((*dataset.notes, *notes))), files=files)
    pa.default_memory_pool().release_unused()
    return layout.finalize_dataset(dataset)


@dataclass
class Reader:
    layout: Layout
    requests: list[AttributeRequest]
    split_sets: set[str]
    split: str
    time_request: TimeRequest
    times: EventTimes = field(default_factory=lambda: EventTimes({}))
    _keyed_tables: dict[str, Table] = field(default_factory=dict)

    def resolve_times(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> EventTimes:
        tables = self._open_keyed_tables(node_sets) | {
            edges.name: self.layout.get_edge_table(edges)[0]
            for edges in edge_sets
            if not (edges.key or edges.future)
        }
        return TimeResolver(self.layout.schema, tables, self.time_request).resolve_times()

    def require_time(self, names: Sequence[str]) -> EventTimes:
        """Load the times of the sets `names`; `age` and `recency` require one to be timed."""
        schema, columns = self.layout.schema, dict(self.times.columns)
        edge_sets = {edges.name: edges for edges in schema.edges}
        for name in names:
            if column := columns.get(name) or schema.times.get(name):
                table = (
                    self.layout.get_edge_table(edge_sets[name])[0]
                    if name in edge_sets
                    else self._open_node_table(name)
                )
                if (match := table.find_column(column)) is None:
                    raise table.make_missing_column_error(column, f"for the time of `{name}`")
                columns[name] = match
                if isinstance(self.layout, Database) and name not in edge_sets:
                    table, match = self.layout.get_time_origin(name)
                self.layout.binding.resolve_decision(
                    "source", "day length", partial(infer_day_length, table, match)
                )
        if columns.keys().isdisjoint(names):
            raise DataError(
                f"the model reads the age or recency of `{names[0]}`, which has no time\n"
                f'help: declare `{names[-1]}` with `at "COLUMN"`'
            )
        return self.times._replace(columns=columns)

    def read_sets(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> Dataset:
        tables = self._open_keyed_tables(node_sets)
        graphs = self._read_graphs(tables[GLOBAL])
        nodes = {name: self._read_nodes(name, tables[name], graphs) for name in node_sets}
        smiles = self.layout.source.smiles
        return Dataset(
            nodes={name: id_index.rows for name, id_index in nodes.items()},
            edges={edges.name: self._read_edges(edges, nodes, graphs) for edges in edge_sets},
            graphs=graphs.rows,
            smiles=None if smiles is None else tuple(smiles),
        )

    def _open_keyed_tables(self, node_sets: list[str]) -> dict[str, Table]:
        """Return the tables of `node_sets` and of `global`."""
        if not self._keyed_tables:
            tables = {n: self._open_node_table(n) for n in node_sets}
            graph_table = self.layout.get_graph_table(tables, self._get_requests(GLOBAL))
            self._keyed_tables = tables | {GLOBAL: graph_table}
        return self._keyed_tables

    def _open_node_table(self, name: str) -> Table:
        """The time column may be in a side table with no model input, such as a label table."""
        requests = self._get_requests(name)
        if column := (self.time_request.stored_columns or self.layout.schema.times).get(name):
            time = Attribute(set=name, name=column, kind="float", shape=(1,), columns=(column,))
            requests = [*requests, AttributeRequest(time, is_target=False, allow_missing=True)]
        return self.layout.get_node_table(name, requests)

    def _read_graphs(self, table: Table) -> IdIndex:
        if table.generated_ids is not None:
            ids, keys = (
                table.generated_ids,
                {n: read_normalized_column(table, n).combine_chunks() for n in table.key_columns},
            )
        else:
            ids = read_ids(table, require_id_column(table, GLOBAL))
            keys = {"id": ids}
        rows = self._read_keyed_rows(GLOBAL, table, ids, keys, None)
        return IdIndex(rows, f"graph in {table.file}")

    def _read_nodes(self, name: str, table: Table, graphs: IdIndex) -> IdIndex:
        if isinstance(database := self.layout, Database):
            return IdIndex(self._read_database_rows(database, name, table), f"node in {table.file}")
        column = require_id_column(table, name)
        keys, graph = {"id": read_ids(table, column)}, None
        if membership := find_graph_column(table):
            keys["graph"], graph = graphs.lookup_rows(table, membership, None)
            keys = dict(reversed(keys.items()))
        elif graphs.rows.count != 1:
            raise table.make_missing_column_error(
                "graph", f"to assign each node to one of {graphs.rows.count} graphs"
            )
        rows = self._read_keyed_rows(name, table, keys["id"], keys, graph)
        return IdIndex(rows, f"node in {table.file}")

    def _read_database_rows(self, database: Database, name: str, table: Table) -> Rows:
        if (column := database.find_key_column(name)) is None:
            return database.order_keyless_rows(name, self._read_row_fields(name, table))
        ids = read_ids(table, column)
        return self._read_keyed_rows(name, table, ids, {column: ids}, None)

    def _read_keyed_rows(
        self, name: str, table: Table, ids: pa.Array, keys: dict[str, Any], graph: Indices | None
    ) -> Rows:
        """Build the rows of a node set or `global`, sorted by id. A null id is a rejected row."""
        rank = find_id_indices(sort_unique_ids(ids), ids)
        key = pack_keys(graph, rank)
        order = np.argsort(key, kind="stable")[ids.null_count :]
        if not (is_first := mark_run_starts(key[order])).all():
            row = order[~is_first].min()
            message = (
                f"the id `{ids[row]}` is also at {table.locate(int(np.argmax(key == key[row])))}"
            )
            raise table.make_cell_error(int(row), require_id_column(table, name), message)
        original_order = np.full(table.count, -1)
        original_order[order] = np.arange(len(order))
        rows = Rows(
            keys=keys,
            original_order=original_order,
            ids=ids,
            graph=graph,
            **self._read_row_fields(name, table),
        )
        rows = rows.take_rows(order)
        if rows.split is None and name in self.split_sets:
            rows = replace(rows, split=self._read_split_table(name, table, rows))
        return rows

    def _read_edges(self, edge_set: EdgeSet, nodes: dict[str, IdIndex], graphs: IdIndex) -> Edges:
        if edge_set.key and isinstance(self.layout, Database):
            return self.layout.build_key_edges(
                edge_set, nodes[edge_set.source].rows, nodes[edge_set.target].rows
            )
        if edge_set.future and isinstance(self.layout, Database):
            task, target = nodes[TASK].rows, nodes[edge_set.target].rows
            has_labels = edge_set.name in self.split_sets
            return build_future_edges(self.layout, edge_set, task, target, has_labels)
        table, columns = self.layout.get_edge_table(edge_set)
        input_edges = self._read_unsorted_edges(edge_set, table, columns, nodes, graphs)
        pa.default_memory_pool().release_unused()
        return canonicalize_edges(table, input_edges, edge_set.undirected)

    def _read_unsorted_edges(
        self,
        edge_set: EdgeSet,
        table: Table,
        columns: tuple[str, str],
        nodes: dict[str, IdIndex],
        graphs: IdIndex,
    ) -> Edges:
        endpoints = nodes[edge_set.source], nodes[edge_set.target]
        keys, graph = {}, None
        if (membership := find_graph_column(table)) and endpoints[0].rows.graph is not None:
            keys["graph"], graph = graphs.lookup_rows(table, membership, None)
        index = np.empty((2, table.count), np.int64)
        for side, key in enumerate(("src", "dst")):
            keys[key], index[side] = endpoints[side].lookup_rows(table, columns[side], graph)
            if (node_graph := endpoints[side].rows.graph) is not None:
                graph = node_graph[index[side]] if graph is None else graph
                if (mismatched := node_graph[index[side]] != graph).any():
                    row = int(mismatched.argmax())
                    message = f"`{keys[key][row]}` is not in the same graph as this edge"
                    raise table.make_cell_error(row, columns[side], message)
        return Edges(
            source=edge_set.source,
            target=edge_set.target,
            index=index,
            keys=keys,
            original_order=np.empty(0, np.int64),
            graph=graph,
            **self._read_row_fields(edge_set.name, table),
        )

    def _get_requests(self, name: str) -> list[AttributeRequest]:
        return [
            request
            for request in self.requests
            if request.attribute.set == name and not request.attribute.timed
        ]

    def _read_row_fields(self, name: str, table: Table) -> dict[str, Any]:
        requests, split, time = self._get_requests(name), None, None
        if name in self.split_sets or (name == GLOBAL and self.split_sets):
            bound_columns = [
                c for r in self.requests if r.attribute.set == name for c in r.attribute.columns
            ]
            split = read_predefined_split(table, self.split, bound_columns)
        if name in self.times.required_sets:
            time = read_times(table, self.times.columns[name])
        elif name in self.times.columns:
            # Edges with a missing time sort last.
            time = read_numbers(table, self.times.columns[name]).astype(np.float64)
        return {
            "count": table.count,
            "columns": read_attributes(table, requests),
            "split": split,
            "time": time,
        }

    def _read_split_table(self, name: str, table: Table, rows: Rows) -> Any:
        """Read the split column from a separate `splits` table, keyed by id."""
        splits = open_split_table(self.layout.source)
        values = read_predefined_split(splits, self.split) if splits else None
        if splits is None or values is None:
            if self.split != "split":
                raise (splits or table).make_missing_column_error(self.split, "for the split")
            return None
        key = require_id_column(splits, name)
        _, indices = IdIndex(rows, f"row of {table.file}").lookup_rows(splits, key, None)
        if len(np.unique(indices)) < len(indices):
            order = np.argsort(indices, kind="stable")
            row = int(order[~mark_run_starts(indices[order])].min())
            raise splits.make_cell_error(row, key, f"the id `{splits[key][row]}` is repeated")
        split = np.full(rows.count, -1, np.int8)
        split[indices] = values
        return split


def _attach_series(
    layout: Layout, dataset: Dataset, series_requests: list[AttributeRequest]
) -> Dataset:
    columns, steps = read_series(layout.source, dataset, series_requests, layout.binding)
    sets = dataset.sets
    for tensor, values in columns.items():
        name, attribute = tensor.split(".")
        sets[name] = replace(sets[name], columns={**sets[name].columns, attribute: values})
    return replace(
        dataset,
        nodes={name: sets[name] for name in dataset.nodes},
        edges={name: rows for name, rows in sets.items() if isinstance(rows, Edges)},
        graphs=sets[GLOBAL],
        steps=steps,
    )
