"""Extracts comments, which the parser discards. Also works on text with syntax errors."""

import re

from gnnspec.core.diagnostics import Source, Span

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|#[^\n]*')


def find_comments(source: Source) -> list[Span]:
    matches = _STRING_OR_COMMENT.finditer(source.text)
    return [Span(source, *match.span()) for match in matches if match[0].startswith("#")]


def mask_comments_and_strings(text: str) -> str:
    """Mask comments with spaces and string literals with `"`, preserving character offsets."""
    return _STRING_OR_COMMENT.sub(
        lambda match: ('"' if match[0][0] == '"' else " ") * len(match[0]), text
    )


def get_doc_comment(span: Span) -> str:
    """Return the doc comment of a declaration: the comment lines directly above `span`."""
    lines, first_line = span.source.lines, span.line - 1
    while first_line and lines[first_line - 1].lstrip().startswith("#"):
        first_line -= 1
    return "\n".join(
        line.strip()[1:].removeprefix(" ") for line in lines[first_line : span.line - 1]
    )
