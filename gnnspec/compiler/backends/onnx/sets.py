"""Sets and indices in ONNX. Nodes are emitted lazily, on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from gnnspec.compiler.backends.onnx.graph import (
    FLOAT,
    INT,
    Tensor,
    emit_full,
    emit_multi_output_op,
    emit_op,
)
from gnnspec.core import derived_sets


@dataclass(frozen=True)
class OnnxArrays:
    """The ONNX implementation of `derived_sets.Arrays`."""

    counts_in_floats: bool
    """Count in float32 (exact to 2**24): integer scatter reductions on CUDA had long-lived bugs."""

    def arange(self, count: Tensor) -> Tensor:
        return emit_op("Range", 0, count.squeeze(0), 1)

    def numel(self, x: Tensor) -> Tensor:
        return x.size()

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        return emit_op("Concat", first, second, axis=0)

    def argsort(self, x: Tensor) -> Tensor:
        # Append a temporary sentinel, since some runtimes reject an empty TopK.
        sentinel = [float("inf")] if x.dtype == FLOAT else [2**63 - 1]
        padded_keys = emit_op("Concat", x, sentinel, axis=0)
        return emit_multi_output_op(
            "TopK", [padded_keys, padded_keys.size()], [x.dtype, INT], largest=0, axis=0
        )[1][:-1]

    def nonzero(self, mask: Tensor) -> Tensor:
        return emit_op("NonZero", mask).squeeze(0)

    def cumsum(self, x: Tensor) -> Tensor:
        return emit_op("CumSum", x, 0)

    def sum(self, x: Tensor) -> Tensor:
        return emit_op("CumSum", emit_op("Concat", [0], x, axis=0), 0)[-1:]

    def bincount(self, x: Tensor, count: Tensor) -> Tensor:
        return self.count_occurrences(x, count, self.counts_in_floats).cast(INT)

    def count_occurrences(self, x: Tensor, count: Tensor, in_floats: bool) -> Tensor:
        zero, one = (0.0, 1.0) if in_floats else (0, 1)
        return emit_op(
            "ScatterElements", emit_full(zero, count), x, emit_full(one, x.size()), reduction="add"
        )

    def scatter(self, positions: Tensor, values: Tensor) -> Tensor:
        return emit_op("ScatterElements", values, positions, values)


class Index:
    def __init__(
        self,
        xp: OnnxArrays,
        positions: Callable[[], Tensor],
        codomain: "RowSet",
        order: Callable[[], Tensor] | None = None,
    ) -> None:
        """`order` is passed if it is known without a sort."""
        self.xp, self._positions, self.codomain, self._order = xp, positions, codomain, order
        self.has_known_order = order is not None

    @property
    def order(self) -> Tensor:
        """The permutation that sorts `positions`."""
        return self._order() if self._order else self.xp.argsort(self.positions)

    @cached_property
    def positions(self) -> Tensor:
        return self._positions()

    @property
    def group_count(self) -> Tensor:
        return self.codomain.count

    @property
    def sizes(self) -> Tensor:
        return self.xp.bincount(self.positions, self.group_count)

    @property
    def degree(self) -> Tensor:
        counts = self.xp.count_occurrences(
            self.positions, self.group_count, self.xp.counts_in_floats
        )
        return counts.cast(FLOAT).unsqueeze(1)

    def chain(self, next_index: "Index") -> "Index":
        return Index(self.xp, lambda: next_index.positions[self.positions], next_index.codomain)


class RowSet:
    def __init__(
        self, xp: OnnxArrays, count: Callable[[], Tensor], origin: Index | None = None
    ) -> None:
        self.xp, self._count, self.origin = xp, count, origin

    @property
    def count(self) -> Tensor:
        return self._count()

    def _make_selection_index(self, mask: Tensor) -> Index:
        return Index(self.xp, lambda: self.xp.nonzero(mask.squeeze(1)), self)

    def select(self, mask: Tensor) -> "RowSet":
        origin = self._make_selection_index(mask)
        return RowSet(self.xp, lambda: origin.positions.size(), origin)

    def complete(self, graph: Index) -> "EdgeSet":
        get_endpoints = cache(
            lambda: derived_sets.build_complete_edges(self.xp, graph.positions, graph.group_count)
        )
        return EdgeSet(
            Index(self.xp, lambda: get_endpoints()[0], self),
            Index(self.xp, lambda: get_endpoints()[1], self),
        )


class EdgeSet(RowSet):
    def __init__(self, src: Index, dst: Index, origin: Index | None = None) -> None:
        super().__init__(src.xp, lambda: dst.positions.size(), origin)
        self.src, self.dst = src, dst

    def _derive_edges(
        self, compute_indices: Callable[[], tuple[Tensor, ...]], source: RowSet, target: RowSet
    ) -> "EdgeSet":
        """`compute_indices` returns the source, destination and, optionally, origin indices."""
        get_indices = cache(compute_indices)
        return EdgeSet(
            Index(self.xp, lambda: get_indices()[0], source),
            Index(self.xp, lambda: get_indices()[1], target),
            Index(self.xp, lambda: get_indices()[2], self),
        )

    def _map_endpoints(
        self, compute_indices: Callable[[Tensor, Tensor], tuple[Tensor, ...]]
    ) -> "EdgeSet":
        return self._derive_edges(
            lambda: compute_indices(self.src.positions, self.dst.positions),
            self.src.codomain,
            self.dst.codomain,
        )

    def reverse(self) -> "EdgeSet":
        return EdgeSet(self.dst, self.src)

    def self_loops(self) -> "EdgeSet":
        def compute_indices(src: Tensor, dst: Tensor) -> tuple[Tensor, ...]:
            loop_nodes = derived_sets.find_nodes_without_loops(
                self.xp, src, dst, self.src.group_count
            )
            return self.xp.concat(src, loop_nodes), self.xp.concat(dst, loop_nodes)

        return self._map_endpoints(compute_indices)

    def undirected(self) -> "EdgeSet":
        return self._map_endpoints(
            lambda src, dst: derived_sets.build_undirected_edges(
                self.xp, src, dst, self.src.group_count
            )
        )

    def compose(self, second_hop: "EdgeSet") -> "EdgeSet":
        def compute_indices() -> tuple[Tensor, ...]:
            first, second = ((hop.src.positions, hop.dst.positions) for hop in (self, second_hop))
            return derived_sets.compose_edges(
                self.xp, first, second, self.src.group_count, self.dst.group_count
            )

        return self._derive_edges(compute_indices, self.src.codomain, second_hop.dst.codomain)

    def select(self, mask: Tensor) -> "EdgeSet":
        rows = self._make_selection_index(mask)
        return self._map_endpoints(
            lambda src, dst: (src[rows.positions], dst[rows.positions], rows.positions)
        )

    def between(self, source: RowSet, target: RowSet) -> "EdgeSet":
        def renumber_endpoint(endpoint: Index, nodes: RowSet) -> Tensor:
            if nodes is endpoint.codomain or nodes.origin is None:
                return endpoint.positions
            new_indices: Tensor = derived_sets.renumber_rows(
                self.xp, nodes.origin.positions, endpoint.group_count
            )
            return new_indices[endpoint.positions]

        def compute_indices() -> tuple[Tensor, ...]:
            endpoints = renumber_endpoint(self.src, source), renumber_endpoint(self.dst, target)
            return derived_sets.filter_edges(self.xp, *endpoints)

        return self._derive_edges(compute_indices, source, target)

    def opposite(self) -> Index:
        def compute_indices() -> Tensor:
            src, dst = self.src.positions, self.dst.positions
            result: Tensor = derived_sets.find_reverse_edges(
                self.xp, src, dst, self.src.group_count
            )
            return result

        return Index(self.xp, compute_indices, self)
