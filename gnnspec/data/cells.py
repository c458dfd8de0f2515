"""Parses table columns as text, ids, categories or split names."""

import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnspec.data.dataset import SPLITS, Categories, DataError
from gnnspec.data.table import Table, normalize_name

_SQL_NULL = "\\n"
SQL_NULL_MARKERS = (_SQL_NULL, "null")
_MISSING_CLASSES = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?", _SQL_NULL)
"""Lowercase missing-value markers among integer classes. In text, `NA` can be a valid category."""
MISSING = (
    *_MISSING_CLASSES,
    *("none", "-", "--", ".", "unknown", "missing", "#div/0!", "#value!", "#num!", "#null!"),
)
"""Lowercase missing-value markers among numbers."""

_SPLIT_NAMES = dict.fromkeys((*MISSING, "unlabeled", "unlabelled", "unused"), -1) | {
    name: code
    for code, names in enumerate(
        [
            ("train", "training", "tr", "trn"),
            ("val", "valid", "validation", "dev", "development", "va", "vl"),
            ("test", "testing", "holdout", "heldout", "held-out", "hold-out", "te", "tst"),
        ]
    )
    for name in names
}
_MAX_MEMOIZED_ROWS = 4096
"""The maximum row count for memoization; up to this size, Arrow call overhead dominates."""
_HEAD_ROWS = 64
_ID_LIST = r"^\[[\d, ]*\]$|^\d+(; ?\d+)+$"
_SPLIT_TOKENS = (
    r"(?<![a-z])train(ing)?(set)?(?![a-z])",
    r"(?<![a-z])(valid|(val|dev)(set)?(?![a-z]))",
    r"(?<![a-z])(test(ing)?(set)?|h[eo]ld.?out)(?![a-z])",
)
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")


def is_text(column: pa.ChunkedArray) -> bool:
    dtype = column.type
    return bool(
        pa.types.is_string(dtype)
        or pa.types.is_large_string(dtype)
        or pa.types.is_string_view(dtype)
    )


def is_vector(column: pa.ChunkedArray) -> bool:
    dtype = column.type
    return bool(
        pa.types.is_list(dtype)
        or pa.types.is_large_list(dtype)
        or pa.types.is_fixed_size_list(dtype)
    )


def is_all_true(flags: pa.ChunkedArray) -> bool:
    """Whether all non-null `flags` are true."""
    return bool(pc.all(flags, min_count=0).as_py())


def find_first_true(flags: pa.ChunkedArray) -> int:
    return int(pc.index(flags, True).as_py())


