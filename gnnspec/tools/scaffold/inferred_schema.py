"""Schema inference: classifies tables as nodes, edges, graphs or series, and detects endpoints."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.core.schema import GLOBAL
from gnnspec.data.cells import read_ids, read_normalized_column
from gnnspec.data.dataset import Categories, DataError, Mask
from gnnspec.data.id_index import find_id_indices, sort_unique_ids
from gnnspec.data.layout import (
    GRAPHS,
    NODES,
    concatenate_ids,
    find_graph_column,
    find_id_column,
    list_foreign_key_names,
    require_id_column,
    select_endpoint_columns,
)
from gnnspec.data.ordering import compute_dense_ranks, hash_rows, pack_keys
from gnnspec.data.readers.edge_roles import is_bipartite
from gnnspec.data.readers.source import Source
from gnnspec.data.side_tables import join_side_table
from gnnspec.data.split_columns import list_split_tables
from gnnspec.data.steps import STEP
from gnnspec.data.table import (
    ENDPOINT_COLUMNS,
    Table,
    format_list,
    list_name_variants,
    normalize_name,
)
from gnnspec.tools.scaffold.columns import InferredAttribute, InferredColumns

# Language keywords, built-ins, and identifiers that the generated models use.
RESERVED_NAMES = {
    *PREDEFINED,
    *"and as else false for from global if in none not or pass src dst true".split(),  # noqa: SIM905
    *"size drop rounds restart horizon ahead optimizer epochs patience split batch".split(),  # noqa: SIM905
}
_USER_NAME_PATTERN = re.compile(
    "user|customer|client|member|account|buyer|visitor|student|patient|author"
)
_ITEM_NAME_PATTERN = re.compile("item|product|movie|film|book|song|track|artist|article|business")
_BIPARTITE_SET_NAMES = ("user", "item")


@dataclass(kw_only=True, eq=False)
class InferredSet:
    """An inferred set, to be declared in the generated spec."""

    name: str
    table: Table
    keys: list[str]
    """The key columns that identify the rows of the set."""
    ids: pa.Array = None
    inputs: list[InferredAttribute] = field(default_factory=list)
    targets: list[InferredAttribute] = field(default_factory=list)
    candidate_columns: list[str] = field(default_factory=list)
    """The columns that are inputs unless they leak a target."""
    excluded_columns: dict[str, str] = field(default_factory=dict)
    excluded_components: dict[str, list[int]] = field(default_factory=dict)
    """The indices that leak a target, by vector column."""
    split_columns: list[str] = field(default_factory=list)
    date_columns: list[str] = field(default_factory=list)
    time_column: str | None = None
    declares_time: bool = False
    """Whether the declaration has `at`, because some column could be the event time."""
    notes: list[str] = field(default_factory=list)

    @cached_property
    def columns(self) -> InferredColumns:
        return InferredColumns(self.table)

    @property
    def row_count(self) -> int:
        """The number of table rows, or of ids for a node set that is derived from edges."""
        return self.table.count if self.keys or self.ids is None else len(self.ids)

    def compute_label_mask(self) -> Mask:
        """Return the mask of rows with a label. Without target columns, each row is a link."""
        masks = [
            column.codes >= 0 if isinstance(column, Categories) else ~np.isnan(column).all(axis=1)
            for target in self.targets
            for column in map(self.columns.__getitem__, target.columns)
        ]
        return np.any(masks, axis=0) if masks else np.ones(self.table.count, bool)


@dataclass(kw_only=True, eq=False)
class InferredEdgeSet(InferredSet):
    source: InferredSet
    target: InferredSet
    has_ambiguous_endpoints: bool = False
    """Whether the ids of an endpoint match more than one node set."""
    undirected: bool = False
    is_assumed_undirected: bool = False
    """Whether the edge set is assumed undirected only because no edge has a reverse edge."""

    @cached_property
    def reciprocity(self) -> float:
        return self.compute_reciprocity(())

    def compute_reciprocity(self, columns: Collection[str]) -> float:
        """The fraction of non-loop edges that have a reverse edge with equal `columns` values."""
        endpoints = [read_ids(self.table, column) for column in self.keys]
        distinct = sort_unique_ids(concatenate_ids(endpoints))
        source, target = (find_id_indices(distinct, ids) for ids in endpoints)
        if (source == target).all():
            return 0
        names = [*columns, *filter(None, [find_graph_column(self.table)])]
        values = compute_dense_ranks(hash_rows((self.columns[n] for n in names), len(source)))
        keys = pack_keys(np.tile(values, 2), np.append(source, target), np.append(target, source))
        forward, backward = np.sort(keys.reshape(2, -1)[:, source != target])
        indices = np.searchsorted(forward, backward).clip(max=len(forward) - 1)
        return float((forward[indices] == backward).mean())


@dataclass
class InferredSchema:
    source: Source
    nodes: list[InferredSet] = field(default_factory=list)
    edges: list[InferredEdgeSet] = field(default_factory=list)
    graphs: InferredSet | None = None
    series: dict[str, InferredSet] = field(default_factory=dict)
    """Maps each time series table's name to its node set."""
    excluded_tables: dict[str, str] = field(default_factory=dict)
    """Maps each excluded table's name to the reason for its exclusion."""

    @property
    def all_sets(self) -> list[InferredSet]:
        return [*([self.graphs] if self.graphs else []), *self.nodes, *self.edges]

    @property
    def graph_count(self) -> int:
        table = self.nodes[0].table
        column = find_graph_column(table) or (
            self.edges and find_graph_column(table := self.edges[0].table)
        )
        return len(sort_unique_ids(read_ids(table, column))) if column else 1


