"""Reads SMILES and SDF files as tables with a `smiles` column."""

import io
from pathlib import Path
from typing import Any

import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.chemistry import block_rdkit_logs, get_smiles_atom_order
from gnnspec.data.readers.molecules import ATOM_POSITIONS
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import import_optional
from gnnspec.data.table import Table, normalize_name


def read_smiles_file(path: Path) -> Table:
    """Read lines of a SMILES and an optional name, or of the columns that a header lists."""
    with open_text(path) as file:
        lines = {n: line.strip() for n, line in enumerate(file, 1) if line.strip()[:1] not in "#"}
    if not lines:
        raise DataError(f"{path}: the file is empty")
    first_line = next(iter(lines.values()))
    # A name may contain commas, but a SMILES does not.
    is_comma_separated = "," in first_line.split()[0]
    delimiter = "," if is_comma_separated else "\t" if "\t" in first_line else None
    names = [name.strip() for name in first_line.split(delimiter)]
    if any("smiles" in normalize_name(name) for name in names):
        del lines[next(iter(lines))]
    else:
        extra_names = (f"column {n}" for n in range(3, len(names) + 1) if delimiter)
        names = ["smiles", "name", *extra_names]
    rows = [
        line.split(delimiter if delimiter and delimiter in line else None, len(names) - 1)
        for line in lines.values()
    ]
    columns = {
        name: pa.array([row[index] if index < len(row) else None for row in rows], pa.string())
        for index, name in enumerate(names)
    }
    if "name" in columns and columns["name"].null_count == len(rows):
        del columns["name"]
    line_numbers = list(lines)
    return Table.from_columns(str(path), columns, locate=lambda row: f"line {line_numbers[row]}")


def read_sdf(path: Path) -> Table:
    """Read one row per record: its title, its data fields, and its structure."""
    chem = import_optional("rdkit.Chem", "chem")
    with open_text(path) as file, block_rdkit_logs():
        # RDKit would count trailing blank lines as a record.
        records = chem.ForwardSDMolSupplier(io.BytesIO(f"{file.read().rstrip()}\n".encode()))
        rows = [_read_record(molecule, chem) for molecule in records]
    if not any(rows):
        raise DataError(f"{path}: RDKit cannot parse any record as SDF")
    names = dict.fromkeys(name for row in rows for name in row if name != ATOM_POSITIONS)
    columns = {name: pa.array([row.get(name) for row in rows], pa.string()) for name in names}
    positions = pa.array([row.get(ATOM_POSITIONS) for row in rows], pa.list_(pa.float64()))
    return Table.from_columns(
        str(path), columns | {ATOM_POSITIONS: positions}, locate=lambda row: f"record {row + 1}"
    )


def _read_record(molecule: Any, chem: Any) -> dict[str, Any]:
    if not molecule or not molecule.GetNumAtoms():
        return {}
    fields = {
        f"{name} field" if normalize_name(name) == "smiles" else name: molecule.GetProp(name)
        for name in molecule.GetPropNames()
    }
    if (title := molecule.GetProp("_Name").strip()) and "name" not in map(normalize_name, fields):
        fields = {"name": title} | fields
    smiles = chem.MolToSmiles(molecule)
    positions = molecule.GetConformer().GetPositions()[get_smiles_atom_order(molecule)]
    return fields | {"smiles": smiles, ATOM_POSITIONS: positions.reshape(-1)}
