"""CPU kernels on wide rows: strip-mined loops, saved edge products, other targets, and the pool."""

import importlib
import sys
from unittest import mock

import pytest
import torch
from llvmlite import binding

import gnnspec.kernels
from gnnspec.kernels import force_kernels, selection
from gnnspec.kernels.cpu import memory, specialization
from tests.support.backends import build_reference_model, compile_text

GRAPH = "graph { node v { x: float[75] } edge e: v -> v }\n"
EDGE_MLP = "layer_norm(mlp(v.x[src] * v.x[dst], [70, 53], tanh))"
MESSAGES = {
    "edge products": (EDGE_MLP, "sum"),
    "maximum of a dot product": ("dot(v.x[src], v.x[dst])", "max"),
    "maximum of a sum over a concatenation": ("sum(concat(v.x[src], -v.x[dst] * 2)[3:140])", "max"),
    "leading axis": (
        "sum(reshape(v.x[src], [3, 25]) * reshape(v.x[dst][0:3], [3, 1]), axis = 0)",
        "min",
    ),
    "heads": ("softmax(reshape(v.x[src] * v.x[dst], [3, 25]), axis = -1)", "sum"),
    "narrow heads": ("softmax(reshape(v.x[src] * v.x[dst], [15, 5]), axis = -1)", "sum"),
    "transpose": ("tanh(transpose(reshape(v.x[src] * v.x[dst], [25, 3])))", "sum"),
}


def compile_message(directory, message, reducer):
    body = f"pass e {{ message {message} aggregate {reducer} }}"
    return compile_text(directory, f"{GRAPH}model M {{ output y = {body} }}")


def check_against_float64(model):
    """Node 0 is a hub, and node 19 has no edge."""
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(19, (2, 700), generator=generator)
    index[1, :300] = 0
    features, results = torch.randn(20, 75, generator=generator), []
    for module, dtype in (
        (model, torch.float32),
        (build_reference_model(model).double(), torch.float64),
    ):
        x = features.to(dtype, copy=True).requires_grad_()
        with force_kernels(module is model):
            y = module({"v.x": x, "e.index": index})["y"]
            seed = torch.arange(y.numel()).view_as(y).cos().to(dtype)
            results.append([y, *torch.autograd.grad(y, [x, *module.parameters()], seed)])
    for actual, expected in zip(*results, strict=True):
        tolerance = 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", MESSAGES)
def test_wide_messages_match_float64(tmp_path, name):
    check_against_float64(compile_message(tmp_path, *MESSAGES[name]))


@pytest.mark.parametrize(("max_bytes", "expected_widths"), [(1 << 20, [53, 70]), (1 << 18, [])])
def test_edge_products_are_saved_within_the_limit(
    tmp_path, monkeypatch, max_bytes, expected_widths
):
    monkeypatch.setattr(specialization, "_MAX_SAVED_EDGE_BYTES", max_bytes)
    widths = []

    def record_width(x):
        if x.dtype == torch.float32 and len(x) == 700:
            widths.append(x.shape[1])
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_width, lambda x: x):
        check_against_float64(compile_message(tmp_path, EDGE_MLP, "sum"))
    assert sorted(widths) == expected_widths


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "lanes"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", {"avx512f": True}, 16),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", {}, 4),
    ],
)
def test_other_targets_compile_and_their_blocking_is_correct(
    tmp_path, monkeypatch, triple, cpu, features, lanes
):
    """The host runs the IR for that vector width, which LLVM legalizes."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(gnnspec.kernels, "cpu", gnnspec.kernels.cpu)
    package = "gnnspec.kernels.cpu"
    for name in [name for name in sys.modules if name.startswith(package)]:
        monkeypatch.delitem(sys.modules, name)
    try:
        with mock.patch.object(binding, "get_host_cpu_features", return_value=features):
            assert lanes == importlib.import_module(f"{package}.target").LANES
        compilation = importlib.import_module(f"{package}.compilation")
        emit, foreign_objects = compilation._emit_object_code, []

        def emit_for_both(module, host_machine):
            foreign_objects.append(emit(module, machine))
            return emit(module, host_machine)

        compilation._emit_object_code = emit_for_both
        kernels = importlib.import_module(f"{package}.specialization")
        monkeypatch.setattr(selection, "CpuSpecialization", kernels.CpuSpecialization)
        check_against_float64(compile_message(tmp_path, EDGE_MLP, "sum"))
        assert foreign_objects
    finally:
        for name in [name for name in sys.modules if name.startswith(package)]:
            del sys.modules[name]


def test_pool_reuses_a_buffer_only_after_its_last_view_is_freed():
    memory.trim_pool(0)
    first = memory.allocate_tensor((1 << 18,), 1 << 20)
    address, view = first.data_ptr(), first[5:]
    del first
    second = memory.allocate_tensor((1 << 18,), 1 << 20)
    assert second.data_ptr() != address
    del view
    assert memory._count_pool_bytes() >= 1 << 20
    assert memory.allocate_tensor((255_000,), 1_020_000).data_ptr() == address


def test_pool_does_not_grow_with_the_number_of_distinct_sizes():
    memory.trim_pool(0)
    for size in (1 << 17, 1 << 18, 1 << 19, 1 << 20):
        memory.allocate_tensor((size,), 4 * size)
    assert memory._count_pool_bytes() < 5 << 20
