"""User-facing exception types. The CLI prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class GnnspecError(Exception):
    """Base class for invalid specs, data and arguments. The message includes the location."""


class InputError(GnnspecError, ValueError):
    """An input tensor does not match the model's interface, or violates a `require` condition."""


class ExportError(GnnspecError):
    """An ONNX file could not be written, or its outputs differ from the PyTorch module's."""


def require_extra(module: str, extra: str, feature: str) -> None:
    if find_spec(module) is None:
        raise GnnspecError(
            f"{feature} requires `{module}`, which is not installed\n"
            f"help: pip install 'gnnspec[{extra}]'"
        )


def suggest_similar_name(word: str, candidates: Iterable[str]) -> str | None:
    by_lowercase = {name.lower(): name for name in candidates if name != word}
    matches = get_close_matches(word.lower(), by_lowercase, n=5, cutoff=0.65)
    # Rank anagrams first: transposed characters are the most common typo.
    matches.sort(key=lambda match: sorted(match) != sorted(word.lower()))
    return f"did you mean `{by_lowercase[matches[0]]}`?" if matches else None
