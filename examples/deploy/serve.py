"""Predicts with only numpy and onnxruntime. The ONNX metadata describes inputs and outputs."""

import json
from pathlib import Path

import numpy as np
import onnxruntime

build_directory = Path(__file__).with_name("build")
club = json.loads((build_directory / "club.json").read_text(encoding="utf-8"))
session = onnxruntime.InferenceSession(build_directory / "model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["gnnspec"])["classes"]

members = [member["id"] for member in club["members"]]
row_indices = {member: row for row, member in enumerate(members)}
class_indices = {member: code for code, member in enumerate(classes["member.id"])}
edges = np.array([[row_indices[a], row_indices[b]] for a, b in club["friends"]], np.int64).T
feed = {
    "member.id": np.array([class_indices[member] for member in members], np.int64),
    # An undirected edge is listed in both directions.
    "knows.index": np.concatenate([edges, edges[::-1]], axis=1),
}
[logits] = session.run(["side"], feed)

exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
for member, probabilities in zip(
    members, exp_logits / exp_logits.sum(axis=1, keepdims=True), strict=True
):
    print(f"{member}\t{classes['side'][probabilities.argmax()]}\t{probabilities.max():.4f}")
