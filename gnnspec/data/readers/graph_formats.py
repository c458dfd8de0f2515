"""Reads GML and Matrix Market files, and dispatches other graph formats to their readers."""

import re
from collections.abc import Callable
from pathlib import Path

import pyarrow.compute as pc

from gnnspec.data.cells import find_first_true, is_all_true
from gnnspec.data.dataset import DataError
from gnnspec.data.readers.json_formats import open_node_link
from gnnspec.data.readers.lines import read_lines
from gnnspec.data.readers.objects import build_mixed_graph_source, open_matrix, relabel_nodes
from gnnspec.data.readers.pajek import open_pajek
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import Source, import_optional, wrap_read_errors
from gnnspec.data.readers.xml_formats import open_xml_graph

_GML_TOKEN = re.compile(
    r'"[^"]*"|#.*|(?P<graph>\bgraph\s*\[)|\b(?P<flag>directed|multigraph)\s+(?P<value>\d)'
    r"|(?<![\w.])(?P<mantissa>\d+)(?=[eE][-+]?\d)|[\[\]]"
)


def _open_matrix_market(path: Path) -> Source:
    with wrap_read_errors(path, ValueError):
        _check_entries(path)
        matrix = import_optional("scipy.io", "graphs").mmread(path, spmatrix=False)
    return open_matrix(matrix, str(path), first_id=1)


def _check_entries(path: Path) -> None:
    """Reject malformed numbers. SciPy parses the longest valid prefix, so `0,5` would be 0."""
    with open_text(path) as file:
        is_integer = "integer" in file.readline().lower()
    number = r"[-+]?\d+" if is_integer else r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    lines = read_lines(path)
    matches = pc.match_substring_regex(lines["line"], rf"^{number}(\s+{number})*$")
    if not is_all_true(matches):
        row, expected = (
            find_first_true(pc.invert(matches)),
            "integers" if is_integer else "numbers such as 1.5e2",
        )
        raise DataError(f"{path}, {lines.locate(row)}: `{lines['line'][row]}` is not {expected}")


def _open_gml(path: Path) -> Source:
    networkx = import_optional("networkx", "graphs")
    flags, depth = {}, 0

    def rewrite_token(match: re.Match[str]) -> str:
        nonlocal depth
        depth += bool(match["graph"]) + (match[0] == "[") - (match[0] == "]")
        if match["flag"] and depth == 1:
            flags[match["flag"]] = match["value"] != "0"
            return ""
        # NetworkX discards the orientation of undirected edges, so it could not distinguish a
        # reverse edge from a duplicate. It would also read `1e-3` as 1, followed by a key `e`.
        suffix = " directed 1 multigraph 1 " if match["graph"] else ".0" * bool(match["mantissa"])
        return match[0] + suffix

    errors = (networkx.NetworkXException, ValueError, LookupError, TypeError, AttributeError)
    with wrap_read_errors(path, *errors, RecursionError), open_text(path) as file:
        text = _GML_TOKEN.sub(rewrite_token, file.read())
        graph = networkx.parse_gml(text.encode("ascii", "xmlcharrefreplace").decode(), label=None)
    duplicates = [
        (source, target, key)
        for source, target, key, values in graph.edges(keys=True, data=True)
        if not flags.get("multigraph")
        and any(k < key and other == values for k, other in graph[source][target].items())
    ]
    graph.remove_edges_from(duplicates)
    edges = [
        (a, b, data, bool(data.pop("directed", flags.get("directed"))))
        for a, b, data in graph.edges(data=True)
    ]
    source = build_mixed_graph_source(
        str(path), *relabel_nodes(dict(graph.nodes(data=True)), edges), graph.graph
    )
    if duplicates:
        source["edges"].notes.append(
            f"{path}: {len(duplicates)} duplicate edges are merged, as the file does not set "
            f"`multigraph 1`; the first connects {duplicates[0][0]} and {duplicates[0][1]}"
        )
    return source


GRAPH_READERS: dict[str, Callable[[Path], Source]] = {
    ".graphml": open_xml_graph,
    ".gexf": open_xml_graph,
    ".gml": _open_gml,
    ".json": open_node_link,
    ".mtx": _open_matrix_market,
    **dict.fromkeys((".net", ".paj", ".pajek"), open_pajek),
}
