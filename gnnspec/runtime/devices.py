"""Passes arrays to ONNX Runtime by address, so that they stay on the session's device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from gnnspec.errors import InputError


class Device(NamedTuple):
    kind: str
    id: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.id}"


HOST = Device("cpu")
_DLPACK_KINDS = {1: "cpu", 2: "cuda"}
_ARRAY_INTERFACE_KIND = "cuda"


@dataclass(frozen=True)
class DeviceArray:
    """A C-contiguous array in device memory."""

    owner: Any
    """Keeps the memory alive. Only an `OrtValue` can be copied to the host."""
    device: Device
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def from_ort_value(cls, value: Any, device: Device) -> "DeviceArray":
        name = value.data_type().removeprefix("tensor(").rstrip(")")
        dtype = np.dtype("float32" if name == "float" else name)
        return cls(value, device, value.data_ptr(), dtype, tuple(value.shape()))

    def reshape(self, shape: tuple[int, ...]) -> "DeviceArray":
        return replace(self, shape=shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, dtype or self.dtype)
        if not isinstance(self.owner, OrtValue):
            raise TypeError("validation or casting on the host requires `__dlpack__`")
        return np.array(self.owner.numpy(), dtype).reshape(self.shape)


def import_array(name: str, value: Any, device: Device) -> Any:
    """Wrap `value` as a `DeviceArray` on `device`, unless NumPy can read it on the host."""
    if isinstance(value, OrtValue):
        kind = value.device_name().lower()
        array = DeviceArray.from_ort_value(value, Device(kind, device.id * (kind != "cpu")))
    elif hasattr(value, "__dlpack_device__") and hasattr(OrtValue, "from_dlpack"):
        code, device_id = value.__dlpack_device__()
        if code not in _DLPACK_KINDS or (code == 1 and hasattr(value, "__array__")):
            return value
        try:
            array = DeviceArray.from_ort_value(
                OrtValue.from_dlpack(value), Device(_DLPACK_KINDS[code], device_id)
            )
        except Exception as error:  # ONNX Runtime has no common exception base class.
            raise InputError(f"`{name}` cannot be read through DLPack: {error}") from None
    elif hasattr(value, "__cuda_array_interface__"):
        array = _read_array_interface(name, value, device.id)
    else:
        return value
    if array.device not in (device, HOST):
        raise InputError(f"`{name}` is on {array.device}, but the model runs on {device}")
    return array


def _read_array_interface(name: str, value: Any, device_id: int) -> DeviceArray:
    description = value.__cuda_array_interface__
    dtype, shape = np.dtype(description["typestr"]), tuple(description["shape"])
    for axis, stride in enumerate(description.get("strides") or ()):
        if shape[axis] > 1 and stride != dtype.itemsize * math.prod(shape[axis + 1 :]):
            raise InputError(
                f"`{name}` is a device array, so it must be C-contiguous"
                f", got strides {description['strides']} for shape {shape}"
            )
    device = Device(_ARRAY_INTERFACE_KIND, device_id)
    return DeviceArray(value, device, description["data"][0], dtype, shape)


def copy_to_device(array: NDArray[Any], device: Device) -> DeviceArray:
    return DeviceArray.from_ort_value(OrtValue.ortvalue_from_numpy(array, *device), device)


def run_with_io_binding(
    session: Any, output_names: Sequence[str], feed: Mapping[str, Any], output_device: Device
) -> list[Any]:
    """Run `session` and return `OrtValue`s. Each call has its own binding, for thread safety."""
    binding = session.io_binding()
    # The binding holds only addresses, so this dict keeps contiguous copies alive.
    inputs = {
        name: value
        if isinstance(value, DeviceArray) and 0 not in value.shape
        else np.asarray(value, order="C")
        for name, value in feed.items()
    }
    for name, value in inputs.items():
        if isinstance(value, DeviceArray):
            binding.bind_input(name, *value.device, value.dtype.type, value.shape, value.address)
        else:
            # In old runtimes, `bind_cpu_input` rejects an input that has a default value.
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(value))
    for name in output_names:
        binding.bind_output(name, *output_device)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return list(binding.get_outputs())
