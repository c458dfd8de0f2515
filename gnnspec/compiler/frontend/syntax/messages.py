"""Converts Lark exceptions to syntax diagnostics. Lark's own messages are never shown."""

import re

from lark import UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from gnnspec.core.diagnostics import Diagnostic, Label, Source, Span
from gnnspec.errors import suggest_similar_name

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_LEXEME = re.compile(r'#[^\n]*|"(?:[^"\\\n]|\\.)*"|[\w.]+|[-+*/<>=!&|]+|\S')
_DECLARATIONS = ("use", "const", "graph", "layer", "model", "train")
_STATEMENTS = (
    "output",
    "return",
    "order",
    "repeat",
    "message",
    "aggregate",
    "update",
    "predict",
    "minimize",
)

# Help for syntax from other languages, keyed by the token at or just before the error.
_FOREIGN_SYNTAX_HELP = {
    "'": 'string literals use double quotes: `"like this"`',
    "\u201c": 'use ASCII double quotes: `"like this"`',
    '"': 'terminate the string with `"` on the same line',
    "^": "exponentiation is written `a ** b`",
    "&&": "write `and`",
    "&": "write `and`",
    "||": "write `or`",
    "|": "write `or`",
    "!": "write `not`",
    "//": "a comment starts with `#`",
    "def": "a function is declared as `layer Name(x) { ... }`",
    "import": "import a layer with `use std.conv (GCN)`",
    "elif": "write `else if`",
    "else": "use `where(condition, a, b)` or `if condition { ... } else { ... }`",
    "...": "subscripts index only feature axes, so PyTorch's `x[..., :4]` is `x[:4]`",
    "let": "assignments have no keyword: `name = value`",
}

# (accepted terminal, description of the expected input, help text). The first match is used.
_EXPECTATIONS = (
    ("NUMBER", "a value", None),
    ("ARROW", "`->` or `--`", "write `a -> b` for directed edges, or `a -- b` for undirected"),
    ("MODEL", "a declaration", "use one of `use`, `const`, `graph`, `layer`, `model`, `train`"),
    ("NODE", "`node`, `edge`, `global` or `}`", None),
    ("OUTPUT", "a statement or `}`", None),
    ("PREDICT", "`predict`, `minimize`, a setting or `}`", None),
    ("UPDATE_WITH", "`=`", "a statement assigns a value: `name = ...`"),
    ("NAME", "a name", None),
    ("_FROM", "`from`", "write `predict SET.ATTRIBUTE from OUTPUT`"),
    ("_IN", "`in`", "write `for item in list { ... }`"),
    ("CLOSE_PAREN", "`,` or `)`", None),
    ("CLOSE_BRACKET", "`,` or `]`", None),
    ("LBRACE", "`{`", "enclose the block in `{` and `}`"),
    ("COLON", "`:`", None),
    ("EQUALS", "`=`", None),
    ("OPEN_PAREN", "`(`", "list the names in parentheses, as in `use std.conv (GCN)`"),
    ("STRING", "a column name in double quotes", None),
)


