"""The random-walk and Laplacian encodings that the loader computes."""

import benchmarks.pyg_compatibility

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import AddLaplacianEigenvectorPE, AddRandomWalkPE

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import DataError, read_dataset
from gnnspec.data.positional import MAX_NODES
from gnnspec.runtime.binding import Binding
from gnnspec.training.setup import load_training_data

SPEC = """
graph {
  node item { walk: float[5] from "@random_walk", spectrum: float[3] from "@laplacian" }
  edge link: item -- item
}
model M {
  h = linear(concat(item.walk, item.spectrum), 4)
  output h = h
  %s
}
%s
"""
# The smallest asymmetric graph has 6 nodes. This graph has 7.
ASYMMETRIC = np.array([[0, 1, 2, 3, 4, 2, 1], [1, 2, 3, 4, 5, 6, 6]])


def check_spec(directory, output="", train=""):
    (path := directory / "model.gnn").write_text(SPEC % (output, train), encoding="utf-8")
    return check_file(path)


def make_tables(index, node_count):
    return {"nodes": {"id": range(node_count)}, "edges": {"src": index[0], "dst": index[1]}}


def read_encodings(directory, tables, binding=None):
    program = check_spec(directory)
    dataset = read_dataset(tables, program.schema, program.interface, binding=binding)
    return dataset.get_column("item.walk"), dataset.get_column("item.spectrum")


def test_encodings_match_pyg_up_to_the_sign_convention(tmp_path):
    walk, spectrum = read_encodings(tmp_path, make_tables(ASYMMETRIC, 7))
    graph = Data(edge_index=torch.tensor(np.hstack([ASYMMETRIC, ASYMMETRIC[::-1]])), num_nodes=7)
    np.testing.assert_allclose(walk, AddRandomWalkPE(5)(graph).random_walk_pe, atol=1e-6)
    transform = AddLaplacianEigenvectorPE(3, is_undirected=True)
    expected = transform(graph).laplacian_eigenvector_pe.numpy()
    expected *= np.sign(expected[np.abs(expected).argmax(0), range(3)])
    np.testing.assert_allclose(spectrum, expected, atol=1e-5)


def test_encodings_of_an_asymmetric_graph_are_independent_of_ids(tmp_path):
    expected = np.hstack(read_encodings(tmp_path, make_tables(ASYMMETRIC, 7)))
    for seed in range(4):
        ids = np.random.default_rng(seed).permutation(7)
        actual = np.hstack(read_encodings(tmp_path, make_tables(ids[ASYMMETRIC[:, ::-1]], 7)))
        np.testing.assert_allclose(actual[ids], expected, atol=1e-6)


def test_repeated_eigenvalues_small_graphs_and_isolated_nodes(tmp_path):
    tables = {
        "nodes": {"id": range(5), "graph": [0, 0, 0, 0, 1]},
        "edges": {"src": [0, 1, 2, 3], "dst": [1, 2, 3, 0]},
    }
    walk, spectrum = read_encodings(tmp_path, tables)
    np.testing.assert_array_equal(walk, [[0, 0.5, 0, 0.5, 0]] * 4 + [[0] * 5])
    a = 0.5**0.5
    square = [[a, 0, 0.5], [0, a, -0.5], [-a, 0, 0.5], [0, -a, -0.5]]
    np.testing.assert_allclose(spectrum, [*square, [1, 0, 0]], atol=1e-6)


def test_sign_convention_is_stored_and_checked(tmp_path):
    read_encodings(tmp_path, make_tables(ASYMMETRIC, 7), binding := Binding())
    assert binding.decisions["item"]["eigenvector basis"] == "largest entry positive"
    binding.decisions["item"]["eigenvector basis"] = "other"
    with pytest.raises(DataError, match="unknown sign convention"):
        read_encodings(tmp_path, make_tables(ASYMMETRIC, 7), binding)


def test_rejects_oversized_graphs_and_link_leaks(tmp_path):
    with pytest.raises(DataError, match="up to 4,096 nodes"):
        read_encodings(tmp_path, make_tables(ASYMMETRIC, MAX_NODES + 1))
    program = check_spec(
        tmp_path,
        "p = pairs(link)\noutput score = dot(h[p.src], h[p.dst])",
        "train { predict link from score }",
    )
    with pytest.raises(DataError, match="would leak the held-out links of `link`"):
        load_training_data(program, make_tables(ASYMMETRIC, 7))
