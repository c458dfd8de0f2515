"""A module reads a PyG object with the same binding and vocabularies as training."""

import benchmarks.pyg_compatibility

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import gnnspec
from gnnspec.errors import InputError
from gnnspec.inference.predict import Predictions

EDGES = torch.tensor([[1, 2], [0, 0]])


def compile_spec(directory, graph, model, header=""):
    spec = directory / "model.gnn"
    spec.write_text(f"{header}\ngraph {{ {graph} }}\nmodel M {{ {model} }}", encoding="utf-8")
    return gnnspec.compile(spec)


def test_reads_the_tensors_named_by_from(tmp_path):
    x, pos = torch.zeros(3, 3), torch.arange(9.0).view(3, 3)
    model = compile_spec(
        tmp_path, 'node n { position: float[3] from "pos" }', "output y = n.position"
    )
    assert torch.equal(model(Data(x=x, pos=pos))["y"], pos)
    with pytest.raises(InputError, match="is read from `pos`"):
        model(Data(x=x))
    model = compile_spec(tmp_path, 'node n { v: float[2] from ["b", "a"] }', "output y = n.v")
    assert torch.equal(model(Data(x=x, a=pos[:, 0], b=pos[:, 1]))["y"], pos[:, [1, 0]])


def test_loaded_module_applies_the_stored_binding_and_vocabulary(tmp_path):
    spec = tmp_path / "model.gnn"
    spec.write_text(
        """graph { node n { z: class, features: float, y: float } }
        model M { output hidden = embed(n.z, 1) + n.features  output p = linear(hidden, 1) }
        train { predict n.y from p  epochs = 1 }""",
        encoding="utf-8",
    )
    x, z = torch.arange(30.0)[:, None], torch.tensor([1, 6, 8] * 10)
    gnnspec.train(spec, Data(x=x, z=z, y=x, edge_index=EDGES), tmp_path / "run", quiet=True)
    new = Data(x=x[:3], features=-x[:3], z=torch.tensor([8, 1, 2]), edge_index=EDGES)
    actual = gnnspec.load(tmp_path / "run")(new)["hidden"].detach()[:, 0]
    expected = Predictions(tmp_path / "run", new).build_tables()["n"]["hidden"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert actual[2] == x[2]


@pytest.mark.parametrize(
    ("expression", "reads_degree"),
    [
        ("GCN(n.x, e, 2)", True),
        ("GCN(n.x, e, 2, weight = e.w)", True),
        ("log(degree(reverse(e)) + 1) + n.x", True),
        ("SAGE(n.x, e, 2)", False),
        ("pool(e.w, mean, to = dst) + pool(n.x[e.src], max, to = dst)", False),
    ],
)
def test_rejects_a_sampled_batch_if_the_model_reads_degrees(tmp_path, expression, reads_degree):
    graph = "node n { x: float } edge e: n -> n { w: float }"
    model = compile_spec(tmp_path, graph, f"output y = {expression}", "use std.conv (GCN, SAGE)")
    tensors = {"x": torch.ones(3, 1), "edge_index": EDGES, "edge_weight": torch.ones(2)}
    expected = model(Data(**tensors, n_id=torch.arange(3)))["y"]
    batch = Data(**tensors, n_id=torch.tensor([7, 3, 40]), batch_size=1)
    if reads_degree:
        with pytest.raises(InputError, match=r"(?s)reads the degrees of `e`.*full graph"):
            model(batch)
    else:
        assert torch.equal(model(batch)["y"], expected)
