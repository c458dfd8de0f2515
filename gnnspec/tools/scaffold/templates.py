"""Spec source templates shared by the generated models."""

from dataclasses import dataclass
from itertools import pairwise

from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSchema, InferredSet

LAYERS = {
    "Profile": """\
# A node's degree, and statistics of its neighbours' degrees (Cai and Wang, 2018).
layer Profile(links) {
  theirs = log(1 + degree(reverse(links)))
  around = pass links {
    message theirs[src]
    aggregate [mean, min, max, std]
  }
  return concat(log(1 + degree(links)), around)
}""",
    "LongTailed": """\
# Standardised `x` and its logarithm. `x == x` is false only for missing values (NaN).
layer LongTailed(x) {
  return concat(standardize(x), log(1 + relu(where(x == x, x, 0))) / 4)
}""",
    "Neighbors": """\
layer Neighbors(x, links, reducer) {
  return pool(x[links.src], reducer, to = dst)
}""",
    "Messages": """\
# Aggregates neighbour states, each combined with a projection of its edge's features.
layer Messages(x, links, features, reducer) {
  return pass links {
    message relu(x[src] + linear(features, width(x)))
    aggregate reducer
  }
}""",
}


@dataclass(frozen=True)
class MessageDirection:
    """An edge set in one direction."""

    edges: InferredEdgeSet
    expression: str
    sender: InferredSet


def list_incoming_directions(schema: InferredSchema, nodes: InferredSet) -> list[MessageDirection]:
    """Return the message directions into `nodes`, including each directed edge set's reverse."""
    directions = []
    for edges in schema.edges:
        if edges.target is nodes:
            directions.append(MessageDirection(edges, edges.name, edges.source))
        if edges.source is nodes and not edges.undirected:
            directions.append(MessageDirection(edges, f"reverse({edges.name})", edges.target))
    return directions


def emit_normalized_input(inferred_set: InferredSet, attribute: InferredAttribute) -> str:
    """The expression that encodes and scales `attribute` as a numeric input."""
    tensor = f"{inferred_set.name}.{attribute.name}"
    if attribute.feature_kind == "words":
        return f"dropout(normalize({_emit_included_components(tensor, attribute)}), drop)"
    if attribute.excluded_components:
        return _emit_included_components(f"standardize({tensor})", attribute)
    return {
        "category": f"one_hot({tensor})",
        "flags": tensor,
        "counts": f"LongTailed({tensor})",
    }.get(attribute.feature_kind, f"standardize({tensor})")


def _emit_included_components(vector: str, attribute: InferredAttribute) -> str:
    """Slice the excluded components out of the expression `vector`."""
    if not (excluded := attribute.excluded_components):
        return vector
    ranges = pairwise((-1, *excluded, attribute.width + len(excluded)))
    return emit_concat(
        [f"{vector}[{start + 1}:{stop}]" for start, stop in ranges if start + 1 < stop]
    )


def emit_input_encoders(inferred_set: InferredSet, init: str = "") -> list[str]:
    return [
        f"embed({inferred_set.name}.{attribute.name}, size{init or ', init = glorot'})"
        if attribute.feature_kind == "category"
        else f"linear({emit_normalized_input(inferred_set, attribute)}, size{init})"
        for attribute in inferred_set.inputs
    ]


def emit_concat(terms: list[str]) -> str:
    return terms[0] if len(terms) == 1 else f"concat({', '.join(terms)})"


def emit_sum(name: str, terms: list[str]) -> list[str]:
    """Statements that assign the sum of `terms` to `name`, one term per line."""
    first, *others = terms or ["zeros([size])"]
    return [f"{name} = {first}", *(f"{name} += {term}" for term in others)]


def emit_degree_profiles(schema: InferredSchema, nodes: InferredSet) -> list[str]:
    return [
        f"Profile({direction.expression})" for direction in list_incoming_directions(schema, nodes)
    ]


def emit_update_loop(updates: dict[str, list[str]]) -> list[str]:
    """All node sets are updated synchronously from the previous round's state."""
    order_lines = [f"order [[{', '.join(updates)}]]"] if len(updates) > 1 else []
    lines = [*order_lines, *(line for update in updates.values() for line in update)]
    return ["repeat rounds {", *(f"  {line}" for line in lines), "}"] if updates else []


def emit_aggregations(schema: InferredSchema, nodes: InferredSet, reducer: str) -> list[str]:
    """One message aggregation expression per incoming direction of `nodes`."""
    terms = []
    for direction in list_incoming_directions(schema, nodes):
        arguments = f"{direction.sender.name}.h, {direction.expression}"
        if features := [
            emit_normalized_input(direction.edges, attribute)
            for attribute in direction.edges.inputs
        ]:
            terms.append(f"Messages({arguments}, {emit_concat(features)}, {reducer})")
        else:
            terms.append(f"Neighbors({arguments}, {reducer})")
    return terms


def emit_neighbor_mean(schema: InferredSchema, nodes: InferredSet) -> list[str]:
    """Statements that set `near` to the neighbour mean, weighting directions equally."""
    terms = []
    for direction in list_incoming_directions(schema, nodes):
        arguments = f"{direction.sender.name}.h, {direction.expression}"
        weights = [
            f", {direction.edges.name}.{e.name}"
            for e in direction.edges.inputs
            if e.feature_kind == "weight"
        ]
        if direction.edges.undirected:
            terms.append(f"Propagate({arguments}{''.join(weights)})")
        else:
            terms.append(f"Neighbors({arguments}, mean)")
    divisor = f" / {len(terms)}" * (len(terms) > 1)
    return emit_sum(f"{nodes.name}.near", [term + divisor for term in terms]) if terms else []
