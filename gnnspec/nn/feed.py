"""Converts the values of a feed to validated tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnspec.kernels.library import assert_all
from gnnspec.nn.sets import InputGraph
from gnnspec.runtime import checks
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input

STRUCTURE_ROLES = ("index", "batch", "count")
_INTEGER_DTYPES = {"int64": torch.int64, "bool": torch.bool}


@dataclass(frozen=True)
class TrustedFeed:
    """Inputs that the caller has validated and converted, such as a sampled subgraph."""

    inputs: Mapping[str, Any]
    input_graph: InputGraph


def convert_to_tensor(input_spec: Input, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    array = checks.convert_to_array(input_spec, value)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def convert_input(input_spec: Input, value: Any, anchor: Tensor) -> Tensor:
    """Convert `value` to the input's shape, and to the device and float dtype of `anchor`."""
    x = convert_to_tensor(input_spec, value)
    dtype = _INTEGER_DTYPES.get(input_spec.dtype, anchor.dtype)
    if x.dtype != dtype:
        kind = "f" if x.is_floating_point() else "c" if x.is_complex() else "i"
        checks.check_dtype_kind(
            input_spec, "b" if x.dtype == torch.bool else kind, x.dtype, x.numel() == 0
        )
    if input_spec.role != "count" and (x.dtype != dtype or x.device != anchor.device):
        x = x.to(anchor.device, dtype)
    result: Tensor = checks.normalize_shape(input_spec, x)
    return result


def forward_fill_nans(series: Tensor, trailing_only: bool) -> Tensor:
    """Replace each NaN of `[rows, steps, ...]` with the last observed value before it, if any."""
    is_missing = series.isnan()
    if (
        not torch.compiler.is_compiling()
        and _can_read_values(series, False)
        and not is_missing.any()
    ):
        return series
    steps = torch.arange(series.shape[1], device=series.device).view(-1, *[1] * (series.dim() - 2))
    latest = torch.where(is_missing, 0, steps).cummax(1).values
    return series.gather(
        1, latest.where(latest == latest[:, -1:], steps) if trailing_only else latest
    )


def is_redundant_residual(input_spec: Input, feed: Mapping[str, Any], anchor: Tensor) -> bool:
    """Whether the input is a float32 rounding error that a float64 model does not have."""
    if anchor.dtype != torch.float64 or not input_spec.name.endswith(RESIDUAL_SUFFIX):
        return False
    base = feed.get(input_spec.name.removesuffix(RESIDUAL_SUFFIX))
    return base is not None and convert_to_tensor(input_spec, base).dtype != torch.float32


def check_class_range(input_spec: Input, x: Tensor, may_synchronize: bool) -> Tensor:
    """Return `x`. When traced, the result depends on the range check, so lookups run after it."""
    if not torch.compiler.is_compiling() and _can_read_values(x, may_synchronize):
        checks.check_values(input_spec, x.cpu().numpy())
        return x
    assert input_spec.classes
    message = f"`{input_spec.name}` must be {checks.describe_input(input_spec)}"
    is_valid = assert_all((x >= 0) & (x < input_spec.classes), message)
    return x * is_valid if torch.compiler.is_compiling() else x


def _can_read_values(x: Tensor, may_synchronize: bool) -> bool:
    is_available = x.is_cpu or (may_synchronize and not x.is_meta)
    return is_available and not torch._C._are_functorch_transforms_active()
