"""Matrix products in which all rows of a group share one matrix, which is never copied per row.

The operands are two stacks of matrices, `[batch, m, k]`, and an index from each row to its group.
The attributes specify up to two more index operands. `source` gathers the first operand. `target`
gathers the second operand of `grouped_outer_sum`, and sums the rows of `grouped_matmul`.
"""

from typing import Any

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, Type
from gnnspec.compiler.ir.registry import define_op, require_valid

GROUPED_OPS = ("grouped_matmul", "grouped_outer_sum")


def get_grouped_indices[Index](
    operands: tuple[Index, ...], has_source: bool, has_target: bool
) -> tuple[Index, Index | None, Index | None]:
    """The groups, source and target among the operands of a grouped op."""
    return operands[2], operands[3] if has_source else None, operands[-1] if has_target else None


def _check_row_domain(x: Node, groups: Node, index: Node | None) -> None:
    row_domain = index.domain if index and index.target is x.domain else x.domain
    require_valid(row_domain is groups.domain, "the rows are not on the index's domain", x, groups)


def _infer_grouped_matmul(x: Node, table: Node, *extra_args: Any) -> Type:
    groups, source, target = get_grouped_indices((x, table, *extra_args[:-2]), *extra_args[-2:])
    _check_row_domain(x, groups, source)
    (batch, m, k), n = x.shape, table.shape[-1]
    is_valid = table.domain is groups.target and table.shape == (batch, k, n)
    require_valid(is_valid, "cannot multiply", x, table)
    return Type(target.target if target else groups.domain, (batch, m, n))


def _infer_grouped_outer_sum(a: Node, b: Node, *extra_args: Any) -> Type:
    groups, source, target = get_grouped_indices((a, b, *extra_args[:-2]), *extra_args[-2:])
    _check_row_domain(a, groups, source)
    _check_row_domain(b, groups, target)
    (batch, m, k), n = a.shape, b.shape[-1]
    require_valid(b.shape == (batch, m, n), "cannot multiply", a, b)
    return Type(groups.target, (batch, k, n))


def _compute_grouped_vjp(g: Node, y: Node, left: Node, right: Node, *_: Any) -> list[Node]:
    """Both ops are partial derivatives of the sum of `a[source] @ table[groups] * b[target]`."""
    groups, source, target = get_grouped_indices(y.args, *y.attrs)
    is_outer_sum = y.op == "grouped_outer_sum"
    rows, table = (right, g) if is_outer_sum else (g, right)
    return [
        builder.make_grouped_node(
            "grouped_matmul", rows, builder.transpose(table), groups, target, source
        ),
        builder.make_grouped_node(GROUPED_OPS[not is_outer_sum], left, g, groups, source, target),
    ]


_ATTRIBUTES = "has_source has_target"
# `x[row] @ table[groups[row]]`.
define_op("grouped_matmul", _infer_grouped_matmul, _ATTRIBUTES, vjp=_compute_grouped_vjp)
# The sum of `a[row].T @ b[row]` over the rows of each group.
define_op("grouped_outer_sum", _infer_grouped_outer_sum, _ATTRIBUTES, vjp=_compute_grouped_vjp)
