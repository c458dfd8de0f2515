"""Selects the regions that the tiled lowering runs as loops, and the results of each loop."""

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.passes.fusion.regions import Region, partition_regions, trim_regions


def select_loop_regions(program: Program) -> list[Region]:
    units = partition_regions(program.list_nodes(), program.roots, _is_fusable)
    units = trim_regions(units, program.roots, _select_loop_nodes)
    return [unit for unit in units if isinstance(unit, Region) and _should_tile_region(unit)]


def has_row_blocks(region: Region) -> bool:
    """Whether the tiles of `region` are consecutive rows, so they also cover any empty group."""
    return region.index is None or region.index.op == "pair"


def list_results(region: Region) -> list[Node]:
    """The outputs of the loop. Empty groups belong to no neighbour tile, so per-group values other
    than reductions are recomputed outside the loop."""
    region_nodes = set(region.nodes)

    def is_result(node: Node) -> bool:
        return has_row_blocks(region) or node.op == "segment_reduce" or region.is_on_edges(node)

    def get_operands(node: Node) -> list[Node]:
        return [] if is_result(node) else [arg for arg in node.args if arg in region_nodes]

    return [node for node in sort_topologically(region.outputs, get_operands) if is_result(node)]


def _is_fusable(node: Node) -> bool:
    is_movement = node.op == "gather" or (
        node.op == "segment_reduce" and not is_edge_set(node.domain)
    )
    return (is_movement or node.op in ROWWISE) and node.domain is not None and not node.static


def _select_loop_nodes(region: Region) -> list[Node]:
    """For a `region` on nodes, select only the reductions and their operands.

    Later ops are faster on full tensors. Full tensors on edges are too large to fit in cache.
    """
    is_on_edges = is_edge_set(region.domain) or region.domain.op == "edge_pairs"
    if is_on_edges and has_row_blocks(region) and (region.index or _saves_memory_traffic(region)):
        return region.nodes
    members = set(region.nodes)
    reductions = [node for node in region.nodes if node.op == "segment_reduce"]
    return sort_topologically(reductions, lambda node: [x for x in node.args if x in members])


def _saves_memory_traffic(region: Region) -> bool:
    """A loop caches intermediate values, but copies each input once and each output twice."""
    copied_nodes = [x for x in region.inputs if x.domain is region.domain and x.is_tensor]
    copied_width = sum(x.type.width for x in (*copied_nodes, *region.outputs, *region.outputs))
    return sum(x.type.width for x in region.nodes if x.op != "reshape") > copied_width


def _should_tile_region(region: Region) -> bool:
    """Whether to tile `region`. A tile holds complete segments of one index between two sets.

    If all values have width 1, ops on full tensors are faster than a loop.
    """
    indices = {node.args[1] for node in region.nodes if node.op == "segment_reduce"}
    is_tileable = all(x is region.index and x.domain is not x.target for x in indices)
    return is_tileable and any(node.type.timed or node.type.width > 1 for node in region.nodes)
