"""Graphs and networks shared by the benchmarks. The DGL interpreter also imports this module."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
LAYERS = ("GCN", "SAGE", "GIN", "GAT", "GATv2", "EdgeConv", "PNA", "GraphNet")
GEOMETRIC_LAYERS = ("MeshGraphNet", "EGNN")
FEATURES, EDGE_FEATURES, CLASSES, PNA_DELTA = 128, 16, 40, 2.0


def choose_head_count(width):
    return 8 if width % 8 == 0 else 4 if width % 4 == 0 else 1


@dataclass
class Graph:
    x: np.ndarray
    index: np.ndarray
    edge_x: np.ndarray
    batch: np.ndarray
    graphs: int
    pooled: bool

    def build_feed(self):
        return {
            "v.x": self.x,
            "e.index": self.index,
            "e.x": self.edge_x,
            "v.batch": self.batch,
            "global.count": np.array(self.graphs),
        }


def _build_graph(node_count, index, x=None, batch=None):
    rng = np.random.default_rng(0)
    return Graph(
        rng.standard_normal((node_count, FEATURES), dtype=np.float32) if x is None else x,
        np.ascontiguousarray(index),
        rng.standard_normal((index.shape[1], EDGE_FEATURES), dtype=np.float32),
        np.zeros(node_count, np.int64) if batch is None else batch,
        1 if batch is None else int(batch.max()) + 1,
        batch is not None,
    )


def generate_heavy_tailed_graph(node_count, edge_count):
    """Sample both endpoints with Pareto weights. The edges are unsorted."""
    rng = np.random.default_rng(0)
    weights = rng.pareto(2.0, node_count) + 1
    index = rng.choice(node_count, (2, edge_count), p=weights / weights.sum())
    return _build_graph(node_count, index[:, index[0] != index[1]])


def generate_mesh(side):
    """A triangulated square grid, with both directions of each edge."""
    grid = np.arange(side * side).reshape(side, side)
    neighbors = (grid[:-1], grid[1:]), (grid[:, :-1], grid[:, 1:]), (grid[:-1, :-1], grid[1:, 1:])
    pairs = np.hstack([np.stack(pair).reshape(2, -1) for pair in neighbors])
    return _build_graph(side * side, np.hstack([pairs, pairs[::-1]]))


def load_public_graph(name, node_count):
    """Load real edges with dense random features, so that the sparse input path is not used."""
    pairs = np.loadtxt(DATA / name / "edges.csv", np.int64, delimiter=",", skiprows=1).T
    pairs = pairs[:, pairs[0] != pairs[1]]
    return _build_graph(node_count, np.hstack([pairs, pairs[::-1]]))


def load_molecule_batches(batch_size, batch_count):
    def read_table(table_name):
        return np.loadtxt(DATA / "mutag" / f"MUTAG_{table_name}.txt", np.int64, delimiter=",")

    index, graph_ids = read_table("A").T - 1, read_table("graph_indicator") - 1
    elements = np.eye(7, dtype=np.float32)[read_table("node_labels")]
    for first_graph in range(0, batch_size * batch_count, batch_size):
        nodes = np.flatnonzero((graph_ids >= first_graph) & (graph_ids < first_graph + batch_size))
        edges = index[:, np.isin(index[0], nodes)] - nodes[0]
        yield _build_graph(len(nodes), edges, elements[nodes], graph_ids[nodes] - first_graph)


# Each workload is a list of graphs, run in order. Graph indexing is excluded from the timing,
# except in `-stream` workloads, where every call starts from the raw edge list.
GRAPHS = {
    "molecule": lambda: list(load_molecule_batches(1, 1)),
    "mutag": lambda: list(load_molecule_batches(32, 5)),
    "mutag-stream": lambda: list(load_molecule_batches(32, 5)),
    "cora": lambda: [load_public_graph("cora", 2708)],
    "facebook": lambda: [load_public_graph("facebook_pages", 22470)],
    "mesh": lambda: [generate_mesh(100)],
    "500k": lambda: [generate_heavy_tailed_graph(42_000, 500_000)],
    "578k": lambda: [generate_heavy_tailed_graph(37_700, 578_000)],
    "600k": lambda: [generate_heavy_tailed_graph(50_000, 600_000)],
    "1m": lambda: [generate_heavy_tailed_graph(80_000, 1_000_000)],
}


def render_spec(layer, graph, width):
    """Two layers of `width` with ReLUs, a mean over each molecule, and a linear head."""
    heads = choose_head_count(width)
    arguments = {
        "GIN": f"[{width}, {width}]",
        "GAT": f"{width // heads}, heads = {heads}",
        "GATv2": f"{width // heads}, heads = {heads}",
        "EdgeConv": f"[{width}, {width}], sum",
        "PNA": f"{width}, {PNA_DELTA}",
    }.get(layer, width)
    imports, start, step = {
        "GraphNet": (
            "state (GraphNet)",
            "m = e.x  u = zeros([1])",
            f"h, m, u = GraphNet(h, m, u, e, [{width}, {width}])",
        ),
        "MeshGraphNet": (
            "geometric (MeshGraphNet, NormalizedMLP)",
            f"h = NormalizedMLP(h, {width})  m = [NormalizedMLP(e.x, {width})]",
            "h, m = MeshGraphNet(h, m)",
        ),
        "EGNN": (
            "atomistic (EGNN)",
            f"h = linear(h, {width})  position = v.x[0:3]",
            "h, position = EGNN(h, position, e)",
        ),
    }.get(layer, (f"conv ({layer})", "", f"h = relu({layer}(h, e, {arguments}))"))
    return f"""
        use std.{imports}
        graph {{
          node v {{ x: float[{graph.x.shape[1]}] }}
          edge e: v -> v {{ x: float[{EDGE_FEATURES}] }}
        }}
        model Net {{
          h = v.x  {start}
          repeat 2 {{ {step} }}
          output y = linear({"pool(h, mean)" if graph.pooled else "h"}, {CLASSES})
        }}
    """


def measure_min_time(run, warmup_count=1, seconds=0.4):
    """Return the minimum time in ms, repeating `run` at least twice and for `seconds` in total."""
    for _ in range(warmup_count):
        run()
    times = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def compute_mean_square(output):
    return output.square().mean()


def time_inference_and_training(model, calls, warmup_count=1, loss=compute_mean_square):
    """Return the mean time per call for inference and for a forward and backward pass."""
    import torch

    def run_inference():
        with torch.no_grad():
            for call in calls:
                call()

    def run_training():
        for call in calls:
            model.zero_grad()
            loss(call()).backward()

    times = []
    for run in (run_inference, run_training):
        model.train(run is run_training)
        times.append(measure_min_time(run, warmup_count) / len(calls))
    return times


def build_calls(name, graphs, run, make_arguments):
    """Return one call per graph. In a stream workload, `make_arguments` is also timed."""
    if name.endswith("stream"):
        return [lambda graph=graph: run(*make_arguments(graph)) for graph in graphs]
    return [partial(run, *make_arguments(graph)) for graph in graphs]


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))
