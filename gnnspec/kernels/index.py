"""An index between two domains, with gather, segment reduce and SpMM operations."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gnnspec.core import derived_sets

_MAX_SEQUENTIAL_ROWS = 512
"""A longer sequential float32 sum can have a relative error of 1e-5, so it is split into chunks."""
_CHUNK_ROWS = 256
_NULL_CONTEXT = nullcontext()


def disable_inference_mode() -> AbstractContextManager[None]:
    """Tensors created in this context support autograd, even if first cached during inference."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NULL_CONTEXT


def is_transform_active() -> bool:
    """Whether `torch.func`, forward-mode AD or `torch.jit.trace` is intercepting ops."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


class cached_index_property[Result]:
    """A cached property that is computed outside inference mode, and not cached while tracing."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return self._compute(instance)
        with disable_inference_mode():
            result = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return result


class TorchArrays:
    """The PyTorch implementation of the array protocol in `derived_sets`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def numel(self, x: Tensor) -> int:
        return x.shape[0]

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second])

    def argsort(self, x: Tensor) -> Tensor:
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if not is_traced and x.is_cpu and x.dtype == torch.int64 and len(x):
            # Packing the index into each key's low bits makes NumPy's vectorised sort stable.
            keys, bits = x.numpy(), len(x).bit_length()
            if keys.view(np.uint64).max() < 1 << (63 - bits):
                packed_keys = (keys << bits) | np.arange(len(keys))
                packed_keys.sort()
                packed_keys &= (1 << bits) - 1
                return torch.from_numpy(packed_keys)
        return torch.argsort(x, stable=True)

    def nonzero(self, mask: Tensor) -> Tensor:
        return mask.nonzero().squeeze(1)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(0)

    def sum(self, x: Tensor) -> int:
        return int(x.sum())

    def bincount(self, x: Tensor, count: int) -> Tensor:
        if x.is_cpu and not torch.compiler.is_compiling():
            return torch.bincount(x, minlength=count)
        # On a GPU, `bincount` synchronises with the host to compute its output length.
        return x.new_zeros(count).scatter_add_(0, x, x.new_ones(()).expand_as(x))

    def scatter(self, positions: Tensor, values: Tensor) -> Tensor:
        return torch.empty_like(values).scatter_(0, positions, values)


def _permute_positions(positions: Tensor, order: Tensor) -> Tensor:
    return positions.int().index_select(0, order)


class _Chunks(NamedTuple):
    """Splits the groups of an index at each multiple of `_CHUNK_ROWS` in CSR order.

    A group's first chunk is its head, and the others are tails. All shapes are static.
    """

    offsets: Tensor
    heads: Tensor
    tails: Tensor
    tail_groups: Tensor
    tail_offsets: Tensor
    """The last tail of each group sums all of that group's tails, and the others sum none."""


