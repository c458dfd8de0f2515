"""Renders a dataflow graph as SVG, with no stylesheet so that the host page cannot affect it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate

from gnnspec.compiler.backends.svg.dataflow import Box, format_transfers
from gnnspec.compiler.backends.svg.layout import Frame, Grid
from gnnspec.compiler.backends.svg.named_values import get_user_span
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.sets import format_set, is_edge_set, is_undirected

_COLOURS = {
    "nodes": ("#1d5fd1", "#eef4ff"),
    "edges": ("#c2410c", "#fff4ec"),
    "global": ("#15803d", "#eefaf1"),
}
_TEXT_COLOUR, _MUTED_COLOUR = "#1c2330", "#5b6575"
_MARGIN, _HEADER_HEIGHT, _BOX_HEIGHT, _GAP, _FRAME_PADDING, _TRACK_SPACING, _PORT_SPACING = (
    16,
    46,
    44,
    22,
    24,
    9,
    15,
)
_NAME_CHAR_WIDTH, _LABEL_CHAR_WIDTH = 8.4, 6.2
"""Character width in pixels for names and for labels, with a margin for wide fonts."""
_MAX_LABEL_LENGTH = 28


def render_diagram(name: str, boxes: Sequence[Box]) -> str:
    return _DiagramRenderer(boxes).render_svg(name)


def _render_element(tag: str, content: str = "", /, **attributes: object) -> str:
    formatted_attributes = (
        f' {key.replace("_", "-")}="{escape(str(x))}"' for key, x in attributes.items()
    )
    return f"<{tag}{''.join(formatted_attributes)}>{content}</{tag}>"


def _render_text(x: int, y: int, text: str, size: int, fill: str, /, **attributes: object) -> str:
    return _render_element("text", escape(text), x=x, y=y, font_size=size, fill=fill, **attributes)


def _truncate_label(text: str) -> str:
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def _get_set_kind(root_set: Node) -> str:
    return "global" if root_set.op == "global" else "edges" if is_edge_set(root_set) else "nodes"


def _get_callee_name(box: Box) -> str:
    return box.site[0].text.partition("(")[0].strip()


def _format_captions(box: Box) -> tuple[str, str]:
    first, last = (format_type(box.nodes[index].type._replace(domain=None)) for index in (0, -1))
    shape = first if first == last else f"{first} … {last}"
    callee_suffix = f" in {_get_callee_name(box)}" if len(box.site) > 1 else ""
    return _truncate_label(box.name), _truncate_label(shape + callee_suffix)


class _DiagramRenderer:
    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._grid = Grid(boxes)
        self._side_sources = {box: self._group_sources_by_side(box) for box in boxes}
        widths = (
            max(_NAME_CHAR_WIDTH * len(a), _LABEL_CHAR_WIDTH * len(b))
            for a, b in map(_format_captions, boxes)
        )
        self._width = max(120, 24 + round(max(widths)))
        self._compute_column_offsets()
        self._compute_row_offsets()
        self._bottom = self._tops[-1] + _MARGIN // 2
        self._right = self._lefts[-1] + self._width + _GAP + _MARGIN

    def _group_sources_by_side(self, box: Box) -> tuple[list[Box], list[Box]]:
        """Return the sources whose arrows enter `box` from the left and right, nearest first."""
        grid, column = self._grid, self._grid.column[box]
        side_sources = [
            source_box
            for source_box in box.sources
            if grid.column[source_box] != column or grid.needs_track(source_box, box)
        ]

        def get_sort_key(source: Box) -> tuple[int, int]:
            return grid.column[source], -grid.track[source] if grid.needs_track(source, box) else 0

        left = [source for source in side_sources if grid.column[source] <= column]
        right = [source for source in side_sources if grid.column[source] > column]
        return sorted(left, key=get_sort_key, reverse=True), sorted(right, key=get_sort_key)

    def _compute_column_offsets(self) -> None:
        """Compute x offsets. A gap contains both columns' labels and the right column's tracks."""
        grid = self._grid
        self._track_counts: Counter[int] = Counter()
        label_widths: Counter[int] = Counter()
        for box, track in grid.track.items():
            self._track_counts[grid.column[box]] = max(self._track_counts[grid.column[box]], track)
        for box, sides in self._side_sources.items():
            for side, sources in enumerate(sides):
                for source in (
                    source_box
                    for source_box in sources
                    if grid.column[source_box] != grid.column[box]
                ):
                    gap, label_length = (
                        grid.column[box] + side,
                        len(_truncate_label(format_transfers(box.sources[source]))),
                    )
                    label_widths[gap] = max(
                        label_widths[gap], round(_LABEL_CHAR_WIDTH * label_length) + 12
                    )
        self._gaps = [
            _GAP * (2 if index else 1)
            + _TRACK_SPACING * self._track_counts[index]
            + max(0, label_widths[index] - _GAP)
            for index in range(len(grid.column_sets))
        ]
        steps = accumulate(gap + self._width for gap in self._gaps)
        self._lefts = [_MARGIN + right - self._width for right in steps]

    def _compute_row_offsets(self) -> None:
        grid = self._grid
        self._heights = [_BOX_HEIGHT] * (max(grid.row.values()) + 1)
        for box, sides in self._side_sources.items():
            min_height = _PORT_SPACING * max(map(len, sides)) + 10
            self._heights[grid.row[box]] = max(self._heights[grid.row[box]], min_height)
        frames_opened = Counter(frame.first_row for frame in grid.frames)
        frames_closed = Counter(frame.last_row + 1 for frame in grid.frames)
        steps = (
            previous_height
            + _GAP * bool(row)
            + _FRAME_PADDING * frames_opened[row]
            + _FRAME_PADDING // 2 * frames_closed[row]
            for row, previous_height in enumerate([_MARGIN + _HEADER_HEIGHT + 8, *self._heights])
        )
        self._tops = list(accumulate(steps))

    def _get_bounds(self, box: Box) -> tuple[int, int, int]:
        """Return the left, top and bottom coordinates of `box`."""
        row = self._grid.row[box]
        left = self._lefts[self._grid.column[box]]
        return left, self._tops[row], self._tops[row] + self._heights[row]

    def render_svg(self, name: str) -> str:
        arrows = [self._render_arrow(source, box) for box in self._boxes for source in box.sources]
        elements = [
            _render_element("title", escape(f"How values flow in {name}")),
            _render_element("rect", width="100%", height="100%", fill="#fff"),
            *(
                element
                for column in range(len(self._lefts))
                for element in self._render_column(column)
            ),
            *(element for frame in self._grid.frames for element in self._render_frame(frame)),
            *(line for line, _ in arrows),
            *(label for _, label in arrows if label),
            *map(self._render_box, self._boxes),
        ]
        width, height = self._right, self._bottom + _MARGIN
        return _render_element(
            "svg",
            "\n".join(["", *elements, ""]),
            xmlns="http://www.w3.org/2000/svg",
            width=width,
            height=height,
            viewBox=f"0 0 {width} {height}",
            role="img",
            font_family="system-ui, sans-serif",
            text_anchor="middle",
        )

    def _render_column(self, column: int) -> Iterator[str]:
        root_set, left = self._grid.column_sets[column], self._lefts[column]
        kind, center_x = _get_set_kind(root_set), left + self._width // 2
        colour, fill_colour = _COLOURS[kind]
        size = {"width": self._width + 20, "height": self._bottom - _MARGIN}
        yield _render_element("rect", x=left - 10, y=_MARGIN, **size, rx=10, fill=fill_colour)
        endpoints = (" — " if is_undirected(root_set) else " → ").join(
            map(format_set, root_set.type.endpoints)
        )
        subtitle = {"nodes": "nodes", "edges": endpoints, "global": "one row a graph"}[kind]
        max_length = int(self._width / _NAME_CHAR_WIDTH)
        title = (
            format_set(root_set)
            if len(format_set(root_set)) <= max_length
            else f"{format_set(root_set)[: max_length - 1]}…"
        )
        yield _render_text(center_x, _MARGIN + 21, title, 14, colour, font_weight=700)
        yield _render_text(
            center_x,
            _MARGIN + 37,
            subtitle if len(subtitle) <= max_length + 4 else kind,
            11,
            _MUTED_COLOUR,
        )

    def _render_frame(self, frame: Frame) -> Iterator[str]:
        top = self._tops[frame.first_row] - _FRAME_PADDING - _GAP // 4
        height = (
            self._tops[frame.last_row]
            + self._heights[frame.last_row]
            + _FRAME_PADDING // 2
            + 2
            - top
        )
        size = {"width": self._right - _MARGIN, "height": height}
        outline = {"fill": "none", "stroke": _MUTED_COLOUR, "stroke_dasharray": "5 4"}
        yield _render_element("rect", x=_MARGIN // 2, y=top, **size, rx=8, **outline)
        header, iteration_count = frame.loop.header[-1], frame.loop.iteration_count
        label = (
            f"{iteration_count} rounds"
            if header.text.startswith("repeat")
            else _truncate_label(header.excerpt)
        )
        corner = self._right - _MARGIN - 2, top + 16
        yield _render_text(*corner, label, 12, _TEXT_COLOUR, text_anchor="end", font_weight=600)

    def _render_arrow(self, source: Box, box: Box) -> tuple[str, str]:
        grid, colour = self._grid, _COLOURS[_get_set_kind(source.root_set)][0]
        (source_left, _, start), (left, top, bottom) = (
            self._get_bounds(source),
            self._get_bounds(box),
        )
        x = source_left + self._width // 2
        path = f"M{x} {start}"
        if grid.needs_track(source, box):
            x = source_left - 10 - _TRACK_SPACING * grid.track[source]
            path = f"M{source_left + 14} {start}v8H{x}"
        side = next((index for index in (0, 1) if source in self._side_sources[box][index]), None)
        label = _truncate_label(format_transfers(box.sources[source]))
        if side is None:
            path, head = f"{path}V{top - 6}", f"M{x} {top}l-4 -7h8z"
            label_position, anchor = (x + 8, top - 8), "start"
        else:
            ports = self._side_sources[box][side]
            y = (top + bottom + _PORT_SPACING * (2 * ports.index(source) + 1 - len(ports))) // 2
            edge, direction = (left + self._width, 1) if side else (left, -1)
            path += f"V{y}H{edge + 6 * direction}"
            head = f"M{edge} {y}l{7 * direction} -4v8z"
            clearance = 14 + (0 if side else _TRACK_SPACING * self._track_counts[grid.column[box]])
            label_position, anchor = (
                (edge + direction * clearance, y - 3),
                "start" if side else "end",
            )
        stroke_style = {
            "fill": "none",
            "stroke": colour,
            "stroke_width": 1.4,
            "stroke_linejoin": "round",
        }
        dashes = "4 3" if grid.row[box] <= grid.row[source] else "none"
        line = _render_element("path", d=path, **stroke_style, stroke_dasharray=dashes)
        line += _render_element("path", d=head, fill=colour)
        halo = {"stroke": "#fff", "stroke_width": 2, "paint_order": "stroke"}
        return line, label and _render_text(
            *label_position, label, 11, colour, text_anchor=anchor, **halo
        )

    def _render_box(self, box: Box) -> str:
        (left, top, bottom), colour = (
            self._get_bounds(box),
            _COLOURS[_get_set_kind(box.root_set)][0],
        )
        x, y, is_output = left + self._width // 2, (top + bottom) // 2, box.kind == "output"
        name, shape = _format_captions(box)
        location = f", line {get_user_span(box.site).line}" if box.site else ""
        role = f"{box.kind} " if box.kind in ("input", "output") else ""
        size = {"width": self._width, "height": bottom - top}
        style = {
            "rx": (bottom - top) // 2 if box.kind == "input" else 6,
            "fill": colour if is_output else "#fff",
            "stroke": colour,
            "stroke_width": 1 if box.kind == "inner" else 1.5,
            "stroke_dasharray": "3 3" if box.kind == "inner" else "none",
        }
        elements = [
            _render_element(
                "title", escape(f"{role}{box.name}: {format_type(box.nodes[0].type)}{location}")
            ),
            _render_element("rect", x=left, y=top, **size, **style),
            _render_text(
                x, y - 2, name, 13, "#fff" if is_output else _TEXT_COLOUR, font_weight=600
            ),
            _render_text(x, y + 13, shape, 11, "#fff" if is_output else _MUTED_COLOUR),
        ]
        return _render_element("g", "".join(elements))
