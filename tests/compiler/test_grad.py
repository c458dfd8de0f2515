"""`grad` against finite differences, and its agreement across backends."""

import numpy as np
import pytest
import torch

from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.sampling.restrictions import check_locality
from gnnspec.core.diagnostics import SpecError
from tests.support.backends import compile_text, make_runner, make_torch_runner

GRAPH = """graph {
  node atom { element: class[3], position: float[3], push: float[time, 3] }
  global { cell: float[3, 3] }
}"""
POTENTIAL = """
  near = radius(atom.position, 2.5, global.cell)
  distance = norm(displacement(near))
  h = embed(atom.element, 8)
  h += pass EDGES {
    message linear(h[src], 8) * mlp(distance, [48, 8], softplus) * (cos(pi * distance / 2.5) + 1)
    aggregate sum
  }
  output energy = pool(mlp(h, [8, 1], silu), sum)
  output force = -grad(energy, atom.position)
  output cell_gradient = grad(energy, global.cell)
"""
ROLLOUT = """
  x = atom.position
  scan {
    near = SEARCH
    distance = norm(displacement(near))
    require(distance < 100, "too far")
    x += 0.1 * atom.push - 0.05 * grad(exp(-distance), x)
  }
  output final = x
  output sensitivity = grad(x * x, atom.position)
"""


def compile_body(directory, body):
    torch.manual_seed(0)
    return compile_text(directory, f"{GRAPH}\nmodel M {{\n{body}\n}}")


def make_feed(model, dtype=np.float32):
    rng = np.random.default_rng(0)
    feed = {
        "atom.element": rng.integers(0, 3, 7),
        "atom.position": rng.uniform(-2, 2, (7, 3)).astype(dtype),
        "atom.push": rng.normal(size=(7, 3, 3)).astype(dtype),
        "atom.batch": np.array([0, 0, 0, 0, 1, 1, 1]),
        "global.cell": (np.eye(3) * 2.8 + rng.uniform(-0.4, 0.4, (2, 3, 3))).astype(dtype),
        "global.count": np.array(2),
    }
    return {x.name: feed[x.name] for x in model.interface.inputs}


def compute_numerical_gradient(model, feed, name, compute_total):
    gradient = np.zeros_like(feed[name])
    for index in np.ndindex(gradient.shape):
        step = np.zeros_like(gradient)
        step[index] = 1e-6
        above, below = (compute_total(model(feed | {name: feed[name] + x})) for x in (step, -step))
        gradient[index] = (above - below).item() / 2e-6
    return gradient


@torch.no_grad()
def test_forces_and_cell_gradients_match_finite_differences(tmp_path):
    body = POTENTIAL.replace("EDGES", "near") + "output curvature = grad(force ** 2, atom.position)"
    model = compile_body(tmp_path, body).double()
    outputs = model(feed := make_feed(model, np.float64))
    for output, name, compute_total in (
        ("force", "atom.position", lambda y: -y["energy"].sum()),
        ("cell_gradient", "global.cell", lambda y: y["energy"].sum()),
        ("curvature", "atom.position", lambda y: y["force"].square().sum()),
    ):
        expected = compute_numerical_gradient(model, feed, name, compute_total)
        assert np.abs(expected).max() > 1e-4
        np.testing.assert_allclose(outputs[output], expected, atol=1e-8)


@pytest.mark.parametrize(
    ("backend", "edges"),
    [("kernels", "select(near, distance > 1.5)"), ("triton", "near")],
)
def test_force_training_runs_in_kernels(tmp_path, backend, edges):
    model, results = compile_body(tmp_path, POTENTIAL.replace("EDGES", edges)), []
    for name in ("literal", backend):
        module, run_model = make_torch_runner(model, name)
        outputs = run_model(make_feed(model))
        loss = sum(x.square().sum() for x in outputs.values())
        results.append([*outputs.values(), *torch.autograd.grad(loss, list(module.parameters()))])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["onnx-cpu", "onnx-gpu"])
