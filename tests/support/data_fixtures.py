from dataclasses import dataclass

import numpy as np
import pytest

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.program import Program
from gnnspec.data import (
    Dataset,
    Encoding,
    Tensors,
    build_prediction_tables,
    fit_encoding,
    read_dataset,
)


@dataclass
class LoadedData:
    program: Program
    dataset: Dataset
    encoding: Encoding

    @property
    def tensors(self):
        return Tensors(self.dataset, self.program.interface, self.encoding)

    @property
    def feed(self):
        return {name: value.tolist() for name, value in self.tensors.build_feed().items()}

    def build_tables(self, **outputs):
        outputs = {name: np.asarray(value, np.float32) for name, value in outputs.items()}
        program = self.program
        return build_prediction_tables(
            self.dataset, self.encoding, program.targets, outputs, program.interface
        )


@pytest.fixture
def data_directory_factory(tmp_path):
    """Return a function that writes files, passed as `nodes_csv="..."`, to a new directory."""

    def write_files(**files):
        path = tmp_path / f"data{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            (path / ".".join(name.rsplit("_", 1))).write_bytes(data)
        return path

    return write_files


@pytest.fixture
def data_loader(tmp_path):
    """Return a function that loads data for a spec, given the bodies of its three blocks."""

    def load_data(data, graph, model, train="", training=None, **options):
        spec = tmp_path / "model.gnn"
        block = f"train {{ {train} }}" if train else ""
        spec.write_text(f"graph {{ {graph} }}\nmodel M {{ {model} }}\n{block}", encoding="utf-8")
        program = check_file(spec)
        spec_arguments = (program.schema, program.interface, program.targets)
        dataset = read_dataset(data, *spec_arguments, **options)
        return LoadedData(program, dataset, fit_encoding(dataset, *spec_arguments, training))

    return load_data
