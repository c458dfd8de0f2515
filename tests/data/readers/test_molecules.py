"""A molecule's tensors, key and scaffold are independent of its SMILES representation."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv
from rdkit import Chem
from rdkit.Chem import Descriptors

from gnnspec.data import DataError
from gnnspec.data.readers import open_source
from gnnspec.data.readers.chemistry import compute_scaffolds, featurize_molecules
from gnnspec.data.readers.descriptors import DESCRIPTORS
from gnnspec.data.readers.molecules import MoleculeOptions

L_ALANINE, D_ALANINE = "C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O"
STEREOISOMERS = [
    (L_ALANINE, D_ALANINE),
    ("F/C=C/Cl", "F/C=C\\Cl"),
    ("C[C@H]1CC[C@@H](C)CC1", "C[C@H]1CC[C@H](C)CC1"),
    ("C[S@](=O)c1ccccc1", "C[S@@](=O)c1ccccc1"),
    ("OC[C@H]1O[C@@H](O)[C@H](O)[C@@H](O)[C@@H]1O", "OC[C@H]1O[C@H](O)[C@H](O)[C@@H](O)[C@@H]1O"),
    ("C/C=C/C=C\\[C@H](O)c1cc[nH]c1.[Na+]", "C/C=C/C=C/[C@H](O)c1cc[nH]c1.[Na+]"),
]


def open_smiles(*smiles, **options):
    return open_source(pa.table({"smiles": smiles}), MoleculeOptions(**options))


def read_features(source):
    columns = {
        "nodes": ["features"],
        "edges": ["src", "dst", "features"],
        "graphs": ["descriptors"],
    }
    return [source[key][name].to_pylist() for key, names in columns.items() for name in names]


def list_equivalent_smiles(smiles):
    molecule = Chem.MolFromSmiles(smiles)
    spellings = list(Chem.MolToRandomSmilesVect(molecule, 6, randomSeed=1))
    spellings.append(Chem.MolToSmiles(Chem.AddHs(molecule), kekuleSmiles=True))
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(50 - atom.GetIdx())
    return [*spellings, Chem.MolToSmiles(molecule)]


@pytest.mark.parametrize(("smiles", "isomer"), STEREOISOMERS)
def test_features_depend_on_stereo_but_not_on_notation(smiles, isomer):
    expected = open_smiles(smiles)
    for spelling in list_equivalent_smiles(smiles):
        source = open_smiles(spelling)
        assert (source.smiles, read_features(source)) == (expected.smiles, read_features(expected))
    # Sums are invariant to the atom order.
    sums = [
        [
            np.sum(source[name]["features"].to_pylist(), 0).round(3).tolist()
            for name in ("nodes", "edges")
        ]
        for source in (expected, open_smiles(isomer))
    ]
    assert sums[0] != sums[1]


def generate_smiles(rng, depth=0):
    """A random tree of groups, which may have an invalid valence."""
    groups = "C C C N O O S P F Cl B [2H] [N+] [O-] [S+] [Si] * C(=O) C(=N) C(F)(F)F C(C)(C)C"
    text = rng.choice([*groups.split(), "c1ccncc1", "n1cccc1", "C1OC1"])
    while depth < 3 and rng.random() < 0.3:
        text += f"({rng.choice(['', '', '', '=', '#', '->'])}{generate_smiles(rng, depth + 1)})"
    return text + (generate_smiles(rng, depth + 1) if depth < 3 else "")


def test_descriptors_are_bit_identical_to_rdkit(shared_data):
    rng = np.random.default_rng(0)
    esol = csv.read_csv(shared_data / "esol" / "delaney-processed.csv")["smiles"].to_pylist()
    # RDKit truncates pattern matching at 1,000 matches for the first two molecules.
    smiles = ["C" * 600, "C" + "C(C)(C)" * 45, *(generate_smiles(rng) for _ in range(900))]
    batch = featurize_molecules([*smiles, *esol[::6]], False, with_descriptors=True)
    assert len(set(batch.canonical_smiles)) > 300
    for text, actual in zip(batch.canonical_smiles, batch.descriptors, strict=True):
        molecule = Chem.MolFromSmiles(text)
        expected = [getattr(Descriptors, name)(molecule) if text else 0 for name in DESCRIPTORS]
        assert actual.tolist() == np.float32(expected).tolist(), text


def test_labels_stereo_by_cip_rules():
    assert "S" in open_smiles("N[C@@H](C)C(=O)O")["nodes"]["chirality"].to_pylist()
    assert "R" in open_smiles(D_ALANINE)["nodes"]["chirality"].to_pylist()
    assert "STEREOE" in open_smiles("C(\\F)=C/Cl")["edges"]["stereo"].to_pylist()


@pytest.mark.parametrize("smiles", [pair[1] for pair in STEREOISOMERS])
def test_format_1_encoding_has_tags_of_canonical_smiles(smiles):
    canonical = Chem.MolFromSmiles(Chem.CanonSmiles(smiles))
    tags = [int(atom.GetChiralTag()) for atom in canonical.GetAtoms()]
    for spelling in list_equivalent_smiles(smiles)[:3]:
        source = open_smiles(spelling, use_chiral_tags=True)
        features = np.array(source["nodes"]["features"].to_pylist())
        assert (features[:, 39] + 2 * features[:, 40]).tolist() == tags
        bonds = zip(*(source["edges"][name].to_pylist() for name in ("src", "dst")), strict=True)
        written = Chem.MolFromSmiles(spelling)
        assert all(written.GetBondBetweenAtoms(*bond) for bond in bonds)


@pytest.mark.parametrize(
    "text", ["CCCC CCO", "I do not know", "CC\tO", "CC\nO", "CCO\u2013", "N/A"]
)
def test_rejects_valid_smiles_prefix_with_trailing_text(text):
    source = open_smiles(text, "C[C@H](N)O |&1:1|")
    assert len(source.smiles) == 1
    assert f"RDKit rejects `{text}`" in source["graphs"].notes[0]


def test_scaffolds_ignore_notation_and_side_chains():
    benzenes = [*list_equivalent_smiles("Cc1ccccc1"), "[13cH]1ccccc1O"]
    rings = [*list_equivalent_smiles("C[C@H]1CC[C@@H](C)CC1"), "C1CCCCC1"]
    assert set(compute_scaffolds(benzenes)) == {"c1ccccc1"}
    assert set(compute_scaffolds(rings)) == {"C1CCCCC1"}
    parent = "CCCCCCCCN1CCCCC1"
    salts = [f"{parent}.Cl", f"Cc1ccc(S(=O)(=O)O)cc1.{parent}"]
    assert set(compute_scaffolds([parent, *salts])) == {"C1CCNCC1"}
    assert compute_scaffolds(["[CH3:1][OH:2]"]) == [""]


def test_reads_stored_smiles_column():
    table = pa.table({"solvent smiles": ["O"], "solute smiles": ["CC"]})
    assert open_source(table, MoleculeOptions("solute smiles")).smiles == ["CC"]
    with pytest.raises(DataError, match="no column `solute smiles`"):
        open_source(table.select([0]), MoleculeOptions("solute smiles"))


@pytest.mark.parametrize(
    "text",
    [
        "CCO ethanol\nCC(=O)O acetic acid\n",
        "# Comment\nCCO\tethanol\t1\n\nCC(=O)O\tacetic acid\t2\n",
        "SMILES Name\nCCO ethanol\nCC(=O)O acetic acid",
        "CCO,ethanol\nCC(=O)O,acetic acid\n",
    ],
)
def test_reads_smiles_file(tmp_path, text):
    (tmp_path / "m.smi").write_text(text)
    for path in (tmp_path, tmp_path / "m.smi"):
        source = open_source(path)
        names = source["graphs"][source["graphs"].find_column("name")].to_pylist()
        assert (source.smiles, names) == (["CC(=O)O", "CCO"], ["ethanol", "acetic acid"])


def test_reads_sample_smiles_file(shared_data):
    source = open_source(shared_data.parent / "faults" / "molecules.smi")
    assert source.smiles == ["CC(=O)O", "CCO", "c1ccccc1"]


def test_reads_sdf_with_fields_and_coordinates(tmp_path):
    with Chem.SDWriter(str(tmp_path / "m.sdf")) as writer:
        for name, smiles in [("ala", L_ALANINE), ("bad", "C(C)(C)(C)(C)C"), ("methanol", "OC")]:
            molecule = Chem.MolFromSmiles(smiles, sanitize=name != "bad")
            molecule.SetProp("_Name", name)
            molecule.SetProp("y", str(len(name)))
            if name == "methanol":
                conformer = Chem.Conformer(2)
                conformer.SetPositions(np.array([[1.0, 2, 3], [4, 5, 6]]))
                molecule.AddConformer(conformer)
            writer.write(molecule)
    with (tmp_path / "m.sdf").open("a") as file:
        file.write("\n\n")
    source = open_source(tmp_path / "m.sdf")
    assert source.smiles == ["CO", Chem.CanonSmiles(L_ALANINE)]
    assert source["graphs"].names == ["name", "y", "smiles", "descriptors"]
    assert source["graphs"]["y"].to_pylist() == ["3", None, "8"]
    assert "record 2" in source["graphs"].notes[0]
    atoms = source["nodes"]
    assert atoms["element"].to_pylist()[-2:] == ["C", "O"]
    assert atoms["position"].to_pylist()[-2:] == [[4, 5, 6], [1, 2, 3]]


PARALLEL_SCRIPT = """
import os, signal, joblib, pyarrow
from gnnspec.data.readers import chemistry, open_source
print("started")
def read_molecules():
    source = open_source(pyarrow.table({"smiles": ["C" * n + "O" for n in range(9)] + ["?"]}))
    return source.smiles, source["nodes"]["features"], source["graphs"]["descriptors"]
