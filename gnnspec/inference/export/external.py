"""Stores weights that exceed the ONNX size limit in an external data file.

The data file's name contains a content hash, so a model cannot load another model's weights, and
atomically renaming the model file replaces both.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from gnnspec.compiler.backends.onnx.description import WeightsFile
from gnnspec.core.filesystem import write_atomically
from gnnspec.runtime.metadata import (
    MAX_FILE_BYTES,
    ModelFile,
    ModelFileError,
    find_external_data_files,
)

INLINE_BYTES = MAX_FILE_BYTES - 2**27
"""Reserves 128 MiB for the graph and its metadata."""
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 1 << 16
"""Allows ONNX Runtime to memory-map each weight on every platform."""


class ExternalWeights:
    """A no-op if the weights total at most `INLINE_BYTES`."""

    def __init__(self, weights: Mapping[str, NDArray[np.float32]], model_path: Path) -> None:
        self._model_path = model_path
        self._weights = weights
        self._offsets: dict[str, int] = {}
        self.record: WeightsFile | None = None
        if sum(x.nbytes for x in weights.values()) <= INLINE_BYTES:
            return
        digest, size = hashlib.sha256(), 0
        for name, x in weights.items():
            if x.nbytes >= _MIN_EXTERNAL_BYTES:
                self._offsets[name] = -(-size // _ALIGNMENT) * _ALIGNMENT
                size = self._offsets[name] + x.nbytes
                digest.update(f"{name} {x.shape}".encode())
                digest.update(x.data)
        file = f"{model_path.name}.{digest.hexdigest()[:12]}.data"
        self.record = WeightsFile(file=file, size=size)

    def list_tensors(self) -> list[onnx.TensorProto]:
        """The initializers that refer to the external data file."""
        tensors = []
        for name, offset in self._offsets.items():
            assert self.record is not None
            x = self._weights[name]
            location = {"location": self.record.file, "offset": offset, "length": x.nbytes}
            tensor = onnx.TensorProto(
                name=f"#{name}", data_type=onnx.TensorProto.FLOAT, dims=x.shape
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in location.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
        return tensors

    @contextmanager
    def write_data_file(self) -> Iterator[None]:
        """Write the data file on entry; on exit, delete the unreferenced data file."""
        old_path = self._find_current_data_file()
        new_path = self._model_path.with_name(self.record.file) if self.record else None
        try:
            if new_path:
                with (
                    write_atomically(new_path) as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    for name, offset in self._offsets.items():
                        file.seek(offset)
                        file.write(self._weights[name].data)
            yield
        except BaseException:
            if new_path and new_path != old_path:
                new_path.unlink(missing_ok=True)
            raise
        if old_path and old_path != new_path:
            old_path.unlink(missing_ok=True)

    def _find_current_data_file(self) -> Path | None:
        """Return the existing model's data file, unless it is named after another model."""
        if data_files := find_external_data_files(self._model_path):
            with suppress(ModelFileError):
                return (
                    weights
                    if (weights := ModelFile(self._model_path).weights) in data_files
                    else None
                )
        return None
