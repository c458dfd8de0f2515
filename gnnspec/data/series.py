"""Reads time-series attributes from wide tables: one row per step, one column per node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from gnnspec.data.attributes import AttributeRequest, check_numbers
from gnnspec.data.dataset import Array, DataError, Dataset, Edges
from gnnspec.data.numbers import read_numbers
from gnnspec.data.readers.source import Source
from gnnspec.data.steps import list_step_columns, read_steps
from gnnspec.data.table import Table, format_list
from gnnspec.runtime.binding import Binding


def read_series(
    source: Source,
    dataset: Dataset,
    requests: Sequence[AttributeRequest],
    binding: Binding | None = None,
) -> tuple[Mapping[str, Array], pa.Array]:
    """Return `[rows, steps, *shape]` arrays by tensor name, and the time of each step."""
    unmatched = [
        name for item in requests for name in item.attribute.columns if not source.find_table(name)
    ]
    binding, columns, time_axes = binding or Binding(), {}, []
    for request in requests:
        attribute = request.attribute
        if len(attribute.columns) != math.prod(attribute.shape):
            raise DataError(
                f"`{attribute.tensor}` has {math.prod(attribute.shape)} values per step and needs "
                'one table each\nhelp: list them, as in `float[time, 2] from ["speed", "flow"]`'
            )
        channels = []
        for name in attribute.columns:
            scope = f"{attribute.tensor} {name}"
            inferred = "series" if unmatched == [name] == [attribute.name] else name
            stored = binding.resolve_decision(scope, "table", partial(str, inferred))
            table_name = source.find_table(stored, inferred)
            if table_name is None:
                raise DataError(
                    f"{source.name}: there is no table `{name}` for "
                    f"`{attribute.tensor}`; the tables are {format_list(source.openers)}"
                )
            table = source[table_name]
            headers = _list_expected_headers(dataset, request, table)
            # Only the step columns are bound: a decision per node would grow with the graph.
            bound_table = replace(table, binding=binding, scope=scope)
            step_columns = list_step_columns(bound_table, _match_headers(table, headers).keys())
            times, order, labels = read_steps(bound_table, step_columns)
            time_axes.append((table, times, labels))
            channels.append(_read_wide_table(table, headers, step_columns, request)[:, order])
            _warn_missing_last_step(table, channels[-1], headers)
            first_table, first_times, first_labels = time_axes[0]
            if not np.array_equal(times, first_times):
                raise DataError(
                    f"{table.file}: the times differ from those in {first_table.file}: "
                    f"{_describe_time_mismatch(first_labels.to_pylist(), labels.to_pylist())}"
                )
        stacked = np.stack(channels, axis=2)
        columns[attribute.tensor] = stacked.reshape(*stacked.shape[:2], *attribute.shape)
    return columns, time_axes[0][2]


def _describe_time_mismatch(expected: list[object], actual: list[object]) -> str:
    for expected_time, actual_time in zip(expected, actual, strict=False):
        if expected_time != actual_time:
            return f"expected `{expected_time}`, got `{actual_time}`"
    if len(expected) != len(actual):
        return f"expected {len(expected)} steps, got {len(actual)}"
    # Steps with several key columns are labelled by index, so their labels are equal.
    return f"both have {len(actual)} steps, but the values in their time columns differ"


def _list_expected_headers(dataset: Dataset, request: AttributeRequest, table: Table) -> list[str]:
    """Return the expected column name of each row: its id, or `SRC->DST` for an edge."""
    rows = dataset.sets[request.attribute.set]
    if isinstance(rows, Edges):
        sources = dataset.nodes[rows.source].ids.take(rows.index[0]).to_pylist()
        targets = dataset.nodes[rows.target].ids.take(rows.index[1]).to_pylist()
        headers = [f"{source}->{target}" for source, target in zip(sources, targets, strict=True)]
        if rows.reverse_edge_index is None:
            return headers
        column_names = set(table.names)
        return [
            h if h in column_names else headers[t]
            for h, t in zip(headers, rows.reverse_edge_index, strict=True)
        ]
    if rows is dataset.graphs and rows.count == 1:
        if column := table.find_column(*request.attribute.columns):
            return [column]
        step_columns = list_step_columns(table, table.names[-1:]) or list_step_columns(table, ())
        values = [name for name in table.names if name not in (*step_columns, "")]
        if len(values) == 1:
            return values
    return [str(id) for id in rows.ids.to_pylist()]


def _match_headers(table: Table, headers: list[str]) -> dict[str, str]:
    """Map each column that has one of `headers`, in any letter case, to that header."""
    exact, names = set(headers), set(table.names)
    casefolded_names = {name.casefold(): name for name in table.names if name not in exact}
    matches = {
        expected_header: expected_header
        if expected_header in names
        else casefolded_names.get(expected_header.casefold())
        for expected_header in headers
    }
    return {name: header for header, name in matches.items() if name is not None}


def _read_wide_table(
    table: Table, headers: list[str], step_columns: list[str], request: AttributeRequest
) -> Array:
    columns = {header: name for name, header in _match_headers(table, headers).items()}
    values = np.empty((len(headers), table.count), np.float32)
    for row, header in enumerate(headers):
        if (name := columns.get(header)) is None:
            raise table.make_missing_column_error(
                header, f"for that row of `{request.attribute.tensor}`"
            )
        values[row] = check_numbers(table, name, read_numbers(table, name)[:, None], request)[:, 0]
    used_columns = {*step_columns, *columns.values(), ""}
    if unused := [name for name in table.names if name not in used_columns]:
        table.notes.append(
            f"{table.file}: {format_list(unused)} match no `{request.attribute.set}`"
        )
    return values


def _warn_missing_last_step(table: Table, values: Array, headers: list[str]) -> None:
    if values.size and len(rows := np.flatnonzero(np.isnan(values[:, -1]))):
        table.notes.append(
            f"{table.file}: the last step is missing for {format_list(headers[r] for r in rows)}; "
            "it is imputed from the earlier steps"
        )
