"""Implementations of the IR ops that have no single PyTorch equivalent."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnspec.compiler.ir.ops.movement import OFFSET_SAMPLE_ROWS
from gnnspec.errors import InputError
from gnnspec.kernels.dropout import compute_mask
from gnnspec.kernels.grouped import grouped_matmul, grouped_outer_sum
from gnnspec.kernels.index import Index, is_transform_active
from gnnspec.kernels.library import assert_all
from gnnspec.kernels.reference import apply_dropout, maximum, minimum
from gnnspec.nn.neighbors import nearest, radius
from gnnspec.nn.random import draw_normal, draw_permutation, draw_uniform
from gnnspec.nn.sparse import SparseRows

__all__ = [
    "apply_dropout",
    "draw_normal",
    "draw_permutation",
    "draw_uniform",
    "grouped_matmul",
    "grouped_outer_sum",
    "maximum",
    "minimum",
    "nearest",
    "radius",
]  # Defined in other modules.

_ELEMENTS_PER_KEY = 64


def embed(table: Tensor, classes: Tensor) -> Tensor:
    if not table.is_cuda:
        return F.embedding(classes, table)
    # The CUDA gradient of `F.embedding` may use atomics.
    rows = Index(classes.flatten(), table.shape[0], table.dtype).gather(table)
    return rows.view(*classes.shape, *table.shape[1:])


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    return a.reshape(-1, a.shape[-1]).t() @ b.reshape(-1, b.shape[-1])


def find_common_offset(x: Tensor | SparseRows) -> Tensor:
    def compute_range(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        magnitudes = rows.abs().sum(1, keepdim=True)
        is_counted = (magnitudes > 0) & (magnitudes < inf)
        low, high = rows.where(is_counted, inf).amin(0), rows.where(is_counted, -inf).amax(0)
        return low, high, high - low < torch.maximum(low, -high)

    if isinstance(x, SparseRows):
        if not x.has_dense_column():
            return x.values.new_zeros(x.columns.group_count)
        x = x.to_dense()
    x = x.detach()
    is_readable = x.is_cpu and not (torch.compiler.is_compiling() or is_transform_active())
    if not x.shape[0] or (
        is_readable and not compute_range(x[:: x.shape[0] // OFFSET_SAMPLE_ROWS + 1])[2].any()
    ):
        return x.new_zeros(x.shape[1])
    low, high, is_clustered = compute_range(x)
    return low.where(low >= 0, high).where(is_clustered & (high >= low), 0)


def dropout(x: Any, rate: float, training: bool) -> Any:
    if not training:
        return x
    if isinstance(x, SparseRows):
        return x.replace_values(dropout(x.values, rate, training))
    if x.dim() > 1:
        return apply_dropout(x, draw_dropout_keys(x.shape[0], x, training), rate)
    # Sampling a key costs more than hashing, so `_ELEMENTS_PER_KEY` elements share one key.
    keys = torch.rand(x.shape[0] // _ELEMENTS_PER_KEY + 1, 1, dtype=torch.float32, device=x.device)
    return x * compute_mask(keys, _ELEMENTS_PER_KEY, rate, x.dtype).view(-1)[: x.shape[0]]


def draw_dropout_keys(row_count: int, like: Tensor, training: bool) -> Tensor | None:
    return torch.rand(row_count, 1, dtype=torch.float32, device=like.device) if training else None


def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    momentum: float,
    training: bool,
    row_mask: Tensor | None = None,
) -> Tensor:
    """Rows where `row_mask` is False are padding, and are excluded from the batch statistics."""
    if training and row_mask is not None:
        steps = x.reshape(x.shape[0], -1, x.shape[-1]).to(scale.dtype)
        count = row_mask.sum(dtype=scale.dtype) * steps.shape[1]
        weights = (row_mask / count).view(-1, 1, 1)
        batch_mean = (steps * weights).sum((0, 1))
        centered_steps = steps - batch_mean
        batch_variance = (centered_steps * (centered_steps * weights)).sum((0, 1))
        with torch.no_grad():
            mean.lerp_(batch_mean, momentum)
            variance.lerp_(batch_variance * (count / (count - 1)), momentum)
        result = torch.addcmul(shift, centered_steps, scale * torch.rsqrt(batch_variance + eps))
        return result.view(x.shape).to(x.dtype)
    rows = x.reshape(-1, x.shape[-1])
    # A batch of one row has no variance, so it uses the running statistics.
    use_batch_statistics = training and rows.shape[0] > 1
    if training and not use_batch_statistics:
        mean, variance = mean.clone(), variance.clone()
    return F.batch_norm(
        rows, mean, variance, scale, shift, use_batch_statistics, momentum, eps
    ).view(x.shape)


def delay(x: Tensor, steps: int) -> Tensor:
    steps = min(steps, x.shape[1])
    return torch.cat([torch.zeros_like(x[:, :steps]), x[:, : x.shape[1] - steps]], 1)


def last(x: Tensor, steps: int) -> Tensor:
    """Return the last time step of `delay(x, steps)`."""
    return x[:, -1 - steps] if steps < x.shape[1] else torch.zeros_like(x[:, -1])


def convolve(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Causal convolution: apply `weight` to the concatenated delays of `x` by k * `dilation`."""
    taps = weight.unflatten(1, (-1, x.shape[2])).flip(1)
    left_padding = (taps.shape[1] - 1) * dilation
    padded_input = F.pad(x, (0, 0, left_padding, 0))
    if not x.is_cpu:  # cuDNN convolutions use TF32 by default, but matmuls do not.
        windows = padded_input.unfold(1, left_padding + 1, 1)[..., ::dilation]
        return F.linear(windows.mT.flatten(2), taps.flatten(1))
    # A channels-last 2D convolution of height 1 avoids copying the operands and the result.
    image, kernel = (y.unsqueeze(1).permute(0, 3, 1, 2) for y in (padded_input, taps))
    return F.conv2d(image, kernel, dilation=(1, dilation)).squeeze(2).mT


