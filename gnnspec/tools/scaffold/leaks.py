"""Searches every set for columns that are derived from a target, using only training labels.

The training rows are joined along references to the rows of other sets. Each join is sampled, so
the cost is linear in the table sizes and in the number of columns.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gnnspec.data.cells import MISSING
from gnnspec.data.dataset import Array, Categories, Indices
from gnnspec.data.table import normalize_name
from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.dependence import (
    MAX_FORMULA_COLUMNS,
    Dependence,
    find_affine_columns,
    find_formula_terms,
    measure_dependence,
    prefilter_columns,
)
from gnnspec.tools.scaffold.inferred_schema import InferredEdgeSet, InferredSchema, InferredSet
from gnnspec.tools.scaffold.references import Reference, find_endpoint_rows, list_references

_MAX_ROWS = 4096
_MIN_SCREENING_ROWS = 512
_MAX_SCREENING_ELEMENTS = 2_000_000
_MAX_COUNTED_CLASSES = 10
_MAX_AGGREGATE_COLUMNS = 256
_EXHAUSTIVE_DEPTH = 2
"""Joins up to this depth are searched exhaustively. Depth 2 covers node -> edge -> node."""
_MAX_JOINS = 100
"""Deeper joins are searched breadth-first, up to this total join count."""


@dataclass(frozen=True)
class ColumnLocation:
    set: InferredSet
    column: str
    component: int | None = None
    """The index within a vector column."""

    @property
    def display_name(self) -> str:
        return self.column if self.component is None else f"{self.column}[{self.component}]"


@dataclass
class Leaks:
    """Each mapping's values are the names of targets."""

    copies: dict[ColumnLocation, str] = field(default_factory=dict)
    edge_sets: dict[InferredEdgeSet, str] = field(default_factory=dict)
    """The edge sets that connect each node to a node for its class, or list the rows of a class."""
    determinants: dict[ColumnLocation, str] = field(default_factory=dict)
    """The columns that determine a target. Each is either a leak or a highly predictive feature."""


@dataclass(frozen=True)
class _Join:
    """Pairs each of `label_rows` of the labelled set with one of `rows` of `set`."""

    set: InferredSet
    rows: Indices
    label_rows: Indices
    path: tuple[Reference, ...] = ()

    def take_pairs(self, selection: Array) -> "_Join":
        return _Join(self.set, self.rows[selection], self.label_rows[selection], self.path)

    def sample_pairs(self) -> "_Join":
        """Return at most `_MAX_ROWS` pairs, in random order."""
        rng, count = np.random.default_rng(0), len(self.rows)
        return self.take_pairs(rng.choice(count, min(count, _MAX_ROWS), replace=False))


@dataclass(frozen=True)
class _Labels:
    """One scalar component of a target, for each table row."""

    name: str
    values: Array
    is_class: bool
    is_derived: bool = False
    """Whether `values` is derived from several labels. If so, only copies of `values` are leaks."""


def find_leaks(schema: InferredSchema, training_rows: Mapping[InferredSet, Indices]) -> Leaks:
    leaks, references = Leaks(), list(list_references(schema))
    for labelled_set, rows in training_rows.items():
        targets = [
            labels
            for target in labelled_set.targets
            for labels in _read_labels(labelled_set, target)
        ]
        combinations = _combine_labels(targets)
        for join in _list_joins(_Join(labelled_set, rows, rows), references):
            blocks = _gather_columns(join)
            for labels in (*targets, *combinations):
                _detect_column_leaks(join, blocks, labels, leaks)
            for labels in targets:
                _detect_endpoint_leaks(join, labels, leaks)
        _detect_formula_leaks(_Join(labelled_set, rows, rows).sample_pairs(), targets, leaks)
        _detect_aggregate_leaks(labelled_set, rows, references, targets, leaks)
        for edges in schema.edges:
            _detect_incidence_leaks(edges, labelled_set, rows, references, targets, leaks)
            if edges.source is edges.target is labelled_set and edges.candidate_columns:
                _detect_label_pair_leaks(edges, rows, targets, leaks)
    return leaks


