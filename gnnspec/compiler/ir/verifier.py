"""Checks the invariants that span several nodes. Type rules check those of a single node."""

from collections.abc import Sequence

from gnnspec.compiler.ir.node import TIME, Node, sort_topologically
from gnnspec.compiler.ir.registry import OPS, Trait, has_trait, require_valid


def verify_nodes(roots: Sequence[Node]) -> None:
    """Raises `IRError` at the first malformed node that `roots` depend on."""
    for root in roots:
        require_valid(root.loop is None, "a root is inside a loop body", root)
    for node in sort_topologically(roots):
        expected = OPS[node.op].infer_type(*node.args, *node.attrs)
        require_valid(node.type == expected, "the type differs from its type rule", node)
        require_valid(TIME not in node.shape[1:], "time is not the first axis", node)
        if has_trait(node, Trait.ELEMENTWISE):
            _verify_elementwise(node)
        if node.op == "concat":
            has_one_domain = all(arg.domain is node.domain for arg in node.args)
            require_valid(has_one_domain, "an operand of concat is not broadcast", node)
        scope = node.attrs.loop if has_trait(node, Trait.LOOP) else node.loop
        for arg in node.args:
            require_valid(arg.loop in (None, scope), "a value escapes its loop", arg, node)
        if node.op == "scan":
            count = node.attrs.carry_count
            for carry, updated_value in zip(node.args[:count], node.args[count:], strict=False):
                is_valid = carry.op == "carry" and carry.type == updated_value.type
                require_valid(is_valid, "a carry changes its type", carry, updated_value)


def _verify_elementwise(node: Node) -> None:
    ranks = {len(arg.shape) for arg in node.args if arg.domain}
    require_valid(ranks <= {len(node.shape)}, "operand axes are not aligned", node, *node.args)
    values = node.args[1:] if node.op == "where" else node.args
    dtypes = {arg.type.dtype for arg in values}
    require_valid(len(dtypes) == 1, "operands differ in dtype", node, *dtypes)
