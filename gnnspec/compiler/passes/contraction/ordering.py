"""Contracts factors in pairs, cheapest first, and counts the computed elements."""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.contraction.factors import (
    Axes,
    Axis,
    Factor,
    get_width,
    materialize,
)
from gnnspec.compiler.passes.rules.endpoints import compute_before_gather

_ASSUMED_DEGREE = 8


class _Roles(NamedTuple):
    """The axes of a batched matrix product."""

    batch: Axes
    left: Axes
    inner: Axes
    right: Axes


def _classify_axes(a: Factor, b: Factor, retained_axes: Collection[Axis]) -> _Roles:
    common_axes = [axis for axis in b.axes if axis in a.axes]
    return _Roles(
        tuple(axis for axis in common_axes if axis in retained_axes),
        tuple(axis for axis in a.axes if axis not in common_axes),
        tuple(axis for axis in common_axes if axis not in retained_axes),
        tuple(axis for axis in b.axes if axis not in common_axes),
    )


def arrange_axes(x: Node, axes: Axes, *axis_groups: Sequence[Axis]) -> Node:
    """Permutes `x`, whose labels are `axes`, and flattens each of `axis_groups` into one axis."""
    if x.op == "gather":
        return builder.gather(arrange_axes(x.args[0], axes, *axis_groups), x.args[1])
    order, position = list(axes), 0
    for axis in (axis for group in axis_groups for axis in group if axis in axes):
        if (index := order.index(axis)) < position or position == len(axes):
            # The IR swaps only the last two axes, which moves `axis` after all later axes.
            shape = get_width(order[:index]), axis.size, get_width(order[index + 1 :])
            x = builder.transpose(builder.reshape(x, shape))
            order.append(order.pop(index))
            index = len(axes) - 1
        position = index + 1
    sizes = (get_width([axis for axis in group if axis in axes]) for group in axis_groups)
    return builder.reshape(x, tuple(sizes))


def _split_gather(x: Node, domain: Node | None) -> tuple[Node, Node | None]:
    return (x.args[0], x.args[1]) if x.op == "gather" else (builder.broadcast(x, domain), None)


class Contraction:
    def __init__(self, factors: Sequence[Factor], result_axes: Axes) -> None:
        self._factors, self._result_axes = list(factors), result_axes
        self.cost = 0
        """The elements per row of the values that have been built."""

    def build_row_product(self) -> Factor:
        self._contract_factors(1)
        [factor] = self._factors
        return Factor(self._materialize_factor(factor), factor.axes)

    def build_segment_sum(self, index: Node) -> Factor | None:
        """The sum over each segment, if its last step is an outer product."""
        self._contract_factors(2)
        if len(self._factors) < 2:
            return None
        a, b = self._factors
        batch, left, inner, right = _classify_axes(a, b, self._result_axes)
        if not (left and right):
            return None
        (x, source), (y, target) = (
            _split_gather(
                arrange_axes(self._materialize_factor(factor), factor.axes, batch, inner, axes),
                index.domain,
            )
            for factor, axes in ((a, left), (b, right))
        )
        total = builder.make_grouped_node("grouped_outer_sum", x, y, index, source, target)
        self.cost += get_width(a.axes) + get_width(b.axes)
        return Factor(total, batch + left + right)

    def _list_retained_axes(self, *excluded_positions: int) -> set[Axis]:
        others = (x for k, x in enumerate(self._factors) if k not in excluded_positions)
        return {*self._result_axes, *(axis for factor in others for axis in factor.axes)}

    def _contract_factors(self, factor_count: int) -> None:
        for position, factor in enumerate(self._factors):
            retained_axes = self._list_retained_axes(position)
            if summed_axes := [axis for axis in factor.axes if axis not in retained_axes]:
                axes = tuple(axis for axis in factor.axes if axis in retained_axes)
                x = arrange_axes(factor.node, factor.axes, axes, summed_axes)
                self._factors[position] = Factor(builder.reduce_axis(x, "sum"), axes, factor.groups)
        while len(self._factors) > factor_count:
            pair = min(combinations(range(len(self._factors)), 2), key=self._estimate_cost)
            a, b = sorted((self._factors[k] for k in pair), key=_rank_operand)
            product = self._contract_pair(a, b, self._list_retained_axes(*pair))
            self.cost += _estimate_row_cost(get_width(product.axes), product.node)
            self._factors = [*(x for k, x in enumerate(self._factors) if k not in pair), product]

    def _estimate_cost(self, pair: tuple[int, int]) -> int:
        axes = {axis for position in pair for axis in self._factors[position].axes}
        operands = (self._factors[position].node for position in pair)
        return _estimate_row_cost(
            get_width(list(axes & self._list_retained_axes(*pair))), *operands
        )

    def _materialize_factor(self, factor: Factor) -> Node:
        self.cost += get_width(factor.axes) * bool(factor.groups)
        return materialize(factor)

    def _contract_pair(self, a: Factor, b: Factor, retained_axes: Collection[Axis]) -> Factor:
        batch, left, inner, right = _classify_axes(a, b, retained_axes)
        axes, x = batch + left + right, self._materialize_factor(a)
        if inner and right:
            x = arrange_axes(x, a.axes, batch, left, inner)
            matrix = arrange_axes(b.node, b.axes, batch, inner, right)
            if b.groups:
                x, source = _split_gather(x, b.groups.domain)
                product = builder.make_grouped_node(
                    "grouped_matmul", x, matrix, b.groups, source, None
                )
                return Factor(product, axes)
            if matrix.domain is None and not batch:
                weight = builder.transpose(builder.reshape(matrix, matrix.shape[1:]))
                product = builder.linear(x, weight)
                return Factor(compute_before_gather(product, ()) or product, axes)
            return Factor(make_node("matmul", x, matrix), axes)
        layout = batch, left, right, inner
        operands = (
            arrange_axes(x, a.axes, *layout),
            arrange_axes(self._materialize_factor(b), b.axes, *layout),
        )
        self.cost += get_width(axes + inner) * bool(inner)
        return Factor(builder.reduce_axis(builder.mul(*operands), "sum"), axes)


def _estimate_row_cost(width: int, *operands: Node) -> int:
    """The elements per row, for a value that may be computed once per node or once per call."""
    row_operands = [x for x in operands if x.domain]
    if len(row_operands) == 1 and predicates.is_expanding_gather(row_operands[0]):
        return width // _ASSUMED_DEGREE
    return width * bool(row_operands)


def _rank_operand(factor: Factor) -> tuple[bool, bool, int]:
    """A sort key for `factor`. The higher key is the right operand, which rows may share."""
    return factor.groups is not None, factor.node.domain is None, get_width(factor.axes)
