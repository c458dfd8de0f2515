"""Formats a spec, and verifies that the result parses to the same syntax tree."""

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.comments import find_comments
from gnnspec.compiler.frontend.syntax.parser import parse_file
from gnnspec.core.diagnostics import Source, SpecError
from gnnspec.errors import GnnspecError
from gnnspec.tools.formatter.layout import render_layout
from gnnspec.tools.formatter.printer import Printer


def format_source(source: Source) -> str:
    """Raises `SpecError` for a syntax error."""
    file = parse_file(source)
    text = render_layout(Printer(source).format_file(file))
    if text == source.text:
        return text
    try:
        if _extract_content(parse_file(Source(source.path, text))) == _extract_content(file):
            return text
    except SpecError as error:
        if (diagnostic := error.diagnostics[0]).code == "limit":
            raise GnnspecError(f"{source.path}: after formatting, {diagnostic.message}") from None
    raise GnnspecError(
        f"{source.path}: not formatted, because joining lines would change the syntax tree;"
        " rename identifiers that match a keyword, such as `pass`"
    )


def _extract_content(file: tree.File) -> list[object]:
    """The syntax nodes and comments of `file`, without source positions."""

    def summarize_value(value: object) -> object:
        if isinstance(value, tuple):
            return len(value)
        return type(value) if isinstance(value, tree.Syntax) else repr(value)

    nodes = [
        (
            type(node),
            *(summarize_value(value) for name, value in vars(node).items() if name != "span"),
        )
        for node in file.walk_subtree()
    ]
    return [nodes, [comment.text.rstrip() for comment in find_comments(file.span.source)]]
