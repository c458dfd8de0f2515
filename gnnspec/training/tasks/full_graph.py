"""Batches that run the model on the full graph, without its held-out links."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gnnspec.compiler.passes.bilinear import build_factor_program
from gnnspec.core.schema import Target
from gnnspec.data import Tensors
from gnnspec.data.dataset import Array, Indices
from gnnspec.errors import GnnspecError
from gnnspec.inference.ranking import Factorizer, get_pairs_input_name
from gnnspec.nn.loading import build_replica
from gnnspec.nn.module import Model
from gnnspec.runtime.derived_inputs import find_relation_input, list_known_inputs
from gnnspec.training.splits import TRAIN
from gnnspec.training.tasks.base import Batch, BatchSource, Shard
from gnnspec.training.tasks.links import GraphView
from gnnspec.training.tasks.supervision import Step, Supervision, get_pair_set_name


class FullGraphSource(BatchSource):
    def __init__(self, supervision: Supervision, model: Model) -> None:
        super().__init__(supervision, model)
        if self.settings.batch is not None and not supervision.links:
            raise GnnspecError(
                "`batch` has no effect here: a single graph is trained full-batch\n"
                "help: remove `batch`, or enable sampling with `sampler = neighbors([15, 10])`"
            )
        if self.settings.batch:
            self.calls_per_epoch = max(
                1, -(-supervision.estimate_link_count() // self.settings.batch)
            )
        self.is_sharded = bool(supervision.links)
        self._feeds: WeakKeyDictionary[GraphView, Mapping[str, Any]] = WeakKeyDictionary()
        self._evaluation_batches: dict[int, list[Batch]] = {}
        self._factor_models: dict[Target, Model | None] = {}
        self._known_inputs = list_known_inputs(self.setup.program.interface)
        self._training_labels = supervision.select_labeled_seeds(TRAIN)

    def iter_training_batches(self, rng: np.random.Generator, shard: Shard) -> Iterator[Batch]:
        if not self.supervision.links:
            if self.settings.known_labels:
                yield self._build_batch(self.supervision.training_view, {}, shard)
            else:
                yield from self.iter_evaluation_batches(TRAIN)
            return
        view, links = self.supervision.sample_epoch_links(rng)
        order = rng.permutation if self.calls_per_epoch > 1 else np.arange
        chunks = {n: np.array_split(order(len(x)), self.calls_per_epoch) for n, x in links.items()}
        for index in range(self.calls_per_epoch):
            step = {name: pairs[chunks[name][index]] for name, pairs in links.items()}
            yield self._build_batch(view, self.supervision.add_negatives(step, rng), shard)

    def iter_evaluation_batches(self, split: int) -> Iterable[Batch]:
        if split not in self._evaluation_batches:
            batches = (
                self._build_batch(*x, Shard()) for x in self.supervision.plan_evaluation(split)
            )
            self._evaluation_batches[split] = [
                replace(x, feed=self.model.prepare(x.feed)) if self.supervision.links else x
                for x in batches
            ]
        return self._evaluation_batches[split]

    def score_pairs(self, target: Target, view: GraphView, pairs: Indices) -> Array:
        feed = {
            **self._get_feed(view),
            get_pairs_input_name(target.set): self.convert_to_tensor(pairs),
        }
        return np.asarray(self.model(feed)[target.output].cpu())

    def create_factorizer(self, target: Target, view: GraphView) -> Factorizer | None:
        if (model := self.get_factor_model(target)) is None:
            return None

        def compute_factors(pairs: Indices) -> dict[str, Array]:
            feed = {
                **self._get_feed(view),
                get_pairs_input_name(target.set): self.convert_to_tensor(pairs),
            }
            return {name: np.asarray(x.cpu()) for name, x in model.eval()(feed).items()}

        return compute_factors

    def get_factor_model(self, target: Target) -> Model | None:
        """Return the factorized score of `target`, with shared weights, if it has one."""
        if target not in self._factor_models:
            program = self.setup.program
            is_typed = find_relation_input(program.interface, target.set) is not None
            has_src = is_typed or self.supervision.links[target.set].candidates.undirected
            factor_program = build_factor_program(program, target, has_src)
            model = build_replica(factor_program, self.model) if factor_program else None
            if model:
                model.check_values = self.model.check_values
            self._factor_models[target] = model
        return self._factor_models[target]

    def _get_feed(self, view: GraphView) -> Mapping[str, Any]:
        if view not in self._feeds:
            dataset, tensors = self.setup.dataset, self.setup.tensors
            for name, mask in view.edge_masks.items():
                dataset = dataset.filter_edges(name, mask)
            if view.edge_masks:
                tensors = Tensors(dataset, self.setup.program.interface, self.setup.encoding)
            self._feeds[view] = self.model.prepare(self.build_feed(tensors.build_feed()))
        labels = {
            x.name: self.convert_to_tensor(self.setup.tensors.gather_attribute(x.name))
            for x in self._known_inputs
        }
        return {**self._feeds[view], **labels} if labels else self._feeds[view]

    def _build_batch(self, view: GraphView, step: Step, shard: Shard) -> Batch:
        """Only links are sharded. Sets with labels default to all of their training rows."""
        feed, step = self._get_feed(view), {**self._training_labels, **step}
        for name in self._training_labels:
            rows, reverse_rows = step[name].rows, self.supervision.get_reverse_edge_index(name)
            output_rows = [rows] if reverse_rows is None else [rows, reverse_rows[rows]]
            step[name] = replace(step[name], output_rows=np.stack(output_rows))
        for name in self.supervision.links:
            key = get_pair_set_name(name)
            if shard.world_size > 1:
                step[key] = step[key][shard.slice_batch(np.arange(len(step[key])))]
            pairs = self.supervision.build_query({key: step[key]})[key].ids
            feed = {
                **feed,
                get_pairs_input_name(name): self.convert_to_tensor(np.ascontiguousarray(pairs)),
            }
        return Batch(feed, self.build_labels(step))
