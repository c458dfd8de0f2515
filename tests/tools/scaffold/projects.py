"""Helpers that run `init` on in-memory tables with random labels."""

import numpy as np

from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data

NODE_COUNT, EDGE_COUNT = 300, 900
_RNG = np.random.default_rng(0)
CLASSES = _RNG.integers(3, size=NODE_COUNT)
NUMBERS = _RNG.normal(size=NODE_COUNT)
NOISE = _RNG.normal(size=(NODE_COUNT, 10))
SRC, DST = _RNG.integers(NODE_COUNT, size=(2, EDGE_COUNT))


def make_graph(edge_columns=None, **node_columns):
    return {
        "nodes": {"id": np.arange(NODE_COUNT), "noise": NOISE[:, 0], **node_columns},
        "edges": {"src": SRC, "dst": DST, **(edge_columns or {})},
    }


def write_spec(directory, data, *predict, **options):
    """Generate a spec, and return its path and its notes."""
    scaffold = generate_spec(data, predict, **options)
    directory.mkdir(exist_ok=True)
    (path := directory / "model.gnn").write_text(scaffold.text, encoding="utf-8")
    return path, "\n".join(scaffold.notes)


def build_setup(spec, data, seed=0, **overrides):
    program = check_trainable(spec, overrides)
    return build_training_setup(program, load_training_data(program, data), seed)


def get_row_splits(setup, name):
    """Return the split ID of each table row of the set `name`."""
    return setup.partition.sets[name][setup.dataset.sets[name].original_order]


def list_input_columns(spec):
    """Return the `SET.column` names that the model of `spec` reads, except ids."""
    program = check_trainable(spec, {})
    inputs = {input_spec.name for input_spec in program.interface.inputs}
    return {
        f"{attribute.set}.{column}"
        for tensor, attribute in program.schema.attributes.items()
        if tensor in inputs and attribute.name != "id"
        for column in attribute.columns
    }
