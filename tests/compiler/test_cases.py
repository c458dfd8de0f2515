"""Edge cases that other GNN libraries mishandle, with explicit expected values, on each backend."""

import numpy as np
import pytest
import torch

from gnnspec import InputError
from tests.support.backends import (
    BACKENDS,
    TORCH_BACKENDS,
    compile_text,
    make_runner,
    make_torch_runner,
)

NODES = "graph { node v { x: float } edge e: v -> v { x: float } }\n"
SPECS = {
    "reducers": NODES
    + """model M {
        output total = pool(e.x, sum, to = dst) + 0 * v.x
        output average = pool(e.x, mean, to = dst)
        output largest = pool(e.x, max, to = dst)
        output smallest = pool(e.x, min, to = dst)
        output spread = pool(e.x, std, to = dst)
        output shares = softmax(e.x, per = dst)
        output attended = pass e { message softmax(e.x, per = dst) * v.x[src] aggregate sum }
        output looped = pass self_loops(e) { message v.x[src] aggregate sum }
    }""",
    "wide": """graph { node v edge e: v -> v { x: float[16] } }
        model M { output total = pool(e.x, sum, to = dst) }""",
    "logs": NODES
    + """model M {
        output total = pool(log(v.x), sum)
        output best = pool(sqrt(v.x - 1), max)
        output shared = pass e { message (v.x / degree(e))[src] aggregate sum }
    }""",
    "offsets": NODES
    + """model M {
        output y = pool(relu(linear(v.x[e.src] - v.x[e.dst], 2, init = 0.7)), sum, to = dst)
    }""",
    "spread": NODES + "model M { output y = pool(v.x, std) output z = std(v.x * ones(100)) }",
    "graphs": NODES + "model M { output total = pool(v.x, sum) }",
    "gcn": "use std.conv (GCN)\n" + NODES + "model M { output y = GCN(v.x, e, 1) }",
    "weighted": "use std.conv (GCN)\n" + NODES + "model M { output y = GCN(v.x, e, 1, e.x) }",
    "lstm": NODES + "model M { output y = pool(e.x, lstm(3), to = dst) }",
    "undirected": """graph { node v { x: float } edge e: v -- v }
        model M { output y = pass e { message v.x[src] aggregate sum } }""",
    "cell": """graph { node v { x: float[time], h: state[1] } }
        model M { scan { v.h = v.h + v.x; y = v.h } output running = y }""",
}


@pytest.fixture(scope="module", params=BACKENDS)
def run(request, tmp_path_factory):
    runners = {}

    def run_spec(name, feed):
        if name not in runners:
            directory = tmp_path_factory.mktemp(name)
            model = compile_text(directory, SPECS[name])
            if name in ("gcn", "weighted"):
                for weight in model.parameters():
                    weight.data.fill_(float(weight.dim() == 2))
            inputs = {input_spec.name for input_spec in model.interface.inputs}
            runners[name] = inputs, make_runner(model, request.param, directory)
        inputs, function = runners[name]
        return function({key: x for key, x in feed.items() if key in inputs})

    return run_spec


def make_graph_feed(x, src=(), dst=(), values=None):
    return {
        "v.x": np.array(x, np.float32),
        "v.count": np.array(len(x)),
        "e.index": np.array([src, dst], np.int64),
        "e.x": np.array(np.zeros(len(src)) if values is None else values, np.float32),
    }


def make_segment_feed(values, dst, node_count):
    return make_graph_feed([0] * node_count, [0] * len(dst), dst, values)


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual.ravel(), expected, rtol=0, atol=tolerance)


def test_sum_and_mean_include_every_edge(run):
    out = run("reducers", make_segment_feed([2, 3, 7], [1, 1, 1], 3))
    assert_close(out["total"], [0, 12, 0])
    assert_close(out["average"], [0, 4, 0])


def test_max_and_min_are_not_initialized_to_zero(run):
    out = run("reducers", make_segment_feed([-5, -2, 4], [0, 0, 1], 3))
    assert_close(out["largest"], [-2, 4, 0])
    assert_close(out["smallest"], [-5, 4, 0])


def test_softmax_subtracts_per_segment_maximum(run):
    assert_close(
        run("reducers", make_segment_feed([-200, -201, 3], [0, 0, 1], 2))["shares"],
        [0.7311, 0.2689, 1],
        1e-4,
    )


STD_FEED = make_segment_feed([3, 3, 1, 3, 10000, 10001], [0, 0, 1, 1, 2, 2], 4)


def test_std_is_exact_with_a_large_mean(run):
    assert_close(run("reducers", STD_FEED)["spread"], [0, 1, 0.5, 0])


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_std_has_finite_gradients(tmp_path, backend):
    model = compile_text(tmp_path, NODES + "model M { output y = pool(e.x, std, to = dst) }")
    values = torch.tensor(STD_FEED["e.x"], requires_grad=True)
    make_torch_runner(model, backend)[1](STD_FEED | {"e.x": values})["y"].sum().backward()
    assert_close(values.grad.numpy(), [0, 0, -0.5, 0.5, -0.5, 0.5])


# Triton's interpreter has one thread and would take minutes.
@pytest.mark.parametrize("run", [x for x in BACKENDS if x != "triton"], indirect=True)
def test_multithreaded_sum_has_no_lost_updates(run, two_threads):
    feed = make_segment_feed(np.ones((100_000, 16)), np.arange(100_000) % 4, 4)
    for _ in range(20):
        assert (run("wide", feed)["total"] == 25_000).all()


