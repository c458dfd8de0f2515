"""Locates the first non-finite value by running an instrumented, unoptimized module."""

from typing import Any

import torch
from torch import Tensor, nn

from gnnspec.compiler.backends.pytorch.source import emit_source, get_class_name
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Span
from gnnspec.nn.classes import define_class


def find_non_finite(model: nn.Module, program: Program, feed: Any) -> Span | None:
    instrumented_nodes: list[Node] = []
    non_finite_nodes: list[Node] = []
    nullable_inputs = {
        input_spec.name for input_spec in program.interface.inputs if input_spec.gaps
    }

    def instrument_expression(node: Node, expression: str) -> str:
        instrumented_nodes.append(node)
        return f"_check({len(instrumented_nodes) - 1}, {expression})"

    def check_tensor(node_index: int, x: Tensor) -> Tensor:
        node = instrumented_nodes[node_index]

        def check_gradients(grad_inputs: Any, grad_outputs: Any) -> None:
            if not all(map(_is_finite, grad_inputs)):
                non_finite_nodes.append(node)

        if not _is_finite(x) and not (node.op == "input" and node.attrs.name in nullable_inputs):
            non_finite_nodes.append(node)
        if x.grad_fn is not None:
            x.grad_fn.register_hook(check_gradients)
        return x

    anchor = model.get_buffer("_anchor")
    with torch.random.fork_rng(devices=[anchor.device] * anchor.is_cuda), torch.enable_grad():
        source = emit_source(program, optimize=False, instrument=instrument_expression)
        reference_model = define_class(source, get_class_name(program), _check=check_tensor)()
        reference_model.to(anchor)
        reference_model.load_state_dict(model.state_dict())
        outputs = reference_model.train(model.training)(feed)
        differentiable_outputs = [x for x in outputs.values() if x.requires_grad]
        if not non_finite_nodes and differentiable_outputs:
            torch.autograd.backward(
                differentiable_outputs, [torch.rand_like(x) for x in differentiable_outputs]
            )
    return non_finite_nodes[0].span if non_finite_nodes else None


def _is_finite(x: Tensor | None) -> bool:
    return x is None or bool(torch.isfinite(x).all())
