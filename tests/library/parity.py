"""Compares a layer with a float64 reference implementation that uses the same weights."""

import re
from types import SimpleNamespace

import torch

from gnnspec.compiler.frontend.checker.names import index_library_layers
from tests.support.backends import TORCH_BACKENDS, compile_text, make_runner, make_torch_runner

GRAPH = """
graph {
  node item { x: float[4], y: float[4], series: float[time, 2] }
  node owner { z: float[4] }
  node tag { t: float[3] }
  edge arc: item -> item { weight: float, features: float[3], present: float[time], sort: class[3] }
  edge looped: item -> item { gain: float }
  edge tie: item -- item { strength: float, kind: float[3] }
  edge owns: owner -> item
  edge marks: tag -> item
  global { context: float[2] }
}
"""
ITEM_COUNT, OWNER_COUNT, TAG_COUNT, GRAPH_COUNT, STEP_COUNT = 12, 5, 3, 2, 5

# Items 0 to 6 are graph 0, and the rest are graph 1. Item 6 is isolated. In `arc`, the edge 0 -> 1
# is duplicated, item 5 has in-degree 0 and item 4 has out-degree 0.
ARC = [[3, 0, 1, 5, 2, 0, 3, 9, 7, 8, 10, 11, 7, 2], [1, 1, 2, 1, 0, 1, 4, 7, 8, 9, 8, 10, 11, 3]]
TIE = [[0, 1, 2, 1, 4, 7, 8, 9, 8, 10], [1, 2, 0, 3, 5, 8, 9, 10, 10, 11]]


def make_feed():
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator)

    def sample_positive(*shape):
        return 0.2 + torch.rand(shape, generator=generator)

    arc, tie = torch.tensor(ARC), torch.tensor(TIE)
    arc_count, tie_count = arc.shape[1], tie.shape[1]
    return {
        "item.x": sample_normal(ITEM_COUNT, 4),
        "item.y": sample_normal(ITEM_COUNT, 4),
        "item.series": sample_normal(ITEM_COUNT, STEP_COUNT, 2),
        "item.batch": torch.tensor([0] * 7 + [1] * 5),
        "owner.z": sample_normal(OWNER_COUNT, 4),
        "owner.count": torch.tensor(OWNER_COUNT),
        "tag.t": sample_normal(TAG_COUNT, 3),
        "arc.index": arc,
        "arc.weight": sample_positive(arc_count, 1),
        "arc.features": sample_normal(arc_count, 3),
        "arc.present": sample_positive(arc_count, STEP_COUNT, 1)
        * (sample_normal(arc_count, STEP_COUNT, 1) > -0.4),
        "arc.sort": torch.arange(arc_count) % 3,
        "looped.index": torch.cat([arc, torch.tensor([[1, 9], [1, 9]])], 1),
        "looped.gain": sample_positive(arc_count + 2, 1),
        "tie.index": torch.cat([tie, tie.flip(0)], 1),
        "tie.strength": sample_positive(tie_count, 1).repeat(2, 1),
        "tie.kind": sample_normal(tie_count, 3).repeat(2, 1),
        "owns.index": torch.tensor([[0, 0, 1, 1, 1, 0, 3, 3, 4], [0, 1, 1, 2, 3, 2, 7, 9, 9]]),
        "marks.index": torch.tensor([[0, 0, 1, 2, 2], [1, 4, 1, 8, 9]]),
        "global.context": sample_normal(GRAPH_COUNT, 2),
        "global.count": torch.tensor(GRAPH_COUNT),
    }


def compile_body(directory, body, *use_statements):
    """Compile a model on `GRAPH`. `body` is its statements, or a single output expression."""
    layer_modules = index_library_layers()
    use_statements += tuple(
        f"use {layer_modules[n]} ({n})" for n in layer_modules if re.search(rf"\b{n}\b", body)
    )
    statements = body if "output " in body else f"output out = {body}"
    return compile_text(
        directory, "\n".join([*use_statements, GRAPH, f"model Test {{\n{statements}\n}}"])
    )


