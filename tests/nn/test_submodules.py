"""PyTorch utilities that act on a submodule either take effect or raise."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import gnnspec
from gnnspec.kernels import force_kernels
from tests.support.backends import compile_text

SPEC = """graph { node v { x: float[3] } }
model M { h = linear(v.x, 4) output y = dropout(batch_norm(h), 0.5) output z = relu(h) }"""
FEATURES = torch.arange(15.0).reshape(5, 3).sin()


@pytest.mark.parametrize(
    "modify",
    [
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
    ],
)
def test_reparametrized_weight_trains_like_that_of_a_linear_layer(tmp_path, modify):
    model, expected = compile_text(tmp_path, SPEC), nn.Linear(3, 4)
    expected.load_state_dict(model.h_linear.state_dict())
    for module in (model.h_linear, expected):
        torch.manual_seed(0)
        modify(module)
    optimizer = torch.optim.SGD([*model.parameters(), *expected.parameters()], 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with force_kernels(True):
            outputs = model({"v.x": FEATURES})["z"], expected(FEATURES).relu()
        assert_close(*outputs)
        sum(x.sum() for x in outputs).backward()
        optimizer.step()
    assert_close(model.h_linear.state_dict(), expected.state_dict())
    with pytest.raises(gnnspec.ExportError, match=r"`h_linear\.weight` is pruned or parametrized"):
        gnnspec.export(model, tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_unsupported_submodule_hook_raises(tmp_path, kind):
    model = compile_text(tmp_path, SPEC)
    handle = getattr(model.h_linear, f"register_{kind}_hook")(print)
    with pytest.raises(gnnspec.GnnspecError, match="`h_linear` only holds weights"):
        model({"v.x": FEATURES})
    handle.remove()
    assert model({"v.x": FEATURES})["z"].shape == (5, 4)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_uses_submodule_training_flag(tmp_path, optimize, training):
    spec = "graph { node v { x: float[3] } } model M { output y = batch_norm(v.x) }"
    model, expected = compile_text(tmp_path, spec, optimize=optimize), nn.BatchNorm1d(3)
    model.train(not training).y_batch_norm.train(training)
    assert_close(model({"v.x": FEATURES})["y"], expected.train(training)(FEATURES))
    assert_close(model.y_batch_norm.running_mean, expected.running_mean)


def test_unsupported_dropout_training_flag_raises(tmp_path):
    model = compile_text(tmp_path, SPEC)
    model.y_batch_norm.eval()
    model({"v.x": FEATURES})
    assert not model.y_batch_norm.running_mean.any()
    model.h_linear.eval()
    with pytest.raises(gnnspec.GnnspecError, match="`h_linear` has training=False"):
        model({"v.x": FEATURES})
