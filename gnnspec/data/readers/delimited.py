"""Reads CSV and TSV files, detecting the delimiter and the header row."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data import disk
from gnnspec.data.dataset import Array, DataError
from gnnspec.data.numbers import read_numbers
from gnnspec.data.readers.edge_roles import (
    NUMERAL,
    build_edge_table,
    has_key_names,
    reject_hashtag_edge,
)
from gnnspec.data.readers.neo4j import convert_neo4j_header
from gnnspec.data.readers.records import (
    Records,
    check_multiline_records,
    count_cells,
    open_text,
    read_records,
    read_unquoted_records,
)
from gnnspec.data.table import ENDPOINT_COLUMNS, ID, SMILES, TIME, Table, normalize_name

HEAD_ROWS = 40
_DELIMITERS = "\t;|,"  # In order of priority: a comma is the most likely to occur inside a cell.
_KEYS = {normalize_name(name) for name in (*ID, *SMILES, *TIME, *ENDPOINT_COLUMNS[0])}
_DECIMAL_COMMA = re.compile(r"\s*-?[\d. \xa0]+,\d+\s*")


def read_first_lines(path: Path) -> list[str]:
    """Return the first `HEAD_ROWS` non-blank lines, and the blank lines among them."""
    lines, count = [], 0
    with open_text(path) as file:
        for line in file:
            lines.append(line)
            if (count := count + bool(line.strip(" \t\n,;"))) == HEAD_ROWS:
                break
    if not count:
        raise DataError(f"{path}: the file is empty")
    return lines


def read_delimited(path: Path, has_header: bool | None = None) -> Table:
    lines = read_first_lines(path)
    delimiter = _detect_delimiter(lines)
    text = "".join(lines).removesuffix("\n") + "\n"
    widths = count_cells(text, delimiter)
    head = read_records(text.encode(), delimiter, max(widths))
    rows = [row[:width] for row, width in zip(_list_rows(head.cells), widths, strict=True)]
    header_index = find_header_index(rows)
    header, start = rows[header_index], head.get_line_number(header_index)
    if has_header is None:
        has_header = not is_numeric_edge(header)
    skip_lines = head.get_line_number(header_index + has_header) - 1
    if skip_lines >= len(lines) and header_index < HEAD_ROWS - 1:
        records = Records(head.cells.select(range(len(header)))[:0])
    else:
        may_be_unquoted = delimiter == "\t" and not lines[start - 1].startswith('"')
        records = _read_body(path, delimiter, len(header), skip_lines, may_be_unquoted)
    has_decimal_comma = any(_DECIMAL_COMMA.fullmatch(cell) for row in rows for cell in row)
    table = build_table(str(path), header, records, delimiter == ";" and has_decimal_comma)
    if any("".join(row).strip() for row in rows[:header_index]):
        table.notes.insert(0, f"{path}: the table starts at row {start}, below a title")
    if not has_header:
        columns = [table.load(index) for index in range(len(table.names))]
        for index, row in enumerate(rows[:header_index]):
            reject_hashtag_edge(f"{path}, row {head.get_line_number(index)}", row, columns, False)
        return build_edge_table(table)
    return read_delimited(path, has_header=False) if _is_header_an_edge(table) else table


def build_table(
    file: str, header: Sequence[str], records: Records, decimal_comma: bool = False
) -> Table:
    """Name the columns of `records`, and remove empty rows and empty unnamed columns."""
    names = convert_neo4j_header([" ".join(cell.split()) for cell in header])
    keep_mask = _mark_data_rows(records, header)
    has_units_row = bool(keep_mask[:1].any()) and _is_units_row(_list_rows(records.cells[:1])[0])
    keep_mask[:1] &= not has_units_row
    cells = _filter_rows(records.cells, keep_mask)
    used_indices = [
        i for i, name in enumerate(names) if name or cells.column(i).null_count < len(cells)
    ]
    table = Table(
        file=file,
        names=[names[index] for index in used_indices],
        count=len(cells),
        load=cells.select(used_indices).column,
        locate=lambda row: f"row {records.get_line_number(int(np.flatnonzero(keep_mask)[row]))}",
        decimal_comma=decimal_comma,
    )
    if has_units_row:
        table.notes.append(f"{file}, row {records.first_line}: skipped a row of measurement units")
    if (row := next((row for row in records.padded_rows if keep_mask[row]), None)) is not None:
        table.notes.append(
            f"{file}, row {records.get_line_number(row)}: the row has fewer cells than the "
            "header; the last cells of such rows are read as empty"
        )
    return _check_last_row(table, keep_mask) if table.count > 1 and len(used_indices) > 1 else table


def is_numeric_edge(row: list[str]) -> bool:
    """Whether `row` has 2 to 4 numeric cells, as in a headerless edge list."""
    cells = row[:-1] if not row[-1].strip() else row
    return 2 <= len(cells) <= 4 and all(map(NUMERAL.fullmatch, cells))


def _list_rows(cells: pa.Table) -> list[list[str]]:
    columns = (column.to_pylist() for column in cells.columns)
    return [[cell or "" for cell in row] for row in zip(*columns, strict=True)]


def find_header_index(all_rows: list[list[str]]) -> int:
    """Locate the header: a row with endpoint names, else the first with the median cell count."""
    rows = {index: row for index, row in enumerate(all_rows) if "".join(row).strip()}
    for index, row in rows.items():
        names = {normalize_name(cell) for cell in row if not cell[-1:].isdigit()}
        if names >= set(ENDPOINT_COLUMNS[0]) or names >= set(ENDPOINT_COLUMNS[1]):
            return index
    counts = {}
    for index, row in rows.items():
        count = sum(bool(cell.strip()) for cell in row)
        # pandas leaves the index column unnamed. It is first unless the columns were reordered.
        counts[index] = min(count + (count > 3 or not row[0].strip()), len(row))
    median_count = statistics.median_high(counts.values() or [0])
    for index, row in rows.items():
        has_key_column = not _KEYS.isdisjoint(map(normalize_name, row))
        is_complete = counts[index] >= median_count or (has_key_column and counts[index] > 1)
        if is_complete and (has_key_column or not row[0].startswith(("#", "%", "sep=", "```"))):
            return index
    return next(iter(rows), 0)


def _detect_delimiter(lines: list[str]) -> str:
    """Select the delimiter that splits the longest run of consecutive rows.

    A character that occurs only inside cells, as in `[1, 2]` or `0,5`, does not split the header.
    """
    # Quoted cells are masked, since the parser recognizes them only after the right delimiter.
    text = "".join(line for line in lines if not line.startswith("sep="))
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "text", text)
    rows = [line for line in text.split("\n") if line.strip()]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        counts = [row.count(delimiter) for row in rows]
        runs = [list(run) for is_split, run in groupby(counts, bool) if is_split]
        longest = max(runs, key=len, default=[])
        return len(longest), max(Counter(longest).values(), default=0)

    delimiter = max(_DELIMITERS, key=score_delimiter)
    if score_delimiter(delimiter)[0] >= min(2, len(rows)) or delimiter in rows[0]:
        return delimiter
    is_spaced = score_delimiter(" ")[1] == len(rows) and NUMERAL.fullmatch(rows[-1].split()[-1])
    return " " if is_spaced else ","


def _read_body(
    path: Path, delimiter: str, width: int, skip_lines: int, may_be_unquoted: bool
) -> Records:
    if may_be_unquoted and (records := read_unquoted_records(path, width, skip_lines)):
        return records
    records = read_records(path, delimiter, width, skip_lines)
    check_multiline_records(path, delimiter, records)
    return records


def _is_header_an_edge(table: Table) -> bool:
    """Whether the first row is an edge or a triple: it resembles later rows, and shares an id."""
    if not 2 <= len(table.names) <= 4 or not all(table.names) or not table.count:
        return False
    columns = [table.load(index) for index in range(len(table.names))]
    is_numeric = [bool(NUMERAL.fullmatch(name)) for name in table.names]
    is_value_numeric = [bool(NUMERAL.fullmatch(column[0].as_py() or "0")) for column in columns]
    if has_key_names(table.names) or is_numeric[:2] != is_value_numeric[:2]:
        return False
    if any(value and not name for name, value in zip(is_numeric, is_value_numeric, strict=True)):
        return False
    # In a series, the value columns have numeric headers.
    ids = [n for n, flag in zip(table.names[:3], is_numeric, strict=False) if flag == is_numeric[0]]
    return any(pc.any(pc.is_in(column, pa.array(ids))).as_py() for column in columns[:3])


def _check_last_row(table: Table, keep_mask: Array) -> Table:
    """Remove a totals row and reject a footnote row, which would otherwise be read as nodes."""
    key, *values = (table.load(index)[-1].as_py() for index in range(len(table.names)))
    if normalize_name(key or "") in ("total", "totals", "grandtotal", "sum"):
        is_total = any(_has_total_row(table, name) for name in table.names[1:])
        outcome = (
            "is a total, and is skipped" if is_total else "may be a total, but is read as data"
        )
        table.notes.append(f"{table.file}: the last row {outcome}")
        if is_total:
            return replace(table, count=table.count - 1, load=lambda i: table.load(i)[:-1])
    elif not any(values) and " " in (key or "").strip():
        follows_blank_row = not keep_mask[np.flatnonzero(keep_mask)[-1] - 1]
        if follows_blank_row or NUMERAL.fullmatch(table.load(0)[-2].as_py() or ""):
            raise table.make_cell_error(
                table.count - 1, table.names[0], f"`{key}` is probably a footnote", "delete the row"
            )
    return table


def _is_units_row(row: list[str]) -> bool:
    """Whether `row` starts with a dash or a blank, and otherwise has only units such as `(kg)`."""
    is_unit = re.compile(r"\s*(-*|[(\[][^\d,]+[)\]])\s*").fullmatch
    return len(row) > 1 and not row[0].strip("- ") and all(map(is_unit, row))


def _has_total_row(table: Table, name: str) -> bool:
    with suppress(DataError):
        values = read_numbers(replace(table, notes=[]), name).astype(np.float64)
        return bool(values[-1] and np.isclose(np.nansum(values[:-1]), values[-1]))
    return False


def _mark_data_rows(records: Records, header: Sequence[str]) -> Array:
    """Return False for each blank row, `# ` comment line, Markdown fence and repeated header."""

    def is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.utf8_is_space(column).fill_null(True)

    cells = records.cells
    keep_mask = ~np.asarray(is_blank(cells.column(0)))
    if not keep_mask.all():
        candidates = cells.filter(~keep_mask)
        keep_mask[~keep_mask] = ~np.asarray(reduce(pc.and_, map(is_blank, candidates.columns)))
    if rows := records.padded_rows:
        is_comment = pc.match_substring_regex(cells.column(0).take(rows), "^(# |```)")
        keep_mask[rows] &= ~np.asarray(is_comment.fill_null(False))
    # Concatenated files repeat their header.
    if len(header) > 1 and has_key_names(header[:HEAD_ROWS]) and header[0]:
        # The byte-order mark of each later file precedes its header.
        spellings = pa.array([header[0], f"\ufeff{header[0]}", f'\ufeff"{header[0]}"'])
        for row in np.flatnonzero(np.asarray(pc.is_in(cells.column(0), spellings))).tolist():
            keep_mask[row] = _list_rows(cells[row : row + 1])[0][1:] != list(header[1:])
    return keep_mask


def _filter_rows(cells: pa.Table, keep_mask: Array) -> pa.Table:
    if keep_mask.all():
        return cells
    if not disk.is_spooling() or not keep_mask.any():
        return cells.filter(keep_mask)
    blocks = (cells[rows].filter(keep_mask[rows]) for rows in disk.iterate_slices(len(cells)))
    return disk.spool_batches(batch for block in blocks for batch in block.to_batches())
