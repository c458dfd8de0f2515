"""Validates a feed against a model's interface, for the PyTorch module and `Predictor`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnspec.errors import InputError, suggest_similar_name
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input

Indices = NDArray[np.int64]
TIME_STEPS_KEY = "time steps"
"""The key in `counts` for the length of the time axis."""

_SMALL_ARRAY_SIZE = 2048
_ACCEPTED_KINDS = {"float32": "fiub", "int64": "iub", "bool": "b"}


def collect_inputs[T](
    inputs: Sequence[Input],
    feed: Mapping[str, Any],
    convert: Callable[[Input, Any], T],
    create_state: Callable[[Input, int], T],
    is_preparing: bool,
) -> tuple[dict[str, T], dict[str, int]]:
    """Return the converted values of `feed` and each set's row count.

    An omitted state is created from its row count. If `is_preparing`, attributes may be omitted.
    """
    values = {
        input_spec.name: convert(input_spec, value)
        for input_spec in inputs
        if (value := get_feed_value(input_spec, feed)) is not None
    }
    counts = count_rows(inputs, values)
    counts.pop(TIME_STEPS_KEY, None)
    for input_spec in inputs:
        if input_spec.name in values:
            continue
        if not is_optional(input_spec, counts, is_preparing):
            raise make_missing_input_error(input_spec, feed)
        if input_spec.role == "state":
            values[input_spec.name] = create_state(input_spec, counts[input_spec.set])
    return values, counts


def get_feed_value(input_spec: Input, feed: Mapping[str, Any]) -> Any:
    """Return the input's value. A residual is derived, unless `feed` has it and a float32 base."""
    value = feed.get(input_spec.name)
    if not input_spec.name.endswith(RESIDUAL_SUFFIX):
        return value
    base = feed.get(input_spec.name.removesuffix(RESIDUAL_SUFFIX))
    if base is None or (value is not None and str(getattr(base, "dtype", "")).endswith("float32")):
        return value
    return compute_rounding_residual(base)


def compute_rounding_residual(values: Any) -> Any:
    """Return the rounding error of casting `values` to float32, on the device of `values`."""
    if hasattr(values, "double"):
        return (values.double() - values.float().double()).float().nan_to_num().detach()
    float64_values = np.asarray(values, np.float64)
    return np.nan_to_num(float64_values - float64_values.astype(np.float32)).astype(np.float32)


def convert_to_array(input_spec: Input, value: Any) -> NDArray[Any]:
    """Convert `value` to an array whose dtype can be cast to that of the input."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"`{input_spec.name}` has rows of different lengths") from None
    except (TypeError, RuntimeError) as error:
        raise InputError(f"`{input_spec.name}` cannot be read as an array: {error}") from None
    check_dtype_kind(input_spec, array.dtype.kind, array.dtype, array.size == 0)
    return array


def check_values(input_spec: Input, array: NDArray[Any]) -> None:
    """Check that classes are in range and floats are finite. `array` has the input's dtype."""
    if input_spec.classes:
        check_range(input_spec.name, array, input_spec.classes, "classes")
    # The sum of squares needs one pass and no temporary, and is finite only if every element is.
    elif input_spec.dtype == "float32" and not math.isfinite(np.vdot(array, array)):
        invalid_mask = np.isinf(array) if input_spec.gaps else ~np.isfinite(array)
        if invalid_mask.any():
            position = np.unravel_index(np.argmax(invalid_mask), array.shape)
            raise InputError(
                f"`{input_spec.name}`{list(map(int, position))} is {array[position]},"
                " but must be a finite float32"
            )


def make_missing_input_error(input_spec: Input, feed_keys: Iterable[object]) -> InputError:
    hint = suggest_similar_name(input_spec.name, (key for key in feed_keys if isinstance(key, str)))
    suggestion = f"; the feed has {hint.removeprefix('did you mean ').rstrip('?')}" if hint else ""
    description = describe_input(input_spec)
    return InputError(f"the input `{input_spec.name}` is missing: {description}{suggestion}")


