"""The `serve` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError, require_extra
from gnnspec.tools.cli.options import RunsArgument, TaskOption, print_note


def serve(
    runs: RunsArgument,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The graph that `ids` refer to.")
    ] = None,
    task: TaskOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to bind.")] = (
        "127.0.0.1"
    ),
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Also return the last hidden layer.")
    ] = False,
    on_demand: Annotated[
        bool,
        typer.Option("--on-demand", help="Compute ids when requested, instead of all at startup."),
    ] = False,
    workers: Annotated[
        int, typer.Option(min=1, help="The number of processes for molecules.")
    ] = min(os.cpu_count() or 1, 2),
    max_bytes: Annotated[int, typer.Option(min=1, help="The limit of a request body.")] = 1 << 23,
    max_rows: Annotated[int, typer.Option(min=1, help="The row limit of a request.")] = 100_000,
) -> None:
    """Serve predictions over HTTP."""
    for module in ("fastapi", "uvicorn"):
        require_extra(module, "serve", "`gnnspec serve`")
    if task and not data:
        raise GnnspecError("--task requires --data")
    from gnnspec.inference.run_predictor import RunPredictor
    from gnnspec.inference.serving.app import run_server
    from gnnspec.inference.serving.protocol import Limits
    from gnnspec.inference.serving.service import PredictionService

    # Inference calls are short, so idle intra-op threads would busy-wait on the request cores.
    predictor = RunPredictor(
        runs, data, task=task, embeddings=embeddings, threads=1, on_note=print_note
    )
    service = PredictionService(predictor, Limits(max_bytes, max_rows), workers, on_demand)
    run_server(service, host, port)
