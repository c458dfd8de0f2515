"""Times each CLI command as a subprocess, on generated tables with the spec from `init`.

python -m benchmarks.commands [CASE...]
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

EPOCHS = 20


def write_node_dataset(directory, nodes):
    """Write a graph with 10 edges per node, string ids, 20 numeric features and 1 categorical."""
    rng = np.random.default_rng(0)
    ids, label = np.char.add("n", np.arange(nodes).astype(str)), rng.integers(5, size=nodes)
    features = {f"x{n}": (rng.normal(size=nodes) + (label == n)).round(3) for n in range(20)}
    region = rng.choice(["north", "south", "east"], nodes)
    src, dst = ids[rng.integers(nodes, size=(2, 10 * nodes))]
    table = pa.table({"id": ids, **features, "region": region, "label": label})
    csv.write_csv(table, directory / "nodes.csv")
    csv.write_csv(pa.table({"src": src, "dst": dst}), directory / "edges.csv")


def write_molecule_dataset(directory, count):
    """Write `count` SMILES strings of about 20 atoms, with branches and rings."""
    rng = np.random.default_rng(0)
    fragments = ["C", "CC", "CN", "CO", "C(=O)", "C(F)", "c1ccccc1", "C1CCNCC1"]
    smiles = ["".join(row) for row in rng.choice(fragments, (count, 7))]
    label = [text.count("O") + rng.normal() / 4 for text in smiles]
    csv.write_csv(pa.table({"smiles": smiles, "label": label}), directory / "molecules.csv")


CASES = {
    "3,000 nodes": partial(write_node_dataset, nodes=3000),
    "100,000 nodes": partial(write_node_dataset, nodes=100_000),
    "500 molecules": partial(write_molecule_dataset, count=500),
    "20,000 molecules": partial(write_molecule_dataset, count=20_000),
}
TRAIN = f"train model.gnn --data DATA -o run --overwrite -q --set epochs={EPOCHS}"
COMMANDS = {
    "init": "init DATA -o model.gnn",
    "check": "check model.gnn",
    "fmt": "fmt model.gnn",
    "explain": "explain model.gnn -o model.html",
    "train, cold kernel cache": TRAIN,
    "train, warm kernel cache": TRAIN,
    "compile to Python": "compile run -o model.py",
    "compile to ONNX": "compile run -o model.onnx",
    "predict": "predict run --data DATA -o predictions.csv",
}


def time_process(directory, *arguments):
    environment = os.environ | {"GNNSPEC_CACHE": str(directory / "cache")}
    start_time = time.perf_counter()
    options = {"cwd": directory, "env": environment, "capture_output": True, "check": True}
    subprocess.run([sys.executable, *arguments], **options)
    return time.perf_counter() - start_time


def time_commands(write_dataset):
    with tempfile.TemporaryDirectory() as temporary_directory:
        (data := Path(temporary_directory, "data")).mkdir()
        write_dataset(data)
        first_file, *other_files = data.iterdir()
        source = str(data if other_files else first_file)
        lines = (line.replace("DATA", source).split() for line in COMMANDS.values())
        times = [time_process(data.parent, "-m", "gnnspec", *line) for line in lines]
        return [*times, time_process(data.parent, "-c", "import torch")]


def main():
    cases = sys.argv[1:] or list(CASES)
    columns = [time_commands(CASES[name]) for name in cases]
    print(f"| Seconds | {' | '.join(cases)} |\n" + "|---" * (len(cases) + 1) + "|")
    for name, *times in zip([*COMMANDS, "`import torch` only"], *columns, strict=True):
        print(f"| {name} | {' | '.join(f'{time:.2f}' for time in times)} |")


if __name__ == "__main__":
    main()
