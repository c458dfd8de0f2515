"""Parses table columns as numbers, vectors and times."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnspec.data.cells import (
    find_first_true,
    is_all_true,
    is_text,
    is_vector,
    read_normalized_column,
    replace_markers_with_null,
)
from gnnspec.data.dataset import Array, DataError
from gnnspec.data.table import Table, normalize_name
from gnnspec.data.times import compute_utc_lag, convert_to_unix_seconds, is_date_column, parse_dates

_TRUE = ("true", "t", "yes", "y", "1")
_FALSE = ("false", "f", "no", "n", "0")
_NUMBER = r"^[-+]?((\d+|[1-9]\d{{0,2}}([{0} ']\d{{3}})+)([{1}]\d*)?|[{1}]\d+)([eE][-+]?\d+)?$"
_DOTTED_INTEGER = re.compile(r"0|-?[1-9]\d{0,2}(\.\d{3})?")
_SERIAL_DAYS = (32_874, 54_789)  # The years 1990 to 2050.
_UNIX_SECONDS = (1e8, 1e10)  # The years 1973 to 2286.
_MIN_CALENDAR_MAGNITUDE, _MAX_MAGNITUDE_CHANGE = 7, 1.5
"""Base-10 logarithms. YYYYMMDD is 7.3, Unix seconds are 9.2, and milliseconds 12.2."""
_UNIT = r"%|[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_BRACKETS = "[](){} \t\r\n"


def read_numbers(table: Table, name: str) -> Array:
    """Read one number per row, in the narrowest exact dtype.

    A missing value is NaN, true is 1, `45%` is 0.45, and a date is Unix time in seconds.
    """
    column, unit = read_normalized_column(table, name), ""
    if is_vector(column):
        return read_vectors(table, name, 1)[:, 0]
    if is_text(column):
        origin = table.column_files.get(name, table)
        if origin is not table:
            origin = replace(origin, binding=table.binding, scope=table.scope)
        values, unit = _parse_numbers(origin, name, column)
        values = _narrow_dtype(values)
    elif is_date_column(column):
        values, unit = convert_to_unix_seconds(column), "date"
    else:
        values = _convert_numbers(table, name, column)
    if table.binding:
        _check_unit(table, name, values, unit)
    return values


def compute_numeric_fraction(table: Table, name: str) -> float:
    """Return the fraction of a column's non-missing cells that are numbers."""
    column = read_normalized_column(table, name)
    if not is_text(column):
        return float(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))
    text = _strip_units(_normalize_signs(replace_markers_with_null(column).drop_null()))
    matches = (pc.match_substring_regex(text, _NUMBER.format(*style)) for style in (",.", ".,"))
    return float(pc.mean(pc.or_(*matches)).as_py() or 0)


def _check_unit(table: Table, name: str, values: Array, unit: str) -> None:
    """Reject a column whose `unit` (a date, `%` or a currency) differs from that in training."""
    if not values.size or np.isnan(minimum := np.fmin.reduce(values)):
        return
    if not unit and _UNIX_SECONDS[0] < float(minimum) < _UNIX_SECONDS[1]:
        unit = "unix time"
    stored = table.resolve_decision(f"unit of {normalize_name(name)}", lambda: unit)
    units = {unit, stored}
    if "date" in units:
        is_compatible = units <= {"date", "unix time"}
    else:
        # A currency symbol is optional, whereas 45 could mean either 45% or 4500%.
        is_compatible = len(units - {"", "unix time"}) < 2 and (
            "%" not in units or unit == stored or not np.nan_to_num(values).any()
        )
    if not is_compatible:
        row = int(np.isnan(values).argmin())
        descriptions = {"date": "dates", "": "plain numbers", "unix time": "plain numbers"}
        actual, expected = (descriptions.get(key, f"values in `{key}`") for key in (unit, stored))
        raise table.make_cell_error(
            row,
            name,
            f"the column has {actual}, such as `{table[name][row]}`, "
            f"but had {expected} in training",
            "write dates as 2024-01-31" if stored == "date" else "use the training format",
        )


def _convert_numbers(table: Table, name: str, column: pa.ChunkedArray) -> Array:
    try:
        exact = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        return _narrow_dtype(np.asarray(column if exact else column.cast(pa.float64())))
    except pa.ArrowException:
        raise DataError(f"{table.file}, column `{name}`: {column.type} is not a number") from None


def read_times(table: Table, name: str) -> NDArray[np.float64]:
    times = read_numbers(table, name).astype(np.float64)
    if not np.isfinite(times).all():
        raise table.make_cell_error(int(np.isfinite(times).argmin()), name, "the time is missing")
    _check_magnitude(table, name, times)
    if table.binding and is_date_column(table[name][:1]) and (lag := compute_utc_lag(table[name])):
        table.binding.resolve_decision("source", "utc lag", lambda: lag)
    if len(times) and times.min() > _SERIAL_DAYS[0] and times.max() < _SERIAL_DAYS[1]:
        table.notes.append(
            f"{table.format_location(0, name)}: {times[0]:g} is read as a number, "
            "not as a spreadsheet date"
        )
    return times


