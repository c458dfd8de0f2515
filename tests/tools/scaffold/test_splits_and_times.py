"""`init` uses a predefined split, declares event times, and reads irregular cells correctly."""

import numpy as np
import pandas as pd
import pytest

from gnnspec.data import DataError
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.splits import TEST, TRAIN, VAL
from tests.tools.scaffold.projects import (
    CLASSES,
    DST,
    EDGE_COUNT,
    NODE_COUNT,
    NUMBERS,
    SRC,
    build_setup,
    get_row_splits,
    list_input_columns,
    make_graph,
    write_spec,
)

ROWS = np.arange(NODE_COUNT)
SPLIT_IDS = np.array([TRAIN, TEST, TRAIN, VAL, TRAIN])[ROWS % 5]
SPLIT_NAMES = np.array(["train", "val", "test"])[SPLIT_IDS]
NODE_DAYS = np.random.default_rng(0).permutation(NODE_COUNT)
EDGE_DAYS = np.random.default_rng(1).integers(NODE_COUNT, size=EDGE_COUNT)


def format_dates(days):
    return (np.datetime64("2023-01-01") + days).astype(str)


@pytest.mark.parametrize("table", ["nodes", "splits"])
@pytest.mark.parametrize(
    "columns",
    [
        {"set": SPLIT_NAMES},
        {"Data Split": np.char.upper(SPLIT_NAMES)},
        {"bucket": SPLIT_NAMES},
        {"split_0": SPLIT_NAMES, "split_1": SPLIT_NAMES[::-1]},
        {"fold": SPLIT_NAMES},
        {"fold": np.array([0, 4, 1, 3, 2])[ROWS % 5]},
        {f"{name}_mask": name == SPLIT_NAMES for name in ("train", "val", "test")},
        {"isTest": (SPLIT_IDS == TEST) * 1, "isValid": (SPLIT_IDS == VAL) * 1},
    ],
    ids="-".join,
)
def test_uses_predefined_split(tmp_path, columns, table):
    data = make_graph(label=CLASSES)
    data[table] = data.get(table, {"id": ROWS}) | columns
    spec, _ = write_spec(tmp_path, data)
    assert get_row_splits(build_setup(spec, data), "nodes").tolist() == SPLIT_IDS.tolist()
    assert list_input_columns(spec) == {"nodes.noise"}


def test_timed_edge_labels_are_causal_and_split_by_time(tmp_path):
    data = make_graph({"order_date": format_dates(EDGE_DAYS), "fraud": np.arange(EDGE_COUNT) % 2})
    setup = build_setup(write_spec(tmp_path, data, "fraud")[0], data)
    split_ids = get_row_splits(setup, "edges")
    assert setup.dataset.is_causal and setup.dataset.time_columns == {"edges": "order_date"}
    assert EDGE_DAYS[split_ids == TRAIN].max() < EDGE_DAYS[split_ids == VAL].min()
    assert EDGE_DAYS[split_ids == VAL].max() < EDGE_DAYS[split_ids == TEST].min()


