"""Undirected edges, edge ordering, multi-graph datasets and batching."""

import random
from collections import Counter
from itertools import combinations_with_replacement

import numpy as np
import pytest

from gnnspec.data import DataError
from gnnspec.data.ordering import pack_keys

WEIGHTED = ("node n edge e: n -- n { w: float }", "output y = pool(e.w, sum, to = dst)")


def make_edge_table(rows, names=("src", "dst", "w")):
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def get_edge_rows(loaded):
    feed = loaded.feed
    return [(s, d, w) for s, d, (w,) in zip(*feed["e.index"], feed["e.w"], strict=True)]


@pytest.mark.parametrize("seed", range(25))
def test_edge_multiplicity_is_max_over_directions(data_loader, seed):
    rng = random.Random(seed)
    input_rows, expected = [], []
    for a, b in rng.sample(list(combinations_with_replacement(range(5), 2)), 6):
        weights = [rng.choice([1, 2, 3]) for _ in range(rng.randint(1, 3) if seed % 5 else 1)]
        source, target = rng.sample([a, b], 2)
        input_rows += [(source, target, w) for w in weights]
        expected += [(source, target, w) for w in weights]
        if a != b:
            input_rows += [
                (target, source, w) for w in weights[: rng.randint(0, 3) if seed % 5 else 0]
            ]
            expected += [(target, source, w) for w in weights]
    results = []
    for _ in range(2):
        rng.shuffle(input_rows)
        loaded = data_loader({"n": {"id": range(5)}, "e": make_edge_table(input_rows)}, *WEIGHTED)
        rows, edges = get_edge_rows(loaded), loaded.dataset.edges["e"]
        assert Counter(rows) == Counter(expected)
        assert [rows[row] for row in edges.original_order] == input_rows
        assert [rows[reverse_row] for reverse_row in edges.reverse_edge_index] == [
            (d, s, w) for s, d, w in rows
        ]
        assert edges.reverse_edge_index[edges.reverse_edge_index].tolist() == list(range(len(rows)))
        results.append(rows)
    assert results[0] == results[1]


def test_rejects_conflicting_reverse_edges(data_loader, data_directory_factory):
    data = data_directory_factory(edges_csv="src,dst,w\n0,1,5\n1,2,1\n1,0,6\n")
    with pytest.raises(DataError, match=r"row 4, column `w`: .*reverse edge at row 2"):
        data_loader(data, *WEIGHTED)
    data = data_directory_factory(edges_csv="src,dst,w,split\n0,1,5,train\n1,0,5,test\n")
    with pytest.raises(DataError, match="row 3, column `split`"):
        data_loader(data, WEIGHTED[0], "output y = degree(e)[e.src]", "predict e.w from y")


def test_edges_are_sorted_by_time_and_then_by_source_id(data_loader):
    rows = [(10, 2, 1, 5), (9, 2, 2, 5), (2, 9, 3, 7), (10, 2, 4, 1), (10, 2, 4, 1)]
    data = {"e": make_edge_table(rows, ("src", "dst", "w", "time"))}
    loaded = data_loader(data, WEIGHTED[0].replace("--", "->"), WEIGHTED[1])
    assert get_edge_rows(loaded) == [(2, 0, 4), (2, 0, 4), (1, 0, 2), (2, 0, 1), (0, 1, 3)]


def test_filter_edges_remaps_reverse_index_and_original_order(data_loader):
    dataset = data_loader(
        {"e": make_edge_table([(0, 1, 1), (2, 1, 2), (2, 2, 3)])}, *WEIGHTED
    ).dataset
    filtered = dataset.filter_edges("e", dataset.get_column("e.w")[:, 0] > 1).edges["e"]
    assert filtered.index.tolist() == [[1, 2, 2], [2, 1, 2]]
    assert (filtered.reverse_edge_index.tolist(), filtered.original_order.tolist()) == (
        [1, 0, 2],
        [-1, 1, 2],
    )


def test_packed_keys_do_not_overflow():
    keys = np.random.default_rng(0).integers(0, 3, (4, 200)) << 30
    assert (np.argsort(pack_keys(*keys), kind="stable") == np.lexsort(keys[::-1])).all()


POOLED = ("node n edge e: n -> n", "output y = pool(degree(e), sum)")


def test_a_batch_offsets_edges_by_node_counts_and_keeps_an_empty_graph(
    data_loader, data_directory_factory
):
    data = data_directory_factory(
        nodes_csv="graph,id\nb,0\na,0\na,1\na,2\nb,1\n",
        edges_csv="graph,src,dst\nb,0,1\na,0,1\n",
        graphs_csv="id\nc\nb\na\n",
    )
    loaded = data_loader(data, *POOLED)
    assert loaded.feed["e.index"] == [[0, 3], [1, 4]]
    assert loaded.feed["n.batch"] == [0, 0, 0, 1, 1] and loaded.feed["global.count"] == 3
    batch = loaded.tensors.build_batch(np.array([1, 2, 0]))
    assert batch.feed["e.index"].tolist() == [[0, 2], [1, 3]]
    assert batch.feed["n.batch"].tolist() == [0, 0, 2, 2, 2]
    assert batch.rows["n"].tolist() == [3, 4, 0, 1, 2]


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ("0,a\n1,b", "src,dst\n0,1", "row 2, column `dst`: `1` is not in the same graph"),
        ("0,a\n0,b", "src,dst\n0,0", "no column `graph`"),
        ("0,a\n0,b\n1,b", "graph,src,dst\na,0,1", "column `dst`: `1` is not a node"),
        ("0,a\n1,z", "src,dst\n0,0", "row 3, column `graph`: `z` is not a graph"),
    ],
)
def test_rejects_invalid_graph_membership(
    data_loader, data_directory_factory, nodes, edges, message
):
    data = data_directory_factory(
        nodes_csv=f"id,graph\n{nodes}\n", edges_csv=edges, graphs_csv="id\na\nb\n"
    )
    with pytest.raises(DataError, match=message):
        data_loader(data, *POOLED)


def test_finds_endpoint_columns_by_set_name(data_loader, data_directory_factory):
    data = data_directory_factory(
        users_csv="user_id\nu\nv\n", items_csv="id\n1\n", likes_csv="item,User ID\n1,v\n"
    )
    loaded = data_loader(
        data, "node user node item edge likes: user -> item", "output y = degree(likes)"
    )
    assert loaded.feed["likes.index"] == [[1], [0]]
