"""Scores the predictions of one or more runs against the labels in a dataset."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gnnspec.core.schema import GLOBAL, Attribute, Target
from gnnspec.core.settings import PredefinedSplit
from gnnspec.data import SPLITS, Categories, DataError, Dataset, Edges, Vocabulary
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.errors import GnnspecError
from gnnspec.inference import metrics
from gnnspec.inference.ensemble import average_logits
from gnnspec.inference.link_evaluation import evaluate_links
from gnnspec.inference.predict import Predictions
from gnnspec.inference.split_records import STEPS, match_split_record, read_split_record
from gnnspec.inference.trained_model import TrainedModel

ALL_ROWS = "all"
Report = dict[str, Any]


def read_labeled_dataset(model: TrainedModel, source: object) -> Dataset:
    if not model.targets or not model.serving.encoding:
        raise GnnspecError(f"{model.path} has no metrics: it is not a trained model with targets")
    if isinstance(split := model.program.settings.split, PredefinedSplit):
        try:
            return model.read_dataset(source, model.targets, split=split.column)
        except DataError as error:
            # Evaluation data may lack the split column that training used.
            if f"no column `{split.column}` for the split" not in str(error):
                raise
    return model.read_dataset(source, model.targets)


def evaluate_members(members: Sequence[Predictions], split: str | None) -> Report:
    """Return the metrics of all targets. A name that several targets share is prefixed."""
    if split not in (None, ALL_ROWS, *SPLITS):
        raise GnnspecError(f"`split` must be `train`, `val`, `test` or `all`, not `{split}`")
    targets, reports = members[0].model.targets, []
    for index, target in enumerate(targets):
        if target.set in members[0].model.schema.future_links:
            reports.append(_evaluate_future_links(members, target, split))
        elif target.attribute is None:
            if split == ALL_ROWS:
                raise GnnspecError("links are inputs as well as labels, so `split` cannot be `all`")
            split_ids = _find_split_ids(members[0], target.set, use_record=True)
            assert split_ids is not None
            split_id = SPLITS.index(split or "test")
            reports.append(evaluate_links(members, target, split_ids, split_id))
        elif target.horizon:
            reports.append(_evaluate_forecast(members, index, split))
        else:
            reports.append(_evaluate_labels(members, index, split))
    if not any(reports):
        scope = "" if split == ALL_ROWS else f" in the `{split or 'test'}` split, if it has one"
        raise DataError(
            f"the data has no labelled rows{scope}\nhelp: pass --split all to score every row"
        )
    name_counts = Counter(name for report in reports for name in report)
    return {
        f"{target.output}.{name}" if name_counts[name] > 1 else name: value
        for target, report in zip(targets, reports, strict=True)
        for name, value in report.items()
    }


def _find_split_ids(predictions: Predictions, name: str, use_record: bool) -> Array | None:
    """Return each canonical row's split: from the data, or else from the run if `use_record`."""
    dataset = predictions.dataset
    rows, graphs = dataset.sets[name], dataset.graphs
    if rows.split is not None:
        return rows.split
    if name != GLOBAL and graphs.split is not None and rows.graph is not None:
        return graphs.split[rows.graph]
    if not use_record:
        return None
    input_ids = _match_split_record(predictions.model, name, dict(rows.keys))
    split_ids, is_valid = np.full(rows.count, -1), rows.original_order >= 0
    split_ids[rows.original_order[is_valid]] = input_ids[is_valid]
    if isinstance(rows, Edges) and rows.reverse_edge_index is not None:
        split_ids = np.maximum(split_ids, split_ids[rows.reverse_edge_index])
    return split_ids


def _match_split_record(model: TrainedModel, name: str, keys: dict[str, Any]) -> Array:
    if model.run_directory is None:
        raise GnnspecError(
            f"the data has no split, and {model.path} stores no split; pass the run directory"
        )
    return match_split_record(read_split_record(model.run_directory, name), name, keys)


