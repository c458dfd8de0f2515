"""Runs every catalogue model, and one covering the remaining primitives, on each runtime."""

import json
import re
import subprocess
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
import torch

import gnnspec
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.inference.export.samples import FEED_SHAPES, generate_feed
from gnnspec.runtime.interface import RESIDUAL_SUFFIX
from tests.inference.export.cuda_kernels import find_unsupported_cuda_ops
from tests.inference.export.models import export_spec, run_reference
from tests.support.backends import export_model_quietly

HERE = Path(__file__).parent
MODELS = {
    path.stem: path for path in (*sorted(SPECS_DIRECTORY.glob("*.gnn")), HERE / "primitives.gnn")
}


class Exports(NamedTuple):
    directory: Path
    feeds: dict
    outputs: dict
    """`feeds` and the PyTorch `outputs` are keyed by `MODEL.SAMPLE`."""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    result = Exports(tmp_path_factory.mktemp("catalogue"), {}, {})
    for name, spec in MODELS.items():
        torch.manual_seed(0)
        has_features_constant = re.search(
            r"^const features =", spec.read_text(encoding="utf-8"), re.MULTILINE
        )
        sizes = dict.fromkeys(check_file(spec).unsized, 20) | (
            {"features": 12} if has_features_constant else {}
        )
        model = gnnspec.compile(spec, **sizes).eval()
        for target in ("cpu", "gpu"):
            export_model_quietly(model, result.directory / f"{name}.{target}.onnx", target)
        feeds = {
            f"{name}.{index}": generate_feed(model.interface, feed_shape, seed=7, positive=True)
            for index, feed_shape in enumerate(FEED_SHAPES)
        }
        for call, feed in feeds.items():
            # onnxruntime-web cannot feed an optional input, so it reads each residual as 0.
            feed |= {key: 0 * x for key, x in feed.items() if key.endswith(RESIDUAL_SUFFIX)}
            np.savez(result.directory / f"{call}.npz", **feed)
            result.feeds[call], result.outputs[call] = feed, run_reference(model, feed)
        (result.directory / f"{name}.json").write_text(json.dumps(feeds, default=serialize_array))
    return result


def serialize_array(x):
    return {"dtype": x.dtype.name, "data": x.ravel().tolist(), "shape": x.shape}


def assert_close(actual, expected, label):
    scale = max(np.abs(expected.astype(float)).max(initial=0), 1e-2)
    assert actual.shape == expected.shape, label
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * scale, err_msg=label)


def test_runs_on_the_oldest_runtime_with_only_numpy(
    exports, oldest_python, source_on_path, tmp_path
):
    command = [oldest_python, HERE / "replay.py", exports.directory, tmp_path / "outputs.npz"]
    process = subprocess.run(command, env=source_on_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    environment = json.loads(process.stdout)
    project = tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    requirement = f"onnxruntime>={environment['version'].removesuffix('.0')}"
    assert requirement in project["project"]["dependencies"]
    assert environment["packages"] == ["numpy", "onnxruntime"]
    results = np.load(tmp_path / "outputs.npz")
    assert len(results) == 4 * sum(map(len, exports.outputs.values()))
    for key, actual in results.items():
        _, call, _, output = key.split()
        assert_close(actual, exports.outputs[call][output], key)


def test_runs_in_webassembly(exports, node_examples):
    command = ["node", HERE / "replay.mjs", node_examples / "node_modules", exports.directory]
    results = json.loads(subprocess.check_output(command))
    assert len(results) == sum(map(len, exports.outputs.values()))
    for key, actual in results.items():
        call, output = key.split()
        assert_close(
            np.reshape(actual["data"], actual["shape"]), exports.outputs[call][output], key
        )


@pytest.mark.parametrize("name", MODELS)
def test_each_operator_and_type_has_a_cuda_kernel(exports, name):
    assert find_unsupported_cuda_ops(exports.directory / f"{name}.gpu.onnx") == set()


def test_cuda_check_rejects_cpu_export(exports):
    assert "reduction on INT64" in find_unsupported_cuda_ops(exports.directory / "gcn.cpu.onnx")


def test_models_cover_every_elementwise_primitive():
    used = {node.op for node in check_file(MODELS["primitives"]).list_nodes()}
    assert ELEMENTWISE - used == set()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("name", MODELS)
def test_invalid_index_raises_in_raw_onnx_session(exports, name, target):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(exports.directory / f"{name}.{target}.onnx", options)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["gnnspec"])
    inputs = stored["interface"]["inputs"]
    for feed in (exports.feeds[f"{name}.0"], exports.feeds[f"{name}.3"]):
        rows = {x["set"]: count_rows(x, feed[x["name"]]) for x in inputs}
        for x in inputs:
            limits = {(row, -1): rows[endpoint] for row, endpoint in enumerate(x["ends"])}
            if x["classes"] or x["role"] == "batch":
                limits[-1] = x["classes"] or rows["global"]
            for index, invalid_index in (
                (p, invalid_index) for p, limit in limits.items() for invalid_index in (-1, limit)
            ):
                corrupted = feed[x["name"]].copy()
                corrupted[index] = invalid_index
                with pytest.raises(Exception, match=r"(?i)out of (data )?(bounds|range)"):
                    session.run(None, feed | {x["name"]: corrupted})


@pytest.mark.parametrize("invalid_index", [-1, 2])
def test_invalid_index_raises_on_unselected_edge(tmp_path, invalid_index):
    text = """graph { node n { x: float } edge e: n -> n { on: bool } }
    model M { output y = pool(n.x[select(e, e.on).src], sum, to = dst) }"""
    session = onnxruntime.InferenceSession(export_spec(tmp_path, text)[1])
    feed = {"n.x": np.ones((2, 1), np.float32), "e.on": np.array([[True], [False]])}
    with pytest.raises(Exception, match="has an out-of-range node index"):
        session.run(None, feed | {"e.index": np.array([[0, invalid_index], [1, 0]])})


def count_rows(input_spec, x):
    return int(x) if input_spec["role"] == "count" else x.shape[input_spec["role"] == "index"]
