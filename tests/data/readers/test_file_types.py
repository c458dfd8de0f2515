"""Each file is parsed in its detected format, or rejected with an error naming the format."""

import csv
import gzip
import json
import random
from datetime import date

import networkx as nx
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather

from gnnspec.data import DataError, disk
from gnnspec.data.readers import open_source
from gnnspec.data.readers.edge_roles import is_bipartite
from gnnspec.data.readers.files import read_table
from gnnspec.data.readers.spreadsheets import read_sheet


@pytest.fixture
def samples(shared_data):
    return shared_data.parent / "faults"


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write_text


def list_rows(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names or table.names), strict=True))


def list_edges(path, *names):
    return sorted(list_rows(open_source(path)["edges"], "src", "dst", *names))


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def test_keeps_unbalanced_quotes_in_tsv(samples):
    titles = read_table(samples / "quotes.tsv")["title"].to_pylist()
    assert titles == ["plain", '"Heroes', "plain", 'single of 12"', "plain"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Weird Al" Yankovic', '"x"'], ['"Weird Al" Yankovic', '"x"']),
        (['"a ""b"""', "c"], ['a "b"', "c"]),
        (['"two\nlines"', '"a\tb"'], ["two\nlines", "a\tb"]),
        (['12"', '"open'], ['12"', '"open']),
    ],
)
def test_reads_quoted_and_literal_tsv(write_file, cells, expected):
    path = write_file("n.tsv", "id\ttitle\n1\t{}\n2\t{}\n".format(*cells))
    assert read_table(path)["title"].to_pylist() == expected


@pytest.mark.parametrize(
    "body",
    [
        '2,"Heroes,x\n3,plain,x\n4,of 12",x\n',
        'b,"Heroes,x\nc,"quoted",x\n',
        '2,"Heroes,x\n3,plain,x\n',
        '2,x,"Heroes\n3,plain,x\n',
    ],
)
def test_rejects_stray_quote_in_csv(write_file, body):
    with pytest.raises(DataError, match=r"n\.csv, row 3, column \d: unterminated quote"):
        read_table(write_file("n.csv", "id,title,kind\n1,plain,x\n" + body))


def test_reads_back_random_csv_files(tmp_path):
    rng = random.Random(0)
    values = ["b c", "1", "2,5", "x;y", "p|q", '"', '12"', '"q" r', "l\n\nm", "t\tu", "", "é", "#t"]
    for _ in range(100):
        delimiter, header = rng.choice(",;\t|"), ["id", "x", "y", "z"][: rng.randint(2, 4)]
        row_count = rng.choice([1, 5, 60])
        rows = [(f"k{n}", *rng.choices(values, k=len(header) - 1)) for n in range(row_count)]
        with (tmp_path / "n.tsv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=delimiter, quoting=rng.randint(0, 1))
            writer.writerows([header, *(row if row[-1] else row[:-1] for row in rows)])
        actual = list_rows(read_table(tmp_path / "n.tsv"), *header)
        assert actual == [tuple(cell or None for cell in row) for row in rows]


def test_reads_vectors_in_tsv(samples, data_loader):
    feed = data_loader(samples / "vectors", "node n { x: float[4] }", "output y = n.x").feed
    assert len(feed["n.x"]) == 30 and feed["n.x"][:2] == [[6, 6, 0, 4], [8, 7, 6, 4]]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("is_spooling", [False, True])
def test_pads_short_rows(write_file, monkeypatch, tmp_path, newline, delimiter, is_spooling):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path))
    text = 'Title\n\nid,x,y\n1,"a\nb",c\n\n2,d\n3\n4,e,f,,\n5,"g\nh"'
    path = write_file("n.csv", text.replace(",", delimiter).replace("\n", newline))
    with disk.enable_spooling() if is_spooling else monkeypatch.context():
        table = read_table(path)
    assert list_rows(table) == [
        ("1", f"a{newline}b", "c"),
        ("2", "d", None),
        ("3", None, None),
        ("4", "e", "f"),
        ("5", f"g{newline}h", None),
    ]
    assert [table.locate(row) for row in range(5)] == [f"row {n}" for n in (4, 7, 8, 9, 10)]
    assert "row 7: the row has fewer cells" in table.notes[1]


@pytest.mark.parametrize(
    "text",
    ["1\t2\n2 3\n3\t4\n", "1 2\n2\t3\n3\t4\n", "1 2\n2 3\n3\t4\n", "1 2\t7\n2 3\t7\n3 4\t7\n"],
)
def test_reads_edge_list_with_mixed_whitespace(write_file, text):
    assert list_edges(write_file("g.txt", text)) == [("1", "2"), ("2", "3"), ("3", "4")]


