"""Describes an inferred database schema as text and as an SVG diagram."""

from collections.abc import Sequence
from html import escape

from gnnspec.tools.scaffold.database_keys import DatabaseTable, ForeignKey

_LINE_HEIGHT, _CHARACTER_WIDTH, _PADDING, _GAP = 18, 7.3, 10, 70


def _list_table_lines(table: DatabaseTable) -> list[str]:
    """Return a title, a line for each foreign key, and then the other schema details."""
    time = table.time
    time_source = f"that of {time.parent.name}" if isinstance(time, ForeignKey) else time
    lines = [
        table.name + f" ({table.table.count:,} rows)" * bool(table.table.count),
        *(f"{key.column} -> {key.parent.name}" for key in table.parents),
        f"key: {table.key or 'none'}",
        f"time: {time_source or 'none, always visible'}",
        *(f"predict: {target.name}" for target in table.targets),
    ]
    return [
        "".join(character if character.isprintable() else " " for character in line)
        for line in lines
    ]


def format_schema(tables: Sequence[DatabaseTable]) -> list[str]:
    return ["\n  ".join(_list_table_lines(table)) for table in tables]


def render_diagram(tables: Sequence[DatabaseTable]) -> str:
    """Draw each table to the right of the tables that it references."""
    columns: dict[DatabaseTable, int] = {}

    def assign_column(table: DatabaseTable) -> int:
        if table not in columns:
            columns[table] = -1  # Terminates the recursion on a foreign key cycle.
            columns[table] = 1 + max((assign_column(k.parent) for k in table.parents), default=-1)
        return columns[table]

    lines = {table: _list_table_lines(table) for table in tables}
    width = max(len(line) for x in lines.values() for line in x) * _CHARACTER_WIDTH + 2 * _PADDING
    bottoms: dict[int, float] = {}
    origins, shapes = {}, []
    for table in tables:
        column, height = assign_column(table), len(lines[table]) * _LINE_HEIGHT + _PADDING
        x, y = origins[table] = (
            _GAP + column * (width + _GAP),
            bottoms.get(column, 0) + 2 * _PADDING,
        )
        bottoms[column] = y + height
        fill = "#fdf0d5" if table.targets else "#e3eefb" if table.time else "#f3f3f3"
        shapes.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height}" rx="4" fill="{fill}"'
            ' stroke="#555"/>'
        )
        shapes += (
            f'<text x="{x + _PADDING:g}" y="{y + (row + 1) * _LINE_HEIGHT:g}"'
            f' font-weight="{"normal" if row else "bold"}">{escape(line)}</text>'
            for row, line in enumerate(lines[table])
        )
    arrows = []
    for table in tables:
        for row, key in enumerate(table.parents):
            (x, y), (end_x, end_y) = origins[table], origins[key.parent]
            y, end_y = y + (row + 1.75) * _LINE_HEIGHT, end_y + 0.75 * _LINE_HEIGHT
            end_x, curve_offset = (end_x + width, _GAP / 2) if end_x < x else (end_x, -_GAP / 2)
            arrows.append(
                f'<path d="M{x:g} {y:g} C{x - _GAP / 2:g} {y:g} {end_x + curve_offset:g} {end_y:g}'
                f' {end_x:g} {end_y:g}" fill="none" stroke="#555" marker-end="url(#arrow)"/>'
            )
    total_width = max(x for x, _ in origins.values()) + width + _GAP
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{total_width:g}"'
        f' height="{max(bottoms.values()) + 2 * _PADDING:g}" font-family="monospace"'
        ' font-size="12"><rect width="100%" height="100%" fill="white"/>'
        '<marker id="arrow" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#555"/></marker>'
    )
    return "\n".join([header, *arrows, *shapes, "</svg>\n"])
