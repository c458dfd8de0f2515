"""Shared pytest options and fixtures."""

import os
import shutil
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Same as the CLI. Otherwise, spinning OpenMP threads in one test process starve the other.
os.environ.setdefault("GOMP_SPINCOUNT", "1500")
# Each parallel test process has one core. Tests of threading request the `two_threads` fixture.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Runs the IR verifier after each compiler pass.
os.environ.setdefault("GNNSPEC_VERIFY_IR", "1")

pytest_plugins = [
    f"tests.support.{name}_fixtures" for name in ("data", "deployment", "kernel", "sampling")
]


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected outputs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a CUDA device")


@pytest.fixture
def update_golden(request):
    return request.config.getoption("--update-golden")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        is_required = os.environ.get("CI") and not os.environ.get("GNNSPEC_ALLOW_MISSING_DATA")
        (pytest.fail if is_required else pytest.skip)("requires ../shared/data (docs/datasets.md)")
    return SHARED_DATA


@pytest.fixture(scope="session")
def require_tool():
    """A function that resolves an executable name or a path installed by `.ci/extras`."""

    def find_tool(tool):
        path = tool if isinstance(tool, Path) else shutil.which(tool)
        if not path or not Path(path).exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {tool} (.ci/extras)")
        return path

    return find_tool
