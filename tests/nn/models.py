"""Small models and feeds that the tests of the module share."""

import torch

from tests.library.models import compile_small_model, make_random_graph

NEIGHBOR_SUM_SPEC = """graph { node v { x: float } edge e: v -> v }
model M { output y = pool(v.x[e.src], sum, to = dst) output count = degree(e) }"""


def build_model_and_feed(name, node_count=12, edge_count=30):
    model = compile_small_model(name)
    feed = make_random_graph(model, node_count, edge_count)
    return model, {key: torch.as_tensor(x) for key, x in feed.items()}


def compute_loss(outputs):
    return sum(x.float().square().mean() for x in outputs.values())


def compute_gradients(model, loss):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True))


def compute_outputs_and_gradients(model, feed, run_model=None):
    outputs = (run_model or model)(feed)
    return outputs, compute_gradients(model, compute_loss(outputs))
