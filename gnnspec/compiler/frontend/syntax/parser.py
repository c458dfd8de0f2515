"""Reads and parses a spec, with error recovery to report multiple syntax errors per run."""

import re
from functools import cache
from pathlib import Path

from lark import Lark, Token, Tree, UnexpectedInput

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.builder import TreeBuilder
from gnnspec.compiler.frontend.syntax.messages import explain_syntax_error
from gnnspec.core import limits
from gnnspec.core.diagnostics import Diagnostic, Source, Span, SpecError, make_spec_error
from gnnspec.core.filesystem import GRAMMAR_PATH
from gnnspec.errors import GnnspecError

# Error recovery reparses the file once per error; this caps the total characters reparsed.
_MAX_RECOVERY_CHARACTERS = 100_000


@cache
def get_lark_parser() -> Lark:
    return Lark(
        GRAMMAR_PATH.read_text(encoding="utf-8"), parser="lalr", start=["file", "expression"]
    )


def read_source(path: Path, *, is_library: bool = False) -> Source:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return Source(path, file.read(limits.MAX_FILE_CHARACTERS + 1), is_library)
    except OSError as error:
        raise GnnspecError(f"{path}: cannot read the spec file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        valid_prefix = Source(path, error.object[: error.start].decode("utf-8-sig") + "?")
        span = Span(valid_prefix, len(valid_prefix.text) - 1, len(valid_prefix.text))
        raise make_spec_error(
            "encoding", "the file is not valid UTF-8", span, help="save the file as UTF-8"
        ) from None


def parse_file(source: Source) -> tree.File:
    if len(source.text) > limits.MAX_FILE_CHARACTERS:
        raise make_spec_error(
            "limit",
            f"a spec may be at most {limits.MAX_FILE_CHARACTERS:,} characters long",
            Span(source, limits.MAX_FILE_CHARACTERS, limits.MAX_FILE_CHARACTERS + 1),
            label="the limit is exceeded here",
            help="factor out repeated code with `repeat`, `for` or a layer",
        )
    text = source.text
    diagnostics: list[Diagnostic] = []
    while True:
        try:
            parse_tree = get_lark_parser().parse(text, start="file")
            break
        except UnexpectedInput as error:
            diagnostic = explain_syntax_error(error, source, text)
        if not diagnostics or diagnostic.span.line > diagnostics[-1].span.line + 1:
            diagnostics.append(diagnostic)
        repaired_text = _mask_line(text, diagnostic.span.start)
        is_over_budget = len(diagnostics) * len(text) > _MAX_RECOVERY_CHARACTERS
        if repaired_text == text or diagnostic is not diagnostics[-1] or is_over_budget:
            raise SpecError(diagnostics[: limits.MAX_REPORTED_ERRORS])
        text = repaired_text
    if diagnostics:
        raise SpecError(diagnostics[: limits.MAX_REPORTED_ERRORS])
    file = _build_syntax_tree(parse_tree, source)
    assert isinstance(file, tree.File)
    return file


def parse_expression(source: Source) -> tree.Expression:
    try:
        expression = _build_syntax_tree(
            get_lark_parser().parse(source.text, start="expression"), source
        )
    except UnexpectedInput as error:
        raise SpecError([explain_syntax_error(error, source, source.text)]) from None
    assert isinstance(expression, tree.Expression)
    return expression


def _build_syntax_tree(parse_tree: Tree[Token], source: Source) -> tree.Syntax:
    root = TreeBuilder(source).build_tree(parse_tree)
    level = [root]
    for _ in range(limits.MAX_NESTING_DEPTH):
        level = [child for node in level for child in node.iter_children()]
    if level:
        raise make_spec_error(
            "limit",
            f"nesting depth exceeds the limit of {limits.MAX_NESTING_DEPTH} levels",
            level[0].span,
            help="assign subexpressions to intermediate variables",
        )
    return root


def _mask_line(text: str, offset: int) -> str:
    """Blank the line at `offset`, unless it has a bracket that pairs with another line."""
    start = text.rfind("\n", 0, offset) + 1
    line = text[start:].partition("\n")[0]
    if line.count("{") != line.count("}") or re.search(r"[,(\[]\s*$", line):
        return text
    return text[:start] + " " * len(line) + text[start + len(line) :]
