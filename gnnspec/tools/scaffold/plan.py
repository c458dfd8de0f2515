"""Selects the prediction targets and the input attributes of each set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from gnnspec.compiler.frontend.checker.statements import RESERVED_ATTRIBUTES
from gnnspec.data.cells import (
    find_unlabeled_marker,
    is_vector,
    read_categories,
    read_normalized_column,
)
from gnnspec.data.dataset import DataError, Indices
from gnnspec.data.layout import find_graph_column
from gnnspec.data.readers.molecules import COMPONENT, DESCRIPTORS, get_component_columns
from gnnspec.data.table import format_list, normalize_name
from gnnspec.errors import suggest_similar_name
from gnnspec.tools.scaffold.columns import (
    InferredAttribute,
    infer_inputs,
    is_identifier_column,
    select_candidate_columns,
)
from gnnspec.tools.scaffold.event_columns import select_time_columns
from gnnspec.tools.scaffold.exemptions import format_keep_help, is_exempt
from gnnspec.tools.scaffold.inferred_schema import (
    InferredEdgeSet,
    InferredSchema,
    InferredSet,
    make_identifier,
)
from gnnspec.tools.scaffold.leaks import find_leaks
from gnnspec.tools.scaffold.targets import (
    TYPE_SUFFIX_PATTERN,
    check_target,
    declare_target,
    infer_target,
    merge_binary_targets,
)
from gnnspec.tools.scaffold.training_rows import (
    check_held_out_tables,
    find_predefined_split,
    find_split_definition,
    select_split,
)

_RELATION = "relation"
_RESERVED_NAMES = (*RESERVED_ATTRIBUTES, "id", "pairs", "h", "start", "near")


@dataclass
class ScaffoldPlan:
    schema: InferredSchema
    links: list[InferredEdgeSet] = field(default_factory=list)
    """The edge sets to predict."""
    forecast: InferredSet | None = None
    split: str | None = None
    """The `split` setting that determines `training_rows`."""
    training_rows: dict[InferredSet, Indices] = field(default_factory=dict)
    """Per labelled set, the table rows whose labels may be read."""
    depends_on_labels: bool = False
    """Whether the model or its inputs were chosen from the labels of `training_rows`."""

    @property
    def labelled_sets(self) -> list[InferredSet]:
        return [inferred_set for inferred_set in self.schema.all_sets if inferred_set.targets]

    @property
    def target_sets(self) -> list[InferredSet]:
        """The sets whose rows are split."""
        return [] if self.forecast else [*self.links, *self.labelled_sets]

    @property
    def has_targets(self) -> bool:
        return bool(self.links or self.labelled_sets)

    @property
    def has_split(self) -> bool:
        return find_predefined_split(self.schema, self.labelled_sets[0]) is not None

    @property
    def has_timed_labels(self) -> bool:
        """Whether node or edge labels have timestamps that limit inputs to earlier events."""
        return any(
            inferred_set.time_column and inferred_set is not self.schema.graphs
            for inferred_set in self.labelled_sets
        )

    @property
    def training_label_count(self) -> int:
        return len(self.training_rows[self.labelled_sets[0]])


def make_plan(
    schema: InferredSchema, predict: Sequence[str], time_columns: Mapping[str, str]
) -> ScaffoldPlan:
    """Build the plan that the split depends on, with provisional target types."""
    plan = ScaffoldPlan(schema)
    for target_name in dict.fromkeys(predict or _find_default_target(schema)):
        _add_target(plan, target_name)
    if plan.forecast and (plan.links or len(predict) > 1):
        raise DataError(
            f"a forecast cannot be trained together with other targets, got {format_list(predict)}"
        )
    for inferred_set in filter(None, dict.fromkeys([*plan.target_sets, schema.graphs])):
        used_columns = [
            *inferred_set.keys,
            *(set_target.columns[0] for set_target in inferred_set.targets),
        ]
        inferred_set.split_columns = find_split_definition(inferred_set.columns, used_columns)
    if not plan.forecast:
        select_time_columns(schema, plan.target_sets, time_columns)
    if plan.target_sets:
        check_held_out_tables(schema, plan.target_sets)
        plan.split = select_split(schema, plan.target_sets)
    for inferred_set in schema.all_sets:
        _select_candidates(plan, inferred_set)
    _declare_attributes(plan)
    return plan


def apply_training_labels(
    plan: ScaffoldPlan, training_rows: dict[InferredSet, Indices], keep: Sequence[str]
) -> None:
    """Infer the targets' types, and exclude leaking inputs, using only `training_rows`.

    `keep` names the columns and edge sets that are exempt.
    """
    plan.training_rows = training_rows
    for inferred_set, rows in training_rows.items():
        columns = inferred_set.columns
        targets = [
            target if target.has_explicit_type else infer_target(columns, target.columns[0], rows)
            for target in inferred_set.targets
        ]
        for target in (t for t in targets if t.type.startswith("class[")):
            name = target.columns[0]
            classes = read_categories(inferred_set.table, name).names
            if (
                marker := find_unlabeled_marker(classes)
            ) and target.type != f"class[{len(classes)}]":
                inferred_set.notes.append(
                    f"a row whose `{name}` is {marker} is unlabeled; "
                    f"if {marker} is a class, declare `class[{len(classes)}]`"
                )
        inferred_set.targets = merge_binary_targets(columns, targets, rows)
    if plan.schema.source.smiles is None or get_component_columns(plan.schema.source):
        _exclude_leaks(plan, keep)
    _declare_attributes(plan)


def _exclude_leaks(plan: ScaffoldPlan, keep: Sequence[str]) -> None:
    schema = plan.schema
    leaks = find_leaks(schema, plan.training_rows)
    plan.depends_on_labels = bool(leaks.copies or leaks.edge_sets or leaks.determinants)
    reasons = {x: f"determines `{target}`" for x, target in leaks.determinants.items()}
    reasons |= {x: f"a copy of `{target}`" for x, target in leaks.copies.items()}
    reasons = {x: text for x, text in reasons.items() if not is_exempt(keep, x.set.name, x.column)}
    for inferred_set in schema.all_sets:
        if names := dict.fromkeys(x.column for x in reasons if x.set is inferred_set):
            inferred_set.notes.append(format_keep_help(inferred_set.name, list(names)))
    for location, reason in reasons.items():
        inferred_set, name = location.set, location.column
        inferred_set.excluded_columns[location.display_name] = reason
        if location.component is None:
            inferred_set.candidate_columns.remove(name)
            continue
        components = inferred_set.excluded_components.setdefault(name, [])
        components.append(location.component)
        values = inferred_set.columns[name]
        if isinstance(values, np.ndarray) and len(components) == values.shape[1]:
            inferred_set.candidate_columns.remove(name)
    for edges, target in leaks.edge_sets.items():
        if is_exempt(keep, edges.name):
            continue
        schema.edges.remove(edges)
        schema.excluded_tables[edges.name] = (
            f"its edges are a copy of `{target}`; {format_keep_help(edges.name)}"
        )
        for nodes in (edges.source, edges.target):
            if not nodes.targets and not any(nodes in (e.source, e.target) for e in schema.edges):
                schema.nodes[:] = [other for other in schema.nodes if other is not nodes]
                schema.excluded_tables[nodes.name] = f"it lists the classes of `{target}`"


def _find_default_target(schema: InferredSchema) -> list[str]:
    for inferred_set in schema.all_sets:
        table = inferred_set.table
        default_columns = (
            ["label", "attributes"]
            if inferred_set is schema.graphs and table.fallback_columns
            else ["label"]
        )
        column = table.find_column(*default_columns) if table.count > 1 else None
        if (
            column
            and _has_distinct_values(read_normalized_column(table, column))
            and not is_identifier_column(table, column)
        ):
            return [f"{inferred_set.name}.{column}"]
    return [name for name in schema.series if normalize_name(name) == "series"] or list(
        schema.series
    )[:1]


def _has_distinct_values(column: pa.ChunkedArray) -> bool:
    return is_vector(column) or len(column.unique().drop_null()) > 1


def _add_target(plan: ScaffoldPlan, target_name: str) -> None:
    schema, type_name = plan.schema, None
    if (type_match := TYPE_SUFFIX_PATTERN.fullmatch(target_name)) and not any(
        target_name in inferred_set.table.names for inferred_set in schema.all_sets
    ):
        target_name, type_name = type_match.groups()
    matches = [
        (inferred_set, name)
        for inferred_set in schema.all_sets
        if (name := inferred_set.table.find_column(target_name))
    ]
    prefix, _, column_name = target_name.partition(".")
    matches = matches or [
        (inferred_set, name)
        for inferred_set in schema.all_sets
        if normalize_name(inferred_set.name) == normalize_name(prefix)
        and (name := inferred_set.table.find_column(column_name))
    ]
    matches = [
        (inferred_set, name) for inferred_set, name in matches if inferred_set.table.count > 1
    ]
    # TU datasets use the column name `label` for node, edge and graph classes.
    if matches and (len(matches) == 1 or matches[0][0] is schema.graphs):
        inferred_set, name = matches[0]
        if name in inferred_set.keys:
            raise DataError(f"{inferred_set.table.file}, column `{name}`: ids cannot be predicted")
        if any(target.columns == (name,) for target in inferred_set.targets):
            return
        if type_name:
            inferred_set.targets.append(declare_target(inferred_set.columns, name, type_name))
        else:
            check_target(inferred_set.columns, name)
            inferred_set.targets.append(infer_target(inferred_set.columns, name, None))
    elif matches:
        choices = format_list(f"{inferred_set.name}.{name}" for inferred_set, name in matches)
        raise DataError(
            f"several tables have a column `{target_name}`\nhelp: specify one of {choices}"
        )
    elif series := next(
        (name for name in schema.series if normalize_name(name) == normalize_name(target_name)),
        None,
    ):
        plan.forecast = schema.series[series]
        plan.forecast.targets.append(InferredAttribute(series, "float[time]", (series,)))
    elif links := [
        edges for edges in schema.edges if normalize_name(edges.name) == normalize_name(target_name)
    ]:
        plan.links += links
    else:
        columns = [
            name for inferred_set in schema.all_sets for name in _list_unused_columns(inferred_set)
        ]
        if schema.source.smiles is not None and schema.graphs:
            columns = [name for name in schema.graphs.table.names if name != "descriptors"]
        for name, reason in schema.excluded_tables.items():
            if (table := schema.source.opened.get(name)) and table.find_column(target_name):
                raise DataError(f"{table.file} has `{target_name}`, but is excluded: {reason}")
        candidates = [*columns, *(edges.name for edges in schema.edges), *schema.series]
        help_text = suggest_similar_name(target_name, candidates) or (
            "pass --predict once per target" * ("," in target_name)
        )
        raise DataError(
            f"{schema.source.name}: there is no column, edge set or series `{target_name}` to "
            f"predict; available: {format_list(dict.fromkeys(candidates), 20)}"
            + f"\nhelp: {help_text}"
            * bool(help_text)
        )


def _list_unused_columns(inferred_set: InferredSet) -> list[str]:
    table = inferred_set.table
    used_columns = {*inferred_set.keys, find_graph_column(table), table.find_column("split")}
    used_columns |= {*inferred_set.split_columns, inferred_set.time_column}
    used_columns |= {target.columns[0] for target in inferred_set.targets}
    return [name for name in table.names if name not in used_columns] if inferred_set.keys else []


def _select_candidates(plan: ScaffoldPlan, inferred_set: InferredSet) -> None:
    schema, names = plan.schema, _list_unused_columns(inferred_set)
    if schema.source.smiles is not None:
        _select_molecule_candidates(plan, inferred_set)
    elif not plan.has_targets:
        inferred_set.excluded_columns = dict.fromkeys(names, "the model reads only the structure")
    elif plan.forecast:
        inferred_set.excluded_columns = dict.fromkeys(names, "the model reads only the series")
    elif plan.links and isinstance(inferred_set, InferredEdgeSet):
        relation = inferred_set.table.find_column(_RELATION)
        inferred_set.candidate_columns = [name for name in names if name == relation]
        inferred_set.excluded_columns = {
            name: "unavailable for candidate links at inference"
            for name in names
            if name != relation
        }
    elif inferred_set is not schema.graphs or inferred_set.table.count > 1:
        excluded_columns = {
            name: "dates" if name else "unnamed"
            for name in names
            if not name or name in inferred_set.date_columns
        }
        inferred_set.candidate_columns, inferred_set.excluded_columns = select_candidate_columns(
            inferred_set.columns, [name for name in names if name not in excluded_columns]
        )
        inferred_set.excluded_columns |= excluded_columns


def _declare_attributes(plan: ScaffoldPlan) -> None:
    """Group the candidate columns into inputs, name the attributes, and direct the edges."""
    for inferred_set in plan.schema.all_sets:
        if plan.schema.source.smiles is None:
            inferred_set.inputs = infer_inputs(
                inferred_set.columns,
                inferred_set.candidate_columns,
                inferred_set.excluded_components,
            )
        else:
            inferred_set.inputs = _infer_molecule_inputs(plan, inferred_set)
        used_names = set(_RESERVED_NAMES)
        for attributes in (inferred_set.targets, inferred_set.inputs):
            for index, attribute in enumerate(attributes):
                name = _make_attribute_name(attribute, used_names)
                attributes[index] = replace(attribute, name=name)
                used_names.add(name)
    for edges in plan.schema.edges:
        _infer_direction(edges)


def _make_attribute_name(attribute: InferredAttribute, used_names: set[str]) -> str:
    short_name = "_".join(make_identifier(attribute.name, ()).split("_")[:3])
    return make_identifier(short_name if normalize_name(short_name) else "value", used_names)


def _select_molecule_candidates(plan: ScaffoldPlan, inferred_set: InferredSet) -> None:
    """Non-SMILES columns are usually labels if a row has one molecule, and inputs otherwise."""
    if inferred_set is not plan.schema.graphs:
        return
    source, components = plan.schema.source, get_component_columns(plan.schema.source)
    used_columns = {"descriptors", source.smiles_column, *components}
    used_columns |= {*inferred_set.split_columns, inferred_set.time_column}
    used_columns |= {target.columns[0] for target in inferred_set.targets}
    names = [name for name in inferred_set.table.names if name not in used_columns]
    if not components or not plan.has_targets:
        reason = "only the SMILES string is available at inference"
        inferred_set.excluded_columns = dict.fromkeys(names, reason)
        return
    keys = dict.fromkeys(inferred_set.table.key_columns, "identifies the row")
    reasons = keys | dict.fromkeys(inferred_set.date_columns, "dates") | {"": "unnamed"}
    inferred_set.candidate_columns, inferred_set.excluded_columns = select_candidate_columns(
        inferred_set.columns, [name for name in names if name not in reasons]
    )
    inferred_set.excluded_columns |= {name: reasons[name] for name in names if name in reasons}


def _infer_molecule_inputs(
    plan: ScaffoldPlan, inferred_set: InferredSet
) -> list[InferredAttribute]:
    table = inferred_set.table
    if not plan.has_targets or not table.count:
        return []
    if inferred_set is not plan.schema.graphs:
        width = table["features"].type.list_size
        inputs = [InferredAttribute("features", f"float[{width}]", ("features",), "flags", width)]
        has_components = COMPONENT in table.names
        return inputs + (
            infer_inputs(inferred_set.columns, [COMPONENT], {}) if has_components else []
        )
    inputs = infer_inputs(
        inferred_set.columns, inferred_set.candidate_columns, inferred_set.excluded_components
    )
    if "descriptors" in table.names:
        width = len(DESCRIPTORS) * (1 + len(get_component_columns(plan.schema.source)))
        descriptors = InferredAttribute(
            "descriptors", f"float[{width}]", ("descriptors",), width=width
        )
        inputs.insert(0, descriptors)
    return inputs


def _infer_direction(edges: InferredEdgeSet) -> None:
    """Undirected if reciprocity is 0 or 1, unless attribute values may differ by direction."""
    table = edges.table
    if edges.source is not edges.target or table.undirected:
        edges.undirected = edges.source is edges.target
    elif edges.targets or table.find_column(_RELATION):
        # Comparing the labels of two directions would read held-out labels.
        edges.undirected = False
    elif edges.reciprocity == 0:
        edges.undirected = edges.is_assumed_undirected = True
    elif edges.reciprocity == 1:
        columns = [*edges.candidate_columns, *edges.split_columns]
        columns += filter(None, [edges.time_column])
        edges.undirected = not columns or edges.compute_reciprocity(columns) == 1
