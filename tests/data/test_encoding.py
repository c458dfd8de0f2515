"""Vocabulary encoding, and prediction tables with the original ids and class names."""

import csv
import json

import numpy as np
import pytest
from pyarrow import parquet

from gnnspec.data import (
    DataError,
    Encoding,
    Tensors,
    build_link_table,
    read_dataset,
    read_pairs,
    write_tables,
)
from gnnspec.runtime.binding import lookup_class_codes

GRAPH = "node n { kind: class, label: class }"
CLASSIFIER = (GRAPH, "output y = embed(n.kind, classes(n.label))", "predict n.label from y")


def make_node_data(**columns):
    return {"n": {"id": range(len(next(iter(columns.values())))), **columns}}


def test_fits_vocabularies_on_training_rows_only(data_loader):
    data = make_node_data(
        kind=["z", "b", "z", "a", "a", "a", None], label=[10, 0, 2, 7, None, 2, 8]
    )
    loaded = data_loader(data, *CLASSIFIER, training={"n": np.arange(7) < 3})
    assert loaded.encoding.sizes == {"n.kind": 3, "n.label": 3}
    assert loaded.encoding.vocabularies["n.label"].names == ("0", "2", "10")
    assert loaded.feed["n.kind"] == [1, 0, 1, 2, 2, 2, 2]
    labels = loaded.tensors.get_labels(loaded.program.targets[0].attribute)
    assert labels.values.tolist() == [2, 0, 1, 3, -1, 1, 4]
    assert labels.label_mask.tolist() == [True] * 4 + [False] + [True] * 2


def test_inference_uses_stored_vocabulary_without_labels(data_loader):
    loaded = data_loader(
        make_node_data(kind=["True", "False", "False"], label=[0, 1, 1]), *CLASSIFIER
    )
    encoding = Encoding.model_validate(json.loads(loaded.encoding.model_dump_json()))
    interface = loaded.program.interface
    new_dataset = read_dataset(
        make_node_data(kind=["true", "new"]), loaded.program.schema, interface
    )
    assert Tensors(new_dataset, interface, encoding).build_feed()["n.kind"].tolist() == [1, 2]
    assert encoding.describe_unseen_categories(new_dataset) == [
        "`n.kind` has categories unseen in training in 1 row: `new`"
    ]


def test_vocabulary_lookup_normalizes_words_but_not_symbols():
    vocabulary = ["Peru", "Co", "Polish", "polish"]
    categories = ["PERU", "Peru.", "CO", "polish", "POLISH"]
    assert lookup_class_codes(vocabulary, categories) == [0, 0, -1, 3, -1]
    assert lookup_class_codes(["False", "True"], ["1", "f", "2"]) == [1, 0, -1]
    assert lookup_class_codes(["01234", "0.5", "7", "07"], ["1234", "0.50", "007"]) == [0, 1, -1]


def test_preserves_integer_codes_within_declared_size(data_loader):
    spec = ("node n { kind: class[5] }", "output y = embed(n.kind, 1)")
    assert data_loader(make_node_data(kind=["3", "1.0", "NA"]), *spec).feed["n.kind"] == [3, 1, 4]
    assert data_loader(make_node_data(kind=[5, 1]), *spec).feed["n.kind"] == [1, 0]
    assert data_loader(make_node_data(kind=["NA", "DE", "007", "7"]), *spec).feed["n.kind"] == [
        3,
        2,
        0,
        1,
    ]
    with pytest.raises(DataError, match=r"declared `class\[5\]`.*has 6 classes"):
        data_loader(make_node_data(kind=list("abcdef")), *spec)


def test_id_codes_are_independent_of_row_order(data_loader):
    loaded = data_loader({"n": {"id": ["b", "c", "a"]}}, "node n", "output y = embed(n.id, 2)")
    schema, interface = loaded.program.schema, loaded.program.interface

    def encode_ids(*ids):
        dataset = read_dataset({"n": {"id": ids}}, schema, interface)
        return Tensors(dataset, interface, loaded.encoding).build_feed()["n.id"].tolist()

    assert loaded.encoding.sizes == {"n.id": 3}
    assert encode_ids("c", "b") == [1, 2]
    with pytest.raises(DataError, match="has no embedding for `d`"):
        encode_ids("a", "d")


