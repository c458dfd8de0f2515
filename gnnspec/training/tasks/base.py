"""Batches, and the interface of the sources that build them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Span
from gnnspec.core.schema import Target
from gnnspec.data.dataset import Array, Indices
from gnnspec.inference.ranking import Factorizer, create_empty_pairs_feed
from gnnspec.nn import build_module
from gnnspec.nn.module import Model
from gnnspec.training.device import copy_to_device
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks.links import GraphView
from gnnspec.training.tasks.supervision import LabelArrays, Step, Supervision

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Shard:
    """The rank of this process and the world size, for sharding batches."""

    rank: int = 0
    world_size: int = 1

    def slice_batch(self, items: Array, axis: int = 0) -> Array:
        """Return this rank's possibly empty slice of `items`, which every rank holds in full."""
        return np.array_split(items, self.world_size, axis)[self.rank]

    def slice_batches(self, batches: Iterable[Array]) -> list[Array]:
        """Return this rank's non-empty slices of `batches`.

        Batch sizes must be non-increasing, so that all empty slices are at the end.
        """
        return [local_batch for batch in batches if len(local_batch := self.slice_batch(batch))]


@dataclass(frozen=True)
class BatchLabels:
    """Labels for a subset of the rows of one model output."""

    labels: Tensor
    rows: Tensor
    reverse_rows: Tensor | None = None
    """For undirected edges, the reverse edge of each row. The two predictions are averaged."""
    baseline_prediction: Tensor | None = None
    """The per-row baseline prediction, or None if the baseline is constant."""
    weights: Tensor | None = None
    """Per-row gradient weights that correct for non-uniform sampling probabilities."""

    def select_rows(self, values: Tensor) -> Tensor:
        selected = values.index_select(0, self.rows)
        return (
            selected
            if self.reverse_rows is None
            else (selected + values.index_select(0, self.reverse_rows)) / 2
        )

    def extract_predictions(self, output: Tensor) -> Tensor:
        """Select the labelled rows of `output`, reshaped like the labels to avoid broadcasting."""
        selected = self.select_rows(output)
        if self.weights is not None:
            factors = self.weights.view(-1, *(1,) * (selected.dim() - 1))
            selected = selected.detach() + (selected - selected.detach()) * factors
        return selected.reshape(self.labels.shape) if self.labels.is_floating_point() else selected


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass, and the labels for each target."""

    feed: Mapping[str, Any]
    target_labels: tuple[BatchLabels, ...]
    is_on_host: bool = False
    """Whether the copy of the tensors to the model's device is pending."""

    @property
    def has_labels(self) -> bool:
        """Whether the batch has a loss. With no targets, `minimize` needs no labels."""
        return not self.target_labels or any(len(x.labels) for x in self.target_labels)


class BatchSource(ABC):
    """Converts the seeds that `supervision` selects into model inputs and labels."""

    calls_per_epoch = 1
    is_sharded = True
    """Whether `iter_training_batches` yields only its shard. Ranks may differ in batch count."""

    def __init__(self, supervision: Supervision, model: Model) -> None:
        self.supervision, self.model = supervision, model
        self.setup = supervision.setup
        self.settings, self.targets = self.setup.program.settings, self.setup.program.targets
        self.device = next(model.parameters()).device
        self._empty_pair_inputs = create_empty_pairs_feed(self.setup.program.interface)

    @abstractmethod
    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterable[Batch]:
        """Return the batches of one epoch, using `rng` as the only source of randomness."""

    @abstractmethod
    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        """Return deterministic batches that cover each labeled row of `split` exactly once."""

    def compute_outputs(self, batch: Batch) -> Mapping[str, Tensor]:
        result: Mapping[str, Tensor] = self.model(batch.feed)
        return result

    def find_non_finite(self, batch: Batch) -> Span | None:
        return self.model.find_non_finite(batch.feed)

    def score_pairs(self, target: Target, view: GraphView, pairs: Indices) -> Array:
        """Return the logits of `pairs`. Only sources that support link targets implement this."""
        raise NotImplementedError

    def create_factorizer(self, target: Target, view: GraphView) -> Factorizer | None:
        """Return None unless this source can rank the links of `target` with a matrix product."""
        return None

    def run_probe(
        self, program: Program, target: Target, row_limit: int
    ) -> Iterator[tuple[Batch, Mapping[str, Tensor]]]:
        """Evaluate `program` with the model's weights, on the held-out splits first.

        The caller requires only `row_limit` rows.
        """
        probe_model = build_module(program)
        probe_model.load_state_dict(self.model.state_dict())
        probe_model.to(self.device).eval()
        inputs = [input_spec.name for input_spec in program.interface.inputs]
        for split in (TEST, VAL, TRAIN):
            for batch in self.iter_evaluation_batches(split):
                yield batch, probe_model({n: batch.feed[n] for n in inputs if n in batch.feed})

    def convert_to_tensor(self, array: Array, on_host: bool = False) -> Tensor:
        x = torch.as_tensor(array)
        return x if on_host else copy_to_device(x, self.device)

    def build_feed(self, arrays: Mapping[str, Array], on_host: bool = False) -> dict[str, Tensor]:
        inputs = {**self._empty_pair_inputs, **arrays}
        return {name: self.convert_to_tensor(array, on_host) for name, array in inputs.items()}

    def build_labels(self, step: Step, on_host: bool = False) -> tuple[BatchLabels, ...]:
        return tuple(
            self.convert_labels(self.supervision.select_labels(target, step), on_host)
            for target in self.targets
        )

    def convert_labels(self, labels: LabelArrays, on_host: bool = False) -> BatchLabels:
        rows, *reverse_rows = (self.convert_to_tensor(x, on_host) for x in labels.output_rows)
        baseline, weights = (
            None if x is None else self.convert_to_tensor(x, on_host)
            for x in (labels.baseline, labels.weights)
        )
        values = self.convert_to_tensor(labels.values, on_host)
        return BatchLabels(values, rows, next(iter(reverse_rows), None), baseline, weights)


def split_into_batches(items: Indices, max_size: int) -> list[Indices]:
    """Split `items` into the fewest batches of at most `max_size`.

    The sizes are nearly equal, which avoids a small final batch with a noisy gradient.
    """
    return np.array_split(items, -(-len(items) // max_size)) if len(items) else []
