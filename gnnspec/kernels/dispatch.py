"""`@fused`: dispatches each call of a region's function to its kernels, or runs it eagerly."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, update_wrapper
from typing import Any

import torch

from gnnspec.compiler.backends.pytorch.functions import compute_function_checksum
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels import policy
from gnnspec.kernels.index import is_transform_active
from gnnspec.kernels.library import trace_region
from gnnspec.kernels.selection import KernelSelector, get_kernel_options
from gnnspec.kernels.specialization import Outputs, Specialization


class fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.function = function
        self.ir_text = ""
        """Empty if the function was edited, or its source is unavailable."""

    def attach_ir(self, checksum: str, ir_text: str) -> None:
        """`ir_text` describes the function if its source matches `checksum`."""
        with suppress(OSError):
            if compute_function_checksum(inspect.getsource(self.function)) == checksum:
                self.ir_text = ir_text

    def __call__(self, *arguments: Any) -> Any:
        outputs = None
        if torch.compiler.is_compiling():
            if self.ir_text and not torch._C._are_functorch_transforms_active():
                outputs = trace_region(self.ir_text, arguments)
        elif specialization := self.select_specialization(arguments):
            outputs = specialization(arguments)
        if outputs is None:
            return self.function(*arguments)
        return outputs if len(outputs) > 1 else outputs[0]

    def run_reference(self, *arguments: Any) -> Outputs:
        result = self.function(*arguments)
        return result if isinstance(result, tuple) else (result,)

    @cached_property
    def region(self) -> RegionIR | None:
        return RegionIR.deserialize(self.ir_text) if self.ir_text else None

    @cached_property
    def _selector(self) -> KernelSelector | None:
        return KernelSelector(self.region, self.run_reference) if self.region else None

    def select_specialization(self, arguments: Sequence[Any]) -> Specialization | None:
        """The kernels for this call, or None to run it eagerly."""
        for argument in arguments:  # A generator expression would add about a microsecond per call.
            if argument is not None:
                break
        device = argument.device
        if (options := get_kernel_options(device)) is None:
            return None
        result: Specialization | str
        if self._selector is None:
            result = "its source differs from its region IR"
        elif is_transform_active():
            result = "tensors under a function transform have no addressable memory"
        else:
            result = self._selector.find_specialization(arguments, device, options)
        if isinstance(result, str):
            if policy.get_forced_mode():
                raise policy.KernelFallbackError(
                    f"{self.function.__name__} has no kernel: {result}"
                )
            return None
        # On a GPU, launch overhead dominates small calls, so every size uses kernels.
        is_selected = options.uses_triton or result.should_compile(arguments)
        return result if is_selected or policy.get_forced_mode() else None
