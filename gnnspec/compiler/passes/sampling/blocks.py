"""Rebuilds a program on the receptive field of seed rows, as a program with the same weights.

Level 0 contains the seeds, and each hop adds one level. A node set `S` becomes `S@0`, `S@1`, ...,
each a prefix of the next. An edge set that is reduced into level k becomes a bipartite set with
sources in level k + 1. `global` is not partitioned.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.passes.sampling.restrictions import make_sampling_error
from gnnspec.runtime.interface import Input, Interface, Output

_NON_DUPLICABLE_OPS = ("dropout", "normal", "uniform", "batch_norm", "scan")


class Hop(NamedTuple):
    """The edges of a full-graph edge set whose destinations are in `level`."""

    edges: Node
    level: int
    is_query: bool = False
    """Whether these are the query edges of an output. Both endpoints are then at level 0."""

    @property
    def source_level(self) -> int:
        return self.level + (not self.is_query)


class DirectedHop(NamedTuple):
    """A hop, and the direction of a value's edges: forward (1), reversed (-1) or undirected (0)."""

    hop: Hop
    direction: int


Placement = int | DirectedHop | None
"""Where a value is computed: at a level, on a hop, or None for global and domainless values."""


class Leaf(NamedTuple):
    """Describes the contents of one input of the block program."""

    kind: Literal["value", "count", "batch", "index", "weight", "is_loop"]
    node: Node
    """The corresponding value or set in the full-graph program."""
    placement: int | Hop | None


@dataclass(frozen=True, eq=False)
class Blocks:
    program: Program
    hops: Mapping[Hop, Node]
    """Maps each hop to its edge set in the block program."""
    leaves: Mapping[str, Leaf]
    """Keyed by input name."""
    in_place: frozenset[str] = frozenset()
    """The node sets whose outermost level is the full set, from which no prefix is taken."""

    @property
    def depth(self) -> int:
        return max((hop.source_level for hop in self.hops), default=0)

    @cached_property
    def reads_edge_order(self) -> bool:
        return any(node.op == "lstm" for node in sort_topologically(self.program.roots))


@dataclass(frozen=True)
class SamplingScheme:
    """The sampler properties that this pass depends on."""

    weights: Literal["none", "destinations", "edges"] = "none"
    """The granularity of the correction weight on a sampled sum."""
    growth: int = 10
    """Estimated size ratio between consecutive levels."""
    dense: Collection[str] = ()
    """Names of wide inputs that are known not to be sparse."""


def get_reduced_edges(index: Node) -> Node:
    """The edge set whose destinations are the groups of `index`."""
    return index.args[0] if index.op == "dst" else sets.reverse_edges(index.args[0])


def has_added_self_loops(edges: Node) -> bool:
    return edges.op == "self_loops" or (
        edges.op == "reverse" and has_added_self_loops(edges.args[0])
    )


def is_stored(node: Node) -> bool:
    """Whether `node` is loaded from the dataset instead of computed."""
    return node.op in ("input", "degree")


def build_blocks(
    program: Program,
    outputs: Mapping[str, Node],
    precomputed_nodes: Collection[Node],
    scheme: SamplingScheme,
) -> Blocks:
    """Compute `outputs` at level 0. `precomputed_nodes` become inputs, like attributes."""
    with program.arena.activate():
        return _BlockBuilder(program, outputs, precomputed_nodes, scheme).build_blocks()


def _get_domain(node: Node) -> Node | None:
    if node.op in ("scan", "require"):
        return next((arg.domain for arg in node.args if arg.domain), None)
    return node.domain


def _get_seed_placement(node: Node) -> Placement:
    domain = _get_domain(node)
    if domain is None or domain.op == "global":
        return None
    return DirectedHop(Hop(domain, 0, is_query=True), 1) if sets.is_edge_set(domain) else 0


def _match_segment_softmax(node: Node) -> tuple[Node, Node] | None:
    """Match a segment softmax, and return its gathered maximum and gathered denominator."""
    if node.op != "div" or node.args[0].op != "exp" or node.args[0].args[0].op != "sub":
        return None
    maximum, denominator = node.args[0].args[0].args[1], node.args[1]
    is_softmax = maximum.op == denominator.op == "gather" and maximum.args[0].op == "detach"
    return (maximum, denominator) if is_softmax else None


