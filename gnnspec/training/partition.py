"""Assigns dataset rows to the train, validation and test splits, based on the spec's targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gnnspec.compiler.ir.program import Program
from gnnspec.core.schema import GLOBAL, Target
from gnnspec.core.settings import FoldSplit, PredefinedSplit, RandomSplit, Split, TimeSplit
from gnnspec.data import (
    SPLITS,
    Categories,
    DataError,
    Dataset,
    Edges,
    compute_scaffold_ids,
    parse_time,
)
from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.data.forecast_times import compute_edge_masks
from gnnspec.inference.split_records import STEPS, find_recorded_splits
from gnnspec.training import splits
from gnnspec.training.duplicates import find_duplicate_graphs, should_deduplicate_rows
from gnnspec.training.splits import NO_SPLIT, TEST, TRAIN, VAL, SplitIds

# Minimum graph count for a graph-level split. With fewer graphs, the rows within graphs are split.
_MIN_GRAPHS_FOR_GRAPH_SPLIT = 10
# Minimum training row count for deriving a validation split from the training split.
_MIN_ROWS_FOR_VALIDATION = 20
_NEW_LABELS_HELP = "if that run has seen none of the held-out labels, pass --new-labels"


@dataclass(frozen=True)
class Partition:
    sets: Mapping[str, SplitIds] = field(default_factory=dict)
    """Split assignments for each target set, and for `global` under a graph-level split."""
    steps: SplitIds | None = None
    """For a forecast, the split of each time step."""
    links: Mapping[str, Split] = field(default_factory=dict)
    """The split method of each link prediction edge set."""
    notes: tuple[str, ...] = ()

    @property
    def training_masks(self) -> dict[str, Mask]:
        # An unassigned link is never scored, but it is used for message passing in training.
        return {
            name: split_ids <= TRAIN if name in self.links else split_ids == TRAIN
            for name, split_ids in self.sets.items()
        }


def compute_pair_keys(edges: Edges) -> Indices:
    """Return an integer key per edge's node pair, ignoring direction within one node set."""
    first, second = edges.index
    if edges.source == edges.target:
        first, second = np.minimum(first, second), np.maximum(first, second)
    return np.asarray(first * (second.max(initial=0) + 1) + second)


def partition_dataset(
    program: Program, dataset: Dataset, seed: int, parent_run: Path | None = None
) -> Partition:
    """`parent_run` is the run whose weights training starts from."""
    if any(target.horizon for target in program.targets):
        steps = _split_steps(program.settings.split, dataset)
        notes = []
        if parent_run:
            is_seen = _require_recorded_splits(parent_run, dataset, STEPS) == TRAIN
            notes = _unassign_seen_rows(parent_run, "steps", steps, is_seen, steps != NO_SPLIT)
        # Statistics and vocabularies are fitted on the edges up to the last training step.
        masks = compute_edge_masks(dataset, int((steps == TRAIN).sum()) - 1)
        edge_splits = {
            n: np.where(mask, TRAIN, splits.TEST).astype(np.int8) for n, mask in masks.items()
        }
        return Partition(edge_splits, steps, notes=tuple(notes))
    splitter = _Splitter(program, dataset, seed, parent_run)
    links = {
        spec_target.set: splitter.resolve_method(spec_target.set)
        for spec_target in program.targets
        if spec_target.attribute is None
    }
    labelled_sets = dict.fromkeys(
        spec_target.set for spec_target in program.targets if spec_target.set not in links
    )
    sets = {name: splitter.split_set(name) for name in links}
    if not program.targets and dataset.graphs.count >= _MIN_GRAPHS_FOR_GRAPH_SPLIT:
        sets[GLOBAL] = splitter.split_set(GLOBAL)
    if labelled_sets and splitter.is_graph_level_split(list(labelled_sets)):
        graph_split_ids = sets[GLOBAL] = splitter.split_set(GLOBAL)
        sets |= {name: graph_split_ids[_get_graph_index(dataset, name)] for name in labelled_sets}
    else:
        sets |= {name: splitter.split_set(name) for name in labelled_sets}
    for target in program.targets:
        if not (_get_label_mask(dataset, target) & (sets[target.set] == TRAIN)).any():
            name = target.attribute.tensor if target.attribute else target.set
            raise DataError(f"the training split has no labelled rows of `{name}`")
    return Partition(sets, links=links, notes=tuple(splitter.notes))


