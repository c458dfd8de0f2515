"""Runs an exported link model on query pairs, as a factorized score where that is possible."""

from collections.abc import Callable, Mapping

from gnnspec.core.schema import Target
from gnnspec.data import Tensors
from gnnspec.data.dataset import Array
from gnnspec.inference.ranking import (
    Factorizer,
    LinkCandidates,
    create_empty_pairs_feed,
    get_pairs_input_name,
)
from gnnspec.inference.trained_model import TrainedModel
from gnnspec.inference.triples import CandidateScorer, KnowledgeGraph
from gnnspec.runtime import Predictor

MIN_FACTORIZED_PAIRS = 2_000_000
"""Below this pair count, direct scoring is faster than importing the compiler."""


def create_factorizer(
    model: TrainedModel, tensors: Tensors, target: Target, pair_count: int
) -> Factorizer | None:
    """Return None unless ranking `pair_count` pairs is faster with a factorized score."""
    if pair_count < MIN_FACTORIZED_PAIRS or tensors.dataset.graphs.count > 1:
        return None
    has_src = LinkCandidates(tensors.dataset, target.set).undirected
    if (predictor := _create_factor_predictor(model, target, has_src)) is None:
        return None
    compute_outputs = _bind_graph(predictor, tensors)
    return lambda pairs: compute_outputs({get_pairs_input_name(target.set): pairs})


def create_candidate_scorer(
    model: TrainedModel, tensors: Tensors, target: Target, graph: KnowledgeGraph
) -> CandidateScorer:
    """`tensors` has the edges for message passing, which may be fewer than those of `graph`."""
    predictor = _create_factor_predictor(model, target, has_src=True)
    compute_outputs = _bind_graph(predictor or model.predictor, tensors)
    return CandidateScorer(graph, target, compute_outputs, predictor is not None)


def _create_factor_predictor(
    model: TrainedModel, target: Target, has_src: bool
) -> Predictor | None:
    from gnnspec.compiler.passes.bilinear import build_factor_program

    # Weights that are stored outside the file are too large to copy into a second model.
    if model.predictor.metadata["weights"]:
        return None
    program = build_factor_program(model.program, target, has_src)
    return model.runner.create_predictor(program) if program else None


def _bind_graph(
    predictor: Predictor, tensors: Tensors
) -> Callable[[dict[str, Array]], Mapping[str, Array]]:
    graph = predictor.prepare(tensors.build_feed() | create_empty_pairs_feed(predictor.interface))
    return lambda queries: predictor({**graph, **queries})
