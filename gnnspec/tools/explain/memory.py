"""Estimates the memory of values for a stated graph size, and detects oversized intermediates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.fusion.regions import Region, Unit
from gnnspec.errors import GnnspecError

_DEFAULT_COUNTS = {"nodes": 10_000, "edges": 100_000, "global": 1}
_DEFAULT_STEP_COUNT = 12
_ASSUMED_NEIGHBOR_COUNT = 30
_VIEW_OPS = (
    *("reshape", "slice", "expand", "transpose", "broadcast", "relabel", "item", "prefix"),
    *("rows_of_steps", "steps_of_rows", "rows_of_table", "table_of_rows", "sparse", "input"),
)
MIN_OVERSIZE_RATIO = 8
_MIN_OVERSIZED_WIDTH = 1024


@dataclass(frozen=True)
class GraphSize:
    counts: Mapping[str, int]
    """The row count of each declared set, and the step count under `time`."""

    @classmethod
    def resolve(cls, program: Program, stated_counts: Mapping[str, int]) -> Self:
        nodes = sort_topologically(program.roots)
        counts = {
            getattr(x.attrs, "name", x.op): _DEFAULT_COUNTS[x.op]
            for x in nodes
            if x.op in _DEFAULT_COUNTS
        }
        counts |= {"time": _DEFAULT_STEP_COUNT} if any(x.type.timed for x in nodes) else {}
        if unknown_names := sorted(stated_counts.keys() - counts.keys()):
            raise GnnspecError(
                f"--size: the model has no set `{unknown_names[0]}`; it has {', '.join(counts)}"
            )
        return cls({**counts, **stated_counts})

    def count_rows(self, domain: Node) -> int:
        """Return the row count: exact for a declared set, and an upper bound for a selection."""
        if domain.op in _DEFAULT_COUNTS:
            return self.counts.get(getattr(domain.attrs, "name", domain.op), 1)
        if domain.op == "classes":
            return int(domain.attrs.class_count)
        first, *others = (self.count_rows(x.domain or x) for x in domain.args)
        match domain.op:
            case "self_loops":
                return first + self.count_rows(domain.type.endpoints[0])
            case "undirected":
                return 2 * first
            case "compose":
                return first * others[0] // self.count_rows(domain.args[0].type.endpoints[1])
            case "complete":
                return first * first // self.counts["global"]
            case "radius" | "nearest":
                return first * int(getattr(domain.attrs, "k", _ASSUMED_NEIGHBOR_COUNT))
            case "edge_pairs":
                return first // 2
            case "steps":
                return first * self.counts["time"]
        return first

    def count_bytes(self, x: Node) -> int:
        element_size = {"bool": 1, "float": 4}.get(x.type.dtype, 8)
        step_count = self.counts.get("time", 1) if x.type.timed else 1
        return (
            element_size
            * x.type.width
            * step_count
            * (self.count_rows(x.domain) if x.domain else 1)
        )


def format_bytes(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if byte_count < 999.5 or unit == "TB":
            break
        byte_count /= 1000
    return f"{byte_count:.3g} {unit}"


def list_stored_values(units: list[Unit]) -> list[Node]:
    """The tensors that a forward pass with kernels allocates."""
    nodes = (x for unit in units for x in (unit.outputs if isinstance(unit, Region) else [unit]))
    return [x for x in nodes if x.is_tensor and x.domain and x.op not in _VIEW_OPS]


def find_oversized_values(program: Program, stored: list[Node]) -> Iterator[Node]:
    """Yield the materialized values that are far wider than their operands and consumers."""
    nodes = [x for x in sort_topologically(program.roots) if x.is_tensor and x.domain]
    users = collect_users(nodes)

    def is_matrix(x: Node) -> bool:
        return x.type.width >= _MIN_OVERSIZED_WIDTH

    def find_boundary_width(x: Node, neighbors: Mapping[Node, list[Node]]) -> int:
        """Return the maximum endpoint width of the chain of matrix values containing `x`."""
        reached = sort_topologically([x], lambda y: neighbors[y] if is_matrix(y) else ())
        return max(y.type.width for y in reached if not (is_matrix(y) and neighbors[y]))

    operands = {
        x: [arg for arg in x.args if arg in users and arg.is_tensor and arg.domain] for x in nodes
    }
    for x in filter(is_matrix, stored):
        boundary_width = max(find_boundary_width(x, side) for side in (operands, users))
        if x.type.width >= MIN_OVERSIZE_RATIO * boundary_width:
            yield x
