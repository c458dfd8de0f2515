"""Link prediction whose positives are node pairs that co-occur in a window of a random walk."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice

import numpy as np
import torch

from gnnspec.core.diagnostics import make_spec_error
from gnnspec.core.settings import Sgd, Walks
from gnnspec.data import DataError
from gnnspec.data.dataset import Array
from gnnspec.data.walks.pairs import extract_context_pairs
from gnnspec.data.walks.skipgram import SkipGram
from gnnspec.data.walks.tables import allows_per_pair_sgd, match_skip_gram_tables
from gnnspec.data.walks.walker import Walker
from gnnspec.errors import GnnspecError
from gnnspec.nn.module import Model
from gnnspec.training.negatives import NodeDistribution, sample_negatives
from gnnspec.training.splits import TRAIN
from gnnspec.training.tasks.base import Batch, Shard, split_into_batches
from gnnspec.training.tasks.full_graph import FullGraphSource
from gnnspec.training.tasks.supervision import SeedBatch, Step, Supervision, get_pair_set_name
from gnnspec.training.tasks.task import Task

_NOISE_POWER = 0.75
_SKIP_GRAM_LR = 0.025
_PAIRS_PER_STEP = 1 << 16
_NODES_PER_THREAD = 1 << 15
"""Walk nodes that each kernel thread processes between synchronization points."""


def create_walk_task(supervision: Supervision, model: Model) -> Task:
    setup, source = supervision.setup, WalkSource(supervision, model)
    tables = match_skip_gram_tables(setup.program)
    [edges] = (setup.dataset.edges[name] for name in setup.partition.links)
    # With a single graph, a node's index is also its row in an ID embedding table.
    is_indexed_by_id = edges.source in setup.encoding.ids and setup.dataset.graphs.count == 1
    if tables and is_indexed_by_id and allows_per_pair_sgd(setup.program):
        return SkipGramTask(source, tables)
    task = Task(source)
    if isinstance(task.settings.optimizer, Sgd):
        task.notes += (
            "the skip-gram kernel cannot train this spec, so `sgd` updates once per batch "
            "instead of once per pair; `adam` will converge much faster",
        )
    return task


class WalkSource(FullGraphSource):
    """Batches of pairs from random walks, for any model. Walks never traverse held-out links."""

    def __init__(self, supervision: Supervision, model: Model) -> None:
        super().__init__(supervision, model)
        setup = self.setup
        if supervision.has_seed_cutoffs:
            raise GnnspecError(
                "`walks` trains on one graph, so it cannot restrict each label to its past\n"
                "help: predict the labels in a separate spec, or set `causal = false`"
            )
        assert isinstance(self.settings.sampler, Walks)
        self.options = options = self.settings.sampler
        [(self._edge_set, links)] = supervision.links.items()
        edge_mask, weights = (
            supervision.training_view.edge_masks[self._edge_set],
            self._load_edge_weights(),
        )
        self._walker = Walker(
            links.edges.index[:, edge_mask],
            setup.dataset.nodes[links.edges.source].count,
            None if weights is None else weights[edge_mask],
            options.p,
            options.q,
        )
        self.start_nodes = np.flatnonzero(np.diff(self._walker.offsets))
        if not len(self.start_nodes):
            raise DataError(f"every training edge of `{self._edge_set}` has walk weight 0")
        noise = self._walker.weighted_in_degrees**_NOISE_POWER
        self.noise_distribution = noise / noise.sum()
        self._noise = NodeDistribution(np.arange(len(noise)), self.noise_distribution)
        pairs_per_walk = (options.length + 1) * (options.window + 1) * (self.settings.negatives + 1)
        self._batch_size = options.batch or max(1, _PAIRS_PER_STEP // pairs_per_walk)
        self.calls_per_epoch = options.per_node * math.ceil(
            len(self.start_nodes) / self._batch_size
        )

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterator[Batch]:
        for walks, window_sizes in self.generate_walks(self._batch_size, rng):
            step = self._sample_pairs(walks, window_sizes, rng)
            yield self._build_batch(self.supervision.training_view, step, shard)

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        """The training split is evaluated on one batch, which provides data for the report."""
        if split != TRAIN:
            return super().iter_evaluation_batches(split)
        return islice(
            self.iter_training_batches(np.random.default_rng(self.setup.seed), Shard()), 1
        )

    def generate_walks(
        self, batch_size: int, rng: np.random.Generator, executor: Executor | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield one epoch's batches of walks, with a random window size for each walk node."""
        options = self.options
        for _ in range(options.per_node):
            for starts in split_into_batches(rng.permutation(self.start_nodes), batch_size):
                walks = self._walker.generate_walks(
                    starts, options.length, int(rng.integers(2**63)), executor
                )
                yield walks, rng.integers(1, options.window + 1, walks.shape, np.int16)

    def _sample_pairs(self, walks: Array, window_sizes: Array, rng: np.random.Generator) -> Step:
        """Return the positive pairs, and negatives sampled from the graph of each positive."""
        positives = extract_context_pairs(walks, window_sizes)
        sources = positives[0].repeat(self.settings.negatives)
        candidates = self.supervision.links[self._edge_set].candidates
        negatives, _ = sample_negatives(candidates, sources, rng, self._noise)
        return {get_pair_set_name(self._edge_set): SeedBatch.from_pairs(positives, negatives)}

    def _load_edge_weights(self) -> Array | None:
        if (name := self.options.get_weight_name(self._edge_set)) is None:
            return None
        dataset = self.setup.dataset
        weights = np.asarray(dataset.get_column(name), np.float64)[:, 0]
        if not (is_valid := weights >= 0).all():
            edges, row = dataset.edges[self._edge_set], int(is_valid.argmin())
            source, target = dataset.nodes[edges.source].ids.take(edges.index[:, row])
            description = "is missing" if np.isnan(weights[row]) else f"is {weights[row]:g}"
            raise DataError(
                f"`{name}` {description} on the edge from `{source}` to `{target}`\n"
                "help: random walks require a non-negative weight on every edge"
            )
        return weights


