"""A compiled model is an ordinary `nn.Module`. The unoptimized module is the reference."""

import copy
import importlib.util
import io
import re
import subprocess
import sys
from pathlib import Path

import benchmarks.pyg_compatibility

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

import gnnspec
from gnnspec.kernels import KernelFallbackError, expect_call_count, force_kernels
from tests.library.models import compile_small_model, make_random_graph
from tests.nn.models import NEIGHBOR_SUM_SPEC, build_model_and_feed, compute_gradients, compute_loss
from tests.support.backends import build_reference_model, compile_text

MODEL_NAMES = [
    "gcn",
    "gatv2",
    "graph_net",
    "pna",
    "hgt",
    "dcrnn",
    "sage_lstm",
    "topk_pool",
    "fixed_point",
]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_supports_deepcopy_state_dict_and_dtype_conversion(name):
    model, feed = build_model_and_feed(name)
    expected, prepared = build_reference_model(model)(feed), model.prepare(feed)
    model_copy, restored_model = copy.deepcopy(model), copy.deepcopy(model)
    for weight in restored_model.parameters():
        nn.init.normal_(weight)
    assert_close(model_copy(prepared), expected)

    torch.save(model.state_dict(), buffer := io.BytesIO())
    restored_model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert_close(restored_model(feed), expected)

    for dtype, tolerance in ((torch.float64, 1e-5), (torch.bfloat16, 0.1), (torch.float32, 0.1)):
        if name == "fixed_point" and dtype == torch.bfloat16:
            continue  # An 8-bit significand cannot converge to the model's tolerance.
        actual = model.to(dtype)(prepared)
        assert {x.dtype for x in actual.values()} == {dtype}
        assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODEL_NAMES[:-1])
