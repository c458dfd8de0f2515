"""Generated kernels: special values, derivatives, memory, and the cache on disk."""

import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from gnnspec.kernels import KernelFallbackError, force_kernels
from gnnspec.kernels.cpu import cache, compilation
from gnnspec.kernels.dropout import compute_mask
from tests.support.backends import compile_text, make_torch_runner

GRAPH = "graph { node v { x: float[5] } edge e: v -> v }\n"
EXTREMES = GRAPH + "model M { output y = pass e { message v.x[src] aggregate [max, min, sum] } }"
ATTENTION = (
    GRAPH
    + """model M { output y = pass e {
      score = dot(tanh(v.x[src] - v.x[dst]), param([5]))
      message softmax(score, per = dst) * v.x[src]
      aggregate sum
    } }"""
)
INDEX = torch.tensor([[0, 1, 2, 2, 3, 0], [1, 1, 1, 3, 3, 3]])


def compare_backends(model, compute):
    return [compute(make_torch_runner(model, backend)[1]) for backend in ("kernels", "literal")]


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("row", [0, 2])
def test_reducers_propagate_special_values(tmp_path, special, row):
    x = torch.arange(20.0).view(4, 5)
    x[row, 1] = special
    model = compile_text(tmp_path, EXTREMES)
    actual, expected = compare_backends(model, lambda run: run({"v.x": x, "e.index": INDEX})["y"])
    assert not expected.isfinite().all()
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0)


def test_gradient_is_split_among_tied_values(tmp_path):
    def compute_gradient(run):
        x = torch.zeros(4, 5, requires_grad=True)
        return torch.autograd.grad(run({"v.x": x, "e.index": INDEX})["y"][1, :5].sum(), x)[0]

    for actual in compare_backends(compile_text(tmp_path, EXTREMES), compute_gradient):
        torch.testing.assert_close(actual[:, 0], torch.tensor([1 / 3, 1 / 3, 1 / 3, 0]))


def test_elementwise_functions_over_their_full_range(tmp_path):
    names = (
        "exp",
        "log",
        "tanh",
        "sigmoid",
        "softplus",
        "erf",
        "elu",
        "relu",
        "rsqrt",
        "sin",
        "cos",
    )
    outputs = " ".join(f"output {name}_ = {name}(v.x * 1.5)" for name in names)
    model = compile_text(tmp_path, f"{GRAPH}model M {{ {outputs} }}")
    sizes = torch.cat([torch.logspace(-30, 30, 495), torch.linspace(0, 70, 500)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1])])
    actual, expected = compare_backends(model, lambda run: run({"v.x": x.view(-1, 5)}))
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("backend", ["kernels", "triton"])
def test_pow_matches_pytorch_on_special_values(tmp_path, backend):
    model = compile_text(tmp_path, GRAPH + "model M { output y = 2 * v.x[0] ** v.x[1] }")
    values = torch.tensor([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 17.3, 1e-3, torch.inf, torch.nan])
    x = torch.nn.functional.pad(torch.cartesian_prod(values, values), (0, 3))
    actual = make_torch_runner(model, backend)[1]({"v.x": x})["y"]
    expected = 2 * x[:, :1] ** x[:, 1:2]
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-6, atol=0)


def test_forcing_kernels_raises_on_fallback(tmp_path):
    model = compile_text(tmp_path, ATTENTION).double()
    with force_kernels(True), pytest.raises(KernelFallbackError, match="float64"):
        model({"v.x": torch.randn(4, 5), "e.index": INDEX})


def test_sin_pow_class_lookups_and_dropout_fuse_into_one_region(tmp_path):
    graph = "graph { node v { x: float[8] } edge e: v -> v { kind: class[3] } }"
    message = "dropout(sin(v.x[src] * embed(e.kind, 8)) * abs(v.x[dst] - v.x[src]) ** 1.5)"
    text = f"{graph} model M {{ output y = pass e {{ message {message} aggregate sum }} }}"
    model, saved = compile_text(tmp_path, text), []
    feed = {"v.x": torch.randn(10, 8), "e.index": torch.randint(10, (2, 999))}
    feed["e.kind"] = torch.randint(3, (999,))

    def compute_output(run):
        torch.manual_seed(0)
        return run(feed)["y"]

    torch.testing.assert_close(*compare_backends(model, compute_output), rtol=1e-5, atol=1e-4)
    with force_kernels(True), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        model(feed)
    assert [tuple(x.shape) for x in saved if len(x) == 999] == [(999, 1)]  # The dropout keys.


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_unbiased_and_uncorrelated(rate):
    keys = torch.rand(40_000, 1, generator=torch.Generator().manual_seed(0))
    mask = compute_mask(keys, 256, rate, torch.float32)
    # Each bound is six standard errors.
    assert (mask.mean(0) - 1).abs().max() < 6 * (rate / (1 - rate) / len(keys)) ** 0.5
    correlations = torch.corrcoef(mask.t()) - torch.eye(256)
    assert correlations.abs().max() < 6 / len(keys) ** 0.5


