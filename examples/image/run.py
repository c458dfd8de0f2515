"""Images as graphs: learn stroke orientation on small images, then classify larger ones."""

import argparse
from itertools import product
from pathlib import Path

import networkx as nx
import numpy as np

import gnnspec
from gnnspec.inference.predict import Predictions

OFFSETS = [offset for offset in product((-1, 0, 1), repeat=2) if offset != (0, 0)]
STROKES = {"horizontal": (0, 1), "vertical": (1, 0), "diagonal": (1, 1), "antidiagonal": (-1, 1)}


def generate_image(height, width, stroke, rng):
    """Return a noise image with a five-pixel line of orientation `stroke` at a random position."""
    image = rng.uniform(0, 0.4, (height, width))
    centre = rng.integers(2, (height - 2, width - 2))
    image[tuple((centre + np.outer(range(-2, 3), STROKES[stroke])).T)] = 1
    return image


def build_graph(image, **attributes):
    graph, (height, width) = nx.DiGraph(**attributes), image.shape
    graph.add_nodes_from((n, {"brightness": value}) for n, value in enumerate(image.flat))
    for (y, x), (direction, (dy, dx)) in product(np.ndindex(height, width), enumerate(OFFSETS)):
        if 0 <= y + dy < height and 0 <= x + dx < width:
            graph.add_edge((y + dy) * width + x + dx, y * width + x, direction=direction)
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/image"))
    parser.add_argument("--overwrite", action="store_true", help="replace an existing run")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    spec = Path(__file__).with_name("image.gnn")
    run_directory, overwrite = options.output, options.overwrite

    training_graphs = [
        build_graph(generate_image(7, 7, stroke, rng), stroke=stroke) for stroke in [*STROKES] * 40
    ]
    gnnspec.train(spec, training_graphs, run_directory, resume=not overwrite, overwrite=overwrite)

    labels = [*STROKES] * 10
    test_images = [generate_image(9, 16, stroke, rng) for stroke in labels]
    tables = Predictions(
        run_directory / "model.onnx", [build_graph(image) for image in test_images]
    ).build_tables()
    predictions = tables["global"]["stroke"].to_pylist()
    print("\n" + "  ".join(f"{prediction:^16}" for prediction in predictions[:4]))
    for rows in zip(*test_images[:4], strict=True):
        print("  ".join("".join(" .:#"[int(3.9 * value)] for value in row) for row in rows))
    accuracy = np.mean(np.array(predictions) == labels)
    print(f"\nTrained on 7 x 7 images. Accuracy on {len(labels)} of size 9 x 16: {accuracy:.0%}")


if __name__ == "__main__":
    main()
