"""Measures knowledge graph completion with the spec from `init`, and the ranking of new links.

python -m benchmarks.links triples DIRECTORY
python -m benchmarks.links ranking [SCORER ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

NODE_COUNT, WIDTH, TOP = 12_000, 64, 20
RANKING_SPEC = """graph {{ node user edge follows: user -> user }}
model Links {{
  x = embed(user.id, {width})
  a = x[pairs(follows).src]
  b = x[pairs(follows).dst]
  output score = {scorer}
}}
train {{ predict follows from score  epochs = 1 }}"""
SCORERS = {
    "dot": "dot(a, b)",
    "product": "linear(a * b, 1)",
    "bilinear": f"dot(a, linear(b, {WIDTH})) + linear(concat(a, b), 1)",
    "cosine": "10 * dot(normalize(a), normalize(b))",
}


def time_command(*arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "gnnspec", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def measure_triples(directory, data):
    spec, run = directory / "model.gnn", directory / "run"
    time_command("init", data, "-o", spec)
    seconds = time_command("train", spec, "--data", data, "-o", run)
    print(f"train: {seconds:.0f} s")
    for split, scores in json.loads((run / "metrics.json").read_text()).items():
        print(split, *(f"{name} {value:.3f}" for name, value in scores.items()))


def time_numpy_ranking(x):
    start = time.perf_counter()
    for chunk in np.array_split(x, 24):
        np.argpartition(chunk @ x.T, -TOP, axis=1)
    return time.perf_counter() - start


def measure_ranking(directory, *names):
    """`train` runs one epoch, ranks links for its validation and test scores, and exports."""
    rng, spec, data = np.random.default_rng(0), directory / "model.gnn", directory / "data"
    src, dst = rng.integers(NODE_COUNT, size=(2, 10 * NODE_COUNT))
    x = rng.normal(size=(NODE_COUNT, WIDTH)).astype(np.float32)
    data.mkdir()
    csv.write_csv(pa.table({"src": src, "dst": dst}), data / "edges.csv")
    print("| Scorer | train | predict | NumPy, ranking only | Ratio |\n|---|---|---|---|---|")
    for name in names or SCORERS:
        spec.write_text(RANKING_SPEC.format(width=WIDTH, scorer=SCORERS[name]))
        train_time = time_command("train", spec, "--data", data, "-o", run := directory / name)
        command = "predict", run, "--data", data, "--top", TOP, "-o", directory / "top.csv"
        samples = [(time_command(*command), time_numpy_ranking(x)) for _ in range(2)]
        predict_time, numpy_time = np.min(samples, 0)
        times = f"{train_time:.1f} | {predict_time:.2f} | {numpy_time:.2f}"
        print(f"| `{SCORERS[name]}` | {times} | {predict_time / numpy_time:.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure = {"triples": measure_triples, "ranking": measure_ranking}[sys.argv[1]]
        measure(Path(temporary_directory), *sys.argv[2:])
