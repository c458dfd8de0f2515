"""A Pygments lexer, registered through an entry point under the name `gnn`."""

from typing import ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text

from gnnspec.compiler.frontend.syntax.keywords import KEYWORDS

# As in the grammar, an assignment target or the owner of a field access is not a keyword.
_KEYWORD_SUFFIX = r"\b(?![ \t]*(?:\.[^\W\d]|[,:)\]]|[-+*/]?=))"


class GnnLexer(RegexLexer):
    name = "gnnspec"
    aliases: ClassVar = ["gnn", "gnnspec"]
    filenames: ClassVar = ["*.gnn"]

    tokens: ClassVar = {
        "root": [
            (r"\s+", Text.Whitespace),
            (r"#.*", Comment.Single),
            (r'"(?:[^"\\\n]|\\.)*"?', String.Double),
            (r"(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", Number),
            (r"(\.)(\w+)", bygroups(Punctuation, Name.Attribute)),
            (r"(layer|model)([ \t]+)(\w+)", bygroups(Keyword, Text.Whitespace, Name.Class)),
            (r"(node|edge|const|output)([ \t]+)(\w+)", bygroups(Keyword, Text.Whitespace, Name)),
            (r"(?<=:\s)(?:float|int|bool|class|state)\b", Keyword.Type),
            (r"(?:true|false|none)\b", Keyword.Constant),
            (r"(?:src|dst|global|time)\b", Name.Builtin),
            (r"shared(?=\()", Name.Function),
            (words(KEYWORDS, suffix=_KEYWORD_SUFFIX), Keyword),
            (r"\w+(?=\()", Name.Function),
            (r"\w+", Name),
            (r"[-+*/%@<>=!]+", Operator),
            (r"[()\[\]{},:;.]", Punctuation),
        ]
    }
