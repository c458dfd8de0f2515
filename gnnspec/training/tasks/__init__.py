"""A task composes a spec's targets (labels and links) with a source of batches."""

from gnnspec.compiler.passes.sampling.restrictions import check_no_loss_terms
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.settings import Sampler, Walks
from gnnspec.nn.module import Model
from gnnspec.runtime.derived_inputs import find_relation_input
from gnnspec.training.setup import TrainingSetup
from gnnspec.training.tasks.base import Batch, BatchLabels, BatchSource
from gnnspec.training.tasks.forecast import WindowSource
from gnnspec.training.tasks.full_graph import FullGraphSource
from gnnspec.training.tasks.graphs import GraphBatchSource
from gnnspec.training.tasks.supervision import Supervision
from gnnspec.training.tasks.task import Task
from gnnspec.training.tasks.triples import create_triple_task

__all__ = ["Batch", "BatchLabels", "Task", "create_task"]


def create_task(setup: TrainingSetup, model: Model) -> Task:
    supervision = Supervision(setup)
    if isinstance(setup.program.settings.sampler, Walks):
        # Deferred import: only sampling requires numba.
        from gnnspec.training.tasks.walks import create_walk_task

        return create_walk_task(supervision, model)
    if any(find_relation_input(setup.program.interface, name) for name in supervision.links):
        return create_triple_task(supervision, model)
    return Task(_create_source(supervision, model))


def _create_source(supervision: Supervision, model: Model) -> BatchSource:
    setup = supervision.setup
    has_sampler = isinstance(setup.program.settings.sampler, Sampler)
    if has_sampler or supervision.has_seed_cutoffs:
        from gnnspec.training.tasks.sampled import SampleSource

        try:
            check_no_loss_terms(setup.program)
            return SampleSource(supervision, model)
        except SpecError as error:
            if has_sampler or supervision.links:
                raise
            return GraphBatchSource(supervision, model, snapshot_cause=error)
    if setup.partition.steps is not None:
        return WindowSource(supervision, model)
    if supervision.links or setup.dataset.graphs.count == 1:
        return FullGraphSource(supervision, model)
    return GraphBatchSource(supervision, model)
