"""Tests for the karate club, image and sentence examples."""

import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import gnnspec

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example and returns the percentages that it prints."""

    def run_script(name, output):
        monkeypatch.setattr(sys, "argv", ["run.py", "-o", str(output)])
        runpy.run_path(str(EXAMPLES / name / "run.py"), run_name="__main__")
        return [int(number) for number in re.findall(r"(\d+)%", capsys.readouterr().out)]

    return run_script


def test_untrained_gcn_separates_karate_club_communities(run_example, tmp_path):
    without_edges, *_, mean, lowest = run_example("untrained", tmp_path / "club.svg")
    assert without_edges < 60 and mean > 90 and lowest > 80
    assert len(ElementTree.parse(tmp_path / "club.svg").findall(".//{*}circle")) == 2 * 34


def test_stroke_classifier_generalizes_to_other_image_sizes(run_example, tmp_path):
    assert run_example("image", tmp_path / "run")[-1] >= 95


def test_image_model_matches_conv2d():
    example = runpy.run_path(str(EXAMPLES / "image" / "run.py"))
    image = np.random.default_rng(0).random((5, 6), np.float32)
    edges = np.array(list(example["build_graph"](image).edges(data="direction"))).T
    model = gnnspec.compile(EXAMPLES / "image" / "image.gnn", layers=1)
    feed = {"pixel.brightness": image.ravel(), "pixel.batch": np.zeros(30, int), "global.count": 1}
    actual = model(feed | {"beside.index": edges[:2], "beside.direction": edges[2]})["stroke"]

    *neighbor_weights, centre, bias, w, b = (
        model.get_parameter(w.name) for w in model.program.weights.values()
    )
    taps = torch.cat([*neighbor_weights[:4], centre.T, *neighbor_weights[4:]]).T.reshape(
        16, 1, 3, 3
    )
    maps = torch.nn.functional.conv2d(torch.from_numpy(image)[None], taps, bias, padding=1)
    torch.testing.assert_close(actual[0], w @ maps.relu().amax((1, 2)) + b)


def test_word_order_task_requires_edges(run_example, tmp_path):
    bag, graph = run_example("sentence", tmp_path / "runs")
    assert bag < 65 and graph >= 95
