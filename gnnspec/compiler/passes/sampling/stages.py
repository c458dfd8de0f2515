"""Splits a program at its aggregations into one-hop stages, for layer-wise inference."""

from collections import defaultdict
from dataclasses import dataclass

from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.transform import transform_program
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.inference import convert_to_inference
from gnnspec.compiler.passes.sampling.blocks import Blocks, SamplingScheme, build_blocks, is_stored
from gnnspec.compiler.passes.sampling.pools import (
    find_learned_nodes,
    is_pool,
    route_pools_via_nodes,
)
from gnnspec.compiler.passes.sampling.restrictions import check_locality, is_query_pair_set


@dataclass(frozen=True, eq=False)
class Stage:
    """Values on one node set, or on `global`, that are computed from earlier stages."""

    domain: Node
    values: dict[str, Node]
    blocks: Blocks


@dataclass(frozen=True)
class Condition:
    predicate: Node
    message: str
    is_learned: bool


@dataclass(frozen=True, eq=False)
class Stages:
    stages: list[Stage]
    """In topological order."""
    program: Program
    """The optimized inference program that was split."""
    queries: dict[str, Blocks]
    """For each edge output, the program that computes it from the materialized stage values."""
    conditions: list[Condition]


def split_into_stages(program: Program) -> Stages:
    """Split `program` in inference mode. Raise `SpecError` if it requires the full graph."""
    check_locality(program.roots)
    # Split after optimization, so that ops on an endpoint run once per node, not once per chunk.
    program = transform_program(
        route_pools_via_nodes(optimize_program(convert_to_inference(program))), _remove_pair_guards
    )
    learned_nodes = find_learned_nodes(program)
    pair_checks = [
        check for check in program.requirements if is_query_pair_set(check.args[0].domain)
    ]
    with program.arena.activate():
        conditions = [
            Condition(
                _reduce_edge_condition(check.args[0]), check.attrs.message, check in learned_nodes
            )
            for check in program.requirements
            if check not in pair_checks
        ]
    roots = [
        *program.outputs.values(),
        *pair_checks,
        *(condition.predicate for condition in conditions),
    ]
    stage_indices, materialized_nodes = _assign_stages(roots)
    precomputed_nodes = {
        x
        for x in stage_indices
        if is_pool(x) or (x in materialized_nodes and x.domain and x.domain.op != "global")
    }
    groups: dict[tuple[int, Node], dict[str, Node]] = defaultdict(dict)
    for node in sorted(
        (x for x in stage_indices if x in materialized_nodes), key=stage_indices.__getitem__
    ):
        assert node.domain is not None
        values = groups[stage_indices[node], node.domain]
        values[f"value{len(values)}"] = node
    stages = [
        Stage(
            domain,
            values,
            build_blocks(
                program, values, precomputed_nodes - set(values.values()), SamplingScheme()
            ),
        )
        for (_, domain), values in groups.items()
    ]
    queries = {}
    for name, x in program.outputs.items():
        if sets.is_edge_set(x.domain):
            checks = {
                f"{name} {n}": condition
                for n, condition in enumerate(pair_checks)
                if condition.args[0].domain is x.domain
            }
            queries[name] = build_blocks(
                program, {name: x} | checks, precomputed_nodes, SamplingScheme()
            )
    return Stages(stages, program, queries, conditions)


def _remove_pair_guards(original_node: Node, node: Node) -> Node:
    """Remove the guards on nodes that no query pair references, since any node may be queried."""
    is_guard = node.op == "degree" and is_query_pair_set(node.args[0].domain)
    return builder.broadcast(builder.constant(1), node.domain) if is_guard else node


def _reduce_edge_condition(condition: Node) -> Node:
    """Convert `condition` to an equivalent condition on nodes or on `global`."""
    if condition.domain is None:
        return builder.broadcast(condition, make_node("global"))
    if not sets.is_edge_set(condition.domain):
        return condition
    violation_count = builder.segment_reduce(
        builder.apply("not", condition), make_node("dst", condition.domain), "sum"
    )
    return builder.apply("le", violation_count, 0.0)


def _assign_stages(roots: list[Node]) -> tuple[dict[Node, int], set[Node]]:
    """Return the earliest stage index of each value, and the values stored between stages."""
    stage_indices: dict[Node, int] = {}
    materialized_nodes: set[Node] = set()
    aggregated_nodes: set[Node] = set()
    nodes = sort_topologically(roots, lambda node: () if is_stored(node) else node.args)
    for node in nodes:
        if node.type.dtype in ("set", "index") or _is_on_edges(node):
            continue
        local_reads, remote = _collect_reads(node)
        materialized_nodes.update(remote)
        minimum_stages = [
            *(stage_indices[x] for x in local_reads),
            *(stage_indices[x] + 1 for x in remote),
            0,
        ]
        stage_indices[node] = -1 if is_stored(node) else max(minimum_stages)
        if node.op in ("segment_reduce", "lstm") or not aggregated_nodes.isdisjoint(local_reads):
            aggregated_nodes.add(node)
        materialized_nodes.update(
            x
            for x in local_reads
            if x in aggregated_nodes and stage_indices[x] < stage_indices[node]
        )
    for root in roots:
        materialized_nodes.update(
            _collect_endpoint_reads(root, 0)[1] if _is_on_edges(root) else [root]
        )
    storable_nodes = (
        x for x in materialized_nodes if x.is_tensor and x.loop is None and x.domain is not None
    )
    return stage_indices, {x for x in storable_nodes if not is_stored(x) and not is_pool(x)}


def _is_on_edges(node: Node) -> bool:
    operands = node.args if node.op in ("scan", "require") else (node,)
    return any(sets.is_edge_set(operand.domain) for operand in operands)


def _collect_reads(node: Node) -> tuple[list[Node], list[Node]]:
    """Return the values that `node` reads from its own row (local) and from other rows (remote)."""
    if is_stored(node):
        return [], []
    if is_pool(node):
        return [], [node.args[0]]
    if node.op in ("segment_reduce", "lstm"):
        return _collect_endpoint_reads(node.args[0], 1 if node.args[1].op == "dst" else -1)
    return [x for x in node.args if x.type.dtype not in ("set", "index")], []


def _collect_endpoint_reads(message: Node, direction: int) -> tuple[list[Node], list[Node]]:
    """Like `_collect_reads`, for an edge value. If `direction` is 0, both endpoints are remote."""
    local_reads, remote = list[Node](), list[Node]()
    worklist, visited_nodes = [(message, direction)], set()
    while worklist:
        node, current_direction = entry = worklist.pop()
        if entry in visited_nodes or is_stored(node):
            continue
        visited_nodes.add(entry)
        if node.op == "gather" and node.args[1].op in ("src", "dst"):
            is_local = current_direction == (1 if node.args[1].op == "dst" else -1)
            (local_reads if is_local else remote).append(node.args[0])
            continue
        if node.op == "pad_loops":
            (local_reads if direction else remote).append(node.args[1])
        operand_direction = {"relabel": -current_direction, "gather": 0}.get(
            node.op, current_direction
        )
        worklist += [
            (x, operand_direction) for x in node.args if x.type.dtype != "index" and _is_on_edges(x)
        ]
    return local_reads, remote
