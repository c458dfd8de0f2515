"""The tables in a run directory that record the split of each row."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from gnnspec.data import SPLITS, DataError, Dataset, Edges
from gnnspec.data.dataset import Array
from gnnspec.inference.records import RunError
from gnnspec.inference.run_directory import SPLIT_RECORDS

STEPS = "time.steps"
"""The record name for a forecast's time steps. It is not a valid set name."""
_PARENT = "parent"


def write_split_records(
    run_directory: Path, dataset: Dataset, sets: Mapping[str, Array], steps: Array | None
) -> None:
    """Write the key columns and `split` of each input row. `sets` holds canonical split ids."""
    records = {
        name: (dataset.sets[name].keys, np.append(ids, -1)[dataset.sets[name].original_order])
        for name, ids in sets.items()
    }
    if steps is not None:
        records[STEPS] = {"step": dataset.steps}, steps
    (run_directory / SPLIT_RECORDS).mkdir(parents=True, exist_ok=True)
    for name, (keys, split_ids) in records.items():
        split = pa.array(SPLITS).take(pa.array(split_ids, mask=split_ids < 0))
        table = pa.table({**keys, "split": split})
        parquet.write_table(table, _get_record_path(run_directory, name), compression="zstd")


def read_split_record(run_directory: Path, name: str) -> pa.Table:
    if not (path := _get_record_path(run_directory, name)).is_file():
        raise RunError(
            f"{run_directory} has no record of the split of `{name}`\n"
            "help: add a `split` column to the data"
        )
    return _read_record(path)


def _read_record(path: Path) -> pa.Table:
    try:
        return parquet.read_table(path)
    except pa.ArrowException as error:
        raise RunError(f"{path}: the file is corrupt ({error})") from None


def match_split_record(record: pa.Table, name: str, keys: Mapping[str, Any]) -> Array:
    """Return the recorded split id of each row of `keys`, or -1 if it has none."""
    names = [key for key in keys if key in record.column_names]
    if not names:
        raise DataError(
            f"the data has none of the key columns of the recorded split of `{name}`"
            f": the record has {record.column_names}, got {list(keys)}"
        )

    def join_keys(columns: Any) -> Any:
        text = (columns[key].cast(pa.string()).fill_null("") for key in names)
        return pc.binary_join_element_wise(*text, "\0")

    actual, recorded_keys = join_keys(pa.table(dict(keys))), join_keys(record)
    split_ids = pc.index_in(record["split"], pa.array(SPLITS))
    # Rows with equal keys, such as repeated links, are distinguished only by position.
    if not actual.equals(recorded_keys):
        split_ids = split_ids.take(pc.index_in(actual, recorded_keys))
    return np.asarray(split_ids.fill_null(-1))


def copy_parent_records(parent_run: Path, run_directory: Path) -> None:
    """Copy the split records of `parent_run` and its ancestors into `run_directory`."""
    if (parent_run / SPLIT_RECORDS).is_dir():
        shutil.copytree(parent_run / SPLIT_RECORDS, run_directory / SPLIT_RECORDS / _PARENT)


def find_recorded_splits(run_directory: Path, dataset: Dataset, name: str) -> Array | None:
    """Return the earliest split id that each canonical row had in the run or its ancestors.

    `name` is a set or `STEPS`. The id is -1 for a new row. Returns None if the run stores no
    records, or if they have other key columns.
    """
    if not (directory := run_directory / SPLIT_RECORDS).is_dir():
        return None
    row_count = len(dataset.steps or ()) if name == STEPS else dataset.sets[name].count
    earliest = np.full(row_count, -1, np.int8)
    while directory.is_dir():
        if (path := directory / f"{name}.parquet").is_file():
            if (split_ids := _match_canonical_rows(_read_record(path), dataset, name)) is None:
                return None
            is_earlier = (split_ids >= 0) & ((earliest < 0) | (split_ids < earliest))
            earliest[is_earlier] = split_ids[is_earlier]
        directory /= _PARENT
    return earliest


def _match_canonical_rows(record: pa.Table, dataset: Dataset, name: str) -> Array | None:
    if name == STEPS:
        return match_split_record(record, name, {"step": dataset.steps})
    rows = dataset.sets[name]
    keys = dict(rows.keys)
    if keys.keys().isdisjoint(record.column_names):
        return None
    split_ids = match_split_record(record, name, keys)
    if isinstance(rows, Edges) and rows.source == rows.target:
        reverse_keys = keys | {"src": keys["dst"], "dst": keys["src"]}
        reverse_ids = match_split_record(record, name, reverse_keys)
        split_ids = np.where(split_ids < 0, reverse_ids, split_ids)
    canonical_ids, is_recorded = np.full(rows.count + 1, -1, np.int8), split_ids >= 0
    canonical_ids[rows.original_order[is_recorded]] = split_ids[is_recorded]
    return canonical_ids[:-1]


def _get_record_path(run_directory: Path, name: str) -> Path:
    return run_directory / SPLIT_RECORDS / f"{name}.parquet"
