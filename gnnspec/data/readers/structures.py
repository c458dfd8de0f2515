"""Converts atomic structures, from extended XYZ files or `ase.Atoms`, to `nodes` and `graphs`."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import SPLITS, Array, DataError
from gnnspec.data.readers.files import get_stem
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import Source, import_optional, wrap_read_errors
from gnnspec.data.table import GRAPH, Table, normalize_name

EXTENSIONS = (".xyz", ".extxyz")

_SPLIT_TOKENS = ("train|training", "val|valid|validation|dev", "test|testing")
_KEY_NAMES = tuple(map(normalize_name, ("id", *GRAPH)))
_GEOMETRY_ARRAYS = ("numbers", "positions")


@dataclass(frozen=True)
class _Frame:
    atoms: Any
    location: str
    """The file name as a prefix, or the index of the structure."""
    first_line: int | None = None
    split: str | None = None

    def locate(self, atom: int | None = None) -> str:
        if self.first_line is None:
            return self.location + ("" if atom is None else f", atom {atom}")
        return f"{self.location}line {self.first_line + (1 if atom is None else 2 + atom)}"


def open_structure_files(name: Path, files: Sequence[Path], unread_files: dict[str, str]) -> Source:
    """Concatenate `files`. If there are several, split names in the file names define the split."""
    splits = {file: _find_split(file) for file in files}
    if len(files) > 1 and any(splits.values()):
        reason = "its name must contain exactly one of `train`, `valid` and `test`"
        unread_files = unread_files | {file.name: reason for file in files if not splits[file]}
        files = [file for split in SPLITS for file in files if splits[file] == split]
    else:
        splits = dict.fromkeys(files)
    frames = [
        _Frame(atoms, "" if file == name else f"{file.name}, ", first_line, splits[file])
        for file in files
        for first_line, atoms in _read_frames(file)
    ]
    return _build_source(str(name), frames, unread_files)


def open_atoms(structures: Sequence[Any]) -> Source:
    frames = [_Frame(atoms, f"structure {index}") for index, atoms in enumerate(structures)]
    return _build_source("the ASE structures", frames, {})


def get_atom_columns(atoms: Any) -> dict[str, Array]:
    """Return the per-atom properties, excluding calculator results."""
    others = {name: x for name, x in atoms.arrays.items() if name not in _GEOMETRY_ARRAYS}
    return others | {
        "element": np.array(atoms.get_chemical_symbols(), str),
        "atomic_number": atoms.numbers,
        "position": atoms.positions,
    }


def get_structure_columns(atoms: Any) -> dict[str, Any]:
    """Return the per-structure properties. A direction that is not periodic has a zero row."""
    cell = atoms.cell.array * atoms.pbc[:, None]
    if atoms.pbc.any() and (
        not np.isfinite(cell).all() or np.linalg.matrix_rank(cell) < atoms.pbc.sum()
    ):
        raise DataError(
            "`pbc` marks directions whose lattice vectors are zero, parallel or not finite\n"
            "help: correct the cell, or set `pbc` to false for those directions"
        )
    return {**atoms.info, "cell": cell, "pbc": atoms.pbc}


def _find_split(file: Path) -> str | None:
    words = re.findall(r"[a-z]+", get_stem(file).lower())
    matches = [
        split
        for split, pattern in zip(SPLITS, _SPLIT_TOKENS, strict=True)
        if any(re.fullmatch(f"({pattern})(set|data)?", word) for word in words)
    ]
    return matches[0] if len(matches) == 1 else None


def _read_frames(file: Path) -> Iterator[tuple[int, Any]]:
    """Yield each frame's first line number and atoms.

    ASE reads one frame at a time, because on a whole file it stops silently at a blank line.
    """
    extxyz = import_optional("ase.io.extxyz", "atoms")
    has_frames = False
    with wrap_read_errors(file), open_text(file) as text:
        numbered_lines = enumerate(text, 1)
        for number, header in numbered_lines:
            if not header.strip():
                continue
            if not re.fullmatch("0*[1-9][0-9]{0,9}", header.strip()):
                raise DataError(
                    f"{file}, line {number}: expected a frame's atom count, "
                    f"got `{header.strip()[:40]}`"
                )
            lines = [line for _, line in islice(numbered_lines, int(header) + 1)]
            if len(lines) <= int(header):
                raise DataError(
                    f"{file}, line {number}: the frame has {int(header)} atoms, but the file ends "
                    f"after {max(len(lines) - 1, 0)}"
                )
            try:
                atoms = next(extxyz.read_xyz(io.StringIO("".join([header, *lines])), 0))
            except (ValueError, KeyError, IndexError, TypeError, OSError, RuntimeError) as error:
                cause = f"unknown element or key {error}" if type(error) is KeyError else error
                raise DataError(
                    f"{file}, lines {number} to {number + len(lines)}: invalid frame: {cause}"
                ) from None
            has_frames = True
            yield number, atoms
    if not has_frames:
        raise DataError(f"{file}: the file has no frames")


def _build_source(name: str, frames: Sequence[_Frame], unread_files: dict[str, str]) -> Source:
    outputs = import_optional("ase.outputs", "atoms").all_outputs
    voigt_to_matrix = import_optional("ase.stress", "atoms").voigt_6_to_full_3x3_stress
    atom_records, structure_records = [], []
    for frame in frames:
        atoms = frame.atoms
        try:
            atom_record, structure_record = get_atom_columns(atoms), get_structure_columns(atoms)
        except DataError as error:
            raise DataError(f"{name}, {frame.locate()}: {error}") from None
        for key, value in getattr(atoms.calc, "results", {}).items():
            is_per_atom = getattr(outputs.get(key), "shapespec", ())[:1] == ("natoms",)
            if key == "stress" and np.shape(value) == (6,):
                value = voigt_to_matrix(value)
            (atom_record if is_per_atom else structure_record)[key] = value
        atom_records.append(atom_record)
        structure_record |= {"split": frame.split} if frame.split else {}
        structure_records.append({key: np.asarray(x)[None] for key, x in structure_record.items()})

    counts = np.array([len(frame.atoms) for frame in frames])
    graph = np.arange(len(frames)).repeat(counts)
    atom_ids = np.arange(len(graph)) - (counts.cumsum() - counts)[graph]
    nodes = Table.from_columns(
        name,
        {"graph": graph, "id": atom_ids, **_concatenate_records(atom_records, counts)},
        locate=lambda row: frames[int(graph[row])].locate(int(atom_ids[row])),
    )
    graphs = Table.from_columns(
        name,
        {"id": np.arange(len(frames))}
        | _concatenate_records(structure_records, np.ones_like(counts)),
        locate=lambda row: frames[row].locate(),
    )
    tables = {"nodes": nodes, "graphs": graphs}
    return Source.from_tables(name, tables, unread_files=unread_files, has_structures=True)


def _concatenate_records(records: Sequence[Mapping[str, Any]], counts: Array) -> dict[str, Any]:
    """Return a column per property, with missing values in the records that lack it."""
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record):
        is_present = np.array([key in record for record in records])
        blocks = [np.asarray(record[key]) for record in records if key in record]
        if len({block.shape[1:] for block in blocks}) > 1 or any(b.dtype == object for b in blocks):
            # Convert a ragged or object property to text, so it raises only if a spec reads it.
            blocks = [np.array([str(row) for row in block]) for block in blocks]
        if any(block.dtype.kind in "US" for block in blocks):
            blocks = [block.astype(str) for block in blocks]
        column = Table.from_columns("", {key: np.concatenate(blocks)})[key]
        if not is_present.all():
            row_mask = is_present.repeat(counts)
            column = column.take(pa.array(row_mask.cumsum() - 1, mask=~row_mask))
        columns[f"original {key}" if normalize_name(key) in _KEY_NAMES else key] = column
    return columns
