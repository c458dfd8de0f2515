"""Each rule applies to its pattern, skips a similar non-matching one, and preserves outputs."""

import pytest
import torch

from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.fusion.kernels import partition_kernels
from gnnspec.compiler.passes.fusion.sparsity import find_sparse_nodes
from gnnspec.inference.export.samples import FeedShape, generate_feed
from gnnspec.nn.sparse import SparseRows, maybe_convert_to_sparse
from tests.support.backends import build_reference_model, compile_text

GRAPH = "graph { node v { x: float[8], s: float } edge e: v -> v { x: float[8] } }\n"
CASES = {
    "compute_before_gather": ("tanh(x[src])", "dropout(x[src])"),
    "hoist_projection": ("relu(linear(concat(x[dst], e.x), 8))", "relu(linear(x[dst] * e.x, 8))"),
    "project_after_sum": ("linear(x[src] * e.x, 8)", "relu(linear(x[src] * e.x, 8))"),
    "pull_factors_out_of_sum": ("x[src] * s[dst]", "e.x * s[src]"),
    "pull_terms_out_of_reduction": ("e.x + linear(x, 8)[dst]", "e.x + linear(x, 8)[src]"),
    "invert_before_gather": ("e.x / s[dst]", "s[dst] / e.x"),
    "group_factors_by_endpoint": ("x[src] * e.x * s[src]", "x[src] * e.x * s[dst]"),
    "group_terms_by_endpoint": (
        "relu(linear(x, 8)[src] + e.x + param([8]))",
        "relu(linear(x, 8)[src] + e.x)",
    ),
    "multiply_weights_first": (
        "relu(linear(linear(e.x, 16), 4))",
        "relu(linear(linear(e.x, 2), 4))",
    ),
    "invert_static_divisor": ("e.x * (x / (1 + degree(e)))[src]", "e.x * (x / s)[src]"),
    "drop_zero_degree_guards": (
        "where(degree(self_loops(e)) > 0, x, 1)[src]",
        "where(degree(e) > 0, x, 1)[src]",
    ),
    "add_weights_first": (
        "relu(linear(e.x, 4) + linear(e.x, 4))",
        "relu(linear(e.x, 4) + linear(abs(e.x), 4))",
    ),
}


def compile_message_model(directory, message, reducer="sum", x="v.x"):
    body = f"x = {x}  s = v.s  output y = pass e {{ message {message} aggregate {reducer} }}"
    return compile_text(directory, f"{GRAPH}model M {{ {body} }}")


def collect_applied_rules(model):
    names = set()
    optimize_program(model.program, lambda rule, node: names.add(rule.__name__))
    return names


def run_with_fixed_seed(model, feed):
    torch.manual_seed(0)
    return model(feed)["y"]


@pytest.mark.parametrize("rule", CASES)
def test_rule_applies_only_to_its_pattern(tmp_path, rule):
    for message, should_apply in zip(CASES[rule], (True, False), strict=True):
        model = compile_message_model(tmp_path, message).double()
        assert (rule in collect_applied_rules(model)) == should_apply, message
        feed = generate_feed(model.interface, FeedShape("small", 9, 30, 1, 1), 0)
        torch.testing.assert_close(
            run_with_fixed_seed(model, feed),
            run_with_fixed_seed(build_reference_model(model).double(), feed),
        )


@pytest.mark.parametrize(
    "message",
    [
        "mlp(concat(x[dst], x[src] - x[dst]), [16, 16])",
        "linear(relu(linear(x[src] - x[dst], 16) + linear(x[dst], 16)), 16)",
        "relu(concat(x[src], x[dst]) @ param([16, 16])) @ param([16, 16])",
    ],
)
@pytest.mark.parametrize("reducer", ["sum", "mean"])
def test_linear_maps_are_hoisted_from_equivalent_edge_expressions(tmp_path, message, reducer):
    model = compile_message_model(tmp_path, message, reducer, "tanh(linear(v.x, 8))")
    nodes = sort_topologically(optimize_program(model.program).roots)
    assert not any(node.op == "linear" and is_edge_set(node.domain) for node in nodes)


