"""Detects timestamps that are split across several columns, such as `date` and `hour`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_all_true, is_vector, read_normalized_column
from gnnspec.data.dataset import DataError
from gnnspec.data.numbers import read_numbers
from gnnspec.data.table import Table, normalize_name
from gnnspec.data.times import is_date_column

_UNITS = {
    "year": (r"year|yr", 1000, 9999),
    "month": (r"month|mon", 1, 12),
    "day": (r"day(ofmonth)?", 1, 31),
    "hour": (r"hour(ofday)?|hr", 0, 23),
    "minute": (r"min(ute)?", 0, 59),
    "second": (r"sec(ond)?", 0, 59),
}
"""The name pattern and the range of each unit."""
_TIME_COLUMN_PATTERN = re.compile(r"time|clock|hour")
_TIME_OF_DAY_PATTERN = r"^\d\d?:\d\d(:\d\d(\.\d+)?)?( [AaPp][Mm])?$"
_HEAD_ROWS = 256


def combine_time_columns(
    table: Table, candidates: Sequence[str], names: Sequence[str]
) -> list[str]:
    """Extend each of `candidates` with the columns of `names` that refine it, as in `date+hour`.

    A candidate that is a component of another candidate is omitted.
    """
    combinations = {name: [name, *_list_subunit_columns(table, name, names)] for name in candidates}
    used_names = {part for parts in combinations.values() for part in parts[1:]}
    return ["+".join(parts) for name, parts in combinations.items() if name not in used_names]


def _list_subunit_columns(table: Table, name: str, names: Sequence[str]) -> list[str]:
    units, stem = list(_UNITS), re.sub("date|year|yr", "", normalize_name(name))

    def find_unit_column(unit: str) -> str | None:
        pattern = re.compile(_UNITS[unit][0])
        return next(
            (
                other
                for other in names
                if pattern.search(normalized := normalize_name(other))
                and pattern.sub("", normalized) in (stem, "")
                and _is_in_range(table, other, unit)
            ),
            None,
        )

    if "+" in name or table.names.count(name) > 1:
        return []
    if not is_date_column(read_normalized_column(table, name)):
        is_year = re.search(_UNITS["year"][0], normalize_name(name)) and _is_in_range(
            table, name, "year"
        )
        units = units[1:] if is_year else []
    elif _has_time_of_day(table, name):
        return []
    else:
        units = units[3:]
        for other in names:
            normalized = normalize_name(other).removesuffix("ofday")
            is_match = _TIME_COLUMN_PATTERN.search(normalized) and _TIME_COLUMN_PATTERN.sub(
                "", normalized
            ) in (
                stem,
                "",
            )
            if is_match and _matches_time_of_day_format(table, other):
                return [other]
    return [column for column in takewhile(bool, map(find_unit_column, units)) if column]


def _read_first_cells(table: Table, name: str) -> pa.ChunkedArray:
    column = table[name][:_HEAD_ROWS]
    return pa.chunked_array([], pa.string()) if is_vector(column) else column.cast(pa.string())


def _has_time_of_day(table: Table, name: str) -> bool:
    pattern = r"[ T:]0?[1-9]\d?:\d\d|:0?[1-9]\d?(\D|$)"
    return bool(pc.any(pc.match_substring_regex(_read_first_cells(table, name), pattern)).as_py())


def _matches_time_of_day_format(table: Table, name: str) -> bool:
    cells = pc.utf8_trim_whitespace(_read_first_cells(table, name).drop_null())
    return len(cells) > 0 and is_all_true(pc.match_substring_regex(cells, _TIME_OF_DAY_PATTERN))


def _is_in_range(table: Table, name: str, unit: str) -> bool:
    _, low, high = _UNITS[unit]
    with suppress(DataError):
        values = read_numbers(table, name).astype(np.float64)
        values = values[~np.isnan(values)]
        return bool(len(values) and ((low <= values) & (values <= high) & (values % 1 == 0)).all())
    return False