def explain_syntax_error(error: UnexpectedInput, source: Source, text: str) -> Diagnostic:
    """Convert `error` to a diagnostic. `text` is `source` with earlier invalid lines blanked."""
    is_eof = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    offset = len(text) if is_eof else error.pos_in_stream or 0
    preceding_lexemes = [
        Span(source, *lexeme.span())
        for lexeme in _LEXEME.finditer(text, 0, offset)
        if not lexeme[0].startswith("#")
    ]
    lexeme = _LEXEME.match(text, offset)
    current_lexeme = Span(source, offset, lexeme.end() if lexeme else offset)
    previous_lexeme = preceding_lexemes[-1] if preceding_lexemes else current_lexeme

    if diagnostic := _find_unbalanced_bracket(
        preceding_lexemes, current_lexeme, is_eof
    ) or _find_trailing_operator(preceding_lexemes, current_lexeme):
        return diagnostic

    accepted_terminals = _get_accepted_terminals(error)
    expected, help_text = next(
        (
            (expected, help_text)
            for terminal, expected, help_text in _EXPECTATIONS
            if terminal in accepted_terminals
        ),
        ("the end of the expression", None),
    )
    if "UPDATE_WITH" in accepted_terminals and (
        hint := suggest_similar_name(previous_lexeme.text, _STATEMENTS)
    ):
        return Diagnostic(
            "syntax", f"`{previous_lexeme.excerpt}` is not a statement", previous_lexeme, help=hint
        )
    if previous_lexeme.text.endswith(".append"):
        help_text = (
            f"append to a list with `{previous_lexeme.text.removesuffix('.append')} += [item]`"
        )
    elif current_lexeme.text == "," and "CLOSE_PAREN" in accepted_terminals:
        expected, help_text = "`)`", "list literals use square brackets: `[3, 4]`"
    keywords = [
        word for word in (*_DECLARATIONS, "node", "edge") if word.upper() in accepted_terminals
    ]
    help_text = (
        _FOREIGN_SYNTAX_HELP.get(current_lexeme.text)
        or _FOREIGN_SYNTAX_HELP.get(previous_lexeme.text)
        or suggest_similar_name(current_lexeme.text, keywords)
        or help_text
    )
    if is_eof or (
        current_lexeme.line > previous_lexeme.line
        and expected.startswith(("`=", "`:", "`{", "`(", "a v"))
    ):
        message = f"expected {expected} after `{previous_lexeme.excerpt}`"
        return Diagnostic("syntax", message, previous_lexeme, help=help_text)
    actual = (
        f"`{current_lexeme.excerpt}`"
        if current_lexeme.text.isprintable()
        else f"U+{ord(current_lexeme.text[0]):04X}"
    )
    return Diagnostic(
        "syntax", f"expected {expected}, but found {actual}", current_lexeme, help=help_text
    )


def _get_accepted_terminals(error: UnexpectedInput) -> set[str]:
    if isinstance(error, UnexpectedToken | UnexpectedCharacters) and error.interactive_parser:
        return set(error.interactive_parser.accepts())
    return set()


def _find_unbalanced_bracket(
    preceding_lexemes: list[Span], current_lexeme: Span, is_eof: bool
) -> Diagnostic | None:
    bracket_stack: list[Span] = []
    for lexeme in preceding_lexemes:
        if lexeme.text in _CLOSING_BRACKETS:
            bracket_stack.append(lexeme)
        elif lexeme.text in _CLOSING_BRACKETS.values() and bracket_stack:
            bracket_stack.pop()
    is_closing = current_lexeme.text in _CLOSING_BRACKETS.values()
    if not bracket_stack:
        return (
            Diagnostic("syntax", f"unmatched `{current_lexeme.text}`", current_lexeme)
            if is_closing
            else None
        )

    opener = bracket_stack[-1]
    closing_bracket = _CLOSING_BRACKETS[opener.text]
    remaining_text = opener.source.text[opener.start :]
    is_unclosed = remaining_text.count(opener.text) > remaining_text.count(closing_bracket)
    is_new_statement = current_lexeme.line > opener.line and (
        opener.text != "{" or preceding_lexemes[-1].text in _DECLARATIONS
    )
    if (
        is_eof
        or (is_closing and current_lexeme.text != closing_bracket and is_unclosed)
        or (is_new_statement and is_unclosed)
    ):
        related_labels = () if is_eof else (Label(current_lexeme, "still open here"),)
        message = f"unclosed `{opener.text}`"
        return Diagnostic(
            "syntax", message, opener, related=related_labels, help=f"add `{closing_bracket}`"
        )
    return None


def _find_trailing_operator(
    preceding_lexemes: list[Span], current_lexeme: Span
) -> Diagnostic | None:
    """Detect a trailing operator, which consumes the start of the next statement as its operand."""
    earlier_lexemes = [
        lexeme for lexeme in preceding_lexemes[-4:] if lexeme.line < current_lexeme.line
    ]
    if (
        earlier_lexemes
        and earlier_lexemes[-1] is not preceding_lexemes[-1]
        and earlier_lexemes[-1].text[-1] in "+-*/=<>@"
    ):
        return Diagnostic(
            "syntax", f"expected a value after `{earlier_lexemes[-1].text}`", earlier_lexemes[-1]
        )
    return None