def test_edge_conv_on_wide_raw_inputs_has_no_per_edge_first_layer(tmp_path):
    message = "relu(linear(concat(x[dst], x[src] - x[dst]), 16))"
    model = compile_message_model(tmp_path, message, "max", "concat(v.x, v.x, v.x)")
    nodes = sort_topologically(optimize_program(model.program).roots)
    assert not any(node.op == "linear" and is_edge_set(node.domain) for node in nodes)


def test_equal_dropouts_are_not_merged(tmp_path):
    model = compile_message_model(tmp_path, "dropout(x[src]) - dropout(x[src])")
    assert run_with_fixed_seed(
        model, generate_feed(model.interface, FeedShape("small", 9, 30, 1, 1), 0)
    ).any()


BAG_OF_WORDS_SPEC = """graph { node v { x: float[300] } }
model M { x = normalize(v.x, p = 1)  output y = linear(x, 4) * linear(x, 4) }"""


@pytest.mark.parametrize("call", ["GIN(v.x, e, [4, 4])", "EdgeConv(v.x, e, [4, 4])"])
def test_a_wide_input_is_projected_before_any_other_op(tmp_path, call):
    graph = "use std.conv (GIN, EdgeConv) graph { node v { x: float[300] } edge e: v -> v }"
    program = compile_text(tmp_path, f"{graph} model M {{ output y = {call} }}").program
    nodes = sort_topologically(optimize_program(program).roots)
    wide_ops = [node.op for node in nodes if node.domain and node.shape == (300,)]
    # `sub` centres the input.
    assert wide_ops == (["input"] if call.startswith("GIN") else ["input", "sub"])
    nodes = partition_kernels(optimize_program(program))[0].list_nodes()
    products = [node for node in nodes if node.op == "linear" and node.args[0].shape == (300,)]
    assert find_sparse_nodes(nodes).issuperset(node.args[0] for node in products)


@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_dense_column_of_sparse_features_is_centred(tmp_path, offset):
    torch.manual_seed(0)
    model = compile_text(
        tmp_path,
        """graph { node v { x: float[300] } edge e: v -> v } model M { output y = pass e {
          message relu(linear(concat(v.x[dst], v.x[src] - v.x[dst]), 4)) aggregate sum } }""",
    )
    with torch.no_grad():
        next(x for x in model.parameters() if x.ndim == 2)[:, :300] = 0
    x = torch.randn(400, 300) * (torch.rand(400, 300) < 0.01)
    x[:, 0] += offset
    feed = {"v.x": x, "e.index": torch.randint(400, (2, 900))}
    expected = build_reference_model(model).double()(feed)["y"]
    torch.testing.assert_close(model(feed)["y"], expected.float())


def test_sibling_linears_of_wide_input_are_merged(tmp_path):
    program, _ = partition_kernels(
        optimize_program(compile_text(tmp_path, BAG_OF_WORDS_SPEC).program)
    )
    assert sum(node.op == "linear" for node in sort_topologically(program.roots)) == 1


def test_sparse_features_match_dense_results(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(400, 300) * (torch.rand(400, 300) < 0.01)
    assert not x.any(1).all()
    assert isinstance(maybe_convert_to_sparse(x), SparseRows)
    assert isinstance(maybe_convert_to_sparse(x + 1), torch.Tensor)
    model = compile_text(tmp_path, BAG_OF_WORDS_SPEC)
    results = []
    for module in (model, build_reference_model(model)):
        y = module({"v.x": x})["y"]
        results.append([y, *torch.autograd.grad(y.sum(), list(module.parameters()))])
    torch.testing.assert_close(*results)


def test_prepared_features_reflect_in_place_mutation(tmp_path):
    model, x = compile_text(tmp_path, BAG_OF_WORDS_SPEC), torch.eye(400, 300)
    prepared = model.prepare({"v.x": x})
    before = model(prepared)["y"]
    x[0, 5] = 3
    assert not torch.equal(model(prepared)["y"], before)
    torch.testing.assert_close(model(prepared)["y"], build_reference_model(model)({"v.x": x})["y"])