expected = read_molecules()
chemistry.BATCH_SIZE = chemistry.PARALLEL_MIN_MOLECULES = 3
print(read_molecules() == expected, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_featurizes_in_parallel_from_script_without_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(PARALLEL_SCRIPT)
    command = [sys.executable, str(tmp_path / "script.py")]
    # The pipes close only after the killed script's worker processes have exited.
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["started", "True"], result.stderr


def test_several_smiles_columns_form_one_graph():
    solutes = ["OCC", "N", "C1CC", *["C"] * 4]
    table = pa.table({"solute": solutes, "solvent": ["C=O", *["O"] * 6], "note": ["C"] * 7})
    source = open_source(table)
    graph = source["graphs"].generated_ids[0].as_py()
    atoms, bonds = (
        [row for row in pa.table({n: x[n] for n in x.names}).to_pylist() if row["graph"] == graph]
        for x in (source["nodes"], source["edges"])
    )
    assert [(a["id"], a["element"], a["component"]) for a in atoms] == [
        *((0, "C", "solute"), (1, "C", "solute"), (2, "O", "solute")),
        *((3, "C", "solvent"), (4, "O", "solvent")),
    ]
    assert [(bond["src"], bond["dst"]) for bond in bonds] == [(0, 1), (1, 2), (3, 4)]
    assert source["nodes"].count == 5 + 2 * 5, "the solvent of the rejected row is dropped"
    descriptors = source["graphs"]["descriptors"][0].as_py()
    assert descriptors[3::12] == pytest.approx([46.069, 30.026], abs=1e-3)


def test_names_and_other_notations_are_not_components():
    columns = {"smiles": ["C[C@H](N)O", "CC"], "canonical smiles": ["CC(N)O", "CC"]}
    source = open_source(pa.table(columns | {"solvent": ["water", "CO"]}))
    assert "component" not in source["nodes"].names
