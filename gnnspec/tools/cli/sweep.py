"""The `sweep` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.core.diagnostics import Source
from gnnspec.errors import GnnspecError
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


def sweep(
    spec: SpecArgument,
    data: DataOption,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B,...", help="Values for one axis of the search grid."),
    ] = None,
    seeds: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Train each configuration with seeds 0 to N - 1."),
    ] = 3,
    assignments: SetOption = None,
    task: TaskOption = None,
    device: DeviceOption = None,
    quiet: QuietOption = False,
) -> None:
    """Run a grid search over several seeds and rank the results by validation score."""
    from gnnspec.data.task_files import attach_task
    from gnnspec.training import sweep as sweeps
    from gnnspec.training.progress import Progress

    grid = {name: _split_values(text) for name, text in parse_assignments(vary, "--vary").items()}
    overrides = parse_assignments(assignments)
    result = sweeps.run_sweep(
        spec, attach_task(data, task), grid, overrides, range(seeds), Progress(quiet=quiet), device
    )
    rows = [[*grid, f"val {result.metric}", f"test {result.metric}"]]
    for trial in result.trials:
        summaries = (trial.summarize_metric(split, result.metric) for split in ("val", "test"))
        scores = ("{:.4f} ± {:.4f}".format(*summary) if summary else "-" for summary in summaries)
        rows.append([*trial.values.values(), *scores])
    print_table(rows, text_column_count=len(grid))
    if grid:
        best = (shlex.quote(f"{name}={value}") for name, value in result.trials[0].values.items())
        print("best by validation:", *(f"--set {assignment}" for assignment in best))


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas outside brackets and string literals."""
    from gnnspec.compiler.frontend.syntax import tree
    from gnnspec.compiler.frontend.syntax.parser import parse_expression

    expression = parse_expression(Source(Path("--vary"), f"[{text}]"))
    if not isinstance(expression, tree.List) or not expression.items:
        raise GnnspecError(f"--vary expects comma-separated values, got `{text}`")
    return [item.span.text for item in expression.items]