def _read_labels(inferred_set: InferredSet, target: InferredAttribute) -> Iterator[_Labels]:
    for name in target.columns:
        values = inferred_set.columns[name]
        if isinstance(values, Categories):
            yield _Labels(name, np.where(values.codes < 0, np.nan, values.codes), True)
        elif target.is_class and values.shape[1] > 1:
            yield _Labels(name, values.argmax(axis=1).astype(np.float64), True)
        else:
            is_class = not target.type.startswith("float")
            yield from (_Labels(name, column.astype(np.float64), is_class) for column in values.T)


def _combine_labels(targets: Sequence[_Labels]) -> list[_Labels]:
    """Return the functions of several targets that tables often store, such as a count or norm."""
    combinations = []
    for is_class in (True, False):
        if len(group := [labels for labels in targets if labels.is_class == is_class]) < 2:
            continue
        values = np.column_stack([labels.values for labels in group])
        name = group[0].name
        results = [values.sum(axis=1)]
        if is_class:
            patterns = np.unique(np.nan_to_num(values), axis=0, return_inverse=True)[1]
            results.append(np.where(np.isnan(results[0]), np.nan, patterns))
        else:
            with np.errstate(all="ignore"):
                results += [np.square(values).sum(axis=1), values.prod(axis=1)]
                results += [values.max(axis=1), values.min(axis=1)]
                results += [values[:, 0] - values[:, 1], values[:, 0] / values[:, 1]]
            results = [np.where(np.isfinite(result), result, np.nan) for result in results]
            largest = np.where(np.isnan(results[0]), np.nan, values.argmax(axis=1))
            combinations.append(_Labels(name, largest, True, True))
        combinations += (_Labels(name, result, is_class, True) for result in results)
    return combinations


def _list_joins(start: _Join, references: Sequence[Reference]) -> Iterator[_Join]:
    """Yield the joins along the paths from `start` that use each reference at most once."""
    queue, join_count = deque([start.sample_pairs()]), 1
    while queue:
        yield (join := queue.popleft())
        for reference in references:
            if reference in join.path or (
                len(join.path) >= _EXHAUSTIVE_DEPTH and join_count >= _MAX_JOINS
            ):
                continue
            path, parent_rows = (*join.path, reference), reference.parent_rows
            if reference.child is join.set:
                result = _Join(reference.parent, parent_rows[join.rows], join.label_rows, path)
            elif reference.parent is join.set:
                label_rows = np.full(join.set.row_count + 1, -1)
                label_rows[join.rows] = join.label_rows
                child_rows = np.arange(len(parent_rows))
                result = _Join(reference.child, child_rows, label_rows[parent_rows], path)
            else:
                continue
            result = result.take_pairs((result.rows >= 0) & (result.label_rows >= 0))
            if len(result.rows):
                queue.append(result.sample_pairs())
                join_count += 1


@dataclass(frozen=True)
class _Block:
    """Columns or vector components, with a row for each pair of a join."""

    locations: list[ColumnLocation]
    values: Array
    is_categorical: Array


def _gather_columns(join: _Join) -> list[_Block]:
    blocks = []
    scalars: list[tuple[ColumnLocation, Array, bool]] = []
    for name in join.set.candidate_columns:
        column = join.set.columns[name][join.rows]
        if isinstance(column, Categories) or column.shape[1] == 1:
            scalars += (
                (ColumnLocation(join.set, name), values, isinstance(column, Categories))
                for values in _list_float_encodings(column)
            )
        else:
            locations = [ColumnLocation(join.set, name, i) for i in range(column.shape[1])]
            blocks.append(_Block(locations, column, np.zeros(len(locations), bool)))
    if scalars:
        scalar_locations, columns, are_categorical = zip(*scalars, strict=True)
        blocks.append(
            _Block(list(scalar_locations), np.column_stack(columns), np.array(are_categorical))
        )
    return blocks


