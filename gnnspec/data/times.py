"""Parses common date formats to Unix time in seconds. The default time zone is UTC."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnspec.data.cells import (
    find_first_true,
    is_all_true,
    is_text,
    read_normalized_column,
    replace_markers_with_null,
)
from gnnspec.data.table import Table, normalize_name

_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d|\d{4}[-/]\d\d|\d{4}-W\d\d-\d"
    r"|\d{1,2}\.?[ -](de )?[^\W\d_]{3,10}\.?,?[ -](de )?\d{2,4}"
    r"|[^\W\d_]{3,9}\.? (\d{1,2},? )?\d{4})($|[ T])"
)
_PLAIN_NUMBER = re.compile(r"-?\d*\.?\d+")
_SHORT_DATE = r"^\d\d[-/]\d\d[-/]\d\d($|[ T])"
_MAX_SHORT_YEAR_SECONDS = 2_208_988_800  # The year 2040.
_WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? "
_REWRITES = (
    (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3T\4:\5:\6"),  # Basic ISO 8601
    (rf"^{_WEEKDAY}(\w{{3}}) +(\d\d?) (.+) (\d{{4}})$", r"\2 \1 \4 \3"),  # ctime
    (rf"^{_WEEKDAY}(.*\d{{4}})", r"\1"),  # RFC 2822
    (r"^(\d\d?)/([A-Za-z]{3})/(\d{4}):", r"\1 \2 \3 "),  # Common Log Format
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일] ?", r"\1-\2-\3 "),  # CJK
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월]$", r"\1-\2-01"),
    (r"(\d) $", r"\1"),
    (r"^(\d{4})-?W(\d\d)$", r"\1-W\2-1"),  # An ISO week starts on Monday
    (r"(:\d\d) (?:GMT|UTC)$", r"\1"),
    *((rf"^(\d{{4}})[- ]?Q{n + 1}$", rf"\1-{3 * n + 1:02}") for n in range(4)),
    *((rf"^Q{n + 1}[- ](\d{{4}})$", rf"\1-{3 * n + 1:02}") for n in range(4)),
)
"""Regex substitutions that convert other notations to those of `_DATE`."""

_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_YEARS = ("%y", "%Y")
_UNAMBIGUOUS_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%G-W%V-%u"),
    *(f"%d{gap}{month}{gap}{year}" for gap in " -" for month in ("%b", "%B") for year in _YEARS),
    *(f"{month} %d{gap} %Y" for month in ("%b", "%B") for gap in (",", "")),
    *("%Y-%m", "%Y/%m", "%b %Y", "%B %Y"),
]
_DAY_FIRST = [f"%d{gap}%m{gap}{year}" for gap in "/.-" for year in _YEARS]
_MONTH_FIRST = [f"%m{gap}%d{gap}{year}" for gap in "/-" for year in _YEARS]

_QUERY = r"""
SELECT epoch(coalesce(
    CASE WHEN regexp_matches(cell, ' [-+]\d{4}$')
        THEN try_strptime(cell, '%d %b %Y %H:%M:%S %z') END,
    CASE WHEN regexp_matches(cell, '^\d{4}-') THEN try_cast(cell AS TIMESTAMPTZ) END,
    CASE WHEN regexp_matches(cell, '^\d{4}|\pL{3}') THEN try_strptime(cell, $plain) END,
    CASE WHEN regexp_matches(cell, '^\d\d?\D') THEN try_strptime(cell, $ordered) END
)) FROM cells
"""


def is_date_column(column: pa.ChunkedArray) -> bool:
    """Whether `column` contains dates, based on its type or its first non-null value."""
    if is_text(column):
        cells = column.drop_null()[:1].to_pylist()
        return any(map(_is_date_text, cells))
    return bool(pa.types.is_date(column.type) or pa.types.is_timestamp(column.type))


def has_dates(table: Table, name: str) -> bool:
    """Like `is_date_column`, but skips missing-value markers."""
    return is_date_column(replace_markers_with_null(read_normalized_column(table, name)))


def _is_date_text(cell: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(cell):
        return False
    for pattern, replacement in _REWRITES:
        cell = re.sub(pattern, replacement, cell)
    return _DATE.match(cell) is not None


def convert_to_unix_seconds(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Convert a date or timestamp column to Unix time in seconds."""
    micros = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
    return np.asarray(pc.divide(micros.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6))


