"""Built-ins with learned weights."""

import math
from itertools import cycle

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.arrays import stack
from gnnspec.compiler.frontend.checker.builtins.registry import (
    PREDEFINED,
    CallContext,
    Flag,
    Number,
    Size,
    Sizes,
    Tensor,
    builtin,
)
from gnnspec.compiler.frontend.checker.differences import make_residual_input
from gnnspec.compiler.frontend.checker.values import (
    Builtin,
    Layer,
    Operand,
    PathSegment,
    Shared,
    Symbol,
    Value,
    is_number,
)
from gnnspec.compiler.frontend.checker.weights import make_weight_label
from gnnspec.compiler.ir import builder, decompositions
from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.compiler.ir.program import Init
from gnnspec.compiler.ir.registry import make_node
from gnnspec.runtime.interface import RESIDUAL_SUFFIX

_ZEROS, _ONES = Init("constant", 0.0), Init("constant", 1.0)


def make_uniform_init(fan_in: int) -> Init:
    return Init("uniform", 1 / math.sqrt(fan_in))


def _resolve_init(init: Operand | None, default: str, shape: Shape) -> Init:
    choice = Symbol(default) if init is None else init.value
    if is_number(choice):
        return Init("constant", float(choice))
    match choice.name if isinstance(choice, Symbol | Builtin) else None:
        case "zeros":
            return _ZEROS
        case "ones":
            return _ONES
        case "normal":
            return Init("normal", 1.0)
        case "uniform":
            return make_uniform_init(shape[-1])
        case "glorot":
            return Init("uniform", math.sqrt(6 / sum((1, *shape)[-2:])))
    assert init is not None
    raise coercion.make_type_error(
        init, "`glorot`, `uniform`, `normal`, `zeros`, `ones` or a number"
    )


def _apply_affine_map(
    call: CallContext, x: Node, out_width: int, suffix: str, init: Init, bias: Init | None
) -> Node:
    product = builder.linear(x, call.get_weight(f"weight{suffix}", (out_width, x.shape[-1]), init))
    return (
        builder.add(product, call.get_weight(f"bias{suffix}", (out_width,), bias))
        if bias
        else product
    )


@builtin
def param(call: CallContext, shape: Sizes, init: Operand | None = None) -> Node:
    """A learned tensor on no set. `init` defaults to `glorot`."""
    return call.get_weight(None, shape, _resolve_init(init, "glorot", shape))


@builtin
def linear(
    call: CallContext, x: Tensor, out: Size, bias: Flag = True, init: Operand | None = None
) -> Node:
    """A learned linear map of the last axis. `init` defaults to `glorot`; the bias to 0."""
    initializer = _resolve_init(init, "glorot", (out, x.shape[-1]))
    return _apply_affine_map(call, x, out, "", initializer, _ZEROS if bias else None)


@builtin
def mlp(
    call: CallContext,
    x: Tensor,
    widths: Sizes,
    activation: Operand | None = None,
    bias: Flag = True,
) -> Node:
    """Linear layers with `activation` (default `relu`) between them, and none after the last."""
    hidden_activation = activation or Operand(PREDEFINED["relu"], call.span)
    call.state.count_steps(10 * len(widths), call.frame, call.span)
    for layer_number, out in enumerate(widths, 1):
        if layer_number > 1:
            path = (*call.path, PathSegment("activation", (layer_number,)))
            x = coercion.to_float_tensor(
                Operand(
                    call.invoke_callee(hidden_activation, [Operand(x, call.span)], path), call.span
                )
            )
        initializer = make_uniform_init(x.shape[-1])
        x = _apply_affine_map(
            call, x, out, f"_{layer_number}", initializer, initializer if bias else None
        )
    return x


@builtin
def embed(
    call: CallContext, x: Operand, width: Size, init: Operand | None = None, classes: Sizes = ()
) -> Node:
    """A learned embedding for each class or id. `init` defaults to `normal`. A list of n classes,
    or an `int[n]` with `classes`, returns `[n, width]`. One `classes` count shares one table."""
    if init and is_number(init.value) and init.value > 1:
        help_text = f"the row count is inferred from the class: `embed({x.span.excerpt}, WIDTH)`"
        raise call.make_error(
            "arguments", "init", f"`init` would initialize every weight to {init.value}", help_text
        )

    def embed_column(column: Node, leaf: str) -> Node:
        shape = (column.type.class_count, width)
        table = call.get_weight(leaf, shape, _resolve_init(init, "normal", shape))
        return make_node("embed", table, column)

    if classes:
        columns = _split_class_vector(call, x, classes)
    elif isinstance(x.value, tuple) and x.value:
        columns = [coercion.to_class_tensor(Operand(item, x.span)) for item in x.value]
    else:
        return embed_column(coercion.to_class_tensor(x), "weight")
    rows = (
        embed_column(column, "weight" if len(classes) == 1 else f"weight_{number}")
        for number, column in enumerate(columns, 1)
    )
    return stack(call, Operand(tuple(rows), x.span))


