"""Target scaling preserves the symmetries of the model."""

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec.inference.weights import save_tensors
from gnnspec.training.scaling import fit_scaling
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
from tests.training.projects import Project

ATOM_ENERGIES = np.array([-13.6, -1029.9, -2042.6])


def make_energy_project(root, readout, count=80):
    """Each atom's energy is a large constant of its element, plus twice its charge."""
    rng, project = np.random.default_rng(0), Project(root)
    graph = np.arange(count).repeat(rng.integers(2, 9, count))
    element, charge = rng.integers(3, size=len(graph)), rng.normal(size=len(graph))
    energy = np.bincount(graph, ATOM_ENERGIES[element] + 2 * charge)
    project.write_table("nodes", id=range(len(graph)), graph=graph, element=element, charge=charge)
    project.write_table("graphs", id=range(count), energy=energy)
    return project.write_spec(f"""
graph {{
  node atom {{ element: class[3], charge: float }}
  global {{ energy: float }}
}}
model Energy {{
  h = concat(embed(atom.element, 4), atom.charge)
  output total = {readout}
}}
train {{ predict global.energy from total  epochs = 40  optimizer = adam(lr = 0.02)  batch = 16 }}
""")


def predict_copies(model, copy_count):
    feed = {
        "atom.element": [0, 1, 1, 2] * copy_count,
        "atom.charge": [[0.5], [-1.0], [0.0], [1.0]] * copy_count,
        "atom.batch": [0] * 4 * copy_count,
        "global.count": 1,
    }
    return model(feed)["total"].item()


@pytest.mark.parametrize(
    "readout", ["pool(linear(h, 1), sum)", "linear(pool(h, sum) / 2, 1, bias = false)"]
)
def test_scaled_node_sum_is_additive_and_fits_targets(tmp_path, readout):
    project = make_energy_project(tmp_path, readout)
    run = project.train()
    assert run.baseline["test"]["rmse"] > 1000
    assert run.metrics["test"]["rmse"] < 0.5
    model = gnnspec.load(project.run)
    assert predict_copies(model, 1) == pytest.approx(ATOM_ENERGIES @ [1, 2, 1] + 1, abs=0.5)
    assert predict_copies(model, 2) == pytest.approx(2 * predict_copies(model, 1), rel=1e-6)


@pytest.mark.parametrize(
    "readout",
    [
        "pool(linear(h, 1), mean)",
        "pool(linear(h - pool(h, mean), 1), sum) / pool(h[0:1] * 0 + 1, sum)",
    ],
)
def test_scaling_preserves_size_invariance_of_node_mean(tmp_path, readout):
    project = make_energy_project(tmp_path, readout)
    project.train(epochs=1)
    model = gnnspec.load(project.run)
    assert predict_copies(model, 2) == pytest.approx(predict_copies(model, 1), rel=1e-6)


def make_vector_project(root, expression, count=60):
    rng, project = np.random.default_rng(0), Project(root)
    position = rng.normal(size=(count, 3))
    target = position * [1, 10, 100] + [5, -50, 500]
    columns = {f"{n}{i}": x[:, i] for n, x in (("p", position), ("t", target)) for i in range(3)}
    project.write_table("nodes", id=range(count), **columns)
    project.write_table("edges", src=range(count), dst=np.roll(np.arange(count), 1))
    return project.write_spec(f"""
graph {{
  node body {{ p: float[3] from ["p0", "p1", "p2"], t: float[3] from ["t0", "t1", "t2"] }}
  edge near: body -- body
}}
model Motion {{
  p = body.p
  step = pass near {{
    d = p[dst] - p[src]
    message d * mlp(norm(d), [4, 1], tanh)
    aggregate sum
  }}
  output y = {expression}
}}
train {{ predict body.t from y  epochs = 2 }}
""")


@pytest.mark.parametrize(
    ("expression", "moves_with_input"),
    [
        ("step", False),
        ("p + step", True),
        ("p - pool(p, mean) + step", False),
        ("pool(p, mean) + step", True),
        ("reshape(linear(reshape(step, [3, 1]), 1, bias = false), [3])", False),
    ],
)
def test_scaling_preserves_vector_equivariance(tmp_path, expression, moves_with_input):
    project = make_vector_project(tmp_path, expression)
    project.train()
    model = gnnspec.load(project.run).double()
    torch.manual_seed(0)
    position, shift = torch.randn(3, 3).double(), torch.tensor([1.0, 2, 3])
    rotation = torch.linalg.qr(torch.randn(3, 3).double()).Q
    feed = {"near.index": [[0, 1, 1, 2], [1, 0, 2, 1]], "body.batch": [0] * 3, "global.count": 1}
    expected = model(feed | {"body.p": position})["y"] @ rotation + shift * moves_with_input
    torch.testing.assert_close(model(feed | {"body.p": position @ rotation + shift})["y"], expected)


