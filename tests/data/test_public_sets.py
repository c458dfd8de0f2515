"""Public datasets load with their published row counts."""

import numpy as np
import pytest

from gnnspec.data import parse_time


@pytest.mark.parametrize(
    ("name", "arrow", "width", "nodes", "rows"),
    [
        ("cora", "--", 1433, 2708, 2 * 5278),
        ("chameleon", "->", 2325, 890, 13584),
        ("facebook_pages", "--", 4714, 22470, 2 * 171002 - 179),
    ],
)
def test_loads_bag_of_words_datasets(data_loader, shared_data, name, arrow, width, nodes, rows):
    graph = f"node paper {{ words: float[{width}] }} edge cites: paper {arrow} paper"
    dataset = data_loader(
        shared_data / name, graph, "output y = paper.words * degree(cites)"
    ).dataset
    words = dataset.get_column("paper.words")
    assert (words.shape, words.dtype) == ((nodes, width), np.uint8)
    assert dataset.edges["cites"].count == rows


@pytest.mark.parametrize("names", ["atom bond element kind label", "v e a b c"])
def test_loads_mutag(data_loader, shared_data, names):
    node, edge, element, kind, label = names.split()
    graph = (
        f"node {node} {{ {element}: class[7] }} edge {edge}: {node} -- {node}"
        f" {{ {kind}: class[4] }} global {{ {label}: class[2] }}"
    )
    model = f"output y = pool(embed({node}.{element}, 2), sum) + pool(embed({edge}.{kind}, 2), sum)"
    loaded = data_loader(shared_data / "mutag", graph, model, f"predict global.{label} from y")
    assert [rows.count for rows in loaded.dataset.sets.values()] == [3371, 7442, 188]
    assert loaded.feed[f"{node}.{element}"] == (
        np.loadtxt(shared_data / "mutag" / "MUTAG_node_labels.txt").tolist()
    )
    labels = loaded.tensors.get_labels(loaded.program.targets[0].attribute)
    assert np.bincount(labels.values).tolist() == [63, 125]


def test_loads_acm(data_loader, shared_data):
    graph = (
        "node paper { label: class } node author node subject "
        "edge written_by: paper -> author edge about: paper -> subject"
    )
    model = "output y = linear(degree(reverse(written_by)) + degree(reverse(about)), 3)"
    loaded = data_loader(
        shared_data / "acm", graph, model, "predict paper.label from y", split="split_40"
    )
    assert [rows.count for rows in loaded.dataset.sets.values()] == [4019, 7167, 60, 13407, 4019, 1]
    assert np.bincount(loaded.dataset.nodes["paper"].split + 1)[1:].tolist() == [120, 1000, 1000]


def test_loads_online_retail(data_loader, shared_data):
    graph = "node customer node product edge bought: customer -> product"
    dataset = data_loader(shared_data / "online_retail", graph, "output y = degree(bought)").dataset
    cutoffs = [parse_time("2011-10-01"), parse_time("1 November 2011"), np.inf]
    split_sizes = np.diff(np.searchsorted(dataset.edges["bought"].time, cutoffs), prepend=0)
    assert split_sizes.tolist() == [188399, 32481, 45341]


@pytest.mark.parametrize(
    ("name", "binding", "shape"),
    [
        ("los_loop", "", (207, 2016, 1)),
        ("chickenpox", "", (20, 521, 1)),
        ("chickenpox", 'from "cases"', (20, 522, 1)),
    ],
)
def test_loads_time_series_datasets(data_loader, shared_data, name, binding, shape):
    graph = f"node n {{ signal: float[time] {binding} }}"
    dataset = data_loader(shared_data / name, graph, "output y = last(n.signal)").dataset
    assert dataset.get_column("n.signal").shape == shape and all(
        "reads nothing from" in note for note in dataset.notes
    )


def test_loads_disease_pathways(data_loader, shared_data):
    graph = (
        "node protein node subgraph { label: class } "
        "edge links: protein -- protein edge members: protein -> subgraph"
    )
    model = "output y = linear(pool(degree(links)[members.src], mean, to = dst), 30)"
    loaded = data_loader(
        shared_data / "disease_pathways", graph, model, "predict subgraph.label from y"
    )
    counts = [rows.count for rows in loaded.dataset.sets.values()]
    assert counts == [21557, 519, 2 * 342353 - 3717, 19908, 1]
    assert loaded.dataset.nodes["subgraph"].get_valid_mask("label").sum() == 300


def test_loads_esol(data_loader, shared_data):
    graph = 'node atom { mass: float } global { weight: float from "Molecular Weight" }'
    model = "output y = pool(atom.mass, sum) - global.weight"
    feed = data_loader(shared_data / "esol", graph, model).tensors.build_feed()
    heavy_atom_mass = np.bincount(feed["atom.batch"], feed["atom.mass"][:, 0])
    assert len(heavy_atom_mass) == 1128
    assert (heavy_atom_mass <= feed["global.weight"][:, 0] + 0.01).all()
    assert (heavy_atom_mass >= 0.74 * feed["global.weight"][:, 0]).all()
