"""A timed label depends only on rows up to its timestamp, in training and in prediction."""

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec.core.diagnostics import SpecError
from gnnspec.data import DataError, snapshots
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks import sampled
from gnnspec.training.trainer import open_trainer
from tests.training.projects import Project

pytestmark = pytest.mark.usefixtures("cache_directory")

CHURN = """
graph {{
  node customer {{ churned: bool }}
  node event {{ signal: float }}
  edge about: event -> customer
}}
model Churn {{
  output risk = linear(pass about {{ message event.signal[src] aggregate sum }}, 1)
}}
train {{
  predict customer.churned from risk
  split = time(val = 0.1, test = 0.4)
  optimizer = adam(lr = 0.2)
  epochs = 15
  {settings}
}}"""


def format_dates(days):
    return np.datetime64("2024-01-01") + np.asarray(days)


def make_churn_project(root, timed_set="about", column="time", settings="", count=600):
    """Random labels, each leaked by an event one day later. Earlier events are noise."""
    rng, project = np.random.default_rng(0), Project(root)
    churned, days = rng.random(count) < 0.5, rng.integers(100, size=count)
    event_times = {column: format_dates([*days - 1, *days + 1])}
    tables = {
        "customer": {"id": range(count), "time": format_dates(days), "churned": churned},
        "event": {"id": range(2 * count), "signal": [*rng.random(count), *churned * 4.0 - 2]},
        "about": {"src": range(2 * count), "dst": [*range(count)] * 2},
    }
    tables[timed_set] |= event_times
    for name, columns in tables.items():
        project.write_table(name, **columns)
    return project.write_spec(CHURN.format(settings=settings))


def compute_test_auc(project, **overrides):
    with open_trainer(project.build_setup(**overrides)) as trainer:
        trainer.fit()
        return trainer.compute_metrics()["test"]["auc"]


def rename_column(project, table, old, new):
    path = project.data / f"{table}.csv"
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("settings", ["", "sampler = neighbors([5], causal = true)"])
@pytest.mark.parametrize(
    ("timed_set", "column"), [("about", "time"), ("about", "order_date"), ("event", "placed")]
)
def test_later_events_do_not_leak_labels(tmp_path, timed_set, column, settings):
    project = make_churn_project(tmp_path, timed_set, column, settings)
    assert compute_test_auc(project) == pytest.approx(0.5, abs=0.1)


def test_unix_times_are_recognized_under_any_name(tmp_path):
    project = make_churn_project(tmp_path, count=50)
    seconds = format_dates(range(100)).astype("datetime64[s]").astype(int)
    project.write_table("event", id=range(100), signal=range(100), booked=seconds, user_id=seconds)
    assert project.build_setup().dataset.time_columns["event"] == "booked"


def test_explicit_settings_disable_causal_masking(tmp_path):
    project = make_churn_project(tmp_path)
    assert compute_test_auc(project, causal="false") == 1
    assert compute_test_auc(project.edit_spec("-> customer", "-> customer at none")) == 1


def test_training_lists_timed_and_visible_sets(tmp_path):
    notes = "\n".join(make_churn_project(tmp_path, column="order_date").build_setup().notes)
    assert "timed: `customer` at `time`, `about` at `order_date`; always visible: `event`" in notes
    assert 'confirm it with `edge about: event -> customer at "order_date"`' in notes


def test_renamed_time_column_is_an_error_at_prediction(tmp_path):
    project = make_churn_project(tmp_path, count=50)
    project.train(epochs=1)
    rename_column(project, "about", "time", "timestamp")
    with pytest.raises(DataError, match="no column `time` for the time of `about`"):
        project.predict("customer")


def test_small_causal_prediction_requires_no_cache_directory(tmp_path):
    project = make_churn_project(tmp_path, count=50)
    (tmp_path / "cache").write_text("a file")
    project.train(epochs=1)
    assert len(project.predict("customer")["id"]) == 50


def test_ambiguous_time_columns_require_at(tmp_path):
    project = make_churn_project(tmp_path, count=50)
    dates = format_dates(range(100))
    project.write_table("event", id=range(100), signal=range(100), sent=dates, paid=dates)
    with pytest.raises(DataError, match=r'(?s)each of `sent`, `paid`.*`node event at "sent"`'):
        project.build_setup()
    project.edit_spec("node event", 'node event at "paid"')
    assert project.build_setup().dataset.time_columns["event"] == "paid"

    rename_column(project, "customer", "time", "birthday")
    with pytest.raises(DataError, match='`node customer at "birthday"`'):
        project.build_setup(split="random")
    assert not project.build_setup(split="random", causal="false").dataset.is_causal


