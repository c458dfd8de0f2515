"""Implementations of the IR ops that draw random values."""

import torch
from torch import Tensor

from gnnspec.kernels.index import Index


def draw_normal(zeros: Tensor, training: bool) -> Tensor:
    return torch.randn(zeros.shape, dtype=zeros.dtype, device=zeros.device) if training else zeros


def draw_uniform(zeros: Tensor, training: bool) -> Tensor:
    return torch.rand(zeros.shape, dtype=zeros.dtype, device=zeros.device) if training else zeros


def draw_permutation(graph_index: Index, opposite: Index | None = None, *, training: bool) -> Index:
    """Permute the rows of each graph. With `opposite`, an edge and its reverse stay paired."""
    groups = graph_index.positions
    row_count = groups.shape[0]
    positions = rows = torch.arange(row_count, device=groups.device)
    if training:
        if opposite is not None:
            # Forward rows, self-loops and backward rows are permuted separately.
            groups = 3 * groups + (rows - opposite.positions).sign()
        permutation = torch.randperm(row_count, device=groups.device)
        permutation = permutation[groups[permutation].argsort(stable=True)]
        positions = rows.scatter(0, groups.argsort(stable=True), permutation)
        if opposite is not None:
            reverse = opposite.positions
            positions = torch.where(rows <= reverse, positions, reverse[positions[reverse]])
    return Index(positions, row_count, graph_index.dtype)
