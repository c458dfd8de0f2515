"""Weight updates with torch's functional API; the optimizer classes take a second to import."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from gnnspec.core.settings import Adam, Cosine, Plateau, Settings, Step, WeightGroup
from gnnspec.errors import GnnspecError
from gnnspec.training.soap import Eigenbasis, should_refresh_bases

_INITIAL_LOSS_SCALE = 4096.0
_GROWTH_INTERVAL = 200
"""The loss scale doubles after this many consecutive steps with finite gradients."""


@dataclass(frozen=True)
class _ParameterGroup:
    lr: float
    weight_decay: float
    names: list[str]


class Optimizer:
    """Keeps all of its state on the device, so that `step` can be captured in a CUDA graph."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device) -> None:
        self._options = settings.optimizer
        self._max_gradient_norm = settings.clip
        self._weights = dict(model.named_parameters())
        self._groups = _build_parameter_groups(list(self._weights), settings)
        self._learning_rates = [torch.tensor(group.lr, device=device) for group in self._groups]
        self._lr_scale = 1.0
        self.state: dict[str, Tensor] = {}
        """Updated in place, so a checkpoint can be copied into it."""
        for name, weight in self._weights.items():
            self.state[f"mean/{name}"] = torch.zeros_like(weight)
            if isinstance(self._options, Adam):
                self.state[f"square/{name}"] = torch.zeros_like(weight)
                self.state[f"steps/{name}"] = weight.new_zeros(())
        self._eigenbases = {
            name: Eigenbasis(weight.detach())
            for name, weight in self._weights.items()
            if self._options.kind == "soap" and weight.dim() == 2
        }
        for name, eigenbasis in self._eigenbases.items():
            for axis, basis in eigenbasis.bases.items():
                self.state[f"basis_{axis}/{name}"] = basis
                self.state[f"covariance_{axis}/{name}"] = eigenbasis.covariances[axis]
        if settings.precision == "float16":
            self.state["loss_scale"] = torch.tensor(_INITIAL_LOSS_SCALE, device=device)
            self.state["growth_tracker"] = torch.zeros((), dtype=torch.int32, device=device)
        self.loss_scale = self.state.get("loss_scale")
        """The loss scale for gradient computation, or None if the loss is not scaled."""
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)
        """The epoch's loss sum, and the step count starting at the first non-finite step."""
        self._loss_sum, self._failed_step_count = self.totals.unbind()

    def begin_epoch(self, lr_scale: float) -> None:
        self.totals.zero_()
        if lr_scale != self._lr_scale:
            self._lr_scale = lr_scale
            for group, lr in zip(self._groups, self._learning_rates, strict=True):
                lr.fill_(group.lr * lr_scale)

    def begin_step(self, step: int) -> None:
        """Refresh the eigenbases if the 0-based `step` requires it. Synchronizes with the host."""
        if should_refresh_bases(step):
            for name, eigenbasis in self._eigenbases.items():
                eigenbasis.refresh_bases(self.state[f"mean/{name}"], self.state[f"square/{name}"])

    def clear_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    @torch.no_grad()
    def step(self, loss: Tensor) -> None:
        """Apply the gradients. After a non-finite step, no step of the epoch changes a weight."""
        gradients = {
            name: weight.grad for name, weight in self._weights.items() if weight.grad is not None
        }
        if self.loss_scale is not None:
            torch._foreach_mul_(list(gradients.values()), self.loss_scale.reciprocal())
        norm = torch.stack(torch._foreach_norm(list(gradients.values()))).norm()
        # `x * 0` is NaN if `x` is non-finite, and the count is nonzero after a failed step.
        should_skip = (norm + loss) * 0 != self._failed_step_count
        has_failed = should_skip
        if self.loss_scale is not None:
            # An overflowed gradient is not an error while the loss scale can still be reduced.
            has_failed = (loss * 0 != self._failed_step_count) | (
                should_skip & (self.loss_scale <= 1)
            )
        found_inf = should_skip.float()
        self._failed_step_count.add_(has_failed)
        self._loss_sum.add_(loss)
        if self._max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(
                self._weights.values(), self._max_gradient_norm, norm, True
            )
        for group, lr in zip(self._groups, self._learning_rates, strict=True):
            plain, matrices = (
                {
                    name: gradients[name]
                    for name in group.names
                    if name in gradients and (name in self._eigenbases) == is_rotated
                }
                for is_rotated in (False, True)
            )
            if plain:
                weights: list[Tensor] = [self._weights[name] for name in plain]
                self._update_weights(weights, plain, lr, group.weight_decay, found_inf)
            if matrices:
                self._apply_soap_update(matrices, lr, group.weight_decay, found_inf)
        if self.loss_scale is not None:
            torch._amp_update_scale_(
                self.loss_scale, self.state["growth_tracker"], found_inf, 2.0, 0.5, _GROWTH_INTERVAL
            )

    def _apply_soap_update(
        self, gradients: dict[str, Tensor], lr: Tensor, weight_decay: float, found_inf: Tensor
    ) -> None:
        projected, is_skipped = {}, found_inf.bool()
        for name, gradient in gradients.items():
            self._eigenbases[name].accumulate_covariances(gradient.masked_fill(is_skipped, 0))
            projected[name] = self._eigenbases[name].project_to_eigenbasis(gradient)
        updates = [torch.zeros_like(x) for x in projected.values()]
        self._update_weights(updates, projected, lr, 0.0, found_inf)
        weights: list[Tensor] = [self._weights[name] for name in gradients]
        if weight_decay:
            torch._foreach_mul_(weights, 1 - lr * weight_decay * (1 - found_inf))
        for name, weight, update in zip(gradients, weights, updates, strict=True):
            weight.add_(self._eigenbases[name].project_from_eigenbasis(update))

    def _update_weights(
        self,
        weights: list[Tensor],
        gradients: dict[str, Tensor],
        lr: Tensor,
        weight_decay: float,
        found_inf: Tensor,
    ) -> None:
        def get_state(state_name: str) -> list[Tensor]:
            return [self.state[f"{state_name}/{name}"] for name in gradients]

        options = self._options
        if isinstance(options, Adam):
            adam(
                weights,
                list(gradients.values()),
                get_state("mean"),
                get_state("square"),
                [],
                get_state("steps"),
                fused=True,
                capturable=lr.is_cuda,
                found_inf=found_inf,
                decoupled_weight_decay=options.kind != "adam",
                amsgrad=False,
                beta1=options.beta1,
                beta2=options.beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=options.eps,
                maximize=False,
            )
        else:
            sgd(
                weights,
                list(gradients.values()),
                [*get_state("mean")],
                fused=True,
                found_inf=found_inf,
                weight_decay=weight_decay,
                momentum=options.momentum,
                lr=lr,
                dampening=0,
                nesterov=False,
                maximize=False,
            )


