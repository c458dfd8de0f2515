"""Time and private memory to train an epoch and predict every node, at two sizes. Linux only.

python -m benchmarks.scale [--directory DIR] [--csv] [SCALE...]

A scale of 1 is 2 million nodes, 50 million undirected edges and 100 features, and needs 12 GB of
disk. Each command runs under a hard limit of 4 GB on its private mappings.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

NODES, EDGES, FEATURES, CLASSES = 2_000_000, 50_000_000, 100, 16
LIMIT_BYTES = 4 * 10**9
SPEC = f"""
use std.conv (SAGE)
graph {{
  node v {{ x: float[{FEATURES}], y: class[{CLASSES}] }}
  edge e: v -- v
}}
model Net {{
  output logits = SAGE(relu(SAGE(v.x, e, 64)), e, {CLASSES})
}}
train {{
  predict v.y from logits
  sampler = neighbors([15, 10], batch = 1024)
  epochs = 1
}}
"""


def write_chunks(path, chunks):
    first = next(chunks)
    writer = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with writer(path, first.schema) as file:
        file.write_table(first)
        for chunk in chunks:
            file.write_table(chunk)


def generate_dataset(directory, scale_factor, edge_format):
    """Write a graph with heavy-tailed degrees, 50% intra-class edges and noisy features."""
    rng, node_count, edge_count = (
        np.random.default_rng(0),
        int(NODES * scale_factor),
        int(EDGES * scale_factor),
    )
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32) / 10
    weights = np.cumsum(rng.pareto(2.0, node_count // CLASSES) + 1)
    weighted_targets = weights.searchsorted(rng.uniform(0, weights[-1], 8 * len(weights))) * CLASSES

    def generate_node_chunk(ids):
        x = centres[ids % CLASSES] + rng.standard_normal((len(ids), FEATURES), np.float32)
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES)
        return pa.table({"id": ids, "x": vectors, "y": ids % CLASSES})

    def generate_edge_chunk(count):
        src, other = rng.integers(node_count, size=(2, count))
        target_class = np.where(rng.random(count) < 0.5, src, other) % CLASSES
        return pa.table({"src": src, "dst": rng.choice(weighted_targets, count) + target_class})

    directory.mkdir()
    write_chunks(
        directory / "v.parquet",
        map(generate_node_chunk, np.array_split(rng.permutation(node_count), 20)),
    )
    write_chunks(directory / f"e.{edge_format}", map(generate_edge_chunk, [edge_count // 50] * 50))


def measure_command(directory, *arguments):
    """Return wall-clock seconds, CPU seconds, and peak anonymous plus shared RSS in bytes."""

    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))

    command = [sys.executable, "-m", "gnnspec", *arguments]
    environment = os.environ | {"GNNSPEC_CACHE": str(directory / "cache")}
    start_time, peak = time.perf_counter(), 0
    child = subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, preexec_fn=set_memory_limit
    )
    while not (wait_result := os.wait4(child.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
        time.sleep(0.02)
    child.returncode = wait_result[1]
    if child.returncode:
        raise SystemExit(f"`gnnspec {arguments[0]}` failed")
    return (
        time.perf_counter() - start_time,
        wait_result[2].ru_utime + wait_result[2].ru_stime,
        peak * 1024,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scales", nargs="*", type=float, default=[0.1, 1])
    parser.add_argument("--directory", default=".", help="disk directory (/tmp may be tmpfs)")
    parser.add_argument("--csv", action="store_true", help="write the edges as CSV")
    options = parser.parse_args()
    print(f"{'scale':<7}{'command':<10}{'wall':>10}{'CPU':>12}{'private':>12}")
    for scale_factor in options.scales:
        with tempfile.TemporaryDirectory(dir=options.directory) as temporary_directory:
            directory = Path(temporary_directory).absolute()
            spec, data, run, output = (directory / n for n in ("m.gnn", "data", "run", "y.parquet"))
            generate_dataset(data, scale_factor, "csv" if options.csv else "parquet")
            spec.write_text(SPEC)
            for command in (("train", spec, "-o", run), ("predict", run, "-o", output)):
                wall_seconds, cpu_seconds, peak = measure_command(
                    directory, *command, "--data", data
                )
                cells = f"{wall_seconds:>8.0f} s{cpu_seconds:>10.0f} s{peak / 1e9:>9.2f} GB"
                print(f"{scale_factor:<7}{command[0]:<10}{cells}", flush=True)
            predictions = parquet.read_table(output, columns=["id", "y"])
            accuracy = np.mean(
                np.asarray(predictions["id"]) % CLASSES == np.asarray(predictions["y"])
            )
            test_accuracy = json.loads((run / "metrics.json").read_text())["test"]["accuracy"]
            cache_bytes = sum(path.stat().st_size for path in (directory / "cache").rglob("*"))
            print(
                f"{'':<7}{len(predictions):,} predictions, accuracy {accuracy:.3f};"
                f" test accuracy {test_accuracy:.3f}; cache size {cache_bytes / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
