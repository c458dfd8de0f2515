"""`gnnspec.predict` and `gnnspec.evaluate`: ids, metrics, splits, embeddings and ensembles."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv, parquet
from sklearn import metrics

import gnnspec
from gnnspec import GnnspecError
from gnnspec.inference import metrics as own_metrics
from gnnspec.inference import molecule_chunks
from gnnspec.inference.onnx_runner import OnnxRunner
from gnnspec.tools.cli import run_cli
from tests.training import projects


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit:
        run_cli(list(map(str, arguments)))
    return exit.value.code


def assert_same_rows(actual, expected):
    assert actual.schema == expected.schema
    for name in expected.column_names:
        assert actual[name].to_pylist() == pytest.approx(expected[name].to_pylist(), abs=2e-5)


def read_tables(project):
    return {path.stem: csv.read_csv(path) for path in project.data.iterdir()}


def train_project(make_project, tmp_path_factory, **options):
    project = make_project(tmp_path_factory.mktemp("project"))
    project.train(**options)
    return project


@pytest.fixture(scope="module")
def community(tmp_path_factory):
    project = train_project(projects.make_community_project, tmp_path_factory, epochs=4)
    project.train(project.root / "other", seed=1, epochs=2)
    return project


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    project = projects.make_ring_project(tmp_path_factory.mktemp("rings"))
    targets = "predict global.flags from flags  predict bead.heavy from heavy"
    project.edit_spec("optimizer", f"{targets}  predict link.load from load  optimizer")
    project.train(epochs=1)
    return project


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return train_project(projects.make_purchase_project, tmp_path_factory, epochs=25)


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_and_r2_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores, is_positive = rng.integers(0, 8, 60) / 4, rng.random(60) < 0.3
    assert own_metrics.compute_average_precision(scores, is_positive) == pytest.approx(
        {"average_precision": metrics.average_precision_score(is_positive, scores)}
    )
    labels = np.append(1e6 + scores[:-1] + rng.normal(size=59), np.nan)
    assert own_metrics.compute_r2(1e6 + scores, labels) == pytest.approx(
        {"r2": metrics.r2_score(labels[:-1], 1e6 + scores[:-1])}
    )
    assert own_metrics.compute_r2(scores, np.ones(60)) == {}
    assert own_metrics.compute_average_precision(scores, np.zeros(60, bool)) == {}


def test_prediction_by_id_matches_full_graph_and_reads_only_neighbors(community, monkeypatch):
    expected = gnnspec.predict(community.run, read_tables(community))
    row_counts, run_inference = [], OnnxRunner.run_inference

    def record_rows(runner, sample):
        row_counts.extend(len(x) for x in sample.build_feed().values() if x.ndim == 2)
        return run_inference(runner, sample)

    monkeypatch.setattr(OnnxRunner, "run_inference", record_rows)
    predictor = gnnspec.RunPredictor(community.run, community.data)
    assert_same_rows(predictor.predict(ids=["p017", "p003", "p017"]), expected.take([17, 3, 17]))
    assert 0 < max(row_counts) < 40
    assert_same_rows(predictor.predict(ids=[]), expected[:0])
    with pytest.raises(GnnspecError, match="index 1, column `id`: `p999` is not a node"):
        predictor.predict(ids=["p001", "p999"])


def test_ids_select_graphs(rings):
    expected = gnnspec.predict(rings.run, rings.data).take([41, 3])
    actual = gnnspec.predict(rings.run, rings.data, ids=np.array([41, 3]))
    np.testing.assert_allclose(actual["price"], expected["price"], rtol=1e-6)
    assert_same_rows(actual.drop_columns("price"), expected.drop_columns("price"))


def test_ids_select_the_sources_of_links(shop):
    expected = gnnspec.predict(shop.run, shop.data, top=3)
    expected = expected.filter(np.isin(expected["src"], [4, 9]))
    assert_same_rows(gnnspec.predict(shop.run, shop.data, top=3, ids=[4, 9]), expected)


def test_class_metrics_match_scikit_learn(community):
    table, report = (f(community.run, community.data) for f in (gnnspec.predict, gnnspec.evaluate))
    labels, predicted = np.array(read_tables(community)["nodes"]["label"]), np.array(table["label"])
    assert report["row_count"] == 120
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert report["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    for name, scores in report["per_label"].items():
        is_label, probability = labels == name, table[f"label_p_{name}"]
        assert scores["recall"] == pytest.approx(metrics.recall_score(is_label, predicted == name))
        assert scores["auc"] == pytest.approx(metrics.roc_auc_score(is_label, probability))
        assert scores["average_precision"] == pytest.approx(
            metrics.average_precision_score(is_label, probability)
        )


def test_scores_the_labelled_test_rows_including_unseen_classes(community):
    tables, predicted = read_tables(community), gnnspec.predict(community.run, community.data)
    labels = [None, "pink", *predicted["label"].to_pylist()[2:]]
    nodes = tables["nodes"].to_pydict() | {"label": labels, "split": ["test"] * 5 + ["train"] * 115}
    report = gnnspec.evaluate(community.run, tables | {"nodes": nodes})
    assert (report["row_count"], report["accuracy"]) == (4, 0.75)
    assert report["per_label"]["pink"]["recall"] == 0
    nodes["split"] = ["train"] * 120
    with pytest.raises(GnnspecError, match="no labelled rows in the `test` split"):
        gnnspec.evaluate(community.run, tables | {"nodes": nodes})


@pytest.mark.parametrize("name", ["community", "rings"])
def test_the_recorded_split_reproduces_the_metrics_of_training(name, request):
    project = request.getfixturevalue(name)
    tables = {key: table[::-1] for key, table in read_tables(project).items()}
    for split, expected in json.loads((project.run / "metrics.json").read_text()).items():
        report = gnnspec.evaluate(project.run, tables, split=split)
        del expected["loss"]
        assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_split_records_have_the_keys_of_the_input(community):
    record = parquet.read_table(community.run / "splits/person.parquet")
    assert record["id"] == read_tables(community)["nodes"]["id"]
    assert set(record["split"].to_pylist()) == {"train", "val", "test"}


def test_regression_and_multilabel_metrics_match_scikit_learn(rings):
    report, graphs = gnnspec.evaluate(rings.run, rings.data), read_tables(rings)["graphs"]
    table = gnnspec.predict(rings.run, rings.data)
    expected_r2 = metrics.r2_score(graphs["price"], table["price"])
    assert report["price.r2"] == pytest.approx(expected_r2, abs=1e-4)
    precisions = [
        metrics.average_precision_score(graphs[n], table[f"{n}_p"]) for n in ("up", "big")
    ]
    assert report["flags.average_precision"] == pytest.approx(np.mean(precisions))
    assert report["per_label"]["big"]["average_precision"] == pytest.approx(precisions[1])


def test_scores_forecasts_on_sliding_windows(tmp_path_factory):
    project = train_project(projects.make_forecast_project, tmp_path_factory, epochs=1)
    predictor = gnnspec.RunPredictor(project.run, project.data)
    expected = json.loads((project.run / "metrics.json").read_text())["test"]["rmse"]
    assert predictor.evaluate(split="test")["rmse"] == pytest.approx(expected, rel=1e-4)
    assert predictor.evaluate()["row_count"] == 8 * (120 - 3)
    assert_same_rows(predictor.predict(ids=["s5"]), predictor.predict()[5:6])


def test_evaluation_excludes_held_out_links_from_input_edges(shop, monkeypatch):
    record = parquet.read_table(shop.run / "splits/bought.parquet")["split"].to_pylist()
    edge_counts, prepare = [], gnnspec.runtime.Predictor.prepare

    def record_edge_count(predictor, feed):
        edge_counts.append(feed["bought.index"].shape[1])
        return prepare(predictor, feed)

    monkeypatch.setattr(gnnspec.runtime.Predictor, "prepare", record_edge_count)
    report = gnnspec.evaluate(shop.run, shop.data)
    assert report["row_count"] == record.count("test") == len(record) - edge_counts[0]
    assert report["auc"] > 0.7


def test_embeddings_are_the_input_of_the_last_layer(community):
    table = gnnspec.predict(community.run, community.data, embeddings=True)
    hidden = np.stack([table[f"embedding_{index}"] for index in range(16)], axis=1)
    state = gnnspec.load(community.run).state_dict()
    weight, bias = (
        next(x.numpy() for x in state.values() if x.shape == s) for s in ((3, 16), (3,))
    )
    expected = np.exp(hidden @ weight.T + bias)
    np.testing.assert_allclose(table["label_p_blue"], expected[:, 0] / expected.sum(1), atol=1e-5)
    selected = gnnspec.predict(community.run, community.data, embeddings=True, ids=["p007"])
    assert_same_rows(selected, table[7:8])


def test_link_models_have_an_embedding_for_each_endpoint(shop):
    tables = gnnspec.RunPredictor(shop.run, embeddings=True).predict_tables(shop.data)
    buyers, items = (tables[name].to_pandas().set_index("id") for name in ("buyer", "item"))
    [link] = gnnspec.predict(shop.run, shop.data, top=1, ids=[7]).to_pylist()
    logit = buyers.loc[7].to_numpy() @ items.loc[link["dst"]].to_numpy()
    assert link["probability"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5)


def test_ensemble_returns_mean_and_standard_deviation(community, tmp_path):
    runs = [community.run, community.root / "other"]
    names = ["blue", "green", "red"]
    members = [gnnspec.predict(run, community.data) for run in runs]
    probabilities = np.array([[table[f"label_p_{n}"] for n in names] for table in members])
    table = gnnspec.predict(runs, community.data)
    np.testing.assert_allclose(table["label_p_red"], probabilities.mean(0)[2], atol=1e-6)
    np.testing.assert_allclose(table["label_p_red_std"], probabilities.std(0)[2], atol=1e-6)
    predicted = np.array(names)[probabilities.mean(0).argmax(0)]
    assert table["label"].to_pylist() == predicted.tolist()
    accuracy = (predicted == np.array(read_tables(community)["nodes"]["label"])).mean()
    assert gnnspec.evaluate(runs, community.data)["accuracy"] == pytest.approx(accuracy)
    for seed, run in enumerate(runs):
        shutil.copytree(run, tmp_path / f"seed-{seed}")
    assert_same_rows(gnnspec.predict(tmp_path, community.data, ids=["p009"]), table[9:10])


def test_ensemble_supports_other_target_types(rings, shop, community):
    for project in (rings, shop):
        expected = gnnspec.predict(project.run, project.data)
        table = gnnspec.predict([project.run] * 2, project.data)
        assert_same_rows(table.select(expected.column_names), expected)
        assert not np.any(table["price_std" if project is rings else "probability_std"])
    with pytest.raises(GnnspecError, match="different targets"):
        gnnspec.RunPredictor([rings.run, community.run])


def test_commands_write_ids_and_metrics(community, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))
    (ids := tmp_path / "ids.csv").write_text("id\np005\n")
    arguments = (community.run, community.root / "other", "--data", community.data, "-o")
    assert run_command("predict", *arguments, tmp_path / "out.csv", "--ids", ids) == 0
    assert csv.read_csv(tmp_path / "out.csv")["id"].to_pylist() == ["p005"]
    assert run_command("predict", *arguments, ids, "--ids", ids, "--overwrite") == 1
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "fresh"))
    assert run_command("predict", *arguments, tmp_path / "out.csv") == 1
    assert str(tmp_path / "fresh") in capsys.readouterr().err
    output = tmp_path / "out.json"
    for _ in range(2):
        assert run_command("evaluate", *arguments, output) == 0
    assert json.loads(output.read_text()) == gnnspec.evaluate(arguments[:2], community.data)
    output.write_text('{"accuracy": "my notes"}')
    assert run_command("evaluate", *arguments, output) == 1 and "notes" in output.read_text()


def test_molecules_are_predicted_in_chunks(molecule_project, monkeypatch):
    smiles = ["CCO", "c1ccccc1", "C1CC", "OCC", "CC(=O)O", "N", "CCCl", *["C1CC"] * 4]
    with pytest.warns(UserWarning, match="RDKit rejects `C1CC`"):
        expected = gnnspec.predict(molecule_project.run, smiles)
    monkeypatch.setattr(molecule_chunks, "CHUNK_MOLECULES", 3)
    with pytest.warns(UserWarning, match="RDKit rejects `C1CC`") as notes:
        assert_same_rows(
            gnnspec.predict(molecule_project.run, pa.table({"smiles": smiles})), expected
        )
    positions = [re.search(r"position (\d+)", str(note.message))[1] for note in notes]
    assert positions == ["2", "7", "8", "9", "10"]
    predictor = gnnspec.RunPredictor(molecule_project.run, on_note=lambda note: None)
    for data in ("CCO", np.array(["CCO"]), pd.Series(["CCO", np.nan]), [{"smiles": "CCO"}]):
        assert_same_rows(predictor.predict(data)[:1], expected[:1])
    with pytest.raises(GnnspecError, match="boolean mask"):
        predictor.predict(smiles, ids=np.array([True, False]))
    with pytest.raises(GnnspecError, match="no such file"):
        gnnspec.predict(molecule_project.run, str(Path("absent.csv")))
