"""Reads unquoted text files: edge lists with comments, and the files of benchmark datasets."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from gnnspec.data.cells import is_all_true
from gnnspec.data.dataset import DataError
from gnnspec.data.readers.delimited import HEAD_ROWS, read_delimited, read_first_lines
from gnnspec.data.readers.edge_roles import (
    NUMERAL,
    HeaderlessTable,
    build_edge_table,
    find_header_endpoints,
    has_key_names,
    reject_hashtag_edge,
)
from gnnspec.data.readers.records import open_text
from gnnspec.data.table import Table

_MAX_CHECKED_COMMENTS = 200
_SMILES_TOKENS = r"(?:\[[^\]\s]+\]|Cl|Br|[BCNOPSFIbcnops]|[-()=#/\\.%\d])"
# Patterns that detect another file format, keyed by that format's extension.
_SIGNATURES = {
    ".graphml": r"<graphml",
    ".gexf": r"<gexf",
    ".gml": r"^\s*graph\s*\[",
    ".net": r"(?i:^\*vertices)",
    ".mtx": r"\A%%MatrixMarket",
    ".sdf": r"V[23]000\s*$",
    ".json": r'\A\s*(\[\s*)?\{\s*"',
    ".smi": rf"\A(?=(?s:.*)^{_SMILES_TOKENS}*[Cc](?:[(=]|1cc|C[ON]))"
    rf"(?:{_SMILES_TOKENS}++(?:[ \t].*)?\n?)++\Z",
}
_UNSUPPORTED_SIGNATURES = {
    "an adjacency list": r"\A(\w+:([ \t].*)?\n?)++\Z",
    "a DIMACS graph": r"^p \w+ \d+ \d+|\A(e \d+ \d+\n?)++\Z",
    "a DOT graph": r"^\s*(strict )?(di)?graph\b.*\{",
}
_COMMENTED_TIME_HEADER = re.compile(r"(?im)^[#%]\s*(\w+[ \t,;]+){2}(\w*time\w*|ts?|date)\s*$")
# Rewritten in every line if the first line matches.
_LINE_REWRITES = {
    r"^[(\[](.*,.*)[)\]]$": r"\1",  # A tuple, as Python prints it.
    r"^(<.*>) \.$": r"\1",  # The period that ends an RDF triple.
    r"(\d{4}-\d\d-\d\d) (\d\d:\d\d)": r"\1T\2",  # A date followed by a time is parsed as one cell.
}


def read_lines(path: Path) -> Table:
    """Read a table with the single column `line`, skipping blank lines and comments."""
    return _drop_comments(path, _read_all_lines(path))


def _read_all_lines(path: Path) -> pa.ChunkedArray:
    with open_text(path) as file:
        if not file.read(1 << 16):
            return pa.chunked_array([[]], pa.string())
    lines = arrow_csv.read_csv(
        str(path),
        arrow_csv.ReadOptions(column_names=["line"], block_size=1 << 22),
        arrow_csv.ParseOptions(delimiter="\x1f", quote_char=False, ignore_empty_lines=False),
        arrow_csv.ConvertOptions(column_types={"line": pa.string()}),
    ).column(0)
    return pc.ascii_rtrim(pc.utf8_trim_whitespace(lines), ",; ")


def _drop_comments(path: Path, lines: pa.ChunkedArray) -> Table:
    keep_mask = pc.invert(pc.is_in(pc.utf8_slice_codeunits(lines, 0, 1), pa.array(["", "#", "%"])))
    return Table.from_columns(
        str(path),
        {"line": lines if is_all_true(keep_mask) else lines.filter(keep_mask)},
        locate=lambda row: f"line {np.flatnonzero(np.asarray(keep_mask))[row] + 1}",
    )


def split_cells(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Split each line on the file's delimiter, or on whitespace if the line lacks it."""
    head = text[:HEAD_ROWS].to_pylist()
    delimiter = _detect_delimiter([re.sub(r'"[^"]*"', "text", line) for line in head])
    if pc.any(pc.match_substring(text, '"')).as_py():
        text = pc.replace_substring_regex(text, r'(^|[\s,;|])="', r'\1"')
        if (
            delimiter is None
            and pc.any(pc.match_substring_regex(text, r'(^|\s)"[^"\s]+\s')).as_py()
        ):
            pattern = re.compile(r'"[^"]*"|\S+')
            rows = [[cell.strip('"') for cell in pattern.findall(x)] for x in text.to_pylist()]
            return pa.chunked_array([rows])
        text = pc.replace_substring(text, '"', "")
    if delimiter is None:
        return pc.ascii_split_whitespace(text)
    cells = pc.split_pattern(text, delimiter)
    widths = np.asarray(pc.list_value_length(cells))
    if (is_regular := widths == np.bincount(widths).argmax()).all():
        return cells
    return pc.if_else(
        is_regular, cells, pc.split_pattern_regex(text, rf"\s*{re.escape(delimiter)}\s*|\s+")
    )


