"""A mutable ONNX graph and its serialization. `onnx_ir` is not used, since it imports SymPy, which
takes longer than most exports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper


@dataclass(eq=False)
class Value:
    name: str
    dtype: int
    array: NDArray[Any] | None = None
    """Set for an initializer."""
    shape: Sequence[int | str | None] | None = None
    is_sequence: bool = False
    doc_string: str = ""


class Node(NamedTuple):
    op_type: str
    name: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: Mapping[str, Any]


@dataclass(eq=False)
class Graph:
    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nodes: list[Node]
    initializers: Sequence[Value]


def make_value_info(value: Value) -> onnx.ValueInfoProto:
    value_type = helper.make_tensor_type_proto(value.dtype, value.shape)
    if value.is_sequence:
        value_type = helper.make_sequence_type_proto(value_type)
    return helper.make_value_info(value.name, value_type, value.doc_string)


def serialize_graph(
    graph: Graph, proto: onnx.GraphProto, external_tensors: Mapping[str, onnx.TensorProto]
) -> None:
    """Fill `proto` in place, to copy no subgraph. `external_tensors` replace initializers."""
    proto.name = graph.name
    proto.input.extend(map(make_value_info, graph.inputs))
    proto.output.extend(map(make_value_info, graph.outputs))
    for value in graph.initializers:
        assert value.array is not None
        proto.initializer.append(
            external_tensors.get(value.name) or numpy_helper.from_array(value.array, value.name)
        )
    for node in graph.nodes:
        node_proto = proto.node.add(
            op_type=node.op_type,
            name=node.name,
            input=[x.name if x else "" for x in node.inputs],
            output=[x.name for x in node.outputs],
        )
        for name, attribute in node.attributes.items():
            if isinstance(attribute, Graph):
                subgraph = node_proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                serialize_graph(attribute, subgraph, {})
            else:
                node_proto.attribute.append(helper.make_attribute(name, attribute))
