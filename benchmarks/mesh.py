"""Times a two-layer MeshGraphNet against plain PyTorch, with the same weights.

python -m benchmarks.mesh mesh:128 mesh:64
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.pytorch import (
    build_gnnspec_calls,
    compile_network,
    format_numbers,
    time_interleaved_calls,
)
from benchmarks.workloads import GRAPHS, time_inference_and_training
from gnnspec.kernels import expect_call_count


def run_peer(parameters, x, index, edge_x):
    """The PyTorch reference implementation. `parameters` is ordered by first use."""
    weights, (src, dst) = iter(parameters), index

    def apply_linear(h):
        return F.linear(h, next(weights), next(weights))

    def apply_mlp(*inputs):
        h = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
        h = apply_linear(apply_linear(apply_linear(h).relu_()).relu_())
        return F.layer_norm(h, h.shape[1:], next(weights), next(weights))

    h, m = apply_mlp(x), apply_mlp(edge_x)
    for has_next_layer in (True, False):
        change = apply_mlp(h.index_select(0, src), h.index_select(0, dst), m)
        h = h + apply_mlp(h, torch.zeros_like(h).index_add_(0, dst, change))
        m = m + change if has_next_layer else None
    return apply_linear(h)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help=f"GRAPH:WIDTH, from {', '.join(GRAPHS)}")
    print("| Graph | Width | gnnspec | PyTorch | Speedup |\n|---|---|---|---|---|")
    for workload in parser.parse_args().workloads:
        name, width = workload.split(":")
        [graph] = GRAPHS[name]()
        model = compile_network("MeshGraphNet", graph, int(width))
        [call] = build_gnnspec_calls(name, [graph], model)
        tensors = map(torch.from_numpy, (graph.x, graph.index, graph.edge_x))
        peer = partial(run_peer, list(model.parameters()), *tensors)
        with expect_call_count(100_000):
            with torch.no_grad():
                torch.testing.assert_close(call(), peer(), rtol=0, atol=1e-3)
            timers = {
                run: partial(time_inference_and_training, model, [run]) for run in (call, peer)
            }
            times, peer_times = time_interleaved_calls(timers, round_count=3).values()
        speedups = [peer_time / time for time, peer_time in zip(times, peer_times, strict=True)]
        columns = " | ".join(map(format_numbers, (times, peer_times, speedups)))
        print(f"| {name} | {width} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
