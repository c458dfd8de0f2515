"""Formatting variants load identically to a clean file, or raise an error with a location."""

import gzip
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from gnnspec.data import DataError, parse_time
from gnnspec.data.readers.files import read_table
from gnnspec.tools.scaffold import generate_spec

GRAPH = "node n { x: float, kind: class } edge e: n -> n { weight: float }"
MODEL = "output y = pool(e.weight * n.x[e.src], sum, to = dst) + embed(n.kind, 1)"
NODES = "id,x,kind\n007,1234.5,red\n7,-2.25,blue\nb,0.5,red\n"
EDGES = "src,dst,weight\n7,007,0.5\n007,b,2\n"
FEED = {
    "n.x": [[1234.5], [-2.25], [0.5]],
    "n.kind": [1, 0, 1],
    "e.weight": [[2.0], [0.5]],
    "e.index": [[0, 1], [2, 0]],
}


def convert_to_european_format(text):
    return text.replace(",", ";").replace(".", ",")


def insert_below_header(text, row):
    return text.replace("\n", f"\n{row}\n", 1)


FORMAT_VARIANTS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": convert_to_european_format,
    "thousands points": lambda text: convert_to_european_format(text).replace("1234", "1.234"),
    "thousands commas": lambda text: text.replace("1234.5", '"1,234.5"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr under a title": lambda text: f"Title\n\n{text}".replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "header case": lambda text: text.replace("id,x,kind", " ID ,X,Kind "),
    "source and target": lambda text: text.replace("src,dst", "Source,Target"),
    "blank rows": lambda text: "\n" + insert_below_header(text, "\n  \n,,") + "\n\n",
    "title": lambda text: "Club members\n\n" + text,
    "padded title": lambda text: "Club members,,\n,,\n" + text,
    "title over semicolons": lambda text: "Members, 2020\r\n" + convert_to_european_format(text),
    "comments": lambda text: "# one, two, three\n# Source: us\n" + text,
    "separator line": lambda text: "sep=;\n" + convert_to_european_format(text),
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": lambda text: "".join('"' + r.replace(",", '","') + '"\n' for r in text.split()),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "pandas index": lambda text: "".join(f"{n or ''},{r}\n" for n, r in enumerate(text.split())),
    "columns reversed": lambda text: "\n".join(",".join(r.split(",")[::-1]) for r in text.split()),
    "rows reversed": lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]),
    "text formulas": lambda text: text.replace("007", '="007"'),
    "minus sign": lambda text: text.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_match_clean_file(data_loader, data_directory_factory, variant):
    data = data_directory_factory(
        nodes_csv=FORMAT_VARIANTS[variant](NODES), edges_csv=FORMAT_VARIANTS[variant](EDGES)
    )
    assert data_loader(data, GRAPH, MODEL).feed == FEED


def test_reads_parquet_and_gzip_tsv_from_path_with_special_characters(data_loader, tmp_path):
    data = tmp_path / "my [data] x=1"
    data.mkdir()
    kind = pa.array(["red", "red", "blue"]).dictionary_encode()
    nodes = pa.table({"id": ["b", "007", "7"], "x": [0.5, 1234.5, -2.25], "kind": kind})
    parquet.write_table(nodes, data / "N.Parquet")
    (data / "e.tsv.gz").write_bytes(gzip.compress(EDGES.replace(",", "\t").encode()))
    assert data_loader(data, GRAPH, MODEL).feed == FEED


