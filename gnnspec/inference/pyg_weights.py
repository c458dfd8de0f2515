"""Loads the `state_dict` of a PyG model into a compiled model, without importing PyG.

Both sides are split into layers, which are paired by kind and weight shapes, and then by order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gnnspec.data.encoding import Vocabulary, build_identity_encoding
from gnnspec.data.table import format_list
from gnnspec.errors import GnnspecError
from gnnspec.inference.records import ServingConfig
from gnnspec.nn.module import Model

_LINEAR = {"weight": "weight", "bias": "bias"}
_SAGE = {
    "update_linear.weight": "lin_l.weight",
    "update_linear.bias": "lin_l.bias",
    "update_linear_2.weight": "lin_r.weight",
}
_GAT = {
    "h_linear.weight": "lin.weight",
    "sender_param": "att_src",
    "receiver_param": "att_dst",
    "score_EdgeHeads.result_linear.weight": "lin_edge.weight",
    "score_param": "att_edge",
    "result_Attend.result_param": "bias",
}
_GATV2 = {
    **{f"sender_linear.{name}": f"lin_l.{name}" for name in _LINEAR},
    **{f"receiver_linear.{name}": f"lin_r.{name}" for name in _LINEAR},
    "pair_EdgeHeads.result_linear.weight": "lin_edge.weight",
    "score_param": "att",
    "result_Attend.result_param": "bias",
}
_CELL = {name: name for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")}
_PYG_NAMES: dict[str, dict[str, str]] = {
    "GCN": {"h_linear.weight": "lin.weight", "result_param": "bias"},
    "SAGE": _SAGE,
    "SAGEPool": {f"result_SAGE.{name}": key for name, key in _SAGE.items()}
    | {f"pooled_linear.{name}": f"lin.{name}" for name in _LINEAR},
    "GATWithAttention": _GAT,
    "GATv2WithAttention": _GATV2,
    "Cheb": {"result_linear.weight": "lins.weight", "result_linear.bias": "bias"},
    "GCNII": {"result_linear.weight": "weight1"},
    "GIN": {"own_param": "eps", **{f"sent_linear.{name}": f"lin.{name}" for name in _LINEAR}},
    "linear": _LINEAR,
    "embed": {"weight": "weight"},
    "layer_norm": _LINEAR,
    "batch_norm": _LINEAR | {name: name for name in ("running_mean", "running_var")},
    "gru_cell": _CELL,
    "lstm_cell": _CELL,
}
"""For each layer and built-in, the PyG key of each weight."""
_LAYER_PATTERN = re.compile(rf"(?:^|_)({'|'.join(_PYG_NAMES)})(?:_\d+)?$")
_MLP_PATTERN = re.compile(r"(.*mlp(?:_\d+)?)\.(weight|bias)_(\d+)")
_CHEB_PATTERN = re.compile(r"(.*)lins\.\d+\.weight")
_MODULE_PATTERN = re.compile(r"(.*?)\.?(?:(?<![^.])(lin(?:_l|_r|_edge|s)?)\.)?([^.]+)")
_CONVOLUTION_KEYS = ("bias", "eps", "att", "att_src", "lin_l.weight")
"""A module with one of these keys is one layer, including its `lin` submodules."""


@dataclass
class _Layer:
    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Keyed by PyG weight name, relative to the layer."""
    is_inner: bool = False
    """Whether the layer is part of the `nn` of a `GINConv` or an `EdgeConv`."""

    @property
    def signature(self) -> frozenset[tuple[str, tuple[int, ...], bool]]:
        return frozenset((key, tuple(x.shape), self.is_inner) for key, x in self.tensors.items())

    def describe_layer(self) -> str:
        shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in self.tensors.items())
        return f"`{self.name}` ({shapes})"


