"""The model and the training settings for each kind of dataset, as spec source lines."""

from dataclasses import dataclass, field

from gnnspec.data.ages import infer_day_length
from gnnspec.data.dataset import DataError
from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.feature_probe import needs_id_embeddings
from gnnspec.tools.scaffold.inferred_schema import (
    InferredEdgeSet,
    InferredSchema,
    InferredSet,
    make_identifier,
)
from gnnspec.tools.scaffold.plan import ScaffoldPlan
from gnnspec.tools.scaffold.templates import (
    emit_aggregations,
    emit_concat,
    emit_degree_profiles,
    emit_input_encoders,
    emit_neighbor_mean,
    emit_normalized_input,
    emit_sum,
    emit_update_loop,
    list_incoming_directions,
)

# Below both thresholds, there are too few labels to learn neighbour aggregation weights.
_LOW_LABEL_COUNT = 2000
_LOW_LABEL_RATE = 0.15
# Below these training label counts, the validation split is too small for epoch selection by any
# metric, or by a count-based metric such as accuracy.
_MIN_LABELS_FOR_SELECTION = 200
_MIN_LABELS_FOR_METRIC_SELECTION = 600
_LARGE_GRAPH_COUNT = 5000
_FORECAST_VALUE_BUDGET = 2_500_000


@dataclass
class ModelTemplate:
    summary: str
    parameters: dict[str, object]
    body: list[str]
    settings: dict[str, object] = field(default_factory=dict)
    predictions: list[str] = field(default_factory=list)


def select_model(plan: ScaffoldPlan) -> ModelTemplate:
    schema = plan.schema
    if not plan.has_targets:
        return _build_structural_model(schema)
    if plan.forecast:
        return _build_forecast_model(schema, plan.forecast)
    if recommender := _build_recommender_model(plan):
        return recommender
    if plan.links:
        model = _build_link_model(plan)
    elif schema.graph_count > 1:
        model = _build_gin_model(schema)
    else:
        use_id_embeddings = needs_id_embeddings(plan)
        model = (
            _build_appnp_model(plan, use_id_embeddings)
            if _should_use_appnp(plan, use_id_embeddings)
            else _build_residual_model(schema, use_id_embeddings)
        )
        if plan.has_timed_labels:
            # Each label has its own time-filtered receptive field, which grows with every round.
            model.parameters["rounds"] = 2
    _add_outputs(plan, model)
    if not plan.links and not plan.has_split:
        if plan.training_label_count < _MIN_LABELS_FOR_SELECTION:
            model.settings.pop("patience", None)
            model.settings["select"] = "last"
        elif plan.training_label_count < _MIN_LABELS_FOR_METRIC_SELECTION:
            model.settings["select"] = "loss"
    return model


def build_draft_model(plan: ScaffoldPlan) -> ModelTemplate:
    """Build a model that reads no more data than the split of the labelled sets depends on."""
    if plan.schema.graph_count > 1 and plan.schema.source.smiles is None:
        # Duplicate graphs, which share a split, are identified by the model's inputs.
        model = _build_gin_model(plan.schema)
        _add_outputs(plan, model)
        return model
    model, used_names = ModelTemplate("", {}, []), {item.name for item in plan.schema.all_sets}
    for inferred_set in plan.labelled_sets:
        state = f"{inferred_set.name}.h"
        model.body.append(f"{state} = zeros([1])")
        for attribute in inferred_set.targets:
            tensor = f"{inferred_set.name}.{attribute.name}"
            head = f"linear({state}, {_emit_output_size(tensor, attribute)})"
            _add_output(model, tensor, attribute.name, head, used_names)
    return model


def _has_few_labels(plan: ScaffoldPlan) -> bool:
    node_count = plan.labelled_sets[0].table.count
    return plan.training_label_count < min(_LOW_LABEL_COUNT, _LOW_LABEL_RATE * node_count)


