"""Times `gnnspec init` as a subprocess on a table of 500 rows and 800 numeric columns.

python -m benchmarks.wide_table
"""

import itertools
import statistics
import string
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import time_process

ROW_COUNT, COLUMN_COUNT, REPEAT_COUNT = 500, 800, 3
WORDS = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
COLUMN_NAMES = {
    "numbered": [f"f{index}" for index in range(COLUMN_COUNT)],
    "named": [f"m_{word}" for word in itertools.islice(WORDS, COLUMN_COUNT)],
}


def time_init(names):
    rng = np.random.default_rng(0)
    features = {name: rng.normal(size=ROW_COUNT).round(4) for name in names}
    nodes = {"id": np.arange(ROW_COUNT), "label": rng.integers(3, size=ROW_COUNT), **features}
    src, dst = rng.integers(ROW_COUNT, size=(2, 4 * ROW_COUNT))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        csv.write_csv(pa.table(nodes), directory / "nodes.csv")
        csv.write_csv(pa.table({"src": src, "dst": dst}), directory / "edges.csv")
        command = "-m", "gnnspec", "init", ".", "-o", "model.gnn"
        return statistics.median(time_process(directory, *command) for _ in range(REPEAT_COUNT))


if __name__ == "__main__":
    print("| Columns | Seconds |\n|---|---|")
    for case, names in COLUMN_NAMES.items():
        print(f"| {case} | {time_init(names):.2f} |")
