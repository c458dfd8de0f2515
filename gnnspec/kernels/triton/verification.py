"""Checks each Triton kernel against the eager reference on a small sample, before its first use."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels import policy
from gnnspec.kernels.index import Index
from gnnspec.kernels.scheduling import Flags, KernelSpec
from gnnspec.kernels.specialization import Outputs, Specialization, compute_eager_gradients
from gnnspec.kernels.triton.launch import TritonKernel
from gnnspec.kernels.triton.precision import HALF_DTYPES, Precision

_ROW_COUNT, _EDGE_COUNT, _HUB_SIZE = 13, 67, 40
_TOLERANCES = {"tf32x3": 1e-4, "tf32": 0.1, "float16": 0.1, "bfloat16": 0.25}
"""Tolerance relative to the norm. Low-precision rounding can flip a ReLU or a maximum."""
_SEED_COUNT = 2
"""A random sample can be at a discontinuity, so a kernel fails only if all samples fail."""

Results = Sequence[Tensor | None]


class KernelMismatchError(Exception):
    pass


class KernelWarning(RuntimeWarning):
    """A GPU kernel failed to compile or to match its reference, so its region runs eagerly."""


def specialize_region(
    region: RegionIR,
    run_reference: Callable[..., Outputs],
    arguments: Sequence[Any],
    device: torch.device,
    argument_dtypes: Sequence[tuple[int, torch.dtype]],
    autocast_dtype: torch.dtype | None,
    matmul_precision: str,
) -> Specialization | str:
    """Returns the region's kernels, or the reason that it has none."""
    dtypes = dict(argument_dtypes)
    half_dtype = autocast_dtype or next((x for x in dtypes.values() if x in HALF_DTYPES), None)
    precision = Precision(half_dtype, matmul_precision)
    is_present = [argument is not None for argument in arguments]
    result = VerifiedSpecialization(region, run_reference, precision, dtypes, device, is_present)
    result.result_dtype = None if autocast_dtype else half_dtype
    return result.find_failure("forward", result.compare_forward) or result


