"""Trains every model in specs/ on a synthetic task that is unsolvable without the edges."""

import numpy as np
import pytest

import gnnspec
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.inference.predict import Predictions
from tests.library.models import MODEL_NAMES, get_small_overrides


def make_topic_data(seed=0, count=120):
    """Only papers with zero features are labelled; their neighbours' features encode the topic."""
    rng = np.random.default_rng(seed)
    ids = np.arange(count)
    topic, label_mask = rng.integers(0, 2, count), ids < count // 2
    words = np.eye(4)[2 * topic + rng.integers(0, 2, count)] * ~label_mask[:, None]
    label = [int(t) if has_label else None for t, has_label in zip(topic, label_mask, strict=True)]
    cited = np.concatenate(
        [rng.choice(ids[~label_mask & (topic == t)], 3) for t in topic[label_mask]]
    )
    return {
        "nodes": {"id": ids, "words": words, "label": label},
        "edges": {"src": ids[label_mask].repeat(3), "dst": cited},
    }, topic


def make_citation_tables():
    return make_topic_data()[0]


def make_authorship_tables():
    """Return the same papers, connected only through single-topic authors and subjects."""
    tables, topic = make_topic_data()
    rng, ids = np.random.default_rng(1), np.arange(len(topic))
    return {
        "paper": tables["nodes"],
        "author": {"id": range(12)},
        "subject": {"id": range(6)},
        "written_by": {"src": ids, "dst": 2 * rng.integers(0, 6, len(ids)) + topic},
        "about": {"src": ids, "dst": 2 * rng.integers(0, 3, len(ids)) + topic},
    }


def make_ring_tables(count=60):
    """Return cycle graphs with equal counts of two elements, alternating or in two blocks."""
    rng = np.random.default_rng(0)
    label, sizes = np.arange(count) % 2, 2 * rng.integers(3, 6, count)
    graph = np.arange(count).repeat(sizes)
    ids, start = np.arange(len(graph)), (sizes.cumsum() - sizes)[graph]
    ring_index = ids - start
    element = np.where(label[graph], ring_index % 2, 2 * ring_index // sizes[graph])
    successor = start + (ring_index + 1) % sizes[graph]
    kind = rng.integers(0, 2, len(ids))
    reactive = (kind + kind[successor.argsort()]) > 0
    breaks = (element + element[successor]) > 0
    return {
        "nodes": {"id": ids, "graph": graph, "element": element, "reactive": reactive},
        "edges": {"src": ids, "dst": successor, "kind": kind, "breaks": breaks},
        "graphs": {"id": range(count), "label": label, "temperature": rng.random(count)},
    }


def make_clip_tables(count=60, steps=6):
    """Return clips of two randomly moving joints, either correlated or anti-correlated."""
    rng = np.random.default_rng(0)
    label, ids = np.arange(count) % 2, np.arange(2 * count)
    first = rng.normal(size=(count, steps))
    position = np.stack([first, first * (2 * label[:, None] - 1)], 1).reshape(-1, steps)
    return {
        "nodes": {"id": ids, "graph": ids // 2},
        "edges": {"src": ids[::2], "dst": ids[1::2], "kind": [0] * count},
        "graphs": {"id": range(count), "label": label},
        "position": {str(joint): position[joint] for joint in ids},
    }


def make_lagged_signal_tables(steps=200, count=8):
    """Node 0 has a white-noise signal, and all other nodes have that signal lagged by one step."""
    signal = np.random.default_rng(0).normal(size=steps + 1)
    others = range(1, count)
    readings = {"0": signal[1:]} | {str(node): signal[:-1] for node in others}
    return {
        "nodes": {"id": range(count)},
        "edges": {"src": [0] * len(others), "dst": others, "weight": [1.0] * len(others)},
        "speed": readings,
        "position": readings,
        "present": {f"0->{node}": np.ones(steps) for node in others},
    }


MOLECULES = ["fixed_point", "ggnn", "gin", "graph_net", "mpnn", "pna", "set2set", "topk_pool"]
TASKS = {
    **dict.fromkeys(MODEL_NAMES, make_citation_tables),
    **dict.fromkeys(["han", "hgt", "rgcn"], make_authorship_tables),
    **dict.fromkeys([*MOLECULES, "simple"], make_ring_tables),
    **dict.fromkeys(["dcrnn", "stgcn", "structural_rnn"], make_lagged_signal_tables),
    "st_gcn": make_clip_tables,
}


def train_model(name, directory):
    options = get_small_overrides(name) | {
        "optimizer": "adam(lr = 0.03)",
        "epochs": 30,
        "select": "loss",
    }
    if TASKS[name] is make_lagged_signal_tables:
        options |= {"horizon": 1, "window": 3, "epochs": 20}
    elif TASKS[name] is not make_ring_tables and name != "st_gcn":
        options |= {"drop": 0.1}
    return gnnspec.train(
        SPECS_DIRECTORY / f"{name}.gnn", TASKS[name](), directory, quiet=True, **options
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_learns_from_graph_structure(name, tmp_path):
    run = train_model(name, tmp_path / "run")
    assert run.history.epochs[-1].loss < 0.7 * run.history.epochs[0].loss
    scores = run.metrics["test"]
    if TASKS[name] is make_lagged_signal_tables:
        assert scores["rmse"] < 0.6  # The optimal RMSE is 1 without edges, and 0.35 with them.
    elif name == "simple":  # Without message passing, the graph output ignores the topology.
        assert min(scores["reactive.auc"], scores["breaks.auc"]) > 0.95
    else:
        assert scores["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["sage_mean", "sage_pool", "sage_lstm"])
def test_graphsage_generalizes_to_unseen_graph(name, tmp_path):
    train_model(name, tmp_path / "run")
    tables, topic = make_topic_data(seed=1, count=200)
    del tables["nodes"]["label"]
    predicted = Predictions(tmp_path / "run" / "model.onnx", tables).build_tables()["paper"][
        "label"
    ]
    assert np.mean(np.array(predicted.to_pylist(), int)[:100] == topic[:100]) > 0.9
