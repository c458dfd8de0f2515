"""Benchmarks neighbour sampling and a sampled GraphSAGE epoch against DGL and PyG with pyg-lib.

python -m benchmarks.sampling [--dgl PYTHON] [--pyg PYTHON] [GRAPH...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.sampling_peers import BATCH_SIZE, CLASSES, FAN_OUTS, HIDDEN, measure_min_seconds
from benchmarks.workloads import FEATURES, generate_heavy_tailed_graph
from gnnspec.data.sampling.sample import Sample
from gnnspec.data.sampling.samplers import create_hop_sampler
from gnnspec.data.sampling.seeds import Seeds
from gnnspec.training.prefetch import prefetch_results
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
from gnnspec.training.trainer import open_trainer

GRAPHS = {"600k": (50_000, 600_000), "5m": (200_000, 5_000_000)}
SEED_NODE_COUNT = 48 * BATCH_SIZE
SPEC = f"""
use std.conv (SAGE)
graph {{
  node v {{ x: float[{FEATURES}], y: class[{CLASSES}] }}
  edge e: v -> v
}}
model Net {{
  h = v.x
  repeat 2 {{ h = relu(SAGE(h, e, {HIDDEN})) }}
  output logits = linear(h, {CLASSES})
}}
train {{
  predict v.y from logits
  sampler = neighbors({FAN_OUTS}, batch = {BATCH_SIZE})
  select = last
}}
"""


def generate_arrays(node_count, edge_count):
    graph, rng = generate_heavy_tailed_graph(node_count, edge_count), np.random.default_rng(1)
    labels, seeds = (
        rng.integers(CLASSES, size=node_count),
        rng.permutation(node_count)[:SEED_NODE_COUNT],
    )
    return {"x": graph.x, "y": labels, "index": graph.index, "seeds": seeds}


def build_benchmark_setup(directory, x, y, index, seeds):
    (spec := directory / "sage.gnn").write_text(SPEC)
    ids, vectors = np.arange(len(x)), pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES)
    split = np.where(np.isin(ids, seeds), "train", "test")
    tables = {
        "v": pa.table({"id": ids, "x": vectors, "y": y, "split": split}),
        "e": pa.table({"src": index[0], "dst": index[1]}),
    }
    program = check_trainable(spec, {})
    return build_training_setup(program, load_training_data(program, tables), seed=0)


def time_gnnspec(directory, arrays):
    """The sampling time includes relabelling each hop's edges, as it does for DGL and PyG."""
    with open_trainer(build_benchmark_setup(directory, **arrays)) as trainer:
        task, sampler = trainer.task, create_hop_sampler(trainer.settings.sampler)

        def sample_batches():
            graph = task.source.get_sampling_graph(task.supervision.training_view)
            make_sample = partial(Sample, task.source._sampled_program.blocks, graph)
            batches = enumerate(np.split(arrays["seeds"], SEED_NODE_COUNT // BATCH_SIZE))
            jobs = (partial(make_sample, {"v": Seeds(seeds)}, sampler, n) for n, seeds in batches)
            deque(prefetch_results(jobs, task.device), maxlen=0)

        trainer._run_epoch()
        return measure_min_seconds(sample_batches), measure_min_seconds(trainer._run_epoch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS))
    parser.add_argument("--dgl", help="Python interpreter with DGL installed")
    parser.add_argument("--pyg", help="Python interpreter with PyG and pyg-lib installed")
    options = parser.parse_args()
    for name in options.graphs:
        with tempfile.TemporaryDirectory() as directory:
            arrays, path = generate_arrays(*GRAPHS[name]), Path(directory, "graph.npz")
            np.savez(path, **arrays)
            sampling_seconds, epoch_time = time_gnnspec(Path(directory), arrays)
            per_batch = 1000 * BATCH_SIZE / SEED_NODE_COUNT
            print(f"{name:<10}{'sampling per batch':>20}{'epoch':>20}")
            print(
                f"{'gnnspec':<10}{sampling_seconds * per_batch:>17.2f} ms{epoch_time:>18.3f} s",
                flush=True,
            )
            for peer in ("dgl", "pyg"):
                if python := getattr(options, peer):
                    command = [python, "-m", "benchmarks.sampling_peers", peer, path]
                    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
                    peer_sampling_seconds, epoch_times = json.loads(output.splitlines()[-1])
                    best_setting = min(epoch_times, key=epoch_times.get)
                    peer_epoch_time = epoch_times[best_setting]
                    sampling_speedup = peer_sampling_seconds / sampling_seconds
                    cells = (
                        f"({sampling_speedup:.1f}x) {peer_sampling_seconds * per_batch:.2f} ms",
                        f"({peer_epoch_time / epoch_time:.1f}x) {peer_epoch_time:.3f} s",
                    )
                    print(f"{peer:<10}{cells[0]:>20}{cells[1]:>20}  {best_setting}", flush=True)
                    print({k: round(v, 3) for k, v in epoch_times.items()}, file=sys.stderr)


if __name__ == "__main__":
    main()
