"""Batches of knowledge graph queries. The loss is a softmax over each query's candidates."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gnnspec.data.dataset import Array, Indices
from gnnspec.errors import GnnspecError
from gnnspec.inference.ranking import LOGITS_PER_CHUNK
from gnnspec.inference.triples import (
    FACTOR_PREFIXES,
    HEAD,
    RELATION,
    TAIL,
    CandidateScorer,
    KnowledgeGraph,
    LogitChunks,
    rank_triples,
    replace_side,
    split_columns,
)
from gnnspec.nn.module import Model
from gnnspec.training.splits import TRAIN
from gnnspec.training.tasks.base import Batch, BatchLabels, Shard, split_into_batches
from gnnspec.training.tasks.full_graph import FullGraphSource
from gnnspec.training.tasks.links import GraphView
from gnnspec.training.tasks.supervision import Supervision
from gnnspec.training.tasks.task import Task

_DEFAULT_QUERY_COUNT = 1024
_DEFAULT_NEGATIVE_COUNT = 32
"""Negatives per query for a score that cannot be factorized."""


@dataclass(frozen=True, kw_only=True)
class _TrainingBatch(Batch):
    answers: tuple[Tensor, Tensor]
    """For the head queries, then the tail queries, the true node followed by any negatives."""


@dataclass(frozen=True, kw_only=True)
class _EvaluationBatch(Batch):
    triples: Indices


def create_triple_task(supervision: Supervision, model: Model) -> Task:
    task = Task(source := TripleSource(supervision, model))
    task.final_metrics = ()
    if not source.factor_model:
        task.notes += (
            f"`{source.target.output}` is not linear in each endpoint, so the loss uses "
            f"{source.negative_count} sampled `negatives` per query instead of all candidates",
        )
    return task


class TripleSource(FullGraphSource):
    """A batch source whose output is each query's loss and, in evaluation, the answer's rank."""

    def __init__(self, supervision: Supervision, model: Model) -> None:
        super().__init__(supervision, model)
        program, settings = self.setup.program, self.settings
        [self.target] = self.targets
        self._graph = KnowledgeGraph(self.setup.tensors, program.interface, self.target.set)
        self._split_ids = supervision.links[self.target.set].split_ids
        self.factor_model = self.get_factor_model(self.target)
        self.negative_count = None if self.factor_model else _DEFAULT_NEGATIVE_COUNT
        if "negatives" in settings.model_fields_set:
            self.negative_count = settings.negatives
        held_out_sets = supervision.training_view.edge_masks
        reads_links = any(x.set in held_out_sets for x in program.interface.inputs)
        if reads_links and supervision.has_seed_cutoffs:
            raise GnnspecError(
                f"with `hide = 0`, each timed link of `{self.target.set}` requires its own graph, "
                "but links with a relation are scored on one graph per epoch\nhelp: remove `hide`"
            )
        self._hides_links = reads_links and settings.hide > 0
        self._batch_size = settings.batch or _DEFAULT_QUERY_COUNT
        query_count = (
            2 * (self._split_ids == TRAIN).sum() * (settings.hide if self._hides_links else 1)
        )
        self.calls_per_epoch = int(-(-query_count // self._batch_size))

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterator[Batch]:
        view, is_scored = self.supervision.training_view, self._split_ids == TRAIN
        if self._hides_links:
            view = self.supervision.sample_epoch_links(rng)[0]
            is_scored &= ~view.edge_masks[self.target.set]
        triples = self._graph.triples[:, is_scored]
        batches = split_into_batches(rng.permutation(2 * triples.shape[1]), self._batch_size)
        for queries in shard.slice_batches(batches):
            sides, rows = np.divmod(queries, triples.shape[1])
            groups, answers = [], []
            for side in (HEAD, TAIL):
                group = triples[:, rows[sides == side]]
                nodes = group[side, :, None]
                if not self.factor_model:
                    shape = len(nodes), self.negative_count or 0
                    nodes = np.hstack(
                        [nodes, rng.integers(self._graph.node_counts[side], size=shape)]
                    )
                groups.append(replace_side(group, side, nodes))
                answers.append(self.convert_to_tensor(nodes))
            sides = np.repeat([HEAD, TAIL], [group.shape[1] for group in groups])
            yield _TrainingBatch(
                self._build_query_feed(view, np.hstack(groups), sides),
                self._build_query_labels(len(queries)),
                answers=(answers[HEAD], answers[TAIL]),
            )

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        if split not in self._evaluation_batches:
            triples = self._graph.select_new_triples(
                self._split_ids == split, self._split_ids < split
            )
            periods = [] if split == TRAIN else self.supervision.views.list_periods(split)
            self._evaluation_batches[split] = [
                self._build_evaluation_batch(
                    view, triples[:, masks[self.target.set][triples[HEAD]]]
                )
                for view, masks in periods
            ]
        return self._evaluation_batches[split]

    def compute_outputs(self, batch: Batch) -> Mapping[str, Tensor]:
        model = (self.factor_model or self.model).train(self.model.training)
        if isinstance(batch, _EvaluationBatch):

            def run_model(queries: dict[str, Array]) -> dict[str, Array]:
                outputs = model(
                    {**batch.feed, **{n: self.convert_to_tensor(x) for n, x in queries.items()}}
                )
                return {name: x.cpu().numpy() for name, x in outputs.items()}

            scorer = CandidateScorer(self._graph, self.target, run_model, model is not self.model)
            results = rank_triples(self._graph, batch.triples, scorer)
            return {self.target.output: self.convert_to_tensor(results)}
        assert isinstance(batch, _TrainingBatch)
        outputs, losses = model(batch.feed), []
        for side, answers in enumerate(batch.answers):
            first_row = batch.answers[HEAD].numel() if side == TAIL else 0
            losses.append(self._compute_losses(outputs, side, first_row, answers))
        return {**outputs, self.target.output: torch.cat(losses)[:, None]}

    def _compute_losses(
        self, outputs: Mapping[str, Tensor], side: int, first_row: int, answers: Tensor
    ) -> Tensor:
        rows, true_nodes = slice(first_row, first_row + answers.numel()), answers[:, 0]
        if not self.factor_model:
            logits = outputs[self.target.output][rows].view(answers.shape)
            true_logits, negative_logits, negatives = logits[:, :1], logits[:, 1:], answers[:, 1:]
        else:
            queries = outputs[f"{FACTOR_PREFIXES[side]}.query"][rows]
            candidates = outputs[f"{FACTOR_PREFIXES[side]}.candidates"]
            if self.negative_count is None:
                return functional.cross_entropy(
                    queries @ candidates.T, true_nodes, reduction="none"
                )
            # All queries share the negatives, so the logits are one matrix product.
            negatives = torch.randperm(len(candidates), device=self.device)[: self.negative_count]
            true_vectors, negative_vectors = candidates.index_select(
                0, torch.cat([true_nodes, negatives])
            ).split([len(true_nodes), len(negatives)])
            true_logits = (queries * true_vectors).sum(1, keepdim=True)
            negative_logits = queries @ negative_vectors.T
        negative_logits = negative_logits.masked_fill(negatives == true_nodes[:, None], -torch.inf)
        return -torch.cat([true_logits, negative_logits], 1).float().log_softmax(1)[:, 0]

    def _build_query_feed(
        self, view: GraphView, triples: Indices, sides: Indices | int
    ) -> dict[str, Tensor]:
        queries = self._graph.build_feed(triples, sides)
        return {
            **self._get_feed(view),
            **{n: self.convert_to_tensor(x) for n, x in queries.items()},
        }

    def _build_query_labels(self, count: int, baseline: Array | None = None) -> tuple[BatchLabels]:
        labels, rows = (
            self.convert_to_tensor(np.ones(count, np.int64)),
            self.convert_to_tensor(np.arange(count)),
        )
        return (
            BatchLabels(
                labels, rows, None, None if baseline is None else self.convert_to_tensor(baseline)
            ),
        )

    def _build_evaluation_batch(self, view: GraphView, triples: Indices) -> Batch:
        triples = triples[:, triples[RELATION].argsort(kind="stable")]
        baseline = rank_triples(self._graph, triples, self._compute_frequency_scores)
        return _EvaluationBatch(
            self._build_query_feed(view, triples[:, :0], TAIL),
            self._build_query_labels(len(baseline), baseline),
            triples=triples,
        )

    def _compute_frequency_scores(self, triples: Indices, side: int) -> LogitChunks:
        """Score each node by how often it is on `side` of the relation in the training split."""
        training_triples = self._graph.triples[:, self._split_ids == TRAIN]
        node_count = self._graph.node_counts[side]
        for chunk in split_columns(triples, LOGITS_PER_CHUNK // node_count):
            relations, indices = np.unique(chunk[RELATION], return_inverse=True)
            counts = [
                np.bincount(
                    training_triples[side, training_triples[RELATION] == x], minlength=node_count
                )
                for x in relations
            ]
            yield chunk, np.log(np.stack(counts) + 0.5, dtype=np.float32)[indices]