def split_lines(lines: Table, text: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Split `text` into columns. Every line must have the same number of cells."""
    if not len(text):
        return [text, text]
    cells = split_cells(text)
    widths = np.asarray(pc.list_value_length(cells))
    if (widths != widths[0]).any():
        row = int((widths != widths[0]).argmax())
        raise DataError(
            f"{lines.file}, {lines.locate(row)}, column {min(widths[row], widths[0]) + 1}: "
            f"`{text[row]}` does not have {widths[0]} values like the first line"
            f"; it has {widths[row]}"
        )
    return [pc.list_element(cells, index) for index in range(widths[0])]


def read_text_table(path: Path) -> Table:
    """Read an edge list, or a table with a header."""
    head = "".join(read_first_lines(path))
    for extension, signature in _SIGNATURES.items():
        if re.search(signature, head, re.MULTILINE):
            raise DataError(
                f"{path}: the contents are in the {extension} format, not an edge list\n"
                f"help: rename the file to {path.stem}{extension}"
            )
    for description, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.search(signature, head, re.MULTILINE):
            raise DataError(
                f"{path}: the file is {description}, which is not supported\n"
                "help: write one edge on each line, as `src dst`"
            )
    all_lines = _read_all_lines(path)
    lines = _drop_comments(path, all_lines)
    text = lines["line"]
    if not len(text):
        _reject_hashtag_lines(path, all_lines, [])
        raise DataError(f"{path}: the file is empty")
    if pc.any(pc.match_substring(text, "#")).as_py():
        text = pc.replace_substring_regex(text, r"\s+#.*", "")
    for pattern, replacement in _LINE_REWRITES.items():
        if re.search(pattern, text[0].as_py()):
            text = pc.replace_substring_regex(text, pattern, replacement)
    # NetworkX appends an edge's attributes as a dict, such as {'weight': 4}.
    attribute_columns = {}
    if text[0].as_py().endswith("}"):
        keys = re.findall(r"[{ ]'([\w ]+)': ", " ".join(text.to_pylist()))
        attribute_columns = {
            key: pc.struct_field(
                pc.extract_regex(text, rf"'{key}': '?(?P<value>[^,'}}]*)"), "value"
            )
            for key in dict.fromkeys(keys)
        }
        text = pc.replace_substring_regex(text, r"\s*\{.*", "")
    sample = [[cell.strip() for cell in row] for row in split_cells(text[:HEAD_ROWS]).to_pylist()]
    has_header = _is_header(sample)
    # A spreadsheet's export may have empty cells, and quotes and `#` within cells.
    is_delimited = has_header and re.search("[\t,;]", text[0].as_py())
    if is_delimited and not find_header_endpoints(sample[0]):
        return read_delimited(path)
    try:
        columns = split_lines(lines, text)
    except DataError:
        if not is_delimited:
            raise
        return read_delimited(path)
    _reject_hashtag_lines(path, all_lines, [column[int(has_header) :] for column in columns])
    if has_header:
        return Table(
            file=str(path),
            names=sample[0],
            count=len(text) - 1,
            load=lambda index: columns[index][1:],
            locate=lambda row: lines.locate(row + 1),
        )
    if len(columns) < 2:
        raise DataError(f"{path}, {lines.locate(0)}: expected two endpoints, got `{text[0]}`")
    if "labels" in re.split(r"[\W_]", path.name.lower()) and len(columns) == 2:
        named_columns = dict(zip(("id", "label"), columns, strict=True))
        return Table.from_columns(str(path), named_columns, locate=lines.locate)
    _reject_size_line(lines, sample[0], columns)
    table = Table.from_columns(
        str(path),
        {str(i): column_values for i, column_values in enumerate(columns)},
        locate=lines.locate,
    )
    # KONECT declares the kind of graph in a first-line comment.
    table = build_edge_table(table, is_declared_bipartite=bool(re.match(r"%\s*bip\b", head)))
    if table.names[2:] == ["weight"] and _COMMENTED_TIME_HEADER.search(head):
        table.names = ["src", "dst", "time"]
    names = _find_commented_header(head, len(columns)) or table.names
    table.names = [*names, *attribute_columns]
    table.load = [*columns, *attribute_columns.values()].__getitem__
    return table


def _reject_hashtag_lines(
    path: Path, lines: pa.ChunkedArray, columns: list[pa.ChunkedArray]
) -> None:
    if not pc.any(is_comment := pc.starts_with(lines, "#")).as_py():
        return
    is_data = np.asarray(pc.and_(pc.invert(is_comment), pc.not_equal(lines, "")))
    rows = np.flatnonzero(np.asarray(is_comment))[:_MAX_CHECKED_COMMENTS]
    first_data_row = is_data.argmax()
    for row, cells in zip(rows, split_cells(lines.take(rows)).to_pylist(), strict=True):
        reject_hashtag_edge(f"{path}, line {row + 1}", cells, columns, row < first_data_row)


def _find_commented_header(head: str, width: int) -> list[str] | None:
    """Return the names in a comment such as `# time src dst`, whose endpoints are not first."""
    for comment in re.findall(r"(?m)^[#%](.*)", head):
        names = re.findall(r"[^\s,;|]+", comment)
        endpoints = find_header_endpoints(names) if len(names) == width else None
        if endpoints and list(endpoints) != names[:2]:
            roles = dict(zip(endpoints, ("src", "dst"), strict=True))
            return [roles.get(name, name) for name in names]
    return None


def read_tab_separated(path: Path) -> Table:
    """Read a TSV file. In an edge list, some rows may be separated by spaces instead."""
    table = read_delimited(path)
    endpoints = table.find_endpoint_columns()
    # A space-separated row is padded with empty cells, or skipped as a title if it is first.
    if (
        endpoints
        and table.notes
        and (isinstance(table, HeaderlessTable) or table[endpoints[1]].null_count)
    ):
        with suppress(DataError):
            if (edges := read_text_table(path)).find_endpoint_columns():
                return edges
    return table


def _detect_delimiter(lines: list[str]) -> str | None:
    """Return the first delimiter that most `lines` contain, or None for any whitespace."""
    for delimiter in ("\t", "::", ";", "|", ","):
        if 2 * sum(delimiter in line for line in lines) >= max(len(lines), 1):
            break
    else:
        return None
    # Numbers contain no spaces, and a comma in `1 2 0,5` is a decimal separator.
    if delimiter == "\t" and all(re.fullmatch(r"[-+.\deE]+([ \t][-+.\deE]+)+", x) for x in lines):
        return None
    if delimiter == "," and all(re.fullmatch(r"[^\s,]+ +[^\s,]+( +-?[\d,]+)+", x) for x in lines):
        return None
    return delimiter


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row has known column names, or a non-numeric cell in a numeric column."""
    header, *body = rows
    if any(map(NUMERAL.fullmatch, header[:2])) or not {*header[:2]}.isdisjoint(
        cell for row in body if row != header for cell in row
    ):
        return False
    return has_key_names(header) or any(
        len(body) > 1 and not NUMERAL.fullmatch(name) and all(map(NUMERAL.fullmatch, cells))
        for name, *cells in zip(header, *body, strict=False)
    )


def _reject_size_line(lines: Table, first_row: list[str], columns: list[pa.ChunkedArray]) -> None:
    """Reject a first line `NODE_COUNT EDGE_COUNT`, which would be read as an edge."""
    if first_row[1:] != [str(lines.count - 1)] or not first_row[0].isdigit():
        return
    ids = {cell for column in columns for cell in column[1:].to_pylist()}
    if first_row[1] not in ids and len(ids) == int(first_row[0]):
        raise DataError(
            f"{lines.file}, {lines.locate(0)}: `{' '.join(first_row)}` could be an edge, or the "
            "node and edge counts\nhelp: delete the line, or add the header `src dst` above it"
        )
