"""The benchmark networks in DGL, which runs in a separate interpreter.

Reads `GRAPH LAYER WIDTH` lines, and prints the inference and training times for each as JSON.
"""

import functools
import json
import sys

import dgl
import dgl.function as fn
import torch
from dgl import nn as gnn
from torch import nn

from benchmarks.workloads import (
    CLASSES,
    EDGE_FEATURES,
    GRAPHS,
    PNA_DELTA,
    build_calls,
    choose_head_count,
    time_inference_and_training,
)


def build_mlp(in_channels, width):
    return nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, width))


class EdgeConv(nn.Module):
    def __init__(self, in_channels, width):
        super().__init__()
        self.mlp = build_mlp(2 * in_channels, width)

    def forward(self, g, h):
        dst_features = h.index_select(0, g.edges()[1])
        return dgl.ops.copy_e_sum(
            g, self.mlp(torch.cat([dst_features, dgl.ops.u_sub_v(g, h, h)], 1))
        )


class PNA(nn.Module):
    """PNA with DGL's fused reducers. DGL's PNAConv uses degree bucketing, which is far slower."""

    def __init__(self, in_channels, width):
        super().__init__()
        self.message = nn.Linear(2 * in_channels, in_channels)
        self.update = nn.Sequential(nn.Linear(13 * in_channels, width), nn.Linear(width, width))

    def forward(self, g, h):
        m = self.message(torch.cat([h.index_select(0, endpoint) for endpoint in g.edges()], 1))
        mean = dgl.ops.copy_e_mean(g, m)
        standard_deviation = (dgl.ops.copy_e_mean(g, m * m) - mean * mean).clamp(min=1e-5).sqrt()
        extremes = [f(g, m).nan_to_num(0, 0, 0) for f in (dgl.ops.copy_e_min, dgl.ops.copy_e_max)]
        pooled = torch.cat([mean, *extremes, standard_deviation], 1)
        scale = (g.in_degrees().clamp(min=1)[:, None] + 1.0).log() / PNA_DELTA
        return self.update(torch.cat([h, pooled, pooled * scale, pooled / scale], 1))


class GraphNet(nn.Module):
    def __init__(self, node, edge, graph, width):
        super().__init__()
        sizes = edge + 2 * node + graph, node + width + graph, graph + 2 * width
        self.edge, self.node, self.graph = (build_mlp(size, width) for size in sizes)

    def forward(self, g, h, m, u):
        endpoint_features = [h.index_select(0, endpoint) for endpoint in g.edges()]
        g.edata["m"] = m = self.edge(
            torch.cat([m, *endpoint_features, dgl.broadcast_edges(g, u)], 1)
        )
        g.update_all(fn.copy_e("m", "m"), fn.sum("m", "sum"))
        g.ndata["h"] = h = self.node(torch.cat([h, g.ndata["sum"], dgl.broadcast_nodes(g, u)], 1))
        return h, m, self.graph(torch.cat([u, dgl.mean_nodes(g, "h"), dgl.mean_edges(g, "m")], 1))


class Net(nn.Module):
    def __init__(self, layer, graph, width):
        super().__init__()
        self.layer, self.pooled, heads = layer, graph.pooled, choose_head_count(width)
        layer_factories = {
            "GCN": lambda size: gnn.GraphConv(size, width, allow_zero_in_degree=True),
            "SAGE": lambda size: gnn.SAGEConv(size, width, "mean"),
            "GIN": lambda size: gnn.GINConv(build_mlp(size, width)),
            "GAT": lambda size: gnn.GATConv(size, width // heads, heads, allow_zero_in_degree=True),
            "GATv2": lambda size: gnn.GATv2Conv(
                size, width // heads, heads, allow_zero_in_degree=True
            ),
            "EdgeConv": lambda size: EdgeConv(size, width),
            "PNA": lambda size: PNA(size, width),
        }
        in_channels = graph.x.shape[1]
        if layer == "GraphNet":
            layers = GraphNet(in_channels, EDGE_FEATURES, 1, width), GraphNet(*[width] * 4)
        else:
            layers = layer_factories[layer](in_channels), layer_factories[layer](width)
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(width, CLASSES)

    def forward(self, g, h, m):
        with g.local_scope():
            u = h.new_zeros(g.batch_size, 1)
            for layer in self.layers:
                if self.layer == "GraphNet":
                    h, m, u = layer(g, h, m, u)
                else:
                    h = layer(g, h).flatten(1).relu()
            g.ndata["h"] = h
            return self.head(dgl.mean_nodes(g, "h") if self.pooled else h)


def build_arguments(layer, graph):
    g = dgl.graph(tuple(torch.from_numpy(graph.index)), num_nodes=len(graph.x))
    g = dgl.add_self_loop(g) if layer in ("GCN", "GAT", "GATv2") else g
    batch = torch.from_numpy(graph.batch)
    g.set_batch_num_nodes(batch.bincount())
    g.set_batch_num_edges(batch[g.edges()[1]].bincount())
    g.create_formats_()
    return g, torch.from_numpy(graph.x), torch.from_numpy(graph.edge_x)


if __name__ == "__main__":
    load = functools.lru_cache(1)(lambda name: GRAPHS[name]())
    for line in sys.stdin:
        name, layer, width = line.split()
        model = Net(layer, load(name)[0], int(width))
        calls = build_calls(name, load(name), model, functools.partial(build_arguments, layer))
        print("times", json.dumps(time_inference_and_training(model, calls)), flush=True)
