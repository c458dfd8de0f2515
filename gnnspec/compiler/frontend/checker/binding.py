"""Binds call arguments to the parameters of a layer or built-in."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gnnspec.compiler.frontend.checker.values import Operand
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.core.diagnostics import Span, make_spec_error
from gnnspec.errors import suggest_similar_name


class Arguments(NamedTuple):
    positional: list[Operand]
    named: list[tuple[tree.Name, Operand]]


def bind_arguments(
    arguments: Arguments,
    parameters: Sequence[str],
    required_names: Collection[str],
    signature: str,
    call: Span,
) -> dict[str, Operand]:
    callee, usage = signature.partition("(")[0], f"the signature is `{signature}`"
    if len(arguments.positional) > len(parameters):
        extra_argument = arguments.positional[len(parameters)]
        if callee in ("max", "min"):
            usage = f"the elementwise function is `{callee}imum(a, b)`"
        message = (
            f"`{callee}` takes at most {len(parameters)} argument{'s' * (len(parameters) != 1)}"
        )
        raise make_spec_error("arguments", message, extra_argument.span, help=usage)
    bound = dict(zip(parameters, arguments.positional, strict=False))
    for name, operand in arguments.named:
        if name.text not in parameters:
            hint = suggest_similar_name(name.text, parameters) or usage
            raise make_spec_error(
                "arguments", f"`{callee}` has no parameter `{name.text}`", name.span, help=hint
            )
        if name.text in bound:
            raise make_spec_error(
                "arguments", f"argument `{name.text}` is passed twice", name.span, help=usage
            )
        bound[name.text] = operand
    if missing_names := [
        f"`{name}`" for name in parameters if name in required_names and name not in bound
    ]:
        raise make_spec_error(
            "arguments", f"`{callee}` is missing {' and '.join(missing_names)}", call, help=usage
        )
    return bound


def format_layer_signature(definition: tree.Definition) -> str:
    parameters = ", ".join(parameter.span.excerpt for parameter in definition.parameters)
    return f"{definition.name.text}({parameters})"
