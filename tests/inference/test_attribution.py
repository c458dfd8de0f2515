"""Integrated gradients: expected values, completeness, and the recovery of a planted motif."""

import json

import numpy as np
import pytest

import gnnspec
from gnnspec.data.task_files import attach_task
from gnnspec.errors import GnnspecError
from gnnspec.inference.attribution.page import render_attribution_page
from gnnspec.inference.attribution.scores import attribute_prediction
from gnnspec.tools.cli import app
from tests.training.projects import Project, make_community_project

MARKUP = "<script>&"


def assert_complete(attribution):
    prediction = attribution.prediction
    for kind in ("features", "edges"):
        total = sum(entry["signed_score"] for entry in getattr(attribution, kind))
        expected = prediction["value"] - prediction[f"without_{kind}"]
        assert total == pytest.approx(expected, rel=0.011, abs=1e-4)
        assert abs(expected) > 1e-3


@pytest.fixture(scope="module")
def linear_project(tmp_path_factory):
    """On the path 0 -> 1 -> ... -> 39, `total` is `3 * a + b`, summed over in-neighbours."""
    project, ids = Project(tmp_path_factory.mktemp("linear")), [f"{MARKUP}{n}" for n in range(40)]
    project.write_table("nodes", id=ids, a=range(40), b=[-1] * 40, y=range(40))
    project.write_table("edges", src=[*ids[:-1], ids[2]], dst=[*ids[1:], ids[6]])
    project.write_spec("""
graph { node n { a: float, b: float, y: float } edge e: n -> n }
model M {
  output total = pass e { message (3 * n.a + n.b)[src] aggregate sum }
  output z = linear(total, 1)
}
train { predict n.y from z epochs = 1 }""").train()
    return project


def test_linear_model_attributions_match_expected_values(linear_project):
    path, project = linear_project.root / "out.json", linear_project
    arguments = ["--data", project.data, "--id", f"{MARKUP}6", "--target", "total", "-o", path]
    command = ["attribute", str(project.run), *map(str, arguments)]
    path.write_text('{"nodes": [], "edges": []}')
    with pytest.raises(GnnspecError, match="--overwrite"):
        app(command, standalone_mode=False)
    for options in (["--overwrite"], []):
        app([*command, *options], standalone_mode=False)
    result = json.loads(path.read_text())
    assert [(e["set"], e["src"], e["dst"], round(e["score"], 3)) for e in result["edges"]] == [
        ("e", f"{MARKUP}5", f"{MARKUP}6", 14),
        ("e", f"{MARKUP}2", f"{MARKUP}6", 5),
    ]
    assert [(x["name"], round(x["signed_score"], 3)) for x in result["features"]] == [
        ("a", 21),
        ("b", -2),
    ]
    assert [(x["id"][-1], round(x["score"], 3)) for x in result["nodes"]] == [
        ("5", 10.5),
        ("6", 4.75),
        ("2", 3.75),
    ]


def test_page_escapes_ids_and_unknown_id_is_reported(linear_project):
    project = linear_project
    page = render_attribution_page(attribute_prediction(project.run, project.data, f"{MARKUP}6"))
    assert "<script" not in page and "&lt;script&gt;&amp;5" in page and "<svg" in page
    with pytest.raises(GnnspecError, match="no row of `n` has the id `7`"):
        attribute_prediction(project.run, project.data, "7")


def test_scores_are_complete_and_explain_the_predicted_class(tmp_path):
    rng = np.random.default_rng(0)
    words = {f"w{n}": rng.integers(0, 2, 120) for n in range(3)}
    project = make_community_project(tmp_path, kind=rng.choice(["a", "b"], 120), **words)
    project.write_spec("""
use std.conv (GAT, GCN)
graph {
  node person { hint: float, kind: class, words: float[3] from "w*", label: class }
  edge knows: person -- person
}
model M {
  x = concat(standardize(person.hint), normalize(person.words), one_hot(person.kind))
  h = relu(batch_norm(GAT(concat(x, log(1 + degree(knows))), knows, 4, heads = 2)))
  output side = GCN(dropout(h + embed(person.kind, 8), 0.5), knows, classes(person.label))
}
train { predict person.label from side epochs = 5 }""").train()
    attribution = attribute_prediction(project.run, project.data, "p007")
    assert_complete(attribution)
    row = gnnspec.predict(project.run, project.data).to_pylist()[7]
    probability = row[f"label_p_{row['label']}"]
    assert attribution.prediction["component"] == row["label"]
    assert attribution.prediction["value"] == pytest.approx(
        np.log(probability / (1 - probability)), abs=1e-4
    )


def test_planted_motif_is_recovered(tmp_path):
    """A ring is positive if it has two adjacent red nodes. Isolated red nodes are distractors."""
    project, rng, size, count = Project(tmp_path), np.random.default_rng(0), 10, 80
    nodes, graph = np.tile(np.arange(size), count), np.arange(count).repeat(size)
    is_red = np.isin(nodes, [3, 5, 7]) & (rng.random(len(nodes)) < 0.5)
    is_red |= (nodes == 0) | (nodes == np.where(graph % 2, 1, 3))
    colour, noise = np.where(is_red, "red", "grey"), rng.normal(size=len(nodes))
    project.write_table("nodes", graph=graph, id=nodes, colour=colour, noise=noise)
    project.write_table("edges", graph=graph, src=nodes, dst=(nodes + 1) % size)
    project.write_table("graphs", id=range(count), label=np.arange(count) % 2)
    project.write_spec("""
graph { node n { colour: class, noise: float } edge e: n -- n global { label: class } }
model M {
  x = concat(one_hot(n.colour), standardize(n.noise) / 20)
  h = pass e { message relu(linear(concat(x[src], x[dst]), 16)) aggregate sum }
  output y = linear(pool(h, max), 2)
}
train {
  predict global.label from y
  optimizer = adam(lr = 0.03, weight_decay = 0.001)
  epochs = 60
  batch = 64
}""")
    assert project.train().metrics["test"]["accuracy"] == 1
    attribution = attribute_prediction(project.run, project.data, "5")
    assert_complete(attribution)
    assert (attribution.edges[0]["src"], attribution.edges[0]["dst"]) == (0, 1)
    assert {node["id"] for node in attribution.nodes[:2]} == {0, 1}
    assert attribution.features[0]["name"] == "colour"


def test_task_row_attribution_includes_only_earlier_rows(tmp_path):
    project = Project(tmp_path).write_spec("""
graph {
  node user at none
  node event at "time" { value: float }
  edge actor: event -> user from "user_id"
  node task at "time" { label: float }
  edge subject: task -> user from "user_id"
}
model M {
  history = pool(event.value[actor.src], sum, to = dst)
  output total = pool(history[subject.dst], sum, to = src)
  output score = linear(total, 1)
}
train { predict task.label from score epochs = 1 }""")
    project.write_table("event", id=range(30), user_id=[7] * 30, time=range(30), value=range(1, 31))
    (task := tmp_path / "task.csv").write_text(
        "user_id,time,label\n" + "".join(f"7,{time},{time}\n" for time in range(30))
    )
    project.train(task=task)
    data = attach_task(project.data, task)
    attribution = attribute_prediction(project.run, data, "7,2", output="total")
    assert attribution.prediction["value"] == 6
    assert [node["id"] for node in attribution.nodes if node["set"] == "event"] == [2, 1, 0]
    with pytest.raises(GnnspecError, match="matches 30 rows"):
        attribute_prediction(project.run, data, "7")
