"""The `explain` command."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.core.filesystem import write_atomically
from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import SetOption, check_report_path, parse_assignments


def _parse_size(text: str) -> tuple[str, int]:
    name, _, count = text.partition("=")
    if not (match := re.fullmatch(r"[1-9][0-9,_]{0,19}", count.strip())):
        raise GnnspecError(
            f"--size {text}: expected a name and a positive count, as in cites=50000"
        )
    return name.strip(), int(re.sub("[,_]", "", match[0]))


def _is_explanation(content: bytes) -> bool:
    return b"<title>How values flow in " in content or b", explained</title>" in content


def explain(
    source: Annotated[
        Path,
        typer.Argument(metavar="SPEC|RUN|FILE.onnx", help="A spec, run directory or ONNX file."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .html page or an .svg diagram."),
    ] = None,
    assignments: SetOption = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="SET=ROWS", help="A set's size, for memory estimates."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that `explain` did not write.")
    ] = False,
) -> None:
    """Show a model's values, weights, costs and memory, and the optimisations applied to it."""
    from gnnspec.compiler.frontend.checker import check_file
    from gnnspec.inference.run_directory import ONNX, read_run
    from gnnspec.tools import explain

    if output and output.suffix not in (".html", ".svg"):
        raise GnnspecError(f"{output}: --output must have the extension .html or .svg")
    if output:
        check_report_path(output, [source], overwrite, _is_explanation)
    counts = dict(map(_parse_size, sizes or ()))
    is_exported = source.is_dir() or source.suffix.lower() == ".onnx"
    if not is_exported:
        program = check_file(source, parse_assignments(assignments))
        explanation = explain.explain_program(program, counts)
    elif assignments:
        raise GnnspecError("--set cannot modify an exported model")
    elif source.is_dir():
        read_run(source)
        explanation = explain.explain_export(source / ONNX, counts)
    else:
        explanation = explain.explain_export(source, counts)

    if output is None:
        sys.stdout.write(explain.render_text(explanation, with_sources=is_exported))
        return
    if output.suffix == ".html":
        text = explain.render_page(explanation)
    elif explanation.flow:
        text = explain.render_diagram(explanation.name, explanation.flow)
    else:
        raise GnnspecError(f"{source}: cannot render SVG: the embedded spec does not compile")
    with write_atomically(output) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    print(f"wrote {output}")
