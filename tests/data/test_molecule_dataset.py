"""`MoleculeDatasetBuilder` produces the same feed as the general loader."""

import numpy as np
import pytest

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import DataError, Tensors, read_dataset
from gnnspec.data.encoding import build_identity_encoding
from gnnspec.data.molecule_dataset import MoleculeDatasetBuilder
from gnnspec.data.readers.molecules import MoleculeOptions, open_molecules, read_molecules
from gnnspec.data.table import Table
from gnnspec.runtime.binding import Binding

SPEC = """graph {
  node atom { features: float[44], mass: float }
  edge bond: atom ARROW atom { features: float[10] }
  global { descriptors: float[12], temperature: float }
}
model M {
  h = pass bond { message concat(ATOMS[src], bond.features) aggregate sum }
  output p = concat(pool(h, sum), global.descriptors, global.temperature)
}"""
COLUMNS = {
    "name": list("abcdef"),
    "smiles": ["OCC", "C1CC", "[Na+].[Cl-]", "N[C@@H](C)C(=O)O", " CCO ", "c1ccccc1"],
    "temperature": [300, None, 280, 290, 270, 310],
}


def create_builder(directory, arrow="--", atoms="atom.features"):
    (directory / "m.gnn").write_text(SPEC.replace("ARROW", arrow).replace("ATOMS", atoms))
    program = check_file(directory / "m.gnn")
    return program, MoleculeDatasetBuilder(program.schema, program.interface, Binding())


@pytest.mark.parametrize(("arrow", "use_chiral_tags"), [("--", False), ("->", True)])
def test_equals_the_general_loader(tmp_path, arrow, use_chiral_tags):
    program, builder = create_builder(tmp_path, arrow)
    table = Table.from_columns("m.csv", COLUMNS)
    options = MoleculeOptions("smiles", use_chiral_tags)
    assert builder.is_supported
    actual = builder.build_dataset(read_molecules(table, options))
    expected = read_dataset(open_molecules(table, options), program.schema, program.interface)
    encoding = build_identity_encoding(program.schema, program.interface)
    feeds = [Tensors(x, program.interface, encoding).build_feed() for x in (actual, expected)]
    np.testing.assert_equal(*feeds)
    np.testing.assert_equal(actual.graphs.original_order, expected.graphs.original_order)
    assert (actual.graphs.keys, actual.notes) == (expected.graphs.keys, expected.notes)


def test_validates_the_columns_of_rows(tmp_path):
    table = Table.from_columns("m.csv", COLUMNS | {"temperature": [1, 2, 3, None, 5, 6]})
    with pytest.raises(DataError, match="row 4, column `temperature`: the value is missing"):
        create_builder(tmp_path)[1].build_dataset(read_molecules(table, MoleculeOptions()))


def test_builder_flags_unsupported_atom_columns(tmp_path):
    assert not create_builder(tmp_path, atoms="atom.mass")[1].is_supported
