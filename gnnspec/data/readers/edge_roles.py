"""Infers the column roles of an edge list without a header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.data.cells import MISSING, is_all_true, read_ids
from gnnspec.data.dataset import DataError, Indices
from gnnspec.data.table import ENDPOINT_COLUMNS, ID, SMILES, TIME, Table, normalize_name
from gnnspec.data.times import is_date_column

NUMERAL = re.compile(r"\s*[-+\N{MINUS SIGN}]?[\d.,]*\d[.,]?([eE][-+]?\d+)?\s*")
_KEY_NAMES = {
    normalize_name(name)
    for name in (*ID, *SMILES, *TIME, *(name for pair in ENDPOINT_COLUMNS[:-3] for name in pair))
} | {"user", "item", "subject", "relation", "weight", "name", "label", "split"}
_ROLES = ("src", "dst", "relation", "weight", "time", "end time")
_SAMPLE_ROWS = 10_000
_UNIX_SECONDS = (3e8, 4.2e9)  # The years 1979 to 2103.
_CALENDAR_NUMBER = re.compile(r"(19|20)\d\d((0[1-9]|1[012])(0[1-9]|[12]\d|3[01]))?")
"""A year, or YYYYMMDD."""
_MAX_RATING_LEVELS = 11


@dataclass(kw_only=True)
class HeaderlessTable(Table):
    """An edge list whose column names were inferred."""

    is_declared_bipartite: bool = False


def has_key_names(names: Sequence[str]) -> bool:
    """Whether `names` are recognizable as a header."""
    if any(
        normalize_name(n) in _KEY_NAMES or re.search(r"[\W_a-z]I[dD]$|[\W_]id$", n) for n in names
    ):
        return True
    return find_header_endpoints(names) is not None


def find_header_endpoints(names: Sequence[str]) -> tuple[str, str] | None:
    unique_names = {normalize_name(name): name for name in names}.values()
    return Table.from_columns("", dict.fromkeys(unique_names, ())).find_endpoint_columns()


def reject_hashtag_edge(
    location: str, cells: Sequence[str], columns: Sequence[pa.ChunkedArray], is_leading: bool
) -> None:
    """Reject a comment such as `#python ada` that also parses as a row of `columns`.

    If `is_leading`, the comment precedes all rows and must also share an id with `columns`.
    """
    cells = [cell.strip() for cell in cells]
    if len(cells) < 2 or not re.fullmatch(r"#[^\W\d]\w*", cells[0]):
        return
    if columns and len(columns[0]):
        if len(cells) != len(columns) or find_header_endpoints([cells[0][1:], *cells[1:]]):
            return
        first_row = (column[0].as_py() or "" for column in columns[1:])
        if any(
            NUMERAL.fullmatch(value) and not NUMERAL.fullmatch(cell)
            for cell, value in zip(cells[1:], first_row, strict=True)
        ):
            return
        ids = pa.array(cells[:2])
        if is_leading and not any(pc.any(pc.is_in(x, ids)).as_py() for x in columns[:2]):
            return
    raise DataError(
        f"{location}: the row could be a comment, or an edge from `{cells[0]}`\n"
        "help: write a comment as `# text`; to read such ids, save the file as .csv with the "
        "header `src,dst`"
    )


def build_edge_table(table: Table, is_declared_bipartite: bool = False) -> Table:
    """Name the columns of `table`, which has at least two, based on their values."""
    width = len(table.names)
    if width == table.count > 2 and _is_adjacency_matrix(table):
        raise DataError(
            f"{table.file}: the file has {width} rows of {width} numbers, as an adjacency matrix "
            "does\nhelp: save it as Matrix Market (.mtx), or add the header `src dst ...` if it "
            "is an edge list"
        )
    if table.count == 2 < width - 1 and all(
        is_all_true(pc.match_substring_regex(table.load(index), r"^\d{1,8}$|^\d\.\d+e\+0[0-7]$"))
        for index in range(width)
    ):
        raise DataError(
            f"{table.file}: the file has 2 rows of {width} integers, as an `edge_index` does\n"
            "help: transpose it to one edge per row, or add the header `src dst ...`"
        )
    rows = np.unique(np.linspace(0, table.count - 1, min(table.count, _SAMPLE_ROWS)).astype(int))
    # Gathering per chunk avoids concatenating a large column.
    mask = np.zeros(table.count, bool)
    mask[rows] = True
    samples = [pc.utf8_trim_whitespace(table.load(i).filter(mask)) for i in range(min(width, 4))]
    roles = _infer_roles(samples)
    values = {field.name: getattr(table, field.name) for field in fields(Table)}
    values["names"] = [*roles, *(f"column {index + 1}" for index in range(len(roles), width))]
    return HeaderlessTable(**values, is_declared_bipartite=is_declared_bipartite)


def bind_roles(table: Table) -> Table:
    """Apply the column roles stored in training, instead of inferring them from the values."""
    if not isinstance(table, HeaderlessTable):
        return table
    # Only the leading columns are positional. In concatenated split files, `split` is first.
    start = int(table.names[0] == "split")
    inferred = list(takewhile(_ROLES.__contains__, table.names[start:]))
    stored = table.resolve_decision("column roles", lambda: inferred)
    if len(stored) != len(inferred):
        return table
    return replace(
        table, names=[*table.names[:start], *stored, *table.names[start + len(stored) :]]
    )


def is_bipartite(table: Table) -> bool:
    """Whether the endpoints of a headerless edge list are numbered in two separate node sets.

    Raises a `DataError` that requests a header if the column roles are ambiguous.
    """
    if not isinstance(table, HeaderlessTable) or "relation" in table.names or not table.count:
        return False
    if table.is_declared_bipartite:
        return True
    ids = [read_ids(table, name) for name in ("src", "dst")]
    if any(column.type != pa.int64() for column in ids):
        return False
    source, target = map(np.asarray, ids)
    sources, targets = np.unique(source), np.unique(target)
    weights = table["weight"].unique() if "weight" in table.names else []
    if _may_be_triples(sources, targets, weights):
        raise _make_header_error(table, "head relation tail", "triples")
    if not len(np.intersect1d(sources, targets)) or _compute_reciprocity(source, target) > 0.7:
        return False
    is_rating_log = 1 < len(weights) <= _MAX_RATING_LEVELS and "time" in table.names
    # In one node set, both columns span about the same range, or edges all point to lower ids.
    counts = [len(sources), len(targets)]
    are_dense = all(u[0] in (0, 1) and len(u) > 0.9 * u[-1] for u in (sources, targets))
    is_ordered = (source >= target).all() or (source <= target).all()
    has_two_ranges = are_dense and 2 < min(counts) < 0.8 * max(counts) and not is_ordered
    if is_rating_log or has_two_ranges:
        header = ["user_id", "item_id", *(n.replace("weight", "rating") for n in table.names[2:4])]
        raise _make_header_error(table, " ".join(header), "two node sets whose ids overlap")
    return False


def _make_header_error(table: Table, header: str, interpretation: str) -> DataError:
    return DataError(
        f"{table.file}: the file has no header, and could contain edges within one node set, or "
        f"{interpretation}\nhelp: add the header `{' '.join(table.names[:4])}` or "
        f"`{header}` as the "
        "first line, with the file's delimiter"
    )


def _infer_roles(columns: list[pa.ChunkedArray]) -> list[str]:
    if len(columns) > 2 and _has_leading_time(columns):
        return ["time", *_infer_roles(columns[1:])]
    kinds = [_classify_column(column) for column in columns[2:]]
    roles = ["src", "dst", *("time" if kind == "time" else "weight" for kind in kinds[:1])]
    if kinds and kinds[0] != "time":
        source, second_values, third_values = (column.unique() for column in columns[:3])
        has_text_relation = _classify_column(second_values) == "text" != _classify_column(source)
        overlaps = [
            pc.sum(pc.is_in(values, source)).as_py() or 0
            for values in (second_values, third_values)
        ]
        has_long_ids = is_all_true(pc.match_substring_regex(third_values, r"^\d{5,}$"))
        has_tail_ids = len(third_values) > len(second_values) and (
            has_long_ids or 2 * overlaps[1] > len(third_values)
        )
        if kinds[0] == "text" or (has_text_relation and has_tail_ids):
            # Entities recur as heads and tails. On a tie, the relation has fewer distinct values.
            is_tail_last = (overlaps[1], len(third_values)) >= (overlaps[0], len(second_values))
            roles = ["src", "relation", "dst"] if is_tail_last else ["src", "dst", "relation"]
    if len(kinds) > 1 and kinds[1] != "text":
        is_weight = "time" in roles or ("relation" in roles and kinds[1] == "number")
        roles.append("weight" if is_weight and kinds[1] != "time" else "time")
        if roles[2:] == ["time", "time"]:
            roles[3] = "end time"
    return roles


def _has_leading_time(columns: list[pa.ChunkedArray]) -> bool:
    """Whether the rows are `time src dst`, as in contact logs, and do not start with a long id."""
    first, second, third = columns[:3]
    if _classify_column(first) != "time" or "time" in map(_classify_column, columns[1:]):
        return False
    if is_date_column(first):
        return True
    is_sorted = is_all_true(pc.less_equal(first[:-1], first[1:]))
    shared_count = pc.sum(pc.is_in(second.unique(), third)).as_py() or 0
    return is_sorted and 3 * shared_count > len(second.unique())


def _classify_column(column: pa.ChunkedArray) -> str:
    """Return `time`, `number` or `text`."""
    values = [v for v in column.unique().to_pylist() if v and v.lower() not in MISSING]
    if values and all(re.fullmatch(r"\d{9,19}(\.\d+)?", value) for value in values):
        numbers = np.array(values, np.float64)
        for units_per_second in (1, 1e3, 1e6, 1e9):
            low, high = (bound * units_per_second for bound in _UNIX_SECONDS)
            if low < numbers.min() and numbers.max() < high:
                return "time"
    if len(values) > 1 and all(map(_CALENDAR_NUMBER.fullmatch, values)):
        return "time"
    if values and is_date_column(pa.chunked_array([values])):
        return "time"
    # A few malformed numbers are reported later, with their location.
    return "number" if 2 * sum(map(bool, map(NUMERAL.fullmatch, values))) >= len(values) else "text"


def _is_adjacency_matrix(table: Table) -> bool:
    pattern = r"^[-+.\deE]+$" if table.count > 4 else r"^[01](\.0*)?$"
    return all(
        is_all_true(pc.match_substring_regex(table.load(index), pattern))
        for index in range(table.count)
    )


def _may_be_triples(sources: Indices, targets: Indices, weights: pa.Array) -> bool:
    """Whether the third column has the ids of the first, and the second has few values."""
    if not 2 * len(targets) < min(len(sources), len(weights)):
        return False
    shared_count = pc.sum(pc.is_in(weights, pa.array(sources).cast(pa.string()))).as_py()
    return bool(shared_count > 0.5 * max(len(weights), len(sources)))


def _compute_reciprocity(source: Indices, target: Indices) -> float:
    """The fraction of edges that have a reverse edge."""
    multiplier = np.int64(0x1E3779B97F4A7C15)
    return float(np.isin(target * multiplier + source, source * multiplier + target).mean())
