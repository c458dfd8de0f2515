"""Programs split into blocks or stages match the full-graph results."""

import numpy as np
import pytest
import torch

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.sampling.sampled import build_sampled_program
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.settings import Neighbors
from gnnspec.data.sampling.seeds import Seeds
from gnnspec.errors import InputError
from gnnspec.inference.onnx_runner import OnnxRunner
from gnnspec.kernels import force_kernels
from tests.compiler.programs import GRAPH, ProgramGenerator
from tests.data.sampling.graphs import SamplingCase, create_table, generate_tables
from tests.support.backends import export_model_quietly

pytestmark = pytest.mark.usefixtures("cache_directory")

LAYERS = "use std.conv (GCN, GAT, SAGE, GIN, PNA, Cheb, APPNP)\nuse std.hetero (HGT, RGCN)\n"
MODELS = {
    "gcn": "GCN(relu(GCN(v.x, e, 4)), e, 3)",
    "weighted gcn": "GCN(GCN(v.x, e, 4, abs(e.x[0:1])), e, 3, abs(e.x[0:1]))",
    "gat with edge features": "GAT(GAT(v.x, e, 2, 2, features = e.x), reverse(e), 3)",
    "lstm": "SAGE(SAGE(v.x, reverse(e), 4, lstm), undirected(e), 3, lstm)",
    "pna": "PNA(GIN(v.x, e, [4]), e, 3, 1.5, features = e.x)",
    "a fixed pool": 'Cheb(v.x, e, 3, norm = "none") + pool(v.x[0:3], max) / count(e)',
    "hgt": "HGT(HGT([v.x, w.x], [e, b, reverse(b)], 4, 2), [e, b], 4, 2)[0]",
    "rgcn": "RGCN(RGCN([v.x, w.x], [b, reverse(b)], 4), [e, b, compose(b, e)], 3)[0]",
    "reversed derived sets": "SAGE(GCN(v.x, reverse(self_loops(e)), 4), reverse(undirected(e)), 3)",
    "edges": "linear(concat(SAGE(v.x, e, 2)[e.src], e.x, linear(v.x, 2)[e.dst]), 3)",
}


def make_case(body, tmp_path, graphs=1):
    return SamplingCase(
        tmp_path, f"{LAYERS}{GRAPH}model M {{\n{body}\n}}", generate_tables(0, graphs)
    )


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=2e-4, atol=2e-5)


def assert_full_fan_out_is_exact(case, output):
    rows = np.random.default_rng(0).permutation(len(case.run_full_graph()[output]))[:6]
    results = (
        case.run_full_graph()[output][rows],
        case.run_sample(case.create_sampler(output, in_place=True)(rows)),
    )
    assert_close(results[1], results[0])
    if results[0].requires_grad:
        weights, seed = list(case.model.parameters()), torch.randn_like(results[0])
        full_gradients, sampled_gradients = (
            torch.autograd.grad(y, weights, seed, materialize_grads=True) for y in results
        )
        # The unoptimized program may compute 0 * inf on a row outside the seeds' receptive field.
        for actual, expected in zip(sampled_gradients, full_gradients, strict=True):
            assert_close(actual[expected.isfinite()], expected[expected.isfinite()])


def assert_stages_are_exact(case, run=None):
    inference = case.create_layerwise_inference(runner=run)
    for output in case.program.interface.outputs:
        expected = case.run_full_graph()[output.name].detach()
        for rows in (np.arange(len(expected))[-1:], np.arange(len(expected))[::-1].copy()):
            query = (
                {"global": Seeds(rows)}
                if output.set == "global"
                else case.create_query(output.name, rows)
            )
            assert_close(inference.compute_outputs(query)[output.name], expected[rows])


@pytest.mark.parametrize("name", MODELS)
def test_sampled_and_staged_layers_match_full_graph(name, tmp_path, low_size_thresholds):
    case = make_case(f"output y = {MODELS[name]}", tmp_path, graphs=2)
    assert_full_fan_out_is_exact(case, "y")
    assert_stages_are_exact(case)


