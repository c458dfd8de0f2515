"""Extended XYZ files and ASE objects."""

import gzip

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from gnnspec.data import DataError, read_dataset
from gnnspec.data.readers import open_source
from tests.support.backends import compile_text

PROPERTIES = "Properties=species:S:1:pos:R:3:forces:R:3"
LATTICE = 'Lattice="4 0 0 1 5 0 0 0 6"'
SLAB = f"""2
{LATTICE} {PROPERTIES} energy=-4209.4657843 pbc="T T F" id=first
O 0 0 0.5 1 2 3
H 0 0 1.5 -1 -2 -3
"""
ATOM = "1\nan isolated atom\nH 7 8 9\n"


def read_column(path, table, name):
    return open_source(path)[table][name].to_pylist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xyz", (SLAB + ATOM).encode()),
        ("a.extxyz", f"\n{SLAB}\n\n{ATOM}\n".encode()),
        ("a.XYZ", (SLAB + ATOM).replace("\n", "\r\n").rstrip().encode("utf-8-sig")),
        ("a.xyz.gz", gzip.compress((SLAB + ATOM).encode(), mtime=0)),
    ],
    ids=["plain", "blank-lines", "windows", "gzip"],
)
def test_reads_labels_cells_and_missing_values(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    assert read_column(path, "nodes", "graph") == [0, 0, 1]
    assert read_column(path, "nodes", "element") == ["O", "H", "H"]
    assert read_column(path, "nodes", "position") == [[0, 0, 0.5], [0, 0, 1.5], [7, 8, 9]]
    assert read_column(path, "nodes", "forces") == [[1, 2, 3], [-1, -2, -3], None]
    assert read_column(path, "graphs", "energy") == [-4209.4657843, None]
    assert read_column(path, "graphs", "cell") == [[4, 0, 0, 1, 5, 0, 0, 0, 0], [0] * 9]
    assert read_column(path, "graphs", "original id") == ["first", None]


def test_infers_split_from_file_names(tmp_path):
    for name, count in {"test_300K": 1, "train": 2, "valid": 1, "isolated": 1}.items():
        (tmp_path / f"{name}.xyz").write_text(SLAB * count, encoding="utf-8")
    assert read_column(tmp_path, "graphs", "split") == ["train", "train", "val", "test"]
    assert list(open_source(tmp_path).unread_files) == ["isolated.xyz"]


def test_reads_ase_objects_with_calculator_results():
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 1]], cell=[3, 3, 3], pbc=True)
    atoms.calc = SinglePointCalculator(atoms, energy=-1.5, stress=[1, 2, 3, 4, 5, 6])
    assert read_column([atoms, atoms], "graphs", "energy") == [-1.5, -1.5]
    assert read_column(atoms, "graphs", "stress") == [[1, 6, 5, 6, 2, 4, 5, 4, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no frames"),
        (SLAB + "3\n\nH 0 0 0\n", "line 5: the frame has 3 atoms, but the file ends after 1"),
        (SLAB + "H 0 0 0\n", "line 5: expected a frame's atom count"),
        (SLAB + ATOM.replace("8", "x"), "lines 5 to 7: invalid frame"),
        (SLAB + ATOM.replace("H", "Qq"), "lines 5 to 7: invalid frame: unknown element"),
        (ATOM + SLAB.replace("1 5 0", "8 0 0"), "line 5: `pbc` marks directions"),
        (SLAB + ATOM.replace("8", "nan"), "line 7, column `position`"),
    ],
)
def test_reports_the_line_of_an_invalid_frame(tmp_path, text, message):
    (path := tmp_path / "a.xyz").write_text(text, encoding="utf-8")
    spec = "graph { node atom { position: float[3] } }\nmodel M { output x = atom.position }"
    program = compile_text(tmp_path, spec).program
    with pytest.raises(DataError, match=message):
        read_dataset(path, program.schema, program.interface)


def test_radius_search_uses_sdf_coordinates(tmp_path):
    from rdkit import Chem

    molecule = Chem.MolFromSmiles("OCN")
    conformer = Chem.Conformer(3)
    conformer.SetPositions(np.array([[0, 0, 0], [1.5, 0, 0], [1.5, 0, 2]]))
    molecule.AddConformer(conformer)
    (path := tmp_path / "a.sdf").write_text(Chem.MolToMolBlock(molecule) + "$$$$\n", "utf-8")
    model = compile_text(
        tmp_path,
        """graph { node atom { position: float[3] } }
        model M { output total = pool(norm(displacement(radius(atom.position, 2.2))), sum) }""",
    )
    dataset = read_dataset(path, model.program.schema, model.interface)
    feed = {"atom.position": np.float32(dataset.get_column("atom.position"))}
    total = model(feed | {"atom.batch": np.zeros(3, np.int64), "global.count": 1})["total"]
    assert total.item() == pytest.approx(2 * (1.5 + 2))
