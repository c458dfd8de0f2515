"""Invariants of every model in specs/, and model-specific tests."""

import contextlib

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import gnnspec
from benchmarks.catalogue_peers import PEERS
from gnnspec.compiler.backends.pytorch.source import emit_source
from gnnspec.compiler.frontend.checker.names import index_library_layers
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.errors import InputError
from tests.library.models import (
    ALL_SPEC_NAMES,
    MODEL_NAMES,
    collate_feeds,
    compile_small_model,
    get_row_counts,
    make_random_graph,
    permute_feed,
)
from tests.support.backends import make_runner

VARIANTS = [
    *((name, {}) for name in MODEL_NAMES),
    ("gcn", {"weighted": True, "norm": '"random_walk"'}),
    ("chebnet", {"weighted": True, "norm": '"none"'}),
    ("gat", {"use_edges": True, "last_heads": 3}),
    ("gatv2", {"use_edges": True, "last_heads": 3}),
    ("mpnn", {"directed": False}),
    ("graph_net", {"schedule": "[global, [atom, bond]]"}),
    ("deepgcn", {"skip": '"dense"'}),
    ("rgcn", {"bases": None}),
]
parametrize_models = pytest.mark.parametrize(
    ("name", "options"), VARIANTS, ids=["-".join([name, *options]) for name, options in VARIANTS]
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def compile_variant(name, options):
    # Top-k breaks ties by node index, so its nodes require distinct features.
    return compile_small_model(
        name, **options, **{"elements": 10_000} if name == "topk_pool" else {}
    )


@parametrize_models
def test_outputs_are_permutation_equivariant(name, options, tmp_path):
    model = compile_variant(name, options)
    run, feed = make_runner(model, "library", tmp_path), make_random_graph(model, 13, 30)
    rng = np.random.default_rng(0)
    permutations = {
        set_name: rng.permutation(count) for set_name, count in get_row_counts(model, feed).items()
    }
    if name == "sage_lstm":  # The LSTM aggregator depends on the edge order.
        permutations["cites"].sort()
    before, after = run(feed), run(permute_feed(model, feed, permutations))
    for output in model.interface.outputs:
        if output.set in permutations:
            assert_close(after[output.name], before[output.name][permutations[output.set]])
        else:  # The output is on `global`, or on an edge set with added self-loops.
            assert_close(np.sort(after[output.name], 0), np.sort(before[output.name], 0))


@parametrize_models
@pytest.mark.parametrize("backend", ["library", "onnx-padded", "onnx-tiles", "onnx-gpu"])
def test_batched_outputs_match_unbatched(name, options, backend, tmp_path):
    model = compile_variant(name, options)
    sizes = [(9, 20), (1, 0), (4, 0), (17, 60)]
    graphs = [make_random_graph(model, *size, seed=seed) for seed, size in enumerate(sizes)]
    run_reference, run = (make_runner(model, kind, tmp_path) for kind in ("literal", backend))
    unbatched = list(map(run_reference, graphs))
    batched, empty = run(collate_feeds(model, graphs)), make_random_graph(model, 0, 0)
    # ONNX export is slow, so reuse the exported file to test the empty graph too.
    for output, expected in run_reference(empty).items():
        assert_close(run(empty)[output], expected)
    for output in model.interface.outputs:
        actual, expected = batched[output.name], np.concatenate([a[output.name] for a in unbatched])
        if output.set.startswith("self_loops"):  # Self-loops follow all edges of the batch.
            actual, expected = np.sort(actual, 0), np.sort(expected, 0)
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["dcrnn", "structural_rnn"])
@pytest.mark.parametrize("backend", ["library", "onnx-cpu"])
def test_streaming_matches_single_call(name, backend, tmp_path):
    model = compile_small_model(name)
    run, inputs = make_runner(model, backend, tmp_path), model.interface.inputs
    feed = make_random_graph(model, 7, 15, steps=6)
    states = [input_spec.name for input_spec in inputs if input_spec.role == "state"]
    feed = {key: x for key, x in feed.items() if key not in states}

    def slice_feed(start, stop):
        return feed | {i.name: feed[i.name][:, start:stop] for i in inputs if i.timed}

    carried_state = {}
    for start, stop in [(0, 1), (1, 4), (4, 6)]:
        streamed = run(slice_feed(start, stop) | carried_state)
        carried_state = {state: streamed[f"{state}.next"] for state in states}
    for key, expected in run(feed).items():
        assert_close(streamed[key], expected)
    assert not np.allclose(run(slice_feed(4, 6))["forecast"], streamed["forecast"], atol=1e-4)


