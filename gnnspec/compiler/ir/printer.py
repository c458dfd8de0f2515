"""Pretty-prints IR, with one node and its type per line."""

from collections.abc import Iterable

from gnnspec.compiler.ir.node import TIME, Node, Shape, Type, sort_topologically
from gnnspec.compiler.ir.sets import format_set


def format_shape(shape: Shape) -> str:
    return f"[{', '.join('time' if size == TIME else str(size) for size in shape)}]"


def format_type(node_type: Type) -> str:
    element = node_type.dtype + format_shape(
        (node_type.class_count,) if node_type.dtype == "class" else node_type.shape
    )
    return element if node_type.domain is None else f"{element} on {format_set(node_type.domain)}"


def format_nodes(roots: Iterable[Node]) -> str:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in sort_topologically(roots):
        if node.type.dtype == "set":
            names[node] = format_set(node)
            continue
        call = f"{node.op}({', '.join([*(names[a] for a in node.args), *map(repr, node.attrs)])})"
        if node.type.dtype == "index":
            names[node] = call
        else:
            names[node] = f"%{len(lines)}"
            lines.append(f"{names[node]}: {format_type(node.type)} = {call}")
    return "\n".join(lines)
