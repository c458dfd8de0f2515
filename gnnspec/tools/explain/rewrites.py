"""Lists the optimisations applied to a program and the ops that stay unfused, by source span."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.passes import optimize_for_backend
from gnnspec.compiler.passes.fusion.kernels import list_eager_fallbacks, partition_kernels
from gnnspec.compiler.passes.fusion.regions import Region, Unit
from gnnspec.core.diagnostics import Span


class Optimization(NamedTuple):
    span: Span
    name: str
    description: str


class CompiledProgram(NamedTuple):
    program: Program
    units: list[Unit]
    rewrites: list[Optimization]


def compile_explained_program(program: Program) -> CompiledProgram:
    """Each rewrite is described by its rule's function name and docstring."""
    applied_rules = []
    rewritten = optimize_for_backend(
        program, lambda rule, node: applied_rules.append((rule, node.span))
    )
    rewrites = [
        Optimization(
            span, rule.__name__.replace("_", " "), " ".join((inspect.getdoc(rule) or "").split())
        )
        for rule, span in applied_rules
        if span
    ]
    return CompiledProgram(*partition_kernels(rewritten), rewrites)


def list_optimizations(compiled: CompiledProgram) -> list[Optimization]:
    return [
        *compiled.rewrites,
        *_describe_sparse_inputs(compiled.program),
        *(fusion for unit in compiled.units for fusion in _describe_fusion(unit)),
        *_describe_eager_fallbacks(compiled.units),
    ]


def _describe_eager_fallbacks(units: list[Unit]) -> Iterator[Optimization]:
    for node, reason in list_eager_fallbacks(units):
        description = f"In PyTorch, this runs outside the fused kernels, because {reason}."
        if node.span:
            yield Optimization(node.span, f"run `{node.op}` eagerly", description)


def _describe_sparse_inputs(program: Program) -> Iterator[Optimization]:
    description = "In PyTorch, the cost of a wide sparse input scales with its non-zero count."
    for node in program.list_nodes():
        if node.op == "sparse" and node.span:
            yield Optimization(
                node.span, f"use sparse storage for {node.args[0].attrs.name}", description
            )


def _describe_fusion(unit: Unit) -> Iterator[Optimization]:
    if not isinstance(unit, Region):
        return
    name = f"fuse over {format_set((unit.index and unit.index.domain) or unit.domain)}"
    description = (
        "In PyTorch, fused kernels run these ops without storing their intermediate values. On a"
        " CPU, small workloads run eagerly."
    )
    spans = (node.span for node in unit.nodes if node.span)
    for span in {(span.source, span.line): span for span in spans}.values():
        yield Optimization(span, name, description)
