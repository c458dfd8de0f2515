"""Layer-wise inference: exact full-graph results, computed in chunks for the required rows only."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.sets import format_set, is_edge_set
from gnnspec.compiler.passes.sampling.blocks import Blocks, is_stored
from gnnspec.compiler.passes.sampling.pools import is_pool
from gnnspec.compiler.passes.sampling.stages import Stage, Stages
from gnnspec.data import Tensors, disk
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.sampling.adjacency import split_items_by_cost
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.sample import FullGraph, Runner, Sample, get_domain_name
from gnnspec.data.sampling.samplers import take_all_edges
from gnnspec.data.sampling.seeds import Query, Seeds
from gnnspec.errors import InputError
from gnnspec.inference.temporal import TemporalInference

MAX_CHUNK_ELEMENTS = 1 << 23
"""Approximate maximum element count of one tensor in a chunk."""
_ROW_OVERHEAD_ELEMENTS = 16
"""Index overhead per row, in 4-byte elements."""
_POOL_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class LayerwiseInference:
    def __init__(
        self,
        stages: Stages,
        graph: Graph,
        tensors: Tensors,
        runner: Runner,
        before: float | None = None,
    ) -> None:
        """If `before` is given, rows at or after that time are hidden from every seed."""
        self._stages, self._runner, self._before = stages, runner, before
        self.full_graph = FullGraph(graph, tensors, self._get_buffer)
        self._temporal_inferences: dict[str, TemporalInference] = {}
        self._stage_by_value = {x: stage for stage in stages.stages for x in stage.values.values()}
        self._values: dict[Node, Array] = {}
        self._computed_masks: dict[Stage, Mask] = {}

    def invalidate_cache(self) -> None:
        """Invalidate cached values. Call this after the weights change."""
        self._computed_masks.clear()
        self._values = {x: values for x, values in self._values.items() if not is_pool(x)}

    def check_requirements(self, *, include_static: bool = True) -> None:
        """Check the `require` conditions; weight-independent ones only if `include_static`."""
        for condition in self._stages.conditions:
            if include_static or condition.is_learned:
                self.materialize_value(condition.predicate)
                if not all(chunk.all() for _, chunk in self._iter_chunks(condition.predicate)):
                    raise InputError(condition.message)

    def materialize_value(self, value: Node) -> None:
        self._compute_rows([(value, self._list_all_rows(value))])

    def bind_precomputed_outputs(self, names: Mapping[Node, str]) -> FullGraph:
        """Return the full graph with each node in `names` bound to the output of that name."""
        values = {node: self._stages.program.outputs[name] for node, name in names.items()}
        for value in values.values():
            self.materialize_value(value)
        arrays = {
            node: self._get_buffer(x)
            if not is_stored(x)
            else self.full_graph.gather_value(x, self._list_all_rows(x))
            for node, x in values.items()
        }
        return replace(self.full_graph, get_precomputed=arrays.__getitem__)

    def precompute_dependencies(self, query: Query) -> None:
        """Precompute the dependencies of the outputs on `query`; batching rows saves passes."""
        requests = []
        for name, output in self._stages.program.outputs.items():
            if (seeds := query.get(get_domain_name(output))) is None or seeds.before is not None:
                continue
            if name not in self._stages.queries:
                requests.append((output, seeds.ids))
                continue
            assert output.domain is not None
            for _, value, location in self._stages.queries[name].leaves.values():
                endpoints = zip(output.domain.type.endpoints, seeds.ids, strict=True)
                requests += [
                    (value, ids)
                    for endpoint, ids in endpoints
                    if value.domain is endpoint or location is None
                ]
        self._compute_rows(requests)

    def compute_outputs(self, query: Query) -> dict[str, Array]:
        """Compute the outputs whose domain is a set in `query`."""
        self.precompute_dependencies(query)
        results: dict[str, Array] = {}
        for name, output in self._stages.program.outputs.items():
            if (seeds := query.get(set_name := get_domain_name(output))) is None or name in results:
                continue
            if seeds.before is not None:
                results |= self._compute_timed_outputs(set_name, seeds)
                continue
            if (blocks := self._stages.queries.get(name)) is None:
                results[name] = self.full_graph.gather_value(
                    output, seeds.ids, self._apply_cutoff(seeds).before
                )
                continue
            row_slices = disk.iterate_slices(
                len(seeds), MAX_CHUNK_ELEMENTS // self._estimate_row_cost(blocks)
            )
            samples = (
                Sample(
                    blocks,
                    self.full_graph,
                    {set_name: self._apply_cutoff(seeds[row_slice])},
                    take_all_edges,
                    0,
                )
                for row_slice in row_slices
            )
            results[name] = np.concatenate(
                [self._runner.run_inference(sample)[name] for sample in samples]
            )
        return results

    def _apply_cutoff(self, seeds: Seeds) -> Seeds:
        if self._before is None:
            return seeds
        return replace(seeds, before=np.full(len(seeds), self._before))

    def _compute_timed_outputs(self, set_name: str, seeds: Seeds) -> dict[str, Array]:
        """Requires outputs that `check_seed_cutoffs` accepts, so no pool depends on the time."""
        program, graph, tensors = (
            self._stages.program,
            self.full_graph.graph,
            self.full_graph.tensors,
        )
        outputs = {n: x for n, x in program.outputs.items() if get_domain_name(x) == set_name}
        pools = [x for x in sort_topologically(outputs.values()) if is_pool(x)]
        for pool in pools:
            self.materialize_value(pool)
        if set_name not in self._temporal_inferences:
            self._temporal_inferences[set_name] = TemporalInference(
                program, outputs, pools, self._runner, MAX_CHUNK_ELEMENTS
            )

        def run_layerwise_query(cutoff_time: float, query: Query) -> dict[str, Array]:
            inference = LayerwiseInference(self._stages, graph, tensors, self._runner, cutoff_time)
            return inference.compute_outputs(query)

        return self._temporal_inferences[set_name].compute_outputs(
            self.full_graph, set_name, seeds, run_layerwise_query
        )

    def _compute_rows(self, requests: list[tuple[Node, Indices]]) -> None:
        """Propagate the required rows backward through the stages, then run the stages in order."""
        required_rows: dict[Stage, list[Indices | Mask]] = {
            stage: [] for stage in self._stages.stages
        }

        def require_rows(value: Node, rows: Callable[[], Indices | Mask]) -> None:
            if is_pool(value) and value not in self._values:
                require_rows(value.args[0], lambda: self._list_all_rows(value.args[0]))
            elif (
                value in self._stage_by_value
                and not self._get_computed_mask(self._stage_by_value[value]).all()
            ):
                required_rows[self._stage_by_value[value]].append(rows())

        for value, rows in requests:
            require_rows(value, rows.view)
        missing_rows = {}
        for stage in (stage for stage in reversed(self._stages.stages) if required_rows[stage]):
            mask = np.zeros(self._count_rows(stage.domain), bool)
            for selection in required_rows.pop(stage):
                mask[selection] = True
            missing_rows[stage] = rows = np.flatnonzero(mask & ~self._get_computed_mask(stage))
            receptive_field = _ReceptiveField(self.full_graph.graph, stage, rows)
            for kind, value, location in stage.blocks.leaves.values() if len(rows) else ():
                if kind == "value" and value.domain:
                    require_rows(
                        value,
                        partial(receptive_field.get_node_mask, value.domain)
                        if location == 1
                        else rows.view,
                    )
        for stage, rows in reversed(missing_rows.items()):
            self._run_stage(stage, rows)

    def _run_stage(self, stage: Stage, rows: Indices) -> None:
        if not len(rows):
            return
        blocks, optimized_blocks, name = (
            stage.blocks,
            self._runner.specialize_blocks(stage.blocks),
            format_set(stage.domain),
        )
        costs = np.full(len(rows), self._estimate_row_cost(blocks))
        for hop in blocks.hops:
            degrees = self.full_graph.graph.get_adjacency(hop.edges).compute_degrees(rows)
            costs += degrees * self._estimate_row_cost(blocks, on_edges=True)
        if name == "global":
            rows = np.arange(self._count_rows(stage.domain))
        for chunk in (
            [rows] if name == "global" else split_items_by_cost(rows, costs, MAX_CHUNK_ELEMENTS)
        ):
            results = self._runner.run_inference(
                Sample(
                    optimized_blocks,
                    self.full_graph,
                    {name: self._apply_cutoff(Seeds(chunk))},
                    take_all_edges,
                    0,
                )
            )
            for key, value in stage.values.items():
                self._get_buffer(value)[chunk] = results[key]
        self._get_computed_mask(stage)[rows] = True

    def _get_buffer(self, value: Node) -> Array:
        if value not in self._values:
            self._values[value] = (
                self._compute_pool(value) if is_pool(value) else self._allocate_buffer(value)
            )
        return self._values[value]

    def _allocate_buffer(self, value: Node) -> Array:
        assert value.domain is not None
        row = self.full_graph.create_zeros(value, 0)
        return disk.allocate_zeros((self._count_rows(value.domain), *row.shape[1:]), row.dtype)

    def _compute_pool(self, pool: Node) -> Array:
        value, combine = pool.args[0], _POOL_UFUNCS[pool.attrs.reducer]
        starts, totals = self.full_graph.tensors.graph_offsets[get_domain_name(value)], None
        for row_slice, chunk in self._iter_chunks(value):
            if totals is None:
                totals = np.zeros((len(starts) - 1, *chunk.shape[1:]))
            graphs = np.flatnonzero(np.diff(starts.clip(row_slice.start, row_slice.stop)))
            segment_starts = starts[graphs] - row_slice.start
            partials = combine.reduceat(chunk, segment_starts.clip(0), axis=0, dtype=np.float64)
            is_continued = segment_starts < 0
            partials[is_continued] = combine(partials[is_continued], totals[graphs[is_continued]])
            totals[graphs] = partials
        assert totals is not None
        return totals.astype(np.float32)

    def _iter_chunks(self, value: Node) -> Iterator[tuple[slice, Array]]:
        assert value.domain is not None
        size = max(1, MAX_CHUNK_ELEMENTS // self._compute_width(value))
        for row_slice in disk.iterate_slices(self._count_rows(value.domain), size):
            yield (
                row_slice,
                self.full_graph.gather_value(value, np.arange(row_slice.start, row_slice.stop)),
            )

    def _get_computed_mask(self, stage: Stage) -> Mask:
        if stage not in self._computed_masks:
            self._computed_masks[stage] = np.zeros(self._count_rows(stage.domain), bool)
        return self._computed_masks[stage]

    def _count_rows(self, domain: Node) -> int:
        return self.full_graph.graph.dataset.sets[format_set(domain)].count

    def _list_all_rows(self, value: Node) -> Indices:
        assert value.domain is not None
        return np.arange(self._count_rows(value.domain))

    def _compute_width(self, value: Node) -> int:
        steps = self.full_graph.graph.dataset.steps
        return value.type.width * (len(steps) if value.type.timed and steps is not None else 1)

    def _estimate_row_cost(self, blocks: Blocks, on_edges: bool = False) -> int:
        values = (x for x in sort_topologically(blocks.program.roots) if x.is_tensor and x.domain)
        widths = (self._compute_width(x) for x in values if is_edge_set(x.domain) or not on_edges)
        return min(_ROW_OVERHEAD_ELEMENTS + max(widths, default=0), MAX_CHUNK_ELEMENTS)


class _ReceptiveField:
    """The source nodes that `rows` of `stage` depend on."""

    def __init__(self, graph: Graph, stage: Stage, rows: Indices) -> None:
        self._graph, self._stage, self._rows = graph, stage, rows
        self._mask_cache: dict[Node, Mask] = {}

    def get_node_mask(self, node_set: Node) -> Mask:
        if node_set not in self._mask_cache:
            mask = self._mask_cache[node_set] = np.zeros(
                self._graph.dataset.sets[format_set(node_set)].count, bool
            )
            if node_set is self._stage.domain:
                mask[self._rows] = True
            for hop in self._stage.blocks.hops:
                if hop.edges.type.endpoints[0] is node_set and not mask.all():
                    for _, edges in self._graph.get_adjacency(hop.edges).iter_edge_chunks(
                        self._rows
                    ):
                        mask[edges.sources] = True
        return self._mask_cache[node_set]
