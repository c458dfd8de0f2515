"""The base class of every compiled model."""

import copyreg
import hashlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Span
from gnnspec.errors import InputError
from gnnspec.kernels.index import disable_inference_mode
from gnnspec.nn.anomaly import find_non_finite
from gnnspec.nn.classes import ProgramState, allocate_model
from gnnspec.nn.feed import (
    STRUCTURE_ROLES,
    TrustedFeed,
    check_class_range,
    convert_input,
    convert_to_tensor,
    forward_fill_nans,
    is_redundant_residual,
)
from gnnspec.nn.prepared import PREPARED_KEY, PreparedGraph
from gnnspec.nn.pyg import convert_pyg_data
from gnnspec.nn.sets import Edges, InputGraph
from gnnspec.nn.sparse import get_numpy_view
from gnnspec.nn.weights import Initializer, WeightGroup, apply_submodule_hooks
from gnnspec.runtime import checks
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input, Interface
from gnnspec.runtime.series import uses_trailing_fill

LoadedInputs = tuple[Mapping[str, Any], SimpleNamespace]
MODULE_LISTING_HOOKS: list[Callable[["Model"], Iterator[tuple[str, torch.nn.Module]]]] = []
"""Callbacks that add entries to `Model.named_modules`. See `nn.explainer`."""


