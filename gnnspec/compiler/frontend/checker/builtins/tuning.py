"""The built-in that declares a search range. `syntax.search_ranges` validates its arguments."""

from gnnspec.compiler.frontend.checker.builtins.registry import CallContext, Flag, builtin
from gnnspec.compiler.frontend.checker.values import Operand, Value


@builtin
def tune(
    call: CallContext,
    default: Operand,
    choices: Operand | None = None,
    low: Operand | None = None,
    high: Operand | None = None,
    log: Flag = False,
) -> Value:
    """The value `default`. `gnnspec tune` searches `choices`, or the range from `low` to `high`."""
    return default.value
