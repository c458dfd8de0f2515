"""`torch.compile` and `torch.export` capture the whole model, with its kernels as operators."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import gnnspec
from gnnspec.kernels import library
from tests.library.models import make_random_graph
from tests.nn.models import NEIGHBOR_SUM_SPEC, build_model_and_feed, compute_outputs_and_gradients
from tests.support.backends import TRITON_DEVICE, build_reference_model, compile_text, use_triton


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gat", "inductor"),
        *((name, "aot_eager") for name in ("gcn", "gin", "graph_net", "pna", "hgt", "dcrnn")),
    ],
)
def test_full_graph_matches_reference(name, backend):
    model, feed = build_model_and_feed(name)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    expected = compute_outputs_and_gradients(build_reference_model(model), feed)
    assert_close(compute_outputs_and_gradients(model, model.prepare(feed), compiled), expected)


def test_training_mode_runs_kernels_on_graphs_of_any_size(monkeypatch):
    model, _ = build_model_and_feed("gcn")
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager", dynamic=True)
    reference_model, indices, find_index = build_reference_model(model), [], library.find_index
    monkeypatch.setattr(
        library, "find_index", lambda *x: indices.append(find_index(*x)) or indices[-1]
    )
    for stance, node_count in (("default", 13), ("fail_on_recompile", 17)):
        graph = model.prepare(make_random_graph(model, node_count, 3 * node_count))
        torch.manual_seed(0)
        expected = compute_outputs_and_gradients(reference_model, graph)
        torch.manual_seed(0)
        with torch.compiler.set_stance(stance):
            assert_close(compute_outputs_and_gradients(model, graph, compiled), expected)
    assert indices and all(find_index(x.positions, x.group_count) is x for x in indices)


def test_compiled_model_never_uses_a_stale_structure(tmp_path):
    model = compile_text(tmp_path, NEIGHBOR_SUM_SPEC)
    graph = model.prepare({"v.x": [2.0, 4.0], "e.index": [[0, 1], [1, 0]]})
    replacement = {"e.index": torch.tensor([[0, 1], [0, 0]])}
    compiled = torch.compile(model, backend="aot_eager")
    assert compiled(graph)["y"].tolist() == [[4], [2]]
    assert compiled(graph | {"v.x": torch.tensor([1.0, 3.0])})["y"].tolist() == [[3], [1]]
    assert compiled(graph | replacement)["y"].tolist() == [[6], [0]]
    mapped_graph = pytree.tree_map(torch.clone, graph)
    assert compiled(mapped_graph)["y"].tolist() == [[4], [2]]
    exported = torch.export.export(model, (graph,)).module()
    for run_model in (compiled, exported):
        with pytest.raises(gnnspec.InputError, match="differs from the prepared graph"):
            run_model(mapped_graph | replacement)
    with pytest.raises(gnnspec.InputError, match=r"model\.prepare"):
        torch.export.export(model, ({"v.x": graph["v.x"], **replacement},))


def test_unregistered_index_is_temporary_and_validated():
    positions = torch.tensor([0, 1, 1])
    assert library.segment_sum(torch.ones(3), positions, 2).tolist() == [1, 2]
    assert library.segment_sum(torch.ones(3), positions.fill_(0), 2).tolist() == [3, 0]
    with pytest.raises(gnnspec.InputError, match="is 2, but there are 2 rows"):
        library.segment_sum(torch.ones(3), positions.fill_(2), 2)


@pytest.mark.parametrize("name", ["gcn", "graph_net"])
@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_is_differentiable(name, strict):
    model, feed = build_model_and_feed(name)
    program = torch.export.export(model, (graph := model.prepare(feed),), strict=strict)
    assert "gnnspec.region_forward" in str(program.graph)
    expected = compute_outputs_and_gradients(build_reference_model(model), feed)
    assert_close(compute_outputs_and_gradients(program.module(), graph), expected)


def test_exported_program_runs_another_graph_in_a_new_process(tmp_path):
    model, feed = build_model_and_feed("gcn")
    graph, other_graph = model.prepare(feed), model.prepare(make_random_graph(model, 17, 50))
    examples = torch.export.AdditionalInputs()
    for example in (graph, model.prepare(make_random_graph(model, 14, 44))):
        examples.add((example,))
    program = torch.export.export(model, (graph,), dynamic_shapes=examples)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save([other_graph, model(other_graph)], tmp_path / "graph.pt")
    script = """
import sys, torch, gnnspec.nn
graph, expected = torch.load(sys.argv[1] + "/graph.pt", weights_only=True)
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/model.pt2").module()(graph), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_operators_run_triton_kernels(is_autocast):
    model, feed = build_model_and_feed("gcn")
    graph = model.to(TRITON_DEVICE).prepare(feed)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with use_triton():
        autocast = torch.autocast(TRITON_DEVICE, torch.float16, enabled=is_autocast)
        actual, expected = (
            compute_outputs_and_gradients(model, graph, autocast(run_model))
            for run_model in (lambda feed: compiled(feed), model.forward)
        )
    assert_close(actual, expected)


@pytest.mark.parametrize("operator", [library.segment_sum, library.gather])
def test_index_operators_pass_opcheck(operator):
    x, positions = torch.rand(3, 2, requires_grad=True), torch.tensor([2, 0, 2])
    arguments = (x, positions, 4) if operator is library.segment_sum else (x, positions)
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_invalid_class_raises_under_inductor(tmp_path):
    spec = "graph { node v { c: class[3] } } model M { output y = embed(v.c, 4) }"
    model = compile_text(tmp_path, spec).requires_grad_(False)
    compiled, graph = torch.compile(model, fullgraph=True), model.prepare({"v.c": [0, 2]})
    assert_close(compiled(graph), model(graph))
    with pytest.raises(gnnspec.InputError, match="a class from 0 to 2"):
        compiled(graph | {"v.c": torch.tensor([0, 3])})