INVALID_INPUTS = [
    (NODES, EDGES + "\n07,b,1\n", r"edges.csv, row 5, column `src`: `07` is not a node in"),
    (NODES + "7,1,red\n", EDGES, r"nodes.csv, row 5, column `id`: the id `7` is also at row 3"),
    ("T\n\n" + NODES + ",1,red\n", EDGES, r"row 7, column `id`: the id is empty"),
    (NODES + "c,1,red,9\nd,1,red\n", EDGES, r"row 5, column 4: the row has 4 cells"),
    (NODES + 'c,1,"red\nd,1,red\n', EDGES, r"row 5, column 3: unterminated quote"),
    (NODES + "c,12 kg,red\n", EDGES, r"row 5, column `x`: `12 kg` is not a number"),
    (NODES + "c,,red\n", EDGES, r"(?s)row 5, column `x`: the value is missing.*standardize\(n.x\)"),
    (NODES + "c,1e39,red\n", EDGES, r"row 5, column `x`: 1e\+39 is too large"),
    (NODES, EDGES.replace("0.5", '"1,234"'), r"row 2, column `weight`: .*decimals or thousands"),
    (NODES.replace("kind", "kinds"), EDGES, r"(?s)no column `kind`.*did you mean `kinds`"),
    ("id,x,x,kind\n7,1,2,red\n", EDGES, r"2 columns are named `x`"),
    (
        NODES,
        "source,from,to,target,weight\n7,b,b,7,1\n",
        "`source` and `target`, or `from` and `to`",
    ),
    (NODES, EDGES.replace("dst", "other"), r"no column `dst`"),
    (NODES.replace("red", "réd").encode("latin-1"), EDGES, r"nodes.csv: invalid UTF-8 text"),
    ("", EDGES, r"nodes.csv: the file is empty"),
]


@pytest.mark.parametrize(("nodes", "edges", "message"), INVALID_INPUTS)
def test_reports_error_location(data_loader, data_directory_factory, nodes, edges, message):
    with pytest.raises(DataError, match=message):
        data_loader(data_directory_factory(nodes_csv=nodes, edges_csv=edges), GRAPH, MODEL)


def test_warns_about_suspicious_data(data_loader, data_directory_factory):
    nodes = "Title\n" + NODES + "Total,1,Red\n"
    notes = "\n".join(
        data_loader(
            data_directory_factory(nodes_csv=nodes, edges_csv=EDGES), GRAPH, MODEL
        ).dataset.notes
    )
    assert "starts at row 2" in notes and "may be a total" in notes
    assert "`red` and `Red` are two classes" in notes


def test_rejects_missing_duplicate_and_corrupt_tables(data_loader, data_directory_factory):
    with pytest.raises(DataError, match="no table `n` or `nodes`"):
        data_loader(data_directory_factory(people_csv=NODES, edges_csv=EDGES), GRAPH, MODEL)
    with pytest.raises(DataError, match="share a table name"):
        data_loader(
            data_directory_factory(nodes_csv=NODES, nodes_tsv=NODES, edges_csv=EDGES), GRAPH, MODEL
        )
    with pytest.raises(DataError, match=r"nodes\.parquet: cannot be read"):
        data_loader(
            data_directory_factory(nodes_parquet="not Parquet", edges_csv=EDGES), GRAPH, MODEL
        )


def test_reads_empty_edge_table(data_loader, data_directory_factory):
    feed = data_loader(
        data_directory_factory(nodes_csv=NODES, edges_csv="src,dst,weight"), GRAPH, MODEL
    ).feed
    assert feed["e.index"] == [[], []]


def test_reads_ids_at_and_beyond_int64_limits(data_loader, data_directory_factory):
    for ids in (["9223372036854775807", "-9223372036854775808"], [str(2**70), str(2**70 + 1)]):
        nodes = f"id,x,kind\n{ids[0]},1,a\n{ids[1]},2,a\n"
        edges = f"src,dst,weight\n{ids[0]},{ids[1]},1\n"
        feed = data_loader(
            data_directory_factory(nodes_csv=nodes, edges_csv=edges), GRAPH, MODEL
        ).feed
        assert [feed["n.x"][endpoint[0]] for endpoint in feed["e.index"]] == [[1], [2]]


