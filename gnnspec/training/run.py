"""Runs one training job, from a spec and data to a complete run directory."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gnnspec.compiler.frontend.checker.untrained import find_untrained_weights
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import render_diagnostics
from gnnspec.data import Categories, Dataset, Edges
from gnnspec.errors import GnnspecError, require_extra
from gnnspec.inference import run_directory
from gnnspec.inference.records import Run, RunConfig, ServingConfig
from gnnspec.inference.split_records import copy_parent_records, write_split_records
from gnnspec.training.communicator import Communicator
from gnnspec.training.metrics import describe_metrics_below_baseline
from gnnspec.training.progress import Progress
from gnnspec.training.setup import (
    TrainingSetup,
    build_training_setup,
    check_trainable,
    load_training_data,
)
from gnnspec.training.tracking import EpochCallback, EpochEvent, open_tensorboard_logger

if TYPE_CHECKING:
    from gnnspec.nn.module import Model
    from gnnspec.training.fine_tuning import ParentRun
    from gnnspec.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    seed: int = 0
    split_seed: int | None = None
    """The seed of a random split. The default is `seed`."""
    resume: bool = False
    overwrite: bool = False
    device: str | None = None
    from_run: Path | None = None
    new_labels: bool = False
    """Whether `from_run` was trained on none of the held-out labels, even if row ids overlap."""
    tensorboard: Path | None = None
    on_epoch_end: EpochCallback | None = None


def run_training_job(
    spec: Path,
    data: object,
    output: Path,
    overrides: Mapping[str, str],
    options: JobOptions,
    progress: Progress,
) -> Run:
    program, device = check_trainable(spec, overrides), options.device
    if options.tensorboard:
        require_extra("tensorboard", "tensorboard", "TensorBoard logging")
    if run_directory.list_member_runs(output) != [output]:
        raise GnnspecError(f"{output} contains an ensemble\nhelp: pass another directory to -o")
    if device is not None:
        from gnnspec.training.device import resolve_device

        resolve_device(device)  # Fail before the data is loaded.
    communicator = get_communicator(device)
    progress = progress if communicator.is_rank_zero else Progress(silent=True)
    for warning in find_untrained_weights(program):
        progress.print_warning(render_diagnostics([warning]))
    directory_lock = run_directory.lock_run_directory(
        output, resume=options.resume, overwrite=options.overwrite
    )
    with directory_lock if communicator.is_rank_zero else nullcontext() as workspace:
        setup, parent = _load_setup(program, data, options)
        for note in setup.notes:
            progress.print_note(note)
        config = _build_run_config(setup, options, parent)
        _check_configs_match(communicator, config)
        finished_run = workspace.begin_run(config) if workspace else None
        if run_json := communicator.broadcast_text(
            finished_run.model_dump_json() if finished_run else ""
        ):
            run = Run.model_validate_json(run_json)
        else:
            run = _train_and_save_model(
                setup, config, workspace, communicator, options, parent, progress
            )
    if shortfall := describe_metrics_below_baseline(run):
        progress.print_warning(f"warning: {shortfall}")
    # Barrier: no rank may report success before the run is written.
    communicator.all_gather(b"")
    return run


def _load_setup(
    program: Program, data: object, options: JobOptions
) -> "tuple[TrainingSetup, ParentRun | None]":
    split_seed = options.seed if options.split_seed is None else options.split_seed
    if not 0 <= options.seed < 2**63:
        raise GnnspecError(f"the seed must be an integer from 0 to 2^63 - 1, not {options.seed}")
    if options.from_run is None:
        setup = build_training_setup(program, load_training_data(program, data), split_seed)
        return replace(setup, seed=options.seed), None
    from gnnspec.training.fine_tuning import ParentRun

    parent = ParentRun.from_directory(options.from_run)
    setup = parent.build_setup(program, data, split_seed, options.new_labels)
    return replace(setup, seed=options.seed), parent


@cache
def get_communicator(device: str | None) -> Communicator:
    """Return the process group launched by `torchrun`, or a single-process communicator."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
        return Communicator()
    from gnnspec.training.device import resolve_device
    from gnnspec.training.distributed import ProcessGroup

    return ProcessGroup(resolve_device(device))


def _check_configs_match(communicator: Communicator, config: RunConfig) -> None:
    configs = [
        RunConfig.model_validate_json(text)
        for text in communicator.all_gather(config.model_dump_json().encode())
    ]
    for rank, other in enumerate(configs):
        if differing_fields := configs[0].list_differences(other):
            raise GnnspecError(
                f"training processes 0 and {rank} have a different "
                f"{' and '.join(differing_fields)}\n"
                "help: run the same command with identical input files on every host"
            )


