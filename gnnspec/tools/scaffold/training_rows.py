"""Detects the data's predefined split, and the rows whose labels `init` may read."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gnnspec.compiler.frontend.checker import analyze_source
from gnnspec.core.diagnostics import Source, SpecError
from gnnspec.data.cells import is_text
from gnnspec.data.dataset import Categories, DataError, Indices
from gnnspec.data.numbers import read_numbers
from gnnspec.data.readers.split_tables import parse_split_name
from gnnspec.data.split_columns import (
    DEFAULT_SPLIT_COLUMN,
    find_mask_columns,
    find_split_columns,
    has_split_names,
    list_split_tables,
    open_split_table,
)
from gnnspec.data.table import Table, normalize_name
from gnnspec.tools.scaffold.columns import InferredColumns
from gnnspec.tools.scaffold.inferred_schema import (
    InferredEdgeSet,
    InferredSchema,
    InferredSet,
    make_identifier,
)
from gnnspec.training.partition import partition_dataset
from gnnspec.training.setup import load_training_data
from gnnspec.training.splits import TRAIN

FIXED_RANDOM_SPLIT = "random(seed = 0, stratify = false)"
"""A random split that depends on neither `--seed` nor the label values."""
TIME_SPLIT = "time(val = 0.1, test = 0.1)"

_MAX_SPLIT_NAME_COUNT = 8


def find_split_definition(columns: InferredColumns, used_columns: Sequence[str]) -> list[str]:
    """Return the columns that define a split. Unlike training, accept any column name."""
    table = columns.table
    names = [name for name in table.names if name and name not in used_columns]
    return (
        find_split_columns(table, used_columns)
        or [
            name
            for name in sorted(names, key=lambda name: (len(name), name))
            if _has_few_categories(columns, name) and has_split_names(table, name)
        ][:1]
        or find_mask_columns(table, names)
    )


def find_predefined_split(schema: InferredSchema, inferred_set: InferredSet) -> str | None:
    """Return the name of the column that splits `inferred_set`, in any table."""
    if inferred_set.split_columns:
        return inferred_set.split_columns[0]
    if schema.graphs and schema.graphs.split_columns:
        return schema.graphs.split_columns[0]
    table = open_split_table(schema.source)
    if table is None or isinstance(inferred_set, InferredEdgeSet):
        return None
    return next(iter(find_split_definition(InferredColumns(table), ())), None)


def check_held_out_tables(schema: InferredSchema, target_sets: Sequence[InferredSet]) -> None:
    """Reject a table such as `test_edges` that holds targets, but is not joined to a split."""
    source = schema.source
    for name in source.openers.keys() - list_split_tables(source):
        stem, split = parse_split_name(name) or ("", "train")
        if split.startswith("train") or name in (x.name for x in target_sets):
            continue
        for inferred_set in target_sets:
            if inferred_set.targets:
                is_match = source[name].find_column(inferred_set.targets[0].columns[0]) is not None
            else:
                is_match = make_identifier(stem, ()) == inferred_set.name or (
                    not stem and source[name].find_endpoint_columns() is not None
                )
            if is_match:
                raise DataError(
                    f"{source.name}: `{name}` holds held-out rows, but no table of training rows "
                    "matches it\n"
                    f"help: name that table `{'_'.join(filter(None, ['train', stem]))}`, "
                    f"with the same columns and without these rows; or move `{name}` elsewhere"
                )


def select_split(schema: InferredSchema, target_sets: Sequence[InferredSet]) -> str | None:
    """Return the `split` setting, or None if the default selects each set's method."""
    columns = {find_predefined_split(schema, inferred_set) for inferred_set in target_sets}
    if columns != {None}:
        if len(columns) > 1 or (column := columns.pop()) is None:
            return None
        is_default = normalize_name(column) == DEFAULT_SPLIT_COLUMN
        return None if is_default else f"given({json.dumps(column, ensure_ascii=False)})"
    are_timed = {
        _has_distinct_times(inferred_set.table, inferred_set.time_column)
        for inferred_set in target_sets
    }
    return None if len(are_timed) > 1 else TIME_SPLIT if are_timed.pop() else FIXED_RANDOM_SPLIT


def find_training_rows(
    schema: InferredSchema, draft: str, labelled_sets: Sequence[InferredSet]
) -> dict[InferredSet, Indices]:
    """Split the data as training on the spec `draft` would, and return the labelled table rows."""
    analysis = analyze_source(Source(Path("generated.gnn"), draft))
    if analysis.program is None:
        raise SpecError(analysis.diagnostics)
    dataset = load_training_data(analysis.program, schema.source)
    partition = partition_dataset(analysis.program, dataset, seed=0)
    training_rows = {}
    for inferred_set in labelled_sets:
        rows = dataset.sets[inferred_set.name]
        if inferred_set.split_columns and rows.split is None:
            location = inferred_set.table.format_location(0, inferred_set.split_columns[0])
            raise DataError(
                f"{location}: training does not read a split from this table\n"
                "help: name the table `splits`, or move the column to the labels' table"
            )
        label_mask = np.any(
            [rows.get_valid_mask(target.name) for target in inferred_set.targets], axis=0
        )
        is_training = np.append(label_mask & (partition.sets[inferred_set.name] == TRAIN), False)
        training_rows[inferred_set] = np.flatnonzero(is_training[rows.original_order])
    return training_rows


def _has_few_categories(columns: InferredColumns, name: str) -> bool:
    try:
        values = columns[name] if is_text(columns.table[name]) else None
    except DataError:
        return False
    return isinstance(values, Categories) and len(values.names) <= _MAX_SPLIT_NAME_COUNT


def _has_distinct_times(table: Table, column: str | None) -> bool:
    if column is None:
        return False
    times = read_numbers(table, column)
    return bool(np.nanmin(times) < np.nanmax(times))
