"""Converts a SMILES table to three tables: atoms, bonds and molecules."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data import disk
from gnnspec.data.cells import cast_to_text, is_text, is_vector, read_normalized_column
from gnnspec.data.dataset import Array, Categories, Column, DataError, Indices
from gnnspec.data.readers.chemistry import (
    MoleculeBatch,
    compute_scaffolds,
    compute_skeletons,
    featurize_molecules,
    map_batches,
)
from gnnspec.data.readers.descriptors import DESCRIPTORS as DESCRIPTORS
from gnnspec.data.readers.source import Source
from gnnspec.data.table import SMILES, Table, format_list, normalize_name
from gnnspec.runtime.binding import Binding

ATOM_POSITIONS = "atom positions"
"""A column of molecule files: the flattened coordinates of the atoms, in SMILES order."""
MOLECULE_ROWS = "molecule rows"
COMPONENT = "component"
"""With several SMILES columns, the atom column that stores each atom's SMILES column name."""
_COMPONENT_NAMES = ("solute", "solvent")
_SAMPLE_ROW_COUNT = 200

# The values of each column that are one-hot encoded in `features`.
_OneHotValues = Mapping[str, Sequence[object]]
_ATOM_VALUES: _OneHotValues = {
    "element": ("C", "N", "O", "F", "P", "S", "Cl", "Br", "I", "B", "Si", "Se", "Na", "K", "H"),
    "degree": range(6),
    "hydrogens": range(5),
    "charge": range(-2, 3),
    "radicals": (1, 2),
    "hybridization": ("S", "SP", "SP2", "SP3", "SP3D", "SP3D2"),
    "chirality": ("R", "S"),
    "aromatic": (True,),
    "ring": (True,),
}
_CHIRAL_TAG_VALUES: _OneHotValues = {"chirality": ("CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW")}
_BOND_VALUES: _OneHotValues = {
    "kind": ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC"),
    "stereo": ("STEREONONE", "STEREOANY", "STEREOZ", "STEREOE"),
    "conjugated": (True,),
    "ring": (True,),
}


@dataclass(frozen=True)
class MoleculeOptions:
    """The molecule parsing options that a run stores."""

    smiles_column: str | None = None
    """The column to read. None selects it by name."""
    use_chiral_tags: bool = False
    """Whether to encode atoms as the weights of format 1 runs expect.

    `chirality` is then RDKit's tag in the canonical SMILES instead of the CIP label, and an atom's
    id is its index in the input.
    """
    component_columns: Sequence[str] | None = None
    """The SMILES columns to read besides `smiles_column`. If both fields are None, read all."""
    needs_descriptors: bool = False
    """Whether to compute `descriptors` together with the atoms, which avoids a second parse."""
    is_deferred: bool = False
    """Whether to return the input table as `MOLECULE_ROWS`, to be featurized in chunks."""

    @classmethod
    def from_binding(cls, binding: Binding) -> "MoleculeOptions":
        attributes = binding.decisions.get("global", {}).values()
        return cls(
            binding.get_decision("source", "smiles column"),
            bool(binding.get_decision("source", "use_chiral_tags")),
            binding.get_decision("source", "component columns") or (),
            any(isinstance(x, dict) and x.get("columns") == ["descriptors"] for x in attributes),
        )


class NoValidMoleculeError(DataError):
    """Every row of a table has an invalid or empty SMILES."""


@dataclass(frozen=True)
class Molecules:
    """The atoms and bonds of the valid rows of a table, in input order."""

    rows: Table
    """The input table. A row's generated id is its index in `smiles`."""
    row_ids: Indices
    """The generated ids, with -1 for a rejected row."""
    smiles: list[str]
    """The canonical SMILES of the valid rows, sorted."""
    smiles_column: str
    atoms: dict[str, Column]
    bonds: dict[str, Column]
    endpoint_rows: Indices
    """`[2, bond count]` row indices of `atoms`."""
    get_descriptors: Callable[[], Array]
    use_chiral_tags: bool

    def encode_atom_features(self) -> Array:
        overrides = _CHIRAL_TAG_VALUES if self.use_chiral_tags else {}
        return _encode_features(self.atoms, {**_ATOM_VALUES, **overrides})

    def encode_bond_features(self) -> Array:
        return _encode_features(self.bonds, _BOND_VALUES)


