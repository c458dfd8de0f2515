"""Fixtures for the standard library tests."""

import pytest

from tests.library.parity import assert_matches_reference


@pytest.fixture(params=["literal", "library", "kernels", "onnx-tiles"])
def assert_parity(request, tmp_path):
    """`assert_parity(body, reference)` compares a layer with a reference, once per backend."""
    return lambda body, reference: assert_matches_reference(
        body, reference, request.param, tmp_path
    )
