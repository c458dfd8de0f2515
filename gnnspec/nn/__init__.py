"""The classes and functions that generated PyTorch source imports."""

from gnnspec.kernels.dispatch import fused
from gnnspec.kernels.index import Index
from gnnspec.nn import ops
from gnnspec.nn.explainer import list_mask_receivers
from gnnspec.nn.loading import build_module
from gnnspec.nn.module import MODULE_LISTING_HOOKS, Model
from gnnspec.nn.weights import constant, normal, uniform
from gnnspec.runtime.interface import Input, Interface, Output

MODULE_LISTING_HOOKS.append(list_mask_receivers)

__all__ = [
    "Index",
    "Input",
    "Interface",
    "Model",
    "Output",
    "build_module",
    "constant",
    "fused",
    "normal",
    "ops",
    "uniform",
]
