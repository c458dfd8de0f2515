"""Time-axis rewrites apply only to matching patterns, and preserve outputs and gradients."""

import numpy as np
import pytest
import torch

from gnnspec.compiler.backends.onnx.passes.gates import merge_linear_sums, split_sliced_linears
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.fusion.kernels import partition_kernels
from gnnspec.compiler.passes.fusion.regions import Region
from gnnspec.inference.export.samples import FeedShape, generate_feed
from tests.support.backends import compile_text, make_runner, make_torch_runner

GRAPH = """graph {
  node v { x: float[time, 3], s: float, wide: float[3] }
  edge e: v -> v { w: float[time] }
}"""
DELAYED_LINEAR = "linear(concat(v.x, delay(v.x, 2), delay(v.x, 4)), 4)"
MAX_AGGREGATION = "pool(v.x[e.src] * e.w, max, to = dst)"
HEADS = "flatten(transpose(stack(v.x, tanh(v.x) * v.wide)) * v.s)"
OUTPUTS = {
    "convolved": f"tanh({DELAYED_LINEAR}) * v.s",
    "uneven": "linear(concat(v.x, delay(v.x, 1), delay(v.x, 3)), 4)",
    "final": f"last(layer_norm({DELAYED_LINEAR}))",
    "aggregated": f"last(concat({MAX_AGGREGATION}, v.wide, {HEADS}) + delay(delay(v.s * v.x[0])))",
    "normed": f"mean(softmax({HEADS} * 2), axis = time)",
}


def compile_outputs(directory, *names):
    torch.manual_seed(0)
    lines = "\n".join(f"output {name} = {OUTPUTS[name]}" for name in names)
    return compile_text(directory, f"{GRAPH}\nmodel M {{\n{lines}\n}}")


def list_optimized_nodes(directory, name):
    return optimize_program(compile_outputs(directory, name).program).list_nodes()


def test_only_uniform_delays_become_convolution(tmp_path):
    assert any(node.op == "convolve" for node in list_optimized_nodes(tmp_path, "convolved"))
    assert not any(node.op == "convolve" for node in list_optimized_nodes(tmp_path, "uneven"))


def test_unused_time_steps_are_pruned(tmp_path):
    assert [node.op for node in list_optimized_nodes(tmp_path, "final") if node.type.timed] == [
        "input"
    ]


def test_stepwise_ops_are_fused(tmp_path):
    _, units = partition_kernels(optimize_program(compile_outputs(tmp_path, "convolved").program))
    [region] = [unit for unit in units if isinstance(unit, Region)]
    assert [node.op for node in region.nodes] == ["add", "tanh"]


@pytest.mark.parametrize("backend", ["library", "kernels", "onnx-cpu", "onnx-tiles", "onnx-gpu"])
def test_rewrites_preserve_outputs_at_any_sequence_length(tmp_path, backend):
    model = compile_outputs(tmp_path, *(["convolved"] if backend == "kernels" else OUTPUTS))
    run_backend, run_reference = (
        make_runner(model, name, tmp_path) for name in (backend, "literal")
    )
    for nodes, edges, steps in [(7, 15, 1), (7, 15, 3), (7, 15, 9), (0, 0, 2)]:
        feed = generate_feed(model.interface, FeedShape("", nodes, edges, 1, steps))
        actual = run_backend(feed)
        for name, expected in run_reference(feed).items():
            np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("name", OUTPUTS)
def test_rewrites_preserve_gradients(tmp_path, name):
    model = compile_outputs(tmp_path, name).double()
    feed = generate_feed(model.interface, FeedShape("", 7, 15, 1, 6))
    x = feed["v.x"] = torch.tensor(feed["v.x"], dtype=torch.float64, requires_grad=True)
    gradients = []
    for backend in ("library", "literal"):
        module, run = make_torch_runner(model, backend)
        leaves = [x, *module.double().parameters()]
        gradients.append(torch.autograd.grad(run(feed)[name].exp().sum(), leaves))
    torch.testing.assert_close(*gradients)


CELL = """model M {{
  memory = concat(v.wide, linear(v.wide, 32))
  total = 0
  scan {{
    h, c = lstm_cell(v.x, memory[3:19], memory[19:])
    total += {read}
    memory = concat(v.x - memory[:3], h, c)
  }}
  output steps = h
  output final = concat(memory, total)
}}"""


@pytest.mark.parametrize(("read", "states"), [("sum(c)", 4), ("sum(memory)", 2)])
@pytest.mark.parametrize("backend", ["library", "onnx-cpu"])
def test_sliced_scan_state_is_unpacked(tmp_path, read, states, backend):
    model = compile_text(tmp_path, GRAPH + CELL.format(read=read))
    [scan] = [node for node in optimize_program(model.program).list_nodes() if node.op == "scan"]
    assert scan.attrs[1] == states
    feed = generate_feed(model.interface, FeedShape("", 7, 15, 1, 4))
    actual, expected = (make_runner(model, name, tmp_path)(feed) for name in (backend, "literal"))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, strict=True)


def test_each_gate_is_one_matmul_in_onnx(tmp_path):
    program = optimize_program(compile_text(tmp_path, GRAPH + CELL.format(read="sum(c)")).program)
    loop_body = [
        n
        for n in split_sliced_linears(merge_linear_sums(program)).list_nodes()
        if n.loop is not None
    ]
    assert [n.args[1].shape for n in loop_body if n.op == "linear"] == [(16, 19)] * 4
    assert not any(n.op == "slice" for n in loop_body)