class VerifiedSpecialization(Specialization):
    def __init__(
        self,
        region: RegionIR,
        run_reference: Callable[..., Outputs],
        precision: Precision,
        argument_dtypes: dict[int, torch.dtype],
        device: torch.device,
        is_present: list[bool],
    ) -> None:
        super().__init__(region, run_reference, self._compile_triton_kernel)
        self._precision, self._device, self._is_present = precision, device, is_present
        self._dtypes = {x: argument_dtypes[k] for x, k in region.arguments.items() if x.is_tensor}
        self._failures: dict[tuple[Flags, Flags], str | None] = {}

    def __call__(self, arguments: Sequence[Any]) -> Outputs:
        outputs = super().__call__(arguments)
        if self.result_dtype is None:
            return outputs
        return tuple([x.to(self.result_dtype) if x.is_floating_point() else x for x in outputs])

    def get_dtype(self, node: Node) -> torch.dtype:
        return self._dtypes[node]

    def _compile_triton_kernel(self, spec: KernelSpec) -> TritonKernel:
        # The gradient of output `k` is argument `-1 - k`, and has that output's type.
        seeds = (x for x in spec.arguments if x.op == "argument" and x.attrs.position < 0)
        dtypes = self._dtypes | {
            x: self.get_dtype(self.region.outputs[-1 - x.attrs.position]) for x in seeds
        }
        kernel = TritonKernel(spec, self._precision, dtypes, self._device)
        kernel.compile_stages()
        self._dtypes = kernel.dtypes | self._dtypes
        return kernel

    def run_backward(
        self,
        arguments: Sequence[Any],
        needs_grad: Flags,
        saved_tensors: Sequence[Tensor],
        seeds: Results,
    ) -> list[Tensor | None]:
        key = needs_grad, tuple([seed is not None for seed in seeds])
        if key not in self._failures:
            self._failures[key] = self.find_failure(
                "backward", partial(self._compare_backward, *key)
            )
        if self._failures[key] is None:
            return super().run_backward(arguments, needs_grad, saved_tensors, seeds)
        return self._differentiate_reference(
            [_convert_argument(x, self._device, torch.float32) for x in arguments],
            needs_grad,
            seeds,
        )

    def find_failure(self, direction: str, compare: Callable[[int], None]) -> str | None:
        """Runs `compare` on sample seeds. Reports and returns the reason if none passes."""
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for seed in range(1, _SEED_COUNT):
                    with suppress(KernelMismatchError):
                        compare(seed)
                        return None
                compare(0)
                return None
        except torch.OutOfMemoryError:
            raise
        # Triton raises many exception types. Any exception disables the kernel.
        except Exception as error:
            reason = f"the {direction} GPU kernel is disabled: {type(error).__name__}: {error}"
            if policy.get_forced_mode():
                raise policy.KernelFallbackError(reason) from error
            warnings.warn(f"{reason}; its region runs eagerly", KernelWarning, stacklevel=1)
            return reason

    def compare_forward(self, seed: int) -> None:
        sample = self._generate_sample(seed)
        actual = self.run_forward([_convert_argument(x, self._device) for x in sample])[0]
        self._compare_results(actual, sample, lambda arguments: self.run_reference(*arguments))

    def _compare_backward(self, needs_grad: Flags, has_seed: Flags, seed: int) -> None:
        sample, generator = self._generate_sample(seed), torch.Generator().manual_seed(seed)
        arguments = [_convert_argument(x, self._device) for x in sample]
        outputs, saved_tensors = self.run_forward(arguments, self.get_saved_nodes(needs_grad))
        seeds = [
            torch.randn(y.shape, generator=generator, device="cpu").to(y) if is_seeded else None
            for y, is_seeded in zip(outputs, has_seed, strict=True)
        ]
        actual = super().run_backward(arguments, needs_grad, saved_tensors, seeds)
        cpu_seeds = [None if x is None else x.cpu() for x in seeds]
        self._compare_results(
            actual, sample, lambda xs: self._differentiate_reference(xs, needs_grad, cpu_seeds)
        )

    def _differentiate_reference(
        self, arguments: Sequence[Any], needs_grad: Flags, seeds: Results
    ) -> list[Tensor | None]:
        pairs = zip(arguments, needs_grad, strict=True)
        leaves = [x.detach().requires_grad_() if is_required else x for x, is_required in pairs]
        with torch.enable_grad():
            gradients = compute_eager_gradients(self.run_reference, leaves, needs_grad, seeds)
        return [None if x is None else x.detach() for x in gradients]

    def _generate_sample(self, seed: int) -> list[Any]:
        """Random arguments on the CPU, with a hub and an empty group."""
        generator, sample = torch.Generator().manual_seed(seed), [None] * len(self._is_present)
        options: dict[str, Any] = {"generator": generator, "device": "cpu"}
        arguments, is_on_edges = self.region.arguments, self._spec.is_on_edges
        on_edges = {position for x, position in arguments.items() if is_on_edges(x)}
        row_counts = [_EDGE_COUNT if k in on_edges else _ROW_COUNT for k in range(len(sample))]
        group_counts = {x.domain: row_counts[k] for x, k in arguments.items() if x.is_tensor}
        for x, position in arguments.items():
            value: Any
            if not x.is_tensor:
                group_count = group_counts.get(x.target, _ROW_COUNT)
                positions = torch.randint(1, group_count, [row_counts[position]], **options)
                positions[torch.rand(len(positions), **options) < _HUB_SIZE / _EDGE_COUNT] = 2
                value = Index(positions, group_count, torch.float32)
            elif x.domain is None:
                value = torch.randn(x.shape, **options) / x.shape[-1] ** 0.5
            else:  # Positive values keep logarithms, roots and divisions finite.
                value = torch.rand(row_counts[position], *x.shape, **options) + 0.25
            if x.is_tensor:
                value = value > 0.75 if x.type.dtype == "bool" else value.to(self._dtypes[x])
            sample[position] = value
        return sample

    def _compare_results(
        self, actual: Results, sample: list[Any], compute: Callable[[list[Any]], Results]
    ) -> None:
        """The error of the float32 reference measures how ill-conditioned the sample is."""
        nodes = self._spec.list_nodes()
        keys = {self.region.arguments[x.args[1]] for x in nodes if x.op == "apply_dropout"}
        cpu = torch.device("cpu")
        float64_results, float32_results = (
            compute(
                [
                    _convert_argument(x, cpu, None if k in keys else dtype)
                    for k, x in enumerate(sample)
                ]
            )
            for dtype in (torch.float64, torch.float32)
        )
        norms = [
            float(x.double().nan_to_num(0, 0, 0).norm()) for x in float64_results if x is not None
        ]
        tolerance = _TOLERANCES[self._precision.dot_mode]
        for number, (x, expected, reference) in enumerate(
            zip(actual, float64_results, float32_results, strict=True)
        ):
            if expected is None or reference is None:
                continue
            is_finite = reference.isfinite()
            expected = expected.double()[is_finite]
            values = (torch.zeros_like(reference) if x is None else x.cpu(), reference)
            error, reference_error = (
                float((value.double()[is_finite] - expected).norm()) for value in values
            )
            scale = float(expected.norm()) + 0.01 * max(norms)
            if not error <= tolerance * scale + 30 * reference_error:
                raise KernelMismatchError(
                    f"result {number} has error {error:.3g} at norm {scale:.3g}"
                )


def _convert_argument(x: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    if isinstance(x, Index):
        return Index(x.positions.to(device), x.group_count, dtype or torch.float32)
    return x if x is None else x.to(device, dtype if dtype and x.is_floating_point() else x.dtype)
