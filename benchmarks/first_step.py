"""Measures the first training step of a new process: its time with a cold and a warm kernel
cache, and its peak memory against PyG's. Linux only.

python -m benchmarks.first_step facebook:100
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks.workloads import GEOMETRIC_LAYERS, GRAPHS, LAYERS

POTENTIALS = ("SchNet", "PaiNN")
"""Models that train on forces, with a batch of 32 molecules instead of the workload."""


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def build_step(name, graphs, layer, width, setting):
    from benchmarks import forces
    from benchmarks.pytorch import build_gnnspec_calls, build_pyg_calls, compile_network

    if layer in POTENTIALS:
        with tempfile.TemporaryDirectory() as directory:
            model = forces.compile_potential(Path(directory), layer)
        feed = forces.make_feed(32, 9, 1.3)
        return lambda: forces.run_training_step(model, list(model.parameters()), feed)
    if setting == "gnnspec":
        calls = build_gnnspec_calls(name, graphs, compile_network(layer, graphs[0], width))
    else:
        calls = build_pyg_calls(name, graphs, layer, width, setting)[1]
    return lambda: calls[0]().square().mean().backward()


def measure_first_step(name, layer, width, setting):
    """Return the seconds to compile and run one step, and the peak MB that a second step adds."""
    import benchmarks.forces
    import benchmarks.pytorch  # noqa: F401 (imports are not timed)
    from gnnspec.kernels import force_kernels
    from gnnspec.kernels.cpu.memory import trim_pool

    warnings.simplefilter("ignore")
    graphs, start_time = GRAPHS[name](), time.perf_counter()
    run_step = build_step(name, graphs, layer, width, setting)
    with force_kernels(True):
        run_step()
        seconds = time.perf_counter() - start_time
        # Exclude compiler memory: release free heap pages to the OS, then reset the peak RSS.
        trim_pool(0)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        baseline_memory = read_memory_megabytes("VmRSS")
        run_step()
    return seconds, read_memory_megabytes("VmHWM") - baseline_memory


def measure_in_subprocess(cache, *arguments):
    code = f"from benchmarks.first_step import *; print(*measure_first_step{arguments})"
    environment = os.environ | {"GNNSPEC_CACHE": cache}
    return map(
        float, subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help=f"GRAPH[:WIDTH], from {', '.join(GRAPHS)}")
    parser.add_argument("--layers", nargs="+", default=(*LAYERS, *GEOMETRIC_LAYERS, *POTENTIALS))
    parser.add_argument("--pyg", nargs="*", default=("edges", "compile"))
    options = parser.parse_args()
    name, _, width = options.workload.partition(":")
    pyg_heading = f"PyG {' / '.join(options.pyg)}".strip() + ", MB"
    print(f"| Layer | Cold cache, s | Warm cache, s | Peak MB | {pyg_heading} | Memory ratio |")
    print("|---|---|---|---|---|---|")
    for layer in options.layers:
        with tempfile.TemporaryDirectory() as cache:
            arguments = cache, name, layer, int(width or 64)
            (cold_seconds, _), (cached_seconds, gnnspec_memory) = (
                measure_in_subprocess(*arguments, "gnnspec") for _ in range(2)
            )
            settings = options.pyg if layer in LAYERS else ()
            pyg_memory = [[*measure_in_subprocess(*arguments, setting)][1] for setting in settings]
        pyg_column = " / ".join(f"{size:,.0f}" for size in pyg_memory)
        ratio = f"{gnnspec_memory / min(pyg_memory):.0%}" if pyg_memory else ""
        print(
            f"| {layer} | {cold_seconds:.1f} | {cached_seconds:.2f} | {gnnspec_memory:,.0f}"
            f" | {pyg_column} | {ratio} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
