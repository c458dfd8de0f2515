"""Exported ONNX files: metadata, corruption detection and external weights."""

import json
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from pydantic import ValidationError

import gnnspec
from gnnspec.compiler.backends.onnx.description import Description
from gnnspec.errors import ExportError
from gnnspec.inference.export import external, writer
from gnnspec.runtime import Predictor
from gnnspec.runtime.metadata import ModelFileError
from tests.inference.export.models import (
    MOLECULES,
    add_batch_inputs,
    assert_outputs_close,
    create_molecule,
    export_spec,
    run_reference,
)
from tests.support.backends import compile_text

WIDE = MOLECULES.replace("8", "64")


@pytest.fixture(scope="module")
def valid_model_path(tmp_path_factory):
    return export_spec(tmp_path_factory.mktemp("good"), MOLECULES)[1]


def get_metadata_entry(model):
    return next(entry for entry in model.metadata_props if entry.key == "gnnspec")


def test_file_contains_valid_metadata(valid_model_path):
    model = onnx.load(valid_model_path)
    onnx.checker.check_model(model)
    stored = json.loads(get_metadata_entry(model).value)
    assert stored == Predictor(valid_model_path).metadata
    assert (stored["format"], stored["name"], stored["trained"]) == (3, "Molecules", False)
    assert stored["sources"] == {"model.gnn": MOLECULES}
    doc_strings = {x.name: x.doc_string for x in (*model.graph.input, *model.graph.output)}
    assert doc_strings == stored["meanings"]
    assert doc_strings["atom.element"] == "int64 [atom], a class from 0 to 4"
    assert doc_strings["energy"] == "float32 [graphs, 3]"
    Description.model_validate(stored)
    with pytest.raises(ValidationError):
        Description.model_validate(stored | {"surprise": 1})


def test_extra_metadata_must_be_json(tmp_path):
    with pytest.raises(ExportError, match=r"`extra\.when` is not JSON-serializable"):
        gnnspec.export(compile_text(tmp_path, MOLECULES), tmp_path / "m.onnx", extra={"when": {1}})
    assert not list(tmp_path.glob("*onnx*"))


def test_rejects_file_truncated_at_any_offset(valid_model_path, tmp_path):
    content, path = valid_model_path.read_bytes(), tmp_path / "cut.onnx"
    bare = onnx.load(valid_model_path)
    del bare.metadata_props[:]
    for length in (2, 5, 40, *range(100, len(content) - 30, 997), bare.ByteSize()):
        path.write_bytes(content[:length])
        with pytest.raises(ModelFileError, match=r"cut\.onnx: this ONNX file is truncated"):
            Predictor(path)


def build_third_party_model():
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
    return onnx.helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_third_party_model(), "was not written by gnnspec"),
        (b"", "is empty"),
        (b"id,src,dst\n1,2,3\n", "is not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not an ONNX file"),
        (b"PK\x03\x04" + bytes(200), "is not an ONNX file"),
    ],
    ids=["onnx", "empty", "csv", "pointer", "zip"],
)
def test_rejects_file_not_exported_by_gnnspec(tmp_path, content, message):
    (tmp_path / "other.onnx").write_bytes(content)
    with pytest.raises(ModelFileError, match=f"other.onnx: .*{message}"):
        Predictor(tmp_path / "other.onnx")


def test_rejects_missing_file_and_directory(tmp_path):
    for path in (tmp_path / "none.onnx", tmp_path):
        with pytest.raises(ModelFileError, match="cannot be read"):
            Predictor(path)


@pytest.mark.parametrize(
    ("description", "message"),
    [('{"format": 4}', "a newer gnnspec"), ('{"format": 1}', "corrupt"), ("{", "corrupt")],
)
def test_metadata_is_checked_before_the_runtime_loads_the_file(
    valid_model_path, tmp_path, description, message
):
    model = onnx.load(valid_model_path)
    model.opset_import[0].version, get_metadata_entry(model).value = 999, description
    onnx.save(model, tmp_path / "new.onnx")
    with pytest.raises(ModelFileError, match=message):
        Predictor(tmp_path / "new.onnx")


@pytest.fixture
def small_inline_limit(monkeypatch):
    monkeypatch.setattr(external, "INLINE_BYTES", 1000)


def test_large_weights_are_stored_externally(tmp_path, small_inline_limit):
    model, path = export_spec(tmp_path, WIDE)
    [weights] = tmp_path.glob("model.onnx.*.data")
    stored = onnx.load(path, load_external_data=False).graph.initializer
    assert {x.name for x in stored if x.external_data} == {"#h_embed.weight", "#h_linear.weight"}
    moved = tmp_path / "moved"
    moved.mkdir()
    path, weights = path.rename(moved / "renamed.onnx"), weights.rename(moved / weights.name)

    predictor, feed = Predictor(path), add_batch_inputs(create_molecule(400))
    assert_outputs_close(predictor(predictor.prepare(feed)), run_reference(model, feed))
    bare = onnxruntime.InferenceSession(path).run(["energy"], feed)[0]
    np.testing.assert_allclose(bare, run_reference(model, feed)["energy"], atol=1e-5)

    del predictor
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ModelFileError, match="which is truncated"):
        Predictor(path)
    weights.unlink()
    with pytest.raises(ModelFileError, match=f"{weights.name}, which is missing"):
        Predictor(path)


def test_export_replaces_model_and_weight_files_atomically(
    tmp_path, small_inline_limit, monkeypatch
):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("*onnx*")}

    def fail_verification(*_):
        raise ExportError("no match")

    export_spec(tmp_path, WIDE)
    first = read_files()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "verify_export", fail_verification)
        for seed in (0, 1):
            with pytest.raises(ExportError):
                export_spec(tmp_path, WIDE, seed=seed)
            assert read_files() == first
    export_spec(tmp_path, WIDE, seed=1)
    assert len(read_files()) == 2 and read_files().keys() != first.keys()


def test_external_weights_load_on_minimum_runtime_version(
    tmp_path, small_inline_limit, oldest_python, source_on_path
):
    model, path = export_spec(tmp_path, WIDE)
    np.savez(tmp_path / "feed.npz", **(feed := add_batch_inputs(create_molecule(400))))
    script = (
        "import sys, numpy; from gnnspec.runtime import Predictor; p = Predictor(sys.argv[1]);"
        "print(p(p.prepare(dict(numpy.load(sys.argv[2]))))['energy'].tolist())"
    )
    command = [oldest_python, "-c", script, path, tmp_path / "feed.npz"]
    stdout = subprocess.check_output(command, env=source_on_path)
    np.testing.assert_allclose(json.loads(stdout), run_reference(model, feed)["energy"], atol=1e-5)


def test_rejects_non_finite_weights(tmp_path):
    model = compile_text(tmp_path, MOLECULES)
    with torch.no_grad():
        model.get_parameter("energy_linear.bias")[0] = torch.nan
    with pytest.raises(ExportError, match=r"`energy_linear\.bias` contains NaN"):
        gnnspec.export(model, tmp_path / "model.onnx")