def is_optional(input_spec: Input, counts: Mapping[str, int], is_preparing: bool) -> bool:
    """Whether the input may be omitted, given the `counts` inferred from the other inputs."""
    optional_kinds = ("state", "count", "attribute") if is_preparing else ("state", "count")
    return input_spec.role in optional_kinds and input_spec.set in counts


def describe_input(input_spec: Input) -> str:
    """Format the input's dtype, shape and meaning."""
    rows = "graphs" if input_spec.set == "global" else input_spec.set
    match input_spec.role:
        case "count":
            return f"int64 scalar, the number of {rows if rows == 'graphs' else f'`{rows}` nodes'}"
        case "batch":
            return f"int64 [{rows}], each node's graph, counted from 0"
        case "index":
            direction_note = ", each edge in both directions" if input_spec.undirected else ""
            source, target = input_spec.ends
            return f"int64 [2, {rows}], rows of `{source}` then of `{target}`{direction_note}"
    axes = ", ".join(map(str, (rows, *["time"] * input_spec.timed, *input_spec.shape)))
    value_description = (
        f", a class from 0 to {input_spec.classes - 1}" if input_spec.classes else ""
    )
    value_description += ", state: zeros at first" if input_spec.role == "state" else ""
    value_description += ", NaN where missing" if input_spec.gaps else ""
    return f"{input_spec.dtype} [{axes}]{value_description}"


def check_dtype_kind(input_spec: Input, dtype_kind: str, dtype: object, is_empty: bool) -> None:
    """`dtype_kind` is the NumPy kind code of the actual `dtype`."""
    if dtype_kind not in _ACCEPTED_KINDS[input_spec.dtype] and not is_empty:
        expected = describe_input(input_spec)
        raise InputError(f"`{input_spec.name}` has type {dtype}, but must be {expected}")


def normalize_shape(input_spec: Input, x: Any) -> Any:
    """Validate the shape of `x` and reshape it to match; `[N]` is equivalent to `[N, 1]`."""
    shape = tuple(x.shape)
    if input_spec.role == "count":
        if shape in ((), (1,)):
            return x.reshape(())
    elif input_spec.role == "index":
        if len(shape) == 2 and shape[0] == 2:
            return x
    else:
        leading_axis_count = 1 + input_spec.timed
        if len(shape) >= leading_axis_count and shape[leading_axis_count:] == input_spec.shape:
            return x
        if len(shape) >= leading_axis_count and {shape[leading_axis_count:], input_spec.shape} == {
            (),
            (1,),
        }:
            return x.reshape(shape[:leading_axis_count] + input_spec.shape)
    expected = describe_input(input_spec)
    raise InputError(f"`{input_spec.name}` has shape {list(shape)}, but must be {expected}")


def count_rows(inputs: Sequence[Input], feed: Mapping[str, Any]) -> dict[str, int]:
    """Return the row count of each set, which must be equal across that set's inputs."""
    counts: dict[str, int] = {}
    for input_spec in inputs:
        if (x := feed.get(input_spec.name)) is None:
            continue
        row_count = int(x) if input_spec.role == "count" else x.shape[input_spec.role == "index"]
        if row_count < 0 or (input_spec.timed and x.shape[1] == 0):
            error_detail = f"is {row_count}" if row_count < 0 else "has no time steps"
            expected = describe_input(input_spec)
            raise InputError(f"`{input_spec.name}` {error_detail}, but must be {expected}")
        if counts.setdefault(input_spec.set, row_count) != row_count:
            first = next(
                i for i in inputs if i.set == input_spec.set and feed.get(i.name) is not None
            )
            raise _make_size_mismatch_error(
                input_spec, f"{row_count} rows of `{input_spec.set}`", first, counts[input_spec.set]
            )
        if input_spec.timed and counts.setdefault(TIME_STEPS_KEY, x.shape[1]) != x.shape[1]:
            first = next(i for i in inputs if i.timed and feed.get(i.name) is not None)
            raise _make_size_mismatch_error(
                input_spec, f"{x.shape[1]} {TIME_STEPS_KEY}", first, counts[TIME_STEPS_KEY]
            )
    return counts


