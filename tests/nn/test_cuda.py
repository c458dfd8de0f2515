"""On CUDA, a prepared step compiles as one graph, never synchronizes, and is deterministic."""

from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from gnnspec.kernels.index import Index
from tests.nn.models import build_model_and_feed, compute_outputs_and_gradients
from tests.support.backends import build_reference_model

pytestmark = pytest.mark.gpu


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_full_graph_compile_matches_reference():
    model, feed = build_model_and_feed("gat")
    expected = compute_outputs_and_gradients(build_reference_model(model), feed)
    compiled = torch.compile(model.cuda(), fullgraph=True)
    actual = compute_outputs_and_gradients(model, model.prepare(feed), compiled)
    assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ["gcn", "graph_net"])
def test_step_has_no_synchronization_and_is_bitwise_reproducible(name, optimize):
    model, feed = build_model_and_feed(name, 200, 5000)
    model = (model if optimize else build_reference_model(model)).cuda()
    expected = compute_outputs_and_gradients(model, model.prepare(feed))  # Compiles the kernels.
    graph = model.prepare(feed)
    with forbid_synchronization():
        results = [compute_outputs_and_gradients(model, graph) for _ in range(3)]
    assert_close(results, [expected] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_eager_ops_accept_autocast(dtype):
    model, feed = build_model_and_feed("gat", 200, 5000)
    model = build_reference_model(model).cuda()
    expected = compute_outputs_and_gradients(model, feed)
    actual = compute_outputs_and_gradients(
        model, feed, torch.autocast("cuda", dtype)(model.forward)
    )
    assert_close(actual, expected, check_dtype=False, rtol=0.05, atol=0.05)


def test_sum_at_a_hub_is_accurate():
    positions = torch.ones(1_000_000, dtype=torch.int64, device="cuda")
    with forbid_synchronization():
        total = Index(positions, 3, torch.float32).sum(
            torch.full_like(positions, 0.1, dtype=torch.float32)
        )
    assert_close(total.cpu(), torch.tensor([0, 1e5, 0]), rtol=1e-5, atol=0)
