"""Computation that depends only on a class attribute is evaluated once per class."""

import pytest
import torch

from gnnspec.compiler.passes import optimize_program
from gnnspec.inference.export.samples import FeedShape, generate_feed
from tests.support.backends import build_reference_model, compile_text

GRAPH = "graph { node v { a: class[5], b: class[5], many: class[100], x: float[4] } }"


@pytest.mark.parametrize(
    ("value", "is_tabulated"),
    [
        ("mlp(one_hot(v.a), [4, 3])", True),
        ("mlp(tanh(embed(v.a, 4)) * linear(one_hot(v.a), 4), [4, 3])", True),
        ("mlp(embed(v.a, 4) * embed(v.b, 4), [4, 3])", False),
        ("mlp(embed(v.a, 4) * v.x, [4, 3])", False),
        ("mlp(dropout(embed(v.a, 4)), [4, 3])", False),
        ("mlp(one_hot(v.many), [4, 3])", False),
        ("linear(exp(embed(v.a, 4)), 3)", False),
    ],
)
def test_single_class_network_becomes_lookup_table(tmp_path, value, is_tabulated):
    model = compile_text(tmp_path, f"{GRAPH}\nmodel M {{ output y = {value} }}").double().eval()
    per_row_linears = [
        n for n in optimize_program(model.program).list_nodes() if n.op == "linear" and n.domain
    ]
    assert (not per_row_linears) == is_tabulated

    feed, results = generate_feed(model.interface, FeedShape("", 9, 0, 1, 1)), []
    for module in (model, build_reference_model(model).double()):
        y = module(feed)["y"]
        results.append([y, *torch.autograd.grad(y.square().sum(), module.parameters())])
    torch.testing.assert_close(*results)
