"""Batches small graphs into few calls: concatenates their feeds and splits the outputs."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnspec.errors import InputError
from gnnspec.runtime import checks
from gnnspec.runtime.feeds import Arrays, Feed, require_mapping, validate_array
from gnnspec.runtime.interface import Input, Interface

ROWS_PER_CALL = 50_000
"""Node and edge count per call that amortizes overhead and bounds memory."""

Sizes = dict[str, NDArray[np.int64]]
"""The row count of each graph, keyed by set name."""


class _UnbatchableError(ValueError):
    pass


class Batcher:
    def __init__(self, interface: Interface, run: Callable[[Feed], Arrays]) -> None:
        self._inputs, self._outputs, self._run = interface.inputs, interface.outputs, run
        self._sets = {"global", *(input_spec.set for input_spec in interface.inputs)}
        # A single graph omits `batch`, so a set with no other input may pass its `count`.
        counts = [
            Input(f"{input_spec.set}.count", "count", input_spec.set, "int64")
            for input_spec in interface.inputs
            if input_spec.role == "batch"
        ]
        self._size_inputs = (*interface.inputs, *counts)

    def __call__(self, graphs: Sequence[Feed], first_index: int = 0) -> list[Arrays]:
        """Run `graphs` as one batch; on failure, bisect to isolate the invalid graph."""
        if len(graphs) < 2:
            return [self._run_single_graph(graph, first_index) for graph in graphs]
        # The rows of a derived set, such as `self_loops(e)`, are not sorted by graph.
        chunk_count = (
            2 if all(output.set in self._sets for output in self._outputs) else len(graphs)
        )
        try:
            sizes = self._count_rows(graphs)
            call_count = 1 + sum(int(rows.sum()) for rows in sizes.values()) // ROWS_PER_CALL
            if call_count == 1 and all(output.set in sizes for output in self._outputs):
                return self._split_outputs(self._run(self._concatenate_feeds(graphs, sizes)), sizes)
            chunk_count = min(len(graphs), max(chunk_count, call_count))
        except (ValueError, TypeError, LookupError, RuntimeError):
            pass
        bounds = [len(graphs) * i // chunk_count for i in range(chunk_count + 1)]
        return [out for a, b in pairwise(bounds) for out in self(graphs[a:b], first_index + a)]

    def _run_single_graph(self, graph: Feed, graph_index: int) -> Arrays:
        try:
            require_mapping(graph)
            arrays = {
                input_spec.name: validate_array(input_spec, value)
                for input_spec in self._size_inputs
                if (value := checks.get_feed_value(input_spec, graph)) is not None
            }
            counts = checks.count_rows(self._size_inputs, arrays)
            if counts.get("global", 1) == 1:
                arrays["global.count"] = np.array(1, np.int64)
                for name, row_count in counts.items():
                    arrays.setdefault(f"{name}.batch", np.zeros(row_count, np.int64))
            return self._run({**graph, **arrays})
        except InputError as error:
            raise InputError(f"graph {graph_index}: {error}") from None

    def _count_rows(self, graphs: Sequence[Feed]) -> Sizes:
        sizes = {"global": np.ones(len(graphs), np.int64)}
        for input_spec in self._size_inputs:
            name = input_spec.name
            if not any(name in graph for graph in graphs):
                continue
            if input_spec.role == "count":
                row_counts = np.array([graph[name] for graph in graphs])
            elif input_spec.role == "index":
                row_counts = np.array([len(graph[name][0]) for graph in graphs])
            else:
                row_counts = np.array([len(graph[name]) for graph in graphs])
            is_valid = (
                row_counts.dtype.kind == "i" and row_counts.ndim == 1 and row_counts.min() >= 0
            )
            if not is_valid or not np.array_equal(
                sizes.setdefault(input_spec.set, row_counts), row_counts
            ):
                raise _UnbatchableError
        return sizes

    def _concatenate_feeds(self, graphs: Sequence[Feed], sizes: Sizes) -> Arrays:
        feed: Arrays = {}
        for input_spec in self._inputs:
            name, row_counts = input_spec.name, sizes[input_spec.set]
            values = (checks.get_feed_value(input_spec, graph) for graph in graphs)
            arrays = [value for value in values if value is not None]
            if input_spec.role == "count":
                feed[name] = np.array(row_counts.sum())
            elif input_spec.role == "batch":
                if arrays and validate_array(input_spec, np.concatenate(arrays)).any():
                    raise _UnbatchableError
                feed[name] = np.repeat(np.arange(len(graphs)), row_counts)
            elif input_spec.role == "index":
                feed[name] = _concatenate_edge_indices(input_spec, arrays, sizes)
            elif arrays:
                feed[name] = np.concatenate(arrays)
        return feed

    def _split_outputs(self, outputs: Arrays, sizes: Sizes) -> list[Arrays]:
        results: list[Arrays] = [{} for _ in sizes["global"]]
        for output in self._outputs:
            name, batched_output = output.name, outputs[output.name]
            bounds = pairwise([0, *np.cumsum(sizes[output.set]).tolist()])
            for result, (start, stop) in zip(results, bounds, strict=True):
                result[name] = batched_output[start:stop]
        return results


def _concatenate_edge_indices(
    input_spec: Input, arrays: list[Any], sizes: Sizes
) -> NDArray[np.int64]:
    index, edge_counts = (
        validate_array(input_spec, np.concatenate(arrays, axis=1)),
        sizes[input_spec.set],
    )
    for row, endpoint in enumerate(input_spec.ends):
        node_counts = sizes[endpoint]
        # After adding offsets, an out-of-range index would refer to a node of another graph.
        if ((index[row] < 0) | (index[row] >= np.repeat(node_counts, edge_counts))).any():
            raise _UnbatchableError
        index[row] += np.repeat(np.cumsum(node_counts) - node_counts, edge_counts)
    return index
