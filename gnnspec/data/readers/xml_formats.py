"""Reads GraphML and GEXF.

NetworkX and igraph lose nested nodes, some defaults, and the direction of edges in mixed graphs,
so the elements are converted to rows here.
"""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import pyarrow as pa

from gnnspec.data.dataset import DataError
from gnnspec.data.readers.objects import MixedEdge, build_mixed_graph_source
from gnnspec.data.readers.source import Source, wrap_read_errors

_Values = dict[str, Any]
_Keys = dict[str | None, tuple[str, str, str | None]]
"""Maps the id of each declared attribute to its name, type and default."""

_IS_DIRECTED = dict.fromkeys(("directed", "true", "1"), True) | dict.fromkeys(
    ("undirected", "mutual", "false", "0"), False
)
_UNSUPPORTED_ELEMENTS = ("hyperedge", "locator", "spell")
_GEXF_TIMES = {"start": "time", "timestamp": "time", "end": "end time"}


def open_xml_graph(path: Path) -> Source:
    with wrap_read_errors(path, ElementTree.ParseError), pa.input_stream(str(path)) as file:
        root = ElementTree.parse(file).getroot()
    for tag in _UNSUPPORTED_ELEMENTS:
        if root.find(f".//{{*}}{tag}") is not None:
            raise DataError(f"{path}: `<{tag}>` elements are not supported")
    graphs = root.findall("{*}graph")
    if len(graphs) != 1:
        raise DataError(f"{path}: expected one graph, not {len(graphs)}")
    reader = _GexfReader if root.tag.endswith("gexf") else _GraphmlReader
    return reader(path, root).read_source(graphs[0])


class _GraphmlReader:
    default_direction, direction = "edgedefault", "directed"

    def __init__(self, path: Path, root: Element) -> None:
        self.path = path
        self.keys = {kind: self._read_keys(root, kind) for kind in ("node", "edge", "graph")}

    def read_source(self, graph: Element) -> Source:
        nodes: dict[str | None, _Values] = {}
        for number, node in enumerate(graph.iterfind(".//{*}node"), 1):
            if (key := node.get("id")) is None or key in nodes:
                problem = "there is no `id`" if key is None else f"the id `{key}` is repeated"
                raise DataError(f"{self.path}, node {number}: {problem}")
            nodes[key] = self._read_values(node, "node")
        defaults = {
            edge: subgraph.get(self.default_direction)
            for subgraph in graph.iterfind(".//{*}graph")
            for edge in subgraph.iterfind("{*}edge")
        }
        graph_default = graph.get(self.default_direction, "undirected")
        edges: list[MixedEdge] = []
        for number, edge in enumerate(graph.iterfind(".//{*}edge"), 1):
            location = f"{self.path}, edge {number}"
            for endpoint in ("source", "target"):
                if (key := edge.get(endpoint)) not in nodes:
                    raise DataError(f"{location}, `{endpoint}`: there is no node `{key}`")
            direction = edge.get(self.direction) or defaults.get(edge) or graph_default
            if (is_directed := _IS_DIRECTED.get(direction.strip().lower())) is None:
                raise DataError(f"{location}: `{direction}` is not an edge direction")
            values = self._read_values(edge, "edge")
            edges.append((edge.get("source"), edge.get("target"), values, is_directed))
        self._fill_edge_defaults(edges)
        return build_mixed_graph_source(
            str(self.path), nodes, edges, self._read_values(graph, "graph")
        )

    def _read_keys(self, root: Element, element_type: str) -> _Keys:
        return {
            key.get("id"): (
                key.get("attr.name") or key.get("id", ""),
                key.get("attr.type", "string"),
                key.findtext("{*}default"),
            )
            for key in root.iterfind("{*}key")
            if key.get("for", "all") in (element_type, "all")
        }

    def _read_values(self, element: Element, element_type: str) -> _Values:
        texts, values = [], {}
        for data in element.iterfind("{*}data"):
            if not len(data):
                texts.append((data.get("key"), data.text))
            # yEd stores the label among the drawing elements.
            elif label := data.findtext(f".//{{*}}{element_type.title()}Label"):
                values["label"] = label
        return values | self._resolve_values(element, element_type, texts)

    def _fill_edge_defaults(self, edges: list[MixedEdge]) -> None:
        pass

    def _resolve_values(
        self, element: Element, element_type: str, texts: list[tuple[str | None, str | None]]
    ) -> _Values:
        """Name the values of `element`, and add the declared defaults."""
        keys = self.keys[element_type]
        location = f"{self.path}, {element_type} `{element.get('id', element.get('source'))}`"
        by_key = {key: default for key, (_, _, default) in keys.items() if default is not None}
        seen = set()
        for key, _ in texts:
            if key not in keys:
                raise DataError(
                    f"{location}: the attribute `{key}` is not declared for {element_type}s"
                )
            if key in seen:
                raise DataError(
                    f"{location}: `{keys[key][0]}` has several values; "
                    "dynamic attributes are not supported"
                )
            seen.add(key)
        values = by_key | dict(texts)
        try:
            return {keys[key][0]: _parse_value(text, keys[key][1]) for key, text in values.items()}
        except ValueError as error:
            raise DataError(f"{location}: {error}") from None


class _GexfReader(_GraphmlReader):
    default_direction, direction = "defaultedgetype", "type"

    def _read_keys(self, root: Element, element_type: str) -> _Keys:
        return {
            key.get("id"): (
                key.get("title") or key.get("id", ""),
                key.get("type", "string"),
                key.findtext("{*}default"),
            )
            for key in root.iterfind(f".//{{*}}attributes[@class='{element_type}']/{{*}}attribute")
        }

    def _read_values(self, element: Element, element_type: str) -> _Values:
        if element_type == "graph":
            return {}
        names = {"label": "label", "weight": "weight", "kind": "kind", "pid": "pid", **_GEXF_TIMES}
        values = {names[name]: text for name, text in element.attrib.items() if name in names}
        texts = [
            (value.get("for", value.get("id")), value.get("value"))
            for value in element.iterfind("{*}attvalues/{*}attvalue")
        ]
        return values | self._resolve_values(element, element_type, texts)

    def _fill_edge_defaults(self, edges: list[MixedEdge]) -> None:
        for _, _, values, _ in edges:
            values.setdefault("weight", "1")


def _parse_value(text: str | None, declared_type: str) -> Any:
    if text is None or not text.strip():
        return None
    if declared_type.startswith("list") and declared_type != "liststring":
        items = re.findall(r"[^\s,;|\[\]()]+", text)
        return [_parse_value(item, declared_type.removeprefix("list")) for item in items]
    if declared_type == "boolean" and text.strip().lower() in ("true", "false", "1", "0"):
        return text.strip().lower() in ("true", "1")
    parse = {"int": int, "integer": int, "long": int, "float": float, "double": float}
    try:
        return parse.get(declared_type, str)(text)
    except ValueError:
        raise ValueError(f"`{text}` is not of the declared type `{declared_type}`") from None
