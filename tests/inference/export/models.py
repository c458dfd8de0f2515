"""Small specs and helpers shared by the export and runtime tests."""

import numpy as np
import torch

from tests.support.backends import compile_text, export_model_quietly

MOLECULES = """
graph {
  node atom { element: class[5], mass: float }
  edge bond: atom -- atom { length: float }
  global { temperature: float }
}

model Molecules {
  require(atom.mass >= 0, "a mass is negative")
  h = linear(concat(embed(atom.element, 8), atom.mass, global.temperature), 8)
  bond.h = tanh(h[src] * bond.length + h[dst])
  output strain = linear(bond.h, 1)
  output charge = linear(pool(bond.h, sum, to = dst), 2)
  output energy = linear(pool(charge, mean), 3)
}
"""

LINKS = """
graph {
  node user { x: float[4] }
  node item { x: float[4] }
  edge bought: user -> item
}

model Links {
  h = linear(pool(user.x[bought.src], mean, to = dst), 4) + item.x
  asked = pairs(bought)
  output score = dot(user.x[asked.src], h[asked.dst])
}
"""


def export_spec(directory, text, target="cpu", seed=0):
    torch.manual_seed(seed)
    model = compile_text(directory, text).eval()
    return model, export_model_quietly(model, directory / "model.onnx", target)


def run_reference(model, feed):
    with torch.no_grad():
        return {name: x.numpy() for name, x in model(feed).items()}


def assert_outputs_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(actual[name], x, rtol=1e-4, atol=1e-5, strict=True)


def create_molecule(atom_count, seed=0):
    """Return the feed of a single path graph, without `batch`."""
    rng = np.random.default_rng([atom_count, seed])
    chain = np.stack([np.arange(atom_count)[:-1], np.arange(atom_count)[1:]])
    return {
        "atom.element": rng.integers(0, 5, atom_count),
        "atom.mass": rng.random((atom_count, 1), np.float32),
        "bond.index": np.concatenate([chain, chain[::-1]], axis=1),
        "bond.length": np.tile(rng.random((chain.shape[1], 1), np.float32), (2, 1)),
        "global.temperature": rng.random((1, 1), np.float32),
    }


def add_batch_inputs(graph):
    atoms = len(graph["atom.element"])
    return graph | {"atom.batch": np.zeros(atoms, np.int64), "global.count": np.array(1)}