def _require_recorded_splits(run: Path, dataset: Dataset, name: str) -> Array:
    if (recorded := find_recorded_splits(run, dataset, name)) is None:
        raise DataError(
            f"{run} has no record of its split that matches this data, so it may have been "
            f"trained on the held-out rows\nhelp: {_NEW_LABELS_HELP}"
        )
    return recorded


def _unassign_seen_rows(
    run: Path, subject: str, split_ids: SplitIds, is_seen: Mask, label_mask: Mask
) -> list[str]:
    """Remove the rows that `run` was trained on from the held-out splits. Returns notes."""
    is_seen = is_seen & label_mask & (split_ids > TRAIN)
    for split in np.unique(split_ids[is_seen]):
        if not (label_mask & ~is_seen & (split_ids == split)).any():
            raise DataError(
                f"{run} was trained on all `{SPLITS[split]}` {subject}\n"
                f"help: hold out other rows; or, {_NEW_LABELS_HELP}"
            )
    split_ids[is_seen] = NO_SPLIT
    note = f"{is_seen.sum():,} held-out {subject} are not scored, because {run} was trained on them"
    return [f"{note}; {_NEW_LABELS_HELP}"] if is_seen.any() else []


def _split_steps(split: Split | None, dataset: Dataset) -> SplitIds:
    split = split or TimeSplit()
    if not isinstance(split, TimeSplit):
        raise DataError(
            f"a forecast cannot use the split `{split.kind}`: it would leak future time steps\n"
            "help: write `split = time(val = 0.1, test = 0.2)`"
        )
    assert dataset.steps is not None
    if any(isinstance(boundary, str) or boundary >= 1 for boundary in (split.val, split.test)):
        times = np.array([parse_time(str(step)) for step in dataset.steps.to_pylist()])
    else:
        times = np.arange(len(dataset.steps), dtype=np.float64)
    return splits.assign_temporal_splits(times, split)


def _get_graph_index(dataset: Dataset, name: str) -> Indices:
    table = dataset.sets[name]
    if name == GLOBAL:
        return np.arange(table.count)
    return np.zeros(table.count, np.int64) if table.graph is None else table.graph


def _get_label_mask(dataset: Dataset, target: Target) -> Mask:
    table = dataset.sets[target.set]
    return (
        table.get_valid_mask(target.attribute.name)
        if target.attribute
        else np.ones(table.count, bool)
    )


