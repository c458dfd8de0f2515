"""A forecast depends only on the edges up to the last step of its input window."""

import numpy as np
import pytest

from gnnspec.data import DataError
from gnnspec.inference.predict import Predictions
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.trainer import open_trainer
from tests.training.projects import Project

FIRST_DAY = np.datetime64("2024-01-01")
EDGE_DAYS = np.array([0, 5, 13, 17, 19, 25])


def make_project(root, column="opened"):
    project = Project(root).write_spec("""
    graph { node n { v: float[time] }  edge e: n -> n { w: float } }
    model M {
      output p = linear(concat(last(n.v), pool(standardize(e.w), sum, to = dst)), 1)
      output edge_count = degree(e)
    }
    train { predict n.v from p  window = 2  epochs = 1  split = time(val = 0.2, test = 0.2) }""")
    project.write_table("nodes", id="ab")
    project.write_table("series", date=FIRST_DAY + np.arange(20), a=range(20), b=range(20))
    project.write_table(
        "edges", src="a" * 6, dst="b" * 6, w=EDGE_DAYS, **{column: FIRST_DAY + EDGE_DAYS}
    )
    return project


@pytest.mark.parametrize("column", ["opened", "time"])
def test_each_window_has_only_earlier_edges(tmp_path, column):
    with open_trainer(make_project(tmp_path, column).build_setup()) as trainer:
        for split in (TRAIN, VAL, TEST):
            [batch] = trainer.task.iter_evaluation_batches(split)
            last_days = batch.feed["n.v"][1::2, -1, 0].tolist()
            edge_counts = trainer.task.compute_outputs(batch)["edge_count"][1::2, 0].tolist()
            assert edge_counts == [(day >= EDGE_DAYS).sum() for day in last_days]
        means = [trainer.model.get_buffer(x.mean).item() for x in trainer.setup.program.scalings]
        assert 2.5 in means


def test_prediction_masks_later_edges(tmp_path):
    project = make_project(tmp_path)
    project.train()
    predictions = Predictions(project.run, project.data)
    assert predictions.compute_outputs()["edge_count"][1] == 5
    assert predictions.compute_outputs(13)["edge_count"][1] == 2


def test_edge_time_unit_must_match_step_unit(tmp_path):
    project = make_project(tmp_path)
    project.write_table("series", a=range(20), b=range(20))
    with pytest.raises(DataError, match="declare `e` with `at none`"):
        project.build_setup()
    assert project.edit_spec("n -> n", "n -> n at none").build_setup().dataset.edges["e"].count == 6
