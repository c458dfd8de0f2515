"""Reads Pajek networks and projects.

NetworkX merges nodes by label and reads one edge section. igraph drops the direction of arcs in a
mixed network, and ignores partitions and everything after a blank line.
"""

import html
import shlex
from pathlib import Path
from typing import Any

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.objects import MixedEdge, build_mixed_graph_source, relabel_nodes
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import Source, wrap_read_errors
from gnnspec.data.table import format_list

_EDGE_SECTIONS = ("*arcs", "*edges", "*arcslist", "*edgeslist", "*matrix")
_COLUMN_SECTIONS = ("*partition", "*vector", "*permutation")
_SHAPES = ("ellipse", "box", "diamond", "triangle", "cross", "empty", "house", "man", "woman")
_MAX_VERTICES = 50_000_000


def open_pajek(path: Path) -> Source:
    with wrap_read_errors(path), open_text(path) as file:
        lines = [(n, line) for n, line in enumerate(map(str.strip, file), 1) if line[:1] not in "%"]
    networks = [line[8:].strip() for _, line in lines if line.lower().startswith("*network")]
    if len(networks) > 1:
        raise DataError(
            f"{path}: the project has {len(networks)} networks: {format_list(networks)}\n"
            "help: save one of them as a .net file"
        )
    parser = _PajekParser()
    for number, line in lines:
        try:
            parser.parse_line(line)
        except DataError as error:
            raise DataError(f"{path}, line {number}: `{line}` {error}") from None
        except (ValueError, LookupError):
            raise DataError(f"{path}, line {number}: `{line}` is not valid Pajek") from None
    for name, values in parser.columns.items():
        if len(values) != len(parser.nodes):
            raise DataError(
                f"{path}: `{name}` has {len(values)} values for {len(parser.nodes)} vertices"
            )
        for node, value in zip(parser.nodes.values(), values, strict=True):
            node[name] = value
    return build_mixed_graph_source(str(path), *relabel_nodes(parser.nodes, parser.edges), {})


class _PajekParser:
    def __init__(self) -> None:
        self.nodes: dict[int, dict[str, Any]] = {}
        self.edges: list[MixedEdge] = []
        self.columns: dict[str, list[str]] = {}
        self._section = ""
        self._column: list[str] = []
        self._relation: dict[str, str] = {}
        self._first_mode_count = 0
        self._matrix_entry_count = 0

    def parse_line(self, line: str) -> None:
        cells = _split_line(line)
        if line[0] == "*":
            self._start_section(cells[0].lower(), cells[1:])
        elif self._section == "*vertices":
            # Up to three coordinates and a shape precede the key-value pairs.
            extra = cells[2:]
            while extra and (extra[0] in _SHAPES or extra[0].lstrip("-.")[:1].isdigit()):
                del extra[0]
            self.nodes[int(cells[0])].update(zip(["label"], cells[1:], strict=False))
            self.nodes[int(cells[0])].update(zip(extra[::2], extra[1::2], strict=False))
        elif self._section in _COLUMN_SECTIONS:
            self._column += cells
        else:
            for source, target, values in self._parse_edges(cells):
                if source not in self.nodes or target not in self.nodes:
                    unknown_node = target if source in self.nodes else source
                    raise DataError(f"has an unknown node, {unknown_node}")
                is_two_mode_matrix = self._section == "*matrix" and self._first_mode_count
                is_directed = not (self._section.startswith("*edges") or is_two_mode_matrix)
                self.edges.append((source, target, values | self._relation, is_directed))

    def _start_section(self, section: str, arguments: list[str]) -> None:
        if section == "*vertices":
            if self._section in _COLUMN_SECTIONS:
                return
            if self.nodes:
                raise DataError("starts a second network; save each as its own file")
            if int(arguments[0]) > _MAX_VERTICES:
                raise DataError(f"exceeds the limit of {_MAX_VERTICES:,} vertices")
            self._first_mode_count = count = int(arguments[1]) if arguments[1:] else 0
            self.nodes = {
                key: {"mode": 1 + (key > count)} if count else {}
                for key in range(1, int(arguments[0]) + 1)
            }
        elif section in _COLUMN_SECTIONS:
            name = " ".join(arguments).removesuffix(".clu").removesuffix(".vec") or section[1:]
            self._column = self.columns.setdefault(name, [])
        elif section in _EDGE_SECTIONS:
            self._matrix_entry_count = 0
            has_relation = arguments and arguments[0].startswith(":")
            self._relation = {"relation": arguments[-1].lstrip(":")} if has_relation else {}
        elif section != "*network":
            raise DataError("is a section that is not supported")
        self._section = section

    def _parse_edges(self, cells: list[str]) -> list[tuple[int, int, dict[str, Any]]]:
        match self._section:
            case "*arcs" | "*edges":
                values: dict[str, Any] = {}
                if cells[0].endswith(":"):
                    values["relation"] = cells.pop(0)[:-1]
                has_weight = len(cells) > 2 and not cells[2][0].isalpha()
                extra = cells[2 + has_weight :]
                values.update(zip(extra[::2], extra[1::2], strict=False))
                values["weight"] = float(cells[2]) if has_weight else 1.0
                return [(int(cells[0]), int(cells[1]), values)]
            case "*arcslist" | "*edgeslist":
                return [(int(cells[0]), int(cell), {"weight": 1.0}) for cell in cells[1:]]
            case "*matrix":
                # Rows may wrap. In a two-mode network, the columns are the second mode.
                offset, start = self._first_mode_count, self._matrix_entry_count
                width = len(self.nodes) - offset
                self._matrix_entry_count += len(cells)
                if not width or start % width + len(cells) > width:
                    raise DataError(f"does not fit a matrix with {width} columns")
                return [
                    (entry // width + 1, entry % width + offset + 1, {"weight": weight})
                    for entry, weight in enumerate(map(float, cells), start)
                    if weight
                ]
        raise ValueError(self._section)


def _split_line(line: str) -> list[str]:
    if '"' not in line:
        return line.split()
    lexer = shlex.shlex(line, posix=True)
    lexer.quotes, lexer.commenters, lexer.whitespace_split = '"', "", True
    return [html.unescape(cell) for cell in lexer]
