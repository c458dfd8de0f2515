"""Rewrites and lowerings match the reference's accuracy, and read only the same rows."""

import numpy as np
import pytest
import torch

from tests.compiler.runners import make_bare_runner
from tests.support.backends import (
    BACKENDS,
    ONNX_BACKENDS,
    TORCH_BACKENDS,
    build_reference_model,
    compile_text,
    make_runner,
    make_torch_runner,
)

DIFFERENCES = {
    "plain": "linear(x[src] - x[dst], 5)",
    "activated": "tanh(linear(x[src] - x[dst], 5))",
    "negated": "tanh(linear(x[src] + (-x)[dst], 5))",
    "concatenated": "tanh(linear(concat(x[src] - x[dst], v.s[dst]), 5))",
    "scaled": "tanh(linear(2 * x[src] - 2 * x[dst], 5))",
    "reassociated": "x[src] - x[dst] + v.s[src] + linear(v.s, 1)[dst]",
    "regrouped": "tanh(x[src] - x[dst] + linear(v.s, 1)[src] + linear(v.s, 1)[dst])",
}


def compile_model(directory, body, width=1):
    torch.manual_seed(0)
    graph = f"graph {{ node v {{ x: float[{width}], s: float }} edge e: v -> v {{ r: float }} }}"
    return compile_text(directory, f"{graph} model M {{ x = v.x  r = e.r  {body} }}")


def make_offset_feed(model, width, offsets):
    """One component of 20 nodes for each offset."""
    rng = np.random.default_rng(0)
    x = np.concatenate([offset + 4 * rng.normal(size=(20, width)) for offset in offsets])
    index = np.concatenate([rng.integers(0, 20, (2, 60)) + 20 * k for k in range(len(offsets))], 1)
    feed = {"v.x": np.float32(x), "v.s": rng.random((len(x), 1), np.float32), "e.index": index}
    return {entry.name: feed[entry.name] for entry in model.interface.inputs}


def compute_gradients(module, outputs):
    loss = sum(y.sum() for y in outputs.values())
    return torch.autograd.grad(loss, list(module.parameters()))


def assert_matches_float64(model, backend, feed, directory):
    actual = make_runner(model, backend, directory)(feed)
    reference = build_reference_model(model).double()
    expected = reference(feed)
    for name, y in expected.items():
        tolerance = 1e-5 * y.abs().max().item()
        np.testing.assert_allclose(actual[name], y.detach(), rtol=0, atol=tolerance, err_msg=name)
    if backend in TORCH_BACKENDS:
        module, run = make_torch_runner(model, backend)
        gradients = compute_gradients(module, run(feed)), compute_gradients(reference, expected)
        for gradient, exact in zip(*gradients, strict=True):
            # EdgeConv's columns differ in scale by the offset, so each has its own tolerance.
            tolerance = 1e-4 * exact.abs().amax(0).clamp(min=1)
            assert ((gradient - exact).abs() <= tolerance).all()


@pytest.mark.parametrize("width", [7, 40])
@pytest.mark.parametrize("backend", BACKENDS)
def test_differences_of_large_inputs_cancel_exactly(tmp_path, backend, width):
    outputs = (
        f"output {name} = pass e {{ message {text} aggregate sum }}"
        for name, text in DIFFERENCES.items()
    )
    pooled = "output pooled = linear(pass e { message x[src] - x[dst] aggregate mean }, 2)"
    model = compile_model(tmp_path, " ".join([*outputs, pooled]), width)
    assert_matches_float64(model, backend, make_offset_feed(model, width, (5e6, 0, -3e6)), tmp_path)


