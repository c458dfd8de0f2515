"""Reads the attributes declared in a spec from table columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.schema import Attribute
from gnnspec.data.cells import (
    MISSING,
    find_first_true,
    find_unlabeled_marker,
    is_text,
    is_vector,
    read_categories,
    read_normalized_column,
)
from gnnspec.data.dataset import Array, Categories, Column, DataError
from gnnspec.data.numbers import read_numbers, read_vectors
from gnnspec.data.table import Table, format_list, normalize_name
from gnnspec.runtime.binding import (
    Binding,
    ColumnConflictError,
    ColumnRequest,
    bind_attributes,
    normalize_category,
)

MAX_FLOAT64_WIDTH = 3
"""The maximum width of a vector stored as float64, which coordinates require."""
_NULL_MARKERS = (
    "NA",
    "N/A",
    "#N/A",
    "<NA>",
    "nan",
    "NaN",
    "NULL",
    "null",
    "?",
    "unlabeled",
    "unlabelled",
)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class AttributeRequest:
    attribute: Attribute
    is_target: bool
    allow_missing: bool
    """Whether missing values are allowed."""
    is_optional: bool = False
    """Whether a missing column is read as missing values, as for labels that `known` reads."""


def read_attributes(table: Table, requests: Sequence[AttributeRequest]) -> dict[str, Column]:
    bound_columns = _bind_columns(table, requests)
    for request in requests:
        if request.is_target:
            _warn_missing_labels(table, bound_columns[request.attribute.name], request.attribute)
    return {
        request.attribute.name: _read_attribute(
            table, bound_columns[request.attribute.name], request
        )
        for request in requests
    }


def check_numbers(table: Table, name: str, values: Array, request: AttributeRequest) -> Array:
    """Reject `values` that the attribute's type cannot represent. Rows are in `table` order."""
    attribute = request.attribute

    def reject_invalid_rows(invalid: Array, message: str, help: str | None = None) -> None:
        if table.generated_ids is not None:
            invalid = invalid & np.asarray(table.generated_ids.is_valid())[:, None]
        if invalid.any():
            row, element_index = divmod(int(invalid.argmax()), invalid.shape[1])
            raise table.make_cell_error(row, name, message.format(values[row, element_index]), help)

    if values.dtype.kind == "f":
        # NaN propagates through a sum, which avoids allocating a column-sized mask.
        if not request.allow_missing and np.isnan(values.sum(dtype=np.float64)):
            help_text = f"add a value, or use `standardize({attribute.tensor})` to impute the mean"
            reject_invalid_rows(np.isnan(values), "the value is missing", help_text)
        reject_invalid_rows(np.abs(values) > _FLOAT32_MAX, "{} is too large for float32")
        if attribute.kind == "int":
            reject_invalid_rows(
                values % 1 > 0, "{} is not an integer", "declare the attribute as `float`"
            )
    if attribute.kind == "bool":
        non_boolean = (values != 0) & (values != 1) & ~np.isnan(values)
        reject_invalid_rows(
            non_boolean,
            "{:g} is neither true nor false",
            "declare the attribute as `class` or `float`",
        )
    return values


def _bind_columns(table: Table, requests: Sequence[AttributeRequest]) -> dict[str, list[str]]:
    def list_fallback_columns(request: AttributeRequest) -> Sequence[str]:
        kind = "class" if request.attribute.kind == "class" else "number"
        fallbacks = table.fallback_columns.get("target" if request.is_target else kind)
        return fallbacks or table.fallback_columns.get(kind, ())

    column_requests = [
        ColumnRequest(item.attribute.name, item.attribute.columns, list_fallback_columns(item))
        for item in requests
    ]
    try:
        bound_columns = bind_attributes(
            table.binding or Binding(), table.scope, column_requests, table.match_columns
        )
    except ColumnConflictError as error:
        raise DataError(
            f"{table.file}: {error}\n"
            f"help: bind each with `from` to one of {format_list(table.names)}"
        ) from None
    for attribute in (request.attribute for request in requests if not request.is_optional):
        if not bound_columns[attribute.name]:
            stored = table.get_decision(f"attribute {attribute.name}")
            expected = stored["columns"] if stored else attribute.columns
            missing = next(name for name in expected if not table.find_column(name))
            help_text = (
                "use the column name from training"
                if stored
                else f'bind a column, as in `{attribute.name}: {attribute.kind} from "Its name"`'
            )
            raise table.make_missing_column_error(missing, f"for `{attribute.tensor}`", help_text)
    return bound_columns


