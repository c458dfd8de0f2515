"""`grad`, which the checker expands into ordinary ops."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import CallContext, builtin
from gnnspec.compiler.frontend.checker.values import Operand, is_tensor
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import NotDifferentiableError, build_gradients
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.radial import build_radial_tangents
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.diagnostics import Label, make_spec_error

# The builder folds consecutive views, so the users of a view may read its operand instead.
_VIEW_OPS = ("reshape", "slice", "transpose")


@builtin
def grad(call: CallContext, y: Operand, x: Operand) -> Node:
    """The gradient of the sum of all elements of `y` with respect to `x`, on the set of `x`."""
    result, variable = _require_float(y), _require_float(x)
    views, source = [], variable
    while source.op in _VIEW_OPS:
        views.append(source)
        source = source.args[0]
    if source.op in ("constant", "broadcast"):
        message = f"{x.quoted} is a constant, so it has no gradient"
        help_text = "derive it from an attribute, as in `strain = 0 * global.cell`"
        raise call.make_error("not-differentiable", "x", message, help_text)
    gradient = _build_gradient(call, result, source)
    for view in reversed(views):
        gradient = make_node(view.op, gradient, attrs=view.attrs)
    call.state.arena.gradients[gradient] = result, variable
    return gradient


def _require_float(operand: Operand) -> Node:
    if not is_tensor(operand.value) or operand.value.type.dtype != "float":
        raise coercion.make_type_error(operand, "a tensor of floats")
    return operand.value


def _build_gradient(call: CallContext, y: Node, x: Node) -> Node:
    arena, nodes = call.state.arena, sort_topologically([y])
    variable = arena.variable
    call.state.count_steps(len(nodes) // 8, call.frame, call.span)
    # Inside a loop, the gradient is that of one iteration: its state and inputs are independent.
    loop_inputs = {n for n in nodes if n.op in ("carry", "step") and n.loop == call.state.loop}
    try:
        tangents = build_radial_tangents(y, x, loop_inputs)
        seeds = [(y, builder.fill(1, y.type))]
        gradient = build_gradients(seeds, {x}, loop_inputs, tangents).get(x)
    except NotDifferentiableError as error:
        name = "dropout" if "dropout" in error.node.op else error.node.op
        location = "" if error.node.loop is None else " inside a loop"
        raise make_spec_error(
            "not-differentiable",
            f"`grad` cannot differentiate through `{name}`{location}",
            call.span,
            related=[Label(error.node.span, "computed here")] if error.node.span else [],
            help="apply `detach` to its result to treat it as a constant",
        ) from None
    finally:
        arena.span, arena.variable = call.span, variable
    if gradient is None:
        raise call.make_error(
            "not-differentiable",
            "x",
            f"{call.quote_argument('y')} does not depend on {call.quote_argument('x')}",
            "no gradient flows through `detach`, comparisons, rounding or the choice of edges",
        )
    return gradient