def _evaluate_labels(members: Sequence[Predictions], index: int, split: str | None) -> Report:
    first = members[0]
    attribute = first.model.targets[index].attribute
    assert attribute is not None
    rows = first.dataset.sets[attribute.set]
    mask = rows.get_valid_mask(attribute.name)
    if split != ALL_ROWS:
        split_ids = _find_split_ids(first, attribute.set, use_record=split is not None)
        mask = mask if split_ids is None else mask & (split_ids == SPLITS.index(split or "test"))
    # Members may order rows differently, so rows are identified by their input position.
    input_rows = np.flatnonzero(np.append(mask, False)[rows.original_order])
    canonical_order = rows.original_order[input_rows]
    if isinstance(rows, Edges) and rows.reverse_edge_index is not None:
        canonical_order = np.minimum(canonical_order, rows.reverse_edge_index[canonical_order])
    input_rows = input_rows[np.unique(canonical_order, return_index=True)[1]]
    if not len(input_rows):
        return {}
    labels = first.dataset.get_column(attribute.tensor)[rows.original_order[input_rows]]
    outputs = [
        _compute_target(member, member.model.targets[index], input_rows) for member in members
    ]
    if isinstance(labels, Categories):
        vocabularies = [member.model.encoding.vocabularies[attribute.tensor] for member in members]
        return _score_classes(outputs, vocabularies, labels)
    return _score_values(outputs, labels, attribute)


def _evaluate_future_links(
    members: Sequence[Predictions], target: Target, split: str | None
) -> Report:
    """Return the recall of each task row's links, averaged over the rows that have any."""
    from gnnspec.inference.future_links import compute_future_recall

    first = members[0]
    links, top = first.dataset.edges[target.set].index, first.model.serving.top_k
    if split != ALL_ROWS:
        split_ids = _find_split_ids(first, target.set, use_record=split is not None)
        links = links if split_ids is None else links[:, split_ids == SPLITS.index(split or "test")]
    if not len(sources := np.unique(links[0])):
        return {}
    pairs = first.rank_future_links(target, top, sources, members)
    recall = compute_future_recall(first.dataset, target.set, links, pairs)
    return {f"recall@{top}": recall, "row_count": len(sources)}


def _compute_target(predictions: Predictions, target: Target, input_rows: Indices) -> Array:
    row_set = predictions.dataset.sets[target.set]
    rows = row_set.original_order[input_rows]
    if isinstance(row_set, Edges) and row_set.reverse_edge_index is not None:
        rows = np.concatenate([rows, row_set.reverse_edge_index[rows]])
    values = predictions.compute_rows(target.set, rows)[target.output]
    return np.asarray(values.reshape(-1, len(input_rows), *values.shape[1:]).mean(axis=0))


def _evaluate_forecast(members: Sequence[Predictions], index: int, split: str | None) -> Report:
    """Score each window whose horizon lies within the split."""
    first = members[0]
    target, steps = first.model.targets[index], first.dataset.steps
    assert target.attribute is not None and target.horizon is not None and steps is not None
    series = np.asarray(first.dataset.get_column(target.attribute.tensor))
    window = max(member.model.serving.window for member in members)
    origins = np.arange(window, len(steps) - target.horizon + 1)
    if split in SPLITS:
        in_split = _match_split_record(first.model, STEPS, {"step": steps}) == SPLITS.index(split)
        origins = origins[in_split[origins] & in_split[origins + target.horizon - 1]]
    if not len(origins):
        return {}
    shape = (-1, *target.attribute.shape)
    labels = np.stack([series[:, origin : origin + target.horizon] for origin in origins])
    edges, outputs = first.dataset.edges.get(target.set), []
    for member in members:
        name = member.model.targets[index].output
        values = np.stack([member.compute_outputs(origin)[name] for origin in origins.tolist()])
        if edges and edges.reverse_edge_index is not None:
            values = (values + values[:, edges.reverse_edge_index]) / 2
        outputs.append(values.reshape(shape))
    labels = labels.reshape(shape)
    is_labeled = ~np.isnan(labels).reshape(len(labels), -1).all(axis=1)
    if not is_labeled.any():
        return {}
    return _score_values([x[is_labeled] for x in outputs], labels[is_labeled], target.attribute)


