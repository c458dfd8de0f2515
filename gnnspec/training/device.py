"""Selects the training device, and configures PyTorch for repeatable training on it."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic
from torch import Tensor

from gnnspec.core.settings import Settings, Walks
from gnnspec.errors import GnnspecError

# PyTorch has no error class for a failed allocation on the CPU, in cuBLAS or in a kernel launch.
_OUT_OF_MEMORY_PATTERN = "can't allocate memory|not enough memory|out of memory|ALLOC_FAILED"


def resolve_device(name: str | None) -> torch.device:
    """Resolve `cpu`, `cuda` or `cuda:N`. None selects CUDA if it is available."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,6}))?", name)):
        raise GnnspecError(f"the device must be `cpu`, `cuda` or `cuda:N`, not `{name}`")
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this PyTorch build has no CUDA"
        raise GnnspecError(f"cannot train on `{name}`: {cause}\nhelp: pass `--device cpu`")
    if match[1] and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise GnnspecError(
            f"cannot train on `{name}`: each `torchrun` process requires its own GPU\n"
            "help: pass `--device cuda`, and select the GPUs with CUDA_VISIBLE_DEVICES"
        )
    index = int(match[1] or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if index >= (gpu_count := torch.cuda.device_count()):
        help_text = (
            f"pass an index from 0 to {gpu_count - 1}"
            if match[1]
            else "pass `--nproc-per-node gpu` to `torchrun`"
        )
        raise GnnspecError(
            f"cannot train on `cuda:{index}`: the GPU count is {gpu_count}\nhelp: {help_text}"
        )
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    thread_count = torch.get_num_threads()
    return f"cpu ({thread_count} thread{'s' * (thread_count > 1)})"


def copy_to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` through pinned memory, with no host synchronization. A 0-d count is not copied."""
    if device.type == "cpu" or not x.is_cpu or x.dim() == 0:
        return x
    pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
    return pinned.to(device, non_blocking=True)


@contextmanager
def use_device(device: torch.device, settings: Settings) -> Iterator[None]:
    """Make `device` current and deterministic. Restores global state and the RNGs on exit."""
    is_cuda = device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(_translate_out_of_memory(device, settings))
        stack.enter_context(torch.random.fork_rng([device.index] if is_cuda else []))
        if is_cuda:
            stack.enter_context(torch.cuda.device(device))
        if is_cuda and settings.precision == "tf32":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        if is_cuda and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
            # Deterministic mode otherwise launches a fill kernel for every `torch.empty`.
            options, name = torch.utils.deterministic, "fill_uninitialized_memory"
            stack.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, False)
        yield


def make_autocast(device: torch.device, settings: Settings) -> torch.autocast:
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(settings.precision)
    # A CUDA graph must record each weight's cast, so casts are not cached.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextmanager
def _translate_out_of_memory(device: torch.device, settings: Settings) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_host_error = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not is_host_error and not re.search(_OUT_OF_MEMORY_PATTERN, str(error)):
            raise
        if isinstance(settings.sampler, Walks):
            help_text = "reduce the sampler's `batch`"
        elif settings.sampler:
            help_text = "reduce the sampler's `batch` or its sample sizes"
        else:
            help_text = (
                "for one large graph, set `sampler = neighbors([15, 10], batch = 1024)`;"
                " for many graphs, windows or links, reduce `batch`"
            )
        raise GnnspecError(
            f"out of memory on {'cpu' if is_host_error else device}\n"
            f"help: {help_text}; or use a narrower model"
        ) from None
