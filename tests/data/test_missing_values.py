"""Missing markers, units, unlabeled rows and the order of a series."""

import numpy as np
import pytest

from gnnspec.data import DataError
from gnnspec.data.numbers import compute_numeric_fraction, read_numbers
from gnnspec.data.table import Table
from gnnspec.data.tensors import forward_fill_series

NAN = np.nan


def make_table(cells):
    return Table.from_columns("t.csv", {"x": cells})


def make_node_data(**columns):
    return {"n": {"id": range(len(next(iter(columns.values())))), **columns}}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "\\N", "3"], [1.5, NAN, 3]),
        (["7", "Unknown", "#DIV/0!"], [7, NAN, NAN]),
        (["$12.00", "-$1,200.50", "($3.25)", "$-4", "5"], [12, -1200.5, -3.25, -4, 5]),
        (["12,50 €", "1.200,00\xa0€"], [12.5, 1200]),
        (["2.25-", "(3)"], [-2.25, -3]),
        (["USD 3", "4 USD"], [3, 4]),
        (["45%", "-2.5 %", "0", None], [0.45, -0.025, 0, NAN]),
    ],
)
def test_parses_markers_and_units(cells, expected):
    np.testing.assert_array_equal(read_numbers(make_table(cells), "x"), expected)
    assert compute_numeric_fraction(make_table(cells), "x") == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["45%", "30"], "row 2, column `x`: `30` is not in `%`"),
        (["$1", "€2"], r"`€2` is not in `\$`"),
        (["1", "n.d."], "`n.d.` is not a number"),
    ],
)
def test_rejects_mixed_units_and_words(cells, message):
    with pytest.raises(DataError, match=message):
        read_numbers(make_table(cells), "x")


def load_labels(data_loader, labels, label_type="class"):
    graph = f"node n {{ x: float, y: {label_type} }}"
    model = f"output p = linear(n.x, {1 if label_type == 'float' else 'classes(n.y)'})"
    loaded = data_loader(
        make_node_data(x=[0] * len(labels), y=labels), graph, model, "predict n.y from p"
    )
    return loaded, loaded.tensors.get_labels(loaded.program.targets[0].attribute).values.tolist()


@pytest.mark.parametrize("word", ["none", "None", "-", "unknown"])
def test_string_label_among_integer_labels_is_encoded_as_class(data_loader, word):
    loaded, labels = load_labels(data_loader, [word, "1", "2"])
    assert set(loaded.encoding.vocabularies["n.y"].names) == {word, "1", "2"}
    assert sorted(labels) == [0, 1, 2]


@pytest.mark.parametrize(("word", "kind"), [("NA", "class"), ("unknown", "float")])
def test_reports_unlabeled_rows_with_missing_value_marker(data_loader, word, kind):
    loaded, _ = load_labels(data_loader, ["1", word, "2", word], kind)
    assert f"a row with `{word}` has no label (2 in total)" in "".join(loaded.dataset.notes)


@pytest.mark.parametrize("marker", [-1, -100])
def test_declared_class_count_disambiguates_negative_label(data_loader, marker):
    labels = [marker, 0, marker, 1]
    with pytest.raises(DataError, match=r"(?s)unlabeled row.*class\[2\].*class\[3\]"):
        load_labels(data_loader, labels)
    assert load_labels(data_loader, labels, "class[2]")[1] == [-1, 0, -1, 1]
    assert load_labels(data_loader, labels, "class[3]")[1] == [0, 1, 0, 2]
    assert load_labels(data_loader, [marker, 1])[1] == [0, 1]


def test_missing_and_unseen_categories_have_distinct_codes(data_loader):
    data, model = make_node_data(kind=["a", None, "b", "\\N", "c"]), "output y = embed(n.kind, 1)"
    training = {"n": np.arange(5) < 4}
    for kind in ("class", "class[4]"):
        loaded = data_loader(data, f"node n {{ kind: {kind} }}", model, training=training)
        assert loaded.feed["n.kind"] == [0, 2, 1, 2, 3]
    for size, message in ((2, "an empty cell"), (3, "the category `c`")):
        loaded = data_loader(data, f"node n {{ kind: class[{size}] }}", model, training=training)
        with pytest.raises(DataError, match=f"has {message}, but its {size} codes"):
            loaded.tensors.build_feed()