def test_times_in_different_units_are_an_error(tmp_path):
    project = make_churn_project(tmp_path, count=50)
    project.write_table("event", id=range(100), signal=range(100), year=[2025] * 100)
    with pytest.raises(DataError, match=r"`customer\.time` and `event\.year` appear to have diff"):
        project.build_setup()


def test_missing_values_are_imputed_in_causal_and_chunked_prediction(tmp_path, request):
    project = make_churn_project(tmp_path, count=50)
    project.edit_spec("event.signal[src]", "standardize(event.signal)[src]")
    project.write_table("event", id=range(100), signal=["", *range(99)])
    project.train(epochs=1)
    assert np.isfinite(project.predict("customer")["churned_p"]).all()
    project.train(epochs=1, causal="false", overwrite=True)
    expected = project.predict("customer")["churned_p"]
    request.getfixturevalue("low_size_thresholds")
    assert project.predict("customer")["churned_p"] == pytest.approx(expected, abs=1e-6)


RANDOM_SPEC = """use std.conv (GCN, SAGE)
graph {{
  node v {{ x: float[2], y: float }}
  node w at "seen" {{ x: float[2] }}
  edge e: v -- v {{ weight: float, y: float }}
  edge f: v -> v
  edge b: w -> v
  global {{ y: float }}
}}
model M {{
  h = SAGE(standardize(w.x), b, 4, root = standardize(v.x))
  h = tanh({layer})
  output on_nodes = linear(h, 1)
  output on_edges = linear(h[e.src] * h[e.dst] + h[e.src], 1)
  output on_graphs = linear(pool(h, mean), 1)
  output on_pairs = dot(h[pairs(e).src], h[pairs(e).dst])
}}
train {{ predict {target}  epochs = 2  select = last  split = time(val = 5, test = 7) }}"""
TARGETS = {
    "v": "v.y from on_nodes",
    "e": "e.y from on_edges",
    "global": "global.y from on_graphs",
    "links": "e from on_pairs",
}
LAYERS = {
    "degrees": "GCN(h, e, 4, weight = e.weight) + log(1 + degree(reverse(f)))",
    "derived": "GCN(h, undirected(f), 4) + SAGE(h, reverse(compose(self_loops(e), f)), 4)",
    "lstm": "pass e { message h[src] aggregate lstm }",
    "pool": "SAGE(h, e, 4) + pool(h, mean) + pool(e.weight, max, to = global)",
    "select": "SAGE(h, select(e, e.weight > 0.5), 4) + rank(h[0])",
    "batch_norm": "batch_norm(SAGE(batch_norm(h), e, 4))",
    "plain": "GCN(h, e, 4)",
}
PRESENT = 6


