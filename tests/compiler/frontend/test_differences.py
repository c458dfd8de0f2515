"""Differences of timestamps are exact, although float32 Unix times are 128 s apart."""

import base64

import numpy as np
import onnxruntime
import pytest
import torch

import gnnspec
from gnnspec.inference.predict import Predictions
from gnnspec.runtime import Predictor
from tests.training.projects import Project

DELAYS = [5, 30, 60, 90]
# The pairs are years apart, so no common origin would make them exact in float32.
STARTS = np.array([1_700_000_001, 1_400_000_003, 1_000_000_007, 1_790_000_011])
TIMES = np.append(STARTS, STARTS + DELAYS)
EXPECTED = {
    "gap": DELAYS,
    "is_later": [1] * 4,
    "recency": DELAYS,
    "offset": [1, -299_999_997, -699_999_993, 90_000_011],
}


def make_interval_project(root, timestamp_type="float"):
    project = Project(root)
    project.write_table("nodes", id=range(8), placed=TIMES.astype("datetime64[s]"))
    project.write_table("edges", src=range(4), dst=range(4, 8))
    return project.write_spec(f"""
graph {{ node event {{ placed: {timestamp_type} }}  edge next: event -> event }}
model Gaps {{
  output gap = event.placed[next.dst] - event.placed[next.src]
  output is_later = where(event.placed[next.dst] > event.placed[next.src], 1.0, 0.0)
  latest = pass next {{ message event.placed[src] aggregate max }}
  output recency = (event.placed - latest)[next.dst]
  output offset = (event.placed - 1700000000)[next.src]
}}""")


def assert_expected_outputs(outputs):
    for name, expected in EXPECTED.items():
        np.testing.assert_array_equal(
            np.ravel(outputs[name]).astype(np.float32), np.float32(expected), name
        )


@pytest.mark.parametrize(("kind", "dtype"), [("float", torch.float64), ("int", torch.int64)])
def test_module_subtracts_timestamps_exactly(tmp_path, kind, dtype):
    model = gnnspec.compile(make_interval_project(tmp_path, kind).spec)
    feed = {
        "event.placed": torch.tensor(TIMES, dtype=dtype)[:, None],
        "next.index": torch.arange(8).view(2, 4),
    }
    assert_expected_outputs(model(feed))
    assert_expected_outputs(model(model.prepare(feed)))


def test_exported_model_subtracts_timestamps_exactly(tmp_path):
    project = make_interval_project(tmp_path)
    gnnspec.export(gnnspec.compile(project.spec), path := tmp_path / "model.onnx")
    assert_expected_outputs(Predictions(path, project.data).build_tables()["next"].to_pydict())


def test_causal_model_learns_from_intervals_of_seconds(tmp_path, cache_directory):
    rng, project = np.random.default_rng(0), Project(tmp_path)
    times, delays = 1_700_000_000 + rng.integers(10**8, size=100), rng.choice(DELAYS, 100)
    project.write_table("order", id=range(100), time=times, delay=delays)
    project.write_table("follows", src=range(100), dst=range(100), time=times - delays)
    project.write_spec("""
graph { node order { time: float, delay: float }  edge follows: order -> order { time: float } }
model Delay {
  gap = pass follows { message order.time[dst] - follows.time aggregate sum }
  output seconds = linear(gap / 50 - 1, 1)
}
train { predict order.delay from seconds  optimizer = adam(lr = 0.1)  epochs = 150 }""").train()
    np.testing.assert_allclose(project.predict("order")["delay"], delays, atol=0.5)


def test_raw_onnx_session_loads_without_warning_and_accepts_patched_residuals(tmp_path, capfd):
    gnnspec.export(
        gnnspec.compile(make_interval_project(tmp_path).spec), path := tmp_path / "m.onnx"
    )
    capfd.readouterr()
    session = onnxruntime.InferenceSession(path)
    assert capfd.readouterr().err == ""
    names = [x.name for x in session.get_outputs()]
    times = np.float64(TIMES)[:, None]
    feed = {"event.placed": np.float32(times), "next.index": np.arange(8).reshape(2, 4)}
    assert all(len(x) == 4 for x in session.run(None, feed))
    patch = base64.b64decode(Predictor(path).metadata["residual_patch"])
    feed["event.placed.residual"] = np.float32(times - feed["event.placed"])
    outputs = onnxruntime.InferenceSession(path.read_bytes() + patch).run(None, feed)
    assert_expected_outputs(dict(zip(names, outputs, strict=True)))