def make_identifier(text: str, used_names: Collection[str]) -> str:
    """Convert `text` to an unused identifier. Table and column lookup ignores the added `_`."""
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", text)).strip("_").lower()
    name = name if re.match(r"[^\W\d]", name) else f"_{name}"
    while name in used_names:
        name += "_"
    return name


def infer_schema(source: Source) -> InferredSchema:
    schema = InferredSchema(source)
    tables = {}
    split_tables = list_split_tables(source)
    for name in (name for name in source.openers if name not in split_tables):
        try:
            tables[name] = source[name]
        except DataError as error:
            if ".txt" not in str(error).partition(": ")[0]:
                raise
            schema.excluded_tables[name] = "not a table"
    if graphs := source.find_table(*GRAPHS):
        table = tables.pop(graphs)
        key = find_id_column(table, GLOBAL)
        schema.graphs = InferredSet(name=GLOBAL, table=table, keys=[] if key is None else [key])
    endpoints = {name: _find_endpoint_columns(name, tables) for name in tables}
    node_tables = [(name, table) for name, table in tables.items() if not endpoints[name]]
    for name, table in tables.items():
        if endpoints[name] and endpoints[name] == table.find_endpoint_columns():
            endpoints[name] = select_endpoint_columns(table, node_tables)
    for name, table in tables.items():
        key = find_id_column(table, name)
        if not endpoints[name] and key is not None and not _is_wide_series(table, tables.values()):
            ids = sort_unique_ids(read_ids(table, key))
            # In an event log, `user_id` is a foreign key to another set.
            is_primary_key = (
                key == table.find_column("id", *list_foreign_key_names(name))
                or normalize_name(name) in NODES
            )
            if is_primary_key or len(ids) == table.count or find_graph_column(table):
                inferred_set = InferredSet(
                    name=_make_set_name(name, schema), table=table, keys=[key], ids=ids
                )
                schema.nodes.append(inferred_set)
    for name, table in tables.items():
        if columns := endpoints[name]:
            schema.edges.append(_infer_edge_set(name, table, columns, schema))
    unassigned_tables = [
        name
        for name, candidate_table in tables.items()
        if all(schema_set.table is not candidate_table for schema_set in schema.all_sets)
    ]
    _join_side_tables(schema)
    for name in unassigned_tables:
        if matching_sets := [
            inferred_set
            for inferred_set in schema.nodes
            if _has_id_headers(tables[name], inferred_set.ids)
        ]:
            schema.series[name] = matching_sets[0]
        else:
            schema.excluded_tables[name] = "it has no unique id column and no `src` and `dst`"
    if not schema.nodes:
        table_summary = "; ".join(
            f"`{name}` has {format_list(table.names)}" for name, table in tables.items()
        )
        raise DataError(
            f"{source.name}: no table has `id`, `src` and `dst`, or `smiles` ({table_summary})"
        )
    return schema


