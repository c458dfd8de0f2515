"""Sentences as graphs: "good but not bad" and "bad but not good" differ only in their edges.

The sentences and their labels are generated from a template.
"""

import argparse
from itertools import product
from pathlib import Path

import networkx as nx

import gnnspec
from gnnspec.inference.predict import Predictions

SUBJECTS = ("soup", "film", "hotel", "book", "trip")
POSITIVE_WORDS = ("good", "great", "lovely", "superb")
NEGATIVE_WORDS = ("bad", "dull", "awful", "poor")
UNSEEN_SENTENCES = ("the film was not dull and the soup was lovely", "the film was not lovely")


def build_graph(sentence, **attributes):
    words = sentence.split()
    graph = nx.path_graph(len(words), nx.DiGraph)
    nx.set_node_attributes(graph, dict(enumerate(words)), "text")
    graph.graph |= attributes
    return graph


def generate_reviews():
    """Yield reviews in pairs that have the same words and opposite `mood` labels."""
    for subject, positive, negative in product(SUBJECTS, POSITIVE_WORDS, NEGATIVE_WORDS):
        for mood, affirmed, negated in (
            ("pleased", positive, negative),
            ("unhappy", negative, positive),
        ):
            yield build_graph(f"the {subject} was {affirmed} and not {negated}", mood=mood)
            yield build_graph(f"the {subject} was not {negated} but {affirmed}", mood=mood)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/sentence"))
    parser.add_argument("--overwrite", action="store_true", help="replace an existing run")
    options = parser.parse_args()
    spec, graphs = Path(__file__).with_name("sentence.gnn"), list(generate_reviews())
    train_options = {"resume": not options.overwrite, "overwrite": options.overwrite, "quiet": True}

    for name, layers in (("bag", 0), ("graph", 1)):
        run = gnnspec.train(spec, graphs, options.output / name, layers=layers, **train_options)
        print(f"Test accuracy as a {name} of words: {run.metrics['test']['accuracy']:.0%}")
    tables = Predictions(
        options.output / "graph", [build_graph(text) for text in UNSEEN_SENTENCES]
    ).build_tables()
    for text, mood in zip(UNSEEN_SENTENCES, tables["global"]["mood"].to_pylist(), strict=True):
        print(f'"{text}": {mood}')


if __name__ == "__main__":
    main()
