"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import (
    DataOption,
    RunsArgument,
    TaskOption,
    check_report_path,
    print_note,
    print_table,
)


def evaluate(
    runs: RunsArgument,
    data: DataOption,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .json file.")
    ] = None,
    task: TaskOption = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="train|val|test|all",
            help="The rows to score. The default is test if the data has a split, otherwise all.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that `evaluate` did not write.")
    ] = False,
) -> None:
    """Score a trained model on labelled data."""
    from gnnspec.inference.run_directory import write_text
    from gnnspec.inference.run_predictor import RunPredictor

    def check_output(input_paths: list[Path]) -> None:
        if output:
            check_report_path(output, input_paths, overwrite, _is_report)

    if output and output.suffix.lower() != ".json":
        raise GnnspecError(f"{output}: --output must have the extension .json")
    predictor = RunPredictor(runs, on_note=print_note, on_read=check_output)
    report = predictor.evaluate(data, task=task, split=split)
    print_table(
        [
            (name, f"{value:.4f}" if isinstance(value, float) else f"{value:,}")
            for name, value in report.items()
            if not isinstance(value, dict)
        ]
    )
    if output:
        write_text(output, json.dumps(report, indent=2) + "\n")
        print(f"wrote {output}")


def _is_report(content: bytes) -> bool:
    stored = json.loads(content)
    return isinstance(stored, dict) and any(name.endswith("row_count") for name in stored)
