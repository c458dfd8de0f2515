"""The `--keep` option, which exempts columns and edge sets from the search for leaks."""

import shlex
from collections.abc import Mapping, Sequence

from gnnspec.data.dataset import DataError
from gnnspec.data.table import format_list, normalize_name

_MAX_LISTED_COLUMNS = 5


def is_exempt(keep: Sequence[str], set_name: str, column: str | None = None) -> bool:
    """Whether `keep` has `SET`, `SET.COLUMN` or `COLUMN`."""
    names = {set_name} if column is None else {set_name, column, f"{set_name}.{column}"}
    return not {*map(normalize_name, names)}.isdisjoint(map(normalize_name, keep))


def check_exempt_names(keep: Sequence[str], columns: Mapping[str, Sequence[str]]) -> None:
    """Reject an entry of `keep` that matches nothing in `columns`, which is keyed by set name."""
    for name in keep:
        if not any(is_exempt([name], x, column) for x in columns for column in columns[x]):
            raise DataError(f"--keep: there is no column or set `{name}`")


def format_keep_help(set_name: str, columns: Sequence[str] = ()) -> str:
    names = [f"{set_name}.{column}" for column in columns]
    options = " ".join(
        f"--keep {shlex.quote(name)}"
        for name in (names if 0 < len(names) <= _MAX_LISTED_COLUMNS else [set_name])
    )
    subject = (
        f"{format_list(columns)} {'are' if len(columns) > 1 else 'is'}" if columns else "it is"
    )
    return f"if {subject} known at prediction time, run `init` with `{options}`"
