"""A region's kernels for one backend and mode, and their autograd function."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels import policy, scheduling
from gnnspec.kernels.scheduling import BackwardSpec, Flags, Kernel, KernelSpec

Outputs = tuple[Tensor, ...]


class Specialization:
    """`run_reference` evaluates the region eagerly. `compile_kernel` is the backend."""

    result_dtype: torch.dtype | None = None
    """If set, the type that every float output is cast to, for a model in half precision."""

    def __init__(
        self,
        region: RegionIR,
        run_reference: Callable[..., Outputs],
        compile_kernel: Callable[[KernelSpec], Kernel],
    ) -> None:
        self.region, self.run_reference = region, run_reference
        self._compile_kernel = compile_kernel
        self._spec = spec = scheduling.build_forward_spec(region)
        self._stored = [node for node, _ in spec.outputs]
        self._bool_outputs = [node for node in self._stored if node.type.dtype == "bool"]
        self._returns_slots = not self._bool_outputs and self._stored == region.outputs
        tensors = [node for node in spec.list_nodes() if node.op != "reshape"]
        self._row_work = sum(x.type.width for x in tensors if x.domain is region.domain)
        self._edge_work = sum(x.type.width for x in tensors if spec.is_on_edges(x))
        self._is_single_matmul = [x.op for x in tensors if x not in spec.arguments] == ["linear"]
        self._length_position = region.arguments[
            region.segment_index or next(x for x in region.arguments if x.domain is region.domain)
        ]
        self._cumulative_work = 0
        self._saved_nodes: dict[Flags, list[Node]] = {}
        self._backward: dict[tuple[Flags, Flags], tuple[BackwardSpec, Kernel | None]] = {}

    def get_dtype(self, node: Node) -> torch.dtype:
        """The type in which the forward kernel returns an output or a saved value."""
        return torch.bool if node in self._bool_outputs else torch.float32

    def count_rows(self, arguments: Sequence[Any]) -> int:
        argument = arguments[self._length_position]
        return int(argument.group_count) if self.region.segment_index else len(argument)

    def should_compile(self, arguments: Sequence[Any]) -> bool:
        argument = arguments[self._length_position]
        if self.region.segment_index:
            length, row_count = argument.positions.shape[0], argument.group_count
        else:
            length = row_count = len(argument)
        call_work = row_count * self._row_work + length * self._edge_work
        if self._is_single_matmul and call_work < policy.MIN_SINGLE_MATMUL_WORK:
            return False
        is_profitable = policy.should_compile(call_work, self._cumulative_work)
        self._cumulative_work += call_work
        return is_profitable

    def __call__(self, arguments: Sequence[Any]) -> Outputs:
        if torch.is_grad_enabled():
            needs_grad = tuple([getattr(x, "requires_grad", False) for x in arguments])
            if any(needs_grad):
                outputs: Outputs = _KernelFunction.apply(self, needs_grad, *arguments)
                return outputs
        return self.run_forward(arguments)[0]

    @cached_property
    def forward_kernel(self) -> Kernel:
        return self._compile_kernel(self._spec)

    def run_forward(
        self, arguments: Sequence[Any], saved_nodes: Sequence[Node] = ()
    ) -> tuple[Outputs, list[Tensor]]:
        """Returns the outputs, and the values of `saved_nodes`."""
        kernel = self.forward_kernel
        if not saved_nodes and self._returns_slots:
            return tuple(kernel(arguments, self.count_rows(arguments))), []
        nodes = self._stored + [node for node in kernel.savable if node in saved_nodes]
        values = dict(
            zip(nodes, kernel(arguments, self.count_rows(arguments), saved_nodes), strict=True)
        )
        for node in self._bool_outputs:
            values[node] = values[node].bool()
        return tuple([values[x] for x in self.region.outputs]), [values[x] for x in saved_nodes]

    def get_saved_nodes(self, needs_grad: Flags) -> list[Node]:
        if needs_grad not in self._saved_nodes:
            available_nodes = {*self._stored, *self.forward_kernel.savable} - set(
                self.region.arguments
            )
            has_seed = (True,) * len(self.region.outputs)
            gradients = scheduling.differentiate_region(self.region, needs_grad, has_seed)
            self._saved_nodes[needs_grad] = scheduling.select_saved_nodes(
                gradients, available_nodes
            )
        return self._saved_nodes[needs_grad]

    def get_backward_kernel(
        self, needs_grad: Flags, has_seed: Flags
    ) -> tuple[BackwardSpec, Kernel | None]:
        if (needs_grad, has_seed) not in self._backward:
            gradients = scheduling.differentiate_region(self.region, needs_grad, has_seed)
            saved_nodes = self.get_saved_nodes(needs_grad)
            spec = scheduling.build_backward_spec(
                self.region, gradients, saved_nodes, len(needs_grad)
            )
            kernel = self._compile_kernel(spec.kernel) if spec.kernel.outputs else None
            self._backward[needs_grad, has_seed] = spec, kernel
        return self._backward[needs_grad, has_seed]

    def run_backward(
        self,
        arguments: Sequence[Any],
        needs_grad: Flags,
        saved_tensors: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Returns one gradient for each argument, given one for each output."""
        spec, kernel = self.get_backward_kernel(needs_grad, tuple([g is not None for g in seeds]))
        values: list[Any] = [*arguments, *saved_tensors, *seeds]
        results = kernel(values, self.count_rows(arguments)) if kernel else []
        terms = [(position, results[slot]) for position, slot in spec.computed]
        terms += [(position, values[seed]) for position, seed in spec.forwarded]
        gradients: list[Tensor | None] = [None] * len(arguments)
        for position, term in terms:
            total = gradients[position]
            gradients[position] = term if total is None else total + term
        return gradients


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Specialization, needs_grad: Flags, *arguments: Any) -> Outputs:
        outputs, saved_tensors = region.run_forward(arguments, region.get_saved_nodes(needs_grad))
        ctx.region, ctx.needs_grad = region, needs_grad
        ctx.indices = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.save_for_backward(
            *(x if isinstance(x, Tensor) else None for x in arguments), *saved_tensors
        )
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        region, needs_grad, saved_tensors = ctx.region, ctx.needs_grad, ctx.saved_tensors
        arguments = [
            index if x is None else x for x, index in zip(saved_tensors, ctx.indices, strict=False)
        ]
        if torch.is_grad_enabled():  # Higher-order differentiation requires an autograd graph.
            gradients = compute_eager_gradients(region.run_reference, arguments, needs_grad, seeds)
        else:
            gradients = region.run_backward(
                arguments, needs_grad, saved_tensors[len(arguments) :], seeds
            )
        return None, None, *gradients


def compute_eager_gradients(
    function: Callable[..., Outputs],
    arguments: Sequence[Any],
    needs_grad: Flags,
    seeds: Sequence[Tensor | None],
) -> list[Tensor | None]:
    # Views make the arguments independent for autograd, since one may depend on another.
    views = [
        x.view_as(x) if is_required else x
        for x, is_required in zip(arguments, needs_grad, strict=True)
    ]
    pairs = zip(function(*views), seeds, strict=True)
    seeded_outputs = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
    if not seeded_outputs:
        return [None] * len(arguments)
    inputs = [x for x, is_required in zip(views, needs_grad, strict=True) if is_required]
    outputs, weights = zip(*seeded_outputs, strict=True)
    gradients = iter(
        torch.autograd.grad(outputs, inputs, weights, create_graph=True, allow_unused=True)
    )
    return [next(gradients) if is_required else None for is_required in needs_grad]