def _join_side_tables(schema: InferredSchema) -> None:
    """Join each table that no edge references to the node set with the same ids."""
    endpoints = [endpoint for edges in schema.edges for endpoint in (edges.source, edges.target)]
    connected_sets = [inferred_set for inferred_set in schema.nodes if inferred_set in endpoints]
    # If two tables share a column, the table named after that column takes precedence.
    side_sets = sorted(
        (inferred_set for inferred_set in schema.nodes if inferred_set not in endpoints),
        key=lambda inferred_set: (
            not inferred_set.table.find_column(*list_name_variants(inferred_set.name))
        ),
    )
    for side_set in side_sets:
        main_sets = [
            inferred_set
            for inferred_set in connected_sets
            if _is_side_table(side_set, inferred_set, is_only_node_set=len(connected_sets) == 1)
        ]
        if len(main_sets) != 1:
            continue
        main_set = main_sets[0]
        schema.nodes.remove(side_set)
        duplicate_columns = [x for x in side_set.table.names if x not in (*side_set.keys, "split")]
        duplicate_columns = [
            name for name in duplicate_columns if main_set.table.find_column(name) is not None
        ]
        if duplicate_columns:
            schema.excluded_tables[side_set.name] = (
                f"`{main_set.name}` already has {format_list(duplicate_columns, 3)}"
            )
        else:
            main_set.table = join_side_table(
                main_set.table, side_set.table, partial(require_id_column, name=main_set.name)
            )
    for edges in schema.edges:
        edges.has_ambiguous_endpoints &= len(schema.nodes) > 1


def _is_side_table(side_set: InferredSet, nodes: InferredSet, is_only_node_set: bool) -> bool:
    """With several node sets, integer id ranges may overlap, so all the ids must match."""
    if not nodes.keys or find_graph_column(nodes.table) or not len(side_set.ids):
        return False
    shared_id_count = (find_id_indices(nodes.ids, side_set.ids) >= 0).sum()
    required_id_count = (min if is_only_node_set or side_set.ids.type == pa.string() else max)(
        len(side_set.ids), len(nodes.ids)
    )
    return (
        bool(shared_id_count == required_id_count)
        and find_id_column(side_set.table, nodes.name) == side_set.keys[0]
    )


def _make_set_name(table: str, schema: InferredSchema) -> str:
    return make_identifier(
        table, {*RESERVED_NAMES, *(inferred_set.name for inferred_set in schema.all_sets)}
    )


def _has_id_headers(table: Table, ids: pa.Array) -> bool:
    """Whether most of `ids` occur as column names of `table`."""
    if not 0 < len(ids) < 2 * len(table.names):
        return False
    headers = {name.casefold() for name in table.names}
    return sum(str(id).casefold() in headers for id in ids.to_pylist()) > len(ids) / 2


def _is_wide_series(table: Table, other_tables: Collection[Table]) -> bool:
    """Detect a series table, which an unnamed first column would misclassify as a node table."""
    ids = (
        read_ids(other, key).unique()
        for other in other_tables
        if other is not table
        for key in other.find_endpoint_columns() or filter(None, [find_id_column(other, NODES[0])])
    )
    is_timed = table.find_column("id") is None and table.find_column(*STEP) is not None
    return is_timed and any(_has_id_headers(table, distinct) for distinct in ids)


def _find_endpoint_columns(name: str, tables: Mapping[str, Table]) -> tuple[str, str] | None:
    """`src` and `dst`, or two foreign key columns that reference other sets."""
    table, others = tables[name], {n: other_table for n, other_table in tables.items() if n != name}
    if normalize_name(name) in NODES:
        return None
    columns = table.find_endpoint_columns()
    foreign_keys = {table.find_column(*list_foreign_key_names(other)) for other in others}
    foreign_key_columns = [column for column in table.names if column in foreign_keys]
    id_column_name = table.find_column("id", *list_foreign_key_names(name))
    # In `ratings`, a column `rating` is an id only if its values are unique.
    if id_column_name and (
        normalize_name(id_column_name).endswith("id")
        or len(read_normalized_column(table, id_column_name).unique()) == table.count
    ):
        # An edge table may have an id column, provided that no other table references it.
        if columns and tuple(map(normalize_name, columns)) in ENDPOINT_COLUMNS[:2]:
            return columns
        if not others or any(
            other_table.find_endpoint_columns()
            or other_table.find_column(*list_foreign_key_names(name))
            for other_table in others.values()
        ):
            return None
        return columns or _order_user_column_first(foreign_key_columns)
    if columns:
        return columns
    keys = [
        column
        for column in table.names
        if column != find_graph_column(table)
        and (column in foreign_key_columns or re.search("..id$", normalize_name(column)))
    ]
    entities = [
        column
        for pattern in (_USER_NAME_PATTERN, _ITEM_NAME_PATTERN)
        for column in [n for n in table.names if pattern.fullmatch(normalize_name(n))][:1]
    ]
    candidates = map(_order_user_column_first, (foreign_key_columns, keys, entities))
    return next(filter(None, candidates), None)


