"""Selects the specialization of a region for a call's device, dtypes and precision."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels import policy
from gnnspec.kernels.cpu.specialization import CpuSpecialization
from gnnspec.kernels.specialization import Outputs, Specialization

_CPU_DTYPES = (torch.float32, torch.bool)
_TRITON_DTYPES = (*_CPU_DTYPES, torch.bfloat16, torch.float16)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Dtypes = tuple[torch.dtype | None, ...]
"""The dtype of each of a region's tensor arguments. None is a dropout key in evaluation mode."""


class KernelOptions(NamedTuple):
    uses_triton: bool
    autocast_dtype: torch.dtype | None
    matmul_precision: str

    def format(self) -> str:
        autocast = str(self.autocast_dtype).removeprefix("torch.")
        return f"{'triton' if self.uses_triton else 'cpu'} {autocast} {self.matmul_precision}"

    @classmethod
    def parse(cls, text: str) -> Self:
        backend, autocast, precision = text.split()
        dtype = None if autocast == "None" else getattr(torch, autocast)
        return cls(backend == "triton", dtype, precision)


_CPU = torch.device("cpu")
_CPU_OPTIONS = KernelOptions(False, None, "highest")


def get_kernel_options(device: torch.device) -> KernelOptions | None:
    """The options that the current context sets, or None if it disables kernels."""
    requested_mode = os.environ.get("GNNSPEC_KERNELS")
    if requested_mode == "off" or policy.get_forced_mode() is False:
        return None
    if requested_mode is None and device == _CPU and not torch._C._is_any_autocast_enabled():
        return _CPU_OPTIONS  # The common case, without building the device type's name.
    device_type = device.type
    is_autocast = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    autocast_dtype = torch.get_autocast_dtype(device_type) if is_autocast else None
    if device_type == "cuda" or requested_mode == "triton":
        return KernelOptions(True, autocast_dtype, torch.get_float32_matmul_precision())
    return _CPU_OPTIONS._replace(autocast_dtype=autocast_dtype) if is_autocast else _CPU_OPTIONS


class KernelSelector:
    def __init__(self, region: RegionIR, run_reference: Callable[..., Outputs]) -> None:
        self.region, self._run_reference = region, run_reference
        tensors = ((x, k) for x, k in region.arguments.items() if x.is_tensor)
        # For each tensor argument: its position, its first feature axis and its feature shape.
        self._signature = sorted({(k, int(bool(x.domain)), x.shape) for x, k in tensors})
        self._specializations: dict[object, Specialization | str] = {}
        self._previous_call: tuple[object, Specialization | str] = None, ""

    def find_specialization(
        self, arguments: Sequence[Any], device: torch.device, options: KernelOptions
    ) -> Specialization | str:
        """The kernels for these arguments, or the reason that there are none."""
        dtypes: list[torch.dtype | None] = []
        for position, first_axis, shape in self._signature:
            if (x := arguments[position]) is None:
                dtypes.append(None)
            elif type(x) not in _PLAIN_TYPES:
                return f"argument {position} is a {type(x).__name__}"
            elif (x.shape[1:] if first_axis else x.shape) != shape:
                return f"argument {position} has shape {list(x.shape)}, not rows of {list(shape)}"
            else:
                dtypes.append(x.dtype)
        # Comparing with the previous key is faster than hashing.
        key, (previous_key, result) = (dtypes, device, options), self._previous_call
        if key != previous_key:
            result = self.get_specialization(tuple(dtypes), device, options)
            self._previous_call = key, result
        return result

    def get_specialization(
        self, dtypes: Dtypes, device: torch.device, options: KernelOptions
    ) -> Specialization | str:
        key = dtypes, device, options
        if (result := self._specializations.get(key)) is None:
            result = self._specializations[key] = self._build_specialization(
                dtypes, device, options
            )
        return result

    def _build_specialization(
        self, dtypes: Dtypes, device: torch.device, options: KernelOptions
    ) -> Specialization | str:
        if device.type not in ("cpu", "cuda"):
            return f"there is no kernel backend for {device}"
        if options.autocast_dtype and not options.uses_triton:
            return "CPU kernels do not support autocast"
        arguments: list[Any] = [torch.int64] * (max(self.region.arguments.values()) + 1)
        argument_dtypes = []
        for (position, _, _), dtype in zip(self._signature, dtypes, strict=True):
            arguments[position] = dtype
            if dtype is None:
                continue
            if dtype not in (_TRITON_DTYPES if options.uses_triton else _CPU_DTYPES):
                return f"argument {position} has dtype {dtype}"
            argument_dtypes.append((position, dtype))
        region = self.region.remove_dropout() if None in dtypes else self.region
        if not options.uses_triton:
            return CpuSpecialization(region, self._run_reference)
        from gnnspec.kernels.triton import specialize_region

        return specialize_region(
            region, self._run_reference, arguments, device, tuple(argument_dtypes), *options[1:]
        )