def test_predictions_preserve_ids_order_and_class_names(data_loader):
    data = {"n": {"id": ["7", "007"], "kind": ["a", "a"], "label": ["no", "yes"]}}
    table = data_loader(data, *CLASSIFIER).build_tables(y=np.log([[1, 3], [4, 1]]))["n"].to_pydict()
    assert (table["id"], table["label"]) == (["7", "007"], ["no", "yes"])
    assert table["label_p_yes"] == pytest.approx([0.2, 0.75])


def test_averages_both_directions_of_undirected_edge(data_loader):
    data = {"e": {"src": [1, 0, 0], "dst": [2, 1, 0], "w": [0, 0, 0]}}
    graph = "node n edge e: n -- n { w: float }"
    loaded = data_loader(data, graph, "output y = degree(e)[e.src]", "predict e.w from y")
    assert loaded.feed["e.index"] == [[0, 0, 1, 1, 2], [0, 1, 0, 2, 1]]
    table = loaded.build_tables(y=[[1], [2], [4], [10], [20]])["e"]
    assert table.to_pydict() == {"src": [1, 0, 0], "dst": [2, 1, 0], "w": [15, 3, 1]}


def test_builds_boolean_and_forecast_tables(data_loader, data_directory_factory):
    graph = 'node n { x: float, tags: bool[2] from ["a", "b"] }'
    data = make_node_data(x=[0], a=[1], b=[None])
    loaded = data_loader(data, graph, "output y = linear(n.x, 2)", "predict n.tags from y")
    (row,) = loaded.build_tables(y=[[np.log(3), -1000]])["n"].to_pylist()
    assert row == {"id": 0, "a": True, "b": False, "a_p": pytest.approx(0.75), "b_p": 0}
    data = data_directory_factory(nodes_csv="id\nb\na\n", series_csv="time,a,b\n1,1,1\n")
    model = "output y = linear(last(n.v), 2)"
    loaded = data_loader(data, "node n { v: float[time] }", model, "predict n.v from y")
    (table,) = loaded.build_tables(y=[[1, 2], [3, 4]]).values()
    assert table.to_pydict() == {"id": list("bbaa"), "step": [1, 2, 1, 2], "v": [3, 4, 1, 2]}


def test_reads_and_writes_pairs_by_id(data_loader, data_directory_factory):
    data = data_directory_factory(edges_csv="src,dst\na,b\nb,c\n")
    dataset = data_loader(data, "node n edge e: n -> n", "output y = degree(e)").dataset
    index = read_pairs(
        data_directory_factory(p_csv="target,source\na,c\nb,c\nc,a\n") / "p.csv", dataset, "e"
    )
    assert build_link_table(dataset, "e", index, np.zeros(3), ranked=True).to_pydict() == {
        "src": ["c", "c", "a"],
        "dst": ["a", "b", "c"],
        "rank": [1, 2, 1],
        "probability": [0.5] * 3,
    }


def test_escapes_formulas_in_csv_but_not_parquet(data_loader, tmp_path):
    ids = ["=1+1", "@x", "-1", "007", 'a,"b"\nc']
    tables = data_loader(
        {"n": {"id": ids, "x": [1] * 5}}, "node n { x: float }", "output y = n.x"
    ).build_tables(y=[[-1]] * 5)
    write_tables(tables, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["'=1+1", "'@x", *ids[2:]]
    assert {row["y"] for row in rows} == {"-1"}
    write_tables(tables, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == ids
    with pytest.raises(DataError, match=r"\.csv, \.tsv or \.parquet"):
        write_tables(tables, tmp_path / "out.xlsx")
