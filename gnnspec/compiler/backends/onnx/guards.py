"""Runtime assertions: ONNX nodes that fail deliberately and whose name is the error message."""

from gnnspec.compiler.backends.onnx.graph import BOOL, FLOAT, INT, Tensor, emit_op
from gnnspec.runtime.metadata import ASSERTION_NODE_NAME


def emit_assert(condition: Tensor, message: str) -> Tensor:
    """Emit a node named `message` that returns zero, or fails on every execution provider if any
    element of `condition` is false."""
    violations = emit_op("Concat", [0.0], emit_op("Not", condition).cast(FLOAT).reshape(-1), axis=0)
    size = emit_op("ReduceMax", violations, keepdims=1).cast(INT) + 1
    # Never emit into the plan scope: the runtime renames its nodes when it inlines them.
    scope = size.scope.plan_consumer or size.scope
    return scope.emit_node(
        "Reshape", [[0.0], size], [FLOAT], name=ASSERTION_NODE_NAME.format(message)
    )[0]


def add_dependency(zero: Tensor, x: Tensor) -> Tensor:
    """Make `x` depend on the assertion result `zero`, so that no runtime prunes the assertion."""
    return emit_op("Or" if x.dtype == BOOL else "Add", x, zero.cast(x.dtype))


def invalidate_negative_indices(x: Tensor) -> Tensor:
    """Map negative indices to out-of-range values, so that they fail instead of wrapping."""
    return emit_op("Mod", x, 2**62)


def check_bounds(x: Tensor, valid_range: Tensor, message: str) -> Tensor:
    """Bounds-check `x` by gathering it from `valid_range`, which is `arange(n)`."""
    # `Gather` takes ten times as long per element.
    checked_indices = emit_op(
        "GatherElements",
        valid_range,
        invalidate_negative_indices(x).reshape(-1),
        name=ASSERTION_NODE_NAME.format(message),
    )
    return emit_op("Reshape", checked_indices, emit_op("Shape", x), allowzero=1)
