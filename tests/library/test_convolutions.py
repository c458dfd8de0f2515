"""Parity tests for std.matrices, std.conv and std.depth."""

import math

import benchmarks.pyg_compatibility

import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm
from torch_geometric import nn as pyg

from gnnspec.errors import InputError
from tests.library.parity import (
    ITEM_COUNT,
    bind_named_weights,
    bind_weights,
    compile_body,
    invert_degrees,
    make_adjacency,
    make_feed,
    normalize_random_walk,
    normalize_symmetric,
)

EYE = torch.eye(ITEM_COUNT).double()


def make_pyg_gcn(weight, bias):
    return bind_named_weights(
        pyg.GCNConv(weight.shape[1], weight.shape[0]), {"lin.weight": weight, "bias": bias}
    )


def make_mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def test_adjacency_and_laplacian_in_each_normalisation_matches_reference(assert_parity):
    def compute_reference(g):
        a = make_adjacency(g.arc, g.weight)
        directed = invert_degrees(a.sum(1), 0.5) @ a @ invert_degrees(a.sum(0), 0.5)
        laplacians = [
            torch.diag(a.sum(1)) - a,
            EYE - normalize_symmetric(a),
            EYE - normalize_random_walk(a),
        ]
        return torch.cat([matrix @ g.x for matrix in (directed, *laplacians)], 1)

    assert_parity(
        """concat(
          Adjacency(item.x, arc, arc.weight, "directed"),
          [Laplacian(item.x, arc, arc.weight, n) for n in ["none", "symmetric", "random_walk"]],
        )""",
        compute_reference,
    )


def test_gcn_matches_reference(assert_parity):
    assert_parity(
        "GCN(item.x, looped, 5)", lambda g, weight, bias: make_pyg_gcn(weight, bias)(g.x, g.looped)
    )


def test_gcn_with_edge_weights_matches_reference(assert_parity):
    assert_parity(
        "GCN(item.x, looped, 5, looped.gain)",
        lambda g, weight, bias: make_pyg_gcn(weight, bias)(g.x, g.looped, g.gain[:, 0]),
    )


def test_gcn_with_random_walk_normalisation_matches_reference(assert_parity):
    assert_parity(
        'GCN(item.x, arc, 5, arc.weight, "random_walk")',
        lambda g, weight, bias: (
            normalize_random_walk(make_adjacency(g.arc, g.weight) + EYE) @ g.x @ weight.T + bias
        ),
    )


@pytest.mark.parametrize("layer", ["GCN", "Cheb", "DirectedGCN"])
def test_rejects_negative_degrees(tmp_path, layer):
    model = compile_body(tmp_path, f"{layer}(item.x, arc, 2, weight = arc.weight)")
    feed = make_feed()
    with pytest.raises(InputError, match="edge weights"):
        model(feed | {"arc.weight": -9 * feed["arc.weight"]})


