"""Converts a caller's feed to validated arrays for an ONNX Runtime session."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnspec.errors import InputError
from gnnspec.runtime import checks
from gnnspec.runtime.devices import DeviceArray
from gnnspec.runtime.interface import Input

Arrays = dict[str, NDArray[Any]]
Feed = Mapping[str, Any]

_DTYPES = {name: np.dtype(name) for name in ("float32", "int64", "bool")}


def require_mapping(feed: object) -> None:
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise InputError(f"a feed must be a dict of arrays by name, not a {type(feed).__name__}")


def validate_array(input_spec: Input, value: Any) -> NDArray[Any]:
    if type(value) is not np.ndarray or value.dtype is not _DTYPES[input_spec.dtype]:
        value = _convert_array(input_spec, value)
    array: NDArray[Any] = checks.normalize_shape(input_spec, value)
    checks.check_values(input_spec, array)
    return array


def _convert_array(input_spec: Input, value: Any) -> NDArray[Any]:
    array = checks.convert_to_array(input_spec, value)
    if array.dtype.kind != "f":
        return array.astype(input_spec.dtype, order="C", copy=False)
    with np.errstate(over="ignore"):
        return array.astype(input_spec.dtype, order="C", copy=False)


def validate_feed(
    inputs: tuple[Input, ...], feed: Feed, checked_arrays: Arrays, is_preparing: bool
) -> tuple[Arrays, dict[str, int]]:
    """Return all input arrays and each set's row count. `checked_arrays` skip validation."""

    def convert_input(input_spec: Input, value: Any) -> Any:
        if value is checked_arrays.get(input_spec.name):
            return value
        # Features stay on the device. Indices and classes are range-checked on the host.
        is_feature = (
            type(value) is DeviceArray and value.dtype.name == input_spec.dtype == "float32"
        )
        if is_feature and not is_preparing:
            return checks.normalize_shape(input_spec, value)
        return validate_array(input_spec, value)

    arrays, counts = checks.collect_inputs(inputs, feed, convert_input, _create_state, is_preparing)
    for input_spec in inputs:
        if input_spec.role == "count" and input_spec.name not in arrays:
            arrays[input_spec.name] = np.array(counts[input_spec.set], np.int64)
    return arrays, counts


def _create_state(input_spec: Input, row_count: int) -> NDArray[Any]:
    return np.zeros((row_count, *input_spec.shape), np.float32)
