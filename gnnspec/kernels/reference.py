"""Evaluates region IR with eager PyTorch ops, where the emitted function is not available."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnspec.compiler.backends.pytorch.functions import emit_reference_function
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels.dropout import compute_mask


def build_reference(region: RegionIR) -> Callable[..., tuple[Tensor, ...]]:
    ops = SimpleNamespace(maximum=maximum, minimum=minimum, apply_dropout=apply_dropout)
    namespace: dict[str, Any] = {"torch": torch, "F": F, "ops": ops}
    exec(emit_reference_function(region, "evaluate_region"), namespace)
    function: Callable[..., tuple[Tensor, ...]] = namespace["evaluate_region"]
    return function


def maximum(a: Any, b: Any) -> Tensor:
    if type(b) is float and type(a) is Tensor and not a.requires_grad:
        return a.clamp_min(b)  # `clamp_min` is faster, but has a different gradient at `a == b`.
    return torch.maximum(*_promote_scalars(a, b))


def minimum(a: Any, b: Any) -> Tensor:
    return torch.minimum(*_promote_scalars(a, b))


def _promote_scalars(a: Any, b: Any) -> tuple[Any, Any]:
    if isinstance(a, int | float):
        return b.new_full((), a), b
    return a, a.new_full((), b) if isinstance(b, int | float) else b


def apply_dropout(x: Tensor, keys: Tensor | None, rate: float) -> Tensor:
    if keys is None:
        return x
    width = x.numel() // max(keys.shape[0], 1)
    return x * compute_mask(keys, width, rate, x.dtype).view(x.shape)
