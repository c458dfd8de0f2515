"""Compiles a program to a module."""

import torch

from gnnspec.compiler.backends.pytorch.source import emit_source, get_class_name
from gnnspec.compiler.ir.program import Program
from gnnspec.nn.classes import define_class
from gnnspec.nn.module import Model


def build_module(program: Program, optimize: bool = True) -> Model:
    model: Model = define_class(emit_source(program, optimize), get_class_name(program))()
    model.program, model.optimized = program, optimize
    return model


def build_replica(program: Program, model: Model) -> Model:
    """Compile `program` to a module that shares the weights of `model`, but has its own mode."""
    with torch.device("meta"):
        replica = build_module(program)
    originals = dict(model.named_modules())
    for name, module in replica.named_modules():
        module._parameters, module._buffers = originals[name]._parameters, originals[name]._buffers
    return replica