@pytest.mark.parametrize(
    ("nodes", "binding"),
    [
        ('id,v\n0,"[1, 2.5, 3]"\n1,4 5 6\n', ""),
        ("id,v\n0,1;2.5;3\n1,4|5|6\n", ""),
        ("id,v_10,v_2,v_1\n0,3,2.5,1\n1,6,5,4\n", ""),
        ("c,id,A a,b\n3,0,1,2.5\n6,1,4,5\n", 'from ["a a", "b", "c"]'),
    ],
)
def test_reads_vector_formats(data_loader, data_directory_factory, nodes, binding):
    loaded = data_loader(
        data_directory_factory(n_csv=nodes), f"node n {{ v: float[3] {binding} }}", "output y = n.v"
    )
    assert loaded.feed["n.v"] == [[1, 2.5, 3], [4, 5, 6]]


def test_rejects_ragged_and_non_numeric_vectors(data_loader, data_directory_factory):
    spec = ("node n { v: float[2] }", "output y = n.v")
    with pytest.raises(DataError, match="row 3, column `v`: the cell has 3 values, expected 2"):
        data_loader(data_directory_factory(n_csv="id,v\n0,1 2\n1,1 2 3\n"), *spec)
    with pytest.raises(DataError, match="row 3, column `v`: `x` is not a number"):
        data_loader(data_directory_factory(n_csv="id,v\n0,1 2\n1,1 x\n"), *spec)
    data = data_directory_factory()
    parquet.write_table(pa.table({"id": [0, 1], "v": [[1, 2], [3]]}), data / "n.parquet")
    with pytest.raises(DataError, match="row 2, column `v`: the cell has 1 value, expected 2"):
        data_loader(data, *spec)


def test_reads_matrices_integers_booleans_and_missing_values(data_loader):
    table = {
        "id": [1, 0],
        "m": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "i": [str(2**53 + 1), "-3"],
        "b": ["Yes", "FALSE"],
        "g": ["n/a", "2"],
    }
    graph = "node n { m: float[2, 2], i: int, b: bool, g: float }"
    model = "output y = n.m  output z = float(n.i) + float(n.b) + standardize(n.g)"
    feed = data_loader({"n": table}, graph, model).tensors.build_feed()
    assert feed["n.m"].tolist() == [[[5, 6], [7, 8]], [[1, 2], [3, 4]]]
    assert feed["n.i"].tolist() == [[-3], [2**53 + 1]]
    assert feed["n.b"].tolist() == [[False], [True]] and feed["n.b"].dtype == bool
    np.testing.assert_array_equal(feed["n.g"], [[2], [np.nan]])
    with pytest.raises(DataError, match=r"position 1, column `i`: 1\.5 is not an integer"):
        data_loader({"n": table | {"i": [1, 1.5]}}, graph, model)
    with pytest.raises(DataError, match="position 0, column `b`: 2 is neither true nor false"):
        data_loader({"n": table | {"b": [2, 1]}}, graph, model)


@pytest.mark.parametrize(
    "text",
    [
        "2021-03-14",
        "2021/03/14",
        "14/03/2021",
        "3/14/2021",
        "3/14/21",
        "14.03.2021",
        "14 Mar 2021",
        "March 14, 2021",
        "14-Mar-21",
        "2021-03-14T00:00:00Z",
        "2021-03-14 05:30:00+0530",
        "3/14/2021 12:00 AM",
        "20210314T000000Z",
        "Sun, 14 Mar 2021 00:00:00 GMT",
        "Sun, 14 Mar 2021 01:00:00 +0100",
        "Sunday, March 14, 2021",
        "Sun Mar 14 00:00:00 2021",
        "Sun Mar 14 00:00:00 +0000 2021",
        "13/Mar/2021:17:00:00 -0700",
    ],
)
def test_parses_date_formats(text):
    assert parse_time(text) == datetime(2021, 3, 14, tzinfo=UTC).timestamp()


