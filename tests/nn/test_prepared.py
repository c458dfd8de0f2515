"""A prepared graph owns its structure, and can be pickled, mapped and sent between processes."""

import copy
import io
import pickle
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import gnnspec
from gnnspec.kernels import force_kernels
from tests.library.models import make_random_graph
from tests.nn.models import NEIGHBOR_SUM_SPEC, build_model_and_feed, compute_outputs_and_gradients
from tests.support.backends import compile_text


def edit_with_torch(index):
    index[1] = 0


def edit_with_data(index):
    index.data[1] = 0


def edit_with_numpy(index):
    index.numpy()[1] = 0


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [edit_with_torch, edit_with_numpy, edit_with_data])
def test_mutating_input_index_does_not_affect_prepared_graph(tmp_path, mode, edit):
    model = compile_text(tmp_path, NEIGHBOR_SUM_SPEC)
    with mode():
        feed = {"v.x": torch.tensor([2.0, 4.0]), "e.index": torch.tensor([[0, 1], [1, 0]])}
        graph = model.prepare(feed)
        assert model(feed)["y"].tolist() == [[4], [2]]
        edit(feed["e.index"])
        assert graph["e.index"].tolist() == [[0, 1], [1, 0]]
        assert model(graph)["y"].tolist() == [[4], [2]]
        assert model(feed)["y"].tolist() == [[6], [0]]
        assert model(graph | {"e.index": feed["e.index"]})["y"].tolist() == [[6], [0]]
        edit(graph["e.index"])
        for edited_graph in (graph, copy.deepcopy(graph)):
            assert model(edited_graph)["y"].tolist() == [[6], [0]]


@pytest.mark.parametrize("edit", [edit_with_torch, edit_with_numpy])
def test_compiled_model_rejects_an_edited_prepared_index(tmp_path, edit):
    model = compile_text(tmp_path, NEIGHBOR_SUM_SPEC)
    graph = model.prepare({"v.x": [2.0, 4.0], "e.index": [[0, 1], [1, 0]]})
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert compiled(graph)["y"].tolist() == [[4], [2]]
    edit(graph["e.index"])
    with pytest.raises(gnnspec.InputError, match="differs from the prepared graph"):
        compiled(graph)


@pytest.mark.parametrize("is_from_numpy", [False, True])
def test_untracked_mutation_of_sparse_feature_is_detected(tmp_path, is_from_numpy):
    spec = "graph { node v { x: float[300] } } model M { output y = linear(v.x, 2) }"
    model, x = compile_text(tmp_path, spec), torch.eye(300)
    graph = model.prepare({"v.x": torch.from_numpy(x.numpy()) if is_from_numpy else x})
    memos = [model.load_inputs(graph)[0]["sparse v.x"] for _ in range(2)]
    assert (memos[0] is memos[1]) is not is_from_numpy
    x.data[1, 5] = 3
    assert_close(model(graph)["y"], torch.nn.functional.linear(x, *model.parameters()))
    x.numpy()[0, 5] = 7
    assert_close(model(graph)["y"], torch.nn.functional.linear(x, *model.parameters()))


def reload_with_weights_only(graph):
    torch.save(graph, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", ["gcn", "graph_net", "hgt", "sage_lstm", "topk_pool"])
def test_copies_of_a_prepared_graph_are_not_indexed_again(name):
    model, feed = build_model_and_feed(name)
    graph = model.prepare(feed)
    pickle_size, expected = len(pickle.dumps(graph)), model(graph)
    assert len(pickle.dumps(graph)) == pytest.approx(pickle_size, rel=0.01)
    assert all(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(graph))
    model.index_graph = None
    for graph_copy in (
        pickle.loads(pickle.dumps(graph)),
        reload_with_weights_only(graph),
        pytree.tree_map(torch.clone, graph),
    ):
        assert_close(model(graph_copy), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_replacing_timestamps_replaces_their_residuals(tmp_path, dtype):
    spec = """graph { node v { time: float } edge e: v -> v }
    model M { output y = v.time[e.dst] - v.time[e.src] }"""
    model = compile_text(tmp_path, spec).to(dtype)
    times = torch.tensor([1.7e9, 1.7e9 + 5], dtype=torch.float64)
    graph = model.prepare({"v.time": times, "e.index": [[0], [1]]})
    assert model(graph)["y"].item() == 5
    assert model(graph | {"v.time": torch.tensor([1.0, 3.0])})["y"].item() == 2


class PreparingDataset:
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 2

    def __getitem__(self, seed):
        return self.model.prepare(make_random_graph(self.model, 12, 30, seed=seed))


def test_loader_worker_prepares_graphs():
    model, _ = build_model_and_feed("graph_net")
    dataset = PreparingDataset(model)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    graphs = list(torch.utils.data.DataLoader(dataset, batch_size=None, **options))
    assert_close([model(graph) for graph in graphs], [model(dataset[0]), model(dataset[1])])


def test_saved_model_runs_and_exports_in_a_new_process(tmp_path):
    model, feed = build_model_and_feed("gcn")
    torch.save([model, model.prepare(feed), model(feed)], tmp_path / "model.pt")
    gnnspec.export(model, tmp_path / "expected.py")
    script = """
import sys, torch
model, graph, expected = torch.load(sys.argv[1] + "/model.pt", weights_only=False)
import gnnspec.kernels
with gnnspec.kernels.force_kernels(True):
    torch.testing.assert_close(model(graph), expected)
gnnspec.export(model, sys.argv[1] + "/actual.py")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "actual.py").read_bytes() == (tmp_path / "expected.py").read_bytes()


def run_data_parallel_rank(rank, model, graphs, expected, store_path):
    store = torch.distributed.FileStore(store_path, 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    parallel_model = DistributedDataParallel(model)
    for _ in range(2):
        model.zero_grad()
        with force_kernels(True):
            parallel_model(graphs[rank])["topic"].square().mean().backward()
        assert_close({name: x.grad for name, x in model.named_parameters()}, expected)
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel_averages_gradients(tmp_path):
    model, _ = build_model_and_feed("gcn")
    graphs = [PreparingDataset(model)[seed] for seed in range(2)]
    first, second = (compute_outputs_and_gradients(model, graph)[1] for graph in graphs)
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    arguments = model, graphs, expected, str(tmp_path / "store")
    torch.multiprocessing.spawn(run_data_parallel_rank, arguments, nprocs=2)
