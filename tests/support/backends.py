"""Helpers that run one spec with the same weights on every backend."""

import contextlib
import io
import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gnnspec
from gnnspec.kernels import force_kernels
from gnnspec.nn import build_module
from gnnspec.runtime import Predictor

TORCH_BACKENDS = ("literal", "library", "kernels", "triton")
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ONNX_BACKENDS = ("onnx-cpu", "onnx-padded", "onnx-tiles", "onnx-gpu")
BACKENDS = TORCH_BACKENDS + ONNX_BACKENDS


def compile_text(directory: Path, text: str, **options):
    path = directory / "model.gnn"
    path.write_text(text, encoding="utf-8")
    return gnnspec.compile(path, **options)


def build_reference_model(model):
    reference_model = build_module(model.program, optimize=False).train(model.training)
    reference_model.load_state_dict(model.state_dict())
    reference_model.extra = model.extra
    return reference_model


@contextlib.contextmanager
def use_triton():
    with mock.patch.dict(os.environ, GNNSPEC_KERNELS="triton"), force_kernels(True):
        yield


def run_on_triton(module, feed):
    """Runs on `TRITON_DEVICE`. Outputs return to the CPU, and gradients to the module's weights."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    with use_triton():
        moved = {name: x.to(TRITON_DEVICE) for name, x in tensors.items()}
        outputs = torch.func.functional_call(module, moved, (feed,))
    return {name: x.cpu() for name, x in outputs.items()}


def make_torch_runner(model, backend):
    """Return the module that receives the gradients, and a function that runs it on `backend`."""
    module = build_reference_model(model) if backend == "literal" else model

    def run_model(feed):
        if backend == "triton":
            return run_on_triton(module, feed)
        with force_kernels(backend == "kernels"):
            return module(feed)

    return module, run_model


def export_model_quietly(model, path, target="cpu", strategy=None):
    """Export with stderr suppressed. `strategy` forces "padded" or "tiles" even on small graphs."""
    from gnnspec.compiler.backends.onnx import model as onnx_model

    thresholds = onnx_model.DENSE_MAX_ROWS, onnx_model.PADDED_MAX_ELEMENTS
    forced_thresholds = {"padded": (-1, thresholds[1]), "tiles": (-1, -(10**9))}
    onnx_model.DENSE_MAX_ROWS, onnx_model.PADDED_MAX_ELEMENTS = forced_thresholds.get(
        strategy, thresholds
    )
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            gnnspec.export(model, path, target)
    finally:
        onnx_model.DENSE_MAX_ROWS, onnx_model.PADDED_MAX_ELEMENTS = thresholds
    return path


def make_runner(model, backend, directory: Path):
    """Return a function that maps a feed to a dict of NumPy outputs, in evaluation mode."""
    model.eval()
    if backend in TORCH_BACKENDS:
        run_model = torch.no_grad()(make_torch_runner(model, backend)[1])
        return lambda feed: {name: x.numpy() for name, x in run_model(feed).items()}
    target = "gpu" if backend == "onnx-gpu" else "cpu"
    path = export_model_quietly(
        model, directory / f"{backend}.onnx", target, backend.removeprefix("onnx-")
    )
    predictor = Predictor(path, ["CPUExecutionProvider"], threads=2)
    return lambda feed: predictor({name: np.asarray(x) for name, x in feed.items()})