def require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu or torch.compiler.is_compiling():
        assert_all(condition, message)
    elif not condition.all():
        raise InputError(message)


def scan(
    step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], sequences: Sequence[Tensor]
) -> list[Tensor]:
    """Return the final state, then the stacked outputs. `step` returns both for one time step."""
    history = []
    for inputs in zip(*(sequence.unbind(1) for sequence in sequences), strict=True):
        results = step(*state, *inputs)
        state = results[: len(state)]
        history.append(results[len(state) :])
    return [*state, *(torch.stack(steps, 1) for steps in zip(*history, strict=True))]


def converge(
    step: Callable[[Tensor], Tensor],
    state: Tensor,
    graphs: Index,
    tolerance: float,
    max_iterations: int,
    message: str,
) -> Tensor:
    """Iterate `step` to a fixed point. The gradient is computed by implicit differentiation."""
    state = state.detach()
    first_iterate = step(state)  # Requires grad only if a tensor captured by `step` does.
    with torch.no_grad():
        state = _iterate_to_fixed_point(
            step, state, first_iterate.detach(), graphs, tolerance, max_iterations, message
        )
    if not first_iterate.requires_grad:
        return state
    fixed_point = state.detach().requires_grad_()
    next_state = step(fixed_point)

    def solve_adjoint(gradient: Tensor) -> Tensor:
        """Sum the Neumann series of repeated VJPs of `step` applied to `gradient`."""
        total, gradient_norm = gradient.clone(), _compute_max_norm(gradient)
        if not 0 < gradient_norm < inf:
            return gradient
        term = gradient
        for _ in range(4 * max_iterations):
            [term] = torch.autograd.grad(
                next_state, fixed_point, term, retain_graph=True, materialize_grads=True
            )
            total += term
            if _compute_max_norm(term) <= tolerance * gradient_norm:
                return total
        raise InputError(f"the gradient of {message}")

    result: Tensor = _ImplicitGradient.apply(next_state, state, solve_adjoint)
    return result


def _compute_max_norm(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0


def _iterate_to_fixed_point(
    step: Callable[[Tensor], Tensor],
    state: Tensor,
    next_state: Tensor,
    graphs: Index,
    tolerance: float,
    max_iterations: int,
    message: str,
) -> Tensor:
    """Freeze each graph when it converges, so that its result is independent of the batch."""
    zeros = state.new_zeros(graphs.group_count)
    converged, frozen_mask = zeros.bool(), None
    for _ in range(max_iterations):
        residual = (next_state - state).abs_().flatten(1).amax(1)
        state = next_state if frozen_mask is None else torch.where(frozen_mask, state, next_state)
        # NaN propagates through `amax`, so it counts as not converged.
        converged |= zeros.scatter_reduce(0, graphs.positions, residual, "amax") <= tolerance
        converged_count = int(converged.count_nonzero())
        if converged_count == graphs.group_count:
            return state
        if converged_count:
            frozen_mask = graphs.gather(converged).view(-1, *(1,) * (state.dim() - 1))
        next_state = step(state)
    raise InputError(message)


class _ImplicitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, next_state: Tensor, state: Tensor, solve_adjoint: Any) -> Tensor:
        ctx.solve = solve_adjoint
        return state.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise InputError("`converge` has no second derivative")
        return ctx.solve(gradient), None, None
