"""Marks the ranges that `gnnspec tune` searches in a generated model. No default changes."""

import re

from gnnspec.tools.scaffold.inferred_schema import make_identifier
from gnnspec.tools.scaffold.models import ModelTemplate
from gnnspec.tools.scaffold.plan import ScaffoldPlan
from gnnspec.tools.scaffold.templates import (
    emit_concat,
    emit_degree_profiles,
    emit_input_encoders,
    emit_sum,
)
from gnnspec.training.default_ranges import format_default_range

_DEEP_GCN_PARAMETERS = {
    "deep_gcn": "tune(false, [false, true])",
    "residual": "tune(true, [true, false])",
    "normalization": "tune(batch_norm, [batch_norm, layer_norm, identity])",
}


def mark_search_ranges(plan: ScaffoldPlan, model: ModelTemplate) -> None:
    if not plan.has_targets:
        return
    # A sampler has one fanout per round, and each round enlarges a timed label's receptive field.
    has_fixed_depth = plan.has_timed_labels or "sampler" in model.settings
    for name, value in model.parameters.items():
        if isinstance(value, int | float) and not (name == "rounds" and has_fixed_depth):
            model.parameters[name] = format_default_range(name, value) or value
    if optimizer := model.settings.get("optimizer"):
        model.settings["optimizer"] = re.sub(
            r"\b(lr|weight_decay) = ([\d.e-]+)",
            lambda match: f"{match[1]} = {format_default_range(match[1], float(match[2]))}",
            str(optimizer),
        )
    if not has_fixed_depth:
        _add_deep_gcn_branch(plan, model)


def _add_deep_gcn_branch(plan: ScaffoldPlan, model: ModelTemplate) -> None:
    """Add a deep GCN as an alternative encoder for node labels on one homogeneous graph."""
    schema = plan.schema
    if len(schema.nodes) != 1 or len(schema.edges) != 1 or schema.graph_count > 1:
        return
    [nodes], [edges] = schema.nodes, schema.edges
    has_only_node_labels = not plan.links and all(x is nodes for x in plan.labelled_sets)
    has_name_collision = not _DEEP_GCN_PARAMETERS.keys().isdisjoint((nodes.name, edges.name))
    if plan.forecast or not has_only_node_labels or not nodes.inputs or has_name_collision:
        return
    state, update = f"{nodes.name}.h", f"{nodes.name}.near"
    links = edges.name if edges.undirected else f"undirected({edges.name})"
    profiles = emit_concat(emit_degree_profiles(schema, nodes))
    # Propagation smooths out a node's degree features, so every round reads the degrees again.
    attribute_names = [attribute.name for attribute in (*nodes.inputs, *nodes.targets)]
    structure = f"{nodes.name}.{make_identifier('degrees', attribute_names)}"
    structure_term = f"linear({structure}, size, init = zeros)"
    alternative = [
        f"{structure} = {profiles}",
        *emit_sum(state, [*emit_input_encoders(nodes), structure_term]),
        "repeat rounds {",
        f"{update} = linear(Propagate({state}, {links}), size) + {structure_term}",
        "if residual {",
        f"{update} += linear({state}, size)",
        "}",
        f"{state} = dropout(relu(normalization({update})), drop)",
        "}",
    ]
    encoder = [line for line in model.body if not line.startswith("output ")]
    outputs = [line for line in model.body if line.startswith("output ")]
    model.body = ["if deep_gcn {", *alternative, "} else {", *encoder, "}", *outputs]
    model.parameters |= _DEEP_GCN_PARAMETERS
    model.summary += " `gnnspec tune` also tries a deep GCN (Luo et al., 2024)."
