"""Model inputs for one lowering strategy: bounds-checked and bound to the correct scope."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnspec.compiler.backends.onnx.graph import (
    BOOL,
    FLOAT,
    INT,
    Scope,
    Tensor,
    emit_multi_output_op,
    emit_op,
    emit_shape,
)
from gnnspec.compiler.backends.onnx.guards import check_bounds, invalidate_negative_indices
from gnnspec.compiler.backends.onnx.sets import EdgeSet, Index, OnnxArrays, RowSet
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input, Interface

_DTYPES = {"float32": FLOAT, "int64": INT, "bool": BOOL}


def format_row_dimension(name: str) -> str:
    return (
        "graphs"
        if name == "global"
        else "".join(character if character.isalnum() else "_" for character in name)
    )


def declare_input(input_spec: Input, root: Scope) -> Tensor:
    row_dimension = format_row_dimension(input_spec.set)
    dimensions: list[int | str] = [row_dimension, *["time"] * input_spec.timed, *input_spec.shape]
    x = root.create_tensor(_DTYPES[input_spec.dtype], input_spec.name)
    if input_spec.name.endswith(RESIDUAL_SUFFIX):
        x.value.array = np.zeros((0, 1), np.float32)
        root.initializers[input_spec.name] = x.value
        return x
    role_dimensions: dict[str, list[int | str]] = {"count": [], "index": [2, row_dimension]}
    x.value.shape = role_dimensions.get(input_spec.role, dimensions)
    return x


def _get_index_row(edge_index: Tensor, row: int) -> Tensor:
    return emit_multi_output_op("Split", [edge_index, [1, 1]], [INT, INT])[row].squeeze(0)


class Inputs:
    """Binds attributes to `scope` and structure inputs to `plan`, which may be the same scope."""

    def __init__(
        self,
        interface: Interface,
        declared_inputs: Mapping[str, Tensor],
        scope: Scope,
        plan: Scope,
        xp: OnnxArrays,
    ) -> None:
        self._input_specs = {input_spec.name: input_spec for input_spec in interface.inputs}
        self._declared, self.scope, self._plan, self.xp = declared_inputs, scope, plan, xp
        self.checks_bounds = True
        self.plan_inputs: dict[str, Tensor] = {}
        """Keyed by input name, or by set name for a row count."""

    def _bind_to_plan(self, key: str, x: Tensor) -> Tensor:
        self.plan_inputs[key] = x
        return self._plan.create_view(x)

    def create_constant(self, array: NDArray[Any]) -> Tensor:
        return self.scope.builder.create_constant(array)

    def get_step_count(self) -> Tensor:
        timed_input = next(
            input_spec for input_spec in self._input_specs.values() if input_spec.timed
        )
        return self.scope.create_view(self._declared[timed_input.name]).size(1)

    def get_attribute(self, name: str) -> Tensor:
        x, class_count = (
            self.scope.create_view(self._declared[name]),
            self._input_specs[name].classes,
        )
        if name.endswith(RESIDUAL_SUFFIX):
            row_count = self.get_attribute(name.removesuffix(RESIDUAL_SUFFIX)).size()
            return emit_op("Pad", x, emit_shape(0, 0, row_count - x.size(), 0))
        if not class_count:
            return x
        valid_range = self.xp.arange(self.create_constant(np.array([class_count])))
        return check_bounds(x, valid_range, f"`{name}` must be in the range 0 to {class_count - 1}")

    def get_row_count(self, name: str, any_rank: bool = False) -> Tensor:
        """The row count of the set `name`, emitted in the root graph."""
        set_inputs = [
            input_spec
            for input_spec in self._input_specs.values()
            if input_spec.set == name and not input_spec.name.endswith(RESIDUAL_SUFFIX)
        ]
        input_spec = next(
            (input_spec for input_spec in set_inputs if input_spec.role == "count"), set_inputs[0]
        )
        x = self._declared[input_spec.name]
        if input_spec.role == "count":
            return x if any_rank else x.reshape(1)
        return x.size(int(input_spec.role == "index"))

    def get_row_set(self, name: str) -> RowSet:
        return RowSet(self.xp, lambda: self._bind_to_plan(name, self.get_row_count(name)))

    def _check_index(self, name: str, x: Tensor, codomain: RowSet, row_kind: str) -> Tensor:
        if not self.checks_bounds:
            return invalidate_negative_indices(x)
        return check_bounds(
            x, self.xp.arange(codomain.count), f"`{name}` has an out-of-range {row_kind} index"
        )

    def get_edge_set(self, name: str, source: RowSet, target: RowSet) -> RowSet:
        tensor = f"{name}.index"
        if tensor not in self._declared:
            return self.get_row_set(name)

        def get_endpoint(row: int, nodes: RowSet) -> Tensor:
            # Query pairs differ between calls, so a precomputed plan must not depend on them.
            edge_index, is_query = self._declared[tensor], name.endswith(".pairs")
            index = (
                self.scope.create_view(edge_index)
                if is_query
                else self._bind_to_plan(tensor, edge_index)
            )
            if source is target:
                return _get_index_row(self._check_index(tensor, index, nodes, "node"), row)
            return self._check_index(tensor, _get_index_row(index, row), nodes, "node")

        return EdgeSet(
            Index(self.xp, lambda: get_endpoint(0, source), source),
            Index(self.xp, lambda: get_endpoint(1, target), target),
        )

    def get_batch_index(self, name: str, graphs: RowSet) -> Index:
        tensor = f"{name}.batch"

        def get_positions() -> Tensor:
            return self._check_index(
                tensor, self._bind_to_plan(tensor, self._declared[tensor]), graphs, "graph"
            )

        return Index(self.xp, get_positions, graphs)
