"""Trains an ensemble: one run per seed, all on the same split."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from gnnspec.inference import run_directory
from gnnspec.inference.records import Run, RunError, Scores
from gnnspec.training.progress import Progress
from gnnspec.training.run import JobOptions, get_communicator, run_training_job


def train_ensemble(
    spec: Path,
    data: object,
    output: Path,
    overrides: Mapping[str, str],
    options: JobOptions,
    member_count: int,
    progress: Progress,
) -> dict[str, Scores]:
    """Train seeds `options.seed` onwards. Return each metric's mean and standard deviation."""
    seeds = range(options.seed, options.seed + member_count)
    directories = [run_directory.get_member_directory(output, seed) for seed in seeds]
    _check_output_directory(output, directories)
    is_rank_zero = get_communicator(options.device).is_rank_zero
    runs: list[Run] = []
    for seed, directory in zip(seeds, directories, strict=True):
        if is_rank_zero:
            progress.print_unique_note(f"member {len(runs) + 1} of {member_count}: seed {seed}")
        # With different splits, each member would train on the test rows of the others.
        member_options = replace(
            options,
            seed=seed,
            split_seed=options.seed,
            tensorboard=options.tensorboard and options.tensorboard / directory.name,
        )
        runs.append(run_training_job(spec, data, directory, overrides, member_options, progress))
        # An empty member directory makes `predict` reject an interrupted ensemble.
        for pending_directory in directories if is_rank_zero else ():
            pending_directory.mkdir(exist_ok=True)
    metrics = _summarize_metrics(runs)
    if is_rank_zero:
        text = json.dumps(metrics, indent=2) + "\n"
        run_directory.write_text(output / run_directory.METRICS, text)
    return metrics


def _check_output_directory(output: Path, directories: Sequence[Path]) -> None:
    existing = [path for path in run_directory.list_member_runs(output) if path != output]
    conflicts = [path for path in existing if path not in directories]
    if not existing:
        names = run_directory.MANIFEST, run_directory.METRICS
        conflicts += (output / name for name in names if (output / name).exists())
    if conflicts:
        raise RunError(
            f"{conflicts[0]} does not belong to an ensemble of these seeds\n"
            "help: pass another directory to -o, or delete it"
        )


def _summarize_metrics(runs: Sequence[Run]) -> dict[str, Scores]:
    summary: dict[str, Scores] = {split: {} for split in runs[0].metrics}
    for split, scores in runs[0].metrics.items():
        for name in scores:
            values = [run.metrics[split][name] for run in runs if name in run.metrics[split]]
            deviation = stdev(values) if len(values) > 1 else 0.0
            summary[split] |= {name: fmean(values), f"{name}_std": deviation}
    return summary
