"""Renders an explanation as a self-contained HTML page."""

import re
from html import escape
from pathlib import Path

from pygments import highlight
from pygments.formatters import HtmlFormatter

from gnnspec.compiler.backends.svg.diagram import render_diagram
from gnnspec.core.diagnostics import Span
from gnnspec.core.html import render_html_page
from gnnspec.tools.explain.sections import Cell, Explanation, Section
from gnnspec.tools.lexer import GnnLexer


def render_page(explanation: Explanation) -> str:
    diagram = render_diagram(explanation.name, explanation.flow) if explanation.flow else ""
    sections = "\n".join(_render_section(section, explanation) for section in explanation.sections)
    sources = (
        _render_source(file_index, *file)
        for file_index, file in enumerate(explanation.sources.items())
    )
    body = f"""<h1>{escape(explanation.name)}</h1>
<p>{escape(" · ".join(explanation.summary))}</p>
{diagram and f"<figure>{diagram}</figure>"}
<div class="sections">{sections}</div>
{"".join(sources)}"""
    return render_html_page(
        f"{explanation.name}, explained", Path(__file__).with_suffix(".css"), body
    )


def _render_inline_code(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _render_section(section: Section, explanation: Explanation) -> str:
    file_indices = {
        Path(name).name: file_index for file_index, name in enumerate(explanation.sources)
    }

    def render_element(tag: str, text: str, sample_cell: Cell) -> str:
        return f"<{tag}{'' if isinstance(sample_cell, str) else ' class=number'}>{text}</{tag}>"

    def render_cell(cell: Cell) -> str:
        text = _render_inline_code(explanation.format_cell(cell))
        if isinstance(cell, Span) and cell.source.path.name in file_indices:
            return f'<a href="#file{file_indices[cell.source.path.name]}-{cell.line}">{text}</a>'
        return text

    rows = [
        "".join(render_element("td", render_cell(cell), cell) for cell in row)
        for row in section.rows
    ]
    if rows:
        titles = zip(section.columns, section.rows[0], strict=True)
        rows.insert(0, "".join(render_element("th", title, cell) for title, cell in titles))
    table = "".join(f"<tr>{row}</tr>\n" for row in rows)
    notes = "".join(f"<p>{_render_inline_code(note)}</p>" for note in section.notes)
    return (
        f"<section><h2>{section.title}</h2>{table and f'<table>{table}</table>'}{notes}</section>"
    )


def _render_source(file_index: int, name: str, text: str) -> str:
    formatter = HtmlFormatter(linenos="inline", linespans=f"file{file_index}")
    code = highlight(text, GnnLexer(stripnl=False), formatter)
    return f"<section><h2>{escape(name)}</h2>{code}</section>"
