"""Every formulation of a contraction avoids a matrix per row, and equals the float64 reference."""

import math
import os
import random

import numpy as np
import pytest
import torch

from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.passes import optimize_for_backend, optimize_program
from gnnspec.inference.export.samples import FeedShape, generate_feed
from gnnspec.kernels import expect_call_count
from gnnspec.kernels.grouped import grouped_matmul, grouped_outer_sum
from gnnspec.kernels.index import Index
from tests.support.backends import build_reference_model, compile_text, make_runner

HEADER = """graph { node v { x: float[24] } edge e: v -> v { kind: class[70], w: float } }
model M {
  x = v.x  q = linear(x, 24)  k = tanh(linear(x, 24))  u = linear(x, 20)
  w = param([70, 24, 20])  r = e.kind  s = x[e.src]
"""
HEADS = "reshape(q, [2, 1, 12]) @ pool(outer(reshape(k, [2, 12]), reshape(u, [2, 10])), sum)"
SPELLINGS = {
    "relation": "pass e { message x[src] @ w[r] aggregate mean }",
    "column": "pass e { message relu(w[r] @ u[src]) * e.w aggregate max }",
    "transposed": "transpose(w[r]) @ (s - x[e.dst])",
    "broadcast": "sum(reshape(s, [24, 1]) * w[r] * e.w, axis = 0)",
    "dot": "dot(w[r], u[e.dst])",
    "embedded": "s @ reshape(embed(r, 480), [24, 20])",
    "network": "s @ reshape(mlp(one_hot(r), [8, 480]), [24, 20])",
    "shifted": "s @ (w[r] + param([24, 20]))",
    "bases": "s @ sum(reshape(embed(r, 3), [3, 1, 1]) * param([3, 24, 20]), axis = 0)",
    "blocks": "reshape(s, [2, 1, 12]) @ param([70, 2, 12, 12])[r]",
    "vectors": "reshape(s, [2, 12]) @ param([70, 12, 20])[r]",
    "bilinear": "sum(outer(s, u[e.dst]) * w[r], axis = [0, 1])",
    "linear_attention": "q @ pool(outer(k, u), sum)",
    "mean": "dot(pool(outer(u, k), mean), q)",
    "matmul": "q @ pool(reshape(k, [24, 1]) @ reshape(u, [1, 20]) / (1 + dot(k, k)), sum)",
    "flat": "q @ reshape(pool(flatten(outer(k, u)), sum), [24, 20])",
    "heads": HEADS,
    "edge_pool": "pool(outer(k[e.src], u[e.dst]), sum)",
    "edge_values": "pool(outer(relu(s - x[e.dst]), relu(u[e.src] - u[e.dst])), sum)",
    "neighbourhood": "q @ pass e { message outer(k[src], u[src]) aggregate sum }",
    "scaled": "pool(x[e.src] @ w[r] * e.w / 3, sum, to = dst)",
    "generated": "s[:16] @ reshape(mlp(e.w, [3, 640]), [16, 40])",
    "rank_one": "outer(u, k) @ q",
    "gradient": "grad(tanh(x[e.src] @ w[r]), x) + grad(tanh(q @ pool(outer(k, u), mean)), x)",
}


def compile_expression(directory, expression):
    torch.manual_seed(0)
    return compile_text(directory, f"{HEADER} output y = {expression} }}")


def find_row_matrices(model):
    nodes = sort_topologically(optimize_for_backend(model.program).roots)
    row_values = (x for x in nodes if x.domain and x.domain.op in ("nodes", "edges"))
    return [x for x in row_values if x.is_tensor and x.type.width >= 200]


def assert_equals_reference(model, feed_shape, label):
    feed, results = generate_feed(model.interface, feed_shape, 0), []
    for module in (model, build_reference_model(model).double()):
        y = module(feed)["y"]
        gradients = torch.autograd.grad(y.sin().sum(), module.parameters(), materialize_grads=True)
        results.append((y, gradients))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9, msg=lambda text: f"{label}: {text}")


@pytest.mark.parametrize("name", SPELLINGS)
def test_per_row_matrices_are_not_materialized(tmp_path, name):
    model = compile_expression(tmp_path, SPELLINGS[name]).double()
    assert not find_row_matrices(model)
    assert_equals_reference(model, FeedShape("batch", 40, 150, 3, 1), name)


@pytest.mark.parametrize(
    "expression", ["s @ relu(w[r] + e.w)", "q @ pool(outer(k, u), max)", "tanh(outer(u, k)) @ q"]
)
def test_nonlinear_op_materializes_per_row_matrix(tmp_path, expression):
    assert find_row_matrices(compile_expression(tmp_path, expression))


@pytest.mark.parametrize("backend", ["onnx-cpu", "onnx-gpu"])
def test_onnx_equals_the_reference(tmp_path, backend):
    names = "relation", "vectors", "heads", "edge_values"
    outputs = " ".join(f"output {name} = {SPELLINGS[name]}" for name in names)
    model = compile_text(tmp_path, f"{HEADER} {outputs} }}")
    predict, reference = (
        make_runner(model, backend, tmp_path),
        build_reference_model(model).double(),
    )
    for sizes in [(5, 0, 2), (40, 150, 1), (300, 900, 7), (9000, 20, 3)]:
        feed = generate_feed(model.interface, FeedShape("batch", *sizes, 1), 0)
        actual = predict(feed)
        for name, y in reference(feed).items():
            scale = float(y.detach().abs().max()) if y.numel() else 0
            np.testing.assert_allclose(actual[name], y.detach(), atol=1e-5 * scale, rtol=0)


