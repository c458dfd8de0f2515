"""Imports PyG. Tests and benchmarks import this module before any `torch_geometric` module.

PyG 2.8 calls `torch.jit.script` on import, and torch 2.16 has removed that function.
"""

from contextlib import nullcontext
from unittest import mock

import torch

with (
    nullcontext()
    if hasattr(torch.jit, "script")
    else mock.patch.object(torch.jit, "script", lambda function: function, create=True)
):
    import torch_geometric

__all__ = ["torch_geometric"]
