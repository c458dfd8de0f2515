"""Compiles layers' Triton kernels ahead of time, and prints their register and spill counts.

It needs no GPU. It runs as a process of its own, since the interpreter mode is set at import.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_workloads import render_gpu_spec
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.passes import optimize_program
from gnnspec.compiler.passes.fusion.kernels import partition_kernels
from gnnspec.compiler.passes.fusion.outlining import outline_region
from gnnspec.compiler.passes.fusion.regions import Region
from gnnspec.kernels.specialization import Specialization
from gnnspec.kernels.triton.compilation import compile_for_target
from gnnspec.kernels.triton.launch import TritonKernel
from gnnspec.kernels.triton.precision import Precision

LAYERS = ("GCN", "GATv2", "EdgeConv")
ARCHITECTURES = (80, 90)


def list_kernels(spec_path):
    """The forward and backward kernels of each region."""
    kernels = []

    def plan_kernel(spec):
        dtypes = {
            x: torch.bool if x.type.dtype == "bool" else torch.float32 for x in spec.arguments
        }
        kernels.append(TritonKernel(spec, Precision(), dtypes, torch.device("cpu")))
        return kernels[-1]

    for unit in partition_kernels(optimize_program(check_file(spec_path)))[1]:
        if isinstance(unit, Region):
            needs_grad = tuple(
                x.is_tensor and not x.static and x.op != "input" for x in unit.inputs
            )
            specialization = Specialization(outline_region(unit), None, plan_kernel)
            specialization.get_backward_kernel(needs_grad, (True,) * len(unit.outputs))
    return kernels


def measure_resources(text, types, warp_count, architecture, directory):
    compiled = compile_for_target(text, types, warp_count, GPUTarget("cuda", architecture, 32))
    (path := directory / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"registers": int(usage[1]), "stack_bytes": int(usage[2])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=1)
    options, sources = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for layer in options.layers:
            path = directory / "model.gnn"
            path.write_text(render_gpu_spec(layer, options.width, options.depth))
            for kernel in list_kernels(path):
                for stage, stage_sources in kernel.stages:
                    for source in stage_sources:
                        key = source.text, kernel.list_parameter_types(source), source.warp_count
                        sources[key] = {"layer": layer, "kind": stage.kind}
        for key, record in sources.items():
            for architecture in ARCHITECTURES:
                usage = measure_resources(*key, architecture, directory)
                print(json.dumps(record | usage | {"architecture": architecture}), flush=True)


if __name__ == "__main__":
    main()
