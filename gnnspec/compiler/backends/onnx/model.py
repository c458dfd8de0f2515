"""Assembles the ONNX model: the lowering strategies, their runtime dispatch, and the metadata."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from gnnspec.compiler.backends.onnx import protos
from gnnspec.compiler.backends.onnx.dense import DenseLowering
from gnnspec.compiler.backends.onnx.description import build_description
from gnnspec.compiler.backends.onnx.graph import OPSET, Builder, Scope, Tensor, emit_op
from gnnspec.compiler.backends.onnx.inputs import (
    Inputs,
    declare_input,
    format_row_dimension,
)
from gnnspec.compiler.backends.onnx.lowering import Lowering
from gnnspec.compiler.backends.onnx.neighbors import NeighborEdges, list_shared_search_nodes
from gnnspec.compiler.backends.onnx.padded import PaddedLowering, is_paddable
from gnnspec.compiler.backends.onnx.passes.finite import propagate_nans
from gnnspec.compiler.backends.onnx.passes.gates import merge_linear_sums, split_sliced_linears
from gnnspec.compiler.backends.onnx.passes.heads import flatten_heads
from gnnspec.compiler.backends.onnx.scatter import find_sparse_indices
from gnnspec.compiler.backends.onnx.series import emit_forward_fill
from gnnspec.compiler.backends.onnx.sets import OnnxArrays
from gnnspec.compiler.backends.onnx.tiled import TiledLowering
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops.grouped import GROUPED_OPS
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes import optimize_for_backend
from gnnspec.compiler.passes.inference import convert_to_inference
from gnnspec.runtime import metadata
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input
from gnnspec.runtime.series import uses_trailing_fill

IR_VERSION = 8
DENSE_MAX_ROWS = 256
"""Maximum row count per set at which dense matmuls are faster than the other lowerings."""
PADDED_MAX_ELEMENTS = 400_000
"""Maximum rows per set * reduction width at which padded tables are faster than tiling."""


class EmittedModel(NamedTuple):
    content: bytes
    untiled_max_rows: int
    """The row count of a set above which tiles replace padded tables, or 0 if there are none."""


def emit_model(
    program: Program,
    weights: Mapping[str, NDArray[np.float32]],
    target: str,
    optimize: bool,
    extra_fields: Mapping[str, Any],
    external_tensors: Sequence[onnx.TensorProto] = (),
) -> EmittedModel:
    """`extra_fields` are added to the file's metadata. `external_tensors` replace weights."""
    program = convert_to_inference(program)
    if optimize:
        program = split_sliced_linears(merge_linear_sums(optimize_for_backend(program)))
        program = flatten_heads(program) if target == "cpu" else program
    # An input with missing values is imputed, so its NaN reaches no reduction.
    unimputed_inputs = [
        x.name for x in program.interface.inputs if x.dtype == "float32" and not x.gaps
    ]
    nan_program = propagate_nans(program, unimputed_inputs)
    program = propagate_nans(program)
    emitter = _Emitter(program, weights, uses_trailing_fill(extra_fields["extra"]))
    nodes = sort_topologically(program.roots)
    indices = {node.args[1] for node in nodes if node.op == "segment_reduce"}
    if target == "cpu" and optimize and indices - find_sparse_indices(nodes):
        results = emitter.emit_size_dispatch(nan_program)
    else:
        root = emitter.root
        results = emitter.lower_program(Lowering, root, root, target == "gpu", nan_program)[0]

    graph = emitter.build_graph(results)
    description = build_description(
        program,
        target=target,
        planner=emitter.planner,
        residual_patch=_encode_input_patch(emitter.residuals) if emitter.residuals else None,
        **extra_fields,
    )
    for value in (*graph.inputs, *graph.outputs):
        value.doc_string = description.meanings[value.name]
    description_json = description.model_dump_json(by_alias=True)
    properties = {metadata.KEY: description_json, "trained": json.dumps(extra_fields["trained"])}
    model = _serialize_model(graph, external_tensors)
    model.producer_name = "gnnspec"
    onnx.helper.set_model_props(model, properties)
    if not extra_fields["trained"]:
        model.doc_string = "The weights of this model are untrained."
    return EmittedModel(model.SerializeToString(), emitter.untiled_max_rows)


