"""Detects a database's primary and foreign keys, from declarations or from names and values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import is_text, is_vector, read_ids, read_normalized_column
from gnnspec.data.dataset import Array, DataError
from gnnspec.data.foreign_keys import read_key_values
from gnnspec.data.readers.databases import DatabaseSource
from gnnspec.data.table import Table, normalize_name
from gnnspec.data.times import has_dates
from gnnspec.tools.scaffold.columns import InferredAttribute

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_KEY_WORDS = ("id", "key", "uuid", "guid", "pk", "fk")
_KEY_SUFFIXES = (*_KEY_WORDS, "no", "nr", "num", "number", "code", "ref")
_SELF_REFERENCE = re.compile(
    r"(parent|manager|supervisor|reportsto|referrer|referredby|replyto)(id|key|no|code)?"
)
_MIN_MATCH_FRACTIONS = {"name": 0.5, "suffix": 0.9, "values": 0.95}
"""Per match type, the minimum fraction of non-empty keys that must exist in the parent table."""
_MIN_UNNAMED_VALUES = 20


@dataclass(eq=False)
class DatabaseTable:
    table_name: str
    name: str
    """The name of the node set."""
    table: Table
    key: str | None = None
    parents: list["ForeignKey"] = field(default_factory=list)
    children: list["ForeignKey"] = field(default_factory=list)
    time: "str | ForeignKey | None" = None
    inputs: list[InferredAttribute] = field(default_factory=list)
    targets: list[InferredAttribute] = field(default_factory=list)
    excluded_columns: dict[str, str] = field(default_factory=dict)
    """Maps each column that the model does not read to the reason."""
    notes: list[str] = field(default_factory=list)

    @property
    def key_columns(self) -> list[str]:
        return [*filter(None, [self.key]), *(key.column for key in self.parents)]

    @cached_property
    def nouns(self) -> set[str]:
        return _list_singular_forms(self.table_name)


@dataclass(eq=False)
class ForeignKey:
    child: DatabaseTable
    column: str
    parent: DatabaseTable
    parent_rows: Array
    """For each row of `child`, the row of `parent` that it references, or -1."""
    name: str = ""


def split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def is_key_name(column: str) -> bool:
    return any(word in _KEY_WORDS for word in split_words(column)[-1:])


def find_keys(tables: Sequence[DatabaseTable], task: DatabaseTable | None, source: object) -> None:
    """Set the `key`, `parents` and `children` of `tables`, and the `parents` of `task`."""
    declared: dict[tuple[DatabaseTable, str], DatabaseTable | None] = {}
    if isinstance(source, DatabaseSource):
        declared = _apply_declared_keys({t.table_name.casefold(): t for t in tables}, source)
    _infer_primary_keys(tables)
    parents = [table for table in tables if table.key]
    for child in (*tables, *filter(None, [task])):
        for column in child.table.names:
            if (child, column) not in declared:
                key = _infer_foreign_key(child, column, parents, is_task=child is task)
            elif parent := declared[child, column]:
                key = _match_values(child, column, parent, 0)
            else:
                key = None
            if key:
                child.parents.append(key)
                key.parent.children.append(key)


def _apply_declared_keys(
    tables: Mapping[str, DatabaseTable], source: DatabaseSource
) -> dict[tuple[DatabaseTable, str], DatabaseTable | None]:
    """Return the parent of each declared key, or None if it cannot become an edge set."""
    for name, column in source.primary_keys.items():
        if table := tables.get(name.casefold()):
            table.key = column
    parents, referenced = {}, set()
    for key in source.foreign_keys:
        child, parent = tables.get(key.table.casefold()), tables.get(key.parent.casefold())
        if child is None or (child_column := child.table.find_column(key.column)) is None:
            continue
        if parent and key.parent_column:
            parent_column = parent.table.find_column(key.parent_column)
            parent.key = parent.key if parent in referenced else parent_column
            referenced.add(parent)
            if parent.key != parent_column:
                child.excluded_columns[child_column] = f"references a second key of `{parent.name}`"
                parent = None
        parents[child, child_column] = parent if parent and parent.key else None
    return parents


def _list_singular_forms(name: str) -> set[str]:
    noun = normalize_name(re.sub(r"(?i)^(tbl|dim|fact)_", "", name))
    forms = {noun, noun.removesuffix("s"), noun.removesuffix("es"), re.sub("ies$", "y", noun)}
    return (forms | {"person"} if noun == "people" else forms) - {""}


def _list_key_names(nouns: set[str]) -> set[str]:
    return {noun + suffix for noun in nouns for suffix in _KEY_SUFFIXES}


def _is_unique(table: Table, column: str) -> bool:
    cells = read_normalized_column(table, column)
    is_scalar = is_text(cells) or pa.types.is_integer(cells.type)
    return is_scalar and not cells.null_count and pc.count_distinct(cells).as_py() == table.count


def _infer_primary_keys(tables: Sequence[DatabaseTable]) -> None:
    """Assign a key column such as `film_id` to the table of that name, else the largest table."""
    for table in (table for table in tables if not table.key):
        key_names = {"id", "uuid", "pk", *_list_key_names(table.nouns)}
        columns = [
            column_name
            for column_name in table.table.names
            if normalize_name(column_name) in key_names
        ]
        columns.sort(key=lambda column: (normalize_name(column) != "id", not is_key_name(column)))
        # `sprint_results` may number its own rows in `resultId`.
        last_word = _list_singular_forms("".join(split_words(table.table_name)[-1:]))
        columns += (
            column_name
            for column_name in table.table.names[:1]
            if normalize_name(column_name) in _list_key_names(last_word)
        )
        table.key = next((column for column in columns if _is_unique(table.table, column)), None)
    for table in sorted(tables, key=lambda table: -table.table.count):
        foreign_key_names = {
            name for other in tables if other.key for name in _list_reference_names(other)
        }
        columns = [
            column_name
            for column_name in table.table.names[:1]
            if not has_dates(table.table, column_name)
        ]
        columns += (
            column_name
            for column_name in table.table.names
            if "".join(split_words(column_name)[-1:]) in _KEY_SUFFIXES
        )
        columns.sort(key=lambda column: "".join(split_words(column)[-1:]) not in _KEY_SUFFIXES)
        columns = [
            column
            for column in columns
            if column and not normalize_name(column).endswith(tuple(foreign_key_names))
            if is_key_name(column) or _is_referenced_column(table, column, tables)
        ]
        table.key = table.key or next(
            (column_name for column_name in columns if _is_unique(table.table, column_name)), None
        )


def _is_referenced_column(
    table: DatabaseTable, column: str, tables: Sequence[DatabaseTable]
) -> bool:
    """Whether another table has a column that is named after `column` or after `table`."""
    names = {normalize_name(column), *table.nouns, *_list_key_names(table.nouns)}
    others = (other for other in tables if other is not table)
    return any(normalize_name(name) in names for other in others for name in other.table.names)


def _list_reference_names(parent: DatabaseTable) -> set[str]:
    key = normalize_name(parent.key or "")
    names = {noun + suffix for noun in parent.nouns for suffix in ("id", "key", key)}
    return names if key in _KEY_WORDS else names | {key}


def _iter_candidates(
    child: DatabaseTable, column: str, parents: Sequence[DatabaseTable], is_task: bool
) -> Iterator[tuple[DatabaseTable, str]]:
    """Yield the candidate parent tables of `column`, in descending order of match priority."""
    name, words = normalize_name(column), split_words(column)
    suffixes = ["".join(words[start:]) for start in range(len(words))]
    # A match on the table name has priority over a match on the key column name.
    ranked_parents = sorted(parents, key=lambda parent: name not in _list_key_names(parent.nouns))
    for parent in ranked_parents:
        is_shared_key_name = name == normalize_name(parent.key or "") and column == child.key
        names = _list_reference_names(parent) | (parent.nouns if parent is not child else set())
        if name in names and not is_shared_key_name:
            yield parent, "name"
    if column == child.key:
        return
    for suffix in suffixes[1:]:
        yield from (
            (candidate, "suffix")
            for candidate in ranked_parents
            if suffix in _list_reference_names(candidate)
        )
    if child.key and _SELF_REFERENCE.fullmatch(name):
        yield child, "suffix"
    if is_task:
        yield from (
            (candidate, "values")
            for candidate in ranked_parents
            if name == normalize_name(candidate.key or "")
        )
    if is_key_name(column):
        # Unrelated integer id ranges may overlap, but unrelated text ids do not.
        ids = read_key_values(child.table, column).ids
        if ids.type == pa.string() and len(ids) >= _MIN_UNNAMED_VALUES:
            yield from ((parent, "values") for parent in ranked_parents)


def _infer_foreign_key(
    child: DatabaseTable, column: str, parents: Sequence[DatabaseTable], is_task: bool
) -> ForeignKey | None:
    if child.table.names.count(column) > 1 or is_vector(child.table[column]):
        return None
    matches = []
    for parent, evidence in _iter_candidates(child, column, parents, is_task):
        if key := _match_values(child, column, parent, _MIN_MATCH_FRACTIONS[evidence]):
            if not is_task or normalize_name(column) not in _KEY_WORDS:
                return key
            matches.append(key)
    if len(matches) > 1:
        raise DataError(
            f"{child.table.file}: `{column}` matches the keys of several tables\n"
            f"help: name the column after its table, as in `{matches[0].parent.table_name}_id`"
        )
    return next(iter(matches), None)


def _match_values(
    child: DatabaseTable, column: str, parent: DatabaseTable, min_fraction: float
) -> ForeignKey | None:
    values = read_key_values(child.table, column)
    rows = values.find_rows(read_ids(parent.table, str(parent.key)))
    match_count, key_count = (rows >= 0).sum(), (values.codes >= 0).sum()
    if match_count < min_fraction * key_count or (key_count and not match_count):
        return None
    return ForeignKey(child, column, parent, rows)
