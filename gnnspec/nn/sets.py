"""Node and edge sets at run time, and the sets derived from them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gnnspec.core import derived_sets
from gnnspec.kernels.index import Index, cached_index_property


class Domain:
    """A set of `count` rows. For a subset, `origin` maps each row to its parent row."""

    def __init__(
        self, count: int, device: torch.device, dtype: torch.dtype, origin: Index | None = None
    ) -> None:
        self.count = count
        self.device = device
        self.dtype = dtype
        self.origin = origin

    def broadcast(self, x: Tensor) -> Tensor:
        return x.expand(self.count, *x.shape)

    def pad_rows(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(self.count - x.shape[0], *x.shape[1:])])

    def prefix(self, x: Any) -> Any:
        return x[: self.count]

    def _make_index(self, positions: Tensor) -> Index:
        return Index(positions, self.count, self.dtype)

    def select(self, mask: Tensor) -> "Domain":
        origin = self._make_index(mask[:, 0].nonzero().squeeze(1))
        return Domain(origin.positions.shape[0], self.device, self.dtype, origin)

    def complete(self, graph: Index) -> "Edges":
        src, dst = derived_sets.build_complete_edges(
            graph.arrays, graph.positions, graph.group_count
        )
        return Edges(self._make_index(src), self._make_index(dst))


class Edges(Domain):
    def __init__(
        self, src: Index, dst: Index, origin: Index | None = None, loop_free: bool = False
    ) -> None:
        super().__init__(src.positions.shape[0], src.arrays.device, src.dtype, origin)
        self.loop_free = loop_free
        self.src = src
        self.dst = dst
        self._arrays = src.arrays

    def _replace_endpoints(self, src: Tensor, dst: Tensor, origin: Tensor | None = None) -> "Edges":
        return Edges(
            Index(src, self.src.group_count, self.dtype),
            Index(dst, self.dst.group_count, self.dtype),
            None if origin is None else self._make_index(origin),
        )

    def reverse(self) -> "Edges":
        return Edges(self.dst, self.src, loop_free=self.loop_free)

    @cached_index_property
    def self_loops(self) -> "Edges":
        src, dst = self.src.positions, self.dst.positions
        new_loop_nodes = (
            self._arrays.arange(self.src.group_count)
            if self.loop_free
            else derived_sets.find_nodes_without_loops(self._arrays, src, dst, self.src.group_count)
        )
        return self._replace_endpoints(
            torch.cat([src, new_loop_nodes]), torch.cat([dst, new_loop_nodes])
        )

    def pad_loops(self, x: Tensor, fill: Tensor) -> Tensor:
        """Concatenate `x` for the original edges with `fill` for the added self-loops."""
        return torch.cat([x, fill.index_select(0, self.dst.positions[x.shape[0] :])])

    @cached_index_property
    def undirected(self) -> "Edges":
        src, dst = self.src.positions, self.dst.positions
        return self._replace_endpoints(
            *derived_sets.build_undirected_edges(self._arrays, src, dst, self.src.group_count)
        )

    def compose(self, next_edges: "Edges") -> "Edges":
        first, second = ((hop.src.positions, hop.dst.positions) for hop in (self, next_edges))
        src, dst = derived_sets.compose_edges(
            self._arrays, first, second, self.src.group_count, self.dst.group_count
        )
        return Edges(
            Index(src, self.src.group_count, self.dtype),
            Index(dst, next_edges.dst.group_count, self.dtype),
        )

    def select(self, mask: Tensor) -> "Edges":
        rows = mask[:, 0].nonzero().squeeze(1)
        return self._replace_endpoints(self.src.positions[rows], self.dst.positions[rows], rows)

    def between(self, source: Domain | None, target: Domain | None) -> "Edges":
        """Return the edges induced by `source` and `target`. None leaves an endpoint unfiltered."""
        endpoints = [
            derived_sets.renumber_rows(self._arrays, nodes.origin.positions, endpoint.group_count)[
                endpoint.positions
            ]
            if nodes and nodes.origin is not None
            else endpoint.positions
            for nodes, endpoint in ((source, self.src), (target, self.dst))
        ]
        src, dst, rows = derived_sets.filter_edges(self._arrays, *endpoints)
        return Edges(
            Index(src, source.count if source else self.src.group_count, self.dtype),
            Index(dst, target.count if target else self.dst.group_count, self.dtype),
            self._make_index(rows),
        )

    @cached_index_property
    def opposite(self) -> Index:
        src, dst = self.src.positions, self.dst.positions
        return self._make_index(
            derived_sets.find_reverse_edges(self._arrays, src, dst, self.src.group_count)
        )


class InputGraph:
    """The validated graph structure of a feed, passed to `Model.index_graph`."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        counts: Mapping[str, int],
        edges: dict[str, Edges],
        device: torch.device,
        dtype: torch.dtype,
        loop_free: bool = False,
        copy_indices: bool = False,
    ) -> None:
        self._loop_free, self._copy_indices = loop_free, copy_indices
        self._tensors, self._counts, self._edges = tensors, counts, edges
        self._device, self.dtype = device, dtype

    def get_domain(self, name: str) -> Domain:
        return Domain(self._counts[name], self._device, self.dtype)

    def get_edges(self, name: str, source: str, target: str) -> Edges:
        if name not in self._edges:
            src, dst = self._tensors[f"{name}.index"]
            self._edges[name] = Edges(
                self._make_index(src, source),
                self._make_index(dst, target),
                loop_free=self._loop_free,
            )
        return self._edges[name]

    def get_batch_index(self, name: str) -> Index:
        return self._make_index(self._tensors[f"{name}.batch"], "global")

    def _make_index(self, positions: Tensor, target_set: str) -> Index:
        positions = positions.clone() if self._copy_indices else positions
        return Index(positions, self._counts[target_set], self.dtype)

    def make_constant(self, value: float, *shape: int) -> Tensor:
        dtype = self.dtype if isinstance(value, float) else None
        return torch.full(shape, value, dtype=dtype, device=self._device)
