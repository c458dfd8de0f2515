"""The ONNX lowering table covers the registry, and runs the programs that autodiff emits."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from gnnspec.compiler.backends.onnx import model as onnx_model
from gnnspec.compiler.backends.onnx.ops import LOWERINGS
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.ops import RANDOM
from gnnspec.compiler.ir.registry import OPS, make_node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.nn import build_module
from gnnspec.runtime.interface import Output
from tests.compiler.ir import test_autodiff
from tests.compiler.runners import load_bare_runner
from tests.inference.export.cuda_kernels import find_unsupported_cuda_ops, iter_typed_nodes
from tests.inference.export.models import export_spec

BODIES = {
    "opposite": "output y = opposite(on(e.w, undirected(e)) ** 2) * v.x[undirected(e).src]",
    "converge": test_autodiff.BODIES["converge"].replace("1e-13", "1e-5"),
}
FORMS = {
    "dense": ("cpu", {}),
    "padded": ("cpu", {"DENSE_MAX_ROWS": -1}),
    "tiled": ("cpu", {"DENSE_MAX_ROWS": -1, "PADDED_MAX_ELEMENTS": -(10**9)}),
    "gpu": ("gpu", {}),
}


def test_every_op_has_a_lowering():
    removed_in_inference = {"training", "apply_dropout", "batch_norm", *RANDOM}
    bound_by_scope = {"argument", "index_argument", "carry", "step"}
    assert LOWERINGS.keys() == OPS.keys() - removed_in_inference - bound_by_scope


def build_gradient_program(directory, name):
    """Weight gradients are broadcast to the nodes, since each output must be on a set."""
    program = test_autodiff.build_case(directory, name)[0]
    with program.arena.activate():
        nodes = make_node("nodes", attrs=("v",))
        outputs = {key: builder.broadcast(x, nodes) for key, x in program.outputs.items()}
    output_specs = tuple(
        Output(key, format_set(x.domain), "float32", x.type.features, x.type.timed)
        for key, x in outputs.items()
    )
    interface = replace(program.interface, outputs=output_specs)
    return replace(program, outputs=outputs, interface=interface)


@pytest.mark.parametrize("name", test_autodiff.BODIES | BODIES)
def test_optimized_gradient_programs_match_the_reference(tmp_path, monkeypatch, name):
    monkeypatch.setattr(test_autodiff, "BODIES", test_autodiff.BODIES | BODIES)
    torch.manual_seed(0)
    program, feed = build_gradient_program(tmp_path, name), test_autodiff.make_feed()
    reference = build_module(program, optimize=False).eval()
    weights = {key: x.numpy().copy() for key, x in reference.state_dict().items()}
    optimized = build_module(program, optimize=True).eval()
    optimized.load_state_dict(reference.state_dict())
    with torch.no_grad():
        expected, results = reference.double()(feed), {"pytorch": optimized.double()(feed)}
    arrays = {key: np.asarray(x) for key, x in feed.items()}
    arrays |= {key: np.float32(x) for key, x in arrays.items() if x.dtype == np.float64}
    for form, (target, thresholds) in FORMS.items():
        with monkeypatch.context() as patch:
            for threshold, value in thresholds.items():
                patch.setattr(onnx_model, threshold, value)
            metadata = {"trained": True, "extra": {}, "weights": None}
            emitted = onnx_model.emit_model(program, weights, target, True, metadata)
        (tmp_path / f"{form}.onnx").write_bytes(emitted.content)
        results[form] = load_bare_runner(tmp_path / f"{form}.onnx")(arrays)
    assert not find_unsupported_cuda_ops(tmp_path / "gpu.onnx")
    for form, outputs in results.items():
        for key, y in expected.items():
            tolerance = 1e-4 * max(1, y.abs().max().item())
            np.testing.assert_allclose(
                outputs[key], y, rtol=0, atol=tolerance, err_msg=f"{form} {key}"
            )


def test_many_selections_are_lowered_without_a_plan_for_each(tmp_path):
    text = """graph { node v { x: float[4] } edge e: v -> v { k: class[40] } }
    model M {
      h = pass e { message v.x[src] aggregate max }
      output y = sum([
        pass select(e, e.k == k) { message linear(h[src], 4) aggregate mean } for k in range(40)
      ])
    }"""
    path = export_spec(tmp_path, text)[1]  # Export compares each form with the module.
    op_types = [node.op_type for node, _ in iter_typed_nodes(onnx.load(path).graph, {})]
    assert op_types.count("Loop") == 1
    assert op_types.count("TopK") < 10
