"""Reads Excel and OpenDocument workbooks. Each sheet with data is a table."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.delimited import (
    HEAD_ROWS,
    build_table,
    find_header_index,
    is_numeric_edge,
)
from gnnspec.data.readers.edge_roles import build_edge_table, has_key_names
from gnnspec.data.readers.records import Records
from gnnspec.data.readers.source import wrap_read_errors
from gnnspec.data.table import Table, format_list

EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_GROUPED_NUMBER = re.compile(r"^\W*\d{1,3}(\.\d{3})+(,\d|\.\d{3})")


def list_sheets(path: Path) -> list[str]:
    from python_calamine import CalamineError, CalamineWorkbook

    with wrap_read_errors(path, CalamineError), CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        return [name for name in names if len(names) == 1 or _is_table(load_sheet(name))]


def read_sheet(path: Path, sheet: str | None = None) -> Table:
    """Read `sheet`, or the workbook's only sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = [sheet] if sheet else list_sheets(path)
    if len(sheets) > 1:
        raise DataError(f"{path}: expected one sheet, got {format_list(sheets)}")
    file = f"{path}, sheet `{sheet}`" if sheet else str(path)
    with wrap_read_errors(path, CalamineError), CalamineWorkbook.from_path(path) as workbook:
        values = _read_values(workbook, sheets[0], path) if sheets else []
    rows = [list(map(_format_cell, row)) for row in values]
    first_row = next((index for index, row in enumerate(rows) if any(row)), None)
    if first_row is None:
        raise DataError(f"{file}: the sheet is empty")
    # A table may start in any column.
    first_column = next(i for i in range(len(rows[0])) if any(row[i] for row in rows))
    rows = [row[first_column:] for row in rows]
    header_index = first_row + find_header_index(rows[first_row : first_row + HEAD_ROWS])
    header = rows[header_index]
    has_header = not is_numeric_edge(header)
    body = rows[header_index + has_header :]
    cells = {
        str(i): pa.array([r[i] or None for r in body], pa.string()) for i in range(len(header))
    }
    _check_decimal_marks(file, header, values[header_index + has_header :], first_column)
    records = Records(pa.table(cells), header_index + has_header + 1)
    records.line_counts = None  # A line break in a cell does not start a spreadsheet row.
    table = build_table(file, header, records)
    if header_index > first_row:
        table.notes.append(f"{file}: the table starts at row {header_index + 1}, below a title")
    return table if has_header else build_edge_table(table)


def _check_decimal_marks(
    file: str, header: list[str], rows: list[list[Any]], first_column: int
) -> None:
    """Reject mixed number formats: as text, 1.234 would parse as 1234 next to `1.500,5`."""
    for index, name in enumerate(header, first_column):
        cells = [row[index] for row in rows]
        text = next((x for x in cells if isinstance(x, str) and _GROUPED_NUMBER.search(x)), None)
        if text and any(isinstance(x, float) and not x.is_integer() for x in cells):
            raise DataError(
                f"{file}: column `{name}` mixes numeric cells with the text `{text}`"
                "\nhelp: convert the text cells to numbers"
            )


def _is_table(sheet: Any) -> bool:
    """Whether `sheet` has data.

    A single column that is not named like a key is treated as notes.
    """
    if sheet.width != 1:
        return bool(sheet.width)
    return has_key_names([str(row[0]) for row in sheet.to_python(nrows=3)])


def _read_values(workbook: Any, name: str, path: Path) -> list[list[Any]]:
    """Return the rows starting at cell A1. A vertically merged cell is repeated in each row."""
    supports_merges = path.suffix.lower() != ".ods"
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merges)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if supports_merges else ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _format_cell(value: Any) -> str:
    """Format a cell as in a CSV file, since a column may mix numbers, dates and text."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
