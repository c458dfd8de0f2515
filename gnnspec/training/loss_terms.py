"""Evaluates the `minimize` terms of a spec that has no target."""

import math
from collections import Counter

import torch

from gnnspec.core.schema import GLOBAL
from gnnspec.inference.records import Scores
from gnnspec.training.splits import TRAIN, VAL
from gnnspec.training.tasks import Task


@torch.no_grad()
def evaluate_loss_terms(task: Task, split: int) -> Scores:
    """Return the mean of each term on `split`, and their weighted sum as `loss`.

    A contrastive or masked objective is degenerate in evaluation mode, so the model runs in
    training mode, with the same random values in every call. If no graph is held out, validation
    uses all graphs.
    """
    if GLOBAL not in task.setup.partition.sets:
        if split != VAL:
            return {}
        split = TRAIN
    coefficients = task.settings.loss_terms
    totals, counts = dict.fromkeys(coefficients, 0.0), Counter[str]()
    running_statistics = [(buffer, buffer.clone()) for buffer in task.model.buffers()]
    task.model.train()
    torch.manual_seed(task.setup.seed)
    for batch in task.iter_evaluation_batches(split):
        outputs = task.compute_outputs(batch)
        for name in coefficients:
            totals[name] += float(outputs[name].sum(dtype=torch.float64))
            counts[name] += outputs[name].numel()
    task.model.eval()
    for buffer, value in running_statistics:
        buffer.copy_(value)
    means = {name: totals[name] / max(count, 1) for name, count in counts.items()}
    loss = sum(coefficients[name] * mean for name, mean in means.items())
    return means | {"loss": loss} if means and math.isfinite(loss) else {}