def test_independent_components_are_standardized_separately(tmp_path):
    setup = make_vector_project(tmp_path, "linear(step, 3)").build_setup()
    attribute = setup.program.targets[0].attribute
    fitted, labels = fit_scaling(setup, attribute), setup.get_training_labels(attribute)
    np.testing.assert_allclose(fitted.mean, labels.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(fitted.scale, labels.std(axis=0), rtol=1e-5)


def test_scaling_preserves_additivity_of_neighbor_sum(tmp_path):
    project = make_vector_project(tmp_path, "pass near { message linear(p[src], 3) aggregate sum }")
    project.train()
    feed = {"body.p": torch.ones(4, 3), "near.index": [[0, 1, 1, 2], [1, 0, 2, 1]]}
    y = gnnspec.load(project.run)(feed)["y"]
    torch.testing.assert_close(y, y[0] * torch.tensor([[1], [2], [1], [0]]))
    assert y[0].all()


def test_weights_without_offsets_load_and_predict_as_stored(tmp_path):
    """Format-1 runs store only `mean` and `scale`."""
    project = make_energy_project(tmp_path, "pool(linear(atom.charge, 1), sum)")
    project.train(epochs=1)
    weights = {
        name: torch.full_like(x, 3)
        for name, x in gnnspec.load(project.run).state_dict().items()
        if not name.startswith("scaling_offsets")
    }
    save_tensors(project.run / "weights.safetensors", weights)
    assert predict_copies(gnnspec.load(project.run), 1) == (3 * 0.5 + 3 * 4) * 3 + 3


def test_scaling_preserves_additivity_of_mean_times_count(tmp_path):
    project = make_energy_project(tmp_path, "pool(linear(h, 1), mean) * count(atom)")
    run = project.train(epochs=10)
    assert run.metrics["test"]["rmse"] < 0.2 * run.baseline["test"]["rmse"]
    model = gnnspec.load(project.run)
    assert predict_copies(model, 2) == pytest.approx(2 * predict_copies(model, 1), rel=1e-6)


@pytest.fixture(scope="module")
def form_tables():
    rng = np.random.default_rng(0)
    nodes = {
        "id": range(40),
        "x": rng.normal(size=(40, 2)).tolist(),
        "level": rng.normal(300, 50, 40),
        "next_level": rng.normal(300, 50, 40),
        "rating": rng.uniform(1, 5, 40),
        "shares": rng.dirichlet([1, 2, 3], 40).tolist(),
        "logs": np.log(rng.dirichlet([1, 2, 3], 40)).tolist(),
        "split": ["train"] * 40,
    }
    edges = {"src": range(39), "dst": range(1, 40), "gain": rng.uniform(1, 2, 39)}
    return {"n": nodes, "e": edges | {"split": ["train"] * 39}}


@pytest.mark.parametrize(
    ("target", "output", "fixed_point", "is_scaled"),
    [
        ("n.rating", "1 + 4 * sigmoid(h)", 0, False),
        ("n.rating", "clamp(h, 1, 5)", 0, False),
        ("n.shares", "softmax(linear(n.x, 3))", 0, False),
        ("n.shares", "normalize(linear(n.x, 3))", 0, False),
        ("n.next_level", "n.level + h", 0, False),
        ("n.next_level", "softplus(h)", 0, True),
        ("n.next_level", "norm(linear(n.x, 3))", 0, True),
        ("n.rating", "1 + exp(h)", 1, True),
        ("n.rating", "n.level * h", 0, True),
        ("e.gain", "h[e.dst] - h[e.src]", 0, True),
        ("n.rating", "n.level * sigmoid(h)", 0, False),
        ("n.rating", "where(n.level > 300, h, 2)", 2, True),
        ("n.logs", "log_softmax(linear(n.x, 3))", 0, False),
        # Outputs that match no constrained form, and are therefore standardized.
        ("n.next_level", "tanh(h)", None, True),
        ("n.rating", "n.level + h", None, True),
        ("n.next_level", "standardize(n.level) + h", None, True),
        ("n.next_level", "linear(relu(h), 1)", None, True),
        ("e.gain", "h[e.dst] * h[e.src]", None, True),
    ],
)
def test_scaling_preserves_bounds_and_structural_zeros(
    tmp_path, form_tables, target, output, fixed_point, is_scaled
):
    fitted, label_mean = fit_output_scaling(tmp_path, form_tables, target, output)
    assert (fitted.scale != 1).all() == is_scaled
    if fixed_point is None:
        np.testing.assert_array_equal(fitted.mean, label_mean)
    else:
        np.testing.assert_allclose(fixed_point * fitted.scale + fitted.mean, fixed_point, rtol=1e-6)


def test_scaling_preserves_bounds_of_each_concatenated_operand(tmp_path, form_tables):
    output = "concat(sigmoid(h), softplus(h), h)"
    fitted, label_mean = fit_output_scaling(tmp_path, form_tables, "n.shares", output)
    assert fitted.mean.tolist() == [0, 0, label_mean[2]]
    assert (fitted.scale == 1).tolist() == [True, False, False]


def fit_output_scaling(tmp_path, tables, target, output):
    (tmp_path / "model.gnn").write_text(f"""
graph {{
  node n {{ x: float[2], level: float, next_level: float, rating: float, shares: float[3]
    logs: float[3] }}
  edge e: n -> n {{ gain: float }}
}}
model M {{
  h = linear(n.x, 1)
  output y = {output}
}}
train {{ predict {target} from y }}
""")
    program = check_trainable(tmp_path / "model.gnn", {})
    setup = build_training_setup(program, load_training_data(program, tables), 0)
    attribute = setup.program.schema.attributes[target]
    return fit_scaling(setup, attribute), setup.compute_mean_and_std(attribute)[0]
