"""Outlines a region of a program as self-contained region IR."""

from gnnspec.compiler.ir.builder import is_literal, make_argument
from gnnspec.compiler.ir.node import Arena, Node
from gnnspec.compiler.ir.region import EDGES, ROWS, RegionIR
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.fusion.regions import Region


def outline_region(region: Region) -> RegionIR:
    """Argument `k` of the result is `region.inputs[k]`."""
    positions = {node: position for position, node in enumerate(region.inputs)}
    copies: dict[Node, Node] = {}
    with Arena().activate() as arena:
        rows, edges = (make_node("nodes", attrs=(name,)) for name in (ROWS, EDGES))
        for x, position in positions.items():
            domain = edges if region.is_on_edges(x) else rows
            if x.is_tensor:
                copies[x] = make_argument(position, x.type._replace(domain=x.domain and domain))
            else:
                target = (
                    rows if x is region.index else make_node("nodes", attrs=(f"set{position}",))
                )
                copies[x] = make_node("index_argument", domain, target, attrs=(position,))
        for node in region.nodes:
            args = [
                make_node("constant", attrs=x.attrs) if is_literal(x, node) else copies[x]
                for x in node.args
            ]
            if node.op == "gather" and node.args[1] is not region.index:
                source_type = args[0].type._replace(domain=args[1].target)
                args[0] = make_argument(positions[node.args[0]], source_type)
            copies[node] = make_node(node.op, *args, attrs=node.attrs)
    return RegionIR.from_outputs(arena, [copies[node] for node in region.outputs])