def test_autocast_matches_float32(name):
    model, feed = build_model_and_feed(name)
    expected = model(feed)
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(feed)
    assert_close(actual, expected, check_dtype=False, rtol=0.05, atol=0.05)
    autocast_gradients, float32_gradients = (
        torch.cat([x.flatten() for x in compute_gradients(model, compute_loss(outputs)).values()])
        for outputs in (actual, expected)
    )
    assert (
        autocast_gradients.dtype == torch.float32
        and F.cosine_similarity(autocast_gradients, float32_gradients, 0) > 0.99
    )
    assert_close(model(feed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gcn", "graph_net"])
def test_torch_compile_matches_reference(name):
    """`aot_eager` traces forward and backward, and skips only the slow C++ compilation."""
    model, feed = build_model_and_feed(name)
    graphs = []

    def record_and_compile(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, reference_model = (
        torch.compile(model, backend=record_and_compile),
        build_reference_model(model),
    )
    for test_feed in (feed, model.prepare(feed), make_random_graph(model, 17, 40)):
        actual, expected = compiled(test_feed), reference_model(test_feed)
        assert_close(actual, expected)
        assert_close(
            compute_gradients(model, compute_loss(actual)),
            compute_gradients(reference_model, compute_loss(expected)),
        )
    assert any("region_forward" in graph.code for graph in graphs)


def generate_ring_graphs(count):
    """Yield `count` ring graphs, labelled by whether any atom is element 1."""
    for graph_index in range(count):
        atoms = torch.arange(3 + graph_index % 5)
        ring = torch.stack([atoms, atoms.roll(1)])
        element = ((atoms == 0) & bool(graph_index % 2)).long()
        yield Data(
            x=F.one_hot(element, 7).float(),
            edge_index=torch.cat([ring, ring.flip(0)], 1),
            kind=torch.zeros(2 * len(atoms), dtype=torch.int64),
            y=torch.tensor([graph_index % 2]),
        )


def test_trains_in_custom_loop_with_pyg_loader():
    model, graphs = compile_small_model("graph_net").train(), list(generate_ring_graphs(24))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        for batch in DataLoader(graphs, 8, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch)["activity"], batch.y).backward()
            optimizer.step()
    batched_logits = model.eval()(batch := Batch.from_data_list(graphs))["activity"]
    assert torch.equal(batched_logits.argmax(1), batch.y)
    assert_close(batched_logits, torch.cat([model(graph)["activity"] for graph in graphs]))


def test_accepts_batched_hetero_data(tmp_path):
    model = compile_text(
        tmp_path,
        """graph { node user { x: float[2] } node item edge bought: user -> item }
        model M { output y = pool(pool(user.x[bought.src], max, to = dst), sum) }""",
    )
    graph = HeteroData()
    graph["user"].x, graph["item"].num_nodes = torch.tensor([[1.0, 5], [3, 2]]), 3
    graph["user", "bought", "item"].edge_index = torch.tensor([[0, 1, 1], [0, 0, 2]])
    [batch] = DataLoader([graph, graph], 2)
    assert model(batch)["y"].tolist() == [[6, 7], [6, 7]]


def test_works_as_submodule():
    class ParentModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.gnn = nn.Linear(3, 4), compile_small_model("gcn")

        def forward(self, x, graph):
            return self.gnn(graph | {"paper.words": self.before(x)})["topic"]

    model, x = ParentModule().double(), torch.rand(12, 3, dtype=torch.float64, requires_grad=True)
    graph = model.gnn.prepare(make_random_graph(model.gnn, 12, 30))
    assert not torch.equal(model.train()(x, graph), model(x, graph))
    assert torch.autograd.gradcheck(model.eval(), (x, graph))
    assert all(g.any() for g in compute_gradients(model, model(x, graph).square().sum()).values())
    restored_model = ParentModule().double().eval()
    restored_model.load_state_dict(model.state_dict())
    assert_close(restored_model(x, graph), model(x, graph))


def test_emitted_files_import_and_pass_a_linter(tmp_path):
    for name in MODEL_NAMES:
        model, feed = build_model_and_feed(name)
        gnnspec.export(model, path := tmp_path / f"{name}.py")
        module_spec = importlib.util.spec_from_file_location(name, path)
        module_spec.loader.exec_module(module := importlib.util.module_from_spec(module_spec))
        imported = getattr(module, model.program.name)().eval()
        imported.load_state_dict(model.state_dict())
        assert_close(imported(feed), model(feed), rtol=0, atol=0)
    ruff_arguments = ["check", "--isolated", "--no-cache", "--line-length=100", "--select=E,F,B,W"]
    subprocess.run([sys.executable, "-m", "ruff", *ruff_arguments, tmp_path], check=True)
    text = (tmp_path / "graph_net.py").read_text(encoding="utf-8")
    assert {"atom_h", "bond_h", "global_h", "atoms", "activity"} <= set(re.findall(r"\w+", text))


def test_documented_python_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text(encoding="utf-8")
    [spec] = re.findall(r"```gnn\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("topics.gnn").write_text(spec, encoding="utf-8")
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        # Inductor is slow, and has its own test.
        exec(code.replace("fullgraph=True", "fullgraph=True, backend='aot_eager'"), namespace)
    assert_close(namespace["actual"], namespace["expected"])


TWO_NODE_EDGE_INDEX = torch.tensor([[0, 1], [1, 0]])


def test_mutating_output_does_not_affect_later_calls(tmp_path):
    model, feed = (
        compile_text(tmp_path, NEIGHBOR_SUM_SPEC),
        {"v.x": torch.ones(2), "e.index": TWO_NODE_EDGE_INDEX},
    )
    model(feed)["count"].add_(100)
    assert model(feed)["count"].tolist() == [[1], [1]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_detects_feature_mutation_after_prepare(tmp_path, mode):
    model = compile_text(tmp_path, NEIGHBOR_SUM_SPEC)
    with mode():
        graph = model.prepare(
            {"v.x": (x := torch.tensor([[2.0], [4.0]])), "e.index": TWO_NODE_EDGE_INDEX.clone()}
        )
        x.mul_(10)
        assert model(graph)["y"].tolist() == [[40], [20]]


def test_torch_func_grad_supports_prepared_graph(tmp_path):
    model = compile_text(tmp_path, NEIGHBOR_SUM_SPEC)
    graph = model.prepare({"v.x": torch.ones(2, 1), "e.index": TWO_NODE_EDGE_INDEX})
    gradient = torch.func.grad(lambda x: model(graph | {"v.x": x})["y"][0, 0])(torch.ones(2, 1))
    assert gradient.tolist() == [[0], [1]]


def import_model(path, source):
    path.write_text(source, encoding="utf-8")
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    module_spec.loader.exec_module(module := importlib.util.module_from_spec(module_spec))
    return module.M()


def test_edited_function_runs_eagerly_and_reformatted_function_uses_kernels(tmp_path):
    spec = "graph { node v { a: float, b: float } } model M { output y = v.a / v.b + v.a }"
    gnnspec.export(compile_text(tmp_path, spec), path := tmp_path / "emitted.py")
    source, feed = path.read_text(encoding="utf-8"), {"v.a": [7.0], "v.b": [2.0]}
    assert source.count("v_a / v_b") == 1

    division = 'torch.div(v_a, v_b, rounding_mode="floor")'
    edited_source = "import torch\n" + source.replace("v_a / v_b", division)
    edited = import_model(tmp_path / "edited.py", edited_source)
    with expect_call_count(1e30):  # Force the use of kernels in every region that has kernels.
        assert edited(feed)["y"].item() == 10
    compiled = torch.compile(edited, fullgraph=True, backend="aot_eager")
    assert compiled(edited.prepare(feed))["y"].item() == 10
    with force_kernels(True), pytest.raises(KernelFallbackError, match="source differs"):
        edited(feed)

    reformatted_source = source.replace("v_a / v_b", "(v_a  # A comment.\n/v_b)")
    with force_kernels(True):
        assert (
            import_model(tmp_path / "reformatted.py", reformatted_source)(feed)["y"].item() == 10.5
        )


def test_meta_device_construction_matches_ordinary_construction():
    expected, feed = build_model_and_feed("gin")
    with torch.device("meta"):
        model, assigned_model = compile_small_model("gin"), compile_small_model("gin")
    assert all(x.is_meta for x in model.state_dict().values())
    torch.manual_seed(0)
    expected.reset_parameters()
    torch.manual_seed(0)
    model.to_empty(device="cpu").reset_parameters()
    assert model.is_untrained and all(x.isfinite().all() for x in model.state_dict().values())
    assert_close(model(feed), expected(feed), rtol=0, atol=0)
    assigned_model.load_state_dict(expected.state_dict(), assign=True)
    assert_close(assigned_model(feed), expected(feed), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gcn", "gatv2", "graph_net"])
def test_torch_func_matches_autograd(name):
    model, feed = build_model_and_feed(name)
    graph, weights = model.prepare(feed), dict(model.named_parameters())

    def compute_model_loss(weights, graph):
        return compute_loss(torch.func.functional_call(model, weights, (graph,)))

    actual = torch.func.grad(compute_model_loss)(weights, graph)
    assert_close(actual, compute_gradients(model, compute_loss(model(graph))))
    ensemble = {name: torch.stack([x, 2 * x]).detach() for name, x in weights.items()}
    losses = torch.vmap(compute_model_loss, (0, None))(ensemble, graph)
    assert_close(losses[1], compute_model_loss({name: 2 * x for name, x in weights.items()}, graph))
    with force_kernels(True):  # The transforms must not leave wrapped tensors in the graph's cache.
        assert_close(compute_loss(model(graph)), losses[0])
