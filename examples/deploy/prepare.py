"""Writes the inputs of the three deployment examples to build/: a trained model and a graph.

    python examples/karate/run.py
    python examples/deploy/prepare.py runs/karate

The graph comes from NetworkX. It was observed and labelled by Wayne Zachary, "An Information Flow
Model for Conflict and Fission in Small Groups", Journal of Anthropological Research 33 (1977).
"""

import argparse
import json
import shutil
from pathlib import Path

import networkx as nx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="run directory written by examples/karate/run.py")
run_directory, build_directory = parser.parse_args().run, Path(__file__).with_name("build")

club = nx.karate_club_graph()
positions = nx.kamada_kawai_layout(club, weight=None)
graph = {
    "members": [{"id": str(member), "x": x, "y": y} for member, (x, y) in positions.items()],
    "friends": [[str(a), str(b)] for a, b in club.edges],
}
build_directory.mkdir(exist_ok=True)
shutil.copyfile(run_directory / "model.onnx", build_directory / "model.onnx")
(build_directory / "club.json").write_text(json.dumps(graph), encoding="utf-8")
print(f"wrote {build_directory / 'model.onnx'} and {build_directory / 'club.json'}")
