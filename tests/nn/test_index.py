"""Eager segment sums, against float64 `index_add_`."""

import pytest
import torch
from torch.testing import assert_close

from gnnspec.kernels import force_kernels
from gnnspec.kernels.index import Index
from tests.support.backends import compile_text


@pytest.mark.parametrize("optimize", [True, False])
def test_mean_at_a_hub_is_accurate(tmp_path, optimize):
    spec = """graph { node v { x: float[2] } edge e: v -> v { w: float } }
    model M {
      output gathered = pool(v.x[e.src], mean, to = dst)
      output on_edges = pool(e.w, mean, to = dst)
    }"""
    count, model = 1_000_000, compile_text(tmp_path, spec, optimize=optimize)
    x = torch.full((3, 2), 0.1, requires_grad=True)
    index = torch.tensor([[0], [1]]).expand(2, count)
    with force_kernels(False):
        outputs = model({"v.x": x, "e.index": index, "e.w": torch.full((count,), 0.1)})
    [gradient] = torch.autograd.grad(outputs["gathered"][1].sum(), x)
    for actual in (outputs["gathered"][1], outputs["on_edges"][1], gradient[0] / 10):
        assert_close(actual, torch.full_like(actual, 0.1), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "sizes", [[0, 0, 768, 0, 256, 1, 0], [255, 1, 513, 3, 1400, 0, 2], [1024], [3, 0, 5]]
)
def test_sum_and_spmm_match_index_add_at_chunk_boundaries(sizes):
    torch.manual_seed(0)
    positions = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    target = Index(positions, len(sizes), torch.float64)
    source = Index(torch.randint(2, positions.shape), 2, torch.float64)
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(len(positions), 1, dtype=torch.float64, requires_grad=True)

    def compute_second_order_gradients(y):
        gradients = torch.autograd.grad(y.sin().sum(), (x, weight), create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return y, gradients, torch.autograd.grad(penalty, (x, weight))

    zeros = x.new_zeros(len(sizes), 3)
    expected = compute_second_order_gradients(
        zeros.index_add(0, positions, x[source.positions] * weight)
    )
    assert_close(compute_second_order_gradients(target.spmm(x, source, weight)), expected)
    assert_close(compute_second_order_gradients(target.sum(source.gather(x) * weight)), expected)


@pytest.mark.parametrize("count", [400, 4000])
def test_half_precision_rows_accumulate_in_float32(count):
    index = Index(torch.zeros(count, dtype=torch.int64), 1, torch.float32)
    ones = torch.ones(count, 1, dtype=torch.bfloat16)
    assert_close(index.sum(ones), torch.tensor([[count]], dtype=torch.bfloat16))
    assert index.spmm(ones[:1], index, torch.full((count, 1), 0.5)).item() == count / 2
