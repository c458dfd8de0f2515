"""Fixtures for tests that run exported models in other runtimes."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def oldest_python(require_tool):
    """An interpreter with only numpy and the oldest supported ONNX Runtime installed."""
    return require_tool(ROOT / ".ci/oldest/.venv/bin/python")


@pytest.fixture(scope="session")
def node_examples(require_tool):
    require_tool("node")
    return require_tool(ROOT / "examples/deploy/node_modules").parent


@pytest.fixture(scope="session")
def source_on_path():
    """An environment in which another interpreter imports gnnspec from this tree."""
    return os.environ | {"PYTHONPATH": str(ROOT)}
