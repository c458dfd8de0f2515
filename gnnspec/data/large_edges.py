"""External bucket sort for edge sets that may not fit in memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from gnnspec.data import disk
from gnnspec.data.dataset import Array, Categories, Column, Edges
from gnnspec.data.edges import canonicalize_edges
from gnnspec.data.ordering import hash_rows
from gnnspec.data.table import Table

_SAMPLES_PER_BUCKET = 256


def canonicalize_edge_chunks(
    table: Table, chunks: Iterable[Edges], classes: Mapping[str, Categories], undirected: bool
) -> Edges:
    """Like `canonicalize_edges`, with rows in `chunks` and full `class` columns in `classes`.

    Buckets are keyed by time and then by source, or by the smaller endpoint of an undirected edge.
    Both directions therefore share a bucket, and each node's edges stay sorted by time and source.
    """
    builders: dict[str, disk.ArrayBuilder] = {}
    for template in chunks:
        _append_arrays(builders, _flatten_edges(template))
    arrays = {name: builder.build_array() for name, builder in builders.items()}
    arrays |= {f".{name}": column.codes for name, column in classes.items()}

    def get_sort_keys(rows: slice) -> Array:
        nodes = arrays["src"][rows]
        nodes = np.minimum(nodes, arrays["dst"][rows]) if undirected else nodes
        # Complex numbers sort by their real part first.
        return (
            nodes + 0j if "time" not in arrays else _make_complex_keys(arrays["time"][rows], nodes)
        )

    offsets, by_bucket = _partition_into_buckets(arrays, get_sort_keys, table.count)
    builders, original_order, count = {}, disk.allocate_zeros((table.count,), np.int64), 0
    for start, stop in pairwise(offsets):
        bucket = {name: np.array(array[start:stop]) for name, array in by_bucket.items()}
        rows = bucket.pop("row")
        bucket_table = table.make_row_subset(len(rows), rows.__getitem__)
        sorted_edges = canonicalize_edges(
            bucket_table, _unflatten_edges(template, bucket, classes), undirected
        )
        original_order[rows] = sorted_edges.original_order + count
        reverse_arrays = (
            {}
            if sorted_edges.reverse_edge_index is None
            else {"reverse_edge_index": sorted_edges.reverse_edge_index + count}
        )
        _append_arrays(builders, _flatten_edges(sorted_edges) | reverse_arrays)
        count += sorted_edges.count
    return replace(
        _unflatten_edges(template, {n: p.build_array() for n, p in builders.items()}, classes),
        original_order=original_order,
    )


def _make_complex_keys(times: Array, nodes: Array) -> Array:
    keys = np.empty(len(times), np.complex128)
    keys.real, keys.imag = np.where(np.isnan(times), np.inf, times), nodes
    return keys


def _flatten_edges(edges: Edges) -> dict[str, Array]:
    """Flatten `edges` to named arrays. Attribute names are prefixed with a dot."""
    arrays = {
        f".{column_name}": column.codes if isinstance(column, Categories) else column
        for column_name, column in edges.columns.items()
    }
    optional_arrays = {"split": edges.split, "time": edges.time}
    arrays |= {name: array for name, array in optional_arrays.items() if array is not None}
    return arrays | dict(zip(("src", "dst"), edges.index.astype(np.int32), strict=True))


def _unflatten_edges(
    template: Edges, arrays: Mapping[str, Array], classes: Mapping[str, Categories]
) -> Edges:
    columns: dict[str, Column] = {n[1:]: array for n, array in arrays.items() if n.startswith(".")}
    columns |= {
        name: replace(categories, codes=arrays[f".{name}"]) for name, categories in classes.items()
    }
    index = disk.allocate_zeros((2, len(arrays["src"])), np.int64)
    index[0], index[1] = arrays["src"], arrays["dst"]
    optional: dict[str, Any] = {
        name: arrays.get(name) for name in ("split", "time", "reverse_edge_index")
    }
    return replace(
        template, count=index.shape[1], index=index, columns=columns, keys={}, **optional
    )


def _append_arrays(builders: dict[str, disk.ArrayBuilder], arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        builders.setdefault(name, disk.ArrayBuilder()).append_chunk(array)


def _partition_into_buckets(
    arrays: Mapping[str, Array], get_sort_keys: Callable[[slice], Array], count: int
) -> tuple[list[int], dict[str, Array]]:
    """Return the bucket offsets, and `arrays` plus the input `row` index in bucket order."""
    size = max(1, disk.CHUNK_ROWS // sum(prod(x.shape[1:]) for x in arrays.values()) * 2)
    chunks, sampled = list(disk.iterate_slices(count, size)), [get_sort_keys(slice(0))]
    for chunk in chunks if count else ():
        # Sample by endpoint hash, so the bucket boundaries are independent of file order.
        low, high = np.sort([arrays["src"][chunk], arrays["dst"][chunk]], axis=0)
        hashes = hash_rows([low * 2.0**21 + high], len(low)) >> np.uint64(32)
        sampled.append(
            get_sort_keys(chunk)[hashes % np.uint64(-(-size // _SAMPLES_PER_BUCKET)) == 0]
        )
    step = min(size, _SAMPLES_PER_BUCKET)
    splitters = np.unique(np.sort(np.concatenate(sampled))[step::step])
    buckets = disk.concatenate_chunks(
        splitters.searchsorted(get_sort_keys(chunk), "right").astype(np.int32) for chunk in chunks
    )
    sizes = [np.bincount(buckets[chunk], minlength=len(splitters) + 1) for chunk in chunks]
    offsets = np.append(0, np.sum(sizes, axis=0).cumsum())
    partitioned = {
        name: disk.allocate_zeros(array.shape, array.dtype) for name, array in arrays.items()
    }
    partitioned["row"], cursors = disk.allocate_zeros((count,), np.int64), offsets[:-1].copy()
    for chunk, chunk_counts in zip(chunks, sizes, strict=True):
        order = np.argsort(buckets[chunk].astype(np.min_scalar_type(len(splitters))), kind="stable")
        destinations = np.arange(len(order)) + (
            cursors - (chunk_counts.cumsum() - chunk_counts)
        ).repeat(chunk_counts)
        for name, array in arrays.items():
            partitioned[name][destinations] = array[chunk][order]
        partitioned["row"][destinations] = order + chunk.start
        cursors += chunk_counts
    return offsets.tolist(), partitioned
