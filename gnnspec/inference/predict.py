"""Computes predictions for a dataset using only the ONNX file."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gnnspec import data
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.schema import GLOBAL, Target
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.event_times import has_timed_labels
from gnnspec.data.forecast_times import compute_edge_masks, filter_feed
from gnnspec.data.known_labels import find_training_rows, reveal_labels
from gnnspec.data.predictions import is_writable
from gnnspec.data.tensors import mark_trailing_nans
from gnnspec.errors import GnnspecError
from gnnspec.inference.batching import choose_inference_batch_size
from gnnspec.inference.ensemble import average_logits
from gnnspec.inference.label_folds import mask_query_labels
from gnnspec.inference.link_scorers import create_candidate_scorer, create_factorizer
from gnnspec.inference.ranking import (
    LinkCandidates,
    Scorer,
    create_empty_pairs_feed,
    get_pairs_input_name,
)
from gnnspec.inference.selection import RowFunction, RowSelector, build_row_tables
from gnnspec.inference.trained_model import TrainedModel
from gnnspec.inference.triple_predictions import build_triple_table, list_tail_queries, read_queries
from gnnspec.inference.triples import TAIL, CandidateScorer, KnowledgeGraph
from gnnspec.runtime.derived_inputs import find_relation_input
from gnnspec.runtime.interface import Output

if TYPE_CHECKING:
    from gnnspec.inference.chunked import ChunkedPredictor
    from gnnspec.inference.future_links import FutureLinkScorer

CHUNKING_THRESHOLD_ELEMENTS = 1 << 27
"""Estimated element count above which a graph is predicted in chunks."""
_ACTIVATIONS_PER_ROW = 128
"""Estimated activation elements per node and edge, excluding attributes."""
_MAX_RANKED_PAIRS = 10_000_000_000


class Predictions:
    def __init__(
        self,
        model: Path | TrainedModel,
        source: object,
        visible_masks: Mapping[str, Mask] | None = None,
    ) -> None:
        """`model` is a run directory or ONNX file. `source` is training data or a `Dataset`.

        `visible_masks` marks the rows whose labels `known` reads. By default, the training rows,
        and each of them is predicted without its own label.
        """
        self.model = model = TrainedModel(model) if isinstance(model, Path) else model
        self._predictor, self._interface = model.predictor, model.interface
        self._targets, self._serving, self._encoding = model.targets, model.serving, model.encoding
        self.dataset = source if isinstance(source, data.Dataset) else model.read_dataset(source)
        self._row_functions: dict[str, RowFunction] = {}
        self._ensemble_ranking: tuple[object, Indices] = None, np.zeros((2, 0), np.int64)
        has_future_links = bool(model.schema.future_links)
        self._causal = has_future_links or has_timed_labels(self.dataset, self._targets)
        self.files = [Path(file) for file in self.dataset.files]
        """The input data files."""
        self.notes = [*self.dataset.notes, *self._encoding.describe_unseen_categories(self.dataset)]
        if self._targets and not self._predictor.metadata["trained"]:
            self.notes.append(f"{model.path} contains untrained weights")
        self.notes += (
            f"the output `{output.name}` is not written: `{output.set}` has no table"
            for output in self._interface.outputs
            if output.set not in self.dataset.sets
            and not output.set.endswith(".pairs")
            and all(target.output != output.name for target in self._targets)
        )
        self._tensors = data.Tensors(self.dataset, self._interface, self._encoding)
        self._training_indices = find_training_rows(self._tensors) if visible_masks is None else {}
        self._training_rows = {name: x >= 0 for name, x in self._training_indices.items()}
        if visible_rows := visible_masks or self._training_rows:
            reveal_labels(self._tensors, self._interface, visible_rows)
        self._is_typed = any(
            find_relation_input(self._interface, model_target.set) for model_target in self._targets
        )
        self._is_chunked = not self._is_typed and (self._causal or self._needs_chunking())
        self._chunked = self._create_chunked_predictor() if self._is_chunked else None

    @cached_property
    def row_selector(self) -> RowSelector:
        return RowSelector(self.dataset, self.model.primary_set)

    def build_tables(
        self,
        top_k: int | None = None,
        pairs: Path | None = None,
        input_rows: Indices | None = None,
        ensemble: Sequence["Predictions"] = (),
    ) -> dict[str, pa.Table]:
        """Return the prediction tables, keyed by set name.

        Link tables hold the `top_k` highest-scoring new links per source, or the pairs in the file
        `pairs`. If both are None, a model with only link targets returns its node outputs, if any.
        `input_rows` restricts the result to those rows of the model's primary set. Links are
        ranked by the mean probability of the members of `ensemble`, if there are any.
        """
        links = [target for target in self._targets if target.attribute is None]
        if not links and (top_k or pairs):
            raise GnnspecError("--top and --pairs require a model that predicts links")
        if top_k and pairs and not self._is_typed:
            raise GnnspecError("pass --top or --pairs, not both")
        if pairs and input_rows is not None:
            raise GnnspecError("pass --ids or --pairs, not both")
        # Only a run stores class names. Other models return raw outputs.
        targets = self._targets if self._serving.encoding else ()
        if input_rows is not None:
            return self._build_selected_tables(targets, input_rows, top_k, ensemble)
        on_nodes = any(output.set in self.dataset.nodes for output in self._interface.outputs)
        only_links = len(links) == len(self._targets)
        if on_nodes and only_links and not (top_k or pairs):
            return self._build_output_tables(())
        tables = {
            link_target.set: self._build_link_table(link_target, top_k, pairs, None, ensemble)
            for link_target in links
        }
        if not only_links or not links or (not on_nodes and self._list_written_outputs()):
            for name, table in self._build_output_tables(targets).items():
                tables[f"{name}.outputs" if name in tables else name] = table
        return tables

    def compute_rows(self, name: str, rows: Indices) -> Mapping[str, Array]:
        """Return the outputs on set `name` for the canonical `rows`, from a pass over all rows."""
        return self._mask_query_labels(name, partial(self._read_rows, name))(rows)

    def _read_rows(self, name: str, rows: Indices) -> Mapping[str, Array]:
        if self._chunked:
            return self._chunked.create_row_function(name, precompute_all=False)(rows)
        outputs = (output.name for output in self._interface.outputs if output.set == name)
        return {key: self._all_outputs[key][rows] for key in outputs}

    def _mask_query_labels(self, name: str, function: RowFunction) -> RowFunction:
        if name not in self._training_rows:
            return function

        def create_fold_function(mask: Mask) -> RowFunction:
            fold = Predictions(self.model, self.dataset, self._training_rows | {name: mask})
            return partial(fold.compute_rows, name)

        return mask_query_labels(function, self._training_indices[name], create_fold_function)

    def _build_selected_tables(
        self,
        targets: Sequence[Target],
        input_rows: Indices,
        top_k: int | None,
        ensemble: Sequence["Predictions"],
    ) -> dict[str, pa.Table]:
        name = self.model.primary_set
        outputs = [output for output in self._list_written_outputs() if output.set == name]
        if self._targets and not self._targets[0].attribute and (top_k or not outputs):
            sources = np.unique(self.dataset.nodes[name].original_order[input_rows])
            target = self._targets[0]
            return {target.set: self._build_link_table(target, top_k, None, sources, ensemble)}
        if chunked_predictor := self._local_predictor:
            outputs = [
                output for output in outputs if output in chunked_predictor.get_outputs(name)
            ]
        if name not in self._row_functions:
            if chunked_predictor:
                function = chunked_predictor.create_row_function(name, precompute_all=False)
            elif self.dataset.graphs.count > 1 and not self.model.is_forecast:
                function = partial(self._compute_graph_rows, name)
            else:
                function = partial(self._read_rows, name)
            self._row_functions[name] = self._mask_query_labels(name, function)

        def compute_unique_rows(rows: Indices) -> dict[str, Array]:
            if not len(rows):
                return {x.name: np.zeros((0, *x.shape), x.dtype) for x in outputs}
            unique_rows, inverse = np.unique(rows, return_inverse=True)
            return {k: x[inverse] for k, x in self._row_functions[name](unique_rows).items()}

        return build_row_tables(
            self.dataset, self._encoding, targets, outputs, input_rows, compute_unique_rows
        )

    @cached_property
    def _local_predictor(self) -> "ChunkedPredictor | None":
        """The predictor of receptive fields. None if selected rows need their entire graphs."""
        if self._is_chunked:
            return self._chunked
        if self.dataset.graphs.count > 1 or self.model.is_forecast or self._is_typed:
            return None
        from gnnspec.inference.chunked import ChunkedPredictor

        predicted = {target.output for target in self._targets}
        outputs = [
            output
            for output in self._interface.outputs
            if output.name in predicted or is_writable(output, self.dataset)
        ]
        if self._predictor.metadata["weights"] or self.model.primary_set == GLOBAL:
            return None
        try:
            return ChunkedPredictor(self.model, self._tensors, outputs, causal=False)
        except SpecError:
            return None

    def _compute_graph_rows(self, name: str, rows: Indices) -> dict[str, Array]:
        """Run only the graphs that contain the ascending `rows` of set `name`."""
        graph_index = self.dataset.sets[name].graph
        graphs = rows if graph_index is None else np.unique(graph_index[rows])
        if graph_index is None:
            positions = np.arange(len(rows))
        else:
            offsets = self._tensors.graph_offsets[name]
            sizes = offsets[graphs + 1] - offsets[graphs]
            shifts = sizes.cumsum() - sizes - offsets[graphs]
            positions = rows + shifts[graphs.searchsorted(graph_index[rows])]
        outputs = self.compute_outputs(graphs=graphs)
        names = (output.name for output in self._interface.outputs if output.set == name)
        return {key: outputs[key][positions] for key in names}

    @cached_property
    def _all_outputs(self) -> dict[str, Array]:
        self._forecast_missing_steps()
        return self.compute_outputs()

    def _list_written_outputs(self) -> list[Output]:
        return [output for output in self._interface.outputs if is_writable(output, self.dataset)]

    def _needs_chunking(self) -> bool:
        """Whether the largest graph exceeds `CHUNKING_THRESHOLD_ELEMENTS`."""
        element_counts = np.zeros(self.dataset.graphs.count, np.int64)
        for name, starts in self._tensors.graph_offsets.items():
            inputs = (i for i in self._interface.inputs if i.set == name)
            width = sum(prod(i.shape) for i in inputs if i.role == "attribute")
            element_counts += np.diff(starts) * (width + _ACTIVATIONS_PER_ROW)
        is_large = int(element_counts.max(initial=0)) > CHUNKING_THRESHOLD_ELEMENTS
        return is_large and not self.model.is_forecast

    def _create_chunked_predictor(self) -> "ChunkedPredictor | None":
        # Imported lazily: small graphs need neither numba nor the compiler.
        from gnnspec.compiler.passes.sampling.restrictions import CANNOT_SAMPLE
        from gnnspec.inference.chunked import ChunkedPredictor

        predictor, predicted = self._predictor, {target.output for target in self._targets}
        is_raw = not self._serving.encoding or not any(
            model_target.attribute for model_target in self._targets
        )
        outputs = [
            output
            for output in self._interface.outputs
            if output.name in predicted or is_writable(output, self.dataset)
        ]
        required_outputs = [output for output in outputs if is_raw or output.name in predicted]
        reason = "its weights exceed 2 GB"
        can_load = not predictor.metadata["weights"] or self._causal
        for selected_outputs in (
            dict.fromkeys((tuple(outputs), tuple(required_outputs))) if can_load else ()
        ):
            try:
                chunked_predictor = ChunkedPredictor(
                    self.model, self._tensors, selected_outputs, self._causal
                )
            except SpecError as error:
                if self._causal:
                    raise
                reason = error.diagnostics[0].message.removeprefix(f"{CANNOT_SAMPLE}: ")
                continue
            self.notes += (
                f"the output `{output.name}` is not written: it cannot be computed in chunks"
                for output in outputs
                if output not in selected_outputs
            )
            return chunked_predictor
        self.notes.append(f"the graph is large, but this model cannot run in chunks: {reason}")
        return None

    def _build_output_tables(self, targets: tuple[Target, ...]) -> dict[str, pa.Table]:
        if self._chunked:
            return self._chunked.build_tables(targets, self._mask_query_labels)
        outputs = dict(self._all_outputs)
        for name, mask in self._training_rows.items():
            outputs |= self.compute_rows(name, np.arange(len(mask)))
        return data.build_prediction_tables(
            self.dataset, self._encoding, targets, outputs, self._interface
        )

    def _forecast_missing_steps(self) -> None:
        """Replace the latest missing steps of each forecast series with one-step forecasts."""
        series = []
        for target in self._targets:
            attribute = target.attribute
            if target.horizon and attribute and self._tensors.has_attribute(attribute.tensor):
                is_missing = mark_trailing_nans(
                    np.asarray(self.dataset.get_column(attribute.tensor))
                )
                if attribute.kind == "float" and is_missing.any():
                    stored_array = self._tensors.get_stored_array(attribute.tensor)
                    series.append((target, stored_array, is_missing))
        step_count, window = series[0][1].shape[1] if series else 0, self._serving.window
        for step in range(max(window, step_count - window), step_count):
            if any(is_missing[:, step].any() for _, _, is_missing in series):
                outputs = self.compute_outputs(step)
                for target, stored_array, is_missing in series:
                    forecast = outputs[target.output].reshape(
                        len(stored_array), -1, *stored_array.shape[2:]
                    )
                    np.copyto(stored_array[:, step], forecast[:, 0], where=is_missing[:, step])

    def compute_outputs(
        self, step_count: int | None = None, graphs: Indices | None = None
    ) -> dict[str, Array]:
        """Run the ascending `graphs`, by default all. A forecast reads `step_count` steps."""
        graph_count = self.dataset.graphs.count
        graphs = np.arange(graph_count) if graphs is None else graphs
        batch_size = choose_inference_batch_size(self.dataset)
        if len(graphs) == graph_count <= batch_size:
            return self._predictor(self._complete_feed(self._tensors.build_feed(), step_count))
        # Rows are sorted by graph, so batch outputs concatenate in row order.
        batches = (
            self._tensors.build_batch(graphs[i : i + batch_size])
            for i in range(0, len(graphs), batch_size)
        )
        outputs = [
            self._predictor(self._complete_feed(batch.feed, step_count, batch.rows))
            for batch in batches
        ]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    def _complete_feed(
        self,
        feed: dict[str, Array],
        step_count: int | None = None,
        rows: Mapping[str, Indices] | None = None,
    ) -> dict[str, Array]:
        """Add empty query pairs and, for a forecast, keep the last `window` time steps."""
        if self.model.is_forecast:
            window = self._serving.window
            for name in (i.name for i in self._interface.inputs if i.timed):
                if (steps := feed[name].shape[1]) < window:
                    raise data.DataError(
                        f"`{name}` has {steps} steps, but the model reads the last {window}"
                    )
                feed[name] = np.ascontiguousarray(feed[name][:, :step_count][:, -window:])
            if step_count:
                masks = compute_edge_masks(self.dataset, step_count - 1)
                masks = {name: mask[rows[name]] if rows else mask for name, mask in masks.items()}
                feed = filter_feed(feed, self._interface, masks)
        return feed | create_empty_pairs_feed(self._interface)

    def create_scorer(self, target: Target, is_local: bool = False) -> Scorer:
        """If `is_local`, compute node states once and reuse them for all calls, where possible."""
        if scorer := self._future_scorers.get(target.set):
            return scorer.score_pairs
        if chunked_predictor := self._local_predictor if is_local else self._chunked:
            return partial(chunked_predictor.score_pairs, target)
        graph: Mapping[str, Any] = self._predictor.prepare(
            self._complete_feed(self._tensors.build_feed())
        )

        def score_pairs(pairs: Indices) -> Array:
            outputs = self._predictor({**graph, get_pairs_input_name(target.set): pairs})
            return np.asarray(outputs[target.output])

        return score_pairs

    @cached_property
    def _future_scorers(self) -> "dict[str, FutureLinkScorer]":
        if not (model := self.model).schema.future_links:
            return {}
        from gnnspec.data.sampling.graph import Graph
        from gnnspec.inference.future_links import FutureLinkScorer

        context = Graph(self.dataset), self._tensors, model.runner
        targets = (target for target in self._targets if target.set in model.schema.future_links)
        return {x.set: FutureLinkScorer(model.program, x, *context) for x in targets}

    def rank_future_links(
        self, target: Target, top_k: int | None, sources: Indices, ensemble: Sequence["Predictions"]
    ) -> Indices:
        """Return the best declared links of the task rows `sources`, by mean probability."""
        from gnnspec.inference.future_links import rank_future_links

        scorer = create_ensemble_scorer(ensemble or [self], target)
        factorizer = None if ensemble[1:] else self._future_scorers[target.set].factorizer
        top_k = top_k or self._serving.top_k
        return rank_future_links(self.dataset, target.set, sources, top_k, scorer, factorizer)

    @cached_property
    def candidate_scorer(self) -> CandidateScorer:
        """Scores the heads and tails of a model whose only target is links with a relation."""
        graph = KnowledgeGraph(self._tensors, self._interface, self._targets[0].set)
        return create_candidate_scorer(self.model, self._tensors, self._targets[0], graph)

    def _build_link_table(
        self,
        target: Target,
        top_k: int | None,
        pairs_path: Path | None,
        sources: Indices | None,
        ensemble: Sequence["Predictions"],
    ) -> pa.Table:
        if self._is_typed:
            scorers = [member.candidate_scorer for member in ensemble or [self]]
            graph, top_k = self.candidate_scorer.graph, top_k or self._serving.top_k
            queries = (
                read_queries(pairs_path, self.dataset, graph)
                if pairs_path
                else (list_tail_queries(graph, sources), TAIL)
            )
            return build_triple_table(self.dataset, self.candidate_scorer, scorers, queries, top_k)
        is_local = sources is not None
        scorer = self.create_scorer(target, is_local)
        candidates, edges = LinkCandidates(self.dataset, target.set), self.dataset.edges[target.set]
        if sources is None:
            sources = np.arange(self.dataset.nodes[edges.source].count)
        if target.set in self._future_scorers:
            from gnnspec.inference.future_links import build_future_link_table

            if pairs_path:
                raise GnnspecError(f"--pairs cannot name task rows; rank `{target.set}` with --top")
            pairs = self.rank_future_links(target, top_k, sources, ensemble)
            logits = candidates.score_pairs(scorer, pairs)
            return build_future_link_table(self.dataset, target.set, pairs, logits)
        if pairs_path:
            pairs = data.read_pairs(pairs_path, self.dataset, target.set)
            logits = candidates.score_pairs(scorer, pairs)
        else:
            if (count := int(candidates.ranges[1][sources].sum())) > _MAX_RANKED_PAIRS:
                raise GnnspecError(
                    f"ranking would score {count:,} pairs; the limit is {_MAX_RANKED_PAIRS:,}\n"
                    "help: list the candidates in a table, and pass it as --pairs"
                )
            top_k = top_k or self._serving.top_k
            if len(ensemble) > 1:
                pairs = self._rank_ensemble_pairs(target, top_k, sources, is_local, ensemble)
                logits = candidates.score_pairs(scorer, pairs)
            else:
                is_full_pass = not (is_local or self._chunked)
                factorizer = (
                    create_factorizer(self.model, self._tensors, target, count)
                    if is_full_pass
                    else None
                )
                pairs, logits = candidates.find_top_pairs(
                    scorer, sources, edges.index, top_k, factorizer=factorizer
                )
        return data.build_link_table(
            self.dataset, target.set, pairs, logits, ranked=pairs_path is None
        )

    def _rank_ensemble_pairs(
        self,
        target: Target,
        top_k: int,
        sources: Indices,
        is_local: bool,
        ensemble: Sequence["Predictions"],
    ) -> Indices:
        """Return the top pairs by mean probability. The first member computes the ranking."""
        key = target.set, top_k, sources.tobytes()
        if (first_member := ensemble[0])._ensemble_ranking[0] != key:
            candidates = LinkCandidates(self.dataset, target.set)
            scorer = create_ensemble_scorer(ensemble, target, is_local)
            excluded_edges = self.dataset.edges[target.set].index
            pairs, _ = candidates.find_top_pairs(scorer, sources, excluded_edges, top_k)
            first_member._ensemble_ranking = key, pairs
        return first_member._ensemble_ranking[1]


def create_ensemble_scorer(
    members: Sequence[Predictions], target: Target, is_local: bool = False
) -> Scorer:
    """Return the logit of the mean probability. `target` is a target of the first member."""
    index = members[0].model.targets.index(target)
    scorers = [member.create_scorer(member.model.targets[index], is_local) for member in members]
    candidates = LinkCandidates(members[0].dataset, target.set)
    return lambda pairs: average_logits([candidates.score_pairs(x, pairs) for x in scorers])
