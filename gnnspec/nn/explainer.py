"""Makes the edge masks of PyG's `Explainer` act on a compiled model.

PyG sets a mask on each `MessagePassing` instance in `model.modules()`, and offers no other hook.
A compiled model has none, so it lists proxies when PyG's mask functions are the caller. While a
proxy holds a mask, a forward hook replaces the outputs with those of a masked replica.
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gnnspec.compiler.passes.attribution import count_hops, relax_inputs
from gnnspec.errors import GnnspecError
from gnnspec.nn.loading import build_replica
from gnnspec.nn.module import Model

_MASK_FUNCTIONS = ("set_masks", "clear_masks", "_num_hops")
_UNBOUNDED_HOP_COUNT = 64
_RECEIVERS: "WeakKeyDictionary[nn.Module, nn.Module]" = WeakKeyDictionary()


def list_mask_receivers(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Yield one proxy module per hop if PyG's explainer is listing the modules of `model`."""
    if "torch_geometric.explain" not in sys.modules or torch.compiler.is_compiling():
        return
    frame = sys._getframe(1)
    while frame.f_code.co_name in ("named_modules", "modules") and frame.f_back:
        frame = frame.f_back
    if not frame.f_globals.get("__name__", "").startswith("torch_geometric.explain"):
        return
    if frame.f_code.co_name == "set_hetero_masks":
        raise _make_unsupported_error("per-type edge masks")
    if frame.f_code.co_name in _MASK_FUNCTIONS:
        if model not in _RECEIVERS:
            _RECEIVERS[model] = _define_receiver_class()(model)
        receiver: Any = _RECEIVERS[model]
        receiver.register_hook(model, frame.f_code.co_name == "set_masks")
        yield from [("edge_mask", receiver)] * receiver.hop_count


def _make_unsupported_error(subject: str) -> GnnspecError:
    return GnnspecError(
        f"PyG's `Explainer` cannot apply {subject} to a compiled model\n"
        "help: use `gnnspec attribute`, or explain the node features only"
    )


@cache
def _define_receiver_class() -> Any:
    class MaskReceiver(sys.modules["torch_geometric.nn"].MessagePassing):  # type: ignore[misc]
        def __init__(self, model: Model) -> None:
            super().__init__()
            self._masked_model = _MaskedModel(model)
            self._hook: Any = None
            self.hop_count = self._masked_model.hop_count

        def register_hook(self, model: Model, is_enabled: bool) -> None:
            if self._hook:
                self._hook.remove()
            self._hook = is_enabled and model.register_forward_hook(
                self._replace_outputs, with_kwargs=True
            )

        def _replace_outputs(self, model: Model, args: Any, kwargs: Any, outputs: Any) -> Any:
            mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
            feed = args[0] if args else next(iter(kwargs.values()))
            return self._masked_model.compute_outputs(model, feed, mask)

    return MaskReceiver


class _MaskedModel:
    def __init__(self, model: Model) -> None:
        if not hasattr(model, "program"):
            raise _make_unsupported_error("an edge mask without the spec")
        self._program = relax_inputs(model.program, attributes=False)
        added_inputs = self._program.interface.inputs[len(model.interface.inputs) :]
        if len(added_inputs) != 1:
            raise _make_unsupported_error(f"one edge mask for {len(added_inputs)} edge sets")
        self._mask_name = added_inputs[0].name
        self._replica: Model | None = None
        hop_count = count_hops(model.program.roots)
        self.hop_count = _UNBOUNDED_HOP_COUNT if hop_count is None else hop_count

    def compute_outputs(self, model: Model, feed: Any, mask: Tensor) -> dict[str, Tensor]:
        if self._replica is None:
            self._replica = build_replica(self._program, model)
        feed = {**model._convert_feed(feed), self._mask_name: mask.reshape(-1, 1)}
        outputs: dict[str, Tensor] = self._replica.train(model.training)(feed)
        return outputs
