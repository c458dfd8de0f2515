"""The result of `gnnspec init`, and the formatting of the parts of a generated spec."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from gnnspec.tools.scaffold.columns import InferredAttribute

_MAX_LINE_WIDTH = 100


@dataclass(frozen=True)
class Scaffold:
    text: str
    notes: tuple[str, ...]
    """Excluded data and assumptions. The spec repeats them as comments."""
    is_trainable: bool
    diagram: str | None = None
    """An SVG image of a database's schema."""


def format_block(header: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{header} {{", textwrap.indent("\n".join(lines), "  "), "}"])


def format_comment(text: str) -> list[str]:
    # Line breaks in user-supplied names are removed, because they would terminate the comment.
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(printable, _MAX_LINE_WIDTH - 4)]


def format_attribute(attribute: InferredAttribute) -> str:
    declared = f"{attribute.name}: {attribute.type}"
    if attribute.columns == (attribute.name,):
        return declared
    quoted = [json.dumps(column, ensure_ascii=False) for column in attribute.columns]
    return f"{declared} from " + (quoted[0] if len(quoted) == 1 else f"[{', '.join(quoted)}]")
