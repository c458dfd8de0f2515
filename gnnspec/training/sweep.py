"""Grid search over settings and seeds, ranked by validation metrics only."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.settings import get_causal_setting
from gnnspec.data import Dataset
from gnnspec.errors import GnnspecError
from gnnspec.inference.records import Scores
from gnnspec.training.metrics import compute_minimization_score
from gnnspec.training.progress import Progress
from gnnspec.training.setup import (
    TrainingSetup,
    build_training_setup,
    check_trainable,
    load_training_data,
)

_MAX_COMBINATIONS = 10_000


@dataclass(frozen=True)
class Trial:
    """One combination of settings."""

    values: Mapping[str, str]
    metrics: Sequence[Mapping[str, Scores]]
    """Metrics per seed, in the `metrics.json` format. Empty if training diverged."""

    def summarize_metric(self, split: str, metric: str) -> tuple[float, float] | None:
        """Return the mean and sample standard deviation of `metric` on `split` over the seeds."""
        values = [scores[split][metric] for scores in self.metrics if metric in scores[split]]
        return (fmean(values), stdev(values) if len(values) > 1 else 0.0) if values else None


@dataclass(frozen=True)
class SweepResult:
    metric: str
    trials: Sequence[Trial]
    """Best first, by the mean of `metric` on validation."""


class DatasetCache:
    """Reloads the data only if a program's data requirements differ from the previous program's."""

    def __init__(self, data: object) -> None:
        self._data = data
        self._entry: tuple[object, Dataset] | None = None

    def load_dataset(self, program: Program) -> Dataset:
        settings = program.settings
        inputs = [
            replace(input_spec, reads_degree=False) for input_spec in program.interface.inputs
        ]
        key = program.schema, inputs, settings.split, get_causal_setting(settings)
        if self._entry is None or self._entry[0] != key:
            self._entry = key, load_training_data(program, self._data)
        return self._entry[1]


def run_sweep(
    spec: Path,
    data: object,
    sweep_values: Mapping[str, Sequence[str]],
    fixed_overrides: Mapping[str, str],
    seeds: Sequence[int],
    progress: Progress,
    device: str | None = None,
) -> SweepResult:
    if conflicts := sweep_values.keys() & fixed_overrides.keys():
        raise GnnspecError(f"`{min(conflicts)}` is both varied and set")
    combination_count = math.prod(map(len, sweep_values.values()))
    if combination_count > _MAX_COMBINATIONS:
        raise GnnspecError(
            f"a sweep may have at most {_MAX_COMBINATIONS:,} combinations"
            f", got {combination_count:,}"
        )
    combinations = [
        dict(zip(sweep_values, values, strict=True)) for values in product(*sweep_values.values())
    ]
    programs = [check_trainable(spec, {**fixed_overrides, **values}) for values in combinations]

    trials, metric = [], ""
    datasets = DatasetCache(data)
    for trial_number, (values, program) in enumerate(zip(combinations, programs, strict=True), 1):
        status_prefix = f"setting {trial_number}/{len(programs)}"
        try:
            results = [
                _run_trial(
                    build_training_setup(program, datasets.load_dataset(program), seed),
                    device,
                    status_prefix,
                    progress,
                )
                for seed in seeds
            ]
        except SpecError as error:
            if error.diagnostics[0].code != "not-finite" or len(programs) == 1:
                raise
            progress.print_note(f"{status_prefix}: {error.diagnostics[0].message}")
            results = []
        trials.append(Trial(values, [metrics for _, metrics in results]))
        metric = metric or (results[0][0] if results else "")
    if not metric:
        raise GnnspecError("training diverged for every combination of settings")

    def get_sort_key(trial: Trial) -> float:
        summary = trial.summarize_metric("val", metric)
        return compute_minimization_score(metric, summary[0]) if summary else math.inf

    return SweepResult(metric, sorted(trials, key=get_sort_key))


def _run_trial(
    setup: TrainingSetup, device: str | None, status_prefix: str, progress: Progress
) -> tuple[str, dict[str, Scores]]:
    """Train one model, and return the name of the ranking metric and all metrics."""
    # Deferred import: spec errors are reported without the cost of importing torch.
    from gnnspec.training.trainer import open_trainer

    for note in setup.notes:
        progress.print_note(note)
    with open_trainer(setup, device=device) as trainer, progress:
        progress.print_unique_note(trainer.description)
        status_prefix = f"{status_prefix}  seed {setup.seed}"
        trainer.fit(
            on_epoch_end=lambda: progress.report_status(
                f"{status_prefix}  epoch {len(trainer.epochs)}"
            )
        )
        metrics = trainer.compute_metrics()
    if not metrics["val"]:
        raise GnnspecError("a sweep ranks by validation metrics, but the validation split is empty")
    return trainer.ranking_metric, metrics
