"""Batches of receptive fields, sampled or complete. Validation and testing are always exact."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set
from gnnspec.compiler.passes.sampling.sampled import build_sampled_program
from gnnspec.compiler.passes.sampling.stages import split_into_stages
from gnnspec.core.diagnostics import Span
from gnnspec.core.schema import TASK, Target
from gnnspec.core.settings import Subgraphs, Walks
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.sampling.adjacency import Adjacency
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.sample import FullGraph, Sample, build_bounded_sample, get_domain_name
from gnnspec.data.sampling.samplers import create_hop_sampler, take_all_edges
from gnnspec.data.sampling.seeds import Seeds, create_seeds
from gnnspec.data.sampling.subgraphs import SubgraphPool
from gnnspec.data.snapshots import get_graph_indices
from gnnspec.inference.future_links import FutureLinkScorer
from gnnspec.inference.layerwise import LayerwiseInference
from gnnspec.inference.ranking import Factorizer
from gnnspec.inference.temporal import compute_max_edges
from gnnspec.nn.module import Model
from gnnspec.training.negatives import NodeDistribution
from gnnspec.training.prefetch import prefetch_results
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.tasks.base import DEFAULT_BATCH_SIZE, Batch, BatchSource, Shard
from gnnspec.training.tasks.links import GraphView
from gnnspec.training.tasks.supervision import Step, Supervision, get_pair_set_name
from gnnspec.training.torch_runner import TorchRunner

SAMPLE, EXACT, QUERY = "sample", "exact", "query"
"""Feed keys. A feed holds either a sample, or a `LayerwiseInference` and its query."""
MAX_STEP_ELEMENTS = 1 << 24
"""Without a sampler, a step's tensors have at most this size or that of a full-graph step."""

StepPlan = tuple[Callable[[], Step], int | None]
"""A function that selects the seeds of a step, and the index of its subgraph if it has one."""


