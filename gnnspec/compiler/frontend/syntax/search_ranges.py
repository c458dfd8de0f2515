"""Collects and validates the `tune(...)` calls of a spec, which declare its search space."""

from collections.abc import Iterator
from dataclasses import dataclass

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.core.diagnostics import Span, SpecError, make_spec_error

_PARAMETERS = ("default", "choices", "low", "high", "log")
_USAGE = "write `tune(64, [32, 64, 128])` or `tune(0.01, low = 1e-4, high = 0.1, log = true)`"


@dataclass(frozen=True)
class SearchRange:
    """One `tune` call. It has either `choices` or `bounds`."""

    owner: str
    """The constant, model parameter or setting whose value contains the call."""
    owner_value: Span
    span: Span
    default: Span
    choices: tuple[Span, ...] = ()
    bounds: tuple[float, float] | None = None
    """Integers if the default and both bounds are written as integers."""
    is_logarithmic: bool = False


def is_tune_call(node: tree.Syntax | None) -> bool:
    callee = node.callee if isinstance(node, tree.Call) else None
    return isinstance(callee, tree.Name) and callee.text == "tune"


def get_tune_default(expression: tree.Expression) -> tree.Expression:
    """Return the default of a `tune` call, and any other expression unchanged."""
    if isinstance(expression, tree.Call) and is_tune_call(expression):
        return _bind_arguments(expression)["default"]
    return expression


def iter_overridable_values(file: tree.File) -> Iterator[tuple[str, tree.Expression]]:
    """Yield the name and value of each constant, model parameter and setting."""
    for declaration in file.declarations:
        if isinstance(declaration, tree.Const):
            yield declaration.name.text, declaration.value
        elif isinstance(declaration, tree.Model):
            yield from (
                (parameter.name.text, parameter.default)
                for parameter in declaration.parameters
                if parameter.default
            )
        elif isinstance(declaration, tree.Train):
            settings = (entry for entry in declaration.entries if isinstance(entry, tree.Setting))
            yield from ((setting.name.text, setting.value) for setting in settings)


def is_tune_shadowed(file: tree.File) -> bool:
    """Whether `file` defines or imports its own `tune`, at any scope."""
    for node in file.walk_subtree():
        match node:
            case tree.Use() | tree.For() | tree.Comprehension():
                names: tuple[tree.Syntax, ...] = node.names
            case tree.Assign():
                names = node.targets
            case tree.Const() | tree.Layer() | tree.Parameter() | tree.Set():
                names = (node.name,)
            case _:
                continue
        if any(isinstance(name, tree.Name) and name.text == "tune" for name in names):
            return True
    return False


def find_search_ranges(file: tree.File) -> list[SearchRange]:
    """Return the ranges in source order. Raises `SpecError` for an invalid `tune` call."""
    if "tune" not in file.span.source.text or is_tune_shadowed(file):
        return []
    owners = {
        id(node): (name, value.span)
        for name, value in iter_overridable_values(file)
        for node in value.walk_subtree()
    }
    ranges: list[SearchRange] = []
    for call in file.walk_subtree():
        if isinstance(call, tree.Call) and is_tune_call(call):
            if id(call) not in owners:
                message = "`tune` must be in the value of a model parameter, a `const` or a setting"
                raise _make_error(message, call)
            if ranges and call.span.start < ranges[-1].span.end:
                raise _make_error("`tune` calls cannot be nested", call)
            ranges.append(_parse_range(call, *owners[id(call)]))
    return ranges


def _make_error(message: str, node: tree.Syntax) -> SpecError:
    return make_spec_error("arguments", message, node.span, help=_USAGE)


def _bind_arguments(call: tree.Call) -> dict[str, tree.Expression]:
    arguments = {}
    for index, argument in enumerate(call.arguments):
        name = argument.name.text if argument.name else "".join(_PARAMETERS[index : index + 1])
        if name not in _PARAMETERS or name in arguments:
            message = (
                f"unknown or duplicate argument of `tune`: `{name or argument.value.span.excerpt}`"
            )
            raise _make_error(message, argument)
        arguments[name] = argument.value
    if "default" not in arguments:
        raise _make_error("`tune` requires a default value", call)
    return arguments


def _parse_range(call: tree.Call, owner: str, owner_value: Span) -> SearchRange:
    arguments = _bind_arguments(call)
    location = owner, owner_value, call.span, arguments["default"].span
    if arguments.keys() == {"default", "choices"}:
        choices = arguments["choices"]
        if not isinstance(choices, tree.List) or not choices.items:
            raise _make_error(
                f"`choices` must be a non-empty list literal, got `{choices.span.excerpt}`", choices
            )
        return SearchRange(*location, choices=tuple(item.span for item in choices.items))
    if arguments.keys() - {"log"} != {"default", "low", "high"}:
        raise _make_error("`tune` requires either `choices`, or both `low` and `high`", call)
    default, low, high = (_parse_number(arguments[name]) for name in ("default", "low", "high"))
    if not low <= default <= high:
        raise _make_error(f"the default {default} is not in the range [{low}, {high}]", call)
    log = arguments["log"].span.text if "log" in arguments else "false"
    if log not in ("true", "false"):
        raise _make_error(f"`log` must be `true` or `false`, got `{log}`", arguments["log"])
    if log == "true" and low <= 0:
        raise _make_error(f"`log = true` requires `low` > 0, not {low}", arguments["low"])
    if not all(isinstance(number, int) for number in (default, low, high)):
        low, high = float(low), float(high)
    return SearchRange(*location, bounds=(low, high), is_logarithmic=log == "true")


def _parse_number(expression: tree.Expression) -> float:
    match expression:
        case tree.Literal(value=int() | float() as number):
            return number
        case tree.Unary(operator="-"):
            return -_parse_number(expression.operand)
    raise _make_error(
        "the default and bounds of a range must be number literals"
        f", got `{expression.span.excerpt}`",
        expression,
    )
