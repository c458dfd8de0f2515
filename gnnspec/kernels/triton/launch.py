"""Runs the stages of a kernel on tensors."""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.kernels.scheduling import KernelSpec
from gnnspec.kernels.triton import functions
from gnnspec.kernels.triton.codegen import StageEmitter, emit_packing_kernel
from gnnspec.kernels.triton.compilation import POINTER_TYPES, Launcher, compile_launcher
from gnnspec.kernels.triton.extrema import rematerialize_extrema
from gnnspec.kernels.triton.matmul import run_library_product
from gnnspec.kernels.triton.partitions import run_in_partitions
from gnnspec.kernels.triton.precision import HALF_DTYPES, Precision
from gnnspec.kernels.triton.segments import SegmentPlan, get_segment_plan, get_sorted_positions
from gnnspec.kernels.triton.source import KernelSource, Parameter
from gnnspec.kernels.triton.stages import Stage, StagePlan

_MAX_PERSISTENT_PROGRAMS = 2048
"""A fixed count, so that the order of summation does not depend on the device."""
_MIN_EDGE_STATE_WIDTH = 32


@dataclass
class _CallState:
    inputs: Mapping[Node, Any]
    tensors: dict[Node, Tensor]
    packed_weights: dict[Node, Tensor] = field(default_factory=dict)
    # The fields from `partials` onwards describe the current stage.
    partials: dict[Node, Tensor] = field(default_factory=dict)
    plan: SegmentPlan | None = None
    item_count: int = 0


