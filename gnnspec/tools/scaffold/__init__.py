"""`gnnspec init`: generates an initial spec for a dataset."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gnnspec.core.diagnostics import Source
from gnnspec.data.dataset import DataError
from gnnspec.data.readers import open_source
from gnnspec.data.table import format_list
from gnnspec.tools.formatter import format_source
from gnnspec.tools.scaffold.database import generate_database_spec
from gnnspec.tools.scaffold.exemptions import check_exempt_names
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSet, infer_schema
from gnnspec.tools.scaffold.knowledge_graph import KNOWLEDGE_IMPORT, plan_knowledge_graph
from gnnspec.tools.scaffold.models import ModelTemplate, build_draft_model, select_model
from gnnspec.tools.scaffold.plan import ScaffoldPlan, apply_training_labels, make_plan
from gnnspec.tools.scaffold.potential import generate_potential
from gnnspec.tools.scaffold.search_space import mark_search_ranges
from gnnspec.tools.scaffold.spec_text import (
    Scaffold,
    format_attribute,
    format_block,
    format_comment,
)
from gnnspec.tools.scaffold.templates import LAYERS
from gnnspec.tools.scaffold.training_rows import FIXED_RANDOM_SPLIT, find_training_rows


def generate_spec(
    data: Any,
    predict: Sequence[str] = (),
    time_columns: Mapping[str, str] | None = None,
    entity: str | None = None,
    keep: Sequence[str] = (),
) -> Scaffold:
    """`data` is any source that training accepts. `predict` names columns, edge sets or series.

    `time_columns` maps set names to their event-time columns, or to `none`. `entity` names the
    table of a database that a `future(...)` in `predict` refers to. `keep` names the columns and
    sets to use even if they determine a target.
    """
    source = open_source(data)
    if source.has_structures:
        text, assumptions = generate_potential(source, predict)
        return Scaffold(format_source(Source(Path("generated.gnn"), text)), (*assumptions,), True)
    if scaffold := generate_database_spec(source, predict, time_columns or {}, entity, keep):
        return scaffold
    plan = make_plan(infer_schema(source), predict, time_columns or {})
    check_exempt_names(keep, {x.name: x.table.names for x in plan.schema.all_sets})
    if not plan.has_targets and not plan.schema.edges:
        raise DataError(
            f"{plan.schema.source.name}: the data has no edges and no `label` column to predict\n"
            "help: add a table with `src` and `dst`, or pass a column to --predict"
        )
    if plan.labelled_sets and not plan.forecast:
        draft = _format_spec(plan, build_draft_model(plan), plan.split, is_draft=True)
        apply_training_labels(
            plan, find_training_rows(plan.schema, draft, plan.labelled_sets), keep
        )
    model = plan_knowledge_graph(plan) or select_model(plan)
    mark_search_ranges(plan, model)
    # If no decision read labels, the default random split adds no leakage over the fixed split.
    needs_split = plan.split != FIXED_RANDOM_SPLIT or plan.depends_on_labels
    text = _format_spec(plan, model, plan.split if needs_split else None)
    notes = [
        f"{inferred_set.name}: {note}"
        for inferred_set in plan.schema.all_sets
        for note in _list_set_notes(inferred_set)
    ]
    notes += (
        f"{e.name}: `predict` ranks `{e.target.name}` for each of `{e.source.name}`"
        for e in plan.links
    )
    if plan.split and plan.split != FIXED_RANDOM_SPLIT:
        notes.append(f"the rows are split by `{plan.split}`")
    text = format_source(Source(Path("generated.gnn"), text))
    return Scaffold(text, (*notes, *_list_table_notes(plan)), plan.has_targets)


def _format_spec(
    plan: ScaffoldPlan, model: ModelTemplate, split: str | None, is_draft: bool = False
) -> str:
    body = "\n".join(model.body)
    imports = ["use std.conv (Propagate)"] * ("Propagate(" in body)
    imports += [KNOWLEDGE_IMPORT] * ("ComplEx(" in body)
    layers = [layer for name, layer in LAYERS.items() if f"{name}(" in body]
    graph_block = _format_graph_block(plan, body if is_draft else None)
    blocks = [*imports, graph_block, *layers, _format_model_block(model)]
    if plan.has_targets:
        lines = list(model.predictions)
        if split == FIXED_RANDOM_SPLIT:
            lines += format_comment(
                "The model and its inputs were chosen from the training rows of this split."
            )
        settings = ({"split": split} if split else {}) | model.settings
        lines += (f"{name} = {value}" for name, value in settings.items())
        blocks.append(format_block("train", lines))
    return "\n\n".join(blocks) + "\n"


def _list_set_notes(inferred_set: InferredSet) -> list[str]:
    by_reason = defaultdict(list)
    for column, reason in inferred_set.excluded_columns.items():
        by_reason[reason].append(column)
    notes = [f"excluded {format_list(names, 30)} ({reason})" for reason, names in by_reason.items()]
    if isinstance(inferred_set, InferredEdgeSet) and inferred_set.has_ambiguous_endpoints:
        endpoints = f"`{inferred_set.source.name}` to `{inferred_set.target.name}`"
        notes.append(f"its ids match several node sets; check that it connects {endpoints}")
    if isinstance(inferred_set, InferredEdgeSet) and inferred_set.is_assumed_undirected:
        notes.append("no edge has a reverse edge; if direction matters, change `--` to `->`")
    return [*notes, *inferred_set.notes]


def _list_table_notes(plan: ScaffoldPlan) -> list[str]:
    forecast = plan.forecast.targets[0].columns if plan.forecast else ()
    series = [name for name in plan.schema.series if name not in forecast]
    reasons = plan.schema.excluded_tables | dict.fromkeys(
        series, "a time series; select it with --predict"
    )
    notes = [f"excluded the table `{name}` ({reason})" for name, reason in reasons.items()]
    no_edges = "no table has `src` and `dst`, so the model processes rows independently"
    return notes if plan.schema.edges else [*notes, no_edges]


def _format_graph_block(plan: ScaffoldPlan, draft_body: str | None) -> str:
    """A draft declares only the inputs that `draft_body` reads, which is faster to parse."""
    schema = plan.schema
    lines = [line for note in _list_table_notes(plan) for line in format_comment(note)]
    for inferred_set in (*schema.nodes, *schema.edges, *([schema.graphs] if schema.graphs else [])):
        lines += [line for note in _list_set_notes(inferred_set) for line in format_comment(note)]
        header = "global" if inferred_set is schema.graphs else f"node {inferred_set.name}"
        if isinstance(inferred_set, InferredEdgeSet):
            arrow = "--" if inferred_set.undirected else "->"
            endpoints = f"{inferred_set.source.name} {arrow} {inferred_set.target.name}"
            header = f"edge {inferred_set.name}: {endpoints}"
        if inferred_set.declares_time:
            column = inferred_set.time_column
            header += f" at {json.dumps(column, ensure_ascii=False) if column else 'none'}"
        inputs = [
            attribute
            for attribute in inferred_set.inputs
            if draft_body is None or f"{inferred_set.name}.{attribute.name}" in draft_body
        ]
        attributes = list(map(format_attribute, (*inputs, *inferred_set.targets)))
        if attributes:
            lines.append(f"{header} {{ {', '.join(attributes)} }}")
        elif inferred_set is not schema.graphs:
            lines.append(header)
        elif inferred_set.declares_time:
            lines.append(f"{header} {{}}")
    return format_block("graph", lines)


def _format_model_block(model: ModelTemplate) -> str:
    text = "\n".join(model.body)
    identifiers = set(re.findall(r"(?<![.\w])\w+", text))
    used_parameters = [
        f"{name} = {value}" for name, value in model.parameters.items() if name in identifiers
    ]
    header = f"model Starter({', '.join(used_parameters)})" if used_parameters else "model Starter"
    return "\n".join([*format_comment(model.summary), format_block(header, model.body)])
