"""Times layers that are not in the library against hand-written PyTorch, eager and compiled.

python -m benchmarks.papers --nodes 20000 --edges 240000 --width 96
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path

import torch

import gnnspec
from benchmarks.papers_peers import PEERS, Structure
from benchmarks.pytorch import format_numbers
from benchmarks.workloads import (
    EDGE_FEATURES,
    generate_heavy_tailed_graph,
    time_inference_and_training,
)
from gnnspec.kernels import expect_call_count

RELATION_COUNT = 120


def compile_layer(layer, width):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(Path(__file__).with_suffix(".gnn"), directory)
        path = Path(directory) / "net.gnn"
        path.write_text(f"""
            use papers ({layer})
            graph {{
              node v {{ x: float[{width}] }}
              edge e: v -> v {{ kind: class[{RELATION_COUNT}], x: float[{EDGE_FEATURES}] }}
            }}
            model Net {{ output y = {layer}(v.x, e, e.kind, e.x) }}
        """)
        return gnnspec.compile(path)


def build_calls(layer, node_count, edge_count, width):
    """Returns the model, and one callable for gnnspec and for each peer configuration."""
    torch.manual_seed(0)
    graph, model = generate_heavy_tailed_graph(node_count, edge_count), compile_layer(layer, width)
    feed = {name: torch.from_numpy(x) for name, x in graph.build_feed().items()}
    kinds = feed["e.kind"] = torch.randint(RELATION_COUNT, (len(graph.edge_x),))
    # As in a hidden layer, the input needs a gradient.
    x = feed["v.x"] = torch.randn(node_count, width, requires_grad=True)
    prepared_feed = model.prepare(feed)
    weights = [model.get_parameter(weight.name) for weight in model.program.weights.values()]

    def run_peer(structure, z):
        return PEERS[layer](x, z, structure, iter(weights))

    edges, csr = (Structure(feed["e.index"], kinds, node_count, flag) for flag in (False, True))
    z, compiled_peer = feed["e.x"][edges.order], torch.compile(run_peer)
    return model, {
        "gnnspec": lambda: model(prepared_feed)["y"],
        "eager": lambda: run_peer(csr, z),
        "compile": lambda: compiled_peer(edges, z),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=PEERS)
    parser.add_argument("--peers", nargs="+", default=["eager", "compile"])
    for name, default in (("nodes", 20_000), ("edges", 240_000), ("width", 96)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Layer | gnnspec | {' | '.join(options.peers)} | Speedup |")
    print("|---" * (3 + len(options.peers)) + "|")
    for layer in options.layers:
        torch.compiler.reset()
        model, calls = build_calls(layer, options.nodes, options.edges, options.width)
        with expect_call_count(100_000):
            with torch.no_grad():
                expected = calls["eager"]()
                tolerance = 1e-4 * expected.abs().max().item()
                torch.testing.assert_close(calls["gnnspec"](), expected, rtol=0, atol=tolerance)
            gnnspec_times, *peer_times = (
                time_inference_and_training(model, [calls[name]])
                for name in ("gnnspec", *options.peers)
            )
        ratios = [min(times[mode] for times in peer_times) / gnnspec_times[mode] for mode in (0, 1)]
        cells = map(format_numbers, (gnnspec_times, *peer_times, ratios))
        print(f"| {layer} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
