"""Train every example over several seeds, and print the accuracy tables of the docs.

Each training run has its own directory, so this script resumes after an interruption.
"""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import gnnspec
from gnnspec.inference.records import Run
from gnnspec.tools.scaffold import generate_spec

EXAMPLES = Path(__file__).resolve().parent


@dataclass(frozen=True)
class ModelConfig:
    spec: str
    overrides: dict[str, str] = field(default_factory=dict)
    """`{seed}` in a value is replaced with the run's seed."""


@dataclass(frozen=True)
class ExampleRow:
    title: str
    metric: str
    seeds: int
    model: ModelConfig
    without_graph: ModelConfig
    target_score: float | None = None

    @property
    def data(self) -> str:
        return Path(self.model.spec).parent.name


@dataclass(frozen=True)
class ScaffoldRow:
    """A result row for the unedited spec that `gnnspec init` generates."""

    data: str
    metric: str
    seeds: int
    predict: tuple[str, ...] = ()
    target_score: float | None = None


CORA_BASELINE = ModelConfig("cora/mlp")
MUTAG_BASELINE = ModelConfig("mutag/gin", {"layers": "0"})
ACM_BASELINE = ModelConfig("acm/rgcn", {"layers": "0"})
LOS_LOOP_BASELINE = ModelConfig("los_loop/dcrnn", {"hops": "0"})
PUBLISHED_SPLITS = {"split": 'given("split_{seed}")'}


def pair_with_ablation(spec: str, **overrides: str) -> tuple[ModelConfig, ModelConfig]:
    return ModelConfig(spec), ModelConfig(spec, overrides)


ROWS = [
    ExampleRow("GCN", "accuracy", 10, ModelConfig("cora/gcn"), CORA_BASELINE, 0.81),
    ExampleRow("GAT", "accuracy", 10, ModelConfig("cora/gat"), CORA_BASELINE, 0.82),
    ExampleRow("GraphSAGE", "accuracy", 10, ModelConfig("cora/sage"), CORA_BASELINE, 0.80),
    ExampleRow("APPNP", "accuracy", 10, ModelConfig("cora/appnp"), CORA_BASELINE, 0.83),
    ExampleRow("GCNII", "accuracy", 3, ModelConfig("cora/gcnii"), CORA_BASELINE, 0.845),
    ExampleRow(
        "Autoencoder", "auc", 5, *pair_with_ablation("cora/autoencoder", use_graph="false"), 0.91
    ),
    ExampleRow("GIN", "accuracy", 10, ModelConfig("mutag/gin"), MUTAG_BASELINE, 0.80),
    ExampleRow("Graph Net", "accuracy", 10, ModelConfig("mutag/graph_net"), MUTAG_BASELINE, 0.80),
    ExampleRow("MPNN", "rmse", 5, *pair_with_ablation("esol/mpnn", steps="0"), 0.70),
    ExampleRow("R-GCN", "macro_f1", 5, ModelConfig("acm/rgcn"), ACM_BASELINE, 0.87),
    ExampleRow("HAN", "macro_f1", 5, ModelConfig("acm/han"), ACM_BASELINE),
    ExampleRow("HGT", "macro_f1", 5, ModelConfig("acm/hgt"), ACM_BASELINE),
    ExampleRow(
        "GraphSAGE",
        "recall@20",
        3,
        *pair_with_ablation("online_retail/sage", personal="false"),
        0.055,
    ),
    ExampleRow("DCRNN", "rmse", 3, ModelConfig("los_loop/dcrnn"), LOS_LOOP_BASELINE, 5.13),
    ExampleRow("STGCN", "rmse", 3, ModelConfig("los_loop/stgcn"), LOS_LOOP_BASELINE, 5.13),
    ExampleRow(
        "Directed GCN",
        "accuracy",
        10,
        ModelConfig("chameleon/directed_gcn", PUBLISHED_SPLITS),
        ModelConfig("chameleon/directed_gcn", PUBLISHED_SPLITS | {"use_graph": "false"}),
    ),
    ExampleRow("DCRNN", "rmse", 5, *pair_with_ablation("chickenpox/recurrent", hops="0")),
    ExampleRow(
        "Pooling", "accuracy", 10, *pair_with_ablation("disease_pathways/pooling", hops="0")
    ),
]
SCAFFOLD_ROWS = [
    ScaffoldRow("cora", "accuracy", 3, target_score=0.815),
    ScaffoldRow("mutag", "accuracy", 10, target_score=0.77),
    ScaffoldRow("acm", "macro_f1", 3, target_score=0.84),
    ScaffoldRow("esol", "rmse", 3, ("measured log solubility in mols per litre",), 0.8),
    ScaffoldRow("karate", "accuracy", 3),
    ScaffoldRow("chameleon", "accuracy", 3),
    ScaffoldRow("facebook_pages", "accuracy", 1),
    ScaffoldRow("disease_pathways", "accuracy", 1),
    ScaffoldRow("online_retail", "recall@20", 1, ("bought",)),
    ScaffoldRow("chickenpox", "rmse", 1),
    ScaffoldRow("los_loop", "rmse", 1),
]


