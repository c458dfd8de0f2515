"""Language semantics, checked against precomputed values and PyTorch references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gnnspec
from tests.support.backends import BACKENDS, compile_text, make_runner

GRAPH = "graph { node v { x: float } edge e: v -> v { x: float } global { x: float } }\n"
FEED = {
    "v.x": [1.0, 2.0, 4.0],
    "e.x": [10.0, 20.0, 30.0],
    "e.index": [[0, 0, 1], [1, 1, 2]],
    "global.x": [100.0],
    "v.batch": [0, 0, 0],
    "v.count": 3,
    "global.count": 1,
}


def evaluate_model(directory, body, **overrides):
    model = compile_text(directory, GRAPH + body, **overrides)
    return model(FEED)["y"].flatten().tolist()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("output y = v.x[e.src] - v.x[e.dst]", [-1, -1, -2]),
        ("output y = pool(e.x, sum, to = src)", [30, 30, 0]),
        ("output y = pool(e.x, [min, max])", [10, 30]),
        ("output y = v.x + global.x", [101, 102, 104]),
        ("output y = pass reverse(e) { message e.x * v.x[src] aggregate sum }", [60, 120, 0]),
        ("output y = degree(undirected(e))", [1, 2, 1]),
        ("output y = degree(compose(e, e))", [0, 0, 1]),
        ("output y = pool(on(e.x, self_loops(e), fill = v.x), sum, to = dst)", [1, 32, 34]),
        ("output y = rank(v.x)", [2, 1, 0]),
        ("output y = count(between(e, select(v, v.x > 1)))", [1]),
        ("output y = pool([e.x, v.x[self_loops(e).src]], sum, to = dst)", [1, 34, 36]),
        ("h = v.x  repeat 3 { h = 2 * h }  output y = h", [8, 16, 32]),
        ("h = v.x  for k in [1, 2, 3] { if k != 2 { h += k } }  output y = h", [5, 6, 8]),
        ("h = v.x  m = pass e { h = 0  message e.x aggregate sum }  output y = h", [1, 2, 4]),
        ("output y = -v.x ** 2", [-1, -4, -16]),
        ("output y = global.x + linspace(1, 2, 3)", [101, 101.5, 102]),
        ("output y = v.x * cos(pi)", [-1, -2, -4]),
        ("h = v.x  for i, k in enumerate(range(3, 5)) { h += i * k }  output y = h", [5, 6, 8]),
    ],
)
def test_output_matches_expected_value(tmp_path, lines, expected):
    assert evaluate_model(tmp_path, f"model M {{ {lines} }}") == expected


ORDERED = """model M(schedule = [v, e]) {
  repeat 1 {
    order schedule
    incoming = pool(e.x, sum, to = dst)
    v.x += incoming
    e.x += v.x[dst]
  }
  output y = concat(pool(v.x, sum), pool(e.x, sum))
}"""


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("[v, e]", [67, 158]), ("[e, v]", [75, 68]), ("[[v, e]]", [67, 68])],
)
def test_order_determines_which_state_is_read(tmp_path, schedule, expected):
    assert evaluate_model(tmp_path, ORDERED, schedule=schedule) == expected


BUILT_INS = {
    "layer_norm(x)": lambda x: F.layer_norm(x, [6]),
    "normalize(x, p = 1)": lambda x: F.normalize(x, p=1),
    "log_softmax(x)": lambda x: x.log_softmax(1),
    "gelu(x) + silu(x) + elu(x) + softplus(x)": lambda x: (
        F.gelu(x) + F.silu(x) + F.elu(x) + F.softplus(x)
    ),
    "clamp(x, -0.5, 0.2)[1:-1]": lambda x: x.clamp(-0.5, 0.2)[:, 1:-1],
    "std(x)": lambda x: x.std(1, correction=0, keepdim=True),
    "max(reshape(x, [2, 3]), axis = 0)": lambda x: x.view(-1, 2, 3).amax(1),
    "reshape(x, [2, 3]) @ transpose(reshape(x, [2, 3]))": lambda x: (
        x.view(-1, 2, 3) @ x.view(-1, 2, 3).mT
    ),
    "where(x > 0 and not x > 1, sin(x), x ** 3)": lambda x: torch.where(
        (x > 0) & (x <= 1), x.sin(), x**3
    ),
}


@pytest.mark.parametrize("backend", ["literal", "library", "kernels", "onnx-cpu"])
def test_builtins_match_pytorch(tmp_path, backend):
    outputs = " ".join(f"output y{i} = {text}" for i, text in enumerate(BUILT_INS))
    spec = f"graph {{ node v {{ x: float[6] }} }} model M {{ x = v.x {outputs} }}"
    x = torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    actual = make_runner(compile_text(tmp_path, spec), backend, tmp_path)({"v.x": x})
    for index, (text, reference) in enumerate(BUILT_INS.items()):
        np.testing.assert_allclose(actual[f"y{index}"], reference(x), atol=1e-5, err_msg=text)


def get_weight_shapes(directory, body, **overrides):
    model = compile_text(directory, GRAPH + body, **overrides)
    return {name: tuple(weight.shape) for name, weight in model.state_dict().items()}


def test_iterations_have_separate_weights_unless_shared(tmp_path):
    body = "model M {{ h = v.x repeat 3 {} {{ h = linear(h, 1) }} output y = h }}"
    assert len(get_weight_shapes(tmp_path, body.format(""))) == 6
    assert len(get_weight_shapes(tmp_path, body.format("shared"))) == 2


def test_weight_names_are_stable_under_unrelated_edits(tmp_path):
    body = """model M(schedule = [v, e]) {{
      {}
      repeat 2 {{
        order schedule
        v.x += linear(concat(v.x, pool(e.x, sum, to = dst)), 1)
        e.x += mlp(concat(e.x, v.x[src], v.x[dst]), [5, 1])
      }}
      output y = linear(v.x, 3)
    }}"""
    first = get_weight_shapes(tmp_path, body.format(""))
    assert first["y_linear.weight"] == (3, 1)
    assert get_weight_shapes(tmp_path, body.format("# A comment\n unused = v.x + 1")) == first
    assert get_weight_shapes(tmp_path, body.format(""), schedule="[e, v]") == first
    assert get_weight_shapes(tmp_path, body.format(""), optimize=False) == first


def test_keywords_are_contextual(tmp_path):
    spec = """graph { node order { total: float } node model edge update: order -> model }
    model M { order.h = order.total * 2  output message = pool(order.h[update.src], sum, to = dst) }
    """
    feed = {"order.total": [3.0], "model.count": 2, "update.index": [[0], [1]]}
    assert compile_text(tmp_path, spec)(feed)["message"].tolist() == [[0], [6]]


def test_accepts_bom_and_crlf(tmp_path):
    text = f"# Café\n{GRAPH}model M {{\n\toutput y = v.x * 2\n}}\n".replace("\n", "\r\n")
    (tmp_path / "windows.gnn").write_bytes(text.encode("utf-8-sig"))
    assert gnnspec.compile(tmp_path / "windows.gnn")(FEED)["y"].tolist() == [[2], [4], [8]]


def test_emitted_code_escapes_names_and_strings(tmp_path):
    message = "''' \"\"\" ); raise SystemExit # \\ {x}"
    escaped = message.replace("\\", "\\\\").replace('"', '\\"')
    spec = f"""graph {{ node self {{ import: float }} }}
    model Model {{
      torch = self.import + 1
      lambda = linear(torch, 1) * 0
      __class__ = torch + lambda
      ｆｅｅｄ = __class__ * __class__
      require(ｆｅｅｄ < 10, "{escaped}")
      output forward = ｆｅｅｄ + torch
    }}"""  # noqa: RUF001
    model = compile_text(tmp_path, spec)
    assert model({"self.import": [1.0]})["forward"].tolist() == [[6]]
    with pytest.raises(gnnspec.InputError) as caught:
        model({"self.import": [5.0]})
    assert str(caught.value) == message


@pytest.mark.parametrize(
    ("line", "x"), [("h = log(h - 3)", [1.0, 5.0]), ("h = sqrt(h - 1)", [1.0, 5.0])]
)
def test_locates_first_nan_in_forward_or_backward_pass(tmp_path, line, x):
    spec = f"{GRAPH}model M {{\nh = v.x * param([1], init = ones)\n{line}\noutput y = tanh(h)\n}}"
    assert compile_text(tmp_path, spec).find_non_finite({"v.x": x}).line == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_class_subscript_indexes_table(tmp_path, backend):
    spec = """graph { node v { x: float[2] } edge e: v -> v { kind: class[3] } }
    model M {
      maps = param([3, 2, 2])
      sent = [1, 10, 100][e.kind] * (v.x[e.src] @ maps[e.kind])
      output y = pool(sent, sum, to = dst)
    }"""
    model, x = compile_text(tmp_path, spec), torch.randn(2, 2)
    feed = {"v.x": x, "e.index": torch.tensor([[0, 1, 0], [1, 0, 1]]), "e.kind": [2, 1, 0]}
    maps = next(model.parameters()).detach()
    expected = torch.stack([10 * x[1] @ maps[1], x[0] @ (100 * maps[2] + maps[0])])
    np.testing.assert_allclose(
        make_runner(model, backend, tmp_path)(feed)["y"], expected, atol=1e-4
    )
