"""Time and peak memory of reading a graph, from files to the model's feed.

    python -m benchmarks.loading [--edges 1000000 10000000] [--cases csv parquet ...]

Each measurement runs in a new process and excludes imports. The graph has ten weighted edges per
node, in random order.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import Tensors, fit_encoding, read_dataset

SPEC = """
graph {{ node n {{ x: float }} edge e: n {arrow} n {{ weight: float }} }}
model Sum {{ output y = pool(e.weight * n.x[e.src], sum, to = dst) }}
"""
CASES = {
    "parquet": "Parquet, directed",
    "csv": "CSV, directed",
    "text": "CSV, directed, string ids",
    "undirected": "CSV, undirected, one direction",
    "both": "CSV, undirected, both directions",
}


def write_dataset(directory: Path, case: str, edge_count: int) -> None:
    rng = np.random.default_rng(0)
    node_count = edge_count // 10
    ids = pa.array(rng.permutation(node_count))
    if case == "text":
        ids = pc.binary_join_element_wise("user", ids.cast(pa.string()), "_")
    endpoints = rng.integers(0, node_count, (2, edge_count // 2 if case == "both" else edge_count))
    weights = ((endpoints[0] + endpoints[1]) % 1000 / 1000).round(3)
    if case == "both":
        endpoints, weights = np.hstack([endpoints, endpoints[::-1]]), np.tile(weights, 2)
    tables = {
        "nodes": pa.table({"id": ids, "x": rng.random(node_count).round(3)}),
        "edges": pa.table(
            {"src": ids.take(endpoints[0]), "dst": ids.take(endpoints[1]), "weight": weights}
        ),
    }
    for name, table in tables.items():
        if case == "parquet":
            parquet.write_table(table, directory / f"{name}.parquet")
        else:
            csv.write_csv(table, directory / f"{name}.csv")
    arrow = "--" if case in ("undirected", "both") else "->"
    (directory / "model.gnn").write_text(SPEC.format(arrow=arrow))


def measure_loading(directory: Path) -> tuple[float, float]:
    """Return the elapsed seconds and the peak RSS in MB (on Linux)."""
    program = check_file(directory / "model.gnn")
    start = time.perf_counter()
    dataset = read_dataset(directory, program.schema, program.interface)
    encoding = fit_encoding(dataset, program.schema, program.interface)
    Tensors(dataset, program.interface, encoding).build_feed()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    options = parser.parse_args()
    for case in options.cases:
        for edge_count in options.edges:
            with tempfile.TemporaryDirectory() as directory:
                run_in_subprocess(write_dataset, Path(directory), case, edge_count)
                seconds, peak = run_in_subprocess(measure_loading, Path(directory))
            print(
                f"{CASES[case]:36}{edge_count:>12,} rows{seconds:7.2f} s{peak:7.0f} MB", flush=True
            )


if __name__ == "__main__":
    main()
