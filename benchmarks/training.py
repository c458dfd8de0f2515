"""GCN on Cora for 200 epochs: `gnnspec train` against PyG scripts that only train.

python -m benchmarks.training
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SPEC, CORA = ROOT / "examples/cora/gcn.gnn", ROOT.parent / "shared/data/cora"


def train_pyg(sparse_words):
    """Train with a cached CSR adjacency and fused Adam. `sparse_words` also uses CSR features."""
    import benchmarks.pyg_compatibility

    import numpy as np
    import pyarrow.parquet as pq
    import torch
    from torch.nn.functional import cross_entropy, dropout, normalize
    from torch_geometric.nn import GCNConv
    from torch_geometric.utils import to_torch_csr_tensor, to_undirected

    nodes = pq.read_table(CORA / "nodes.parquet")
    words = nodes["words"].combine_chunks().flatten().to_numpy().reshape(len(nodes), -1)
    x, y = normalize(torch.tensor(words).float(), p=1), torch.tensor(nodes["label"].to_numpy())
    split = nodes["split"].to_numpy()
    train, val, test = (
        torch.tensor(split == split_name) for split_name in ("train", "val", "test")
    )
    edges = np.loadtxt(CORA / "edges.csv", np.int64, delimiter=",", skiprows=1).T
    adjacency = to_torch_csr_tensor(to_undirected(torch.tensor(edges)))
    x = x.to_sparse_csr() if sparse_words else x
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([GCNConv(1433, 16, cached=True), GCNConv(16, 7, cached=True)])
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01, weight_decay=5e-4, fused=True)

    def forward(training):
        h = dropout(x.values() if sparse_words else x, 0.5, training)
        if sparse_words:
            h = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), h, x.shape)
        return layers[1](dropout(layers[0](h, adjacency).relu(), 0.5, training), adjacency)

    start_time, best = time.perf_counter(), (0, 0)
    for _ in range(200):
        optimizer.zero_grad()
        cross_entropy(forward(True)[train], y[train]).backward()
        optimizer.step()
        with torch.no_grad():
            correct = (forward(False).argmax(1) == y).float()
        if correct[val].mean() > best[0]:
            best = correct[val].mean(), correct[test].mean()
    return time.perf_counter() - start_time, float(best[1])


def train_gnnspec():
    from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
    from gnnspec.training.trainer import open_trainer

    program = check_trainable(SPEC, {})
    with open_trainer(
        build_training_setup(program, load_training_data(program, CORA), seed=0)
    ) as trainer:
        start_time = time.perf_counter()
        trainer.fit()
        return time.perf_counter() - start_time, trainer.compute_metrics()["test"]["accuracy"]


def time_process(*arguments, python=sys.executable):
    start_time = time.perf_counter()
    result = subprocess.run([python, *arguments], cwd=ROOT, capture_output=True, check=True)
    return time.perf_counter() - start_time, result.stdout


def run_in_subprocess(call):
    process_seconds, output = time_process(
        "-c", f"from benchmarks.training import *; print(*{call})"
    )
    return process_seconds, *map(float, output.split())


def main():
    _, loop_seconds, accuracy = run_in_subprocess("train_gnnspec()")
    with tempfile.TemporaryDirectory() as run:
        process_seconds, _ = time_process("-m", "gnnspec", "train", SPEC, "--data", CORA, "-o", run)
    print(f"{'':<30}{'training loop':>16}{'process':>16}  test accuracy")
    print(f"{'gnnspec':<30}{loop_seconds:>14.2f} s{process_seconds:>14.2f} s  {accuracy:.3f}")
    for name, sparse in (("PyG", False), ("PyG, CSR features", True)):
        pyg_process_seconds, pyg_loop_seconds, accuracy = run_in_subprocess(f"train_pyg({sparse})")
        pairs = (pyg_loop_seconds, loop_seconds), (pyg_process_seconds, process_seconds)
        cells = "".join(
            f"({pyg_seconds / gnnspec_seconds:.1f}x) {pyg_seconds:.2f} s".rjust(16)
            for pyg_seconds, gnnspec_seconds in pairs
        )
        print(f"{name:<30}{cells}  {accuracy:.3f}")


if __name__ == "__main__":
    main()
