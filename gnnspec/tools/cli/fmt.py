"""The `fmt` command."""

import sys
from difflib import unified_diff
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.core.filesystem import write_atomically
from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import format_error


def fmt(
    specs: Annotated[
        list[Path],
        typer.Argument(metavar="SPEC...", help="The .gnn files or directories to format."),
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Print a diff instead of writing; exit 1 on changes.")
    ] = False,
) -> None:
    """Format specs in the canonical style."""
    from gnnspec.compiler.frontend.syntax.parser import read_source
    from gnnspec.tools.formatter import format_source

    failed = False
    for spec in (spec for path in specs for spec in _find_specs(path)):
        try:
            source = read_source(spec)
            text = format_source(source)
        except GnnspecError as error:
            print(f"{format_error(error)}\n", file=sys.stderr)
            failed = True
            continue
        if text == source.text:
            continue
        if check:
            diff_labels = str(spec), f"{spec}, formatted"
            print(
                "\n".join(unified_diff(source.lines, text.split("\n"), *diff_labels, lineterm=""))
            )
            failed = True
        else:
            with write_atomically(spec) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
            print(f"formatted {spec}")
    raise typer.Exit(failed)


def _find_specs(path: Path) -> list[Path]:
    """Expand a directory to its specs, excluding those in run directories, which are immutable."""
    if not path.is_dir():
        return [path]
    run_directories = {manifest.parent for manifest in path.rglob("run.json")}
    return sorted(spec for spec in path.rglob("*.gnn") if run_directories.isdisjoint(spec.parents))
