"""Dropout masks as a hash of a random key for each row and the column number.

Kernels evaluate the same hash in registers, so they store no mask and match eager execution.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Odd 32-bit constants, as signed integers. All arithmetic wraps.
KEY_MULTIPLIER, MIX_MULTIPLIER, KEY_MASK = -2048144789, 2146121005, -1640531535
MIX_SHIFT = 16


class MaskParameters(NamedTuple):
    threshold: int
    """An element is retained if its signed hash is at least this."""
    scale: float


def get_mask_parameters(rate: float) -> MaskParameters:
    return MaskParameters(int(rate * 2**32) - 2**31, 1 / (1 - rate))


def compute_mask(keys: Tensor, width: int, rate: float, dtype: torch.dtype) -> Tensor:
    """Maps float32 `keys` of shape `[rows, 1]` to a scaled mask of shape `[rows, width]`."""
    threshold, scale = get_mask_parameters(rate)
    odd_numbers = torch.arange(1, 2 * width + 1, 2, dtype=torch.int32, device=keys.device)
    # With a sum in place of this product, some pairs of columns would be correlated.
    hashes = (keys.view(torch.int32) * KEY_MULTIPLIER ^ KEY_MASK) * odd_numbers
    hashes ^= hashes >> MIX_SHIFT
    is_retained = hashes.mul_(MIX_MULTIPLIER) >= threshold
    return is_retained.view(torch.uint8).to(dtype).mul_(scale)
