"""Small synthetic datasets whose labels depend on the graph, with specs that can learn them."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gnnspec
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.inference.predict import Predictions
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data


@dataclass
class Project:
    root: Path

    @property
    def spec(self):
        return self.root / "model.gnn"

    @property
    def data(self):
        return self.root / "data"

    @property
    def run(self):
        return self.root / "run"

    def write_table(self, name, **columns):
        self.data.mkdir(parents=True, exist_ok=True)
        with (self.data / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])

    def write_spec(self, text):
        self.spec.write_text(text, encoding="utf-8")
        return self

    def edit_spec(self, old, new):
        text = self.spec.read_text(encoding="utf-8")
        assert old in text
        return self.write_spec(text.replace(old, new))

    def train(self, run=None, **options):
        return gnnspec.train(self.spec, self.data, run or self.run, quiet=True, **options)

    def build_setup(self, seed=0, **overrides):
        program = check_trainable(self.spec, overrides)
        return build_training_setup(program, load_training_data(program, self.data), seed)

    def predict(self, name, **options):
        return Predictions(self.run, self.data).build_tables(**options)[name].to_pydict()

    def build_train_command(self, *extra_arguments):
        return [
            "train",
            str(self.spec),
            "--data",
            str(self.data),
            "-o",
            str(self.run),
            *extra_arguments,
        ]


def sample_community_edges(community, rng, intra_probability=0.25, inter_probability=0.01):
    probability = np.where(community[:, None] == community, intra_probability, inter_probability)
    return np.nonzero(np.triu(rng.random(probability.shape) < probability, 1))


def make_community_project(root, names=("red", "green", "blue"), count=120, **extra_columns):
    """Node classification: `hint` is noisy per node, but its neighbourhood mean is not."""
    rng, project = np.random.default_rng(0), Project(root)
    community = np.arange(count) % len(names)
    src, dst = sample_community_edges(community, rng)
    hint = community + rng.normal(0, 0.6, count)
    labels = [names[c] for c in community]
    ids = np.array([f"p{n:03}" for n in range(count)])
    project.write_table("nodes", **{"id": ids, "hint": hint, "label": labels, **extra_columns})
    project.write_table("edges", src=ids[src], dst=ids[dst])
    return project.write_spec("""
graph {
  node person { hint: float, label: class }
  edge knows: person -- person
}
model Sides(width = 16) {
  x = standardize(person.hint)
  around = pass knows { message x[src] aggregate mean }
  h = dropout(relu(linear(concat(x, around), width)), 0.1)
  output side = linear(h, classes(person.label))
}
train {
  predict person.label from side
  optimizer = adam(lr = 0.05)
  epochs = 40
}
""")


def make_ring_project(root, count=80):
    """Ring graphs whose node, edge and graph labels are functions of the node attribute `mass`."""
    rng, project = np.random.default_rng(0), Project(root)
    sizes = rng.integers(3, 7, count)
    graph = np.arange(count).repeat(sizes)
    src = np.arange(len(graph))
    dst = np.where(np.append(np.diff(graph), 1), (sizes.cumsum() - sizes)[graph], src + 1)
    mass = rng.normal(0, 1, len(graph))
    total = np.bincount(graph, mass)
    project.write_table("nodes", id=src, graph=graph, mass=mass, heavy=mass > 0)
    project.write_table("edges", src=src, dst=dst, load=mass[src] + mass[dst])
    project.write_table(
        "graphs", id=range(count), price=5000 + 100 * total, up=total > 0, big=sizes > 4
    )
    return project.write_spec("""
