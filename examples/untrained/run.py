"""A GCN with random weights separates the two sides of Zachary's karate club.

The graph comes from NetworkX. It was observed and labelled by Wayne Zachary, "An Information Flow
Model for Conflict and Fission in Small Groups", Journal of Anthropological Research 33 (1977).
"""

import argparse
from pathlib import Path

import networkx as nx
import numpy as np
import torch

import gnnspec

CLUB = nx.karate_club_graph()
LABELS = np.array([club == "Officer" for _, club in CLUB.nodes(data="club")])
LEADERS, COLOURS, SEED_COUNT, PANEL_SIZE = [0, 33], ("#0072b2", "#d55e00"), 20, 400


def compute_embeddings(seed, layers):
    torch.manual_seed(seed)
    model = gnnspec.compile(Path(__file__).with_name("untrained.gnn"), layers=layers)
    edges = torch.tensor(list(CLUB.to_directed().edges)).T
    feed = {"member.start": torch.randn(len(CLUB), 64), "knows.index": edges}
    return model(feed)["embedding"].detach().numpy()


def compute_accuracy(points):
    """Return the fraction of non-leader members whose nearest leader has the same label."""
    nearest_leader = np.linalg.norm(points[:, None] - points[LEADERS], axis=2).argmin(1)
    return np.delete(nearest_leader == LABELS, LEADERS).mean()


def render_panel(points, title):
    """Plot `points` on their first two principal components, computed without the labels."""
    projected = np.linalg.svd(points - points.mean(0), full_matrices=False)[0][:, :2]
    xy = [30, 50] + (projected - projected.min(0)) / np.ptp(projected, axis=0) * (
        PANEL_SIZE - 60,
        PANEL_SIZE - 100,
    )
    edge_path = " ".join(
        "M{:.0f} {:.0f}L{:.0f} {:.0f}".format(*xy[a], *xy[b]) for a, b in CLUB.edges
    )
    circles = [
        f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{10 if member in LEADERS else 6}"'
        f' fill="{COLOURS[int(LABELS[member])]}" stroke="white"/>'
        for member, (x, y) in enumerate(xy)
    ]
    heading = f'<text x="{PANEL_SIZE // 2}" y="26" font-size="16">{title}</text>'
    return "\n".join([heading, f'<path d="{edge_path}" stroke="#ccc"/>', *circles])


def render_figure(seed):
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * PANEL_SIZE} {PANEL_SIZE}"
 font-family="sans-serif" text-anchor="middle">
<rect width="100%" height="100%" fill="white"/>
{render_panel(compute_embeddings(seed, 0), "Random vectors")}
<g transform="translate({PANEL_SIZE})">
{render_panel(compute_embeddings(seed, 4), "After four untrained GCN layers")}</g>
<text x="{PANEL_SIZE}" y="{PANEL_SIZE - 14}" font-size="13">
Joined <tspan fill="{COLOURS[0]}">Mr. Hi</tspan>
or <tspan fill="{COLOURS[1]}">the officer</tspan>. Large dots are the leaders, and lines are ties.
Data: Zachary (1977).</text>
</svg>
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/untrained.svg"))
    parser.add_argument("--seed", type=int, default=0, help="random seed for the figure")
    options = parser.parse_args()

    print(f"Nearest-leader accuracy over {SEED_COUNT} seeds:")
    for layers in (0, 1, 2, 4):
        accuracies = [
            compute_accuracy(compute_embeddings(seed, layers)) for seed in range(SEED_COUNT)
        ]
        print(f"  depth {layers}: mean {np.mean(accuracies):.0%}, minimum {min(accuracies):.0%}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(render_figure(options.seed), encoding="utf-8")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
