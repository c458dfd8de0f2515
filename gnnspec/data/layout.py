"""Resolves the table and the id columns of each set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gnnspec.core.schema import GLOBAL, EdgeSet, Schema
from gnnspec.data.attributes import AttributeRequest
from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import DataError, Dataset
from gnnspec.data.id_index import find_id_indices, parse_float_ids, sort_unique_ids
from gnnspec.data.readers import open_source, spreadsheets
from gnnspec.data.readers.edge_roles import bind_roles
from gnnspec.data.readers.files import list_visible_files
from gnnspec.data.readers.molecules import COMPONENT, MoleculeOptions, get_component_columns
from gnnspec.data.readers.source import Source
from gnnspec.data.side_tables import join_side_tables
from gnnspec.data.table import (
    ENDPOINT_COLUMNS,
    GRAPH,
    ID,
    Table,
    format_list,
    list_name_variants,
    normalize_name,
)
from gnnspec.data.times import has_dates
from gnnspec.errors import suggest_similar_name
from gnnspec.runtime.binding import Binding

NODES = ("nodes", "node", "vertices")
EDGES = ("edges", "edge", "edge list")
GRAPHS = ("graphs", "global")


def find_id_column(table: Table, name: str) -> str | None:
    """Return the name of the id column of the set `name`.

    In priority order: `id`, a column named after the set, the only column whose name ends in `id`,
    or the pandas index column.
    """
    set_specific_names = GRAPH if name == GLOBAL else (*ID, *list_foreign_key_names(name))
    ids = [
        n for n in table.names if normalize_name(n).endswith("id") and n != find_graph_column(table)
    ]
    return table.find_column(
        ID[0], *set_specific_names, "name", *ids * (len(ids) == 1), "index", "", "unnamed 0"
    )


def require_id_column(table: Table, name: str) -> str:
    stored = table.resolve_decision("id column", partial(find_id_column, table, name))
    column = None if stored is None else table.find_column(stored)
    if column is None:
        column = find_id_column(table, name)
    if column is None:
        raise table.make_missing_column_error("id", "to identify each row")
    return column


def find_graph_column(table: Table) -> str | None:
    return table.find_column(*GRAPH)


def list_foreign_key_names(name: str) -> list[str]:
    """Return the candidate names of a foreign key column that references the set `name`."""
    return [f"{variant}{suffix}" for variant in list_name_variants(name) for suffix in (" id", "")]


def select_endpoint_columns(
    table: Table, node_tables: Iterable[tuple[str, Table]], *extra_pairs: tuple[str, str]
) -> tuple[str, str] | None:
    """Select the endpoint column pair whose values are ids of `node_tables`."""
    first = table.find_endpoint_columns(*extra_pairs)
    if first is None or tuple(map(normalize_name, first)) == ENDPOINT_COLUMNS[0]:
        return first
    pairs = list(dict.fromkeys(table.iter_endpoint_columns(*extra_pairs)))
    if len(pairs) == 1 or not table.count:
        return first
    node_ids = [
        sort_unique_ids(read_ids(nodes, key))
        for name, nodes in node_tables
        if (key := find_id_column(nodes, name)) is not None
    ]

    def has_node_ids(column: str) -> bool:
        try:
            ids = read_ids(table, column).unique()
        except DataError:
            return False
        if not node_ids:
            return not has_dates(table, column)
        return any((find_id_indices(set_ids, ids) >= 0).all() for set_ids in node_ids)

    matches = [pair for pair in pairs if all(map(has_node_ids, pair))]
    if len(matches) != 1:
        names = ", or ".join(f"`{source}` and `{target}`" for source, target in matches or pairs)
        raise DataError(
            f"{table.file}: the endpoints could be {names}\n"
            "help: rename the two endpoint columns to `src` and `dst`"
        )
    return matches[0]


def open_bound_source(data: Any, schema: Schema, binding: Binding) -> Source:
    """Open `data` with the reader options in `binding`, and record the reader's decisions."""
    options = MoleculeOptions.from_binding(binding)
    reads_components = any(
        attribute.columns == (COMPONENT,)
        for nodes in schema.nodes
        for attribute in nodes.attributes
    )
    if reads_components and options.smiles_column is None:
        options = replace(options, component_columns=None)
    source = open_source(data, options)
    if source.smiles_column is not None:
        binding.merge_decisions({"source": {"smiles column": source.smiles_column}})
    if components := get_component_columns(source):
        binding.merge_decisions({"source": {"component columns": components}})
    return source


