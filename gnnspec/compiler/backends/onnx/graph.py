"""ONNX graph builder with hash-consing. Each node is emitted in the outermost possible scope.

As a result, weight-only computations are hoisted to the root graph, where the runtime
constant-folds them; structure-only computations go to the plan; and loop bodies contain no
loop-invariant nodes.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from gnnspec.compiler.backends.onnx import protos

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
INT32, DOUBLE = TensorProto.INT32, TensorProto.DOUBLE
OPSET = 18
_BOOL_RESULT_OPS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_INT_RESULT_OPS = {"Shape", "Size", "NonZero"}
_SLICE_END = 2**62


class Scope:
    """One ONNX graph."""

    def __init__(self, builder: "Builder", depth: int) -> None:
        self.builder, self.depth = builder, depth
        self.nodes: list[protos.Node] = []
        self.initializers: dict[object, protos.Value] = {}
        self.plan_consumer: Scope | None = None
        """Set on a plan scope, which runs separately without weights: the consumer of `exports`."""
        self.exports: dict[int, tuple[Tensor, protos.Value]] = {}
        self._views: dict[int, tuple[Tensor, Tensor]] = {}

    def create_child(self) -> "Scope":
        return Scope(self.builder, self.depth + 1)

    def create_tensor(self, dtype: int, name: str | None = None) -> "Tensor":
        return Tensor(protos.Value(name or self.builder.generate_name("t"), dtype), self, dtype)

    def resolve_value(self, x: "Operand") -> protos.Value | None:
        if x is None:
            return None
        if not isinstance(x, Tensor) or x.constant_value is not None:
            array = _to_array(x.constant_value if isinstance(x, Tensor) else x)
            key = _make_constant_key(array)
            if key not in self.initializers:
                dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                self.initializers[key] = protos.Value(self.builder.generate_name("c"), dtype, array)
            return self.initializers[key]
        if x.scope is not self and x.scope.plan_consumer:
            if id(x) not in x.scope.exports:
                name = self.builder.generate_name("planned")
                x.scope.exports[id(x)] = x, protos.Value(name, x.dtype)
            return x.scope.exports[id(x)][1]
        return x.value

    def create_view(self, x: "Tensor") -> "Tensor":
        """Alias the outer-scope tensor `x` so that nodes computed from it stay in this scope."""
        return self._views.setdefault(id(x), (Tensor(x.value, self, x.dtype), x))[0]

    def emit_node(
        self,
        op: str,
        inputs: Sequence["Operand"],
        dtypes: Sequence[int],
        name: str | None = None,
        **attributes: Any,
    ) -> list["Tensor"]:
        results = [self.create_tensor(dtype) for dtype in dtypes]
        values, outputs = [self.resolve_value(x) for x in inputs], [x.value for x in results]
        name = self.builder.generate_name(name or op)
        self.nodes.append(protos.Node(op, name, values, outputs, attributes))
        return results

    def build_graph(
        self, inputs: Sequence[protos.Value], outputs: Sequence["Tensor"]
    ) -> protos.Graph:
        """Insert `Identity` nodes as needed: outputs must be distinct and produced in this
        graph."""
        values: list[protos.Value] = []
        local_values = {value for node in self.nodes for value in node.outputs}
        for x in outputs:
            is_local = x.value in local_values and x.value not in values
            output = x if is_local else self.emit_node("Identity", [x], [x.dtype])[0]
            output.value.is_sequence = x.value.is_sequence
            values.append(output.value)
        name, initializers = self.builder.generate_name("graph"), list(self.initializers.values())
        return protos.Graph(name, inputs, values, self.nodes, initializers)


class Builder:
    def __init__(self) -> None:
        self._name_counter = count()
        self.root = Scope(self, 0)
        self.node_cache: dict[object, list[Tensor]] = {}

    def create_constant(self, array: NDArray[Any]) -> "Tensor":
        """Create a constant that is copied into the initializers of each graph that uses it."""
        key = _make_constant_key(array)
        if key not in self.node_cache:
            dtype = helper.np_dtype_to_tensor_dtype(_to_array(array).dtype)
            self.node_cache[key] = [Tensor(protos.Value("", dtype), self.root, dtype, array)]
        return self.node_cache[key][0]

    def generate_name(self, prefix: str) -> str:
        # Spec identifiers cannot contain `#`, so these never collide with input or output names.
        return f"{prefix}#{next(self._name_counter)}"


class Tensor:
    """A symbolic ONNX value, with the operators that `gnnspec.core.derived_sets` requires."""

    def __init__(
        self,
        value: protos.Value,
        scope: Scope,
        dtype: int,
        constant_value: NDArray[Any] | None = None,
    ) -> None:
        self.value, self.scope, self.dtype, self.constant_value = (
            value,
            scope,
            dtype,
            constant_value,
        )

    def __add__(self, other: "Operand") -> "Tensor":
        return emit_op("Add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return emit_op("Sub", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return emit_op("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return emit_op("Div", self, other)

    __floordiv__ = __truediv__  # Integer `Div` truncates, so the operands must be non-negative.

    def __mod__(self, other: "Operand") -> "Tensor":
        return emit_op("Mod", self, other)

    def __matmul__(self, other: "Operand") -> "Tensor":
        return emit_op("MatMul", self, other)

    def __lt__(self, other: "Operand") -> "Tensor":
        return emit_op("Less", self, other)

    def __neg__(self) -> "Tensor":
        return emit_op("Neg", self)

    def __and__(self, other: "Tensor") -> "Tensor":
        return emit_op("And", self, other)

    def __ge__(self, other: "Operand") -> "Tensor":
        return emit_op("GreaterOrEqual", self, other)

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return emit_op("Equal", self, other)

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return emit_op("Not", self == other)

    def __getitem__(self, positions: "Tensor | slice") -> "Tensor":
        """Index or slice a 1-D tensor. To index the rows of a matrix, use `gather_rows`."""
        if isinstance(positions, Tensor):
            return emit_op("GatherElements", self, positions)
        start, stop = (
            bound if isinstance(bound, Tensor) else [default if bound is None else bound]
            for bound, default in ((positions.start, 0), (positions.stop, _SLICE_END))
        )
        return emit_op("Slice", self, start, stop)

    def gather_rows(self, positions: "Operand") -> "Tensor":
        return emit_op("Gather", self, positions)

    def size(self, axis: int = 0) -> "Tensor":
        """The size of `axis` as a tensor of shape `[1]`, the representation of all counts."""
        return emit_op("Shape", self, start=axis, end=axis + 1)

    def cast(self, dtype: int) -> "Tensor":
        return self if dtype == self.dtype else emit_op("Cast", self, to=dtype, dtype=dtype)

    def reshape(self, *sizes: "Tensor | int") -> "Tensor":
        """With only literal `sizes`, 0 copies the input dimension. Otherwise 0 is a size of
        zero."""
        if all(isinstance(size, int) for size in sizes):
            return emit_op("Reshape", self, list(sizes))
        return emit_op("Reshape", self, emit_shape(*sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Tensor":
        if self.constant_value is not None:
            return self.scope.builder.create_constant(np.expand_dims(self.constant_value, axes))
        return emit_op("Unsqueeze", self, list(axes)) if axes else self

    def squeeze(self, axis: int) -> "Tensor":
        return emit_op("Squeeze", self, [axis])


Operand = Tensor | float | Sequence[Any] | NDArray[Any] | None


def _to_array(x: Any) -> NDArray[Any]:
    array = np.asarray(x)
    if array.dtype.kind == "b":
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


def emit_multi_output_op(
    op_type: str, inputs: Sequence[Operand], dtypes: Sequence[int], **attributes: Any
) -> list[Tensor]:
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    scope = max((x.scope for x in tensors), key=lambda scope: scope.depth)
    if scope.plan_consumer and any(
        x.scope is not scope and x.constant_value is None for x in tensors
    ):
        scope = scope.plan_consumer
    input_keys = (id(x) if isinstance(x, Tensor) else _make_constant_key(x) for x in inputs)
    key = op_type, *input_keys, repr(attributes)
    if key not in scope.builder.node_cache:
        # Cache the inputs with the results so that the `id()` values in `key` are never reused.
        results = scope.emit_node(op_type, inputs, dtypes, **attributes)
        scope.builder.node_cache[key] = [*results, *tensors]
    return scope.builder.node_cache[key][: len(dtypes)]


def _make_constant_key(x: Any) -> object:
    array = None if x is None else _to_array(x)
    return None if array is None else (array.dtype.str, array.shape, array.tobytes())


def emit_op(op_type: str, *inputs: Operand, dtype: int | None = None, **attributes: Any) -> Tensor:
    if dtype is None:
        dtype_source = inputs[1] if op_type == "Where" else inputs[0]
        dtype = (
            dtype_source.dtype
            if isinstance(dtype_source, Tensor)
            else helper.np_dtype_to_tensor_dtype(_to_array(dtype_source).dtype)
        )
        dtype = (
            BOOL if op_type in _BOOL_RESULT_OPS else INT if op_type in _INT_RESULT_OPS else dtype
        )
    return emit_multi_output_op(op_type, inputs, [dtype], **attributes)[0]


def emit_shape(*sizes: Tensor | int) -> Tensor:
    dimensions = [size if isinstance(size, Tensor) else [size] for size in sizes]
    return (
        dimensions[0]
        if len(dimensions) == 1 and isinstance(dimensions[0], Tensor)
        else emit_op("Concat", *dimensions, axis=0, dtype=INT)
    )


def emit_full(value: float, *sizes: Tensor | int) -> Tensor:
    return emit_op("Expand", value, emit_shape(*sizes))


def sum_leading_axis(matrix: Tensor, row_count: Tensor) -> Tensor:
    """`row_count` must be positive. `ReduceSum` over axis 0 is several times slower."""
    return emit_full(1.0, row_count) @ matrix
