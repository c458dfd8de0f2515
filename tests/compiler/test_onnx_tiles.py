"""The padded and tiled ONNX forms, on group sizes that need padding, overflow rows and blocks."""

import numpy as np
import pytest

from gnnspec.compiler.backends.onnx import blocks, tiles
from tests.support.backends import compile_text, make_runner

REDUCTIONS = """graph { node v { x: float[2] } edge e: v -> v { w: float } }
model M {
  output total = pass e { message v.x[src] aggregate sum }
  output weighted = pass e { message v.x[src] * e.w aggregate sum }
  output largest = pass e { message v.x[src] aggregate max }
  shifted = v.x[e.src] - largest[e.dst]
  output on_edges = shifted
  output deficit = pool(shifted, sum, to = dst)
}"""
POTENTIAL = """use std.atomistic (SchNet)
graph { node atom { element: class[2], position: float[3] } }
model M {
  h = SchNet(embed(atom.element, 48), displacement(radius(atom.position, 2)), 2)
  output energy = pool(linear(h, 1), sum)
  output force = -grad(energy, atom.position)
}"""


@pytest.mark.parametrize("backend", ["onnx-padded", "onnx-tiles"])
def test_reductions_are_exact_for_every_group_size(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(tiles, "ELEMENTS_PER_TILE", 1)
    run = make_runner(compile_text(tmp_path, REDUCTIONS), backend, tmp_path)
    rng = np.random.default_rng(0)
    sizes = rng.permutation([*range(70), *[3] * 500, *[40] * 40, 1024, 1025, 1300, 5001])
    dst = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    src, w = rng.integers(len(sizes), size=len(dst)), rng.integers(1, 4, (len(dst), 1))
    x = rng.integers(-99, 100, (len(sizes), 2)).astype(np.float32)

    def reduce_groups(messages, function):
        groups = (messages[dst == node] for node in range(len(sizes)))
        return np.array([function(rows, 0) if len(rows) else [0, 0] for rows in groups])

    outputs = run({"v.x": x, "e.w": np.float32(w), "e.index": np.stack([src, dst])})
    largest = reduce_groups(x[src], np.max)
    expected = {
        "total": reduce_groups(x[src], np.sum),
        "weighted": reduce_groups(x[src] * w, np.sum),
        "largest": largest,
        "on_edges": x[src] - largest[dst],
        "deficit": reduce_groups(x[src] - largest[dst], np.sum),
    }
    for name, y in expected.items():
        np.testing.assert_array_equal(outputs[name], y, err_msg=name)


def test_padding_preserves_infinite_sum(tmp_path):
    text = """graph { node v { x: float[2] } edge e: v -> v }
    model M { output y = pass e { message 1 / v.x[src] aggregate sum } }"""
    run = make_runner(compile_text(tmp_path, text), "onnx-tiles", tmp_path)
    dst = np.repeat(np.arange(4), [9, 10, 11, 12])
    y = run({"v.x": np.float32([[0, 1]] * 4), "e.index": np.stack([dst, dst])})["y"]
    np.testing.assert_array_equal(y, [[np.inf, size] for size in range(9, 13)])


def test_forces_are_invariant_to_row_tiling(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS_PER_BLOCK", 1)
    model, rng = compile_text(tmp_path, POTENTIAL), np.random.default_rng(0)
    feed = {
        "atom.element": rng.integers(2, size=200),
        "atom.position": 8 * rng.random((200, 3), np.float32),
        "atom.batch": np.zeros(200, np.int64),
        "global.count": np.array(1),
    }
    expected = make_runner(model, "literal", tmp_path)(feed)
    for name, y in make_runner(model, "onnx-tiles", tmp_path)(feed).items():
        np.testing.assert_allclose(y, expected[name], rtol=0, atol=1e-5 * abs(y).max())
