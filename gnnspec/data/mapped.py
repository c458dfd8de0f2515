"""Converts large tables into the cache in chunks, and memory-maps the cached arrays."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cache, cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import GLOBAL, EdgeSet, Schema
from gnnspec.data import disk
from gnnspec.data.attributes import AttributeRequest, read_attributes
from gnnspec.data.cache import CachedEdges, SourceCache, list_source_files
from gnnspec.data.cells import is_text
from gnnspec.data.database import is_database
from gnnspec.data.dataset import Array, Categories, Dataset, Edges, Rows
from gnnspec.data.event_times import EventTimes
from gnnspec.data.id_index import IdIndex
from gnnspec.data.large_edges import canonicalize_edge_chunks
from gnnspec.data.layout import open_bound_source
from gnnspec.data.loader import Reader, read_dataset
from gnnspec.data.numbers import read_numbers
from gnnspec.data.readers.files import READERS, get_extension
from gnnspec.data.table import Table
from gnnspec.data.times import is_date_column
from gnnspec.runtime.binding import Binding

LARGE_BYTES = 1 << 25
"""Total size on disk at which a source's tables are read through the cache."""
_T = TypeVar("_T")


def is_large_source(source: object) -> bool:
    if not isinstance(source, str | os.PathLike) or not Path(source).exists():
        return False
    tables = [file for file in list_source_files(Path(source)) if get_extension(file) in READERS]
    is_tu = any(file.name.lower().endswith("_a.txt") for file in tables)
    return not is_tu and sum(file.stat().st_size for file in tables) >= LARGE_BYTES


def read_mapped_dataset(source: Any, schema: Schema, *args: Any, **options: Any) -> Dataset:
    """Like `read_dataset`, but uses the cache if `source` is large and has no foreign keys."""
    if is_database(schema) or not is_large_source(source):
        return read_dataset(source, schema, *args, **options)
    source_cache = SourceCache.from_path(Path(source))
    with disk.enable_spooling():
        tables = open_bound_source(source, schema, options.get("binding") or Binding())
        if tables.smiles is None:
            options["reader"] = partial(_MappedReader, source_cache)
        dataset = read_dataset(tables, schema, *args, **options)
    source_cache.check_source_unchanged()
    pa.default_memory_pool().release_unused()
    return dataset


