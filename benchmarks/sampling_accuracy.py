"""Test accuracy on facebook_pages, with full-graph training and with each sampler.

python -m benchmarks.sampling_accuracy [SEEDS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workloads import DATA
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
from gnnspec.training.trainer import open_trainer

SPEC = """
use std.conv (GCN, SAGE)
graph {
  node page { words: float[4714], label: class[4] }
  edge likes: page -- page
}
model Pages(conv = SAGE) {
  h = relu(conv(dropout(page.words, 0.2), likes, 64))
  output kind = conv(dropout(h, 0.5), likes, 4)
}
train {
  predict page.label from kind
  split = random(val = 0.2, test = 0.2)
}
"""
# Each configuration selects the epoch with the best validation score.
SETTINGS = {
    "full graph": {"epochs": "150", "patience": "30"},
    "neighbors": {"sampler": "neighbors([15, 10])", "epochs": "10"},
    "importance": {"sampler": "importance([15, 10])", "epochs": "10"},
    "layerwise": {"sampler": "layerwise([2048, 2048])", "epochs": "15"},
    "subgraphs": {"sampler": "subgraphs(batch = 2000)", "epochs": "25"},
}


def measure_accuracies(directory, conv, names, seed_count):
    """The seed also determines the split, so all samplers are evaluated on the same rows."""
    (spec := Path(directory, "pages.gnn")).write_text(SPEC)
    dataset = load_training_data(check_trainable(spec, {}), DATA / "facebook_pages")
    for name in names:
        program, scores = check_trainable(spec, SETTINGS[name] | {"conv": conv}), []
        for seed in range(seed_count):
            with open_trainer(build_training_setup(program, dataset, seed)) as trainer:
                trainer.fit()
                scores.append(100 * trainer.compute_metrics()["test"]["accuracy"])
        yield name, np.array(scores)


def main():
    seed_count = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    for conv in ("SAGE", "GCN"):
        with tempfile.TemporaryDirectory() as directory:
            for name, scores in measure_accuracies(directory, conv, SETTINGS, seed_count):
                print(f"{conv:<6}{name:<14}{scores.mean():.1f} ± {scores.std():.1f}", flush=True)


if __name__ == "__main__":
    main()
