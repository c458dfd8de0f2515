"""Concatenates the files of one table that are named after splits, such as `train_labels.csv`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.edge_roles import HeaderlessTable, build_edge_table
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table, normalize_name

_SPLIT_WORD = re.compile(
    r"(?:^|(?<=[\W_])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|holdout)(?=$|[\W_A-Z])"
)
_GENERIC_STEMS = ("", "set", "data")


def parse_split_name(name: str) -> tuple[str, str] | None:
    """Return the stem and the split of a name such as `test_labels`."""
    if not (matches := list(_SPLIT_WORD.finditer(name))):
        return None
    words = name[: matches[-1].start()], name[matches[-1].end() :]
    return "_".join(filter(None, (word.strip("_-. ") for word in words))), matches[-1][0].lower()


def merge_split_tables(source: Source) -> Source:
    """Replace each group such as `train_labels` and `test_labels` with a table with `split`."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in source.openers:
        if parsed_name := parse_split_name(name):
            groups[parsed_name[0]][name] = parsed_name[1]
    for stem, splits in groups.items():
        other_names = source.openers.keys() - splits.keys()
        has_training_table = any(split.startswith("train") for split in splits.values())
        if len(splits) < 2 or (other_names and not has_training_table):
            continue
        # An unreadable file is reported when its table is opened.
        with suppress(DataError):
            tables = {name: source.openers[name]() for name in splits}
            if table := _concatenate_tables(source, tables, splits, bool(other_names)):
                source = _replace_tables(source, stem, tables, table)
    return source


def _replace_tables(
    source: Source, stem: str, split_tables: Mapping[str, Table], table: Table
) -> Source:
    openers = {name: opener for name, opener in source.openers.items() if name not in split_tables}
    used_names = set(map(normalize_name, openers))
    if table.find_endpoint_columns():
        names = ["links"] if openers else ["edges"]
    else:
        names = ["nodes"] if used_names <= {"edges", "edge", "edgelist"} else ["labels"]
    if openers and normalize_name(stem) not in _GENERIC_STEMS:
        names.insert(0, stem)
    name = next((name for name in names if normalize_name(name) not in used_names), None)
    if name is None:
        return source
    return replace(
        source, openers={**openers, name: lambda: table}, parts={**source.parts, **split_tables}
    )


def _concatenate_tables(
    source: Source,
    split_tables: Mapping[str, Table],
    splits: Mapping[str, str],
    has_other_tables: bool,
) -> Table | None:
    """Return None if the columns differ, or if the tables are lists of ids."""
    tables = list(split_tables.values())
    is_headerless = all(isinstance(table, HeaderlessTable) for table in tables)
    names = max((table.names for table in tables), key=len)
    if any(table.find_column("split") or not {*table.names} <= {*names} for table in tables):
        return None
    if has_other_tables and len(names) == 1:
        return None
    offsets = np.cumsum([0, *(table.count for table in tables)])

    def load_column(index: int) -> pa.ChunkedArray:
        name = names[index]
        columns = [
            table.load(index)
            if is_headerless and index < len(table.names)
            else table[name]
            if name in table.names
            else pa.chunked_array([pa.nulls(table.count)])
            for table in tables
        ]
        types = {column.type for column in columns} - {pa.null()}
        dtype = types.pop() if len(types) == 1 else pa.string()
        return pa.chunked_array(
            [chunk for column in columns for chunk in column.cast(dtype).chunks], dtype
        )

    def locate_row(row: int) -> str:
        index = int(np.searchsorted(offsets, row, "right")) - 1
        return f"{Path(tables[index].file).name}, {tables[index].locate(row - offsets[index])}"

    merged = Table(
        file=source.name,
        names=names,
        count=int(offsets[-1]),
        load=load_column,
        locate=locate_row,
        decimal_comma=any(table.decimal_comma for table in tables),
        notes=[note for table in tables for note in table.notes],
    )
    merged = build_edge_table(merged) if is_headerless else merged
    split = pa.chunked_array(
        pa.repeat(splits[name], table.count) for name, table in split_tables.items()
    )
    return replace(
        merged,
        names=["split", *merged.names],
        load=lambda index: load_column(index - 1) if index else split,
    )
