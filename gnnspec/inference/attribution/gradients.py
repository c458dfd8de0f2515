"""Integrated gradients (Sundararajan et al., 2017), with adaptive Gauss-Legendre quadrature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gnnspec.data.dataset import Array
from gnnspec.errors import GnnspecError

_STEP_COUNTS = (32, 128, 512)
_TOLERANCE = 0.01
_ROUNDING_ERROR = 1e-5


@dataclass(frozen=True)
class PathIntegral:
    attributions: Mapping[str, Array]
    """One value for each element of each input."""
    value: float
    baseline_value: float

    @property
    def error(self) -> float:
        """The attributions' sum minus `value - baseline_value`. It is 0 in exact arithmetic."""
        total = sum(float(x.sum()) for x in self.attributions.values())
        return total - (self.value - self.baseline_value)

    @property
    def is_complete(self) -> bool:
        scale = max(abs(self.value), abs(self.baseline_value), 1)
        difference = abs(self.value - self.baseline_value)
        return abs(self.error) <= _TOLERANCE * difference + _ROUNDING_ERROR * scale


def integrate_gradients(
    function: Callable[[Mapping[str, Tensor]], Tensor],
    inputs: Mapping[str, Tensor],
    baselines: Mapping[str, Tensor],
) -> PathIntegral:
    """Integrate from `baselines` to `inputs`. A missing value (NaN) gets no attribution."""
    differences = {name: x - baselines[name] for name, x in inputs.items()}

    def interpolate_inputs(fraction: float) -> dict[str, Tensor]:
        return {name: baselines[name] + fraction * x for name, x in differences.items()}

    with torch.no_grad():
        value, baseline_value = (float(function(interpolate_inputs(x))) for x in (1, 0))
    for step_count in _STEP_COUNTS:
        totals = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in inputs.items()}
        points, weights = np.polynomial.legendre.leggauss(step_count)
        for point, weight in zip(points.tolist(), weights.tolist(), strict=True):
            values = {n: x.requires_grad_() for n, x in interpolate_inputs((point + 1) / 2).items()}
            if values and (result := function(values)).requires_grad:
                gradients = torch.autograd.grad(result, [*values.values()], materialize_grads=True)
                for name, gradient in zip(values, gradients, strict=True):
                    totals[name].add_(gradient, alpha=weight / 2)
        attributions = {
            name: torch.where(x.isnan() | (x == 0), 0, totals[name] * x).numpy()
            for name, x in differences.items()
        }
        integral = PathIntegral(attributions, value, baseline_value)
        if not np.isfinite(integral.error):
            raise GnnspecError(
                "the prediction or its gradient is not finite between the baseline and the input\n"
                "help: keep the operands of `log`, `sqrt` and `/` above 0 for inputs of 0"
            )
        if integral.is_complete:
            break
    return integral
