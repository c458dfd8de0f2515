"""Parity tests for std.temporal, against the papers' equations on dense matrices."""

import torch
from torch import nn
from torch.nn.functional import conv1d, layer_norm, pad

from tests.library.parity import (
    ITEM_COUNT,
    STEP_COUNT,
    bind_weights,
    make_adjacency,
    normalize_random_walk,
    normalize_symmetric,
)


def apply_causal_conv(x, weight, bias, kernel, dilation=1):
    """Apply a causal `conv1d` to `[rows, steps, features]`. Taps in `w` are newest first."""
    taps = weight.view(len(weight), kernel, -1).flip(1).mT
    return conv1d(pad(x.mT, [(kernel - 1) * dilation, 0]), taps, bias, dilation=dilation).mT


def propagate_features(a, x):
    return torch.einsum("ij,jtf->itf", a, x)


def test_dcrnn_with_time_varying_edges_matches_reference(assert_parity):
    def compute_reference(g, w_gates, b_gates, w_new, b_new):
        h, states = g.y, []
        for step in range(STEP_COUNT):
            a = make_adjacency(g.arc, g.present[:, step])
            walks = [
                normalize_random_walk(adjacency).matrix_power(k)
                for adjacency in (a, a.T)
                for k in (1, 2)
            ]

            def diffuse_features(*inputs, walks=walks):
                x = torch.cat(inputs, 1)
                return torch.cat([x, *(walk @ x for walk in walks)], 1)

            x = g.series[:, step]
            r, u = torch.sigmoid(diffuse_features(x, h) @ w_gates.T + b_gates).chunk(2, 1)
            h = u * h + (1 - u) * torch.tanh(diffuse_features(x, r * h) @ w_new.T + b_new)
            states.append(h)
        return torch.stack(states, 1), h

    body = "all_states, final = DCRNN(item.series, item.y, arc, 2, arc.present)"
    assert_parity(body + "\noutput states = all_states\noutput h = final", compute_reference)


def test_temporal_convolution_matches_reference(assert_parity):
    assert_parity(
        "TemporalConv(item.series, 3, 3, 2)",
        lambda g, weight, bias: apply_causal_conv(g.series, weight, bias, 3, 2),
    )


def test_stgcn_matches_reference(assert_parity):
    def apply_gated_conv(x, weights, bias, w_skip, b_skip):
        p, q = apply_causal_conv(x, weights, bias, 2).chunk(2, -1)
        return (p + x @ w_skip.T + b_skip) * torch.sigmoid(q)

    def compute_reference(g, *weights):
        h = apply_gated_conv(g.series, *weights[:4])
        scaled = -normalize_symmetric(make_adjacency(g.tie, g.strength))
        polynomials = [
            torch.eye(ITEM_COUNT).double(),
            scaled,
            2 * scaled @ scaled - torch.eye(ITEM_COUNT),
        ]
        h = torch.relu(
            torch.cat([propagate_features(t, h) for t in polynomials], -1) @ weights[4].T
            + weights[5]
        )
        return layer_norm(apply_gated_conv(h, *weights[6:10]), [5], *weights[10:])

    assert_parity(
        "STGCN(item.series, tie, 5, 3, kernel = 2, weight = tie.strength)", compute_reference
    )


def test_skeleton_convolution_matches_reference(assert_parity):
    def compute_reference(g, w_root, bias, outward, inward, *weights):
        h = g.series @ w_root.T + bias
        a, scaled = make_adjacency(g.arc), make_adjacency(g.arc, g.weight)
        mask = scaled / a.clamp(min=1)
        h = h + propagate_features(normalize_random_walk(a) * mask, g.series) @ outward.T
        h = h + propagate_features(normalize_random_walk(a.T) * mask.T, g.series) @ inward.T
        h = apply_causal_conv(torch.relu(layer_norm(h, [5], *weights[:2])), *weights[2:4], 3)
        return torch.relu(layer_norm(h, [5], *weights[4:6]) + g.series @ weights[6].T + weights[7])

    assert_parity(
        "SkeletonConv(item.series, [arc, reverse(arc)], 5, 3, arc.weight, layer_norm)",
        compute_reference,
    )


def test_structural_rnn_matches_reference(assert_parity):
    def run_lstm(x, w_ih, b_ih, w_hh, b_hh):
        return bind_weights(nn.LSTM(x.shape[-1], 3, batch_first=True), w_ih, w_hh, b_ih, b_hh)(x)[0]

    def compute_reference(g, *weights):
        steps = [make_adjacency(g.arc, g.present[:, t]) @ g.series[:, t] for t in range(STEP_COUNT)]
        edge_outputs = [
            run_lstm(torch.stack(steps, 1), *weights[:4]),
            run_lstm(g.series**2, *weights[4:8]),
        ]
        return run_lstm(torch.cat([g.series, *edge_outputs], -1), *weights[8:])

    assert_parity(
        """x = item.series
        memory = zeros([18])
        scan {
          near = pool(arc.present * x[arc.src], sum, to = dst)
          h, memory = StructuralRNN(x, [near, x * x], memory)
        }
        output out = h""",
        compute_reference,
    )
