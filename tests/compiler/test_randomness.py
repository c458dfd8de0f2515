"""`training`, `noise`, `bernoulli` and `shuffle`, and selections that stay undirected."""

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec.core.diagnostics import SpecError
from gnnspec.runtime import Predictor
from tests.support.backends import compile_text, make_torch_runner

GRAPH = "graph { node v { x: float[2] }\n edge e: v -- v { w: float } }\n"
RANDOM_OPS_SPEC = f"""{GRAPH}model M {{
  output mode = on(where(training, 2, 3), v)
  output normal = noise(v.x)
  output edge_normal = noise(e.w)
  output kept = bernoulli(v, 0.3)
  output edge_kept = bernoulli(e, 0.3)
  output shuffled = shuffle(v.x)
  output edge_shuffled = shuffle(e.w)
  output messages = pass select(e, bernoulli(e, 0.5)) {{ message v.x[src] aggregate sum }}
}}"""
NODE_COUNT = 4000


def build_feed():
    """Two graphs, in which each node has a self-loop and one neighbor."""
    nodes = np.arange(NODE_COUNT)
    index = np.hstack([np.stack([nodes, nodes ^ 1]), np.stack([nodes, nodes])])
    feed = {
        "v.x": np.stack([nodes, -nodes], axis=1).astype(np.float32),
        "e.w": np.append(nodes // 2, nodes + NODE_COUNT).astype(np.float32)[:, None],
        "e.index": index,
        "v.batch": nodes * 2 // NODE_COUNT,
        "global.count": np.array(2),
    }
    return feed, np.append(nodes ^ 1, nodes + NODE_COUNT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("draws"), RANDOM_OPS_SPEC)


def test_random_ops_match_distributions_and_are_equal_on_reverse_edges(model):
    feed, reverse = build_feed()
    torch.manual_seed(0)
    outputs = {name: x.numpy() for name, x in model.train()(feed).items()}
    assert (outputs["mode"] == 2).all()
    for values in (outputs["normal"], *np.split(outputs["edge_normal"], 2)):
        assert abs(values.mean()) < 0.07 and abs(values.std() - 1) < 0.05
    for values in (outputs["kept"], *np.split(outputs["edge_kept"], 2)):
        assert abs(values.mean() - 0.3) < 0.04
    for name in ("edge_normal", "edge_kept", "edge_shuffled"):
        np.testing.assert_array_equal(outputs[name], outputs[name][reverse])
    for name, original, graphs in (
        ("shuffled", feed["v.x"], feed["v.batch"]),
        ("edge_shuffled", feed["e.w"], np.tile(feed["v.batch"], 2)),
    ):
        assert (outputs[name] != original).mean() > 0.9
        for rows in (graphs == 0, graphs == 1):
            assert sorted(outputs[name][rows].tolist()) == sorted(original[rows].tolist())


def test_evaluation_and_onnx_are_deterministic(model, tmp_path):
    feed, _ = build_feed()
    gnnspec.export(model.eval(), tmp_path / "model.onnx")
    for outputs in (model(feed), Predictor(tmp_path / "model.onnx")(feed)):
        assert (outputs["mode"] == 3).all()
        assert not outputs["normal"].any() and not outputs["edge_normal"].any()
        assert outputs["kept"].all() and outputs["edge_kept"].all()
        np.testing.assert_array_equal(outputs["shuffled"], feed["v.x"])
        np.testing.assert_array_equal(outputs["edge_shuffled"], feed["e.w"])
        expected = feed["v.x"] + feed["v.x"][np.arange(NODE_COUNT) ^ 1]
        np.testing.assert_array_equal(outputs["messages"], expected)


def test_kernel_random_values_match_reference(tmp_path):
    body = """h = linear(v.x / 4000, 4)
      z = shuffle(h) + noise(h) * exp(h)
      output y = pass select(e, bernoulli(e, 0.5)) { message tanh(z[src] * z[dst]) aggregate sum }
    """
    model, results = compile_text(tmp_path, f"{GRAPH}model M {{ {body} }}").train(), []
    feed = {name: x for name, x in build_feed()[0].items() if name != "e.w"}
    for backend in ("literal", "kernels"):
        module, run_model = make_torch_runner(model, backend)
        torch.manual_seed(0)
        y = run_model(feed)["y"]
        results.append([y, *torch.autograd.grad(y.mean(), list(module.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("condition", "is_symmetric"),
    [
        ("e.w > 0", True),
        ("bernoulli(e, 0.5)", True),
        ("noise(e.w) > 0", True),
        ("norm(v.x[e.src] - v.x[e.dst]) < 2 * e.w", True),
        ("dot(v.x[e.src], v.x[e.dst]) > 0", True),
        ("degree(e)[e.src] > 1 and degree(e)[e.dst] > 1", True),
        ("v.x[e.src][0] + opposite(v.x[e.src][0]) > 0", True),
        ("v.x[e.src][0] > 0", False),
        ("v.x[e.src][0] - v.x[e.dst][0] > 0", False),
        ("(v.x[e.src][0] - v.x[e.dst][0]) ** 3 > 0", False),
        ("v.x[e.src][0] * v.x[e.dst][1] > 0", False),
        ("dropout(e.w) > 0", False),
        ("bernoulli(e, sigmoid(v.x[e.src][0]))", False),
    ],
)
def test_select_stays_undirected_only_under_a_symmetric_condition(
    tmp_path, condition, is_symmetric
):
    output = "output y = opposite(v.x[s.src]) - v.x[s.dst]"
    text = f"{GRAPH}model M {{ s = select(e, {condition})\n {output} }}"
    if not is_symmetric:
        with pytest.raises(SpecError, match="undirected edges"):
            compile_text(tmp_path, text)
        return
    model, (feed, _) = compile_text(tmp_path, text), build_feed()
    feed["v.x"] += 1
    y = model.train()({x.name: feed[x.name] for x in model.interface.inputs})["y"]
    assert len(y) and not y.any()


def test_user_definitions_shadow_random_and_training_builtins(tmp_path):
    text = f"""{GRAPH}layer noise(x) {{ return x + 1 }}
      const known = 2
      model M(training = 3) {{
        shuffle = noise(v.x)
        minimize = shuffle * known
        output bernoulli = minimize + training
      }}"""
    y = compile_text(tmp_path, text)({"v.x": torch.zeros(1, 2)})["bernoulli"]
    assert y.tolist() == [[5, 5]]
