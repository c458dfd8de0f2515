"""Measures `Predictor` overhead over a raw session, and the speedup of `batch`, on one thread.

python -m benchmarks.predictor
"""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import gnnspec
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.runtime import Predictor


def generate_edges(rng, node_count, edge_count):
    index = rng.integers(0, node_count, (2, edge_count // 2))
    return np.concatenate([index, index[::-1]], axis=1)


def generate_molecule(rng, atoms):
    return {
        "atom.element": rng.integers(0, 7, atoms),
        "bond.index": generate_edges(rng, atoms, 2 * atoms + 4),
        "atom.batch": np.zeros(atoms, np.int64),
        "global.count": np.array(1),
    }


def generate_citation_graph(rng, node_count, edge_count, features):
    words = rng.random((node_count, features), np.float32)
    return {"paper.words": words, "cites.index": generate_edges(rng, node_count, edge_count)}


def create_session_and_predictor(directory, spec, **overrides):
    model, path = (
        gnnspec.compile(SPECS_DIRECTORY / spec, **overrides),
        Path(directory) / "model.onnx",
    )
    model.trained = True
    gnnspec.export(model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options), Predictor(path, threads=1)


def time_interleaved(calls, call_count):
    """Return milliseconds per call. `calls` are interleaved so that noise affects all equally."""
    rounds = [[timeit.timeit(call, number=call_count) for call in calls] for _ in range(9)]
    return np.min(rounds, axis=0) / call_count * 1e3


def print_comparison(title, session, predictor, feed, call_count):
    prepared = predictor.prepare(feed)
    calls = [lambda: session.run(None, feed), lambda: predictor(feed), lambda: predictor(prepared)]
    print(
        f"| {title} | {' | '.join(f'{time:.3g}' for time in time_interleaved(calls, call_count))} |"
    )


def main():
    rng = np.random.default_rng(0)
    print("| Milliseconds per call | Raw session | Predictor | Prepared |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        cora, large = (
            generate_citation_graph(rng, 2708, 10_556, 1433),
            generate_citation_graph(rng, 50_000, 600_000, 128),
        )
        print_comparison(
            "GCN, 2,708 nodes", *create_session_and_predictor(directory, "gcn.gnn"), cora, 10
        )
        runners = create_session_and_predictor(directory, "gcn.gnn", features=128, hidden=64)
        print_comparison("GCN, 50,000 nodes", *runners, large, 1)
        session, predictor = create_session_and_predictor(directory, "gin.gnn")
        print_comparison("GIN, one molecule", session, predictor, generate_molecule(rng, 26), 500)

    molecule_feeds = [generate_molecule(rng, atoms) for atoms in rng.integers(10, 43, 2000)]
    calls = [
        lambda: [session.run(None, feed) for feed in molecule_feeds],
        lambda: predictor.batch(molecule_feeds),
    ]
    print(
        "\n2,000 molecules: {:.0f} ms in a loop over a raw session, {:.0f} ms batched".format(
            *time_interleaved(calls, 1)
        )
    )


if __name__ == "__main__":
    main()
