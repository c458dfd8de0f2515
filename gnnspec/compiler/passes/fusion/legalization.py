"""Rewrites ops into the equivalent forms that kernels can fuse."""

from collections.abc import Container

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, Shape, collect_users, sort_topologically
from gnnspec.compiler.ir.ops import FUSABLE
from gnnspec.compiler.ir.ops.grouped import get_grouped_indices
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.fusion.sparsity import find_sparse_nodes

# A kernel holds a row in registers and a weight in cache. Above these sizes, BLAS is faster.
MAX_ROW_WIDTH = 1024
_MAX_WEIGHT_ELEMENTS = 1 << 17
_MAX_CONSTANT_VARIANTS = 3


def find_size_violation(x: Node) -> str | None:
    """Why a kernel cannot hold the tensor `x`, or None if it can."""
    if x.type.dtype not in ("float", "bool"):
        return f"it has an operand of type `{x.type.dtype}`"
    if x.type.timed:
        return "it has a time axis"
    is_matrix = x.domain is None and len(x.shape) == 2 and max(x.shape) <= MAX_ROW_WIDTH
    limit = _MAX_WEIGHT_ELEMENTS if is_matrix else MAX_ROW_WIDTH
    return f"an operand has over {limit:,} elements" if x.type.width > limit else None


def decompose_for_kernels(program: Program) -> Program:
    users = collect_users(sort_topologically(program.roots))
    shared_nodes: set[Node] = set()

    def decompose_and_track(original_node: Node, node: Node) -> Node:
        node = decompose_node(original_node, node)
        if len(users[original_node]) + (original_node in program.roots) > 1:
            shared_nodes.add(node)
        return node

    def decompose_node(original_node: Node, node: Node) -> Node:
        if node.domain is None:
            return node
        if node.op == "reshape":
            return builder.reshape(node.args[0], node.shape)
        if node.op == "segment_reduce" and node.attrs.reducer == "sum":
            return _fuse_grouped_sum(node, shared_nodes)
        if node.op == "embed" and any(
            user.op in FUSABLE and user.op != "gather" for user in users[original_node]
        ):
            return _decompose_embed(node)
        if node.op == "pow":
            return _decompose_pow(node)
        return _decompose_matmul(node) if node.op == "matmul" else node

    return transform_program(program, decompose_and_track)


def _decompose_embed(node: Node) -> Node:
    """A lookup in a small table is a gather. Each thread accumulates a copy of its gradient."""
    table, x = node.args
    if table.type.width > _MAX_WEIGHT_ELEMENTS or find_size_violation(node) or not node.shape:
        return node
    classes = make_node("classes", attrs=table.shape[:1])
    rows = make_node("rows_of_table", table, classes)
    return builder.gather(rows, make_node("class_index", x, classes))


def _decompose_pow(node: Node) -> Node:
    """The exponents that PyTorch also evaluates without `pow`."""
    x, exponent = node.args[0], builder.get_scalar(node.args[1])
    if exponent in (0.5, -0.5):
        return make_node("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in (2, 3, -1, -2):
        return node
    product = x
    for _ in range(int(abs(exponent)) - 1):
        product = make_node("mul", product, x)
    return product if exponent > 0 else builder.apply_aligned("div", 1.0, product)


def _decompose_matmul(node: Node) -> Node:
    """A per-row product is a multiplication and a sum, if all of its terms fit in one row."""
    if any(find_size_violation(x) for x in node.args):
        return node
    a, b = node.args
    if b.shape[-1] == 1 and a.type.width <= MAX_ROW_WIDTH:
        row = _reshape_source(b, (*b.shape[:-2], 1, b.shape[-2]))
        terms, axis = builder.mul(a, row), -1
    else:
        terms = builder.mul(
            _reshape_source(a, (*a.shape, 1)), _reshape_source(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        )
        axis = -2
    if terms.type.width > MAX_ROW_WIDTH:
        return node
    return builder.reshape(builder.reduce_axis(terms, "sum", axis), node.shape)


def _reshape_source(x: Node, shape: Shape) -> Node:
    if x.op == "gather":
        return builder.gather(_reshape_source(x.args[0], shape), x.args[1])
    return builder.reshape(x, shape)


def _fuse_grouped_sum(node: Node, shared_nodes: Container[Node]) -> Node:
    """A grouped product adds each row to its segment's sum, instead of storing it."""
    (x, target), scales = node.args, []
    while x not in shared_nodes and x.op in ("reshape", "mul"):
        *narrower_operands, x = sorted(x.args, key=lambda operand: operand.type.width)
        scales += narrower_operands
    is_fusable = x.op == "grouped_matmul" and x not in shared_nodes and not x.attrs.has_target
    if not is_fusable or any(scale.type.width > 1 for scale in scales):
        return node
    (rows, table), (groups, source, _) = x.args[:2], get_grouped_indices(x.args, *x.attrs)
    for scale in scales:
        rows = builder.gather(rows, source) if source else rows
        rows, source = builder.mul(rows, builder.reshape(scale, (1,))), None
    return builder.reshape(
        builder.make_grouped_node(x.op, rows, table, groups, source, target), node.shape
    )


def split_dropouts(program: Program) -> Program:
    """Separates each dense dropout into key generation and a fusable masking op."""
    sparse = find_sparse_nodes(sort_topologically(program.roots))

    def split_dropout(original_node: Node, node: Node) -> Node:
        is_fusable = node.op == "dropout" and node.domain and not find_size_violation(node)
        return (
            builder.apply_dropout(node.args[0], node)
            if is_fusable and original_node not in sparse
            else node
        )

    return share_dropout_keys(transform_program(program, split_dropout))


def share_dropout_keys(program: Program) -> Program:
    """Makes each dropout use the keys that its VJP reads, so that both apply the same mask."""
    nodes = sort_topologically(program.roots)
    numbers = {node.attrs.number for node in nodes if node.op == "dropout_keys"}

    def use_keys(original_node: Node, node: Node) -> Node:
        has_keys = node.op == "dropout" and node.attrs.number in numbers
        return builder.apply_dropout(node.args[0], node) if has_keys else node

    return transform_program(program, use_keys) if numbers else program


def parameterize_constants(program: Program) -> Program:
    """Passes a constant that differs between layers as an argument, so they share one kernel."""
    constants: dict[object, set[Node]] = {}
    for node in sort_topologically(program.roots):
        for position, x in enumerate(node.args):
            if node.domain and x.type.dtype == "float" and builder.is_literal(x, node):
                constants.setdefault((node.span, node.op, position), set()).add(x)
    varying_constants = {
        site: xs for site, xs in constants.items() if len(xs) > _MAX_CONSTANT_VARIANTS
    }

    def wrap_constants(original_node: Node, node: Node) -> Node:
        args = (
            make_node("reshape", x, attrs=(x.shape,))
            if x in varying_constants.get((original_node.span, original_node.op, position), ())
            else x
            for position, x in enumerate(node.args)
        )
        return make_node(node.op, *args, attrs=node.attrs)

    return transform_program(program, wrap_constants) if varying_constants else program
