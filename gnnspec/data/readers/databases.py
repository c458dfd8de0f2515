"""Opens SQLite and DuckDB files read-only, with the keys that they declare."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.source import Source, wrap_read_errors
from gnnspec.data.table import Table

_SQLITE_MAGIC = b"SQLite format 3\0"
_DUCKDB_MAGIC, _DUCKDB_MAGIC_OFFSET = b"DUCK", 8
_BATCH_ROWS = 1 << 18


class DeclaredKey(NamedTuple):
    """A single-column foreign key. `parent_column` is None for the parent's primary key."""

    table: str
    column: str
    parent: str
    parent_column: str | None


@dataclass(kw_only=True)
class DatabaseSource(Source):
    primary_keys: Mapping[str, str]
    """The column of each table that has a single-column primary key."""
    foreign_keys: Sequence[DeclaredKey]


def is_database_file(path: Path) -> bool:
    """Detect the format from the file header, since SQLite and DuckDB both use `.db`."""
    header = _read_header(path)
    return header == _SQLITE_MAGIC or (
        header.startswith(_DUCKDB_MAGIC, _DUCKDB_MAGIC_OFFSET) and b"\0" in header
    )


def open_database(path: Path) -> DatabaseSource:
    is_sqlite = _read_header(path) == _SQLITE_MAGIC
    source = _open_sqlite(path) if is_sqlite else _open_duckdb(path)
    if not source.openers:
        raise DataError(f"{path}: the database has no table")
    return source


def _read_header(path: Path) -> bytes:
    with wrap_read_errors(path), path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC))


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def _connect_sqlite(path: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{path.resolve().as_uri()}?mode=ro"
    with wrap_read_errors(path, sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        yield database


@contextmanager
def _connect_duckdb(path: Path) -> Iterator[Any]:
    import duckdb

    config: dict[str, Any] = {"enable_external_access": False, "autoload_known_extensions": False}
    with (
        wrap_read_errors(path, duckdb.Error),
        duckdb.connect(path, read_only=True, config=config) as database,
    ):
        yield database


def _open_sqlite(path: Path) -> DatabaseSource:
    primary_keys, foreign_keys = {}, list[DeclaredKey]()
    with _connect_sqlite(path) as database:
        query = (
            "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type = 'table'"
            " AND substr(name, 1, 7) != 'sqlite_' ORDER BY name"
        )
        names = [name for (name,) in database.execute(query)]
        for name in names:
            query = "SELECT name FROM pragma_table_info(?) WHERE pk"
            if len(columns := database.execute(query, [name]).fetchall()) == 1:
                primary_keys[name] = columns[0][0]
            query = (
                'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
                " GROUP BY id HAVING count(*) = 1"
            )
            foreign_keys += (DeclaredKey(name, *row) for row in database.execute(query, [name]))
    openers = {name: partial(_read_sqlite_table, path, name) for name in names}
    return DatabaseSource(str(path), openers, primary_keys=primary_keys, foreign_keys=foreign_keys)


def _read_sqlite_table(path: Path, name: str) -> Table:
    """Read all columns in one query, since separate queries may return different row orders."""
    with _connect_sqlite(path) as database:
        cursor = database.execute(f"SELECT * FROM {_quote_identifier(name)}")
        names = [column[0] for column in cursor.description]
        chunks: list[list[pa.Array]] = [[] for _ in names]
        while rows := cursor.fetchmany(_BATCH_ROWS):
            batch = Table.from_columns(
                str(path), dict(zip(names, zip(*rows, strict=True), strict=True))
            )
            for index, column_chunks in enumerate(chunks):
                column_chunks += batch.load(index).chunks
    return _create_table(path, name, dict(zip(names, map(_unify_chunks, chunks), strict=True)))


def _unify_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """A SQLite column may mix types; such a column is read as text and parsed like CSV cells."""
    types = {chunk.type for chunk in chunks} - {pa.null()}
    dtype = types.pop() if len(types) == 1 else pa.string()
    return pa.chunked_array([chunk.cast(dtype) for chunk in chunks], dtype)


def _open_duckdb(path: Path) -> DatabaseSource:
    with _connect_duckdb(path) as database:
        tables = database.execute(
            "SELECT schema_name, table_name FROM duckdb_tables() ORDER BY ALL"
        ).fetchall()
        constraints = database.execute(
            "SELECT constraint_type, table_name, constraint_column_names[1], referenced_table,"
            " referenced_column_names[1] FROM duckdb_constraints()"
            " WHERE len(constraint_column_names) = 1"
        ).fetchall()
    counts = Counter(name for _, name in tables)
    openers = {
        name if counts[name] == 1 else f"{schema}.{name}": partial(
            _read_duckdb_table, path, schema, name
        )
        for schema, name in tables
    }
    return DatabaseSource(
        str(path),
        openers,
        primary_keys={row[1]: row[2] for row in constraints if row[0] == "PRIMARY KEY"},
        foreign_keys=[DeclaredKey(*row[1:]) for row in constraints if row[0] == "FOREIGN KEY"],
    )


def _read_duckdb_table(path: Path, schema: str, name: str) -> Table:
    with _connect_duckdb(path) as database:
        # A schema name alone is ambiguous if the file has the same name.
        [(catalog,)] = database.execute("SELECT current_database()").fetchall()
        qualified_name = ".".join(map(_quote_identifier, (catalog, schema, name)))
        cells = pa.table(database.sql(f"SELECT * FROM {qualified_name}"))
    return _create_table(path, name, dict(zip(cells.column_names, cells.columns, strict=True)))


def _create_table(path: Path, name: str, columns: Mapping[str, pa.ChunkedArray]) -> Table:
    return Table.from_columns(f"{path}, table `{name}`", columns)
