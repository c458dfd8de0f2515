"""Registers regions and segment sums with `torch.library`, for `torch.compile` and `torch.export`.

An operator takes only tensors and scalars, so an `Index` is its positions and its group count.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.errors import InputError
from gnnspec.kernels import policy
from gnnspec.kernels.index import Index
from gnnspec.kernels.reference import build_reference
from gnnspec.kernels.selection import Dtypes, KernelOptions, KernelSelector, get_kernel_options
from gnnspec.kernels.specialization import Outputs, Specialization
from gnnspec.runtime import checks

_AUTOGRAD_KEY = torch._C.DispatchKey.AutogradFunctionality
_owned_indices: WeakValueDictionary[object, Index] = WeakValueDictionary()


def _make_index_key(positions: Tensor, group_count: int) -> object:
    return positions.device, positions.data_ptr(), len(positions), positions.stride(), group_count


def register_index(index: Index) -> None:
    """`index.positions` must be immutable. Compilers reuse the memory of any other tensor."""
    x = index.positions
    if type(x) is Tensor and not x.is_meta and not torch._C._are_functorch_transforms_active():
        _owned_indices[_make_index_key(x, index.group_count)] = index


def find_index(positions: Tensor, group_count: int) -> Index:
    """The registered index with these positions and its caches, or else a temporary index."""
    index = _owned_indices.get(_make_index_key(positions, group_count))
    # Sending a tensor to another process moves it to shared memory, and frees its old address.
    if index is not None and index.positions.data_ptr() == positions.data_ptr():
        return index
    if positions.is_cpu:
        checks.check_range("index", positions.contiguous().numpy(), group_count, "rows")
    return Index(positions, group_count, torch.float32)


@cache
def _get_selector(ir_text: str) -> KernelSelector:
    region = RegionIR.deserialize(ir_text)
    return KernelSelector(region, build_reference(region))


def _run_without_tracing[Result](function: Callable[[], Result]) -> Result:
    """Building kernels runs real tensors. Tracing modes are thread-local, so use a new thread."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(copy_context().run, function).result()


def _require_kernels(result: Specialization | str) -> Specialization:
    if isinstance(result, str):
        raise policy.KernelFallbackError(f"a traced region has no kernel: {result}")
    return result


class _RegionCall:
    """The arguments and kernels of an operator call. `roles` has one word for each argument.

    A role is `index`, `none`, `tensor`, or `differentiable` for a tensor that needs a gradient.
    """

    def __init__(
        self,
        ir_text: str,
        options: str,
        roles: str,
        tensors: Sequence[Tensor],
        group_counts: Sequence[int],
    ) -> None:
        self._selector, self._options = _get_selector(ir_text), KernelOptions.parse(options)
        self._device, self.roles = tensors[0].device, roles.split()
        self.needs_grad = tuple([role == "differentiable" for role in self.roles])
        positions = [k for k, role in enumerate(self.roles) if role != "none"]
        self.tensors = dict(zip(positions, tensors, strict=True))
        self._group_counts = dict(zip(positions, group_counts, strict=True))

    def bind_arguments(self) -> tuple[Specialization, list[Any]]:
        arguments = [
            find_index(self.tensors[k], self._group_counts[k])
            if role == "index"
            else self.tensors.get(k)
            for k, role in enumerate(self.roles)
        ]
        result = self._selector.find_specialization(arguments, self._device, self._options)
        return _require_kernels(result), arguments

    def list_saved_nodes(self, kernels: Specialization) -> list[Node]:
        return kernels.get_saved_nodes(self.needs_grad) if any(self.needs_grad) else []

    def list_extra_nodes(self, kernels: Specialization) -> list[Node]:
        """The values that the operator returns after the outputs, for the backward pass."""
        return [x for x in self.list_saved_nodes(kernels) if x not in kernels.region.outputs]

    def infer_specialization(self) -> Specialization:
        """Reads only the dtypes of the tensors, so they may be fake."""
        dtypes = tuple(
            None if role == "none" else self.tensors[k].dtype
            for k, role in enumerate(self.roles)
            if role != "index"
        )

        def build_kernels() -> Specialization:
            result = self._selector.get_specialization(dtypes, self._device, self._options)
            self.list_saved_nodes(kernels := _require_kernels(result))
            return kernels

        return _run_without_tracing(build_kernels)

    def get_shape(self, region: RegionIR, node: Node) -> tuple[int, ...]:
        if node.domain is None:
            return node.shape
        if region.segment_index and node.domain is region.domain:
            return self._group_counts[region.arguments[region.segment_index]], *node.shape
        position = next(k for x, k in region.arguments.items() if x.domain is node.domain)
        return self.tensors[position].shape[0], *node.shape


