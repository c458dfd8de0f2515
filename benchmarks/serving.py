"""Latency and throughput of `gnnspec serve`, and throughput of `gnnspec predict` on molecules.

    python -m benchmarks.serving node
    python -m benchmarks.serving molecules --count 100000
    python -m benchmarks.serving predict --count 100000 --baseline CHECKOUT

Servers bind 127.0.0.1. Each load test stops after `--count` requests or `--timeout` seconds.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv, parquet

ROOT = Path(__file__).resolve().parents[1]
HOST = "127.0.0.1"
ESOL = ROOT.parent / "shared" / "data" / "esol" / "delaney-processed.csv"
ESOL_TARGET = "measured log solubility in mols per litre"
NODE_SPEC = """use std.conv (GCN)
graph {
  node nodes { x: float[32], label: class }
  edge edges: nodes -- nodes
}
model TwoLayers {
  output scores = GCN(relu(GCN(nodes.x, edges, 64)), edges, classes(nodes.label))
}
train { predict nodes.label from scores  epochs = 2 }
"""
CHAINS = ("", "C", "CC", "CCC", "OC", "NC", "FC", "ClC", "N#CC", "CC(=O)", "COC", "CSC")


def start_command(*arguments, checkout=ROOT, **options):
    command = [sys.executable, "-m", "gnnspec", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return psutil.Popen(command, cwd=checkout, env=environment, text=True, **options)


def run_command(*arguments, checkout=ROOT):
    """Return the wall time, and the CPU time and peak resident bytes of the process tree."""
    start, peak_bytes, cpu_times = time.perf_counter(), 0, {}
    with start_command(*arguments, checkout=checkout, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, sample_process_tree(process, cpu_times))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"`gnnspec {arguments[0]}` failed")
    return time.perf_counter() - start, sum(cpu_times.values()), peak_bytes


def sample_process_tree(root, cpu_times):
    """Update `cpu_times`, keyed by process id, and return the total resident bytes."""
    resident_bytes = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            cpu_times[process.pid] = sum(process.cpu_times()[:2])
            resident_bytes += process.memory_info().rss
    return resident_bytes


@contextmanager
def start_server(*arguments):
    with start_command("serve", *arguments, "--port", 0, stdout=subprocess.PIPE) as server:
        try:
            yield server, int(server.stdout.readline().split(";")[0].rpartition(":")[2])
        finally:
            server.terminate()


async def send_requests(port, bodies, client_count, timeout, on_reply):
    """Send each body once over keep-alive connections, with a minimal low-overhead client."""
    pending, deadline = enumerate(bodies), time.perf_counter() + timeout

    async def run_client():
        reader, writer = await asyncio.open_connection(HOST, port)
        for index, body in pending:
            content, start = json.dumps(body).encode(), time.perf_counter()
            if start > deadline:
                break
            head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(content)}\r\n"
            writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + content)
            header = await reader.readuntil(b"\r\n\r\n")
            length = int(header.lower().split(b"content-length:")[1].split()[0])
            reply = json.loads(await reader.readexactly(length))
            on_reply(index, int(header.split()[1]), reply, time.perf_counter() - start)
        writer.close()

    async with asyncio.timeout(timeout + 60):
        await asyncio.gather(*(run_client() for _ in range(client_count)))


def write_graph(directory, edge_count):
    rng, node_count = np.random.default_rng(0), edge_count // 10
    directory.mkdir()
    features = pa.FixedSizeListArray.from_arrays(rng.normal(size=node_count * 32).astype("f4"), 32)
    nodes = {"id": np.arange(node_count), "x": features, "label": rng.integers(7, size=node_count)}
    parquet.write_table(pa.table(nodes), directory / "nodes.parquet")
    src, dst = rng.integers(node_count, size=(2, edge_count))
    parquet.write_table(pa.table({"src": src, "dst": dst}), directory / "edges.parquet")
    return node_count


def measure_node_latency(directory, options):
    spec, run, graph = directory / "model.gnn", directory / "run", directory / "graph"
    spec.write_text(NODE_SPEC)
    write_graph(directory / "small", 10_000)
    run_command("train", spec, "--data", directory / "small", "-o", run, "-q")
    node_count = write_graph(graph, options.edges)
    run_command("predict", run, "--data", graph, "-o", directory / "all.parquet")
    expected = parquet.read_table(directory / "all.parquet")["label_p_0"].to_numpy()
    ids = np.random.default_rng(1).permutation(node_count)[: options.count or 300].tolist()
    latencies, differences, start_times, end_times = [], [], {}, {}

    def record_reply(index, status, reply, seconds):
        latencies.append(seconds * 1000)
        differences.append(abs(reply["predictions"][0]["label_p_0"] - expected[ids[index]]))

    with start_server(run, "--data", graph, *["--on-demand"] * options.on_demand) as (server, port):
        sample_process_tree(server, start_times)
        bodies = ({"ids": [node]} for node in ids)
        asyncio.run(send_requests(port, bodies, 1, options.timeout, record_reply))
        sample_process_tree(server, end_times)
    cpu_milliseconds = (sum(end_times.values()) - sum(start_times.values())) * 1000
    print(
        f"{len(latencies)} distinct nodes of {options.edges:,} edges: median "
        f"{np.median(latencies):.2f} ms, p99 {np.quantile(latencies, 0.99):.2f} ms, server CPU "
        f"{cpu_milliseconds / len(latencies):.2f} ms each; largest difference from the full "
        f"graph {max(differences):.1e}"
    )


def generate_smiles(count):
    """Return distinct SMILES: ESOL molecules with two chains prepended to an aliphatic carbon."""
    smiles = [text.strip() for text in csv.read_csv(ESOL)["smiles"].to_pylist()]
    cores = [text for text in smiles if text.startswith(("CC", "CO", "CN", "Cc"))]
    links = ("", "C", "CC", "COC", "CNC", "CSC", "C(C)", "C(O)", "C(F)", "C(N)", "C(Cl)", "C(=O)")
    variants = {
        a + b + c + core for a in CHAINS for b in links for c in links[:4] for core in cores
    }
    if count > len(variants):
        raise SystemExit(f"--count is limited to {len(variants):,}")
    return np.random.default_rng(0).permutation(sorted(variants))[:count].tolist()


def train_molecule_model(directory, checkout=ROOT):
    """Train the checkout's own `init` model for one epoch. Speed does not depend on weights."""
    spec, run = directory / "model.gnn", directory / "run"
    run_command("init", ESOL, "-o", spec, "--predict", ESOL_TARGET, checkout=checkout)
    run_command(
        "train", spec, "--data", ESOL, "-o", run, "-q", "--set", "epochs=1", checkout=checkout
    )
    return run