@pytest.mark.parametrize(
    ("node_columns", "edge_columns", "expected"),
    [
        pytest.param(
            {"signed_up": format_dates(NODE_DAYS), "last_seen": format_dates(NODE_DAYS + 9)},
            {"ordered": format_dates(EDGE_DAYS), "refunded": format_dates(EDGE_DAYS + 9)},
            {"nodes": "signed_up", "edges": "refunded"},
            id="earliest for labels, latest for context",
        ),
        pytest.param(
            {
                "birth_date": format_dates(NODE_DAYS - 9000),
                "cancelled": np.where(CLASSES == 0, format_dates(NODE_DAYS), None),
            },
            {"when": format_dates(EDGE_DAYS)},
            {"nodes": None, "edges": "when"},
            id="not event times",
        ),
        pytest.param(
            {"createdAt": 1.6e9 + NODE_DAYS},
            {"event_time": 1.6e9 + EDGE_DAYS, "travel_time": EDGE_DAYS / 7},
            {"nodes": "createdAt", "edges": "event_time"},
            id="unix times",
        ),
        pytest.param(
            {"year": 2000 + NODE_DAYS // 20},
            {"year": 2000 + EDGE_DAYS // 20},
            {"nodes": "year", "edges": "year"},
            id="shared period",
        ),
        pytest.param({"year": 2000 + NODE_DAYS // 20}, {}, {"nodes": None}, id="feature"),
    ],
)
def test_declares_event_times(tmp_path, node_columns, edge_columns, expected):
    data = make_graph(edge_columns, label=CLASSES, **node_columns)
    setup = build_setup(write_spec(tmp_path, data)[0], data)
    assert setup.program.schema.times == expected
    assert setup.dataset.is_causal == bool(expected["nodes"])


def test_time_column_can_be_overridden(tmp_path):
    data = make_graph(label=CLASSES, a=format_dates(NODE_DAYS), b=format_dates(NODE_DAYS + 1))
    for column, expected in (("b", "b"), ("none", None)):
        spec, _ = write_spec(tmp_path, data, time_columns={"nodes": column})
        assert build_setup(spec, data).program.schema.times == {"nodes": expected}
    with pytest.raises(DataError, match="no set `node`; the sets are `edges`, `nodes`"):
        generate_spec(data, time_columns={"node": "a"})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([r"\N", *(f"{n * n}" for n in ROWS[1:])], [np.nan, 1, 4]),
        ([f"${n * n}.50" for n in ROWS], [0.5, 1.5, 4.5]),
        ([f"{n * 3}%" for n in ROWS], [0, 0.03, 0.06]),
        (["unknown", *(f"{n % 10 + 1}" for n in ROWS[1:])], [np.nan, 2, 3]),
    ],
)
def test_formatted_numbers_are_parsed_as_numeric(tmp_path, cells, expected):
    for predict, data in (("y", make_graph(y=cells)), ("z", make_graph(y=cells, z=NUMBERS))):
        data["nodes"].pop("noise")
        setup = build_setup(write_spec(tmp_path, data, predict)[0], data)
        np.testing.assert_allclose(setup.dataset.get_column("nodes.y")[:3, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "predict", "expected_classes", "label_count"),
    [
        (np.array(["none", "1", "2"])[CLASSES], "label", {"none", "1", "2"}, NODE_COUNT),
        (np.where(ROWS < 60, ROWS % 2, -1), "label", {"0", "1"}, 60),
        (CLASSES - 1, "label:class[3]", {"-1", "0", "1"}, NODE_COUNT),
        (np.where(CLASSES, 1, -1), "label", {"-1", "1"}, NODE_COUNT),
    ],
)
def test_infers_classes(tmp_path, cells, predict, expected_classes, label_count):
    data = make_graph(label=cells)
    labels = build_setup(write_spec(tmp_path, data, predict)[0], data).dataset.nodes["nodes"]
    assert set(labels.columns["label"].names) == expected_classes
    assert labels.get_valid_mask("label").sum() == label_count


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (CLASSES - 1, "-1 could be a class or mark an unlabeled row"),
        (np.array(["unknown", "1", "2"])[CLASSES], "`unknown` could be a class"),
        (["seven", *map(str, ROWS[1:] % 10)], "position 0, column `y`: `seven` is not a number"),
        (np.where(ROWS < 60, NUMBERS**2, -1), "most values are -1"),
    ],
)
def test_rejects_ambiguous_target(cells, message):
    with pytest.raises(DataError, match=message):
        generate_spec(make_graph(y=list(cells)), ["y"])


def test_target_type_can_be_specified_explicitly(tmp_path):
    data = make_graph(y=CLASSES)
    [target] = build_setup(write_spec(tmp_path, data, "y:float")[0], data).program.targets
    assert target.attribute.kind == "float"


@pytest.mark.parametrize("column", ["quarter", "period"])
def test_forecasts_reverse_chronological_series(tmp_path, column):
    steps = [f"{2000 + step // 4}Q{step % 4 + 1}" for step in range(60)]
    values = 10.0 * np.arange(60)
    data = {
        "edges": {"src": ["a"], "dst": ["b"]},
        "sales": {column: steps[::-1], "a": values[::-1], "b": values[::-1]},
    }
    setup = build_setup(write_spec(tmp_path, data)[0], data)
    assert setup.dataset.get_column("nodes.sales")[0, :, 0].tolist() == values.tolist()


def test_uses_id_lists_as_split(tmp_path):
    data = make_graph(label=CLASSES) | {
        f"{name}_ids": {"node": ROWS[name == SPLIT_NAMES]} for name in ("train", "val", "test")
    }
    setup = build_setup(write_spec(tmp_path, data)[0], data)
    assert get_row_splits(setup, "nodes").tolist() == SPLIT_IDS.tolist()


