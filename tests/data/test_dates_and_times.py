"""Times of mixed precision, times in several columns, and ambiguous dates."""

from datetime import date, datetime

import pandas as pd
import pytest

import gnnspec
from gnnspec.data import DataError
from gnnspec.data.event_times import list_time_candidates
from gnnspec.data.numbers import read_numbers, read_times
from gnnspec.data.readers import open_source
from gnnspec.data.table import Table
from gnnspec.runtime.binding import Binding
from gnnspec.tools.scaffold import generate_spec

SPEC = """
graph {
  node order at "time" { y: float }
  node shop at none
  edge visits: shop -> order at "time" { amount: float }
}
model M {
  output total = pool(visits.amount, sum, to = dst)
  output y = linear(total, 1)
}
train { predict order.y from y  epochs = 1 }
"""


@pytest.mark.parametrize("convert", [dict, pd.DataFrame])
def test_a_leading_date_does_not_truncate_later_times(convert):
    column = {"time": [date(1970, 1, 2), datetime(1970, 1, 2, 1), None]}
    values = read_numbers(open_source({"nodes": convert(column)})["nodes"], "time")
    assert values.tolist() == pytest.approx([86_400, 90_000, float("nan")], nan_ok=True)


def make_data(order_times):
    times = ["2024-01-01 08:15", "2024-01-02", "2024-01-02 08:30", "2024-01-02 11:45"]
    return {
        "order": {"id": range(len(order_times)), "y": range(len(order_times)), "time": order_times},
        "visits": {"src": [0] * 4, "dst": [1] * 4, "amount": [1, 2, 4, 8], "time": times},
    }


def test_date_only_event_is_masked_on_same_date(tmp_path):
    (spec := tmp_path / "model.gnn").write_text(SPEC)
    data = make_data([f"2024-01-0{day} 09:00" for day in range(1, 7)])
    gnnspec.train(spec, data, tmp_path / "run", quiet=True)
    assert gnnspec.predict(tmp_path / "run", data)["total"][1].as_py() == 1 + 4


@pytest.mark.parametrize("convert", [list, pd.to_datetime])
def test_day_boundary_uses_label_time_zone(tmp_path, convert):
    (spec := tmp_path / "model.gnn").write_text(SPEC)
    data = make_data(convert([f"2024-01-0{day} 18:00:00-08:00" for day in range(1, 7)]))
    data["order"] = pd.DataFrame(data["order"])
    data["visits"]["time"] = ["2024-01-01", "2024-01-01", "2024-01-02", "2024-01-03"]
    gnnspec.train(spec, data, tmp_path / "run", quiet=True)
    assert gnnspec.predict(tmp_path / "run", data)["total"][1].as_py() == 1 + 2


def test_rejects_mixed_date_and_datetime_labels_on_same_date(tmp_path):
    (spec := tmp_path / "model.gnn").write_text(SPEC)
    data = make_data(["2024-01-02 09:00", *(f"2024-01-{day:02}" for day in range(1, 20))])
    with pytest.raises(DataError, match="some rows of 2024-01-02 have a time of day"):
        gnnspec.train(spec, data, tmp_path / "run", quiet=True)


@pytest.mark.parametrize(
    "periods",
    [["2024-01", "2024-02", "2024-03", "2024-04"], [f"2024-W{n:02}" for n in range(9, 13)]],
)
def test_period_event_is_masked_until_period_end(tmp_path, periods):
    (spec := tmp_path / "model.gnn").write_text(SPEC)
    data = make_data([f"2024-03-1{day}" for day in range(1, 7)])
    data["visits"]["time"] = periods
    gnnspec.train(spec, data, tmp_path / "run", quiet=True)
    assert gnnspec.predict(tmp_path / "run", data)["total"][1].as_py() == 1 + 2


@pytest.mark.parametrize(
    ("columns", "expected_seconds"),
    [
        ({"date": ["1970-01-02"], "hour": [5]}, 5 * 3600),
        ({"date": [date(1970, 1, 2)], "time": ["5:17:33"]}, 5 * 3600 + 17 * 60 + 33),
        ({"order_date": ["2 Jan 1970"], "order_hour": [5.0], "minute": [7]}, 5 * 3600 + 7 * 60),
        ({"year": [1970], "month": [1], "day": [3], "hour": [1]}, 25 * 3600),
        ({"Year": [1970], "Month": [2]}, 30 * 86_400),
    ],
)
def test_multi_column_timestamp_is_single_candidate(columns, expected_seconds):
    table = open_source({"nodes": {"id": [0], **columns}})["nodes"]
    assert list_time_candidates(table) == [name := "+".join(columns)]
    assert read_numbers(table, table.find_column(name.lower())) == 86_400 + expected_seconds


def test_init_masks_later_events_on_same_date(tmp_path):
    data = make_data([f"2024-01-{day:02}" for day in range(1, 31)])
    data["visits"]["time"] = ["2024-01-02"] * 4
    data["order"]["hour"], data["visits"]["hour"] = [9] * 30, [7, 8, 10, 11]
    assert generate_spec(data, ["y"]).text.count('at "time+hour"') == 2
    (spec := tmp_path / "model.gnn").write_text(SPEC.replace(' at "time"', ""))
    gnnspec.train(spec, data, tmp_path / "run", quiet=True)
    assert gnnspec.predict(tmp_path / "run", data)["total"][1].as_py() == 1 + 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["24-01-15", "24-02-20", "23-12-31"], "could start or end with its year"),
        (["1/13/85", "1/13/55"], "`1/13/55` could be in the 1900s or the 2000s"),
        (["1.234 €", "999 €"], "the dot in `1.234` could mark decimals or thousands"),
        ([1.234, "1,5"], "the dot in `1.234` could mark decimals or thousands"),
        (["12 avr. 2023"], "is not a date"),
        (["999", "12.500"], "the dot in `12.500` could mark decimals or thousands"),
    ],
)
def test_ambiguous_cells_are_rejected(cells, message):
    with pytest.raises(DataError, match=message):
        read_numbers(open_source({"nodes": {"x": cells}})["nodes"], "x")


def test_day_first_dates_with_short_years_are_read():
    table = open_source({"nodes": {"x": ["15/01/24", "31/12/23"]}})["nodes"]
    assert read_numbers(table, "x").tolist() == [1_705_276_800, 1_703_980_800]


@pytest.mark.parametrize("cell", ["1970年1月2日", "1970년 01월 02일 00:00", "1970/1/2"])
def test_year_first_dates_are_read(cell):
    assert read_numbers(open_source({"nodes": {"x": [cell]}})["nodes"], "x") == 86_400


@pytest.mark.parametrize("time", [1_700_000_000_000, 20231114])
def test_rejects_time_unit_mismatch_with_training(time):
    binding = Binding()
    for value in (1_600_000_000, 1_700_000_000):
        read_times(Table.from_columns("a", {"time": [value]}, binding=binding), "time")
    with pytest.raises(DataError, match="different unit from the training times"):
        read_times(Table.from_columns("b", {"time": [time]}, binding=binding), "time")
