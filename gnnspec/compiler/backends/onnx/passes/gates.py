"""Emits one matmul per RNN gate, since each add or slice is a memory pass in ONNX Runtime."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes.analysis import predicates

_MIN_GATE_WIDTH = 16


def merge_linear_sums(program: Program) -> Program:
    """Fuse a sum of widening linear maps into one linear map of their concatenated inputs."""
    users, roots = collect_users(sort_topologically(program.roots)), set(program.roots)
    shared_nodes: set[Node] = set()

    def merge_node(original_node: Node, node: Node) -> Node:
        if node.op == "add" and node.domain and not is_edge_set(node.domain):
            node = _merge_linear_terms(node, shared_nodes) or node
        if len(users[original_node]) + (original_node in roots) > 1:
            shared_nodes.add(node)
        return node

    return transform_program(program, merge_node)


def split_sliced_linears(program: Program) -> Program:
    """Split a linear map that is only read through disjoint slices into one map per slice."""
    users, roots = collect_users(sort_topologically(program.roots)), set(program.roots)

    def is_only_sliced(x: Node) -> bool:
        slices = [user for user in users[x] if user.op == "slice" and user.attrs.axis == -1]
        widths = [output_slice.shape[-1] for output_slice in slices]
        has_only_slice_users = (
            x not in roots and len(slices) == len(users[x]) and sum(widths) <= x.shape[-1]
        )
        return has_only_slice_users and min(widths) >= _MIN_GATE_WIDTH

    def split_node(original_node: Node, node: Node) -> Node:
        if (
            original_node.op != "slice"
            or original_node.domain is None
            or not original_node.args[0].op == node.args[0].op == "add"
        ):
            return node
        sliced_value, (product, bias) = original_node.args[0], node.args[0].args
        if product.op != "linear" or bias.domain or bias.shape != product.shape[-1:]:
            return node
        if len(users[sliced_value.args[0]]) > 1 or not is_only_sliced(sliced_value):
            return node
        (x, weight), bounds = product.args, (node.attrs.start, node.attrs.stop)
        output_slice = builder.linear(x, builder.slice_axis(weight, -2, *bounds))
        return builder.add(output_slice, builder.slice_axis(bias, -1, *bounds))

    return transform_program(program, split_node)


def _merge_linear_terms(total: Node, shared_nodes: set[Node]) -> Node | None:
    terms = predicates.collect_terms(total, shared_nodes)
    products = [x for x, _ in terms if x.op == "linear" and x.type == total.type]
    biases = [x for x, _ in terms if x.domain is None and predicates.is_learned(x)]
    if len(products) < 2 or len(products) + len(biases) < len(terms):
        return None
    if any(negative for _, negative in terms) or not shared_nodes.isdisjoint(products):
        return None
    inputs, weights = (
        builder.concat([x.args[operand_index] for x in products]) for operand_index in (0, 1)
    )
    if inputs.shape[-1] > total.shape[-1]:
        return None
    result = builder.linear(inputs, weights)
    return (
        builder.add(result, predicates.build_sum([(x, False) for x in biases]))
        if biases
        else result
    )
