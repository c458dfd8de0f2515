"""Splits a kernel into stages, each of which is one launch, and selects the values to store.

A value is stored if it is an output, a segment reduction, gathered, or an operand of a large matrix
product, or if it follows from such a product and a later stage reads it. Each stage rematerializes
every other value that it needs.
"""

from dataclasses import dataclass, field
from typing import Literal

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.kernels.scheduling import KernelSpec
from gnnspec.kernels.triton.extrema import select_exact_extrema
from gnnspec.kernels.triton.views import count_lanes

VIEW_OPS = ("reshape", "detach", "slice", "expand", "transpose")
MAX_INLINE_WEIGHT_LANES = 4096
"""A product on edges with a weight up to this size runs in registers, inside the edge loop."""
MAX_GEMM_LANES = 128
"""The widest block of a matrix product that stays in registers together with a small epilogue."""
MAX_SINGLE_ACCUMULATOR_INPUTS = 512
"""Tensor cores truncate when they accumulate, so a longer product sums its blocks separately."""


@dataclass(eq=False)
class Stage:
    kind: Literal["map", "gemm", "segment", "library"]
    domain: Node
    """The set that the stage iterates over."""
    index: Node | None = None
    """For a segment stage, the index that groups the rows of `domain`."""
    results: list[Node] = field(default_factory=list)
    available: frozenset[Node] = frozenset()
    """The arguments, and the results of earlier stages."""

    def find_storage(self, node: Node) -> Node:
        """The available tensor that `node` is a view of."""
        while node not in self.available:
            node = node.args[0]
        return node