def _remove_aliases(results: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """An operator must return new contiguous tensors."""
    addresses = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
    copies = []
    for x in results:
        is_alias = x.untyped_storage().data_ptr() in addresses
        copies.append(
            x.clone(memory_format=torch.contiguous_format) if is_alias else x.contiguous()
        )
        addresses.add(x.untyped_storage().data_ptr())
    return copies


@torch.library.custom_op("gnnspec::region_forward", mutates_args=())
def region_forward(
    ir_text: str, options: str, roles: str, tensors: list[Tensor], group_counts: list[int]
) -> list[Tensor]:
    call = _RegionCall(ir_text, options, roles, tensors, group_counts)
    kernels, arguments = call.bind_arguments()
    outputs, extras = kernels.run_forward(arguments, call.list_extra_nodes(kernels))
    return _remove_aliases([*outputs, *extras], tensors)


@region_forward.register_fake
def _infer_forward_outputs(
    ir_text: str, options: str, roles: str, tensors: list[Tensor], group_counts: list[int]
) -> list[Tensor]:
    call = _RegionCall(ir_text, options, roles, tensors, group_counts)
    kernels = call.infer_specialization()
    return [
        tensors[0].new_empty(call.get_shape(kernels.region, x), dtype=kernels.get_dtype(x))
        for x in (*kernels.region.outputs, *call.list_extra_nodes(kernels))
    ]


@torch.library.custom_op("gnnspec::region_backward", mutates_args=())
def region_backward(
    ir_text: str,
    options: str,
    roles: str,
    tensors: list[Tensor],
    group_counts: list[int],
    saved: list[Tensor],
    seeds: list[Tensor | None],
) -> list[Tensor]:
    """Returns a gradient for each `differentiable` argument. Recomputes `saved` if it is empty."""
    call = _RegionCall(ir_text, options, roles, tensors, group_counts)
    kernels, arguments = call.bind_arguments()
    if not saved and (saved_nodes := call.list_saved_nodes(kernels)):
        saved = kernels.run_forward(arguments, saved_nodes)[1]
    # Operators are dispatched below autograd, but a GPU kernel's first call is verified against
    # autograd.
    with torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD_KEY, False), torch.no_grad():
        gradients = kernels.run_backward(arguments, call.needs_grad, saved, seeds)
    results = [
        torch.zeros_like(x) if gradient is None else gradient.to(x.dtype)
        for x, gradient, needs_grad in zip(arguments, gradients, call.needs_grad, strict=True)
        if needs_grad
    ]
    return _remove_aliases(results, [*tensors, *saved, *seeds])


@region_backward.register_fake
def _infer_backward_outputs(
    ir_text: str, options: str, roles: str, tensors: list[Tensor], *unused_arguments: Any
) -> list[Tensor]:
    pairs = zip(tensors, (role for role in roles.split() if role != "none"), strict=True)
    return [x.new_empty(x.shape) for x, role in pairs if role == "differentiable"]


def _save_region_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ir_text, options, roles, tensors, group_counts = inputs
    call = _RegionCall(*inputs)
    kernels, actual_roles = call.infer_specialization(), roles.split()
    for position, x in call.tensors.items():
        if x.is_floating_point():
            actual_roles[position] = "differentiable" if x.requires_grad else "tensor"
    nodes = [*kernels.region.outputs, *call.list_extra_nodes(kernels)]
    results = dict(zip(nodes, output, strict=True))
    # An exported program may be differentiated with respect to other tensors than in its trace.
    saved_nodes = call.list_saved_nodes(kernels) if actual_roles == call.roles else []
    ctx.save_for_backward(*tensors, *(results[node] for node in saved_nodes))
    ctx.constants, ctx.group_counts = (ir_text, options, " ".join(actual_roles)), group_counts
    ctx.output_count = len(kernels.region.outputs)
    ctx.mark_non_differentiable(*output[ctx.output_count :])
    ctx.set_materialize_grads(False)


