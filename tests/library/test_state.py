"""Parity tests for std.state and std.recurrent."""

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter

from tests.library.parity import GRAPH_COUNT, ITEM_COUNT, apply_mlp, bind_weights, make_adjacency

THREE_OUTPUTS = "\noutput nodes = v\noutput edges = e\noutput graphs = u"
STATES = "item.x, arc.features, global.context"


def make_gru_cell(w_ih, b_ih, w_hh, b_hh):
    return bind_weights(nn.GRUCell(w_ih.shape[1], w_hh.shape[1]), w_ih, w_hh, b_ih, b_hh)


def test_independent_updates_then_pooling_in_every_direction_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        states = (g.x, g.features, g.context)
        v, e, u = (apply_mlp(x, *weights[4 * k : 4 * k + 4]) for k, x in enumerate(states))
        src, dst = g.arc
        return (
            torch.cat([v, scatter(e, dst, dim_size=ITEM_COUNT), u[g.batch]], 1),
            torch.cat([e, v[src], v[dst], u[g.batch[dst]]], 1),
            torch.cat([u, scatter(v, g.batch), scatter(e, g.batch[dst])], 1),
        )

    body = f"v, e, u = Independent({STATES}, [6, 5])\nv, e, u = Exchange(v, e, u, arc)"
    assert_parity(body + THREE_OUTPUTS, compute_reference)


def make_graph_net_updates(weights):
    """Return the edge, node and global update functions, with PyG's MetaLayer signatures."""

    def update_edges(sender, receiver, e, u, graph):
        return apply_mlp(torch.cat([e, sender, receiver, u[graph]], 1), *weights[0:4])

    def update_nodes(v, index, e, u, batch):
        aggregated = scatter(e, index[1], dim_size=ITEM_COUNT)
        return apply_mlp(torch.cat([v, aggregated, u[batch]], 1), *weights[4:8])

    def update_globals(v, index, e, u, batch):
        means = [
            scatter(x, i, 0, GRAPH_COUNT, "mean") for x, i in ((v, batch), (e, batch[index[1]]))
        ]
        return apply_mlp(torch.cat([u, *means], 1), *weights[8:12])

    return update_edges, update_nodes, update_globals


def test_graph_net_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        return pyg.MetaLayer(*make_graph_net_updates(weights))(
            g.x, g.arc, g.features, g.context, g.batch
        )

    assert_parity(f"v, e, u = GraphNet({STATES}, arc, [6, 5])" + THREE_OUTPUTS, compute_reference)


def test_graph_net_with_custom_schedule_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        update_edges, update_nodes, update_globals = make_graph_net_updates(weights)
        u = update_globals(g.x, g.arc, g.features, g.context, g.batch)
        e = update_edges(*g.x[g.arc], g.features, u, g.batch[g.arc[1]])
        return update_nodes(g.x, g.arc, g.features, u, g.batch), e, u

    body = f"v, e, u = GraphNet({STATES}, arc, [6, 5], [global, [arc, item]])"
    assert_parity(body + THREE_OUTPUTS, compute_reference)


def test_mpnn_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        network = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 16))
        conv = bind_weights(pyg.NNConv(4, 4, network, root_weight=False, bias=False), *weights[:4])
        h = g.x
        for _ in range(2):
            h = make_gru_cell(*weights[4:])(conv(h, g.arc, g.features), h)
        return h

    assert_parity("MPNN(item.x, arc, arc.features, 2, 6)", compute_reference)


def test_directed_mpnn_excludes_reverse_edge(assert_parity):
    def compute_reference(g, w_in, w_message, w_out, b_out):
        src, dst = g.tie
        # Edge k -> v sends a message to edge v -> w, unless k == w.
        line_graph = ((src[:, None] == dst) & (dst[:, None] != src)).double()
        h = first = torch.relu(torch.cat([g.x[src], g.kind], 1) @ w_in.T)
        for _ in range(3):
            h = torch.relu(first + line_graph @ h @ w_message.T)
        return torch.relu(
            torch.cat([g.x, scatter(h, dst, dim_size=ITEM_COUNT)], 1) @ w_out.T + b_out
        )

    assert_parity("DMPNN(item.x, tie, tie.kind, 5, 3)", compute_reference)


def test_ggnn_with_untied_weights_matches_reference(assert_parity):
    def compute_reference(g, w_ih, b_ih, w_hh, b_hh, *steps):
        conv = bind_weights(pyg.GatedGraphConv(6, 3), torch.stack(steps).mT, w_ih, w_hh, b_ih, b_hh)
        return conv(g.x, g.arc)

    assert_parity("GGNN(item.x, [arc], 6, 3, tied = false)", compute_reference)


def test_ggnn_with_a_matrix_for_each_direction_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        h, a = g.x, make_adjacency(g.arc)
        for _ in range(3):
            h = make_gru_cell(*weights[:4])(a @ h @ weights[4].T + a.T @ h @ weights[5].T, h)
        return h

    assert_parity("GGNN(item.x, [arc, reverse(arc)], 4, 3)", compute_reference)


def test_ggnn_with_a_matrix_for_each_class_of_edge_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        h, kinds = g.x, [make_adjacency(g.arc[:, g.sort == kind]) for kind in range(3)]
        for _ in range(2):
            aggregated = sum(
                a @ h @ matrix.T for a, matrix in zip(kinds, weights[4].chunk(3), strict=True)
            )
            h = make_gru_cell(*weights[:4])(aggregated, h)
        return h

    assert_parity("GGNN(item.x, [arc], 4, 2, kind = arc.sort)", compute_reference)


def test_graph_lstm_matches_reference(assert_parity):
    def compute_reference(g, weight, bias, w_forget, b_forget, u, u_forget):
        a = make_adjacency(g.arc)
        h = c = torch.zeros(ITEM_COUNT, 5).double()
        for _ in range(3):
            i, o, new = (g.x @ weight.T + bias + a @ h @ u.T).chunk(3, 1)
            forget = torch.sigmoid((g.x @ w_forget.T + b_forget)[:, None] + h @ u_forget.T)
            c = torch.sigmoid(i) * torch.tanh(new) + torch.einsum("jk,jkf,kf->jf", a, forget, c)
            h = torch.sigmoid(o) * torch.tanh(c)
        return h

    assert_parity("GraphLSTM(item.x, arc, 5, 3)", compute_reference)


def test_fixed_point_solves_the_linear_system(assert_parity):
    def compute_reference(g, *weights):
        src, dst = g.arc
        labels = torch.cat([g.x[dst], g.x[src], g.features], 1)
        blocks = torch.tanh(apply_mlp(labels, *weights[:4], torch.tanh)).view(-1, 3, 3)
        blocks = blocks * (0.9 / 3 / make_adjacency(g.arc).sum(0)[src])[:, None, None]
        a = torch.zeros(ITEM_COUNT, ITEM_COUNT, 3, 3).double().index_put((dst, src), blocks, True)
        a = a.transpose(1, 2).reshape(3 * ITEM_COUNT, 3 * ITEM_COUNT)
        b = apply_mlp(g.x, *weights[4:], torch.tanh)
        return torch.linalg.solve(torch.eye(3 * ITEM_COUNT) - a, b.flatten()).view(ITEM_COUNT, 3)

    assert_parity(
        "FixedPoint(item.x, arc, 3, arc.features, 6, tolerance = 1e-6)", compute_reference
    )
