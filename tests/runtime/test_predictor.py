"""`Predictor`: input validation, prepared feeds, batching and execution providers."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch

from gnnspec.errors import InputError
from gnnspec.inference.predict import Predictions
from gnnspec.runtime import Predictor, batching, sessions
from gnnspec.runtime.sessions import CPU, CUDA, ProviderError
from tests.inference.export.models import (
    LINKS,
    MOLECULES,
    add_batch_inputs,
    assert_outputs_close,
    create_molecule,
    export_spec,
    run_reference,
)


@pytest.fixture(scope="module")
def molecules(tmp_path_factory):
    model, path = export_spec(tmp_path_factory.mktemp("molecules"), MOLECULES)
    return model, Predictor(path)


def replace_element(x, position, value):
    x = x.copy()
    x[position] = value
    return x


INVALID_INPUTS = [
    ("atom.mass", lambda x: None, "the input `atom.mass` is missing"),
    (
        "atom.mass",
        lambda x: x[:-1],
        "`atom.mass` has 5 rows of `atom`, but `atom.element`",
    ),
    ("atom.mass", lambda x: np.tile(x, 2), "`atom.mass` has shape [6, 2]"),
    ("atom.mass", lambda x: x.astype(str), "`atom.mass` has type <U"),
    ("atom.mass", lambda x: [[1], [2, 3]], "`atom.mass` has rows of different lengths"),
    ("atom.mass", lambda x: replace_element(x, 3, np.nan), "`atom.mass`[3, 0] is nan"),
    ("atom.mass", lambda x: replace_element(x, 3, -np.inf), "`atom.mass`[3, 0] is -inf"),
    ("atom.mass", lambda x: replace_element(x.astype(float), 1, 1e300), "`atom.mass`[1, 0] is inf"),
    ("atom.mass", lambda x: torch.ones(6, requires_grad=True), "`atom.mass` cannot be read"),
    ("atom.mass", lambda x: -x, "a mass is negative"),
    ("atom.element", lambda x: replace_element(x, 2, 5), "`atom.element`[2] is 5"),
    ("atom.element", lambda x: replace_element(x, 2, -1), "`atom.element`[2] is -1"),
    ("atom.element", lambda x: x * 1.0, "`atom.element` has type float64"),
    ("bond.index", lambda x: replace_element(x, (1, 4), -1), "`bond.index`[1, 4] is -1"),
    ("bond.index", lambda x: replace_element(x, (0, 7), 6), "`bond.index`[0, 7] is 6"),
    ("bond.index", lambda x: replace_element(x, (0, 0), 3), "in both directions"),
    ("bond.index", lambda x: x.T, "`bond.index` has shape [10, 2]"),
    ("atom.batch", lambda x: replace_element(x, 5, 1), "`atom.batch`[5] is 1"),
    ("global.count", lambda x: 2, "`global.count` has 2 rows"),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "corrupt", "message"), INVALID_INPUTS)
def test_error_names_the_invalid_input(molecules, name, corrupt, message):
    predictor, feed = molecules[1], add_batch_inputs(create_molecule(6))
    invalid_input = {name: corrupt(feed[name])}
    for base in (feed, predictor.prepare(feed)):
        with pytest.raises(InputError, match=re.escape(message)):
            predictor(base | invalid_input)
    graphs = [add_batch_inputs(create_molecule(atoms)) for atoms in (3, 9, 4, 6, 7)]
    graphs[3] |= invalid_input
    with pytest.raises(InputError, match=f"^graph 3: .*{re.escape(message)}"):
        predictor.batch(graphs)


@pytest.mark.parametrize("invalid_index", [-1, 3000])
def test_rejects_out_of_range_index_in_large_graph(molecules, invalid_index):
    feed = add_batch_inputs(create_molecule(3000))
    feed["bond.index"][1, 4000] = invalid_index
    with pytest.raises(InputError, match=rf"`bond.index`\[1, 4000\] is {invalid_index}"):
        molecules[1](feed)


def test_accepts_equivalent_input_representations(molecules):
    model, predictor = molecules
    feed = add_batch_inputs(create_molecule(6))
    feed["bond.length"][:] = 1e30  # Finite, but the square overflows float32.
    other = {
        "atom.element": feed["atom.element"].tolist(),
        "atom.mass": feed["atom.mass"][:, 0].astype(">f8"),
        "bond.index": np.asfortranarray(feed["bond.index"]),
        "bond.length": torch.from_numpy(feed["bond.length"]),
        "atom.batch": feed["atom.batch"].astype(np.int32),
        "global.count": 1,
    }
    assert_outputs_close(predictor(feed | other), run_reference(model, feed))


def test_prepared_feed_reflects_overridden_inputs(molecules):
    model, predictor = molecules
    feed = add_batch_inputs(create_molecule(400))
    prepared, expected = predictor.prepare(feed), run_reference(model, feed)
    order = np.random.default_rng(0).permutation(400)
    for change in ({"atom.mass": feed["atom.mass"] * 2}, {"bond.index": order[feed["bond.index"]]}):
        assert_outputs_close(predictor(prepared | change), run_reference(model, feed | change))
    assert_outputs_close(
        predictor(prepared | add_batch_inputs(create_molecule(500))),
        run_reference(model, add_batch_inputs(create_molecule(500))),
    )
    feed["bond.index"][:] = 0
    assert_outputs_close(predictor(prepared), expected)


def test_new_query_pairs_reuse_the_plan(tmp_path, monkeypatch):
    model, path = export_spec(tmp_path, LINKS)
    predictor, rng = Predictor(path), np.random.default_rng(0)
    feed = {name: rng.random((300, 4), np.float32) for name in ("user.x", "item.x")}
    feed |= {"bought.index": rng.integers(0, 300, (2, 900)), "bought.pairs.index": [[], []]}
    prepared = predictor.prepare(feed)
    monkeypatch.setattr(predictor, "_session", None)  # Disable the unprepared session.
    pairs = {"bought.pairs.index": rng.integers(0, 300, (2, 50))}
    assert_outputs_close(predictor(prepared | pairs), run_reference(model, feed | pairs))
    with pytest.raises(InputError, match=r"`bought.pairs.index`\[1, 0\] is 300"):
        predictor(prepared | {"bought.pairs.index": [[0], [300]]})


def test_replacing_file_does_not_affect_loaded_model(tmp_path):
    model, path = export_spec(tmp_path, MOLECULES)
    predictor, feed = Predictor(path), add_batch_inputs(create_molecule(400))
    export_spec(tmp_path, MOLECULES, seed=1)
    assert_outputs_close(predictor(predictor.prepare(feed)), run_reference(model, feed))


def test_batch_returns_per_graph_outputs(molecules, monkeypatch):
    model, predictor = molecules
    graphs = [create_molecule(atoms, seed) for seed in range(8) for atoms in (7, 1, 0, 30)]
    expected = [run_reference(model, add_batch_inputs(graph)) for graph in graphs]
    calls, run = [], predictor._session.run
    monkeypatch.setattr(predictor._session, "run", lambda *a: calls.append(1) or run(*a))
    for rows_per_call, min_calls, max_calls in ((50_000, 1, 1), (300, 3, 6)):
        monkeypatch.setattr(batching, "ROWS_PER_CALL", rows_per_call)
        calls.clear()
        for actual, outputs in zip(predictor.batch(iter(graphs)), expected, strict=True):
            assert_outputs_close(actual, outputs)
        assert min_calls <= len(calls) <= max_calls
    assert predictor.batch([]) == []
    np.testing.assert_array_equal(graphs[4]["bond.index"], create_molecule(7, 1)["bond.index"])


def test_batch_accepts_mixed_input_representations(molecules):
    model, predictor = molecules
    graphs = [create_molecule(atoms) for atoms in (3, 1, 4, 5, 6)]
    expected = [run_reference(model, add_batch_inputs(graph)) for graph in graphs]
    graphs[1]["bond.index"] = [[], []]
    graphs[2]["atom.mass"] = graphs[2]["atom.mass"][:, 0]
    graphs[4] = add_batch_inputs(graphs[4])
    for actual, outputs in zip(predictor.batch(graphs), expected, strict=True):
        assert_outputs_close(actual, outputs)


def test_batch_rejects_cross_graph_edge_index(tmp_path):
    text = "graph { node n { x: float } edge e: n -> n } model M { output y = n.x[e.src] }"
    graph = {"n.x": [1, 2], "e.index": [[0], [1]]}
    with pytest.raises(InputError, match=r"graph 0: `e.index`\[0, 0\] is 2"):
        Predictor(export_spec(tmp_path, text)[1]).batch([graph | {"e.index": [[2], [1]]}, graph])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("pool(degree(e), sum)", [[1], [2]]),
        ("degree(e)[self_loops(e).src]", [[0, 0, 1], [0, 0, 0, 1, 1]]),
    ],
)
def test_batch_accepts_featureless_graphs(tmp_path, output, expected):
    text = f"graph {{ node n edge e: n -> n }} model M {{ output y = {output} }}"
    graphs = [{"n.count": 2, "e.index": [[0], [1]]}, {"n.count": 3, "e.index": [[0, 0], [1, 2]]}]
    actual = Predictor(export_spec(tmp_path, text)[1]).batch(graphs)
    assert [outputs["y"][:, 0].tolist() for outputs in actual] == expected


def test_batch_accepts_stateful_series_of_different_lengths(tmp_path):
    text = """graph { node n { x: float[time], h: state[1] } }
    model M { scan { n.h += n.x } output y = 2 * n.h }"""
    graphs = [{"n.x": [[1, 2]]}, {"n.x": [[1, 2]], "n.h": [[10]]}, {"n.x": [[1, 2, 3]]}]
    actual = Predictor(export_spec(tmp_path, text)[1]).batch(graphs)
    assert [outputs["n.h.next"].item() for outputs in actual] == [3, 13, 6]


def test_threads_share_one_predictor(molecules):
    model, predictor = molecules[0], Predictor(molecules[1].path)
    feeds = [add_batch_inputs(create_molecule(atoms)) for atoms in (5, 300, 40, 900) * 4]

    def run_predictions(feed):
        return predictor(predictor.prepare(feed)), predictor(feed), predictor.batch([feed] * 2)[1]

    with ThreadPoolExecutor(8) as pool:
        for feed, results in zip(feeds, list(pool.map(run_predictions, feeds)), strict=True):
            for actual in results:
                assert_outputs_close(actual, run_reference(model, feed))


def test_a_missing_provider_is_an_error(molecules):
    with pytest.raises(ProviderError, match="has no `AbacusExecutionProvider`"):
        Predictor(molecules[1].path, ["AbacusExecutionProvider", CPU])
    assert Predictor(molecules[1].path, [(CPU, {})]).providers == [CPU]


def test_cuda_is_default_if_available_and_required_if_requested(molecules, tmp_path, monkeypatch):
    """The mock lists CUDA but initializes only the CPU, like a runtime with no GPU driver."""
    cpu_path, gpu_path = molecules[1].path, export_spec(tmp_path, MOLECULES, "gpu")[1]
    requested, session_class = [], onnxruntime.InferenceSession

    def create_cpu_session(model, options, providers):
        requested.append(providers)
        return session_class(model, options, providers=[CPU])

    monkeypatch.setattr(sessions.onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(sessions.onnxruntime, "InferenceSession", create_cpu_session)
    Predictor(gpu_path), Predictor(cpu_path)
    Predictor(gpu_path, [(CPU, {})])
    assert requested == [[(CUDA, {"use_tf32": 0}), CPU], [CPU], [(CPU, {})]]
    with pytest.raises(ProviderError):
        Predictor(gpu_path, [(CUDA, {"use_tf32": 1})])
    assert requested[-1] == [(CUDA, {"use_tf32": 1})]
    with pytest.raises(ProviderError, match="failed to initialize"):
        Predictor(gpu_path, [CUDA])
    with pytest.raises(ProviderError, match="--target gpu"):
        Predictor(cpu_path, [CUDA])


def test_structural_requirement_reports_its_message(tmp_path):
    text = """graph { node n { x: float[2] } edge e: n -> n }
    model M { require(degree(e) > 0, "isolated node") output y = pool(n.x[e.src], sum, dst) }"""
    predictor = Predictor(export_spec(tmp_path, text)[1])
    for nodes in (3, 1000):
        feed = {"n.x": np.ones((nodes, 2)), "e.index": [[0], [1]]}
        for call in (predictor, lambda feed: predictor(predictor.prepare(feed))):
            with pytest.raises(InputError, match="isolated node"):
                call(feed)


def test_derives_the_residuals_of_subtracted_timestamps(tmp_path):
    text = """graph { node n { time: float } edge e: n -> n }
    model M { output y = n.time[e.dst] - n.time[e.src] }"""
    path = export_spec(tmp_path, text)[1]
    predictor, expected = Predictor(path), [[5], [30], [60], [90]]
    times = 1_700_000_000 + np.array([0, 5, 35, 95, 185])
    feed = {"n.time": times, "e.index": np.stack([np.arange(4), np.arange(1, 5)])}
    graph = predictor.prepare(feed)
    for outputs in (predictor(feed), predictor(graph), *predictor.batch([feed, feed])):
        assert outputs["y"].tolist() == expected
    assert predictor(graph | {"n.time": 2 * times})["y"].tolist() == [[10], [60], [120], [180]]
    assert predictor(graph | {"n.time": np.arange(5, dtype=np.float32)})["y"].tolist() == [[1]] * 4
    dates = np.datetime_as_string(times.astype("datetime64[s]")).tolist()
    tables = {"n": {"id": range(5), "time": dates}, "e": {"src": range(4), "dst": range(1, 5)}}
    assert Predictions(path, tables).build_tables()["e"]["y"].to_pylist() == [5, 30, 60, 90]