class _Splitter:
    def __init__(
        self, program: Program, dataset: Dataset, seed: int, parent_run: Path | None
    ) -> None:
        self.parent_run = parent_run
        self.targets = program.targets
        self.settings = program.settings
        self.input_tensors = {input_spec.name for input_spec in program.interface.inputs}
        self.dataset = dataset
        self.seed = seed
        self.notes: list[str] = []

    def resolve_method(self, name: str) -> Split:
        table = self.dataset.sets[name]
        if self.settings.split:
            return self.settings.split
        if table.split is not None:
            return PredefinedSplit()
        # A random split of timed labels would train on rows that follow the test rows.
        if table.time is not None and (self._is_link_target(name) or self.dataset.is_causal):
            label_times = table.time[self._compute_label_mask(name)]
            if (label_times != label_times[:1]).any():
                return TimeSplit(test=0.1)
        return RandomSplit()

    def is_graph_level_split(self, labelled_sets: list[str]) -> bool:
        method = self.resolve_method(labelled_sets[0])
        if GLOBAL in labelled_sets or method.kind == "scaffold":
            return True
        graphs, rows = self.dataset.graphs, self.dataset.sets[labelled_sets[0]]
        if isinstance(self.settings.split, PredefinedSplit | None) and graphs.split is not None:
            return rows.split is None
        if isinstance(method, PredefinedSplit | TimeSplit):
            return method.kind == "time" and rows.time is None and graphs.time is not None
        return graphs.count >= _MIN_GRAPHS_FOR_GRAPH_SPLIT

    def split_set(self, name: str) -> SplitIds:
        table, method = self.dataset.sets[name], self.resolve_method(name)
        label_mask = self._compute_label_mask(name)
        match method:
            case PredefinedSplit(column=column):
                if table.split is None:
                    raise DataError(f"the table of `{name}` has no column `{column}` to split by")
                split_ids = table.split.copy()
                if (split_ids > TRAIN).any() and not (split_ids == TRAIN).any():
                    # The data lists only its held-out rows.
                    split_ids[split_ids == NO_SPLIT] = TRAIN
                split_ids = self._ensure_validation_split(name, split_ids, label_mask)
            case TimeSplit():
                times = self._get_timestamps(name, method.column, label_mask)
                split_ids = splits.assign_temporal_splits(times, method, label_mask)
            case _:
                split_ids = self._assign_splits(name, label_mask, method)
        if name == GLOBAL and isinstance(method, PredefinedSplit | TimeSplit):
            self._resolve_held_out_duplicates(split_ids, label_mask, method)
        if self.parent_run:
            self._apply_recorded_splits(self.parent_run, name, split_ids, method)
        return split_ids

    def _apply_recorded_splits(
        self, run: Path, name: str, split_ids: SplitIds, method: Split
    ) -> None:
        """Keep the rows that `run` was fitted on, and their duplicates, out of later splits."""
        recorded = _require_recorded_splits(run, self.dataset, name)
        keys, unrecorded_id = self._compute_duplicate_keys(name), TEST + 1
        groups = np.unique(keys, return_inverse=True)[1]
        earliest = np.full(len(groups), unrecorded_id, np.int8)
        np.minimum.at(earliest, groups[recorded >= 0], recorded[recorded >= 0])
        recorded = earliest[groups]
        if isinstance(method, RandomSplit) and method.kind != "scaffold":
            # A split that `method` does not request stays empty.
            recorded[(recorded == TEST) & (not method.test)] = unrecorded_id
            recorded[(recorded == VAL) & (not method.val)] = TRAIN
            is_kept = (recorded != unrecorded_id) & (split_ids != NO_SPLIT)
            split_ids[is_kept] = recorded[is_kept]
            if is_kept.any():
                self.notes.append(f"{is_kept.sum():,} rows of `{name}` keep their split in {run}")
            return
        if isinstance(method, PredefinedSplit):
            # Without a predefined validation split, derived validation rows keep their recorded
            # split.
            is_training = ~np.isin(np.asarray(self.dataset.sets[name].split), (VAL, TEST))
            is_training &= split_ids != NO_SPLIT
            if (split_ids[is_training] == VAL).any():
                is_kept = is_training & (recorded <= VAL)
                split_ids[is_kept] = recorded[is_kept]
        is_seen = recorded == TRAIN
        self.notes += _unassign_seen_rows(
            run, f"rows of `{name}`", split_ids, is_seen, self._compute_label_mask(name)
        )

    def _resolve_held_out_duplicates(
        self, split_ids: SplitIds, label_mask: Mask, method: Split
    ) -> None:
        """Report the graphs that duplicate a graph of an earlier split.

        Under a time split, the duplicates are removed from every split.
        """
        keys = self._compute_duplicate_keys(GLOBAL)
        is_assigned = label_mask & (split_ids != NO_SPLIT)
        first_split_ids = np.full(len(keys), TEST, np.int8)
        np.minimum.at(first_split_ids, keys[is_assigned], split_ids[is_assigned])
        is_repeat = is_assigned & (split_ids > first_split_ids[keys])
        if not is_repeat.any():
            return
        note = f"{is_repeat.sum()} held-out graphs are duplicates of graphs in an earlier split"
        if isinstance(method, TimeSplit):
            split_ids[is_repeat] = NO_SPLIT
            note += ", so they are not scored"
        self.notes.append(note)

    def _compute_duplicate_keys(self, name: str) -> Indices:
        """Return a key per row, equal for rows that may denote the same edge or graph."""
        table = self.dataset.sets[name]
        if name == GLOBAL:
            return find_duplicate_graphs(self.dataset, self.input_tensors)
        if isinstance(table, Edges):
            keys = compute_pair_keys(table)
            is_required = self._is_link_target(name) or table.source == table.target
            if is_required or should_deduplicate_rows(len(np.unique(keys)), table.count):
                return keys
        return np.arange(table.count)

    def _is_link_target(self, name: str) -> bool:
        return any(target.set == name and target.attribute is None for target in self.targets)

    def _compute_label_mask(self, name: str) -> Mask:
        # With no target, `minimize` applies to every row.
        label_mask = np.full(self.dataset.sets[name].count, not self.targets)
        for target in self.targets:
            if target.set == name:
                label_mask |= _get_label_mask(self.dataset, target)
            elif name == GLOBAL and target.attribute:
                label_mask[
                    _get_graph_index(self.dataset, target.set)[
                        _get_label_mask(self.dataset, target)
                    ]
                ] = True
        return label_mask

    def _get_timestamps(self, name: str, column: str, label_mask: Mask) -> Array:
        times = self.dataset.sets[name].time
        if times is None:
            raise DataError(f"the table of `{name}` has no column `{column}` to split by")
        if missing_count := int((np.isnan(times) & label_mask).sum()):
            raise DataError(
                f"cannot split `{name}` by `{column}`: {missing_count} values are missing"
            )
        return times

    def _ensure_validation_split(
        self, name: str, split_ids: SplitIds, label_mask: Mask
    ) -> SplitIds:
        training_mask = label_mask & (split_ids == TRAIN)
        needs_validation = (
            self.settings.select != "last" and not (label_mask & (split_ids == VAL)).any()
        )
        if needs_validation and training_mask.sum() >= _MIN_ROWS_FOR_VALIDATION:
            split_ids[self._assign_splits(name, training_mask, RandomSplit(test=0)) == VAL] = VAL
            self.notes.append(
                f"`{name}` has no `{SPLITS[VAL]}` rows, "
                "so 10% of its training rows are used for validation"
            )
        return split_ids

    def _assign_splits(
        self, name: str, row_mask: Mask, method: RandomSplit | FoldSplit
    ) -> SplitIds:
        """Split the rows in `row_mask`. Duplicates share a split."""
        split_ids = np.full(self.dataset.sets[name].count, NO_SPLIT, np.int8)
        rng = np.random.default_rng(self.seed if method.seed is None else method.seed)
        if isinstance(method, RandomSplit) and method.kind == "scaffold":
            split_ids[row_mask] = self._assign_scaffold_splits(name, row_mask, method, rng)
            return split_ids
        _, first, group_index = np.unique(
            self._compute_duplicate_keys(name)[row_mask], return_index=True, return_inverse=True
        )
        strata = self._compute_strata(name)[row_mask][first]
        if isinstance(method, FoldSplit):
            group_split_ids = splits.assign_fold_splits(strata, method, self.seed)
        elif method.stratify:
            group_split_ids = splits.assign_random_splits(strata, method, rng)
        else:
            # Per-row random priorities keep the split stable when duplicate groups change.
            group_split_ids = splits.assign_priority_splits(
                rng.random(len(group_index))[first], method
            )
        split_ids[row_mask] = group_split_ids[group_index]
        return split_ids

    def _assign_scaffold_splits(
        self, name: str, row_mask: Mask, method: RandomSplit, rng: np.random.Generator
    ) -> SplitIds:
        if self.dataset.smiles is None or name != GLOBAL:
            raise DataError("`split = scaffold(...)` requires a table of SMILES")
        scaffold_ids = compute_scaffold_ids(self.dataset.smiles)[row_mask]
        split_ids = splits.assign_group_splits(scaffold_ids, method, rng)
        if (method.val or method.test) and (split_ids == TRAIN).all():
            raise DataError(
                "`split = scaffold(...)` yields no held-out rows: the molecules are all acyclic, "
                "or share one scaffold\nhelp: write `split = random()`"
            )
        if method.val and not (split_ids == VAL).any():
            self.notes.append("there are only 2 scaffolds, so there is no validation split")
        return split_ids

    def _compute_strata(self, name: str) -> Indices:
        for target in self.targets:
            if target.set == name and target.attribute:
                column = self.dataset.get_column(target.attribute.tensor)
                if isinstance(column, Categories):
                    return column.codes
                if target.attribute.kind == "bool" and target.attribute.shape == (1,):
                    return np.asarray(column[:, 0] == 1, np.int64)
        return np.zeros(self.dataset.sets[name].count, np.int64)
