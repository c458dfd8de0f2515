"""Differential tests on random programs: optimized against unoptimized, PyTorch against ONNX."""

import os

import numpy as np
import pytest
import torch

from gnnspec.inference.export.samples import FeedShape, generate_feed
from tests.compiler.programs import STRIP_MINED_WIDTHS, WIDTHS, ProgramGenerator
from tests.compiler.runners import make_bare_runner
from tests.inference.export.cuda_kernels import find_unsupported_cuda_ops
from tests.support.backends import (
    ONNX_BACKENDS,
    build_reference_model,
    compile_text,
    make_runner,
    make_torch_runner,
)

FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SEEDS", "40")))
GRAPHS = (
    FeedShape("hubs, parallel edges, isolated nodes and an empty graph", 23, 90, 3, 1),
    FeedShape("no edges", 4, 0, 2, 1),
    FeedShape("a hub of over a thousand edges", 6, 3000, 1, 1),
)


pytestmark = pytest.mark.usefixtures("two_threads")


def compile_random_model(directory, seed, widths=WIDTHS):
    torch.manual_seed(seed)
    model = compile_text(directory, ProgramGenerator(seed, widths).generate_program())
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model


def generate_offset_feed(model, graph, seed):
    """`v.far` is near 5e6, and NaN on the last node, which is isolated."""
    feed = generate_feed(model.interface, graph, seed)
    if "v.far" in feed:
        feed["v.far"] = 5e6 + 4 * feed["v.far"]
        if "self_loops" not in next(iter(model.program.sources.values())).text:
            feed["v.far"][-1] = np.nan
    return feed


def compute_outputs_and_gradients(module, run, feed):
    dtype = next(module.buffers()).dtype
    feed = {name: torch.tensor(x) for name, x in feed.items()}
    floats = {n: x.to(dtype).requires_grad_() for n, x in feed.items() if x.is_floating_point()}
    torch.manual_seed(0)
    outputs = run(feed | floats)
    loss = sum((y * torch.arange(y.numel()).view_as(y).cos()).sum() for y in outputs.values())
    leaves = floats | dict(module.named_parameters())
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}


def assert_close(actual, expected, tolerance):
    for name, x in expected.items():
        scale = max(1.0, float(np.abs(np.asarray(x)).max(initial=0)))
        np.testing.assert_allclose(
            actual[name], x, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=name
        )


def detach_values(values):
    return {name: x.detach().numpy() for name, x in values.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_rewrites_preserve_outputs_and_gradients(tmp_path, seed):
    model = compile_random_model(tmp_path, seed)
    reference = build_reference_model(model).double()
    model.double()
    for graph in GRAPHS:
        feed = generate_offset_feed(model, graph, seed)
        actual, expected = (
            detach_values(compute_outputs_and_gradients(m, m, feed)) for m in (model, reference)
        )
        assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize("widths", [WIDTHS, STRIP_MINED_WIDTHS], ids=["narrow", "wide"])
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_kernels_preserve_outputs_and_gradients(tmp_path, seed, widths):
    model = compile_random_model(tmp_path, seed, widths)
    for graph in GRAPHS:
        feed = generate_offset_feed(model, graph, seed)
        actual, expected = (
            detach_values(compute_outputs_and_gradients(*make_torch_runner(model, backend), feed))
            for backend in ("kernels", "literal")
        )
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_onnx_matches_pytorch(tmp_path, seed):
    model = compile_random_model(tmp_path, seed)
    reference = make_runner(model, "literal", tmp_path)
    backend = ONNX_BACKENDS[seed % len(ONNX_BACKENDS)]
    exported = make_bare_runner(model, backend, tmp_path)
    if backend == "onnx-gpu":
        assert not find_unsupported_cuda_ops(tmp_path / f"{backend}.onnx")
    for graph in GRAPHS:
        feed = generate_offset_feed(model, graph, seed + 100)
        assert_close(exported(feed), reference(feed), 1e-4)
