"""Renders an explanation as plain text for the terminal."""

import io
import shutil

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gnnspec.tools.explain.sections import Explanation, Section

_INDENT = 0, 0, 0, 2


def render_text(explanation: Explanation, with_sources: bool = False) -> str:
    width = shutil.get_terminal_size((100, 0)).columns
    console = Console(file=(buffer := io.StringIO()), width=width, color_system=None)
    console.print(
        _sanitize_text(f"{explanation.name}: {', '.join(explanation.summary)}"), soft_wrap=True
    )
    for section in explanation.sections:
        console.print(Text(f"\n{section.title}"))
        if section.rows:
            console.print(Padding(_build_table(section, explanation), _INDENT, expand=False))
            console.line(bool(section.notes))
        for note in section.notes:
            console.print(Padding(_sanitize_text(note), _INDENT, expand=False))
    lines = buffer.getvalue().splitlines()
    for name, text in explanation.sources.items() if with_sources else ():
        numbered_lines = (f"{n:5}  {line}" for n, line in enumerate(text.rstrip().split("\n"), 1))
        lines += (_sanitize_text(line).plain for line in ("", f"Source of {name}", *numbered_lines))
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _sanitize_text(text: str) -> Text:
    """Disable Rich markup and replace the control characters in `text` with spaces."""
    return Text("".join(character if character.isprintable() else " " for character in text))


def _build_table(section: Section, explanation: Explanation) -> Table:
    table = Table(box=None, pad_edge=False)
    for title, cell in zip(section.columns, section.rows[0], strict=True):
        table.add_column(
            title, justify="left" if isinstance(cell, str) else "right", overflow="fold"
        )
    for row in section.rows:
        table.add_row(*(_sanitize_text(explanation.format_cell(cell)) for cell in row))
    return table
