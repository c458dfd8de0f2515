"""The CLI entry point. Commands import their dependencies lazily to reduce startup time."""

import gc
import os
import re
import sys

import typer

from gnnspec.errors import GnnspecError
from gnnspec.tools.cli import (
    attribute,
    check,
    compile,
    evaluate,
    explain,
    fmt,
    init,
    lsp,
    predict,
    serve,
    sweep,
    train,
    tune,
)
from gnnspec.tools.cli.options import format_error

_OUT_OF_MEMORY_PATTERN = "can't allocate memory|not enough memory|out of memory"

app = typer.Typer(
    name="gnnspec",
    help="A compiler for graph neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(init.init)
app.command()(check.check)
app.command()(compile.compile)
app.command()(train.train)
app.command()(predict.predict)
app.command()(evaluate.evaluate)
app.command()(serve.serve)
app.command()(attribute.attribute)
app.command()(sweep.sweep)
app.command()(tune.tune)
app.command()(explain.explain)
app.command()(fmt.fmt)
app.command()(lsp.lsp)


def run_cli(arguments: list[str] | None = None) -> None:
    """Always raises `SystemExit`. User errors are printed without a traceback."""
    try:
        app(arguments, prog_name="gnnspec")
    except GnnspecError as error:
        print(format_error(error), file=sys.stderr)
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        print(f"error: {path_prefix}{error.strerror or error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        # torch has no error class for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and not re.search(_OUT_OF_MEMORY_PATTERN, str(error)):
            raise
        print("error: out of memory\nhelp: use a smaller model or `batch`", file=sys.stderr)
    sys.exit(1)


def main() -> None:
    # Imports allocate millions of long-lived objects. Garbage collection, during import and again
    # at exit, would take 20% of a short command's run time.
    gc.set_threshold(200_000)
    # OpenMP threads spin for milliseconds at barriers, which makes small steps 20x slower when
    # another process occupies a core. GOMP_SPINCOUNT is read when torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1500")
    try:
        run_cli()
    finally:
        gc.freeze()