def _list_float_encodings(column: Array | Categories) -> list[Array]:
    """Return `column` as floats, and again with NaN for a placeholder: 0, -1 or `unknown`."""
    if isinstance(column, Categories):
        values = np.where(column.codes < 0, np.nan, column.codes)
        is_marker = np.array([*(name.lower() in MISSING for name in column.names), False])
        is_placeholder = is_marker[column.codes]
    else:
        values = column[:, 0].astype(np.float64)
        minimum = np.fmin.reduce(values, initial=0)
        is_placeholder = values == (minimum if (values == minimum).sum() > 1 else 0)
    if (is_missing := np.isnan(values)).any() and len(np.unique(values)) == 2:
        return [is_missing.astype(np.float64)]
    if is_placeholder.sum() < 2:
        return [values]
    return [values, np.where(is_placeholder, np.nan, values)]


def _detect_column_leaks(join: _Join, blocks: list[_Block], labels: _Labels, leaks: Leaks) -> None:
    label_values = labels.values[join.label_rows]
    order = _sort_pairs_by_label(join, labels)
    test_count = sum(len(block.locations) for block in blocks)
    dependences: dict[ColumnLocation, Dependence] = {}
    for block in blocks:
        screening_row_count = max(_MIN_SCREENING_ROWS, _MAX_SCREENING_ELEMENTS // test_count)
        # The pairs are shuffled, so a prefix is a random sample.
        sample = np.sort(order)[:screening_row_count]
        dtype = np.result_type(block.values, np.float32)
        with np.errstate(all="ignore"):
            is_candidate = block.is_categorical | prefilter_columns(
                block.values[sample].astype(dtype), label_values[sample], labels.is_class
            )
        if block.locations[0].component is None:
            is_candidate |= [_has_target_stem(x.column, labels.name) for x in block.locations]
        for index in np.flatnonzero(is_candidate):
            values, location = block.values[:, index].astype(np.float64), block.locations[index]
            dependence = _measure_column_dependence(
                join, order, values, block.is_categorical[index], labels, test_count
            )
            dependences[location] = max(dependence, dependences.get(location, dependence))
    # The one-hot column of a rare class is inconclusive by itself.
    has_copy = Dependence.COPY in dependences.values()
    for location, dependence in dependences.items():
        if dependence is Dependence.COPY:
            leaks.copies.setdefault(location, labels.name)
        elif dependence is Dependence.NONE or labels.is_derived:
            continue
        elif dependence is Dependence.DETERMINES_TARGET:
            leaks.determinants.setdefault(location, labels.name)
        elif has_copy or _has_target_stem(location.column, labels.name):
            leaks.copies.setdefault(location, labels.name)


def _measure_column_dependence(
    join: _Join,
    order: Indices,
    values: Array,
    is_categorical: bool,
    labels: _Labels,
    test_count: int,
) -> Dependence:
    def measure_pairs(pairs: Indices) -> Dependence:
        label_values = labels.values[join.label_rows[pairs]]
        return measure_dependence(
            values[pairs], label_values, labels.is_class, is_categorical, test_count
        )

    pairs = _select_independent_pairs(join, order, np.isnan(values))
    dependence = measure_pairs(pairs)
    # If labels are constant per joined row, any column that identifies that row determines them.
    # Such a column is tested on one pair per distinct joined row.
    first_pairs = pairs[np.sort(np.unique(join.rows[pairs], return_index=True)[1])]
    is_shared = 2 * len(first_pairs) <= len(pairs)
    if dependence and is_shared and 2 * len(np.unique(values[pairs])) > len(first_pairs):
        return measure_pairs(first_pairs)
    return dependence


def _detect_aggregate_leaks(
    labelled_set: InferredSet,
    rows: Indices,
    references: Sequence[Reference],
    targets: Sequence[_Labels],
    leaks: Leaks,
) -> None:
    """Detect a sum or mean of the labels adjacent to a row, such as a shop's fraud rate.

    Only the groups that consist of training rows can be compared.
    """
    is_training = np.zeros(labelled_set.row_count + 1, bool)
    is_training[rows] = True
    for group_set, groups, members in _list_groupings(labelled_set, references):
        if len(group_set.candidate_columns) > _MAX_AGGREGATE_COLUMNS:
            continue
        groups, members = groups[groups >= 0], members[groups >= 0]
        sizes = np.bincount(groups, minlength=group_set.row_count)
        training_sizes = np.bincount(groups, is_training[members], len(sizes))
        complete_rows = np.flatnonzero((sizes > 0) & (training_sizes == sizes))
        if not (sizes[complete_rows] > 1).any():
            continue
        join = _Join(group_set, complete_rows, complete_rows).sample_pairs()
        blocks = [x for x in _gather_columns(join) if len(x.locations) <= _MAX_AGGREGATE_COLUMNS]
        for labels in targets if blocks else ():
            member_labels = np.where(is_training[members], labels.values[members], np.nan)
            for summand in _list_summands(member_labels, labels.is_class):
                sums = np.bincount(groups, summand, len(sizes))
                for values in (sums, sums / np.maximum(sizes, 1)):
                    _detect_affine_leaks(join, blocks, replace(labels, values=values), sizes, leaks)


def _list_summands(values: Array, is_class: bool) -> list[Array]:
    """Return the labels `values` as numbers: an indicator for each class, or the values."""
    classes = np.unique(values[~np.isnan(values)])[:_MAX_COUNTED_CLASSES]
    return (
        [np.where(np.isnan(values), np.nan, values == x) for x in classes] if is_class else [values]
    )


def _detect_affine_leaks(
    join: _Join, blocks: list[_Block], aggregate: _Labels, sizes: Array, leaks: Leaks
) -> None:
    """Detect the columns that are an affine function of `aggregate`, unless they are `sizes`."""
    expected = aggregate.values[join.rows]
    for block in blocks:
        for index in np.flatnonzero(
            find_affine_columns(block.values, expected)
            & ~find_affine_columns(block.values, sizes[join.rows])
        ):
            leaks.copies.setdefault(block.locations[index], aggregate.name)


def _list_groupings(
    labelled_set: InferredSet, references: Sequence[Reference]
) -> Iterator[tuple[InferredSet, Indices, Indices]]:
    """Yield each adjacent set, with its row indices and the paired rows of `labelled_set`."""
    for member in references:
        if member.child is labelled_set:
            yield member.parent, member.parent_rows, np.arange(len(member.parent_rows))
        if member.parent is not labelled_set or not isinstance(member.child, InferredEdgeSet):
            continue
        for group in references:
            if group.child is member.child and group is not member:
                yield group.parent, group.parent_rows, member.parent_rows
                if group.parent is labelled_set:
                    both = np.stack([group.parent_rows, member.parent_rows])
                    yield labelled_set, both.ravel(), both[::-1].ravel()


def _detect_endpoint_leaks(join: _Join, labels: _Labels, leaks: Leaks) -> None:
    """Detect an edge set from the labelled nodes to another node set that lists the classes."""
    if len(join.path) != _EXHAUSTIVE_DEPTH or not labels.is_class:
        return
    first, second = join.path
    edges = first.child
    if not isinstance(edges, InferredEdgeSet) or second.child is not edges or edges.targets:
        return
    if {first.parent, second.parent} != {edges.source, edges.target} or first.parent is join.set:
        return
    order = _sort_pairs_by_label(join, labels)
    values, label_values = join.rows[order].astype(np.float64), labels.values[join.label_rows]
    if measure_dependence(values, label_values[order], True, True, 1) is Dependence.COPY:
        leaks.edge_sets.setdefault(edges, labels.name)


def _detect_incidence_leaks(
    edges: InferredEdgeSet,
    labelled_set: InferredSet,
    rows: Indices,
    references: Sequence[Reference],
    targets: Sequence[_Labels],
    leaks: Leaks,
) -> None:
    """Detect an edge set that lists exactly the rows of a class, as cancellations do for churn."""
    masks = [
        np.bincount(x.parent_rows + 1, minlength=labelled_set.row_count + 1)[1:] > 0
        for x in references
        if x.child is edges and x.parent is labelled_set and not edges.targets
    ]
    for labels in (labels for labels in targets if labels.is_class and masks):
        ordered = rows[_sort_pairs_by_label(_Join(labelled_set, rows, rows), labels)]
        for mask in (*masks, np.any(masks, axis=0)):
            values, label_values = mask[ordered].astype(np.float64), labels.values[ordered]
            if (
                measure_dependence(values, label_values, True, True, len(references))
                is Dependence.COPY
            ):
                leaks.edge_sets.setdefault(edges, labels.name)


def _detect_formula_leaks(join: _Join, targets: Sequence[_Labels], leaks: Leaks) -> None:
    """Detect the exact sums and products among the targets and their own table's columns."""
    columns = {
        location: column[join.rows, index].astype(np.float64)
        for name in join.set.candidate_columns
        if not isinstance(column := join.set.columns[name], Categories)
        and column.shape[1] <= MAX_FORMULA_COLUMNS
        for index in range(column.shape[1])
        if (location := ColumnLocation(join.set, name, index if column.shape[1] > 1 else None))
        not in leaks.copies
    }
    if not 0 < len(columns) <= MAX_FORMULA_COLUMNS:
        return
    locations, values = list(columns), np.column_stack(list(columns.values()))
    label_values = np.column_stack([labels.values[join.rows] for labels in targets])
    for labels, column in zip(targets, label_values.T, strict=True):
        for results in _list_summands(column, labels.is_class):
            terms = [locations[index] for index in find_formula_terms(values, results)]
            # Without `price_per_area`, `area` no longer determines `price`.
            copies = [x for x in terms if _has_target_stem(x.column, labels.name)]
            for location in copies or terms:
                (leaks.copies if copies else leaks.determinants).setdefault(location, labels.name)
    for location, results in columns.items() if len(targets) > 1 else ():
        if target_indices := find_formula_terms(label_values, results):
            leaks.copies.setdefault(location, targets[target_indices[0]].name)


def _detect_label_pair_leaks(
    edges: InferredEdgeSet, training_rows: Indices, targets: Sequence[_Labels], leaks: Leaks
) -> None:
    """Detect edge columns that combine the labels of both endpoints, such as `same_class`."""
    endpoint_rows = np.stack([find_endpoint_rows(edges, side) for side in range(2)])
    rows = np.flatnonzero(np.isin(endpoint_rows, training_rows).all(axis=0))
    if not len(rows):
        return
    join = _Join(edges, rows, rows).sample_pairs()
    blocks = _gather_columns(join)
    for labels in targets:
        source, target = labels.values[endpoint_rows]
        if labels.is_class:
            span = np.nanmax(labels.values[training_rows]) - np.nanmin(labels.values[training_rows])
            combinations = [source * (span + 1) + target, np.sign(np.abs(source - target))]
        else:
            combinations = [source + target, source - target, source * target]
        for values in combinations:
            _detect_column_leaks(
                join, blocks, replace(labels, values=values, is_derived=True), leaks
            )


def _sort_pairs_by_label(join: _Join, labels: _Labels) -> Indices:
    """Return the indices of the pairs that have a label, in ascending label order."""
    values = labels.values[join.label_rows]
    return np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]


def _select_independent_pairs(join: _Join, order: Indices, is_missing: Array) -> Indices:
    """Filter `order` to one pair per label, preferring a pair that has a value."""
    valid_first_order = np.argsort(is_missing, kind="stable")
    is_selected = np.zeros(len(valid_first_order), bool)
    is_selected[
        valid_first_order[np.unique(join.label_rows[valid_first_order], return_index=True)[1]]
    ] = True
    return order[is_selected[order]]


def _has_target_stem(column: str, target: str) -> bool:
    """Whether `column` has the stem of `target`, as `churn_reason` has that of `is_churned`."""
    stem = normalize_name(re.sub(r"(?i)^(is|has)[\W_]|(?<=\w{4})(ed|(?<!s)s)$", "", target))
    if len(stem) > 2:
        return stem in normalize_name(column)
    return stem in re.split(r"[\W_]+", column.casefold())
