"""Computes the attribution of one prediction, and sums it by feature, node and edge."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.attribution import RELAXED_SUFFIX, count_hops, relax_output
from gnnspec.core.schema import Target
from gnnspec.data import Dataset
from gnnspec.data.dataset import Array
from gnnspec.data.table import format_list
from gnnspec.errors import GnnspecError
from gnnspec.inference.attribution.gradients import PathIntegral, integrate_gradients
from gnnspec.inference.attribution.query import Query, build_query
from gnnspec.inference.load import load
from gnnspec.inference.trained_model import TrainedModel
from gnnspec.nn.loading import build_replica
from gnnspec.nn.module import Model

_MASK_SUFFIX = f".index{RELAXED_SUFFIX}"

Entry = dict[str, Any]


@dataclass(frozen=True)
class Attribution:
    prediction: Entry
    nodes: list[Entry]
    edges: list[Entry]
    features: list[Entry]
    notes: list[str]
    files: tuple[str, ...]
    """The input data files."""
    focus: list[tuple[str, Any]]
    """The set and id of each node that the prediction refers to."""
    endpoint_sets: Mapping[str, tuple[str, str]]
    undirected_sets: frozenset[str]
    smiles: str | None

    def to_json(self) -> Entry:
        return {key: getattr(self, key) for key in ("nodes", "edges", "features", "prediction")}


def attribute_prediction(
    run: Path, data: object, key: str, output: str | None = None, component: str | None = None
) -> Attribution:
    """Explain the row `key` of `output`. `component` is a class, a column or an index."""
    model, trained_model = load(run, optimize=False), TrainedModel(run)
    target = _select_target(trained_model, output)
    dataset = trained_model.read_dataset(data)
    hop_count = count_hops([model.program.outputs[target.output], *model.program.requirements])
    query = build_query(trained_model, dataset, target, key, hop_count)
    replica = build_replica(relax_output(model.program, target.output), model).eval()
    inputs, baselines = _build_path_endpoints(replica, query)
    feed = replica.prepare(query.batch.feed | inputs)

    def compute_row(values: Mapping[str, Tensor]) -> Tensor:
        rows: Tensor = replica(feed | dict(values))[target.output][query.output_rows]
        return rows.mean(0).flatten()

    with torch.no_grad():
        name, compute_objective = _select_component(
            trained_model, target, compute_row({}), component
        )

    def integrate_path(is_mask: bool) -> PathIntegral:
        selected_inputs = {k: x for k, x in inputs.items() if k.endswith(_MASK_SUFFIX) == is_mask}
        return integrate_gradients(
            lambda x: compute_objective(compute_row(x)), selected_inputs, baselines
        )

    paths = {"features": integrate_path(False), "edges": integrate_path(True)}
    graph_row = query.batch.rows["global"][0]
    return Attribution(
        prediction={
            "id": key,
            "output": target.output,
            "component": name,
            "value": paths["features"].value,
            **{f"without_{kind}": path.baseline_value for kind, path in paths.items()},
        },
        nodes=_sort_entries(_iter_node_entries(dataset, query, *paths.values())),
        edges=_sort_entries(_iter_edge_entries(dataset, query, paths["edges"])),
        features=_sort_entries(_iter_feature_entries(model.program, paths["features"])),
        notes=[
            *dataset.notes,
            *(
                f"the scores of the {kind} miss the change in the output by {path.error:.3g}, "
                "because the model is discontinuous or very steep on the path from the baseline"
                for kind, path in paths.items()
                if not path.is_complete
            ),
        ],
        files=dataset.files,
        focus=[(n, x) for n, rows in query.focus.items() for x in _get_ids(dataset, n, rows)],
        endpoint_sets={n: (edges.source, edges.target) for n, edges in dataset.edges.items()},
        undirected_sets=frozenset(
            edge_set.name for edge_set in trained_model.schema.edges if edge_set.undirected
        ),
        smiles=dataset.smiles[graph_row] if dataset.smiles else None,
    )


def _select_target(model: TrainedModel, output: str | None) -> Target:
    """An output without a training target is attributed as raw numeric values."""
    targets = {target.output: target for target in model.targets}
    sets = {"global", *(x.name for x in model.schema.nodes)}
    for declared_output in model.interface.outputs:
        if declared_output.set in sets and declared_output.dtype == "float32":
            targets.setdefault(
                declared_output.name,
                Target(set=declared_output.set, attribute=None, output=declared_output.name),
            )
    if (name := output or next(iter(targets), "")) not in targets:
        raise GnnspecError(
            f"cannot explain the output `{name}`; choose from {format_list(targets)}"
        )
    return targets[name]


def _select_component(
    model: TrainedModel, target: Target, row: Tensor, component: str | None
) -> tuple[str, Callable[[Tensor], Tensor]]:
    """Return the component's name, and the function of an output row that is explained."""
    attribute, names = target.attribute, [str(index) for index in range(len(row))]
    is_class = attribute is not None and attribute.kind == "class"

    def get_logits(x: Tensor) -> Tensor:
        return (torch.cat([x * 0, x]) if len(x) == 1 else x)[: len(names)]

    if attribute and is_class:
        names = list(model.encoding.vocabularies[attribute.tensor].names)
    elif attribute and len(attribute.columns) == len(row):
        names = list(attribute.columns)
    elif len(row) == 1:
        names = [target.output]
    if component is None:
        is_logits = attribute is not None and attribute.kind in ("class", "bool")
        index = int((get_logits(row) if is_class else row).argmax()) if is_logits else 0
    elif component in names:
        index = names.index(component)
    else:
        raise GnnspecError(
            f"`{target.output}` has no `{component}`; choose from {format_list(names)}"
        )
    if not is_class or len(names) == 1:
        return names[index], lambda x: x[index]
    # Log-odds do not saturate as a probability does, and ignore a shift of all logits.
    other_class_mask = torch.arange(len(names)) != index
    return names[
        index
    ], lambda x: get_logits(x)[index] - get_logits(x)[other_class_mask].logsumexp(0)


