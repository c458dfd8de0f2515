"""Converts a numeric output to its target's units, preserving the model's symmetries.

The output becomes `output * scale + mean`. A sum over rows also has a fitted offset for each row.
`training.scaling` fits the buffers, under the constraints that this module derives from the IR.

A total energy needs more digits than float32 has, so a potential has the extra output `NAME.parts`,
whose columns are summed in float64 by the trainer and by `Predictor`.
"""

from collections.abc import Iterator
from functools import reduce
from math import nan, prod

from gnnspec.compiler.frontend.checker.potentials import is_derivative, scale_gradients
from gnnspec.compiler.frontend.checker.state import State
from gnnspec.compiler.frontend.checker.values import PathSegment
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Init
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.diagnostics import Span
from gnnspec.runtime.interface import PARTS_SUFFIX

OFFSET_LIMB_COUNT = 4
"""A potential stores each offset as this many floats with few significant bits, whose sums are
exact in float32.
"""
_MAX_OFFSET_CLASSES = 256
_LINEAR_OPS = ("linear", "reshape", "slice", "transpose", "expand", "neg", "dropout")


def scale_output(name: str, attribute: Node, state: State, span: Span) -> None:
    """Replace the output `name`, and the outputs that read its gradient, with scaled values."""
    output, declared_at = state.outputs[name]
    if is_derivative(output):
        return
    mean, scale = state.get_scaling_buffers(attribute, span)
    is_potential = False
    if output.shape == (1,) and not attribute.type.timed:
        other_outputs = {key: entry for key, entry in state.outputs.items() if key != name}
        roots = [value for value, _ in other_outputs.values()]
        scaled_gradients = scale_gradients(output, scale, roots)
        for (key, (_, other_span)), value in zip(
            other_outputs.items(), scaled_gradients, strict=True
        ):
            state.outputs[key] = value, other_span
        is_potential = scaled_gradients != roots or any(
            x.op == "radius" for x in sort_topologically([output])
        )

    terms = [] if attribute.type.timed else list_offset_terms(output)
    has_parts = is_potential and bool(terms)
    offsets = []
    for number, (index, classes) in enumerate(terms):
        path = PathSegment("scaling_offsets", (span.start,)), PathSegment("term", (number,))
        row_shape = (OFFSET_LIMB_COUNT,) if has_parts else output.shape
        shape = (classes.type.class_count, prod(row_shape)) if classes else row_shape
        buffer = state.weights.get_or_create_weight(path, shape, Init("constant", 0.0), span, False)
        if classes:
            total = builder.segment_reduce(make_node("embed", buffer, classes), index, "sum")
            offsets.append(builder.reshape(total, row_shape))
        else:
            offsets.append(builder.mul(builder.degree(index), buffer))
    scaled_output = builder.mul(output, scale)
    result = builder.add(scaled_output, mean)
    if has_parts:
        limbs = builder.add_all(offsets)
        state.outputs[name + PARTS_SUFFIX] = (
            builder.concat([scaled_output, mean, limbs]),
            declared_at,
        )
        offsets = [builder.reduce_axis(limbs, "sum")]
    state.outputs[name] = reduce(builder.add, offsets, result), declared_at


def parse_scaled_output(scaled_output: Node) -> tuple[Node, list[Node]]:
    """Invert `scale_output`: return the model's own output, and the buffer of each offset term."""
    terms = []
    while scaled_output.args[1].domain is not None:
        scaled_output, term = scaled_output.args
        terms.append(term)
    buffers = [node for node in sort_topologically(terms) if node.op == "weight"]
    return scaled_output.args[0].args[0], sorted(buffers, key=lambda node: node.attrs.number)


def list_offset_terms(output: Node) -> list[tuple[Node, Node | None]]:
    """Return `(index, None)` for each declared set that `output` sums per graph.

    Each is followed by `(index, input)` for each class input on that set that the summands read.
    """
    terms: dict[tuple[Node, Node | None], None] = {}
    for total in find_segment_sums(output)[0]:
        index = total.args[-1]
        if is_graph_index(index):
            terms[index, None] = None
            for node in sort_topologically([total]):
                is_attribute = node.op == "input" and node.domain is index.domain
                if (
                    is_attribute
                    and not node.shape
                    and 0 < node.type.class_count <= _MAX_OFFSET_CLASSES
                ):
                    terms[index, node] = None
    return list(terms)


def is_graph_index(index: Node) -> bool:
    """Whether `index` maps a declared set to its graphs."""
    is_declared = index.domain is not None and index.domain.op in ("nodes", "edges")
    return is_declared and index.target.op == "global"


def find_segment_sums(output: Node) -> tuple[list[Node], bool]:
    """Return the segment sums that `output` is affine in, and whether it adds a bias to them.

    The list is empty if `output` has any other form.
    """
    sums, has_bias = [], False
    for node in sort_topologically([output], lambda x: _get_affine_operands(x) or ()):
        if node.domain is None or node.op == "broadcast":
            has_bias = True
        elif _is_unnormalized_sum(node):
            sums.append(node)
        elif not _get_affine_operands(node):
            return [], False
    # Only per-graph sums have offsets. Without offsets, a bias makes standardization valid.
    is_per_graph = output.domain is not None and output.domain.op == "global"
    return sums if is_per_graph or not has_bias else [], has_bias


