"""Normalizes equivalent forms of a sum of products into factors with labelled axes."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.fusion.legalization import MAX_ROW_WIDTH
from gnnspec.compiler.passes.rules.registry import SharedNodes

MIN_MATRIX_WIDTH = 128
"""Narrower rows cost less than sorting them by group."""
_MAX_FACTORS = 6
_MAX_TABLE_ELEMENTS = 1 << 23
_SEARCH_DEPTH = 10


class Axis:
    """Axes are compared by identity. An axis of size 1 has no label."""

    def __init__(self, size: int) -> None:
        self.size = size


Axes = tuple[Axis, ...]
AxisSlots = Sequence[Axis | None]


class Factor(NamedTuple):
    node: Node
    axes: Axes
    """The label of each axis of `node` whose size exceeds 1."""
    groups: Node | None = None
    """If set, `node` has one row for each group, and the factor is its gather by this index."""


def get_width(axes: Sequence[Axis]) -> int:
    return prod(axis.size for axis in axes)


def label_axes(shape: Shape) -> Axes:
    return tuple(Axis(size) for size in shape if size != 1)


def _assign_slots(shape: Shape, axes: Axes) -> list[Axis | None]:
    labels = iter(axes)
    return [None if size == 1 else next(labels) for size in shape]


def _select_axes(x: Node, slots: AxisSlots) -> Axes:
    """The labels of `x`, which broadcasts against `slots`."""
    return tuple(
        a for size, a in zip(x.shape, slots[-len(x.shape) :], strict=True) if a and size > 1
    )


def is_row_matrix(x: Node) -> bool:
    return x.domain is not None and len(x.shape) > 1 and x.type.width >= MIN_MATRIX_WIDTH


def is_groupable(index: Node, width: int) -> bool:
    """Whether to group by `index`. For an endpoint, a fused kernel handles a small `width`."""
    if index.op in ("src", "dst"):
        return width > MAX_ROW_WIDTH
    return width >= MIN_MATRIX_WIDTH and (
        index.target.op in ("global", "classes") or index.op == "chain"
    )


def match_table(x: Node, depth: int = _SEARCH_DEPTH) -> tuple[Node, Node] | None:
    """Return the per-group table and group index if `x` depends only on the group, else None."""
    if x.op == "gather":
        return x.args[0], x.args[1]
    if x.op == "embed" or (x.op == "linear" and x.args[0].op == "one_hot"):
        table, class_ids = (
            x.args if x.op == "embed" else (builder.transpose(x.args[1]), x.args[0].args[0])
        )
        if class_ids.shape:
            return None
        classes = make_node("classes", attrs=table.shape[:1])
        return make_node("rows_of_table", table, classes), make_node(
            "class_index", class_ids, classes
        )
    # Unused groups are evaluated too, and their zero gradient times an infinity would be NaN.
    if depth == 0 or x.op not in ROWWISE or x.type.dtype != "float" or predicates.is_partial_op(x):
        return None
    tables, indices = {}, set()
    for arg in (arg for arg in x.args if arg.domain):
        if not (match := match_table(arg, depth - 1)):
            return None
        tables[arg], index = match
        indices.add(index)
    if len(indices) != 1:
        return None
    table_size = getattr(index.target.attrs, "class_count", 1) * x.type.width
    if table_size > _MAX_TABLE_ELEMENTS and x.op not in ("reshape", "transpose"):
        return None
    return make_node(x.op, *(tables.get(arg, arg) for arg in x.args), attrs=x.attrs), index


def _is_outer_product(x: Node) -> bool:
    while x.op in ("reshape", "transpose"):
        x = x.args[0]
    return x.op in ("mul", "matmul") and all(
        4 * arg.type.width <= x.type.width or _is_outer_product(arg) for arg in x.args
    )


class Product:
    """A value as the product of `factors`, summed over the labels that the value lacks."""

    def __init__(self, domain: Node, shared_nodes: SharedNodes) -> None:
        self._shared_nodes = shared_nodes
        self._domain: Node | None = domain
        self.factors: list[Factor] = []
        self.summed_axes: set[Axis] = set()
        self.segment_index: Node | None = None
        """If set, some factors are on its edges, and the product is summed over them too."""
        self.cost = 0
        """The elements per row of the wide values that the original expression computes."""

    def expand(self, x: Node, axes: Axes, depth: int = _SEARCH_DEPTH) -> None:
        """Adds the factors of `x`. A narrow value is one factor, unless it is the root."""
        is_wide = x.domain is not None and x.type.width >= MIN_MATRIX_WIDTH
        if is_wide and x.op == "gather" and _is_outer_product(x.args[0]):
            first_factor, domain, self._domain = len(self.factors), self._domain, None
            self.expand(x.args[0], axes, depth - 1)
            self.factors[first_factor:] = (
                gather_factor(factor, x.args[1]) for factor in self.factors[first_factor:]
            )
            self._domain = domain
            return
        if is_wide and x.op == "segment_reduce" and self._expand_segment_sum(x, axes, depth):
            return
        if is_wide and (match := match_table(x)) and is_groupable(match[1], x.type.width):
            self.factors.append(Factor(match[0], axes, match[1]))
            self.cost += x.type.width
            return
        if is_wide and (operands := _split_linear(x, axes, self._shared_nodes)):
            self.factors += (Factor(*operand) for operand in operands)
            self.cost += x.type.width
            return
        can_expand = depth > 0 and len(self.factors) < _MAX_FACTORS
        operands = _label_operands(x, axes) if can_expand else None
        if operands is None or not (is_wide or depth == _SEARCH_DEPTH):
            self.factors.append(Factor(x, axes))
            return
        self.cost += x.type.width * (is_wide and x.op in ("mul", "div", "matmul"))
        for operand, operand_axes in operands:
            self.summed_axes |= {*operand_axes} - {*axes}
            self.expand(operand, operand_axes, depth - 1)

    def _expand_segment_sum(self, x: Node, axes: Axes, depth: int) -> bool:
        """Expands `x` if it is the product's first per-node segment sum of outer products."""
        message, index = x.args
        is_candidate = x.attrs.reducer == "sum" and index.op in ("src", "dst")
        operand = message.args[0] if message.op == "gather" else message
        is_first = self.segment_index is None and x.domain is self._domain
        if not (is_first and is_candidate and _is_outer_product(operand)):
            return False
        self.segment_index = index
        self.cost += x.type.width
        self.expand(message, axes, depth - 1)
        return True