def replace_with_null(column: pa.ChunkedArray, flags: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(flags, None, column) if pc.any(flags).as_py() else column


def replace_markers_with_null(
    column: pa.ChunkedArray, markers: Sequence[str] = MISSING
) -> pa.ChunkedArray:
    """Replace the cells whose lowercase text is one of `markers`."""
    if not is_text(column):
        return column
    return replace_with_null(column, pc.is_in(pc.utf8_lower(column), pa.array(markers)))


def read_normalized_column(table: Table, name: str) -> pa.ChunkedArray:
    """Return the column with text trimmed and NFC-normalized, and empty cells as null."""
    if table.count > _MAX_MEMOIZED_ROWS or len(table.list_time_components(name)) > 1:
        return _normalize_column(table[name])
    key = table.load, table.get_column_index(name)
    if key not in table.normalized_columns:
        table.normalized_columns[key] = _normalize_column(table[name])
    return table.normalized_columns[key]


def _normalize_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_floating(column.type):
        return replace_with_null(column, pc.is_nan(column))
    if not is_text(column) and not pa.types.is_null(column.type):
        return column
    column = column.cast(pa.string())
    if is_all_true(pc.ascii_is_decimal(column)):
        return column
    if not is_all_true(pc.string_is_ascii(column)):
        column = pc.replace_substring(pc.utf8_normalize(column, "NFC"), "\xa0", " ")
    # A CSV parser keeps the quotes of a cell that follows a space, as in `"a", "b"`.
    if pc.any(pc.starts_with(column, ' "')).as_py():
        column = pc.replace_substring_regex(column, r'^ "([^"]*)"\s*$', r"\1")
    column = pc.utf8_trim_whitespace(column)
    # Exports for spreadsheets write `="007"` to keep leading zeros.
    if pc.any(pc.starts_with(column, '="')).as_py():
        column = pc.replace_substring_regex(column, r'^="([^"]*)"$', r"\1")
    return replace_with_null(column, pc.equal(column, ""))


def cast_to_text(table: Table, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise DataError(
            f"{table.file}, column `{name}`: expected a string or number, got {column.type}"
        ) from None


def read_ids(table: Table, name: str) -> pa.Array:
    """Read ids as int64 if the conversion is lossless, otherwise as text: `007` is not `7`."""
    column = read_normalized_column(table, name)
    if column.null_count:
        raise table.make_cell_error(find_first_true(column.is_null()), name, "the id is empty")
    try:
        integers = column.cast(pa.int64())
        if not is_text(column) or _is_canonical_integer_text(column, integers):
            return integers.combine_chunks()
    except pa.ArrowException:
        if is_text(column) and _has_float_formatted_integers(table, name, column):
            integers = pc.replace_substring_regex(column, r"\.0+$", "").cast(pa.int64())
            return integers.combine_chunks()
    return cast_to_text(table, name, column).combine_chunks()


def _has_float_formatted_integers(table: Table, name: str, text: pa.ChunkedArray) -> bool:
    """Whether `text` mixes `2` and `2.0`. Rejects `NA`, `1.23457E+17` and `2;3` among integers."""
    if not pc.any(
        pc.match_substring_regex(text[:_HEAD_ROWS], r"^\d+(\.\d+(E\+\d+)?)?$|" + _ID_LIST)
    ).as_py():
        return False
    others = text.filter(pc.invert(pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,17})$")))
    if not len(others):
        return False
    distinct = pc.unique(others)
    is_missing = pc.is_in(pc.utf8_lower(distinct), pa.array(MISSING))
    is_rounded = pc.match_substring_regex(distinct, r"^\d(\.\d{1,5})?E\+[1-9]\d$")
    is_list = pc.match_substring_regex(distinct, _ID_LIST)
    is_float = pc.match_substring_regex(distinct, r"^(0|-?[1-9]\d{0,17})\.0+$")
    if not is_all_true(reduce(pc.or_, (is_missing, is_rounded, is_list, is_float))):
        return False
    for flags, message, help_text in (
        (is_missing, "marks a missing id", "delete the row, or add its id"),
        (is_rounded, "was rounded by a spreadsheet", "export the ids as text"),
        (is_list, "is a list of ids", "write one row for each"),
    ):
        if pc.any(flags).as_py():
            cell = distinct[find_first_true(flags)]
            row = find_first_true(pc.equal(text, cell))
            raise table.make_cell_error(row, name, f"`{cell}` {message}", help_text)
    return len(others) < len(text)


def _is_canonical_integer_text(text: pa.ChunkedArray, integers: pa.ChunkedArray) -> bool:
    """Whether `integers` round-trip to `text`. Only a leading `0`, `-` or `+` can differ."""
    candidates = pc.less(text, "1")
    return is_all_true(
        pc.equal(integers.filter(candidates).cast(pa.string()), text.filter(candidates))
    )


def read_categories(table: Table, name: str) -> Categories:
    text = cast_to_text(table, name, read_normalized_column(table, name))
    distinct = pc.unique(text).drop_null()
    # With missing values, pandas writes an integer column as 1.0, 2.0, and R writes NA.
    normalized = pc.replace_substring_regex(distinct, r"^(-?\d+)[.,]0+$", r"\1").to_pylist()
    names = {category for category in normalized if category.lower() not in _MISSING_CLASSES}
    are_integers = all(map(_INTEGER.fullmatch, names))
    if not table.resolve_decision(
        f"integer classes in {normalize_name(name)}", lambda: are_integers and bool(names)
    ):
        ordered = sorted({category for category in normalized if category.lower() != _SQL_NULL})
    elif are_integers:
        ordered = sorted(names, key=lambda category: (int(category), category))
    else:
        ordered = sorted(names)
    code_by_name = {category: code for code, category in enumerate(ordered)}
    codes = np.array([*(code_by_name.get(category, -1) for category in normalized), -1], np.int64)
    positions = pc.index_in(text, distinct).fill_null(-1)
    return Categories(codes[np.asarray(positions)], tuple(ordered))


def find_unlabeled_marker(names: Sequence[str]) -> str | None:
    """Return the only negative integer among three or more integer classes, such as -1 or -100."""
    if len(names) < 3 or not all(map(_INTEGER.fullmatch, names)):
        return None
    negatives = [name for name in names if int(name) < 0]
    return negatives[0] if len(negatives) == 1 else None


def _get_split_code(name: str) -> int | None:
    """Return the split code of `name`, which may be a variant such as `Training set`."""
    if name.lower() in _SPLIT_NAMES:
        return _SPLIT_NAMES[name.lower()]
    codes = [code for code, pattern in enumerate(_SPLIT_TOKENS) if re.search(pattern, name.lower())]
    return codes[0] if len(codes) == 1 else None


def read_split(table: Table, name: str) -> NDArray[np.int8]:
    column = read_categories(table, name)
    codes = list(map(_get_split_code, column.names))
    for code, category in enumerate(column.names):
        if codes[code] is None:
            raise table.make_cell_error(
                int(np.argmax(column.codes == code)),
                name,
                f"`{category}` is not a split",
                f"use {', '.join(f'`{split}`' for split in SPLITS)}, or an empty cell",
            )
    return np.array([*codes, -1], np.int8)[column.codes]
