"""Hyperparameter search with Optuna within a time budget. The test split is never evaluated."""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gnnspec.compiler.frontend.syntax.parser import read_source
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import SpecError
from gnnspec.core.filesystem import write_atomically
from gnnspec.core.schema import Record
from gnnspec.errors import GnnspecError, require_extra
from gnnspec.inference.records import Epoch, parse_record
from gnnspec.inference.run_directory import write_text
from gnnspec.training.metrics import compute_minimization_score
from gnnspec.training.progress import Progress
from gnnspec.training.run import compute_data_digest
from gnnspec.training.search_space import Parameters, SearchSpace
from gnnspec.training.setup import TrainingSetup, build_training_setup, check_trainable
from gnnspec.training.splits import VAL
from gnnspec.training.sweep import DatasetCache

if TYPE_CHECKING:
    import optuna

_SEARCH_FRACTION = 0.75
"""Budget fraction for the search. The remainder retrains the best trials with other seeds."""
_FINALIST_COUNT = 3
_MAX_SEED_COUNT = 5
_TRIAL_TIMEOUT_FRACTION = 0.15
_STARTUP_TRIAL_COUNT = 5
_PRUNING_INTERVAL_COUNT = 20
"""The number of pruning decisions over the default spec's `epochs`."""
_PRUNING_WARMUP_INTERVAL_COUNT = 2
_SMOOTHING_FRACTION = 0.05
"""Half-width of the score's averaging window, as a fraction of the trial's epoch count."""
_MAX_CONSECUTIVE_DUPLICATES = 100
_FIXED_SETTINGS = ("split", "causal", "top_k", "select")
"""Settings that change the definition of the validation score."""


class TrialRecord(Record):
    parameters: dict[str, str | int | float]
    state: Literal["complete", "pruned", "failed"]
    scores: tuple[float, ...] = ()
    """The validation metric for each seed."""
    curve: dict[int, float] = Field(default_factory=dict)
    """By epoch, the best minimization score so far with the first seed."""
    seconds: float = 0


class StudyRecord(Record):
    metric: str = ""
    trials: tuple[TrialRecord, ...] = ()

    def rank_trials(self) -> list[TrialRecord]:
        """Return the complete trials, best first."""
        return sorted(
            (trial for trial in self.trials if trial.state == "complete"),
            key=lambda trial: compute_minimization_score(self.metric, fmean(trial.scores)),
        )

    def select_trial(self) -> TrialRecord | None:
        """Return the best trial among those with the most seeds, to limit selection bias."""
        return max(self.rank_trials(), key=lambda trial: len(trial.scores), default=None)


class _TrialLog(Record):
    format: Literal[1] = 1
    studies: dict[str, StudyRecord] = Field(default_factory=dict)
    """Keyed by a digest of the search space, the data and the seed."""


@dataclass(frozen=True)
class TuningResult:
    study: StudyRecord
    best: TrialRecord
    defaults: Parameters


def get_trial_log_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.trials.json")