@dataclass
class Layout:
    source: Source
    schema: Schema
    binding: Binding = field(default_factory=Binding)

    @classmethod
    def open(cls, data: Any, schema: Schema, binding: Binding | None = None) -> "Layout":
        """Open `data`. `binding` holds a run's column decisions, and is empty in training."""
        binding = binding or Binding()
        return cls(open_bound_source(data, schema, binding), schema, binding)

    def finalize_dataset(self, dataset: Dataset) -> Dataset:
        """Attach the binding's decisions, and a warning that lists the unread tables."""
        notes = dataset.notes
        if unread_tables := self._list_unread_tables(dataset):
            notes += (
                f"{self.source.name}: the spec reads nothing from "
                + format_list(unread_tables, max_items=len(unread_tables)),
            )
        part_files = (table.file for table in self.source.parts.values())
        files = (*dataset.files, *part_files, *map(str, self._list_layout_files()))
        return replace(dataset, notes=notes, files=files, binding=self.binding)

    def _list_layout_files(self) -> list[Path]:
        """Return the files of a directory in a multi-file format, such as a TU dataset."""
        directory = Path(self.source.name)
        files = list_visible_files(directory) if directory.is_dir() else []
        table_names = tuple(f"{name}." for name in self.source.openers)
        if any(file.name.startswith(table_names) for file in files):
            return []
        return [file for file in files if file.name not in self.source.unread_files]

    def _list_unread_tables(self, dataset: Dataset) -> list[str]:
        """Return the names of the files and sheets that `dataset` was not read from."""
        path = Path(self.source.name)
        if not path.exists():
            return []
        # Tables in the directory of a graph file belong to its source.
        files = [file.name for file in list_visible_files(path if path.is_dir() else path.parent)]
        candidates = files if path.is_dir() else [path.name]
        has_sheets = any(file.lower().endswith(spreadsheets.EXTENSIONS) for file in candidates)
        # On a cache hit, the input file names are restored without opening the tables.
        read_files = {Path(file).name for file in dataset.files}
        read_names, labels = set(self.source.opened), {}
        for name in self.source.openers:
            table_files = [file for file in files if file.startswith(f"{name}.")]
            if read_files.intersection(table_files):
                read_names.add(name)
            elif table_files or has_sheets:
                labels[name] = (*table_files, name)[0]
        # Label and split tables are read in training, but not at inference time.
        read_names.update(
            self.binding.resolve_decision("source", "tables", lambda: sorted(read_names))
        )
        return sorted(label for name, label in labels.items() if name not in read_names)

    def bind_table(self, table_name: str, scope: str) -> Table:
        """Open a table whose columns are resolved and parsed by the decisions in `scope`."""
        return bind_roles(replace(self.source[table_name], binding=self.binding, scope=scope))

    def get_node_table(self, name: str, requests: Sequence[AttributeRequest]) -> Table:
        """Return the node table. If there is none, derive the nodes from edge endpoints."""
        if table_name := self._find_node_table_name(name):
            table, key = self.bind_table(table_name, name), partial(require_id_column, name=name)
            if table.fallback_columns:
                return table
            return join_side_tables(table, self.source, self._list_unused_tables(), requests, key)
        endpoints = []
        for edges in self.schema.edges:
            if name in (edges.source, edges.target) and self._find_edge_table_name(edges):
                table, columns = self.get_edge_table(edges)
                sides = zip((edges.source, edges.target), columns, strict=True)
                endpoints += [(table, column) for side, column in sides if side == name]
        if requests or not endpoints:
            raise self._make_missing_table_error(name, NODES[0])
        file = f"the nodes of {endpoints[0][0].file}"
        if len(self.source.openers) > 1:
            endpoints[0][0].notes.append(
                f"`{name}` has no table, so its nodes are the edge endpoints"
            )
        if any(find_graph_column(table) for table, _ in endpoints):
            ids = {
                "graph": concatenate_ids(
                    [
                        read_ids(table, table.find_column(*GRAPH) or GRAPH[0])
                        for table, _ in endpoints
                    ]
                ),
                "id": concatenate_ids([read_ids(table, column) for table, column in endpoints]),
            }
            pairs = pa.table(ids).group_by(list(ids)).aggregate([])
            return Table.from_columns(file, {key: pairs[key] for key in ids})
        distinct = [sort_unique_ids(read_ids(table, column)) for table, column in endpoints]
        return Table.from_columns(file, {"id": sort_unique_ids(concatenate_ids(distinct))})

    def get_edge_table(self, edges: EdgeSet) -> tuple[Table, tuple[str, str]]:
        """Return the edge table and the names of its two endpoint columns."""
        table_name = self._find_edge_table_name(edges)
        if table_name is None:
            raise self._make_missing_table_error(edges.name, EDGES[0])
        table = self.bind_table(table_name, edges.name)
        stored = table.resolve_decision(
            "endpoint columns", lambda: list(self.require_endpoint_columns(table, edges))
        )
        source, target = map(table.find_column, stored)
        if source and target:
            return table, (source, target)
        return table, self.require_endpoint_columns(table, edges)

    def require_endpoint_columns(self, table: Table, edges: EdgeSet) -> tuple[str, str]:
        sources, targets = (
            [
                *list_foreign_key_names(endpoint),
                *list_foreign_key_names(self._find_node_table_name(endpoint) or endpoint),
            ]
            for endpoint in (edges.source, edges.target)
        )
        candidates = [(source, target) for source in sources for target in targets]
        extra_pairs = candidates if edges.source != edges.target else []
        node_tables = {
            name: self._find_node_table_name(name) for name in (edges.source, edges.target)
        }
        columns = select_endpoint_columns(
            table,
            (
                (name, self.source[file])
                for name, file in node_tables.items()
                if file and all(node_tables.values())
            ),
            *extra_pairs,
        )
        if columns is None:
            missing = "dst" if table.find_column("src", "source") else "src"
            raise table.make_missing_column_error(missing, f"for the endpoints of `{edges.name}`")
        return columns

    def get_graph_table(
        self, node_tables: dict[str, Table], requests: Sequence[AttributeRequest]
    ) -> Table:
        """Return the `global` table. If there is none, derive it from the nodes' graph ids."""
        candidates = [
            (node_table, column)
            for node_table in node_tables.values()
            if (column := find_graph_column(node_table))
        ]
        if table_name := self.source.find_table(*GRAPHS):
            table = self.bind_table(table_name, GLOBAL)
            if table.count == 1 and not candidates and find_id_column(table, GLOBAL) is None:
                return Table.from_columns(
                    table.file,
                    {n: table[n] for n in table.names} | {"id": [0]},
                    decimal_comma=table.decimal_comma,
                    binding=self.binding,
                    scope=GLOBAL,
                )
            return table
        if requests:
            raise self._make_missing_table_error(GRAPHS[0])
        ids = [read_ids(table, column) for table, column in candidates] or [pa.array([0])]
        return Table.from_columns(self.source.name, {"id": sort_unique_ids(concatenate_ids(ids))})

    def _list_unused_tables(self) -> list[str]:
        """Return the names of the tables that are not the primary table of any set."""
        used_names = {self._find_node_table_name(nodes.name) for nodes in self.schema.nodes}
        used_names |= {
            *map(self._find_edge_table_name, self.schema.edges),
            self.source.find_table(*GRAPHS),
        }
        return [name for name in self.source.openers if name not in used_names]

    def _find_node_table_name(self, name: str) -> str | None:
        names = [nodes.name for nodes in self.schema.nodes]
        return self._resolve_table_name(name, self._find_table_name(name, names, NODES))

    def _find_edge_table_name(self, edges: EdgeSet) -> str | None:
        if edges.key:
            return None
        # PyG names a relation that several node type pairs share by its full triple.
        qualified_name = self.source.find_table(f"{edges.source} {edges.name} {edges.target}")
        names = [other.name for other in self.schema.edges if not other.key]
        return self._resolve_table_name(
            edges.name, qualified_name or self._find_table_name(edges.name, names, EDGES)
        )

    def _resolve_table_name(self, name: str, inferred: str | None) -> str | None:
        stored = self.binding.resolve_decision(name, "table", lambda: inferred)
        return (self.source.find_table(stored) if stored else None) or inferred

    def _find_table_name(
        self, name: str, sibling_names: list[str], generic_names: Sequence[str]
    ) -> str | None:
        """Look up the table by set name, or by a generic name that no other set could match."""
        used_names = {n.name for n in self.schema.nodes} | {e.name for e in self.schema.edges}

        def find_named_table(set_name: str) -> str | None:
            return self.source.find_table(
                set_name, *(s for s in list_name_variants(set_name) if s not in used_names)
            )

        unmatched = [set_name for set_name in sibling_names if not find_named_table(set_name)]
        suffixed = [
            table
            for table in self.source.openers
            if normalize_name(table).endswith(generic_names[0])
        ]
        shared = self.source.find_table(*generic_names, *suffixed * (len(suffixed) == 1))
        is_available = unmatched == [name] and shared not in map(find_named_table, sibling_names)
        return find_named_table(name) or (shared if is_available else None)

    def _make_missing_table_error(self, *names: str) -> DataError:
        help = suggest_similar_name(names[0], self.source.openers)
        alternatives = " or ".join(f"`{name}`" for name in dict.fromkeys(names))
        return DataError(
            f"{self.source.name}: there is no table {alternatives}; "
            f"the tables are {format_list(self.source.openers)}" + (f"\nhelp: {help}" * bool(help))
        )


def concatenate_ids(arrays: list[pa.Array]) -> pa.Array:
    if len({array.type for array in arrays}) > 1:
        parsed = [parse_float_ids(array) for array in arrays]
        if all(array.type == pa.int64() for array in parsed):
            return pa.concat_arrays(parsed)
        arrays = [array.cast(pa.string()) for array in arrays]
    return pa.concat_arrays(arrays)
