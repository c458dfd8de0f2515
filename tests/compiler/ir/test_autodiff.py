"""Every VJP against float64 autograd, to second order."""

from dataclasses import replace

import pytest
import torch

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import NotDifferentiableError, build_gradients
from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.registry import OPS, Trait, make_node
from gnnspec.compiler.ir.transform import prune_unused_sequences
from gnnspec.compiler.ir.verifier import verify_nodes
from gnnspec.compiler.passes import optimize_for_backend
from gnnspec.compiler.passes.fusion.kernels import partition_kernels
from gnnspec.nn import build_module
from tests.support.backends import compile_text

GRAPH = """graph {
  node v { x: float[4], series: float[time, 4], kind: class[3], wide: float[256] }
  edge e: v -> v { w: float[4] }
}
"""
SOURCES = ("v.x", "v.series", "e.w")
UNARY = "abs exp log sqrt rsqrt sin cos erf tanh sigmoid softplus".split()  # noqa: SIM905
BODIES = {
    **{name: f"output y = {name}(v.x)" for name in UNARY},
    **{name: f"output y = {name}(v.x - 1) * v.x" for name in ("relu", "leaky_relu", "elu")},
    "arithmetic": "output y = -(v.x - param([4])) * v.x / (v.x[0] + param([1], init = ones))",
    "atan": "output y = atan2(v.x - 1, v.x[0] + 1)",
    "pow": "output y = v.x ** 2.5 + v.x ** param([4]) + 2 ** v.x + v.x ** 0",
    "extrema": "output y = maximum(v.x, v.x[1]) * minimum(v.x, 1) * where(v.x > 1, v.x, v.x[0])",
    "piecewise_constant": "output y = v.x * (floor(v.x) + ceil(v.x) + sign(v.x) + detach(v.x))",
    "layout": "output y = concat(flatten(transpose(reshape(v.x, [2, 2])))[1:], v.x[0] * v.x)",
    "axis_reductions": "m = reshape(v.x, [2, 2]) output y = sum(m, 0) * max(m) * min(m, 0)",
    "expand": "output y = on(e.w, self_loops(e), fill = v.x[0])",
    "linear": "output y = tanh(linear(reshape(v.x, [2, 2]), 3))",
    "matmul": "m = reshape(v.x, [2, 2]) output y = param([3, 2]) @ (m @ m) @ param([2, 5])",
    "table_gather": "output y = embed(v.kind, 4) * v.x",
    "embed": "output y = embed(v.kind, 4) * v.x * sum(one_hot(v.kind))",
    "segments": "output y = pass e { message v.x[src] * e.w aggregate [sum, max, min, std] }",
    "softmax": "output y = pass e { message softmax(e.w, per = dst) * v.x[src] aggregate sum }",
    "pool": "output y = pool(v.x * v.x, mean) * pool(e.w, max) * on(param([4]), v)",
    "reverse": "output y = pass reverse(e) { message e.w * v.x[src] aggregate sum }",
    "self_loops": "s = self_loops(e) output y = on(e.w, s, fill = v.x) * v.x[s.src]",
    "select": "output y = on(v.x, select(v, rank(v.x[0]) < 3)) ** 2",
    "time": "output y = last(delay(v.series, 2) * v.x) * last(v.series) * mean(v.series, time)",
    "convolve": "output y = tanh(linear(concat(v.series, delay(v.series)), 2))",
    "dropout": "output y = dropout(v.x * v.x, 0.4) * v.x * dropout(param([4]), 0.3)",
    "batch_norm": "output y = batch_norm(v.x * v.x) * v.x",
    "scan": """h = v.x  scan {
        z = tanh(linear(h, 4) * v.series + v.x)
        h = pass e { message z[src] * e.w aggregate sum }
      } output y = z * h""",
    "converge": """h = zeros([4])  converge(tolerance = 1e-13, rounds = 200) {
        h = tanh(v.x + 0.3 * pass e { message h[src] * e.w aggregate mean })
      } output y = h""",
    "split": "output y = linear(v.wide, 4) * linear(v.wide, 4) * v.x",
    "grouped": """h = tanh(linear(v.x, 12))  m = pool(outer(h, h), mean) / 4
      output y = (h @ m)[e.src] @ param([3, 12, 12])[v.kind[e.dst]] + h[e.dst] @ m""",
    "fused_time": "output y = tanh(v.series * 2) + v.series",
}
LOWERED = ("convolve", "grouped", "split", "fused_time", "table_gather")
"""The cases whose ops only passes create."""


