"""Detects and reads a predefined split: a column of split names, boolean masks, or fold numbers."""

import re
import string
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gnnspec.data.cells import (
    is_text,
    is_vector,
    read_categories,
    read_ids,
    read_normalized_column,
    read_split,
)
from gnnspec.data.dataset import SPLITS, Array, DataError
from gnnspec.data.numbers import read_numbers, read_vectors
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table, format_list, normalize_name
from gnnspec.data.times import is_date_column

DEFAULT_SPLIT_COLUMN = "split"

_TRAIN, _VAL, _TEST = range(len(SPLITS))
_SPLIT_TABLES = ("splits", "split", "masks", "folds", "train test split", "data split")
_ID_LIST_PATTERN = re.compile(
    r"(?:ids?|idx|index|indices|nodes)?(train|training|val|valid|validation|dev|test|holdout|heldout)"
    r"(?:ids?|idx|index|indices|nodes|set)?"
)
_SPLIT_NAME_PATTERN = re.compile(
    r"split|traintest|trainval|^(data|eval)?(sub)?set(name|type)?$"
    r"|^(partition|part|phase|stage|usage|mode|role|group|sample|fold)$"
)
_HELD_OUT_PATTERN = re.compile(
    r"test|^(val|valid|validation|eval\w*|dev|development)$|h[eo]ld.?out"
)
_FOLD_NAME_PATTERN = re.compile(r"(cv|k|test)?fold(id|index|number)?")
_MASK_NAME_PATTERN = re.compile(
    r"(is|in|mask|split|for)?"
    r"(?:(train|training)|(val|valid|validation|dev)|(test|testing|holdout|heldout))"
    r"(mask|set|split|flag)?"
)


def list_split_tables(source: Source) -> list[str]:
    """Return the name of the table of splits by id, or the names of one id list per split."""
    if name := source.find_table(*_SPLIT_TABLES):
        return [name]
    names = [name for name in source.openers if _ID_LIST_PATTERN.fullmatch(normalize_name(name))]
    return [name for name in names if len(source[name].names) == 1]


def open_split_table(source: Source) -> Table | None:
    """Open the table of splits by id. Id lists such as `train_ids` become one table of masks."""
    names = list_split_tables(source)
    if not names or source.find_table(*_SPLIT_TABLES):
        return source[names[0]] if names else None
    tables = [source[name] for name in names]
    # pandas writes the header `0` for an unnamed column. Any other number is the first id of a
    # file without a header.
    if any(table.names[0] != "0" for table in tables):
        tables = [_prepend_header(table) if table.names[0].isdigit() else table for table in tables]
    origins = np.arange(len(tables)).repeat([table.count for table in tables])
    ids = [read_ids(table, table.names[0]).cast(pa.string()) for table in tables]
    masks = {
        _ID_LIST_PATTERN.sub(r"\1_mask", normalize_name(name)): origins == index
        for index, name in enumerate(names)
    }

    def locate_row(row: int) -> str:
        table = tables[origins[row]]
        return f"{table.file}, {table.locate(row - int(origins.searchsorted(origins[row])))}"

    return Table.from_columns(
        "the splits", {"id": pa.concat_arrays(ids), **masks}, locate=locate_row
    )


def _prepend_header(table: Table) -> Table:
    ids = pa.concat_arrays(
        [pa.array(table.names[:1]), table.load(0).cast(pa.string()).combine_chunks()]
    )
    return Table.from_columns(table.file, {"id": ids})


def find_split_columns(table: Table, ignored_columns: Collection[str] = ()) -> list[str]:
    """Return the columns that define the split of `table` under a conventional name.

    `ignored_columns` are the columns that the spec reads as attributes.
    """
    if column := table.find_column(DEFAULT_SPLIT_COLUMN):
        return [column]
    ignored_names = set(map(normalize_name, ignored_columns))
    names = [name for name in table.names if normalize_name(name) not in ignored_names]
    columns = [
        name
        for name in sorted(names, key=lambda name: (len(name), name))
        if _SPLIT_NAME_PATTERN.search(normalize_name(name)) and _may_be_split_column(table, name)
    ]
    masks = find_mask_columns(table, names)
    # A single column named `train` or `test` may be a feature.
    if len(masks) == 1 and _is_unqualified_mask_name(masks[0]):
        masks = []
    return columns or masks or [name for name in names if is_fold_column(table, name)][:1]


def read_predefined_split(
    table: Table, name: str = DEFAULT_SPLIT_COLUMN, ignored_columns: Collection[str] = ()
) -> NDArray[np.int8] | None:
    """Return each row's index into `SPLITS` (-1 for none), or None if `table` has no such split.

    The default `name` matches every conventional column, and the first of `split_0`, `split_1`, ….
    The name of a mask selects all masks.
    """
    if name == DEFAULT_SPLIT_COLUMN:
        columns = find_split_columns(table, ignored_columns)
        stems = {normalize_name(column).rstrip(string.digits) for column in columns}
        if len(stems) > 1 and not find_mask_columns(table, columns):
            raise DataError(
                f"{table.file}: {format_list(columns)} each define a split\n"
                f'help: select one with `split = given("{columns[0]}")`'
            )
        column = next(iter(columns), None)
    else:
        column = table.find_column(name)
    if column is None:
        return None
    if find_mask_columns(table, [column]):
        return _read_masks(table, find_mask_columns(table, table.names))
    if is_fold_column(table, column):
        return _read_folds(table, column)
    return read_split(table, column)