def materialize(factor: Factor) -> Node:
    if factor.groups is None:
        return factor.node
    if factor.groups.op != "class_index":
        return builder.gather(factor.node, factor.groups)
    table = make_node("table_of_rows", builder.flatten(factor.node))
    rows = make_node("embed", table, factor.groups.args[0])
    return builder.reshape(rows, factor.node.shape)


def gather_factor(factor: Factor, index: Node) -> Factor:
    return Factor(builder.gather(materialize(factor), index), factor.axes)


def _split_linear(x: Node, axes: Axes, shared_nodes: SharedNodes) -> list[tuple[Node, Axes]] | None:
    """The input and weight of a linear map whose result is reshaped to the matrix `x`."""
    if x.op != "reshape" or len(axes) < 2:
        return None
    flat = x.args[0]
    product, *bias = flat.args if flat.op == "add" and flat.args[1].domain is None else (flat,)
    is_single_use = not any(node in shared_nodes for node in (x, flat, product))
    if (
        not is_single_use
        or product.op != "linear"
        or any(y.shape != (x.type.width,) for y in (product, *bias))
    ):
        return None
    hidden, weight = product.args
    if bias:
        hidden = builder.concat([hidden, builder.constant(1)])
        weight = builder.concat([weight, builder.reshape(bias[0], (x.type.width, 1))])
    inner = label_axes(hidden.shape)
    matrices = builder.reshape(builder.transpose(weight), (*hidden.shape, *x.shape))
    return [(hidden, inner), (matrices, inner + axes)]


def _label_operands(x: Node, axes: Axes) -> list[tuple[Node, Axes]] | None:
    """The operands of a multilinear op with their labels, or None for any other op."""
    if any(arg.type.timed or arg.type.dtype != "float" for arg in x.args):
        return None
    slots = _assign_slots(x.shape, axes)
    match x.op:
        case "reshape" if [size for size in x.args[0].shape if size != 1] == [a.size for a in axes]:
            return [(x.args[0], axes)]
        case "transpose":
            return [(x.args[0], _select_axes(x.args[0], [*slots[:-2], slots[-1], slots[-2]]))]
        case "mul" | "expand":
            return [(arg, _select_axes(arg, slots)) for arg in x.args]
        case "div" if x.args[1].type.width < MIN_MATRIX_WIDTH:
            operands = x.args[0], builder.apply_aligned("div", 1.0, x.args[1])
            return [(arg, _select_axes(arg, slots)) for arg in operands]
        case "reduce_axis" if x.attrs.reducer == "sum":
            slots[x.attrs.axis] = Axis(x.args[0].shape[x.attrs.axis])
            return [(x.args[0], _select_axes(x.args[0], slots))]
        case "matmul":
            (a, b), inner = x.args, Axis(x.args[0].shape[-1])
            return [
                (a, _select_axes(a, [*slots[:-1], inner])),
                (b, _select_axes(b, [*slots[:-2], inner, slots[-1]])),
            ]
    return None
