"""Tests the examples in examples/deploy against the source PyTorch module."""

import json
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import networkx as nx
import pytest
import torch

import gnnspec
from gnnspec.runtime import Predictor

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def deploy_directory(tmp_path_factory):
    """A copy of the examples, prepared from a run in `run/`."""
    directory = tmp_path_factory.mktemp("examples") / "deploy"
    shutil.copytree(EXAMPLES / "deploy", directory, ignore=lambda *_: ["node_modules", "build"])
    (directory / "node_modules").symlink_to(EXAMPLES / "deploy/node_modules")
    club = nx.karate_club_graph()
    for member, attributes in club.nodes(data=True):
        attributes["split"] = "train" if member in (0, 33) else "test"
    gnnspec.train(EXAMPLES / "karate/karate.gnn", club, directory / "run", quiet=True)
    subprocess.run([sys.executable, directory / "prepare.py", directory / "run"], check=True)
    return directory


def predict_with_pytorch(deploy_directory, extra_edges=()):
    classes = Predictor(deploy_directory / "run/model.onnx").classes
    assert classes["side"] == ["Mr. Hi", "Officer"]
    edges = torch.tensor([*nx.karate_club_graph().edges, *extra_edges]).T
    feed = {
        "member.id": torch.tensor([classes["member.id"].index(str(n)) for n in range(34)]),
        "knows.index": torch.cat([edges, edges.flip(0)], 1),
    }
    probabilities, codes = (
        gnnspec.load(deploy_directory / "run").eval()(feed)["side"].softmax(1).max(1)
    )
    return [classes["side"][code] for code in codes], probabilities.tolist()


def assert_predictions(rows, expected, tolerance):
    members, sides, probabilities = zip(*rows, strict=True)
    assert members == tuple(map(str, range(34)))
    assert (sides[0], sides[33]) == ("Mr. Hi", "Officer")
    assert list(sides) == expected[0]
    assert list(map(float, probabilities)) == pytest.approx(expected[1], abs=tolerance)


def read_command_output(*command):
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


def test_python_example_matches_pytorch(deploy_directory, oldest_python):
    assert_predictions(
        read_command_output(oldest_python, deploy_directory / "serve.py"),
        predict_with_pytorch(deploy_directory),
        1e-4,
    )


def test_node_example_matches_pytorch(deploy_directory, node_examples):
    assert_predictions(
        read_command_output("node", deploy_directory / "serve.js"),
        predict_with_pytorch(deploy_directory),
        1e-4,
    )


def test_browser_example_matches_pytorch(deploy_directory, node_examples, require_tool):
    command = [
        "node",
        Path(__file__).with_name("visit.mjs"),
        deploy_directory / "node_modules",
        require_tool("chromium"),
    ]
    handler = partial(SimpleHTTPRequestHandler, directory=deploy_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            page_states = json.loads(subprocess.check_output([*command, url], timeout=120))
        finally:
            server.shutdown()
    assert page_states["errors"] == []
    for phase, added in (("before", []), ("after", [(11, 33)])):
        titles = (
            re.fullmatch(r"(\d+): (.*), (.*)%", title) for title in page_states[phase]["titles"]
        )
        rows = [(title[1], title[2], float(title[3]) / 100) for title in titles]
        assert_predictions(rows, predict_with_pytorch(deploy_directory, added), 1e-3)
        assert page_states[phase]["lines"] == 78 + len(added)
    assert page_states["before"]["fills"][11] != page_states["after"]["fills"][11]
