"""Source spans and compiler diagnostics, shared by the CLI and the language server."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Literal

from gnnspec.errors import GnnspecError

_MAX_DISPLAY_COLUMNS = 120


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    text: str = field(repr=False)
    is_library: bool = False

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(accumulate((len(line) + 1 for line in self.lines), initial=0))

    def get_position(self, offset: int) -> tuple[int, int]:
        """Return the 1-based line and column of the character at `offset`."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1


@dataclass(frozen=True, slots=True)
class Span:
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def excerpt(self) -> str:
        """The span's text with whitespace collapsed, truncated for use in an error message."""
        text = " ".join(self.text.split())
        return text if len(text) <= 48 else f"{text[:45]}..."

    @property
    def line(self) -> int:
        return self.source.get_position(self.start)[0]

    def extend_to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end)

    def __str__(self) -> str:
        line, column = self.source.get_position(self.start)
        return f"{self.source.path}:{line}:{column}"


@dataclass(frozen=True)
class Label:
    span: Span
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    label: str = ""
    related: tuple[Label, ...] = ()
    help: str | None = None
    severity: Literal["error", "warning"] = "error"


class SpecError(GnnspecError):
    """Raised for an invalid spec. `diagnostics` has one entry per independent error."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return render_diagnostics(self.diagnostics)


def make_spec_error(
    code: str,
    message: str,
    span: Span,
    *,
    label: str = "",
    related: Iterable[Label] = (),
    help: str | None = None,
) -> SpecError:
    return SpecError([Diagnostic(code, message, span, label, tuple(related), help)])


def render_diagnostics(diagnostics: Iterable[Diagnostic]) -> str:
    return "\n\n".join(_render_diagnostic(diagnostic) for diagnostic in diagnostics)


def _render_diagnostic(diagnostic: Diagnostic) -> str:
    primary = Label(diagnostic.span, diagnostic.label)
    labels_by_line: dict[tuple[Source, int], list[Label]] = {}
    for label in (primary, *diagnostic.related):
        labels_by_line.setdefault((label.span.source, label.span.line), []).append(label)
    margin = " " * max(len(str(line)) for _, line in labels_by_line)

    output_lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    for (source, line), labels in labels_by_line.items():
        arrow = "-->" if labels[0] is primary else ":::"
        text, *underlines = _underline_labels(source.lines[line - 1], labels, primary)
        output_lines += [f"{margin}{arrow} {labels[0].span}", f"{margin} |"]
        output_lines += [
            f"{line:>{len(margin)}} | {text}",
            *(f"{margin} | {underline}" for underline in underlines),
        ]
    if diagnostic.help:
        output_lines.append(f"help: {diagnostic.help}")
    return "\n".join(line.rstrip() for line in output_lines)


def _underline_labels(line: str, labels: list[Label], primary: Label) -> list[str]:
    """Return `line` (cropped around the first label if long), then one underline row per label."""
    columns = [label.span.source.get_position(label.span.start)[1] - 1 for label in labels]
    first_column = (
        max(0, columns[0] - _MAX_DISPLAY_COLUMNS // 2) if len(line) > _MAX_DISPLAY_COLUMNS else 0
    )
    visible_text = line[first_column : first_column + _MAX_DISPLAY_COLUMNS]
    # Control characters in a spec must not reach the terminal.
    rows = ["".join(character if character.isprintable() else " " for character in visible_text)]
    for column, label in sorted(zip(columns, labels, strict=True), key=lambda pair: -pair[0]):
        indent = min(max(column - first_column, 0), len(visible_text))
        length = max(1, min(label.span.end - label.span.start, len(visible_text) - indent))
        rows.append(f"{' ' * indent}{('^' if label is primary else '-') * length} {label.text}")
    return rows