def measure_molecule_throughput(directory, options):
    smiles = generate_smiles(options.count or 100_000)
    run = options.run or train_molecule_model(directory)
    statuses, resident_megabytes, start_times, end_times = [], [], {}, {}

    def record_reply(index, status, reply, seconds):
        statuses.append(status)
        if len(statuses) % max(len(smiles) // 10, 1) == 0:
            resident_megabytes.append(sample_process_tree(server, end_times) >> 20)

    with start_server(run) as (server, port):
        sample_process_tree(server, start_times)
        start, bodies = time.perf_counter(), ({"smiles": [text]} for text in smiles)
        asyncio.run(send_requests(port, bodies, 32, options.timeout, record_reply))
        seconds = time.perf_counter() - start
        sample_process_tree(server, end_times)
    cpu_milliseconds = (sum(end_times.values()) - sum(start_times.values())) * 1000
    print(
        f"{len(statuses):,} requests from 32 clients: {len(statuses) / seconds:,.0f} a second, "
        f"{len(statuses) - statuses.count(200)} errors, server CPU "
        f"{cpu_milliseconds / len(statuses):.2f} ms each; resident MiB {resident_megabytes}"
    )


def measure_predict_throughput(directory, options):
    smiles = generate_smiles(options.count or 100_000)
    csv.write_csv(pa.table({"smiles": smiles}), data := directory / "molecules.csv")
    for name, checkout in (("current", ROOT), ("baseline", options.baseline)):
        if checkout:
            (directory / name).mkdir()
            run = train_molecule_model(directory / name, checkout.resolve())
            arguments = ("predict", run, "--data", data, "-o", directory / name / "out.csv")
            seconds, cpu_seconds, peak_bytes = run_command(*arguments, checkout=checkout.resolve())
            print(
                f"{name}: {len(smiles):,} SMILES in {seconds:.1f} s, CPU {cpu_seconds:.1f} s, "
                f"peak {peak_bytes >> 20} MiB"
            )


def main():
    measurements = {
        "node": measure_node_latency,
        "molecules": measure_molecule_throughput,
        "predict": measure_predict_throughput,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--count", type=int, help="requests or molecules")
    parser.add_argument("--edges", type=int, default=1_000_000)
    parser.add_argument("--on-demand", action="store_true", help="passed to `serve`")
    parser.add_argument("--timeout", type=float, default=300, help="seconds of one load test")
    parser.add_argument("--run", type=Path, help="a molecule model to serve instead of a new one")
    parser.add_argument("--baseline", type=Path, help="another checkout to compare `predict` with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measurements[options.measurement](Path(directory), options)


if __name__ == "__main__":
    main()
