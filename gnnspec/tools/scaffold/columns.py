"""Column type inference: classifies each column as an input, a target or excluded."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_text, is_vector, read_categories, read_normalized_column
from gnnspec.data.dataset import Array, Categories, Column, DataError
from gnnspec.data.numbers import compute_numeric_fraction, read_numbers, read_vectors
from gnnspec.data.split_columns import find_mask_columns, has_split_names
from gnnspec.data.table import Table, normalize_name
from gnnspec.data.times import is_date_column

MAJORITY_FRACTION = 0.8
LOW_CARDINALITY_LIMIT = 20
MAX_ORDINAL_CLASSES = 5
CLASS_NAME_PATTERN = re.compile(r"label|class|categ|type|kind|group|communit|cluster|^gt$")
QUANTITY_NAME_PATTERN = re.compile(r"rating|score|count|price|weight|amount|quantity|^age$")
_MIN_GROUP_COLUMNS = 8
_CODE_NAME_PATTERN = re.compile(r"code$|^(zip|mcc|sic|naics)$")
_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid|index|idx))$|[a-z]I[Dd]$")
_VECTOR_PATTERN = r"^[\[(]?\s*[-+.\d][-+.\deE]*(\s*[,;| ]\s*[-+.\d][-+.\deE]*)+\s*[\])]?$"
_QUANTITY_PATTERN = r"^[-+]?[\d.,]+( [^\d ]{1,6})?$"

FeatureKind = Literal["category", "flags", "numbers", "counts", "words", "weight"]
"""`flags` need no scaling, `counts` are heavy-tailed, and `words` are sparse and non-negative.
An edge's `weight` can scale its messages."""


@dataclass(frozen=True)
class InferredAttribute:
    """An inferred attribute, to be declared in the generated spec."""

    name: str
    type: str
    columns: tuple[str, ...]
    feature_kind: FeatureKind = "numbers"
    width: int = 1
    excluded_components: tuple[int, ...] = ()
    """The indices within a vector that the model must not read."""
    has_explicit_type: bool = False

    @property
    def is_class(self) -> bool:
        return self.type.startswith("class")


class InferredColumns(dict[str, Column]):
    """The columns of `table`, each parsed on first access."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __missing__(self, name: str) -> Column:
        return self.setdefault(name, _parse_column(self.table, name))


def _parse_column(table: Table, name: str) -> Column:
    """`[rows, width]` if the cells are numbers or vectors, and otherwise categories."""
    if is_vector(table[name]):
        return read_vectors(table, name)
    try:
        values = read_numbers(table, name)
    except DataError:
        column = read_normalized_column(table, name)
        if not is_text(column):
            raise
        if _compute_match_fraction(column, _VECTOR_PATTERN) > MAJORITY_FRACTION:
            return read_vectors(table, name)
        categories = read_categories(table, name)
        if (
            len(categories.names) > LOW_CARDINALITY_LIMIT
            and max(
                _compute_match_fraction(column, _QUANTITY_PATTERN),
                compute_numeric_fraction(table, name),
            )
            > MAJORITY_FRACTION
        ):
            raise
        return categories
    # Among a few integers, `none` is a separate category.
    if np.isnan(values).any() and len(np.unique(values)) <= MAX_ORDINAL_CLASSES + 1:
        categories = read_categories(table, name)
        if "none" in map(str.lower, categories.names) and not is_binary(values[~np.isnan(values)]):
            return categories
    return values[:, None]


def is_identifier_column(table: Table, name: str) -> bool:
    """Whether column `name` holds strings or integers that are unique in nearly every row."""
    column = read_normalized_column(table, name).drop_null()
    if is_vector(column) or len(pc.unique(column)) <= MAJORITY_FRACTION * len(column):
        return False
    values = _parse_column(table, name)
    return isinstance(values, Categories) or (values.shape[1] == 1 and is_integral(values))


def select_candidate_columns(
    columns: InferredColumns, names: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the `names` that are valid inputs, and the exclusion reason of each other name.

    Does not read labels.
    """
    table, candidates, excluded_columns = columns.table, [], {}
    column_groups = _find_column_groups(table, names)
    for name in sorted(names, key=normalize_name):
        try:
            values = columns[name]
        except DataError as error:
            if is_vector(table[name]):
                raise
            excluded_columns[name] = str(error).partition("\n")[0].removeprefix(f"{table.file}, ")
            continue
        if name not in column_groups and (reason := _find_exclusion_reason(table, name, values)):
            excluded_columns[name] = reason
        else:
            candidates.append(name)
    return candidates, excluded_columns