class _Emitter:
    def __init__(
        self, program: Program, weights: Mapping[str, NDArray[np.float32]], trailing_only: bool
    ) -> None:
        self.program = program
        self.root = root = Builder().root
        self.declared = {
            input_spec.name: declare_input(input_spec, root)
            for input_spec in program.interface.inputs
        }
        self.filled = self.declared | {
            x.name: emit_forward_fill(self.declared[x.name], trailing_only)
            for x in program.interface.inputs
            if x.timed and x.gaps
        }
        self.residuals = [x for name, x in self.declared.items() if name.endswith(RESIDUAL_SUFFIX)]
        """Initializers, since ONNX Runtime warns about an input that has a default."""
        self.untiled_max_rows = 0
        self._shared_searches: dict[Node, NeighborEdges] = {}
        self.planner: dict[str, Any] | None = None
        self.weights: dict[int, Tensor] = {}
        for node in sort_topologically(program.roots):
            if node.op == "weight":
                name = program.weights[node.attrs.number].name
                self.weights[node.attrs.number] = self._add_initializer(f"#{name}", weights[name])

    def _add_initializer(self, name: str, array: NDArray[Any]) -> Tensor:
        x = self.root.create_tensor(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), name)
        x.value.array = array
        self.root.initializers[name] = x.value
        return x

    def lower_program(
        self,
        lowering_class: type[Lowering],
        scope: Scope,
        plan: Scope,
        counts_in_floats: bool,
        program: Program | None = None,
    ) -> tuple[list[Tensor], Inputs]:
        xp = OnnxArrays(counts_in_floats)
        inputs = Inputs(self.program.interface, self.filled, scope, plan, xp)
        # Gather checks its bounds. Only sorting, filtering or padding can mask an invalid index.
        masking_ops = ("undirected", "compose", "opposite", "select", *GROUPED_OPS)
        may_mask_invalid_index = any(
            node.op in masking_ops for node in sort_topologically(self.program.roots)
        )
        inputs.checks_bounds = lowering_class is not DenseLowering or may_mask_invalid_index
        with self.program.arena.activate():
            lowering = lowering_class(program or self.program, inputs, self.weights)
            for node, edges in self._shared_searches.items():
                nodes = lowering.get_value(node.type.endpoints[0])
                lowering.values[node] = edges.create_view(scope, nodes)
            return lowering.lower_outputs(), inputs

    def _emit_shared_searches(self) -> None:
        xp = OnnxArrays(counts_in_floats=False)
        inputs = Inputs(self.program.interface, self.filled, self.root, self.root, xp)
        lowering = Lowering(self.program, inputs, self.weights)
        for node in list_shared_search_nodes(lowering.nodes):
            self._shared_searches[node] = lowering.get_value(node)

    def emit_size_dispatch(self, nan_program: Program) -> list[Tensor]:
        """`nan_program` is the slower variant whose max and min propagate NaN from inputs.

        The time that ONNX Runtime takes to load a node grows with each enclosing subgraph, so
        the tiled lowering, which has the most nodes and subgraphs, is the outermost branch.
        """
        self._emit_shared_searches()
        input_specs, plan = self.program.interface.inputs, self.root.create_child()
        tiled_scope = plan.plan_consumer = plan.create_child()
        outputs, inputs = self.lower_program(TiledLowering, tiled_scope, plan, False)
        sets = dict.fromkeys(input_spec.set for input_spec in input_specs)
        counts = [inputs.get_row_count(name, any_rank=True) for name in sets]
        counts += (edges.count for edges in self._shared_searches.values())
        # In old runtimes a matmul over zero rows returns uninitialised memory instead of zeros.
        max_count, has_rows = emit_op("Max", *counts), emit_op("Min", *counts, 1)
        tiled_graph = tiled_scope.build_graph([], outputs)
        is_prepared = self._add_initializer("#prepared", np.array(False)) if plan.exports else None
        if is_prepared:
            tiled_graph.nodes.insert(
                0, self._emit_plan_branch(plan, inputs, is_prepared, max_count)
            )

        # Each case is a condition and a graph. The first case whose condition holds is run.
        cases: list[tuple[Tensor | None, protos.Graph]] = []
        is_dense = self._emit_dense_condition(has_rows * DENSE_MAX_ROWS >= max_count)
        self.untiled_max_rows = self._get_padded_max_rows()
        if self.untiled_max_rows:
            limit: Tensor | int = self.untiled_max_rows
            if is_prepared:
                limit = emit_op("Where", is_prepared, DENSE_MAX_ROWS, limit)
            is_tiled = has_rows * limit < max_count
        else:
            is_tiled = emit_op("Not", is_dense)
        is_finite = None
        if nan_program.roots != self.program.roots:
            is_finite = self._emit_finite_check([x for x in input_specs if not x.gaps], None)
        cases.append((is_tiled & is_finite if is_finite else is_tiled, tiled_graph))
        cases.append((is_dense, self._lower_branch(DenseLowering)))
        if self.untiled_max_rows:
            cases.append((is_finite, self._lower_branch(PaddedLowering)))
        if is_finite:
            cases.append((None, self._lower_branch(Lowering, nan_program)))
        return _emit_cases(self.root, cases, [x.dtype for x in outputs])

    def _get_padded_max_rows(self) -> int:
        """The row limit of the padded lowering, or 0 if it is not used."""
        nodes = sort_topologically(self.program.roots)
        max_width = max(node.type.width for node in nodes if node.op == "segment_reduce")
        max_rows = PADDED_MAX_ELEMENTS // max_width
        return max_rows if is_paddable(nodes) and max_width > 1 and max_rows > DENSE_MAX_ROWS else 0

    def _lower_branch(
        self, lowering_class: type[Lowering], program: Program | None = None
    ) -> protos.Graph:
        scope, counts_in_floats = self.root.create_child(), lowering_class is DenseLowering
        outputs, _ = self.lower_program(lowering_class, scope, scope, counts_in_floats, program)
        return scope.build_graph([], outputs)

    def _emit_finite_check(
        self, input_specs: Sequence[Input], max_rows: int | None
    ) -> Tensor | None:
        """Whether the first `max_rows` rows of the float inputs among `input_specs` are finite, or
        None if there are no such inputs."""
        tensors = [
            self.declared[x.name] if max_rows is None else self.declared[x.name][:max_rows]
            for x in input_specs
            if x.dtype == "float32" and not x.name.endswith(RESIDUAL_SUFFIX)
        ]
        # Squaring also detects finite values that are large enough to overflow in the model.
        totals = [emit_op("ReduceSumSquare", x, keepdims=0) for x in tensors]
        return emit_op("Less", reduce(Tensor.__add__, totals), float("inf")) if totals else None

    def _emit_dense_condition(self, is_small: Tensor) -> Tensor:
        """A dense matmul reads every row, so it would propagate one NaN to all rows."""
        is_finite = self._emit_finite_check(self.program.interface.inputs, DENSE_MAX_ROWS)
        return is_small & is_finite if is_finite else is_small

    def _emit_plan_branch(
        self, plan: Scope, inputs: Inputs, is_prepared: Tensor, row_count: Tensor
    ) -> protos.Node:
        """Emit the `If` that computes the plan on every call, unless a `Predictor` has converted
        the empty placeholder initializers to inputs and feeds a precomputed plan."""
        plan_outputs, exported_tensors = zip(*plan.exports.values(), strict=True)
        plan_graph = plan.build_graph([], plan_outputs)
        planner = _build_planner_model(plan_graph, inputs.plan_inputs)
        placeholders = [
            self._add_initializer(
                f"#plan{position}", np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(x.dtype))
            )
            for position, x in enumerate(plan_outputs)
        ]
        self.planner = {
            "model": base64.b64encode(planner.SerializeToString()).decode(),
            "reads": {key: x.value.name for key, x in inputs.plan_inputs.items()},
            "patch": _encode_input_patch([is_prepared, *placeholders]),
            "feeds": [x.value.name for x in (is_prepared, *placeholders)],
        }
        branches = {
            "then_branch": self.root.create_child().build_graph([], placeholders),
            "else_branch": plan_graph,
        }
        # A constant condition would be inlined, so a bare session would run a different graph than
        # the one that a `Predictor` runs and that the export verifies.
        condition = is_prepared & (row_count >= 0)
        return protos.Node("If", "plan", [condition.value], exported_tensors, branches)

    def build_graph(self, results: list[Tensor]) -> protos.Graph:
        graph = self.root.build_graph(
            [x.value for x in self.declared.values() if x.value.array is None], results
        )
        input_sets = {input_spec.set for input_spec in self.program.interface.inputs}
        for value, output in zip(graph.outputs, self.program.interface.outputs, strict=True):
            row_dimension = format_row_dimension(
                output.set if output.set in input_sets else f"{output.name}_rows"
            )
            value.name = output.name
            value.shape = [row_dimension, *["time"] * output.timed, *output.shape]
        graph.name = self.program.name
        return graph


