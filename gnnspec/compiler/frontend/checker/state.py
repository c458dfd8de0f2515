"""Checker state: call frames, diagnostics and symbol information."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Module,
    PathSegment,
    Value,
)
from gnnspec.compiler.frontend.checker.weights import Path, Weights
from gnnspec.compiler.ir.node import Arena, Node
from gnnspec.compiler.ir.outline import Outline, Site
from gnnspec.compiler.ir.program import Init
from gnnspec.core import limits
from gnnspec.core.diagnostics import Diagnostic, Span, SpecError

Key = str | tuple[Node, str]
"""A local variable's name, or a (set, attribute name) pair."""

_IMPLICIT_TARGETS = ("value", "result", "update", "aggregate")


class AbortChecking(Exception):
    """Aborts checking. The cause is already in `State.diagnostics`."""


@dataclass
class PassState:
    edges: Node
    message: Node | None = None
    result: Node | None = None
    updated: bool = False


@dataclass
class Frame:
    """The scope of one layer call, or of the model."""

    module: Module
    values: dict[Key, Value] = field(default_factory=dict)
    path: Path = ()
    call: Span | None = None
    caller: "Frame | None" = None
    owner: object = None
    """The definition being evaluated."""
    defined_at: dict[Key, Span] = field(default_factory=dict)
    arguments: dict[str, Span] = field(default_factory=dict)
    """For a library layer, the span of the user's argument for each parameter."""
    iteration_path: tuple[int, ...] = ()
    """The source offset and iteration index of each enclosing loop that creates weights."""
    assignment_target: str = "value"
    """The variable being assigned, which prefixes the names of new weights."""
    outer_assignment_target: str = "value"
    """The variable that the enclosing `pass` is assigned to."""
    edges: Node | None = None
    """The edge set that a bare `src` or `dst` refers to."""
    pass_state: PassState | None = None
    stage: tuple[Node, ...] | None = None
    """Under `order`, the sets that the current stage may assign."""
    ordered_sets: tuple[Node, ...] = ()
    staged_locals: set[str] = field(default_factory=set)
    in_scan: bool = False
    """True inside `scan`, where reading a value with a time axis yields its current step."""
    in_loop: bool = False
    loop_span: Span | None = None

    @contextmanager
    def override_fields(self, **changes: Any) -> Iterator[None]:
        previous_values = {name: getattr(self, name) for name in changes}
        self.__dict__.update(changes)
        try:
            yield
        finally:
            self.__dict__.update(previous_values)

    def walk_stack(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.caller

    def get_site(self, span: Span) -> Site:
        return (*self._call_spans, span)

    @cached_property
    def _call_spans(self) -> Site:
        return self.caller.get_site(self.call) if self.caller and self.call else ()

    @property
    def variable_name(self) -> str:
        """The innermost user-named variable being assigned."""
        return (
            self._caller_variable_name
            if self.assignment_target in _IMPLICIT_TARGETS
            else self.assignment_target
        )

    @cached_property
    def _caller_variable_name(self) -> str:
        return self.caller.variable_name if self.caller else ""


@dataclass(frozen=True)
class SymbolInfo:
    """The value and definition site of a name, for the language server."""

    value: Value
    defined_at: Span | None


class State:
    """Checker state shared by all frames."""

    def __init__(self, may_skip_iterations: bool = False) -> None:
        self.may_skip_iterations, self.has_skipped_iterations = may_skip_iterations, False
        self.arena = Arena()
        self.outline = Outline()
        self.weights = Weights()
        self.diagnostics: dict[Span, Diagnostic] = {}
        self.failure_count = 0
        self.symbols: dict[Span, SymbolInfo] = {}
        self.outputs: dict[str, tuple[Node, Span]] = {}
        self.requirements: list[Node] = []
        self.ordered_values: list[Node] = []
        """Every value assigned to a set under an `order`."""
        self.reads: dict[Span, Node] = {}
        """The input read at each source span."""
        self.scalings: dict[str, tuple[Node, Node]] = {}
        self.standardized: set[Node] = set()
        self.known: dict[Node, tuple[float, Span]] = {}
        """For each attribute that is passed to `known`, its `hide` fraction and source span."""
        self.relations: dict[Node, tuple[Node, Span]] = {}
        """For each set of typed pairs, its `by` attribute and source span."""
        self.sizes: Mapping[str, int] = {}
        """The sizes inferred from data, which include the residuals that `standardize` reads."""
        self.unsized: set[str] = set()
        self.sizes_read: set[str] = set()
        self.id_counter = count()
        self.loop: int | None = None
        self._step_count = 0

    def report_error(self, error: SpecError | AlreadyReportedError) -> None:
        self.failure_count += 1
        for diagnostic in error.diagnostics if isinstance(error, SpecError) else ():
            self.diagnostics.setdefault(diagnostic.span, diagnostic)
            if diagnostic.code == "limit" or len(self.diagnostics) >= limits.MAX_REPORTED_ERRORS:
                raise AbortChecking

    @contextmanager
    def recover_from_errors(self) -> Iterator[None]:
        try:
            yield
        except (SpecError, AlreadyReportedError) as error:
            self.report_error(error)

    def count_steps(self, steps: int, frame: Frame, span: Span) -> None:
        self._step_count += steps
        if self._step_count + len(self.arena.nodes) > limits.MAX_UNROLLED_STEPS:
            enclosing_spans = [
                candidate
                for stack_frame in frame.walk_stack()
                for candidate in (stack_frame.loop_span, stack_frame.call)
                if candidate
            ]
            user_spans = [
                candidate
                for candidate in (span, *enclosing_spans)
                if not candidate.source.is_library
            ]
            message = f"this unrolls to more than {limits.MAX_UNROLLED_STEPS:,} steps"
            help_text = (
                "use fewer iterations; `scan` and `converge` loop at run time and do not unroll"
            )
            self.report_error(
                SpecError([Diagnostic("limit", message, user_spans[-1], help=help_text)])
            )

    def get_scaling_buffers(self, attribute: Node, span: Span) -> tuple[Node, Node]:
        """Return the buffers for an input's mean and standard deviation, fitted in training."""
        mean = self.get_scaling_buffer(attribute, "mean", 0.0, span)
        scale = self.get_scaling_buffer(attribute, "scale", 1.0, span)
        return self.scalings.setdefault(attribute.attrs.name, (mean, scale))

    def get_scaling_buffer(
        self, attribute: Node, leaf: str, initial_value: float, span: Span
    ) -> Node:
        name, shape = attribute.attrs.name, attribute.type.features
        owner = PathSegment(f"scaling_{name.replace('.', '_')}", ())
        if not owner.label.isascii():
            owner = PathSegment("scaling", (span.start,))
        return self.weights.get_or_create_weight(
            (owner, PathSegment(leaf, ())), shape, Init("constant", initial_value), span, False
        )
