"""Loads a spec and its imports, and collects each module's top-level names."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from gnnspec.compiler.frontend.checker.names import index_library_layers
from gnnspec.compiler.frontend.checker.state import State, SymbolInfo
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Deferred,
    Layer,
    Module,
    Poison,
    Value,
)
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.parser import parse_file, read_source
from gnnspec.core import limits
from gnnspec.core.diagnostics import Label, Source, Span, SpecError, make_spec_error
from gnnspec.errors import suggest_similar_name


def make_duplicate_error(name: tree.Name, previous_span: Span) -> SpecError:
    related_labels = [Label(previous_span, "first declared here")]
    return make_spec_error(
        "duplicate", f"`{name.text}` is declared twice", name.span, related=related_labels
    )


def check_unique_names(declared_names: Iterable[tree.Name]) -> None:
    first_declarations: dict[str, tree.Name] = {}
    for name in declared_names:
        if first_declarations.setdefault(name.text, name) is not name:
            raise make_duplicate_error(name, first_declarations[name.text].span)


def declare_name(module: Module, name: tree.Name, value: Value | Deferred) -> None:
    if name.text in module.names:
        first, second = sorted(
            (module.defined_at[name.text], name.span), key=lambda name_span: name_span.start
        )
        raise make_duplicate_error(tree.Name(span=second, text=name.text), first)
    module.names[name.text], module.defined_at[name.text] = value, name.span


# The language server checks a spec on every keystroke, while its imports rarely change.
_intern_source = lru_cache(maxsize=64)(Source)
_parse_cached = lru_cache(maxsize=64)(parse_file)


class Loader:
    def __init__(self, state: State, main: Source, library: Path) -> None:
        self.state = state
        self.root = main.path.parent
        self.library = library
        self.sources = {main.path.name: main}
        self.layers: list[Layer] = []
        self._modules: dict[str, Module | None] = {}
        self._loading = [main.path.name]

    def build_module(self, file: tree.File) -> Module:
        module = Module(file.span.source)
        for declaration in file.declarations:
            with self.state.recover_from_errors():
                match declaration:
                    case tree.Use():
                        self._import_names(declaration, module)
                    case tree.Const():
                        declare_name(module, declaration.name, Deferred(declaration.value, module))
                    case tree.Layer():
                        self.layers.append(layer := Layer(declaration, module))
                        declare_name(module, declaration.name, layer)
                        check_unique_names(parameter.name for parameter in declaration.parameters)
        return module

    def _import_names(self, use: tree.Use, module: Module) -> None:
        imported_module = None
        with self.state.recover_from_errors():
            imported_module = self._load_module(use)
        for name in use.names:
            with self.state.recover_from_errors():
                value = (
                    imported_module.names.get(name.text, Poison()) if imported_module else Poison()
                )
                declare_name(module, name, value)
                if imported_module and name.text not in imported_module.names:
                    raise _make_import_error(use, name, imported_module)
                if imported_module and isinstance(value, Layer):
                    self.state.symbols[name.span] = SymbolInfo(value, value.definition.name.span)

    def _load_module(self, use: tree.Use) -> Module:
        path_components = [name.text for name in use.module]
        span, module_name = (
            use.module[0].span.extend_to(use.module[-1].span),
            ".".join(path_components),
        )
        is_library = path_components[0] == "std"
        directory = Path() if is_library else Path(self._loading[-1]).parent
        relative_path = directory.joinpath(*path_components).with_suffix(".gnn").as_posix()
        if relative_path in self._loading:
            cycle = " -> ".join(
                [*self._loading[self._loading.index(relative_path) :], relative_path]
            )
            help_text = "move the shared definitions into a third file"
            raise make_spec_error("cycle", f"circular import: {cycle}", span, help=help_text)
        if relative_path in self._modules:
            if (module := self._modules[relative_path]) is None:
                raise AlreadyReportedError
            return module

        path = (self.library if is_library else self.root) / relative_path
        if len(relative_path) > 200 or not path.is_file():
            module_names = {
                *index_library_layers().values(),
                *(spec_path.stem for spec_path in self.root.glob("*.gnn")),
            }
            hint = (
                suggest_similar_name(module_name, module_names)
                or f"`{relative_path}` does not exist in this file's directory"
            )
            raise make_spec_error(
                "unknown-module", f"cannot find the module `{module_name}`", span, help=hint
            )
        self._modules[relative_path] = None
        source = self.sources[relative_path] = _intern_source(
            path, read_source(path).text, is_library
        )
        size = sum(len(other.text) for other in self.sources.values() if not other.is_library)
        if size > limits.MAX_TOTAL_CHARACTERS or len(self._loading) > limits.MAX_CALL_DEPTH:
            message = (
                f"a spec and its imports may have {limits.MAX_TOTAL_CHARACTERS:,} characters"
                " in total,"
                f" nested {limits.MAX_CALL_DEPTH} deep"
            )
            raise make_spec_error("limit", message, span)
        self._loading.append(relative_path)
        try:
            module = self._modules[relative_path] = self.build_module(_parse_cached(source))
        finally:
            self._loading.pop()
        return module


def _make_import_error(use: tree.Use, name: tree.Name, imported_module: Module) -> SpecError:
    defining_module = index_library_layers().get(name.text)
    hint = (
        f"it is defined in `{defining_module}`"
        if defining_module
        else suggest_similar_name(name.text, imported_module.names)
    )
    message = f"`{'.'.join(component.text for component in use.module)}` has no `{name.text}`"
    name_list = ", ".join(f"`{other}`" for other in imported_module.names)
    return make_spec_error(
        "unknown-name", message, name.span, help=hint or f"it exports {name_list or 'nothing'}"
    )
