"""Builds the program for sampled training, and validates it against the sampler."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gnnspec.compiler.ir import sets
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.sampling.blocks import Blocks, Hop, SamplingScheme, build_blocks
from gnnspec.compiler.passes.sampling.causality import check_seed_cutoffs, find_time_dependent_nodes
from gnnspec.compiler.passes.sampling.pools import (
    find_learned_nodes,
    is_pool,
    route_pools_via_nodes,
)
from gnnspec.compiler.passes.sampling.restrictions import check_locality, make_sampling_error
from gnnspec.core.settings import (
    Importance,
    Neighbors,
    Sampler,
    SettingDiagnostic,
    Subgraphs,
)


@dataclass(frozen=True)
class SampledProgram:
    blocks: Blocks
    fixed_aggregations: dict[Node, str]
    """Aggregations that are constant during training, precomputed once on the full graph."""
    full_graph_program: Program
    """The full-graph program that outputs `fixed_aggregations` under their names."""


def build_sampled_program(
    program: Program,
    sampler: Sampler | None,
    dense: Collection[str] = (),
    timed_sets: Collection[str] = (),
) -> SampledProgram:
    """Raise `SpecError` if `sampler` would produce incorrect results for `program`.

    A `sampler` of None selects every edge. Each seed's time cutoff hides rows of `timed_sets`.
    """
    outputs = {target.output: program.outputs[target.output] for target in program.targets}
    check_locality(outputs.values())
    program = route_pools_via_nodes(replace(program, outputs=outputs, requirements=()))
    fixed_aggregations = _find_fixed_aggregations(program) - find_time_dependent_nodes(
        program.roots, timed_sets
    )
    for target in program.targets:
        output = program.outputs[target.output]
        if target.horizon or target.set == "global":
            kind = "a forecast" if target.horizon else "a graph-level target"
            raise make_sampling_error(
                output, f"{kind} has no seed nodes", "train it with `batch` instead"
            )
    check_seed_cutoffs(program.roots, timed_sets)
    for node in sort_topologically(
        program.roots, lambda node: () if node in fixed_aggregations else node.args
    ):
        if node not in fixed_aggregations and is_pool(node):
            raise make_sampling_error(node, "pooling to `global` requires every node of the graph")
    if sampler is None:
        scheme = SamplingScheme(growth=1, dense=dense)
    elif isinstance(sampler, Neighbors):
        scheme = SamplingScheme("destinations", dense=dense)
    else:
        scheme = SamplingScheme("edges", 10 if isinstance(sampler, Importance) else 1, dense)
    blocks = build_blocks(program, program.outputs, fixed_aggregations, scheme)
    _check_sampled_edges(blocks, sampler, list(program.outputs.values()))
    used_aggregations = (
        leaf.node for leaf in blocks.leaves.values() if leaf.node in fixed_aggregations
    )
    names = {node: f"fixed{index}" for index, node in enumerate(dict.fromkeys(used_aggregations))}
    return SampledProgram(blocks, names, replace(program, outputs={n: x for x, n in names.items()}))


def check_sampler_depth(blocks: Blocks, sampler: Sampler) -> SettingDiagnostic | None:
    if isinstance(sampler, Subgraphs) or len(sampler.sizes) == blocks.depth:
        return None
    size_count, depth = len(sampler.sizes), blocks.depth
    sizes = [*sampler.sizes, *(sampler.sizes[-1:] or [10]) * depth][:depth]
    return SettingDiagnostic(
        "sampler",
        f"the model's depth is {depth} hop{'s' * (depth != 1)},"
        f" but the sampler specifies {size_count}",
        f"write `{sampler.kind}([{', '.join(map(str, sizes))}])`; degrees and other"
        " structure-only aggregations do not count as hops",
    )


def _find_fixed_aggregations(program: Program) -> set[Node]:
    """Aggregations without learned weights that are degree-like or pool an entire graph."""
    nodes = sort_topologically(program.roots)
    learned_nodes = find_learned_nodes(program)
    reads_nodes: set[Node] = set()
    for node in nodes:
        is_attribute = node.op == "input" and node.domain is not None and node.domain.op == "nodes"
        if is_attribute or (not is_pool(node) and not reads_nodes.isdisjoint(node.args)):
            reads_nodes.add(node)
    return {
        n
        for n in nodes
        if n.op == "segment_reduce" and n not in learned_nodes and n not in reads_nodes
    }


def _check_sampled_edges(blocks: Blocks, sampler: Sampler | None, outputs: list[Node]) -> None:
    for leaf in blocks.leaves.values():
        hop = leaf.placement if isinstance(leaf.placement, Hop) and leaf.kind == "value" else None
        if isinstance(sampler, Importance) and hop and not hop.is_query:
            raise make_sampling_error(
                blocks.hops[hop],
                f"`importance` connects non-adjacent nodes, for which `{leaf.node.attrs.name}` is"
                " undefined",
                "use `neighbors`",
            )
    if isinstance(sampler, Subgraphs):
        endpoints = [
            (edges, endpoint)
            for hop, edges in blocks.hops.items()
            for endpoint in hop.edges.type.endpoints
        ]
        endpoints += [(x, x.domain) for x in outputs if x.domain and not sets.is_edge_set(x.domain)]
        for location, endpoint in endpoints:
            if endpoint is not endpoints[0][1]:
                set_names = " and ".join(
                    f"`{sets.format_set(nodes)}`" for nodes in (endpoints[0][1], endpoint)
                )
                reason = f"`subgraphs` supports only one node set, but the model reads {set_names}"
                raise make_sampling_error(location, reason, "use `neighbors`")
