"""Analysis and rewriting of pooling to `global`, and of the nodes that change during training."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import RANDOM
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.runtime.derived_inputs import KNOWN_SUFFIX

_FLOAT_SENTINEL = 3e38


def is_pool(node: Node) -> bool:
    return node.op == "segment_reduce" and node.args[1].op == "batch"


def find_learned_nodes(program: Program) -> set[Node]:
    """The nodes whose value may differ between training steps."""
    learned_nodes: set[Node] = set()
    for node in sort_topologically(program.roots):
        is_weight = node.op == "weight" and program.weights[node.attrs.number].learned
        is_known_label = node.op == "input" and node.attrs.name.endswith(KNOWN_SUFFIX)
        is_random = node.op in (*RANDOM, "batch_norm", "training")
        if is_weight or is_known_label or is_random or not learned_nodes.isdisjoint(node.args):
            learned_nodes.add(node)
    return learned_nodes


def route_pools_via_nodes(program: Program) -> Program:
    """Rewrite edge-to-graph gathers and reductions to go through the destination nodes."""

    def reroute_node(original_node: Node, node: Node) -> Node:
        if node.op not in ("gather", "segment_reduce", "degree") or node.args[-1].op != "chain":
            return node
        endpoint, graph = node.args[-1].args
        if node.op == "gather":
            return builder.gather(builder.gather(node.args[0], graph), endpoint)
        count = builder.segment_reduce(builder.degree(endpoint), graph, "sum")
        if node.op == "degree":
            return count
        reducer = node.attrs.reducer
        partial = builder.segment_reduce(node.args[0], endpoint, reducer)
        if reducer == "sum":
            return builder.segment_reduce(partial, graph, reducer)
        partial = builder.where(
            builder.is_segment_nonempty(endpoint),
            partial,
            -_FLOAT_SENTINEL if reducer == "max" else _FLOAT_SENTINEL,
        )
        return builder.where(
            builder.apply("gt", count, 0.0), builder.segment_reduce(partial, graph, reducer), 0.0
        )

    return transform_program(program, reroute_node)