def generate_tables(seed, target, future_seed=None, graph_count=1):
    """Random tables. `future_seed` changes each row later than `PRESENT`, and adds rows."""
    rng, count = np.random.default_rng(seed), 24 * graph_count
    node_times = np.where(np.arange(count) % 2, rng.permutation(count // 2).repeat(2) % 10, 0)

    def generate_edges(rng, size):
        offsets = 24 * rng.integers(graph_count, size=size)
        return {key: offsets + rng.integers(24, size=size) for key in ("src", "dst")}

    def generate_nodes():
        ids = np.arange(count)
        return {"id": ids, "graph": ids // 24, "x0": rng.random(count), "x1": rng.random(count)}

    def generate_timed_edges(rng, min_time):
        edges = generate_edges(rng, 3 * count)
        times = np.maximum(rng.integers(min_time, 10, 3 * count), node_times[edges["src"]])
        edges["time"] = np.maximum(times, node_times[edges["dst"]])
        # Both directions of an undirected edge must have the same values.
        phases = edges["src"] * edges["dst"] + edges["time"] + rng.random()
        return edges | {"weight": np.sin(phases) ** 2, "y": np.cos(phases)}

    tables = {
        "v": generate_nodes() | {"time": node_times, "y": rng.random(count)},
        "w": generate_nodes() | {"seen": rng.integers(10, size=count)},
        "e": generate_timed_edges(rng, 0),
        "f": generate_edges(rng, 2 * count),
        "b": generate_edges(rng, 2 * count),
        "graphs": {"id": np.arange(graph_count), "y": rng.random(graph_count)},
    }
    if target == "global":
        tables["graphs"]["time"] = np.arange(graph_count) + 2
    if future_seed is None:
        return tables
    rng = np.random.default_rng(future_seed)
    for name, times in (("v", node_times), ("w", tables["w"]["seen"])):
        tables[name]["x0"] = np.where(times > PRESENT, rng.random(count) * 9, tables[name]["x0"])
    is_past, later_edges = tables["e"]["time"] <= PRESENT, generate_timed_edges(rng, PRESENT + 1)
    tables["e"] = {key: np.append(x[is_past], later_edges[key]) for key, x in tables["e"].items()}
    for name, source_times in (("f", node_times), ("b", tables["w"]["seen"])):
        edges = generate_edges(rng, count)
        is_later = np.maximum(source_times[edges["src"]], node_times[edges["dst"]]) > PRESENT
        tables[name] = {key: np.append(x, edges[key][is_later]) for key, x in tables[name].items()}
    return tables


def make_random_project(root, layer, target, seed, future_seed=None):
    project = Project(root)
    graph_count = 7 if target == "global" else 1 + seed % 2
    for name, columns in generate_tables(seed, target, future_seed, graph_count).items():
        project.write_table(name, **columns)
    return project.write_spec(RANDOM_SPEC.format(layer=LAYERS[layer], target=TARGETS[target]))


@pytest.mark.parametrize(
    ("layer", "target", "overrides"),
    [
        *((layer, "v", {}) for layer in LAYERS if layer != "plain"),
        ("degrees", "e", {}),
        ("pool", "e", {}),
        ("pool", "global", {}),
        ("degrees", "v", {"sampler": "neighbors([2, 2])"}),
        ("plain", "v", {"sampler": "importance([2, 2])"}),
        ("plain", "e", {"sampler": "layerwise([9, 9])"}),
        ("plain", "links", {}),
        ("plain", "links", {"hide": "0"}),
        ("plain", "links", {"sampler": "neighbors([2, 2])"}),
    ],
)
def test_later_rows_change_neither_weights_nor_predictions(tmp_path, layer, target, overrides):
    seed, results = len(layer + target), []
    for future_seed in (None, 1):
        project = make_random_project(tmp_path / str(future_seed), layer, target, seed, future_seed)
        with open_trainer(project.build_setup(**overrides)) as trainer:
            trainer.fit()
            [val], [test] = map(trainer.evaluator.predict_split, (VAL, TEST))
        # Negatives avoid the links of every split, so only the positives are comparable.
        predicted = val.predicted[val.labels == 1] if target == "links" else val.predicted
        results.append((trainer.model.state_dict(), predicted.sort(dim=0).values, test.predicted))
    (weights, past, future), (other_weights, other_past, other_future) = results
    assert len(past)
    torch.testing.assert_close(other_weights, weights)
    torch.testing.assert_close(other_past, past)
    assert future.shape != other_future.shape or not torch.allclose(future, other_future)


def run_on_earlier_rows(model, tables, time):
    """The reference: run the module on tables from which later rows are deleted."""
    masks = {"v": tables["v"]["time"] <= time, "w": tables["w"]["seen"] <= time}
    feed = {"global.count": 1, "e.pairs.index": np.zeros((2, 0), np.int64)}
    for name, mask in masks.items():
        feed[f"{name}.x"] = np.stack([tables[name]["x0"], tables[name]["x1"]], 1)[mask]
        feed[f"{name}.batch"] = np.zeros(mask.sum(), np.int64)
    for name, source in (("e", "v"), ("f", "v"), ("b", "w")):
        columns = tables[name]
        times = columns.get("time", np.zeros_like(columns["src"]))
        rows = np.stack([times, columns["src"], columns["dst"], columns.get("weight", times)], 1)
        rows = rows[(times <= time) & masks[source][columns["src"]] & masks["v"][columns["dst"]]]
        if name == "e":
            distinct, counts = np.unique(rows, axis=0, return_counts=True)
            multiplicities = {}
            for (t, a, b, weight), count in zip(distinct.tolist(), counts, strict=True):
                for key in ((t, a, b, weight), (t, b, a, weight)):
                    multiplicities[key] = max(multiplicities.get(key, 0), count)
            rows = np.array([k for k in sorted(multiplicities) for _ in range(multiplicities[k])])
            feed["e.weight"] = rows.reshape(-1, 4)[:, 3:]
        src, dst = rows.reshape(-1, 4)[:, 1:3].astype(np.int64).T
        feed[f"{name}.index"] = (
            np.stack([masks[source].cumsum()[src], masks["v"].cumsum()[dst]]) - 1
        )
    inputs = {input_spec.name for input_spec in model.interface.inputs}
    outputs = model({name: torch.as_tensor(x) for name, x in feed.items() if name in inputs})
    return outputs["on_nodes"].detach().numpy()[tables["v"]["time"][masks["v"]] == time, 0]


@pytest.mark.parametrize("layer", ["degrees", "derived", "lstm", "select"])
def test_predictions_match_model_run_on_earlier_rows(tmp_path, layer, request):
    project, tables = make_random_project(tmp_path, layer, "v", 0), generate_tables(0, "v")
    project.train()
    model, expected = gnnspec.load(project.run), np.zeros(24)
    for time in np.unique(tables["v"]["time"]):
        expected[tables["v"]["time"] == time] = run_on_earlier_rows(model, tables, time)
    np.testing.assert_allclose(project.predict("v")["y"], expected, atol=1e-5)
    request.getfixturevalue("low_size_thresholds")
    request.getfixturevalue("monkeypatch").setattr(
        "gnnspec.inference.layerwise.MAX_CHUNK_ELEMENTS", 100
    )
    np.testing.assert_allclose(project.predict("v")["y"], expected, atol=1e-5)


def test_randomly_split_links_use_only_earlier_edges(tmp_path):
    project = make_random_project(tmp_path, "plain", "links", 0)
    with open_trainer(project.build_setup(split="random(test = 0.4)")) as trainer:
        links, plan = (
            trainer.task.supervision.links["e"],
            trainer.task.supervision.plan_evaluation(TEST),
        )
    positives = [step["e.pairs"].seeds.ids[:, step["e.pairs"].is_link] for _, step in plan]
    assert sum(pairs.shape[1] for pairs in positives) == links.positives[TEST].shape[1]
    assert plan[-1][0].edge_masks["e"].any()
    for (view, _), pairs in zip(plan, positives, strict=True):
        last_visible_time = links.times[view.edge_masks["e"]].max(initial=-1)
        assert (last_visible_time < links.get_first_timestamps(pairs)).all()


@pytest.mark.parametrize(
    ("target", "overrides"), [("v", {}), ("v", {"sampler": "neighbors([2, 2])"}), ("links", {})]
)
def test_model_that_cannot_be_causal_is_rejected_at_its_line(
    tmp_path, monkeypatch, target, overrides
):
    monkeypatch.setattr(snapshots, "MAX_SNAPSHOT_FACTOR", 2)
    monkeypatch.setattr(snapshots, "MIN_SNAPSHOT_ROW_LIMIT", 0)
    project = make_random_project(tmp_path, "plain", target, 0)
    project.edit_spec("GCN(h, e, 4)", "GCN(h, e, 4) + pool(v.x[0], mean)")
    with pytest.raises(SpecError) as error:
        project.train(**overrides)
    [diagnostic] = error.value.diagnostics
    assert "pool(v.x[0], mean)" in diagnostic.span.text
    assert "`causal = false`" in diagnostic.help


def count_epoch_rows(root, count, time_count):
    """Return the node rows of one epoch of a two-hop model on a random graph of degree 4."""
    rng, project = np.random.default_rng(0), Project(root)
    times = np.arange(count) * time_count // count
    project.write_table("v", id=range(count), time=times, x=times, y=rng.random(count))
    src, dst = rng.integers(count, size=(2, 4 * count))
    project.write_table("e", src=src, dst=dst)
    project.write_spec("""use std.conv (SAGE)
graph { node v { x: float, y: float } edge e: v -> v }
model M { output z = SAGE(SAGE(v.x, e, 4), e, 1) }
train { predict v.y from z  split = random() }""")
    with open_trainer(project.build_setup()) as trainer:
        batches = list(trainer.task.iter_training_batches(np.random.default_rng(0)))
        seed_count = (trainer.setup.partition.sets["v"] == TRAIN).sum()
    assert sum(len(batch.target_labels[0].labels) for batch in batches) == seed_count
    return sum(len(batch.feed["sample"].sample.get_nodes("v", 1)[0]) for batch in batches)


def test_seeds_share_history_and_cost_is_linear_in_distinct_timestamps(tmp_path, monkeypatch):
    assert count_epoch_rows(tmp_path / "shared", 2000, 1) <= 2000
    monkeypatch.setattr(sampled, "MAX_STEP_ELEMENTS", 1)
    small, large = (count_epoch_rows(tmp_path / str(n), n, n) for n in (500, 4000))
    assert large < 10 * small


@pytest.mark.parametrize("timed_set", ["about", "event"])
@pytest.mark.parametrize(("time_of_day", "sees_same_day"), [("", True), (" 12:00", False)])
def test_date_only_event_is_ordered_after_datetime_label(
    tmp_path, timed_set, time_of_day, sees_same_day
):
    project, days = Project(tmp_path), np.arange(30)
    label_times = [f"{date}{time_of_day}" for date in format_dates(days)]
    project.write_table("customer", id=days, time=label_times, churned=days % 2)

    def write_events(signals):
        tables = {
            "event": {"id": range(60), "signal": np.repeat(signals, 30)},
            "about": {"src": range(60), "dst": [*days, *days]},
        }
        tables[timed_set]["date"] = format_dates([*days - 1, *days])
        for name, columns in tables.items():
            project.write_table(name, **columns)

    def predict_with_signals(signals):
        write_events(signals)
        return project.predict("customer")

    write_events([1, 1])
    project.write_spec(CHURN.format(settings="")).train(epochs=1)
    expected = predict_with_signals([1, 1])
    assert predict_with_signals([2, 1]) != expected
    assert (predict_with_signals([1, 2]) != expected) == sees_same_day
