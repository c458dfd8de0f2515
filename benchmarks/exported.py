"""Benchmarks exported models in ONNX Runtime against PyG's export of the same network.

python -m benchmarks.exported molecule cora 37700x578000
"""

import argparse
import contextlib
import io
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import torch

import gnnspec
from benchmarks import pyg_nets
from benchmarks.pytorch import compile_network, format_numbers
from benchmarks.workloads import (
    GRAPHS,
    LAYERS,
    compute_geometric_mean,
    generate_heavy_tailed_graph,
    measure_min_time,
)
from gnnspec.runtime import Predictor


def build_session_call(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {x.name: feed[x.name] for x in session.get_inputs()})


def build_pyg_call(layer, graph, width, directory):
    names = ["x", "index", "m", "batch"]
    path = directory / f"pyg-{layer}-{width}-{graph.x.shape[1]}.onnx"
    if not path.exists():
        model = pyg_nets.Net(layer, graph, width, prepared=False).eval()
        sample = pyg_nets.build_arguments(
            layer, GRAPHS["molecule" if graph.pooled else "cora"]()[0], False
        )
        dynamic = torch.export.Dim.AUTO
        shapes = [{0: dynamic}, {1: dynamic}, {0: dynamic}, {0: dynamic}]
        torch.onnx.export(
            model, sample, path, input_names=names, dynamic_shapes=shapes, verbose=False
        )
    arguments = pyg_nets.build_arguments(layer, graph, prepared=False)
    return build_session_call(
        path, {name: x.numpy() for name, x in zip(names, arguments, strict=True)}
    )


def load_graph(name):
    if name in GRAPHS:
        return GRAPHS[name]()[0]
    return generate_heavy_tailed_graph(*map(int, name.split("x")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="+",
        help=f"GRAPH[:WIDTH], with NODESxEDGES or one of {', '.join(GRAPHS)}",
    )
    parser.add_argument("--layers", nargs="+", default=LAYERS)
    parser.add_argument("--export-cache", type=Path, help="cache directory for PyG's ONNX exports")
    parser.add_argument("--no-pyg", action="store_true", help="skip the PyG baseline")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    print("| Graph | Width | Layer | Raw / prepared | PyG | Speedup |\n|---|---|---|---|---|---|")
    for workload in options.workloads:
        name, _, width = workload.partition(":")
        graph, width, ratios = load_graph(name), int(width or 64), []
        for layer in options.layers:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory) / "gnnspec.onnx"
                with contextlib.redirect_stderr(io.StringIO()):
                    gnnspec.export(compile_network(layer, graph, width), path)
                gnnspec_times = [measure_min_time(build_session_call(path, graph.build_feed()))]
                predictor = Predictor(path, threads=torch.get_num_threads())
                gnnspec_times.append(
                    measure_min_time(partial(predictor, predictor.prepare(graph.build_feed())))
                )
                del predictor
                pyg_times = []
                if not options.no_pyg:
                    export_directory = options.export_cache or Path(directory)
                    export_directory.mkdir(parents=True, exist_ok=True)
                    pyg_times = [
                        measure_min_time(build_pyg_call(layer, graph, width, export_directory))
                    ]
                    ratios.append([pyg_times[0] / time for time in gnnspec_times])
            columns = (
                name,
                width,
                layer,
                format_numbers(gnnspec_times),
                format_numbers(pyg_times),
                format_numbers(ratios[-1] if pyg_times else []),
            )
            print(f"| {' | '.join(map(str, columns))} |", flush=True)
        if ratios:
            means = format_numbers(map(compute_geometric_mean, zip(*ratios, strict=True)))
            print(f"| {name} | {width} | geometric mean | | | {means} |")


if __name__ == "__main__":
    main()