def _split_class_vector(call: CallContext, x: Operand, class_counts: Shape) -> list[Node]:
    vector = coercion.to_numeric_tensor(x)
    if vector.type.dtype != "int" or len(vector.shape) != 1 or vector.domain is None:
        raise coercion.make_type_error(x, "an `int[n]` value on a set")
    size = vector.shape[0]
    if len(class_counts) not in (1, size):
        message = f"{x.quoted} has {size} elements, but `classes` has {len(class_counts)} counts"
        raise call.make_error("shape-mismatch", "classes", message)
    call.state.count_steps(10 * size, call.frame, call.span)
    columns = []
    for index, count in zip(range(size), cycle(class_counts)):
        value = builder.slice_axis(vector, -1, index, index + 1)
        clamped_codes = builder.apply("minimum", builder.apply("maximum", value, 0), count - 1)
        message = f"`{x.span.excerpt}[{index}]` must be in the range 0 to {count - 1}"
        is_valid = builder.apply("eq", value, clamped_codes)
        call.state.requirements.append(make_node("require", is_valid, attrs=(message,)))
        columns.append(make_node("to_class", clamped_codes, attrs=(count,)))
    return columns


def _get_scale_and_shift(call: CallContext, x: Node) -> tuple[Node, Node]:
    return call.get_weight("weight", x.shape[-1:], _ONES), call.get_weight(
        "bias", x.shape[-1:], _ZEROS
    )


@builtin
def layer_norm(call: CallContext, x: Tensor, eps: Number = 1e-5) -> Node:
    """Standardises the last axis of each row, then scales and shifts it."""
    return decompositions.layer_norm(x, *_get_scale_and_shift(call, x), float(eps))


@builtin
def batch_norm(call: CallContext, x: Tensor, eps: Number = 1e-5, momentum: Number = 0.1) -> Node:
    """Normalises each feature with batch statistics in training, else running statistics."""
    if x.domain is None:
        raise call.make_error(
            "domain-mismatch", "x", f"{call.quote_argument('x')} has no rows: it is on no set"
        )
    if eps <= 0 or not 0 <= momentum <= 1:
        raise call.make_error(
            "out-of-range",
            "eps",
            "`eps` must be positive, and `momentum` in [0, 1]"
            f", got eps = {eps}, momentum = {momentum}",
        )
    affine_weights = _get_scale_and_shift(call, x)
    mean = call.get_weight("running_mean", x.shape[-1:], _ZEROS, learned=False)
    variance = call.get_weight("running_var", x.shape[-1:], _ONES, learned=False)
    return make_node(
        "batch_norm", x, *affine_weights, mean, variance, attrs=(float(eps), float(momentum))
    )


@builtin
def standardize(call: CallContext, x: Operand) -> Node:
    """`(x - mean) / std` of an attribute, fitted on training rows. Missing values become 0."""
    value = coercion.to_numeric_tensor(x)
    attribute = value.args[0] if value.op == "step" else value
    if attribute.op != "input":
        help_text = "apply it to the attribute itself; for computed values use `batch_norm`"
        raise coercion.make_type_error(x, "a declared attribute", help_text)
    call.state.standardized.add(attribute)
    mean, scale = call.state.get_scaling_buffers(attribute, call.span)
    is_present = builder.apply("eq", value, value)
    centered_values = builder.sub(builder.where(is_present, value, mean), mean)
    if attribute.attrs.name + RESIDUAL_SUFFIX in call.state.sizes:
        mean_residual = call.state.get_scaling_buffer(attribute, "mean_residual", 0.0, call.span)
        correction = builder.sub(make_residual_input(attribute), mean_residual)
        centered_values = builder.add(centered_values, builder.where(is_present, correction, 0.0))
    return builder.div(centered_values, scale)


def _compute_gates(call: CallContext, x: Node, state: Node, gate_count: int) -> tuple[Node, Node]:
    width = state.shape[-1]
    initializer = make_uniform_init(width)
    from_input = _apply_affine_map(call, x, gate_count * width, "_ih", initializer, initializer)
    from_state = _apply_affine_map(call, state, gate_count * width, "_hh", initializer, initializer)
    coercion.check_broadcastable(
        [from_input, from_state], [call.get_span("x"), call.get_span("h")], "combine"
    )
    return from_input, from_state


@builtin
def gru_cell(call: CallContext, x: Tensor, h: Tensor) -> Node:
    """The next state of a gated recurrent unit, as PyTorch's `GRUCell`."""
    x, h = call.unify_domains(x=x, h=h)
    return decompositions.gru(*_compute_gates(call, x, h, 3), h)


@builtin
def lstm_cell(call: CallContext, x: Tensor, h: Tensor, c: Tensor) -> Value:
    """The next `[h, c]` of a long short-term memory, as PyTorch's `LSTMCell`."""
    x, h, c = call.unify_domains(x=x, h=h, c=c)
    gates = builder.add(*_compute_gates(call, x, h, 4))
    spans = [call.get_span("h"), call.get_span("c")]
    coercion.check_broadcastable([decompositions.split_chunks(gates, 4)[0], c], spans, "combine")
    return decompositions.lstm(gates, c)


@builtin
def shared(call: CallContext, layer: Operand) -> Shared:
    """A layer or built-in whose calls all share the same weights."""
    callee = layer.value
    if not isinstance(callee, Layer | Builtin):
        raise coercion.make_type_error(
            layer, "a layer", "pass the layer without calling it: `shared(mlp)`"
        )
    label = make_weight_label(call.frame.assignment_target, callee.label)
    return Shared(callee, (*call.path[:-1], call.path[-1]._replace(label=label)))
