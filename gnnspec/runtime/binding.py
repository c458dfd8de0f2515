"""The column and format decisions that a run stores, applied to both tables and PyG objects."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, cast

PYG_NODE_COLUMNS = {"target": ("y",), "class": ("x",), "number": ("x",)}
PYG_EDGE_COLUMNS = {
    "target": ("edge_label", "edge_y", "y"),
    "class": ("edge_type", "edge_attr"),
    "number": ("edge_attr", "edge_weight"),
}

_MAX_SYMBOL_LENGTH = 3
"""Letter case distinguishes short categories, such as `Co` and `CO`."""
_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}

Decisions = dict[str, dict[str, Any]]
"""JSON values, keyed by scope and then by decision. A scope is a set name or `source`."""


@dataclass
class Binding:
    """A cache of decisions: training fills it, and inference starts from the stored copy."""

    decisions: Decisions = field(default_factory=dict)

    def resolve_decision[T](self, scope: str, key: str, infer: Callable[[], T]) -> T:
        """Return the stored decision. If there is none, call `infer` and store its result."""
        if key not in self.decisions.get(scope, {}):
            value = infer()
            self.decisions.setdefault(scope, {})[key] = value
        return cast(T, self.decisions[scope][key])

    def get_decision(self, scope: str, key: str) -> Any:
        return self.decisions.get(scope, {}).get(key)

    def merge_decisions(self, decisions: Mapping[str, Mapping[str, Any]]) -> None:
        """Add the entries of `decisions` whose keys are not stored yet."""
        for scope, values in decisions.items():
            self.decisions[scope] = {**values, **self.decisions.get(scope, {})}

    def matches_decisions(self, decisions: Decisions) -> bool:
        """Whether `self.decisions` and `decisions` have equal values for all shared keys."""
        return all(
            self.decisions.get(scope, {}).get(key, value) == value
            for scope, values in decisions.items()
            for key, value in values.items()
        )

    @contextmanager
    def override_decisions(self, decisions: Decisions) -> Iterator[Decisions]:
        """Read and store decisions in `decisions` for the duration of the block."""
        previous_decisions, self.decisions = self.decisions, decisions
        try:
            yield decisions
        finally:
            self.decisions = previous_decisions

    def copy_decisions(self) -> Decisions:
        """Return a copy with sorted keys, which is independent of the order of reading."""
        scopes = sorted(deepcopy(self.decisions).items())
        return {scope: dict(sorted(values.items())) for scope, values in scopes}


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Case-fold `name` and remove its whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


class ColumnRequest(NamedTuple):
    attribute: str
    declared: Sequence[str]
    """The columns listed after `from`, or else the attribute's name."""
    fallbacks: Sequence[str]
    """The format's fixed names for such a column, such as PyG's `x`, in priority order."""


class ColumnConflictError(ValueError):
    """Two attributes would read the same fallback column."""


def bind_attributes(
    binding: Binding,
    scope: str,
    requests: Sequence[ColumnRequest],
    match_columns: Callable[[str], list[str]],
) -> dict[str, list[str]]:
    """Return the columns of each attribute of the set `scope`. The list is empty if none match.

    `match_columns` returns the actual columns for a name: one, a numbered group, or none.
    """
    bound = {
        request.attribute: _match_named_columns(
            request, binding.get_decision(scope, f"attribute {request.attribute}"), match_columns
        )
        for request in requests
    }
    for name, declared_columns, fallbacks in requests:
        stored_decision = binding.get_decision(scope, f"attribute {name}")
        # A fallback column that was available but unused in training must not be bound to this
        # attribute.
        may_fall_back = tuple(declared_columns) == (name,) and not (
            stored_decision and stored_decision["had_fallbacks"]
        )
        if not bound[name] and may_fall_back:
            column = next(
                (fallback for fallback in fallbacks if len(match_columns(fallback)) == 1), None
            )
            columns = match_columns(column) if column else []
            if conflicting_names := [other for other in bound if set(columns) & set(bound[other])]:
                raise ColumnConflictError(
                    f"`{name}` and `{conflicting_names[0]}` would both read `{column}`"
                )
            bound[name] = columns
        if bound[name]:
            decision = {"columns": bound[name], "had_fallbacks": bool(fallbacks)}
            binding.merge_decisions({scope: {f"attribute {name}": decision}})
    return bound


def _match_named_columns(
    request: ColumnRequest,
    stored_decision: Mapping[str, Any] | None,
    match_columns: Callable[[str], list[str]],
) -> list[str]:
    def match_all_columns(names: Sequence[str]) -> list[str]:
        groups = [match_columns(name) for name in names]
        return [name for group in groups for name in group] if all(groups) else []

    if stored_decision and len(columns := match_all_columns(stored_decision["columns"])) == len(
        stored_decision["columns"]
    ):
        return columns
    columns = match_all_columns(request.declared)
    # A vector column and a numbered group are interchangeable, but two different groups are not.
    is_other_group = stored_decision and min(len(columns), len(stored_decision["columns"])) > len(
        request.declared
    )
    return [] if is_other_group else columns


def lookup_class_codes(vocabulary: Sequence[str], categories: Sequence[str]) -> list[int]:
    """Return the index of each of `categories` in `vocabulary`, or -1 if it is absent.

    A word with no exact match matches its only normalized variant, as `TRUE` matches `true`.
    So does a numeral of equal value, and among booleans another spelling, such as `1`.
    """
    codes = {name: code for code, name in enumerate(vocabulary)}
    if all(name in codes for name in categories):
        return [codes[name] for name in categories]
    are_booleans = all(name.lower() in _BOOLEANS for name in vocabulary)

    def get_variant_key(name: str) -> object:
        if are_booleans:
            return _BOOLEANS.get(name.lower(), name)
        return Decimal(name) if _NUMERAL.fullmatch(name) else normalize_category(name)

    variants: dict[object, int] = {}
    for name, code in codes.items():
        is_word = len(name) > _MAX_SYMBOL_LENGTH and not any(map(str.isdigit, name))
        if is_word or not isinstance(get_variant_key(name), str):
            key = get_variant_key(name)
            variants[key] = -1 if key in variants else code
    return [codes.get(name, variants.get(get_variant_key(name), -1)) for name in categories]


def normalize_category(category: str) -> str:
    """Remove differences in letter case, character width and a trailing period."""
    return unicodedata.normalize("NFKC", category).casefold().rstrip(".")