def _get_affine_operands(node: Node) -> tuple[Node, ...]:
    """Return the operands that `node` is affine in, with coefficients that have no domain."""
    if node.domain is None:
        return ()
    if node.op in ("add", "sub", "concat"):
        return node.args
    if node.op in _LINEAR_OPS or (node.op == "reduce_axis" and node.attrs.reducer == "sum"):
        return node.args[:1]
    row_operands = tuple(operand for operand in node.args if operand.domain is not None)
    is_scaled = node.op in ("mul", "matmul") or (node.op == "div" and row_operands == node.args[:1])
    return row_operands if is_scaled and len(row_operands) == 1 else ()


def _is_unnormalized_sum(node: Node) -> bool:
    """Whether `node` sums rows that read no aggregate on its domain, as softmax weights do."""
    if node.op == "degree":
        return True
    return _is_sum(node) and not any(
        x.op in ("segment_reduce", "degree", "lstm") and x.domain is node.domain
        for x in sort_topologically(node.args[:1])
    )


def _is_sum(node: Node) -> bool:
    return node.op == "segment_reduce" and node.attrs.reducer == "sum"


def is_vector_valued(output: Node, rank: int) -> bool:
    """Whether no weight distinguishes the components along one of the last `rank` axes.

    Only such an output can be equivariant to rotations of the inputs.
    """
    return any(
        output.shape[axis] > 1 and not _has_component_weights(output, axis)
        for axis in range(-min(rank, len(output.shape)), 0)
    )


def _has_component_weights(output: Node, output_axis: int) -> bool:
    worklist, visited_nodes = [(output, output_axis)], set()
    while worklist:
        if (entry := worklist.pop()) not in visited_nodes:
            visited_nodes.add(entry)
            node, axis = entry
            if node.op == "weight" or (node.op in ("linear", "embed", "lstm") and axis == -1):
                return True
            worklist += _trace_axis(node, axis)
    return False


def _trace_axis(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """Yield each operand axis that `axis` of `node` is computed from."""
    match node.op:
        case "reshape":
            # Follow the operand axes whose strides overlap the strides of `axis`.
            shape, end = node.args[0].shape, abs(prod(node.shape[axis:]))
            start = end // node.shape[axis]
            for source in range(-len(shape), 0):
                source_end = abs(prod(shape[source:]))
                if shape[source] > 1 and start < source_end < end * shape[source]:
                    yield node.args[0], source
        case "transpose":
            yield node.args[0], {-1: -2, -2: -1}.get(axis, axis)
        case "matmul" if axis >= -2:
            yield node.args[axis], axis
        case "linear" | "slice":
            yield node.args[0], axis
        case "item" | "scan":
            yield from ((x, axis) for x in node.args if x.op == "scan" or len(x.shape) >= -axis)
        case _:
            for operand in node.args:
                if len(operand.shape) >= -axis and (
                    node.op == "concat" or operand.shape[axis] == node.shape[axis]
                ):
                    yield operand, axis


def is_translation_equivariant(output: Node) -> bool:
    """Whether adding a vector to one input adds it to `output`, as in `position + update`."""
    nodes = sort_topologically([output])
    for position in nodes:
        if position.op == "input" and position.shape[-1:] == output.shape[-1:]:
            shifts = {position: 1.0}
            for node in nodes:
                shifts.setdefault(node, _compute_shift_ratio(node, shifts))
            if shifts[output] == 1:
                return True
    return False


def _compute_shift_ratio(node: Node, shifts: dict[Node, float]) -> float:
    """Return the ratio of the translation of `node` to that of the input, or NaN if unknown."""
    operands = [shifts.get(operand, 0.0) for operand in node.args]
    if all(shift == 0 for shift in operands):
        return 0.0
    if node.op in ("add", "sub"):
        return operands[0] + operands[1] if node.op == "add" else operands[0] - operands[1]
    if node.op in ("gather", "reshape", "relabel", "detach", "last"):
        return operands[0]
    if node.op == "neg":
        return -operands[0]
    product = node.args[0] if _is_sum(node) else node
    for x, factor in (product.args, product.args[::-1]) if product.op == "mul" else ():
        if product is not node:
            if shifts[factor] == 0 and _is_normalized(factor, node.args[1]):
                return shifts[x]
        elif (scalar := builder.get_scalar(factor)) is not None:
            return shifts[x] * scalar
        elif _is_sum(x) and factor.op == "div" and factor.static:
            return shifts[x.args[0]]  # A mean: a sum times a static reciprocal.
    return nan


def _is_normalized(weights: Node, index: Node) -> bool:
    """Whether `weights` sums to 1 in each group of `index`, as a softmax does."""
    if weights.op != "div" or weights.args[1].op != "gather":
        return False
    total = weights.args[1].args[0]
    return _is_sum(total) and total.args == (weights.args[0], index)