def infer_inputs(
    columns: InferredColumns,
    names: Sequence[str],
    excluded_components: Mapping[str, Collection[int]],
) -> list[InferredAttribute]:
    """Group the columns `names` into attributes, without the vectors' `excluded_components`."""
    table, attributes = columns.table, []
    scalars: dict[str, Array] = {}
    for name in names:
        values = columns[name]
        if (
            isinstance(values, Categories)
            or _is_flag(values)
            or _is_integer_categorical(table, name, values)
        ):
            attributes.append(InferredAttribute(name, "class", (name,), "category"))
        elif components := tuple(sorted(excluded_components.get(name, ()))):
            attribute = _make_numeric_attribute(name, (name,), np.delete(values, components, 1))
            attributes.append(
                replace(attribute, type=f"float[{values.shape[1]}]", excluded_components=components)
            )
        elif values.shape[1] > 1:
            attributes.append(_make_numeric_attribute(name, (name,), values))
        else:
            scalars[name] = values
    for prefix in sorted(set(_find_column_groups(table, table.names).values())):
        group = table.find_numbered_columns(prefix)
        members = [name for name in group if name in scalars]
        if 2 * len(members) > len(group):
            block = np.hstack([scalars.pop(name) for name in members])
            patterns = [f"{prefix}*"] if members == group else members
            attributes.append(_make_numeric_attribute(prefix or "numbers", patterns, block))
    for is_heavy_tailed, group_name in ((False, "numbers"), (True, "counts")):
        if members := [
            n for n, values in scalars.items() if _is_heavy_tailed(values) == is_heavy_tailed
        ]:
            block = np.hstack([scalars[name] for name in members])
            attribute_name = members[0] if len(members) == 1 else group_name
            attributes.append(_make_numeric_attribute(attribute_name, members, block))
    return attributes


def _compute_match_fraction(column: pa.ChunkedArray, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(column, pattern)).as_py() or 0)


def is_integral(values: Array) -> bool:
    return values.dtype.kind != "f" or not (np.floor(values) < values).any()


def is_binary(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _is_heavy_tailed(values: Array) -> bool:
    """Whether `values` are non-negative with a maximum far above the median."""
    if not values.size or not np.nanmin(values) >= 0 or np.nanmax(values) < 100:
        return False
    return bool(np.nanmax(values) > 20 * max(np.nanmedian(values), 1))


def _is_flag(values: Array) -> bool:
    """Whether `values` has one distinct number plus NaN; `standardize` maps both to 0."""
    return bool(values.shape[1] == 1 and np.isnan(values).any() and len(np.unique(values)) == 2)


def _is_integer_categorical(table: Table, name: str, values: Array) -> bool:
    """Whether column `name` holds integer category codes."""
    if values.shape[1] > 1 or not is_integral(values):
        return False
    distinct_count = len(np.unique(values))
    name_matches = CLASS_NAME_PATTERN.search(normalize_name(name)) or _CODE_NAME_PATTERN.search(
        normalize_name(name)
    )
    return bool(name_matches) and (distinct_count > 2 or bool(table.fallback_columns))


def _find_column_groups(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Map each column of a numbered group (`x0`, `x1`, …), read as one vector, to its prefix."""
    columns_by_prefix = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?)[0-9]+", name):
            columns_by_prefix[match[1]].append(name)
    return {
        name: prefix
        for prefix, members in columns_by_prefix.items()
        if len(members) >= _MIN_GROUP_COLUMNS
        and not table.find_column(prefix)
        and "split" not in normalize_name(prefix)
        if sorted(members) == sorted(table.find_numbered_columns(prefix))
        for name in members
    }


def _find_exclusion_reason(table: Table, name: str, values: Array | Categories) -> str | None:
    if isinstance(values, Categories):
        distinct_count, row_count = len(values.names), int((values.codes >= 0).sum())
    elif values.shape[1] > 1:
        return "constant" if (values == values[:1]).all() else None
    else:
        valid_values = values[~np.isnan(values)]
        distinct_count, row_count = len(np.unique(valid_values)), len(valid_values)
    # A column with one distinct value and empty cells is a flag.
    if distinct_count + (row_count < table.count) < 2:
        return "constant" if distinct_count else "empty"
    if re.fullmatch(r"(fold|split)\d*", normalize_name(name)) or find_mask_columns(table, [name]):
        return "a split"
    if is_date_column(read_normalized_column(table, name)):
        return "dates"
    if isinstance(values, Categories):
        if (
            distinct_count > max(LOW_CARDINALITY_LIMIT, row_count / 2)
            or distinct_count == row_count > 2
        ):
            return "identifiers: nearly all values are unique"
        return "a split" if has_split_names(table, name) else None
    if np.isinf(valid_values).any():
        return "contains an infinite value"
    if _ID_NAME_PATTERN.search(name):
        return "ids"
    consecutive = (
        distinct_count == table.count > 3
        and np.ptp(valid_values.astype(float)) == distinct_count - 1
    )
    return "row numbers" if consecutive and is_integral(valid_values) else None


def _make_numeric_attribute(
    name: str, columns: Collection[str], values: Array
) -> InferredAttribute:
    width = values.shape[1]
    sparse = width >= 32 and values.min() >= 0 and np.count_nonzero(values) < 0.15 * values.size
    feature_kind: FeatureKind = (
        "words" if sparse else "counts" if _is_heavy_tailed(values) else "numbers"
    )
    if normalize_name(name) in ("weight", "value") and width == 1 and values.min() >= 0:
        feature_kind = "weight"
    return InferredAttribute(
        name, f"float[{width}]" if width > 1 else "float", tuple(columns), feature_kind, width
    )