class SkipGramTask(Task):
    """Trains a dot product of embedding tables with the skip-gram kernel, without autograd."""

    def __init__(self, source: WalkSource, tables: tuple[str, str]) -> None:
        super().__init__(source)
        self._walks, setup, model = source, source.setup, source.model
        self.calls_per_epoch, self.is_sharded = 1, False
        self._tables = {name: model.get_parameter(name).detach() for name in tables}
        self._table_names, self._thread_count = tables, torch.get_num_threads()
        self._kernel = SkipGram(
            self._walks.noise_distribution,
            self.settings.negatives,
            self._thread_count,
            len(self._tables) == 1,
            setup.seed,
        )

    def train_epoch(self, rng: np.random.Generator, epoch: int, lr_scale: float) -> float:
        """Without `lr_schedule`, the learning rate decays linearly to 0, as in word2vec."""
        settings, options = self.settings, self._walks.options
        lr = settings.optimizer.lr if isinstance(settings.optimizer, Sgd) else _SKIP_GRAM_LR
        cpu_tables = {name: table.cpu() for name, table in self._tables.items()}
        centres, contexts = (cpu_tables[name].numpy() for name in self._table_names)
        batch_size = self._thread_count * _NODES_PER_THREAD // options.length
        walks_per_epoch = options.per_node * len(self._walks.start_nodes)
        remaining_walks, loss, pair_count = (settings.epochs - epoch + 1) * walks_per_epoch, 0.0, 0
        with (
            ThreadPoolExecutor(self._thread_count)
            if self._thread_count > 1
            else nullcontext() as executor
        ):
            for walks, window_sizes in self._walks.generate_walks(batch_size, rng, executor):
                scale = (
                    lr_scale
                    if settings.lr_schedule
                    else remaining_walks / (settings.epochs * walks_per_epoch)
                )
                batch_totals = self._kernel.train_walks(
                    centres, contexts, walks, window_sizes, lr * scale, rng, executor
                )
                remaining_walks, loss, pair_count = (
                    remaining_walks - len(walks),
                    loss + batch_totals[0],
                    pair_count + batch_totals[1],
                )
        if not np.isfinite([loss, centres.sum(), contexts.sum()]).all():
            message = f"training stopped: in epoch {epoch}, the embeddings became NaN or infinite"
            raise make_spec_error(
                "not-finite", message, self.setup.program.span, help="try a lower `lr`"
            )
        for name, table in self._tables.items():
            table.copy_(cpu_tables[name])
        return loss / (pair_count * (1 + settings.negatives))
