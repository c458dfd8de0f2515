"""Generates random feeds for any interface that cover the edge cases of an exported graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.sets import list_ancestors
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input, Interface

Feed = dict[str, NDArray[Any]]


class FeedShape(NamedTuple):
    description: str
    node_count: int
    edge_count: int
    graph_count: int
    step_count: int


FEED_SHAPES = (
    FeedShape("a small batch with isolated nodes and an empty graph", 11, 14, 3, 3),
    FeedShape("one node and no edges", 1, 0, 1, 1),
    FeedShape("many nodes and no edges", 400, 0, 2, 2),
    FeedShape("a large graph with a hub", 300, 2200, 2, 4),
)


def generate_feed(
    interface: Interface, feed_shape: FeedShape, seed: int = 0, positive: bool = False
) -> Feed:
    """Generate a feed with self-loops, duplicate edges and a hub, and no cross-graph edges.

    If `positive`, floats are in [0.1, 1], as edge weights and logarithms require.
    """
    rng = np.random.default_rng(seed)
    counts = {"global": feed_shape.graph_count}
    for input_spec in interface.inputs:
        for position, node_set in enumerate(input_spec.ends):
            counts.setdefault(
                node_set,
                feed_shape.node_count + (len(counts) + position) % 3 * (feed_shape.node_count > 1),
            )
    nonempty_count = (
        max(1, feed_shape.graph_count - 1) if feed_shape.graph_count > 2 else feed_shape.graph_count
    )

    def assign_graph_ids(node_set: str) -> NDArray[np.int64]:
        count = counts.setdefault(node_set, feed_shape.node_count)
        return np.arange(count) * nonempty_count // max(count, 1)

    feed: Feed = {}
    for input_spec in (input_spec for input_spec in interface.inputs if input_spec.role == "index"):
        source, target = map(assign_graph_ids, input_spec.ends)
        feed[input_spec.name] = _generate_edges(
            input_spec, source, target, feed_shape.edge_count, rng
        )
        counts[input_spec.set] = feed[input_spec.name].shape[1]
    for input_spec in interface.inputs:
        row_count = counts.setdefault(input_spec.set, feed_shape.node_count)
        if input_spec.role == "count":
            feed[input_spec.name] = np.array(row_count)
        elif input_spec.role == "batch":
            feed[input_spec.name] = assign_graph_ids(input_spec.set)
        elif input_spec.name.endswith(RESIDUAL_SUFFIX):
            feed[input_spec.name] = 1e-3 * rng.random((row_count, 1), dtype=np.float32)
        elif input_spec.role != "index":
            shape = (row_count, *[feed_shape.step_count] * input_spec.timed, *input_spec.shape)
            feed[input_spec.name] = _generate_values(input_spec, shape, rng, positive)
    return feed


def rescale_positions(feed: Feed, search_nodes: Sequence[Node]) -> None:
    """Scales the inputs of each `radius` to a few neighbours per node. Unscaled, a random cell
    would have millions of images within the cutoff."""
    original = dict(feed)
    for search in sorted(
        (x for x in search_nodes if x.op == "radius"), key=lambda x: x.attrs.cutoff
    ):
        size = search.args[0].shape[0]
        row_counts = [len(x) for x in original.values() if x.ndim > 1]
        length = 0.6 * search.attrs.cutoff * max(row_counts) ** (1 / min(size, 3))
        for name in _list_float_inputs(search.args[0], search.args[0].domain, size):
            feed[name] = original[name] * np.float32(length / 2)
        for cell in search.args[2:]:
            for name in _list_float_inputs(cell, cell.domain, None):
                values = original[name]
                base = np.eye(size).reshape(-1) if values[0].size == size**2 else np.ones(1)
                cells = length * (base + 0.2 * values.reshape(len(values), -1))
                feed[name] = cells.reshape(values.shape).astype(np.float32)


def _list_float_inputs(x: Node, domain: Node | None, width: int | None) -> list[str]:
    inputs = (node for node in sort_topologically([x]) if node.op == "input")
    return [
        node.attrs.name
        for node in inputs
        if node.type.dtype == "float"
        and node.domain in list_ancestors(domain or x)
        and width in (None, node.shape[-1])
    ]


def _generate_edges(
    input_spec: Input,
    source_graph: NDArray[np.int64],
    target_graph: NDArray[np.int64],
    count: int,
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    # The last node of each set stays isolated, and squaring skews `dst` toward low indices.
    dst = (rng.random(count) ** 2 * (len(target_graph) - 1)).astype(np.int64)
    first, last = (
        np.searchsorted(source_graph[:-1], target_graph[dst], side) for side in ("left", "right")
    )
    src = first + (rng.random(count) * (last - first)).astype(np.int64)
    index = np.stack([src, dst])[:, last > first]
    if input_spec.undirected:
        index = np.concatenate([index, index[::-1, index[0] != index[1]]], axis=1)
    return np.ascontiguousarray(index)


def _generate_values(
    input_spec: Input, shape: tuple[int, ...], rng: np.random.Generator, positive: bool
) -> NDArray[Any]:
    if input_spec.dtype == "float32":
        values = rng.random(shape, dtype=np.float32)
        return 0.1 + 0.9 * values if positive else 2 * values - 1
    if input_spec.dtype == "bool":
        return rng.random(shape) < 0.5
    return rng.integers(0 if input_spec.classes else 1, input_spec.classes or 6, shape)
