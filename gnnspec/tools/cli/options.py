"""Options and output helpers shared by the commands."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.core.diagnostics import SpecError
from gnnspec.errors import GnnspecError

SpecArgument = Annotated[Path, typer.Argument(metavar="SPEC", help="A .gnn file.")]
DataOption = Annotated[
    Path, typer.Option("--data", metavar="PATH", help="A directory of tables, or a single file.")
]
RunsArgument = Annotated[
    list[Path],
    typer.Argument(metavar="RUN...", help="A run or .onnx file. Several form an ensemble."),
]
TaskOption = Annotated[
    Path | None, typer.Option("--task", metavar="FILE", help="A table of entity keys and times.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Override a const, a model parameter or a training setting with an expression.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="cpu|cuda|cuda:N", help="The default is cuda if a GPU is available."
    ),
]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Disable progress output.")]


def parse_assignments(assignments: Sequence[str] | None, option: str = "--set") -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or ():
        name, equals, value = (token.strip() for token in assignment.partition("="))
        if not (name and equals and value):
            raise GnnspecError(f"{option} expects NAME=VALUE, got `{assignment}`")
        if name in values:
            raise GnnspecError(f"{option} specifies `{name}` twice")
        values[name] = value
    return values


def check_report_path(
    output: Path, input_paths: Iterable[Path], overwrite: bool, is_report: Callable[[bytes], bool]
) -> None:
    """Raise if `output` is an input file or a run's file.

    Unless `overwrite` is set, also raise if `output` exists and is not a report.
    """
    from gnnspec.inference.run_directory import check_not_run_file

    check_not_run_file(output)
    if not output.is_file():
        return
    if any(path.exists() and output.samefile(path) for path in input_paths):
        raise GnnspecError(f"--output would overwrite the input file {output}")
    with suppress(ValueError):
        if overwrite or not (content := output.read_bytes()) or is_report(content):
            return
    raise GnnspecError(
        f"{output} exists, and is not an earlier report of this command\n"
        "help: pass another file to -o, or --overwrite to replace it"
    )


def format_error(error: GnnspecError) -> str:
    return str(error) if isinstance(error, SpecError) else f"error: {error}"


def print_note(note: str) -> None:
    print(f"note: {note}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> None:
    """Left-align the first `text_column_count` columns and right-align the rest."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if column < text_column_count else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
