"""The prepared graph: a feed's validated structure, and the values that a model derives from it."""

import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gnnspec.kernels.index import Index
from gnnspec.kernels.library import assert_all, mark_constant_result, register_index
from gnnspec.nn.sets import Domain, Edges
from gnnspec.nn.sparse import SparseRows, maybe_convert_to_sparse
from gnnspec.nn.storage import has_numpy_alias, is_storage_unwritten, watch_storage

PREPARED_KEY = "gnnspec.prepared"


def _get_version(x: Tensor) -> int:
    """The version counter of `x`, which counts in-place writes. Inference tensors have none."""
    return 0 if torch.compiler.is_compiling() or x.is_inference() else x._version


class PreparedGraph:
    """A pytree node. Its cached values (CSR forms, sparse features) are rebuilt instead of stored.

    `key` identifies the code that computed `fields`, and `anchor` has their device and float dtype.
    `inputs` are private copies of the index, batch and count inputs.
    """

    flat_form: tuple[list[Any], str] | None = None
    """The leaves and layout that the graph was unflattened from."""

    def __init__(
        self,
        key: str,
        anchor: Tensor,
        inputs: dict[str, Tensor],
        domains: dict[str, Domain],
        fields: SimpleNamespace,
    ) -> None:
        self.key, self.anchor, self.inputs = key, anchor, inputs
        self.domains, self.fields = domains, fields
        self.is_unflattened = False
        """Whether a pytree map may have separated `inputs` from the feed's equal tensors."""
        self._versions = {name: _get_version(x) for name, x in inputs.items()}
        self._snapshots: dict[str, Tensor] = {}
        self._validated_inputs: dict[str, tuple[Tensor, int]] = {}
        self._equal_inputs: dict[str, tuple[Tensor, int]] = {}
        self._sparse_inputs: dict[str, tuple[Tensor, int, Tensor | SparseRows]] = {}

    def is_compatible(self, key: str, anchor: Tensor) -> bool:
        return (
            key == self.key
            and anchor.dtype == self.anchor.dtype
            and anchor.device == self.anchor.device
        )

    def snapshot_inputs(self) -> None:
        """Copy `inputs`, to detect writes that bypass the version counter (NumPy, `.data`)."""
        self._snapshots = {name: x.clone() for name, x in self.inputs.items() if not x.is_meta}
        for x in self.inputs.values():
            watch_storage(x)

    def _is_input_mutated(self, name: str) -> bool:
        x = self.inputs[name]
        if _get_version(x) != self._versions[name]:
            return True
        if name not in self._snapshots or not x.is_cpu or is_storage_unwritten(x):
            return False
        with torch._C._DisableFuncTorch():
            if is_equal := torch.equal(x, self._snapshots[name]):
                watch_storage(x)
            return not is_equal

    def has_input(self, name: str, value: Any, by_value: bool) -> bool:
        """Whether the graph was built from `value`. Unless `by_value`, no element is read."""
        x = self.inputs.get(name)
        if x is None or not isinstance(value, Tensor):
            return x is value
        if torch.compiler.is_compiling():
            message = f"`{name}` differs from the prepared graph; call `prepare` again"
            if value is x and name in self._snapshots:
                assert_all(x == self._snapshots[name], message)
            elif value is not x and self.is_unflattened and value.shape == x.shape:
                assert_all(value == x, message)
                return True
            return value is x
        if self._is_input_mutated(name):
            return False
        equal_input, version = self._equal_inputs.get(name, (x, None))
        if value is x or (value is equal_input and _get_version(value) == version):
            return True
        if not by_value or value.device != x.device or value.dtype != x.dtype or x.is_meta:
            return False
        if (is_equal := torch.equal(value, x)) and self.is_unflattened and not value.is_inference():
            self._equal_inputs[name] = value, value._version
        return is_equal

    def cache_validated_inputs(self, tensors: Mapping[str, Tensor]) -> None:
        if not any(x.is_inference() for x in tensors.values()):
            self._validated_inputs = {name: (x, x._version) for name, x in tensors.items()}

    def get_validated_inputs(self, feed: Mapping[str, Any]) -> dict[str, Tensor] | None:
        """The cached inputs, unless `feed` replaces one or one was edited in place."""
        tensors = {}
        for name, (x, version) in self._validated_inputs.items():
            if feed.get(name) is not x or x._version != version:
                return None
            tensors[name] = x
        return None if any(map(self._is_input_mutated, self._snapshots)) else tensors or None

    def cache_sparse_input(self, name: str, x: Tensor) -> None:
        if not x.is_inference():
            result = maybe_convert_to_sparse(x)
            self._sparse_inputs[name] = x, x._version, result
            if result is not x:
                watch_storage(x)

    def get_sparse_input(self, name: str, x: Tensor, checks_aliases: bool) -> Tensor | SparseRows:
        if torch.compiler.is_compiling() or x.requires_grad:
            return x
        source, version, result = self._sparse_inputs.get(name, (None, 0, x))
        is_current = source is x and x._version == version
        if is_current and (result is x or not checks_aliases or is_storage_unwritten(x)):
            return result
        if (
            is_current
            and not has_numpy_alias(x)
            and not torch._C._are_functorch_transforms_active()
        ):
            self.cache_sparse_input(name, x)
            return self._sparse_inputs[name][2]
        return maybe_convert_to_sparse(x)

    def register_indices(self) -> None:
        """Let custom operators look up the cached values of this graph's indices by tensor."""
        for value in (*self.domains.values(), *vars(self.fields).values()):
            for index in vars(value).values() if isinstance(value, Domain) else (value,):
                if isinstance(index, Index):
                    register_index(index)

    def __getstate__(self) -> tuple[list[Tensor], str]:
        is_intact = torch.compiler.is_compiling() or not any(
            map(self._is_input_mutated, self.inputs)
        )
        encoder = _Encoder()
        state_fields = self.anchor, self.inputs, self.domains, vars(self.fields)
        roots = [encoder.encode_value(state_field) for state_field in state_fields]
        return encoder.tensors, json.dumps([self.key if is_intact else "", roots, encoder.records])

    def __setstate__(self, state: tuple[Sequence[Tensor], str]) -> None:
        key, roots, records = _parse_layout(state[1])
        values = _decode_records(records, state[0])
        anchor, inputs, domains, fields = (values[number] for number in roots)
        fields = SimpleNamespace(**fields, dtype=anchor.dtype)
        PreparedGraph.__init__(self, key, anchor, inputs, domains, fields)
        if not torch.compiler.is_compiling():
            self.register_indices()


