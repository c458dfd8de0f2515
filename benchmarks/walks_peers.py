"""The baselines of benchmarks/walks.py. Each runs in a separate interpreter.

python -m benchmarks.walks_peers dgl
python -m benchmarks.walks_peers pecanpy EDGES VECTORS.npy THREADS P Q LENGTH WINDOW PER_NODE
"""

import json
import sys
from functools import partial

import numpy as np

from benchmarks.workloads import generate_heavy_tailed_graph, load_public_graph, measure_min_time

STEPS = 40
CASES = [(1, 1, False), (0.5, 2, False), (2, 0.5, False), (0.25, 4, False), (1, 1, True)]
CASES += [(0.5, 2, True)]
"""p, q, and whether the edges have weights."""


def generate_graphs():
    """Yield each graph's name, node count, sorted bidirectional edge index and edge weights."""
    directed_edges = generate_heavy_tailed_graph(50_000, 300_000).index
    for name, node_count, index in (
        ("generated", 50_000, np.hstack([directed_edges, directed_edges[::-1]])),
        ("facebook_pages", 22_470, load_public_graph("facebook_pages", 22_470).index),
    ):
        index = np.ascontiguousarray(index[:, np.lexsort(index[::-1])])
        yield name, node_count, index, np.random.default_rng(0).uniform(0.1, 1, index.shape[1])


def time_dgl_walks():
    """Time DGL with sorted neighbours (for binary search) and the faster of int32 and int64."""
    import dgl
    import torch

    def time_case(node_count, index, weights, p, q, weighted, id_dtype):
        endpoints = tuple(torch.from_numpy(index).to(id_dtype))
        graph = dgl.graph(
            endpoints, num_nodes=node_count, row_sorted=True, col_sorted=True
        ).formats("csr")
        graph.edata["weight"] = torch.from_numpy(weights).float()
        starts, prob = torch.arange(node_count, dtype=id_dtype), "weight" if weighted else None
        if p == q == 1:
            walk = partial(dgl.sampling.random_walk, graph, starts, length=STEPS, prob=prob)
        else:
            walk = partial(dgl.sampling.node2vec_random_walk, graph, starts, p, q, STEPS, prob=prob)
        return measure_min_time(walk, warmup_count=0, seconds=0.2)

    times = [
        min(time_case(*graph, *case, id_dtype) for id_dtype in (torch.int32, torch.int64))
        for _, *graph in generate_graphs()
        for case in CASES
    ]
    print(json.dumps(times))


def write_pecanpy_embeddings(edge_list_path, output_path, *parameters):
    import numba
    from pecanpy import pecanpy

    threads, p, q, length, window, per_node = map(json.loads, parameters)
    numba.set_num_threads(threads)
    mode = pecanpy.FirstOrderUnweighted if p == q == 1 else pecanpy.SparseOTF
    graph = mode(p=p, q=q, workers=threads)
    graph.read_edg(edge_list_path, weighted=False, directed=False)
    embeddings = graph.embed(dim=128, num_walks=per_node, walk_length=length, window_size=window)
    np.save(output_path, embeddings[np.argsort(np.array(graph.nodes, int))])


if __name__ == "__main__":
    {"dgl": time_dgl_walks, "pecanpy": write_pecanpy_embeddings}[sys.argv[1]](*sys.argv[2:])