def _emit_cases(
    scope: Scope, cases: Sequence[tuple[Tensor | None, protos.Graph]], dtypes: Sequence[int]
) -> list[Tensor]:
    """Run the first graph whose condition holds, or else the last graph."""
    (condition, then_graph), *other_cases = cases
    else_graph = other_cases[0][1]
    if len(other_cases) > 1:
        else_scope = scope.create_child()
        else_graph = else_scope.build_graph([], _emit_cases(else_scope, other_cases, dtypes))
    return scope.emit_node(
        "If", [condition], dtypes, None, then_branch=then_graph, else_branch=else_graph
    )


def _build_planner_model(
    plan_graph: protos.Graph, plan_inputs: Mapping[str, Tensor]
) -> onnx.ModelProto:
    """Serialize the plan as a standalone model, which is small because it has no weights."""
    inputs = []
    for key, x in plan_inputs.items():
        dimensions = [2, None] if key.endswith(".index") else [None] if "." in key else [1]
        inputs.append(protos.Value(x.value.name, x.dtype, shape=dimensions))
    return _serialize_model(replace(plan_graph, inputs=inputs), ())


def _serialize_model(
    graph: protos.Graph, external_tensors: Sequence[onnx.TensorProto]
) -> onnx.ModelProto:
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets)
    protos.serialize_graph(graph, model.graph, {x.name: x for x in external_tensors})
    return model


def _encode_input_patch(initializers: Sequence[Tensor]) -> str:
    """Return, in base64, the bytes that turn `initializers` into inputs if appended to the file."""
    patch = onnx.ModelProto()
    patch.graph.input.extend(protos.make_value_info(x.value) for x in initializers)
    return base64.b64encode(patch.SerializeToString()).decode()
