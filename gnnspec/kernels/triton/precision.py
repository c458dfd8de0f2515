"""The storage types and the matrix-product precision of a region's Triton kernels.

Arithmetic and accumulation are always in float32.
"""

from dataclasses import dataclass

import torch

from gnnspec.compiler.ir.node import Node

HALF_DTYPES = (torch.bfloat16, torch.float16)
TRITON_DTYPES = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}
_MIN_HALF_WIDTH = 16
"""Narrower values, such as attention scores and positions, cost little to keep in float32."""


@dataclass(frozen=True)
class Precision:
    half_dtype: torch.dtype | None = None
    """The type of matrix-product operands under autocast, or of a model cast to half precision."""
    matmul: str = "highest"
    """The value of `torch.get_float32_matmul_precision()`."""

    @property
    def operand_dtype(self) -> torch.dtype:
        return self.half_dtype or torch.float32

    @property
    def dot_mode(self) -> str:
        """A 16-bit type for the operands of `tl.dot`, or its `input_precision` for float32."""
        if self.half_dtype:
            return TRITON_DTYPES[self.half_dtype]
        # Three TF32 products achieve float32 accuracy on tensor cores.
        return "tf32x3" if self.matmul == "highest" else "tf32"

    def select_dtype(self, node: Node, depends_on_linear: bool) -> torch.dtype:
        """Under autocast, eager PyTorch also holds the results of `linear` in half precision."""
        if node.type.dtype == "bool":
            return torch.bool
        is_wide = node.domain is not None and node.type.width >= _MIN_HALF_WIDTH
        is_half = depends_on_linear and is_wide and node.op != "segment_reduce"
        return self.half_dtype if self.half_dtype and is_half else torch.float32
