"""Measures `init`, `train` and `predict` on relational databases.

python -m benchmarks.database retail DATA_DIRECTORY    # test AUC over three seeds
python -m benchmarks.database links DATA_DIRECTORY     # recall of each customer's next products
python -m benchmarks.database racing                   # against the mean of the last ten events
python -m benchmarks.database scale 2000000 20000000   # time and peak memory by row count
"""

import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import gnnspec
from benchmarks.database_inputs import write_racing_database, write_shop_database
from gnnspec.data.task_files import attach_task
from gnnspec.tools.scaffold import generate_spec


def train_generated_spec(
    directory: Path, data: Path, task: Path, label: str, seeds: Sequence[int] = (0,)
) -> None:
    spec = directory / f"{label}.gnn"
    spec.write_text(generate_spec(attach_task(data, task), [label]).text, encoding="utf-8")
    for seed in seeds:
        start, cpu_start = time.perf_counter(), time.process_time()
        run = gnnspec.train(
            spec, attach_task(data, task), directory / "run", seed=seed, quiet=True, overwrite=True
        )
        metric = "auc" if "auc" in run.metrics["test"] else "mae"
        print(
            f"{label}, seed {seed}: val {metric} {run.metrics['val'][metric]:.4f}, "
            f"test {metric} {run.metrics['test'][metric]:.4f}, "
            f"earlier labels {run.baseline['test'][metric]:.4f}, "
            f"{time.perf_counter() - start:.0f} s, {time.process_time() - cpu_start:.0f} s of CPU",
            flush=True,
        )


def measure_racing(directory: Path) -> None:
    write_racing_database(directory, race_count=900)
    rows = pd.read_csv(directory / "task.csv").query("split == 'test'")
    print(
        f"last ten events: position mae {(rows.position - rows.last_ten).abs().mean():.4f}, "
        f"top auc {roc_auc_score(rows.top, -rows.last_ten):.4f}, "
        f"retires auc {roc_auc_score(rows.retires, rows.last_ten_retired):.4f}",
        flush=True,
    )
    for label in ("position", "top", "retires"):
        train_generated_spec(directory, directory / "database", directory / "task.csv", label)


def measure_links(directory: Path, data: Path) -> None:
    spec, target = directory / "links.gnn", "future(list(invoice_lines.stock_code), days = 30)"
    spec.write_text(generate_spec(data, [target], entity="customers").text, encoding="utf-8")
    run = gnnspec.train(spec, data, directory / "run", quiet=True)
    for split in ("val", "test"):
        recall, baseline = (x[split]["recall@20"] for x in (run.metrics, run.baseline))
        print(f"{split} recall@20 {recall:.4f}, earlier labels {baseline:.4f}")


def measure_shop(directory: Path) -> None:
    data, task = directory / "database", directory / "task.parquet"
    train_generated_spec(directory, data, task, "buys")
    start = time.process_time()
    row_count = gnnspec.predict(directory / "run", data).num_rows
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"predicted {row_count:,} rows in {time.process_time() - start:.0f} s of CPU")
    print(f"peak resident memory {peak:.2f} GB", flush=True)


def main(command: str, *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if command == "retail":
            data = Path(arguments[0])
            task = data / "retail_tasks" / "buys.csv"
            train_generated_spec(directory, data / "retail_database", task, "buys", range(3))
        elif command == "links":
            measure_links(directory, Path(arguments[0], "retail_database"))
        elif command == "racing":
            measure_racing(directory)
        elif command == "scale":
            for row_count in map(int, arguments):
                print(f"{row_count:,} rows", flush=True)
                # Each job has its own process, and therefore its own peak memory.
                with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                    pool.submit(write_shop_database, directory, row_count).result()
                    pool.submit(measure_shop, directory).result()
        else:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["help"])
