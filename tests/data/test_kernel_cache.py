import subprocess
import sys

import numpy as np
import pytest

from gnnspec.data import rng
from gnnspec.data.rng import compile_kernel


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))


def run_new_kernel():
    """Return whether a new dispatcher loaded its code from the cache."""
    kernel = compile_kernel(rng.build_alias_tables.py_func)
    acceptance, aliases = kernel(np.array([0, 2]), np.array([1.0, 3.0]))
    assert (acceptance.tolist(), aliases.tolist()) == ([0.5, 1], [1, 0])
    return bool(kernel.stats.cache_hits)


def test_another_process_loads_the_kernel():
    assert not run_new_kernel()
    script = """if True:
        import numpy as np
        from gnnspec.data.rng import build_alias_tables as kernel
        assert kernel(np.array([0, 2]), np.array([1.0, 3.0]))[0].tolist() == [0.5, 1]
        assert kernel.stats.cache_hits"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_corrupt_entry_is_recompiled(tmp_path):
    run_new_kernel()
    [entry] = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert not run_new_kernel()
    assert run_new_kernel()


def test_kernel_runs_without_a_writable_directory(tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file")
    # Numba's own cache raises `RuntimeError` when none of its locators has a directory.
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert not run_new_kernel()
    assert not run_new_kernel()