@pytest.mark.parametrize("name", ["dcrnn", "stgcn", "st_gcn", "structural_rnn"])
def test_rejects_empty_sequence_without_aborting(name, tmp_path):
    model = compile_small_model(name)
    feed = make_random_graph(model, 300, 400, steps=0)
    for backend in ("library", "onnx-cpu"):
        with pytest.raises(InputError, match="step"):
            make_runner(model, backend, tmp_path)(feed)
    # A raw ONNX Runtime session may return or raise, but must not abort the process.
    with contextlib.suppress(Fail, InvalidArgument, RuntimeException):
        InferenceSession(tmp_path / "onnx-cpu.onnx").run(None, feed)


@pytest.mark.parametrize("backend", ["library", "onnx-cpu", "onnx-gpu"])
def test_fixed_point_raises_on_non_convergence(backend, tmp_path):
    model = compile_small_model("fixed_point", rounds=2)
    with pytest.raises(InputError, match="did not converge"):
        make_runner(model, backend, tmp_path)(make_random_graph(model, 9, 20))


def test_fixed_point_converges_with_saturated_weights():
    model = compile_small_model("fixed_point")
    for weight in model.parameters():
        torch.nn.init.constant_(weight, 0.5)  # Saturates every entry of every edge block.
    assert model(make_random_graph(model, 9, 40))["activity"].isfinite().all()


def test_gradient_memory_is_independent_of_iteration_count():
    def count_saved_elements(tolerance):
        model, saved = compile_small_model("fixed_point", tolerance=tolerance), []
        for weight in model.parameters():
            torch.nn.init.constant_(weight, 0.5)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        ):
            model(make_random_graph(model, 9, 40))
        return sum(saved)

    # With these weights the residual shrinks by 10% per iteration: about 10 iterations versus 80.
    assert count_saved_elements(1.0) == count_saved_elements(1e-3) > 0


def test_fixed_point_exports_as_onnx_loop(tmp_path):
    def list_op_types(rounds):
        gnnspec.export(
            compile_small_model("fixed_point", rounds=rounds), tmp_path / "m.onnx", "gpu"
        )
        return [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]

    small, large = list_op_types(100), list_op_types(10_000)
    assert "Loop" in small
    assert len(small) == len(large)


@pytest.mark.parametrize("name", ["deepgcn", "highway_gcn", "concat_skip", "gcnii"])
def test_all_64_layers_receive_gradients(name):
    model = compile_small_model(name, layers=64, hidden=16)
    model(make_random_graph(model, 13, 30))["topic"].square().sum().backward()
    assert len(list(model.parameters())) >= 64
    assert all(0 < weight.grad.abs().max() < torch.inf for weight in model.parameters())


@pytest.mark.parametrize("name", ["deepgcn", "highway_gcn", "concat_skip", "gcnii"])
def test_kernel_count_is_independent_of_layer_count(name):
    small, large = (emit_source(compile_small_model(name, layers=n).program) for n in (6, 12))
    assert 0 < large.count("@fused") == small.count("@fused")


def test_scalar_kernel_arguments_preserve_their_values(tmp_path):
    model = compile_small_model("gcnii", layers=6)
    feed = make_random_graph(model, 13, 30)
    assert_close(
        *(make_runner(model, kind, tmp_path)(feed)["topic"] for kind in ("kernels", "literal"))
    )


def test_library_docs_list_every_layer_and_model():
    page = (SPECS_DIRECTORY.parent / "docs" / "library.md").read_text(encoding="utf-8")
    assert [
        name for name in (*index_library_layers(), *ALL_SPEC_NAMES) if f"`{name}`" not in page
    ] == []


def test_benchmark_has_a_baseline_for_every_model():
    assert sorted(PEERS) == MODEL_NAMES