def test_force_model_exports_to_onnx(tmp_path, backend):
    model = compile_body(tmp_path, POTENTIAL.replace("EDGES", "near"))
    expected, actual = (
        make_runner(model, b, tmp_path)(make_feed(model)) for b in ("literal", backend)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("search", ["radius(x, 2.5, global.cell)", "self_loops(nearest(x, 2))"])
def test_rollout_repeats_neighbor_search_at_every_step(tmp_path, search):
    model = compile_body(tmp_path, ROLLOUT.replace("SEARCH", search))
    feed = make_feed(model)
    outputs = make_runner(model, "library", tmp_path)(feed)
    torch.testing.assert_close(make_runner(model, "onnx-cpu", tmp_path)(feed), outputs)
    position = feed["atom.position"]
    for push in np.split(feed["atom.push"], 3, axis=1):
        position = model(feed | {"atom.position": position, "atom.push": push})["final"]
    np.testing.assert_allclose(outputs["final"], position, atol=1e-6)
    expected = compute_numerical_gradient(
        model.double(),
        make_feed(model, np.float64),
        "atom.position",
        lambda y: y["final"].square().sum(),
    )
    np.testing.assert_allclose(outputs["sensitivity"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("vector", "is_shared"),
    [("displacement(near)", True), ("displacement(near) + 0.5", False)],
)
def test_radial_networks_run_once_for_each_pair(tmp_path, vector, is_shared):
    body = POTENTIAL.replace("EDGES", "near").replace("displacement(near)", vector)
    program = optimize_program(compile_body(tmp_path, body).program)
    domains = {x.domain.op for x in program.list_nodes() if x.op == "linear" and x.domain}
    assert ("edge_pairs" in domains, "radius" in domains) == (is_shared, not is_shared)


def test_gradients_with_respect_to_displacements_are_not_symmetrized(tmp_path):
    body = """near = radius(atom.position, 2.5, global.cell)
      output offset = displacement(near)
      filter = mlp(norm(offset), [48, 3], tanh)
      angle = dot(offset, atom.position[near.dst]) * sum(filter)
      output y = filter * offset * atom.position[near.src] + mlp(angle, [4, 3], tanh)
      output slope = grad(y, offset)"""
    assert_gradient_matches_autograd(compile_body(tmp_path, body), "offset")


def test_gradients_with_respect_to_edge_values_match_autograd(tmp_path):
    body = """near = radius(atom.position, 2.5, global.cell)
      output distance = norm(displacement(near))
      output y = mlp(distance, [48, 1], tanh) * atom.position[near.src]
      output slope = grad(y, distance)"""
    assert_gradient_matches_autograd(compile_body(tmp_path, body), "distance")


def assert_gradient_matches_autograd(model, variable):
    feed = make_feed(model)
    feed["atom.position"] = torch.tensor(feed["atom.position"], requires_grad=True)
    reference = make_torch_runner(model, "literal")[1](feed)
    [expected] = torch.autograd.grad(reference["y"].sum(), reference[variable])
    torch.testing.assert_close(model(feed)["slope"], expected)


def test_locality_check_rejects_radius_search(tmp_path):
    program = compile_body(tmp_path, "output y = degree(radius(atom.position, 1))").program
    with pytest.raises(SpecError, match="`radius` searches all nodes"):
        check_locality(program.roots)


def test_the_gradient_of_a_view_counts_users_of_its_slices(tmp_path):
    model = compile_body(tmp_path, "x = atom.position[:2]\noutput g = grad(3 * x[0] + x * x, x)")
    assert model({"atom.position": torch.ones(1, 3)})["g"].tolist() == [[8, 2]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("output y = grad(detach(atom.position), atom.position)", "does not depend on"),
        ("output y = grad(atom.position, atom.element)", "expected a tensor of floats"),
        ("output y = grad(pool(atom.position, lstm), atom.position)", "through `lstm`"),
        ("c = on(zeros(3), atom)\noutput y = grad(c * atom.position, c)", "is a constant"),
        ("output y = degree(radius(global.cell, 1))", "needs positions on nodes"),
        ("output y = degree(radius(atom.push, 1))", "one vector per node"),
        ("output y = degree(radius(atom.position, 0))", "must be positive"),
        ("output y = degree(radius(atom.position, 1, eye(2)))", r"must have shape \[3, 3\]"),
        ("output y = displacement(complete(atom))", "edges from `radius` or `nearest`"),
        (
            "d = 0\nscan { d = d + displacement(radius(atom.push, 1)) }\noutput y = d",
            "different edges",
        ),
    ],
)
def test_invalid_usage_raises_spec_error(tmp_path, body, message):
    with pytest.raises(SpecError, match=message):
        compile_body(tmp_path, body)
