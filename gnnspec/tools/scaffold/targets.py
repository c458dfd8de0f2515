"""Infers the type of a target column."""

import re

import numpy as np

from gnnspec.data.cells import find_unlabeled_marker, is_vector, read_categories
from gnnspec.data.dataset import Array, Categories, DataError, Indices
from gnnspec.data.numbers import compute_numeric_fraction, read_numbers
from gnnspec.data.table import Table, format_list, normalize_name
from gnnspec.tools.scaffold.columns import (
    CLASS_NAME_PATTERN,
    LOW_CARDINALITY_LIMIT,
    MAJORITY_FRACTION,
    MAX_ORDINAL_CLASSES,
    QUANTITY_NAME_PATTERN,
    InferredAttribute,
    InferredColumns,
    is_binary,
    is_identifier_column,
    is_integral,
)

_SENTINELS = (-99, -999, -9999, -99999)
TYPE_SUFFIX_PATTERN = re.compile(r"(.+?)\s*:\s*(class(?:\[\d+\])?|float|bool)")
"""Matches a `--predict` argument that states its type, such as `stars:float`."""


def declare_target(columns: InferredColumns, name: str, type_name: str) -> InferredAttribute:
    """Create a target of the type that the user stated."""
    if not type_name.startswith("class"):
        columns[name] = read_numbers(columns.table, name)[:, None]
    elif not is_vector(columns.table[name]):
        columns[name] = read_categories(columns.table, name)
    return InferredAttribute(name, type_name, (name,), has_explicit_type=True)


def check_target(columns: InferredColumns, name: str) -> None:
    """Reject a column that cannot be predicted."""
    table, values = columns.table, columns[name]
    if isinstance(values, Categories):
        distinct_count = len(values.names)
        if (values.codes >= 0).sum() > LOW_CARDINALITY_LIMIT and is_identifier_column(table, name):
            raise DataError(
                f"{table.file}, column `{name}`: nearly all values are unique, so they are "
                "identifiers, not classes\nhelp: pass another column to --predict"
            )
        if compute_numeric_fraction(table, name) > MAJORITY_FRACTION:
            try:
                read_numbers(table, name)
            except DataError as error:
                message = str(error).partition("\n")[0]
                raise DataError(
                    f"{message}\nhelp: correct or empty the cell, or pass "
                    f"`--predict '{name}:class'` if the values are classes"
                ) from None
    else:
        distinct_count = len(np.unique(values[~np.isnan(values)]))
    if distinct_count < 2:
        contents = "only one value" if distinct_count else "no values"
        raise DataError(f"{table.file}, column `{name}`: cannot predict a column with {contents}")


def infer_target(columns: InferredColumns, name: str, rows: Indices | None) -> InferredAttribute:
    """Infer the type of column `name` from the values in `rows`, by default all."""
    column = columns[name]
    if isinstance(column, Categories):
        return InferredAttribute(name, "class", (name,))
    values, width = column if rows is None else column[rows], column.shape[1]
    if width == 1:
        type_name = _infer_scalar_type(columns.table, name, values[~np.isnan(values)])
    elif not is_binary(values[~np.isnan(values)]):
        type_name = f"float[{width}]"
    else:
        type_name = "class" if (values.sum(axis=1) == 1).all() else f"bool[{width}]"
    return InferredAttribute(name, type_name, (name,), width=1 if type_name == "class" else width)


def merge_binary_targets(
    columns: InferredColumns, targets: list[InferredAttribute], rows: Indices
) -> list[InferredAttribute]:
    """Combine two or more targets that are binary in `rows` into one multilabel target."""

    def is_binary_target(target: InferredAttribute) -> bool:
        values = columns[target.columns[0]]
        if target.type not in ("class", "bool") or isinstance(values, Categories):
            return False
        return values.shape[1] == 1 and is_binary(values[rows][~np.isnan(values[rows])])

    binary_targets = list(filter(is_binary_target, targets))
    if len(binary_targets) < 2:
        return targets
    names = tuple(target.columns[0] for target in binary_targets)
    return [
        InferredAttribute("labels", f"bool[{len(names)}]", names, width=len(names)),
        *(target for target in targets if target not in binary_targets),
    ]


def _infer_scalar_type(table: Table, name: str, values: Array) -> str:
    distinct = np.unique(values)
    if not _is_class_target(normalize_name(name), distinct, len(values)):
        is_marker = values < 0
        is_majority = 2 * is_marker.sum() > len(values) and (distinct[1:] >= 0).all()
        is_sentinel = distinct[0] in _SENTINELS and (distinct[1:] > distinct[0] / 2).all()
        if len(distinct) > 2 and (is_majority or is_sentinel):
            raise DataError(
                f"{table.file}, column `{name}`: {'most' if is_majority else 'some'} values are "
                f"{distinct[0]:g}, which could mark an unlabeled row\n"
                f"help: empty those cells, or pass `--predict '{name}:float'`"
            )
        return "float"
    if is_vector(table[name]):
        return "class"
    classes = read_categories(table, name)
    is_missing_number = np.isnan(read_numbers(table, name)) & (classes.codes >= 0)
    if words := [classes.names[code] for code in np.unique(classes.codes[is_missing_number])]:
        if is_binary(distinct):
            return "bool"
        if len(distinct) > MAX_ORDINAL_CLASSES and not CLASS_NAME_PATTERN.search(name.lower()):
            return "float"
        raise table.make_cell_error(
            int(is_missing_number.argmax()),
            name,
            f"{format_list(words)} could be a class or mark an unlabeled row",
            f"empty those cells if they are unlabeled, or pass `--predict '{name}:class'`",
        )
    return _infer_class_type(table, name, classes)


def _infer_class_type(table: Table, name: str, classes: Categories) -> str:
    """Treat the label -1 as unlabeled, unless the labels may be the ordinal scale -1, 0, 1."""
    marker, class_count = find_unlabeled_marker(classes.names), len(classes.names)
    if marker is None:
        return "class"
    is_marker = classes.codes == classes.names.index(marker)
    if classes.names == ("-1", "0", "1") and 2 * is_marker.sum() <= (classes.codes >= 0).sum():
        raise table.make_cell_error(
            int(is_marker.argmax()),
            name,
            "the label -1 could be a class or mark an unlabeled row",
            f"pass `--predict '{name}:class[2]'` if it means unlabeled, "
            f"or `--predict '{name}:class[3]'` if it is a class",
        )
    return f"class[{class_count - 1}]"


def _is_class_target(name: str, distinct: Array, row_count: int) -> bool:
    if len(distinct) <= 2 and (row_count > 2 or is_integral(distinct)):
        return True
    if not is_integral(distinct) or QUANTITY_NAME_PATTERN.search(name):
        return False
    is_contiguous = abs(int(distinct[0])) <= 1 and distinct[-1] - distinct[0] == len(distinct) - 1
    has_class_name = bool(CLASS_NAME_PATTERN.search(name))
    if len(distinct) > row_count / 2:
        # A small training split may have one row per class.
        return len(distinct) <= LOW_CARDINALITY_LIMIT and (has_class_name or is_contiguous)
    return has_class_name or len(distinct) <= LOW_CARDINALITY_LIMIT * (5 if is_contiguous else 1)