def _differentiate_region(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    values, count = list(ctx.saved_tensors), len(ctx.group_counts)
    gradients = iter(
        region_backward(
            *ctx.constants,
            values[:count],
            ctx.group_counts,
            values[count:],
            seeds[: ctx.output_count],
        )
    )
    roles = (role for role in ctx.constants[2].split() if role != "none")
    results = [next(gradients) if role == "differentiable" else None for role in roles]
    return None, None, None, results, None


region_forward.register_autograd(_differentiate_region, setup_context=_save_region_context)


def mark_constant_result[Function](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@mark_constant_result
def _plan_traced_call(
    ir_text: str, device: torch.device, dtypes: Dtypes
) -> tuple[str, int, torch.dtype | None]:
    """The operator's options, its output count (0 if it has no kernels) and its result dtype."""
    if (options := get_kernel_options(device)) is None:
        return "", 0, None
    selector = _get_selector(ir_text)
    result = _run_without_tracing(lambda: selector.get_specialization(dtypes, device, options))
    if isinstance(result, str) and not policy.get_forced_mode():
        return "", 0, None
    kernels = _require_kernels(result)
    return options.format(), len(kernels.region.outputs), kernels.result_dtype


def trace_region(ir_text: str, arguments: Sequence[Any]) -> Outputs | None:
    """Records a call of the region's operator, or returns None if it has no kernels."""
    roles, tensors, group_counts = [], [], []
    # An exported program usually runs without gradients, so it saves nothing for them.
    is_differentiated = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    for x in arguments:
        if x is None:
            roles.append("none")
        elif isinstance(x, Index):
            roles.append("index")
            tensors.append(x.positions)
            group_counts.append(x.group_count)
        elif isinstance(x, Tensor):
            roles.append("differentiable" if is_differentiated and x.requires_grad else "tensor")
            tensors.append(x)
            group_counts.append(0)
        else:
            return None
    dtypes = tuple([None if x is None else x.dtype for x in arguments if not isinstance(x, Index)])
    options, output_count, dtype = _plan_traced_call(ir_text, tensors[0].device, dtypes)
    if not output_count:
        return None
    results = region_forward(ir_text, options, " ".join(roles), tensors, group_counts)
    outputs = results[:output_count]
    return tuple([x.to(dtype) if dtype and x.is_floating_point() else x for x in outputs])


@torch.library.custom_op("gnnspec::segment_sum", mutates_args=())
def segment_sum(x: Tensor, positions: Tensor, group_count: int) -> Tensor:
    return find_index(positions, group_count).compute_eager_sum(x.detach()).contiguous()


@segment_sum.register_fake
def _infer_segment_sum(x: Tensor, positions: Tensor, group_count: int) -> Tensor:
    return x.new_empty(group_count, *x.shape[1:])


@torch.library.custom_op("gnnspec::gather", mutates_args=())
def gather(x: Tensor, positions: Tensor) -> Tensor:
    """`index_select`, with a gradient that uses no floating-point atomics."""
    return x.index_select(0, positions).contiguous()


@gather.register_fake
def _infer_gather(x: Tensor, positions: Tensor) -> Tensor:
    return x.new_empty(positions.shape[0], *x.shape[1:])


def _save_positions(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.row_count = inputs[0].shape[0]


segment_sum.register_autograd(
    lambda ctx, gradient: (gather(gradient, *ctx.saved_tensors), None, None),
    setup_context=_save_positions,
)
gather.register_autograd(
    lambda ctx, gradient: (segment_sum(gradient, *ctx.saved_tensors, ctx.row_count), None),
    setup_context=_save_positions,
)


@torch.library.custom_op("gnnspec::check", mutates_args=())
def _check_condition(condition: Tensor, message: str) -> Tensor:
    if not condition:
        raise InputError(message)
    return condition.clone()


@_check_condition.register_fake
def _infer_check_output(condition: Tensor, message: str) -> Tensor:
    return torch.empty_like(condition)


def assert_all(condition: Tensor, message: str) -> Tensor:
    """A traceable assertion with no host synchronization. Returns a true scalar."""
    result = condition.all()
    if result.is_cpu and not torch._C._are_functorch_transforms_active():
        # Inductor would assert inside an OpenMP region, where an exception aborts the process.
        result = _check_condition(result, message)
    torch._assert_async(result, message)  # Also prevents dead code elimination of the operator.
    return result
