"""The `check` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.core.diagnostics import SpecError, render_diagnostics
from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import SetOption, format_error, parse_assignments


def check(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="The .gnn files.")],
    assignments: SetOption = None,
) -> None:
    """Check a spec's names, sets and shapes without loading data."""
    from gnnspec.compiler.frontend.checker import analyze_source
    from gnnspec.compiler.frontend.checker.untrained import find_untrained_weights
    from gnnspec.compiler.frontend.syntax.parser import read_source

    overrides, failed = parse_assignments(assignments), False
    for spec in specs:
        try:
            analysis = analyze_source(read_source(spec), overrides)
            if analysis.diagnostics:
                raise SpecError(analysis.diagnostics)
            if analysis.program and (warnings := find_untrained_weights(analysis.program)):
                print(f"{render_diagnostics(warnings)}\n", file=sys.stderr)
            print(f"{spec}: ok")
        except GnnspecError as error:
            print(f"{format_error(error)}\n", file=sys.stderr)
            failed = True
    raise typer.Exit(failed)
