"""Computes the report's data for each target: predictions, labels and projected embeddings."""

from dataclasses import replace

import numpy as np
import torch

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.core.schema import Target
from gnnspec.data import SPLITS
from gnnspec.data.dataset import Array
from gnnspec.training.history_baseline import has_history_baseline
from gnnspec.training.report.page import TargetView
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.trainer import Trainer

_MAX_PLOTTED_ROWS = 1500


@torch.no_grad()
def build_target_views(trainer: Trainer) -> list[TargetView]:
    evaluator, views = trainer.evaluator, []
    for split in (TEST, VAL, TRAIN):
        if results := evaluator.predict_split(split):
            break
    for target_index, result in enumerate(results):
        target, objective = trainer.task.targets[target_index], evaluator.objectives[target_index]
        labels = result.labels.cpu().numpy().ravel()
        decoded = objective.decode_predictions(result.predicted.cpu().numpy()).ravel()
        vectors, point_labels = _sample_embeddings(trainer, target_index)
        label_mask = ~np.isnan(labels)
        has_history = has_history_baseline(trainer.setup.program.schema, target)
        view = TargetView(
            name=target.attribute.tensor if target.attribute else target.set,
            baseline="the entity's recent labels" if has_history else objective.baseline_name,
            split_name=SPLITS[split],
            classes=objective.classes,
            labels=labels[label_mask],
            predicted=decoded[label_mask],
            points=_project_pca(vectors),
            point_labels=point_labels,
        )
        views.append(view)
    return views


def _sample_embeddings(trainer: Trainer, target_index: int) -> tuple[Array, Array | None]:
    """Return a sample of the inputs to a target's last layer, and the first label of each row."""
    task, program = trainer.task, trainer.setup.program
    target = task.targets[target_index]
    probe_program = replace(
        program, outputs={"hidden": _find_last_hidden_node(program, target)}, requirements=()
    )
    vectors, labels = [], []
    for batch, hidden in task.run_probe(probe_program, target, _MAX_PLOTTED_ROWS):
        if target.attribute is None:
            return _sample_rows(hidden["hidden"].flatten(1).cpu().numpy()), None
        batch_labels = batch.target_labels[target_index]
        vectors.append(batch_labels.select_rows(hidden["hidden"]).flatten(1))
        labels.append(batch_labels.labels.unsqueeze(-1).flatten(1)[:, 0])
        if sum(map(len, labels)) >= _MAX_PLOTTED_ROWS:
            break
    return _sample_rows(torch.cat(vectors).cpu().numpy()), _sample_rows(
        torch.cat(labels).cpu().numpy()
    )


def _find_last_hidden_node(program: Program, target: Target) -> Node:
    """Return the last weight-dependent node on the target's domain that is wider than the output.

    Falls back to the output node. For link targets, the domain is the source node set.
    """
    output = program.outputs[target.output]
    assert output.domain is not None
    domain = output.domain if target.attribute else output.domain.type.endpoints[0]
    weight_dependent: set[Node] = set()
    hidden_node = output
    for node in sort_topologically([output]):
        if node.op == "weight" or not weight_dependent.isdisjoint(node.args):
            weight_dependent.add(node)
            is_candidate = node.type.dtype == "float" and node.loop is None and not node.type.timed
            if is_candidate and node.domain is domain and node.type.width > output.type.width:
                hidden_node = node
    return hidden_node


def _sample_rows(values: Array) -> Array:
    return values[np.random.default_rng(0).permutation(len(values))[:_MAX_PLOTTED_ROWS]]


def _project_pca(vectors: Array) -> Array:
    """Project `vectors` onto their first two principal components."""
    centered_vectors = torch.from_numpy(
        np.nan_to_num(vectors - vectors.mean(axis=0), posinf=0, neginf=0)
    )
    component_count = min(8, *centered_vectors.shape)
    left_vectors, singular_values, _ = torch.svd_lowrank(
        centered_vectors.double(), component_count, niter=4
    )
    return np.pad(
        (left_vectors * singular_values)[:, :2].numpy(), ((0, 0), (0, max(0, 2 - component_count)))
    )