class StagePlan:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.nodes = spec, spec.list_nodes()
        self.stored = {node for node, _ in spec.outputs}
        self.softmax_sums: dict[Node, Node] = {}
        """Sums that share an edge loop with the maximum that they subtract, each with its `exp`."""
        self._levels: dict[Node, int] = {}
        self._gemms: dict[Node, frozenset[Node]] = {}
        """The large products that each node depends on within its own level."""
        self._barriers: set[Node] = set()
        """Nodes that only later levels can read."""
        self._exact_extrema = select_exact_extrema(spec)
        self._exact_operands: set[Node] = set()
        for node in self.nodes:
            self._assign_level(node)
        self.stages = self._group_stages()

    def is_inline_product(self, node: Node) -> bool:
        a, b = node.args
        shape = b.shape if node.op == "linear" else node.shape
        lanes = count_lanes(tuple(max(size, 16) for size in shape))
        return self.spec.is_on_edges(a) and len(a.shape) == 1 and lanes <= MAX_INLINE_WEIGHT_LANES

    def get_block_width(self, results: list[Node]) -> int:
        """The number of columns of `results` that a product's epilogue computes at a time."""
        is_light, reduced_lane_count = self._analyze_epilogue(results)
        return max(_get_lane_limit(is_light), reduced_lane_count)

    def _analyze_epilogue(self, results: list[Node]) -> tuple[bool, int]:
        """Returns whether few wide blocks are live, and the widest row that is reduced."""

        def list_operands(node: Node) -> list[Node]:
            is_inner = self._gemms[node] and node.op != "linear"
            return self.spec.list_operands(node) if is_inner else []

        nodes = sort_topologically(results, list_operands)
        inputs = [x for x in nodes if x.domain and x.type.width > 16 and not list_operands(x)]
        reduced_operands = (x.args[0] for x in nodes if x.op == "reduce_axis" and self._gemms[x])
        input_sizes = [x.args[1].shape[1] for x in inputs if self._gemms[x] and x.op == "linear"]
        is_light = (
            len(inputs) + sum(x.op == "linear" for x in inputs) <= 3
            and max(input_sizes, default=0) <= MAX_SINGLE_ACCUMULATOR_INPUTS
        )
        return is_light, max((count_lanes(x.shape) for x in reduced_operands), default=0)

    def _assign_level(self, node: Node) -> None:
        spec = self.spec
        operands = [x for x in spec.list_operands(node) if x.domain]
        is_product = bool(operands) and node.op in ("linear", "outer_sum")
        is_large = is_product and not self.is_inline_product(node)
        is_gemm = is_large and node.op == "linear" and len(node.shape) == 1
        is_reduction = bool(operands) and node.op == "segment_reduce"
        if operands and node in self._exact_extrema:
            self._exact_operands.add(self._store_source(operands[0]))

        def get_level(x: Node) -> int:
            # Each slice of a wide product would have its own loop in one kernel.
            is_wide_slice = node.op == "slice" and x.type.width > MAX_GEMM_LANES
            ends_epilogue = self._gemms[x] and (is_reduction or is_product or is_wide_slice)
            is_exact = self._strip_views(x) in self._exact_operands
            if node.op == "gather" or is_large or is_exact or ends_epilogue:
                source = self._store_source(x, keeps_views=is_large)
                return 0 if source in spec.arguments else self._levels[source] + 1
            return self._levels[x] + (x in self._barriers)

        level = max(map(get_level, operands), default=0)
        if is_reduction and (power := self._match_softmax_sum(node, level)):
            self.softmax_sums[node], level = power, level - 1
        inherited_gemms = (self._gemms[x] for x in operands if self._levels[x] == level)
        self._gemms[node] = frozenset([node] if is_gemm else []).union(*inherited_gemms)
        if self._gemms[node]:
            # A reduction needs its full row in registers, so it cannot be computed in blocks.
            is_light, reduced_lane_count = self._analyze_epilogue([node])
            if reduced_lane_count > _get_lane_limit(is_light):
                level, self._gemms[node] = level + 1, frozenset()
        self._levels[node] = level
        for x in operands:
            if self._gemms[x] and self._levels[x] < level:
                self._store_source(x)
        if is_reduction or (is_large and not is_gemm):
            self._barriers.add(node)
            self.stored.add(node)

    def depends_on_gemm(self, node: Node) -> bool:
        return bool(self._gemms[node])

    def _strip_views(self, x: Node, ops: tuple[str, ...] = VIEW_OPS) -> Node:
        while x.op in ops and x not in self.spec.arguments and x not in self.stored:
            x = x.args[0]
        return x

    def _store_source(self, x: Node, keeps_views: bool = False) -> Node:
        """With `keeps_views`, `x` itself must be a contiguous tensor."""
        source = self._strip_views(x, ("reshape", "detach") if keeps_views else VIEW_OPS)
        if source not in self.spec.arguments:
            self.stored.add(source)
        return source

    def _match_softmax_sum(self, node: Node, level: int) -> Node | None:
        """Matches `sum(exp(s - max(s)) * factors)`, whose factors are available with `s`."""
        factors, worklist = [], [node.args[0]]
        while worklist:
            x = worklist.pop()
            if x.op in ("mul", "reshape", "expand") and x not in self.stored and self._levels[x]:
                worklist += self.spec.list_operands(x) or [x.args[0]]
            else:
                factors.append(x)
        late_factors = [x for x in factors if self._levels[x] >= level]
        if node.attrs.reducer != "sum" or len(late_factors) != 1 or late_factors[0] in self.stored:
            return None
        maximum = self.find_softmax_maximum(late_factors[0])
        is_ready = all(self._levels[x] < level - 1 or not self._gemms[x] for x in factors)
        is_ready = is_ready and self._exact_operands.isdisjoint(factors)
        if maximum and maximum.args[1] is node.args[1] and self._levels[maximum] == level - 1:
            return late_factors[0] if is_ready else None
        return None

    def find_softmax_maximum(self, power: Node) -> Node | None:
        """For `exp(s - gather(max(s)))`, the segment maximum."""
        arguments = self.spec.arguments
        if power.op != "exp" or power in arguments or power.args[0].op != "sub":
            return None
        score, shift = power.args[0].args
        if shift.op != "gather" or power.args[0] in arguments:
            return None
        maximum = shift.args[0].args[0] if shift.args[0].op == "detach" else shift.args[0]
        is_maximum = maximum.op == "segment_reduce" and maximum.attrs.reducer == "max"
        is_match = is_maximum and maximum.args == (score, shift.args[1])
        return maximum if is_match and maximum not in arguments else None

    def _group_stages(self) -> list[Stage]:
        by_level: dict[int, list[Node]] = {}
        for node in self.nodes:
            if node in self.stored and node not in self.spec.arguments:
                by_level.setdefault(self._levels[node], []).append(node)
        stages = [
            x for level in sorted(by_level) for x in self._build_level_stages(by_level[level])
        ]
        for stage in [stage for stage in stages if stage.index]:
            if target := self._find_merge_target(stage, stages[stages.index(stage) + 1 :]):
                target.results[:0] = stage.results
                stages.remove(stage)
        available_nodes = frozenset(self.spec.arguments)
        for stage in stages:
            stage.available, available_nodes = available_nodes, available_nodes.union(stage.results)
        return stages

    def _find_merge_target(self, stage: Stage, later_stages: list[Stage]) -> Stage | None:
        """A later loop that shares edge values with `stage`, and precedes its first user."""
        edge_values = set(filter(self.spec.is_on_edges, self._list_stage_nodes(stage)))
        for candidate in later_stages:
            nodes = self._list_stage_nodes(candidate)
            if not nodes.isdisjoint(stage.results):
                return None
            if candidate.index is stage.index and not nodes.isdisjoint(edge_values):
                return candidate
        return None

    def _list_stage_nodes(self, stage: Stage) -> set[Node]:
        """The nodes that `stage` computes or loads."""
        level = min(self._levels[x] for x in stage.results)

        def list_operands(node: Node) -> list[Node]:
            is_loaded = node in self.stored and self._levels[node] < level
            return [] if is_loaded else self.spec.list_operands(node)

        return set(sort_topologically(stage.results, list_operands))

    def _build_level_stages(self, nodes: list[Node]) -> list[Stage]:
        stages: dict[object, Stage] = {}
        gemm_groups: list[tuple[frozenset[Node], list[Node]]] = []
        for node in sorted(nodes, key=lambda node: node.op != "segment_reduce"):
            domain = _get_iteration_domain(node)
            if node.op == "segment_reduce":
                stage = stages.setdefault(node.args[1], Stage("segment", domain, node.args[1]))
            elif node in self._barriers:
                stage = stages.setdefault(node, Stage("library", domain))
            elif gemms := self._gemms[node]:
                overlapping_groups = [group for group in gemm_groups if group[0] & gemms]
                gemm_groups = [group for group in gemm_groups if group not in overlapping_groups]
                members = [*(x for _, group in overlapping_groups for x in group), node]
                gemm_groups.append(
                    (gemms.union(*(group_gemms for group_gemms, _ in overlapping_groups)), members)
                )
                continue
            else:
                # Fusing into an existing edge loop reuses its gathers.
                loops = (
                    candidate_stage
                    for candidate_stage in stages.values()
                    if candidate_stage.kind == "segment" and candidate_stage.domain is domain
                )
                loop = next(loops, None) if self.spec.is_on_edges(node.args[0]) else None
                stage = loop or stages.setdefault(domain, Stage("map", domain))
            stage.results.append(node)
        gemm_stages = (
            Stage("gemm", _get_iteration_domain(xs[0]), None, xs) for _, xs in gemm_groups
        )
        return [*stages.values(), *gemm_stages]


def _get_iteration_domain(node: Node) -> Node:
    reads_other_domain = node.op in ("segment_reduce", "row_sum", "outer_sum", "relabel")
    domain = node.args[0].domain if reads_other_domain else node.domain
    assert domain is not None
    return domain


def _get_lane_limit(is_light: bool) -> int:
    return MAX_GEMM_LANES if is_light else MAX_GEMM_LANES // 2
