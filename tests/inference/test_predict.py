"""`predict` applies a run's stored decisions, and replaces only its own output."""

import shutil
from datetime import date, timedelta

import numpy as np
import pytest
from pyarrow import csv

import gnnspec
from gnnspec import GnnspecError
from gnnspec.inference.predict import Predictions
from gnnspec.tools.cli import run_cli
from tests.training.projects import Project

ROW_COUNT = 60
DATES = [date(2021, 3, 1) + timedelta(days=day) for day in range(ROW_COUNT)]
COLUMNS = {
    "id": range(ROW_COUNT),
    "joined": [day.strftime("%d/%m/%Y") for day in DATES],
    "share": [f"{row}%" for row in range(ROW_COUNT)],
    "price": [f"$1,{row:03}.50" for row in range(ROW_COUNT)],
    "country": [["UK", "UK", "FR", *[""] * 7][row % 10] for row in range(ROW_COUNT)],
    "v_0": range(ROW_COUNT),
    "v_1": range(ROW_COUNT),
}
SPEC = """graph {
  node n at none {
    joined: float, share: float, price: float, country: class, v: float[2], label: class
  }
}
model M {
  numbers = concat(standardize(n.joined), standardize(n.share), standardize(n.price), n.v / 99)
  output scores = embed(n.country, 2) + linear(numbers, 2) / 100
  output joined_day = n.joined / 86400
  output country_vector = embed(n.country, 1) + 0 * sum(scores)
  output total = pool(n.share, sum)
}
train { predict n.label from scores  epochs = 60  optimizer = adam(lr = 0.1) }"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained")).write_spec(SPEC)
    project.write_table("nodes", **COLUMNS)
    labels = ["yes" if country == "UK" else "no" for country in COLUMNS["country"]]
    project.write_table("labels", id=COLUMNS["id"], label=labels)
    project.train()
    return project


@pytest.fixture
def project(trained, tmp_path):
    return Project(shutil.copytree(trained.root, tmp_path / "project"))


def predict_first_rows(project, **changes):
    columns = {name: list(column)[:2] for name, column in COLUMNS.items()} | changes
    project.write_table("nodes", **{name: x for name, x in columns.items() if x is not None})
    return Predictions(project.run, project.data).build_tables()["n"].to_pydict()


def run_predict(project, output_path, *options):
    arguments = ("predict", project.run, "--data", project.data, "-o", output_path, *options)
    with pytest.raises(SystemExit) as exit:
        run_cli(list(map(str, arguments)))
    return exit.value.code


def test_missing_category_has_distinct_code(project):
    predictions = Predictions(project.run, project.data)
    expected = csv.read_csv(project.data / "labels.csv")["label"]
    assert predictions.build_tables()["n"]["label"].to_pylist() == expected.to_pylist()
    assert not predictions.notes


def test_an_unseen_category_has_a_zero_embedding(project):
    seen, unseen = predict_first_rows(project, country=["UK", "Peru"])["country_vector"]
    assert seen != 0 and unseen == 0


def test_ambiguous_cells_are_parsed_as_in_training(project):
    table = predict_first_rows(project, price=["$1,000", "1,001"])
    days = [(day - date(1970, 1, 1)).days for day in DATES[:2]]
    assert table["joined_day"] == pytest.approx(days, abs=0.01)
    assert table == predict_first_rows(project, price=[1000, 1001], joined=DATES[:2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"joined": [44256, 44257]}, "`joined`: .* plain numbers.* had dates in training"),
        ({"share": [0, 1]}, "`share`: .* had values in `%` in training"),
        ({"price": ["€1", "€2"]}, r"`price`: .* had values in `\$` in training"),
        ({"v_0": None, "v_2": [0, 1]}, "no column `v_0`"),
    ],
)
def test_rejects_columns_that_differ_from_training(project, changes, message):
    with pytest.raises(GnnspecError, match=message):
        predict_first_rows(project, **changes)


def test_added_columns_and_tables_do_not_change_the_binding(project):
    expected = predict_first_rows(project)
    project.write_table("n", id=[5])
    assert predict_first_rows(project, v=["9 9", "9 9"], v_2=[7, 7]) == expected
    assert "reads nothing from `n.csv`" in Predictions(project.run, project.data).notes[0]


def test_writes_outputs_without_predict_statement(project):
    assert run_predict(project, project.root / "out.csv") == 0
    assert csv.read_csv(project.root / "out.csv").column_names[-2:] == [
        "joined_day",
        "country_vector",
    ]
    total = csv.read_csv(project.root / "out.global.csv")["total"].to_pylist()
    assert total == pytest.approx([sum(range(ROW_COUNT)) / 100])


def test_overwrites_only_unmodified_generated_output(project, capsys):
    labels, output = project.data / "labels.csv", project.root / "out.csv"
    content = labels.read_bytes()
    assert run_predict(project, labels) == 1
    assert labels.read_bytes() == content and "--overwrite" in capsys.readouterr().err
    assert run_predict(project, output) == run_predict(project, output) == 0
    for path in (output, project.root / "out.global.csv"):
        path.write_bytes(edited := path.read_bytes() + b"checked\n")
        assert run_predict(project, output) == 1
        assert path.read_bytes() == edited
        assert run_predict(project, output, "--overwrite") == 0
        assert path.read_bytes() != edited


def test_never_replaces_an_input(project, capsys):
    nodes = project.data / "nodes.csv"
    content = nodes.read_bytes()
    (project.root / "shop.global.csv").symlink_to(nodes)
    for output in (nodes, project.root / "shop.csv"):
        assert run_predict(project, output, "--overwrite") == 1
        assert "would overwrite the input file" in capsys.readouterr().err
    assert nodes.read_bytes() == content and not (project.root / "shop.csv").exists()


def test_does_not_add_a_second_file_for_an_input_table(project, capsys):
    assert run_predict(project, project.data / "nodes.parquet") == 1
    assert "same table name as the input nodes.csv" in capsys.readouterr().err


def test_concatenated_split_files_are_inputs(project, capsys):
    (project.data / "labels.csv").unlink()
    shutil.copy(project.data / "nodes.csv", project.data / "train.csv")
    (project.data / "nodes.csv").unlink()
    project.write_table("test", **{name: list(x)[:1] for name, x in COLUMNS.items()} | {"id": [99]})
    assert run_predict(project, project.data / "test.csv", "--overwrite") == 1
    assert "would overwrite the input file" in capsys.readouterr().err


def test_a_model_without_a_vocabulary_accepts_only_codes(tmp_path):
    spec = "graph { node n { kind: class[3] } } model M { output y = one_hot(n.kind) }"
    gnnspec.export(gnnspec.compile(Project(tmp_path).write_spec(spec).spec), tmp_path / "m.onnx")
    predictions = Predictions(tmp_path / "m.onnx", {"n": {"id": [0], "kind": ["2"]}})
    assert predictions.build_tables()["n"]["y_2"].to_pylist() == [1]
    for kind in ("red", 3):
        with pytest.raises(GnnspecError, match=f"has the category `{kind}`"):
            Predictions(tmp_path / "m.onnx", {"n": {"id": [0], "kind": [kind]}})


def test_prediction_uses_stored_smiles_column(tmp_path):
    project = Project(tmp_path).write_spec(
        """graph { node atom { mass: float } global { y: float } }
        model M { output p = linear(pool(atom.mass, sum), 1)  output mass = pool(atom.mass, sum) }
        train { predict global.y from p  epochs = 1 }"""
    )
    solutes, solvents = ["C" * size for size in range(1, 13)], ["O"] * 12
    project.write_table("m", solute_smiles=solutes, solvent_smiles=solvents, y=range(12))
    project.train()
    project.write_table("m", solvent_smiles=solvents, solute_smiles=solutes)
    masses = Predictions(project.run, project.data).build_tables()["global"]["mass"]
    np.testing.assert_allclose(masses, np.arange(1, 13) * 12.011, rtol=1e-5)
    project.write_table("m", solvent_smiles=solvents, other_smiles=solutes)
    with pytest.raises(GnnspecError, match="no column `solute_smiles`"):
        Predictions(project.run, project.data)


def test_forecasts_across_a_missing_last_step(tmp_path):
    project = Project(tmp_path).write_spec(
        """graph { node n { v: float[time] } }
        model M { output p = last(standardize(n.v)) + linear(0 * last(standardize(n.v)), 1) }
        train { predict n.v from p  window = 2  epochs = 60  optimizer = adam(lr = 0.05) }"""
    )
    values = [*range(100, 690, 10), ""]
    project.write_table("nodes", id=["a"])
    project.write_table("series", period=range(60, 0, -1), a=values[::-1])
    project.train()
    predictions = Predictions(project.run, project.data)
    (table,) = predictions.build_tables().values()
    assert table["v"].to_pylist() == pytest.approx([700], abs=3)
    assert "the last step is missing for `a`" in predictions.notes[0]
    project.write_table("series", a=values[::-1])
    with pytest.raises(GnnspecError, match="no column `period`"):
        Predictions(project.run, project.data)


def test_rejects_a_renamed_or_renumbered_time_column(tmp_path):
    project = Project(tmp_path).write_spec(
        """graph { node n { y: float } edge e: n -> n }
        model M { output p = linear(degree(e), 1) }
        train { predict n.y from p  split = time()  epochs = 1 }"""
    )
    rows = range(ROW_COUNT)
    project.write_table("nodes", id=rows, time=DATES, y=rows)
    project.write_table("edges", src=rows, dst=rows[::-1], order_date=DATES)
    project.train()
    project.write_table("edges", src=rows, dst=rows[::-1], date=DATES)
    with pytest.raises(GnnspecError, match="no column `order_date`"):
        Predictions(project.run, project.data)
    project.write_table("edges", src=rows, dst=rows[::-1], order_date=range(44256, 44316))
    with pytest.raises(GnnspecError, match="had dates in training"):
        Predictions(project.run, project.data)


def test_applies_the_stored_roles_of_a_headerless_edge_list(tmp_path):
    project = Project(tmp_path).write_spec(
        """graph { node n { y: float } edge e: n -> n { weight: float } }
        model M { output p = linear(degree(e), 1)  output total = pool(e.weight, sum, to = dst) }
        train { predict n.y from p  epochs = 1 }"""
    )
    project.write_table("nodes", id=range(12), y=range(12))
    (project.data / "edges.txt").write_text("0 1 5\n1 2 7\n", encoding="utf-8")
    project.train()
    # Without the stored column types, these weights would be parsed as Unix times.
    (project.data / "edges.txt").write_text("0 1 1000000000\n1 2 2000000000\n", encoding="utf-8")
    assert project.predict("n")["total"][:3] == [0, 1e9, 2e9]
