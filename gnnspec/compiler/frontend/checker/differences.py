"""Subtracts and compares scalar attributes, such as timestamps, before they lose precision.

Consecutive float32 Unix times are 128 s apart. A second input stores the rounding error of such an
attribute, and `a - b` becomes `(a - b) + (a.residual - b.residual)`. The first difference is exact
for nearby values (Sterbenz's lemma), so the sum has float32's relative precision.
"""

import ctypes
from collections.abc import Mapping

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import rebuild_nodes
from gnnspec.core.schema import Attribute
from gnnspec.runtime.interface import RESIDUAL_SUFFIX

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FLOAT_SENTINEL = 3e38


def make_residual_input(attribute: Node) -> Node:
    attrs = attribute.attrs.name + RESIDUAL_SUFFIX, attribute.shape, "float", 0
    return make_node("input", attribute.args[0], attrs=attrs)


def add_residuals(
    roots: list[Node], attributes: Mapping[str, Attribute]
) -> tuple[list[Node], dict[str, Attribute]]:
    """Return the rewritten `roots`, and `attributes` extended with the residual inputs."""
    scalars = {
        name: attribute
        for name, attribute in attributes.items()
        if attribute.kind in ("float", "int") and attribute.shape == (1,) and not attribute.timed
    }
    residuals: dict[Node, Node | None] = {}

    def get_residual(x: Node) -> Node | None:
        """Return the rounding error of `x`, if `x` only copies values of a scalar attribute."""
        if x not in residuals:
            residuals[x] = build_residual(x)
        return residuals[x]

    def build_residual(x: Node) -> Node | None:
        if x.op == "input" and x.attrs.name in scalars:
            return make_residual_input(x)
        is_extremum = x.op == "segment_reduce" and x.attrs.reducer in ("max", "min")
        is_copy = x.op in ("gather", "relabel") or (x.op == "cast" and x.type.dtype == "float")
        if not (is_extremum or is_copy) or (residual := get_residual(x.args[0])) is None:
            return None
        if is_extremum:
            is_selected = builder.apply("eq", x.args[0], builder.gather(x, x.args[1]))
            fill = -_FLOAT_SENTINEL if x.attrs.reducer == "max" else _FLOAT_SENTINEL
            residual = builder.where(is_selected, residual, fill)
        return residual if x.op == "cast" else make_node(x.op, residual, *x.args[1:], attrs=x.attrs)

    def compensate_rounding(original_node: Node, node: Node) -> Node:
        if node.op not in ("sub", *_COMPARISONS) or node.args[0].type.dtype != "float":
            return node
        # `x == x` tests for a missing value.
        if node.args[0] is node.args[1]:
            return node
        errors = [
            _get_constant_residual(x) if x.op == "constant" else get_residual(x) for x in node.args
        ]
        if errors[0] is None or errors[1] is None:
            return node
        difference = builder.add(builder.sub(*node.args), builder.sub(errors[0], errors[1]))
        return difference if node.op == "sub" else builder.apply(node.op, difference, 0.0)

    roots = rebuild_nodes(roots, compensate_rounding)
    input_names = {x.attrs.name for x in sort_topologically(roots) if x.op == "input"}
    residual_attributes = {
        name + RESIDUAL_SUFFIX: attribute.model_copy(update={"kind": "float"})
        for name, attribute in attributes.items()
        if name + RESIDUAL_SUFFIX in input_names
    }
    return roots, {**attributes, **residual_attributes}


def _get_constant_residual(constant: Node) -> Node | None:
    """Return None unless `constant` is a scalar in the range where float32 skips integers."""
    value = builder.get_scalar(constant)
    if value is None or not 2**24 < abs(value) < _FLOAT_SENTINEL:
        return None
    return builder.constant(value - ctypes.c_float(value).value)