class Index:
    """Maps each row to one of `group_count` target rows. `positions` is already validated.

    Every other tensor that it holds is a cached value derived from `positions`, and is not pickled.
    """

    def __init__(self, positions: Tensor, group_count: int, dtype: torch.dtype) -> None:
        self.positions = positions
        self.group_count = group_count
        self.dtype = dtype
        self.arrays = TorchArrays(positions.device)
        self.permutation_cache: dict[Any, Any] = {}
        self.search_cache: dict[Any, Any] = {}
        """Maps each neighbour search key to its last `(operands, edges)`. Graph indices only."""

    @classmethod
    def from_csr(cls, positions: Tensor, offsets: Tensor, dtype: torch.dtype) -> "Index":
        """Build an index from sorted `positions` and their CSR `offsets`."""
        index = cls(positions, len(offsets) - 1, dtype)
        index.order, index.offsets = index.arrays.arange(len(positions)), offsets
        index.sizes = offsets.diff()
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.positions, self.group_count, self.dtype)

    @property
    def device(self) -> torch.device:
        return self.arrays.device

    def __len__(self) -> int:
        return self.positions.shape[0]

    @cached_index_property
    def sizes(self) -> Tensor:
        return self.arrays.bincount(self.positions, self.group_count)

    @cached_index_property
    def degree(self) -> Tensor:
        return self.sizes.to(self.dtype).unsqueeze(1)

    @cached_index_property
    def order(self) -> Tensor:
        """The permutation that stably sorts the rows by group."""
        return self.arrays.argsort(self.positions)

    @cached_index_property
    def offsets(self) -> Tensor:
        return F.pad(self.sizes.cumsum(0), (1, 0))

    @cached_index_property
    def max_group_size(self) -> int:
        return int(self.sizes.max()) if self.group_count else 0

    def permute_by_group(
        self, grouping: "Index", permute: Callable[[Tensor, Tensor], Tensor] = _permute_positions
    ) -> Tensor:
        """Return `positions` as int32, permuted by `grouping.order`."""
        # Keyed by tensor: a reference cycle between two indices would outlive their batch.
        key = id(grouping.order)
        if key not in self.permutation_cache:
            with disable_inference_mode():
                self.permutation_cache[key] = (
                    permute(self.positions, grouping.order),
                    grouping.order,
                )
        result: Tensor = self.permutation_cache[key][0]
        return result

    def chain(self, next_index: "Index") -> "Index":
        return Index(next_index.positions[self.positions], next_index.group_count, self.dtype)

    @cached_index_property
    def _chunks(self) -> _Chunks | None:
        """None if no group needs splitting. On a GPU, only the row count is known on the host."""
        if len(self) <= _MAX_SEQUENTIAL_ROWS or self.device.type not in ("cpu", "cuda"):
            return None
        if self.positions.is_cpu and self.max_group_size <= _MAX_SEQUENTIAL_ROWS:
            return None
        starts = torch.arange(0, len(self), _CHUNK_ROWS, device=self.device)
        groups, arange = self.positions[self.order[starts]].long(), self.arrays.arange
        return _Chunks(
            offsets=torch.cat([self.offsets, starts]).sort().values.int(),
            heads=arange(self.group_count) + (self.offsets[:-1] + _CHUNK_ROWS - 1) // _CHUNK_ROWS,
            tails=arange(len(starts)) + groups + 1,
            tail_groups=groups,
            tail_offsets=torch.searchsorted(groups, groups),
        )

    def _needs_csr_sum(self, x: Tensor) -> bool:
        """`index_add_` uses atomics on a GPU, and accumulates rounding error at a hub on a CPU."""
        is_required = x.is_cuda or (
            self.positions.shape[0] > _MAX_SEQUENTIAL_ROWS and self._chunks is not None
        )
        return is_required and x.is_floating_point() and x.numel() > 0

    def gather(self, x: Tensor) -> Tensor:
        if not x.requires_grad or torch._C._are_functorch_transforms_active():
            return x.index_select(0, self.positions)
        if torch.compiler.is_compiling():
            if x.is_cuda:
                return torch.ops.gnnspec.gather(x, self.positions)  # type: ignore[no-any-return]
        elif self._needs_csr_sum(x) and not is_transform_active():
            return _Gather.apply(x, self)  # type: ignore[no-any-return]
        return x.index_select(0, self.positions)

    def sum(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
            operator = torch.ops.gnnspec.segment_sum
            return operator(x, self.positions, self.group_count)  # type: ignore[no-any-return]
        return self.compute_eager_sum(x)

    def compute_eager_sum(self, x: Tensor) -> Tensor:
        terms = x.float() if x.dtype in (torch.bfloat16, torch.float16) else x
        if x.shape[0] > _MAX_SEQUENTIAL_ROWS or x.is_cuda:
            if is_transform_active():
                terms = x.double() if x.is_floating_point() and not x.is_mps else x
            elif self._needs_csr_sum(x):
                return self._multiply_sparse(x, None, None)
        total = terms.new_zeros(self.group_count, *x.shape[1:]).index_add_(0, self.positions, terms)
        return total if terms is x else total.to(x.dtype)

    def max(self, x: Tensor) -> Tensor:
        return self._reduce_extremum(x, "amax", -torch.inf)

    def min(self, x: Tensor) -> Tensor:
        return self._reduce_extremum(x, "amin", torch.inf)

    def _reduce_extremum(self, x: Tensor, reduction: str, identity: float) -> Tensor:
        trailing_shape = (1,) * (x.dim() - 1)
        positions = self.positions.view(-1, *trailing_shape).expand_as(x)
        # An initial value of 0 would receive part of the gradient when the extremum is 0.
        extrema = x.new_full((self.group_count, *x.shape[1:]), identity).scatter_reduce(
            0, positions, x, reduction
        )
        return extrema.masked_fill((self.sizes == 0).view(-1, *trailing_shape), 0)

    def spmm(self, x: Tensor, source: "Index", weight: Tensor | None = None) -> Tensor:
        """Compute `self.sum(source.gather(x) * weight)` as one SpMM, with one weight per row."""
        if torch.compiler.is_compiling() or is_transform_active() or not x.numel():
            rows = source.gather(x)
            return self.sum(rows if weight is None else rows * weight)
        if weight is not None and weight.dtype != x.dtype:
            dtype = torch.promote_types(x.dtype, weight.dtype)
            x, weight = x.to(dtype), weight.to(dtype)
        return self._multiply_sparse(x, source, None if weight is None else weight.reshape(-1))

    def _multiply_sparse(self, x: Tensor, source: "Index | None", weight: Tensor | None) -> Tensor:
        matrix = x if x.dim() == 2 else x.reshape(x.shape[0], -1)
        result: Tensor = _SparseProduct.apply(matrix, weight, source, self)
        return result if matrix is x else result.view(self.group_count, *x.shape[1:])

    def sum_sorted_rows(self, x: Tensor, rows: Tensor, weight: Tensor | None) -> Tensor:
        """Sum `x[rows] * weight` by group in a fixed order. Both vectors are in CSR order."""
        chunks = self._chunks
        offsets = self.offsets.int() if chunks is None else chunks.offsets
        sums = F.embedding_bag(
            rows, x, offsets, mode="sum", per_sample_weights=weight, include_last_offset=True
        )
        if chunks is not None:
            tails = sums.index_select(0, chunks.tails).double()
            tails = F.embedding_bag(
                self.arrays.arange(len(tails)), tails, chunks.tail_offsets, mode="sum"
            )
            # A group receives at most one nonzero term, so the order of atomics has no effect.
            sums = sums.index_select(0, chunks.heads)
            sums.index_add_(0, chunks.tail_groups, tails.to(sums.dtype))
        return sums if sums.dtype == x.dtype else sums.to(x.dtype)

    def rank(self, scores: Tensor) -> Tensor:
        ranks = derived_sets.compute_segment_ranks(
            self.arrays, scores.detach()[:, 0], self.positions, self.group_count
        )
        result: Tensor = ranks.to(scores.dtype).unsqueeze(1)
        return result

    @cached_index_property
    def _packed_layout(self) -> tuple[Tensor, list[int], Tensor]:
        """Packed-sequence row order (longest group first), batch size per step, and group ranks."""
        arrays = self.arrays
        groups_by_size = torch.argsort(self.sizes, descending=True, stable=True)
        group_ranks = arrays.scatter(groups_by_size, arrays.arange(self.group_count))
        groups = self.positions[self.order]
        step = arrays.arange(len(self)) - self.offsets[groups]
        rows = self.order[arrays.argsort(step * self.group_count + group_ranks[groups])]
        return rows, torch.bincount(step).tolist(), group_ranks

    def lstm(self, x: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias: Tensor) -> Tensor:
        """Return each group's final hidden state. Sequences are packed, so there is no padding."""
        rows, batch_sizes, group_ranks = self._packed_layout
        h = c = x.new_zeros(self.group_count, weight_hh.shape[1])
        final_states = []
        for batch_size, step in (
            zip(batch_sizes, x.index_select(0, rows).split(batch_sizes), strict=True)
            if batch_sizes
            else ()
        ):
            if batch_size < len(h):
                h, final_state = h.split([batch_size, len(h) - batch_size])
                c = c[:batch_size]
                final_states.append(final_state)
            h, c = torch.lstm_cell(step, (h, c), weight_ih, weight_hh, bias, torch.zeros_like(bias))
        return torch.cat([h, *reversed(final_states)]).index_select(0, group_ranks)


class _Gather(torch.autograd.Function):
    """A gather whose VJP is `Index.sum`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Index) -> Tensor:
        ctx.index = index
        return x.index_select(0, index.positions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.index.sum(gradient), None


class _SparseProduct(torch.autograd.Function):
    """SpMM whose VJP is the transposed SpMM, so it is differentiable to any order.

    With no `source` and no `weight`, it is a segment sum.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, source: Index | None, target: Index
    ) -> Tensor:
        ctx.endpoints = source, target
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return target.sum_sorted_rows(
            x.detach().contiguous(),
            target.order.int() if source is None else source.permute_by_group(target),
            None if weight is None else weight.detach()[target.order],
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (source, target), (x, weight) = ctx.endpoints, ctx.saved_tensors
        if source is None:
            return target.gather(gradient), None, None, None
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = source.spmm(gradient, target, None if weight is None else weight[:, None])
        if ctx.needs_input_grad[1]:
            grad_weight = (source.gather(x) * target.gather(gradient)).sum(1)
        return grad_x, grad_weight, None, None
