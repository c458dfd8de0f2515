"""Every input format produces the same tensors as the equivalent tables."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from gnnspec.data import DataError, compute_scaffold_ids

WEIGHTED = ("node n edge e: n -- n { weight: float }", "output y = pool(e.weight, sum, to = dst)")
UNWEIGHTED = ("node n edge e: n -- n", "output y = degree(e)")
MATRIX = np.array([[0, 2, 0, 0], [2, 0, 0.5, 0], [0, 0.5, 3, 0], [0, 0, 0, 0]])
INDEX, WEIGHTS = [[0, 1, 1, 2, 2], [1, 0, 2, 1, 2]], [[2], [2], [0.5], [0.5], [3]]


@pytest.fixture
def graph():
    graph = nx.relabel_nodes(nx.from_numpy_array(MATRIX), dict(enumerate(["a", "b b", "c", "é"])))
    nx.set_node_attributes(graph, dict(zip(graph, "xyyx", strict=True)), "side")
    return graph


@pytest.mark.parametrize("kind", ["graphml", "gexf", "gml", "pajek", "graphml.gz"])
@pytest.mark.parametrize("arrow", ["--", "->"])
def test_reads_exchange_formats(data_loader, tmp_path, graph, kind, arrow):
    path = tmp_path / f"graph.{kind}"
    getattr(nx, f"write_{kind.removesuffix('.gz')}")(graph, path)
    spec = f"node n {{ side: class }} edge e: n {arrow} n {{ weight: float }}"
    loaded = data_loader(path, spec, WEIGHTED[1] + " + embed(n.side, 1)")
    assert loaded.feed == {"e.index": INDEX, "e.weight": WEIGHTS, "n.side": [0, 1, 1, 0]}
    assert loaded.dataset.nodes["n"].ids.to_pylist() == list(graph)


def test_reads_matrices_and_python_objects(data_loader, tmp_path, graph):
    sparse = scipy.sparse.csr_array(MATRIX)
    scipy.io.mmwrite(tmp_path / "graph.mtx", sparse)
    nodes = pd.DataFrame(index=list(graph)[::-1])
    frames = {"nodes": nodes, "edges": nx.to_pandas_edgelist(graph)}
    mixed = {"n": {"id": np.arange(4)}, "e": MATRIX}
    for data in (MATRIX, sparse, tmp_path / "graph.mtx", graph, frames, mixed):
        feed = data_loader(data, *WEIGHTED).feed
        assert feed == {"e.index": INDEX, "e.weight": WEIGHTS, "n.count": 4}
    with pytest.raises(DataError, match="must be square"):
        data_loader(np.ones((2, 3)), *UNWEIGHTED)
    with pytest.raises(DataError, match="cannot read a graph from a `int`"):
        data_loader(3, *UNWEIGHTED)


@pytest.mark.parametrize(
    "text",
    [
        "# Nodes: 3\n% more\n\n0 1  2\n1 2 0.5 # why\n2 2 3\n",
        "0\t1\t2\r\n1\t2\t0.5\r\n2\t2\t3",
        "source,target,weight\n0,1,2\n1,2,0.5\n2,2,3\n",
        '"gene_b" "gene_a" "weight"\n"0" "1" 2\n"1" "2" 0.5\n"2" "2" 3\n',
        "0 1 {'weight': 2}\n1 2 {'weight': 0.5}\n2 2 {'weight': 3}\n",
    ],
)
def test_reads_edge_lists(data_loader, data_directory_factory, text):
    feed = data_loader(data_directory_factory(g_txt=text) / "g.txt", *WEIGHTED).feed
    assert feed == {"e.index": INDEX, "e.weight": WEIGHTS, "n.count": 3}


GML = "graph [ {} node [ id 0 ] node [ id 1 ] {} ]"
GRAPHML = (
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns"><graph edgedefault="undirected">'
    '<node id="0"/><node id="1"/>{}</graph></graphml>'
)
FORWARD_EDGE, REVERSE_EDGE = "edge [ source 0 target 1 ] ", "edge [ source 1 target 0 ] "


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("g_csv", "0,1\n", 2),
        ("g_gml", GML.format("directed 0", FORWARD_EDGE * 2 + REVERSE_EDGE), 2),
        ("g_gml", GML.format("multigraph 1", FORWARD_EDGE * 2 + REVERSE_EDGE), 4),
        ("g_graphml", GRAPHML.format('<edge source="0" target="1"/>' * 2), 4),
        (
            "g_graphml",
            GRAPHML.format('<edge source="0" target="1"/><edge source="1" target="0"/>'),
            2,
        ),
        ("g_net", '*Vertices 2\n1 "same"\n2 "same"\n*Arcs\n*Edges\n1 2\n2 1\n', 2),
        ("g_net", "*Vertices 2\n*Edgeslist\n1 2\n", 2),
        ("g_net", "*Vertices 2\n*Matrix\n0 1\n1 0\n", 2),
    ],
)
def test_counts_duplicate_edges_per_format(data_loader, data_directory_factory, name, text, rows):
    feed = data_loader(data_directory_factory(**{name: text}), *UNWEIGHTED).feed
    assert (len(feed["e.index"][0]), feed["n.count"]) == (rows, 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g_txt", "# c\n0 1\n\n2\n", r"g.txt, line 4, column 2"),
        ("g_gml", GML.format("", "edge [ source 0 target 5 ]"), "g.gml: .*undefined target 5"),
        ("g_gml", "graph [ node [", "g.gml: cannot be read"),
        ("g_graphml", GRAPHML.format('<edge source="0" target="5"/>'), "edge 1, `target`"),
        ("g_graphml", GRAPHML.format('<node id="0"/>'), "node 3: the id `0` is repeated"),
        ("g_gexf", "<gexf>", "g.gexf: cannot be read"),
        ("g_net", "*Vertices 2\n*Edges\n1 3\n", "line 3: `1 3` has an unknown node"),
        ("g_net", "1 2\n", "line 1: `1 2` is not valid Pajek"),
        ("g_mtx", "nonsense", "g.mtx, line 1: `nonsense` is not"),
        ("g_xlsx", "", "g.xlsx: cannot be read"),
    ],
)
def test_rejects_invalid_graph_files(data_loader, data_directory_factory, name, text, message):
    with pytest.raises(DataError, match=message):
        data_loader(data_directory_factory(**{name: text}) / name.replace("_", "."), *UNWEIGHTED)


def test_reads_pyg_objects(data_loader):
    import benchmarks.pyg_compatibility

    import torch
    from torch_geometric.data import Batch, Data, HeteroData

    graphs = [
        Data(x=torch.eye(3)[:size], edge_index=torch.tensor([[0], [1]]), y=torch.tensor([size]))
        for size in (3, 2)
    ]
    graph = "node atom { element: class[3] } edge e: atom -> atom global { label: class[2] }"
    model = "output y = pool(embed(atom.element, 2) * degree(e), sum)"
    for data in (graphs, Batch.from_data_list(graphs)):
        loaded = data_loader(data, graph, model, "predict global.label from y")
        assert loaded.feed["e.index"] == Batch.from_data_list(graphs).edge_index.tolist()
        assert loaded.feed["atom.element"] == [0, 1, 2, 0, 1]
        assert loaded.dataset.get_column("global.label").codes.tolist() == [1, 0]

    heterogeneous = HeteroData()
    heterogeneous["user"].num_nodes = 3
    heterogeneous["item"].x, heterogeneous["item"].y = (
        torch.tensor([[1.0], [2.0]]),
        torch.tensor([5, 6]),
    )
    heterogeneous["item"].test_mask = torch.tensor([False, True])
    heterogeneous["user", "likes", "item"].edge_index = torch.tensor([[2], [0]])
    graph = "node user node item { size: float, price: float } edge likes: user -> item"
    loaded = data_loader(
        heterogeneous, graph, "output y = item.size * degree(likes)", "predict item.price from y"
    )
    assert loaded.feed == {"item.size": [[1], [2]], "likes.index": [[2], [0]], "user.count": 3}
    assert loaded.dataset.get_column("item.price").tolist() == [[5], [6]]
    assert loaded.dataset.nodes["item"].split.tolist() == [-1, 2]


TU = {
    "X_A_txt": "1, 2\n2, 1\n",
    "X_graph_indicator_txt": "1\n1\n2\n",
    "X_node_labels_txt": "0\n2\n1\n",
    "X_node_attributes_txt": "1, 2\n3, 4\n5, 6\n",
    "X_graph_attributes_txt": "0.5\n1.5\n",
}
TU_SPEC = (
    "node v { colour: class, place: float[2] } edge e: v -- v global { energy: float }",
    "output y = pool(embed(v.colour, 1) * sum(v.place) * degree(e), sum)",
    "predict global.energy from y",
)


def test_binds_tu_columns_to_any_attribute_names(data_loader, data_directory_factory):
    loaded = data_loader(data_directory_factory(**TU), *TU_SPEC)
    assert loaded.feed["v.colour"] == [0, 2, 1] and loaded.feed["v.batch"] == [0, 0, 1]
    assert loaded.feed["v.place"] == [[1, 2], [3, 4], [5, 6]]
    assert loaded.dataset.get_column("global.energy").tolist() == [[0.5], [1.5]]
    with pytest.raises(DataError, match=r"X_node_attributes\.txt, line 2, .*has 1 value"):
        data_loader(
            data_directory_factory(**TU | {"X_node_attributes_txt": "1, 2\n3\n5, 6\n"}), *TU_SPEC
        )
    with pytest.raises(DataError, match=r"X_node_labels\.txt: 2 lines, but .* has 3"):
        data_loader(data_directory_factory(**TU | {"X_node_labels_txt": "0\n1\n"}), *TU_SPEC)


def test_rejects_input_and_target_sharing_fallback_column(data_loader, data_directory_factory):
    graph = "node v { colour: class, answer: class }"
    with pytest.raises(DataError, match="would both read `label`"):
        data_loader(
            data_directory_factory(**TU),
            graph,
            "output y = embed(v.colour, 3)",
            "predict v.answer from y",
        )


MOLECULES = (
    "node atom { element: class, hydrogens: float, features: float[44] } "
    "edge bond: atom -- atom { kind: class, features: float[10] } "
    "global { y: float, descriptors: float[12] }",
    "h = concat(embed(atom.element, 1), atom.hydrogens, atom.features) "
    "e = concat(embed(bond.kind, 1), bond.features) "
    "output p = linear(concat(pool(h, sum), pool(e, sum), global.descriptors), 1)",
    "predict global.y from p",
)


def test_reports_and_skips_invalid_smiles_but_keeps_prediction_rows(
    data_loader, data_directory_factory
):
    data = data_directory_factory(
        m_csv="Mol ID,SMILES,y\nw,O ,1\nbad,C(C)(C)(C)(C)C,2\nhcn,C#N,3\nnone,,4\n"
    )
    loaded = data_loader(data, *MOLECULES)
    assert loaded.dataset.smiles == ("C#N", "O")
    assert loaded.encoding.vocabularies["atom.element"].names == ("C", "N", "O")
    assert loaded.encoding.vocabularies["bond.kind"].names == ("TRIPLE",)
    assert loaded.feed["atom.hydrogens"] == [[1], [0], [2]]
    assert loaded.feed["bond.index"] == [[0, 1], [1, 0]]
    assert [row[3] for row in loaded.feed["global.descriptors"]] == pytest.approx([27.026, 18.015])
    assert loaded.dataset.get_column("global.y").tolist() == [[3], [1]]
    assert "row 3, column `SMILES`: RDKit rejects" in loaded.dataset.notes[0]
    assert "row 5" in loaded.dataset.notes[1]
    table = loaded.build_tables(p=[[30], [10]])["global"].to_pydict()
    assert (table["Mol ID"], table["y"]) == (["w", "bad", "hcn", "none"], [10, None, 30, None])


def test_reads_molecules_without_bonds(data_loader):
    feed = data_loader(
        pd.DataFrame({"smiles": ["O"]}),
        *[part.replace("embed(bond.kind, 1), ", "") for part in MOLECULES[:2]],
    ).feed
    assert feed["bond.features"] == []


def test_groups_molecules_by_scaffold():
    toluene, phenol, pyridine, ethanol, water = compute_scaffold_ids(
        ["Cc1ccccc1", "c1ccccc1O", "c1ccncc1", "CCO", "O"]
    )
    assert toluene == phenol and ethanol == water and len({toluene, pyridine, water}) == 3


GML = 'graph [ node [ id 1 label "1e3" ] node [ id 2 ] edge [ source 1 target 2 weight {} ] ]'
MATRIX_MARKET = "%%MatrixMarket matrix coordinate {} general\n% Note.\n2 2 1\n1 2 {}\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("graph.gml", GML.format("5e-1")),
        ("graph.gml", GML.format("0.05E1")),
        ("graph.mtx", MATRIX_MARKET.format("real", "5e-1")),
        ("graph.txt", "1 2 0,5\n"),
        ("graph.txt", 'a\tb\t0.5\n"b"\ta\t0.5\n'),
    ],
)
def test_reads_single_edge_format_variants(data_loader, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    feed = data_loader(tmp_path / name, *WEIGHTED).feed
    assert feed == {"e.index": [[0, 1], [1, 0]], "e.weight": [[0.5], [0.5]], "n.count": 2}


@pytest.mark.parametrize(
    "entry", [("real", "0,5"), ("real", "1.5D+02"), ("real", "1.25kg"), ("integer", "0.5")], ids=str
)
def test_rejects_malformed_matrix_market_numbers(data_loader, tmp_path, entry):
    (tmp_path / "graph.mtx").write_text(MATRIX_MARKET.format(*entry))
    with pytest.raises(DataError, match=r"graph\.mtx, line 4: `1 2 "):
        data_loader(tmp_path / "graph.mtx", *WEIGHTED)
