"""Code completion. Uses text matching, because the source rarely parses during an edit."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from gnnspec.compiler.frontend.checker.builtins.registry import get_parameters
from gnnspec.compiler.frontend.checker.names import index_library_layers
from gnnspec.compiler.frontend.checker.state import SymbolInfo
from gnnspec.compiler.frontend.checker.values import Builtin, Layer, Shared, Value, is_set
from gnnspec.compiler.frontend.syntax.comments import mask_comments_and_strings
from gnnspec.compiler.frontend.syntax.keywords import KEYWORDS
from gnnspec.compiler.frontend.syntax.parser import read_source
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.core.schema import DeclaredKind
from gnnspec.core.settings import SETTING_NAMES
from gnnspec.errors import GnnspecError
from gnnspec.tools.lsp.document import Document, SymbolIndex
from gnnspec.tools.lsp.hover import format_call_signature, get_documentation, summarize_value

CompletionKind = Literal["Field", "Function", "Keyword", "Module", "Property", "Struct", "Variable"]
_DECLARATION_KEYWORDS = ("use", "const", "graph", "layer", "model", "train")
_GRAPH_KEYWORDS = ("node", "edge", "global")
_SET_HEADER = re.compile(r"(\bnode\s+\w+|(->|--)\s*\w+|\bglobal)\s+(?P<at>at\s+)?$")


class Suggestion(NamedTuple):
    label: str
    kind: CompletionKind
    detail: str = ""
    documentation: str = ""
    imports: str = ""
    """The `use` line to insert if this suggestion is accepted."""


class EnclosingCall(NamedTuple):
    callee: Value
    parameters: list[str]
    active_parameter: int
    """The index of the parameter at the cursor."""


def list_suggestions(document: Document, offset: int) -> list[Suggestion]:
    code = document.code
    line_start = code.rfind("\n", 0, offset) + 1
    # Offer no completions inside a comment or string literal.
    if not mask_comments_and_strings(f"{document.source.text[line_start:offset]} x").endswith("x"):
        return []
    preceding_code = code[: document.get_word_at(offset).start]
    if use := re.search(r"^\s*use\s+([\w.]*)(\s*\([\w\s,]*)?\Z", preceding_code, re.MULTILINE):
        return _suggest_exports(document, use[1]) if use[2] else _suggest_modules(document, use[1])
    names = document.get_symbol_index(offset)
    if preceding_code.endswith("."):
        return _suggest_attributes(
            names, document.get_word_at(len(preceding_code) - 1).text, offset
        )

    line, block = preceding_code[line_start:], _find_enclosing_declaration(preceding_code)
    if block is None and not line.strip():
        return _suggest_keywords(_DECLARATION_KEYWORDS)
    call = find_enclosing_call(document, names, offset)
    if (
        block == "train"
        and not line.strip()
        and preceding_code.count("(") == preceding_code.count(")")
    ):
        return [
            *_suggest_keywords(["predict", "minimize"]),
            *(Suggestion(name, "Property") for name in SETTING_NAMES),
        ]
    in_scope = [
        _make_suggestion(word, symbol)
        for word, symbol in names.list_visible_symbols(offset).items()
    ]
    if block == "graph" and not line.rstrip().endswith("["):
        if re.search(r"(edge\s+\w+\s*:|->|--)\s*$", line):
            return [
                candidates
                for candidates in in_scope
                if candidates.detail.startswith("the node set")
            ]
        if line.rstrip().endswith(":"):
            return _suggest_keywords(get_args(DeclaredKind))
        if header := _SET_HEADER.search(line):
            return _suggest_keywords(["none" if header["at"] else "at"])
        return _suggest_keywords(_GRAPH_KEYWORDS if not line.strip() else ["from"])

    keywords = [
        word for word in KEYWORDS if word not in (*_DECLARATION_KEYWORDS, "node", "edge", "at")
    ]
    parameter_names = (
        call.parameters if call and preceding_code.rstrip().endswith(("(", ",")) else []
    )
    candidates = [
        *(Suggestion(f"{name} = ", "Property") for name in parameter_names),
        *in_scope,
        *_suggest_keywords(keywords),
    ]
    candidates += (
        Suggestion(layer, "Function", f"from {module}", imports=f"use {module} ({layer})")
        for layer, module in index_library_layers().items()
    )
    return list({s.label: s for s in reversed(candidates)}.values())[::-1]


def _suggest_keywords(keywords: Iterable[str]) -> list[Suggestion]:
    return [Suggestion(word, "Keyword") for word in keywords]


def _make_suggestion(
    label: str, symbol: SymbolInfo, item_kind: CompletionKind = "Variable"
) -> Suggestion:
    item_kind = (
        "Function"
        if format_call_signature(symbol.value)
        else "Struct"
        if is_set(symbol.value)
        else item_kind
    )
    return Suggestion(
        label, item_kind, summarize_value(symbol.value), get_documentation(symbol.value)
    )


def _find_enclosing_declaration(preceding_code: str) -> str | None:
    """The keyword of the top-level block that contains the cursor."""
    depth, keyword = 0, None
    for token in re.findall(rf"[{{}}]|\b(?:{'|'.join(_DECLARATION_KEYWORDS)})\b", preceding_code):
        depth = max(0, depth + (token == "{") - (token == "}"))
        keyword = token if depth == 0 else keyword
    return keyword if depth else None


def _suggest_modules(document: Document, prefix: str) -> list[Suggestion]:
    document_path = document.source.path
    sibling_modules = (
        path.stem for path in document_path.parent.glob("*.gnn") if path != document_path
    )
    modules = {*index_library_layers().values(), *filter(str.isidentifier, sibling_modules)}
    matching = sorted(module for module in modules if module.startswith(prefix))
    return [Suggestion(module.removeprefix(prefix), "Module") for module in matching]


def _suggest_exports(document: Document, module_name: str) -> list[Suggestion]:
    try:
        module = (
            Document(read_source(path))
            if (path := document.resolve_module_path(module_name))
            else None
        )
    except GnnspecError:
        return []
    visible_symbols = module.get_symbol_index().list_visible_symbols(0) if module else {}
    return [
        _make_suggestion(word, symbol)
        for word, symbol in visible_symbols.items()
        if symbol.defined_at
    ]


def _suggest_attributes(names: SymbolIndex, set_name: str, offset: int) -> list[Suggestion]:
    domain = names.list_visible_symbols(offset).get(set_name, SymbolInfo(None, None)).value
    implicit_names = []
    if is_set(domain) and domain.op != "global":
        implicit_names = ["src", "dst"] if is_edge_set(domain) else ["id"]
    suggestion_by_name = {word: Suggestion(word, "Field") for word in implicit_names}
    suggestion_by_name |= {
        attribute_name: _make_suggestion(attribute_name, symbol, "Field")
        for attribute_name, symbol in names.list_attributes(set_name, offset).items()
    }
    return list(suggestion_by_name.values())


def find_enclosing_call(
    document: Document, names: SymbolIndex, offset: int
) -> EnclosingCall | None:
    """The innermost call whose argument list contains `offset`."""
    bracket_stack: list[list[int]] = []  # Per open bracket: its offset, then its comma offsets.
    for token in re.compile(r"[()\[\]{},]").finditer(document.code, 0, offset):
        if token[0] in "([{":
            bracket_stack.append([token.start()])
        elif bracket_stack and token[0] == ",":
            bracket_stack[-1].append(token.start())
        elif bracket_stack:
            bracket_stack.pop()
    for offsets in reversed(bracket_stack):
        if document.code[offsets[0]] == "{":
            break
        word = document.get_word_at(offsets[0])
        symbol = (
            names.resolve_symbol(word) if document.code[offsets[0]] == "(" and word.text else None
        )
        if symbol and (parameters := _get_parameter_names(symbol.value)) is not None:
            label = re.match(r"\s*(\w+)\s*=(?!=)", document.code[offsets[-1] + 1 : offset])
            is_named = label and label[1] in parameters
            active_parameter = (
                parameters.index(label[1]) if label and is_named else len(offsets) - 1
            )
            return EnclosingCall(symbol.value, parameters, active_parameter)
    return None


def _get_parameter_names(callee: Value) -> list[str] | None:
    if isinstance(callee, Shared):
        return _get_parameter_names(callee.callee)
    if isinstance(callee, Layer):
        return [parameter.name.text for parameter in callee.definition.parameters]
    if isinstance(callee, Builtin):
        return [p.name for p in get_parameters(callee.function) if p.kind is not p.VAR_POSITIONAL]
    return None
