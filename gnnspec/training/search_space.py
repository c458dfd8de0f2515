"""The search space of a spec: converts trial parameters to overrides, and to new source text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any, Self

from gnnspec.compiler.frontend.syntax.parser import parse_file
from gnnspec.compiler.frontend.syntax.search_ranges import SearchRange, find_search_ranges
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Source, Span
from gnnspec.training.default_ranges import INITIAL_TRIALS, insert_default_ranges, replace_spans

Parameters = Mapping[str, str | int | float]
"""By range name, the source text of a choice, or a number within the bounds."""


@dataclass(frozen=True)
class SearchSpace:
    source: Source
    """The spec, with default ranges inserted if it has none."""
    ranges: Mapping[str, SearchRange]
    """Keyed by owner name, which is numbered if the owner has several ranges."""

    @classmethod
    def from_program(cls, program: Program) -> Self:
        source = next(iter(program.sources.values()))
        if not find_search_ranges(file := parse_file(source)):
            source = Source(source.path, insert_default_ranges(file, program.settings))
        return cls.from_source(source)

    @classmethod
    def from_source(cls, source: Source) -> Self:
        ranges = find_search_ranges(parse_file(source))
        counts, indices = Counter(r.owner for r in ranges), Counter[str]()
        named_ranges = {}
        for search_range in ranges:
            indices[owner := search_range.owner] += 1
            named_ranges[f"{owner}.{indices[owner]}" if counts[owner] > 1 else owner] = search_range
        return cls(source, named_ranges)

    @cached_property
    def template(self) -> str:
        """The source without defaults, which is the same for a spec and its tuned version."""
        return self.format_spec(dict.fromkeys(self.ranges, ""))

    @cached_property
    def defaults(self) -> Parameters:
        return {
            name: type(r.bounds[0])(r.default.text.replace(" ", "")) if r.bounds else r.default.text
            for name, r in self.ranges.items()
        }

    def list_initial_trials(self) -> list[Parameters]:
        """Return the defaults, then each of `INITIAL_TRIALS` that lies within the ranges."""

        def is_in_range(name: str, value: str | int) -> bool:
            if (search_range := self.ranges.get(name)) is None:
                return False
            if bounds := search_range.bounds:
                return isinstance(value, int) and bounds[0] <= value <= bounds[1]
            return any(value == span.text for span in search_range.choices)

        trials = (x for x in INITIAL_TRIALS if all(starmap(is_in_range, x.items())))
        return [self.defaults, *({**self.defaults, **trial} for trial in trials)]

    def build_distributions(self, previous: list[Parameters]) -> dict[str, Any]:
        """Each range's choices are extended with its default and its values in `previous`."""
        from optuna import distributions

        result: dict[str, Any] = {}
        for name, search_range in self.ranges.items():
            if (bounds := search_range.bounds) is None:
                choices = [span.text for span in search_range.choices]
                choices += (str(parameters[name]) for parameters in (self.defaults, *previous))
                result[name] = distributions.CategoricalDistribution(list(dict.fromkeys(choices)))
            elif isinstance(bounds[0], int):
                low, high = map(int, bounds)
                result[name] = distributions.IntDistribution(low, high, search_range.is_logarithmic)
            else:
                result[name] = distributions.FloatDistribution(*bounds, search_range.is_logarithmic)
        return result

    def round_parameters(self, parameters: Parameters) -> Parameters:
        """Round sampled floats to three significant digits, so that the spec stays readable."""
        rounded = dict(parameters)
        for name, value in parameters.items():
            bounds = self.ranges[name].bounds
            if bounds and isinstance(value, float) and value != self.defaults[name]:
                short_value = float(f"{value:.3g}")
                rounded[name] = short_value if bounds[0] <= short_value <= bounds[1] else value
        return rounded

    def build_overrides(self, parameters: Parameters) -> dict[str, str]:
        owners = {r.owner: r.owner_value for r in self.ranges.values()}
        return {
            owner: replace_spans(
                value,
                [(r.span, str(parameters[n])) for n, r in self.ranges.items() if r.owner == owner],
            )
            for owner, value in owners.items()
        }

    def format_spec(self, parameters: Parameters) -> str:
        """Return the source with `parameters` as the defaults. No other character changes."""
        edits = [
            (search_range.default, str(parameters[name]))
            for name, search_range in self.ranges.items()
            if parameters[name] != self.defaults[name]
        ]
        return replace_spans(Span(self.source, 0, len(self.source.text)), edits)