def get_weights(model):
    """Return the trainable weights in declaration order."""
    learned = dict(model.named_parameters())
    return [learned[w.name] for w in model.program.weights.values() if w.name in learned]


def assert_matches_reference(body, reference, backend, directory, *use_statements):
    """Compare `body` with `reference(g, *weights)`. `g.x` is `item.x`; `g.arc` is `arc.index`."""
    torch.manual_seed(0)
    model = compile_body(directory, body, *use_statements).eval()
    for weight in model.parameters():  # Zero-initialized biases would mask a misplaced bias.
        torch.nn.init.uniform_(weight, -0.6, 0.6)
    feed = make_feed()
    float_input_names = [i.name for i in model.interface.inputs if i.dtype == "float32"]

    reference_feed = {
        n: x.double().requires_grad_() if x.is_floating_point() else x for n, x in feed.items()
    }
    reference_weights = [weight.detach().double().requires_grad_() for weight in get_weights(model)]
    inputs_by_short_name = {
        name.removesuffix(".index").split(".")[-1]: x for name, x in reference_feed.items()
    }
    expected = reference(SimpleNamespace(**inputs_by_short_name), *reference_weights)
    expected = [expected] if torch.is_tensor(expected) else list(expected)

    if backend in TORCH_BACKENDS:
        module, run = make_torch_runner(model, backend)
        inputs = [feed[name].requires_grad_() for name in float_input_names]
        actual = list(run(feed).values())
        cotangents = [torch.randn(x.shape) for x in actual]
        actual += _compute_gradients(actual, cotangents, [*inputs, *get_weights(module)])
        expected += _compute_gradients(
            expected, cotangents, [*map(reference_feed.get, float_input_names), *reference_weights]
        )
    else:
        actual = [
            torch.from_numpy(x) for x in make_runner(model, backend, directory)(feed).values()
        ]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_tensor.double(), expected_tensor.double(), rtol=1e-4, atol=2e-5
        )


def _compute_gradients(outputs, cotangents, leaves):
    total = sum((x * cotangent).sum() for x, cotangent in zip(outputs, cotangents, strict=True))
    return list(torch.autograd.grad(total, leaves, materialize_grads=True))


def bind_named_weights(module, weights):
    """Return a PyTorch or PyG `module` as a function, with `weights` replacing all parameters."""
    module = module.double().eval()
    state = dict(module.named_buffers()) | weights
    return lambda *args, **options: torch.func.functional_call(
        module, state, args, options, strict=True
    )


def bind_weights(module, *weights):
    """Like `bind_named_weights`, with `weights` in the order of `module.named_parameters()`."""
    return bind_named_weights(
        module, dict(zip(dict(module.named_parameters()), weights, strict=True))
    )


def make_adjacency(index, weight=None, rows=ITEM_COUNT, columns=ITEM_COUNT):
    """Return the dense adjacency matrix, with one row per destination node."""
    weight = torch.ones(index.shape[1]).double() if weight is None else weight.flatten()
    return torch.zeros(rows, columns).double().index_put((index[1], index[0]), weight, True)


def invert_degrees(degree, power=1):
    """Return the diagonal matrix of `degree ** -power`, with 0 for a degree of 0."""
    return torch.diag((degree > 0) * torch.where(degree > 0, degree, 1) ** -power)


def normalize_random_walk(a):
    return invert_degrees(a.sum(1)) @ a


def normalize_symmetric(a):
    return invert_degrees(a.sum(1), 0.5) @ a @ invert_degrees(a.sum(1), 0.5)


def apply_mlp(x, w1, b1, w2, b2, activation=torch.relu):
    return activation(x @ w1.T + b1) @ w2.T + b2


def densify_edge_values(index, values):
    """Scatter edge `values` into a dense `[receiver, sender, features]` tensor."""
    return values.new_zeros(ITEM_COUNT, ITEM_COUNT, values.shape[1]).index_put(
        (index[1], index[0]), values
    )


def broadcast_pairs(x):
    """Return the receiver and sender features for all node pairs."""
    return torch.broadcast_tensors(x[:, None], x[None])