@pytest.mark.parametrize("text", ["1 2\n2\t3\n3\t4\n", "src\tdst\n1\t2\n2 3\n3\t4\n"])
def test_reads_tsv_edge_list_with_some_spaces(write_file, text):
    assert list_edges(write_file("g.tsv", text)) == [("1", "2"), ("2", "3"), ("3", "4")]


def test_reads_spreadsheet_export_with_txt_extension(write_file):
    table = read_table(write_file("nodes.txt", 'id\ttitle\tx\n1\tTake #5\t\n2\t12" mix\t3\n'))
    assert list_rows(table) == [("1", "Take #5", None), ("2", '12" mix', "3")]


@pytest.mark.parametrize("footer", ["Total,3.5\n", "```\n", "# End of file\n"])
def test_skips_total_row_and_comments(write_file, footer):
    table = read_table(write_file("n.csv", "id,x\na,1\nb,2.5\n" + footer))
    assert list_rows(table) == [("a", "1"), ("b", "2.5")]


@pytest.mark.parametrize("rows", ["1,1\n2,2\n", "a,1\n\n"])
def test_rejects_footnote(write_file, rows):
    with pytest.raises(DataError, match="row 4, column `id`: `Source: a survey` is probably a"):
        read_table(write_file("n.csv", f"id,x\n{rows}Source: a survey\n"))


@pytest.mark.parametrize(
    "text", ["step,1,2\n1,2,1\n2,1,2\n", "quarter,1,2\nQ1,2,1\nQ2,1,2\n", "word,n\nword,1\n"]
)
def test_keeps_header_whose_names_recur_as_values(write_file, text):
    assert ",".join(read_table(write_file("t.csv", text)).names) == text.split()[0]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("g.txt", "(1, 2)\n(2, 3)\n", {"src": "1", "dst": "2"}),
        ("g.txt", '"New York" "San Jose"\na b\n', {"src": "New York", "dst": "San Jose"}),
        ("g.txt", "<a> <p> <b> .\n", {"src": "<a>", "relation": "<p>", "dst": "<b>"}),
        ("g.txt", "# u v time\n1 2 5\n", {"src": "1", "dst": "2", "time": "5"}),
        ("g.txt", "1 2 2004-04-15 14:56", {"src": "1", "dst": "2", "time": "2004-04-15T14:56"}),
        ("g.txt", "1 _is 00622\n2 _is 00623", {"src": "1", "relation": "_is", "dst": "00622"}),
        ("g.csv", "src,dst,w\n-,-,(kg)\n1,2,3\n", {"src": "1", "dst": "2", "w": "3"}),
        ("g.csv", "src,dst\nsrc,dst\nsrc,2\n", {"src": "src", "dst": "2"}),
    ],
)
def test_reads_first_edge(write_file, name, text, expected):
    table = read_table(write_file(name, text))
    assert dict(zip(table.names, map(str.strip, list_rows(table)[0]), strict=True)) == expected


def test_reads_direction_of_single_gml_edge(write_file):
    edges = "edge [ source 1 target 2 directed 0 ] edge [ source 2 target 3 ]"
    text = f"graph [ directed 1 node [ id 1 ] node [ id 2 ] node [ id 3 ] {edges} ]"
    assert list_edges(write_file("g.gml", text)) == [("1", "2"), ("2", "1"), ("2", "3")]


def test_keeps_spaces_in_tab_separated_names(write_file):
    path = write_file("g.txt", "New York\tBoston\nRome Oslo\nOslo\tSan Jose\n")
    assert list_edges(path) == [("New York", "Boston"), ("Oslo", "San Jose"), ("Rome", "Oslo")]


def test_reads_unix_times_and_triples(samples):
    messages, triples = (open_source(samples / n)["edges"] for n in ("messages.txt", "triples.txt"))
    assert list_rows(messages, "src", "dst", "time")[0] == ("1", "12", "1082040961")
    assert "weight" not in messages.names and not is_bipartite(messages)
    assert list_rows(triples, "src", "relation", "dst")[0] == ("person0", "knows", "person1")