def test_rejects_split_that_training_would_ignore():
    data = make_graph(label=CLASSES) | {"assignment": {"id": ROWS, "split": SPLIT_NAMES}}
    with pytest.raises(DataError, match="name the table `splits`"):
        generate_spec(data)


def write_lines(path, rows):
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return path


def test_splits_message_log_by_time(tmp_path):
    times = 1_082_040_961 + 3600 * np.arange(EDGE_COUNT)
    data = write_lines(tmp_path / "messages.txt", zip(SRC, DST, times, strict=True))
    setup = build_setup(write_spec(tmp_path, data, "edges")[0], data)
    assert get_row_splits(setup, "edges").tolist() == [TRAIN] * 720 + [VAL] * 90 + [TEST] * 90


def test_triples_are_directed_typed_edges(tmp_path):
    triples = [(f"p{n}", ("knows", "pays")[n % 2], f"p{n + 1}") for n in range(30)]
    data = write_lines(tmp_path / "triples.txt", triples)
    spec, _ = write_spec(tmp_path, data, "edges")
    dataset = build_setup(spec, data).dataset
    assert list_input_columns(spec) == {"edges.relation"}
    assert (dataset.nodes["nodes"].count, dataset.edges["edges"].count) == (31, 30)


def test_ratings_with_overlapping_ids_have_two_node_sets(tmp_path):
    ratings = [(n % 12 + 1, n % 7 + 1, n % 5 + 1, 881_250_949 + n) for n in range(80)]
    with pytest.raises(DataError, match="two node sets whose ids overlap"):
        generate_spec(write_lines(tmp_path / "ratings.txt", ratings), ["edges"])
    for first_line in ("user item rating time", "user_id item_id rating time", "% bip weighted"):
        data = write_lines(tmp_path / "ratings.txt", [[first_line], *ratings])
        nodes = build_setup(write_spec(tmp_path, data, "edges")[0], data).dataset.nodes
        assert {name: rows.count for name, rows in nodes.items()} == {"user": 12, "item": 7}


def test_validity_flag_is_a_feature(tmp_path):
    data = make_graph(label=CLASSES, is_valid=ROWS % 2, test_mask=SPLIT_IDS == TEST)
    spec, _ = write_spec(tmp_path, data)
    assert "nodes.is_valid" in list_input_columns(spec)
    is_test = get_row_splits(build_setup(spec, data), "nodes") == TEST
    assert is_test.tolist() == (SPLIT_IDS == TEST).tolist()


@pytest.mark.parametrize(("name", "missing_fraction"), [("nodes", 0.2), ("edges", 0.6)])
def test_partially_missing_timestamps_require_at_option(name, missing_fraction):
    data = make_graph(
        {"when": format_dates(EDGE_DAYS)}, label=CLASSES, when=format_dates(NODE_DAYS)
    )
    dates = data[name]["when"]
    data[name]["when"] = np.where(
        np.arange(len(dates)) < missing_fraction * len(dates), None, dates
    )
    with pytest.raises(DataError, match=f"`--at {name}=none`"):
        generate_spec(data)
    assert "at none" in generate_spec(data, time_columns={name: "none"}).text


def test_quarters_are_parsed_as_event_times(tmp_path):
    nodes, edges = (
        [f"{2000 + x // 40}Q{x // 10 % 4 + 1}" for x in d] for d in (NODE_DAYS, EDGE_DAYS)
    )
    data = make_graph({"quarter": edges}, label=CLASSES, quarter=nodes)
    assert build_setup(write_spec(tmp_path, data)[0], data).dataset.timed_sets == ("nodes", "edges")


def test_split_with_other_names_is_used_or_rejected(tmp_path):
    data = make_graph(
        label=CLASSES, usage=np.where(np.arange(len(CLASSES)) < 200, "Training", "Holdout")
    )
    assert (
        get_row_splits(build_setup(write_spec(tmp_path, data)[0], data), "nodes")[200:] == 2
    ).all()
    data["nodes"]["usage"] = np.char.replace(data["nodes"]["usage"], "Holdout", "PublicTest")
    with pytest.raises(DataError, match="`PublicTest` is not a split"):
        build_setup(write_spec(tmp_path, data)[0], data)


@pytest.mark.parametrize("first_value", [44_200, 20_210_101])
def test_numeric_dates_with_timestamped_labels_do_not_leak(tmp_path, first_value):
    node_dates = (np.datetime64("2021-01-01") + NODE_DAYS % 28).astype(str)
    data = make_graph({"posted": first_value + EDGE_DAYS % 28}, label=CLASSES, date=node_dates)
    with pytest.raises(DataError, match=r"`edges\.posted` appear to have different units"):
        build_setup(write_spec(tmp_path, data)[0], data)


