"""Times interatomic potentials and neighbour searches against hand-written PyTorch.

Run `python -m benchmarks.forces [train] [onnx] [nearest]`. Both implementations use the same
weights, and the forces are compared before timing.
"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import cKDTree
from torch import Tensor

import gnnspec
from gnnspec.kernels.policy import expect_call_count
from gnnspec.runtime import Predictor

CUTOFF, WIDTH, LAYER_COUNT = 5.0, 64, 3
SPEC = """use std.atomistic (SchNet, PaiNN)
graph {{ node atom {{ element: class[4], position: float[3] }} }}
model Potential {{
  offset = displacement(radius(atom.position, {cutoff}))
  h = embed(atom.element, {width})
  v = none
  repeat {layer_count} {{ {layer}(h, {operands}offset, {cutoff}, neighbors = 16) }}
  output energy = pool(mlp(h, [{width}, 1], silu), sum)
  output force = -grad(energy, atom.position)
}}
"""
LAYERS = {"SchNet": ("h = SchNet", ""), "PaiNN": ("h, v = PaiNN", "v, ")}

Feed = dict[str, Tensor]
Linear = Callable[..., Tensor]


def run_schnet(linear: Linear, h: Tensor, offset: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    distance = offset.norm(dim=1, keepdim=True)
    basis = torch.exp(-0.5 * ((distance - torch.linspace(0, CUTOFF, 32)) * (31 / CUTOFF)) ** 2)
    envelope = (torch.cos(math.pi / CUTOFF * distance) + 1) / 2
    for _ in range(LAYER_COUNT):
        weights = linear(F.softplus(linear(basis)) - math.log(2)) * envelope
        messages = linear(h, bias=False).index_select(0, src) * weights
        total = torch.zeros_like(h).index_add_(0, dst, messages) / 16
        h = h + linear(F.softplus(linear(total)) - math.log(2))
    return h


def run_painn(linear: Linear, h: Tensor, offset: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    distance = offset.norm(dim=1, keepdim=True)
    direction = (offset / distance).unsqueeze(2)
    basis = torch.sin(torch.arange(1, 21) * (math.pi / CUTOFF) * distance) / distance
    basis = F.pad(basis, (0, 1), value=1.0) * ((torch.cos(math.pi / CUTOFF * distance) + 1) / 2)
    vectors = h.new_zeros(len(h), 3, WIDTH)
    for layer in range(LAYER_COUNT):
        sender = linear(F.silu(linear(h))).index_select(0, src)
        parts = (sender * linear(basis, bias=False)).split(WIDTH, 1)
        messages = parts[1].unsqueeze(1) * direction
        if layer:
            messages = messages + parts[2].unsqueeze(1) * vectors.index_select(0, src)
        h = h + torch.zeros_like(h).index_add_(0, dst, parts[0]) / 16
        vectors = vectors + torch.zeros_like(vectors).index_add_(0, dst, messages) / 16
        u, v = linear(vectors, bias=False).split(WIDTH, 2)
        length = torch.sqrt((v * v).sum(1) + 1e-8)
        gates = linear(F.silu(linear(torch.cat([h, length], 1)))).split(WIDTH, 1)
        h = h + gates[0] + gates[1] * (u * v).sum(1)
        vectors = vectors + gates[2].unsqueeze(1) * u
    return h


def find_neighbors(feed: Feed) -> tuple[Tensor, Tensor]:
    """A dense search for molecules of equal size, and a k-d tree for one large system."""
    x, graph_count = feed["atom.position"].detach(), int(feed["global.count"])
    if (size := len(x) // graph_count) > 100:
        pairs = torch.from_numpy(cKDTree(x.numpy()).query_pairs(CUTOFF, output_type="ndarray"))
        return torch.cat([pairs[:, 0], pairs[:, 1]]), torch.cat([pairs[:, 1], pairs[:, 0]])
    distances = torch.cdist(x.view(-1, size, 3), x.view(-1, size, 3))
    graph, dst, src = ((distances < CUTOFF) & ~torch.eye(size, dtype=torch.bool)).nonzero().T
    return graph * size + src, graph * size + dst


def run_peer(name: str, parameters: list[Tensor], feed: Feed) -> dict[str, Tensor]:
    """Compute the reference forces. `parameters` is ordered by first use."""
    weights = iter(parameters)

    def linear(x: Tensor, bias: bool = True) -> Tensor:
        return F.linear(x, next(weights), next(weights) if bias else None)

    x, (src, dst) = feed["atom.position"].detach().requires_grad_(), find_neighbors(feed)
    offset = x.index_select(0, dst) - x.index_select(0, src)
    run_layers = run_schnet if name == "SchNet" else run_painn
    h = run_layers(linear, F.embedding(feed["atom.element"], next(weights)), offset, src, dst)
    energy = h.new_zeros(int(feed["global.count"]), 1)
    energy = energy.index_add(0, feed["atom.batch"], linear(F.silu(linear(h))))
    [gradient] = torch.autograd.grad(energy.sum(), x, create_graph=parameters[0].requires_grad)
    return {"energy": energy, "force": -gradient}


def make_feed(graph_count: int, atom_count: int, spacing: float) -> Feed:
    """Each graph is a perturbed cubic lattice."""
    side = math.ceil(atom_count ** (1 / 3))
    sites = torch.cartesian_prod(*[torch.arange(side)] * 3)[:atom_count].repeat(graph_count, 1)
    return {
        "atom.element": torch.randint(4, (len(sites),)),
        "atom.position": (sites + 0.4 * torch.rand(len(sites), 3)) * spacing,
        "atom.batch": torch.arange(graph_count).repeat_interleave(atom_count),
        "global.count": torch.tensor(graph_count),
    }


def perturb_positions(feed: Feed) -> Feed:
    """Perturb the positions, so that each call repeats the neighbour search."""
    x = feed["atom.position"]
    return feed | {"atom.position": x + 1e-3 * torch.rand_like(x)}


def compile_spec(directory: Path, text: str) -> Any:
    (directory / "model.gnn").write_text(text, encoding="utf-8")
    return gnnspec.compile(directory / "model.gnn")


def compile_potential(directory: Path, name: str) -> Any:
    layer, operands = LAYERS[name]
    sizes = {"cutoff": CUTOFF, "width": WIDTH, "layer_count": LAYER_COUNT}
    return compile_spec(directory, SPEC.format(layer=layer, operands=operands, **sizes))


def compare_times(label: str, candidate: Callable[[], object], peer: Callable[[], object]) -> None:
    """Print the minimum time over alternating runs: CPU time if there is one thread."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times: list[list[float]] = [[], []]
    while len(times[0]) < 2 or (len(times[0]) < 50 and sum(times[1]) < 1):
        for function, samples in zip((candidate, peer), times, strict=True):
            start = clock()
            function()
            samples.append(clock() - start)
    best, peer_best = (1000 * min(samples) for samples in times)
    print(f"{label:<48}{best:>9.2f} ms{peer_best:>9.2f} ms{peer_best / best:>7.2f}x", flush=True)


