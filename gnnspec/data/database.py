"""The layout of a relational database: each table is a node set, each foreign key an edge set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.schema import GLOBAL, TASK, EdgeSet, Schema
from gnnspec.data import disk
from gnnspec.data.attributes import AttributeRequest
from gnnspec.data.cells import read_ids, read_normalized_column
from gnnspec.data.dataset import Array, DataError, Edges, Rows
from gnnspec.data.event_times import list_time_candidates
from gnnspec.data.foreign_keys import KeyValues, read_key_values
from gnnspec.data.id_index import sort_unique_ids
from gnnspec.data.layout import Layout, concatenate_ids, find_id_column
from gnnspec.data.numbers import read_numbers
from gnnspec.data.ordering import hash_rows, invert_permutation
from gnnspec.data.table import Table, format_list
from gnnspec.data.task_files import TaskSource

_HASH_CHUNK_ROWS = 1 << 16


def is_database(schema: Schema) -> bool:
    return bool(schema.foreign_keys) or any(nodes.key for nodes in schema.nodes)


@dataclass
class Database(Layout):
    """Row indices are in file order, except in the `Rows` and `Edges` that are returned."""

    create_task_table: Callable[[], Table] | None = None
    """Generates the rows of `task` if there is no task table."""
    _tables: dict[str, Table] = field(default_factory=dict)
    _parent_rows: dict[str, Array] = field(default_factory=dict)
    _resolving_times: set[str] = field(default_factory=set)

    def list_keys(self, name: str) -> list[EdgeSet]:
        return [key for key in self.schema.foreign_keys.values() if key.source == name]

    def get_table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = self._open_table(name)
            if (column := self.find_key_column(name)) is not None:
                self.binding.merge_decisions({name: {"id column": column}})
        return self._tables[name]

    def get_node_table(self, name: str, requests: Sequence[AttributeRequest]) -> Table:
        """Return the table of `name`, adding a time column if a foreign key defines its time."""
        table, time = self.get_table(name), self.resolve_time(name)
        if isinstance(time, EdgeSet):
            base, time = table, f"{time.name}.time"
            table = replace(
                base,
                names=[*base.names, time],
                load=lambda index: (
                    base.load(index)
                    if index < len(base.names)
                    else pa.chunked_array([self.read_times(name)])
                ),
            )
        self.schema = self.schema.model_copy(update={"times": self.schema.times | {name: time}})
        return table

    def get_graph_table(
        self, node_tables: dict[str, Table], requests: Sequence[AttributeRequest]
    ) -> Table:
        if requests:
            raise DataError(f"a graph with foreign keys cannot have attributes on `{GLOBAL}`")
        return Table.from_columns(self.source.name, {"id": [0]})

    def find_key_column(self, name: str) -> str | None:
        """Return the primary key column. A table that no edge set references needs none."""
        table = self.get_table(name)
        if declared := next(nodes.key for nodes in self.schema.nodes if nodes.name == name):
            return _require_column(table, declared, f"for the key of `{name}`")
        references = [
            edges
            for edges in self.schema.edges
            if name == edges.target or (name == edges.source and not edges.key and not edges.future)
        ]
        if not references:
            return None
        foreign_key_columns = {table.find_column(str(key.key)) for key in self.list_keys(name)}
        candidates = [table.find_column(edges.key) for edges in references if edges.key]
        candidates = [table.find_column("id"), *candidates, find_id_column(table, name)]
        if column := next(
            (
                candidate
                for candidate in candidates
                if candidate and candidate not in foreign_key_columns
            ),
            None,
        ):
            return column
        raise table.make_missing_column_error(
            "id", "to identify each row", f'name the key, as in `node {name} from "COLUMN"`'
        )

    def read_primary_keys(self, name: str) -> pa.Array:
        return read_ids(self.get_table(name), str(self.find_key_column(name)))

    def find_parent_rows(self, key: EdgeSet) -> Array:
        """Return the row that each row references, or -1 if its key is empty or unknown."""
        if key.name not in self._parent_rows:
            values = self._read_key_values(key)
            rows = values.find_rows(self.read_primary_keys(key.target))
            self._parent_rows[key.name] = rows
            self._report_unknown_keys(key, values, rows)
            pa.default_memory_pool().release_unused()
        return self._parent_rows[key.name]

    def resolve_time(self, name: str) -> str | EdgeSet | None:
        """Return the time column of `name`, or the foreign key from which it inherits its time."""
        if name in self.schema.time_keys:
            return self.schema.foreign_keys[self.schema.time_keys[name]]
        if name in self.schema.times and self.binding.get_decision(name, "time") is None:
            return self.schema.times[name]
        if name in self._resolving_times:
            return None
        self._resolving_times.add(name)
        choice = self.binding.resolve_decision(name, "time", lambda: self._infer_time(name))
        self._resolving_times.remove(name)
        return self.schema.foreign_keys[choice["key"]] if "key" in choice else choice.get("column")

    def read_times(self, name: str) -> Array:
        if isinstance(time := self.resolve_time(name), EdgeSet):
            return np.append(self.read_times(time.target), np.nan)[self.find_parent_rows(time)]
        return read_numbers(*self.get_time_origin(name)).astype(np.float64)

    def get_time_origin(self, name: str) -> tuple[Table, str]:
        """Return the table and the column that store the times of the set `name`."""
        time, table = self.resolve_time(name), self.get_table(name)
        if isinstance(time, EdgeSet):
            return self.get_time_origin(time.target)
        if time is None:
            raise DataError(
                f"{table.file}: the time of `{name}` is required, but it has none\n"
                f'help: declare it, as in `node {name} at "COLUMN"`'
            )
        return table, _require_column(table, time, f"for the time of `{name}`")

    def order_keyless_rows(self, name: str, fields: Mapping[str, Any]) -> Rows:
        """Sort rows by key, time and values, so row indices are independent of file order."""
        table, keys = self.get_table(name), self.list_keys(name)
        parent_ranks = [
            _rank_ids(self.read_primary_keys(key.target))[self.find_parent_rows(key)]
            for key in keys
        ]
        hashes, values = (
            np.zeros(table.count, np.uint64),
            [*parent_ranks, *fields["columns"].values()],
        )
        for chunk in disk.iterate_slices(table.count, _HASH_CHUNK_ROWS) if table.count else ():
            hashes[chunk] = hash_rows([x[chunk] for x in values], chunk.stop - chunk.start)
        sort_keys = [hashes, *(x for x in (fields["time"], *parent_ranks[:1]) if x is not None)]
        order = np.lexsort(sort_keys)
        del sort_keys, hashes, values, parent_ranks
        columns = [table.find_column(str(key.key)) for key in keys]
        if isinstance(time := self.resolve_time(name), str):
            columns.append(table.find_column(time))
        rows = Rows(
            keys=_LazyColumns(table, tuple(dict.fromkeys(filter(None, columns)))),
            original_order=invert_permutation(order),
            **fields,
        )
        return replace(rows.take_rows(order), ids=pa.array(np.arange(table.count)))

    def build_key_edges(self, key: EdgeSet, source: Rows, target: Rows) -> Edges:
        """Build one edge for each source row whose key has a match, sorted by source."""
        targets = np.empty(source.count, np.int32)
        target_order = np.append(target.original_order, -1).astype(np.int32)
        targets[source.original_order] = target_order[self.find_parent_rows(key)]
        sources = np.flatnonzero(targets >= 0)
        index = disk.allocate_zeros((2, len(sources)), np.int64)
        index[0], index[1] = sources, targets[sources]
        return Edges(
            source=key.source,
            target=key.target,
            count=len(sources),
            index=index,
            keys={},
            original_order=np.zeros(0, np.int64),
        )

    def _open_table(self, name: str) -> Table:
        if name == TASK and isinstance(self.source, TaskSource):
            self.source.opened[self.source.task.file] = self.source.task
            return replace(self.source.task, binding=self.binding, scope=name)
        references = [
            key
            for key in self.schema.foreign_keys.values()
            if key.target == name and key.source != TASK
        ]
        is_declared_task = name == TASK and bool(self.schema.futures)
        table_name = None if is_declared_task else self._find_node_table_name(name)
        if name == TASK and table_name:
            # A table named `task` may be the table of another node set.
            others = (nodes.name for nodes in self.schema.nodes if nodes.name != TASK)
            table_name = (
                None if table_name in map(self._find_node_table_name, others) else table_name
            )
        if table_name:
            return self.bind_table(table_name, name)
        if name == TASK and self.create_task_table:
            return self.create_task_table()
        if not references or self.list_keys(name):
            return super().get_node_table(name, ())
        ids = concatenate_ids([self._read_key_values(key).ids for key in references])
        self.get_table(references[0].source).notes.append(
            f"`{name}` has no table, so its nodes are the values of `{references[0].key}`"
        )
        column = next(nodes.key for nodes in self.schema.nodes if nodes.name == name) or "id"
        return Table.from_columns(f"the keys of `{name}`", {column: sort_unique_ids(ids)})

    def _read_key_values(self, key: EdgeSet) -> KeyValues:
        table = self.get_table(key.source)
        return read_key_values(
            table, _require_column(table, str(key.key), f"for the foreign key `{key.name}`")
        )

    def _report_unknown_keys(self, key: EdgeSet, values: KeyValues, rows: Array) -> None:
        if (rows >= 0).any():
            self.binding.merge_decisions({key.name: {"has matches": True}})
        if not (is_unknown := (rows < 0) & (values.codes >= 0)).any():
            return
        table, row = self.get_table(key.source), int(is_unknown.argmax())
        column, parent = str(table.find_column(str(key.key))), self.get_table(key.target)
        message = f"`{values.ids[values.codes[row]]}` is not a key of {parent.file}"
        # If a key matched in training, a small inference table with no matching key is valid.
        if not self.binding.get_decision(key.name, "has matches"):
            help_text = f"no key matches `{self.find_key_column(key.target)}`; check both columns"
            raise table.make_cell_error(row, column, message, help_text)
        table.notes.append(
            f"{table.format_location(row, column)}: {message}; "
            f"such rows have no `{key.name}` edge ({int(is_unknown.sum()):,} in total)"
        )

    def _infer_time(self, name: str) -> dict[str, str]:
        """A row without a time column inherits its time from a row that it references."""
        table, keys = self.get_table(name), self.list_keys(name)
        excluded = [table.find_column(str(key.key)) or "" for key in keys]
        columns = list_time_candidates(table, excluded, include_periods=False)
        choices = {f'at "{column}"': {"column": column} for column in columns} or {
            f"at {key.name}": {"key": key.name} for key in keys if self.resolve_time(key.target)
        }
        if len(choices) > 1:
            raise DataError(
                f"{table.file}: the event time of `{name}` is ambiguous\n"
                f"help: after `node {name}`, write one of {format_list([*choices, 'at none'])}"
            )
        return next(iter(choices.values()), {})


def _require_column(table: Table, column: str, purpose: str) -> str:
    if (match := table.find_column(column)) is None:
        raise table.make_missing_column_error(column, purpose)
    return match


def _rank_ids(ids: pa.Array) -> Array:
    """Return the rank of each of `ids`, followed by -1."""
    ranks = invert_permutation(np.asarray(pc.sort_indices(ids), np.int32))
    return np.append(ranks, np.int32(-1))


@dataclass(frozen=True, eq=False)
class _LazyColumns(Mapping[str, pa.Array]):
    """Lazily loaded columns that identify rows without a primary key in predictions."""

    table: Table
    names: tuple[str, ...]
    _loaded: dict[str, pa.Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self.names:
            raise KeyError(name)
        if name not in self._loaded:
            self._loaded[name] = read_normalized_column(self.table, name).combine_chunks()
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
