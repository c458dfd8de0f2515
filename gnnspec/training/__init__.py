"""Training: data splits, tasks, losses, the training loop and hyperparameter sweeps."""

from os import PathLike
from pathlib import Path
from typing import Any

from gnnspec.inference.records import Run
from gnnspec.training.tracking import EpochCallback


def train(
    spec: str | PathLike[str],
    data: object,
    output: str | PathLike[str],
    *,
    task: object = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    device: str | None = None,
    split_seed: int | None = None,
    from_run: str | PathLike[str] | None = None,
    new_labels: bool = False,
    on_epoch_end: EpochCallback | None = None,
    tensorboard: str | PathLike[str] | None = None,
    **overrides: Any,
) -> Run:
    """Train `spec` on `data` like `gnnspec train`, and write the run to `output`.

    `data` may also be an in-memory graph or tables, and `task` is a task file. `device` is `cpu`,
    `cuda` or `cuda:N`, and defaults to CUDA if it is available. `split_seed` replaces `seed` for a
    random split. `from_run` is a run to fine-tune, and `new_labels` states that `from_run` was
    trained on none of the held-out labels. `on_epoch_end` receives an `EpochEvent`, and returns
    True to stop. `tensorboard` is a log directory. Each keyword in `overrides` overrides a
    constant, model parameter or setting, as in `gnnspec.compile`.
    """
    # Deferred imports: `training.setup` must be importable without torch.
    from gnnspec.api import format_override
    from gnnspec.data.task_files import attach_task
    from gnnspec.training.progress import Progress
    from gnnspec.training.run import JobOptions, run_training_job

    options = JobOptions(
        seed=seed,
        split_seed=split_seed,
        resume=resume,
        overwrite=overwrite,
        device=None if device is None else str(device),
        from_run=None if from_run is None else Path(from_run),
        new_labels=new_labels,
        tensorboard=None if tensorboard is None else Path(tensorboard),
        on_epoch_end=on_epoch_end,
    )
    return run_training_job(
        Path(spec),
        attach_task(data, task),
        Path(output),
        {name: format_override(value) for name, value in overrides.items()},
        options,
        Progress(quiet=quiet),
    )