def load_pyg_weights(
    model: Model,
    weights: Mapping[str, Tensor] | torch.nn.Module | str | PathLike[str],
    *,
    layers: Mapping[str, str] | None = None,
    class_names: Sequence[object] | Mapping[str, Sequence[object]] | None = None,
) -> dict[str, str]:
    """Copy `weights`, a PyG module, its `state_dict` or a safetensors file, into `model`.

    Returns the PyG module of each layer of `model`. `layers` fixes some of these pairs.
    `class_names` names the classes of the target, or of each class attribute, for `export`.
    Nothing is modified unless every tensor on both sides is paired.
    """
    targets, sources = _split_model(model), _split_state_dict(_read_state_dict(weights))
    pairs = list(_match_layers(targets, sources, layers or {}))
    if class_names is not None:
        model.extra = model.extra | _build_serving_config(model, class_names)
    with torch.no_grad():
        for target, source in pairs:
            for key, tensor in target.tensors.items():
                tensor.copy_(source.tensors[key])
    model.trained = True
    return {target.name: source.name for target, source in pairs}


def _read_state_dict(weights: Any) -> Mapping[str, Tensor]:
    if isinstance(weights, str | PathLike):
        try:
            return safetensors.torch.load(Path(weights).read_bytes())
        except safetensors.SafetensorError:
            raise GnnspecError(
                f"{weights} is not a safetensors file, and pickle files are not supported\n"
                "help: pass the result of `torch.load(path, weights_only=True)`"
            ) from None
    state = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise GnnspecError(
            "`weights` must be a module, a `state_dict` or a safetensors file"
            f", got {type(weights).__name__}"
        )
    return state


def _split_model(model: Model) -> dict[str, _Layer]:
    """Return the layers in source order. Scaling buffers are excluded and keep their values."""
    result: dict[str, _Layer] = {}
    state = model.state_dict()
    for weight in model.program.weights.values():
        if not weight.learned and weight.name.startswith("scaling"):
            continue
        name, key = _locate_weight(weight.name)
        is_inner = bool(re.search(r"(GIN|EdgeConv)(_\d+)?\.\w*mlp", name))
        result.setdefault(name, _Layer(name, is_inner=is_inner)).tensors[key] = state[weight.name]
    return result


def _locate_weight(name: str) -> tuple[str, str]:
    """Return the layer of the weight `name`, and its PyG key within that layer."""
    if match := _MLP_PATTERN.fullmatch(name):
        return f"{match[1]}.{match[3]}", match[2]
    segments = name.split(".")
    for index, segment in enumerate(segments, 1):
        kind = _LAYER_PATTERN.search(segment)
        if kind and (key := _PYG_NAMES[kind[1]].get(".".join(segments[index:]))):
            return ".".join(segments[:index]), key
    owner, _, key = name.rpartition(".")
    return (owner, key) if owner else (name, "")


def _split_state_dict(state: Mapping[str, Tensor]) -> dict[str, _Layer]:
    """Return the layers in natural name order, since a safetensors file stores no order."""
    tensors = {key: state[key] for key in sorted(state, key=_get_natural_sort_key)}
    chebyshev_terms = defaultdict(list)
    for key in list(tensors):
        # `MLP` also has `lins`, but no bias of its own.
        if (match := _CHEB_PATTERN.fullmatch(key)) and f"{match[1]}bias" in tensors:
            chebyshev_terms[f"{match[1]}lins.weight"].append(tensors.pop(key))
    tensors |= {key: torch.cat(terms, dim=1) for key, terms in chebyshev_terms.items()}
    result: dict[str, _Layer] = {}
    for full_key, tensor in tensors.items():
        if (match := _MODULE_PATTERN.fullmatch(full_key)) is None:
            raise GnnspecError(f"`{full_key}` is not the name of a weight")
        name, submodule, key = match.groups()
        prefix = f"{name}." if name else ""
        if submodule and any(prefix + marker in tensors for marker in _CONVOLUTION_KEYS):
            key = f"{submodule}.{key}"
        elif submodule:
            name = prefix + submodule
        if key != "num_batches_tracked":
            layer = result.setdefault(name, _Layer(name, is_inner="nn" in name.split(".")))
            layer.tensors[key] = _convert_layout(key, tensor)
    return dict(sorted(result.items(), key=lambda item: _get_natural_sort_key(item[0])))