def _should_use_appnp(plan: ScaffoldPlan, use_id_embeddings: bool) -> bool:
    schema = plan.schema
    if (
        any(isinstance(inferred_set, InferredEdgeSet) for inferred_set in plan.labelled_sets)
        or not schema.edges
        or plan.has_timed_labels
    ):
        return False
    has_edge_features = any(
        e.feature_kind != "weight" for edges in schema.edges for e in edges.inputs
    )
    return _has_few_labels(plan) or (use_id_embeddings and not has_edge_features)


def _build_appnp_model(plan: ScaffoldPlan, use_id_embeddings: bool) -> ModelTemplate:
    schema, uses_features = plan.schema, not use_id_embeddings
    for edges in schema.edges:
        edge_weights = [
            attribute
            for attribute in edges.inputs
            if attribute.feature_kind == "weight" and edges.undirected
        ]
        unused = [
            name
            for attribute in edges.inputs
            if attribute not in edge_weights
            for name in attribute.columns
        ]
        edges.excluded_columns |= dict.fromkeys(unused, "this model does not use edge features")
        edges.inputs = edge_weights
    has_enough_labels = (
        plan.training_label_count >= _MIN_LABELS_FOR_SELECTION and not _has_few_labels(plan)
    )
    body, updates, structural_lines = [], {}, []
    for nodes in schema.nodes:
        initial_state, state, neighbor_state = (
            f"{nodes.name}.{name}" for name in ("start", "h", "near")
        )
        if not uses_features:
            body += [f"{initial_state} = dropout(embed({nodes.name}.id, size, init = zeros), drop)"]
            body += [
                f"{initial_state} += 0.1 * {term}"
                for term in emit_input_encoders(nodes, ", init = zeros")
            ]
        elif nodes.inputs:
            body += [
                *emit_sum(initial_state, emit_input_encoders(nodes)),
                f"{initial_state} = dropout(relu({initial_state}), drop)",
            ]
        has_initial_state = bool(nodes.inputs) or not uses_features
        body += [f"{state} = {initial_state if has_initial_state else 'zeros([size])'}"]
        if mean_lines := emit_neighbor_mean(schema, nodes):
            propagation_expression = (
                f"(1 - restart) * {neighbor_state} + restart * {initial_state}"
                if has_initial_state
                else neighbor_state
            )
            updates[nodes.name] = [*mean_lines, f"{state} = {propagation_expression}"]
        if mean_lines and nodes.targets and not uses_features and has_enough_labels:
            terms = [
                *emit_degree_profiles(schema, nodes),
                *(emit_normalized_input(nodes, attribute) for attribute in nodes.inputs),
            ]
            structural_lines += [
                "# A small structural term, for labels that do not correlate with communities.",
                f"{nodes.name}.near = batch_norm({emit_concat(terms)})",
                f"{state} += 0.1 * dropout(relu(linear({neighbor_state}, size)), drop)",
            ]
    # With several node types, use the fewest rounds for a round trip to every type.
    adjacent = {
        direction.sender.name
        for direction in list_incoming_directions(schema, plan.labelled_sets[0])
    }
    are_all_adjacent = all(nodes.name in adjacent or nodes.targets for nodes in schema.nodes)
    round_count = 10 if len(schema.nodes) == 1 else 2 if are_all_adjacent else 4
    return ModelTemplate(
        ("Few nodes are labelled, so features are" if uses_features else "Node id embeddings are")
        + " propagated over the graph, as in APPNP (Gasteiger et al., 2019).",
        {"size": 64, "rounds": round_count, "restart": 0.1, "drop": 0.6 if uses_features else 0.5},
        [*body, *emit_update_loop(updates), *structural_lines],
        {"optimizer": "adam(lr = 0.01, weight_decay = 5e-4)", "epochs": 300, "patience": 100},
    )


def _emit_residual_body(
    schema: InferredSchema, reducer: str, gate: str, use_id_embeddings: bool
) -> list[str]:
    body, updates = [], {}
    for nodes in schema.nodes:
        state, neighbor_state, terms = (
            f"{nodes.name}.h",
            f"{nodes.name}.near",
            emit_input_encoders(nodes),
        )
        if use_id_embeddings:
            terms.append(f"dropout(embed({nodes.name}.id, size, init = glorot), drop)")
        if (
            degree_profiles := emit_degree_profiles(schema, nodes)
        ) and schema.source.smiles is None:
            terms.append(
                f"linear({emit_concat(degree_profiles)}, size{', init = zeros' if terms else ''})"
            )
        body += emit_sum(state, terms)
        aggregations = emit_aggregations(schema, nodes, reducer)
        updates[nodes.name] = [
            f"{neighbor_state} = {emit_concat([state, *aggregations])}",
            f"{state} += {gate}dropout(mlp(layer_norm({neighbor_state}), [size, size]), drop)",
        ]
    return [*body, *emit_update_loop(updates)]


