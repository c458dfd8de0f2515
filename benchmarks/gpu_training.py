"""Times one `gnnspec train` step on small graphs against PyG: `python -m benchmarks.gpu_training`.

Every column includes the forward pass, the loss, the backward pass, fused Adam, and one read of the
loss per epoch. gnnspec and `PyG loader` also shuffle, collate and upload each batch. The other PyG
columns get a few batches that are already collated and on the device, which is PyG's best case.
"""

import tempfile
import time
import traceback
from itertools import count
from pathlib import Path

import benchmarks.pyg_compatibility

import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import remove_self_loops, to_undirected

from gnnspec.tools.cli.options import print_table
from gnnspec.training.communicator import Communicator
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
from gnnspec.training.steps import StepRunner
from gnnspec.training.trainer import open_trainer

BATCH_SIZES = (32, 128)
BATCHES_PER_EPOCH = 8
WARM_UP_EPOCHS = 5
MEASURED_SECONDS = 0.5
GIN_WIDTH, GIN_DEPTH, ELEMENT_COUNT = 128, 3, 12

GCN_SPEC = """
use std.conv (GCN)
graph {
  node paper { x: float[1433], y: class[7] }
  edge cites: paper -> paper
}
model Topics {
  h = relu(GCN(dropout(paper.x, 0.5), cites, 16))
  output topic = GCN(dropout(h, 0.5), cites, 7)
}
train { predict paper.y from topic }
"""

GIN_SPEC = f"""
use std.conv (GIN)
graph {{
  node atom {{ x: float[{ELEMENT_COUNT}] }}
  edge bond: atom -> atom
  global {{ y: class[2] }}
}}
model Molecules {{
  h = atom.x
  repeat {GIN_DEPTH} {{
    h = relu(batch_norm(GIN(h, bond, [{GIN_WIDTH}, {GIN_WIDTH}])))
  }}
  output activity = linear(pool(h, sum), 2)
}}
train {{
  predict global.y from activity
  split = random(val = 0, test = 0)
}}
"""


class PygGcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = gnn.GCNConv(1433, 16, normalize=False)
        self.second = gnn.GCNConv(16, 7, normalize=False)

    def forward(self, x, index, weight, labels, rows):
        h = self.first(nn.functional.dropout(x), index, weight).relu()
        logits = self.second(nn.functional.dropout(h), index, weight)
        return nn.functional.cross_entropy(logits[rows], labels)


class PygGin(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            gnn.GINConv(gnn.MLP([width, GIN_WIDTH, GIN_WIDTH], norm=None))
            for width in [ELEMENT_COUNT] + [GIN_WIDTH] * (GIN_DEPTH - 1)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(GIN_WIDTH) for _ in self.layers)
        self.head = nn.Linear(GIN_WIDTH, 2)

    def forward(self, h, index, batch, labels):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            h = norm(layer(h, index)).relu()
        logits = self.head(gnn.global_add_pool(h, batch, labels.shape[0]))
        return nn.functional.cross_entropy(logits, labels)


def make_citation_graph(node_count=2708, edge_count=5278):
    index, _ = remove_self_loops(torch.randint(node_count, (2, edge_count)))
    words = (torch.rand(node_count, 1433) < 0.013).float()
    return Data(x=words, edge_index=to_undirected(index), y=torch.randint(7, (node_count,)))


def make_molecule():
    """A random tree of 10 to 40 atoms."""
    children = torch.arange(1, int(torch.randint(10, 41, ())))
    parents = (children - torch.randint(1, 4, children.shape)).clamp(min=0)
    elements = torch.randint(ELEMENT_COUNT, (len(children) + 1,))
    return Data(
        x=torch.eye(ELEMENT_COUNT)[elements],
        edge_index=to_undirected(torch.stack([parents, children])),
        y=torch.randint(2, (1,)),
    )


