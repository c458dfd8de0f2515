"""The emitted element types that each operator supports on CUDA, at opset 18.

From the section "Operators implemented by CUDAExecutionProvider" of ONNX Runtime's
docs/OperatorKernels.md, at commit 008eeb96a1e2e8d5c23519a81a837f52b54d384b. Unlisted operators
have not been checked. The types are those of the operator's data (`T` or `V`).
"""

import onnx

_BY_TYPES = {
    ("FLOAT",): """Ceil Conv Cos Einsum Elu Erf Exp Floor Gemm LayerNormalization LeakyRelu Log
        LSTM MatMul Reciprocal Relu Sigmoid Sin Softmax Softplus Sqrt Sum Tanh""",
    ("FLOAT", "INT64"): """Abs Add Clip CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min
        Mod Mul Neg Pow Range ReduceMax ReduceMin ReduceSum Sign Sub Tile TopK Where""",
    ("FLOAT", "BOOL"): "Pad",
    ("BOOL",): "And Not Or Xor",
    ("FLOAT", "INT64", "BOOL"): """Cast Concat ConcatFromSequence Equal Expand Flatten Gather
        GatherElements GatherND Identity If Loop NonZero Reshape ScatterElements SequenceConstruct
        SequenceInsert Shape Size Slice Split Squeeze Transpose Unsqueeze""",
}
KERNELS = {name: set(types) for types, names in _BY_TYPES.items() for name in names.split()}
for _name in ("Cast", "ReduceSum", "ScatterElements"):
    KERNELS[_name].add("DOUBLE")


def iter_typed_nodes(graph, types):
    """Yield each node, including those in subgraphs, with the dtypes of the values in scope."""
    types = types | {x.name: x.data_type for x in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type.elem_type
        types[value.name] = tensor or value.type.sequence_type.elem_type.tensor_type.elem_type
    for node in graph.node:
        yield node, types
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iter_typed_nodes(attribute.g, types)


def find_unsupported_cuda_ops(path):
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
    problems = set()
    for node, types in iter_typed_nodes(model.graph, {}):
        data = node.input[1 if node.op_type == "Where" else 0]
        element = onnx.TensorProto.DataType.Name(types[data])
        reduces = any(attribute.name == "reduction" for attribute in node.attribute)
        if node.domain or element not in KERNELS.get(node.op_type, ()):
            problems.add(f"{node.op_type} on {element}")
        elif reduces and element not in ("FLOAT", "DOUBLE"):
            problems.add(f"reduction on {element}")  # listed, but incorrect in many versions
    return problems
