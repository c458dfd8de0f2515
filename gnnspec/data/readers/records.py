"""Splits delimited text into rows of text cells with Arrow's CSV parser."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gnnspec.data import disk
from gnnspec.data.cells import is_all_true
from gnnspec.data.dataset import DataError, Indices
from gnnspec.data.table import format_list

_BLOCK_BYTES = 1 << 22
_QUOTED_CELL = r'"(?:[^"]|"")*" *'


def open_text(path: Path) -> io.TextIOWrapper:
    """Open UTF-8 text with universal newlines, decompressing based on the file extension."""
    return io.TextIOWrapper(pa.input_stream(str(path)), encoding="utf-8-sig")


@dataclass
class Records:
    """One row of `cells` for each record of a file, including blank lines."""

    cells: pa.Table
    first_line: int = 1
    padded_rows: list[int] = field(default_factory=list)
    """The rows that had too few cells."""

    @cached_property
    def line_counts(self) -> Indices | None:
        """The number of lines that each row spans, or None if that is always 1."""
        counts = [
            np.asarray(pc.count_substring_regex(column, r"\r\n|\r|\n").fill_null(0))
            for column in self.cells.columns
            if any(_has_line_break(chunk) for chunk in column.chunks)
        ]
        return np.sum(counts, axis=0) + 1 if counts else None

    def get_line_number(self, row: int) -> int:
        counts = self.line_counts
        return self.first_line + (row if counts is None else int(counts[:row].sum()))


def count_cells(text: str, delimiter: str) -> list[int]:
    """Return the number of cells in each record of `text` that has more than one, else 1."""
    counts: dict[int, int] = {}

    def record_cell_count(row: Any) -> str:
        counts[row.number - 1] = row.actual_columns
        return "skip"

    row_count = len(_parse_cells(text.encode(), delimiter, 1, on_invalid_row=record_cell_count))
    return [counts.get(row, 1) for row in range(row_count + len(counts))]


def read_records(source: Path | bytes, delimiter: str, width: int, skip_lines: int = 0) -> Records:
    """Read records of `width` cells. A shorter one is padded, and a longer one is an error."""
    try:
        return Records(_parse_cells(source, delimiter, width, skip_lines), skip_lines + 1)
    except pa.ArrowInvalid:
        return _read_ragged_records(source, delimiter, width, skip_lines)


def read_unquoted_records(path: Path, width: int, skip_lines: int) -> Records | None:
    """Read tab-separated lines literally, or return None if they follow CSV's quoting rules.

    Most writers of TSV never quote, so that a quote is part of its cell. Spreadsheets do quote.
    """
    try:
        cells = _parse_cells(path, "\t", width, skip_lines, quote=False)
    except pa.ArrowInvalid:
        return None
    quoted = [column.filter(pc.starts_with(column, '"')) for column in cells.columns]
    if any(map(len, quoted)) and all(
        is_all_true(pc.match_substring_regex(column, f"^{_QUOTED_CELL}$"))
        for column in quoted
        if len(column)
    ):
        return None
    return Records(cells, skip_lines + 1)


def check_multiline_records(path: Path, delimiter: str, records: Records) -> None:
    """Reject an unmatched quote, which makes the parser read the following rows as one cell."""
    if (line_counts := records.line_counts) is None:
        return
    escaped, width = re.escape(delimiter), records.cells.num_columns
    cell = rf'(?>{_QUOTED_CELL}|(?!")[^{escaped}\n]*)'
    record_pattern = re.compile(rf"{cell}(?:{escaped}{cell})*+\n?")
    with open_text(path) as file:
        remaining_lines = islice(file, records.first_line - 1, None)
        for row, line_count in enumerate(line_counts.tolist()):
            lines = list(islice(remaining_lines, line_count))
            if line_count == 1:
                continue
            keys = {re.sub(r"\d+", "0", line.partition(delimiter)[0]) for line in lines}
            are_rows = len(keys) == 1 and all(x.count(delimiter) == width - 1 for x in lines)
            is_terminated = record_pattern.fullmatch("".join(lines))
            if are_rows or not is_terminated:
                values = [column[row].as_py() or "" for column in records.cells.columns]
                column = next(n for n, value in enumerate(values, 1) if re.search("[\r\n]", value))
                raise DataError(
                    f"{path}, row {records.get_line_number(row)}, column {column}: unterminated "
                    'quote\nhelp: enclose the cell in quotes, and write each quote in it as `""`'
                )


def _read_ragged_records(
    source: Path | bytes, delimiter: str, width: int, skip_lines: int
) -> Records:
    """Parse rows with a mismatched cell count separately, then restore the file order."""
    texts: dict[int, str] = {}
    padded_rows: list[int] = []
    long_rows: dict[int, Any] = {}

    def resize_row(row: Any) -> str:
        index, excess = row.number - skip_lines - 1, row.actual_columns - width
        if excess < 0:
            # An unterminated quote would consume the padding, so close it.
            is_open = re.search(rf'(^|{re.escape(delimiter)})"(?:[^"]|"")*+$', row.text)
            is_open = is_open and row.text.count('"') % 2
            texts[index] = row.text + '"' * bool(is_open) + delimiter * -excess
            padded_rows.append(index)
        elif match := re.search(rf"(?:{re.escape(delimiter)} *){{{excess}}}$", row.text):
            texts[index] = row.text[: match.start()]
        else:
            texts[index], long_rows[index] = "", row
        return "skip"

    regular_cells = _parse_cells(source, delimiter, width, skip_lines, on_invalid_row=resize_row)
    resized_cells = _parse_cells(
        "".join(f"{text}\n" for text in texts.values()).encode(), delimiter, width
    )
    is_resized = np.zeros(len(regular_cells) + len(resized_cells), bool)
    is_resized[list(texts)] = True
    order = (
        np.where(is_resized, is_resized.cumsum() + len(regular_cells), (~is_resized).cumsum()) - 1
    )
    records = Records(
        pa.concat_tables([regular_cells, resized_cells]).take(order), skip_lines + 1, padded_rows
    )
    for index, row in long_rows.items():
        raise DataError(
            f"{source!s}, row {records.get_line_number(index)}, column {width + 1}: the row has "
            f"{row.actual_columns} cells, but the header has {width}: "
            f"{format_list([row.text[:200]])}\nhelp: quote values that contain `{delimiter}`"
        )
    return records


def _parse_cells(
    source: Path | bytes,
    delimiter: str,
    width: int,
    skip_lines: int = 0,
    quote: bool = True,
    on_invalid_row: Any = None,
) -> pa.Table:
    names = [str(index) for index in range(width)]
    is_file = isinstance(source, Path)
    options = (
        str(source) if is_file else pa.BufferReader(source),
        csv.ReadOptions(
            column_names=names,
            skip_rows=skip_lines,
            block_size=max(_BLOCK_BYTES, width << 12 if isinstance(source, Path) else len(source)),
            use_threads=on_invalid_row is None,  # Only the serial reader numbers the rows.
        ),
        csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if quote else False,
            newlines_in_values=quote,
            ignore_empty_lines=False,
            invalid_row_handler=on_invalid_row,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    if is_file and disk.is_spooling() and on_invalid_row is None:
        batches: Iterator[pa.RecordBatch] = iter(csv.open_csv(*options))
        return disk.spool_batches(batches)
    return csv.read_csv(*options)


def _has_line_break(text: pa.StringArray) -> bool:
    """Search the Arrow character buffer directly, which is faster than a per-cell search."""
    characters = (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return b"\n" in characters or b"\r" in characters
