"""The vector, angle and reduction built-ins against PyTorch, with their gradients."""

import numpy as np
import pytest
import torch

from gnnspec.errors import InputError
from tests.support.backends import compile_text, make_runner

GRAPH = """graph {
  node v { a: float[3], b: float[3], m: float[2, 3, 4], s: float[time, 2], codes: int[2] }
  node w { kind: class[3], size: class[5] }
}"""
CASES = {
    "cross(v.a, v.b)": lambda a, b, m, s: torch.linalg.cross(a, b),
    "cross(v.m, v.m * v.m, axis = 1)": lambda a, b, m, s: torch.linalg.cross(m, m * m, dim=2),
    "outer(v.a, v.b[:2])": lambda a, b, m, s: a[:, :, None] * b[:, None, :2],
    "eye(3) * v.a": lambda a, b, m, s: torch.diag_embed(a),
    "atan2(v.a, v.b)": lambda a, b, m, s: torch.atan2(a, b),
    "acos(tanh(v.a))": lambda a, b, m, s: torch.acos(a.tanh()),
    "round(v.a) * v.a": lambda a, b, m, s: a.round() * a,
    "logsumexp(v.m * 50) / 50": lambda a, b, m, s: (m * 50).logsumexp(-1) / 50,
    "pool(v.a, logsumexp)": lambda a, b, m, s: a.logsumexp(0, keepdim=True),
    "sum(v.m, axis = [0, 2])": lambda a, b, m, s: m.sum((1, 3)),
    "max(v.m, axis = [2, 1], keep = true)": lambda a, b, m, s: m.amax((2, 3), keepdim=True),
    "std(v.m, axis = [0, 1, 2])": lambda a, b, m, s: m.std((1, 2, 3), correction=0)[:, None],
    "var(v.s, axis = [time, 0])": lambda a, b, m, s: s.var((1, 2), correction=0)[:, None],
    "norm(v.m, axis = 1)": lambda a, b, m, s: m.norm(dim=2, keepdim=True),
}
ANGLES = ["atan2(v.a, v.b)", "acos(tanh(v.a))", "round(v.a) * v.a", "cross(v.a, v.b)"]


@pytest.mark.parametrize("backend", ["library", "onnx-cpu", "kernels", "triton"])
def test_values_and_gradients_match_pytorch(tmp_path, backend):
    cases = ANGLES if backend in ("kernels", "triton") else list(CASES)
    variables = {text: next(name for name in "amsb" if f"v.{name}" in text) for text in cases}
    lines = [
        f"output y{number} = {text}\noutput g{number} = grad(y{number}, v.{name})"
        for number, (text, name) in enumerate(variables.items())
    ]
    model = compile_text(tmp_path, GRAPH + "\nmodel M {\n" + "\n".join(lines) + "\n}")
    rng = np.random.default_rng(0)
    shapes = {"a": (3,), "b": (3,), "m": (2, 3, 4), "s": (5, 2)}
    values = {name: np.float32(rng.normal(size=(9, *shape))) for name, shape in shapes.items()}
    values["a"][:2], values["b"][:2] = [[0.5, 1.5, -2.5], [0, 0, 1]], [[0, -1, 0], [-1, 2, 1]]
    feed = {f"v.{name}": x for name, x in values.items()}
    feed |= {"v.batch": np.zeros(9, np.int64), "global.count": np.array(1)}
    feed = {x.name: feed[x.name] for x in model.interface.inputs}
    actual = make_runner(model, backend, tmp_path)(feed)
    inputs = {name: torch.tensor(x).double().requires_grad_() for name, x in values.items()}
    for number, (text, name) in enumerate(variables.items()):
        expected = CASES[text](**inputs)
        [gradient] = torch.autograd.grad(expected.sum(), inputs[name])
        for key, reference in ((f"y{number}", expected.detach()), (f"g{number}", gradient)):
            np.testing.assert_allclose(actual[key], reference, 1e-5, 1e-5, err_msg=text)


def test_angles_have_finite_gradients_at_singular_points(tmp_path):
    body = "output y = acos(v.a) + atan2(v.b, v.b)\noutput g = grad(y, v.a) + grad(y, v.b)"
    model = compile_text(tmp_path, f"{GRAPH}\nmodel M {{\n{body}\n}}")
    outputs = model({"v.a": torch.tensor([[1.0, -1, 0]]), "v.b": torch.zeros(1, 3)})
    np.testing.assert_allclose(outputs["y"], [[0, np.pi, np.pi / 2]])
    np.testing.assert_array_equal(outputs["g"], [[0, 0, -1]])


@pytest.mark.parametrize("backend", ["library", "onnx-cpu"])
def test_embedding_accepts_class_vector(tmp_path, backend):
    body = """output own = embed(v.codes, 4, classes = [7, 9])
      output tokens = embed(v.codes, 4, classes = 9)
      output pair = embed([w.kind, w.size], 4)"""
    model = compile_text(tmp_path, f"{GRAPH}\nmodel M {{\n{body}\n}}")
    tables = {name: x.numpy() for name, x in model.state_dict().items()}
    feed = {"v.codes": np.array([[6, 8]]), "w.kind": np.array([2]), "w.size": np.array([4])}
    run = make_runner(model, backend, tmp_path)
    outputs = run(feed)
    for name, (first, second) in {"own": (6, 8), "pair": (2, 4)}.items():
        rows = tables[f"{name}_embed.weight_1"][first], tables[f"{name}_embed.weight_2"][second]
        np.testing.assert_array_equal(outputs[name][0], rows)
    np.testing.assert_array_equal(outputs["tokens"][0], tables["tokens_embed.weight"][[6, 8]])
    with pytest.raises(InputError, match=r"`v.codes\[0\]` must be in the range 0 to 6"):
        run(feed | {"v.codes": np.array([[7, 0]])})


def test_user_definitions_shadow_built_ins(tmp_path):
    text = """const radius = 2
    layer outer(grad) { return grad * radius }
    model M(round = 3) {
      nearest = outer(v.a)
      output displacement = nearest + round
    }"""
    outputs = compile_text(tmp_path, f"{GRAPH}\n{text}")({"v.a": torch.ones(1, 3)})
    assert outputs["displacement"].tolist() == [[5, 5, 5]]
