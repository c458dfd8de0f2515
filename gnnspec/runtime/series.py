"""The stored rule for the missing steps of an input series."""

from collections.abc import Mapping
from typing import Any


def uses_trailing_fill(extra: Mapping[str, Any]) -> bool:
    """Whether only the steps after the last observed value are forward-filled, as in format 1."""
    return bool((extra.get("encoding") or {}).get("series_fill") == "trailing")
