"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from gnnspec.tools.cli.options import (
    DataOption,
    DeviceOption,
    QuietOption,
    SetOption,
    SpecArgument,
    TaskOption,
    parse_assignments,
    print_table,
)


def train(
    spec: SpecArgument,
    data: DataOption,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The run directory to write.")
    ],
    seed: Annotated[
        int, typer.Option(metavar="N", help="Seed for weights, dropout and random splits.")
    ] = 0,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, metavar="N", help="Train an ensemble of N runs on one split."
        ),
    ] = None,
    from_run: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Start from this run's weights.")
    ] = None,
    new_labels: Annotated[
        bool,
        typer.Option("--new-labels", help="The --from run has seen none of the held-out labels."),
    ] = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Write TensorBoard logs.")
    ] = None,
    assignments: SetOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume an interrupted run.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Overwrite an existing run directory.")
    ] = False,
    task: TaskOption = None,
    device: DeviceOption = None,
    quiet: QuietOption = False,
) -> None:
    """Train a model, and write its weights, ONNX file, metrics and report."""
    from gnnspec.data.task_files import attach_task
    from gnnspec.inference.run_directory import REPORT
    from gnnspec.training.ensemble import train_ensemble
    from gnnspec.training.progress import Progress
    from gnnspec.training.report.page import build_metric_rows
    from gnnspec.training.run import JobOptions, get_communicator, run_training_job

    options = JobOptions(
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        device=device,
        from_run=from_run,
        new_labels=new_labels,
        tensorboard=tensorboard,
    )
    overrides, progress = parse_assignments(assignments), Progress(quiet=quiet)
    source = attach_task(data, task)
    if seeds is not None:
        metrics = train_ensemble(spec, source, output, overrides, options, seeds, progress)
        if get_communicator(device).is_rank_zero:
            print_table(_build_ensemble_rows(metrics))
            print(f"mean ± standard deviation over the {seeds} runs in {output}")
        return
    run = run_training_job(spec, source, output, overrides, options, progress)
    if get_communicator(device).is_rank_zero:
        print_table(build_metric_rows(run))
        print(
            f"selected epoch {run.history.best} of {len(run.history.epochs)}; see {output / REPORT}"
        )


def _build_ensemble_rows(metrics: dict[str, dict[str, float]]) -> list[list[str]]:
    return [
        [f"{split} {name}", f"{mean:.4f} ± {scores[f'{name}_std']:.4f}"]
        for split, scores in metrics.items()
        for name, mean in scores.items()
        if f"{name}_std" in scores
    ]