def tune_spec(
    spec: Path,
    data: object,
    output: Path,
    minutes: float,
    progress: Progress,
    *,
    seed: int = 0,
    max_trials: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> TuningResult:
    """Search the ranges of `spec`, and write a spec with the best values to `output`."""
    if not 0 < minutes < math.inf:
        raise GnnspecError(f"--minutes must be a positive number, not {minutes}")
    deadline = time.monotonic() + 60 * minutes
    require_extra("optuna", "tune", "`tune`")
    program = check_trainable(spec, {})
    space = SearchSpace.from_program(program)
    if not space.ranges:
        raise GnnspecError(f"{spec} has no tunable parameter\nhelp: mark a range with `tune(...)`")
    _check_output(program, space, output, overwrite)
    original = spec.read_bytes()
    with progress:
        search = _Search(program, space, data, get_trial_log_path(output), seed, device, progress)
        search.run_trials(deadline, max_trials)
        search.retrain_best_trials(deadline)
    if (best := search.record.select_trial()) is None:
        raise GnnspecError("no trial completed\nhelp: increase --minutes, or narrow the ranges")
    # Repeat the check, since `output` may have changed during the search.
    _check_output(program, space, output, overwrite)
    with write_atomically(output) as path:
        newline = "\r\n" if b"\r\n" in original else "\n"
        path.write_text(space.format_spec(best.parameters), encoding="utf-8", newline=newline)
    return TuningResult(search.record, best, space.defaults)


def smooth_selected_score(epochs: Sequence[Epoch], best_epoch: int, metric: str) -> float | None:
    """Average the validation `metric` around the 1-based `best_epoch`.

    The value at `best_epoch` alone is a maximum, which favors the trial with the noisiest curve.
    """
    radius = int(_SMOOTHING_FRACTION * len(epochs))
    window = epochs[max(best_epoch - 1 - radius, 0) : best_epoch + radius] if best_epoch else ()
    values = [epoch.val[metric] for epoch in window if metric in epoch.val]
    return fmean(values) if values else None


def _check_output(program: Program, space: SearchSpace, output: Path, overwrite: bool) -> None:
    spec, *imports = program.sources.values()
    has_local_imports = any(not source.is_library for source in imports)
    if has_local_imports and output.resolve().parent != spec.path.resolve().parent:
        raise GnnspecError(f"{spec.path} imports local files, so -o must be in its directory")
    if overwrite or not output.exists():
        return
    try:
        existing = read_source(output)
        if (
            existing.text == spec.text
            or SearchSpace.from_source(existing).template == space.template
        ):
            return
    except SpecError:
        pass
    raise GnnspecError(
        f"{output} exists, and differs from {spec.path} in more than the tuned values\n"
        "help: pass another path to -o, or --overwrite"
    )


class _Search:
    def __init__(
        self,
        program: Program,
        space: SearchSpace,
        data: object,
        log_path: Path,
        seed: int,
        device: str | None,
        progress: Progress,
    ) -> None:
        self._program, self._space, self._log_path = program, space, log_path
        self._seed, self._device, self._progress = seed, device, progress
        self._datasets = DatasetCache(data)
        setup = build_training_setup(program, self._datasets.load_dataset(program), seed)
        for note in setup.notes:
            progress.print_note(note)
        split_ids = [*setup.partition.sets.values(), setup.partition.steps]
        if not any(ids is not None and (ids == VAL).any() for ids in split_ids):
            raise GnnspecError("`tune` ranks by validation, but the validation split is empty")
        imports = [source.text for source in program.sources.values() if not source.is_library][1:]
        digest = zlib.crc32(repr((space.template, imports, seed)).encode())
        self._key = f"{compute_data_digest(setup.dataset, digest):08x}"
        self._log = (
            parse_record(_TrialLog, log_path.read_bytes(), log_path)
            if log_path.exists()
            else _TrialLog()
        )
        self.record = self._log.studies.get(self._key, StudyRecord())
        if self.record.trials:
            progress.print_unique_note(
                f"resuming after {len(self.record.trials)} trials in {log_path}"
            )

    def run_trials(self, deadline: float, max_trials: int | None) -> None:
        from optuna.trial import TrialState

        start = time.monotonic()
        search_deadline = start + _SEARCH_FRACTION * (deadline - start)
        previous: list[Parameters] = [trial.parameters for trial in self.record.trials]
        distributions = self._space.build_distributions(previous)
        study, duplicate_count = self._create_study(distributions), 0
        for initial_parameters in self._space.list_initial_trials():
            if initial_parameters not in previous:
                study.enqueue_trial(dict(initial_parameters))
        while (
            len(self.record.trials) < (max_trials or math.inf)
            and duplicate_count < _MAX_CONSECUTIVE_DUPLICATES
            and (time.monotonic() < search_deadline or not self.record.trials)
        ):
            trial = study.ask(distributions)
            parameters = self._space.round_parameters(trial.params)
            if any(parameters == other.parameters for other in self.record.trials):
                duplicate_count += 1
                study.tell(trial, state=TrialState.FAIL)
                continue
            # The first trial is the baseline, so its timeout is the total time budget.
            timeout = max(
                _TRIAL_TIMEOUT_FRACTION * (deadline - start),
                3 * self.record.trials[0].seconds if self.record.trials else math.inf,
            )
            record = self._run_trial(trial, parameters, min(time.monotonic() + timeout, deadline))
            study.tell(trial, *self._convert_trial_result(record))
            self._save_trials((*self.record.trials, record))
            duplicate_count = 0

    def retrain_best_trials(self, deadline: float) -> None:
        """Add seeds to the best trials and to the default spec, one round at a time."""
        defaults = [
            ranked_trial
            for ranked_trial in self.record.rank_trials()
            if ranked_trial.parameters == self._space.defaults
        ]
        finalists = [*self.record.rank_trials()[:_FINALIST_COUNT], *defaults]
        indices = list(dict.fromkeys(map(self.record.trials.index, finalists)))
        for seed_count in range(2, _MAX_SEED_COUNT + 1) if len(indices) > 1 else ():
            trials = list(self.record.trials)
            pending = [index for index in indices if len(trials[index].scores) < seed_count]
            # If a round would exceed the time budget, exclude the lowest-ranked trials.
            while time.monotonic() + sum(trials[i].seconds for i in pending) > deadline:
                if len(indices) <= 2:
                    return
                pending = [index for index in pending if index != indices[-1]]
                indices.pop()
            for index in pending:
                trial = trials[index]
                score = self._train_model(
                    trial.parameters, seed_count - 1, lambda *_: time.monotonic() > deadline
                )
                if time.monotonic() > deadline:
                    return  # An incomplete round is discarded, so that seed counts stay equal.
                update = (
                    {"state": "failed"} if score is None else {"scores": (*trial.scores, score)}
                )
                trials[index] = trial.model_copy(update=update)
            self._save_trials(tuple(trials))
            indices = [index for index in indices if trials[index].state == "complete"]

    def _create_study(
        self, distributions: "dict[str, optuna.distributions.BaseDistribution]"
    ) -> "optuna.Study":
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(
                seed=(self._seed + len(self.record.trials)) % 2**32,
                n_startup_trials=_STARTUP_TRIAL_COUNT,
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_min_trials=2),
        )
        for record in self.record.trials:
            value, state = self._convert_trial_result(record)
            study.add_trial(
                optuna.trial.create_trial(
                    state=state,
                    value=value,
                    params=record.parameters,
                    distributions=distributions,
                    intermediate_values=record.curve,
                )
            )
        return study

    def _convert_trial_result(
        self, record: TrialRecord
    ) -> "tuple[float | None, optuna.trial.TrialState]":
        from optuna.trial import TrialState

        if record.state == "complete":
            return compute_minimization_score(
                self.record.metric, record.scores[0]
            ), TrialState.COMPLETE
        # The sampler ignores failed trials, but treats pruned trials as low scores.
        return None, TrialState.PRUNED

    def _run_trial(
        self, trial: "optuna.Trial", parameters: Parameters, deadline: float
    ) -> TrialRecord:
        interval = max(1, self._program.settings.epochs // _PRUNING_INTERVAL_COUNT)
        curve: dict[int, float] = {}
        is_pruned, start = False, math.inf

        def should_stop(epoch: int, score: float | None) -> bool:
            nonlocal is_pruned, start
            start = min(start, time.monotonic())  # Excludes imports and data loading.
            is_due = epoch % interval == 0 and epoch > _PRUNING_WARMUP_INTERVAL_COUNT * interval
            if score is not None and is_due:
                curve[epoch] = compute_minimization_score(self.record.metric, score)
                trial.report(curve[epoch], epoch)
                is_pruned = bool(trial.should_prune())
            return is_pruned or time.monotonic() > deadline

        score = self._train_model(parameters, 0, should_stop)
        return TrialRecord(
            parameters=dict(parameters),
            state="failed" if score is None else "pruned" if is_pruned else "complete",
            scores=() if score is None else (score,),
            curve=curve,
            seconds=max(time.monotonic() - start, 0),
        )

    def _build_setup(self, parameters: Parameters, seed_offset: int) -> TrainingSetup:
        program = check_trainable(self._space.source.path, self._space.build_overrides(parameters))
        for name in _FIXED_SETTINGS:
            if getattr(program.settings, name) != getattr(self._program.settings, name):
                raise GnnspecError(f"`{name}` cannot be tuned: it changes the validation score")
        setup = build_training_setup(program, self._datasets.load_dataset(program), self._seed)
        return replace(setup, seed=self._seed + seed_offset)

    def _train_model(
        self,
        parameters: Parameters,
        seed_offset: int,
        should_stop: Callable[[int, float | None], bool],
    ) -> float | None:
        """Return the smoothed validation metric, or None if `parameters` are unusable."""
        from gnnspec.training.trainer import open_trainer

        label = f"seed {seed_offset + 1}" if seed_offset else f"trial {len(self.record.trials) + 1}"
        if ranked_trials := self.record.rank_trials():
            label += f"  best val {self.record.metric} {fmean(ranked_trials[0].scores):.4f}"

        def get_score() -> float | None:
            return smooth_selected_score(trainer.epochs, trainer.best_epoch, self.record.metric)

        def finish_epoch() -> bool:
            self._progress.report_status(f"{label}  epoch {len(trainer.epochs)}")
            return should_stop(len(trainer.epochs), get_score())

        try:
            setup = self._build_setup(parameters, seed_offset)
            with open_trainer(setup, device=self._device) as trainer:
                self._progress.print_unique_note(trainer.description)
                self.record = self.record.model_copy(update={"metric": trainer.ranking_metric})
                trainer.fit(on_epoch_end=finish_epoch)
        except SpecError as error:
            [diagnostic, *_] = error.diagnostics
            if diagnostic.code != "not-finite" and parameters == self._space.defaults:
                raise
            self._progress.print_note(f"a trial failed: {diagnostic.message}")
            return None
        return get_score()

    def _save_trials(self, trials: tuple[TrialRecord, ...]) -> None:
        self.record = self.record.model_copy(update={"trials": trials})
        log = _TrialLog(studies=self._log.studies | {self._key: self.record})
        write_text(self._log_path, log.model_dump_json(indent=1) + "\n")
