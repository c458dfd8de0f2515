"""Splits a table of molecules into chunks, so that prediction takes bounded memory."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.schema import GLOBAL
from gnnspec.data.cells import is_text
from gnnspec.data.dataset import Dataset
from gnnspec.data.molecule_dataset import MoleculeDatasetBuilder
from gnnspec.data.readers import open_source
from gnnspec.data.readers.chemistry import compute_skeletons
from gnnspec.data.readers.molecules import (
    MOLECULE_ROWS,
    MoleculeOptions,
    NoValidMoleculeError,
    open_molecules,
    read_molecules,
)
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table
from gnnspec.inference.trained_model import TrainedModel

CHUNK_MOLECULES = 12_000


def get_molecule_options(model: TrainedModel) -> MoleculeOptions:
    options = MoleculeOptions.from_binding(model.create_binding())
    # Format 1 stores no column binding.
    has_descriptors = any(x.name == f"{GLOBAL}.descriptors" for x in model.interface.inputs)
    return replace(options, needs_descriptors=options.needs_descriptors or has_descriptors)


def convert_smiles_to_table(data: Any, model: TrainedModel) -> Any:
    """Convert a vector of SMILES, a list of rows or one SMILES that names no file to a table."""
    column = get_molecule_options(model).smiles_column
    if isinstance(data, str):
        is_smiles = column and not os.path.lexists(data) and compute_skeletons([data])[0]
        return pa.table({column: [data]}) if is_smiles else data
    is_vector = isinstance(data, list | tuple | pa.Array | pa.ChunkedArray)
    if not is_vector and len(getattr(data, "shape", ())) != 1:
        return data
    # `from_pandas` reads NaN, which marks a missing SMILES in a series, as null.
    with suppress(pa.ArrowException, TypeError):
        values = data if isinstance(data, pa.ChunkedArray) else pa.array(data, from_pandas=True)
        if column and pa.types.is_struct(values.type):
            return pa.Table.from_struct_array(values)
        if is_text(values) or (column and pa.types.is_null(values.type)):
            return pa.table({column or "smiles": values})
    return data


def open_large_molecule_table(data: Any, model: TrainedModel) -> Table | None:
    """Return `data` as a table if it exceeds one chunk and all outputs are graph-level."""
    options = get_molecule_options(model)
    may_have_molecules = options.smiles_column or options.use_chiral_tags
    is_rowwise = all(output.set == GLOBAL for output in model.interface.outputs)
    if not (may_have_molecules and is_rowwise):
        return None
    if not isinstance(data, str | Path) and not hasattr(data, "columns"):
        return None
    source = open_source(data, replace(options, is_deferred=True))
    table = source[MOLECULE_ROWS] if MOLECULE_ROWS in source.openers else None
    return table if table and table.count > CHUNK_MOLECULES else None


def predict_table_chunks(table: Table, predict: Callable[[Table], pa.Table]) -> pa.Table:
    """Concatenate the results of `predict`, whose last column is null for a rejected row."""
    load_column, chunk_count = cache(table.load), -(-table.count // CHUNK_MOLECULES)

    def predict_rows(rows: Sequence[int]) -> pa.Table:
        chunk = table.make_row_subset(len(rows), rows.__getitem__)
        return predict(
            replace(chunk, load=lambda i: load_column(i).take(list(rows)), notes=list(table.notes))
        )

    bounds = (table.count * index // chunk_count for index in range(chunk_count + 1))
    chunks = [range(start, stop) for start, stop in pairwise(bounds)]
    results, errors = {}, []
    for rows in chunks:
        try:
            results[rows] = predict_rows(rows)
        except NoValidMoleculeError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    # A dataset cannot be empty, so append `valid_row` to a chunk without a valid molecule, and
    # discard the prediction for `valid_row`.
    rows, result = next(iter(results.items()))
    valid_row = rows[pc.index(result.columns[-1].is_valid(), True).as_py()]
    return pa.concat_tables(
        results[rows] if rows in results else predict_rows([*rows, valid_row])[:-1]
        for rows in chunks
    )


def featurize_table(table: Table, model: TrainedModel) -> Dataset | Source:
    options = get_molecule_options(model)
    builder = MoleculeDatasetBuilder(model.schema, model.interface, model.create_binding())
    if builder.is_supported and not model.serving.time_columns:
        return builder.build_dataset(read_molecules(table, options))
    return open_molecules(table, options)
