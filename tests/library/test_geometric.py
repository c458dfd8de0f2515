"""Parity tests for std.atomistic and std.geometric."""

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch.nn.functional import layer_norm, silu
from torch_geometric.nn.models import schnet

from tests.library.parity import (
    apply_mlp,
    bind_weights,
    broadcast_pairs,
    densify_edge_values,
    make_adjacency,
)

CUTOFF = 6.0


def test_schnet_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        distance = g.features.norm(dim=1)
        basis = schnet.GaussianSmearing(0, CUTOFF, 7).double()(distance)
        block = schnet.InteractionBlock(4, 7, 4, CUTOFF)
        block.conv.nn = nn.Sequential(*block.mlp)
        del block.mlp
        return g.x + bind_weights(block, *weights[4:7], *weights[:4], *weights[7:])(
            g.x, g.arc, distance, basis
        )

    assert_parity(f"SchNet(item.x, arc.features, {CUTOFF}, 7)", compute_reference)


def apply_dense_painn(g, s, v, weights):
    """Equations 7 to 10 of the PaiNN paper, on all pairs, with a cutoff of 2 and 3 neighbours."""
    a = make_adjacency(g.tie)[..., None]
    offset = densify_edge_values(g.tie, g.kind) + (1 - a)
    r = offset.norm(dim=2, keepdim=True)
    envelope = a * (r < 2) * (torch.cos(torch.pi * r / 2) + 1) / 2
    basis = torch.sin(torch.arange(1, 6) * torch.pi * r / 2) / r
    filters = (basis @ weights[4][:, :-1].T + weights[4][:, -1]) * envelope
    messages = (apply_mlp(s, *weights[:4], silu) * filters / 3).split(4, dim=2)
    s, change = s + messages[0].sum(1), torch.einsum("ijf,ijx->ixf", messages[1], offset / r)
    v = change if v is None else v + change + torch.einsum("ijf,jxf->ixf", messages[2], v)
    u_v, v_v = (v @ weights[5].T).chunk(2, dim=2)
    length = (v_v.square().sum(1) + 1e-8).sqrt()
    a_ss, a_sv, a_vv = apply_mlp(torch.cat([s, length], 1), *weights[6:], silu).chunk(3, dim=1)
    return s + a_ss + a_sv * (u_v * v_v).sum(1), v + a_vv[:, None] * u_v


def test_painn_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        return apply_dense_painn(g, *apply_dense_painn(g, g.x, None, weights[:10]), weights[10:])

    assert_parity(
        """s, v = PaiNN(item.x, none, tie.kind, 2, 5, 3)
        s, v = PaiNN(s, v, tie.kind, 2, 5, 3)
        output s = s
        output v = v""",
        compute_reference,
    )


def test_egnn_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        a, offset = make_adjacency(g.tie)[..., None], torch.sub(*broadcast_pairs(g.y))
        inputs = [
            *broadcast_pairs(g.x),
            offset.square().sum(2, True),
            densify_edge_values(g.tie, g.kind),
        ]
        m = silu(apply_mlp(torch.cat(inputs, 2), *weights[:4], silu))
        shift = (a * offset * apply_mlp(m, *weights[4:8], silu)).sum(1) / a.sum(1).clamp(min=1)
        aggregated = (a * m * torch.sigmoid(m @ weights[8].T + weights[9])).sum(1)
        return g.x + apply_mlp(torch.cat([g.x, aggregated], 1), *weights[10:], silu), g.y + shift

    assert_parity(
        "h, y = EGNN(item.x, item.y, tie, tie.kind, 5)\noutput h = h\noutput y = y",
        compute_reference,
    )


def test_dynamic_edge_conv_on_knn_edges_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        receiver, sender = broadcast_pairs(g.x)
        distance = torch.cdist(g.x, g.x).masked_fill(g.batch[:, None] != g.batch, torch.inf)
        messages = apply_mlp(torch.cat([receiver, sender - receiver], 2), *weights)
        nearest = distance.topk(3, largest=False).indices
        return messages.take_along_dim(nearest[..., None], 1).amax(1)

    assert_parity("DynamicEdgeConv(item.x, 3, [6, 5])", compute_reference)


def test_mesh_graph_net_with_two_edge_sets_matches_reference(assert_parity):
    def apply_block(inputs, weights):
        x = apply_mlp(torch.cat(inputs, 1), *weights[:4]).relu() @ weights[4].T + weights[5]
        return layer_norm(x, x.shape[1:], weights[6], weights[7])

    def compute_reference(g, *weights):
        arc = apply_block([*g.x[g.arc], g.features], weights[:8])
        tie = apply_block([*g.x[g.tie], g.kind], weights[8:16])
        incidence = torch.eye(len(g.x)).double()
        sums = [incidence[:, g.arc[1]] @ arc, incidence[:, g.tie[1]] @ tie]
        return g.x + apply_block([g.x, *sums], weights[16:]), g.features + arc, g.kind + tie

    assert_parity(
        """h, states = MeshGraphNet(item.x, [arc.features, tie.kind])
        output h = h
        output arc_state = states[0]
        output tie_state = states[1]""",
        compute_reference,
    )