@pytest.mark.parametrize("extension", ["txt", "tsv"])
@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 2 1082040961000|2 3 1082040962000", "src dst time"),
        ("a b 2024-01-31|b c 2024-02-01", "src dst time"),
        ("1 2 1082040961 0.5|2 3 1082040962 2", "src dst time weight"),
        ("1 2 5 1082040961|2 3 4 1082040962", "src dst weight time"),
        ("1 2 1082040961|2 3 5", "src dst weight"),
        ("a b 1|b c NA", "src dst weight"),
        ("a b likes|b c hates|c a likes", "src dst relation"),
        ("ada likes chess|ben likes choir|ada plays go", "src relation dst"),
        ("1 likes 2|2 likes 3|3 hates 1", "src relation dst"),
        ("a likes b 2024-01-31|b likes c 2024-02-01", "src relation dst time"),
        ("user item rating|1 1 5|1 2 3", "user item rating"),
        ("follower followee|1 2|2 3", "follower followee"),
        ("head relation tail|a likes b", "head relation tail"),
        ("x y|y z|z x", "src dst"),
    ],
)
def test_infers_column_roles(write_file, extension, text, names):
    path = write_file(f"g.{extension}", text.replace(" ", "\t").replace("|", "\n"))
    assert " ".join(read_table(path).names) == names


def format_rows(*columns):
    return "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def test_requires_header_if_node_set_of_ids_is_ambiguous(write_file):
    rng = np.random.default_rng(0)
    users, others, items = (rng.integers(1, count + 1, 400) for count in (40, 40, 15))
    ratings, times = rng.integers(1, 6, 400), 900_000_000 + np.arange(400)
    for columns, header in [
        ((users, others, ratings, times), "user_id item_id rating time"),
        ((users, items), "user_id item_id"),
        ((users, ratings, others), "head relation tail"),
    ]:
        with pytest.raises(DataError, match=f"(?s)g.txt: .*add the header .* or `{header}`"):
            is_bipartite(read_table(write_file("g.txt", format_rows(*columns))))
    children = np.arange(1, 64)
    for text in (
        format_rows(users, others, ratings),
        format_rows(children, children // 2),
        "src dst\n" + format_rows(users, items),
    ):
        assert not is_bipartite(read_table(write_file("g.txt", text)))
    assert is_bipartite(read_table(write_file("g.txt", "% bip unweighted\n1 1\n2 1\n")))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.dot", "1 2\n", r"g\.dot: \.dot files are not supported"),
        ("g.adjlist", "1 2 3\n2 3 4\n", r"\.adjlist files are not supported"),
        ("graph", "1 2\n", "files without an extension are not supported"),
        ("g.json", '{"a": 1}', "expected a JSON array of objects"),
        ("g.jsonl", '{"src": 1}\n{"src"\n', r"g\.jsonl: cannot be read"),
        ("g.txt", "CCO ethanol\nCC(=O)O acid\n", r"rename the file to g\.smi"),
        ("g.txt", "*Vertices 2\n1 2\n", r"rename the file to g\.net"),
        ("g.txt", "%%MatrixMarket matrix\n2 2 1\n1 2 1\n", r"rename the file to g\.mtx"),
        ("g.txt", "0 1 0\n1 0 1\n0 1 0\n", "adjacency matrix"),
        ("g.txt", "3 4\n0 1\n1 2\n2 0\n1 0\n", "node and edge counts"),
        ("g.txt", "1: 2 3\n2: 3 1\n", "is an adjacency list"),
        ("g.txt", "p edge 3 2\ne 1 2\n", "is a DIMACS graph"),
        ("g.txt", "CCO ethanol\nCCN amine\n", r"rename the file to g\.smi"),
        ("g.sdf", "1 2\n", "cannot parse any record as SDF"),
    ],
)
def test_rejects_file_by_name(write_file, name, text, message):
    with pytest.raises(DataError, match=message):
        open_source(write_file(name, text))


def test_reads_two_mode_matrix(samples):
    expected = [("Ada", "chess"), ("Ben", "chess"), ("Ben", "choir"), ("Cy", "choir")]
    assert list_edges(samples / "two_mode.net") == expected
    assert open_source(samples / "two_mode.net")["nodes"]["mode"].to_pylist() == [1, 1, 1, 2, 2]


def test_reads_pajek_project(samples):
    assert list_edges(samples / "partition.paj") == [("a", "b"), ("b", "c")]
    nodes = list_rows(open_source(samples / "partition.paj")["nodes"], "id", "side", "size")
    assert nodes == [("a", "1", "0.5"), ("b", "1", "1.5"), ("c", "2", "2.5")]


