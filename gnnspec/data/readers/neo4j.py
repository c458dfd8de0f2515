"""Converts the headers of Neo4j's import format, such as `name:ID(Person)`, to column names."""

import re

_FIELD = re.compile(r"(?P<name>[^:]*):(?P<kind>[A-Za-z_]+)(\[\])?(\((?P<space>[^)]*)\))?(\{.*\})?")
_KEY_COLUMNS = {"ID": "id", "START_ID": "src", "END_ID": "dst"}
_DEFAULT_NAMES = {"LABEL": "label", "TYPE": "relation"}


def find_id_space(header_line: str) -> str | None:
    """Return the node type that a node file's header declares, such as `Person`."""
    match = re.search(r":ID\(([^)]+)\)", header_line)
    return match[1] if match else None


def convert_neo4j_header(header: list[str]) -> list[str]:
    """Return the column names. A header in another format is returned unchanged."""
    fields = [_FIELD.fullmatch(cell) for cell in header]
    spaces = {f["kind"]: f["space"] for f in fields if f and f["kind"] in _KEY_COLUMNS}
    if not spaces:
        return header
    key_columns = _KEY_COLUMNS
    source, target = spaces.get("START_ID"), spaces.get("END_ID")
    if source and target:
        # The names keep the id spaces, since ids of different node types may overlap.
        prefixes = ("source ", "target ") if source == target else ("", "")
        names = {"START_ID": f"{prefixes[0]}{source} id", "END_ID": f"{prefixes[1]}{target} id"}
        key_columns = _KEY_COLUMNS | names
    return [
        key_columns.get(f["kind"]) or f["name"] or _DEFAULT_NAMES.get(f["kind"], "") if f else cell
        for f, cell in zip(fields, header, strict=True)
    ]
