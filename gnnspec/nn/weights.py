"""Weight initializers, and the submodules that hold a model's weights."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from gnnspec.errors import GnnspecError

_WEIGHT_HOOK_TYPES = (BasePruningMethod, SpectralNorm, WeightNorm)
"""Forward pre-hooks that recompute a weight and ignore the module's inputs."""


class Initializer(NamedTuple):
    kind: Literal["uniform", "normal", "constant"]
    scale: float
    shape: tuple[int, ...]

    def fill_tensor(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            if self.kind == "uniform":
                return x.uniform_(-self.scale, self.scale)
            return x.normal_(0, self.scale) if self.kind == "normal" else x.fill_(self.scale)


def uniform(bound: float, *shape: int) -> Initializer:
    return Initializer("uniform", bound, shape)


def normal(standard_deviation: float, *shape: int) -> Initializer:
    return Initializer("normal", standard_deviation, shape)


def constant(value: float, *shape: int) -> Initializer:
    return Initializer("constant", value, shape)


class WeightGroup(nn.Module):
    """Holds the weights of one layer. The model reads them, but never calls this module."""

    def __init__(self) -> None:
        super().__init__()
        self._initializers: dict[str, Initializer] = {}

    def add_weight(self, name: str, initializer: Initializer, learned: bool = True) -> None:
        """Each dot in `name` separates a submodule. A weight that is not `learned` is a buffer."""
        child, _, remainder = name.partition(".")
        if remainder:
            if child not in self._modules:
                self.add_module(child, WeightGroup())
            getattr(self, child).add_weight(remainder, initializer, learned)
            return
        self._initializers[name] = initializer
        value = initializer.fill_tensor(torch.empty(initializer.shape))
        if learned:
            self.register_parameter(name, nn.Parameter(value))
        else:
            self.register_buffer(name, value)

    def reset_parameters(self) -> None:
        """Reinitialize the parameters and buffers of this module and its submodules."""
        for name, initializer in self._initializers.items():
            if name not in self._parameters and name not in self._buffers:
                raise GnnspecError(
                    f"cannot reset `{name}`: remove its parametrization or pruning first"
                )
            initializer.fill_tensor(getattr(self, name))
        for child in self.children():
            if isinstance(child, WeightGroup):
                child.reset_parameters()


def apply_submodule_hooks(parent: nn.Module, required_mode: bool | None) -> None:
    """Run the hooks that recompute weights, and raise for any setting that would be ignored.

    Each submodule other than a batch norm must have `training == required_mode`, unless it is None.
    """
    for name, module in parent._modules.items():
        if module is None or name == "parametrizations":  # Run on weight access.
            continue
        if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
            raise _make_hook_error(name)
        if module._forward_pre_hooks:
            for hook in module._forward_pre_hooks.values():
                if not isinstance(hook, _WEIGHT_HOOK_TYPES):
                    raise _make_hook_error(name)
                hook(module, ())
        if (
            module.training != required_mode
            and required_mode is not None
            and "running_mean" not in module._buffers
        ):
            raise GnnspecError(
                f"the submodule `{name}` has training={module.training}, but dropout follows the"
                f" model, which has training={required_mode}; only a batch norm has its own mode"
            )
        if module._modules:
            apply_submodule_hooks(module, required_mode)


def _make_hook_error(name: str) -> GnnspecError:
    return GnnspecError(
        f"the submodule `{name}` only holds weights and is never called, so its hook would not run;"
        " register the hook on the model or on a parameter, or declare the value as an `output`"
    )
