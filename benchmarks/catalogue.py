"""Benchmarks each model in specs/ against its PyG equivalent, in PyTorch and in ONNX Runtime.

python -m benchmarks.catalogue gcn hgt --export-cache /tmp/pyg-exports
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import gnnspec
from benchmarks.catalogue_inputs import PeerInputs, generate_feeds
from benchmarks.catalogue_peers import CLASSES, FEATURES, PEERS
from benchmarks.exported import build_session_call
from benchmarks.pytorch import format_numbers
from benchmarks.workloads import compute_mean_square, measure_min_time, time_inference_and_training
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.kernels import expect_call_count

DEEP_MODELS = ("deepgcn", "highway_gcn", "concat_skip", "gcnii")


def compile_spec(name):
    spec = SPECS_DIRECTORY / f"{name}.gnn"
    has_words = "words:" in spec.read_text(encoding="utf-8")
    return gnnspec.compile(spec, **{"features": FEATURES, "classes": CLASSES} if has_words else {})


def time_in_pytorch(model, calls, warmup_count=1):
    return time_inference_and_training(
        model, calls, warmup_count, lambda outputs: sum(map(compute_mean_square, outputs))
    )


def time_gnnspec(model, feeds):
    """Time the PyTorch module.

    The time excludes preparing a single graph, and includes validating and indexing a batch.
    """
    feeds = [model.prepare(feeds[0])] if len(feeds) == 1 else feeds
    target_outputs = [target.output for target in model.program.targets]
    with expect_call_count(100_000):
        return time_in_pytorch(
            model, [lambda f=f: map(model(f).get, target_outputs) for f in feeds], 2
        )


def time_peer(peer, feeds):
    """Return the minimum times over PyG's edge-list and CSR adjacency formats."""

    def time_adjacency_format(csr):
        if len(feeds) == 1:
            cached_inputs = PeerInputs(feeds[0], csr)
            return time_in_pytorch(peer, [lambda: [peer(cached_inputs)]])
        return time_in_pytorch(peer, [lambda f=f: [peer(PeerInputs(f, csr))] for f in feeds])

    probe = PeerInputs(feeds[0])
    with torch.no_grad():
        peer(probe)
    return np.min(
        [time_adjacency_format(csr) for csr in (False, True)[: 1 + probe.supports_csr]], axis=0
    )


class PositionalAdapter(torch.nn.Module):
    def __init__(self, peer, feed, names):
        super().__init__()
        self.peer, self.names = peer, names
        self.counts = {name: int(x) for name, x in feed.items() if name.endswith(".count")}

    def forward(self, *tensors):
        return self.peer(PeerInputs(dict(zip(self.names, tensors, strict=True)) | self.counts))


def export_peer(name, feed, directory):
    """Yield a session call for each of PyTorch's two exporters that is correct on `feed`."""
    torch.manual_seed(0)
    tensors = PeerInputs(feed).get_export_tensors()
    module = PositionalAdapter(PEERS[name](), feed, list(tensors)).eval()
    sample, arrays = tuple(tensors.values()), {key: x.numpy() for key, x in tensors.items()}
    with torch.no_grad():
        expected = module(*sample).numpy()
    for dynamo in (True, False):
        path = directory / f"{name}-{'dynamo' if dynamo else 'traced'}.onnx"
        failure_path = path.with_suffix(".failed")
        if failure_path.exists():
            continue
        try:
            if not path.exists():
                options = {"input_names": list(tensors), "dynamo": dynamo, "opset_version": 18}
                with contextlib.redirect_stderr(io.StringIO()):
                    torch.onnx.export(module, sample, path, verbose=False, **options)
            call = build_session_call(path, arrays)
            np.testing.assert_allclose(call()[0], expected, rtol=1e-3, atol=1e-3)
        except Exception as error:  # Exporter and runtime errors share no narrower base class.
            failure_path.write_text(str(error), encoding="utf-8")
        else:
            yield call


def time_exports(name, model, feed, directory):
    """Time both ONNX models, passing the unindexed edge list on every call."""
    with contextlib.redirect_stderr(io.StringIO()):
        gnnspec.export(model, directory / "gnnspec.onnx")
    prepared_feed = model.prepare(feed)  # Adds zero-initialised state inputs.
    inputs = {i.name: np.asarray(prepared_feed[i.name]) for i in model.interface.inputs}
    gnnspec_time = measure_min_time(build_session_call(directory / "gnnspec.onnx", inputs))
    pyg_times = (measure_min_time(call) for call in export_peer(name, feed, directory))
    return gnnspec_time, min(pyg_times, default=None)


def count_parameters(model):
    return sum(weight.numel() for weight in model.parameters())


def benchmark_model(name, directory):
    torch.manual_seed(0)
    model, peer = compile_spec(name), PEERS[name]()
    feeds = [{key: torch.as_tensor(x) for key, x in feed.items()} for feed in generate_feeds(model)]
    gnnspec_times, pyg_times = time_gnnspec(model, feeds), time_peer(peer, feeds)
    onnx_time, pyg_onnx_time = time_exports(name, model, feeds[0], directory)
    return [
        f"`{name}`",
        format_numbers([count_parameters(model), count_parameters(peer)]),
        format_numbers(gnnspec_times),
        format_numbers(pyg_times),
        " / ".join(f"{ratio:.1f}" for ratio in pyg_times / gnnspec_times),
        format_numbers([onnx_time]),
        format_numbers([pyg_onnx_time]) if pyg_onnx_time else "fails",
        f"{pyg_onnx_time / onnx_time:.1f}" if pyg_onnx_time else "",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=sorted(PEERS))
    parser.add_argument("--export-cache", type=Path, help="cache directory for PyG's ONNX exports")
    parser.add_argument("--deep", action="store_true", help="time compilation at 64 layers")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch._C._jit_set_onnx_log_output_stream("stderr")  # A failed trace prints its full graph.

    if options.deep:
        for name in DEEP_MODELS:
            start = time.perf_counter()
            gnnspec.compile(SPECS_DIRECTORY / f"{name}.gnn", layers=64)
            print(f"{name}: {time.perf_counter() - start:.2f} s")
        return
    print("| Model | Parameters | gnnspec | PyG | Speedup | ONNX | PyG's ONNX | Speedup |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.export_cache or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        for name in options.models:
            print(f"| {' | '.join(benchmark_model(name, directory))} |", flush=True)


if __name__ == "__main__":
    main()
