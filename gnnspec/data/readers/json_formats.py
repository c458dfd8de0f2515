"""Reads JSON Lines, JSON arrays of objects, and node-link JSON."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from gnnspec.data import disk
from gnnspec.data.dataset import DataError
from gnnspec.data.readers.delimited import read_first_lines
from gnnspec.data.readers.objects import build_graph_source
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import Source, wrap_read_errors
from gnnspec.data.table import Table

_NUMERIC_TYPE = re.compile(r"(BOOLEAN|U?BIGINT|DOUBLE\[\])(\[\])*")
_READ_JSON = "read_json($path, records = true, hive_partitioning = false, {})"


def is_json_table(path: Path) -> bool:
    """Whether a `.json` file has an array of objects, or one object on each line."""
    with wrap_read_errors(path), open_text(path) as file:
        return bool(re.match(r"\s*(\[\s*\{|\{.*\}\s*\n\s*\{)", file.read(1 << 20)))


def read_json_table(path: Path) -> Table:
    import duckdb

    read_first_lines(path)  # Rejects an empty file.
    parameters = {"path": glob.escape(str(path.absolute()))}
    with wrap_read_errors(path, duckdb.Error), duckdb.connect() as connection:
        detection = _READ_JSON.format(
            "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
        )
        column_descriptions = connection.execute(
            f"DESCRIBE FROM {detection}", parameters
        ).fetchall()
        # Other values are read as text, since DuckDB would round long integers and infer date
        # formats.
        types = {
            column_name: sql_type if _NUMERIC_TYPE.fullmatch(sql_type) else "VARCHAR"
            for column_name, sql_type, *_ in column_descriptions
        }
        query = "FROM " + _READ_JSON.format("columns = $types")
        result = connection.sql(query, params=parameters | {"types": types})
        is_spooling = disk.is_spooling()
        cells = (
            disk.spool_batches(result.to_arrow_reader()) if is_spooling else result.to_arrow_table()
        )
    return Table(
        file=str(path),
        names=cells.column_names,
        count=len(cells),
        load=cells.column,
        locate=lambda row: f"record {row + 1}",
    )


def open_node_link(path: Path) -> Source:
    """Read the JSON graph format of NetworkX and D3."""
    with wrap_read_errors(path, ValueError, RecursionError), open_text(path) as file:
        document = json.load(file)
    document = document if isinstance(document, dict) else {}
    nodes: Any = document.get("nodes")
    links: Any = document.get("links", document.get("edges"))
    if not all(
        isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
        for rows in (nodes, links)
    ) or not all({"source", "target"} <= link.keys() for link in links):
        raise DataError(
            f"{path}: expected a JSON array of objects, or an object with the arrays `nodes` and "
            "`links`, whose items have `source` and `target`"
        )
    return build_graph_source(
        str(path),
        [(0, node.pop("id", index), node) for index, node in enumerate(nodes)],
        [(0, link.pop("source"), link.pop("target"), link) for link in links],
        [{}],
        undirected=document.get("directed") is False,
    )
