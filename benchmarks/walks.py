"""Benchmarks random walks against DGL, and node embeddings against PecanPy with gensim.

python -m benchmarks.walks [--dgl PYTHON] [--pecanpy PYTHON [--data NAME...] [--spec node2vec]]
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.training import ROOT, time_process
from benchmarks.walks_peers import CASES, STEPS, generate_graphs
from benchmarks.workloads import DATA, compute_geometric_mean, measure_min_time
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data.walks.walker import Walker

THREADS = torch.get_num_threads()
PEER_COMMAND = "-m", "benchmarks.walks_peers"


def compare_walks(python):
    """Time one walk from every node, excluding each library's graph indexing."""
    dgl_times, ratios = (
        iter(json.loads(time_process(*PEER_COMMAND, "dgl", python=python)[1].splitlines()[-1])),
        [],
    )
    print(f"{'ms':<16}{'p':>5}{'q':>5}{'weights':>9}{'gnnspec':>9}{'DGL':>9}{'speedup':>9}")
    with ThreadPoolExecutor(THREADS) as executor:
        for name, node_count, index, weights in generate_graphs():
            for p, q, weighted in CASES:
                walker = Walker(index, node_count, weights if weighted else None, p, q)
                gnnspec_time = measure_min_time(
                    partial(walker.generate_walks, np.arange(node_count), STEPS, 0, executor)
                )
                ratios.append((dgl_time := next(dgl_times)) / gnnspec_time)
                row_prefix = f"{name:<16}{p:>5}{q:>5}{'yes' if weighted else 'no':>9}"
                print(f"{row_prefix}{gnnspec_time:>9.1f}{dgl_time:>9.1f}{ratios[-1]:>8.1f}x")
    print(f"min {min(ratios):.1f}x, geometric mean {compute_geometric_mean(ratios):.1f}x")


def evaluate_embeddings(vectors, name):
    """Return logistic regression accuracy on unit `vectors`. The default split trains on 10%."""
    nodes = pq.read_table(DATA / name / "nodes.parquet").sort_by("id")
    labels = torch.from_numpy(np.unique(nodes["label"].to_numpy(), return_inverse=True)[1])
    if "split" in nodes.column_names:
        train, test = (nodes["split"].to_numpy() == split_name for split_name in ("train", "test"))
    else:
        uniform_samples = np.random.default_rng(1).random(len(nodes))
        train, test = uniform_samples < 0.1, uniform_samples > 0.5
    x = torch.nn.functional.normalize(torch.from_numpy(vectors))
    linear = torch.nn.Linear(x.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        total = torch.nn.functional.cross_entropy(linear(x[train]), labels[train], reduction="sum")
        (total := total + linear.weight.square().sum() / 2).backward()
        return total

    optimizer.step(compute_loss)
    return float((linear(x[test]).argmax(1) == labels[test]).float().mean())


def compare_embeddings(python, name, spec, temporary_directory):
    """Time each process end to end, from edge list to embeddings, with the settings of `spec`."""
    settings = check_file(spec).settings
    walks = settings.sampler
    edges, edge_list_path, run = (
        DATA / name / "edges.csv",
        temporary_directory / "edges.edg",
        temporary_directory / name,
    )
    np.savetxt(edge_list_path, np.loadtxt(edges, np.int64, delimiter=",", skiprows=1), "%d", "\t")

    gnnspec_time, _ = time_process("-m", "gnnspec", "train", spec, "--data", edges, "-o", run)
    gnnspec_time += time_process(
        "-m", "gnnspec", "predict", run, "--data", edges, "-o", run / "v.parquet"
    )[0]
    columns = pq.read_table(run / "v.parquet").sort_by("id").drop(["id"]).columns
    gnnspec_accuracy = evaluate_embeddings(np.column_stack(columns), name)

    parameters = (
        THREADS,
        walks.p,
        walks.q,
        walks.length,
        walks.window,
        walks.per_node * settings.epochs,
    )
    pecanpy_time, _ = time_process(
        *PEER_COMMAND,
        "pecanpy",
        edge_list_path,
        run / "v.npy",
        *map(str, parameters),
        python=python,
    )
    pecanpy_accuracy = evaluate_embeddings(np.load(run / "v.npy"), name)
    print(
        f"{spec.stem} on {name}: gnnspec {gnnspec_time:.1f} s, accuracy {gnnspec_accuracy:.3f}; "
        f"PecanPy {pecanpy_time:.1f} s, accuracy {pecanpy_accuracy:.3f}; "
        f"speedup {pecanpy_time / gnnspec_time:.1f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dgl", help="Python interpreter with DGL installed")
    parser.add_argument("--pecanpy", help="Python interpreter with PecanPy and gensim installed")
    parser.add_argument("--data", nargs="+", default=["cora", "facebook_pages"])
    parser.add_argument("--spec", choices=["deepwalk", "node2vec"], default="deepwalk")
    options = parser.parse_args()
    if not (options.dgl or options.pecanpy):
        parser.error("at least one of --dgl and --pecanpy is required")
    if options.dgl:
        compare_walks(options.dgl)
    for name in options.data if options.pecanpy else ():
        with tempfile.TemporaryDirectory() as temporary_directory:
            spec = ROOT / "specs" / f"{options.spec}.gnn"
            compare_embeddings(options.pecanpy, name, spec, Path(temporary_directory))


if __name__ == "__main__":
    main()