def _score_classes(
    outputs: Sequence[Array], vocabularies: Sequence[Vocabulary], labels: Categories
) -> Report:
    names = tuple(dict.fromkeys(name for vocabulary in vocabularies for name in vocabulary.names))
    # Log-probabilities keep the order of scores that would saturate as probabilities.
    log_probabilities = np.full((len(labels.codes), len(names)), -np.inf)
    for logits, vocabulary in zip(outputs, vocabularies, strict=True):
        logits = logits.astype(np.float64)
        if logits.shape[1] == 1 and vocabulary.size == 2:
            logits = np.pad(logits, ((0, 0), (1, 0)))
        logits = logits[:, : len(vocabulary.names)]
        columns = [names.index(name) for name in vocabulary.names]
        log_probabilities[:, columns] = np.logaddexp(
            log_probabilities[:, columns], logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        )
    vocabulary = Vocabulary(names=names, size=len(names))
    codes, predicted = vocabulary.encode_labels(labels), log_probabilities.argmax(axis=1)
    unseen_classes = np.array(labels.names, object)[vocabulary.lookup_codes(labels) < 0]
    report: Report = metrics.compute_class_scores(predicted, codes)
    per_label = {}
    for code, name in enumerate((*names, *unseen_classes)):
        scores = log_probabilities[:, code] if code < len(names) else np.zeros(len(codes))
        if len(names) == 2 and code < 2:
            scores = scores - log_probabilities[:, 1 - code]
        per_label[name] = _score_binary_label(scores, predicted == code, codes == code)
    if len(names) == 2:
        report |= _average_metrics([per_label[names[1]]], "auc", "average_precision")
    else:
        report |= _average_metrics(list(per_label.values()), "average_precision")
    return report | {"row_count": len(codes), "per_label": per_label}


def _score_values(outputs: Sequence[Array], labels: Array, attribute: Attribute) -> Report:
    is_binary = attribute.kind == "bool"
    predicted = average_logits(outputs) if is_binary else np.mean(outputs, axis=0)
    labels = labels.reshape(len(labels), -1).astype(np.float64)
    predicted, names = predicted.reshape(labels.shape), attribute.columns
    if len(names) != labels.shape[1]:
        names = tuple(f"{attribute.name}_{index}" for index in range(labels.shape[1]))
    per_label = {}
    for name, x, y in zip(names, predicted.T, labels.T, strict=True):
        if (mask := ~np.isnan(y)).any():
            x, y = x[mask], y[mask]
            per_label[name] = (
                _score_binary_label(x, x > 0, y == 1)
                if is_binary
                else metrics.compute_regression_scores(x, y) | metrics.compute_r2(x, y)
            )
    report: Report
    if not is_binary:
        report = metrics.compute_regression_scores(predicted, labels)
    elif labels.shape[1] > 1:
        report = metrics.compute_multilabel_scores(predicted, labels)
    else:
        codes = (x[:, 0].astype(np.int64) for x in (predicted > 0, labels))
        report = metrics.compute_class_scores(*codes)
    report |= _average_metrics(list(per_label.values()), "auc", "average_precision", "r2")
    return report | {"row_count": len(labels)} | ({"per_label": per_label} if names[1:] else {})


def _score_binary_label(scores: Array, is_predicted: Mask, is_positive: Mask) -> Report:
    return {
        **metrics.compute_precision_and_recall(is_predicted, is_positive),
        **metrics.compute_auc(scores, is_positive),
        **metrics.compute_average_precision(scores, is_positive),
        "support": int(is_positive.sum()),
    }


def _average_metrics(reports: Sequence[Report], *names: str) -> Report:
    """Return the mean of each metric in `names` over the `reports` that define it."""
    values = {name: [report[name] for report in reports if name in report] for name in names}
    return {name: float(np.mean(x)) for name, x in values.items() if x}