graph {
  node bead { mass: float, heavy: bool }
  edge link: bead -- bead { load: float }
  global { price: float, flags: bool[2] from ["up", "big"] }
}
model Rings {
  totals = concat(pool(bead.mass, sum), pool(bead.mass * 0 + 1, sum) - 4.5)
  output price = linear(totals, 1)
  output flags = linear(totals, 2)
  output heavy = linear(bead.mass, 1)
  output load = linear(bead.mass[link.src], 1)
}
train {
  predict global.price from price
  optimizer = adam(lr = 0.05)
  batch = 12
  epochs = 40
}
""")


def make_purchase_project(root, count=60):
    """A bipartite graph with two buyer groups, each linked to one half of the items."""
    rng, project = np.random.default_rng(0), Project(root)
    same_group = np.arange(count)[:, None] % 2 == np.arange(count // 2) % 2
    buyer, item = np.nonzero(same_group & (rng.random(same_group.shape) < 0.7))
    project.write_table("buyer", id=range(count))
    project.write_table("item", id=[f"i{n}" for n in range(count // 2)])
    days = rng.permutation(len(buyer))
    project.write_table("bought", src=buyer, dst=[f"i{n}" for n in item], time=days)
    return project.write_spec("""
graph {
  node buyer
  node item
  edge bought: buyer -> item
}
model Shop {
  items = embed(item.id, 4)
  buyers = pass reverse(bought) { message items[src] aggregate mean }
  asked = pairs(bought)
  output score = dot(linear(buyers, 4)[asked.src], items[asked.dst])
}
train {
  predict bought from score
  optimizer = adam(lr = 0.05)
  epochs = 60
  top_k = 8
}
""")


def make_forecast_project(root, steps=120):
    """A path graph in which each station lags its predecessor by one step. The first is noise."""
    rng, project = np.random.default_rng(0), Project(root)
    signal = 50 + 10 * rng.normal(size=steps + 8)
    project.write_table("nodes", id=[f"s{n}" for n in range(8)])
    project.write_table(
        "edges", src=[f"s{n}" for n in range(7)], dst=[f"s{n}" for n in range(1, 8)]
    )
    readings = {f"s{n}": signal[8 - n : 8 - n + steps] for n in range(8)}
    project.write_table("series", time=np.datetime64("2024-01-01") + np.arange(steps), **readings)
    return project.write_spec("""
graph {
  node station { level: float[time] }
  edge feeds: station -> station
}
model Relay {
  now = last(standardize(station.level))
  before = pass feeds { message now[src] aggregate sum }
  output next = linear(concat(now, before), 1)
}
train {
  predict station.level from next
  optimizer = adam(lr = 0.05)
  window = 3
  epochs = 25
}
""")


def make_normalized_ring_project(root):
    """Ring graphs with batch norm on nodes, edges and graphs, and targets with missing labels."""
    project = make_ring_project(root, 60)
    project.write_table(
        "graphs",
        id=range(60),
        price=["" if n % 5 == 0 else n % 7 for n in range(60)],
        kind=["abc"[n % 3] if n % 4 else "" for n in range(60)],
    )
    return project.write_spec("""
use std.conv (GCN)
graph {
  node bead { mass: float, heavy: bool }
  edge link: bead -- bead { load: float }
  global { price: float, kind: class }
}
model Rings {
  h = tanh(batch_norm(GCN(concat(bead.mass, 1 / bead.mass), link, 8)))
  m = tanh(batch_norm(linear(concat(h[link.src], h[link.dst]), 8)))
  g = tanh(batch_norm(concat(pool(h, mean), pool(m, max))))
  output price = linear(g, 1)
  output kind = linear(g, classes(global.kind))
  output heavy = linear(h, 1)
  output load = linear(m, 1)
}
train {
  predict global.price from price
  predict global.kind from kind
  predict bead.heavy from heavy
  predict link.load from load
  optimizer = sgd(lr = 0.05, momentum = 0.5)
  lr_schedule = step(every = 1, factor = 0.7)
  clip = 2
  batch = 10
  epochs = 3
  select = last
}
""")


def add_sampler(project, sampler):
    return project.edit_spec("optimizer", f"sampler = {sampler}  optimizer")


def make_walk_project(root):
    project = make_community_project(root).write_spec(
        (SPECS_DIRECTORY / "deepwalk.gnn").read_text(encoding="utf-8")
    )
    project.edit_spec("held_out = 0", "held_out = 0.1").edit_spec("sgd(", "adam(").edit_spec(
        "128", "8"
    )
    return project.edit_spec("walks(length,", "walks(5, batch = 50,")
