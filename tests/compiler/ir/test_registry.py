"""The op registry, the backends' lowering tables, the verifier and serialization."""

import math

import pytest

from gnnspec.compiler.backends.onnx.rowwise import ROWWISE_LOWERINGS as ONNX_LOWERINGS
from gnnspec.compiler.backends.pytorch.expressions import LOWERINGS as PYTORCH_LOWERINGS
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Arena
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.registry import OPS, IRError, make_node
from gnnspec.compiler.ir.serialization import deserialize_nodes, serialize_nodes
from gnnspec.compiler.ir.verifier import verify_nodes
from gnnspec.kernels.cpu.elementwise import LOWERINGS as CPU_LOWERINGS
from gnnspec.kernels.triton.elementwise import LOWERINGS as TRITON_LOWERINGS


@pytest.fixture
def x():
    with Arena().activate():
        yield make_node("input", make_node("nodes", attrs=("v",)), attrs=("v.x", (3,), "float", 0))


@pytest.mark.parametrize(
    "table", [ONNX_LOWERINGS, PYTORCH_LOWERINGS, CPU_LOWERINGS, TRITON_LOWERINGS]
)
def test_every_backend_lowers_every_elementwise_op(table):
    assert table.keys() >= ELEMENTWISE


def test_pytorch_lowers_every_op():
    statements = {"scan", "converge", "carry", "step"}
    not_in_source = {"argument", "index_argument", "blocks", "classes", "steps"}
    assert PYTORCH_LOWERINGS.keys() == OPS.keys() - statements - not_in_source


def test_attributes_are_named(x):
    assert builder.slice_axis(x, -1, 1, 3).attrs._asdict() == {"axis": -1, "start": 1, "stop": 3}


def test_hash_consing_compares_floats_by_bits(x):
    assert builder.constant(0.0) is not builder.constant(-0.0)
    assert builder.constant(math.nan) is builder.constant(float("nan"))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: make_node("linear", x, make_node("weight", attrs=(0, (4, 99)))),
        lambda x: make_node("reshape", x, attrs=((2, 2),)),
        lambda x: make_node("slice", x, attrs=(-1, 2, 4)),
        lambda x: make_node("add", x, builder.constant(1, (2,))),
        lambda x: make_node("gather", x, make_node("batch", x.domain, make_node("global"))),
    ],
)
def test_type_rules_reject_malformed_nodes(x, build):
    with pytest.raises(IRError):
        build(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: make_node("add", x, builder.reshape(x, (3, 1))), "not aligned"),
        (lambda x: make_node("add", x, builder.constant(1, dtype="int")), "differ in dtype"),
        (lambda x: make_node("carry", x, attrs=(0, 0)), "inside a loop"),
    ],
)
def test_the_verifier_rejects_malformed_programs(x, build, message):
    verify_nodes([builder.add(x, 1.0)])
    with pytest.raises(IRError, match=message):
        verify_nodes([build(x)])


def test_serialization_round_trips(x):
    roots = [builder.apply("maximum", builder.reshape(x, (3, 1)), -math.inf), builder.mul(x, -0.0)]
    assert deserialize_nodes(serialize_nodes(roots)) == roots