def test_imputes_missing_steps_from_earlier_steps_only():
    series = np.array([[NAN, 1, NAN, 3, NAN, NAN], [NAN] * 6])[..., None]
    np.testing.assert_array_equal(forward_fill_series(series)[0, :, 0], [NAN, 1, 1, 3, 3, 3])
    np.testing.assert_array_equal(
        forward_fill_series(series, True)[0, :, 0], [NAN, 1, NAN, 3, 3, 3]
    )
    assert np.isnan(forward_fill_series(series)[1]).all()


@pytest.mark.parametrize(
    ("header", "steps"),
    [
        ("quarter", ["2021Q1", "2020Q4", "2020Q3"]),
        ("quarter", ["Q1 2021", "Q4 2020", "Q3 2020"]),
        ("Quartal", ["1Q00", "4Q99", "3Q99"]),
        ("period", ["11", "10", "9"]),
        ("period", ["P11", "P10", "P9"]),
        ("fiscal_period", ["202101", "202012", "202011"]),
        ("week", ["2021-W01", "2020-W53", "2020-W52"]),
        ("month", ["March", "February", "January"]),
        ("year,quarter", ["2021,1", "2020,4", "2020,3"]),
        (",Datum", ["0,15.01.2024", "1,14.01.2024", "2,13.01.2024"]),
    ],
)
@pytest.mark.parametrize("owner", ["node n", "global"])
def test_sorts_reverse_chronological_series(
    data_loader, data_directory_factory, header, steps, owner
):
    rows = "".join(f"{step},{value}\n" for step, value in zip(steps, (30, 10, 20), strict=True))
    data = data_directory_factory(nodes_csv="id\na\n", series_csv=f"{header},a\n{rows}")
    tensor = f"{owner.split()[-1]}.v"
    loaded = data_loader(data, f"{owner} {{ v: float[time] }}", f"output y = last({tensor})")
    assert loaded.feed[tensor] == [[[20], [10], [30]]]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    "steps", [["Nov", "Dec", "Jan", "Feb"], [51, 52, 1, 2], [*range(3, 13), *range(1, 13), 1]]
)
def test_keeps_the_order_of_calendar_steps_that_wrap_around(
    data_loader, data_directory_factory, steps, direction
):
    rows = [f"{step},{value}\n" for value, step in enumerate(steps)][::direction]
    data = data_directory_factory(nodes_csv="id\na\n", series_csv="week,a\n" + "".join(rows))
    loaded = data_loader(data, "node n { v: float[time] }", "output y = last(n.v)")
    assert loaded.feed["n.v"] == [[[value] for value in range(len(steps))]]


def test_rejects_days_of_different_months_without_a_year(data_loader, data_directory_factory):
    data = data_directory_factory(nodes_csv="id\na\n", series_csv="day,a\nJan 31,1\nFeb 1,2\n")
    with pytest.raises(DataError, match="the steps cannot be ordered"):
        data_loader(data, "node n { v: float[time] }", "output y = last(n.v)")


def test_rejects_step_labels_that_have_no_order(data_loader, data_directory_factory):
    data = data_directory_factory(nodes_csv="id\na\n", series_csv="season,a\nfall,1\nspring,2\n")
    with pytest.raises(DataError, match="column `season`: the steps cannot be ordered"):
        data_loader(data, "node n { v: float[time] }", "output y = last(n.v)")


def test_reports_unused_tables(data_loader, data_directory_factory):
    data = data_directory_factory(
        nodes_csv="id\na\n", more_csv="id,x\na,1\n", nodes2_csv="id\nb\n", other_tsv="id\tz\na\t1\n"
    )
    (note,) = data_loader(data, "node n { x: float }", "output y = n.x").dataset.notes
    assert note.endswith("reads nothing from `nodes2.csv`, `other.tsv`")


def test_reports_unused_sibling_table_of_graph_file(data_loader, data_directory_factory):
    data = data_directory_factory(g_net='*Vertices 1\n1 "a"\n*Arcs\n1 1\n', extra_csv="id,x\na,1\n")
    notes = data_loader(data, "node n edge e: n -> n", "output y = degree(e)").dataset.notes
    assert notes[-1].endswith("reads nothing from `extra.csv`")
