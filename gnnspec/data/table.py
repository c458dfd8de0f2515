"""A format-independent input table, and the conventional names of its columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.dataset import DataError
from gnnspec.errors import suggest_similar_name
from gnnspec.runtime.binding import Binding
from gnnspec.runtime.binding import normalize_name as normalize_name

ID = ("id", "node id", "node")
GRAPH = ("graph", "graph id")
TIME = ("time", "timestamp", "datetime", "date")
SMILES = ("smiles", "canonical smiles", "isomeric smiles", "mol")
ENDPOINT_COLUMNS = (
    ("src", "dst"),
    ("source", "target"),
    ("from", "to"),
    *((f"{a} id", f"{b} id") for a, b in (("src", "dst"), ("source", "target"), ("from", "to"))),
    ("source", "destination"),
    ("src", "dest"),
    ("src", "tgt"),
    ("source node", "target node"),
    ("from node id", "to node id"),
    ("head", "tail"),
    ("subject", "object"),
    ("sender", "receiver"),
    ("u", "v"),
    ("origin", "destination"),
    ("id 1", "id 2"),
)
_OPPOSITE_ENDPOINT = dict(
    reversed([*ENDPOINT_COLUMNS, ("orig", "dest"), ("start", "end"), ("parent", "child")])
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_TIME_PART_REWRITES = (
    (r"^(\d{4})\|(\d\d)$", r"\1-\2-01"),
    (r"^(\d{4})\|(\d\d)\|(\d\d)", r"\1-\2-\3"),
    (r"^([^|]+)\|(\d\d)$", r"\1 \2:00"),
    (r"^([^|]+)\|(.+)", r"\1 \2"),
    (r"\|", ":"),
)
_NODE_COLUMN_PATTERN = re.compile("id$|name|node|account|user|addr|ip$|station")
"""Excludes pairs such as `from_date` and `to_date`, which are not endpoints."""


def list_name_variants(name: str) -> tuple[str, ...]:
    """Return `name` and its plural and singular forms."""
    return (name, f"{name}s", name.removesuffix("s"))


def format_list(names: Iterable[object], max_items: int = 12) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:max_items]) + (
        f" and {len(quoted) - max_items} more" if len(quoted) > max_items else ""
    )


@dataclass(kw_only=True)
class Table:
    file: str
    names: Sequence[str]
    count: int
    load: Callable[[int], pa.ChunkedArray]
    """Loads the column at an index. Columns are decoded lazily."""
    locate: Callable[[int], str] = lambda row: f"row {row + 1}"
    """Formats a row's location for error messages."""
    decimal_comma: bool = False
    undirected: bool = False
    """Whether the file format declares the edges undirected."""
    fallback_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For formats with fixed column names, the fallback columns in priority order.

    Keyed by `target`, `class` or `number`.
    """
    generated_ids: pa.Array | None = None
    """Row ids assigned by the reader, null for a rejected row."""
    key_columns: Sequence[str] = ()
    """With `generated_ids`, the input columns that identify a row in predictions."""
    column_files: Mapping[str, "Table"] = field(default_factory=dict)
    """The source table of each column that was read from a separate file."""
    notes: list[str] = field(default_factory=list)
    binding: Binding | None = None
    """The run's column decisions, stored under `scope`. If None, each call infers them again."""
    scope: str = ""
    normalized_columns: dict[tuple[object, int], pa.ChunkedArray] = field(default_factory=dict)
    """A memo keyed by `load` and the column index, since `replace` shares it between tables."""

    @classmethod
    def from_columns(cls, file: str, columns: Mapping[str, Any], **options: Any) -> "Table":
        """Create a table from arrays of any type. A matrix becomes a column of vectors."""
        arrays = [convert_to_arrow(column) for column in columns.values()]
        if len({len(array) for array in arrays}) > 1:
            lengths = ", ".join(f"`{n}` has {len(a)}" for n, a in zip(columns, arrays, strict=True))
            raise DataError(f"{file}: the columns differ in length: {lengths}")
        count = len(arrays[0]) if arrays else 0
        return cls(file=file, names=list(columns), count=count, load=arrays.__getitem__, **options)

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        if len(parts := self.list_time_components(name)) > 1:
            return _join_time_columns([self[part] for part in parts])
        return self.load(self.get_column_index(name))

    def list_time_components(self, name: str) -> list[str]:
        """Return the columns that a time such as `date+hour` is composed of, or just `name`."""
        return name.split("+") if "+" in name and name not in self.names else [name]

    def get_column_index(self, name: str) -> int:
        positions = [p for p in self._positions[normalize_name(name)] if self.names[p] == name]
        if len(positions) > 1:
            raise DataError(f"{self.file}: {len(positions)} columns are named `{name}`")
        return positions[0]

    def find_column(self, *candidates: str) -> str | None:
        """Return the table's actual name for the first of `candidates` that matches a column."""
        for name in candidates:
            if len(parts := self.list_time_components(name)) > 1:
                columns = list(filter(None, map(self.find_column, parts)))
                if len(columns) == len(parts):
                    return "+".join(columns)
            matches = [self.names[p] for p in self._positions.get(normalize_name(name), ())]
            if name in matches:
                return name
            if matches and normalize_name(name):
                if len(matches) > 1:
                    raise DataError(f"{self.file}: `{name}` is ambiguous: {format_list(matches)}")
                return matches[0]
        return None

    def resolve_decision[T](self, key: str, infer: Callable[[], T]) -> T:
        return self.binding.resolve_decision(self.scope, key, infer) if self.binding else infer()

    def get_decision(self, key: str) -> Any:
        return self.binding.get_decision(self.scope, key) if self.binding else None

    def find_numbered_columns(self, stem: str) -> list[str]:
        """Return columns such as `x_0`, `x_1`, …, sorted by numeric suffix."""
        pattern = re.compile(re.escape(normalize_name(stem)) + "([0-9]+)")
        matches = ((pattern.fullmatch(normalize_name(name)), name) for name in self.names)
        return [name for _, name in sorted((int(m[1]), name) for m, name in matches if m)]

    def match_columns(self, name: str) -> list[str]:
        """Return the column `name`, or else the columns `name` with a numeric suffix."""
        return [match] if (match := self.find_column(name)) else self.find_numbered_columns(name)

    def find_endpoint_columns(self, *extra_pairs: tuple[str, str]) -> tuple[str, str] | None:
        """Return the source and destination columns of an edge table, matching only by name."""
        return next(self.iter_endpoint_columns(*extra_pairs), None)

    def iter_endpoint_columns(self, *extra_pairs: tuple[str, str]) -> Iterator[tuple[str, str]]:
        """Yield each pair of columns with endpoint names. Only one of `extra_pairs` is yielded."""

        def iter_matches(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
            for pair in pairs:
                source, target = self.find_column(pair[0]), self.find_column(pair[1])
                if source and target and source != target:
                    yield source, target

        matches = chain(
            iter_matches(ENDPOINT_COLUMNS[:2]),
            islice(iter_matches(extra_pairs), 1),
            iter_matches(ENDPOINT_COLUMNS[2:]),
        )
        if (
            first := next(matches, None)
            or self._find_qualified_endpoints()
            or self._find_suffixed_endpoints()
        ):
            yield first
            yield from matches

    def _find_qualified_endpoints(self) -> tuple[str, str] | None:
        """Return the first qualified endpoint pair, such as `from_account` and `to_account`."""
        words = [_WORD.findall(name) for name in self.names]
        pairs = [
            (source, target)
            for source, tokens in zip(self.names, words, strict=True)
            for index, token in enumerate(tokens)
            if (other := _OPPOSITE_ENDPOINT.get(token.lower()))
            and _NODE_COLUMN_PATTERN.search(normalize_name(source))
            if (
                target := self.find_column(" ".join([*tokens[:index], other, *tokens[index + 1 :]]))
            )
        ]
        return pairs[0] if pairs else None

    def _find_suffixed_endpoints(self) -> tuple[str, str] | None:
        """Return the only column pair that differs in its last character: `gene_a`, `gene_b`."""
        pairs = [
            (source, target)
            for source in self.names
            for first, second, third in ("123", "abc")
            if len(stem := normalize_name(source)[:-1]) > 2
            and normalize_name(source).endswith(first)
            if (target := self.find_column(stem + second)) and not self.find_column(stem + third)
        ]
        return pairs[0] if len(pairs) == 1 else None

    def make_row_subset(self, count: int, origin: Callable[[int], Any]) -> "Table":
        """Create a row subset for error reporting. `origin` maps its rows to rows of `self`."""
        files = {
            name: table.make_row_subset(count, origin) for name, table in self.column_files.items()
        }
        return replace(
            self, count=count, locate=lambda row: self.locate(int(origin(row))), column_files=files
        )

    def format_location(self, row: int, column: str) -> str:
        origin = self.column_files.get(column, self)
        return f"{origin.file}, {origin.locate(int(row))}, column `{column}`"

    def make_cell_error(
        self, row: int, column: str, message: str, help: str | None = None
    ) -> DataError:
        return DataError(
            f"{self.format_location(row, column)}: {message}" + (f"\nhelp: {help}" * bool(help))
        )

    def make_missing_column_error(
        self, column: str, purpose: str, help: str | None = None
    ) -> DataError:
        help = suggest_similar_name(column, self.names) or help
        return DataError(
            f"{self.file}: there is no column `{column}` {purpose}; "
            f"the columns are {format_list(self.names)}" + (f"\nhelp: {help}" * bool(help))
        )

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[normalize_name(name)].append(position)
        return positions


def _join_time_columns(time_columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenate the date and time-of-day `time_columns` into one timestamp string per row."""
    texts = (pc.utf8_trim_whitespace(part.cast(pa.string())) for part in time_columns)
    texts = (pc.replace_substring_regex(x, r"^(\d+)\.0+$|[ T]00:00[:.0]*Z?$", r"\1") for x in texts)
    text = pc.binary_join_element_wise(*(pc.utf8_lpad(x, 2, "0") for x in texts), "|")
    for pattern, replacement in _TIME_PART_REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def convert_to_arrow(column: Any, from_pandas: bool = False) -> pa.ChunkedArray:
    if isinstance(column, pa.ChunkedArray | pa.Array):
        return pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    if isinstance(column, np.ndarray) and column.ndim > 1:
        values, width = pa.array(column.reshape(-1)), int(np.prod(column.shape[1:]))
        return pa.chunked_array([pa.FixedSizeListArray.from_arrays(values, width)])
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(column, from_pandas=from_pandas)
        # If the first value is a `date`, Arrow truncates each `datetime` to its day.
        if not pa.types.is_date(array.type) or not any(isinstance(x, datetime) for x in column):
            return pa.chunked_array([array]) if isinstance(array, pa.Array) else array
    # Convert Python values of mixed types to text, which is parsed like CSV cells.
    is_missing = column.isna() if from_pandas else [value is None for value in column]
    cells = [None if x else str(value) for value, x in zip(column, is_missing, strict=True)]
    return pa.chunked_array([cells], pa.string())