def list_smiles_columns(table: Table) -> list[str]:
    """Return the columns that may hold SMILES, the most likely first."""
    exact_names = [table.find_column(name) for name in SMILES]
    names = [*filter(None, exact_names), *(n for n in table.names if "smiles" in normalize_name(n))]
    components = filter(None, map(table.find_column, _COMPONENT_NAMES))
    # A `solute` or `solvent` column may hold compound names, so check its values for SMILES.
    names += (name for name in components if _has_valid_smiles(table, name))
    return sorted(dict.fromkeys(names), key=lambda name: "smiles" not in normalize_name(name))


def open_molecules(table: Table, options: MoleculeOptions) -> Source:
    if options.is_deferred:
        return Source.from_tables(table.file, {MOLECULE_ROWS: table})
    molecules = read_molecules(table, options)
    src, dst = np.asarray(molecules.atoms["id"])[molecules.endpoint_rows]
    nodes = _build_table(f"the atoms of {table.file}", molecules.atoms)
    edges = _build_table(f"the bonds of {table.file}", molecules.bonds | {"src": src, "dst": dst})
    edges.undirected = True
    tables = {
        "nodes": _add_lazy_column(nodes, "features", molecules.encode_atom_features),
        "edges": _add_lazy_column(edges, "features", molecules.encode_bond_features),
        "graphs": molecules.rows,
    }
    if not table.find_column("descriptors"):
        tables["graphs"] = _add_lazy_column(
            molecules.rows, "descriptors", molecules.get_descriptors
        )
    return Source.from_tables(
        table.file, tables, smiles=molecules.smiles, smiles_column=molecules.smiles_column
    )


def read_molecules(table: Table, options: MoleculeOptions) -> Molecules:
    column = _select_smiles_column(table, options.smiles_column)
    columns = [column, *_select_component_columns(table, column, options)]
    unread_columns = [n for n in table.names if "smiles" in normalize_name(n) and n not in columns]
    if unread_columns and options.smiles_column is None:
        table.notes.append(
            f"{table.file}: the molecules are read from `{column}`, not from "
            f"{format_list(unread_columns)}; to read another column, name it `smiles`, and "
            f"to read all, "
            f"declare `{COMPONENT}: class` on the atoms"
        )
    # The components of a row are consecutive, and together form its graph.
    smiles = [
        text
        for row in zip(*(_read_smiles(table, smiles_name) for smiles_name in columns), strict=True)
        for text in row
    ]
    if not smiles:
        raise NoValidMoleculeError(f"{table.file}, column `{column}`: there is no SMILES")
    featurize = partial(featurize_molecules, use_chiral_tags=options.use_chiral_tags)
    batch = MoleculeBatch.concatenate(
        list(map_batches(partial(featurize, with_descriptors=options.needs_descriptors), smiles))
    )
    components, descriptors = batch.canonical_smiles, batch.descriptors
    canonical = [".".join(row) * all(row) for row in batched(components, len(columns))]
    if not any(canonical):
        index = components.index("")
        raise NoValidMoleculeError(
            f"{table.file}, column `{columns[index % len(columns)]}`: "
            f"RDKit cannot parse any SMILES, such as `{smiles[index]}`"
        )
    order = _sort_valid_rows(table, column, canonical)
    molecule_ids = np.full(table.count, -1)
    molecule_ids[order] = np.arange(len(order))

    atoms, bonds, atom_counts = batch.atoms, batch.bonds, batch.atom_counts
    first_atoms, endpoint_rows = atom_counts.cumsum() - atom_counts, batch.compute_endpoint_rows()
    component_ids = molecule_ids.repeat(len(columns))
    atoms["graph"] = atom_graphs = component_ids.repeat(atom_counts)
    bonds["graph"] = bond_graphs = component_ids.repeat(batch.bond_counts)
    input_indices = np.asarray(atoms["input_index"])
    graph_starts = first_atoms[:: len(columns)].repeat(len(columns)).repeat(atom_counts)
    atoms["id"] = (
        input_indices if options.use_chiral_tags else np.arange(len(atom_graphs)) - graph_starts
    )
    if columns[1:]:
        stored_names = [options.smiles_column or column, *(options.component_columns or ())]
        atoms[COMPONENT] = Categories(
            np.tile(np.arange(len(columns)), table.count).repeat(atom_counts),
            tuple(stored_names if options.component_columns else columns),
        )
        # Rejecting a row also removes its valid components.
        atom_mask, bond_mask = atom_graphs >= 0, bond_graphs >= 0
        atoms = {name: values[atom_mask] for name, values in atoms.items()}
        bonds = {name: values[bond_mask] for name, values in bonds.items()}
        endpoint_rows = (atom_mask.cumsum() - 1)[endpoint_rows[:, bond_mask]]
    if ATOM_POSITIONS in table.names:
        positions = pc.list_flatten(table[ATOM_POSITIONS].filter(molecule_ids >= 0))
        is_numeric = pa.types.is_floating(positions.type) or pa.types.is_integer(positions.type)
        if not is_numeric or len(positions) != 3 * len(atom_graphs):
            raise DataError(
                f"{table.file}: `{ATOM_POSITIONS}` must have 3 numbers for each atom"
                f", got {len(positions)} values of type {positions.type}"
                f" for {len(atom_graphs)} atoms"
            )
        atoms["position"] = np.asarray(positions).reshape(-1, 3)[graph_starts + input_indices]

    def get_descriptors() -> Array:
        if descriptors is not None:
            return descriptors.reshape(table.count, -1)
        batches = map_batches(partial(featurize, with_descriptors=True), smiles)
        return np.vstack([np.asarray(x.descriptors) for x in batches]).reshape(table.count, -1)

    return Molecules(
        _build_molecule_table(table, columns, smiles, components, molecule_ids),
        molecule_ids,
        [canonical[row] for row in order],
        column,
        atoms,
        bonds,
        endpoint_rows,
        get_descriptors,
        options.use_chiral_tags,
    )


