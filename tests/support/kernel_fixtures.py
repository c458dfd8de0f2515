import os

import pytest
import torch

from gnnspec.kernels.cpu import launch

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def two_threads(monkeypatch):
    """Splits even a small graph into many tiles, on two threads."""
    monkeypatch.setattr(launch, "_MIN_PARTITION_BYTES", 1)
    monkeypatch.setattr(launch, "_TILE_BYTES", 4096)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