class _Encoder:
    """Flattens objects to `tensors` and JSON `records`, and preserves sharing among them.

    A row count is the shape of an empty tensor, so `torch.export` can make it dynamic.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.records: list[list[Any]] = []
        self._numbers: dict[int, tuple[int, object]] = {}

    def encode_value(self, value: Any) -> int:
        """Return the index of the record that describes `value`."""
        if id(value) not in self._numbers:
            record = self._make_record(value)
            self._numbers[id(value)] = len(self.records), value
            self.records.append(record)
        return self._numbers[id(value)][0]

    def _make_record(self, value: Any) -> list[Any]:
        components: Sequence[Any]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ["tensor", len(self.tensors) - 1]
        if isinstance(value, Mapping):
            items = ((name, x) for name, x in value.items() if not isinstance(x, torch.dtype))
            return ["dict", {name: self.encode_value(x) for name, x in items}]
        if isinstance(value, Index):
            kind, components = "index", (value.positions, _encode_count(value.group_count, value))
        elif isinstance(value, Edges):
            kind, components = "edges", (value.src, value.dst, value.origin, value.loop_free)
        elif isinstance(value, Domain):
            kind, components = "domain", (_encode_count(value.count, value), value.origin)
        else:
            return ["literal", value]
        return [kind, [self.encode_value(component) for component in components]]


def _encode_count(count: int, like: Index | Domain) -> Tensor:
    return torch.empty(count, 0, dtype=like.dtype, device=like.device)


@mark_constant_result
def _parse_layout(layout: str) -> Any:
    return json.loads(layout)


def _decode_records(records: list[list[Any]], tensors: Sequence[Tensor]) -> list[Any]:
    values: list[Any] = []
    for kind, content in records:
        match kind, [values[number] for number in content] if isinstance(content, list) else ():
            case "tensor", _:
                values.append(tensors[content])
            case "dict", _:
                values.append({name: values[number] for name, number in content.items()})
            case "index", [positions, count]:
                values.append(Index(positions, count.shape[0], count.dtype))
            case "edges", components:
                values.append(Edges(*components))
            case "domain", [count, origin]:
                values.append(Domain(count.shape[0], count.device, count.dtype, origin))
            case _:
                values.append(content)
    return values


def _flatten_graph(graph: PreparedGraph) -> tuple[list[Any], str]:
    if graph.flat_form is not None:
        return graph.flat_form
    with torch._C._DisableFuncTorch():  # A transform wraps each leaf after flattening.
        tensors, layout = graph.__getstate__()
        # Detach `inputs`: a tracer would deduplicate a tensor shared with the feed and omit the
        # equality check.
        input_ids = set(map(id, graph.inputs.values()))
        return [x.detach() if id(x) in input_ids else x for x in tensors], layout


def _flatten_graph_with_keys(graph: PreparedGraph) -> tuple[list[tuple[Any, Any]], str]:
    leaves, layout = _flatten_graph(graph)
    return [(pytree.SequenceKey(number), x) for number, x in enumerate(leaves)], layout


def _unflatten_graph(leaves: Any, layout: str) -> PreparedGraph:
    graph, leaves = object.__new__(PreparedGraph), list(leaves)
    # A pytree may hold any leaves, such as the shape specifications of `torch.export`.
    if all(isinstance(x, Tensor) for x in leaves):
        graph.__setstate__((leaves, layout))
        graph.is_unflattened = True
    graph.flat_form = leaves, layout
    return graph


pytree.register_pytree_node(
    PreparedGraph,
    _flatten_graph,
    _unflatten_graph,
    serialized_type_name="gnnspec.PreparedGraph",
    flatten_with_keys_fn=_flatten_graph_with_keys,
)
torch.serialization.add_safe_globals([PreparedGraph])
