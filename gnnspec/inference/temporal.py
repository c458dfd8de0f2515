"""Exact inference with a time cutoff per seed: rows later than the seed are hidden."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.sampling.blocks import Blocks, SamplingScheme, build_blocks
from gnnspec.core.settings import get_recent_sampler
from gnnspec.data import Tensors, disk
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.sampling.sample import FullGraph, Runner, build_bounded_sample
from gnnspec.data.sampling.seeds import Query, Seeds
from gnnspec.data.snapshots import Snapshots
from gnnspec.inference.ranking import create_empty_pairs_feed
from gnnspec.runtime import Predictor

Outputs = Mapping[str, Array]


def compute_max_edges(program: Program, max_elements: int) -> int:
    """Return the edge count at which the widest tensor of `program` has `max_elements`."""
    widths = (x.type.width for x in sort_topologically(program.roots) if x.domain)
    return max(1, max_elements // max(widths, default=1))


class TemporalInference:
    """Runs a local model on receptive fields. Seeds with equal times share their rows."""

    def __init__(
        self,
        program: Program,
        outputs: Mapping[str, Node],
        precomputed_nodes: Collection[Node],
        runner: Runner,
        max_elements: int,
    ) -> None:
        self._runner, self._max_edges = runner, compute_max_edges(program, max_elements)
        self._recent = get_recent_sampler(program.settings)
        scheme = SamplingScheme("destinations" if self._recent else "none")
        self._blocks: Blocks = build_blocks(program, outputs, precomputed_nodes, scheme)

    def compute_outputs(
        self,
        full_graph: FullGraph,
        set_name: str,
        seeds: Seeds,
        run_layerwise: Callable[[float, Query], Outputs],
    ) -> dict[str, Array]:
        """`run_layerwise` is the fallback for seeds of one time if their receptive field is too
        large.
        """
        assert seeds.before is not None

        def run_groups(indices: Indices) -> Iterator[tuple[Indices, Outputs]]:
            group = seeds[indices]
            assert group.before is not None
            query = {set_name: group}
            # `recent` is part of the model, so layer-wise inference cannot replace it.
            limit = sys.maxsize if self._recent and len(group) <= 1 else self._max_edges
            if sample := build_bounded_sample(self._blocks, full_graph, query, limit, self._recent):
                yield indices, self._runner.run_inference(sample)
            elif self._recent:
                # Partitioning pairs by the endpoint with more distinct nodes minimizes
                # recomputation.
                nodes = max(np.atleast_2d(group.ids), key=lambda ids: len(np.unique(ids)))
                for half in np.array_split(indices[np.lexsort((nodes, group.before))], 2):
                    yield from run_groups(half)
            elif len(boundaries := np.flatnonzero(group.before[1:] != group.before[:-1]) + 1):
                middle = boundaries[np.abs(boundaries - len(group) / 2).argmin()]
                yield from run_groups(indices[:middle])
                yield from run_groups(indices[middle:])
            else:
                yield (
                    indices,
                    run_layerwise(group.before[0], {set_name: replace(group, before=None)}),
                )

        groups, results = zip(*run_groups(np.argsort(seeds.before, kind="stable")), strict=True)
        inverse = np.argsort(np.concatenate(groups))
        return {
            name: np.concatenate([result[name] for result in results])[inverse]
            for name in results[0]
        }


def compute_snapshot_outputs(
    predictor: Predictor, tensors: Tensors, set_name: str, names: Sequence[str]
) -> dict[str, Array]:
    """Compute the outputs `names` for all rows of `set_name`, with one snapshot for each time."""
    dataset, interface = tensors.dataset, predictor.interface
    row_count = dataset.sets[set_name].count
    snapshots = Snapshots.from_set(dataset, set_name)
    results: dict[str, Array] = {}
    for chunk in disk.iterate_slices(len(snapshots), snapshots.choose_batch_size(tensors)):
        batch = snapshots[np.arange(chunk.start, chunk.stop)].build_batch(tensors, interface)
        outputs = predictor(batch.feed | create_empty_pairs_feed(interface))
        mask = batch.get_current_mask(dataset, set_name)
        for name in names:
            values = outputs[name]
            if name not in results:
                results[name] = disk.allocate_zeros((row_count, *values.shape[1:]), values.dtype)
            results[name][batch.rows[set_name][mask]] = values[mask]
    return results
