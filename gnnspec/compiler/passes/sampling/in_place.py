"""Makes the outermost hop read full-graph arrays in place, if it only gathers from them.

The outermost level is by far the largest, and this avoids renumbering and copying its rows.
"""

from collections.abc import Callable
from dataclasses import replace

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.sampling.blocks import Blocks, Leaf


def enable_in_place_reads(blocks: Blocks, is_resident: Callable[[Node], bool]) -> Blocks:
    """`is_resident` returns whether a full-graph value is stored in the model's input format."""
    program, leaves = optimize_program(blocks.program), dict(blocks.leaves)
    outermost_domains = {
        edges.type.endpoints[0]: hop.edges.type.endpoints[0]
        for hop, edges in blocks.hops.items()
        if not hop.is_query and hop.source_level == blocks.depth
    }

    def strip_detach(x: Node) -> Node:
        return x.args[0] if x.op == "detach" else x

    nodes = sort_topologically(program.roots)
    for x in nodes:
        if x.domain in outermost_domains and not (
            strip_detach(x).op == "input" and is_resident(leaves[strip_detach(x).attrs.name].node)
        ):
            del outermost_domains[x.domain]
    inputs = {input_spec.name: input_spec for input_spec in program.interface.inputs}

    def replace_prefix_with_input(original_node: Node, node: Node) -> Node:
        if node.op != "prefix" or node.args[0].domain not in outermost_domains:
            return node
        outer_input, set_name = strip_detach(node.args[0]), format_set(node.args[1])
        outer_name, name = (
            outer_input.attrs.name,
            f"{set_name}.{outer_input.attrs.name.partition('.')[2]}",
        )
        leaves[name] = Leaf("value", leaves[outer_name].node, leaves[f"{set_name}.count"].placement)
        inputs[name] = replace(inputs[outer_name], name=name, set=set_name)
        x = make_node("input", node.args[1], attrs=(name, *outer_input.attrs[1:]))
        return x if outer_input is node.args[0] else make_node("detach", x)

    program = transform_program(program, replace_prefix_with_input)
    interface = replace(program.interface, inputs=tuple(inputs.values()))
    in_place = frozenset(map(format_set, outermost_domains.values()))
    return Blocks(replace(program, interface=interface), blocks.hops, leaves, in_place)
