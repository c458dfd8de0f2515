"""Multi-process collectives over `torch.distributed`: NCCL between GPUs, and gloo otherwise."""

import atexit
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from gnnspec.errors import GnnspecError
from gnnspec.training.communicator import Communicator, GradientFunction

_MESSAGE_TIMEOUT = timedelta(hours=12)
"""Long, because one rank may load, evaluate or export a large graph while the others block."""
_CONNECTION_LOST_ERROR = (
    "lost contact with another training process",
    "check the logs of the other ranks, fix the error, then rerun with `--resume`",
)
_INITIALIZATION_ERROR = (
    "cannot initialize the distributed process group",
    "launch the processes with `torchrun`, and set GLOO_SOCKET_IFNAME to the network interface",
)


class ProcessGroup(Communicator):
    def __init__(self, device: torch.device) -> None:
        if on_gpu := device.type == "cuda":
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            _init_process_group(on_gpu)
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        # Counts and messages use CPU tensors, regardless of the default process group's backend.
        self._step_group = _create_gloo_group(timeout=None)
        self._message_group = _create_gloo_group(_MESSAGE_TIMEOUT)
        if len(set(self.all_gather(bytes([on_gpu])))) > 1:
            raise GnnspecError(
                "some ranks train on CUDA and others on the CPU\n"
                "help: pass the same `--device` on every host"
            )

    def all_gather(self, message: bytes) -> list[bytes]:
        # gloo's all_gather requires equal tensor sizes, so messages are padded.
        sizes = list(map(int, self._all_gather_tensor(torch.tensor([len(message)]))))
        local_tensor = torch.frombuffer(bytearray(message.ljust(max(sizes) + 1)), dtype=torch.uint8)
        padded = self._all_gather_tensor(local_tensor)
        return [
            gathered[:size].numpy().tobytes() for gathered, size in zip(padded, sizes, strict=True)
        ]

    def _all_gather_tensor(self, local_tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(local_tensor) for _ in range(self.world_size)]
        with _translate_errors(*_CONNECTION_LOST_ERROR):
            distributed.all_gather(gathered, local_tensor, self._message_group)
        return gathered

    def all_reduce_counts(self, counts: Sequence[int]) -> Sequence[int]:
        totals = torch.tensor(counts, dtype=torch.int64)
        with _translate_errors(*_CONNECTION_LOST_ERROR):
            distributed.all_reduce(totals, group=self._step_group)
        return totals.tolist()

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        with _translate_errors(*_CONNECTION_LOST_ERROR):
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def all_reduce_tensor(self, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        with _translate_errors(*_CONNECTION_LOST_ERROR):
            distributed.all_reduce(total)
        return total

    def create_gradient_function(self, model: nn.Module) -> GradientFunction:
        # A weight that is unused on every rank keeps `grad = None`, so the optimizer skips it.
        module = DistributedDataParallel(
            _LossModule(model), init_sync=False, find_unused_parameters=True
        )

        def compute_summed_gradients(
            compute_loss: Callable[[], Tensor], loss_scale: Tensor | None
        ) -> Tensor:
            loss: Tensor = module(compute_loss)
            # DDP averages the gradients, but each loss is already weighted by its fraction of the
            # batch.
            factor = torch.full_like(loss, self.world_size)
            with _translate_errors(*_CONNECTION_LOST_ERROR, pattern="(?i)gloo|nccl|peer"):
                torch.autograd.backward(loss, factor if loss_scale is None else factor * loss_scale)
            return loss.detach()

        return compute_summed_gradients


class _LossModule(nn.Module):
    """Exposes a model's weights to DDP, since a task may run them through several modules.

    The buffers are excluded, because the trainer broadcasts them once per epoch.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(model.parameters())
        # DDP starts its exchange at the first gradient, so a rank with no batch requires one too.
        self.trigger = nn.Parameter(self.weights[0].new_zeros(()))

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss() + self.trigger


def _init_process_group(on_gpu: bool) -> None:
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        # Bind to the loopback interface when all ranks run on one host.
        for name in {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    with _translate_errors(*_INITIALIZATION_ERROR):
        distributed.init_process_group("nccl" if on_gpu else "gloo")
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _create_gloo_group(timeout: timedelta | None) -> distributed.ProcessGroup:
    with _translate_errors(*_INITIALIZATION_ERROR):
        group = distributed.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, distributed.ProcessGroup)
    return group


@contextmanager
def _translate_errors(message: str, help_text: str, pattern: str = "") -> Iterator[None]:
    """Convert each backend error whose text matches `pattern` to a `GnnspecError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        if not re.search(pattern, str(error)):
            raise
        # Strip gloo's source location prefix and its trailing debugging hints.
        cause = re.split(r"\n|\. ", re.sub(r"^\[\S+\] ", "", str(error)))[0]
        raise GnnspecError(f"{message}: {cause}\nhelp: {help_text}") from None
