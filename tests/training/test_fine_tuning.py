"""`train --from`. With all weights frozen, the new run's predictions equal the stored run's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import parquet

import gnnspec
from gnnspec.errors import GnnspecError
from tests.training.projects import Project

FROZEN = {"groups": '[weights("*", lr = 0)]', "epochs": 1}
SPEC = """
graph { node item { size: float, colour: class, shop: class, label: class } }
model Mixed(width = 6) {
  x = concat(one_hot(item.colour), standardize(item.size), one_hot(item.shop))
  h = linear(x * param([1], init = ones), width) + embed(item.colour, width) + embed(item.id, width)
  output y = linear(relu(h), classes(item.label))
}
train {
  predict item.label from y
  epochs = 3
}
"""


def make_project(root, ids, colours, shops, labels, mean):
    project, count = Project(root), len(ids)
    project.write_table(
        "nodes",
        id=ids,
        size=np.random.default_rng(0).normal(mean, 1, count),
        colour=np.resize(colours, count),
        shop=np.resize(shops, count),
        label=np.resize(labels, count),
        use=np.resize(["train", "test", "train"], count),
        rank=np.arange(count) * 37 % count,
    )
    return project.write_spec(SPEC)


def compute_logits(project, run):
    from gnnspec.data import Tensors
    from gnnspec.inference.run_directory import read_run

    model, encoding = gnnspec.load(run), read_run(run).serving.encoding
    feed = Tensors(project.build_setup().dataset, model.interface, encoding).build_feed()
    return model(feed)["y"]


def test_vocabularies_are_extended_and_scalings_preserved(tmp_path):
    old = make_project(tmp_path / "old", range(60), ["red", "tan", ""], ["x", "y"], ["b", "c"], 0)
    new = make_project(tmp_path / "new", range(30, 90), ["blue", "tan"], list("ayz"), ["a", "c"], 9)
    old.train()
    encoding = new.train(from_run=old.run, **FROZEN).serving.encoding
    assert encoding.vocabularies["item.colour"].names == ("red", "tan", "blue")
    assert encoding.vocabularies["item.label"].names == ("b", "c", "a")
    assert encoding.ids["item"] == tuple(map(str, range(90)))
    # New categories produce the same predictions as the unseen-value code did.
    probe = make_project(
        tmp_path / "probe", range(60), ["red", "blue", "", "tan", "new"], list("axyz"), ["b"], 4
    )
    torch.testing.assert_close(
        compute_logits(probe, new.run)[:, :2], compute_logits(probe, old.run)
    )
    with pytest.raises(GnnspecError, match=r"has shape \[7, "):
        new.train(tmp_path / "wider", from_run=old.run, width=7)
    with pytest.raises(GnnspecError, match="different data and --from"):
        new.train(resume=True, **FROZEN)


def test_format_1_run_is_continued(tmp_path):
    stored = Path(__file__).parents[1] / "formats" / "1"
    project = Project(tmp_path)
    shutil.copytree(stored / "data", project.data)
    project.write_spec((stored / "run" / "spec" / "teams.gnn").read_text())
    with pytest.raises(GnnspecError, match="no record of its split"):
        project.train(from_run=stored / "run", width=4, **FROZEN)
    project.train(from_run=stored / "run", new_labels=True, width=4, **FROZEN)
    old, new = (dict(gnnspec.load(run).named_parameters()) for run in (stored / "run", project.run))
    for name, weight in old.items():
        assert torch.equal(new[name][: len(weight)], weight)
    assert len(new["h_embed.weight"]) == len(old["h_embed.weight"]) + 1


@pytest.mark.parametrize(
    "split",
    [
        "random(val = 0.2, test = 0.3)",
        "kfold(4)",
        'given("use")',
        'time(val = 0.2, test = 0.3, column = "rank")',
    ],
)
def test_training_rows_of_the_stored_run_are_not_scored(tmp_path, split):
    def read_splits(run):
        record = parquet.read_table(run / "splits" / "item.parquet").to_pydict()
        return dict(zip(record["id"], record["split"], strict=True))

    old = make_project(tmp_path / "old", range(20, 80), ["red"], ["a"], ["x", "y"], 0)
    new = make_project(tmp_path / "new", range(100), ["red"], ["a"], ["x", "y"], 0)
    old.train(epochs=1)
    new.train(from_run=old.run, seed=1, epochs=1, split=split)
    before, after = read_splits(old.run), read_splits(new.run)
    assert {after[id] for id in before if before[id] == "train"} <= {"train", None}
    assert {after[id] for id in after.keys() - before.keys()} == {"train", "val", "test"}
    if split.startswith("random"):
        assert before.items() <= after.items()


def test_training_rows_of_an_ancestor_are_not_scored(tmp_path):
    first, second, third = (
        make_project(tmp_path / name, ids, ["red"], ["a"], ["x", "y"], 0)
        for name, ids in (("a", range(30)), ("b", range(30, 60)), ("c", range(30)))
    )
    first.train(epochs=1, split="random(val = 0, test = 0)")
    second.train(from_run=first.run, epochs=1)
    with pytest.raises(GnnspecError, match="was trained on all `test` rows of `item`"):
        third.train(from_run=second.run, epochs=1, split='given("use")')


def test_training_steps_of_a_stored_forecast_are_not_scored(tmp_path):
    stored = Path(__file__).parents[1] / "formats" / "2" / "sales"
    with pytest.raises(GnnspecError, match="was trained on all `val` steps"):
        gnnspec.train(
            stored / "run" / "spec" / "model.gnn",
            stored / "data",
            tmp_path / "run",
            from_run=stored / "run",
            split="time(val = 0.05, test = 0.6)",
        )
