"""Loads a run directory as a PyTorch module."""

from os import PathLike
from pathlib import Path

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.inference.run_directory import SPEC, WEIGHTS, read_run
from gnnspec.inference.weights import restore_tensors
from gnnspec.nn import build_module
from gnnspec.nn.module import Model


def load(run: str | PathLike[str], *, optimize: bool = True) -> Model:
    """Return the trained model on the CPU in evaluation mode. Reads only the `run` directory."""
    directory = Path(run)
    stored_run = read_run(directory, SPEC)
    encoding = stored_run.serving.encoding
    program = check_file(
        directory / SPEC / Path(stored_run.job.spec).name,
        overrides=stored_run.job.overrides,
        sizes=encoding.sizes if encoding else {},
        library=directory / SPEC,
    )
    model = build_module(program, optimize=optimize)
    # Format 1 has no per-node target offsets; zero-initialized offsets preserve its predictions.
    restore_tensors(directory / WEIGHTS, model.state_dict(), ("scaling_offsets",))
    model.trained = True
    model.extra = stored_run.serving.model_dump(mode="json")
    return model.eval()