class _BlockBuilder:
    def __init__(
        self,
        program: Program,
        outputs: Mapping[str, Node],
        precomputed_nodes: Collection[Node],
        scheme: SamplingScheme,
    ) -> None:
        self.program, self.outputs, self.precomputed, self.scheme = (
            program,
            outputs,
            precomputed_nodes,
            scheme,
        )
        self.nodes = sort_topologically(outputs.values(), self._get_tensor_operands)
        self.rebuilt: dict[tuple[Node, Placement], Node] = {}
        self.placements: dict[Node, list[Placement]] = {}
        self.hops: dict[Hop, Node] = {}
        self.leaves: dict[str, Leaf] = {}
        self.inputs: dict[str, Input] = {}
        # A softmax must be normalised over exactly the edges that it weights, so its nodes are
        # never computed as a prefix of a larger level.
        sums = (x.args[0] for node in self.nodes for x in _match_segment_softmax(node) or ())
        self.pinned = set(
            sort_topologically(
                sums, lambda n: () if n.op == "segment_reduce" else self._get_tensor_operands(n)
            )
        )

    def build_blocks(self) -> Blocks:
        self._assign_placements()
        arena = self.program.arena
        for node in self.nodes:
            arena.span = node.span
            for placement in self.placements[node]:
                self.rebuilt[node, placement] = self._rebuild_node(node, placement)
        results = {
            name: self._get_value(x, _get_seed_placement(x)) for name, x in self.outputs.items()
        }
        outputs = {name: x for name, x in results.items() if x.op != "require"}
        output_specs = (
            Output(
                name,
                sets.format_set(x.domain),
                _get_interface_dtype(x),
                x.type.features,
                x.type.timed,
            )
            for name, x in outputs.items()
            if x.domain
        )
        program = replace(
            self.program,
            outputs=outputs,
            requirements=tuple(x for x in results.values() if x.op == "require"),
            interface=Interface(tuple(self.inputs.values()), tuple(output_specs)),
            targets=(),
        )
        return Blocks(program, self.hops, self.leaves)

    def _is_leaf(self, node: Node) -> bool:
        return is_stored(node) or node in self.precomputed

    def _get_tensor_operands(self, node: Node) -> list[Node]:
        return (
            [] if self._is_leaf(node) else [x for x in node.args if x.is_tensor or x.op == "scan"]
        )

    def _assign_placements(self) -> None:
        required_placements: dict[Node, dict[Placement, None]] = {node: {} for node in self.nodes}
        for node in self.outputs.values():
            required_placements[node][_get_seed_placement(node)] = None
        for node in reversed(self.nodes):
            placements = list(required_placements[node])
            levels = [placement for placement in placements if isinstance(placement, int)]
            if levels and (node not in self.pinned or self._is_leaf(node)):
                placements = [max(levels)]
            if len(placements) > 1 and node.op in _NON_DUPLICABLE_OPS:
                raise make_sampling_error(
                    node,
                    f"this `{node.op}` is applied to an edge value that several layers use, but"
                    " each layer samples its edges independently",
                    "apply the op inside each layer",
                )
            self.placements[node] = placements
            for placement in placements:
                for operand, operand_placement in self._get_operand_placements(node, placement):
                    required_placements[operand][operand_placement] = None

    def _get_operand_placements(
        self, node: Node, placement: Placement
    ) -> list[tuple[Node, Placement]]:
        """The operands of `node` at `placement`, each with its own placement."""
        operands = self._get_tensor_operands(node)
        placements = [placement if _get_seed_placement(x) is not None else None for x in operands]
        if node.op in ("segment_reduce", "lstm") and operands:
            assert isinstance(placement, int)
            index = node.args[1]
            placements[0] = DirectedHop(
                Hop(get_reduced_edges(index), placement), 1 if index.op == "dst" else -1
            )
        elif isinstance(placement, DirectedHop) and operands:
            hop, direction = placement
            if node.op == "relabel":
                placements[0] = DirectedHop(hop, -direction)
            elif node.op == "gather" and node.args[1].op == "origin":
                placements[0] = DirectedHop(hop, 0)
            elif node.op == "gather":
                reads_source = self._resolve_endpoint(node, placement) == "src"
                placements[0] = hop.source_level if reads_source else hop.level
            elif node.op == "pad_loops":
                placements[1] = hop.level
            self._check_softmax(node, placement)
        return list(zip(operands, placements, strict=True))

    def _resolve_endpoint(self, gather: Node, directed_hop: DirectedHop) -> str:
        """The endpoint of the hop, `src` or `dst`, that `gather` reads."""
        if not directed_hop.direction:
            raise make_sampling_error(
                gather,
                "this value depends on the edge direction, but is used on `undirected` edges",
                "compute the value directly on the undirected edge set",
            )
        return "src" if (gather.args[1].op == "src") == (directed_hop.direction > 0) else "dst"

    def _check_softmax(self, node: Node, directed_hop: DirectedHop) -> None:
        softmax = _match_segment_softmax(node)
        if (
            softmax is None
            or self.scheme.weights == "none"
            or softmax[1].args[0] in self.precomputed
        ):
            return
        if directed_hop.hop.is_query or self._resolve_endpoint(softmax[1], directed_hop) == "src":
            raise make_sampling_error(
                node,
                "this softmax normalises over edges that are not sampled together",
                "normalise over the endpoint that the edges are aggregated to",
            )

    def _get_value(self, node: Node, placement: Placement) -> Node:
        if (node, placement) in self.rebuilt:
            return self.rebuilt[node, placement]
        assert node.domain is not None and isinstance(placement, int)
        outermost_value = self.rebuilt[node, self.placements[node][0]]
        return make_node("prefix", outermost_value, self._get_level_set(node.domain, placement))

    def _rebuild_node(self, node: Node, placement: Placement) -> Node:
        if _get_domain(node) is None and node.op != "require":
            return node
        if self._is_leaf(node):
            return self._rebuild_leaf(node, placement)
        if node.op == "item" and isinstance(placement, int) and node.domain:
            [outermost_placement] = self.placements[node.args[0]]
            item = make_node(
                "item", self.rebuilt[node.args[0], outermost_placement], attrs=node.attrs
            )
            return (
                item
                if outermost_placement == placement
                else make_node("prefix", item, self._get_level_set(node.domain, placement))
            )
        values = [
            self._get_value(*operand) for operand in self._get_operand_placements(node, placement)
        ]
        match node.op:
            case "broadcast":
                return make_node(
                    "broadcast", values[0], self._get_block_domain(node.args[1], placement)
                )
            case "segment_reduce" | "lstm":
                assert isinstance(placement, int)
                return self._rebuild_reduction(
                    node, Hop(get_reduced_edges(node.args[1]), placement), values
                )
            case "gather" if isinstance(placement, int):
                return builder.gather(
                    values[0], self._get_batch_index(node.args[1].args[0], placement)
                )
            case "relabel":
                return values[0]
            case "gather" if node.args[1].op == "origin":
                return values[0]
            case "gather":
                assert isinstance(placement, DirectedHop)
                return builder.gather(
                    values[0],
                    make_node(
                        self._resolve_endpoint(node, placement), self._get_hop_edges(placement.hop)
                    ),
                )
            case "pad_loops":
                assert isinstance(placement, DirectedHop)
                hop, edges = placement.hop, self._get_hop_edges(placement.hop)
                is_loop = self._create_input(
                    Leaf("is_loop", hop.edges, hop), edges, builder.constant(1)
                )
                fill = builder.gather(values[1], make_node("dst", edges))
                return builder.where(builder.apply("gt", is_loop, 0.0), fill, values[0])
        return make_node(node.op, *values, attrs=node.attrs)

    def _rebuild_reduction(self, node: Node, hop: Hop, values: list[Node]) -> Node:
        x, *weights = values
        edges = self._get_hop_edges(hop)
        index = make_node("dst", edges)
        if node.attrs != ("sum",) or self.scheme.weights == "none":
            return make_node(node.op, x, index, *weights, attrs=node.attrs)
        leaf = Leaf("weight", hop.edges, hop)
        if self.scheme.weights == "edges" or has_added_self_loops(hop.edges):
            weighted_message = builder.mul(x, self._create_input(leaf, edges, builder.constant(1)))
            return builder.segment_reduce(weighted_message, index, "sum")
        scale = self._create_input(leaf, edges.type.endpoints[1], builder.constant(1))
        return builder.mul(builder.segment_reduce(x, index, "sum"), scale)

    def _rebuild_leaf(self, node: Node, placement: Placement) -> Node:
        assert node.domain is not None
        leaf = Leaf(
            "value", node, placement.hop if isinstance(placement, DirectedHop) else placement
        )
        x = self._create_input(leaf, self._get_block_domain(node.domain, placement), node)
        # The rewrites assume that a wide input is sparse and project it first; `detach` prevents
        # that rewrite.
        return (
            make_node("detach", x)
            if node.op == "input" and node.attrs.name in self.scheme.dense
            else x
        )

    def _create_input(self, leaf: Leaf, domain: Node, template: Node) -> Node:
        set_name, value_type = sets.format_set(domain), template.type
        existing_names = (name for name, other in self.leaves.items() if other == leaf)
        name = next(existing_names, f"{set_name}.{leaf.kind}{len(self.leaves)}")
        self._declare_input(
            leaf,
            Input(
                name,
                "attribute",
                set_name,
                _get_interface_dtype(template),
                value_type.features,
                value_type.timed,
                # The loader has already rejected missing values that the model does not impute.
                gaps=leaf.kind == "value" and value_type.dtype == "float",
            ),
        )
        return make_node(
            "input",
            domain,
            attrs=(name, value_type.shape, value_type.dtype, value_type.class_count),
        )

    def _declare_input(self, leaf: Leaf, input_spec: Input) -> None:
        self.leaves[input_spec.name], self.inputs[input_spec.name] = leaf, input_spec

    def _get_block_domain(self, domain: Node, placement: Placement) -> Node:
        if isinstance(placement, DirectedHop):
            return self._get_hop_edges(placement.hop)
        return (
            self._get_global_set() if placement is None else self._get_level_set(domain, placement)
        )

    def _get_global_set(self) -> Node:
        graphs = make_node("global")
        self._declare_input(
            Leaf("count", graphs, None), Input("global.count", "count", "global", "int64")
        )
        return graphs

    def _get_level_set(self, nodes: Node, level: int) -> Node:
        name = f"{sets.format_set(nodes)}@{level}"
        self._declare_input(
            Leaf("count", nodes, level), Input(f"{name}.count", "count", name, "int64")
        )
        return make_node("nodes", attrs=(name, self.scheme.growth**level))

    def _get_batch_index(self, nodes: Node, level: int) -> Node:
        domain = self._get_level_set(nodes, level)
        name = sets.format_set(domain)
        self._declare_input(
            Leaf("batch", nodes, level), Input(f"{name}.batch", "batch", name, "int64")
        )
        return make_node("batch", domain, self._get_global_set())

    def _get_hop_edges(self, hop: Hop) -> Node:
        if hop not in self.hops:
            source, target = hop.edges.type.endpoints
            endpoints = (
                self._get_level_set(source, hop.source_level),
                self._get_level_set(target, hop.level),
            )
            name = f"edges{len(self.hops)}@{hop.level}"
            self.hops[hop] = make_node("edges", *endpoints, attrs=(name, False))
            index = Input(
                f"{name}.index", "index", name, "int64", ends=tuple(map(sets.format_set, endpoints))
            )
            self._declare_input(Leaf("index", hop.edges, hop), index)
        return self.hops[hop]


def _get_interface_dtype(x: Node) -> Literal["float32", "int64", "bool"]:
    return "float32" if x.type.dtype == "float" else "bool" if x.type.dtype == "bool" else "int64"
