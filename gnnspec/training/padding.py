"""Pads batches of graphs to a few fixed shapes, so that a CUDA graph can be replayed on them.

Padding rows form dummy graphs. Dummy graphs share no edge with a real graph and have no labels, so
they change no real output and receive no gradient. Padding rows are copies of real rows, since
zeros can be outside a model's domain, and a NaN would reach the weight gradients even with a factor
of 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.schema import GLOBAL
from gnnspec.data import Dataset
from gnnspec.data.dataset import Array, Indices
from gnnspec.runtime.checks import count_rows
from gnnspec.training.tasks import Batch, BatchLabels

_DECLARED_SET_OPS = ("nodes", "edges", "global")
# `require` would test the padding rows. The other ops read tensor values on the host.
_UNPADDABLE_OPS = ("require", "converge", "lstm", "rank")


@dataclass(frozen=True)
class PaddedBatch:
    """A batch as a flat collection of arrays, whose shapes depend only on `counts`."""

    arrays: Mapping[tuple[str, str | int], Array]
    """Keyed by `("input", name)`, `("mask", set)`, or a `BatchLabels` field and a target index."""
    counts: Mapping[str, int]
    """The padded value of each count input."""

    @property
    def signature(self) -> object:
        return *self.counts.values(), *(array.shape for array in self.arrays.values())

    def unflatten_tensors(
        self, tensors: Mapping[tuple[str, str | int], Tensor]
    ) -> tuple[Batch, dict[str, Tensor]]:
        """Return the batch and its row masks, given a tensor for each key of `arrays`."""
        feed, masks = (
            {str(name): x for (kind, name), x in tensors.items() if kind == expected}
            for expected in ("input", "mask")
        )
        feed |= {name: torch.tensor(count) for name, count in self.counts.items()}
        target_labels = tuple(
            BatchLabels(labels, tensors["rows", target], tensors.get(("reverse_rows", target)))
            for (kind, target), labels in tensors.items()
            if kind == "labels"
        )
        return Batch(feed, target_labels), masks


class BatchPadder:
    def __init__(self, program: Program, dataset: Dataset) -> None:
        self._inputs, self._targets = program.interface.inputs, program.targets
        nodes = sort_topologically(program.roots)
        # A `minimize` term would average over the padding rows.
        self._is_paddable = not program.settings.loss_terms and all(
            _is_paddable(node, dataset) for node in nodes
        )
        self._normalized_sets = sorted(
            {format_set(node.domain) for node in nodes if node.op == "batch_norm" and node.domain}
        )

    def pad_batch(self, batch: Batch) -> PaddedBatch | None:
        """Pad a batch that is on the host. Return None if padding could change its result."""
        if not self._is_paddable or any(x.weights is not None for x in batch.target_labels):
            return None
        feed = {name: x.numpy() for name, x in batch.feed.items()}
        counts = count_rows(self._inputs, feed)
        # Batch norm treats a single row specially, and an empty set has no row to copy.
        if 0 in counts.values() or any(counts.get(name, 0) < 2 for name in self._normalized_sets):
            return None
        sizes = {name: choose_bucket_size(count) for name, count in counts.items()}
        source_rows = {name: np.arange(sizes[name]) % count for name, count in counts.items()}

        def get_padding_indices(index: Indices, target_set: str) -> Indices:
            return counts[target_set] + index % (sizes[target_set] - counts[target_set])

        arrays: dict[tuple[str, str | int], Array] = {}
        for input_spec in self._inputs:
            if input_spec.role == "count" or input_spec.name not in feed:
                continue
            axis = int(input_spec.role == "index")
            array = feed[input_spec.name].take(source_rows[input_spec.set], axis)
            arrays["input", input_spec.name] = array
            if input_spec.role == "batch":
                padding = array[counts[input_spec.set] :]
                padding[:] = get_padding_indices(padding, GLOBAL)
            elif input_spec.role == "index":
                source, target = array[:, counts[input_spec.set] :]
                source[:] = get_padding_indices(source, input_spec.ends[0])
                # A self-loop would change the row count of `self_loops`.
                target += get_padding_indices(target, input_spec.ends[1]) == source
                target[:] = get_padding_indices(target, input_spec.ends[1])
        for name in self._normalized_sets:
            arrays["mask", name] = np.arange(sizes[name]) < counts[name]
        for index, batch_labels in enumerate(batch.target_labels):
            # A target with no labels has no loss term, so it is not padded.
            size = sizes[self._targets[index].set] if len(batch_labels.labels) else 0
            missing_label = np.nan if batch_labels.labels.is_floating_point() else -1
            for field, fill in (("labels", missing_label), ("rows", 0), ("reverse_rows", 0)):
                if (x := getattr(batch_labels, field)) is not None:
                    array = arrays[field, index] = np.full(
                        (size, *x.shape[1:]), fill, x.numpy().dtype
                    )
                    array[: len(x)] = x.numpy()
        return PaddedBatch(
            arrays, {i.name: sizes[i.set] for i in self._inputs if i.role == "count"}
        )


def choose_bucket_size(row_count: int) -> int:
    """Round up to `2**k` or `1.5 * 2**k`, with at least 12.5% padding.

    The minimum keeps the degrees in the dummy graphs within a small factor of the real degrees.
    """
    minimum = row_count + max(2, row_count // 8)
    power = 1 << (minimum - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= minimum else power


def _is_paddable(node: Node, dataset: Dataset) -> bool:
    if node.op == "self_loops":
        edges = node.args[0].args[0] if node.args[0].op == "reverse" else node.args[0]
        # The row count is a function of the input shapes only if no node has a loop.
        table = dataset.edges.get(format_set(edges))
        return table is not None and not (table.index[0] == table.index[1]).any()
    if node.type.dtype == "set":
        return node.op in (*_DECLARED_SET_OPS, "reverse")
    if node.type.dtype == "index":
        return node.op in ("src", "dst", "batch", "chain")
    if node.op == "batch_norm":
        return node.domain is None or node.domain.op in _DECLARED_SET_OPS
    return node.op not in _UNPADDABLE_OPS