def compute_lr_scale(
    settings: Settings, epoch: int, previous_scale: float, epochs_since_best: int
) -> float:
    """Return the learning rate multiplier for the 1-based `epoch`.

    `previous_scale` is the previous epoch's multiplier, and `epochs_since_best` is the number of
    epochs without improvement.
    """
    match settings.lr_schedule:
        case Cosine(warmup=warmup) if epoch <= warmup:
            return epoch / warmup
        case Cosine(warmup=warmup):
            return (1 + math.cos(math.pi * (epoch - 1 - warmup) / (settings.epochs - warmup))) / 2
        case Step(every=every, factor=factor):
            return factor ** ((epoch - 1) // every)
        case Plateau(patience=patience, factor=factor) if (
            epochs_since_best and epochs_since_best % patience == 0
        ):
            return previous_scale * factor
    return previous_scale


def _build_parameter_groups(names: list[str], settings: Settings) -> list[_ParameterGroup]:
    """Assign each weight in `names` to the first group whose pattern matches it."""
    default = settings.optimizer
    groups: list[_ParameterGroup] = []
    unmatched = names
    for group in (*settings.groups, WeightGroup(pattern="*")):
        matched = [name for name in unmatched if fnmatchcase(name, group.pattern)]
        if not matched and len(groups) < len(settings.groups):
            preview = ", ".join(unmatched[:20]) + (", ..." if len(unmatched) > 20 else "")
            raise GnnspecError(
                f'in `groups`, the pattern "{group.pattern}" matches no weight\n'
                f"help: weights not matched by an earlier group: {preview or 'none'}"
            )
        unmatched = [name for name in unmatched if not fnmatchcase(name, group.pattern)]
        lr = default.lr if group.lr is None else group.lr
        decay = default.weight_decay if group.weight_decay is None else group.weight_decay
        groups.append(_ParameterGroup(lr, decay, matched))
    return groups