def test_reads_pajek_relations(write_file):
    text = '*Vertices 3\n*Arcs :1 "likes"\n1 2 c Red\n\n*Edges :2 "knows"\n2 3 0.5\n'
    assert list_edges(write_file("g.net", text), "relation", "weight") == [
        ("1", "2", "likes", 1),
        ("2", "3", "knows", 0.5),
        ("3", "2", "knows", 0.5),
    ]


def test_reads_gml_with_graph_keyword_in_string(samples):
    assert list_edges(samples / "creator.gml") == [("1", "2"), ("2", "1")]
    assert not open_source(samples / "creator.gml")["edges"].undirected


NODES = '<node id="a"/><node id="b"/><node id="c"/>'
GRAPHML = '<graphml>{}<graph edgedefault="undirected">{}</graph></graphml>'
GEXF = (
    '<gexf xmlns="http://gexf.net/1.3" version="1.3"><graph defaultedgetype="directed">{}'
    "<nodes>{}</nodes><edges>{}</edges></graph></gexf>"
)
A_TO_B, B_TO_C = '<edge source="a" target="b" {}/>', '<edge source="b" target="c" {}/>'
ATTRIBUTES = '<attributes class="node"><attribute id="0" title="x" type="{}"/></attributes>'
ATTRIBUTE_NODE = '<node id="a"><attvalues>{}</attvalues></node>'


def test_preserves_edge_directions_in_mixed_graphs(samples, write_file):
    graphml = GRAPHML.format("", NODES + A_TO_B.format("") + B_TO_C.format('directed="1"'))
    gexf = GEXF.format("", NODES, A_TO_B.format('type="mutual"') + B_TO_C.format(""))
    paths = samples / "mixed.graphml", write_file("g.graphml", graphml), write_file("g.gexf", gexf)
    for path in paths:
        assert list_edges(path) == [("a", "b"), ("b", "a"), ("b", "c")]
        assert not open_source(path)["edges"].undirected


def test_reads_nested_graphml_with_defaults(write_file):
    keys = (
        '<key id="k" for="all" attr.name="size" attr.type="double"><default>2</default></key>'
        '<key id="color" for="node"/>'
    )
    body = (
        '<node id="a"><data key="color">red</data><graph edgedefault="directed">'
        f'<node id="b"><data key="k">5</data></node><node id="c"/>'
        f"{B_TO_C.format('')}</graph></node>"
    )
    path = write_file("g.graphml", GRAPHML.format(keys, body + A_TO_B.format("")))
    nodes = list_rows(open_source(path)["nodes"], "id", "size", "color")
    assert nodes == [("a", 2, "red"), ("b", 5, None), ("c", 2, None)]
    assert list_edges(path, "size") == [("a", "b", 2), ("b", "a", 2), ("b", "c", 2)]


def test_reads_gexf_default_weight_and_lists(write_file, data_loader):
    nodes = "".join(
        ATTRIBUTE_NODE.replace('"a"', f'"{key}"').format(f'<attvalue for="0" value="[{n}, 0.5]"/>')
        for n, key in enumerate("abc")
    )
    edges = A_TO_B.format("") + B_TO_C.format('weight="3"')
    path = write_file("g.gexf", GEXF.format(ATTRIBUTES.format("listdouble"), nodes, edges))
    graph = "node n { x: float[2] } edge e: n -> n { weight: float }"
    feed = data_loader(path, graph, "output y = n.x * pool(e.weight, sum, to = dst)").feed
    assert (feed["n.x"], feed["e.weight"]) == ([[0, 0.5], [1, 0.5], [2, 0.5]], [[1], [3]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.paj", "*Network one\n*Vertices 1\n*Network two\n*Vertices 1\n", "`one`, `two`"),
        ("g.net", "*Vertices 2\n*Arcs\n1 2\n*Vertices 2\n", "line 4: .* starts a second network"),
        ("g.paj", "*Vertices 2\n*Partition p\n*Vertices 1\n1\n", "`p` has 1 values for 2"),
        ("g.net", "*Vertices 2\n*Matrix\n0 1 1\n", "does not fit a matrix with 2 columns"),
        ("g.graphml", GRAPHML.format("", NODES + "<hyperedge/>"), "`<hyperedge>`"),
        ("g.graphml", GRAPHML.format("", NODES + A_TO_B.format('directed="up"')), "direction"),
        (
            "g.gexf",
            GEXF.format(
                ATTRIBUTES.format("float"),
                ATTRIBUTE_NODE.format('<attvalue for="0" value="1" start="1"/>' * 2),
                "",
            ),
            "dynamic attributes",
        ),
    ],
)
def test_reports_unsupported_graph_features(write_file, name, text, message):
    with pytest.raises(DataError, match=message):
        open_source(write_file(name, text))


