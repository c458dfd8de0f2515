"""The `init` command."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError


def init(
    data: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A directory of tables, a database, or a single file."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="SPEC", help="The .gnn file to write.")
    ],
    predict: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="A column, edge set or time series to predict. Repeatable. "
            "COLUMN:class, COLUMN:bool or COLUMN:float states a column's type.",
        ),
    ] = None,
    task: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of entity keys, times and labels.")
    ] = None,
    entity: Annotated[
        str | None,
        typer.Option(metavar="TABLE", help="The table that `--predict 'future(...)'` is about."),
    ] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(
            "--at", metavar="SET=COLUMN", help="A set's event-time column, or `none`. Repeatable."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SET.COLUMN",
            help="A column or set to use even if it determines a target. Repeatable.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Overwrite an existing output file.")
    ] = False,
) -> None:
    """Infer the schema of a dataset and generate a spec with a baseline model."""
    from gnnspec.compiler.frontend.checker import check_file
    from gnnspec.core.filesystem import write_atomically
    from gnnspec.data import read_dataset
    from gnnspec.data.readers import open_source
    from gnnspec.data.task_files import attach_task
    from gnnspec.tools.scaffold import generate_spec
    from gnnspec.training.setup import load_training_data

    if output.exists() and output.suffix != ".gnn":
        raise GnnspecError(f"{output} exists and is not a spec\nhelp: pass a new .gnn path to -o")
    if invalid := [argument for argument in at or () if "=" not in argument]:
        raise GnnspecError(f"--at expects SET=COLUMN or SET=none, not `{invalid[0]}`")
    time_columns = dict(argument.partition("=")[::2] for argument in at or ())
    source = attach_task(open_source(data), task)
    scaffold = generate_spec(source, predict or (), time_columns, entity, keep or ())
    if output.exists() and not overwrite and output.read_bytes() != scaffold.text.encode():
        raise GnnspecError(f"{output} already exists\nhelp: pass --overwrite to replace it")
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(scaffold.text.encode())
        # Validate the data now, so that errors are reported before training.
        program = check_file(temporary_path)
        # Skip RDKit descriptors: they need no validation and dominate the loading time.
        inputs = program.interface.inputs if source.smiles is None else ()
        interface = replace(program.interface, inputs=inputs)
        if program.targets:
            dataset = load_training_data(replace(program, interface=interface), source)
        else:
            dataset = read_dataset(source, program.schema, interface)
    for note in (*dataset.notes, *scaffold.notes):
        print(note)
    spec_argument, data_argument = shlex.quote(str(output)), shlex.quote(str(data))
    data_argument += f" --task {shlex.quote(str(task))}" if task else ""
    if scaffold.diagram:
        diagram_path = output.with_name(f"{output.name}.svg")
        with write_atomically(diagram_path) as temporary_path:
            temporary_path.write_text(scaffold.diagram, encoding="utf-8")
        print(f"wrote {diagram_path}, a diagram of the schema")
    if scaffold.is_trainable:
        print(
            f"wrote {output}; next:\n  gnnspec train {spec_argument} --data {data_argument} -o run"
        )
    else:
        print(
            f"wrote {output}, which embeds the nodes; pass --predict to train a model, or run:\n"
            f"  gnnspec compile {spec_argument} -o model.onnx\n"
            f"  gnnspec predict model.onnx --data {data_argument} -o embeddings.csv"
        )
