"""Runs samples in ONNX Runtime, using the spec and weights embedded in an exported file."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from gnnspec.compiler.backends.onnx.model import emit_model
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.sampling.blocks import Blocks
from gnnspec.data.dataset import Array
from gnnspec.runtime import Predictor
from gnnspec.runtime.metadata import ModelFileError

if TYPE_CHECKING:  # `sample` imports numba, which link ranking does not need.
    from gnnspec.data.sampling.sample import Sample


@contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        try:
            yield Path(directory).resolve()
        except OSError as error:
            # A failed write has no `filename`; set it so that the error identifies the directory.
            error.filename = error.filename or directory
            raise


def load_embedded_program(path: Path, metadata: Mapping[str, Any]) -> Program:
    with _create_temporary_directory() as directory:
        files = {(directory / name).resolve(): text for name, text in metadata["sources"].items()}
        if not files or not all(directory in file.parents for file in files):
            raise ModelFileError(f"{path}: the model's metadata is corrupt")
        for file, text in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        return check_file(next(iter(files)), metadata["overrides"], metadata["sizes"], directory)


def _read_initializer(tensor: onnx.TensorProto, model_path: Path) -> Array:
    if not uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    info = ExternalDataInfo(tensor)
    path = model_path.with_name(info.location)
    return np.memmap(path, np.float32, "r", info.offset or 0, tuple(tensor.dims))


class OnnxRunner:
    def __init__(self, path: Path, threads: int | None = None) -> None:
        self._threads = threads
        model = onnx.load(path, "protobuf", load_external_data=False)
        self._weights = {
            tensor.name.removeprefix("#"): _read_initializer(tensor, path)
            for tensor in model.graph.initializer
            if tensor.name.startswith("#")
        }
        self._predictors = WeakKeyDictionary[Blocks, Predictor]()

    def specialize_blocks(self, blocks: Blocks) -> Blocks:
        return blocks

    def run_inference(self, sample: "Sample") -> dict[str, Array]:
        if (blocks := sample.blocks) not in self._predictors:
            self._predictors[blocks] = self.create_predictor(blocks.program)
        return self._predictors[blocks](sample.build_feed())

    def create_predictor(self, program: Program) -> Predictor:
        """Export and open `program`, which reads a subset of the file's weights."""
        model = emit_model(program, self._weights, "cpu", True, {"trained": True, "extra": {}})
        with _create_temporary_directory() as directory:
            (path := directory / "stage.onnx").write_bytes(model.content)
            return Predictor(path, threads=self._threads)
