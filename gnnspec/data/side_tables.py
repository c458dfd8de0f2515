"""Joins node columns from secondary tables, such as labels or pretrained embeddings."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gnnspec.data.attributes import AttributeRequest
from gnnspec.data.cells import read_ids
from gnnspec.data.dataset import DataError
from gnnspec.data.id_index import find_id_indices, sort_unique_ids
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table, format_list, list_name_variants, normalize_name

IdColumnGetter = Callable[[Table], str]
"""Returns the name of a table's id column."""


def join_side_tables(
    table: Table,
    source: Source,
    unused_tables: Sequence[str],
    requests: Sequence[AttributeRequest],
    get_id_column: IdColumnGetter,
) -> Table:
    """Join `table` by id with the `unused_tables` that have a requested column it lacks."""
    columns = dict.fromkeys(column for item in requests for column in item.attribute.columns)
    for column in columns:
        key = f"table of {normalize_name(column)}"
        side_name = source.find_table(stored) if (stored := table.get_decision(key)) else None
        if side_name and side_name in unused_tables and source[side_name].match_columns(column):
            table = _drop_columns(table, table.match_columns(column))
        elif table.match_columns(column):
            continue
        else:
            side_name = _find_table_with_column(source, unused_tables, column, get_id_column)
        if side_name:
            table.resolve_decision(key, partial(str, side_name))
            scope = f"{table.scope} {side_name}"
            side = replace(source[side_name], binding=table.binding, scope=scope)
            allow_missing = all(
                item.allow_missing
                for item in requests
                if side.match_columns(item.attribute.columns[0])
            )
            table = join_side_table(table, side, get_id_column, allow_missing)
    return table


def _drop_columns(table: Table, names: Sequence[str]) -> Table:
    positions = [position for position, name in enumerate(table.names) if name not in names]
    return replace(
        table,
        names=[table.names[position] for position in positions],
        load=lambda position: table.load(positions[position]),
    )


def join_side_table(
    table: Table, side: Table, get_id_column: IdColumnGetter, allow_missing: bool = True
) -> Table:
    """Left-join the new columns of `side`, which may lack ids only if `allow_missing`."""
    ids, side_ids = read_ids(table, get_id_column(table)), read_ids(side, get_id_column(side))
    distinct = sort_unique_ids(side_ids)
    _, first_rows = np.unique(find_id_indices(distinct, side_ids), return_index=True)
    if len(distinct) < side.count:
        duplicate = np.setdiff1d(np.arange(side.count), first_rows)[0]
        raise side.make_cell_error(
            duplicate, get_id_column(side), f"the id `{side_ids[duplicate]}` is repeated"
        )
    indices = find_id_indices(distinct, ids)
    if not allow_missing and (indices < 0).any():
        row = int(indices.argmin())
        raise table.make_cell_error(
            row, get_id_column(table), f"`{ids[row]}` has no row in {side.file}"
        )
    rows, base_column_count = np.append(first_rows, -1)[indices], len(table.names)
    if len(unused := np.setdiff1d(np.arange(side.count), rows)):
        side.notes.append(
            f"{side.format_location(unused[0], get_id_column(side))}: "
            f"`{side_ids[unused[0]]}` is not in {table.file}; "
            f"unmatched rows are skipped ({len(unused)} in total)"
        )
    names = [
        name
        for name in side.names
        if name != get_id_column(side) and table.find_column(name) is None
    ]

    def load_column(position: int) -> pa.ChunkedArray:
        if position < base_column_count:
            return table.load(position)
        return side[names[position - base_column_count]].take(pa.array(rows, mask=rows < 0))

    origin = Table.from_columns(
        side.file,
        {},
        locate=lambda row: side.locate(int(rows[row])),
        decimal_comma=side.decimal_comma,
    )
    return replace(
        table,
        names=[*table.names, *names],
        load=load_column,
        column_files={**table.column_files, **dict.fromkeys(names, origin)},
    )


def _find_table_with_column(
    source: Source, unused_tables: Sequence[str], column: str, get_id_column: IdColumnGetter
) -> str | None:
    """Return the table named after `column`, or else the only table that has that column."""
    named_table = source.find_table(*list_name_variants(column))
    if named_table and named_table in unused_tables and source[named_table].match_columns(column):
        return named_table
    matches = []
    for name in unused_tables:
        # A directory may contain files that are not tables, and tables without an id column.
        with suppress(DataError):
            # Bypass `source.opened`, which lists the tables that the dataset is read from.
            table = source.opened.get(name) or source.openers[name]()
            if table.match_columns(column) and get_id_column(table) is not None:
                source.opened[name] = table
                matches.append(name)
    if len(matches) > 1:
        raise DataError(
            f"{source.name}: the tables {format_list(matches)} each have a column `{column}`\n"
            "help: keep the column in only one table"
        )
    return next(iter(matches), None)
