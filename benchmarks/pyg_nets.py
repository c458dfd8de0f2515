"""The benchmark networks in PyG, in each supported configuration."""

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, scatter, to_torch_csr_tensor

from benchmarks.workloads import CLASSES, EDGE_FEATURES, choose_head_count

CSR_LAYERS = ("GCN", "SAGE", "GIN")
"""The layers for which PyG has a fused SpMM."""


def build_mlp(in_channels, width):
    return nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, width))


class GraphNetLayer(nn.Module):
    def __init__(self, node, edge, graph, width):
        super().__init__()
        self.edge = build_mlp(edge + 2 * node + graph, width)
        self.node = build_mlp(node + width + graph, width)
        self.graph = build_mlp(graph + 2 * width, width)

    def forward(self, h, m, u, index, batch):
        src, dst = index[0], index[1]
        edge_batch = batch.index_select(0, dst)
        endpoint_features = h.index_select(0, src), h.index_select(0, dst)
        m = self.edge(torch.cat([m, *endpoint_features, u.index_select(0, edge_batch)], 1))
        pooled = scatter(m, dst, dim_size=h.shape[0])
        h = self.node(torch.cat([h, pooled, u.index_select(0, batch)], 1))
        means = [
            scatter(x, segment_ids, 0, u.shape[0], "mean")
            for x, segment_ids in ((h, batch), (m, edge_batch))
        ]
        return h, m, self.graph(torch.cat([u, *means], 1))


def build_convolution(layer, in_channels, width, prepared):
    heads = choose_head_count(width)
    match layer:
        case "GCN":
            return gnn.GCNConv(in_channels, width, normalize=not prepared)
        case "SAGE":
            return gnn.SAGEConv(in_channels, width)
        case "GIN":
            return gnn.GINConv(build_mlp(in_channels, width))
        case "GAT" | "GATv2":
            layer_class = gnn.GATConv if layer == "GAT" else gnn.GATv2Conv
            return layer_class(in_channels, width // heads, heads, add_self_loops=False)
        case "EdgeConv":
            return gnn.EdgeConv(build_mlp(2 * in_channels, width), aggr="sum")
    reducers, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    return gnn.PNAConv(in_channels, width, reducers, scalers, torch.tensor([0] * 6 + [1]))


class Net(nn.Module):
    """If `prepared`, `build_arguments` computes GCN's normalisation outside the timed region."""

    def __init__(self, layer, graph, width, prepared):
        super().__init__()
        self.layer, self.pooled, self.graphs = layer, graph.pooled, graph.graphs
        in_channels = graph.x.shape[1]
        if layer == "GraphNet":
            layers = (
                GraphNetLayer(in_channels, EDGE_FEATURES, 1, width),
                GraphNetLayer(*[width] * 4),
            )
        else:
            layers = [
                build_convolution(layer, size, width, prepared) for size in (in_channels, width)
            ]
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(width, CLASSES)

    def forward(self, h, index, m, batch):
        u = h.new_zeros(self.graphs, 1)
        for layer in self.layers:
            if self.layer == "GraphNet":
                h, m, u = layer(h, m, u, index, batch)
            elif self.layer == "GCN" and m.dim() == 1:
                h = layer(h, index, m).relu()
            else:
                h = layer(h, index).relu()
        return self.head(scatter(h, batch, 0, self.graphs, "mean") if self.pooled else h)


def build_arguments(layer, graph, prepared, csr=False):
    """Return the inputs of `Net`. Self-loops for attention layers are always precomputed."""
    x, index, m, batch = map(torch.from_numpy, (graph.x, graph.index, graph.edge_x, graph.batch))
    weight = None
    if layer == "GCN" and prepared:
        index, weight = gcn_norm(index, num_nodes=len(x))
    elif layer in ("GAT", "GATv2"):
        index = add_self_loops(index, num_nodes=len(x))[0]
    if csr:
        return x, to_torch_csr_tensor(index.flip(0), weight, len(x)), m, batch
    return x, index, m if weight is None else weight, batch