def get_component_columns(source: Source) -> list[str]:
    """Return the SMILES columns that `source` was read from besides its `smiles_column`."""
    keys = list(source.openers["graphs"]().key_columns) if source.smiles_column else []
    return keys[keys.index(source.smiles_column) + 1 :] if source.smiles_column in keys else []


def compute_scaffold_ids(smiles: Sequence[str]) -> Indices:
    """Return a group id per molecule, equal for molecules with the same Bemis-Murcko scaffold."""
    scaffolds = compute_scaffolds(smiles)
    scaffold_ids = {scaffold: index for index, scaffold in enumerate(sorted(set(scaffolds)))}
    return np.array([scaffold_ids[scaffold] for scaffold in scaffolds], np.int64)


def _select_smiles_column(table: Table, stored_name: str | None) -> str:
    candidates = list_smiles_columns(table)
    if stored_name is not None:
        if column := table.find_column(stored_name):
            return column
        # The generic names are synonyms, unlike `solute smiles` and `solvent smiles`.
        names = map(normalize_name, [stored_name, *candidates])
        if len(candidates) == 1 and set(names) <= set(map(normalize_name, SMILES)):
            return candidates[0]
        raise table.make_missing_column_error(stored_name, "with the SMILES used in training")
    return candidates[0]


def _select_component_columns(
    table: Table, first_column: str, options: MoleculeOptions
) -> list[str]:
    """Return the other SMILES columns to read, except alternative notations of `first_column`."""
    if ATOM_POSITIONS in table.names:
        return []
    if options.smiles_column or options.component_columns is not None:
        stored = options.component_columns or ()
        for name in (name for name in stored if not table.find_column(name)):
            raise table.make_missing_column_error(name, "with the SMILES used in training")
        return [table.find_column(name) or name for name in stored]
    others = [
        n for n in list_smiles_columns(table) if n != first_column and _has_valid_smiles(table, n)
    ]
    skeletons = _sample_skeletons(table, first_column) if others else []
    return [
        name
        for name in others
        if np.mean(np.equal(skeletons, _sample_skeletons(table, name))) < 0.5
    ]


