"""Hover text for symbols."""

import inspect

from gnnspec.compiler.frontend.checker.binding import format_layer_signature
from gnnspec.compiler.frontend.checker.builtins.registry import format_signature
from gnnspec.compiler.frontend.checker.state import SymbolInfo
from gnnspec.compiler.frontend.checker.values import (
    Builtin,
    Layer,
    Poison,
    Shared,
    Value,
    describe_domain,
    describe_value,
    is_set,
    is_tensor,
)
from gnnspec.compiler.frontend.syntax.comments import get_doc_comment
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.sets import format_set

_MAX_LISTED_ITEMS = 8


def format_call_signature(value: Value) -> str | None:
    """The signature of a layer or built-in, or None for other values."""
    if isinstance(value, Shared):
        return format_call_signature(value.callee)
    if isinstance(value, Layer):
        return format_layer_signature(value.definition)
    return format_signature(value) if isinstance(value, Builtin) else None


def get_documentation(value: Value) -> str:
    if isinstance(value, Shared):
        return f"{get_documentation(value.callee)}\n\nEvery call uses the same weights.".strip()
    if isinstance(value, Layer):
        return get_doc_comment(value.definition.span)
    return inspect.getdoc(value.function) or "" if isinstance(value, Builtin) else ""


def summarize_value(value: Value, depth: int = 0) -> str:
    """One line: a type, a signature or a constant."""
    if is_tensor(value):
        return format_type(value.type)
    if isinstance(value, tuple) and depth < 2:
        items = [summarize_value(item, depth + 1) for item in value[:_MAX_LISTED_ITEMS]]
        return f"[{', '.join([*items, *['...'] * (len(value) > _MAX_LISTED_ITEMS)])}]"
    if depth and is_set(value):
        return format_set(value)
    if isinstance(value, str):
        return '"' + " ".join(value[:60].split()) + '"'
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    return (
        ""
        if isinstance(value, Poison)
        else format_call_signature(value) or describe_value(value).replace("`", "")
    )


def render_hover(symbol_name: str, symbol: SymbolInfo) -> str | None:
    value = symbol.value
    if isinstance(value, Poison):
        return None
    if call_signature := format_call_signature(value):
        heading, text = call_signature, get_documentation(value)
    elif is_tensor(value):
        heading, text = f"{symbol_name}: {summarize_value(value)}", describe_domain(value.domain)
    elif value is None or isinstance(value, int | float | str | tuple):
        heading, text = f"{symbol_name} = {summarize_value(value)}", ""
    else:
        heading, text = symbol_name, describe_value(value)
    return f"```gnn\n{heading}\n```\n{text}".strip()
