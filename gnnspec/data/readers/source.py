"""The result type of every reader: a mapping from names to lazily opened tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.table import Table, normalize_name


@dataclass
class Source:
    name: str
    openers: Mapping[str, Callable[[], Table]]
    """Keyed by table name. A file is opened only on first access."""
    smiles: Sequence[str] | None = None
    """The canonical SMILES of each graph, if the graphs are molecules."""
    smiles_column: str | None = None
    """The input column that the molecules were read from."""
    unread_files: dict[str, str] = field(default_factory=dict)
    """Maps the name of each data file in the directory that is not read to the reason."""
    has_structures: bool = False
    """Whether the graphs are atomic structures, with elements, positions and cells."""
    parts: Mapping[str, Table] = field(default_factory=dict)
    """The tables that were concatenated into one of `openers`. A spec can still reference them."""
    opened: dict[str, Table] = field(default_factory=dict)

    @classmethod
    def from_tables(cls, name: str, tables: Mapping[str, Table], **options: Any) -> "Source":
        return cls(name, {key: _make_opener(table) for key, table in tables.items()}, **options)

    def find_table(self, *candidates: str) -> str | None:
        """Return the source's actual name for the first of `candidates` that matches a table."""
        normalized = {normalize_name(name): name for name in (*self.parts, *self.openers)}
        matches = (
            name if name in self.openers else normalized.get(normalize_name(name))
            for name in candidates
        )
        match = next(filter(None, matches), None)
        for file, reason in self.unread_files.items() if match is None else ():
            if normalize_name(file.partition(".")[0]) in map(normalize_name, candidates):
                raise DataError(f"{self.name}: `{file}` cannot be read: {reason}")
        return match

    def __getitem__(self, name: str) -> Table:
        if name not in self.opened:
            self.opened[name] = table = self.parts.get(name) or self.openers[name]()
            table.notes += [
                f"{self.name}: `{file}` is not read: {reason}"
                for file, reason in self.unread_files.items()
            ]
        return self.opened[name]


def _make_opener(table: Table) -> Callable[[], Table]:
    return lambda: table


@contextmanager
def wrap_read_errors(file: object, *error_types: type[Exception]) -> Iterator[None]:
    """Convert library exceptions to a `DataError` that names `file`."""
    try:
        yield
    except UnicodeDecodeError:
        raise DataError(f"{file}: invalid UTF-8 text\nhelp: save it as UTF-8") from None
    except (OSError, pa.ArrowException, *error_types) as error:
        raise DataError(f"{file}: cannot be read: {error}") from None


def import_optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise DataError(
            f"reading this data requires `{module}`, which is not installed\n"
            f"help: pip install 'gnnspec[{extra}]'"
        ) from None