def time_epoch(run_epoch):
    """Return the median milliseconds of `run_epoch`, which must wait for the device."""
    for _ in range(WARM_UP_EPOCHS):
        run_epoch()
    durations, deadline = [], time.perf_counter() + MEASURED_SECONDS
    while (start := time.perf_counter()) < deadline:
        run_epoch()
        durations.append(time.perf_counter() - start)
    return 1000 * sorted(durations)[len(durations) // 2]


def time_gnnspec(spec_text, data, device, **overrides):
    """Return the step time with and without CUDA graphs, and the CUDA graph count."""
    with tempfile.TemporaryDirectory() as directory:
        spec = Path(directory) / "model.gnn"
        spec.write_text(spec_text, encoding="utf-8")
        program = check_trainable(spec, {name: str(value) for name, value in overrides.items()})
        setup = build_training_setup(program, load_training_data(program, data), seed=0)
    with open_trainer(setup, device=device) as trainer:
        epochs, default_runner, durations = count(1), trainer.step_runner, []
        eager_runner = StepRunner(trainer.evaluator, trainer.optimizer, Communicator())
        for trainer.step_runner in (default_runner, eager_runner):
            duration = time_epoch(lambda: trainer.train_epoch(next(epochs), lr_scale=1.0))
            durations.append(duration / trainer.task.calls_per_epoch)
    return *durations, getattr(default_runner, "graph_count", 0)


def time_pyg(model, load_batches, batch_count):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    def run_epoch():
        total = 0
        for arguments in load_batches():
            optimizer.zero_grad()
            loss = model(*arguments)
            loss.backward()
            optimizer.step()
            total = total + loss.detach()
        return total.item()

    return time_epoch(run_epoch) / batch_count


def time_compiled_pyg(model, batches):
    """Return None, after printing the error, if PyG fails under `torch.compile`."""
    try:
        return time_pyg(torch.compile(model, mode="reduce-overhead"), lambda: batches, len(batches))
    except RuntimeError:
        traceback.print_exc(limit=-3)
        return None


def format_row(name, gnnspec_result, loader, eager, compiled):
    captured, uncaptured, graph_count = gnnspec_result
    durations = (captured, uncaptured, loader, eager, compiled)
    return [
        name,
        *("-" if duration is None else f"{duration:.3f}" for duration in durations),
        *("-" if peer is None else f"{peer / captured:.1f}x" for peer in (eager, compiled)),
        str(graph_count),
    ]


def benchmark_gcn(device, with_compile):
    data = make_citation_graph()
    result = time_gnnspec(GCN_SPEC, data, device)
    index, weight = gnn.conv.gcn_conv.gcn_norm(data.edge_index, num_nodes=data.num_nodes)
    rows = torch.arange(data.num_nodes * 8 // 10)
    batches = [[x.to(device) for x in (data.x, index, weight, data.y[rows], rows)]]
    model = PygGcn().to(device)
    eager = time_pyg(model, lambda: batches, 1)
    compiled = time_compiled_pyg(model, batches) if with_compile else None
    return format_row("GCN, 2,708 nodes", result, None, eager, compiled)


def benchmark_gin(batch_size, device, with_compile):
    molecules = [make_molecule() for _ in range(batch_size * BATCHES_PER_EPOCH)]
    result = time_gnnspec(GIN_SPEC, molecules, device, batch=batch_size)
    loader = DataLoader(molecules, batch_size, shuffle=True)

    def load_batches():
        for batch in loader:
            tensors = batch.x, batch.edge_index, batch.batch, batch.y
            yield [x.to(device, non_blocking=True) for x in tensors]

    batches, model = list(load_batches()), PygGin().to(device)
    with_loader = time_pyg(model, load_batches, len(batches))
    eager = time_pyg(model, lambda: batches, len(batches))
    # Only the row counts are dynamic, so one compilation serves every batch size.
    for x, index, batch, labels in batches:
        for tensor, axis in ((x, 0), (index, 1), (batch, 0), (labels, 0)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
    compiled = time_compiled_pyg(model, batches) if with_compile else None
    return format_row(f"GIN, {batch_size} molecules", result, with_loader, eager, compiled)


def run_training_benchmark(device="cuda", with_compile=True):
    """Return a header row and one row per workload, as lists of strings."""
    torch.manual_seed(0)
    header = ["ms per step", "gnnspec", "uncaptured", "PyG loader", "PyG eager", "PyG compiled"]
    return [
        [*header, "vs eager", "vs compiled", "CUDA graphs"],
        benchmark_gcn(device, with_compile),
        *(benchmark_gin(batch_size, device, with_compile) for batch_size in BATCH_SIZES),
    ]


if __name__ == "__main__":
    print_table(run_training_benchmark())
