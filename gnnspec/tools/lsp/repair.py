"""Syntax error recovery: erases unparsable lines so that the remaining lines can be checked."""

from lark import UnexpectedInput

from gnnspec.compiler.frontend.syntax.comments import mask_comments_and_strings
from gnnspec.compiler.frontend.syntax.parser import get_lark_parser
from gnnspec.core.diagnostics import Source

_MAX_ATTEMPTS = 12


def repair_source(source: Source, cursor: int | None = None) -> Source:
    """Preserves character offsets. On a syntax error, the line at `cursor` is erased first."""
    text = _close_braces(source.text)
    for _ in range(_MAX_ATTEMPTS):
        try:
            get_lark_parser().parse(text, start="file")
            return Source(source.path, text)
        except UnexpectedInput as error:
            error_offset = _locate_error(text, error) if cursor is None else cursor
        text, cursor = _erase_line(text, error_offset), None
    return Source(source.path, "")


def _close_braces(text: str) -> str:
    code = mask_comments_and_strings(text)
    return text + "\n}" * max(0, code.count("{") - code.count("}"))


def _locate_error(text: str, error: UnexpectedInput) -> int:
    """The parser reports an incomplete line on the next line, so check the previous line too."""
    code, error_offset = mask_comments_and_strings(text), error.pos_in_stream or 0
    before = code[: code.rfind("\n", 0, error_offset) + 1].rstrip()
    last_line = before.rpartition("\n")[2]
    has_open_bracket = sum(map(last_line.count, "([")) > sum(map(last_line.count, ")]"))
    is_balanced = code.count(")") >= code.count("(") and code.count("]") >= code.count("[")
    is_incomplete = before.endswith(tuple(".=+-*/@<>:")) or last_line.strip().isidentifier()
    return (
        len(before) - 1 if is_incomplete or (has_open_bracket and not is_balanced) else error_offset
    )


def _erase_line(text: str, offset: int) -> str:
    """Erase the line at `offset` and any block it opens. Preserve braces that close a block."""
    code = mask_comments_and_strings(text)
    start, end = code.rfind("\n", 0, offset) + 1, (code + "\n").index("\n", offset)
    depth, unmatched = 0, []
    for position in range(start, len(code)):
        if position >= end and depth == 0:
            break
        end = max(end, position + 1)
        if code[position] == "}" and depth == 0:
            unmatched.append(position)
        else:
            depth += (code[position] == "{") - (code[position] == "}")
    # A closing brace with no open block is the syntax error, so it is erased too.
    preserved_offsets = unmatched if code.count("{", 0, start) > code.count("}", 0, start) else []
    replacement = (
        character if character == "\n" or index in preserved_offsets else " "
        for index, character in enumerate(text[start:end], start)
    )
    return text[:start] + "".join(replacement) + text[end:]
