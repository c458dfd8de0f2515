"""I/O binding. The CPU provider runs the same code as CUDA, with host memory as the device."""

import numpy as np
import pytest
from onnxruntime import OrtValue

from gnnspec.errors import InputError
from gnnspec.runtime import Predictor, devices, predictor
from tests.inference.export.models import export_spec

SPEC = """graph { node n { x: float[2] } edge e: n -> n }
model M { output y = pool(n.x[e.src], sum, dst) }"""
X, INDEX = np.float32([[1, 2], [3, 4], [5, 6]]), np.array([[0, 1, 2], [2, 2, 0]])
EXPECTED = np.float32([[5, 6], [0, 0], [4, 6]])


class DlpackArray:
    """Exposes only DLPack, so NumPy cannot convert it, like an array on a GPU."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class InterfaceArray:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Predictor(export_spec(tmp_path_factory.mktemp("devices"), SPEC, "gpu")[1])


@pytest.fixture
def bound_feeds(monkeypatch):
    feeds = []

    def record_feed(session, output_names, feed, device):
        feeds.append(feed)
        return devices.run_with_io_binding(session, output_names, feed, device)

    monkeypatch.setattr(predictor, "run_with_io_binding", record_feed)
    return feeds


@pytest.mark.parametrize("wrap", [DlpackArray, OrtValue.ortvalue_from_numpy])
def test_binds_features_by_address_and_checks_indices(model, bound_feeds, wrap):
    np.testing.assert_array_equal(model({"n.x": wrap(X), "e.index": wrap(INDEX)})["y"], EXPECTED)
    assert bound_feeds[0]["n.x"].address == X.ctypes.data
    with pytest.raises(InputError, match="is 3, but there are 3 `n` nodes"):
        model({"n.x": wrap(X), "e.index": wrap(INDEX + 1)})
    with pytest.raises(InputError, match=r"has shape \[2, 3\]"):
        model({"n.x": wrap(X.reshape(2, 3)), "e.index": INDEX})
    outputs = model({"n.x": wrap(np.float64(X)), "e.index": INDEX})
    np.testing.assert_array_equal(outputs["y"], EXPECTED)


def test_prepared_graph_is_copied_to_the_device_once(model, bound_feeds):
    graph = model.prepare({"n.x": DlpackArray(X), "e.index": DlpackArray(INDEX)})
    first = model(graph, keep_on_device=True)["y"]
    second = model(graph | {"n.x": first})["y"]
    np.testing.assert_array_equal(first.numpy(), EXPECTED)
    np.testing.assert_array_equal(second, [[4, 6], [0, 0], [5, 6]])
    assert isinstance(bound_feeds[0]["e.index"], devices.DeviceArray)
    assert bound_feeds[0]["e.index"] is bound_feeds[1]["e.index"]
    edgeless = model(graph | {"e.index": DlpackArray(INDEX[:, :0].copy())}, keep_on_device=True)
    assert not edgeless["y"].numpy().any()


def test_reads_cuda_array_interface(model, monkeypatch):
    feed = {"n.x": InterfaceArray(X), "e.index": INDEX}
    with pytest.raises(InputError, match="is on cuda:0, but the model runs on cpu:0"):
        model(feed)
    monkeypatch.setattr(devices, "_ARRAY_INTERFACE_KIND", "cpu")
    np.testing.assert_array_equal(model(feed)["y"], EXPECTED)
    with pytest.raises(InputError, match="C-contiguous"):
        model(feed | {"n.x": InterfaceArray(np.asfortranarray(X))})
    with pytest.raises(InputError, match="requires `__dlpack__`"):
        model(feed | {"e.index": InterfaceArray(INDEX)})
