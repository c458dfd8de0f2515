"""IR as text that round-trips: one node per line, as `%3 = op(%1, %2) [attributes as JSON]`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import make_node

_LINE = re.compile(r"%\d+ = (\w+)\((.*?)\)(?: (.*))?")


def serialize_nodes(roots: Sequence[Node]) -> str:
    names: dict[Node, str] = {}
    lines = []
    for node in sort_topologically(roots):
        names[node] = f"%{len(names)}"
        operands = ", ".join(names[arg] for arg in node.args)
        attributes = f" {json.dumps(node.attrs)}" if node.attrs else ""
        lines.append(f"{names[node]} = {node.op}({operands}){attributes}")
    return "\n".join([*lines, f"return {', '.join(names[root] for root in roots)}"])


def deserialize_nodes(text: str) -> list[Node]:
    """Rebuilds the roots in the active arena."""
    nodes: list[Node] = []

    def resolve_names(names: str) -> list[Node]:
        return [nodes[int(number)] for number in re.findall(r"%(\d+)", names)]

    *lines, result_line = text.strip().splitlines()
    for line in lines:
        if (match := _LINE.fullmatch(line.strip())) is None:
            raise ValueError(f"malformed IR line: {line!r}")
        attributes = _convert_lists_to_tuples(json.loads(match[3] or "[]"))
        nodes.append(make_node(match[1], *resolve_names(match[2]), attrs=attributes))
    return resolve_names(result_line)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
