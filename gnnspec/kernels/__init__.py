"""Fused kernels for CPUs and GPUs, generated from region IR."""

from gnnspec.kernels.policy import KernelFallbackError, expect_call_count, force_kernels

__all__ = ["KernelFallbackError", "expect_call_count", "force_kernels"]
