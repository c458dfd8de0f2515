"""Defines model classes from emitted source, and restores them when a model is unpickled."""

import hashlib
import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from weakref import WeakValueDictionary

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.program import Program

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def define_class(source: str, class_name: str, **extra_globals: Any) -> Any:
    filename = f"<gnnspec {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    # Register the source so that tracebacks and debuggers show the emitted lines.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = dict(extra_globals)
    exec(compile(source, filename, "exec"), namespace)
    model_class = _classes[source] = namespace[class_name]
    model_class.__module__, model_class.emitted_source = __name__, source
    return model_class


def allocate_model(source: str, class_name: str) -> Any:
    """Return an uninitialized instance of the class that `source` defines."""
    return object.__new__(_classes.get(source) or define_class(source, class_name))


@dataclass(frozen=True)
class ProgramState:
    """Pickles a program as the text of its spec files, which is checked again on loading."""

    program: Program

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        texts = {name: source.text for name, source in self.program.sources.items()}
        return _restore_program, (texts, dict(self.program.overrides), dict(self.program.sizes))


def _restore_program(
    texts: Mapping[str, str], overrides: Mapping[str, str], sizes: Mapping[str, int]
) -> ProgramState:
    with TemporaryDirectory() as directory:
        root = Path(directory)
        for name, text in texts.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        main = root / next(iter(texts))
        return ProgramState(check_file(main, overrides=overrides, sizes=sizes, library=root))
