"""Selects the maxima and minima that require a bitwise identical operand in several stages.

The VJP of an extremum compares it with its operand. A sum or a matrix product that is
rematerialized may round differently, and then no element would equal the extremum.
"""

from dataclasses import replace

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.kernels.scheduling import KernelSpec

_COPY_OPS = ("gather", "expand", "reshape", "detach")


def rematerialize_extrema(spec: KernelSpec) -> KernelSpec:
    """Recomputes the saved extrema that `spec` compares, so that their operands are not saved."""
    comparisons = _list_comparisons(spec)
    if not any(_has_unstable_rounding(_list_ancestors(path[-1])) for path in comparisons):
        return spec
    # An extremum can depend on another extremum, so all extrema are recomputed.
    recomputed_nodes = {node for path in comparisons for node in path}
    arguments = {x: k for x, k in spec.arguments.items() if x not in recomputed_nodes}
    return replace(spec, arguments=arguments)


def select_exact_extrema(spec: KernelSpec) -> set[Node]:
    """The extrema whose operand must be computed once and stored."""
    compared_nodes = {path[-1] for path in _list_comparisons(spec)}
    outputs = {node for node, _ in spec.outputs}
    return {
        node
        for node in spec.list_nodes()
        if _is_extremum(node) and node not in spec.arguments
        if _has_unstable_rounding(ancestors := _list_ancestors(node))
        # With `grad`, another region can compare an output of `spec` with the extremum.
        if node in compared_nodes or (node in outputs and not outputs.isdisjoint(ancestors))
    }


def _list_comparisons(spec: KernelSpec) -> list[list[Node]]:
    """Each path from an operand of `eq` to the extremum that it is a copy of."""
    paths = []
    for node in spec.list_nodes():
        for operand in spec.list_operands(node) if node.op == "eq" else ():
            path = [operand]
            while path[-1].op in _COPY_OPS:
                path.append(path[-1].args[0])
            paths.append(path)
    return [path for path in paths if _is_extremum(path[-1])]


def _is_extremum(node: Node) -> bool:
    return node.op in ("segment_reduce", "reduce_axis") and node.attrs.reducer != "sum"


def _list_ancestors(extremum: Node) -> list[Node]:
    """The source of a gather is always stored, so the search ends there."""
    return sort_topologically(extremum.args[:1], lambda x: () if x.op == "gather" else x.args)


def _has_unstable_rounding(nodes: list[Node]) -> bool:
    return any(x.op in ("linear", "reduce_axis") for x in nodes)