def _convert_layout(key: str, tensor: Tensor) -> Tensor:
    if key in ("att", "att_src", "att_dst", "att_edge"):
        return tensor.squeeze(0)
    return tensor.t() if key == "weight1" else tensor


def _get_natural_sort_key(name: str) -> list[str]:
    return [token.zfill(20) if token.isdigit() else token for token in re.split(r"(\d+)", name)]


def _match_layers(
    targets: dict[str, _Layer], sources: dict[str, _Layer], explicit_pairs: Mapping[str, str]
) -> Iterator[tuple[_Layer, _Layer]]:
    if not any("eps" in layer.tensors for layer in targets.values()):
        # `GINConv` stores `eps` even if it is not learned.
        for name, layer in list(sources.items()):
            if "eps" in layer.tensors and not layer.tensors["eps"].any():
                del layer.tensors["eps"]
            if not layer.tensors:
                del sources[name]
    for target_name, source_name in explicit_pairs.items():
        for name, layers in ((target_name, targets), (source_name, sources)):
            if name not in layers:
                raise GnnspecError(
                    f"`layers` names `{name}`; choose from {format_list(layers, 30)}"
                )
        target, source = targets.pop(target_name), sources.pop(source_name)
        source.is_inner = target.is_inner
        if target.signature != source.signature:
            raise GnnspecError(
                f"{target.describe_layer()} does not match {source.describe_layer()}"
            )
        yield target, source
    groups: dict[object, tuple[list[_Layer], list[_Layer]]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate((targets, sources)):
        for layer in layers.values():
            groups[layer.signature][side].append(layer)
    if unmatched_groups := [group for group in groups.values() if len(group[0]) != len(group[1])]:
        target_text, source_text = (
            "; ".join(layer.describe_layer() for group in unmatched_groups for layer in group[side])
            or "none"
            for side in (0, 1)
        )
        raise GnnspecError(
            "the layers of the spec and of the PyG weights differ in kind, shape or count\n"
            f"  in the spec: {target_text}\n  in the PyG weights: {source_text}"
        )
    for target_group, source_group in groups.values():
        if len({re.sub(r"\d+", "", layer.name) for layer in source_group}) > 1:
            names = format_list((layer.name for layer in source_group), 30)
            raise GnnspecError(
                f"the PyG layers {names} have equal shapes, and cannot be ordered by name\n"
                f'help: pass `layers={{"{target_group[0].name}": "{source_group[0].name}", ...}}`'
            )
        yield from zip(target_group, source_group, strict=True)


def _build_serving_config(
    model: Model, class_names: Sequence[object] | Mapping[str, Sequence[object]]
) -> dict[str, Any]:
    program = model.program
    encoding = build_identity_encoding(program.schema, program.interface)
    predicted = [
        target.attribute
        for target in program.targets
        if target.attribute and target.attribute.classes
    ]
    if not isinstance(class_names, Mapping):
        if len(predicted) != 1:
            raise GnnspecError(
                "a list of `class_names` requires exactly one `class` target, "
                f"got {len(predicted)}\n"
                "help: add `train { predict SET.ATTRIBUTE from OUTPUT }`, or pass a dict"
            )
        class_names = {predicted[0].tensor: class_names}
    vocabularies = dict(encoding.vocabularies)
    default_names = {attribute.tensor: range(attribute.classes or 0) for attribute in predicted}
    for tensor, values in {**default_names, **class_names}.items():
        attribute, names = program.schema.attributes.get(tensor), tuple(map(str, values))
        if attribute is None or not attribute.classes:
            raise GnnspecError(f"`class_names` names `{tensor}`, which is not a class attribute")
        if not len(names) == len(set(names)) == attribute.classes:
            raise GnnspecError(
                f"`{tensor}` requires {attribute.classes} distinct class names"
                f", got {len(names)} names, of which {len(set(names))} are distinct"
            )
        vocabularies[tensor] = Vocabulary(names=names, size=len(names))
    return ServingConfig(
        encoding=encoding.model_copy(update={"vocabularies": vocabularies}),
        window=program.settings.window,
        top_k=program.settings.top_k,
    ).model_dump(mode="json")
