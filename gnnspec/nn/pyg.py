"""Reads a model's inputs from PyG's `Data`, `Batch` and `HeteroData`, without importing PyG."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnspec.errors import InputError
from gnnspec.runtime.binding import (
    PYG_EDGE_COLUMNS,
    PYG_NODE_COLUMNS,
    Binding,
    ColumnConflictError,
    ColumnRequest,
    bind_attributes,
    lookup_class_codes,
    normalize_name,
)
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input

_SAMPLE_KEYS = ("batch_size", "input_id", "num_sampled_nodes", "num_sampled_edges")
_INTEGER = re.compile(r"-?\d+")


def convert_pyg_data(
    data: Any, inputs: tuple[Input, ...], extra: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Build a feed as training does, with the binding and vocabularies stored in `extra`."""
    encoding = (extra or {}).get("encoding") or {}
    binding = Binding()
    binding.merge_decisions(encoding.get("binding", {}))
    edge_sets = {input_spec.set: input_spec for input_spec in inputs if input_spec.role == "index"}
    feed = {}
    for set_name in dict.fromkeys(input_spec.set for input_spec in inputs):
        store = _find_store(data, set_name, edge_sets.get(set_name))
        attributes = []
        for input_spec in inputs:
            if input_spec.set != set_name or input_spec.name.endswith(RESIDUAL_SUFFIX):
                continue
            if input_spec.role == "attribute" and input_spec.name != f"{set_name}.id":
                attributes.append(input_spec)
            elif (value := _read_structural_input(data, store, input_spec)) is not None:
                feed[input_spec.name] = value
        fallbacks = PYG_EDGE_COLUMNS if set_name in edge_sets else PYG_NODE_COLUMNS
        columns = _bind_tensors(
            store, attributes, {} if set_name == "global" else fallbacks, binding
        )
        for input_spec, keys in zip(attributes, columns, strict=True):
            if keys:
                value = _concatenate_tensors([store[key] for key in keys], input_spec)
                vocabulary = encoding.get("vocabularies", {}).get(input_spec.name)
                feed[input_spec.name] = (
                    _encode_classes(value, input_spec, vocabulary) if input_spec.classes else value
                )
    return feed


def _find_store(data: Any, name: str, index_spec: Input | None) -> Any:
    if not hasattr(data, "edge_types"):
        return data
    if name == "global":
        return data.stores[0]
    if name in data.node_types:
        return data[name]
    relation = name.removesuffix(".pairs")
    for source, label, target in data.edge_types:
        if label == relation and (index_spec is None or (source, target) == index_spec.ends):
            return data[source, label, target]
    available_types = [*data.node_types, *data.edge_types]
    raise InputError(
        f"HeteroData has no node or edge type `{relation}`; available types: {available_types}"
    )


def _read_structural_input(data: Any, store: Any, input_spec: Input) -> Any:
    """Return the value of an index, count, batch, state or id input."""
    match input_spec.role:
        case "index" if input_spec.set.endswith(".pairs"):
            return store.get("edge_label_index")
        case "index":
            if input_spec.reads_degree and any(map(_is_sampled, data.stores)):
                raise InputError(
                    f"the model reads the degrees of `{input_spec.set}`, but this batch is a "
                    "sample of a larger graph, so its edges yield different degrees\n"
                    "help: compute the degrees or normalized edge weights on the full graph before "
                    "sampling, and declare them as attributes in the spec; or train with "
                    "`sampler = neighbors(...)`, which uses full-graph degrees. To use the "
                    "sample's degrees, pass a dict of tensors"
                )
            return store.get("edge_index")
        case "count":
            return getattr(data, "num_graphs", 1) if input_spec.set == "global" else store.num_nodes
        case "batch":
            return store.get("batch", torch.zeros(store.num_nodes, dtype=torch.int64))
        case "state":
            return store.get(input_spec.name.rpartition(".")[2])
    if (ids := store.get("id", store.get("n_id"))) is not None:
        return ids
    # As in training, ids start at 0 in each graph of a batch.
    ids = torch.arange(store.num_nodes)
    return ids - store["ptr"].cpu()[store["batch"].cpu()] if "ptr" in store else ids


