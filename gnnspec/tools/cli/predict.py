"""The `predict` command."""

from pathlib import Path
from typing import Annotated

import typer

from gnnspec.tools.cli.options import DataOption, RunsArgument, TaskOption, print_note


def predict(
    runs: RunsArgument,
    data: DataOption,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .csv or .parquet file.")
    ],
    task: TaskOption = None,
    ids: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Predict only the rows in the `id` column of FILE."),
    ] = None,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Also write the last hidden layer.")
    ] = False,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="Link prediction: candidates per source node."),
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Link prediction: score the src, dst pairs in FILE, or complete "
            "its head, relation queries.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that `predict` did not write.")
    ] = False,
) -> None:
    """Write predictions, using the dataset's original ids and class names."""
    from gnnspec.data.prediction_files import check_output_paths, write_tables
    from gnnspec.inference.run_predictor import RunPredictor

    def check_output(data_files: list[Path]) -> None:
        input_paths.extend(data_files)
        check_output_paths([output], input_paths, overwrite)

    # Fail before the predictions are computed. `write_tables` also checks the sibling files.
    input_paths = [path for path in (task, ids, pairs) if path]
    predictor = RunPredictor(runs, embeddings=embeddings, on_note=print_note, on_read=check_output)
    tables = predictor.predict_tables(data, ids=ids, task=task, top=top, pairs=pairs)
    paths = write_tables(tables, output, input_paths, overwrite)
    for path, table in zip(paths, tables.values(), strict=True):
        print(f"wrote {table.num_rows:,} rows to {path}")