def test_rejects_sentinel_in_numeric_target():
    with pytest.raises(DataError, match="some values are -999"):
        generate_spec(make_graph(y=np.where(CLASSES == 0, -999, NUMBERS)), ["y"])


@pytest.mark.parametrize(
    ("pattern", "node_table"),
    [("{}_labels", True), ("y-{}", True), ("{}", True), ("{}", False), ("Nodes{}", False)],
)
def test_infers_split_from_label_file_names(tmp_path, pattern, node_table):
    (data := tmp_path / "data").mkdir()
    tables = make_graph() if node_table else {"edges": make_graph()["edges"]}
    for split, rows in (("Train", np.arange(200)), ("Test", np.arange(200, NODE_COUNT))):
        tables[pattern.format(split)] = {"id": rows, "label": CLASSES[rows]}
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(data / f"{name}.csv", index=False)
    setup = build_setup(write_spec(tmp_path, data)[0], data)
    [name] = setup.partition.sets
    assert ((setup.partition.sets[name] == TEST) == (np.arange(NODE_COUNT) >= 200)).all()
    assert setup.dataset.sets[name].columns["label"].codes.tolist() == CLASSES.tolist()


@pytest.mark.parametrize(
    "names", [("idx_train", "idx_test"), (None, "holdout"), (None, "test_ids")]
)
@pytest.mark.parametrize("header", ["id\n", ""])
def test_infers_split_from_id_lists(tmp_path, names, header):
    (data := tmp_path / "data").mkdir()
    for name, columns in make_graph(label=CLASSES).items():
        pd.DataFrame(columns).to_csv(data / f"{name}.csv", index=False)
    for name, ids in zip(names, (range(200), range(200, NODE_COUNT)), strict=True):
        if name:
            (data / f"{name}.csv").write_text(header + "\n".join(map(str, ids)))
    split_ids = build_setup(write_spec(tmp_path, data)[0], data).partition.sets["nodes"]
    assert (split_ids[200:] == TEST).all() and set(split_ids[:200]) == {TRAIN, VAL}


@pytest.mark.parametrize(
    "names", [("tr", "va", "te"), ("Training set", "Validierung", "External test")]
)
def test_recognizes_split_name_aliases(tmp_path, names):
    data = make_graph(label=CLASSES, cohort=np.resize(names, NODE_COUNT))
    split_ids = build_setup(write_spec(tmp_path, data)[0], data).partition.sets["nodes"]
    assert split_ids.tolist() == [TRAIN, VAL, TEST] * (NODE_COUNT // 3)


def test_rows_marked_with_x_are_held_out(tmp_path):
    data = make_graph(label=CLASSES, holdout=np.resize(["", "x"], NODE_COUNT))
    split_ids = build_setup(write_spec(tmp_path, data)[0], data).partition.sets["nodes"]
    assert (split_ids == TEST).tolist() == [False, True] * (NODE_COUNT // 2)


def test_held_out_links_without_a_training_table_are_rejected(tmp_path):
    data = make_graph() | {"test_edges": {"src": [0], "dst": [1]}}
    with pytest.raises(DataError, match="name that table `train_edges`"):
        write_spec(tmp_path, data, "edges")


@pytest.mark.parametrize(
    ("labels", "class_count"),
    [(["cat", "dog", "NA"], 2), (["cat", "dog", "NULL"], 2), (["EU", "AS", "NA"], 3)],
)
def test_null_marker_in_text_target_is_unlabeled(tmp_path, labels, class_count):
    data = make_graph(label=np.array(labels)[CLASSES])
    setup = build_setup(write_spec(tmp_path, data)[0], data)
    assert setup.encoding.vocabularies["nodes.label"].names == (*sorted(labels[:class_count]),)


@pytest.mark.parametrize("cell", [20230412051733, "12APR2023:05:17:33", "04/2023"])
def test_unknown_date_format_on_an_untimed_set_is_rejected(cell):
    data = make_graph(label=CLASSES, time=1.6e9 + np.arange(NODE_COUNT))
    data["edges"] = {"src": [0], "dst": [1], "stamp": [cell]}
    with pytest.raises(DataError, match="pass `--at edges=none`"):
        generate_spec(data)
