"""The scaffold model for a table of (head, relation, tail) triples."""

from gnnspec.data.cells import read_categories
from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.inferred_schema import make_identifier
from gnnspec.tools.scaffold.models import ModelTemplate
from gnnspec.tools.scaffold.plan import ScaffoldPlan

KNOWLEDGE_IMPORT = "use std.knowledge (ComplEx, N3, Reciprocal)"
_RELATION_COLUMNS = ("relation", "predicate", "rel", "relation id", "relation type")
_MAX_SOFTMAX_ENTITIES = 4096
"""Above this entity count, the loss samples `_NEGATIVE_COUNT` negatives per step."""
_NEGATIVE_COUNT = 1024
_STEPS_PER_EPOCH = 64
_LOGIT_BUDGET = 4_000_000_000
"""The total logit count over all epochs, equal to a few minutes on two cores."""


def plan_knowledge_graph(plan: ScaffoldPlan) -> ModelTemplate | None:
    """If the data is triples and `plan` has no target, make the triples its target."""
    schema = plan.schema
    if plan.has_targets or plan.forecast or len(schema.edges) != 1 or schema.graph_count > 1:
        return None
    [edges] = schema.edges
    column = edges.table.find_column(*_RELATION_COLUMNS)
    if column is None or (read_categories(edges.table, column).codes < 0).any():
        return None
    plan.links, edges.inputs = [edges], [InferredAttribute("relation", "class", (column,))]
    edges.undirected = edges.is_assumed_undirected = False
    edges.excluded_columns = {
        name: reason
        for name, reason in edges.excluded_columns.items()
        if name not in (column, edges.table.find_column("split"))
    }
    used_names = {inferred_set.name for inferred_set in schema.all_sets}
    queries, relation, score, penalty = (
        make_identifier(name, used_names) for name in ("queries", "r", "score", "penalty")
    )
    body = [
        f"{queries} = pairs({edges.name}, by = {edges.name}.relation)",
        *(
            f"{nodes.name}.h = embed({nodes.name}.id, size, init = glorot)"
            for nodes in dict.fromkeys((edges.source, edges.target))
        ),
        f"{relation} = Reciprocal({queries}.relation, {queries}.inverse, size)",
    ]
    heads, tails = f"{edges.source.name}.h", f"{edges.target.name}.h"
    other_table = f", {tails}" * (edges.source is not edges.target)
    body += [
        f"output {score} = ComplEx({heads}, {queries}, dropout({relation}, drop){other_table})",
        f"output {penalty} = decay * (N3({heads})[{queries}.src] + "
        f"N3({tails})[{queries}.dst] + N3({relation}))",
    ]
    return ModelTemplate(
        "ComplEx (Trouillon et al., 2016), with reciprocal relations and N3 regularization "
        "(Lacroix et al., 2018). It embeds each id, so new entities are unsupported.",
        {"size": 256, "drop": 0.15, "decay": 0.012},
        body,
        _choose_settings(2 * edges.row_count, max(edges.source.row_count, edges.target.row_count)),
        [f"predict {edges.name} from {score}", f"minimize {penalty}"],
    )


def _choose_settings(query_count: int, entity_count: int) -> dict[str, object]:
    is_sampled = entity_count > _MAX_SOFTMAX_ENTITIES
    logit_count = query_count * (_NEGATIVE_COUNT if is_sampled else entity_count)
    epochs = min(max(_LOGIT_BUDGET // logit_count, 8), 50)
    return {
        "optimizer": "adam(lr = 0.03)",
        "lr_schedule": "cosine",
        "epochs": epochs,
        "validate_every": max(1, epochs // 4) if is_sampled else 2,
        "batch": min(max(1 << (query_count // _STEPS_PER_EPOCH).bit_length() >> 1, 256), 8192),
    } | ({"negatives": _NEGATIVE_COUNT} if is_sampled else {})