def train_seeds(
    spec: Path, data_directory: Path, output_directory: Path, seed_count: int, **overrides: str
) -> list[Run]:
    runs = []
    for seed in range(seed_count):
        print(run_directory := output_directory / f"seed{seed}", file=sys.stderr)
        values: dict[str, Any] = {key: value.format(seed=seed) for key, value in overrides.items()}
        runs.append(
            gnnspec.train(
                spec, data_directory, run_directory, seed=seed, resume=True, quiet=True, **values
            )
        )
    return runs


def train_example(
    model: ModelConfig, data_directory: Path, output_directory: Path, seed_count: int
) -> list[Run]:
    name = "-".join([model.spec, *(key for key in model.overrides if key != "split")])
    return train_seeds(
        EXAMPLES / f"{model.spec}.gnn",
        data_directory,
        output_directory / name,
        seed_count,
        **model.overrides,
    )


def format_summary(runs: list[Run], metric: str) -> str:
    values = [run.metrics["test"][metric] for run in runs]
    return f"{fmean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def format_baseline_and_target(
    runs: list[Run], metric: str, target_score: float | None
) -> list[str]:
    baseline = f"{fmean(run.baseline['test'][metric] for run in runs):.3f}"
    if target_score is None:
        return [baseline, ""]
    score = fmean(run.metrics["test"][metric] for run in runs)
    is_met = score <= target_score if metric == "rmse" else score >= target_score
    return [baseline, f"{target_score:g}" + ("" if is_met else ", missed")]


def build_example_row(
    row: ExampleRow, data_directory: Path, output_directory: Path, seed_count: int
) -> list[str]:
    runs = train_example(row.model, data_directory / row.data, output_directory, seed_count)
    ablation_runs = train_example(
        row.without_graph, data_directory / row.data, output_directory, seed_count
    )
    return [
        *(row.data, row.title, row.metric, str(seed_count)),
        *(format_summary(runs, row.metric), format_summary(ablation_runs, row.metric)),
        *format_baseline_and_target(runs, row.metric, row.target_score),
    ]


def build_scaffold_row(
    row: ScaffoldRow, data_directory: Path, output_directory: Path, seed_count: int
) -> list[str]:
    run_directory = output_directory / row.data / "init"
    run_directory.mkdir(parents=True, exist_ok=True)
    spec = run_directory / "model.gnn"
    spec.write_text(generate_spec(data_directory / row.data, row.predict).text, encoding="utf-8")
    runs = train_seeds(spec, data_directory / row.data, run_directory, seed_count)
    scores = [
        format_summary(runs, row.metric),
        *format_baseline_and_target(runs, row.metric, row.target_score),
    ]
    return [row.data, row.metric, str(seed_count), *scores]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
        print(lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="such as `cora`, `cora/gat`, `cora/init` or `init`; all by default"
    )
    parser.add_argument("--data", type=Path, default=EXAMPLES.parents[1] / "shared" / "data")
    parser.add_argument("--output", "-o", type=Path, default=Path("runs/results"))
    parser.add_argument("--seeds", type=int, help="override each row's seed count")
    options = parser.parse_args()

    def is_selected(*names: str) -> bool:
        return not options.only or any(name in options.only for name in names)

    examples = [row for row in ROWS if is_selected(row.data, row.model.spec)]
    scaffolds = [row for row in SCAFFOLD_ROWS if is_selected(row.data, "init", f"{row.data}/init")]
    if not (examples or scaffolds) or (options.seeds is not None and options.seeds < 1):
        parser.error("no runs selected: `only` must match a row and --seeds must be at least 1")
    directories, seed_count = (options.data, options.output), options.seeds
    try:
        print_table(
            ["Dataset", "Model", "Metric", "Seeds", "Test", "Ablation", "Baseline", "Target"],
            [build_example_row(row, *directories, seed_count or row.seeds) for row in examples],
        )
        print_table(
            ["Dataset", "Metric", "Seeds", "Test", "Baseline", "Target"],
            [build_scaffold_row(row, *directories, seed_count or row.seeds) for row in scaffolds],
        )
    except gnnspec.GnnspecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