def _build_path_endpoints(
    model: Model, query: Query
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the relaxed inputs and their baselines: the training mean if standardized, else 0."""
    means = {scaling.attribute: scaling.mean for scaling in model.program.scalings}
    originals = {input_spec.name: input_spec for input_spec in model.interface.inputs}
    inputs, baselines = {}, {}
    for name, input_spec in originals.items():
        if not name.endswith(RELAXED_SUFFIX):
            continue
        source = originals.get(name.removesuffix(RELAXED_SUFFIX))
        if source is None or source.role == "index":
            value = torch.ones(len(query.batch.rows[input_spec.set]), 1)
        elif source.role == "state":
            value = torch.zeros(len(query.batch.rows[source.set]), *source.shape)
        else:
            value = torch.tensor(query.batch.feed[source.name], dtype=torch.float32)
            value = torch.ones(*value.shape, 1) if source.classes else value
        is_standardized = source is not None and source.name in means
        inputs[name] = value
        baselines[name] = (
            model.get_buffer(means[source.name]) if source and is_standardized else torch.zeros(())
        )
    return inputs, baselines


def _get_ids(dataset: Dataset, name: str, rows: Array) -> list[Any]:
    ids: list[Any] = dataset.nodes[name].ids.take(rows).to_pylist()
    return ids


def _sum_row_attributions(path: PathIntegral, set_name: str, row_count: int) -> Array:
    totals = np.zeros(row_count)
    for name, values in path.attributions.items():
        owner, attribute, *_ = name.split(".")
        if owner == set_name and attribute != "pairs":
            totals += values.sum(axis=tuple(range(1, values.ndim)))
    return totals


def _iter_node_entries(
    dataset: Dataset, query: Query, features: PathIntegral, masks: PathIntegral
) -> Iterator[tuple[Entry, float]]:
    """A node's score is the mean of its features' and its incident edges' attribution fractions."""
    rows = query.batch.rows
    totals = {
        name: _sum_row_attributions(features, name, len(rows[name])) / 2 for name in dataset.nodes
    }
    for name, edges in dataset.edges.items():
        scores = sum(
            _sum_row_attributions(path, name, len(rows[name])) for path in (features, masks)
        )
        for node_set, index in zip((edges.source, edges.target), edges.index, strict=True):
            np.add.at(totals[node_set], rows[node_set].searchsorted(index[rows[name]]), scores / 4)
    for name, scores in totals.items():
        for node_id, score in zip(
            _get_ids(dataset, name, rows[name]), scores.tolist(), strict=True
        ):
            if score or not query.focus:
                yield {"set": name, "id": node_id}, score


def _iter_edge_entries(
    dataset: Dataset, query: Query, masks: PathIntegral
) -> Iterator[tuple[Entry, float]]:
    """The two directions of an undirected edge form one entry, oriented as in the input."""
    for name, edges in dataset.edges.items():
        rows = query.batch.rows[name]
        scores = _sum_row_attributions(masks, name, len(rows))
        if edges.reverse_edge_index is not None:
            reverse, is_input_edge = (
                edges.reverse_edge_index[rows],
                np.isin(rows, edges.original_order),
            )
            opposite = rows.searchsorted(reverse)
            scores = np.where(rows == reverse, scores, scores + scores[opposite])
            is_reported = np.where(
                is_input_edge == is_input_edge[opposite], rows <= reverse, is_input_edge
            )
            rows, scores = rows[is_reported], scores[is_reported]
        sources = _get_ids(dataset, edges.source, edges.index[0, rows])
        targets = _get_ids(dataset, edges.target, edges.index[1, rows])
        for source, target, score in zip(sources, targets, scores.tolist(), strict=True):
            if score or not query.focus:
                yield {"set": name, "src": source, "dst": target}, score


def _iter_feature_entries(program: Program, path: PathIntegral) -> Iterator[tuple[Entry, float]]:
    """A feature is named by its column, with a prefix if several sets have that column."""
    entries = []
    for name, values in path.attributions.items():
        tensor = name.removesuffix(RELAXED_SUFFIX)
        attribute = program.schema.attributes.get(tensor)
        owner, _, short_name = tensor.partition(".")
        is_timed = attribute is not None and attribute.timed
        totals = values.sum(axis=(0, 1) if is_timed else 0).reshape(-1).tolist()
        columns = attribute.columns if attribute and not is_timed else (short_name,)
        if len(columns) != len(totals) or any("*" in column for column in columns):
            stem = columns[0] if len(columns) == 1 and "*" not in columns[0] else short_name
            columns = tuple(f"{stem}[{index}]" for index in range(len(totals)))
        entries += [(owner, column, total) for column, total in zip(columns, totals, strict=True)]
    stems = Counter(stem for _, stem in {(x, column.partition("[")[0]) for x, column, _ in entries})
    for owner, column, total in entries:
        is_ambiguous = stems[column.partition("[")[0]] > 1
        yield {"name": f"{owner}.{column}" if is_ambiguous else column}, total


def _sort_entries(entries: Iterator[tuple[Entry, float]]) -> list[Entry]:
    scored_entries = [entry | {"score": abs(x), "signed_score": x} for entry, x in entries]
    return sorted(scored_entries, key=lambda entry: -entry["score"])