def test_infers_day_month_order_per_column(data_loader, data_directory_factory):
    def read_edge_times(*dates):
        edges = "src,dst,time\n" + "".join(f"0,1,{date}\n" for date in dates)
        spec = ("node n edge e: n -> n", "output y = degree(e)")
        return (
            data_loader(data_directory_factory(edges_csv=edges), *spec)
            .dataset.edges["e"]
            .time.tolist()
        )

    assert read_edge_times("01/02/2024", "13/02/2024") == read_edge_times(
        "2024-02-01", "2024-02-13"
    )
    assert read_edge_times("01/02/2024", "01/13/2024") == read_edge_times(
        "2024-01-02", "2024-01-13"
    )
    with pytest.raises(DataError, match="row 3, column `time`: `01/02/2024` could be day-first"):
        read_edge_times("01/01/2024", "01/02/2024")
    with pytest.raises(DataError, match="row 3, column `time`: `2024-02-30` is not a date"):
        read_edge_times("2024-02-01", "2024-02-30")


def test_reads_splits_from_column_or_split_table(data_loader, data_directory_factory):
    spec = ("node n { x: float, y: float }", "output p = n.x", "predict n.y from p")
    nodes = "id,x,y,split\n2,0,0,Test\n0,0,0,train\n1,0,0,validation\n3,0,0,\n"
    data = data_directory_factory(nodes_csv=nodes, splits_csv="id,other\n3,train\n0,val\n")
    assert data_loader(data, *spec).dataset.nodes["n"].split.tolist() == [0, 1, 2, -1]
    assert data_loader(data, *spec, split="other").dataset.nodes["n"].split.tolist() == [
        1,
        -1,
        -1,
        0,
    ]
    with pytest.raises(DataError, match="no column `third`"):
        data_loader(data, *spec, split="third")
    with pytest.raises(DataError, match="row 2, column `split`: `tset` is not a split"):
        data_loader(data_directory_factory(nodes_csv=nodes.replace("Test", "tset")), *spec)


SERIES = ("node n { speed: float[time] }", "output y = last(n.speed)")


def test_reads_wide_series_table(data_loader, data_directory_factory):
    series = "Date,b,007\n2024-01-02,3,4\n2024-01-01,1,2\n"
    loaded = data_loader(
        data_directory_factory(nodes_csv="id\nb\n007\n", series_csv=series), *SERIES
    )
    assert loaded.feed["n.speed"] == [[[2], [4]], [[1], [3]]]
    assert loaded.dataset.steps.to_pylist() == [datetime(2024, 1, 1), datetime(2024, 1, 2)]


def test_reads_multichannel_and_edge_series(data_loader, data_directory_factory):
    data = data_directory_factory(
        nodes_csv="id\na\nb\n",
        edges_csv="src,dst\nb,a\n",
        p_csv="time,a,b\n1,1,2\n2,3,4\n",
        q_csv="time,b,a\n2,8,7\n1,6,5\n",
        flow_csv="time,b->a\n1,9\n2,10\n",
    )
    graph = 'node n { x: float[time, 2] from ["p", "q"] } edge e: n -- n { flow: float[time] }'
    feed = data_loader(data, graph, "output y = last(n.x) + pool(last(e.flow), sum, to = dst)").feed
    assert feed["n.x"] == [[[1, 5], [3, 7]], [[2, 6], [4, 8]]]
    assert feed["e.flow"] == [[[9], [10]]] * 2


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ("time,a\n1,1\n", "no column `b`"),
        ("time,a,b\n1,1,1\n2,1,1\n1,1,1\n", "row 4, column `time`: row 2 has the same time"),
        ("time,a,b\n1,1,1\n2,1,\n", "row 3, column `b`: the value is missing"),
    ],
)
def test_rejects_invalid_series(data_loader, data_directory_factory, series, message):
    with pytest.raises(DataError, match=message):
        data_loader(data_directory_factory(nodes_csv="id\na\nb\n", series_csv=series), *SERIES)


def test_sorts_series_by_date_column_with_any_name(data_loader, data_directory_factory):
    series = "b,Datum,a\n3,14.01.2024,4\n1,13.01.2024,2\n"
    loaded = data_loader(data_directory_factory(nodes_csv="id\nb\na\n", series_csv=series), *SERIES)
    assert loaded.feed["n.speed"] == [[[2], [4]], [[1], [3]]]
    assert not loaded.dataset.notes


