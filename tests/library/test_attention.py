"""Parity tests for std.attention and std.pooling."""

import benchmarks.pyg_compatibility

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

from tests.library.parity import (
    bind_named_weights,
    bind_weights,
    compile_body,
    make_adjacency,
    make_feed,
)


def make_pyg_gat(weight, source_attention, target_attention, *extra_weights, **options):
    weights = {
        "lin.weight": weight,
        "att_src": source_attention[None],
        "att_dst": target_attention[None],
    }
    if "edge_dim" in options:
        weights |= {"lin_edge.weight": extra_weights[0], "att_edge": extra_weights[1][None]}
    return bind_named_weights(
        pyg.GATConv(4, 3, 2, **options), weights | {"bias": extra_weights[-1]}
    )


def make_pyg_gatv2(*parameters, **options):
    names = ["lin_l.weight", "lin_l.bias", "lin_r.weight", "lin_r.bias"]
    names += ["lin_edge.weight"] * ("edge_dim" in options)
    weights = dict(zip(names, parameters, strict=False)) | {
        "att": parameters[-2][None],
        "bias": parameters[-1],
    }
    return bind_named_weights(pyg.GATv2Conv(4, 3, 2, **options), weights)


parametrize_gat_layers = pytest.mark.parametrize(
    ("layer", "peer"), [("GAT", make_pyg_gat), ("GATv2", make_pyg_gatv2)]
)


@parametrize_gat_layers
def test_concatenated_heads_match_pyg(assert_parity, layer, peer):
    assert_parity(
        f"{layer}(item.x, looped, 3, 2)", lambda g, *weights: peer(*weights)(g.x, g.looped)
    )


@parametrize_gat_layers
def test_averaged_heads_with_edge_features_and_attention_output_matches_reference(
    assert_parity, layer, peer
):
    def compute_reference(g, *weights):
        conv = peer(*weights, concat=False, edge_dim=3)
        h, (_, attention) = conv(g.x, g.arc, g.features, return_attention_weights=True)
        return h, attention

    assert_parity(
        f"""h, a = {layer}WithAttention(item.x, arc, 3, 2, join = false, features = arc.features)
        output out = h
        output attention = a""",
        compute_reference,
    )


@pytest.mark.parametrize("layer", ["GAT", "GATv2"])
def test_attention_dropout_drops_entire_messages_only_in_training(tmp_path, layer):
    torch.manual_seed(0)
    model = compile_body(tmp_path, f"{layer}(item.x, arc, 3, drop = 0.5)")
    feed = make_feed()
    # Item 6 has only its self-loop, and the bias is initialized to 0.
    eval_output = model.eval()(feed)["out"][6]
    samples = torch.stack([model.train()(feed)["out"][6] for _ in range(40)])
    dropped = (samples == 0).all(1)
    assert 10 <= dropped.sum() <= 30
    torch.testing.assert_close(samples[~dropped], (2 * eval_output).expand_as(samples[~dropped]))


@pytest.mark.parametrize("ratio", [0.5, 0.8])
def test_top_k_pooling_matches_reference(assert_parity, ratio):
    def compute_reference(g, direction):
        pool = bind_weights(pyg.TopKPooling(4, ratio), direction[None])
        h, edges, _, batch, selected, _ = pool(g.x, g.arc, batch=g.batch)
        # PyG sorts the selected nodes by score; gnnspec preserves the input order.
        aggregated = make_adjacency(edges, rows=len(h), columns=len(h)) @ h
        return h[selected.argsort()], aggregated[selected.argsort()], pyg.global_add_pool(h, batch)

    assert_parity(
        f"""h, edges = TopKPool(item.x, arc, {ratio})
        output selected = h
        output aggregated = pool(h[edges.src], sum, to = dst)
        output total = pool(h, sum)""",
        compute_reference,
    )


def test_set2set_matches_reference(assert_parity):
    def compute_reference(g, w_ih, b_ih, w_hh, b_hh):
        return bind_weights(pyg.Set2Set(4, 3), w_ih, w_hh, b_ih, b_hh)(g.x, g.batch)

    assert_parity("Set2Set(item.x, 3)", compute_reference)


def test_attention_pooling_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        pool = pyg.AttentionalAggregation(nn.Linear(4, 1, bias=False), nn.Linear(4, 5))
        return bind_weights(pool, *weights)(g.x, g.batch)

    assert_parity("AttentionPool(item.x, 5)", compute_reference)
