"""Edge tables as R, spreadsheets, NumPy and Gephi export them."""

import pytest

from gnnspec.data import DataError
from gnnspec.data.cells import read_ids
from gnnspec.data.readers import open_source


def read_edges(directory, text, name="edges.csv"):
    (path := directory / name).write_text(text)
    table = open_source(path)["edges"]
    endpoints = (read_ids(table, column).to_pylist() for column in table.find_endpoint_columns())
    return list(zip(*endpoints, strict=True)), table.undirected


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("NA", "marks a missing id"),
        ("NULL", "marks a missing id"),
        ("1.23457E+17", "was rounded"),
        ("2;3", "is a list"),
    ],
)
def test_rejects_malformed_id_in_integer_column(tmp_path, cell, message):
    with pytest.raises(DataError, match=f"row 3, column `dst`: `.*` {message}"):
        read_edges(tmp_path, f"src,dst\n1,2\n3,{cell}\n")


def test_reads_ids_that_mix_integers_and_floats(tmp_path):
    assert read_edges(tmp_path, "src,dst\n1,2\n2.0,3.0\n")[0] == [(1, 2), (2, 3)]
    assert read_edges(tmp_path, "src,dst\nUS,NA\n1,2\nFR,DE\n")[0][0] == ("US", "NA")


def test_rejects_transposed_edge_list(tmp_path):
    with pytest.raises(DataError, match="as an `edge_index` does"):
        read_edges(tmp_path, "0 1 2 3\n1 2 3 0\n", "edges.txt")


def test_applies_gephi_edge_types(tmp_path):
    text = "Source,Target,Type\na,b,Undirected\nb,c,{}\n"
    assert read_edges(tmp_path, text.format("Undirected")) == ([("a", "b"), ("b", "c")], True)
    expected = [("a", "b"), ("b", "a"), ("b", "c")]
    assert read_edges(tmp_path, text.format("Directed")) == (expected, False)


@pytest.mark.parametrize(
    "text", ['"src", "dst"\n"a", "b"\n"b", "c"\n', "\ufeffsrc,dst\na,b\n\ufeffsrc,dst\nb,c\n"]
)
def test_spaced_quotes_and_repeated_byte_order_marks_add_no_node(tmp_path, text):
    assert read_edges(tmp_path, text)[0] == [("a", "b"), ("b", "c")]
