"""Accuracy on chameleon's ten published splits, of the spec from `init` and of its tuned version.

    python -m benchmarks.tuning DATA [--minutes 0.5] [--protocol per-split|first-split]
    python -m benchmarks.tuning DATA --spec TUNED.gnn

`per-split` runs `tune` for `--minutes` on each split, on data whose test labels are removed, and
scores each tuned spec on that split alone. `first-split` tunes once, on split 0, and scores the
spec on all ten. This estimate is biased upward: the splits overlap, so split 0's training and
validation rows are test rows of the others, and only split 0's score is unbiased. `--spec` scores
the output of `gnnspec tune` on DATA, whose `split` column is split 0, so the same caveat applies.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.progress import Progress
from gnnspec.training.sweep import run_sweep
from gnnspec.training.tuning import tune_spec


def load_split(directory: Path, index: int, *, hide_test_labels: bool) -> dict[str, pa.Table]:
    nodes = pq.read_table(directory / "nodes.parquet").sort_by("id")
    split = pyarrow.csv.read_csv(directory / "splits.csv").sort_by("id")[f"split_{index}"]
    labels = nodes["label"]
    if hide_test_labels:
        labels = pc.if_else(pc.equal(split, "test"), pa.scalar(None, labels.type), labels)
    nodes = nodes.drop_columns(["label", "split"])
    return {
        "nodes": nodes.append_column("label", labels).append_column("split", split),
        "edges": pyarrow.csv.read_csv(directory / "edges.csv"),
    }


def measure_accuracy(spec: Path, data: dict[str, pa.Table]) -> float:
    [trial] = run_sweep(spec, data, {}, {}, [0], Progress(silent=True)).trials
    return trial.metrics[0]["test"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=0.5, help="The budget of each search.")
    parser.add_argument("--protocol", choices=("per-split", "first-split"), default="per-split")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--spec", type=Path, help="A tuned spec to score instead of a new one.")
    options = parser.parse_args()
    accuracies: dict[str, list[float]] = {"init": [], "tuned": []}
    with tempfile.TemporaryDirectory() as directory:
        for index in range(options.splits):
            if index == 0 or (options.protocol == "per-split" and not options.spec):
                specs = {name: Path(directory, f"{name}_{index}.gnn") for name in accuracies}
                data = load_split(options.data, index, hide_test_labels=True)
                specs["init"].write_text(generate_spec(data, ["label"]).text, encoding="utf-8")
                if options.spec:
                    specs["tuned"] = options.spec
                else:
                    result = tune_spec(
                        specs["init"], data, specs["tuned"], options.minutes, Progress(silent=True)
                    )
                    print(f"{len(result.study.trials)} trials; best: {result.best.parameters}")
            data = load_split(options.data, index, hide_test_labels=False)
            for name, spec in specs.items():
                accuracies[name].append(measure_accuracy(spec, data))
            scores = ", ".join(f"{name} {values[-1]:.3f}" for name, values in accuracies.items())
            print(f"split {index}: {scores}", flush=True)
    for name, values in accuracies.items():
        print(f"{name}: {fmean(values):.3f} ± {stdev(values) if len(values) > 1 else 0:.3f}")


if __name__ == "__main__":
    main()
