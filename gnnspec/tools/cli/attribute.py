"""The `attribute` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import DataOption, TaskOption, check_report_path, print_note


def attribute(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")],
    data: DataOption,
    key: Annotated[
        str, typer.Option("--id", metavar="ID", help="A node or graph id, or SRC,DST for a link.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .json or .html file to write.")
    ],
    task: TaskOption = None,
    target: Annotated[
        str | None, typer.Option(metavar="OUTPUT", help="The default is the first target's output.")
    ] = None,
    component: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A class or column. The default is the predicted class."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that `attribute` did not write.")
    ] = False,
) -> None:
    """Attribute one prediction to features, nodes and edges, by integrated gradients."""
    if (suffix := output.suffix.lower()) not in (".json", ".html"):
        raise GnnspecError(f"{output}: the output file extension must be .json or .html")
    from gnnspec.data.task_files import attach_task
    from gnnspec.inference.attribution.page import render_attribution_page
    from gnnspec.inference.attribution.scores import attribute_prediction
    from gnnspec.inference.run_directory import write_text

    attribution = attribute_prediction(run, attach_task(data, task), key, target, component)
    input_paths = [data, task or data, *map(Path, attribution.files)]
    check_report_path(output, input_paths, overwrite, _is_report)
    for note in attribution.notes:
        print_note(note)
    if suffix == ".json":
        write_text(output, json.dumps(attribution.to_json(), indent=1, ensure_ascii=False) + "\n")
    else:
        write_text(output, render_attribution_page(attribution))
    print(f"wrote {output}")


def _is_report(content: bytes) -> bool:
    if b"<title>Attribution for " in content:
        return True
    stored = json.loads(content)
    return isinstance(stored, dict) and stored.keys() >= {"features", "prediction"}
