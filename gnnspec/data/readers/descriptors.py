"""Whole-molecule descriptors, bit-identical to RDKit's.

RDKit computes three of them by SMARTS matching, which takes longer than all other featurization.
These are computed from the atom and bond arrays of a batch instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gnnspec.data.dataset import Array, Categories, Column, Indices, Mask
from gnnspec.data.readers.source import import_optional

DESCRIPTORS = (
    "MolLogP",
    "MolMR",
    "TPSA",
    "MolWt",
    "HeavyAtomCount",
    "NumHDonors",
    "NumHAcceptors",
    "NumRotatableBonds",
    "NumHeteroatoms",
    "RingCount",
    "NumAromaticRings",
    "FractionCSP3",
)
_VECTORIZED_DESCRIPTORS = ("MolLogP", "MolMR", "NumRotatableBonds")
_MAX_CACHED_ENVIRONMENTS = 50_000
# RDKit stops at 1,000 matches of a pattern, and an atom of degree 4 can match in 24 ways.
_MAX_ATOMS, _MAX_QUATERNARY_ATOMS = 100, 40

_Contributions = tuple[float, ...]
"""The logP and molar refractivity of an atom, then those of each of its implicit hydrogens."""
_cached_contributions: dict[int, _Contributions] = {}


def compute_descriptors(
    molecules: Sequence[Any],
    atom_counts: Indices,
    atoms: Mapping[str, Column],
    bonds: Mapping[str, Column],
) -> Array:
    """Return `DESCRIPTORS` for each molecule, and zeros for None. Bonds index rows of `atoms`."""
    library = import_optional("rdkit.Chem.Descriptors", "chem")
    molecule_indices = np.arange(len(molecules)).repeat(atom_counts)
    quaternary_counts = np.bincount(
        molecule_indices, np.asarray(atoms["degree"]) >= 4, len(molecules)
    )
    requires_rdkit = (atom_counts > _MAX_ATOMS) | (quaternary_counts > _MAX_QUATERNARY_ATOMS)
    requires_rdkit[molecule_indices[_match_categories(atoms["element"], ["H"])]] = True
    values = np.zeros((len(molecules), len(DESCRIPTORS)), np.float32)
    log_p, refractivity, rotatable = map(DESCRIPTORS.index, _VECTORIZED_DESCRIPTORS)
    keys = np.where(requires_rdkit[molecule_indices], 0, _hash_environments(atoms, bonds))
    values[:, log_p], values[:, refractivity] = _sum_crippen_contributions(
        molecules, molecule_indices, keys, np.asarray(atoms["hydrogens"])
    )
    rotatable_molecule_indices = molecule_indices[
        np.asarray(bonds["src"])[_mark_rotatable_bonds(atoms, bonds)]
    ]
    values[:, rotatable] = np.bincount(rotatable_molecule_indices, minlength=len(molecules))
    valid_rows, rdkit_rows = (np.flatnonzero(x).tolist() for x in (atom_counts, requires_rdkit))
    for index, name in enumerate(DESCRIPTORS):
        if rows := rdkit_rows if name in _VECTORIZED_DESCRIPTORS else valid_rows:
            function = getattr(library, name)
            values[rows, index] = [function(molecules[row]) for row in rows]
    return values


def _mark_rotatable_bonds(atoms: Mapping[str, Column], bonds: Mapping[str, Column]) -> Mask:
    """Evaluate RDKit's strict definition, for molecules whose hydrogens are all implicit."""
    endpoints = np.array([bonds["src"], bonds["dst"]])
    degrees, is_aliphatic = np.asarray(atoms["degree"]), ~np.asarray(atoms["aromatic"])

    def match_elements(*symbols: str) -> Mask:
        return _match_categories(atoms["element"], symbols)

    def count_neighbors(bond_mask: Mask, neighbor_mask: Mask) -> Array:
        matches = endpoints[bond_mask & neighbor_mask[endpoints[::-1]]]
        return np.bincount(matches, minlength=len(degrees))

    is_single, is_double, is_triple, is_default = (
        _match_categories(bonds["kind"], kinds)
        for kinds in (("SINGLE",), ("DOUBLE",), ("TRIPLE",), ("SINGLE", "AROMATIC"))
    )
    is_acyclic, is_carbon = ~np.asarray(bonds["ring"]), match_elements("C") & is_aliphatic
    is_methyl = is_carbon & (np.asarray(atoms["hydrogens"]) == 3)
    is_excluded = (degrees == 1) | is_methyl
    is_excluded[endpoints[:, is_triple]] = True
    for is_substituent in (is_methyl, *map(match_elements, ("F", "Cl", "Br"))):
        is_excluded |= is_carbon & (count_neighbors(is_default, is_substituent) >= 3)

    is_heteroatom = match_elements("N", "O", "S") & is_aliphatic
    is_acyl = is_carbon & (degrees == 3) & (count_neighbors(is_double, is_heteroatom) > 0)
    is_donor = match_elements("N") | is_heteroatom & ~(match_elements("S") & (degrees == 1))
    is_amide_bond = (is_acyl[endpoints] & is_donor[endpoints[::-1]]).any(axis=0)
    is_in_amide = np.zeros(len(degrees), bool)
    is_in_amide[endpoints[:, is_amide_bond & is_single & is_acyclic]] = True

    is_rigid = is_excluded[endpoints].any(axis=0) | is_in_amide[endpoints].all(axis=0)
    return np.asarray(is_default & is_acyclic & ~is_rigid)


