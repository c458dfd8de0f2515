"""The GPU benchmark's networks in PyG."""

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, scatter, to_torch_csr_tensor

from benchmarks.pyg_nets import GraphNetLayer, build_convolution
from benchmarks.workloads import CLASSES, EDGE_FEATURES, FEATURES, choose_head_count


class SingleGraphNetLayer(GraphNetLayer):
    """On one graph, a plain mean avoids atomic additions to a single row."""

    def forward(self, h, m, u, index):
        endpoints = h.index_select(0, index[0]), h.index_select(0, index[1])
        m = self.edge(torch.cat([m, *endpoints, u.expand(len(m), -1)], 1))
        h = self.node(torch.cat([h, scatter(m, index[1], 0, len(h)), u.expand(len(h), -1)], 1))
        return h, m, self.graph(torch.cat([u, h.mean(0, True), m.mean(0, True)], 1))


class GatedGCNLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e = (nn.Linear(width, width) for _ in range(5))

    def forward(self, h, m, u, index):
        src, dst = index[0], index[1]
        z = self.d(h).index_select(0, dst) + self.e(h).index_select(0, src) + self.c(m)
        gate = z.sigmoid()
        total = scatter(gate * self.b(h).index_select(0, src), dst, 0, len(h))
        return (
            h + (self.a(h) + total / (scatter(gate, dst, 0, len(h)) + 1e-6)).relu(),
            m + z.relu(),
            u,
        )


class MeshGraphNetLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.edge, self.node = (
            nn.Sequential(
                *(nn.Linear(count * width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
                *(nn.Linear(width, width), nn.LayerNorm(width)),
            )
            for count in (3, 2)
        )

    def forward(self, h, m, u, index):
        m = m + self.edge(
            torch.cat([m, h.index_select(0, index[0]), h.index_select(0, index[1])], 1)
        )
        return h + self.node(torch.cat([h, scatter(m, index[1], 0, len(h))], 1)), m, u


class Network(nn.Module):
    def __init__(self, layer, width):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(width, CLASSES)
        self.node_encoder = self.edge_encoder = nn.Identity()
        self.has_edge_state = layer in ("GraphNet", "GatedGCN", "MeshGraphNet")
        heads = choose_head_count(width)
        if layer == "GraphNet":
            sizes = (FEATURES, EDGE_FEATURES, 1, width), (width,) * 4
            layers = [SingleGraphNetLayer(*size) for size in sizes]
        elif self.has_edge_state:
            self.node_encoder = nn.Linear(FEATURES, width)
            self.edge_encoder = nn.Linear(EDGE_FEATURES, width)
            layers = [
                (GatedGCNLayer if layer == "GatedGCN" else MeshGraphNetLayer)(width) for _ in "ab"
            ]
        elif layer == "Transformer":
            layers = [
                gnn.TransformerConv(size, width // heads, heads) for size in (FEATURES, width)
            ]
        else:
            layers = [build_convolution(layer, size, width, True) for size in (FEATURES, width)]
        self.layers = nn.ModuleList(layers)

    def forward(self, x, index, edge_x):
        h, m, u = self.node_encoder(x), self.edge_encoder(edge_x), x.new_zeros(1, 1)
        for layer in self.layers:
            if self.has_edge_state:
                h, m, u = layer(h, m, u, index)
            else:
                h = (layer(h, index, m) if self.layer == "GCN" else layer(h, index)).relu()
        return self.head(h)


def build_arguments(layer, feed, csr=False):
    """GCN's normalisation and attention's self loops are precomputed, outside the timed region."""
    x, index, weight = feed["v.x"], feed["e.index"], None
    if layer == "GCN":
        index, weight = gcn_norm(index, num_nodes=len(x))
    elif layer in ("GAT", "GATv2"):
        index = add_self_loops(index, num_nodes=len(x))[0]
    if csr:
        return x, to_torch_csr_tensor(index.flip(0), weight, len(x)), None
    # Sorting edges by destination improves the locality of PyG's gathers and atomic adds.
    order = index[1].argsort()
    return x, index[:, order].contiguous(), feed["e.x"] if weight is None else weight[order]