def test_second_derivative_matches_reference(tmp_path):
    def compute_second_derivative(run):
        x = torch.arange(20.0).view(4, 5).sin().requires_grad_()
        y = run({"v.x": x, "e.index": INDEX})["y"]
        [first_derivative] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first_derivative.square().sum(), x)[0]

    torch.testing.assert_close(
        *compare_backends(compile_text(tmp_path, ATTENTION), compute_second_derivative)
    )


def test_saves_no_edge_tensor(tmp_path):
    model, saved = compile_text(tmp_path, ATTENTION), []
    feed = {"v.x": torch.randn(10, 5, requires_grad=True), "e.index": torch.randint(10, (2, 999))}
    with force_kernels(True), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        model(feed)
    assert saved
    assert max(len(x) for x in saved) <= 10


def test_small_workload_runs_eagerly(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "load_routine", lambda name: pytest.fail("a kernel was compiled"))
    model = compile_text(tmp_path, ATTENTION)
    for _ in range(20):
        model({"v.x": torch.randn(4, 5), "e.index": INDEX})["y"].sum().backward()


PROCESS = """
import os, sys, torch, gnnspec
from gnnspec.kernels import force_kernels
torch.set_num_threads(2)
model = gnnspec.compile(sys.argv[1])
feed = {"v.x": torch.ones(2, 5), "e.index": torch.zeros(2, 100_000, dtype=torch.int64)}
with force_kernels(True):
    feed = model.prepare(feed)
    total = model(feed)["y"][0, -1].item()
    if hasattr(os, "fork"):
        if os.fork() == 0:
            os._exit(model(feed)["y"][0, -1].item() != total)
        assert os.wait()[1] == 0
print(total)
"""


def test_cache_handles_concurrency_corruption_and_unwritable_directories(tmp_path, monkeypatch):
    (tmp_path / "model.gnn").write_text(EXTREMES)
    cache_directory = tmp_path / "cache"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS, tmp_path / "model.gnn"],
            env=os.environ | {"GNNSPEC_CACHE": str(cache_directory)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(2)
    ]
    assert [process.communicate()[0].strip() for process in processes] == ["100000.0"] * 2

    def requires_compilation(directory):
        monkeypatch.setenv("GNNSPEC_CACHE", str(directory))
        for name in ("load_routine", "load_loop_nest"):
            monkeypatch.setattr(cache, name, functools.cache(getattr(cache, name).__wrapped__))
        feed = {"v.x": torch.ones(2, 5), "e.index": torch.zeros(2, 100_000, dtype=torch.int64)}
        emit_object_code = mock.Mock(wraps=compilation._emit_object_code)
        with (
            force_kernels(True),
            mock.patch.object(compilation, "_emit_object_code", emit_object_code),
        ):
            assert compile_text(tmp_path, EXTREMES)(feed)["y"][0, -1] == 100_000
        return emit_object_code.called

    assert not requires_compilation(cache_directory)
    assert requires_compilation(tmp_path / "model.gnn" / "no directory")
    for kernel in cache_directory.iterdir():
        kernel.write_bytes(kernel.read_bytes()[:-40])
    assert requires_compilation(cache_directory)


def test_layers_that_differ_in_a_constant_share_one_kernel(tmp_path, monkeypatch):
    sources, load = set(), cache.load_loop_nest
    monkeypatch.setattr(cache, "load_loop_nest", lambda text: sources.add(text) or load(text))
    step = "h = pass e { message h[src] aggregate sum } * (k + 0.5) - 0.25"
    model = compile_text(
        tmp_path, f"{GRAPH}model M {{ h = v.x for k in range(5) {{ {step} }} output y = h }}"
    )
    feed = {"v.x": torch.arange(20.0).view(4, 5), "e.index": INDEX}
    torch.testing.assert_close(*compare_backends(model, lambda run: run(feed)["y"]))
    assert len(sources) == 2  # The sum, and the elementwise ops on it.
