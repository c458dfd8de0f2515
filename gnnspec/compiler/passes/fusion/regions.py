"""Partitions nodes into regions, each of which runs in one pass over a set's rows and their edges.

A region covers the rows of `domain` and, if it has an `index`, the edges that the index reduces
into them. A region stores no edge tensor, and ends at a value that other rows read, since that
value must be complete.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gnnspec.compiler.ir.builder import is_literal
from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.ops import RANDOM, ROWWISE
from gnnspec.compiler.ir.sets import SEARCH_OPS, is_edge_set, list_ancestors

_GEOMETRY_SETS = (*SEARCH_OPS, "edge_pairs")
_MAX_GEOMETRY_WIDTH = 64


@dataclass(eq=False)
class Region:
    domain: Node
    index: Node | None
    loop: int | None
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)

    def is_on_edges(self, node: Node) -> bool:
        return self.index is not None and node.domain is self.index.domain


Unit = Node | Region


class _Placement(NamedTuple):
    """The earliest phase that can compute a node, and the segment index of its region."""

    phase: int
    segment_index: Node | None = None


def partition_regions(
    nodes: list[Node], roots: list[Node], is_fusable: Callable[[Node], bool], defer: bool = False
) -> list[Unit]:
    """The regions and the unfused nodes, in a valid execution order.

    Each node runs as early as possible. With `defer`, a node runs later to store fewer elements.
    """
    fused_nodes = {node for node in nodes if is_fusable(node)}
    users = collect_users(nodes)
    geometry = _find_edge_geometry(nodes, fused_nodes)
    placements = _assign_placements(nodes, fused_nodes, geometry, {})
    # A loop body starts after all of its external operands, whichever phases compute them.
    loop_start_phases: dict[int | None, int] = {}
    for node in nodes:
        if node.loop is not None:
            operand_phases = (placements[arg].phase + 1 for arg in node.args if arg.loop is None)
            loop_start_phases[node.loop] = max(
                loop_start_phases.get(node.loop, 0), *operand_phases, 0
            )
    if loop_start_phases:
        placements = _assign_placements(nodes, fused_nodes, geometry, loop_start_phases)
    if defer:
        _defer_rowwise_nodes(nodes, set(roots), fused_nodes, users, placements)

    def is_rematerialized(node: Node) -> bool:
        """An edge value is recomputed by each region that reads it, instead of being stored."""
        if node in geometry and not geometry.issuperset(users[node]):
            return False
        is_local = (user in fused_nodes and _is_local_operand(node, user) for user in users[node])
        return is_edge_set(node.domain) and node not in roots and all(is_local)

    members: dict[tuple[_Placement, Node | None, int | None], list[Node]] = {}
    steps: list[tuple[tuple[int, int], Node | Region]] = []
    for node in nodes:
        placement = placements[node]
        if node not in fused_nodes:
            steps.append(((placement.phase, 0), node))
        elif not is_rematerialized(node):
            domain = (
                placement.segment_index.type.endpoints[0]
                if placement.segment_index
                else node.domain
            )
            members.setdefault((placement, domain, node.loop), []).append(node)
    region_members: dict[Region, list[Node]] = {}
    for (placement, domain, loop), member_nodes in members.items():
        assert domain is not None
        region_members[region := Region(domain, placement.segment_index, loop)] = member_nodes
        steps.append(
            (
                (
                    placement.phase,
                    2 if placement.segment_index else 3 if is_edge_set(domain) else 1,
                ),
                region,
            )
        )
    units = [unit for _, unit in sorted(steps, key=lambda step: step[0])]

    stored_nodes = {node for member_nodes in region_members.values() for node in member_nodes}
    expensive_nodes: set[Node] = set()
    computed_nodes: set[Node] = set()
    for region in (unit for unit in units if isinstance(unit, Region)):
        _populate_region(
            region,
            region_members[region],
            fused_nodes,
            computed_nodes,
            stored_nodes,
            expensive_nodes,
        )
    connect_regions(units, roots)
    return [unit for unit in units if isinstance(unit, Node) or unit.outputs]


def _find_edge_geometry(nodes: list[Node], fused_nodes: set[Node]) -> set[Node]:
    """The narrow values on neighbour-search edges that depend on no weight, such as a radial basis.

    Such values form a separate region, which every layer reads and which has no backward pass.
    """
    geometry: set[Node] = set()
    excluded_nodes: set[Node] = set()
    for node in nodes:
        if node.op == "weight" or not excluded_nodes.isdisjoint(node.args):
            excluded_nodes.add(node)
        elif (
            node in fused_nodes
            and node.domain
            and list_ancestors(node.domain)[-1].op in _GEOMETRY_SETS
        ):
            (geometry if node.type.width <= _MAX_GEOMETRY_WIDTH else excluded_nodes).add(node)
    return geometry


def _is_local_operand(operand: Node, user: Node) -> bool:
    """Whether one row of `user` can be computed along with the rows of `operand` that it reads."""
    if operand.loop != user.loop or user.op == "gather":
        return False
    return user.op != "segment_reduce" or is_edge_set(operand.domain)


def _assign_placements(
    nodes: list[Node],
    fused_nodes: set[Node],
    geometry: set[Node],
    loop_start_phases: dict[int | None, int],
) -> dict[Node, _Placement]:
    placements: dict[Node, _Placement] = {}
    last_random_phase = 0
    for node in nodes:
        candidates = [_Placement(loop_start_phases.get(node.loop, 0))]
        for arg in node.args:
            placement = placements[arg]
            gathers_own_segment = (
                node.op == "gather"
                and placement.segment_index is node.args[1]
                and arg.loop == node.loop
            )
            if arg not in fused_nodes:
                candidates.append(_Placement(placement.phase))
            elif arg in geometry and node not in geometry:
                candidates.append(_Placement(placement.phase + 1))
            elif node in fused_nodes and (
                _is_local_operand(arg, node) or (gathers_own_segment and is_edge_set(node.domain))
            ):
                candidates.append(placement)
            else:
                candidates.append(_Placement(placement.phase + 1))
        phase = max(placement.phase for placement in candidates)
        indices = {
            placement.segment_index for placement in candidates if placement.phase == phase
        } - {None}
        reduction_indices = (
            {node.args[1]} if node.op == "segment_reduce" and node in fused_nodes else set()
        )
        if len(indices | reduction_indices) > 1:
            phase, indices = phase + 1, set()
        if node.op in RANDOM:
            # Random ops run in source order.
            phase = last_random_phase = max(phase, last_random_phase)
        placements[node] = _Placement(phase, next(iter(indices | reduction_indices), None))
    return placements


def _defer_rowwise_nodes(
    nodes: list[Node],
    roots: set[Node],
    fused_nodes: set[Node],
    users: dict[Node, list[Node]],
    placements: dict[Node, _Placement],
) -> None:
    """Sinks row-wise nodes into their only consumer region, if that reads no more elements."""
    deferred_placements: dict[Node, _Placement] = {}

    def reads_same_row(user: Node, node: Node) -> bool:
        is_segment_gather = user.op == "gather" and user.args[1] is placements[user].segment_index
        return user in fused_nodes and (
            _is_local_operand(node, user) or (is_segment_gather and user.loop == node.loop)
        )

    groups: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        if (
            node not in fused_nodes
            or node in roots
            or node.op not in ROWWISE
            or is_edge_set(node.domain)
        ):
            continue
        user_placements = {deferred_placements.get(user, placements[user]) for user in users[node]}
        placement = user_placements.pop() if len(user_placements) == 1 else placements[node]
        if placement == placements[node] or not all(
            reads_same_row(user, node) for user in users[node]
        ):
            continue
        if placement.segment_index and placement.segment_index.type.endpoints[0] is node.domain:
            deferred_placements[node] = placement
            merged_groups = {
                id(groups[user]): groups[user]
                for user in users[node]
                if user in deferred_placements
            }
            group = [node, *(member for members in merged_groups.values() for member in members)]
            groups.update(dict.fromkeys(group, group))

    for group in {id(group): group for group in groups.values()}.values():
        placement, group_nodes = deferred_placements[group[0]], set(group)
        saved_width = sum(
            node.type.width for node in group if not group_nodes.issuperset(users[node])
        )
        operands = {
            arg for node in group for arg in node.args if arg.domain and arg not in group_nodes
        }
        # An unfused operand with no other user is read once in either placement.
        operands = {x for x in operands if x in fused_nodes or not group_nodes.issuperset(users[x])}
        added_width = sum(
            x.type.width
            for x in operands
            if not x.static
            and not any(
                placements[consumer] == placement and _is_local_operand(x, consumer)
                for consumer in users[x]
            )
        )
        if added_width <= saved_width:
            placements.update(dict.fromkeys(group, placement))


def _populate_region(
    region: Region,
    members: list[Node],
    fused_nodes: set[Node],
    computed_nodes: set[Node],
    stored_nodes: set[Node],
    expensive_nodes: set[Node],
) -> None:
    """Adds the edge values that `members` read. Each region rematerializes the cheap ones."""
    pending_nodes = {node for node in members if node not in computed_nodes}

    def list_inner_operands(node: Node) -> list[Node]:
        return [
            arg
            for arg in node.args
            if arg in pending_nodes
            or (
                arg in fused_nodes
                and is_edge_set(arg.domain)
                and _is_local_operand(arg, node)
                and not (arg in computed_nodes and (arg in expensive_nodes or arg in stored_nodes))
            )
        ]

    region.nodes = sort_topologically(
        (node for node in members if node in pending_nodes), list_inner_operands
    )
    for node in region.nodes:
        if is_edge_set(node.domain) and (
            _is_expensive(node) or not expensive_nodes.isdisjoint(list_inner_operands(node))
        ):
            expensive_nodes.add(node)
    computed_nodes.update(region.nodes)


def _is_expensive(node: Node) -> bool:
    """A pairwise force sums over wide rows, and is read by the regions of both endpoints."""
    if node.op == "reduce_axis" and node.domain and node.shape == (1,):
        return list_ancestors(node.domain)[-1].op in SEARCH_OPS
    return node.op == "linear"


def connect_regions(units: list[Unit], roots: list[Node]) -> None:
    """Sets each region's inputs and outputs. The first region that computes a value outputs it."""
    used_nodes = set(roots)
    for unit in units:
        if isinstance(unit, Node):
            used_nodes.update(unit.args)
            continue
        region_nodes = set(unit.nodes)
        operands = (arg for node in unit.nodes for arg in node.args if not is_literal(arg, node))
        unit.inputs = [arg for arg in dict.fromkeys(operands) if arg not in region_nodes]
        unit.inputs.sort(key=lambda x: (x.domain is None) + 2 * (not x.is_tensor))
        used_nodes.update(unit.inputs)
    for unit in units:
        if isinstance(unit, Region):
            unit.outputs = [node for node in unit.nodes if node in used_nodes]
        used_nodes.difference_update(unit.outputs if isinstance(unit, Region) else [unit])


def trim_regions(
    units: list[Unit], roots: list[Node], select_nodes: Callable[[Region], list[Node]]
) -> list[Unit]:
    """Restricts each region to `select_nodes(region)`. The other nodes follow it, unfused."""
    result: list[Unit] = []
    unfused_nodes: set[Node] = set()
    for unit in units:
        if isinstance(unit, Node):
            result.append(unit)
            continue
        all_nodes, unit.nodes = unit.nodes, select_nodes(unit)
        retained_nodes = set(unit.nodes)
        removed_nodes = [
            node for node in all_nodes if node not in retained_nodes and node not in unfused_nodes
        ]
        unfused_nodes.update(removed_nodes)
        result += [unit, *removed_nodes] if retained_nodes else removed_nodes
    connect_regions(result, roots)
    defined_nodes: set[Node] = set()
    unique_units: list[Unit] = []
    for unit in result:
        if unit not in defined_nodes and (isinstance(unit, Node) or unit.outputs):
            unique_units.append(unit)
            defined_nodes.update(unit.outputs if isinstance(unit, Region) else [unit])
    return unique_units
