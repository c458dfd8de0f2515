"""Trains each project in a directory under `torchrun`, and saves this rank's results."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from gnnspec.errors import GnnspecError
from gnnspec.training.run import get_communicator
from gnnspec.training.trainer import open_trainer
from tests.training.projects import Project


def record_training(project, communicator):
    """Train `project`, and return each step's gradients and a record of the other results."""
    gradients, label_counts = {}, []
    with open_trainer(project.build_setup(), communicator, "cpu") as trainer:
        step, outputs = trainer.optimizer.step, trainer.task.compute_outputs

        def record_step(loss):
            for name, weight in trainer.model.named_parameters():
                if weight.grad is not None:
                    gradients[f"{len(gradients)} {name}"] = weight.grad.numpy().copy()
            return step(loss)

        def record_outputs(batch):
            if trainer.model.training:
                label_counts.append(len(batch.target_labels[0].labels))
            return outputs(batch)

        trainer.optimizer.step, trainer.task.compute_outputs = record_step, record_outputs
        trainer.fit()
        record = {
            "losses": [epoch.loss for epoch in trainer.epochs],
            "metrics": trainer.compute_metrics(),
            "baseline": trainer.compute_metrics(baseline=True),
            "labels": sum(label_counts),
            "notes": trainer.notes,
        }
    return gradients, record


def capture_error(action):
    try:
        action()
    except GnnspecError as error:
        return str(error)


if __name__ == "__main__":
    from gnnspec.training.tasks import graphs

    # Force several validation batches, which do not divide evenly among the ranks.
    graphs.choose_inference_batch_size = lambda dataset: 3
    root, communicator = Path(sys.argv[1]), get_communicator("cpu")
    for project in map(Project, sorted(root.glob("*/"))):
        gradients, record = record_training(project, communicator)
        np.savez(project.root / f"{communicator.rank}.npz", **gradients)
        (project.root / f"{communicator.rank}.json").write_text(json.dumps(record))

    errors = [capture_error(lambda: project.train(seed=communicator.rank, device="cpu"))]
    if not communicator.is_rank_zero:
        os._exit(0)
    errors.append(capture_error(lambda: project.train(device="cpu")))
    (root / "errors.json").write_text(json.dumps(errors))