def _is_sampled(store: Any) -> bool:
    """Whether `store` has a PyG loader's bookkeeping, or ids from a larger graph."""
    ids = store.get("n_id")
    return any(key in store for key in _SAMPLE_KEYS) or (
        ids is not None and len(ids) > 0 and int(ids.max()) >= len(ids)
    )


def _bind_tensors(
    store: Any,
    attributes: Sequence[Input],
    fallbacks: Mapping[str, Sequence[str]],
    binding: Binding,
) -> list[list[str]]:
    """Return the keys of the tensors that each of `attributes` reads."""
    if not attributes:
        return []
    keys = {normalize_name(key): key for key in store.keys()}  # noqa: SIM118 (`Data` yields pairs)

    def match_columns(name: str) -> list[str]:
        key = name if name in store else keys.get(normalize_name(name))
        return [key] if key else []

    requests = []
    for input_spec in attributes:
        name = input_spec.name.rpartition(".")[2]
        declared_columns = input_spec.columns or (name,)
        if name in store and not all(map(match_columns, declared_columns)):
            declared_columns = (name,)
        kind = "class" if input_spec.classes else "number"
        requests.append(ColumnRequest(name, declared_columns, fallbacks.get(kind, ())))
    try:
        bound = bind_attributes(binding, attributes[0].set, requests, match_columns)
    except ColumnConflictError as error:
        raise InputError(f"{error}\nhelp: store each tensor under its attribute's name") from None
    for input_spec, request in zip(attributes, requests, strict=True):
        if input_spec.columns and not bound[request.attribute]:
            missing_column = next(name for name in input_spec.columns if not match_columns(name))
            raise InputError(
                f"`{input_spec.name}` is read from `{missing_column}`, but the PyG object has only "
                + ", ".join(f"`{key}`" for key in sorted(keys.values()))
            )
    return list(bound.values())


def _concatenate_tensors(values: list[Any], input_spec: Input) -> Any:
    if len(values) == 1:
        return values[0]
    concatenation = torch.column_stack([torch.as_tensor(value) for value in values])
    return (
        concatenation.unflatten(1, input_spec.shape) if len(input_spec.shape) > 1 else concatenation
    )


def _encode_classes(value: Any, input_spec: Input, vocabulary: Mapping[str, Any] | None) -> Tensor:
    """Convert one-hot vectors or categories to the codes of `vocabulary`."""
    categories = _decode_one_hot(torch.as_tensor(value))
    # A tensor cannot hold text, so for text categories it already holds the codes.
    if vocabulary is None or not all(map(_INTEGER.fullmatch, vocabulary["names"])):
        return categories
    is_missing = categories.isnan()
    distinct_categories, inverse = categories.masked_fill(is_missing, 0).unique(return_inverse=True)
    names = [str(int(x)) if x % 1 == 0 else str(x) for x in distinct_categories.tolist()]
    unseen_code, missing_code = (
        -1 if vocabulary[key] is None else vocabulary[key] for key in ("unseen", "missing")
    )
    known_codes = lookup_class_codes(vocabulary["names"], names)
    table = inverse.new_tensor([unseen_code if code < 0 else code for code in known_codes])
    codes: Tensor = table[inverse].masked_fill(is_missing, missing_code)
    if (codes < 0).any():
        raise InputError(
            f"`{input_spec.name}` has the category {categories[codes < 0][0].item()}, "
            "which is not in the training vocabulary and has no fallback code"
        )
    return codes


def _decode_one_hot(value: Tensor) -> Tensor:
    """Convert a one-hot `value`, as stored by PyG datasets, to class indices."""
    if value.dim() == 2 and value.shape[1] > 1:
        class_indices = value.long().argmax(1)
        if torch.equal(value, torch.zeros_like(value).scatter_(1, class_indices[:, None], 1)):
            return class_indices
    return value