def _build_residual_model(schema: InferredSchema, use_id_embeddings: bool) -> ModelTemplate:
    has_sparse_features = any(
        attribute.feature_kind == "words" for nodes in schema.nodes for attribute in nodes.inputs
    )
    return ModelTemplate(
        "Residual message passing, with zero-initialised gates. Node and neighbour states are "
        "concatenated, so the model does not assume homophily.",
        {"size": 64, "rounds": 3, "drop": 0.5 if has_sparse_features else 0.2},
        _emit_residual_body(schema, "mean", "param([1], init = zeros) * ", use_id_embeddings),
        {"optimizer": "adamw(lr = 0.01, weight_decay = 0.01)", "epochs": 500, "patience": 80},
    )


def _build_gin_model(schema: InferredSchema) -> ModelTemplate:
    is_small_dataset = schema.graph_count < _LARGE_GRAPH_COUNT
    return ModelTemplate(
        "Residual message passing with sum aggregation, which can count substructures, as in GIN "
        "(Xu et al., 2019).",
        {"size": 64, "rounds": 3, "drop": 0.1},
        _emit_residual_body(schema, "sum", "", use_id_embeddings=False),
        {
            "optimizer": "adamw(lr = 0.002, weight_decay = 0.01)",
            "lr_schedule": "cosine(warmup = 3)",
            "batch": 32 if is_small_dataset else 128,
            "epochs": 100 if is_small_dataset else 40,
            "clip": 5,
        },
    )


def _build_link_model(plan: ScaffoldPlan) -> ModelTemplate:
    schema = plan.schema
    # Source-only sets (users) use neighbour features, which overfit less than id embeddings.
    source_only_sets = {link_set.source.name for link_set in plan.links} - {
        link_set.target.name for link_set in plan.links
    }
    body, updates = [], {}
    for nodes in schema.nodes:
        state, has_sparse_features = (
            f"{nodes.name}.h",
            any(attribute.feature_kind == "words" for attribute in nodes.inputs),
        )
        if schema.graph_count > 1:
            terms = emit_input_encoders(nodes) + [
                f"linear({profile}, size)" for profile in emit_degree_profiles(schema, nodes)
            ]
        elif has_sparse_features:
            terms = emit_input_encoders(nodes)
        else:
            terms = [f"embed({nodes.name}.id, size, init = glorot)"] * (
                nodes.name not in source_only_sets
            )
            terms += emit_input_encoders(nodes, ", init = zeros")
        terms += (
            f"pool({encoder}, mean, to = {side})"
            for edges in schema.edges
            for side, endpoint in (("src", edges.source), ("dst", edges.target))
            if endpoint is nodes
            for encoder in emit_input_encoders(edges, ", init = zeros")
        )
        body += emit_sum(state, terms)
        if mean_lines := emit_neighbor_mean(schema, nodes):
            updates[nodes.name] = [*mean_lines, f"{state} += {nodes.name}.near"]
    return ModelTemplate(
        "Embeddings are averaged over neighbours, and a pair's score is their dot product, "
        "as in LightGCN (He et al., 2020).",
        {"size": 64, "rounds": 2, "drop": 0.5},
        [*body, *emit_update_loop(updates)],
        {"optimizer": "adamw(lr = 0.01, weight_decay = 0.5)", "epochs": 200, "patience": 50},
    )