class _MappedReader(Reader):
    """Caches each numeric column and edge set as a separate entry, shared between specs."""

    def __init__(self, source_cache: SourceCache, *args: Any) -> None:
        super().__init__(*args)
        schema = self.layout.schema
        endpoints = [(edges.name, edges.source, edges.target) for edges in schema.edges]
        node_sets = [nodes.name for nodes in schema.nodes]
        self._cache = source_cache.extend_prefix([node_sets, endpoints])
        self._stored = Binding(self.layout.binding.copy_decisions())
        self._notes: list[str] = []
        self._files: list[str] = []

    def resolve_times(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> EventTimes:
        edge_names = [edges.name for edges in edge_sets]
        key = node_sets, edge_names, asdict(self.time_request), self.layout.schema.times
        values: tuple[Any, ...] = self._get_or_compute_entry(
            key, lambda: tuple(Reader.resolve_times(self, node_sets, edge_sets))
        )
        return EventTimes(*values)

    def read_sets(self, node_sets: list[str], edge_sets: list[EdgeSet]) -> Dataset:
        key = [
            self._make_cache_key(name, self._get_requests(name)) for name in (*node_sets, GLOBAL)
        ]
        dataset = self._get_or_compute_entry(key, lambda: Reader.read_sets(self, node_sets, []))
        nodes = {
            name: self._attach_numeric_columns(name, rows) for name, rows in dataset.nodes.items()
        }
        dataset = replace(dataset, nodes=nodes)
        edges = {edges.name: self._load_cached_edges(edges, dataset) for edges in edge_sets}
        return replace(dataset, edges=edges, notes=tuple(self._notes), files=tuple(self._files))

    def _get_requests(self, name: str) -> list[AttributeRequest]:
        """Restrict the base reader to node `class` attributes and numeric edge attributes."""
        if name == GLOBAL:
            return super()._get_requests(name)
        return self._filter_requests(
            name, classes=any(n.name == name for n in self.layout.schema.nodes)
        )

    def _filter_requests(self, name: str, classes: bool) -> list[AttributeRequest]:
        return [
            request
            for request in super()._get_requests(name)
            if (request.attribute.kind in ("class", "text")) == classes
        ]

    def _make_cache_key(self, name: str, requests: Sequence[AttributeRequest]) -> object:
        attributes = [
            (
                # A target's declared size decides whether a label of -1 is a class.
                request.attribute.model_dump(exclude=None if request.is_target else {"classes"}),
                request.allow_missing,
                request.is_target,
            )
            for request in requests
        ]
        reads_split = name in self.split_sets or (name == GLOBAL and self.split_sets)
        split = self.split if reads_split else None
        return (
            name,
            attributes,
            split,
            self.times.columns.get(name),
            name in self.times.required_sets,
        )

    def _get_or_compute_entry(self, key: object, compute: Callable[[], _T]) -> _T:
        """Cache the table warnings and paths with the value, since a cache hit opens no table."""

        def compute_cache_entry() -> tuple[_T, tuple[str, ...], tuple[str, ...], str]:
            # The cache entry is shared between specs, so record only the decisions of `compute`.
            with self.layout.binding.override_decisions(self._stored.copy_decisions()) as decisions:
                value, tables = compute(), self.layout.source.opened.values()
            notes = dict.fromkeys(note for table in tables for note in table.notes)
            files = tuple(str(Path(table.file).absolute()) for table in tables)
            return value, tuple(notes), files, json.dumps(decisions)

        # Reuse the entry from training if its decisions agree with `self._stored`.
        entry = self._cache.find_entry(key)
        if entry is None or not self._stored.matches_decisions(json.loads(entry[-1])):
            bound_key = [key, self._stored.decisions] if self._stored.decisions else key
            entry = self._cache.get_or_compute_entry(bound_key, compute_cache_entry)
        value: _T = entry[0]
        notes, files, decisions = entry[1:]
        self.layout.binding.merge_decisions(json.loads(decisions))
        self._notes += notes
        self._files += files
        return value

    def _attach_numeric_columns(self, name: str, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for request in self._filter_requests(name, classes=False):
            key = request.attribute.model_dump(), request.allow_missing
            columns[request.attribute.name] = self._get_or_compute_entry(
                key, partial(self._read_numeric_column, request, rows)
            )
        return replace(rows, columns=self._order_columns(name, columns))

    def _order_columns(self, name: str, columns: Mapping[str, _T]) -> dict[str, _T]:
        return {
            request.attribute.name: columns[request.attribute.name]
            for request in super()._get_requests(name)
        }

    def _read_numeric_column(self, request: AttributeRequest, rows: Rows) -> Array:
        attribute = request.attribute
        table = self.layout.get_node_table(attribute.set, [request])
        size = max(1, disk.CHUNK_ROWS // prod(attribute.shape))
        chunks = (
            read_attributes(chunk, [request])[attribute.name]
            for chunk in _iterate_chunks(table, size)
        )
        values = disk.concatenate_chunks(map(np.asarray, chunks))
        if (np.diff(rows.original_order) == 1).all():
            return values
        ordered = disk.allocate_zeros(values.shape, values.dtype)
        ordered[rows.original_order] = values
        return ordered

    def _load_cached_edges(self, edge_set: EdgeSet, dataset: Dataset) -> Edges:
        key = (
            self._make_cache_key(edge_set.name, super()._get_requests(edge_set.name)),
            edge_set.undirected,
        )
        edges = self._get_or_compute_entry(key, lambda: self._convert_edges(edge_set, dataset))
        field_values = {field.name: getattr(edges, field.name) for field in fields(edges)}
        field_values["keys"] = edges.keys or _EndpointIds(edges, dataset)
        field_values["columns"] = self._order_columns(edge_set.name, edges.columns)
        decisions = self.layout.binding.copy_decisions()
        structure = [
            [
                decisions.get(name, {}).get(role)
                for role in ("table", "id column", "endpoint columns")
            ]
            for name in (edge_set.name, edge_set.source, edge_set.target)
        ]
        return CachedEdges(**field_values, cache=self._cache.extend_prefix([key, structure]))

    def _convert_edges(self, edge_set: EdgeSet, dataset: Dataset) -> Edges:
        table, columns = self.layout.get_edge_table(edge_set)
        nodes = {
            name: IdIndex(dataset.nodes[name], f"node of `{name}`")
            for name in (edge_set.source, edge_set.target)
        }
        graphs = IdIndex(dataset.graphs, "graph")
        if dataset.nodes[edge_set.source].graph is not None:
            base_reader = Reader(
                self.layout,
                self.requests,
                self.split_sets,
                self.split,
                self.time_request,
                self.times,
            )
            return base_reader._read_edges(edge_set, nodes, graphs)
        full_columns = read_attributes(table, self._filter_requests(edge_set.name, classes=True))
        classes = {
            name: column for name, column in full_columns.items() if isinstance(column, Categories)
        }
        # Each chunk builds a lookup table of all node ids; a large chunk amortizes that cost.
        width = 1 + sum(
            prod(request.attribute.shape) for request in self._get_requests(edge_set.name)
        )
        size = max(disk.CHUNK_ROWS // width, *(d.rows.count // 4 for d in nodes.values()), 1)
        chunks = (
            self._read_unsorted_edges(edge_set, chunk, columns, nodes, graphs)
            for chunk in _iterate_chunks(table, size, columns)
        )
        return canonicalize_edge_chunks(table, chunks, classes, edge_set.undirected)


def _iterate_chunks(table: Table, size: int, id_columns: Sequence[str] = ()) -> Iterator[Table]:
    @cache
    def load_column(position: int) -> pa.ChunkedArray:
        cells, name = table.load(position), table.names[position]
        # Day-first or month-first order can only be inferred from the full column.
        if name not in id_columns and is_text(cells) and is_date_column(cells[:64]):
            microseconds = pa.array((read_numbers(table, name) * 1e6).round(), from_pandas=True)
            return pa.chunked_array([microseconds.cast(pa.int64()).cast(pa.timestamp("us"))])
        return cells

    for row_slice in disk.iterate_slices(table.count, size):
        rows = range(row_slice.start, row_slice.stop)
        chunk = table.make_row_subset(len(rows), rows.__getitem__)
        yield replace(
            chunk,
            load=partial(lambda row_slice, position: load_column(position)[row_slice], row_slice),
        )


class _EndpointIds(Mapping[str, pa.Array]):
    """Endpoint ids in input order, computed lazily since only edge predictions need them."""

    def __init__(self, edges: Edges, dataset: Dataset) -> None:
        self._edges, self._dataset = edges, dataset

    @cached_property
    def _table(self) -> pa.Table:
        edges, names = self._edges, list(self)
        ids = [self._dataset.nodes[endpoint].ids for endpoint in (edges.source, edges.target)]
        endpoints = (
            edges.index[:, edges.original_order[row_slice]]
            for row_slice in disk.iterate_slices(len(edges.original_order))
        )
        batches = (pa.record_batch([ids[0].take(a), ids[1].take(b)], names) for a, b in endpoints)
        return disk.spool_batches(batches)

    def __getitem__(self, name: str) -> pa.Array:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(("src", "dst"))

    def __len__(self) -> int:
        return 2
