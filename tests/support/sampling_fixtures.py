import pytest

from gnnspec.data import disk, mapped
from gnnspec.inference import layerwise, predict


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "get_cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "graphs"


@pytest.fixture
def low_size_thresholds(monkeypatch):
    """Lower the size thresholds so small graphs use the out-of-core and chunked code paths."""
    monkeypatch.setattr(disk, "IN_MEMORY_BYTES", 256)
    monkeypatch.setattr(disk, "CHUNK_ROWS", 60)
    monkeypatch.setattr(layerwise, "MAX_CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr(mapped, "LARGE_BYTES", 0)
    monkeypatch.setattr(predict, "CHUNKING_THRESHOLD_ELEMENTS", 0)
