"""The `compile` command."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError
from gnnspec.tools.cli.options import SetOption, parse_assignments


class TargetDevice(StrEnum):
    CPU = "cpu"
    GPU = "gpu"


def compile(
    source: Annotated[
        Path, typer.Argument(metavar="SPEC|RUN", help="A .gnn file or run directory.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .py or .onnx file. Default: print the PyTorch source to stdout.",
        ),
    ] = None,
    target: Annotated[
        TargetDevice, typer.Option(help="The device to optimise the ONNX file for.")
    ] = TargetDevice.CPU,
    assignments: SetOption = None,
) -> None:
    """Compile a model to PyTorch source or ONNX."""
    from gnnspec.api import export
    from gnnspec.compiler.frontend.checker import check_file

    overrides = parse_assignments(assignments)
    if target != TargetDevice.CPU and (output is None or output.suffix != ".onnx"):
        raise GnnspecError("--target has no effect on PyTorch source; it requires `-o FILE.onnx`")
    if source.is_dir():
        if overrides:
            raise GnnspecError("--set cannot change a trained run; pass it to `gnnspec train`")
        from gnnspec.inference.load import load

        model = load(source)
    else:
        program = check_file(source, overrides=overrides)
        import torch

        from gnnspec.nn import build_module

        torch.manual_seed(0)
        model = build_module(program)
    if output is None:
        from gnnspec.compiler.backends.pytorch.source import emit_source

        sys.stdout.write(emit_source(model.program, optimize=True))
    else:
        export(model, output, target.value)
        print(f"wrote {output}")
