"""Knowledge graph and clustering layers against references, and the specs in specs/objectives."""

import benchmarks.pyg_compatibility

import numpy as np
import pytest
import torch
from torch_geometric.nn import dense_diff_pool, dense_mincut_pool
from torch_geometric.utils import to_dense_adj

import gnnspec
from gnnspec.core.filesystem import SPECS_DIRECTORY
from tests.library.test_training import make_ring_tables
from tests.support.backends import compile_text
from tests.training.projects import sample_community_edges
from tests.training.test_knowledge_graphs import make_triples


def make_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("layer", "reference"), [("DiffPool", dense_diff_pool), ("MinCutPool", dense_mincut_pool)]
)
def test_soft_clustering_matches_pyg_on_each_graph(tmp_path, layer, reference):
    model = compile_text(
        tmp_path,
        f"""use std.clustering ({layer})
        graph {{ node v {{ x: float[5], logits: float[3] }} edge e: v -- v }}
        model M {{
          a, b, c, d = {layer}(v.x, e, v.logits)
          output x = a  output adjacency = b  output first = c
          output second = pool(on(d, v), mean)
        }}""",
    )
    x, logits = make_values(2, 7, 5), make_values(2, 7, 3)
    index = (make_values(7, 7) > 0).triu(1).nonzero().T
    index = torch.cat([index, index.flip(0)], 1)
    outputs = model(
        {
            "v.x": x.flatten(0, 1),
            "v.logits": logits.flatten(0, 1),
            "e.index": torch.cat([index, index + 7], 1),
            "v.batch": torch.arange(14) // 7,
            "global.count": 2,
        }
    )
    for graph in range(2):
        expected = reference(x[graph], to_dense_adj(index, max_num_nodes=7), logits[graph])
        for actual, value in zip(outputs.values(), expected, strict=True):
            torch.testing.assert_close(actual[graph].squeeze(), value.squeeze())


def test_triple_scores_match_their_formulas(tmp_path):
    model = compile_text(
        tmp_path,
        """use std.knowledge (ComplEx, DistMult, N3)
        graph { node v { x: float[6] } edge e: v -> v { r: float[6] } }
        model M {
          output complex = ComplEx(v.x, e, e.r)
          output real = DistMult(v.x, e, e.r)
          output moduli = N3(e.r)
          output cubes = N3(e.r, false)
        }""",
    )
    x, r, index = make_values(3, 6), make_values(4, 6), torch.tensor([[0, 1, 2, 2], [1, 0, 2, 0]])
    outputs = model({"v.x": x, "e.r": r, "e.index": index})
    head, relation, tail = (torch.complex(*y.chunk(2, 1)) for y in (x[index[0]], r, x[index[1]]))
    expected = {
        "complex": (head * relation * tail.conj()).real,
        "real": x[index[0]] * r * x[index[1]],
        "moduli": relation.abs() ** 3,
        "cubes": r.abs() ** 3,
    }
    for name, terms in expected.items():
        torch.testing.assert_close(outputs[name], terms.sum(1, keepdim=True))


def test_compgcn_matches_a_loop_over_nodes(tmp_path):
    model = compile_text(
        tmp_path,
        """use std.knowledge (CompGCN)
        graph { node v { x: float[4] } edge e: v -> v { kind: class[2] } }
        model M {
          table = param([2, 4])
          h, relations = CompGCN(v.x, e, e.kind, table, 3)
          output y = h
        }""",
    )
    weights = {name.removeprefix("h_CompGCN."): x for name, x in model.state_dict().items()}
    x, kind = make_values(3, 4), torch.tensor([0, 1, 1, 0])
    src, dst = index = torch.tensor([[0, 1, 2, 2], [1, 0, 1, 0]])
    actual = model({"v.x": x, "e.kind": kind, "e.index": index})["y"]
    r = weights["table_param"][kind]
    for node in range(3):
        incoming, outgoing = (
            (x[other] * r)[endpoint == node].mean(0).nan_to_num()
            for endpoint, other in ((dst, src), (src, dst))
        )
        expected = (
            weights["incoming_linear.weight"] @ incoming
            + weights["outgoing_linear.weight"] @ outgoing
            + weights["loop_linear.weight"] @ (x[node] * weights["loop_param"])
            + weights["loop_linear.bias"]
        )
        torch.testing.assert_close(actual[node], expected / 3)


def make_triple_tables():
    head, relation, tail = make_triples()[0].T
    return {"edges": {"src": head, "dst": tail, "relation": relation}}


def make_community_tables():
    rng, community = np.random.default_rng(0), np.arange(120) % 4
    src, dst = sample_community_edges(community, rng)
    words = np.eye(4)[community] + rng.random((120, 4))
    return {
        "nodes": {"id": range(120), "words": words, "label": community},
        "edges": {"src": src, "dst": dst},
    }


_NODE_SIZES = {"features": 4, "classes": 4, "hidden": 8, "drop": 0.1}
SPECS = {
    "vgae": (make_community_tables, {"features": 4}, "auc", 0.7),
    "dropedge": (make_community_tables, _NODE_SIZES, "accuracy", 0.9),
    "label_inputs": (make_community_tables, _NODE_SIZES, "accuracy", 0.9),
    "dgi": (make_community_tables, {"features": 4, "size": 16}, None, None),
    "graphmae": (make_community_tables, {"features": 4, "size": 16}, None, None),
    "diffpool": (make_ring_tables, {"hidden": 8}, "accuracy", 0.9),
    "mincut": (make_ring_tables, {"hidden": 8}, "accuracy", 0.9),
    "complex": (make_triple_tables, {"size": 16}, "mrr", 0.8),
    "compgcn": (make_triple_tables, {"size": 16}, "mrr", 0.5),
}


@pytest.mark.parametrize(
    "spec", sorted(SPECS_DIRECTORY.glob("objectives/*.gnn")), ids=lambda x: x.stem
)
def test_each_objective_spec_trains(tmp_path, spec):
    make_tables, sizes, metric, minimum = SPECS[spec.stem]
    options = sizes | {"optimizer": "adam(lr = 0.03)", "epochs": 50, "validate_every": 5}
    run = gnnspec.train(spec, make_tables(), tmp_path / "run", quiet=True, **options)
    if metric:
        assert run.metrics["test"][metric] > minimum
    else:
        assert run.metrics["val"]["loss"] < 0.7 * run.history.epochs[0].loss
