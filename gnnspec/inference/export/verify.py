"""Verifies an ONNX file against the PyTorch module it was exported from."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import SEARCH_OPS
from gnnspec.errors import ExportError, InputError
from gnnspec.inference.export.samples import (
    FEED_SHAPES,
    Feed,
    FeedShape,
    generate_feed,
    rescale_positions,
)
from gnnspec.kernels import force_kernels
from gnnspec.nn.module import Model
from gnnspec.runtime import Predictor
from gnnspec.runtime.interface import PARTS_SUFFIX

Outputs = dict[str, NDArray[Any]]

_TOLERANCE = 1e-4
"""Relative to the output's maximum magnitude, in addition to the module's rounding error."""
_ATTEMPTS = 4


def verify_export(model: Model, path: Path, untiled_rows: int) -> None:
    """`model` must be on the CPU, in float32 and in evaluation mode."""
    predictor = Predictor(path, ["CPUExecutionProvider"], threads=torch.get_num_threads())
    has_edges = _list_neighbor_searches(model) or any(x.ends for x in model.interface.inputs)
    row_count = untiled_rows + 1
    node_count = 1000 if has_edges else row_count
    tiled_shape = FeedShape("a graph large enough to be tiled", node_count, row_count, 1, 2)
    for feed_shape in (*FEED_SHAPES, tiled_shape) if untiled_rows else FEED_SHAPES:
        mismatches = []
        # Rounding can change a comparison, a top-k selection or an edge at the cutoff. An export
        # bug causes a mismatch for every seed.
        for feed, expected in _generate_valid_feeds(model, predictor, feed_shape):
            mismatches.append(_find_mismatch(model, predictor, feed, expected))
            if mismatches[-1] is None:
                break
        if mismatches and mismatches[-1]:
            raise ExportError(
                f"the ONNX graph does not match the module on {feed_shape.description}:"
                f" {mismatches[0]}. Nothing was written;"
                " this is a bug in gnnspec or in ONNX Runtime"
            )


def _list_neighbor_searches(model: Model) -> list[Node]:
    return [node for node in model.program.list_nodes() if node.op in SEARCH_OPS]


def _generate_valid_feeds(
    model: Model, predictor: Predictor, feed_shape: FeedShape
) -> Iterator[tuple[Feed, Outputs]]:
    """Yield feeds that satisfy the spec's requirements; check that the file rejects the rest."""
    for seed in range(_ATTEMPTS):
        feed = generate_feed(model.interface, feed_shape, seed, positive=seed % 2 == 1)
        for scaling in model.program.scalings:
            if scaling.attribute in feed and feed[scaling.attribute].dtype == np.float32:
                mean, scale = (model.get_buffer(n).numpy() for n in (scaling.mean, scaling.scale))
                feed[scaling.attribute] = feed[scaling.attribute] * scale + mean
        rescale_positions(feed, _list_neighbor_searches(model))
        try:
            expected = _run_module(model, feed)
        except InputError as error:
            try:
                predictor(feed)
            except InputError:
                continue
            # Convergence in the last iteration depends on rounding.
            if "converge" not in str(error):
                raise ExportError(f"the ONNX graph does not enforce: {error}") from None
            continue
        if seed % 2 or all(np.isfinite(x).all() for x in expected.values()):
            yield feed, expected


def _run_module(model: Model, feed: Feed) -> Outputs:
    with torch.no_grad(), force_kernels(False):
        return {name: x.numpy() for name, x in model(feed).items()}


def _find_mismatch(model: Model, predictor: Predictor, feed: Feed, expected: Outputs) -> str | None:
    try:
        runs = [predictor(feed), predictor(predictor.prepare(feed))]
    except Exception as failure:  # ONNX Runtime has no common exception base class.
        return f"the runtime failed with {failure}"
    float64_outputs: Outputs | None = None
    for name, reference, actual in ((n, x, run[n]) for run in runs for n, x in expected.items()):
        if name + PARTS_SUFFIX in expected:
            actual = actual.astype(np.float32)
        if actual.shape != reference.shape or actual.dtype != reference.dtype:
            types = (f"{x.dtype}{list(x.shape)}" for x in (actual, reference))
            return f"`{name}` is {', not '.join(types)}"
        error, tolerance = (
            _compute_max_error(actual, reference),
            _TOLERANCE * max(_compute_max_magnitude(reference), 1e-2),
        )
        if error > tolerance:
            # An ill-conditioned model amplifies rounding error; a float64 run measures it.
            float64_outputs = float64_outputs or _run_module(copy.deepcopy(model).double(), feed)
            if float64_outputs[
                name
            ].shape != reference.shape or error > tolerance + 8 * _compute_max_error(
                reference, float64_outputs[name]
            ):
                return f"`{name}` differs by {error:.3g}"
    return None


def _compute_max_magnitude(x: NDArray[Any]) -> float:
    return float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))


def _compute_max_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the maximum absolute error over the finite elements of `expected`."""
    finite = np.isfinite(expected)
    errors = np.abs(actual[finite].astype(np.float64) - expected[finite])
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))
