"""Tiled lowering, for large graphs on CPU: each region on edges is a loop over tiles."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gnnspec.compiler.backends.onnx.blocks import BlockPlan
from gnnspec.compiler.backends.onnx.graph import Tensor, emit_full, emit_op
from gnnspec.compiler.backends.onnx.loops import (
    concat_sequence,
    create_sequence,
    emit_sequence_loop,
)
from gnnspec.compiler.backends.onnx.lowering import Lowering
from gnnspec.compiler.backends.onnx.regions import has_row_blocks, list_results, select_loop_regions
from gnnspec.compiler.backends.onnx.rowwise import DTYPES
from gnnspec.compiler.backends.onnx.tile_body import TileBody
from gnnspec.compiler.backends.onnx.tiles import TilePlan
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.passes.fusion.regions import Region


class TiledLowering(Lowering):
    @cached_property
    def _regions(self) -> dict[Node, Region]:
        """The tiled regions, keyed by each of their result nodes."""
        regions = select_loop_regions(self.program)
        regions = [region for region in regions if region.index not in self._sparse_indices]
        return {node: region for region in regions for node in list_results(region)}

    @cached_property
    def _sequences(self) -> dict[Node, Tensor]:
        """Each result as an ONNX sequence: its plan's leading rows, then one chunk per tile."""
        return {}

    def discard_values(self, nodes: Sequence[Node]) -> None:
        super().discard_values(nodes)
        for node in nodes:
            self._sequences.pop(node, None)

    def _can_forward_tiles(self, node: Node, consumer: Region) -> bool:
        """Whether edge value `node` can be passed to `consumer` in tile order, without
        reordering."""
        producer = self._regions.get(node)
        return (
            producer is not None
            and producer.index is consumer.index
            and consumer.is_on_edges(node)
            and not has_row_blocks(consumer)
        )

    def get_dependencies(self, node: Node) -> Sequence[Node]:
        if node not in self._regions:
            return super().get_dependencies(node)
        region = self._regions[node]
        return [x for x in region.inputs if not self._can_forward_tiles(x, region)]

    def lower_node(self, node: Node) -> Any:
        if (region := self._regions.get(node)) is None:
            return super().lower_node(node)
        results = concat_sequence(self._get_sequence(node))
        return self._get_plan(region).restore_order(results, region.is_on_edges(node))

    def _get_plan(self, region: Region) -> TilePlan | BlockPlan:
        if region.index and not has_row_blocks(region):
            return self.get_tile_plan(region.index)
        max_width = max(node.type.width * (1 + region.is_on_edges(node)) for node in region.nodes)
        rows = self.get_value(region.domain)
        return BlockPlan(rows.count, max_width, rows.edges if region.index else None)

    def _get_sequence(self, node: Node) -> Tensor:
        if node not in self._sequences:
            self._lower_region(self._regions[node])
        return self._sequences[node]

    def _lower_region(self, region: Region) -> None:
        forwarded_values = {}
        for x in region.inputs:
            if self._can_forward_tiles(x, region):
                forwarded_values[x] = self._get_sequence(x)
            else:
                self.get_value(x)
        plan, results = self._get_plan(region), list_results(region)

        def emit_chunks(tile_index: Tensor, is_padded: bool = False) -> list[Tensor]:
            tile_inputs = {
                x: emit_op("SequenceAt", sequence, tile_index + 1)
                for x, sequence in forwarded_values.items()
            }
            body = TileBody(
                region,
                plan.get_tile(tile_index),
                tile_inputs,
                self.get_value,
                self.inputs.get_step_count,
                is_padded,
            )
            return [body.emit_result(node) for node in results]

        row_count = self.inputs.create_constant(np.array([plan.leading_row_count]))
        zeros = [
            emit_full(
                0.0,
                row_count,
                *([self.inputs.get_step_count()] if x.type.timed else []),
                *x.type.features,
            ).cast(DTYPES[x.type.dtype])
            for x in results
        ]
        sequences = [create_sequence(self.scope, x) for x in zeros]
        tile_count = plan.tile_count
        has_sum = any(x.op == "segment_reduce" and x.attrs.reducer == "sum" for x in region.nodes)
        if has_sum and isinstance(plan, TilePlan):
            # Only a sum needs padding weights, so only a sum loops over padded tiles separately.
            start = plan.exact_tile_count
            sequences = emit_sequence_loop(
                self.scope,
                tile_count - start,
                emit_sequence_loop(self.scope, start, sequences, emit_chunks),
                lambda iteration: emit_chunks(iteration + start.squeeze(0), is_padded=True),
            )
        else:
            sequences = emit_sequence_loop(self.scope, tile_count, sequences, emit_chunks)
        self._sequences.update(zip(results, sequences, strict=True))
