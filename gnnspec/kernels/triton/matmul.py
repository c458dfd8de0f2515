"""Matrix products that no generated kernel fuses: weight gradients, and very wide linear maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.triton.precision import Precision


def run_library_product(node: Node, operands: Sequence[Tensor], precision: Precision) -> Tensor:
    """`node` is a `linear` or an `outer_sum`. `operands` are its operands before any view."""
    (a, b), (left, right) = (x.to(precision.operand_dtype) for x in operands), node.args
    rows = a.view(-1, left.shape[-1])
    with torch.autocast(a.device.type, enabled=False):
        if node.op == "outer_sum":
            return rows.t() @ b.view(-1, right.shape[-1])
        return (rows @ (b if right.op == "transpose" else b.t())).view(len(a), *node.shape)
