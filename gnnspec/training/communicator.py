"""Collective operations for data-parallel training, with a single-process default."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

GradientFunction = Callable[[Callable[[], "Tensor"], "Tensor | None"], "Tensor"]
"""Given a function that computes this rank's loss, and an optional loss scale, sets each weight's
gradient to its sum over all ranks, and returns the detached loss."""


class Communicator:
    """Single-process collectives. Every rank must make the same calls in the same order."""

    rank = 0
    world_size = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank 0, the only rank that logs and accesses the run directory."""
        return self.rank == 0

    def all_gather(self, message: bytes) -> list[bytes]:
        """Return the `message` of every rank, ordered by rank."""
        return [message]

    def broadcast_text(self, text: str) -> str:
        return self.all_gather(text.encode() if self.is_rank_zero else b"")[0].decode()

    def all_reduce_counts(self, counts: Sequence[int]) -> Sequence[int]:
        return counts

    def broadcast_tensors(self, tensors: Iterable["Tensor"]) -> None:
        pass

    def all_reduce_tensor(self, tensor: "Tensor") -> "Tensor":
        """Return the sum of `tensor` over all ranks, with no host synchronization."""
        return tensor

    def create_gradient_function(self, model: "nn.Module") -> "GradientFunction":
        return compute_gradients


def compute_gradients(
    compute_loss: Callable[[], "Tensor"], loss_scale: "Tensor | None"
) -> "Tensor":
    loss = compute_loss()
    loss.backward(loss_scale)
    return loss.detach()