@pytest.mark.parametrize("call_count", [0, 1e12], ids=["tiles", "kernel"])
@pytest.mark.parametrize(
    ("row_count", "group_count"), [(0, 3), (5, 1), (7, 40), (3000, 1), (3000, 9)]
)
def test_grouped_ops_equal_products_of_gathered_matrices(row_count, group_count, call_count):
    generator = torch.Generator().manual_seed(0)
    groups = (torch.rand(row_count, generator=generator) ** 3 * group_count).long()
    rows = torch.randint(11, (row_count,), generator=generator)
    shapes = (11, 2, 3, 29), (group_count, 2, 29, 7)
    x, table = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    indices = Index(groups, group_count, torch.float32), Index(rows, 11, torch.float32)
    target = Index(rows.flip(0), 11, torch.float32)
    with expect_call_count(call_count):
        actual = grouped_outer_sum(x, grouped_matmul(x, table, *indices).tanh(), *indices)
        sums = grouped_matmul(x, table, *indices, target) / max(row_count, 1)
        actual = actual + grouped_outer_sum(x, sums, *indices, target)
        actual = actual, *torch.autograd.grad(actual.square().sum(), (x, table))
    gathered = x.double()[rows]
    products = gathered @ table.double()[groups]
    sums = products.new_zeros(11, 2, 3, 7).index_add(0, target.positions, products)
    products = gathered.mT @ (products.tanh() + sums[target.positions] / max(row_count, 1))
    expected = products.new_zeros(table.shape).index_add(0, groups, products)
    expected = expected.float(), *torch.autograd.grad(expected.square().sum(), (x, table))
    for result, reference in zip(actual, expected, strict=True):
        tolerance = 1e-5 * reference.abs().max().item()
        torch.testing.assert_close(result, reference, rtol=0, atol=tolerance)


def test_nan_does_not_propagate_to_other_graphs(tmp_path):
    model = compile_expression(tmp_path, SPELLINGS["linear_attention"])
    x = torch.randn(9, 24).index_fill(0, torch.tensor(1), torch.nan)
    feed = {"v.x": x, "v.batch": torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 2]), "global.count": 3}
    assert model(feed)["y"].isnan().any(1).tolist() == [True] * 4 + [False] * 5


def test_grouped_ops_can_be_traced(tmp_path):
    model = compile_expression(tmp_path, f"pool(s @ w[r], sum) * ({SPELLINGS['linear_attention']})")
    feed = model.prepare(generate_feed(model.interface, FeedShape("batch", 40, 150, 3, 1), 0))
    compiled_model = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled_model(feed), model(feed), rtol=1e-4, atol=1e-3)


def generate_product(rng, domain, shape, depth):
    """A random multilinear expression on `domain`, whose feature shape is `shape`."""
    size, (*batch, rows, columns) = rng.choice([3, 12, 40]), shape

    def generate_operand(*sizes, operand_domain=domain):
        return generate_product(rng, operand_domain, list(sizes), depth - 1)

    def generate_factor():
        return generate_operand(*(rng.choice([1, x]) for x in shape))

    leaves = [f"reshape(linear({'v.x' if domain == 'v' else 'e.w'}, {math.prod(shape)}), {shape})"]
    leaves.append(f"param({[70, *shape]})[{domain}.kind]")
    if depth == 0:
        return rng.choice([*leaves, f"on(param({shape}), {domain})"])
    productions = [
        lambda: f"({generate_operand(*shape)} * {generate_factor()})",
        lambda: f"({generate_operand(*batch, rows, 1)} * {generate_operand(*batch, 1, columns)})",
        lambda: f"({generate_operand(*batch, rows, size)} @ {generate_operand(size, columns)})",
        lambda: f"({generate_operand(rows, size)} @ {generate_operand(*batch, size, columns)})",
        lambda: f"transpose({generate_operand(*batch, columns, rows)})",
        lambda: f"sum({generate_operand(*batch, rows, size)}, keep = true) * {leaves[0]}",
        lambda: f"sum({generate_operand(*batch, size, columns)}, -2, keep = true) * {leaves[1]}",
        lambda: (
            f"on(pool({generate_operand(*shape, operand_domain=rng.choice('ve'))}, mean), {domain})"
        ),
        lambda: (
            f"pool({generate_operand(*shape, operand_domain='e')}, sum, to = dst)"
            if domain == "v"
            else f"{generate_operand(*shape, operand_domain='v')}[e.{rng.choice(['src', 'dst'])}]"
        ),
    ]
    return f"({rng.choice(productions)()})"


def test_random_products_equal_the_reference(tmp_path):
    header = HEADER.split("model")[0].replace("x: float[24]", "x: float[24], kind: class[70]")
    reordered_count = 0
    for seed in range(int(os.environ.get("SEEDS", 30))):
        rng, _ = random.Random(seed), torch.manual_seed(seed)
        shape = [*rng.choice([[], [2]]), rng.choice([1, 1, 12]), rng.choice([12, 40])]
        expression = generate_product(rng, rng.choice("ve"), shape, 3)
        model = compile_text(tmp_path, f"{header} model M {{ output y = {expression} }}").double()
        optimized_programs = optimize_program(model.program), optimize_for_backend(model.program)
        reordered_count += optimized_programs[0].roots != optimized_programs[1].roots
        assert_equals_reference(model, FeedShape("batch", 12, 30, 2, 1), expression)
    assert reordered_count >= 10
