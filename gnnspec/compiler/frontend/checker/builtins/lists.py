"""Built-ins on lists, which are compile-time values."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import CallContext, Items, Natural, builtin
from gnnspec.compiler.frontend.checker.values import Operand, Value


@builtin
def range_(call: CallContext, count: Natural, stop: Operand | None = None) -> Value:
    """The list `[0, ..., count - 1]`, or with `stop`, the list `[count, ..., stop - 1]`."""
    numbers = range(count, coercion.to_non_negative_integer(stop)) if stop else range(count)
    call.state.count_steps(max(numbers.stop - numbers.start, 0), call.frame, call.span)
    return tuple(numbers)


@builtin
def enumerate_(call: CallContext, items: Items) -> Value:
    """The list of `[index, item]` pairs."""
    return tuple(enumerate(items))


@builtin
def len_(call: CallContext, items: Items) -> int:
    """The number of items in a list."""
    return len(items)


@builtin
def zip_(call: CallContext, first: Items, second: Items) -> Value:
    """The pairs of corresponding items of two lists of equal length."""
    if len(first) != len(second):
        message = f"`zip` requires lists of equal length, got {len(first)} and {len(second)} items"
        raise call.make_error("shape-mismatch", "second", message)
    return tuple(zip(first, second, strict=True))