def _read_attribute(table: Table, names: list[str], request: AttributeRequest) -> Column:
    attribute = request.attribute
    width = math.prod(attribute.shape)
    if not names:
        table.notes.append(
            f"{table.file}: there is no column for `{attribute.tensor}`, so `known` has no labels"
        )
        if attribute.kind == "class":
            return Categories(np.full(table.count, -1), ())
        return np.full((table.count, *attribute.shape), np.nan, np.float32)
    if attribute.kind == "text":
        return read_categories(table, names[0])
    if attribute.kind == "class" and len(names) == 1:
        column = _read_class_column(table, names[0])
        if not request.is_target:
            return column
        column = _mask_null_markers(table, names[0], column, attribute)
        return _mask_unlabeled_rows(table, names[0], column, attribute)
    if len(names) == 1 and width > 1:
        values = check_numbers(table, names[0], read_vectors(table, names[0], width), request)
    else:
        blocks = [
            check_numbers(table, name, _read_numeric_matrix(table, name), request) for name in names
        ]
        values = np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
        if values.shape[1] != width:
            raise DataError(
                f"{table.file}: `{attribute.tensor}` expects {width} value{'s' * (width > 1)} per "
                f"row, but there are {values.shape[1]} in {format_list(names, 4)}"
            )
    if width > MAX_FLOAT64_WIDTH and attribute.kind == "float" and values.itemsize > 4:
        values = values.astype(np.float32)
    return values.reshape(table.count, *attribute.shape)


def _warn_missing_labels(table: Table, names: list[str], attribute: Attribute) -> None:
    """Warn about the rows whose label is a missing-value marker such as `unknown`."""
    for name in names:
        if not is_text(table[name]):
            continue
        text = read_normalized_column(table, name)
        distinct = pc.unique(text).drop_null()
        markers = distinct.filter(pc.is_in(pc.utf8_lower(distinct), pa.array(MISSING))).to_pylist()
        if markers and attribute.kind == "class":
            classes = read_categories(table, name).names
            markers = [marker for marker in markers if marker not in classes]
        if markers:
            flags = pc.is_in(text, pa.array(markers))
            table.notes.append(
                f"{table.format_location(find_first_true(flags), name)}: a row with "
                f"{format_list(markers)} has no label ({pc.sum(flags)} in total)"
            )


def _mask_unlabeled_rows(
    table: Table, name: str, column: Categories, attribute: Attribute
) -> Categories:
    """Encode a label such as -1 as missing, unless `attribute.classes` includes it."""

    def infer_marker() -> str | None:
        marker, class_count = find_unlabeled_marker(column.names), len(column.names)
        if marker and attribute.classes is None:
            raise table.make_cell_error(
                int(np.argmax(column.codes == column.names.index(marker))),
                name,
                f"the label {marker} could be a class or mark an unlabeled row",
                f"declare `{attribute.name}: class[{class_count - 1}]` if it means unlabeled, "
                f"or `class[{class_count}]` if it is a class",
            )
        return None if attribute.classes == class_count else marker

    marker = table.resolve_decision(f"unlabeled marker of {attribute.name}", infer_marker)
    return _drop_category(column, marker)


def _mask_null_markers(
    table: Table, name: str, column: Categories, attribute: Attribute
) -> Categories:
    """Read the text labels `NA` and `NULL` as missing, unless `attribute.classes` includes them."""

    def infer_markers() -> list[str]:
        markers = [category for category in column.names if category in _NULL_MARKERS]
        classes = [category for category in column.names if category not in markers]
        if len(classes) < 2 or attribute.classes == len(column.names):
            return []
        # In a column of two-letter codes, `NA` is a valid category (Namibia, North America).
        are_codes = all(len(category) == 2 and category.isupper() for category in classes)
        return [marker for marker in markers if marker != "NA" or not are_codes]

    for marker in table.resolve_decision(f"null words of {attribute.name}", infer_markers):
        if marker in column.names:
            rows = np.flatnonzero(column.codes == column.names.index(marker))
            table.notes.append(
                f"{table.format_location(rows[0], name)}: a row with `{marker}` has no label "
                f"({len(rows)} in total); if it is a class, declare `class[{len(column.names)}]`"
            )
            column = _drop_category(column, marker)
    return column


def _drop_category(column: Categories, category: str | None) -> Categories:
    if category not in column.names:
        return column
    code = column.names.index(category)
    codes = np.where(column.codes == code, -1, column.codes - (column.codes > code))
    return Categories(codes, tuple(other for other in column.names if other != category))


def _read_numeric_matrix(table: Table, name: str) -> Array:
    if is_vector(table[name]):
        return read_vectors(table, name)
    return read_numbers(table, name)[:, None]


def _read_class_column(table: Table, name: str) -> Categories:
    if is_vector(table[name]):
        vectors = read_vectors(table, name)
        if vectors.shape[1] != 1:
            invalid = ((vectors == 1).sum(axis=1) != 1) | ((vectors != 0).sum(axis=1) != 1)
            if invalid.any():
                message = (
                    "a `class` requires one value per row, or a one-hot vector"
                    f", got {vectors.shape[1]} values that are not one-hot"
                )
                raise table.make_cell_error(int(invalid.argmax()), name, message)
        codes = vectors.argmax(axis=1) if vectors.shape[1] > 1 else vectors[:, 0]
        return read_categories(Table.from_columns(table.file, {name: codes}), name)
    column = read_categories(table, name)
    seen: dict[str, str] = {}
    for category in column.names:
        other = seen.setdefault(normalize_category(category), category)
        if other != category and normalize_name(category):
            row = int(np.argmax(column.codes == column.names.index(category)))
            table.notes.append(
                f"{table.format_location(row, name)}: `{category}` and `{other}` are two classes"
            )
            break
    return column
