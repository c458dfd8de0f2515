"""Sparse storage for low-density features, such as bag-of-words vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gnnspec.kernels.index import Index

MAX_SPARSE_DENSITY = 0.08
_MIN_SPARSE_ELEMENTS = 1 << 16
_SAMPLED_ROWS = 64
_SCAN_CHUNK_ELEMENTS = 1 << 18


class SparseRows:
    """A sparse matrix that supports zero-preserving ops, row sums and `F.linear`."""

    def __init__(self, values: Tensor, rows: Index, columns: Index) -> None:
        self.values, self.rows, self.columns = values, rows, columns

    def replace_values(self, values: Tensor) -> "SparseRows":
        return SparseRows(values, self.rows, self.columns)

    def __getitem__(self, prefix: slice) -> "SparseRows":
        """Return the first `prefix.stop` rows."""
        rows, columns, end = self.rows, self.columns, int(self.rows.offsets[prefix.stop])
        return SparseRows(
            self.values[:end],
            Index.from_csr(rows.positions[:end], rows.offsets[: prefix.stop + 1], rows.dtype),
            Index(columns.positions[:end], columns.group_count, rows.dtype),
        )

    def to_dense(self) -> Tensor:
        zeros = self.values.new_zeros(self.rows.group_count, self.columns.group_count)
        return zeros.index_put((self.rows.positions, self.columns.positions), self.values)

    def _apply_binary_op(self, other: Any, operation: Callable[[Any, Any], Tensor]) -> Any:
        if isinstance(other, SparseRows):
            return self.replace_values(operation(self.values, other.values))
        if isinstance(other, Tensor) and other.dim() == 2:
            if not bool((operation(other.new_zeros(()), other) == 0).all()):
                return operation(self.to_dense(), other)  # 0 / 0 and 0 * inf are NaN, not zero.
            other = self.rows.gather(other[:, 0])
        return self.replace_values(operation(self.values, other))

    def __mul__(self, other: Any) -> Any:
        return self._apply_binary_op(other, torch.mul)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._apply_binary_op(other, torch.div)

    def __sub__(self, row: Tensor) -> Any:
        return self.to_dense() - row if row.any() else self

    def has_dense_column(self) -> bool:
        """Whether a column is nonzero in at least half of the nonzero rows."""
        return 2 * self.columns.max_group_size >= int(self.rows.sizes.count_nonzero())

    def sum(self, dim: int, keepdim: bool) -> Tensor:
        return self.rows.sum(self.values).unsqueeze(1)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is F.linear:
            x, weight, *bias = args
            product = x.rows.spmm(weight.t(), x.columns, x.values.unsqueeze(1))
            return product + bias[0] if bias else product
        if function is torch.abs:
            return args[0].replace_values(args[0].values.abs())
        if function is torch.where:
            row_mask, x, zero = args
            return x.replace_values(torch.where(row_mask[x.rows.positions, 0], x.values, zero))
        return NotImplemented


def get_numpy_view(x: Tensor) -> NDArray[Any]:
    """Return a temporary view of the CPU tensor `x`, which does not count as a NumPy alias."""
    return np.from_dlpack(x)


def maybe_convert_to_sparse(x: Tensor) -> Tensor | SparseRows:
    if x.device.type != "cpu" or x.requires_grad or x.numel() < _MIN_SPARSE_ELEMENTS:
        return x
    if x.dtype not in (torch.float32, torch.float64) or torch.compiler.is_compiling():
        return x
    matrix = get_numpy_view(x.contiguous())
    sample = matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)]
    if np.count_nonzero(sample != 0) > MAX_SPARSE_DENSITY * sample.size:
        return x
    elements = matrix.reshape(-1)
    # Scan in chunks, so that each mask is still in the CPU cache when it is searched.
    chunk_starts = range(0, elements.size, _SCAN_CHUNK_ELEMENTS)
    nonzero_indices = np.concatenate(
        [np.flatnonzero(elements[i : i + _SCAN_CHUNK_ELEMENTS] != 0) + i for i in chunk_starts]
    )
    if nonzero_indices.size > 2 * MAX_SPARSE_DENSITY * elements.size:
        return x
    row_indices = nonzero_indices // x.shape[1]
    with torch.inference_mode(False):
        rows = Index(torch.from_numpy(row_indices), x.shape[0], x.dtype)
        rows.order = torch.arange(len(row_indices))
        columns = Index(
            torch.from_numpy(nonzero_indices - row_indices * x.shape[1]), x.shape[1], x.dtype
        )
        return SparseRows(torch.from_numpy(elements[nonzero_indices]), rows, columns)
