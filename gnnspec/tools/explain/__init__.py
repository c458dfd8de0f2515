"""Describes a model as text, HTML or an SVG diagram, without importing torch."""

from gnnspec.compiler.backends.svg.diagram import render_diagram
from gnnspec.tools.explain.exported import explain_export
from gnnspec.tools.explain.page import render_page
from gnnspec.tools.explain.sections import Explanation, explain_program
from gnnspec.tools.explain.text import render_text

__all__ = [
    "Explanation",
    "explain_export",
    "explain_program",
    "render_diagram",
    "render_page",
    "render_text",
]