def _read_smiles(table: Table, name: str) -> list[str]:
    text = cast_to_text(table, name, read_normalized_column(table, name))
    return list(text.fill_null("").to_pylist())


def _sample_skeletons(table: Table, name: str) -> list[str]:
    return compute_skeletons(_read_smiles(table, name)[:: table.count // _SAMPLE_ROW_COUNT + 1])


def _has_valid_smiles(table: Table, name: str) -> bool:
    skeletons = _sample_skeletons(table, name) if is_text(table[name]) else []
    return skeletons.count("") < 0.2 * len(skeletons)


def _sort_valid_rows(table: Table, column: str, canonical: list[str]) -> Indices:
    """Sort rows by canonical SMILES, then by the other columns, independent of file order."""
    if len(set(canonical)) == len(canonical):
        return np.array(sorted(range(table.count), key=canonical.__getitem__))["" in canonical :]
    names = sorted(table.names, key=lambda name: (name == column, normalize_name(name)))
    others = (read_normalized_column(table, name) for name in names if normalize_name(name))
    keys = [pa.array(canonical), *(x for x in others if not pa.types.is_nested(x.type))]
    names = [str(index) for index in range(len(keys))]
    order = pc.sort_indices(pa.table(keys, names), [(name, "ascending") for name in names])
    return np.asarray(order, np.int64)[canonical.count("") :]


def _build_table(file: str, columns: Mapping[str, Column]) -> Table:
    arrays = {
        name: pa.DictionaryArray.from_arrays(column.codes, pa.array(column.names, pa.string()))
        if isinstance(column, Categories)
        else column
        for name, column in columns.items()
    }
    return Table.from_columns(file, arrays)


def _encode_features(columns: Mapping[str, Column], one_hot_values: _OneHotValues) -> Array:
    """One-hot encode the columns of `one_hot_values`, followed by an atom's scaled mass."""
    width, row_count = sum(map(len, one_hot_values.values())), len(np.asarray(columns["graph"]))
    has_mass = "mass" in columns
    allocate = disk.allocate_zeros if disk.is_spooling() else np.zeros
    features = allocate((row_count, width + has_mass), np.float32 if has_mass else np.uint8)
    for rows in disk.iterate_slices(row_count, 1 << 12):
        offset = 0
        for name, values in one_hot_values.items():
            if isinstance(column := columns[name], Categories):
                flags = np.equal.outer(np.array(column.names, str), np.array(values))[
                    column.codes[rows]
                ]
            else:
                flags = np.equal.outer(column[rows], np.array(values))
            features[rows, offset : offset + len(values)] = flags
            offset += len(values)
        if has_mass:
            features[rows, -1] = np.asarray(columns["mass"])[rows] / 100
    return features


def _add_lazy_column(table: Table, name: str, compute: Callable[[], Array]) -> Table:
    load_column = cache(lambda: Table.from_columns(table.file, {name: compute()})[name])
    return replace(
        table,
        names=[*table.names, name],
        load=lambda index: table.load(index) if index < len(table.names) else load_column(),
    )


def _build_molecule_table(
    table: Table, columns: list[str], smiles: list[str], canonical: list[str], molecule_ids: Indices
) -> Table:
    """`smiles` and `canonical` have one element for each row and each of `columns`."""
    rejected_rows = [
        f"{table.format_location(index // len(columns), columns[index % len(columns)])}: "
        + (f"RDKit rejects `{text}`" if text else "there is no valid structure")
        + "; the row is skipped, and its prediction is empty"
        for index, text in enumerate(smiles)
        if not canonical[index]
    ]
    key_columns = [name for name in table.names if re.search(r"(^|[\W_])(id|name)$", name.lower())]
    key_columns = [n for n in key_columns if n not in columns and not is_vector(table[n])]
    return replace(
        table,
        names=table.names[:-1] if table.names[-1] == ATOM_POSITIONS else table.names,
        generated_ids=pa.array(molecule_ids, mask=molecule_ids < 0),
        key_columns=[*key_columns, *columns],
        notes=[*table.notes, *rejected_rows],
    )
