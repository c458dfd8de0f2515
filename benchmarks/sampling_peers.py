"""The DGL and PyG baselines of `benchmarks.sampling`, each run in a separate interpreter.

Each baseline is timed with every loader configuration in `SETTINGS`, and the fastest is reported.
"""

import json
import sys
import time
import warnings

import numpy as np
import torch
from torch.nn.functional import cross_entropy

FAN_OUTS, BATCH_SIZE, HIDDEN, CLASSES = [15, 10], 1024, 64, 40
CORES = 2
SETTINGS = [(0, CORES), (1, 1), (1, CORES)]
"""Pairs of loader worker count and thread count."""


def measure_min_seconds(run, repeats=4):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        run()
        times.append(time.perf_counter() - start_time)
    return min(times)


def time_epoch(batches, layers, forward):
    head = torch.nn.Linear(HIDDEN, CLASSES)
    optimizer = torch.optim.Adam([*layers.parameters(), *head.parameters()], 0.01, foreach=True)

    def run_epoch():
        for batch in batches:
            hidden, labels = forward(batch)
            optimizer.zero_grad()
            cross_entropy(head(hidden), labels).backward()
            optimizer.step()

    return measure_min_seconds(run_epoch)


def benchmark_dgl(x, y, index, seeds):
    import dgl
    from dgl.nn import SAGEConv

    graph = dgl.graph(tuple(index), num_nodes=len(x)).formats("csc")
    sampler = dgl.dataloading.NeighborSampler(FAN_OUTS[::-1])
    sampling_times = []
    for id_dtype in (torch.int64, torch.int32):
        typed_graph, batches = graph.astype(id_dtype), seeds.to(id_dtype).split(BATCH_SIZE)
        for threads in range(1, CORES + 1):
            torch.set_num_threads(threads)
            dgl.utils.set_num_threads(threads)
            sampling_times.append(
                measure_min_seconds(
                    lambda g=typed_graph, b=batches: [sampler.sample(g, s) and 0 for s in b]
                )
            )
    layers = torch.nn.ModuleList(SAGEConv(n, HIDDEN, "mean") for n in (x.shape[1], HIDDEN))

    def apply_builtin_layer(layer, block, h):
        return layer(block, h)

    def apply_mean_first(layer, block, h):
        """Aggregate first. `SAGEConv` projects first if that reduces the width, which is slower."""
        mean = dgl.ops.copy_u_mean(block, h)
        return layer.fc_neigh(mean) + layer.fc_self(h[: len(mean)])

    epoch_times = {}
    for convolve, settings in ((apply_builtin_layer, SETTINGS[:1]), (apply_mean_first, SETTINGS)):

        def forward(batch, convolve=convolve):
            inputs, outputs, blocks = batch
            h = x.index_select(0, inputs)
            for layer, block in zip(layers, blocks, strict=True):
                h = convolve(layer, block, h).relu()
            return h, y[outputs]

        for workers, threads in settings:
            torch.set_num_threads(threads)
            dgl.utils.set_num_threads(threads)
            options = {"num_workers": workers, "persistent_workers": workers > 0}
            loader = dgl.dataloading.DataLoader(
                graph, seeds, sampler, batch_size=BATCH_SIZE, shuffle=True, **options
            )
            name = f"{convolve.__name__}, {workers} workers, {threads} threads"
            epoch_times[name] = time_epoch(loader, layers, forward)
    return min(sampling_times), epoch_times


def benchmark_pyg(x, y, index, seeds):
    import benchmarks.pyg_compatibility

    import pyg_lib
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import SAGEConv
    from torch_geometric.sampler.utils import to_csc

    graph = Data(x=x, y=y, edge_index=index)
    column_offsets, sources, _ = to_csc(graph)

    def sample_batches():
        for batch in seeds.split(BATCH_SIZE):
            pyg_lib.sampler.neighbor_sample(
                column_offsets, sources, batch, FAN_OUTS, csc=True, return_edge_id=False
            )

    layers = torch.nn.ModuleList(SAGEConv(n, HIDDEN) for n in (x.shape[1], HIDDEN))

    def forward(batch):
        """Run each layer as a CSR SpMM, trimmed to the rows that later layers read."""
        h, (src, dst) = batch.x, batch.edge_index
        for layer, hops in zip(layers, (2, 1), strict=True):
            row_count, edge_count = (
                sum(batch.num_sampled_nodes[:hops]),
                sum(batch.num_sampled_edges[:hops]),
            )
            offsets = torch._convert_indices_from_coo_to_csr(dst[:edge_count], row_count)
            matrix = torch.sparse_csr_tensor(
                offsets, src[:edge_count], torch.ones(edge_count), (row_count, len(h))
            )
            h = layer((h, h[:row_count]), matrix).relu()
        return h, batch.y[: batch.batch_size]

    epoch_times = {}
    for workers, threads in SETTINGS:
        torch.set_num_threads(threads)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = NeighborLoader(
            graph, FAN_OUTS, seeds, batch_size=BATCH_SIZE, shuffle=True, **options
        )
        epoch_times[f"{workers} workers, {threads} threads"] = time_epoch(loader, layers, forward)
    return measure_min_seconds(sample_batches), epoch_times


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    peer, path = sys.argv[1:]
    arrays = (torch.from_numpy(np.load(path)[name]) for name in ("x", "y", "index", "seeds"))
    print(json.dumps({"dgl": benchmark_dgl, "pyg": benchmark_pyg}[peer](*arrays)))