def _build_recommender_model(plan: ScaffoldPlan) -> ModelTemplate | None:
    """Return None unless the graph is one bipartite set of timed links, without bags of words."""
    schema = plan.schema
    if len(schema.edges) != 1 or not plan.links or schema.graph_count > 1:
        return None
    [edges] = schema.edges
    has_words = any(x.feature_kind == "words" for nodes in schema.nodes for x in nodes.inputs)
    if edges.source is edges.target or edges.inputs or has_words:
        return None
    model = ModelTemplate(
        "A source is the sum of its recent destinations' embeddings, and a destination is the mean "
        "of its recent sources, so both follow new links without retraining.",
        {"size": 64},
        [],
        {
            "optimizer": "adamw(lr = 0.01, weight_decay = 0.1)",
            "negatives": 2,
            "epochs": 160,
            "validate_every": 20,
            "select": "recall",
        },
    )
    if (trend := _add_recent_link_count(plan, edges, model)) is None:
        return None
    name, source, target = edges.name, f"{edges.source.name}.h", f"{edges.target.name}.h"
    # Attribute weights are shared by all nodes, so unscaled terms would dominate the embeddings.
    embedding = f"embed({edges.target.name}.id, size, init = glorot)"
    model.body += [
        f"{target} = {embedding}",
        *(f"{target} += 0.02 * {x}" for x in emit_input_encoders(edges.target, ", init = zeros")),
        f"{source} = pool({target}[{name}.dst] * exp(-{name}.days_ago / 90), sum, to = src)",
        *(f"{source} += 0.02 * {x}" for x in emit_input_encoders(edges.source, ", init = zeros")),
        f"{source} /= sqrt(dot({source}, {source}) + 0.01)",
        f"{name}.decay = exp(-{name}.days_ago / 30)",
        f"{target} = pool({source}[{name}.src] * {name}.decay, sum, to = dst)",
        f"{target} /= pool({name}.decay, sum, to = dst) + 3",
    ]
    score = (
        f"6 * dot({source}[pairs({name}).src], {target}[pairs({name}).dst])"
        f" + (linear({trend}, 1, init = 0.3) + mlp({trend}, [16, 1]))[pairs({name}).dst]"
    )
    _add_output(model, name, name, score, {inferred_set.name for inferred_set in schema.all_sets})
    return model