@pytest.mark.parametrize(("norm", "pyg_norm"), [("symmetric", "sym"), ("none", None)])
def test_cheb_matches_reference(assert_parity, norm, pyg_norm):
    def compute_reference(g, weight, bias):
        strength = (g.strength + g.strength.roll(len(g.strength) // 2, 0)) / 2
        weights = {f"lins.{k}.weight": chunk for k, chunk in enumerate(weight.chunk(4, 1))}
        conv = bind_named_weights(pyg.ChebConv(4, 5, 4, pyg_norm), weights | {"bias": bias})
        # PyG's default `lambda_max` is per batch, so compute it per graph here.
        max_degree = pyg.global_max_pool(make_adjacency(g.tie, strength).sum(1, True), g.batch)[
            :, 0
        ]
        bound = torch.tensor(2.0) if pyg_norm else 2 * max_degree
        return conv(g.x, g.tie, strength[:, 0], g.batch, bound)

    # PyG uses source degrees, so gradients match only if both directions share one weight.
    symmetric_weight = "(tie.strength + opposite(tie.strength)) / 2"
    assert_parity(f'Cheb(item.x, tie, 5, 3, {symmetric_weight}, "{norm}")', compute_reference)


def test_appnp_matches_reference(assert_parity):
    assert_parity(
        "APPNP(item.x, arc, 4, 0.2, arc.weight)",
        lambda g: pyg.APPNP(4, 0.2)(g.x, g.arc, g.weight[:, 0]),
    )


@pytest.mark.parametrize("reducer", ["mean", "sum"])
def test_sage_matches_reference(assert_parity, reducer):
    assert_parity(
        f"SAGE(item.x, arc, 5, {reducer})",
        lambda g, *weights: bind_weights(pyg.SAGEConv(4, 5, reducer), *weights)(g.x, g.arc),
    )


def test_sage_between_two_node_sets_matches_reference(assert_parity):
    assert_parity(
        "SAGE(tag.t, marks, 5, root = item.x)",
        lambda g, *weights: bind_weights(pyg.SAGEConv((3, 4), 5), *weights)((g.t, g.x), g.marks),
    )


def test_sage_pool_matches_reference(assert_parity):
    assert_parity(
        "SAGEPool(item.x, arc, 5)",
        lambda g, *weights: bind_weights(pyg.SAGEConv(4, 5, "max", project=True), *weights)(
            g.x, g.arc
        ),
    )


def test_sage_lstm_matches_reference(assert_parity):
    # PyG also runs the LSTM over padding, so the reference calls the LSTM once per node.
    def compute_reference(g, w_ih, w_hh, bias, weight, b, w_root):
        lstm = bind_weights(nn.LSTM(4, 3), w_ih, w_hh, bias, torch.zeros_like(bias))
        neighbor_features = [g.x[g.arc[0, g.arc[1] == node]] for node in range(ITEM_COUNT)]
        m = torch.stack(
            [lstm(xs)[0][-1] if len(xs) else xs.new_zeros(3) for xs in neighbor_features]
        )
        return m @ weight.T + b + g.x @ w_root.T

    assert_parity("SAGE(item.x, arc, 5, lstm(3))", compute_reference)


def test_gin_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        return bind_weights(pyg.GINConv(make_mlp(4, 6, 5), train_eps=True), *weights)(g.x, g.arc)

    assert_parity("GIN(item.x, arc, [6, 5], learn_eps = true)", compute_reference)


def test_gin_with_edge_features_matches_reference(assert_parity):
    def compute_reference(g, w_edge, b_edge, *weights):
        conv = bind_weights(pyg.GINEConv(make_mlp(4, 6, 5), edge_dim=3), *weights, w_edge, b_edge)
        return conv(g.x, g.arc, g.features)

    assert_parity("GIN(item.x, arc, [6, 5], features = arc.features)", compute_reference)


@pytest.mark.parametrize("reducer", ["max", "sum"])
def test_edge_conv_matches_reference(assert_parity, reducer):
    assert_parity(
        f"EdgeConv(item.x, arc, [6, 5], {reducer})",
        lambda g, *weights: bind_weights(pyg.EdgeConv(make_mlp(8, 6, 5), reducer), *weights)(
            g.x, g.arc
        ),
    )


def test_pna_matches_reference(assert_parity):
    histogram = torch.tensor([0, 1, 1])  # One node of degree 1, and one of degree 2.

    def compute_reference(g, *weights):
        scalers = ["identity", "amplification", "attenuation"]
        reducers = ["mean", "min", "max", "std"]
        conv = pyg.PNAConv(4, 6, reducers, scalers, histogram, 3, towers=2, divide_input=True)
        # PyG first projects edge features to the tower width; `PNA` leaves that to the caller.
        encoder = [torch.eye(2, 3).double(), torch.zeros(2).double()]
        conv = bind_weights(
            conv, *encoder, *weights[0:2], *weights[4:6], *weights[2:4], *weights[6:8], *weights[8:]
        )
        return conv(g.x, g.tie, g.kind)

    assert_parity(
        f"PNA(item.x, tie, 6, {math.log(6) / 2}, tie.kind[:2], towers = 2)", compute_reference
    )


def test_directed_gcn_matches_reference(assert_parity):
    def compute_reference(g, parent_weight, child_weight, w_root, bias):
        zero = torch.zeros(5).double()
        conv = pyg.DirGNNConv(pyg.SAGEConv(4, 5, root_weight=False), alpha=0.3)
        return bind_weights(conv, parent_weight, zero, child_weight, zero, w_root, bias)(g.x, g.arc)

    assert_parity('DirectedGCN(item.x, arc, 5, 0.3, norm = "random_walk")', compute_reference)


def test_directed_gcn_normalises_by_in_and_out_degree(assert_parity):
    def compute_reference(g, parent_weight, child_weight, bias):
        a = make_adjacency(g.arc)
        s = invert_degrees(a.sum(1), 0.5) @ a @ invert_degrees(a.sum(0), 0.5)
        return (s @ g.x @ parent_weight.T + s.T @ g.x @ child_weight.T) / 2 + bias

    assert_parity("DirectedGCN(item.x, arc, 5, root = false)", compute_reference)


@pytest.mark.parametrize("skip", ["res+", "res", "dense"])
def test_deepgcn_matches_reference(assert_parity, skip):
    def compute_reference(g, *weights):
        (scale, shift), conv = (weights[:2], weights[2:])[:: 1 if skip == "res+" else -1]
        block = pyg.DeepGCNLayer(
            make_pyg_gcn(*conv), lambda h: layer_norm(h, [4], scale, shift), torch.relu, skip
        )
        return block(g.x, g.arc)

    assert_parity(f'DeepGCN(item.x, arc, skip = "{skip}")', compute_reference)


def test_highway_matches_reference(assert_parity):
    def compute_reference(g, w_gate, b_gate, weight, bias):
        gate = torch.sigmoid(g.x @ w_gate.T + b_gate)
        return torch.relu(
            normalize_symmetric(make_adjacency(g.arc) + EYE) @ g.x @ weight.T + bias
        ) * gate + g.x * (1 - gate)

    assert_parity("Highway(item.x, arc)", compute_reference)


def test_concat_skip_matches_reference(assert_parity):
    assert_parity(
        "ConcatSkip(item.x, item.y, arc, 5)",
        lambda g, weight, bias: make_pyg_gcn(weight, bias)(torch.cat([g.x, g.y], 1), g.arc),
    )


def test_gcnii_matches_reference(assert_parity):
    assert_parity(
        "GCNII(item.x, item.y, arc, 3, 0.2, 0.7)",
        lambda g, weight: bind_weights(pyg.GCN2Conv(4, 0.2, 0.7, 3), weight.T)(g.x, g.y, g.arc),
    )
