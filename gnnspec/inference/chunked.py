"""Exact prediction in bounded-size chunks, for large graphs and for labels with a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from gnnspec.compiler.passes.sampling.causality import check_seed_cutoffs
from gnnspec.compiler.passes.sampling.stages import split_into_stages
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.schema import Target
from gnnspec.data import Tensors, disk
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.seeds import Query, Seeds, create_seeds
from gnnspec.data.snapshots import Snapshots, check_snapshot_cost
from gnnspec.inference import layerwise
from gnnspec.inference.ranking import create_empty_pairs_feed, get_pairs_input_name
from gnnspec.inference.selection import RowFunction, build_row_tables
from gnnspec.inference.temporal import compute_snapshot_outputs
from gnnspec.inference.trained_model import TrainedModel
from gnnspec.runtime.interface import Output

_SNAPSHOT_LIMIT_FACTOR = 64
"""The snapshot row limit is higher than in training, since prediction runs only one pass."""
_TABLE_COST_PER_ELEMENT = 8
"""Memory cost of one output element after conversion to a table, in float32 elements."""


class ChunkedPredictor:
    def __init__(
        self,
        model: TrainedModel,
        tensors: Tensors,
        outputs: Sequence[Output],
        causal: bool,
    ) -> None:
        """Raises `SpecError` if `outputs` need the full graph and do not support snapshots."""
        self._program, self._predictor, self._tensors = model.program, model.predictor, tensors
        self._outputs, self._causal = outputs, causal
        self._graph, self._runner = Graph(tensors.dataset), model.runner
        self._inferences: dict[str, layerwise.LayerwiseInference] = {}
        """Keyed by set name. The other sets use snapshots."""
        set_names = dict.fromkeys(output.set for output in outputs)
        try:
            self._inferences = dict.fromkeys(set_names, self._create_inference(outputs))
        except SpecError:
            if not causal:
                raise
        for name in (name for name in set_names if name not in self._inferences):
            try:
                self._inferences[name] = self._create_inference(self.get_outputs(name))
            except SpecError as cause:
                if name in tensors.dataset.sets:
                    snapshots = Snapshots.from_set(tensors.dataset, name)
                    check_snapshot_cost(tensors, snapshots, cause, _SNAPSHOT_LIMIT_FACTOR)

    def score_pairs(self, target: Target, pairs: Indices) -> Array:
        if inference := self._inferences.get(name := f"{target.set}.pairs"):
            return inference.compute_outputs({name: Seeds(pairs)})[target.output]
        feed = self._tensors.build_feed() | create_empty_pairs_feed(self._predictor.interface)
        feed[get_pairs_input_name(target.set)] = pairs
        return np.asarray(self._predictor(feed)[target.output])

    def build_tables(
        self, targets: Sequence[Target], decorator: Callable[[str, RowFunction], RowFunction]
    ) -> dict[str, pa.Table]:
        """Return the prediction table of each set. `decorator` wraps each set's row function."""
        predicted = [target.set for target in targets if target.attribute]
        names = [*predicted, *(output.set for output in self._outputs)]
        sets = [name for name in dict.fromkeys(names) if name in self._tensors.dataset.sets]
        return {
            name: _collect_batches(self._iter_record_batches(name, targets, decorator))
            for name in sets
        }

    def get_outputs(self, set_name: str) -> tuple[Output, ...]:
        return tuple(output for output in self._outputs if output.set == set_name)

    def _create_inference(self, outputs: Sequence[Output]) -> layerwise.LayerwiseInference:
        program = self._program
        stages = split_into_stages(
            replace(program, outputs={x.name: program.outputs[x.name] for x in outputs})
        )
        if self._causal:
            check_seed_cutoffs(stages.program.outputs.values(), self._tensors.dataset.timed_sets)
        inference = layerwise.LayerwiseInference(stages, self._graph, self._tensors, self._runner)
        inference.check_requirements()
        return inference

    def create_row_function(self, name: str, precompute_all: bool) -> RowFunction:
        """Unless `precompute_all`, the function reads only the receptive fields of its rows."""
        dataset = self._tensors.dataset
        if (inference := self._inferences.get(name)) is None:
            names = [output.name for output in self.get_outputs(name)]
            values = compute_snapshot_outputs(self._predictor, self._tensors, name, names)
            return lambda rows: {key: x[rows] for key, x in values.items()}
        is_timed = self._causal and dataset.sets[name].time is not None

        def create_query(rows: Indices) -> Query:
            return {name: create_seeds(dataset, name, rows, is_timed)}

        if precompute_all and name not in dataset.edges:
            inference.precompute_dependencies(create_query(np.arange(dataset.sets[name].count)))
        return lambda rows: inference.compute_outputs(create_query(rows))

    def _iter_record_batches(
        self,
        name: str,
        targets: Sequence[Target],
        decorator: Callable[[str, RowFunction], RowFunction],
    ) -> Iterator[pa.RecordBatch]:
        dataset, encoding = self._tensors.dataset, self._tensors.encoding
        row_set = dataset.sets[name]
        outputs = self.get_outputs(name)
        width = sum(int(np.prod(output.shape)) for output in outputs) * _TABLE_COST_PER_ELEMENT
        compute_rows = decorator(name, self.create_row_function(name, precompute_all=True))
        for row_slice in disk.iterate_slices(
            len(row_set.original_order), max(1, layerwise.MAX_CHUNK_ELEMENTS // width)
        ):
            input_rows = np.arange(row_slice.start, row_slice.stop)
            [table] = build_row_tables(
                dataset, encoding, targets, outputs, input_rows, compute_rows
            ).values()
            yield pa.record_batch([x.combine_chunks() for x in table.columns], table.column_names)


def _collect_batches(batches: Iterator[pa.RecordBatch]) -> pa.Table:
    """Spool several batches to disk. A single batch needs no writable directory."""
    head = list(islice(batches, 2))
    return disk.spool_batches(chain(head, batches)) if head[1:] else pa.Table.from_batches(head)
