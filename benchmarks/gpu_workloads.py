"""The graphs and specs of the GPU benchmark."""

from types import SimpleNamespace

import torch

from benchmarks.workloads import (
    CLASSES,
    EDGE_FEATURES,
    FEATURES,
    LAYERS,
    choose_head_count,
    render_spec,
)

SIZES = {
    "2m": (100_000, 2_000_000, 256),
    "6m": (300_000, 6_000_000, 128),
    "20m": (1_000_000, 20_000_000, 64),
}
"""Node count, edge count and width."""

EDGE_STATE = "h = linear(v.x, width)  m = linear(e.x, width)"
CUSTOM_LAYERS = {
    "Transformer": (
        "h = v.x",
        """q = reshape(linear(h, width), [heads, -1])
        k = reshape(linear(h, width), [heads, -1])
        values = reshape(linear(h, width), [heads, -1])
        h = relu(linear(h, width) + flatten(pass e {
          message softmax(dot(q[dst], k[src]) / sqrt(width / heads), per = dst) * values[src]
          aggregate sum
        }))""",
    ),
    "GatedGCN": (
        EDGE_STATE,
        """z = linear(h, width)[e.dst] + linear(h, width)[e.src] + linear(m, width)
        gate = sigmoid(z)
        total = pool(gate * linear(h, width)[e.src], sum, to = dst)
        h += relu(linear(h, width) + total / (pool(gate, sum, to = dst) + 1e-6))
        m += relu(z)""",
    ),
    "MeshGraphNet": (
        EDGE_STATE,
        """m += layer_norm(mlp(concat(m, h[e.src], h[e.dst]), [width, width, width]))
        h += layer_norm(mlp(concat(h, pool(m, sum, to = dst)), [width, width, width]))""",
    ),
}
GPU_LAYERS = (*LAYERS, *CUSTOM_LAYERS)


def render_gpu_spec(layer, width, depth=2):
    if layer in LAYERS:
        graph = SimpleNamespace(x=torch.empty(0, FEATURES), pooled=False)
        return render_spec(layer, graph, width).replace("repeat 2", f"repeat {depth}")
    start, step = CUSTOM_LAYERS[layer]
    return f"""
        graph {{
          node v {{ x: float[{FEATURES}] }}
          edge e: v -> v {{ x: float[{EDGE_FEATURES}] }}
        }}
        model Net(width = {width}, heads = {choose_head_count(width)}) {{
          {start}
          repeat {depth} {{ {step} }}
          output y = linear(h, {CLASSES})
        }}
    """


def generate_feed(node_count, edge_count, device="cuda"):
    """Endpoints are sampled with Pareto weights. The edges are unsorted, with no self loops."""
    options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    cumulative = torch.rand(node_count, **options).clamp_min(1e-9).rsqrt().double().cumsum(0)
    samples = torch.rand(2, edge_count, dtype=torch.float64, **options) * cumulative[-1]
    index = torch.searchsorted(cumulative, samples).clamp_max(node_count - 1)
    index = index[:, index[0] != index[1]].contiguous()
    return {
        "v.x": torch.randn(node_count, FEATURES, **options),
        "e.index": index,
        "e.x": torch.randn(index.shape[1], EDGE_FEATURES, **options),
        "v.batch": torch.zeros(node_count, dtype=torch.int64, device=device),
        "global.count": torch.tensor(1),
    }