def _build_forecast_model(schema: InferredSchema, nodes: InferredSet) -> ModelTemplate:
    series = f"{nodes.name}.{nodes.targets[0].name}"
    state, step_input = f"{nodes.name}.h", f"{nodes.name}.near"
    step_count = schema.source[nodes.targets[0].columns[0]].count
    edge_expressions = [
        direction.expression
        for direction in list_incoming_directions(schema, nodes)
        if direction.sender is nodes
    ]

    def concat_neighbors(value: str) -> str:
        return emit_concat(
            [value, *(f"Neighbors({value}, {edges}, mean)" for edges in edge_expressions)]
        )

    return ModelTemplate(
        "A GRU encodes the history of each node and its neighbours, and forecasts the change "
        "from the last value for the next `horizon` steps.",
        {"size": 32, "horizon": 1},
        [
            f"{state} = zeros([size])",
            "scan {",
            f"  {step_input} = standardize({series})",
            f"  {state} = gru_cell({concat_neighbors(step_input)}, {state})",
            "}",
            f"{state} = mlp({concat_neighbors(state)}, [size, horizon])",
            f"output ahead = last(standardize({series})) + {state}",
        ],
        {
            "window": min(12, max(1, step_count // 10)),
            "optimizer": "adam(lr = 0.005)",
            "lr_schedule": "cosine()",
            "batch": 16,
            "epochs": min(30, max(5, _FORECAST_VALUE_BUDGET // (step_count * len(nodes.ids)))),
        },
        [f"predict {series} from ahead"],
    )


def _build_structural_model(schema: InferredSchema) -> ModelTemplate:
    connected_sets = [nodes for nodes in schema.nodes if list_incoming_directions(schema, nodes)]
    body = [
        f"{nodes.name}.h = {emit_concat(emit_degree_profiles(schema, nodes))}"
        for nodes in connected_sets
    ]
    for nodes in connected_sets:
        name = "embedding" if len(connected_sets) == 1 else f"{nodes.name}_embedding"
        embedding = emit_concat([f"{nodes.name}.h", *emit_aggregations(schema, nodes, "mean")])
        name = make_identifier(name, [inferred_set.name for inferred_set in schema.all_sets])
        body.append(f"output {name} = {embedding}")
    return ModelTemplate(
        "There is no prediction target, so this model computes structural node embeddings. "
        "It has no weights: `compile` it, then `predict`.",
        {},
        body,
    )


def _add_recent_link_count(
    plan: ScaffoldPlan, edges: InferredEdgeSet, model: ModelTemplate
) -> str | None:
    """Add a count of each destination's recent links to `model`, and return its variable name.

    Return None if `edges` has no time column or the plan does not support the count.
    """
    column, name = edges.time_column, edges.name
    # A pool over all links has one value for each graph view, but not for each node's time.
    is_supported = not plan.labelled_sets and not any(x.time_column for x in plan.schema.nodes)
    if not column or not is_supported:
        return None
    try:
        day_length = infer_day_length(edges.table, column)
    except DataError:  # YYYYMMDD numbers cannot be subtracted.
        return None
    time = make_identifier("time", [attribute.name for attribute in edges.inputs])
    edges.inputs.append(InferredAttribute(time, "float", (column,)))
    trend = f"{edges.target.name}.{make_identifier('trend', [x.name for x in edges.target.inputs])}"
    model.body += [
        f"{name}.days_ago = (pool({name}.{time}, max) - {name}.{time}) / {day_length:.0f}",
        f"{name}.decay = concat([exp(-{name}.days_ago / days) for days in [3, 10, 30, 365]])",
        f"{trend} = log(1 + pool({name}.decay, sum, to = dst))",
    ]
    return trend


def _add_outputs(plan: ScaffoldPlan, model: ModelTemplate) -> None:
    schema = plan.schema
    used_names = {inferred_set.name for inferred_set in schema.all_sets}

    for edges in plan.links:
        source, target = f"{edges.source.name}.h", f"{edges.target.name}.h"
        if edges.source is edges.target and not edges.undirected:
            target = f"linear({target}, size)"
        query_pairs = f"pairs({edges.name})"
        score = f"dot({source}[{query_pairs}.src], {target}[{query_pairs}.dst])"
        if trend := _add_recent_link_count(plan, edges, model):
            score += f" + linear({trend}[{query_pairs}.dst], 1, init = 0.3)"
        _add_output(model, edges.name, edges.name, score, used_names)
    for inferred_set in plan.labelled_sets:
        state = f"{inferred_set.name}.h"
        terms = [
            emit_normalized_input(inferred_set, attribute) for attribute in inferred_set.inputs
        ]
        if isinstance(inferred_set, InferredEdgeSet):
            endpoint_states = [
                f"{inferred_set.source.name}.h[src]",
                f"{inferred_set.target.name}.h[dst]",
            ]
            model.body.append(
                f"{state} = {emit_concat([*endpoint_states, ' * '.join(endpoint_states), *terms])}"
            )
        elif inferred_set is schema.graphs:
            pools = [
                f"pool({n.name}.h, {reducer})" for n in schema.nodes for reducer in ("sum", "mean")
            ]
            model.body.append(f"{state} = batch_norm({emit_concat(pools)})")
            model.body += [f"{state} = {emit_concat([state, *terms])}"] * bool(terms)
        for attribute in inferred_set.targets:
            tensor = f"{inferred_set.name}.{attribute.name}"
            size = _emit_output_size(tensor, attribute)
            is_node = any(inferred_set is nodes for nodes in schema.nodes)
            head = f"linear({state}, {size})" if is_node else f"mlp({state}, [size, {size}])"
            _add_output(model, tensor, attribute.name, head, used_names)


def _add_output(
    model: ModelTemplate, target: str, stem: str, value: str, used_names: set[str]
) -> None:
    name = make_identifier(f"{stem}_out", used_names)
    used_names.add(name)
    model.body.append(f"output {name} = {value}")
    model.predictions.append(f"predict {target} from {name}")


def _emit_output_size(tensor: str, attribute: InferredAttribute) -> str:
    return f"classes({tensor})" if attribute.is_class else str(attribute.width)