@pytest.mark.parametrize(
    ("width", "offsets"), [(7, (5e6, 0)), (40, (5e6,)), (40, (0,)), (256, (5e6,))]
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_edge_conv_that_ignores_position_is_translation_invariant(
    tmp_path, backend, width, offsets
):
    message = "tanh(0.1 * linear(concat(x[dst], x[src] - x[dst]), 5))"
    model = compile_model(
        tmp_path, f"output y = pass e {{ message {message} aggregate sum }}", width
    )
    with torch.no_grad():
        next(x for x in model.parameters() if x.ndim == 2)[:, :width] = 0
    assert_matches_float64(model, backend, make_offset_feed(model, width, offsets), tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_edge_conv_centering_ignores_non_finite_row(tmp_path, backend):
    body = "output y = pass e { message linear(concat(x[dst], x[src] - x[dst]), 4) aggregate sum }"
    model = compile_model(tmp_path, body, 20)
    with torch.no_grad():
        next(x for x in model.parameters() if x.ndim == 2)[:, :20] = 0
    x = np.random.default_rng(0).integers(9, size=(5, 20)).astype(np.float32) + 5e6
    feed = {"v.x": x, "e.index": np.array([[0, 1, 2], [1, 2, 1]])}
    expected = make_runner(model, "literal", tmp_path)(feed)["y"]
    x[3], x[4] = np.nan, np.inf
    actual = make_bare_runner(model, backend, tmp_path)(feed)["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_missing_steps_repeat_the_last_observed_value(tmp_path, backend):
    model = compile_text(
        tmp_path, "graph { node v { x: float[time] } } model M { output y = standardize(v.x) }"
    )
    x = np.array([[np.nan, 1, np.nan, 3, np.nan], [np.nan] * 5], np.float32)[..., None]
    for fill, expected in (("all", [0, 1, 1, 3, 3]), ("trailing", [0, 1, 0, 3, 3])):
        model.extra = {"encoding": {"series_fill": fill}}
        actual = make_bare_runner(model, backend, tmp_path)({"v.x": x})["y"]
        assert actual[..., 0].tolist() == [expected, [0] * 5]


@pytest.mark.parametrize("backend", ["library", "kernels", *ONNX_BACKENDS])
def test_mean_is_accurate_at_in_degree_of_one_million(tmp_path, backend):
    body = """output wide = pass e { message x[src] aggregate mean }
      output narrow = pass e { message v.s[src] aggregate mean }
      output weighted = pass e { message x[src] * r aggregate mean }
      output centred = pass e { message abs(x[src] + v.s[dst]) / 2 aggregate mean }"""
    run = make_runner(compile_model(tmp_path, body, 2), backend, tmp_path)
    # The smaller hub sizes test the padded form and the largest float32 tile.
    for edge_count in (1_000_000, 200_000, 1024):
        feed = {
            "v.x": np.full((2, 2), 0.1, np.float32),
            "v.s": np.full((2, 1), 0.1, np.float32),
            "e.r": np.ones((edge_count, 1), np.float32),
            "e.index": np.repeat([[1], [0]], edge_count, 1),
        }
        for name, y in run(feed).items():
            np.testing.assert_allclose(y[0], 0.1, rtol=1e-5, err_msg=f"{name} {edge_count}")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_non_finite_isolated_node_affects_no_row(tmp_path, backend, value):
    body = """output total = pass e { message linear(x[src], 4) aggregate sum }
      output conv = pass e { message linear(concat(x[dst], x[src] - x[dst]), 4) aggregate sum }"""
    model = compile_model(tmp_path, body, 20)
    x = np.random.default_rng(0).random((4, 20), np.float32)
    feed = {"v.x": x, "e.index": np.array([[0, 1, 2], [1, 2, 1]])}
    expected = make_runner(model, "literal", tmp_path)(feed)
    x[3] = value
    for name, y in make_bare_runner(model, backend, tmp_path)(feed).items():
        np.testing.assert_allclose(y, expected[name], atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.parametrize("backend", ["library", "kernels"])
def test_a_non_finite_isolated_node_affects_no_gradient(tmp_path, backend, width):
    body = """output total = pass e { message tanh(linear(x[src], 2)) aggregate sum }
      output scaled = pass e { message linear(2 * x[dst], 2) * r aggregate sum }"""
    model = compile_model(tmp_path, body, width)
    assert model.sparse_inputs == ("v.x",) * (width == 300)
    x = np.eye(300, width, dtype=np.float32)
    x[-2:, 0] = np.nan, np.inf
    feed = {
        "v.x": x,
        "e.r": np.ones((3, 1), np.float32),
        "e.index": np.array([[0, 1, 2], [1, 2, 1]]),
    }
    assert_matches_float64(model, backend, feed, tmp_path)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_max_and_min_propagate_an_input_nan(tmp_path, backend):
    body = """output high = pass e { message x[src] aggregate max }
      output low = pass e { message x[src] * r aggregate min }"""
    run = make_bare_runner(compile_model(tmp_path, body, 2), backend, tmp_path)
    x = np.float32([[1, 2], [np.nan, 3], [5, np.inf], [0, 0]])
    index = np.array([[0, 1, 2, 1, 0, 0], [0, 0, 0, 1, 1, 2]])
    outputs = run({"v.x": x, "e.r": np.ones((6, 1), np.float32), "e.index": index})
    np.testing.assert_array_equal(outputs["high"], [[np.nan, np.inf], [np.nan, 3], [1, 2], [0, 0]])
    np.testing.assert_array_equal(outputs["low"], [[np.nan, 2], [np.nan, 2], [1, 2], [0, 0]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_floor_division_by_a_node_value_is_exact(tmp_path, backend):
    model = compile_model(tmp_path, "output y = r // x[e.dst]")
    values = np.arange(1, 200, dtype=np.float32)[:, None]
    feed = {"v.x": values, "e.r": values, "e.index": np.tile(np.arange(199), (2, 1))}
    assert (make_runner(model, backend, tmp_path)(feed)["y"] == 1).all()


SELECTION_FEED = {
    "v.x": np.ones((3, 1), np.float32),
    "e.r": np.float32([[0], [1], [2], [0], [3]]),
    "e.index": np.array([[0, 1, 2, 1, 0], [0, 0, 1, 1, 2]]),
}
SINC_PASSES = (
    "pass select(e, r > 0) { message linear(sin(r) / r, 1) * x[src] aggregate sum }",
    "pass select(e, r > 0) { s = sin(e.r) / e.r  message x[src] * linear(s, 1) aggregate sum }",
    "pass select(select(e, r > 0), r < 9) { message linear(sin(r) / r, 1) * x[src] aggregate sum }",
    """pass reverse(select(reverse(e), r > 0)) {
      message linear(sin(r) / r, 1) * x[src] aggregate sum
    }""",
    """pass select(e, r > 0) {
      require(r > 0, "dropped")  message linear(sin(r) / r, 1) * x[src] aggregate sum
    }""",
)


@pytest.mark.parametrize("text", SINC_PASSES)
@pytest.mark.parametrize("backend", [*TORCH_BACKENDS, "onnx-cpu", "onnx-gpu"])
def test_a_pass_body_runs_on_selected_edges_only(tmp_path, backend, text):
    model = compile_model(tmp_path, f"unused = sin(r) / r  output y = {text}")
    prefix = "y_message_linear"
    model.load_state_dict({f"{prefix}.weight": torch.ones(1, 1), f"{prefix}.bias": torch.zeros(1)})
    sinc = np.sin([1, 2, 3]) / [1, 2, 3]
    y = make_runner(model, backend, tmp_path)(SELECTION_FEED)["y"]
    np.testing.assert_allclose(y[:, 0], sinc, rtol=1e-5)
    if backend in TORCH_BACKENDS:
        module, run = make_torch_runner(model, backend)
        gradients = sorted(x.item() for x in compute_gradients(module, run(SELECTION_FEED)))
        np.testing.assert_allclose(gradients, [sinc.sum(), 3], rtol=1e-5)


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_batch_norm_statistics_use_rows_of_enclosing_scope(tmp_path, backend):
    body = """outer = batch_norm(r)
      output y = pass select(e, r > 0) {
        message concat(batch_norm(r), outer) * x[src] aggregate sum
      }"""
    y = make_torch_runner(compile_model(tmp_path, body), backend)[1](SELECTION_FEED)["y"]
    r, selected = SELECTION_FEED["e.r"], np.array([1, 2, 3])
    expected = [(selected - x.mean()) / np.sqrt(x.var() + 1e-5) for x in (selected, r)]
    np.testing.assert_allclose(y.detach().T, expected, atol=1e-5)
