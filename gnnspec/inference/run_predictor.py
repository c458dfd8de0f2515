"""The prediction path that the command line, Python and HTTP share."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any

import pyarrow as pa

from gnnspec.core.schema import GLOBAL
from gnnspec.data.dataset import Indices
from gnnspec.data.table import Table
from gnnspec.data.task_files import attach_task
from gnnspec.errors import GnnspecError
from gnnspec.inference import molecule_chunks
from gnnspec.inference.ensemble import check_same_targets, combine_tables
from gnnspec.inference.predict import Predictions
from gnnspec.inference.run_directory import list_member_runs
from gnnspec.inference.selection import open_id_table
from gnnspec.inference.trained_model import TrainedModel

Runs = str | PathLike[str] | Sequence[str | PathLike[str]]
"""A run directory, an ONNX file, an ensemble directory, or a list of these."""


def _emit_warning(note: str) -> None:
    warnings.warn(note, skip_file_prefixes=(str(Path(__file__).parent),), stacklevel=2)


class RunPredictor:
    """One or more opened runs, and optionally a loaded graph. Thread-safe.

    `data` is the default of `predict` and `evaluate`. `embeddings` adds embedding columns to
    predictions. `threads` limits the threads of one model call. `on_note` receives each warning
    about the data, and `on_read` the paths of the files that were read.
    """

    def __init__(
        self,
        run: Runs,
        data: object = None,
        *,
        task: Any = None,
        embeddings: bool = False,
        threads: int | None = None,
        on_note: Callable[[str], None] = _emit_warning,
        on_read: Callable[[list[Path]], None] = lambda paths: None,
    ) -> None:
        runs = [run] if isinstance(run, str | PathLike) else run
        paths = [member for path in runs for member in list_member_runs(Path(path))]
        if not paths:
            raise GnnspecError("`run` is an empty list")
        if embeddings and paths[1:]:
            raise GnnspecError("the embeddings of different runs are not comparable; pass one run")
        self.models = [TrainedModel(path, threads) for path in paths]
        check_same_targets(self.models)
        self.has_embeddings = embeddings
        if embeddings:
            self.models = [self.models[0].copy_with_embeddings()]
        self._on_note, self._on_read, self._lock = on_note, on_read, RLock()
        self._data, self._task = data, task
        self.members = None if data is None else self.load_members(self._open_data(data, task))
        """The loaded graph of each run."""

    def predict(self, data: object = None, **options: Any) -> pa.Table:
        """Return the first table of `predict_tables`, which is that of the first target."""
        if not (tables := self.predict_tables(data, **options)):
            raise GnnspecError("the model has no output on a node set, an edge set or `global`")
        return next(iter(tables.values()))

    def predict_tables(
        self,
        data: object = None,
        *,
        ids: Any = None,
        task: Any = None,
        top: int | None = None,
        pairs: str | PathLike[str] | None = None,
    ) -> dict[str, pa.Table]:
        """Return a table for each set that has outputs. `ids` selects rows, in its own order."""
        if top is not None and top < 1:
            raise GnnspecError(f"`top` must be at least 1, not {top}")
        id_table = None if ids is None else open_id_table(ids)
        with self._lock:
            if data is None and task is None and self.members:
                members = self.members
            else:
                data = self._open_data(data, task)
                if ids is None and not (top or pairs):
                    table = molecule_chunks.open_large_molecule_table(data, self.models[0])
                    if table:
                        return {GLOBAL: self._predict_molecule_chunks(table)}
                members = self.load_members(data)
            rows = None
            if id_table is not None:
                rows = [member.row_selector.find_input_rows(id_table) for member in members]
            return build_ensemble_tables(members, rows, top, Path(pairs) if pairs else None)

    def evaluate(
        self, data: object = None, *, task: Any = None, split: str | None = None
    ) -> dict[str, Any]:
        """Return the metrics on the test rows of `data`, or on all rows if it has no split."""
        from gnnspec.inference.evaluation import evaluate_members, read_labeled_dataset

        with self._lock:
            data = self._open_data(data, task)
            members = [
                Predictions(model, read_labeled_dataset(model, data)) for model in self.models
            ]
            self._record_inputs(members)
            return evaluate_members(members, split)

    def load_members(self, data: object) -> list[Predictions]:
        members = load_members(self.models, data)
        self._record_inputs(members)
        return members

    def _open_data(self, data: object, task: Any) -> object:
        if data is None:
            data, task = self._data, self._task if task is None else task
        if data is None:
            raise GnnspecError("`data` is required, since none was passed at load time")
        return attach_task(molecule_chunks.convert_smiles_to_table(data, self.models[0]), task)

    def _record_inputs(self, members: Sequence[Predictions]) -> None:
        self._on_read([file for member in members for file in member.files])
        self._report_notes(note for member in members for note in member.notes)

    def _report_notes(self, notes: Iterable[str]) -> None:
        for note in dict.fromkeys(notes):
            self._on_note(note)

    def _predict_molecule_chunks(self, table: Table) -> pa.Table:
        notes: list[str] = []

        def predict_chunk(chunk: Table) -> pa.Table:
            members = load_members(self.models, chunk)
            notes.extend(note for member in members for note in member.notes)
            self._on_read(members[0].files)
            return build_ensemble_tables(members)[GLOBAL]

        result = molecule_chunks.predict_table_chunks(table, predict_chunk)
        self._report_notes(notes)
        return result


def load_members(models: Sequence[TrainedModel], data: object) -> list[Predictions]:
    """Load `data` for each model; models with equal reader settings share one dataset.

    A `Table` is read as a table of molecules.
    """

    def get_reader_key(model: TrainedModel) -> object:
        settings = model.serving.model_dump(exclude={"encoding"})
        return model.schema, model.interface, model.encoding.binding, settings

    members: list[Predictions] = []
    for model in models:
        if members and get_reader_key(model) == get_reader_key(models[0]):
            source: object = members[0].dataset
        else:
            source = (
                molecule_chunks.featurize_table(data, model) if isinstance(data, Table) else data
            )
        members.append(Predictions(model, source))
    return members


def build_ensemble_tables(
    members: Sequence[Predictions],
    input_rows: Sequence[Indices] | None = None,
    top_k: int | None = None,
    pairs: Path | None = None,
) -> dict[str, pa.Table]:
    """`input_rows` has the selected rows of each member."""
    member_tables = [
        member.build_tables(top_k, pairs, input_rows[index] if input_rows else None, members)
        for index, member in enumerate(members)
    ]
    if len(members) == 1:
        return member_tables[0]
    sets = members[0].dataset.sets
    return {
        name: combine_tables(
            [tables[name] for tables in member_tables],
            {*sets[name.partition(".")[0]].keys, "step", "rank", "relation"},
        )
        for name in member_tables[0]
        if all(name in tables for tables in member_tables)
    }


def predict(run: Runs, data: object, *, embeddings: bool = False, **options: Any) -> pa.Table:
    """Predict like `gnnspec predict`. `options` are `ids`, `task`, `top` and `pairs`."""
    return RunPredictor(run, embeddings=embeddings).predict(data, **options)


def evaluate(
    run: Runs, data: object, *, task: Any = None, split: str | None = None
) -> dict[str, Any]:
    """Return the metrics that `gnnspec evaluate` writes."""
    return RunPredictor(run).evaluate(data, task=task, split=split)