def make_feed():
    generator = torch.Generator().manual_seed(0)
    shapes = {"v.x": (5, 4), "v.series": (5, 3, 4), "e.w": (7, 4), "v.wide": (5, 256)}
    feed = {name: torch.rand(s, generator=generator).double() + 0.5 for name, s in shapes.items()}
    index = torch.tensor([[0, 1, 2, 2, 3, 0, 4], [1, 1, 1, 3, 3, 3, 0]])
    structure = {"e.index": index, "v.batch": torch.zeros(5, dtype=torch.int64), "global.count": 1}
    return feed | structure | {"v.kind": torch.tensor([0, 2, 2, 1, 0])}


def build_case(directory, name):
    """The program, with its first and second derivatives as further outputs."""
    program = compile_text(directory, f"{GRAPH}model M {{ {BODIES[name]} }}").program
    if name in LOWERED:
        program = optimize_for_backend(program)
        program = program if name in LOWERED[:2] else partition_kernels(program)[0]
    sources = {
        node: node.attrs.name if node.op == "input" else program.weights[node.attrs.number].name
        for node in sort_topologically(program.roots)
        if (node.op == "input" and node.attrs.name in SOURCES)
        or (node.op == "weight" and program.weights[node.attrs.number].learned)
    }
    outputs = dict(program.outputs)
    with program.arena.activate():
        # The seed cos(y) makes the objective sum(sin(y)), whose second derivative is not zero.
        results = [outputs["y"]]
        for order in (1, 2):
            gradients = build_gradients([(y, make_node("cos", y)) for y in results], sources)
            results = prune_unused_sequences(list(gradients.values()))
            outputs |= {f"{order} {sources[x]}": g for x, g in zip(gradients, results, strict=True)}
    verify_nodes(list(outputs.values()))
    return replace(program, outputs=outputs), sources.values()


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("name", BODIES)
def test_gradients_match_autograd_to_second_order(tmp_path, name, is_training):
    torch.manual_seed(0)
    program, source_names = build_case(tmp_path, name)
    model = build_module(program, optimize=False).double().train(is_training)
    feed = make_feed()
    tensors = dict(model.named_parameters()) | {x: feed[x].requires_grad_() for x in SOURCES}
    outputs = model(feed)
    results = [outputs["y"]]
    for order in (1, 2):
        objective = sum(y.sin().sum() for y in results)
        expected = torch.autograd.grad(
            objective,
            [tensors[x] for x in source_names],
            retain_graph=True,
            materialize_grads=True,
        )
        results = [outputs[f"{order} {x}"] for x in source_names if f"{order} {x}" in outputs]
        assert any(gradient.abs().max() > 1e-3 for gradient in expected)
        for source, gradient in zip(source_names, expected, strict=True):
            actual = outputs.get(f"{order} {source}", torch.zeros_like(gradient))
            torch.testing.assert_close(actual, gradient, rtol=1e-9, atol=1e-9)


def test_the_cases_cover_every_vjp(tmp_path):
    covered = set()
    for name in BODIES:
        outputs = build_case(tmp_path, name)[0].outputs
        differentiated = [x for key, x in outputs.items() if not key.startswith("2")]
        covered |= {node.op for node in sort_topologically(differentiated)}
    assert {name for name, op in OPS.items() if op.vjp} - covered == set()


def test_every_float_op_has_a_vjp_or_no_gradient():
    missing = {
        name for name, op in OPS.items() if not op.vjp and Trait.ZERO_GRADIENT not in op.traits
    }
    assert missing.isdisjoint(ELEMENTWISE)
    assert not {name for name in missing if Trait.ROWWISE in OPS[name].traits}


def test_lstm_aggregation_is_reported_as_not_differentiable(tmp_path):
    text = GRAPH + "model M { output y = pass e { message v.x[src] aggregate lstm(3) } }"
    program = compile_text(tmp_path, text).program
    y = program.outputs["y"]
    inputs = {node for node in sort_topologically([y]) if node.op == "input"}
    with program.arena.activate(), pytest.raises(NotDifferentiableError, match="lstm"):
        build_gradients([(y, builder.fill(1, y.type))], inputs)
