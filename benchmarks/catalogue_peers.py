"""PyG implementations of the models in specs/, at each spec's default sizes.

Layers that PyG lacks are implemented with its gather, scatter and SpMM primitives.
"""

from functools import partial

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch.nn.functional import elu, normalize, one_hot, pad
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter

from benchmarks.pyg_nets import GraphNetLayer, build_mlp

FEATURES, CLASSES, ELEMENTS, BONDS = 128, 7, 7, 4
PEERS = {}


class PeerModel(nn.Module):
    """A module that holds `submodules` and computes its forward pass as `run(model, graph)`."""

    def __init__(self, run, drop=0.5, **submodules):
        super().__init__()
        self.run, self.drop = run, nn.Dropout(drop)
        for name, submodule in submodules.items():
            setattr(
                self, name, nn.ModuleList(submodule) if isinstance(submodule, list) else submodule
            )

    def forward(self, graph):
        return self.run(self, graph)


def register_peer(build_submodules, name=None):
    """Register a forward function in `PEERS`. `build_submodules` creates its layers."""

    def register_forward(run):
        PEERS[name or run.__name__.removeprefix("run_")] = lambda: PeerModel(
            run, **build_submodules()
        )
        return run

    return register_forward


def build_head(in_channels, hidden, out_channels):
    return nn.Sequential(nn.Linear(in_channels, hidden), nn.ReLU(), nn.Linear(hidden, out_channels))


def build_projections(width):
    return {"input_layer": nn.Linear(FEATURES, width), "output_layer": nn.Linear(width, CLASSES)}


def build_embeddings(width):
    return {"atoms": nn.Embedding(ELEMENTS, width), "bonds": nn.Embedding(BONDS, width)}


def pool_sum(x, graph):
    return gnn.global_add_pool(x, graph.batch, graph.graphs)


def encode_one_hot(x, classes):
    return one_hot(x, classes).float()


GCN = partial(gnn.GCNConv, normalize=False)
GAT = partial(gnn.GATConv, dropout=0.6, add_self_loops=False)
GATv2 = partial(gnn.GATv2Conv, dropout=0.6, add_self_loops=False)


@register_peer(lambda: {"a": GCN(FEATURES, 16), "b": GCN(16, CLASSES)})
def run_gcn(model, graph):
    return model.b(
        model.drop(model.a(model.drop(graph.words), *graph.normalised).relu()), *graph.normalised
    )


@register_peer(lambda: {"a": gnn.ChebConv(FEATURES, 16, 3), "b": gnn.ChebConv(16, CLASSES, 3)})
def run_chebnet(model, graph):
    return model.b(model.drop(model.a(model.drop(graph.words), graph.index).relu()), graph.index)


@register_peer(lambda: build_projections(64) | {"propagation": gnn.APPNP(10, 0.1, normalize=False)})
def run_appnp(model, graph):
    return model.propagation(
        model.output_layer(model.drop(model.input_layer(model.drop(graph.words)).relu())),
        *graph.normalised,
    )


@register_peer(lambda: {"a": GAT(FEATURES, 8, 8), "b": GAT(64, CLASSES), "drop": 0.6}, "gat")
@register_peer(lambda: {"a": GATv2(FEATURES, 8, 8), "b": GATv2(64, CLASSES), "drop": 0.6}, "gatv2")
def run_attention(model, graph):
    return model.b(
        model.drop(elu(model.a(model.drop(graph.words), graph.index_with_self_loops))),
        graph.index_with_self_loops,
    )


class LstmSAGE(gnn.SAGEConv):
    """A separate subclass, because PyG decides per class whether to use SpMM."""

    def __init__(self, in_channels, out_channels):
        super().__init__((64, in_channels), out_channels, gnn.LSTMAggregation(in_channels, 64))