def _check_magnitude(table: Table, name: str, times: NDArray[np.float64]) -> None:
    """Reject calendar times in another unit than in training, such as milliseconds."""
    if not len(times):
        return
    magnitude = round(float(np.log10(max(times.max(), 1))), 1)
    stored = table.resolve_decision(f"magnitude of {normalize_name(name)}", lambda: magnitude)
    if stored > _MIN_CALENDAR_MAGNITUDE and abs(magnitude - stored) > _MAX_MAGNITUDE_CHANGE:
        raise table.make_cell_error(
            row := int(times.argmax()),
            name,
            f"`{table[name][row]}` appears to be in a different unit from the training times "
            f"(about {10**stored:.0e})",
            "convert the times to the training unit",
        )


def parse_time(text: str) -> float:
    """Parse a date or a number to the unit of `Rows.time`."""
    table = Table.from_columns("the split", {"time": [text]}, locate=lambda _: "its bound")
    return float(read_times(table, "time")[0])


def read_vectors(table: Table, name: str, width: int | None = None) -> Array:
    """Read `[rows, width]` vectors from lists or from text such as `[1, 2]` or `1 2`.

    An empty cell becomes NaN. If `width` is None, it is inferred from the first vector.
    """
    column = read_normalized_column(table, name)
    if is_text(column):
        stripped = pc.utf8_trim(pc.replace_substring_regex(column, r"[\[\]]", " "), _BRACKETS)
        column = pc.split_pattern_regex(stripped, r"\s*[,;|]\s*|\s+")
    if not is_vector(column):
        column = pa.chunked_array([pa.FixedSizeListArray.from_arrays(column.combine_chunks(), 1)])
    valid_rows = np.flatnonzero(np.asarray(column.is_valid()))
    lengths, values = np.asarray(pc.list_value_length(column).drop_null()), pc.list_flatten(column)
    while is_vector(values):
        inner = np.append(0, np.asarray(pc.list_value_length(values).fill_null(0)).cumsum())
        lengths, values = np.diff(inner[lengths.cumsum()], prepend=0), pc.list_flatten(values)
    width = width or (int(lengths[0]) if len(lengths) else 1)
    if (lengths != width).any():
        ragged_row = int((lengths != width).argmax())
        actual = f"{lengths[ragged_row]} value{'s' * (int(lengths[ragged_row]) != 1)}"
        raise table.make_cell_error(
            valid_rows[ragged_row], name, f"the cell has {actual}, expected {width}"
        )
    origin = table.column_files.get(name, table)
    flat = Table.from_columns(
        origin.file,
        {name: values},
        locate=lambda cell: origin.locate(valid_rows[cell // width]),
        binding=table.binding,
        scope=table.scope,
    )
    vectors = read_numbers(flat, name).reshape(len(valid_rows), width)
    if len(valid_rows) == table.count:
        return vectors
    padded_vectors = np.full((table.count, width), np.nan, np.result_type(vectors, np.float32))
    padded_vectors[valid_rows] = vectors
    return padded_vectors


def _narrow_dtype(values: Array) -> Array:
    """Downcast to uint8 if lossless, which keeps bag-of-words features small."""
    if values.itemsize > 1 and values.size and values.min() >= 0 and values.max() < 256:
        uint8_values = values.astype(np.uint8)
        if (uint8_values == values).all():
            return uint8_values
    return values


def _parse_numbers(table: Table, name: str, text: pa.ChunkedArray) -> tuple[Array, str]:
    """Return the values and their unit: `date`, `%`, a currency, or the empty string."""
    # A failed cast is about 100 times slower than a successful one, so check a sample first.
    if is_all_true(pc.match_substring_regex(text[:64], r"^-?\d+$")):
        with suppress(pa.ArrowInvalid):
            return np.asarray(text.cast(pa.int64())), ""
    is_plausible = is_all_true(pc.match_substring_regex(text[:64], r"^[-+]?[\d.]+([eE][-+]?\d+)?$"))
    is_plausible = is_plausible and not _has_dot_thousands_separator(text)
    if is_plausible and not table.decimal_comma and _get_decimal_mark(table, name) != ",":
        with suppress(pa.ArrowInvalid):
            values = np.asarray(text.cast(pa.float64()))
            _store_decimal_mark(table, name, ".")
            return values, ""
    text = replace_markers_with_null(text)
    lower = pc.utf8_lower(text)
    if is_all_true(pc.is_in(lower, pa.array([*_TRUE, *_FALSE, None]))):
        return np.where(np.asarray(text.is_null()), np.nan, pc.is_in(lower, pa.array(_TRUE))), ""
    if is_date_column(text):
        return parse_dates(table, name, text), "date"
    text = _normalize_signs(text)
    units = pc.struct_field(pc.extract_regex(text, f"(?P<unit>{_UNIT})"), "unit")
    distinct_units = pc.unique(units).drop_null().to_pylist()
    values = _parse_localized_numbers(
        table,
        name,
        _strip_units(text) if distinct_units else text,
        bool(set(distinct_units) - {"%"}),
    )
    if not distinct_units:
        return values, ""
    unit = distinct_units[0]
    # A value without a symbol has the column's currency, but is not necessarily a percentage.
    unit_mismatch_mask = np.asarray(pc.not_equal(units, unit).fill_null(unit == "%")) & (
        np.abs(values) > 0
    )
    if unit_mismatch_mask.any():
        row = int(unit_mismatch_mask.argmax())
        message = f"`{text[row]}` is not in `{unit}`, as other cells are"
        raise table.make_cell_error(row, name, message, "use one unit in the whole column")
    return (values / 100 if unit == "%" else values), unit


def _normalize_signs(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite the Unicode minus sign, `($12.00)` and `12.00-` with a leading hyphen."""
    text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
    return pc.replace_substring_regex(text, r"^\((.*\d.*)\)$|^(.*\d)-$", r"-\1\2")


def _strip_units(text: pa.ChunkedArray) -> pa.ChunkedArray:
    pattern = rf"^([-+]?)(?:(?:{_UNIT}) ?([-+\d.,].*)|(.*\d) ?(?:{_UNIT}))$"
    return pc.replace_substring_regex(text, pattern, r"\1\2\3")


def _get_decimal_mark(table: Table, name: str) -> str | None:
    """Return the column's decimal mark in training, if the file has the same dialect."""
    stored = table.get_decision(f"decimal mark of {normalize_name(name)}")
    return stored["mark"] if stored and stored["decimal_comma"] == table.decimal_comma else None


def _store_decimal_mark(table: Table, name: str, mark: str) -> None:
    decision = {"mark": mark, "decimal_comma": table.decimal_comma}
    table.resolve_decision(f"decimal mark of {normalize_name(name)}", lambda: decision)


def _has_dot_thousands_separator(text: pa.ChunkedArray) -> bool:
    """Whether the first cells of `text` use `.` as a thousands separator, as in `12.500`, `999`."""
    if not len(text) or not _DOTTED_INTEGER.fullmatch(text[0].as_py() or "0"):
        return False
    cells = [cell for cell in text[:64].to_pylist() if cell]
    return (
        all(map(_DOTTED_INTEGER.fullmatch, cells))
        and any("." in cell and cell.endswith("0") for cell in cells)
        and any("." not in cell and cell != "0" for cell in cells)
    )


def _make_ambiguous_dot_error(table: Table, name: str, text: pa.ChunkedArray) -> DataError:
    row = find_first_true(pc.match_substring(text, "."))
    return table.make_cell_error(
        row,
        name,
        f"the dot in `{text[row]}` could mark decimals or thousands",
        "write all numbers as 1234.5, without a thousands separator or a currency",
    )


def _parse_localized_numbers(
    table: Table, name: str, text: pa.ChunkedArray, is_currency: bool
) -> Array:
    """Parse decimal commas and thousands separators. One format must match the whole column."""
    matches = {
        mark: pc.match_substring_regex(text, _NUMBER.format(thousands, mark))
        for thousands, mark in ((".", ","), (",", "."))[:: 1 if table.decimal_comma else -1]
    }
    marks = [mark for mark in matches if is_all_true(matches[mark])]
    if not marks:
        best = max(matches.values(), key=lambda flags: pc.sum(flags, min_count=0).as_py())
        row = find_first_true(pc.invert(best))
        help = None if pc.any(best).as_py() else "declare a categorical column as `class`"
        raise table.make_cell_error(row, name, f"`{text[row]}` is not a number", help)
    mark, commas = marks[0], pc.match_substring(text, ",")
    # A typed number such as 1.234 may share a spreadsheet column with the text `1,5`.
    if marks == [","] and not table.decimal_comma and _get_decimal_mark(table, name) != ",":
        has_grouping = pc.any(pc.match_substring_regex(text, r"\..*[.,]")).as_py()
        if not has_grouping and pc.any(pc.match_substring(text, ".")).as_py():
            raise _make_ambiguous_dot_error(table, name, text)
    if len(marks) == 1:
        _store_decimal_mark(table, name, mark)
    elif stored_mark := _get_decimal_mark(table, name):
        mark = stored_mark
    elif not table.decimal_comma and pc.any(commas).as_py():
        raise table.make_cell_error(
            find_first_true(commas),
            name,
            f"the comma in `{text[find_first_true(commas)]}` could mark decimals or thousands",
            "write numbers as 1234.5",
        )
    elif (
        not table.decimal_comma
        and pc.any(pc.match_substring(text, ".")).as_py()
        and (is_currency or _has_dot_thousands_separator(text))
    ):
        raise _make_ambiguous_dot_error(table, name, text)
    digits = pc.replace_substring_regex(text, f"[{',.'.replace(mark, '')} '+]", "")
    return np.asarray(pc.replace_substring(digits, mark, ".").cast(pa.float64()))
