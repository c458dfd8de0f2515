"""Per-epoch callbacks: the event that they receive, and the TensorBoard logger."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gnnspec.inference.records import Scores

if TYPE_CHECKING:
    from gnnspec.nn.module import Model


@dataclass(frozen=True)
class EpochEvent:
    epoch: int
    """The 1-based epoch number."""
    loss: float
    """The mean training loss."""
    lr: float
    val: Scores
    """The validation metrics. Empty if this epoch ran no validation."""
    is_best: bool
    """Whether this epoch's weights are the best so far, and therefore selected for saving."""
    model: "Model"


EpochCallback = Callable[[EpochEvent], object]
"""Returning True stops training after this epoch."""


@contextmanager
def open_tensorboard_logger(directory: Path) -> Iterator[EpochCallback]:
    from torch.utils.tensorboard import SummaryWriter

    writer: SummaryWriter | None = None

    def log_epoch(event: EpochEvent) -> None:
        nonlocal writer
        # `purge_step` hides the epochs that an interrupted job logged after its last checkpoint.
        writer = writer or SummaryWriter(str(directory), purge_step=event.epoch, flush_secs=5)
        scalars = {"train/loss": event.loss, "train/lr": event.lr}
        for tag, value in (scalars | {f"val/{k}": v for k, v in event.val.items()}).items():
            writer.add_scalar(tag, value, event.epoch)

    try:
        yield log_epoch
    finally:
        if writer:
            writer.close()
