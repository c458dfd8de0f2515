"""Triton kernels against the float64 reference: on a GPU, or else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gnnspec.inference.export.samples import FeedShape, generate_feed
from gnnspec.kernels import KernelFallbackError, force_kernels
from gnnspec.kernels.triton import (
    compilation,
    elementwise,
    launch,
    partitions,
    stages,
    verification,
)
from tests.compiler.programs import ProgramGenerator
from tests.support.backends import TRITON_DEVICE, build_reference_model, compile_text, use_triton

GRAPH = "graph { node v { x: float[20], kind: class[3] } edge e: v -> v { x: float[6] } }\n"
BODIES = {
    "reducers": "output y = pass e { message v.x[src] aggregate [sum, mean, max, min, std] }",
    "edge_products": """output y = pass e {
          message tanh(linear(silu(linear(e.x, 24) * linear(v.x, 24)[src]), 3)) aggregate sum }""",
    "maximum_of_products": """output y = pass e {
          message layer_norm(mlp(concat(v.x[src], v.x[dst]), [18, 18])) aggregate max }""",
    "edge_state": """m = linear(e.x, 80)  h = linear(v.x, 80)
        m += layer_norm(mlp(concat(m, h[e.src], h[e.dst]), [80, 80], silu))
        output y = linear(concat(h, pool(m, sum, to = dst)), 300)  output z = m""",
    "layout": """m = transpose(reshape(v.x[e.src], [4, 5]))
        output y = pool(concat(flatten(m)[3:11], sum(m, 0), max(m) * e.x[0]), sum, to = dst)""",
    "recurrent": "output y = gru_cell(pool(e.x, mean, to = dst), v.x)",
    "classes_and_dropout": """h = dropout(embed(v.kind, 20) * v.x, 0.3)
        output y = pass e { message dropout(sin(h[src]) * cos(h[dst]), 0.5) aggregate sum }""",
    "pooling": "output y = linear(pool(v.x * pool(v.x, mean), [sum, max]), 2)",
}
ATTENTION_BODIES = {
    "attention": """h = reshape(linear(v.x, 15), [3, 5])
        output y = flatten(pass self_loops(e) {
          score = dot(leaky_relu(h[src] + h[dst], 0.2), param([3, 5]))
          message softmax(score, per = dst) * h[src]
          aggregate sum
        }) + param([15])""",
    "dot_product_attention": """q = linear(v.x, 8)  k = linear(v.x, 8)  output y = pass e {
          message softmax(dot(q[dst], k[src]), per = dst) * v.x[src] aggregate sum }""",
}
SHAPES = (FeedShape("hubs and empty groups", 23, 190, 3, 1), FeedShape("no edges", 4, 0, 2, 1))
SEEDS = range(int(os.environ.get("FIRST_SEED", "0")), int(os.environ.get("TRITON_SEEDS", "8")))

pytestmark = [pytest.mark.gpu] if TRITON_DEVICE == "cuda" else []


def compute_results(module, feed):
    """The outputs, and the gradients of every float input and weight."""
    dtype = next(module.buffers()).dtype
    feed = {name: torch.tensor(x, device=TRITON_DEVICE) for name, x in feed.items()}
    leaves = {
        name: x.to(dtype).requires_grad_() for name, x in feed.items() if x.is_floating_point()
    }
    torch.manual_seed(0)
    outputs = module(feed | leaves)
    weights = (torch.arange(y.numel(), device=y.device).view_as(y).cos() for y in outputs.values())
    loss = sum((y * weight).sum() for y, weight in zip(outputs.values(), weights, strict=True))
    leaves |= dict(module.named_parameters())
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}


def build_model(directory, text):
    torch.manual_seed(0)
    model = compile_text(directory, text)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.to(TRITON_DEVICE)


def assert_matches_reference(model, shapes, tolerance, autocast_dtype=None):
    reference = build_reference_model(model).to(TRITON_DEVICE).double()
    for shape in shapes:
        feed = generate_feed(model.interface, shape, 0)
        autocast = torch.autocast(TRITON_DEVICE, autocast_dtype, enabled=bool(autocast_dtype))
        with use_triton(), autocast:
            actual = compute_results(model, feed)
        for name, expected in compute_results(reference, feed).items():
            error = (actual[name].double() - expected).norm()
            assert error <= tolerance * max(1.0, expected.norm()), name


@pytest.mark.parametrize("name", BODIES)
def test_outputs_and_gradients_match_float64(tmp_path, name):
    model = build_model(tmp_path, f"{GRAPH}model M {{ {BODIES[name]} }}")
    assert_matches_reference(model, SHAPES, 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_match_float64(tmp_path, seed):
    model = build_model(tmp_path, ProgramGenerator(seed).generate_program())
    assert_matches_reference(model, SHAPES, 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.06), (torch.float16, 0.02)])
@pytest.mark.parametrize("name", ["edge_products", "edge_state"])
def test_autocast_runs_in_kernels(tmp_path, name, dtype, tolerance):
    model = build_model(tmp_path, f"{GRAPH}model M {{ {BODIES[name]} }}")
    assert_matches_reference(model, SHAPES[:1], tolerance, dtype)


@pytest.fixture
def launches(monkeypatch):
    """Each stage that runs, with its kernel and the number of rows or edges that it covers."""
    records, run_stage = [], launch.TritonKernel._run_stage

    def record_stage(kernel, stage, sources, row_count, state):
        records.append((stage, sources[0], row_count))
        run_stage(kernel, stage, sources, row_count, state)

    monkeypatch.setattr(launch.TritonKernel, "_run_stage", record_stage)
    return records


def has_edge_result(stage, min_width=1):
    results = (x for x in stage.results if x.domain and x.type.width >= min_width)
    return any(x.domain.attrs.name == "edges" for x in results)


@pytest.mark.parametrize("name", ATTENTION_BODIES)
def test_attention_has_three_edge_loops_and_stores_no_edge_tensor(tmp_path, launches, name):
    model = build_model(tmp_path, f"{GRAPH}model M {{ {ATTENTION_BODIES[name]} }}")
    assert_matches_reference(model, SHAPES, 1e-5)
    launched_stages = {stage for stage, _, _ in launches}
    # One loop forward, and one by each endpoint backward.
    assert sum(stage.kind == "segment" for stage in launched_stages) == 3
    assert not any(map(has_edge_result, launched_stages))


def test_wide_products_run_one_program_for_each_column_block(tmp_path, launches):
    body = """h = reshape(dropout(tanh(linear(v.x, 256)), 0.2), [4, 64]) * reshape(v.x[:4], [4, 1])
        output y = linear(flatten(h), 2)"""
    model = build_model(tmp_path, f"{GRAPH}model M {{ {body} }}")
    assert_matches_reference(model, [FeedShape("two tiles", 130, 0, 1, 1)], 1e-5)
    sources = [source for _, source, _ in launches]
    assert max(source.block_count for source in sources) > 1
    # The backward kernel recomputes one product, and multiplies the gradient in another.
    assert max(source.text.count("multiply_rows") for source in sources) == 2


def test_long_products_match_float64(tmp_path, launches):
    body = "output y = linear(tanh(v.x[0] * param([520])), 3)"
    model = build_model(tmp_path, f"{GRAPH}model M {{ {body} }}")
    assert_matches_reference(model, SHAPES[1:], 1e-5)
    assert any('"tf32x3", True)' in source.text for _, source, _ in launches)


def test_maximum_of_products_stores_no_edge_tensor_in_the_forward_pass(tmp_path, launches):
    model = build_model(tmp_path, f"{GRAPH}model M {{ {BODIES['maximum_of_products']} }}")
    with use_triton():
        assert model(generate_feed(model.interface, SHAPES[0], 0))["y"].requires_grad
    assert launches
    assert not any(has_edge_result(stage) for stage, _, _ in launches)


def test_temporary_edge_tensors_are_limited_to_a_partition(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(partitions, "_MIN_PARTITION_ELEMENTS", 1)
    monkeypatch.setattr(partitions, "_MIN_EDGES_PER_GROUP", 2)
    monkeypatch.setattr(stages, "MAX_INLINE_WEIGHT_LANES", 16 * 32)
    body = """hidden = tanh(linear(e.x, 20) * v.x[e.src] + v.x[e.dst])
        m = linear(hidden, 20)
        output y = pool(m, max, to = dst) * v.x
        output z = sum(m) + pool(e.x[0], mean, to = dst)[e.dst]"""
    model = build_model(tmp_path, f"{GRAPH}model M {{ {body} }}")
    shape = FeedShape("several partitions", 16, 100, 1, 1)
    assert_matches_reference(model, [shape], 1e-5)
    edge_counts = [count for stage, _, count in launches if has_edge_result(stage, min_width=20)]
    max_degree = np.bincount(generate_feed(model.interface, shape, 0)["e.index"][1]).max()
    assert max(edge_counts) <= 2 * 16 + max_degree < 100


@pytest.mark.parametrize("defect", ["{0} * 1.01", "tl.no_such_function({0})"])
def test_a_faulty_kernel_is_reported_and_not_used(tmp_path, monkeypatch, defect):
    monkeypatch.setitem(elementwise.LOWERINGS, "relu", defect)
    monkeypatch.setenv("GNNSPEC_KERNELS", "triton")
    text = (
        GRAPH + "model M { output y = pass e { message relu(v.x[src] - v.x[dst]) aggregate sum } }"
    )
    x = torch.tensor([[1.0] * 20, [3.0] * 20])
    feed = {"v.x": x, "e.index": torch.tensor([[0, 1], [1, 0]])}
    with pytest.warns(verification.KernelWarning, match="forward GPU kernel is disabled"):
        assert build_model(tmp_path, text)(feed)["y"][:, 0].tolist() == [2, 0]
    with force_kernels(True), pytest.raises(KernelFallbackError):
        build_model(tmp_path, text)(feed)


def test_a_faulty_backward_kernel_falls_back_to_autograd(tmp_path, monkeypatch):
    monkeypatch.setitem(elementwise.LOWERINGS, "cos", "{0}")
    monkeypatch.setenv("GNNSPEC_KERNELS", "triton")
    model = build_model(tmp_path, GRAPH + "model M { output y = sin(v.x) * 2 }")
    x = torch.ones(3, 20, requires_grad=True)
    with pytest.warns(verification.KernelWarning, match="backward GPU kernel is disabled"):
        model({"v.x": x})["y"].sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="the other tests compile for this GPU")
def test_library_kernels_compile_without_spills():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.resource_usage"]
    root = Path(compilation.__file__).parents[3]
    output = subprocess.check_output(command, env=environment, cwd=root, text=True)
    records = [json.loads(line) for line in output.splitlines()]
    assert {record["architecture"] for record in records} == {80, 90}
    assert {record["kind"] for record in records} == {"map", "gemm", "segment"}
    assert all(8 <= record["registers"] <= 255 for record in records)
    assert [record for record in records if record["stack_bytes"]] == []


@pytest.mark.gpu
def test_reduction_at_in_degree_of_one_million_is_accurate_and_deterministic(tmp_path):
    body = "output y = pass e { message softmax(e.x[0], per = dst) * v.x[src] aggregate sum }"
    model = build_model(
        tmp_path, f"{GRAPH}model M {{ {body} output z = pool(e.x, mean, to = dst) }}"
    )
    index = torch.randint(1000, (2, 1_500_000))
    index[1, :1_000_000] = 7
    feed = {"v.x": torch.randn(1000, 20), "e.x": torch.randn(1_500_000, 6), "e.index": index}
    feed["e.x"][:, 1] = 0.1
    feed = {name: x.numpy() for name, x in feed.items()}
    with use_triton():
        first, second = (compute_results(model, feed) for _ in range(2))
    expected = compute_results(build_reference_model(model).cuda().double(), feed)
    assert abs(first["z"][7, 1] - 0.1) < 1e-6
    for name, x in expected.items():
        assert torch.equal(first[name], second[name]), name
        assert (first[name] - x).norm() <= 1e-5 * x.norm(), name


@pytest.mark.gpu
def test_supports_offsets_beyond_int32_range(tmp_path):
    graph = "graph { node v { x: float[1024] } edge e: v -> v }"
    body = "output y = pass e { message v.x[src] aggregate sum } * 2"
    model, count = build_model(tmp_path, f"{graph} model M {{ {body} }}"), 2**21 + 100
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("requires 40 GiB of GPU memory")
    x = torch.zeros(count, 1024, device="cuda")
    x[-1] = torch.arange(1024)
    with use_triton():
        y = model({"v.x": x, "e.index": torch.tensor([[count - 1] * 2, [count - 2, 0]])})["y"]
    assert torch.equal(y[-2], 2 * x[-1])
    assert torch.equal(y[0], 2 * x[-1])
    assert y.count_nonzero() == 2 * 1023