def test_reads_node_link_json(write_file):
    graph = nx.DiGraph([("a", "b", {"weight": 2})])
    assert list_edges(write_file("g.json", json.dumps(nx.node_link_data(graph))), "weight") == [
        ("a", "b", 2)
    ]


def test_reads_ogb_graphs(samples, data_loader):
    loaded = data_loader(
        samples / "ogb_raw",
        "node n { x: float[2] } edge e: n -> n { features: float[2] } global { y: class }",
        "output p = pool(n.x + pool(e.features, sum, to = dst), sum)",
        "predict global.y from p",
    )
    assert loaded.feed["n.batch"] == [0, 0, 0, 1, 1]
    assert loaded.feed["n.x"] == [[5, 0], [5, 1], [7, 0], [5, 0], [6, 1]]
    assert loaded.feed["e.index"] == [[0, 1, 3], [1, 2, 4]]
    assert loaded.feed["e.features"] == [[0, 1], [1, 0], [0, 0]]
    assert loaded.dataset.get_column("global.y").codes.tolist() == [0, 1]


def test_reads_compressed_ogb_nodes_with_split(tmp_path):
    files = {"edge": "0,1\n", "num-node-list": "3\n", "num-edge-list": "1\n"}
    files = {f"raw/{name}": text for name, text in (files | {"node-label": "4\n\n5\n"}).items()}
    for name, text in (files | {"split/time/train": "2\n", "split/time/test": "0\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
    for path in (tmp_path, tmp_path / "raw"):
        nodes = list_rows(open_source(path)["nodes"], "label", "split")
        assert nodes == [("4", "test"), (None, ""), ("5", "train")]


def test_reads_neo4j_import_files(data_directory_factory, data_loader):
    data = data_directory_factory(
        people_csv="personId:ID(Person),age:int,:LABEL\n1,30,Person\n2,40,Person\n",
        films_csv=":ID(Movie),title\n1,Up\n",
        roles_csv=":START_ID(Person),:END_ID(Movie),:TYPE\n2,1,ACTED_IN\n",
        knows_csv=":END_ID(Person),:START_ID(Person)\n1,2\n",
    )
    graph = (
        "node person { age: float } node movie "
        "edge roles: person -> movie edge knows: person -> person"
    )
    feed = data_loader(
        data, graph, "output y = person.age * degree(knows) output z = degree(roles)"
    ).feed
    assert feed["person.age"] == [[30], [40]]
    assert feed["roles.index"] == feed["knows.index"] == [[1], [0]]


def test_reads_content_and_cites(data_directory_factory, data_loader):
    data = data_directory_factory(c_content="35\t0\t1\tAI\n7\t1\t1\tDB\n", c_cites="35\t7\n")
    graph = "node n { features: float[2], label: class } edge e: n -> n"
    for path in (data, data / "c.content"):
        loaded = data_loader(
            path, graph, "output y = n.features * degree(e)", "predict n.label from y"
        )
        assert (loaded.feed["n.features"], loaded.feed["e.index"]) == ([[1, 1], [0, 1]], [[1], [0]])
        assert loaded.dataset.get_column("n.label").codes.tolist() == [1, 0]


RECORDS = [{"id": "007", "x": 1e-12, "v": [1, 2]}, {"id": 7, "x": 2, "v": [3, 4]}]


@pytest.mark.parametrize("extension", ["xlsx", "jsonl", "json", "feather"])
def test_reads_node_table_in_any_format(tmp_path, data_loader, write_file, extension):
    path = write_file("a [b]/edges.csv", "src,dst\n007,7\n").with_name(f"nodes.{extension}")
    if extension == "xlsx":
        rows = [[None, row["id"], row["x"], str(row["v"])] for row in RECORDS]
        write_workbook(path, data=[[None, "Title"], [], [None, *RECORDS[0]], *rows])
    elif extension == "feather":
        feather.write_feather(
            pa.Table.from_pylist([r | {"id": str(r["id"])} for r in RECORDS]), path
        )
    else:
        lines = map(json.dumps, RECORDS)
        path.write_text("\n".join(lines) if extension == "jsonl" else json.dumps(RECORDS, indent=1))
    graph = "node n { x: float, v: float[2] } edge e: n -> n"
    feed = data_loader(path.parent, graph, "output y = n.x * n.v * degree(e)").feed
    assert feed == {
        "n.x": [[np.float32(1e-12)], [2]],
        "n.v": [[1, 2], [3, 4]],
        "e.index": [[0], [1]],
    }


def test_keeps_json_dates_and_large_ids_exact(write_file):
    text = f'{{"id": {2**70 + 1}, "day": "01-02-2024"}}\n{{"id": 1, "extra": true}}\n'
    rows = list_rows(read_table(write_file("n.jsonl", text)), "id", "day", "extra")
    assert rows == [(str(2**70 + 1), "01-02-2024", None), ("1", None, True)]


def test_spools_json_lines(write_file, monkeypatch, tmp_path):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path))
    with disk.enable_spooling():
        table = read_table(write_file("n.jsonl", '{"id": 1, "x": "a"}\n{"id": 2}\n'))
    assert list_rows(table) == [(1, "a"), (2, None)]


