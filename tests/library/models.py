"""Small configurations of the models in specs/, and random input graphs for them."""

import re

import numpy as np
import torch

import gnnspec
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.inference.export.samples import FeedShape, generate_feed

ALL_SPEC_NAMES = sorted(path.stem for path in SPECS_DIRECTORY.glob("*.gnn"))
# The excluded specs learn per-id embeddings or require a sampler; see the walk and sampling tests.
MODEL_NAMES = [name for name in ALL_SPEC_NAMES if name not in ("deepwalk", "node2vec", "pinsage")]

_SMALL_OVERRIDES = {
    "features": 4,
    "classes": 2,
    "hidden": 8,
    "layers": 2,
    "heads": 2,
    "channels": 8,
}
_SMALL_OVERRIDES_BY_MODEL = {
    "st_gcn": {"widths": [8], "kernel": 2, "bones": 2, "coordinates": 1},
    "stgcn": {"blocks": 1, "kernel": 2},
    "structural_rnn": {"coordinates": 1},
    "topk_pool": {"levels": 2},
}


def get_small_overrides(name):
    """Return overrides that reduce the width and depth of model `name`."""
    text = (SPECS_DIRECTORY / f"{name}.gnn").read_text(encoding="utf-8")
    declared = set(re.findall(r"(\w+) = \d", text))
    return {
        key: size for key, size in _SMALL_OVERRIDES.items() if key in declared
    } | _SMALL_OVERRIDES_BY_MODEL.get(name, {})


def compile_small_model(name, **overrides):
    torch.manual_seed(0)
    return gnnspec.compile(
        SPECS_DIRECTORY / f"{name}.gnn", **get_small_overrides(name) | overrides
    ).eval()


def make_random_graph(model, nodes, edges, steps=4, seed=0):
    return generate_feed(
        model.interface, FeedShape("", nodes, edges, 1, steps), seed, positive=True
    )


def get_row_counts(model, feed):
    counts = {}
    for input_spec in model.interface.inputs:
        x = feed[input_spec.name]
        counts[input_spec.set] = (
            int(x) if input_spec.role == "count" else x.shape[input_spec.role == "index"]
        )
    return counts


def collate_feeds(model, feeds):
    counts = [get_row_counts(model, feed) for feed in feeds]
    batch = {}
    for input_spec in model.interface.inputs:
        arrays = [feed[input_spec.name] for feed in feeds]
        if input_spec.role == "index":
            sizes = np.array(
                [[count[endpoint] for endpoint in input_spec.ends] for count in counts]
            )
            starts = sizes.cumsum(0) - sizes
            shifted = [x + start[:, None] for x, start in zip(arrays, starts, strict=True)]
            batch[input_spec.name] = np.concatenate(shifted, 1)
        elif input_spec.role == "batch":
            batch[input_spec.name] = np.concatenate([x + graph for graph, x in enumerate(arrays)])
        else:
            batch[input_spec.name] = (
                np.asarray(sum(arrays)) if input_spec.role == "count" else np.concatenate(arrays)
            )
    return batch


def permute_feed(model, feed, permutations):
    """Return `feed` with permuted rows: new row k is old row `permutations[set][k]`."""
    result = {}
    for input_spec in model.interface.inputs:
        x = feed[input_spec.name]
        if input_spec.role == "index":
            endpoints = zip(x[:, permutations[input_spec.set]], input_spec.ends, strict=True)
            result[input_spec.name] = np.stack(
                [permutations[endpoint].argsort()[ids] for ids, endpoint in endpoints]
            )
        else:
            result[input_spec.name] = (
                x if input_spec.role == "count" else x[permutations[input_spec.set]]
            )
    return result
