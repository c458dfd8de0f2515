"""One version of an open spec: its diagnostics and symbol resolution."""

import re
from functools import cached_property
from pathlib import Path

from gnnspec.compiler.frontend.checker import Analysis, analyze_source
from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.compiler.frontend.checker.names import collect_bound_names
from gnnspec.compiler.frontend.checker.state import SymbolInfo
from gnnspec.compiler.frontend.checker.values import Layer, Poison
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.comments import mask_comments_and_strings
from gnnspec.compiler.frontend.syntax.parser import parse_file
from gnnspec.core.diagnostics import Diagnostic, Source, Span, SpecError
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.errors import GnnspecError
from gnnspec.tools.lsp.repair import repair_source

_USE_PATTERN = re.compile(r"\buse\s+(\w+(?:\.\w+)*)")


def _analyse_source(source: Source, may_skip_iterations: bool) -> Analysis:
    try:
        return analyze_source(source, may_skip_iterations=may_skip_iterations)
    except GnnspecError as error:  # An import that cannot be read.
        return Analysis((Diagnostic("unreadable", str(error), Span(source, 0, 0)),), None, {})


class Document:
    def __init__(self, source: Source, may_skip_iterations: bool = True) -> None:
        self.source, self._may_skip_iterations = source, may_skip_iterations
        self.code = mask_comments_and_strings(source.text)

    @cached_property
    def analysis(self) -> Analysis:
        return _analyse_source(self.source, self._may_skip_iterations)

    def get_word_at(self, offset: int) -> Span:
        """The span of the word at or adjacent to `offset`, or an empty span."""
        line_start = self.code.rfind("\n", 0, offset) + 1
        words = re.compile(r"\w+").finditer(
            self.code, line_start, (self.code + "\n").index("\n", offset)
        )
        matching_spans = (word.span() for word in words if word.start() <= offset <= word.end())
        return Span(self.source, *next(matching_spans, (offset, offset)))

    def get_symbol_index(self, cursor: int | None = None) -> "SymbolIndex":
        """After a syntax error, index the source that remains with the invalid lines erased."""
        if self._symbol_index:
            return self._symbol_index
        source = repair_source(self.source, cursor)
        file = _try_parse(source) or parse_file(Source(source.path, ""))
        return SymbolIndex(self, file, _analyse_source(source, may_skip_iterations=True))

    @cached_property
    def _symbol_index(self) -> "SymbolIndex | None":
        file = _try_parse(self.source)
        return SymbolIndex(self, file, self.analysis) if file else None

    def find_module_at(self, offset: int) -> Path | None:
        """The path of the imported module, if `offset` is on the module name in a `use` line."""
        for use in _USE_PATTERN.finditer(self.code):
            if use.start(1) <= offset <= use.end(1):
                return self.resolve_module_path(use[1])
        return None

    def find_import_span(self, path: Path) -> Span:
        """The `use` line that imports `path`, or the first `use` if the import is transitive."""
        uses = sorted(
            _USE_PATTERN.finditer(self.code),
            key=lambda use: self.resolve_module_path(use[1]) != path,
        )
        return Span(self.source, *(uses[0].span(1) if uses else (0, 0)))

    def find_import_insertion_span(self) -> Span:
        """Return the offset of the first `use`, or 0, so no layer is split from its doc comment."""
        use = _USE_PATTERN.search(self.code)
        return Span(self.source, *[use.start() if use else 0] * 2)

    def resolve_module_path(self, module_name: str) -> Path | None:
        directory = (
            SPECS_DIRECTORY if module_name.partition(".")[0] == "std" else self.source.path.parent
        )
        path = directory / f"{module_name.replace('.', '/')}.gnn"
        return path if len(module_name) < 200 and path.is_file() else None


def _try_parse(source: Source) -> tree.File | None:
    try:
        return parse_file(source)
    except SpecError:
        return None


class SymbolIndex:
    """Resolves names from checker results, or by lexical scope in code that was not evaluated."""

    def __init__(self, document: Document, file: tree.File, analysis: Analysis) -> None:
        self._document, self._file = document, file
        path = document.source.path
        self._symbols_by_offset = {
            span.start: symbol
            for span, symbol in analysis.symbols.items()
            if span.source.path == path
        }

    def _get_declared_symbol(self, name: tree.Name) -> SymbolInfo:
        symbol = self._symbols_by_offset.get(name.span.start)
        return SymbolInfo(symbol.value if symbol else Poison(), name.span)

    def list_visible_symbols(self, offset: int) -> dict[str, SymbolInfo]:
        """Predefined names, top-level declarations, and locals assigned before `offset`."""
        names: list[tree.Name] = []
        local_names: list[tree.Name] = []
        for declaration in self._file.declarations:
            match declaration:
                case tree.Use():
                    names += declaration.names
                case tree.Graph():
                    names += (declared.name for declared in declaration.sets)
                case tree.Const() | tree.Layer():
                    names.append(declaration.name)
            if declaration.span.start < offset < declaration.span.end:
                local_names = [
                    name for name in collect_bound_names(declaration) if name.span.start <= offset
                ]
        predefined = {word: SymbolInfo(value, None) for word, value in PREDEFINED.items()}
        return predefined | {
            name.text: self._get_declared_symbol(name) for name in (*names, *local_names)
        }

    def list_attributes(self, set_name: str, offset: int) -> dict[str, SymbolInfo]:
        """Attributes declared on `set_name`, or assigned to it before `offset`."""
        names: list[tree.Name] = []
        for node in self._file.walk_subtree():
            if isinstance(node, tree.Set) and node.name.text == set_name:
                names += (attribute.name for attribute in node.attributes)
            elif isinstance(node, tree.Assign) and node.span.start <= offset:
                fields = (target for target in node.targets if isinstance(target, tree.Field))
                names += (field.name for field in fields if field.owner.span.text == set_name)
        return {name.text: self._get_declared_symbol(name) for name in names}

    def resolve_symbol(self, name_span: Span) -> SymbolInfo | None:
        symbol = self._symbols_by_offset.get(name_span.start) or self._resolve_scoped_symbol(
            name_span
        )
        if symbol and isinstance(symbol.value, Layer):
            return SymbolInfo(symbol.value, symbol.value.definition.name.span)
        return symbol

    def _resolve_scoped_symbol(self, name_span: Span) -> SymbolInfo | None:
        code = self._document.code
        if code[: name_span.start].endswith("."):
            set_name = self._document.get_word_at(name_span.start - 1).text
            return self.list_attributes(set_name, name_span.start).get(name_span.text)
        is_keyword_argument = re.match(r"\s*=(?!=)", code[name_span.end : name_span.end + 40]) and (
            code[: name_span.start].rstrip().endswith(("(", ","))
        )
        symbol = self.list_visible_symbols(name_span.start).get(name_span.text)
        is_parameter = symbol and symbol.defined_at and symbol.defined_at.start == name_span.start
        return None if is_keyword_argument and not is_parameter else symbol