def test_reads_each_sheet_as_table(tmp_path):
    nodes = [["id", "day"], [1, date(2024, 2, 1)]]
    edges, remarks = [["src", "dst"], [1, 1]], [["Exported today"]]
    write_workbook(tmp_path / "book.xlsx", about=remarks, nodes=nodes, edges=edges)
    for path in (tmp_path, tmp_path / "book.xlsx"):
        assert list_rows(open_source(path)["nodes"]) == [("1", "2024-02-01")]
        assert list_edges(path) == [("1", "1")]
        assert list(open_source(path).openers) == ["nodes", "edges"]


def test_repeats_cell_merged_across_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["id", "team"], [1, "red"], [2], [3]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "n.xlsx")
    assert read_table(tmp_path / "n.xlsx")["team"].to_pylist() == ["red", "red", None]


def test_reports_unread_files_in_directory(data_directory_factory, data_loader):
    spec = ("node n edge e: n -> n", "output y = degree(e)")
    data = data_directory_factory(edges_csv="src,dst\n1,2\n", extra_npy="", README_md="")
    (data / "parts").mkdir()
    (data / "parts" / "0.csv").touch()
    notes = "\n".join(data_loader(data, *spec).dataset.notes)
    assert "`extra.npy` is not read" in notes and "`parts/` is not read" in notes
    assert "README" not in notes
    (data / "nodes.pkl").touch()
    with pytest.raises(DataError, match=r"`nodes\.pkl` cannot be read: \.pkl files"):
        data_loader(data, *spec)


def test_joins_sibling_table_of_graph_file(data_directory_factory, data_loader):
    data = data_directory_factory(
        g_graphml=GRAPHML.format("", NODES), extra_csv="id,x\nc,3\nb,2\na,1\n", meta_json="{}"
    )
    assert data_loader(data, "node n { x: float }", "output y = n.x").feed["n.x"] == [[1], [2], [3]]


def test_merges_split_files(data_directory_factory):
    data = data_directory_factory(
        train_txt="a\tlikes\tb\nb\tlikes\tc\n", valid_txt="c\tlikes\ta\n", test_txt="d\tis\te\n"
    )
    assert list_edges(data, "relation", "split") == [
        ("a", "b", "likes", "train"),
        ("b", "c", "likes", "train"),
        ("c", "a", "likes", "valid"),
        ("d", "e", "is", "test"),
    ]
    assert open_source(data)["edges"].locate(2) == "train.txt, line 2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1246262420 1 2\n1246262440 2 3\n1246262460 1 3\n", "time src dst"),
        ("2020-01-05 a b\n2020-01-06 b c\n2020-01-04 a c\n", "time src dst"),
        ("# time source target\n40 1 2\n50 2 3\n", "time src dst"),
        ("1246262420 71 2\n1246262440 82 3\n1246262460 95 3\n", "src dst weight"),
        ("1 2 20200105\n2 3 20200106\n", "src dst time"),
        ("1 2 1999\n2 3 2020\n", "src dst time"),
    ],
)
def test_finds_the_time_column_of_an_edge_list(tmp_path, text, expected):
    (path := tmp_path / "contacts.txt").write_text(text, encoding="utf-8")
    assert open_source(path)["edges"].names == expected.split()


def test_numeric_cell_parsing_ignores_separators_of_text_cells(tmp_path):
    write_workbook(
        path := tmp_path / "nodes.xlsx", nodes=[["id", "x"], ["a", 1.234], ["b", "1.500,5"]]
    )
    with pytest.raises(DataError, match=r"`x` mixes numeric cells with the text `1\.500,5`"):
        read_sheet(path)
