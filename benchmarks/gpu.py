"""Times inference and a training step on a GPU, against PyG with edges, CSR and `torch.compile`.

One process for each layer compiles in parallel. The processes then run sequentially on the idle
GPU.
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

import gnnspec
from benchmarks.gpu_workloads import GPU_LAYERS, SIZES, generate_feed, render_gpu_spec
from benchmarks.workloads import compute_geometric_mean, compute_mean_square

MODES = ("inference", "training")
COMPILATION_MEMORY_FRACTION = 0.06
"""Compilation needs only the inputs, so a warm-up may run out of memory once it has compiled."""


def compile_model(layer, width):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "net.gnn").write_text(render_gpu_spec(layer, width))
        return gnnspec.compile(path).cuda()


def run_step(model, call, mode, dtype):
    model.train(mode == "training").zero_grad()
    with torch.set_grad_enabled(mode == "training"):
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            output = call()
        if mode == "training":
            compute_mean_square(output.float()).backward()


def measure_step(*step):
    """The median time in ms, and the peak memory in GB. Both are infinite if memory runs out."""
    try:
        run_step(*step)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        times = []
        while len(times) < 2 or (sum(times) < 0.1 and len(times) < 20):
            start = time.perf_counter()
            run_step(*step)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times), torch.cuda.max_memory_allocated() / 1e9
    except torch.OutOfMemoryError:
        return math.inf, math.inf


def build_candidates(layer, size, with_peers):
    """Each candidate is a module, and a function from a feed to a call of that module."""
    model = compile_model(layer, SIZES[size][2])

    def bind_model(feed):
        graph = model.prepare({x.name: feed[x.name] for x in model.interface.inputs})
        return lambda: model(graph)["y"]

    candidates = {"gnnspec": (model, bind_model)}
    if with_peers:
        from benchmarks.gpu_peers import Network, build_arguments
        from benchmarks.pyg_nets import CSR_LAYERS

        peer = Network(layer, SIZES[size][2]).cuda()

        def make_binder(function, csr=False):
            def bind_peer(feed):
                arguments = build_arguments(layer, feed, csr)
                return lambda: function(*arguments)

            return peer, bind_peer

        candidates["edges"] = make_binder(peer)
        candidates["compile"] = make_binder(torch.compile(peer, dynamic=False))
        if layer in CSR_LAYERS:
            candidates["CSR"] = make_binder(peer, csr=True)
    return candidates


def measure_layer(layer, options, barrier, lock):
    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.set_num_threads(1)
    torch.cuda.set_per_process_memory_fraction(COMPILATION_MEMORY_FRACTION)
    dtype = getattr(torch, options.precision)
    try:
        cases = {size: build_candidates(layer, size, options.peers) for size in options.sizes}
        for size, candidates in cases.items():
            for name in {"gnnspec", "compile"} & candidates.keys():
                model, bind = candidates[name]
                for mode in MODES:
                    with suppress(torch.OutOfMemoryError):
                        counts = (100, 1000) if name == "gnnspec" else SIZES[size][:2]
                        run_step(model, bind(generate_feed(*counts)), mode, dtype)
        torch.cuda.empty_cache()
    finally:
        barrier.wait()
    results = {}
    with lock:
        torch.cuda.set_per_process_memory_fraction(1.0)
        for size, candidates in cases.items():
            for name, (model, bind) in candidates.items():
                call = bind(generate_feed(*SIZES[size][:2]))
                for mode in MODES:
                    results.setdefault((layer, size, mode), {})[name] = measure_step(
                        model, call, mode, dtype
                    )
                del call
                torch.cuda.empty_cache()
        print_rows(results)
    return results


def compute_ratios(cells):
    """The speedup over the fastest peer, and the fraction of the smallest peer's memory."""
    peers = [cell for name, cell in cells.items() if name != "gnnspec"] or [(math.nan, math.nan)]
    (duration, memory), (best_duration, best_memory) = (
        cells["gnnspec"],
        map(min, zip(*peers, strict=True)),
    )
    return best_duration / duration, memory / best_memory


def print_rows(results):
    for key, cells in results.items():
        times = " | ".join(
            f"{cells[x][0]:.2f}" if x in cells else ""
            for x in ("gnnspec", "edges", "CSR", "compile")
        )
        speedup, memory = compute_ratios(cells)
        memory_cells = f"{cells['gnnspec'][1]:.1f} | {memory:.0%}"
        print(f"| {' | '.join(key)} | {times} | {speedup:.1f}x | {memory_cells} |", flush=True)


def measure_first_step(layer):
    """Seconds from the spec to the end of its first training step, with no kernel cached."""
    import triton

    feed = generate_feed(*SIZES["2m"][:2])
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        start, model = time.perf_counter(), compile_model(layer, 128)
        run_step(model, lambda: model(feed)["y"], "training", torch.float32)
        torch.cuda.synchronize()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=GPU_LAYERS, choices=GPU_LAYERS)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--first-step", action="store_true", help="time compilation instead")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if options.first_step:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            for layer in options.layers:
                print(
                    f"| {layer} | {pool.submit(measure_first_step, layer).result():.1f} s |",
                    flush=True,
                )
        return
    print("| Layer | Edges | Mode | gnnspec, ms | PyG | CSR | compile | Speedup | GB | Memory |")
    with context.Manager() as manager, ProcessPoolExecutor(len(options.layers), context) as pool:
        shared = options, manager.Barrier(len(options.layers)), manager.Lock()
        futures = [pool.submit(measure_layer, layer, *shared) for layer in options.layers]
        results = {key: cells for future in futures for key, cells in future.result().items()}
    speedups = [x for cells in results.values() if 0 < (x := compute_ratios(cells)[0]) < math.inf]
    if speedups:
        print(f"Geometric mean of {len(speedups)} cells: {compute_geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
