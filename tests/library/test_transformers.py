"""Parity tests for std.transformer, and the limits of `complete`."""

import benchmarks.pyg_compatibility

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

from gnnspec import SpecError
from gnnspec.errors import InputError
from tests.library.parity import (
    bind_named_weights,
    bind_weights,
    broadcast_pairs,
    compile_body,
    densify_edge_values,
    make_adjacency,
)
from tests.support.backends import BACKENDS, make_runner


def apply_untrained_batch_norm(x, scale, shift):
    return x / (1 + 1e-5) ** 0.5 * scale + shift


def test_gated_gcn_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        h, (receiver, sender) = g.x[:, :3], broadcast_pairs(g.x[:, :3])
        score = receiver @ weights[0].T + weights[1] + sender @ weights[2].T + weights[3]
        score = score + densify_edge_values(g.tie, g.kind) @ weights[4].T + weights[5]
        gate = make_adjacency(g.tie)[..., None] * torch.sigmoid(score)
        aggregated = (gate * (sender @ weights[6].T + weights[7])).sum(1) / (gate.sum(1) + 1e-6)
        return (
            h
            + apply_untrained_batch_norm(
                h @ weights[8].T + weights[9] + aggregated, *weights[10:12]
            ).relu(),
            g.kind + apply_untrained_batch_norm(score[g.tie[1], g.tie[0]], *weights[12:]).relu(),
        )

    assert_parity(
        "h, e = GatedGCN(item.x[:3], tie, tie.kind)\noutput h = h\noutput e = e", compute_reference
    )


def test_gps_matches_reference(assert_parity):
    def compute_reference(g, *parameters):
        local = pyg.GINConv(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)))
        submodules = ["attn.out_proj", "conv.nn.0", "conv.nn.2", "norm1.module", "norm2.module"]
        submodules += ["mlp.0", "mlp.3", "norm3.module"]
        names = [f"{submodule}.{leaf}" for submodule in submodules for leaf in ("weight", "bias")]
        weights = dict(
            zip(["attn.in_proj_weight", "attn.in_proj_bias", *names], parameters, strict=True)
        )
        return bind_named_weights(pyg.GPSConv(4, local, heads=2), weights)(g.x, g.arc, g.batch)

    assert_parity("GPS(item.x, arc, 2)", compute_reference)


def test_graph_norm_matches_reference(assert_parity):
    def compute_reference(g, mean_scale, weight, bias):
        return bind_weights(pyg.GraphNorm(4), weight, bias, mean_scale)(g.x, g.batch)

    assert_parity("GraphNorm(item.x)", compute_reference)


def bind_transformer_conv(weights, extra_names=(), **options):
    names = [f"lin_{x}.{leaf}" for x in ("query", "key", "value") for leaf in ("weight", "bias")]
    names += [*extra_names[:1], "lin_skip.weight", "lin_skip.bias", *extra_names[1:]]
    module = pyg.TransformerConv(4, 3, 2, **options)
    return bind_named_weights(module, dict(zip(names, weights, strict=True)))


def test_transformer_conv_matches_reference(assert_parity):
    assert_parity(
        "TransformerConv(item.x, arc, 3, 2)",
        lambda g, *weights: bind_transformer_conv(weights)(g.x, g.arc),
    )


def test_gated_transformer_conv_with_edge_features_and_averaged_heads(assert_parity):
    def compute_reference(g, *weights):
        names = ("lin_edge.weight", "lin_beta.weight")
        conv = bind_transformer_conv(weights, names, concat=False, beta=True, edge_dim=3)
        return conv(g.x, g.arc, g.features)

    assert_parity(
        "TransformerConv(item.x, arc, 3, 2, join = false, features = arc.features, gated = true)",
        compute_reference,
    )


COMPLETE_SUM_BODY = "pass complete(item) { message item.x[src] aggregate sum }"


@pytest.mark.parametrize("backend", BACKENDS)
def test_complete_accepts_interleaved_and_empty_graphs_and_rejects_oversized(backend, tmp_path):
    run = make_runner(compile_body(tmp_path, COMPLETE_SUM_BODY), backend, tmp_path)

    def compute_sums(x, batch, graph_count):
        x, batch = np.float32(x)[:, None].repeat(4, 1), np.int64(batch)
        return run({"item.x": x, "item.batch": batch, "global.count": graph_count})["out"][
            :, 0
        ].tolist()

    assert compute_sums([1, 2, 4, 8], [2, 0, 2, 3], 5) == [5, 2, 5, 8]
    assert compute_sums([], [], 1) == []
    with pytest.raises(InputError, match="up to 8192 nodes"):
        compute_sums([1] * 8193, [0] * 8193, 1)


def test_complete_requires_node_set(tmp_path):
    with pytest.raises(SpecError, match="expected a node set"):
        compile_body(tmp_path, COMPLETE_SUM_BODY.replace("(item)", "(arc)"))