def run_training_step(run: Callable[[Feed], Any], parameters: list[Tensor], feed: Feed) -> None:
    outputs = run(perturb_positions(feed))
    loss = outputs["energy"].square().mean() + outputs["force"].square().mean()
    torch.autograd.grad(loss, parameters)


def check_forces(actual: Any, expected: Tensor) -> None:
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=0, atol=1e-3 * scale)


def time_training(directory: Path, name: str) -> None:
    model = compile_potential(directory, name)
    parameters = list(model.parameters())
    peer = partial(run_peer, name, parameters)
    for feed in (make_feed(8, 9, 1.3), make_feed(32, 9, 1.3), make_feed(1, 4000, 2.55)):
        with expect_call_count(100_000):
            check_forces(model(feed)["force"], peer(feed)["force"])
            compare_times(
                f"{name} training step, {len(find_neighbors(feed)[0]):,} edges",
                *(partial(run_training_step, run, parameters, feed) for run in (model, peer)),
            )


def time_onnx(directory: Path, name: str) -> None:
    model = compile_potential(directory, name).eval()
    with contextlib.redirect_stderr(io.StringIO()):
        gnnspec.export(model, directory / "model.onnx")
    predictor = Predictor(directory / "model.onnx", threads=torch.get_num_threads())
    peer = partial(run_peer, name, [x.detach() for x in model.parameters()])
    for feed in (make_feed(1, 9, 1.3), make_feed(1, 21, 1.3), make_feed(1, 5000, 2.55)):
        arrays = {key: np.asarray(x) for key, x in feed.items()}
        check_forces(predictor(arrays)["force"], peer(feed)["force"])
        label = f"{name} ONNX, {len(feed['atom.batch']):,} atoms"
        compare_times(label, partial(predictor, arrays), partial(peer, feed))


def time_nearest(directory: Path, size: int) -> None:
    text = f"graph {{ node atom {{ position: float[{size}] }} }}\n"
    text += "model M { output count = degree(nearest(atom.position, 20)) }"
    model = compile_spec(directory, text)
    feed = make_feed(16, 1024, 1) | {"atom.position": torch.randn(16 * 1024, size)}
    del feed["atom.element"]
    clouds = feed["atom.position"].view(16, 1024, size)
    compare_times(
        f"nearest, 16 clouds of 1,024 in {size} dimensions",
        lambda: model(perturb_positions(feed)),
        lambda: torch.cdist(clouds, clouds).topk(21, largest=False),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=["train", "onnx", "nearest"])
    parser.add_argument("--model", choices=list(LAYERS))
    options = parser.parse_args()
    names = [options.model] if options.model else list(LAYERS)
    cases: dict[str, tuple[Callable[[Path, Any], None], list[Any]]] = {
        "train": (time_training, names),
        "onnx": (time_onnx, names),
        "nearest": (time_nearest, [3, 64]),
    }
    torch.manual_seed(0)
    print(f"{'':<48}{'gnnspec':>12}{'PyTorch':>12}")
    with tempfile.TemporaryDirectory() as directory:
        for function, arguments in (cases[case] for case in options.cases or cases):
            for argument in arguments:
                function(Path(directory), argument)


if __name__ == "__main__":
    main()
