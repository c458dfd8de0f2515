from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import gnnspec
from benchmarks.database_inputs import write_racing_database
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data.task_files import attach_task
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.setup import load_training_data


def generate_program(directory, data, *predict, **options):
    scaffold = generate_spec(data, predict, **options)
    (directory / "spec.gnn").write_text(scaffold.text)
    return scaffold, check_file(directory / "spec.gnn")


def list_keys(program):
    return {f"{x.source}.{x.key}>{x.target}" for x in program.schema.foreign_keys.values()}


def test_sakila_keys_and_times_are_inferred(tmp_path, shared_data):
    scaffold, program = generate_program(tmp_path, shared_data / "sakila")
    references = {
        "address": ["city"],
        "city": ["country"],
        "customer": ["store", "address"],
        "film": ["language"],
        "film_actor": ["actor", "film"],
        "film_category": ["film", "category"],
        "inventory": ["film", "store"],
        "rental": ["inventory", "customer"],
        "store": ["address"],
    }
    expected = {f"{child}.{x}_id>{x}" for child, parents in references.items() for x in parents}
    assert list_keys(program) == expected | {"film.original_language_id>language"}
    assert {name: x for name, x in program.schema.times.items() if x} == {"rental": "rental_date"}
    note = "rental: excluded `return_date`, `last_update` (filled in after the row's time)"
    assert note in scaffold.notes
    assert "customer_id -> customer" in "".join(ElementTree.fromstring(scaffold.diagram).itertext())


def test_chinook_uses_its_declared_keys(tmp_path, shared_data):
    _, program = generate_program(tmp_path, shared_data / "chinook" / "chinook.sqlite", "Total")
    assert len(list_keys(program)) == 11
    assert {"employee.ReportsTo>employee", "customer.SupportRepId>employee"} < list_keys(program)


def test_a_declared_target_has_the_rows_of_the_task_file(tmp_path, shared_data):
    data = shared_data / "retail_database"
    buys = "count(invoices, where = not invoices.cancelled) > 0"
    target = f'future({buys}, days = 30, last = "2011-11-01")'
    _, program = generate_program(tmp_path, data, target, entity="customers")
    task = load_training_data(program, data).nodes["task"]
    expected = pd.read_csv(shared_data / "retail_tasks" / "buys.csv", parse_dates=["time"])
    expected = expected.sort_values(["time", "customer_id"])
    assert task.keys["customer_id"].to_pylist() == expected.customer_id.tolist()
    assert task.keys["time"].to_pylist() == expected.time.tolist()
    assert task.columns["label"][task.original_order, 0].tolist() == expected.buys.tolist()
    splits = expected.split.str[:3].map({"tra": 0, "val": 1, "tes": 2})
    assert task.split[task.original_order].tolist() == splits.tolist()


def test_excludes_label_copy_and_events_without_timestamps(tmp_path):
    rng = np.random.default_rng(0)
    totals, dates = rng.random(200), pd.date_range("2024-01-01", periods=200)
    orders = {"orderId": range(200), "userId": np.arange(200) % 20, "placed": dates}
    tables = {
        "users": {"userId": range(20), "height": rng.random(20)},
        "orders": orders | {"total": totals, "tax": totals / 5},
        "items": {
            "orderId": np.arange(400) // 2,
            "weight": rng.random(400),
            "billed": totals.repeat(2),
        },
        "complaints": {"userId": np.arange(90) % 20, "severity": rng.random(90)},
    }
    data = {name: pd.DataFrame(columns) for name, columns in tables.items()}
    _, program = generate_program(tmp_path, data, "total")
    inputs = {x.name for x in program.interface.inputs}
    assert {"users.height", "items.weight"} < inputs
    assert not inputs & {"orders.tax", "items.billed", "complaints.severity"}
    assert "Scale(orders.tax)" in generate_spec(data, ["total"], keep=["orders.tax"]).text


def test_a_creation_time_has_priority_over_an_earlier_date(tmp_path):
    dates = pd.date_range("2024-01-01", periods=60)
    orders = {"userId": np.arange(60) % 6, "createdAt": dates, "contractStart": dates.shift(-400)}
    data = {"users": pd.DataFrame({"userId": range(6)}), "orders": pd.DataFrame(orders)}
    _, program = generate_program(tmp_path, data, "future(count(orders), days = 7)", entity="users")
    assert program.schema.times["orders"] == "createdAt"


def test_the_model_matches_the_last_ten_events_and_ignores_later_rows(tmp_path):
    write_racing_database(tmp_path, race_count=400)
    data, task = tmp_path / "database", pd.read_csv(tmp_path / "task.csv")
    _, program = generate_program(tmp_path, attach_task(data, task), "position")
    assert len(list_keys(program)) == 14
    assert not any(key.startswith("sprint_results.resultId") for key in list_keys(program))
    assert program.schema.time_keys["results"] == "results_race"
    inputs = {column for x in program.schema.attributes.values() for column in x.columns}
    assert "positionOrder" in inputs and not inputs & {"year", "fastestLap"}
    source, run_directory = attach_task(data, task), tmp_path / "run"
    run = gnnspec.train(tmp_path / "spec.gnn", source, run_directory, quiet=True, epochs=12)
    rows = task[task.split == "test"]
    assert run.metrics["test"]["mae"] < (rows.position - rows.last_ten).abs().mean()

    rows = rows[rows.date == rows.date.min()]
    expected = gnnspec.predict(run_directory, data, task=rows)["position"].to_pylist()
    races, results = (pd.read_csv(data / f"{name}.csv") for name in ("races", "results"))
    is_later = results.raceId.isin(races.raceId[races.date > rows.date.min()])
    results[~is_later].to_csv(data / "results.csv", index=False)
    actual = gnnspec.predict(run_directory, data, task=rows)["position"].to_pylist()
    assert actual == pytest.approx(expected, rel=1e-5)


def test_timed_links_are_scored_with_recent_popularity(tmp_path):
    rows = np.arange(60)
    times = pd.date_range("2024-01-01", periods=60)
    data = {"bought": pd.DataFrame({"user": rows % 7, "item": rows % 11 + 100, "time": times})}
    scaffold, program = generate_program(tmp_path, data, "bought")
    assert "(pool(bought.time, max) - bought.time) / 86400" in scaffold.text
    assert "bought.time" in {x.name for x in program.interface.inputs}