class SampleSource(BatchSource):
    """Without a sampler, a batch is the complete receptive field of its seeds at their times."""

    def __init__(self, supervision: Supervision, model: Model) -> None:
        super().__init__(supervision, model)
        program, sampler = self.setup.program, self.settings.sampler
        assert not isinstance(sampler, Walks)
        self._sampler = sampler
        self._runner = TorchRunner(model, self.setup.tensors)
        timed_sets = self.setup.dataset.timed_sets if supervision.has_seed_cutoffs else ()
        self._sampled_program = build_sampled_program(
            program, sampler, self._runner.dense_attributes, timed_sets
        )
        self.blocks = self._runner.specialize_blocks(self._sampled_program.blocks)
        outputs = {target.output: program.outputs[target.output] for target in self.targets}
        self._stages = split_into_stages(replace(program, outputs=outputs))
        self._fixed_stages = split_into_stages(self._sampled_program.full_graph_program)
        self._step_count = 0
        self._inferences: dict[GraphView, LayerwiseInference] = {}
        self._sampling_graphs: WeakKeyDictionary[GraphView, FullGraph] = WeakKeyDictionary()
        self._evaluation_batches: dict[int, list[Batch]] = {}
        self._cached_weight_versions: dict[LayerwiseInference, object] = {}
        self._constant_batch: Batch | None = None
        self._training_labels = supervision.select_labeled_seeds(TRAIN)
        (inference := self._get_inference(supervision.training_view)).check_requirements()
        context = inference.full_graph.graph, self.setup.tensors, self._runner
        self._future_scorers = {
            target: FutureLinkScorer(program, target, *context, self._invalidate_stale_cache)
            for target in self.targets
            if target.set in supervision.link_histories
        }
        self.calls_per_epoch = self._count_steps()

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterable[Batch]:
        view, links = self.supervision.sample_epoch_links(rng)
        full_graph, seeds_by_set = self.get_sampling_graph(view), self._training_labels | links
        is_constant = not (self._sampler or links or self.settings.known_labels)
        if is_constant and self.calls_per_epoch == shard.world_size == 1:
            self._constant_batch = self._constant_batch or self._build_sampled_batch(
                full_graph, shard, lambda: seeds_by_set, None, 0
            )
            return [self._constant_batch]
        plans = (
            self._plan_subgraph_steps(seeds_by_set, rng)
            if self.subgraph_pool
            else self._plan_batch_steps(seeds_by_set, rng)
        )
        # The trainer uses `rng` between steps, so each prefetch job receives a seed instead.
        seeds = rng.integers(2**63, size=len(plans)).tolist()
        jobs = (
            partial(self._build_sampled_batch, full_graph, shard, *plan, seed)
            for plan, seed in zip(plans, seeds, strict=True)
        )
        # Complete receptive fields use too much memory to prefetch several batches.
        return prefetch_results(jobs, self.device) if self._sampler else (job() for job in jobs)

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        if split not in self._evaluation_batches:
            self._evaluation_batches[split] = [
                Batch(
                    {EXACT: self._get_inference(view), QUERY: self.supervision.build_query(step)},
                    self.build_labels(step),
                )
                for view, step in self.supervision.plan_evaluation(split)
            ]
        return self._evaluation_batches[split]

    def compute_outputs(self, batch: Batch) -> Mapping[str, Tensor]:
        if SAMPLE in batch.feed:
            self._step_count += 1
            return self._runner(batch.feed[SAMPLE])
        outputs = self._invalidate_stale_cache(batch.feed[EXACT]).compute_outputs(batch.feed[QUERY])
        return {name: self.convert_to_tensor(x) for name, x in outputs.items()}

    def score_pairs(self, target: Target, view: GraphView, pairs: Indices) -> Array:
        if scorer := self._future_scorers.get(target):
            return scorer.score_pairs(pairs)
        inference = self._invalidate_stale_cache(self._get_inference(view))
        return inference.compute_outputs({get_pair_set_name(target.set): Seeds(pairs)})[
            target.output
        ]

    def create_factorizer(self, target: Target, view: GraphView) -> Factorizer | None:
        return scorer.factorizer if (scorer := self._future_scorers.get(target)) else None

    def find_non_finite(self, batch: Batch) -> Span | None:
        if SAMPLE not in batch.feed:
            return None
        return self._runner.find_non_finite(batch.feed[SAMPLE].sample)

    def run_probe(
        self, program: Program, target: Target, row_limit: int
    ) -> Iterator[tuple[Batch, Mapping[str, Tensor]]]:
        rng, stages = np.random.default_rng(0), split_into_stages(program)
        for split in (TEST, VAL, TRAIN):
            view, step = self.supervision.plan_evaluation(split)[-1]
            step = {name: x[rng.permutation(len(x))[:row_limit]] for name, x in step.items()}
            query = self.supervision.build_query(step)
            [name] = map(get_domain_name, program.outputs.values())
            if target.attribute is None and (nodes := self.setup.dataset.nodes.get(name)):
                rows = rng.permutation(nodes.count)[:row_limit]
                is_timed = bool(self._future_scorers)
                query = {name: create_seeds(self.setup.dataset, name, rows, is_timed)}
            elif target.attribute is None:
                query = {name: Seeds(np.zeros((2, 2), np.int64))}
            graph = self._get_inference(view).full_graph.graph
            inference = LayerwiseInference(stages, graph, self.setup.tensors, self._runner)
            outputs = {
                n: self.convert_to_tensor(x) for n, x in inference.compute_outputs(query).items()
            }
            yield Batch({}, self.build_labels(step)), outputs

    def get_sampling_graph(self, view: GraphView) -> FullGraph:
        """Return the graph of `view`, with the aggregations that are always computed exactly."""
        if view not in self._sampling_graphs:
            inference = self._inferences.get(view)
            graph = (
                inference.full_graph.graph
                if inference
                else Graph(self.setup.dataset, view.edge_masks)
            )
            fixed_inference = LayerwiseInference(
                self._fixed_stages, graph, self.setup.tensors, self._runner
            )
            aggregations = self._sampled_program.fixed_aggregations
            self._sampling_graphs[view] = fixed_inference.bind_precomputed_outputs(aggregations)
        return self._sampling_graphs[view]

    @cached_property
    def subgraph_pool(self) -> SubgraphPool | None:
        if not isinstance(self._sampler, Subgraphs):
            return None
        dataset, view = self.setup.dataset, self.supervision.training_view
        graph = self._get_inference(view).full_graph.graph
        if dataset.is_causal:
            # Walks over later edges would leak future data into the pool.
            end = dataset.compute_training_cutoff(self.setup.partition.training_masks)
            masks = {
                name: view.edge_masks.get(name, True)
                & (dataset.compute_visibility_times(name) <= end)
                for name in dataset.edges
            }
            graph = Graph(dataset, masks)
        hops = self._sampled_program.blocks.hops
        relations = dict.fromkeys(hop.edges for hop in hops if not hop.is_query)
        domain = self._stages.program.outputs[self.targets[0].output].domain
        assert domain is not None
        node_count = dataset.nodes[format_set((*domain.type.endpoints, domain)[0])].count
        return SubgraphPool(
            self._sampler, [*map(graph.get_adjacency, relations)], node_count, self.setup.seed
        )

    def _get_inference(self, view: GraphView) -> LayerwiseInference:
        if view not in self._inferences:
            graph = Graph(self.setup.dataset, view.edge_masks)
            self._inferences[view] = LayerwiseInference(
                self._stages, graph, self.setup.tensors, self._runner
            )
        return self._inferences[view]

    def _invalidate_stale_cache(self, inference: LayerwiseInference) -> LayerwiseInference:
        """Discard the values that `inference` computed with other weights."""
        weight_versions = self._step_count, [x._version for x in self.model.state_dict().values()]
        if self._cached_weight_versions.get(inference) != weight_versions:
            inference.invalidate_cache()
            inference.check_requirements(include_static=False)
            self._cached_weight_versions[inference] = weight_versions
        return inference

    @property
    def _batches_by_graph(self) -> bool:
        return not (self._sampler or self.supervision.links) and self.setup.dataset.graphs.count > 1

    @cached_property
    def _training_graphs(self) -> dict[str, Indices]:
        """For each set, the rank of each training seed's graph among the graphs with seeds."""
        labels = self._training_labels
        graphs = {n: get_graph_indices(self.setup.dataset, n, x.rows) for n, x in labels.items()}
        distinct = np.unique(np.concatenate(list(graphs.values())))
        return {name: distinct.searchsorted(x) for name, x in graphs.items()}

    def _count_training_graphs(self) -> int:
        return max(int(x.max(initial=0)) for x in self._training_graphs.values()) + 1

    def _count_steps(self) -> int:
        if self.subgraph_pool:
            return self.subgraph_pool.subgraphs_per_epoch
        if self._batches_by_graph:
            return -(-self._count_training_graphs() // (self.settings.batch or DEFAULT_BATCH_SIZE))
        labels = self._training_labels.values()
        seed_count = max([self.supervision.estimate_link_count(), *map(len, labels), 1])
        if batch_size := (self._sampler or self.settings).batch:
            return -(-seed_count // batch_size)
        return self._count_exact_steps(seed_count)

    def _count_exact_steps(self, seed_count: int) -> int:
        """Double the step count until the receptive field of each step fits in memory."""
        dataset, rng = self.setup.dataset, np.random.default_rng(self.setup.seed)
        view, links = self.supervision.sample_epoch_links(rng)
        full_graph, seeds_by_set = self.get_sampling_graph(view), self._training_labels | links
        max_edges = max(
            compute_max_edges(self.setup.program, MAX_STEP_ELEMENTS),
            2 * sum(rows.count for rows in dataset.sets.values()),
        )

        def is_within_limit(step: Step) -> bool:
            query = self.supervision.build_query(self.supervision.add_negatives(step, rng))
            return build_bounded_sample(self.blocks, full_graph, query, max_edges) is not None

        step_count = 1
        while step_count < seed_count:
            # The latest seeds have the largest receptive fields.
            chunks = _split_seeds_by_time(seeds_by_set, step_count)
            steps = (_select_seeds(seeds_by_set, chunks, i) for i in reversed(range(step_count)))
            if all(map(is_within_limit, steps)):
                break
            step_count *= 2
        return step_count

    def _plan_batch_steps(self, seeds_by_set: Step, rng: np.random.Generator) -> list[StepPlan]:
        step_count, chunks = self.calls_per_epoch, {}
        if self._sampler:
            step_count = max(1, -(-max(map(len, seeds_by_set.values())) // self._sampler.batch))
        order = np.arange(step_count)
        if self._batches_by_graph:
            graph_steps = rng.permutation(self._count_training_graphs()) % step_count
            for name, graphs in self._training_graphs.items():
                sizes = np.bincount(graph_steps[graphs], minlength=step_count)
                chunks[name] = np.split(graph_steps[graphs].argsort(kind="stable"), sizes.cumsum())
        elif self._sampler or self.settings.batch:
            for name, seeds in seeds_by_set.items():
                rows = rng.permutation(len(seeds))
                if self._future_scorers and seeds.seeds.ids.ndim > 1:
                    # The links of one task row share a step, and thus one receptive field.
                    source_ranks = rng.permutation(self.setup.dataset.nodes[TASK].count)
                    rows = source_ranks[seeds.seeds.ids[0]].argsort(kind="stable")
                chunks[name] = np.array_split(rows, step_count)
        else:
            chunks, order = (
                _split_seeds_by_time(seeds_by_set, step_count),
                rng.permutation(step_count),
            )
        return [(partial(_select_seeds, seeds_by_set, chunks, i), None) for i in order.tolist()]

    def _plan_subgraph_steps(self, seeds_by_set: Step, rng: np.random.Generator) -> list[StepPlan]:
        """Plan one step per subgraph, weighting its seeds by inverse inclusion probability."""
        pool = self.subgraph_pool
        assert pool is not None
        endpoints = {n: np.broadcast_to(x.seeds.ids, (2, len(x))) for n, x in seeds_by_set.items()}
        by_node = {
            name: Adjacency.from_edge_index(index, pool.node_count, pool.node_count)
            for name, index in endpoints.items()
        }

        def build_step(subgraph: int) -> Step:
            members, is_member, step = (
                pool.get_members(subgraph),
                pool.build_node_mask(subgraph),
                {},
            )
            for name, adjacency in by_node.items():
                edges = adjacency.get_incoming_edges(members)
                selected = adjacency.get_edge_rows(edges)[is_member[edges.sources]]
                counts = pool.count_pair_occurrences(*endpoints[name][::-1, selected])
                weights = pool.size / counts * len(selected) / max(len(seeds_by_set[name]), 1)
                step[name] = replace(
                    seeds_by_set[name][selected], weights=weights.astype(np.float32)
                )
            return step

        selected = rng.permutation(pool.size)[: pool.subgraphs_per_epoch].tolist()
        return [(partial(build_step, subgraph), subgraph) for subgraph in selected]

    def _build_sampled_batch(
        self,
        full_graph: FullGraph,
        shard: Shard,
        build_step: Callable[[], Step],
        subgraph: int | None,
        seed: int,
    ) -> Batch:
        step, distribution = build_step(), None
        if isinstance(self._sampler, Subgraphs):
            pool = self.subgraph_pool
            assert pool is not None and subgraph is not None
            sampler = pool.create_sampler(subgraph)
            # Negatives have inverse inclusion frequency, so that their marginal is uniform.
            members = np.sort(pool.get_members(subgraph))
            distribution = NodeDistribution(members, 1 / pool.count_occurrences(members))
        else:
            sampler = create_hop_sampler(self._sampler) if self._sampler else take_all_edges
        if self.supervision.links:
            step = self.supervision.add_negatives(step, np.random.default_rng(seed), distribution)
        if shard.world_size > 1:
            step = {name: x[shard.slice_batch(np.arange(len(x)))] for name, x in step.items()}
        sample = Sample(self.blocks, full_graph, self.supervision.build_query(step), sampler, seed)
        return Batch({SAMPLE: self._runner.prepare_sample(sample)}, self.build_labels(step))


def _split_seeds_by_time(seeds_by_set: Step, step_count: int) -> dict[str, list[Indices]]:
    """Split each set's seeds in time order, so that seeds with equal times share a step."""
    orders = {
        name: np.arange(len(x)) if x.seeds.before is None else x.seeds.before.argsort(kind="stable")
        for name, x in seeds_by_set.items()
    }
    return {name: np.array_split(order, step_count) for name, order in orders.items()}


def _select_seeds(seeds_by_set: Step, chunks: Mapping[str, list[Indices]], index: int) -> Step:
    return {name: seeds[chunks[name][index]] for name, seeds in seeds_by_set.items()}