def has_split_names(table: Table, name: str) -> bool:
    """Whether column `name` has only split names, including `train` and one other."""
    if is_vector(table[name]):
        return False
    try:
        split_ids = read_split(table, name)
    except DataError:
        return False
    return bool((split_ids == _TRAIN).any() and (split_ids > _TRAIN).any())


def _may_be_split_column(table: Table, name: str) -> bool:
    """Whether column `name` is a split, possibly with names that `read_split` then rejects."""
    if not is_text(read_normalized_column(table, name)):
        return False
    values = [value.lower() for value in read_categories(table, name).names]
    return has_split_names(table, name) or (
        any(v.startswith("train") for v in values) and any(map(_HELD_OUT_PATTERN.search, values))
    )


def find_mask_columns(table: Table, names: Collection[str]) -> list[str]:
    """Return the subset of `names` that are boolean columns such as `train_mask` or `is_test`."""
    return [
        name
        for name in names
        if _is_mask_name(table, name)
        and (values := _read_first_component(table, name)) is not None
        and np.isin(values[~np.isnan(values)], (0, 1)).all()
    ]


def is_fold_column(table: Table, name: str) -> bool:
    """Whether column `name` holds cross-validation fold numbers."""
    if not _FOLD_NAME_PATTERN.fullmatch(normalize_name(name)) or is_vector(table[name]):
        return False
    folds = read_categories(table, name).names
    return len(folds) > 1 and all(re.fullmatch(r"(?i)(fold[ _]?)?-?\d+", fold) for fold in folds)


def _is_mask_name(table: Table, name: str) -> bool:
    match = _MASK_NAME_PATTERN.fullmatch(normalize_name(name))
    if match is None or not match[3] or "mask" in match[0]:
        return match is not None
    # `is_valid` is a feature, unless the table also has `is_train` or `is_test`.
    siblings = (match[0].replace(match[3], word) for word in ("train", "training", "test"))
    return table.find_column(*siblings) is not None


def _is_unqualified_mask_name(name: str) -> bool:
    match = _MASK_NAME_PATTERN.fullmatch(normalize_name(name))
    return match is not None and not (match[1] or match[5] or "out" in match[0])


def _read_first_component(table: Table, name: str) -> Array | None:
    """Read a mask. A mask of vectors holds several splits, of which the first is used."""
    column = read_normalized_column(table, name)
    if is_date_column(column):
        return None
    if is_text(column) and pc.unique(pc.utf8_lower(column)).drop_null().to_pylist() == ["x"]:
        return np.asarray(column.is_valid(), np.float64)
    try:
        return read_vectors(table, name)[:, 0] if is_vector(column) else read_numbers(table, name)
    except DataError:
        return None


def _read_masks(table: Table, names: list[str]) -> NDArray[np.int8]:
    split_ids, defined_splits = np.full(table.count, -1, np.int8), set()
    for name in names:
        match = _MASK_NAME_PATTERN.fullmatch(normalize_name(name))
        assert match is not None
        split = _TRAIN if match[2] else _VAL if match[3] else _TEST
        mask = np.asarray(_read_first_component(table, name) == 1)
        if (conflicts := mask & (split_ids >= 0) & (split_ids != split)).any():
            row = int(conflicts.argmax())
            raise table.make_cell_error(
                row,
                name,
                f"the row is also in the split `{SPLITS[split_ids[row]]}`",
                "set at most one mask per row",
            )
        split_ids[mask] = split
        defined_splits.add(split)
    if _TRAIN not in defined_splits:
        split_ids[split_ids < 0] = _TRAIN
    elif _TEST not in defined_splits:
        split_ids[split_ids < 0] = _TEST
    return split_ids


def _read_folds(table: Table, name: str) -> NDArray[np.int8]:
    """Map the last fold to `test` and, with at least three folds, the previous fold to `val`."""
    column = read_categories(table, name)
    folds = np.array([int(re.sub(r"[^-\d]", "", fold)) for fold in column.names])
    # As in scikit-learn's `PredefinedSplit`, a negative fold is never held out.
    held_out = np.unique(folds[folds >= 0])[::-1][: min(2, len(folds) - 1)]
    split_by_code = np.full(len(folds) + 1, _TRAIN, np.int8)
    for split, fold in zip((_TEST, _VAL), held_out, strict=False):
        split_by_code[:-1][folds == fold] = split
    split_by_code[-1] = -1
    return split_by_code[column.codes]
