"""Derives a model's input and output tensors. Inputs that no output depends on are omitted."""

from collections.abc import Collection, Mapping
from typing import Literal

from gnnspec.compiler.ir.node import Node, collect_users, sort_topologically
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.schema import Attribute
from gnnspec.runtime.interface import Input, Interface, Output

_DTYPES: dict[str, Literal["float32", "int64", "bool"]] = {
    "float": "float32",
    "int": "int64",
    "class": "int64",
    "bool": "bool",
}


def build_interface(
    roots: list[Node],
    outputs: Mapping[str, Node],
    attributes: Mapping[str, Attribute],
    standardized_nodes: Collection[Node],
) -> Interface:
    nodes = sort_topologically(roots)
    users = collect_users(nodes)
    input_nodes = {node.attrs.name: node for node in nodes if node.op == "input"}
    inputs = []
    for name, attribute in attributes.items():
        if node := input_nodes.get(name):
            # Missing values are allowed only if `standardize` is the sole user of the input.
            allows_missing = node in standardized_nodes and _is_only_imputed(node, users)
            inputs.append(
                Input(
                    name,
                    "state" if attribute.kind == "state" else "attribute",
                    attribute.set,
                    _DTYPES[node.type.dtype],
                    attribute.shape,
                    attribute.timed,
                    node.type.class_count or None,
                    gaps=allows_missing,
                    columns=() if attribute.columns == (attribute.name,) else attribute.columns,
                )
            )
    sized_sets = {input_spec.set for input_spec in inputs if input_spec.role == "attribute"}

    degree_indices = [node.args[-1] for node in nodes if _is_degree(node, users)]
    degree_sets = set(sort_topologically(degree_indices))
    for node in nodes:
        uses_only_row_count = all(user.op in ("input", "broadcast") for user in users[node])
        if node.op == "edges" and not (uses_only_row_count and format_set(node) in sized_sets):
            name, undirected = node.attrs
            endpoints = tuple(map(format_set, node.args))
            inputs.append(
                Input(
                    f"{name}.index",
                    "index",
                    name,
                    "int64",
                    ends=endpoints,
                    undirected=undirected,
                    reads_degree=node in degree_sets,
                )
            )
    batched_sets = [format_set(node.args[0]) for node in nodes if node.op == "batch"]
    inputs += (Input(f"{name}.batch", "batch", name, "int64") for name in batched_sets)

    endpoint_sets = {endpoint for input_spec in inputs for endpoint in input_spec.ends}
    for node in nodes:
        name = format_set(node) if node.op in ("nodes", "global") else ""
        if name == "global":
            needs_count = bool(batched_sets) or name not in sized_sets
        else:
            has_rows = name in endpoint_sets or any(user.op != "edges" for user in users[node])
            needs_count = has_rows and name not in (*sized_sets, *batched_sets)
        if name and needs_count:
            inputs.append(Input(f"{name}.count", "count", name, "int64"))

    results = [
        Output(name, format_set(x.domain), _DTYPES[x.type.dtype], x.type.features, x.type.timed)
        for name, x in outputs.items()
        if x.domain
    ]
    return Interface(tuple(inputs), tuple(results))


def _is_degree(node: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether `node` is a degree, weighted or not, that a sample of the edges would change."""
    if node.op not in ("degree", "segment_reduce") or node.args[-1].op not in ("src", "dst"):
        return False
    if node.op == "degree":
        return not _is_only_mean_divisor(node, users)
    weight = node.args[0]
    while weight.op in ("pad_loops", "relabel", "broadcast", "cast"):
        weight = weight.args[0]
    is_weight_sum = node.attrs.reducer == "sum" and weight.op in ("input", "constant")
    # A mean multiplies the sum by the reciprocal of the count.
    return is_weight_sum and node.shape == (1,) and any(user.op != "mul" for user in users[node])


def _is_only_mean_divisor(count: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether `count` is read only as `1 / maximum(count, 1)` or `count > 0`, as reducers do."""

    def is_reducer_use(user: Node) -> bool:
        if user.op == "add":
            return _is_only_mean_divisor(user, users)
        if user.op == "maximum":
            return bool(users[user]) and all(
                other.op == "div" and other.args[1] is user for other in users[user]
            )
        return user.op == "gt" and user.args[1].op == "constant" and user.args[1].attrs.value == 0

    return bool(users[count]) and all(map(is_reducer_use, users[count]))


def _is_only_imputed(x: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Whether `x` is read only as `where(x == x, x, fill)`."""
    return x.type.dtype == "float" and all(
        _is_only_imputed(user, users)
        if user.op == "step"
        else (user.args[0] if user.op == "where" else user).args == (x, x)
        and user.op in ("where", "eq")
        for user in users[x]
    )
