"""The `tune` command."""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from gnnspec.tools.cli.options import (
    DataOption,
    DeviceOption,
    QuietOption,
    SpecArgument,
    TaskOption,
    print_table,
)


def tune(
    spec: SpecArgument,
    data: DataOption,
    minutes: Annotated[float, typer.Option(metavar="N", help="The wall-clock time budget.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="SPEC", help="The tuned spec to write.")
    ],
    seed: Annotated[
        int, typer.Option(metavar="N", help="Seed for the search and for random splits.")
    ] = 0,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop at this total trial count.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Overwrite an unrelated output file.")
    ] = False,
    task: TaskOption = None,
    device: DeviceOption = None,
    quiet: QuietOption = False,
) -> None:
    """Search the spec's `tune(...)` ranges by validation score, and write the best spec."""
    from gnnspec.data.task_files import attach_task
    from gnnspec.training.progress import Progress
    from gnnspec.training.tuning import tune_spec

    result = tune_spec(
        spec,
        attach_task(data, task),
        output,
        minutes,
        Progress(quiet=quiet),
        seed=seed,
        max_trials=trials,
        overwrite=overwrite,
        device=device,
    )
    study, best = result.study, result.best
    rows = [[name, str(x), str(best.parameters[name])] for name, x in result.defaults.items()]
    default = next(
        (
            ranked_trial
            for ranked_trial in study.rank_trials()
            if ranked_trial.parameters == result.defaults
        ),
        None,
    )
    scores = [f"{fmean(trial.scores):.4f}" if trial else "-" for trial in (default, best)]
    print_table([["", "default", "best"], *rows, [f"val {study.metric}", *scores]])
    states = Counter(trial.state for trial in study.trials)
    print(f"trials: {', '.join(f'{n} {state}' for state, n in states.items())}; wrote {output}")