class Model(WeightGroup):
    """Takes a dict of tensors by name, or a PyG object, and returns a dict of its outputs."""

    interface: ClassVar[Interface]
    sparse_inputs: ClassVar[tuple[str, ...]] = ()
    reads_training_mode: ClassVar[bool] = False
    """Whether an op other than batch norm, such as dropout, depends on `self.training`."""
    _graph_key: ClassVar[str]
    _imputed_series: ClassVar[tuple[str, ...]]
    program: Program
    """The type-checked IR. Unset on a model imported from an emitted file."""
    optimized: bool

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        code = cls.index_graph.__code__
        identity = cls.interface.inputs, code.co_code, code.co_consts, code.co_names
        cls._graph_key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        cls._imputed_series = tuple(x.name for x in cls.interface.inputs if x.timed and x.gaps)

    def __init__(self) -> None:
        super().__init__()
        self.trained = False
        self.check_values = True
        """If False, no input's elements are read or validated on the host."""
        self.extra: dict[str, Any] = {}
        self._initial_weight_samples: dict[str, Tensor] = {}
        self._graph_cache: list[PreparedGraph] = []
        # Tracks the device and dtype set by `.to()`, even if the model has no parameters.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        self.register_load_state_dict_post_hook(_materialize_anchor)  # type: ignore[no-untyped-call]

    def _get_anchor(self) -> Tensor:
        return self._buffers["_anchor"]  # type: ignore[return-value]  # Faster than `__getattr__`.

    def add_weight(self, name: str, initializer: Initializer, learned: bool = True) -> None:
        super().add_weight(name, initializer, learned)
        if learned:
            self._initial_weight_samples[name] = _subsample_weight(self.get_parameter(name))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        yield from super().named_modules(*args, **kwargs)
        for hook in MODULE_LISTING_HOOKS:
            yield from hook(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.trained = False
        for name in self._initial_weight_samples:
            self._initial_weight_samples[name] = _subsample_weight(self.get_parameter(name))

    @property
    def is_untrained(self) -> bool:
        """Whether the model has parameters and all of them still have their initial values."""
        return (
            not self.trained
            and bool(self._initial_weight_samples)
            and all(
                not initial_sample.is_meta
                and torch.equal(
                    sample := _subsample_weight(self.get_parameter(name)), initial_sample.to(sample)
                )
                for name, initial_sample in self._initial_weight_samples.items()
            )
        )

    def index_graph(self, input_graph: InputGraph) -> SimpleNamespace:
        """Compute all values that depend only on the graph structure."""
        raise NotImplementedError

    def prepare(
        self, feed: Any, *, row_masks: Mapping[str, Tensor] | None = None, loop_free: bool = False
    ) -> dict[str, Any]:
        """Validate, copy and index the graph structure of `feed`. Replace features with `|`.

        `row_masks` maps a set's name to a mask that is False for its padding rows, which batch
        norm then ignores. `loop_free` guarantees that no edge set has a self-loop.
        """
        feed = self._convert_feed(feed)
        with disable_inference_mode():
            tensors, counts = self._collect_inputs(feed, None, is_preparing=True)
            previous_graph = self._get_prepared_graph(feed)
            graph = self._build_graph(tensors, counts, previous_graph, loop_free, is_owned=True)
        graph.fields.row_masks = dict(row_masks or {})
        graph.register_indices()
        if self.check_values:
            with disable_inference_mode():
                graph.snapshot_inputs()
        for name in tensors.keys() & self.sparse_inputs:
            graph.cache_sparse_input(name, tensors[name])
        for input_spec in self.interface.inputs:
            base = input_spec.name.removesuffix(RESIDUAL_SUFFIX)
            if base != input_spec.name and base in tensors and input_spec.name not in feed:
                # The residual is derived on each call, so it stays consistent with a replaced
                # attribute.
                del tensors[input_spec.name]
                tensors[base] = convert_to_tensor(input_spec, feed[base]).to(graph.anchor.device)
        tensors |= graph.inputs
        if len(tensors) == len(self.interface.inputs):
            graph.cache_validated_inputs(tensors)
        return {**feed, **tensors, PREPARED_KEY: graph}

    def load_inputs(self, feed: Any) -> LoadedInputs:
        """Return the validated inputs, and the result of `index_graph` for their structure."""
        apply_submodule_hooks(self, self.training if self.reads_training_mode else None)
        if isinstance(feed, TrustedFeed):
            return feed.inputs, self.index_graph(feed.input_graph)
        is_mapping = type(feed) is dict or isinstance(feed, Mapping)  # An ABC check is slower.
        if is_mapping and (inputs := self._load_prepared_inputs(feed)) is not None:
            return inputs
        if torch.compiler.is_compiling():
            return _load_outside_compiler(self, feed)  # type: ignore[no-any-return]
        return self._load_unprepared_inputs(feed)

    def _load_prepared_inputs(self, feed: Mapping[str, Any]) -> LoadedInputs | None:
        """None if `feed` has no prepared graph, or a different structure than that graph."""
        if (graph := self._get_prepared_graph(feed)) is None:
            return None
        if not torch.compiler.is_compiling() and (
            cached_inputs := graph.get_validated_inputs(feed)
        ):
            for input_spec in self.interface.inputs:
                # A write through NumPy does not increment the version counter, and kernels use
                # classes as indices.
                if (
                    input_spec.classes
                    and self.check_values
                    and cached_inputs[input_spec.name].is_cpu
                ):
                    check_class_range(
                        input_spec, cached_inputs[input_spec.name], may_synchronize=False
                    )
            return self._add_derived_inputs(cached_inputs, graph, graph)
        by_value = self.check_values and graph.is_unflattened
        for input_spec in self.interface.inputs:
            if input_spec.role in STRUCTURE_ROLES and not graph.has_input(
                input_spec.name, feed.get(input_spec.name), by_value
            ):
                return None
        tensors, counts = self._collect_inputs(feed, graph, is_preparing=False)
        return (
            self._add_derived_inputs(tensors, graph, graph)
            if _has_row_counts(graph, counts)
            else None
        )

    def _load_unprepared_inputs(self, feed: Any) -> LoadedInputs:
        feed = self._convert_feed(feed)
        tensors, counts = self._collect_inputs(feed, None, is_preparing=False)
        prepared_graph = self._get_prepared_graph(feed)
        for graph in self._graph_cache if self.check_values else ():
            if (
                graph.is_compatible(self._graph_key, self._get_anchor())
                and _has_row_counts(graph, counts)
                and all(graph.has_input(name, tensors.get(name), True) for name in graph.inputs)
            ):
                break
        else:
            with disable_inference_mode():
                graph = self._build_graph(tensors, counts, prepared_graph)
            if not torch._C._are_functorch_transforms_active():
                self._graph_cache[:] = [graph]
        return self._add_derived_inputs(tensors, prepared_graph or graph, graph)

    def _add_derived_inputs(
        self, tensors: dict[str, Any], prepared_graph: PreparedGraph, graph: PreparedGraph
    ) -> LoadedInputs:
        for name in self._imputed_series:
            tensors[name] = forward_fill_nans(tensors[name], uses_trailing_fill(self.extra))
        for name in self.sparse_inputs:
            tensors[f"sparse {name}"] = prepared_graph.get_sparse_input(
                name, tensors[name], self.check_values
            )
        return tensors, graph.fields

    def _convert_feed(self, feed: Any) -> Mapping[str, Any]:
        if isinstance(feed, Mapping):
            return feed
        if not hasattr(feed, "stores"):
            type_name = type(feed).__name__
            raise InputError(f"`feed` must be a dict of tensors or a PyG object, got {type_name}")
        return convert_pyg_data(feed, self.interface.inputs, self.extra)

    def _get_prepared_graph(self, feed: Mapping[str, Any]) -> PreparedGraph | None:
        graph: PreparedGraph | None = feed.get(PREPARED_KEY)
        if graph is not None and graph.is_compatible(self._graph_key, self._get_anchor()):
            return graph
        return None

    def _collect_inputs(
        self, feed: Mapping[str, Any], graph: PreparedGraph | None, is_preparing: bool
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """Pass `graph` if it matches the structure of `feed`, to avoid host synchronization."""
        anchor = self._get_anchor()

        def convert_value(input_spec: Input, value: Any) -> Any:
            if graph is not None and input_spec.role in STRUCTURE_ROLES:
                return graph.domains[input_spec.set].count if input_spec.role == "count" else value
            x = convert_input(input_spec, value, anchor)
            if input_spec.classes and self.check_values:
                x = check_class_range(input_spec, x, may_synchronize=graph is None)
            return torch.zeros_like(x) if is_redundant_residual(input_spec, feed, anchor) else x

        def create_state(input_spec: Input, row_count: int) -> Tensor:
            return anchor.new_zeros(row_count, *input_spec.shape)

        inputs = self.interface.inputs
        return checks.collect_inputs(inputs, feed, convert_value, create_state, is_preparing)

    def _build_graph(
        self,
        tensors: Mapping[str, Tensor],
        counts: dict[str, int],
        previous_graph: PreparedGraph | None,
        loop_free: bool = False,
        is_owned: bool = False,
    ) -> PreparedGraph:
        """Edge sets unchanged from `previous_graph` are reused without validation or sorting."""
        anchor, inputs, changed_specs = self._get_anchor(), {}, []
        edge_sets: dict[str, Edges] = {}
        for input_spec in self.interface.inputs:
            if input_spec.role not in STRUCTURE_ROLES or input_spec.name not in tensors:
                continue
            x = tensors[input_spec.name]
            if (
                previous_graph is not None
                and "global" not in counts
                and isinstance(edges := previous_graph.domains.get(input_spec.set), Edges)
                and _has_row_counts(
                    previous_graph, {name: counts[name] for name in input_spec.ends}
                )
                and previous_graph.has_input(input_spec.name, x, self.check_values)
            ):
                inputs[input_spec.name] = previous_graph.inputs[input_spec.name]
                edge_sets[input_spec.set] = edges
            else:
                inputs[input_spec.name] = x.clone(memory_format=torch.contiguous_format)
                changed_specs.append(input_spec)
        if self.check_values and not anchor.is_meta:
            with torch._C._DisableFuncTorch():
                arrays = {x.name: get_numpy_view(inputs[x.name].cpu()) for x in changed_specs}
            checks.check_structure(changed_specs, arrays, counts)
        # Kernels do not check bounds, so index tensors must not alias the result of `prepare`.
        copy_indices = is_owned and self.check_values
        input_graph = InputGraph(
            inputs, counts, edge_sets, anchor.device, anchor.dtype, loop_free, copy_indices
        )
        fields = self.index_graph(input_graph)
        domains = {name: edge_sets.get(name) or input_graph.get_domain(name) for name in counts}
        return PreparedGraph(self._graph_key, anchor.new_empty(0), inputs, domains, fields)

    def find_non_finite(self, feed: Any) -> Span | None:
        """Return the source span of the first NaN or infinity in the forward or backward pass."""
        return find_non_finite(self, self.program, self._convert_feed(feed))

    def _repr_svg_(self) -> str | None:
        """Render the dataflow diagram for display in a notebook."""
        from gnnspec.compiler.backends.svg.dataflow import build_dataflow
        from gnnspec.compiler.backends.svg.diagram import render_diagram

        program = getattr(self, "program", None)
        return render_diagram(program.name, build_dataflow(program)) if program else None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A class that has no importable module is pickled as its source."""
        model_class = type(self)
        if source := vars(model_class).get("emitted_source"):
            return allocate_model, (source, model_class.__name__), self.__getstate__()
        return copyreg.__newobj__, (model_class,), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_graph_cache": []}  # type: ignore[no-untyped-call]
        return state | {"program": ProgramState(self.program)} if "program" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "program" in state:
            self.program = state["program"].program


def _load_outside_compiler(model: Model, feed: Any) -> Any:
    reason = "indexing a graph reads its tensors on the host; pass `model.prepare(feed)` instead"
    if torch.compiler.is_exporting():
        raise InputError(reason)
    return torch.compiler.disable(model._load_unprepared_inputs, reason=reason)(feed)


def _has_row_counts(graph: PreparedGraph, counts: Mapping[str, int]) -> bool:
    for name, count in counts.items():
        if name not in graph.domains or graph.domains[name].count != count:
            return False
    return True


def _materialize_anchor(model: Model, incompatible_keys: object) -> None:
    """`load_state_dict(assign=True)` replaces every weight, but not the unsaved `_anchor`."""
    if model._get_anchor().is_meta and (weights := model.state_dict()):
        model._anchor = next(iter(weights.values())).new_empty(0)


def _subsample_weight(weight: Tensor) -> Tensor:
    elements = weight.detach().reshape(-1)
    return elements[:: max(1, len(elements) // 256)].clone()