def _make_size_mismatch_error(
    input_spec: Input, actual: str, first_spec: Input, size: int
) -> InputError:
    return InputError(f"`{input_spec.name}` has {actual}, but `{first_spec.name}` has {size}")


def _is_in_range(values: Indices, limit: int) -> bool:
    # Viewed as unsigned, negative values exceed `limit`. argmax is faster than max on small arrays.
    unsigned_values = values.view(np.uint64)
    if values.size > _SMALL_ARRAY_SIZE:
        return int(unsigned_values.max()) < limit
    return not values.size or unsigned_values.item(unsigned_values.argmax()) < limit


def check_range(name: str, values: Indices, limit: int, unit: str, row: str = "") -> None:
    if not _is_in_range(values, limit):
        position = int(np.argmax(values.view(np.uint64) >= limit))
        raise InputError(
            f"`{name}`[{row}{position}] is {values[position]}, but there are {limit} {unit},"
            " numbered from 0"
        )


def check_structure(
    inputs: Sequence[Input], feed: Mapping[str, Indices], counts: Mapping[str, int]
) -> None:
    for input_spec in inputs:
        if input_spec.role == "batch":
            check_range(input_spec.name, feed[input_spec.name], counts["global"], "graphs")
    for input_spec in inputs:
        if input_spec.role != "index":
            continue
        index, (source, target) = feed[input_spec.name], input_spec.ends
        if source != target or not _is_in_range(index, counts[source]):
            for row, node_set in enumerate(input_spec.ends):
                check_range(
                    input_spec.name, index[row], counts[node_set], f"`{node_set}` nodes", f"{row}, "
                )
        if input_spec.undirected:
            _check_symmetric_edges(input_spec, index, counts[source])
        if counts.get("global", 1) > 1:
            graphs = [feed.get(f"{node_set}.batch") for node_set in input_spec.ends]
            if graphs[0] is not None and graphs[1] is not None:
                _reject_cross_graph_edges(
                    input_spec, graphs[0].take(index[0]), graphs[1].take(index[1])
                )


def _check_symmetric_edges(input_spec: Input, index: Indices, node_count: int) -> None:
    # Hash comparison avoids a sort; an asymmetric index passes with probability about 2**-58.
    hashes = (
        _get_cached_node_hashes()
        if node_count <= _SMALL_ARRAY_SIZE
        else _compute_node_hashes(node_count)
    ).take(index, axis=0)
    start, end = hashes[0], hashes[1]
    if start[:, 0].dot(end[:, 1]) == start[:, 1].dot(end[:, 0]):
        return
    src, dst = index
    forward, backward = np.sort(src * node_count + dst), np.sort(dst * node_count + src)
    mismatch_index = int(np.argmax(forward != backward))
    if forward[mismatch_index] < backward[mismatch_index]:
        start, end = divmod(int(forward[mismatch_index]), node_count)
    else:
        end, start = divmod(int(backward[mismatch_index]), node_count)
    position = int(np.argmax((src == start) & (dst == end)))
    raise InputError(
        f"`{input_spec.set}` is undirected, so `{input_spec.name}` must list"
        f" each edge in both directions, but {start} -> {end} (column {position})"
        f" has no reverse edge {end} -> {start}"
    )


@cache
def _get_cached_node_hashes() -> NDArray[np.uint64]:
    return _compute_node_hashes(_SMALL_ARRAY_SIZE)


def _compute_node_hashes(node_count: int) -> NDArray[np.uint64]:
    """Return two 64-bit hashes per node."""
    x = np.arange(2 * node_count, dtype=np.uint64).reshape(node_count, 2)
    for _ in range(3):
        x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(31)
    return x


def _reject_cross_graph_edges(
    input_spec: Input, source_graphs: Indices, target_graphs: Indices
) -> None:
    if (crossing_mask := source_graphs != target_graphs).any():
        position = int(np.argmax(crossing_mask))
        raise InputError(
            f"column {position} of `{input_spec.name}` connects graph {source_graphs[position]}"
            f" to graph {target_graphs[position]}; node indices are global across the batch"
        )
