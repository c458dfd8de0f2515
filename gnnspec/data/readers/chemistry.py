"""RDKit computations on batches of SMILES. No result depends on atom order or atom maps."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import numpy as np

from gnnspec.data.dataset import Array, Categories, Column, Indices
from gnnspec.data.readers.descriptors import compute_descriptors
from gnnspec.data.readers.source import import_optional

BATCH_SIZE = 500
PARALLEL_MIN_MOLECULES = 5000
"""Below this SMILES count, worker process startup costs more than parallelism saves."""

# Each column's RDKit getter and dtype. None is an enumeration.
_Getters = dict[str, tuple[str, type | None]]
_ATOM_GETTERS: _Getters = {
    "element": ("GetSymbol", None),
    "degree": ("GetDegree", np.int16),
    "hydrogens": ("GetTotalNumHs", np.int16),
    "charge": ("GetFormalCharge", np.int16),
    "radicals": ("GetNumRadicalElectrons", np.int16),
    "hybridization": ("GetHybridization", None),
    "chirality": ("GetChiralTag", None),
    "aromatic": ("GetIsAromatic", bool),
    "ring": ("IsInRing", bool),
    "mass": ("GetMass", np.float64),
}
_BOND_GETTERS: _Getters = {
    "kind": ("GetBondType", None),
    "stereo": ("GetStereo", None),
    "conjugated": ("GetIsConjugated", bool),
    "ring": ("IsInRing", bool),
    "src": ("GetBeginAtomIdx", np.int32),
    "dst": ("GetEndAtomIdx", np.int32),
}
# RDKit stops at whitespace or a non-ASCII character, and would return the prefix's molecule.
_SMILES_PATTERN = re.compile(r"[!-~]+( +\|[^|]*\|)?")
_ATOM_MAP_PATTERN = re.compile(r":\d+\]")
_STEREO_PATTERN = re.compile(r"[@/\\]")
_REQUIRED_SYNTAX = {
    "charge": re.compile(r"\["),
    "radicals": re.compile(r"[\[*]"),
    "chirality": _STEREO_PATTERN,
    "stereo": _STEREO_PATTERN,
}
"""In a molecule whose canonical SMILES lacks the pattern, the column has its default value."""
_CIP_MAX_ITERATIONS = 1_250_000  # About 1 s; symmetric cage molecules take exponential time.


@dataclass
class MoleculeBatch:
    canonical_smiles: list[str]
    """Empty for a rejected SMILES."""
    atom_counts: Indices
    bond_counts: Indices
    atoms: dict[str, Column]
    bonds: dict[str, Column]
    """`src` and `dst` are atom indices within the molecule."""
    descriptors: Array | None

    @classmethod
    def concatenate(cls, batches: Sequence["MoleculeBatch"]) -> "MoleculeBatch":
        if len(batches) == 1:
            return batches[0]
        descriptors = [batch.descriptors for batch in batches if batch.descriptors is not None]
        return cls(
            [text for batch in batches for text in batch.canonical_smiles],
            np.concatenate([batch.atom_counts for batch in batches]),
            np.concatenate([batch.bond_counts for batch in batches]),
            _concatenate_columns([batch.atoms for batch in batches]),
            _concatenate_columns([batch.bonds for batch in batches]),
            np.vstack(descriptors) if descriptors else None,
        )

    def compute_endpoint_rows(self) -> Indices:
        """Return `[2, bond count]` row indices of `atoms`."""
        offsets = (self.atom_counts.cumsum() - self.atom_counts).repeat(self.bond_counts)
        return np.asarray(np.array([self.bonds["src"], self.bonds["dst"]]) + offsets)


def map_batches[T](function: Callable[[Sequence[str]], T], smiles: Sequence[str]) -> Iterator[T]:
    """Apply `function` to consecutive batches of `smiles`, on all cores if there are many."""
    batches = (smiles[start : start + BATCH_SIZE] for start in range(0, len(smiles), BATCH_SIZE))
    if len(smiles) < PARALLEL_MIN_MOLECULES:
        return map(function, batches)
    # loky's workers are new interpreters that do not import `__main__`, so the caller may have
    # running threads and needs no `__main__` guard.
    joblib = import_optional("joblib", "chem")
    parallel = joblib.Parallel(
        n_jobs=-1,
        backend="loky",
        return_as="generator",
        batch_size=1,
        initializer=_start_parent_watchdog,
        initargs=(os.getpid(),),
    )
    results: Iterator[T] = parallel(map(joblib.delayed(function), batches))
    return results


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit with the parent. A loky worker would outlive a killed parent by several minutes."""

    def monitor_parent_process() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # Only POSIX updates an orphan process's parent id.
        threading.Thread(target=monitor_parent_process, daemon=True).start()


