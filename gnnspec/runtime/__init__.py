"""Serving with only numpy and onnxruntime."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gnnspec.runtime.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    # Lazy import: the checker uses this package's dataclasses without loading onnxruntime.
    if name != "Predictor":
        raise AttributeError(f"module 'gnnspec.runtime' has no attribute {name!r}")
    from gnnspec.runtime.predictor import Predictor

    return Predictor
