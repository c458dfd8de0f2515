"""Compares the Pygments lexer with the parser's tokens, and the editor grammars with the lexer."""

import json
import re
import subprocess
from pathlib import Path

from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

from gnnspec.compiler.frontend.syntax.keywords import KEYWORDS
from gnnspec.compiler.frontend.syntax.parser import get_lark_parser
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.tools.lexer import GnnLexer

EDITORS = Path(__file__).parents[2] / "editors"
EDGE_CASE_SOURCE = """graph { node order { total: float from "a # \\" b" } }  # in "a comment
model M(update = 1e-3) { order.total = f(update, order) + model2 output y = order.in }
"""
SPECS_TEXT = "".join(
    path.read_text(encoding="utf-8") for path in sorted(SPECS_DIRECTORY.glob("*.gnn"))
)
SCOPES = {
    Comment.Single: "comment.line.number-sign",
    String.Double: "string.quoted.double",
    Number: "constant.numeric",
    Name: "variable.other",
    Name.Attribute: "variable.other.property",
    Name.Builtin: "variable.language",
    Name.Class: "entity.name.type",
    Name.Function: "entity.name.function",
    Keyword: "keyword.control",
    Keyword.Constant: "constant.language",
    Keyword.Type: "storage.type",
    Operator: "keyword.operator",
}


def test_lexer_matches_parser_on_keywords_numbers_and_strings():
    for text in (
        EDGE_CASE_SOURCE,
        *(path.read_text(encoding="utf-8") for path in SPECS_DIRECTORY.glob("*.gnn")),
    ):
        parsed = list(get_lark_parser().parse_interactive(text, "file").iter_parse())
        actual = list(GnnLexer().get_tokens_unprocessed(text))
        assert not any(kind is Error for _, kind, _ in actual)
        keywords = {word.upper() for word in KEYWORDS if word != "global"}
        for token_type, names in (
            (Keyword, keywords),
            (Number, {"NUMBER"}),
            (String.Double, {"STRING"}),
        ):
            expected = [(x.start_pos, x.value) for x in parsed if x.type.lstrip("_") in names]
            assert [
                (offset, word) for offset, kind, word in actual if kind is token_type
            ] == expected


def test_pygments_finds_the_lexer():
    assert type(get_lexer_by_name("gnn")) is type(get_lexer_for_filename("a.gnn")) is GnnLexer


def test_textmate_grammar_matches_lexer(require_tool):
    extension = require_tool(EDITORS / "vscode/node_modules").parent
    command, text = (
        [require_tool("node"), Path(__file__).with_name("scopes.mjs"), extension],
        EDGE_CASE_SOURCE + SPECS_TEXT,
    )
    scoped = json.loads(subprocess.check_output(command, input=text, encoding="utf-8"))
    lexed = [
        [f"{SCOPES[kind]}.gnn", word]
        for kind, word in GnnLexer().get_tokens(text)
        if kind in SCOPES
    ]
    assert [token for token in scoped if token[0] != "source.gnn"] == lexed


def test_editor_grammars_list_every_keyword():
    for path in ("vscode/gnn.tmLanguage.json", "neovim/syntax/gnn.vim"):
        keyword_pattern = re.search(r"use(\|\w+)+", (EDITORS / path).read_text(encoding="utf-8"))[0]
        assert {*keyword_pattern.split("|"), "global"} == set(KEYWORDS)