def _train_and_save_model(
    setup: TrainingSetup,
    config: RunConfig,
    workspace: run_directory.RunWriter | None,
    communicator: Communicator,
    options: JobOptions,
    parent: "ParentRun | None",
    progress: Progress,
) -> Run:
    # Deferred imports: spec and data errors are reported without the cost of importing torch.
    from gnnspec.api import export
    from gnnspec.inference.weights import save_tensors
    from gnnspec.training.report.page import render_report
    from gnnspec.training.report.views import build_target_views
    from gnnspec.training.trainer import open_trainer
    from gnnspec.training.unseen_ids import add_unseen_id_rows

    settings = setup.program.settings

    def load_weights(model: "Model") -> None:
        for note in parent.copy_weights(model, setup.encoding) if parent else ():
            progress.print_note(note)

    with (
        open_trainer(setup, communicator, options.device, load_weights) as trainer,
        progress,
        ExitStack() as stack,
    ):
        progress.print_unique_note(trainer.description)
        for note in trainer.notes:
            progress.print_note(note)
        primary_metric = trainer.evaluator.primary_metric
        callbacks = [options.on_epoch_end] if options.on_epoch_end else []
        if options.tensorboard and communicator.is_rank_zero:
            callbacks.append(stack.enter_context(open_tensorboard_logger(options.tensorboard)))
        trainer.fit(
            workspace.checkpoint if workspace else None,
            lambda: _finish_epoch(trainer, callbacks, progress),
        )
        model, encoding = add_unseen_id_rows(trainer)
        run = Run(
            job=config,
            serving=ServingConfig(
                encoding=encoding,
                window=settings.window,
                top_k=settings.top_k,
                time_columns=setup.dataset.time_columns,
                causal=setup.dataset.is_causal,
            ),
            history=trainer.history,
            metrics=trainer.compute_metrics(),
            baseline=trainer.compute_metrics(baseline=True),
        )
        if workspace is None:
            return run
        # Only rank 0 runs the remaining code, which therefore must not call collectives.
        trainer.evaluator.communicator = Communicator()
        views = build_target_views(trainer)
    if not run.metrics["val"] and settings.select != "last":
        progress.print_note("the validation split is empty, so the last epoch is selected")

    staging = workspace.staging
    model = model.cpu()
    for name, source in setup.program.sources.items():
        run_directory.write_text(staging / run_directory.SPEC / name, source.text)
    save_tensors(staging / run_directory.WEIGHTS, model.state_dict())
    export(model, staging / run_directory.ONNX, extra=run.serving.model_dump(mode="json"))
    run_directory.write_text(
        staging / run_directory.METRICS, json.dumps(run.metrics, indent=2) + "\n"
    )
    run_directory.write_text(
        staging / run_directory.REPORT, render_report(setup.program, run, views, primary_metric)
    )
    write_split_records(staging, setup.dataset, setup.partition.sets, setup.partition.steps)
    if parent and not options.new_labels:
        copy_parent_records(parent.path, staging)
    return workspace.commit_run(run)


def _finish_epoch(
    trainer: "Trainer", callbacks: Sequence[EpochCallback], progress: Progress
) -> bool:
    """Report the latest epoch. Returns whether a callback on any rank requested a stop."""
    progress.report_epoch(trainer.epochs, trainer.settings, trainer.evaluator.primary_metric)
    number, epoch = len(trainer.epochs), trainer.epochs[-1]
    lr = trainer.settings.optimizer.lr * epoch.lr_scale
    is_best = trainer.best_epoch == number
    event = EpochEvent(number, epoch.loss, lr, dict(epoch.val), is_best, trainer.model)
    results = [callback(event) for callback in callbacks]
    should_stop = any(result is True or result is np.True_ for result in results)
    return bool(trainer.communicator.all_reduce_counts([should_stop])[0])


def compute_data_digest(dataset: Dataset, digest: int = 0) -> int:
    for _, table in sorted(dataset.sets.items()):
        arrays = [
            column.codes if isinstance(column, Categories) else column
            for column in table.columns.values()
        ]
        arrays += [table.index] if isinstance(table, Edges) else []
        for array in (*arrays, table.graph, table.split, table.time):
            if array is not None:
                digest = zlib.crc32(np.ascontiguousarray(array).data, digest)
    return digest


def _build_run_config(
    setup: TrainingSetup, options: JobOptions, parent: "ParentRun | None"
) -> RunConfig:
    sources = setup.program.sources
    encoding_digest = zlib.crc32(setup.encoding.model_dump_json().encode())
    return RunConfig(
        spec=next(iter(sources)),
        overrides=dict(setup.program.overrides),
        seed=setup.seed,
        spec_digest=zlib.crc32("".join(source.text for source in sources.values()).encode()),
        data_digest=compute_data_digest(setup.dataset, encoding_digest),
        split_seed=None if options.split_seed == options.seed else options.split_seed,
        parent_digest=parent.digest if parent else None,
    )