def _match_categories(column: Column, names: Sequence[str]) -> Mask:
    assert isinstance(column, Categories)
    return np.array([name in names for name in column.names], bool).take(column.codes)


def _sum_crippen_contributions(
    molecules: Sequence[Any], molecule_indices: Indices, keys: Array, hydrogen_counts: Array
) -> list[Array]:
    """Return logP and molar refractivity, skipping atoms whose entry in `keys` is 0.

    `molecule_indices` maps each atom to its molecule. RDKit assigns atom types only for molecules
    with an uncached environment key.
    """
    unique_keys, first_atoms, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if len(_cached_contributions) > _MAX_CACHED_ENVIRONMENTS:
        _cached_contributions.clear()
    unique_contributions = []
    for key, molecule_index in zip(
        unique_keys.tolist(), molecule_indices[first_atoms].tolist(), strict=True
    ):
        if (contribution := _cached_contributions.get(key) if key else (0.0,) * 4) is None:
            rows = slice(*molecule_indices.searchsorted([molecule_index, molecule_index + 1]))
            values = _compute_contributions(molecules[molecule_index], hydrogen_counts[rows])
            entries = dict(zip(keys[rows].tolist(), values, strict=True))
            _cached_contributions.update(entries)
            contribution = entries[key]
        unique_contributions.append(contribution)
    contributions = np.reshape(unique_contributions, (-1, 2, 2))[inverse]
    # RDKit's order of summation, which determines the rounding: atoms, then implicit hydrogens.
    terms = np.vstack([contributions[:, 0], contributions[:, 1].repeat(hydrogen_counts, axis=0)])
    segments = np.concatenate([molecule_indices, molecule_indices.repeat(hydrogen_counts)])
    return [np.bincount(segments, column, len(molecules)) for column in terms.T]


def _compute_contributions(molecule: Any, hydrogen_counts: Array) -> list[_Contributions]:
    chem = import_optional("rdkit.Chem", "chem")
    library = import_optional("rdkit.Chem.rdMolDescriptors", "chem")
    # `AddHs` appends the hydrogens of each atom in turn.
    values = library._CalcCrippenContribs(chem.AddHs(molecule), force=True)
    first_hydrogens = len(hydrogen_counts) + hydrogen_counts.cumsum() - hydrogen_counts
    return [
        (*values[atom], *(values[first] if hydrogen_counts[atom] else (0.0, 0.0)))
        for atom, first in enumerate(first_hydrogens.tolist())
    ]


def _hash_environments(atoms: Mapping[str, Column], bonds: Mapping[str, Column]) -> Array:
    """Hash the properties of each atom and its hydrogens that Wildman-Crippen patterns match."""
    src, dst = np.asarray(bonds["src"]), np.asarray(bonds["dst"])
    senders, receivers = np.concatenate([src, dst]), np.concatenate([dst, src])
    kinds, elements = (
        np.tile(_hash_categories(bonds["kind"]), 2),
        _hash_categories(atoms["element"]),
    )

    def add_neighbors(keys: Array, neighbor_keys: Array) -> Array:
        sums = _mix_bits(keys)
        np.add.at(sums, receivers, _mix_bits(neighbor_keys[senders] + kinds))
        return sums

    flags = 2 * np.asarray(atoms["charge"]) + np.asarray(atoms["aromatic"])
    labels = _mix_bits(elements + flags.astype(np.uint64))
    keys = add_neighbors(labels + np.asarray(atoms["hydrogens"], np.uint64), labels)
    # The pattern radius is two bonds for oxygen, and one bond for any other atom.
    return np.where(_match_categories(atoms["element"], ["O"]), add_neighbors(keys, keys), keys)


def _hash_categories(column: Column) -> Array:
    """Return uint64 codes that are the same in every batch of this process."""
    assert isinstance(column, Categories)
    return np.array(list(map(hash, column.names)), np.int64).view(np.uint64).take(column.codes)


def _mix_bits(values: Array) -> Array:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(values ^ (values >> np.uint64(32)))