class PoolSAGE(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.pool, self.conv = (
            nn.Linear(in_channels, 64),
            gnn.SAGEConv((64, in_channels), out_channels, "max"),
        )

    def forward(self, x, edges):
        return self.conv((self.pool(x).relu(), x), edges)


@register_peer(
    lambda: {"a": gnn.SAGEConv(FEATURES, 64), "b": gnn.SAGEConv(64, CLASSES)}, "sage_mean"
)
@register_peer(lambda: {"a": PoolSAGE(FEATURES, 64), "b": PoolSAGE(64, CLASSES)}, "sage_pool")
@register_peer(lambda: {"a": LstmSAGE(FEATURES, 64), "b": LstmSAGE(64, CLASSES)}, "sage_lstm")
def run_sage(model, graph):
    edges = graph.index if isinstance(model.a, LstmSAGE) else graph.edges
    return model.b(model.drop(normalize(model.a(model.drop(graph.words), edges).relu())), edges)


@register_peer(
    lambda: {
        "inputs": nn.Linear(FEATURES, 128),
        "state": nn.Linear(32, 96, bias=False),
        "forget": nn.Linear(32, 32, bias=False),
        "output_layer": nn.Linear(32, CLASSES),
        "add": gnn.SimpleConv(),
    }
)
def run_graph_lstm(model, graph):
    inputs, forget = model.inputs(model.drop(graph.words)).split([96, 32], 1)
    h = c = torch.zeros_like(forget)
    for _ in range(3):
        i, o, u = (inputs + model.state(model.add(h, graph.edges))).chunk(3, 1)
        f = (graph.gather_dst(forget) + graph.gather_src(model.forget(h))).sigmoid()
        c = i.sigmoid() * u.tanh() + graph.scatter_to_dst(f * graph.gather_src(c))
        h = o.sigmoid() * c.tanh()
    return model.output_layer(model.drop(h))


def build_residual_block():
    return gnn.DeepGCNLayer(GCN(64, 64), nn.LayerNorm(64), nn.ReLU(), dropout=0.5)


@register_peer(
    lambda: (
        build_projections(64)
        | {"convs": [build_residual_block() for _ in range(14)], "n": nn.LayerNorm(64)}
    )
)
def run_deepgcn(model, graph):
    h = model.input_layer(model.drop(graph.words))
    for conv in model.convs:
        h = conv(h, *graph.normalised)
    return model.output_layer(model.drop(model.n(h).relu()))


@register_peer(
    lambda: (
        build_projections(64)
        | {"convs": [GCN(64, 64) for _ in range(6)], "gates": [nn.Linear(64, 64) for _ in range(6)]}
    )
)
def run_highway_gcn(model, graph):
    h = model.input_layer(model.drop(graph.words)).relu()
    for conv, gate in zip(model.convs, model.gates, strict=True):
        h = torch.lerp(h, conv(h, *graph.normalised).relu(), gate(h).sigmoid())
    return model.output_layer(model.drop(h))


@register_peer(
    lambda: {
        "convs": [GCN(FEATURES + extra, 32) for extra in (0, 32, 32, 32)],
        "output_layer": nn.Linear(32, CLASSES),
    }
)
def run_concat_skip(model, graph):
    x = model.drop(graph.words)
    h = model.convs[0](x, *graph.normalised).relu()
    for conv in model.convs[1:]:
        h = conv(torch.cat([model.drop(h), x], 1), *graph.normalised).relu()
    return model.output_layer(model.drop(h))


@register_peer(
    lambda: (
        build_projections(64)
        | {"convs": [gnn.GCN2Conv(64, 0.1, 0.5, k + 1, normalize=False) for k in range(64)]}
        | {"drop": 0.6}
    )
)
def run_gcnii(model, graph):
    h = initial_state = model.input_layer(model.drop(graph.words)).relu()
    for conv in model.convs:
        h = conv(model.drop(h), initial_state, *graph.normalised).relu()
    return model.output_layer(model.drop(h))


@register_peer(
    lambda: {
        "in_convs": [GCN(size, 64) for size in (FEATURES, 64)],
        "out_convs": [GCN(size, 64, bias=False) for size in (FEATURES, 64)],
        "roots": [nn.Linear(size, 64, bias=False) for size in (FEATURES, 64)],
        "output_layer": nn.Linear(128, CLASSES),
    }
)
def run_directed_gcn(model, graph):
    # DirGNNConv supports no edge weights or sparse matrix, so call its two convolutions directly.
    h, layer_outputs = graph.words, []
    for in_conv, out_conv, root in zip(model.in_convs, model.out_convs, model.roots, strict=True):
        h, (forward, backward) = model.drop(h), graph.directed_adjacencies
        h = ((in_conv(h, *forward) + out_conv(h, *backward)) / 2 + root(h)).relu()
        layer_outputs.append(h)
    return model.output_layer(model.drop(torch.cat(layer_outputs, 1)))


@register_peer(
    lambda: (
        build_embeddings(32)
        | {"updates": [build_mlp(size, 32) for size in (32, 32, 1, 32, 32, 32)]}
        | {"heads": [nn.Linear(96, 1), nn.Linear(128, 1), nn.Linear(96, 2)]}
    )
)
def run_simple(model, graph):
    states = model.atoms(graph.element), model.bonds(graph.kind), graph.temperature
    for layer in (model.updates[:3], model.updates[3:]):
        states = [update(x) for update, x in zip(layer, states, strict=True)]
    (v, e, u), edge_batch = states, graph.gather_dst(graph.batch)
    head_inputs = (
        [v, graph.scatter_to_dst(e), u[graph.batch]],
        [e, graph.gather_src(v), graph.gather_dst(v), u[edge_batch]],
        [u, pool_sum(v, graph), scatter(e, edge_batch, dim_size=graph.graphs)],
    )
    return torch.cat(
        [f(torch.cat(x, 1)).flatten() for f, x in zip(model.heads, head_inputs, strict=True)]
    )


@register_peer(
    lambda: (
        build_embeddings(32)
        | {"layers": [GraphNetLayer(*[32] * 4) for _ in range(3)], "output_layer": nn.Linear(64, 2)}
    )
)
def run_graph_net(model, graph):
    v, e, u = model.atoms(graph.element), model.bonds(graph.kind), torch.zeros(graph.graphs, 32)
    for layer in model.layers:
        v, e, u = map(torch.add, (v, e, u), layer(v, e, u, graph.index, graph.batch))
    return model.output_layer(torch.cat([u, pool_sum(v, graph)], 1))


@register_peer(
    lambda: {
        "input_layer": nn.Linear(ELEMENTS + BONDS, 32, bias=False),
        "message": nn.Linear(32, 32, bias=False),
        "atoms": nn.Linear(ELEMENTS + 32, 32),
        "output_layer": build_head(32, 32, 2),
    }
)
def run_mpnn(model, graph):
    x = encode_one_hot(graph.element, ELEMENTS)
    h = initial_state = model.input_layer(
        torch.cat([graph.gather_src(x), encode_one_hot(graph.kind, BONDS)], 1)
    ).relu()
    for _ in range(3):
        h = (
            initial_state
            + model.message(
                graph.gather_src(graph.scatter_to_dst(h)) - h.index_select(0, graph.opposite)
            )
        ).relu()
    return model.output_layer(
        pool_sum(model.atoms(torch.cat([x, graph.scatter_to_dst(h)], 1)).relu(), graph)
    )


@register_peer(
    lambda: {
        "convs": [gnn.GINConv(build_mlp(size, 32)) for size in (ELEMENTS, 32, 32, 32)],
        "norms": [nn.BatchNorm1d(32) for _ in range(4)],
        "output_layer": nn.Linear(ELEMENTS + 128, 2),
    }
)
def run_gin(model, graph):
    h = encode_one_hot(graph.element, ELEMENTS)
    sums = [pool_sum(h, graph)]
    for conv, norm in zip(model.convs, model.norms, strict=True):
        h = norm(conv(h, graph.edges)).relu()
        sums.append(pool_sum(h, graph))
    return model.output_layer(model.drop(torch.cat(sums, 1)))


def build_pna_layer():
    reducers, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    return gnn.PNAConv(32, 32, reducers, scalers, torch.tensor([0, 0, 1]), BONDS)


@register_peer(
    lambda: {
        "atoms": nn.Embedding(ELEMENTS, 32),
        "convs": [build_pna_layer() for _ in range(3)],
        "norms": [nn.BatchNorm1d(32) for _ in range(3)],
        "output_layer": build_head(32, 32, 2),
    }
)
def run_pna(model, graph):
    h, kind = model.atoms(graph.element), encode_one_hot(graph.kind, BONDS)
    for conv, norm in zip(model.convs, model.norms, strict=True):
        h = h + norm(conv(h, graph.index, kind)).relu()
    return model.output_layer(pool_sum(h, graph))


@register_peer(
    lambda: {
        "typed": nn.Linear(32, BONDS * 32, bias=False),
        "cell": nn.GRUCell(32, 32),
        "gated": nn.Linear(32 + ELEMENTS, 64),
        "output_layer": nn.Linear(32, 2),
    }
)
def run_ggnn(model, graph):
    # GatedGraphConv supports one edge type. This equivalent has one weight matrix per type.
    x = encode_one_hot(graph.element, ELEMENTS)
    h, message_index = pad(x, [0, 32 - ELEMENTS]), graph.index[0] * BONDS + graph.kind
    for _ in range(4):
        h = model.cell(
            graph.scatter_to_dst(model.typed(h).view(-1, 32).index_select(0, message_index)), h
        )
    gate, value = model.gated(torch.cat([h, x], 1)).chunk(2, 1)
    return model.output_layer(pool_sum(gate.sigmoid() * value.tanh(), graph))


def build_tanh_mlp(in_channels, out_channels):
    return nn.Sequential(nn.Linear(in_channels, 16), nn.Tanh(), nn.Linear(16, out_channels))


@register_peer(
    lambda: {
        "blocks": build_tanh_mlp(2 * ELEMENTS + BONDS, 64),
        "force": build_tanh_mlp(ELEMENTS, 8),
        "output_layer": build_tanh_mlp(8 + ELEMENTS, 2),
    }
)
def run_fixed_point(model, graph):
    # Backpropagates through the unrolled iterations, with one convergence test per batch.
    x = encode_one_hot(graph.element, ELEMENTS)
    a = model.blocks(
        torch.cat([graph.gather_dst(x), graph.gather_src(x), encode_one_hot(graph.kind, BONDS)], 1)
    ).tanh()
    a = (a * (0.9 / 8 / graph.gather_src(graph.scatter_to_dst(torch.ones(len(a), 1))))).view(
        -1, 8, 8
    )
    h = b = model.force(x)
    for _ in range(200):
        previous_state, h = h, graph.scatter_to_dst((a * graph.gather_src(h)[:, None]).sum(2)) + b
        if (h - previous_state).abs().max() < 1e-4:
            break
    return pool_sum(model.output_layer(torch.cat([h, x], 1)), graph)


@register_peer(
    lambda: {
        "atoms": nn.Embedding(ELEMENTS, 32),
        "convs": [gnn.GraphConv(32, 32) for _ in range(3)],
        "pools": [gnn.TopKPooling(32, 0.8) for _ in range(3)],
        "output_layer": build_head(64, 32, 2),
    }
)
def run_topk_pool(model, graph):
    h, index, batch, summary = model.atoms(graph.element), graph.index, graph.batch, 0
    for conv, pool in zip(model.convs, model.pools, strict=True):
        h, index, _, batch, _, _ = pool(conv(h, index).relu(), index, batch=batch)
        readouts = [scatter(h, batch, 0, graph.graphs, reducer) for reducer in ("mean", "max")]
        summary = summary + torch.cat(readouts, 1)
    return model.output_layer(summary)


@register_peer(
    lambda: {
        "atoms": nn.Embedding(ELEMENTS, 16),
        "matrices": build_head(BONDS, 32, 256),
        "conv": gnn.NNConv(16, 16, nn.Identity(), root_weight=False, bias=False),
        "cell": nn.GRUCell(16, 16),
        "readout": gnn.Set2Set(16, 3),
        "output_layer": build_head(32, 16, 2),
    }
)
def run_set2set(model, graph):
    h, matrices = model.atoms(graph.element), model.matrices(encode_one_hot(graph.kind, BONDS))
    for _ in range(3):
        h = model.cell(model.conv(h, graph.index, matrices), h)
    return model.output_layer(model.readout(h, graph.batch, dim_size=graph.graphs))


RELATIONS = [
    ("paper", "written_by", "author"),
    ("paper", "about", "subject"),
    ("author", "wrote", "paper"),
    ("subject", "covers", "paper"),
]
METAPATHS = [("paper", "coauthor", "paper"), ("paper", "cosubject", "paper")]


def compute_initial_states(model, graph):
    x = model.input_layer(model.drop(graph.words))
    means = {
        relation[2]: scatter(x[index[0]], index[1], 0, graph.counts[relation[2]], "mean")
        for relation, index in list(graph.relations.items())[:2]
    }
    return {"paper": x} | means


@register_peer(
    lambda: (
        build_projections(64) | {"convs": [gnn.RGCNConv(64, 64, 4, num_bases=2) for _ in range(2)]}
    )
)
def run_rgcn(model, graph):
    h = torch.cat(list(compute_initial_states(model, graph).values()))
    for conv in model.convs:
        h = conv(h, *graph.typed).relu()
    return model.output_layer(model.drop(h[: len(graph.words)]))


@register_peer(
    lambda: {
        "conv": gnn.HANConv(FEATURES, 64, (["paper"], METAPATHS), 8, dropout=0.6),
        "output_layer": nn.Linear(64, CLASSES),
        "drop": 0.6,
    }
)
def run_han(model, graph):
    return model.output_layer(
        model.conv({"paper": model.drop(graph.words)}, graph.metapaths)["paper"]
    )


def build_hgt_layer():
    return gnn.HGTConv(64, 64, (["paper", "author", "subject"], RELATIONS), 4)


@register_peer(lambda: build_projections(64) | {"convs": [build_hgt_layer(), build_hgt_layer()]})
def run_hgt(model, graph):
    xs = compute_initial_states(model, graph)
    for conv in model.convs:
        xs = conv(xs, graph.relations)
    return model.output_layer(model.drop(xs["paper"]))


def build_gru_cell():
    return nn.ModuleList([nn.Linear(99, 64), nn.Linear(99, 32)])


@register_peer(
    lambda: {
        "encode": build_gru_cell(),
        "decode": build_gru_cell(),
        "output_layer": nn.Linear(32, 1),
        "add": gnn.SimpleConv(),
    }
)
def run_dcrnn(model, graph):
    def diffuse_features(*operands):
        terms = [torch.cat(operands, 1)]
        for _ in range(2):
            terms.append(model.add(terms[-1], *graph.random_walk))
        return torch.cat(terms, 1)

    def run_cell(layers, x, h):
        r, u = layers[0](diffuse_features(x, h)).sigmoid().chunk(2, 1)
        return torch.lerp(layers[1](diffuse_features(x, r * h)).tanh(), h, u)

    h, forecasts = torch.zeros(len(graph.speed), 32), [graph.speed[:, -1]]
    for x in graph.speed.unbind(1):
        h = run_cell(model.encode, x, h)
    for _ in range(3):
        h = run_cell(model.decode, forecasts[-1], h)
        forecasts.append(forecasts[-1] + model.output_layer(h))
    return torch.cat(forecasts[1:], 1)


def apply_channels_first(function, x):
    return function(x.transpose(1, 2)).transpose(1, 2)


def apply_causal_conv(conv, x):
    """Apply `conv` causally to `x` of shape `[rows, steps, features]`."""
    return apply_channels_first(lambda x: conv(pad(x, [conv.kernel_size[0] - 1, 0])), x)


def build_skip_connection(in_channels, out_channels):
    return nn.Identity() if in_channels == out_channels else nn.Linear(in_channels, out_channels)


class GatedTemporalConv(nn.Module):
    def __init__(self, in_channels, kernel=3):
        super().__init__()
        self.conv, self.skip = (
            nn.Conv1d(in_channels, 64, kernel),
            build_skip_connection(in_channels, 32),
        )

    def forward(self, x):
        p, q = apply_causal_conv(self.conv, x).chunk(2, -1)
        return (p + self.skip(x)) * q.sigmoid()


def propagate_sequence(model, x, adjacency):
    return model.add(x.flatten(1), *adjacency).view_as(x)


@register_peer(
    lambda: {
        "blocks": [
            nn.ModuleList(
                [
                    GatedTemporalConv(size),
                    nn.Linear(96, 16),
                    GatedTemporalConv(16),
                    nn.LayerNorm(32),
                ]
            )
            for size in (1, 32)
        ],
        "final": GatedTemporalConv(32, 4),
        "output_layer": build_head(32, 32, 3),
        "add": gnn.SimpleConv(),
    }
)
def run_stgcn(model, graph):
    # Faster than ChebConv, which accepts no sparse matrix and normalises on every call.
    h = graph.speed
    for input_conv, graph_conv, output_conv, norm in model.blocks:
        h = input_conv(h)
        first_order = -propagate_sequence(model, h, graph.symmetric)
        h = graph_conv(
            torch.cat(
                [h, first_order, -2 * propagate_sequence(model, first_order, graph.symmetric) - h],
                -1,
            )
        )
        h = norm(output_conv(h.relu()))
    return graph.speed[:, -1] + model.output_layer(model.final(h[:, -4:])[:, -1])


def build_skeleton_block(in_channels, out_channels):
    layers = (
        nn.Linear(3 * in_channels, out_channels),
        nn.Conv1d(out_channels, out_channels, 9),
        build_skip_connection(in_channels, out_channels),
    )
    return nn.ModuleList(
        [nn.Embedding(24, 1), *layers, nn.BatchNorm1d(out_channels), nn.BatchNorm1d(out_channels)]
    )


@register_peer(
    lambda: {
        "blocks": [build_skeleton_block(*sizes) for sizes in ((3, 32), (32, 32), (32, 64))],
        "output_layer": nn.Linear(64, 60),
        "add": gnn.SimpleConv("mean"),
    }
)
def run_st_gcn(model, graph):
    h = graph.position
    for importance, spatial, temporal, skip, input_norm, output_norm in model.blocks:
        directional_messages = [
            propagate_sequence(model, h, (index, importance(graph.kind)))
            for index in (graph.index, graph.index.flip(0))
        ]
        z = spatial(torch.cat([h, *directional_messages], -1))
        z = apply_causal_conv(temporal, apply_channels_first(input_norm, z).relu())
        h = (apply_channels_first(output_norm, z) + skip(h)).relu()
    return model.output_layer(gnn.global_mean_pool(h.mean(1), graph.batch, graph.graphs))


@register_peer(
    lambda: {
        "rnns": [nn.LSTM(size, 32, batch_first=True) for size in (2, 2, 66)],
        "output_layer": nn.Linear(32, 2),
    }
)
def run_structural_rnn(model, graph):
    x = graph.position
    spatial = graph.scatter_to_dst(graph.present * (graph.gather_src(x) - graph.gather_dst(x)))
    temporal = x - pad(x[:, :-1], [0, 0, 1, 0])
    h = model.rnns[2](torch.cat([x, model.rnns[0](spatial)[0], model.rnns[1](temporal)[0]], -1))[0]
    return x[:, -1] + model.output_layer(h[:, -1])
