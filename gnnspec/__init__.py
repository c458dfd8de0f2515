"""A compiler for graph neural networks: compiles a spec to a PyTorch module and an ONNX file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gnnspec.api import compile, export
    from gnnspec.core.diagnostics import SpecError
    from gnnspec.errors import ExportError, GnnspecError, InputError
    from gnnspec.inference.load import load
    from gnnspec.inference.pyg_weights import load_pyg_weights
    from gnnspec.inference.run_predictor import RunPredictor, evaluate, predict
    from gnnspec.training import train

__all__ = [
    "ExportError",
    "GnnspecError",
    "InputError",
    "RunPredictor",
    "SpecError",
    "compile",
    "evaluate",
    "export",
    "load",
    "load_pyg_weights",
    "predict",
    "train",
]

# Imported lazily, so that `gnnspec.runtime` and `gnnspec check` never import torch.
_LAZY_EXPORTS = {
    "compile": "api",
    "export": "api",
    "SpecError": "core.diagnostics",
    "ExportError": "errors",
    "GnnspecError": "errors",
    "InputError": "errors",
    "load": "inference.load",
    "load_pyg_weights": "inference.pyg_weights",
    "RunPredictor": "inference.run_predictor",
    "evaluate": "inference.run_predictor",
    "predict": "inference.run_predictor",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'gnnspec' has no attribute {name!r}")
    return getattr(import_module(f"gnnspec.{_LAZY_EXPORTS[name]}"), name)
