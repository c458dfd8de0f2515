"""Stored runs stay loadable. Never modify the directory of a released format; add a new one."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from pyarrow import csv

import gnnspec
from gnnspec.errors import ExportError
from gnnspec.inference.predict import Predictions
from gnnspec.runtime import Predictor, metadata
from gnnspec.tools.cli import run_cli
from tests.support.backends import compile_text

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, metadata.FORMAT + 1))
def fixture_directory(request):
    return HERE / str(request.param)


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit:
        run_cli([str(argument) for argument in arguments])
    assert exit.value.code == 0


def read_probabilities(path):
    table = csv.read_csv(path)
    return np.column_stack([table[name] for name in table.column_names if "_p_" in name])


def build_feed(directory):
    people, knows = (csv.read_csv(directory / f"data/{name}.csv") for name in ("person", "knows"))
    edge_index = np.array(
        [[int(id[1:]) for id in knows[endpoint].to_pylist()] for endpoint in ("src", "dst")]
    )
    offices = people["office"].to_pylist()
    feed = {
        "person.office": np.array([["north", "south", ""].index(office) for office in offices]),
        "person.id": np.arange(len(people)),
        "knows.index": np.hstack([edge_index, edge_index[::-1]]),
    }
    if directory.name == "1":
        return feed | {"person.age": np.float32(people["age"])[:, None]}
    return feed | {
        "person.age": np.float32(people["Age (years)"])[:, None],
        "person.bonus": np.arange(len(people), dtype=np.float32)[:, None] / 100,
    }


@pytest.mark.parametrize("model", ["run", "run/model.onnx", "exported again"])
@pytest.mark.parametrize(
    "name", sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.rglob("run"))
)
def test_predict_writes_the_same_table(name, model, tmp_path):
    directory, output_path = HERE / name, tmp_path / "predictions.csv"
    if not (path := directory / model).exists():
        run_command("compile", directory / "run", "-o", path := tmp_path / "again.onnx")
    run_command("predict", path, "--data", directory / "data", "-o", output_path)
    actual, expected = (csv.read_csv(file) for file in (output_path, directory / output_path.name))
    assert actual.column_names == expected.column_names
    for column in expected.column_names:
        if expected[column].type == "double":
            np.testing.assert_allclose(actual[column], expected[column], atol=1e-5)
        else:
            assert actual[column] == expected[column]


def test_format_1_reads_missing_and_unseen_as_the_most_frequent_category():
    people = csv.read_csv(HERE / "1/data/person.csv").to_pydict()
    south_rows = [row for row, office in enumerate(people["office"]) if office == "south"]
    people["office"][south_rows[0]], people["office"][south_rows[1]] = None, "west"
    predictions = Predictions(
        HERE / "1/run", {"person": people, "knows": HERE / "1/data/knows.csv"}
    )
    np.testing.assert_allclose(
        predictions.build_tables()["person"]["team_p_sales"],
        csv.read_csv(HERE / "1/predictions.csv")["team_p_sales"],
        atol=1e-5,
    )
    assert "replaced by `south` in 1 row: `west`" in predictions.notes[-1]


def test_all_interfaces_return_the_stored_scores(fixture_directory):
    feed, predictor = build_feed(fixture_directory), Predictor(fixture_directory / "run/model.onnx")
    for scores in (
        gnnspec.load(fixture_directory / "run")(feed)["scores"].detach().numpy(),
        onnxruntime.InferenceSession(fixture_directory / "run/model.onnx").run(None, feed)[0],
        predictor(feed)["scores"],
        predictor(predictor.prepare(feed))["scores"],
    ):
        probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
        np.testing.assert_allclose(
            probabilities, read_probabilities(fixture_directory / "predictions.csv"), atol=1e-5
        )


def test_explain_reads_stored_metadata(fixture_directory, capsys):
    run_command("explain", fixture_directory / "run/model.onnx")
    stdout = capsys.readouterr().out
    assert "south" in stdout and "model Teams(width = 8)" in stdout


@pytest.mark.parametrize("output", ["linear(v.x, 1)", "v.x * 2"])
def test_an_untrained_export_does_not_replace_trained_weights(tmp_path, output):
    content = (HERE / "1/run/model.onnx").read_bytes()
    (path := tmp_path / "trained.onnx").write_bytes(content)
    model = compile_text(
        tmp_path, "graph { node v { x: float } } model M { output y = " + output + " }"
    )
    with pytest.raises(ExportError, match="has trained weights"):
        gnnspec.export(model, path)
    assert path.read_bytes() == content