@pytest.mark.parametrize("seed", range(24))
def test_sampled_and_staged_random_programs_match_full_graph(seed, tmp_path, low_size_thresholds):
    # `select` cannot be sampled, so keep every edge, with a positive `r` as the selection has.
    text = ProgramGenerator(seed).generate_program().replace("select(e, r > 0)", "e")
    text = text.replace("r = e.x[0]", "r = abs(e.x[0])")
    case = SamplingCase(tmp_path, text, generate_tables(seed, 1 + seed % 2))
    assert_stages_are_exact(case)
    try:
        assert_full_fan_out_is_exact(case, "nodes")
    except SpecError as error:
        assert error.diagnostics[0].code == "cannot-sample"


@pytest.mark.parametrize("name", ["gat with edge features", "a fixed pool", "edges"])
def test_stages_match_full_graph_in_onnx_runtime(name, tmp_path, low_size_thresholds):
    case = make_case(f"output y = {MODELS[name]}", tmp_path, graphs=2)
    assert_stages_are_exact(case, OnnxRunner(export_model_quietly(case.model, tmp_path / "m.onnx")))


def test_samples_match_full_graph_with_fused_kernels(tmp_path):
    with force_kernels(True):
        assert_full_fan_out_is_exact(make_case("output y = SAGE(v.x, e, 3)", tmp_path), "y")


def test_samples_use_full_graph_degrees(tmp_path):
    text = """use std.matrices (Propagate)
        graph { node v { x: float } edge e: v -- v }
        model M { output y = Propagate(v.x, e) }"""
    tables = {
        "v": create_table(id=range(4), x=[0, 1, 0, 0]),
        "e": create_table(src=[0, 1, 1], dst=[1, 2, 3]),
    }
    case = SamplingCase(tmp_path, text, tables)
    assert case.run_sample(case.create_sampler("y")([0])).item() == pytest.approx(0.3536, abs=1e-4)


def test_per_node_scan_matches_full_graph(tmp_path, low_size_thresholds):
    text = """use std.conv (SAGE)
        graph { node v { x: float[time] } edge e: v -> v }
        model M {
          h = on(zeros([3]), v)
          scan { h = gru_cell(v.x, h) }
          output y = SAGE(h, e, 2)
        }"""
    rng = np.random.default_rng(0)
    series = create_table(time=range(4), **{str(n): rng.normal(size=4) for n in range(9)})
    edges = create_table(src=rng.integers(9, size=20), dst=rng.integers(9, size=20))
    case = SamplingCase(
        tmp_path, text, {"v": create_table(id=range(9)), "e": edges, "series": series}
    )
    assert_full_fan_out_is_exact(case, "y")
    assert_stages_are_exact(case)


def test_bag_of_words_inputs_remain_sparse(tmp_path):
    rng = np.random.default_rng(0)
    words = (rng.random((30, 300)) < 0.03) * rng.integers(1, 4, (30, 300))
    text = """use std.conv (SAGE)
        graph { node v { x: float[300] } edge e: v -> v }
        model M { output y = SAGE(SAGE(dropout(normalize(v.x), 0.5), e, 4), e, 2) }"""
    edges = create_table(src=rng.integers(30, size=40), dst=rng.integers(30, size=40))
    case = SamplingCase(tmp_path, text, {"v": create_table(id=range(30), x=words), "e": edges})
    assert_full_fan_out_is_exact(case, "y")
    inputs = case.runner.prepare_sample(case.create_sampler("y")([0, 1])).inputs
    assert [type(x).__name__ for name, x in inputs.items() if "sparse" in name] == ["SparseRows"]
    assert all(x.shape[-1] < 300 for x in inputs.values() if isinstance(x, torch.Tensor))


def test_layers_run_only_on_seed_receptive_field(tmp_path):
    case = make_case("output y = GCN(dropout(SAGE(dropout(v.x, 0.5), e, 4), 0.5), e, 2)", tmp_path)
    program = optimize_program(case.create_sampler("y")([0]).blocks.program)
    levels = {
        op: sorted(x.domain.attrs[0] for x in sort_topologically(program.roots) if x.op == op)
        for op in ("linear", "dropout")
    }
    # No linear map runs on the outermost level, although both layers reduce the width.
    assert levels == {"linear": ["v@0", "v@1", "v@1"], "dropout": ["v@1", "v@2"]}


