"""The PyG baseline of `benchmarks.database_epoch`. It requires pyg-lib, in any interpreter."""

import sys
import time
from pathlib import Path

from benchmarks.pyg_compatibility import torch_geometric

import pandas as pd
import torch

WIDTH, BATCH_SIZE, FANOUTS = 64, 256, (32, 8)
SETTINGS = [(0, 2), (1, 1), (1, 2), (2, 1)]
"""Pairs of loader worker count and thread count. The fastest is reported."""
BUYER, INVOICE = ("invoices", "buyer", "customers"), ("lines", "invoice", "invoices")


def to_seconds(dates):
    return torch.tensor(pd.to_datetime(dates).to_numpy("datetime64[s]").astype("int64"))


def standardize_columns(frame):
    values = torch.tensor(frame.to_numpy("float32"))
    return (values - values.mean(0)) / values.std(0)


def load_graph(directory):
    """Return the graph, and the customer, the time and the label of each training row."""
    database, graph = directory / "retail_database", torch_geometric.data.HeteroData()
    customers = pd.read_csv(database / "customers.csv", index_col="customer_id")
    invoices = pd.read_csv(database / "invoices.csv", index_col=0, dtype={"invoice_no": str})
    lines = pd.read_parquet(database / "invoice_lines.parquet")
    task = pd.read_csv(directory / "retail_tasks" / "buys.csv").query("split == 'train'")
    buyers = torch.tensor(customers.index.get_indexer(invoices.customer_id))
    line_invoices = torch.tensor(invoices.index.get_indexer(lines.invoice_no))
    graph["customers"].x = torch.tensor(customers.country.factorize()[0])
    graph["customers"].time = torch.zeros(len(customers), dtype=torch.int64)
    graph["invoices"].x = standardize_columns(invoices[["cancelled"]])
    graph["invoices"].time = to_seconds(invoices.invoice_date)
    graph["lines"].x = standardize_columns(lines[["quantity", "unit_price"]])
    graph["lines"].time = graph["invoices"].time[line_invoices]
    for edge_type, parents in ((BUYER, buyers), (INVOICE, line_invoices)):
        edge_index = torch.stack([torch.arange(len(parents)), parents])
        graph[edge_type].edge_index = edge_index[:, parents >= 0]
    seeds = torch.tensor(customers.index.get_indexer(task.customer_id))
    return graph, seeds, to_seconds(task.time), torch.tensor(task.buys.to_numpy("float32"))


class GraphSage(torch.nn.Module):
    """Each layer runs only on the edge type that its result needs."""

    def __init__(self, country_count):
        super().__init__()
        self.countries = torch.nn.Embedding(country_count, WIDTH)
        self.line_encoder = torch.nn.Linear(2, WIDTH)
        self.invoice_encoder = torch.nn.Linear(2, WIDTH)
        self.to_invoices = torch_geometric.nn.SAGEConv(WIDTH, WIDTH)
        self.to_customers = torch_geometric.nn.SAGEConv(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, 1)

    def forward(self, batch):
        invoices = batch["invoices"]
        days = (batch["customers"].seed_time[invoices.batch] - invoices.time) / 86400
        x = self.invoice_encoder(torch.cat([invoices.x, days.log1p()[:, None]], 1)).relu()
        lines = self.line_encoder(batch["lines"].x).relu()
        x = self.to_invoices((lines, x), batch[INVOICE].edge_index).relu()
        x = self.to_customers((x, self.countries(batch["customers"].x)), batch[BUYER].edge_index)
        return self.head(x.relu())[:, 0]


def measure_epoch(graph, seeds, times, labels, worker_count, thread_count):
    torch.set_num_threads(thread_count)
    loader = torch_geometric.loader.NeighborLoader(
        graph,
        {BUYER: [FANOUTS[0], 0], INVOICE: [0, FANOUTS[1]]},
        input_nodes=("customers", seeds),
        input_time=times,
        time_attr="time",
        temporal_strategy="last",
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )
    model, durations = GraphSage(int(graph["customers"].x.max()) + 1), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(3):
        start = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            batch_labels = labels[batch["customers"].input_id]
            torch.binary_cross_entropy_with_logits(model(batch), batch_labels).mean().backward()
            optimizer.step()
        durations.append(time.perf_counter() - start)
    return min(durations)


if __name__ == "__main__":
    inputs = load_graph(Path(sys.argv[1]))
    print(min(measure_epoch(*inputs, *setting) for setting in SETTINGS))
