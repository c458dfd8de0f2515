"""The GPU kernel backend: Triton source generated from region IR."""

from gnnspec.kernels.triton.verification import specialize_region

__all__ = ["specialize_region"]