def test_shared_softmax_sums_to_one_in_each_layer(tmp_path):
    body = """a = softmax(linear(v.x, 1)[e.src], per = dst)
        first = pass e { message a aggregate sum }
        output y = pass e { message a * first[src] aggregate sum }"""
    case = make_case(body, tmp_path)
    sample = case.create_sampler("y", Neighbors(sizes=(2, 1)))
    index = case.dataset.edges["e"].index
    truncated_nodes = index[1, ~np.isin(index[0], index[1])]
    rows = np.setdiff1d(index[1], truncated_nodes)
    for seed in range(3):
        assert_close(case.run_sample(sample(rows, seed)), torch.ones(len(rows), 1))


def test_requirements_are_checked_on_every_edge(tmp_path, low_size_thresholds):
    for bound, is_satisfied in ((9, True), (1, False)):
        body = f'require(e.x < {bound}, "too large")\noutput y = SAGE(v.x, e, 2)'
        inference = make_case(body, tmp_path).create_layerwise_inference()
        if is_satisfied:
            inference.check_requirements()
        else:
            with pytest.raises(InputError, match="too large"):
                inference.check_requirements()


def check_spec(tmp_path, body, sampler="neighbors([5])", target="v.y"):
    (path := tmp_path / "model.gnn").write_text(f"""use std.conv (GCN, SAGE)
graph {{ node v {{ x: float[2], y: float }} node w edge e: v -- v {{ z: float }} edge b: w -> v
  global {{ y: float }} }}
model M {{
  h = linear(v.x, 1)
  {body}
}}
train {{
  predict {target} from y
  sampler = {sampler}
}}""")
    return check_file(path)


REJECTED_CASES = [
    ("output y = h + pool(h, mean)", "pooling to `global`", {}),
    ("output y = softmax(h, per = global)", "pooling to `global`", {}),
    ("output y = h * rank(h)", "`rank`", {}),
    ("output y = pass select(e, e.z > 0) { message h[src] aggregate sum }", "`select`", {}),
    ("output y = pool(opposite(h[e.src]), sum, to = dst)", "`opposite`", {}),
    ("output y = pass complete(v) { message h[src] aggregate sum }", "`complete`", {}),
    ("output y = pool(softmax(h[e.dst], per = src), sum, to = dst)", "this softmax", {}),
    ("d = dropout(e.z, 0.5) output y = GCN(GCN(h, e, 1, d), e, 1, d)", "this `dropout`", {}),
    ("output y = pass undirected(e) { message h[e.src] aggregate sum }", "direction", {}),
    ("output y = pool(h, sum)", "no seed nodes", {"target": "global.y"}),
    ("output y = softmax(h[pairs(e).dst], per = src)", "other pairs", {"target": "e"}),
    ("output y = GCN(h, e, 1, e.z)", "non-adjacent", {"sampler": "importance([5])"}),
    ("output y = SAGE(on(param([1]), w), b, 1, root = h)", "one node", {"sampler": "subgraphs()"}),
]


@pytest.mark.parametrize(
    ("body", "reason", "options"), REJECTED_CASES, ids=[r[1] for r in REJECTED_CASES]
)
def test_rejects_models_that_cannot_be_sampled(body, reason, options, tmp_path):
    with pytest.raises(SpecError, match=reason) as exc_info:
        check_spec(tmp_path, body, **options)
    [diagnostic] = exc_info.value.diagnostics
    assert diagnostic.code == "cannot-sample"
    assert "model.gnn:6:" in str(exc_info.value)


def test_fan_out_count_must_match_model_depth(tmp_path):
    body = "output y = GCN(SAGE(h, e, 4), e, 1, e.z)"
    program = check_spec(tmp_path, body, "neighbors([5, all])")
    assert build_sampled_program(program, program.settings.sampler).blocks.depth == 2
    for sampler in ("neighbors([5])", "layerwise([5, 5, 5])", "importance([])"):
        with pytest.raises(SpecError, match=r"(?s)depth is 2 hops.*model.gnn:10:"):
            check_spec(tmp_path, "output y = GCN(SAGE(h, e, 4), e, 1)", sampler)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ("neighbors([0])", "one positive integer or `all` per hop"),
        ("neighbors(5)", "must be a list"),
        ("neighbours([5])", "did you mean `neighbors`"),
        ("neighbors([5])\nbatch = 4", "pass it to the sampler"),
    ],
)
def test_rejects_invalid_sampler_settings(sampler, message, tmp_path):
    with pytest.raises(SpecError, match=message):
        check_spec(tmp_path, "output y = SAGE(h, e, 1)", sampler)