def featurize_molecules(
    smiles: Sequence[str], use_chiral_tags: bool, with_descriptors: bool = False
) -> MoleculeBatch:
    """List the atoms and bonds of each molecule, in the order of its canonical SMILES."""
    chem = import_optional("rdkit.Chem", "chem")
    molecules: list[Any] = []
    texts: list[str] = []
    input_indices: list[int] = []
    with block_rdkit_logs():
        for text in smiles:
            molecule = parsed_molecule = _parse_smiles(text, chem)
            canonical = chem.MolToSmiles(parsed_molecule) if parsed_molecule else ""
            if canonical != text:
                molecule = canonical and chem.MolFromSmiles(canonical)
            molecules.append(molecule or None)
            texts.append(canonical if molecule else "")
            if molecule:
                atom_count = molecule.GetNumAtoms()
                input_indices += (
                    range(atom_count)
                    if canonical == text
                    else get_smiles_atom_order(parsed_molecule)[:atom_count]
                )
        atom_counts = [molecule.GetNumAtoms() if molecule else 0 for molecule in molecules]
        bond_counts = [molecule.GetNumBonds() if molecule else 0 for molecule in molecules]
        # RDKit's calls dominate the time, so each getter is mapped over the entire batch.
        atoms = _list_atoms_or_bonds(chem.Mol.GetAtomWithIdx, molecules, atom_counts)
        bonds = _list_atoms_or_bonds(chem.Mol.GetBondWithIdx, molecules, bond_counts)
        atom_values = _read_columns(chem.Atom, _ATOM_GETTERS, atoms, texts, atom_counts)
        bond_values = _read_columns(chem.Bond, _BOND_GETTERS, bonds, texts, bond_counts)
        if not use_chiral_tags:
            for molecule, text in zip(molecules, texts, strict=True):
                if _STEREO_PATTERN.search(text):
                    _assign_cip_labels(molecule)
            _apply_cip_labels(atoms, atom_values["chirality"], "")
            _apply_cip_labels(bonds, bond_values["stereo"], "STEREO")
        batch = MoleculeBatch(
            texts,
            np.array(atom_counts, np.int64),
            np.array(bond_counts, np.int64),
            _convert_columns(_ATOM_GETTERS, atom_values),
            _convert_columns(_BOND_GETTERS, bond_values),
            None,
        )
        batch.atoms["input_index"] = np.array(input_indices, np.int32)
        if with_descriptors:
            src, dst = batch.compute_endpoint_rows()
            batch.descriptors = compute_descriptors(
                molecules, batch.atom_counts, batch.atoms, batch.bonds | {"src": src, "dst": dst}
            )
    return batch


def compute_skeletons(smiles: Sequence[str]) -> list[str]:
    """Return each canonical SMILES without stereochemistry or isotopes; "" if it is invalid."""
    chem = import_optional("rdkit.Chem", "chem")
    with block_rdkit_logs():
        molecules = (_parse_smiles(text, chem) for text in smiles)
        return [chem.MolToSmiles(x, isomericSmiles=False) if x else "" for x in molecules]


def compute_scaffolds(smiles: Sequence[str]) -> list[str]:
    """Return each molecule's Bemis-Murcko scaffold as a canonical SMILES; "" if it is acyclic.

    It is that of the largest fragment, so that a salt has the scaffold of its parent.
    """
    return [text for batch in map_batches(_compute_batch_scaffolds, smiles) for text in batch]


