"""Benchmarks inference and a training step in PyTorch against each PyG and DGL configuration.

python -m benchmarks.pytorch cora facebook:100 --dgl PATH/TO/python
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

import gnnspec
from benchmarks import pyg_nets, workloads
from benchmarks.workloads import (
    GRAPHS,
    LAYERS,
    build_calls,
    compute_geometric_mean,
    time_inference_and_training,
)
from gnnspec.kernels import expect_call_count

PYG_SETTINGS = ("edges", "csr", "compile")


def compile_network(layer, graph, width):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "net.gnn"
        path.write_text(workloads.render_spec(layer, graph, width))
        return gnnspec.compile(path)


def build_gnnspec_calls(name, graphs, model):
    def build_feed(graph):
        tensors = {name: torch.from_numpy(x) for name, x in graph.build_feed().items()}
        return [tensors if name.endswith("stream") else model.prepare(tensors)]

    return build_calls(name, graphs, lambda build_feed: model(build_feed)["y"], build_feed)


def time_gnnspec(name, graphs, layer, width):
    model = compile_network(layer, graphs[0], width)
    with expect_call_count(100_000):
        return time_inference_and_training(model, build_gnnspec_calls(name, graphs, model))


def build_pyg_calls(name, graphs, layer, width, setting):
    model = run = pyg_nets.Net(layer, graphs[0], width, prepared=True)
    if setting == "compile":
        torch.compiler.reset()
        run = torch.compile(model, dynamic=len(graphs) > 1)
    arguments = partial(pyg_nets.build_arguments, layer, prepared=True, csr=setting == "csr")
    return model, build_calls(name, graphs, run, arguments)


def time_pyg(*arguments):
    return time_inference_and_training(*build_pyg_calls(*arguments))


def time_interleaved_calls(timers, round_count):
    """Return each timer's minimum times. Runs are interleaved to equalize machine load."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(round_count)]
    return {name: np.min([times[name] for times in rounds], axis=0) for name in timers}


class DglProcess:
    def __init__(self, python):
        command = [python, "-W", "ignore", "-m", "benchmarks.dgl_nets"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def time_network(self, name, layer, width):
        print(name, layer, width, file=self.process.stdin, flush=True)
        response = next(line for line in self.process.stdout if line.startswith("times"))
        return json.loads(response.removeprefix("times"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help=f"GRAPH[:WIDTH], from {', '.join(GRAPHS)}")
    parser.add_argument("--layers", nargs="+", default=LAYERS)
    parser.add_argument("--pyg", nargs="*", default=PYG_SETTINGS)
    parser.add_argument("--dgl", help="Python interpreter with DGL installed")
    parser.add_argument("--rounds", type=int, default=1, help="times to repeat each row")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dgl = options.dgl and DglProcess(options.dgl)

    print("| Graph | Width | Layer | No edges | gnnspec | Peers | Speedup over the fastest |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for workload in options.workloads:
        name, _, width = workload.partition(":")
        graphs, width = GRAPHS[name](), int(width or 64)
        edgeless_graphs = [
            dataclasses.replace(g, index=g.index[:, :0], edge_x=g.edge_x[:0]) for g in graphs
        ]
        for layer in options.layers:
            timers = {
                "edgeless": partial(time_gnnspec, name, edgeless_graphs, layer, width),
                "gnnspec": partial(time_gnnspec, name, graphs, layer, width),
            }
            timers |= {
                f"PyG {setting}": partial(time_pyg, name, graphs, layer, width, setting)
                for setting in options.pyg
                if setting != "csr" or layer in pyg_nets.CSR_LAYERS
            }
            if dgl:
                timers["DGL"] = partial(dgl.time_network, name, layer, width)
            peers = time_interleaved_calls(timers, options.rounds)
            edgeless_times, gnnspec_times = peers.pop("edgeless"), peers.pop("gnnspec")
            ratio = [
                min(t[mode] for t in peers.values()) / gnnspec_times[mode]
                for mode in (0, 1)
                if peers
            ]
            ratios += ratio
            peer_column = "; ".join(
                f"{peer} {format_numbers(times)}" for peer, times in peers.items()
            )
            columns = (
                name,
                width,
                layer,
                format_numbers(edgeless_times),
                format_numbers(gnnspec_times),
                peer_column,
                format_numbers(ratio),
            )
            print(f"| {' | '.join(map(str, columns))} |", flush=True)
    if ratios:
        print(f"\nGeometric mean {compute_geometric_mean(ratios):.1f}, minimum {min(ratios):.1f}")


def format_numbers(values):
    return " / ".join(f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in values)


if __name__ == "__main__":
    main()