@pytest.mark.parametrize("nodes", [{}, {"nodes_csv": "id\n1\n2\n10\n"}])
@pytest.mark.parametrize(
    "edges", ["src,dst\n1.0,2\n2.0,10\n", "1,2,\n2,10,\n", "1,2e+00\n2,1.0e+01"]
)
def test_reads_float_formatted_ids_and_trailing_commas(
    data_loader, data_directory_factory, nodes, edges
):
    data = data_directory_factory(edges_csv=edges, **nodes)
    loaded = data_loader(data, "node n edge e: n -> n", "output y = degree(e)")
    assert loaded.dataset.nodes["n"].ids.to_pylist() == [1, 2, 10]
    assert loaded.feed["e.index"] == [[0, 1], [1, 2]]


def test_joins_side_table_column_only_if_unambiguous(data_loader, data_directory_factory):
    data = data_directory_factory(
        nodes_csv="id\na\nb\n", more_csv="id,x\nb,2\nz,9\na,1\n", notes_txt="words"
    )
    loaded = data_loader(data, "node n { x: float }", "output y = n.x")
    assert loaded.feed["n.x"] == [[1], [2]]
    assert "more.csv, row 3, column `id`: `z` is not in" in loaded.dataset.notes[0]
    (data / "other.csv").write_text("id,x\na,3\nb,4\n")
    with pytest.raises(DataError, match="`more`, `other` each have a column `x`"):
        data_loader(data, "node n { x: float }", "output y = n.x")


def test_selects_endpoint_columns_containing_node_ids(data_loader, data_directory_factory):
    edges = "source,from,to,target,weight\nweb,7,007,app,0.5\nmail,007,b,app,2\n"
    data = data_directory_factory(nodes_csv=NODES, edges_csv=edges)
    assert data_loader(data, GRAPH, MODEL).feed == FEED
    schema = generate_spec(data, ["kind"]).text
    assert schema.count("  node ") == 1 and "nodes -" in schema


@pytest.mark.parametrize(
    ("name", "text", "location"),
    [
        ("e.txt", "ada ben\n#python cy\nben cy\n", "line 2"),
        ("e.txt", "#python ben\nada ben\nben cy\n", "line 1"),
        ("e.txt", "#python #ai\n#ai #go\n", "line 1"),
        ("e.txt", "src dst\n#python 1\nada 2\n", "line 2"),
        ("e.csv", "#python,dan\nada,ben\nben,cy\ncy,ada\n", "row 1"),
    ],
)
def test_rejects_comment_that_resembles_an_edge(tmp_path, name, text, location):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=f"{location}: .* an edge from `#python`"):
        read_table(path)


@pytest.mark.parametrize(
    ("name", "text", "sources"),
    [
        ("e.csv", "src,dst\n#python,#ai\nada,#ai\n", ["#python", "ada"]),
        ("e.txt", "#my graph\n#src dst\nada ben\n# ben ada\nben cy\n", ["ada", "ben"]),
        ("e.txt", '="007" 2\n#second part\n="01" 3\n', ["007", "01"]),
    ],
)
def test_distinguishes_comments_from_ids(tmp_path, name, text, sources):
    (path := tmp_path / name).write_text(text)
    assert read_table(path)["src"].to_pylist() == sources


@pytest.mark.parametrize(
    "cells", [[[], [1]], [[1], []], [[], []], [[], None], [[0, 1], []], [[[]], [[]]]]
)
def test_empty_list_is_not_a_class(data_loader, cells):
    nodes = {"id": [1, 2], "x": [0, 1], "kind": cells}
    with pytest.raises(DataError, match="column `kind`"):
        data_loader({"n": nodes, "e": {"src": [1], "dst": [2], "weight": [1]}}, GRAPH, MODEL)
