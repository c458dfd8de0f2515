"""Weights and edge masks from PyG, against PyG's own results."""

import benchmarks.pyg_compatibility

import pytest
import safetensors.torch
import torch
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import gnnspec
from gnnspec.errors import GnnspecError

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(12, 4, generator=GENERATOR)
EDGES = torch.stack([torch.arange(24) % 12, (torch.arange(24) * 5 // 3 + 1) % 12])
EDGES = EDGES[:, EDGES[0] != EDGES[1]]
LAYERS = {
    "GCN(h, e, 4)": lambda: pyg.GCNConv(4, 4),
    "SAGE(h, e, 4)": lambda: pyg.SAGEConv(4, 4),
    "GAT(h, e, 2, heads = 2)": lambda: pyg.GATConv(4, 2, heads=2),
    "GATv2(h, e, 2, heads = 2)": lambda: pyg.GATv2Conv(4, 2, heads=2),
    "GIN(h, e, [4, 4])": lambda: pyg.GINConv(pyg.MLP([4, 4, 4], norm=None)),
    "GIN(h, e, [4], true)": lambda: pyg.GINConv(torch.nn.Linear(4, 4), train_eps=True),
    "SAGEPool(h, e, 4)": lambda: pyg.SAGEConv(4, 4, "max", project=True),
    "Cheb(h, e, 4)": lambda: pyg.ChebConv(4, 4, 3),
    "EdgeConv(h, e, [4])": lambda: pyg.EdgeConv(torch.nn.Linear(8, 4)),
}


class Reference(torch.nn.Module):
    def __init__(self, create_layer):
        super().__init__()
        self.lin = torch.nn.Linear(4, 3)
        self.convs = torch.nn.ModuleList(create_layer() for _ in range(2))
        self.norms = torch.nn.ModuleList(pyg.BatchNorm(4) for _ in range(2))
        for name, tensor in [*self.named_parameters(), *self.norms.named_buffers()]:
            if tensor.is_floating_point():
                tensor.data.uniform_(0.1 if "var" in name else -1, 1, generator=GENERATOR)

    def forward(self, x, edge_index):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, edge_index)).tanh()
        return self.lin(x)


class Adapter(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, edge_index):
        return self.model({"n.x": x, "e.index": edge_index})["y"]


def build_models(tmp_path, call):
    (spec := tmp_path / "model.gnn").write_text(f"""
use std.conv ({call.partition("(")[0]})
graph {{ node n {{ x: float[4], label: class[3] }} edge e: n -> n }}
model M {{
  h = n.x
  repeat 2 {{ h = tanh(batch_norm({call})) }}
  output y = linear(h, 3)
}}
train {{ predict n.label from y }}""")
    return gnnspec.compile(spec).eval(), Reference(LAYERS[call]).eval()


@pytest.mark.parametrize("call", LAYERS)
def test_loaded_weights_reproduce_pyg(tmp_path, call):
    model, reference = build_models(tmp_path, call)
    gnnspec.load_pyg_weights(model, reference.state_dict())
    # On a directed graph, PyG's Laplacian has out-degrees where the library's has in-degrees.
    edges = torch.cat([EDGES, EDGES.flip(0)], 1) if call.startswith("Cheb") else EDGES
    torch.testing.assert_close(Adapter(model)(X, edges), reference(X, edges), atol=1e-4, rtol=1e-4)


def test_safetensors_file_is_exported_with_class_names(tmp_path):
    model, reference = build_models(tmp_path, "GCN(h, e, 4)")
    safetensors.torch.save_file(reference.state_dict(), path := tmp_path / "w.safetensors")
    gnnspec.load_pyg_weights(model, path, class_names=(names := ["low", "mid", "high"]))
    gnnspec.export(model, tmp_path / "m.onnx")
    data = {
        "n": {"id": list(range(12)), "x": X.tolist()},
        "e": {"src": EDGES[0].tolist(), "dst": EDGES[1].tolist()},
    }
    labels = gnnspec.predict(tmp_path / "m.onnx", data)["label"].to_pylist()
    assert labels == [names[index] for index in reference(X, EDGES).argmax(1)]


def test_unmatched_ambiguous_and_pickled_weights_are_rejected(tmp_path):
    model, reference = build_models(tmp_path, "GCN(h, e, 4)")
    with pytest.raises(GnnspecError, match=r"in the PyG weights: `convs.0` \(lin_l"):
        gnnspec.load_pyg_weights(model, Reference(LAYERS["SAGE(h, e, 4)"]))
    state = {
        k.replace("convs.0", "up").replace("convs.1", "down"): x
        for k, x in reference.state_dict().items()
    }
    with pytest.raises(GnnspecError, match="cannot be ordered by name"):
        gnnspec.load_pyg_weights(model, state)
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(GnnspecError, match="pickle files are not supported"):
        gnnspec.load_pyg_weights(model, tmp_path / "w.pt")
    assert model.is_untrained
    assert gnnspec.load_pyg_weights(model, state, layers={"h_GCN": "up"})["h_GCN_2"] == "down"


@pytest.mark.parametrize("call", list(LAYERS)[:5])
def test_edge_masks_match_pyg(tmp_path, call):
    model, reference = build_models(tmp_path, call)
    gnnspec.load_pyg_weights(model, reference)
    adapter, results = Adapter(model), []
    for module in (adapter, reference):
        mask = torch.linspace(-2, 2, EDGES.shape[1]).requires_grad_()
        set_masks(module, mask, EDGES)
        output = module(X, EDGES)
        clear_masks(module)
        results.append((output, torch.autograd.grad(output.sum(), mask), module(X, EDGES)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(module, pyg.MessagePassing) for module in adapter.modules())


def test_gnn_explainer_learns_the_same_edge_mask(tmp_path):
    model, reference = build_models(tmp_path, "GCN(h, e, 4)")
    gnnspec.load_pyg_weights(model, reference)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainers = [
        Explainer(module, GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
        for module in (Adapter(model), reference)
    ]
    explainers[0](X, EDGES, index=0)  # Compiling the masked replica may draw random numbers.
    masks = []
    for explainer in explainers:
        torch.manual_seed(0)
        masks.append(explainer(X, EDGES, index=0).edge_mask)
    assert masks[0].any()
    torch.testing.assert_close(*masks, atol=1e-4, rtol=1e-4)


def test_edge_features_embeddings_and_cells_are_paired(tmp_path):
    (spec := tmp_path / "model.gnn").write_text("""
use std.conv (GIN, GAT, GATv2)
use std.depth (GCNII)
graph { node n { kind: class[3] } edge e: n -> n { f: float[2] } }
model M {
  x = embed(n.kind, 4)
  h = layer_norm(GIN(x, e, [4], features = e.f))
  h = GATv2(GAT(h, e, 2, heads = 2, features = e.f), e, 2, heads = 2, features = e.f)
  h, c = lstm_cell(gru_cell(GCNII(h, x, e, 2), h), x, x)
  output y = h + c
}""")
    torch.manual_seed(0)
    modules = torch.nn.ModuleList(
        [
            torch.nn.Embedding(3, 4),
            pyg.GINEConv(torch.nn.Sequential(torch.nn.Linear(4, 4)), edge_dim=2),
            torch.nn.LayerNorm(4),
            pyg.GATConv(4, 2, heads=2, edge_dim=2),
            pyg.GATv2Conv(4, 2, heads=2, edge_dim=2),
            pyg.GCN2Conv(4, alpha=0.1, theta=0.5, layer=2),
            torch.nn.GRUCell(4, 4),
            torch.nn.LSTMCell(4, 4),
        ]
    )
    for weight in modules.parameters():
        weight.data.normal_()
    gnnspec.load_pyg_weights(model := gnnspec.compile(spec), modules)
    embed, gine, norm, gat, gatv2, gcnii, gru, lstm = modules
    kind, features = torch.arange(12) % 3, torch.randn(EDGES.shape[1], 2)
    x = embed(kind)
    h = gatv2(gat(norm(gine(x, EDGES, features)), EDGES, features), EDGES, features)
    expected = sum(lstm(gru(gcnii(h, x, EDGES), h), (x, x)))
    actual = model({"n.kind": kind, "e.index": EDGES, "e.f": features})["y"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