class TritonKernel:
    def __init__(
        self,
        spec: KernelSpec,
        precision: Precision,
        argument_dtypes: Mapping[Node, torch.dtype],
        device: torch.device,
    ) -> None:
        spec = rematerialize_extrema(spec)
        self._spec, self._precision, self._device = spec, precision, device
        plan = StagePlan(spec)
        self._inputs = [
            (x, k) for x, k in spec.arguments.items() if not x.is_tensor or x in plan.nodes
        ]
        self._outputs = [node for node, _ in spec.outputs]
        self.dtypes = _infer_dtypes(plan, precision, argument_dtypes)
        self.savable, temporaries = _classify_intermediates(plan)
        self._temporary_edge_width = max((x.type.width for x in temporaries), default=0)
        self.stages = [
            (stage, StageEmitter(plan, stage, self.dtypes, precision).emit_kernels())
            if stage.kind != "library"
            else (stage, [])
            for stage in plan.stages
        ]
        sources = [source for _, stage_sources in self.stages for source in stage_sources]
        weights = (x.key for source in sources for x in source.parameters if x.kind == "packed")
        self._packers = {x: emit_packing_kernel(x, precision) for x in weights}
        self._sources = [*sources, *self._packers.values()]
        self._expiring = self._find_last_uses()
        self._launchers: dict[KernelSource, tuple[Launcher, Tensor | None]] = {}

    def list_parameter_types(self, source: KernelSource) -> tuple[str, ...]:
        def get_type(parameter_kind: str, key: Any) -> str:
            if parameter_kind == "count" or (
                parameter_kind == "plan" and SegmentPlan.__annotations__[key] is int
            ):
                return "i32"
            dtypes = {
                "tensor": self.dtypes.get(key),
                "packed": self._precision.operand_dtype,
                "partial": torch.float32,
                "positions": torch.int64,
            }
            return POINTER_TYPES[dtypes.get(parameter_kind) or torch.int32]

        return tuple(get_type(*parameter) for parameter in source.parameters)

    def compile_stages(self) -> None:
        def compile_source(source: KernelSource) -> Launcher:
            types = self.list_parameter_types(source)
            return compile_launcher(source.text, types, source.warp_count, self._device)

        with ThreadPoolExecutor(1 if functions.IS_INTERPRETED else os.cpu_count()) as pool:
            launchers = list(pool.map(compile_source, self._sources))
        for source, launcher in zip(self._sources, launchers, strict=True):
            options: dict[str, Any] = {"dtype": torch.int32, "device": self._device}
            table = torch.tensor(source.table, **options) if source.table else None
            self._launchers[source] = launcher, table

    def _find_last_uses(self) -> list[list[Node]]:
        """For each stage, the tensors that no later stage reads."""
        last_uses: dict[Node, int] = {}
        for number, (stage, sources) in enumerate(self.stages):
            keys = [x.key for source in sources for x in source.parameters if x.kind == "tensor"]
            operands = [] if sources else map(stage.find_storage, stage.results[0].args)
            last_uses |= dict.fromkeys([*keys, *operands], number)
        return [
            [x for x, last in last_uses.items() if last == number]
            for number in range(len(self.stages))
        ]

    def __call__(
        self, arguments: Sequence[Any], row_count: int, saved_nodes: Collection[Node] = ()
    ) -> list[Tensor]:
        spec, device = self._spec, self._device
        inputs = {node: arguments[position] for node, position in self._inputs}
        results = [*self._outputs, *(node for node in self.savable if node in saved_nodes)]
        # The interpreter evaluates masked lanes in NumPy, where they may divide by zero.
        with np.errstate(all="ignore") if device.type == "cpu" else torch.cuda.device(device):
            if width := self._temporary_edge_width:
                run_stages = partial(self._run_stages, results)
                tensors = run_in_partitions(spec, width, run_stages, inputs, row_count)
            else:
                tensors = self._run_stages(results, inputs, row_count)
        slots: dict[int, Tensor] = {}
        for node, slot in spec.outputs:
            x = tensors[node].clone() if node in spec.arguments else tensors[node]
            slots[slot] = slots[slot] + x if slot in slots else x
        saved_tensors = [tensors[node] for node in results[len(self._outputs) :]]
        return [slots[slot] for slot in sorted(slots)] + saved_tensors

    def _run_stages(
        self, results: list[Node], inputs: Mapping[Node, Any], row_count: int
    ) -> dict[Node, Tensor]:
        spec = self._spec
        tensors = {
            node: _make_aligned_tensor(x, self.dtypes[node])
            for node, x in inputs.items()
            if node.is_tensor
        }
        state = _CallState(inputs, tensors)
        edge_count = len(inputs[spec.segment_index]) if spec.segment_index else 0
        for weight, source in self._packers.items():
            size = weight.type.width
            state.packed_weights[weight] = torch.empty(
                2 * size, dtype=self._precision.operand_dtype, device=self._device
            )
            self._launch(source, -(-size // source.row_count), state)
        for (stage, sources), expiring_nodes in zip(self.stages, self._expiring, strict=True):
            if sources:
                count = row_count if stage.domain is spec.domain else edge_count
                self._run_stage(stage, sources, count, state)
            else:
                [node] = stage.results
                operands = [tensors[stage.find_storage(x)] for x in node.args]
                tensors[node] = run_library_product(node, operands, self._precision).to(
                    self.dtypes[node]
                )
                del operands
            for node in expiring_nodes:
                if node not in results:
                    del tensors[node]
        return {node: tensors[node] for node in results}

    def _run_stage(
        self, stage: Stage, sources: list[KernelSource], row_count: int, state: _CallState
    ) -> None:
        def allocate_rows(count: int, node: Node, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty((count, *node.shape), dtype=dtype, device=self._device)

        plan = get_segment_plan(state.inputs[stage.index]) if stage.index else None
        state.plan = plan
        state.item_count = plan.chunk_count + plan.group_count if plan else row_count
        program_count = -(-state.item_count // sources[0].row_count)
        if sources[0].is_persistent:
            program_count = min(program_count, _MAX_PERSISTENT_PROGRAMS)
        state.partials = {}
        for node in stage.results:
            if node.domain is None:
                state.partials[node] = allocate_rows(program_count, node)
            elif plan and node.op == "segment_reduce":
                state.partials[node] = allocate_rows(plan.chunk_count, node)
                state.tensors[node] = allocate_rows(plan.group_count, node, self.dtypes[node])
            else:
                state.tensors[node] = allocate_rows(row_count, node, self.dtypes[node])
        self._launch(sources[0], program_count * sources[0].block_count, state)
        if plan and plan.chunk_count > 1:
            self._launch(sources[1], plan.chunk_count, state)
        state.tensors |= {
            x: partial_sum.sum(0) for x, partial_sum in state.partials.items() if x.domain is None
        }

    def _launch(self, source: KernelSource, program_count: int, state: _CallState) -> None:
        launcher, table = self._launchers[source]
        if program_count:
            launcher(
                program_count, [self._resolve_parameter(x, state, table) for x in source.parameters]
            )

    def _resolve_parameter(
        self, parameter: Parameter, state: _CallState, table: Tensor | None
    ) -> Any:
        kind, key = parameter
        match kind:
            case "tensor":
                return state.tensors[key]
            case "plan":
                return getattr(state.plan, key)
            case "partial":
                return state.partials[key]
            case "packed":
                return state.packed_weights[key]
            case "count":
                return state.item_count
            case "table":
                return table
        index = state.inputs[key]
        if state.plan:
            return get_sorted_positions(index, state.plan)
        return _make_aligned_tensor(index.positions, torch.int64)


def _classify_intermediates(plan: StagePlan) -> tuple[list[Node], list[Node]]:
    """Returns the stored values that can be saved, and the temporary edge values.

    The backward pass rematerializes edge values, unless the region holds edge state in any case.
    """
    spec = plan.spec
    external_nodes = {*spec.arguments, *(node for node, _ in spec.outputs)}
    has_edge_state = any(
        spec.is_on_edges(x) and x.type.width >= _MIN_EDGE_STATE_WIDTH for x in external_nodes
    )
    nodes = [node for node in plan.nodes if node in plan.stored and node not in external_nodes]
    temporaries = [node for node in nodes if spec.is_on_edges(node) and not has_edge_state]
    return [node for node in nodes if node not in temporaries], temporaries


def _infer_dtypes(
    plan: StagePlan, precision: Precision, argument_dtypes: Mapping[Node, torch.dtype]
) -> dict[Node, torch.dtype]:
    dtypes, depends_on_linear = {}, set[Node]()
    for node in plan.nodes:
        if node in plan.spec.arguments:
            dtypes[node] = argument_dtypes[node]
        is_inherited = not depends_on_linear.isdisjoint(plan.spec.list_operands(node))
        if node.op == "linear" or is_inherited or dtypes.get(node) in HALF_DTYPES:
            depends_on_linear.add(node)
        if node in plan.stored and node not in dtypes:
            dtypes[node] = precision.select_dtype(node, node in depends_on_linear)
    return dtypes


def _make_aligned_tensor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels require contiguous tensors that are 16-byte aligned."""
    if x.dtype is dtype and x.is_contiguous() and not x.data_ptr() % 16:
        return x
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