def test_empty_edge_set_reduces_to_zeros(run):
    out = run("reducers", make_graph_feed([1, 2, 4]))
    for name in ("total", "average", "largest", "smallest", "spread", "attended"):
        assert_close(out[name], [0, 0, 0])


def test_node_count_is_dynamic(run):
    assert_close(
        run("reducers", make_graph_feed([1, 2, 3, 4, 5], [0, 3], [1, 4]))["looped"], [1, 3, 3, 4, 9]
    )


def test_trailing_empty_graph_is_preserved(run):
    feed = make_graph_feed([1, 2, 5]) | {
        "v.batch": np.array([0, 0, 1]),
        "global.count": np.array(3),
    }
    assert_close(run("graphs", feed)["total"], [3, 5, 0])


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        ([0, 1], [1, 0], [3, 3]),
        ([0, 1, 0], [1, 0, 0], [3, 3]),
        ([0, 0, 1], [1, 1, 0], [2.633, 2.9663]),
        ([], [], [2, 4]),
    ],
    ids=["pair", "self loop", "repeated edge", "no stale structure"],
)
def test_gcn_matches_expected_values_on_two_nodes(run, src, dst, expected):
    run("gcn", make_graph_feed([2, 4], [0, 1], [1, 0]))
    assert_close(run("gcn", make_graph_feed([2, 4], src, dst))["y"], expected, 1e-4)


def test_negative_degrees_are_an_error(run):
    with pytest.raises(InputError, match="weights"):
        run("weighted", make_graph_feed([2, 4], [0, 1], [1, 0], [-3, -3]))


def test_lstm_accepts_unsorted_edges(run):
    unsorted = run("lstm", make_segment_feed([1, 2, 3], [1, 0, 1], 2))["y"]
    assert np.abs(unsorted).min() > 0
    assert_close(unsorted, run("lstm", make_segment_feed([2, 1, 3], [0, 1, 1], 2))["y"].ravel())


def test_lstm_is_unaffected_by_padding(run):
    batched = run("lstm", make_segment_feed([5, 1, 2, 3], [0, 1, 1, 1], 2))["y"]
    assert_close(batched[0], run("lstm", make_segment_feed([5], [0], 1))["y"][0])


@pytest.mark.parametrize("position", [-1, 2])
def test_error_reports_out_of_range_index(run, position):
    with pytest.raises(InputError, match=rf"`e.index`\[0, 1\] is {position}"):
        run("gcn", make_graph_feed([2, 4], [0, position], [1, 0]))


def test_one_direction_of_an_undirected_edge_is_an_error(run):
    with pytest.raises(InputError, match="both directions"):
        run("undirected", make_graph_feed([2, 4], [0], [1]))


def test_state_persists_across_calls(run):
    steps = np.array([[1, 2, 3]], np.float32)
    assert_close(run("cell", {"v.x": steps})["running"], [1, 3, 6])
    state = {}
    for step, expected in enumerate([1, 3, 6]):
        out = run("cell", {"v.x": steps[:, step : step + 1], **state})
        assert_close(out["running"], [expected])
        state = {"v.h": out["v.h.next"]}


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_batch_norm_trains_on_one_row(tmp_path, backend):
    model = compile_text(tmp_path, NODES + "model M { output y = batch_norm(linear(v.x, 2)) }")
    module, call = make_torch_runner(model, backend)
    call(make_graph_feed([3]))["y"].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in module.parameters())
    assert module.y_linear.weight.grad.abs().min() > 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_heterogeneous_inputs_use_declared_names(tmp_path, backend):
    spec = """graph {
        node paper { x: float }  node author
        edge cites: paper -> paper  edge wrote: author -> paper  edge read: paper -> author
    }
    model M {
        output seen = pool(pool(paper.x[cites.src], sum, to = dst)[read.src], sum, to = dst)
        output authors = degree(wrote)
    }"""
    feed = {
        "paper.x": [5.0, 7.0],
        "author.count": 3,
        "cites.index": [[0], [1]],
        "wrote.index": [[0, 2], [1, 1]],
        "read.index": [[1], [2]],
    }
    model = compile_text(tmp_path, spec)
    assert {input_spec.name for input_spec in model.interface.inputs} == feed.keys()
    out = make_runner(model, backend, tmp_path)(feed)
    assert_close(out["seen"], [0, 0, 5])
    assert_close(out["authors"], [0, 2])


def test_nonfinite_values_do_not_propagate_to_other_rows(run):
    feed = {"v.x": [1.0, 2.0, 0.0, 5.0], "v.batch": [0, 0, 1, 1], "global.count": 2}
    actual = run("logs", feed | {"e.index": [[0, 1], [1, 0]]})
    np.testing.assert_allclose(actual["total"][:, 0], [np.log(2), -np.inf], rtol=1e-6)
    np.testing.assert_array_equal(actual["best"][:, 0], [1, np.nan])
    np.testing.assert_array_equal(actual["shared"][:, 0], [2, 1, 0, 0])


def test_the_difference_of_large_coordinates_is_exact(run):
    actual = run("offsets", {"v.x": [16_000_001.0, 16_000_000.0], "e.index": [[0], [1]]})
    np.testing.assert_allclose(actual["y"][1], [0.7, 0.7], rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "expected_std"), [([1e6, 1e6 + 1] * 1000, 0.5), ([1.7e9] * 100, 0)]
)
def test_std_is_accurate_for_many_large_values(run, values, expected_std):
    actual = run("spread", {"v.x": values, "v.batch": [0] * len(values), "global.count": 1})
    assert (actual["y"].item(), actual["z"].max()) == (pytest.approx(expected_std, abs=1e-6), 0)