def compute_utc_lag(column: pa.ChunkedArray) -> float:
    """Return the maximum offset, in seconds, of the time zones in `column` west of UTC."""
    if getattr(column.type, "tz", None):
        lags = convert_to_unix_seconds(column) - convert_to_unix_seconds(pc.local_timestamp(column))
        return float(np.fmax.reduce(lags, initial=0))
    if not is_text(column):
        return 0
    matches = pc.extract_regex(column, r":[\d.]+ ?-(?P<offset>\d\d(?::?\d\d)?)$").drop_null()
    offsets = pc.unique(pc.struct_field(matches, "offset")).to_pylist()
    return max((3600 * int(x[:2]) + 60 * int(x[2:].lstrip(":") or 0) for x in offsets), default=0)


def parse_dates(table: Table, name: str, text: pa.ChunkedArray) -> NDArray[np.float64]:
    """Parse dates. An ambiguous day and month are read in the order that training stored."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return convert_to_unix_seconds(text.cast(pa.timestamp("us", zone)))
    distinct = pc.unique(text).drop_null()
    normalized = distinct
    for pattern, replacement in _REWRITES:
        normalized = pc.replace_substring_regex(normalized, pattern, replacement)
    candidates = {
        order: _parse_date_cells(normalized, formats)
        for order, formats in (("day", _DAY_FIRST), ("month", _MONTH_FIRST))
    }
    key = f"date order of {normalize_name(name)}"
    stored_order = table.get_decision(key)
    order, other_order = sorted(
        candidates, key=lambda order: (np.isnan(candidates[order]).sum(), order != stored_order)
    )
    best, other = candidates[order], candidates[other_order]
    unparsed = np.isnan(best)
    if np.isnan(other).any() and not unparsed.any():
        table.resolve_decision(key, lambda: order)
    invalid = unparsed if stored_order or np.isnan(other).any() else best != other
    if invalid.any():
        cell = distinct[int(invalid.argmax())]
        message = "is not a date" if unparsed.any() else "could be day-first or month-first"
        raise table.make_cell_error(
            find_first_true(pc.equal(text, cell)),
            name,
            f"`{cell}` {message}",
            "write dates as 2024-01-31",
        )
    _check_two_digit_years(table, name, text, normalized, distinct, best, stored_order is not None)
    return np.asarray(pa.array(best).take(pc.index_in(text, distinct)))


def _check_two_digit_years(
    table: Table,
    name: str,
    text: pa.ChunkedArray,
    normalized: pa.Array,
    distinct: pa.Array,
    times: NDArray[np.float64],
    is_order_stored: bool,
) -> None:
    """Reject the two-digit years whose position or century is ambiguous."""

    def raise_error(mask: NDArray[np.bool_], message: str) -> None:
        cell = distinct[int(mask.argmax())]
        row = find_first_true(pc.equal(text, cell))
        raise table.make_cell_error(row, name, f"`{cell}` {message}", "write dates as 2024-01-31")

    is_short = ~np.asarray(pc.match_substring_regex(normalized, r"(^|[-/. ])\d{4}"))
    if not is_order_stored and is_all_true(pc.match_substring_regex(normalized, _SHORT_DATE)):
        # If days are parsed as years, one month of dates spans 30 years, so compare the ranges.
        year_first = _parse_date_cells(normalized, ["%y-%m-%d", "%y/%m/%d"])
        if np.ptp(year_first) < np.ptp(times):
            raise_error(year_first != times, "could start or end with its year")
    if (is_distant := is_short & (times >= _MAX_SHORT_YEAR_SECONDS)).any():
        raise_error(is_distant, "could be in the 1900s or the 2000s")


def _parse_date_cells(cells: pa.Array, date_formats: list[str]) -> NDArray[np.float64]:
    import duckdb

    formats = {"plain": _UNAMBIGUOUS_FORMATS, "ordered": date_formats}
    datetime_formats = {
        key: [
            date_format + time_format
            for date_format in format_group
            for time_format in _TIME_FORMATS
        ]
        for key, format_group in formats.items()
    }
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register("cells", pa.table({"cell": cells}))
        parsed = next(iter(connection.execute(_QUERY, datetime_formats).fetchnumpy().values()))
    return np.asarray(np.ma.filled(parsed, np.nan), np.float64)