def _order_user_column_first(columns: list[str]) -> tuple[str, str] | None:
    """Links are ranked per source: a user-like column if there is one, else the first column."""
    ordered = sorted(
        columns, key=lambda column: not _USER_NAME_PATTERN.search(normalize_name(column))
    )
    return (ordered[0], ordered[1]) if len(ordered) == 2 else None


def _infer_edge_set(
    name: str, table: Table, columns: tuple[str, str], schema: InferredSchema
) -> InferredEdgeSet:
    has_node_tables = any(nodes.keys for nodes in schema.nodes)
    stems = _BIPARTITE_SET_NAMES if not has_node_tables and is_bipartite(table) else (None, None)
    (source, is_source_ambiguous), (target, is_target_ambiguous) = (
        _infer_endpoint(name, table, column, stem, schema)
        for column, stem in zip(columns, stems, strict=True)
    )
    return InferredEdgeSet(
        name=_make_set_name(name, schema),
        table=table,
        keys=list(columns),
        source=source,
        target=target,
        has_ambiguous_endpoints=is_source_ambiguous or is_target_ambiguous,
    )


def _infer_endpoint(
    name: str, table: Table, column: str, stem: str | None, schema: InferredSchema
) -> tuple[InferredSet, bool]:
    """The node set that `column` references, and whether the match is ambiguous.

    `stem` is the set's name if it is known, and is otherwise derived from `column`.
    """
    ids = sort_unique_ids(read_ids(table, column))
    is_generic_name = stem is None and any(column in pair for pair in table.iter_endpoint_columns())
    if stem is None:
        stem = "nodes" if is_generic_name else re.sub(r"(?i)[\W_]*(id)?[\W_]*[12]?$", "", column)
    for inferred_set in schema.nodes:
        has_node_table = bool(inferred_set.keys)
        if normalize_name(inferred_set.name) in map(
            normalize_name, list_name_variants(stem)
        ) and not (is_generic_name and has_node_table):
            inferred_set.ids = (
                inferred_set.ids
                if has_node_table
                else sort_unique_ids(concatenate_ids([inferred_set.ids, ids]))
            )
            return inferred_set, False
    # A qualified name such as `from_account` states its set, even if id ranges overlap.
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column)}
    named_sets = [
        nodes
        for nodes in schema.nodes
        if nodes.keys and nodes.name not in NODES and words & {*list_name_variants(nodes.name)}
    ]
    if is_generic_name and len(words) > 1 and len(named_sets) == 1:
        return named_sets[0], False
    overlaps = [
        (find_id_indices(node_set.ids, ids) >= 0).sum() / max(len(ids), 1)
        for node_set in schema.nodes
    ]
    max_overlap = max(overlaps, default=0)
    if not is_generic_name or not schema.nodes or (max_overlap < 0.5 and len(schema.nodes) > 1):
        nodes = Table.from_columns(table.file, {"id": ids})
        schema.nodes.append(
            InferredSet(name=_make_set_name(stem, schema), table=nodes, keys=[], ids=ids)
        )
        return schema.nodes[-1], False
    candidates = [
        inferred_set
        for inferred_set, overlap in zip(schema.nodes, overlaps, strict=True)
        if overlap == max_overlap
    ]
    # If id ranges overlap, the table name may disambiguate the endpoints: user_rates_item.
    name_offsets = {
        node_set.name: offset
        for node_set in candidates
        if (offset := normalize_name(name).find(normalize_name(node_set.name).rstrip("s"))) >= 0
    }
    if len(name_offsets) == 2:
        select = min if column in dict(table.iter_endpoint_columns()) else max
        return next(
            node_set
            for node_set in candidates
            if node_set.name == select(name_offsets, key=name_offsets.__getitem__)
        ), False
    smallest, *others = sorted(
        candidates,
        key=lambda node_set: (len(node_set.ids), normalize_name(node_set.name) not in NODES),
    )
    # The match is unambiguous if `ids` cover 95% of the smallest set and under 90% of the next.
    is_covered = len(ids) >= 0.95 * len(smallest.ids)
    return smallest, bool(others) and not (is_covered and len(ids) < 0.9 * len(others[0].ids))