def get_smiles_atom_order(molecule: Any) -> list[int]:
    """Return the atom indices of `molecule` in the order of the SMILES last written for it."""
    return list(json.loads(molecule.GetProp("_smilesAtomOutputOrder").replace(",]", "]")))


def block_rdkit_logs() -> Any:
    return import_optional("rdkit.rdBase", "chem").BlockLogs()


def _compute_batch_scaffolds(smiles: Sequence[str]) -> list[str]:
    murcko = import_optional("rdkit.Chem.Scaffolds.MurckoScaffold", "chem")
    chem = import_optional("rdkit.Chem", "chem")

    def get_largest_fragment(text: str) -> str:
        return max(
            sorted(text.split(".")),
            key=lambda fragment: chem.MolFromSmiles(fragment, sanitize=False).GetNumHeavyAtoms(),
        )

    with block_rdkit_logs():
        # Bracket atoms have fixed hydrogen counts, so remove stereo and isotopes before side
        # chains.
        fragments = (get_largest_fragment(x) if "." in x else x for x in compute_skeletons(smiles))
        return [murcko.MurckoScaffoldSmiles(smiles=text) for text in fragments]


def _parse_smiles(text: str, chem: Any) -> Any:
    if not _SMILES_PATTERN.fullmatch(text):
        return None
    # Maps are removed before parsing, since they affect which atoms count as stereocenters.
    return chem.MolFromSmiles(_ATOM_MAP_PATTERN.sub("]", text))


def _assign_cip_labels(molecule: Any) -> None:
    # If CIP labeling fails, keep the approximate labels that the parser assigned.
    with suppress(RuntimeError):
        labeler = import_optional("rdkit.Chem.rdCIPLabeler", "chem")
        labeler.AssignCIPLabels(molecule, maxRecursiveIterations=_CIP_MAX_ITERATIONS)


def _apply_cip_labels(items: list[Any], tags: list[Any], prefix: str) -> None:
    """Replace stereo tags, which are relative to neighbor order, with absolute CIP labels."""
    for index in list(compress(range(len(tags)), tags)):
        if items[index].HasProp("_CIPCode"):
            tags[index] = prefix + items[index].GetProp("_CIPCode").upper()


def _list_atoms_or_bonds(get_item: Any, molecules: list[Any], counts: list[int]) -> list[Any]:
    groups = zip(molecules, counts, strict=True)
    return list(chain.from_iterable(map(get_item, repeat(x), range(n)) for x, n in groups))


def _read_columns(
    rdkit_class: Any, getters: _Getters, items: list[Any], smiles: list[str], counts: list[int]
) -> dict[str, list[Any]]:
    columns = {}
    for name, (method, _) in getters.items():
        getter = getattr(rdkit_class, method)
        if (pattern := _REQUIRED_SYNTAX.get(name)) is None:
            columns[name] = list(map(getter, items))
            continue
        column: list[Any] = []
        default = None
        for text, count in zip(smiles, counts, strict=True):
            group = items[len(column) : len(column) + count]
            if not group or pattern.search(text):
                column += map(getter, group)
            else:
                default = getter(group[0]) if default is None else default
                column += repeat(default, count)
        columns[name] = column
    return columns


def _convert_columns(getters: _Getters, columns: dict[str, list[Any]]) -> dict[str, Column]:
    arrays: dict[str, Column] = {}
    for name, (_, dtype) in getters.items():
        values = columns[name]
        if dtype is None:
            codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
            arrays[name] = Categories(
                np.fromiter(map(codes.__getitem__, values), np.int16, len(values)),
                tuple(getattr(value, "name", value) for value in codes),
            )
        else:
            arrays[name] = np.fromiter(values, dtype, len(values))
    return arrays


def _concatenate_columns(tables: Sequence[dict[str, Any]]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name in tables[0]:
        chunks = [table[name] for table in tables]
        if isinstance(chunks[0], Categories):
            names = tuple(dict.fromkeys(value for chunk in chunks for value in chunk.names))
            codes = [np.array(list(map(names.index, x.names)), np.int16)[x.codes] for x in chunks]
            columns[name] = Categories(np.concatenate(codes), names)
        else:
            columns[name] = np.concatenate(chunks)
    return columns
