"""Type-checks a spec and assembles its `Program`."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gnnspec.compiler.frontend.checker import coercion, names, objectives, training
from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.compiler.frontend.checker.differences import add_residuals
from gnnspec.compiler.frontend.checker.graph import DeclaredGraph
from gnnspec.compiler.frontend.checker.modules import (
    Loader,
    check_unique_names,
    make_duplicate_error,
)
from gnnspec.compiler.frontend.checker.signature import build_interface
from gnnspec.compiler.frontend.checker.state import AbortChecking, Frame, State, SymbolInfo
from gnnspec.compiler.frontend.checker.statements import Interpreter
from gnnspec.compiler.frontend.checker.values import Deferred, Layer, Poison, is_tensor
from gnnspec.compiler.frontend.checker.walks import validate_walk_settings
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.parser import parse_expression, parse_file, read_source
from gnnspec.compiler.frontend.syntax.search_ranges import find_search_ranges, get_tune_default
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.printer import format_type
from gnnspec.compiler.ir.program import Program, Scaling
from gnnspec.compiler.ir.transform import prune_unused_sequences
from gnnspec.core import limits
from gnnspec.core.diagnostics import Diagnostic, Label, Source, Span, SpecError, make_spec_error
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.core.schema import Target
from gnnspec.core.settings import SETTING_NAMES, Settings, find_unused_settings
from gnnspec.errors import suggest_similar_name

Block = TypeVar("Block", tree.Graph, tree.Model, tree.Train)

# Stack depth of the deepest legal spec: every nested layer call at the nesting limit, with a few
# Python frames per level.
_RECURSION_LIMIT = 8 * limits.MAX_NESTING_DEPTH * (limits.MAX_CALL_DEPTH + 2)


@dataclass(frozen=True)
class Analysis:
    diagnostics: tuple[Diagnostic, ...]
    program: Program | None
    """None if there are errors, or if the file declares only layers."""
    symbols: Mapping[Span, SymbolInfo]
    has_skipped_iterations: bool = False
    """Whether loop iterations were skipped. If so, `program` is None."""


def check_file(
    path: Path | str,
    overrides: Mapping[str, str] | None = None,
    sizes: Mapping[str, int] | None = None,
    library: Path | None = None,
) -> Program:
    """`overrides` maps names to expressions; `sizes` holds class counts inferred from data."""
    source = read_source(Path(path))
    analysis = analyze_source(source, overrides, sizes, library)
    if analysis.diagnostics:
        raise SpecError(analysis.diagnostics)
    if analysis.program is None:
        help_text = "add `model Name { output y = ... }`"
        raise make_spec_error(
            "no-model", "this file has no model", Span(source, 0, 0), help=help_text
        )
    return analysis.program


def analyze_source(
    source: Source,
    overrides: Mapping[str, str] | None = None,
    sizes: Mapping[str, int] | None = None,
    library: Path | None = None,
    may_skip_iterations: bool = False,
) -> Analysis:
    """With `may_skip_iterations`, a long loop exits once an iteration changes no type."""
    state, program = State(may_skip_iterations=may_skip_iterations), None
    outer_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(outer_limit, _RECURSION_LIMIT))
    try:
        with state.arena.activate(), suppress(AbortChecking), state.recover_from_errors():
            checker = _SpecChecker(state, parse_file(source), overrides or {}, sizes or {}, library)
            program = checker.check_spec()
    finally:
        sys.setrecursionlimit(outer_limit)
    diagnostics = sorted(
        state.diagnostics.values(),
        key=lambda diagnostic: (diagnostic.span.source is source, diagnostic.span.start),
    )
    program = None if diagnostics or state.has_skipped_iterations else program
    return Analysis(tuple(diagnostics), program, state.symbols, state.has_skipped_iterations)


class _SpecChecker:
    def __init__(
        self,
        state: State,
        file: tree.File,
        overrides: Mapping[str, str],
        sizes: Mapping[str, int],
        library: Path | None,
    ) -> None:
        self.state, self.file, self.overrides = state, file, dict(overrides)
        self.sizes = dict(sizes)
        state.sizes = self.sizes
        self.loader = Loader(state, file.span.source, library or SPECS_DIRECTORY)
        self.module = self.loader.build_module(file)
        self.interpreter = Interpreter(state, self.module)
        self.graph = DeclaredGraph(self.interpreter, self.sizes)
        self.model, self.train = (
            self._get_unique_block(tree.Model),
            self._get_unique_block(tree.Train),
        )
        self.entries = self.train.entries if self.train else ()
        self.defaults = (
            {parameter.name.text: parameter.default for parameter in self.model.parameters}
            if self.model
            else {}
        )
        self.settings = {
            entry.name.text: (entry.name.span, entry.value)
            for entry in self.entries
            if isinstance(entry, tree.Setting)
        }

    def _get_unique_block(self, block_type: type[Block]) -> Block | None:
        blocks = [block for block in self.file.declarations if isinstance(block, block_type)]
        with self.state.recover_from_errors():
            if len(blocks) > 1:
                first, second = (
                    Span(b.span.source, b.span.start, b.span.start + 5) for b in blocks[:2]
                )
                message = f"a spec may declare only one `{second.text}` block"
                raise make_spec_error(
                    "duplicate", message, second, related=[Label(first, "first declared here")]
                )
        return blocks[0] if blocks else None

    def check_spec(self) -> Program | None:
        state, interpreter = self.state, self.interpreter
        if graph := self._get_unique_block(tree.Graph):
            self.graph.declare_sets(graph)
        self._check_name_collisions()
        self.search_ranges = find_search_ranges(self.file)
        for name, text in self.overrides.items():
            with state.recover_from_errors():
                self._apply_override(name, text)
        self.graph.declare_attributes()
        for name, span in self.module.defined_at.items():
            interpreter.record_symbol(
                span, interpreter.resolve_declaration(self.module, name, span), span
            )

        if self.model:
            self._bind_parameters(self.model)
        settings = Settings()
        with state.recover_from_errors():
            settings = training.check_settings(self.settings, interpreter)
        if self.model:
            interpreter.run_block(self.model.body)
        for layer in (
            *self.loader.layers,
            *([Layer(self.model, self.module)] if self.model else []),
        ):
            if not layer.module.source.is_library:
                self._resolve_unexpanded_names(layer)
        if self.model is None:
            if self.train:
                raise make_spec_error("no-model", "there is no model to train", self.train.span)
            return None
        if not state.outputs and not state.failure_count:
            message = f"`{self.model.name.text}` has no output"
            raise make_spec_error(
                "no-output", message, self.model.name.span, help="add `output NAME = ...`"
            )
        targets = self._check_targets()
        settings = self._check_objectives(targets, settings)
        self._check_sizes()
        if not state.failure_count and (
            unused_settings := find_unused_settings(settings, tuple(targets))
        ):
            raise training.make_setting_error(unused_settings, self.settings)
        schema = None if state.failure_count else self.graph.build_schema(state.sizes_read)
        if schema and (walk_diagnostics := validate_walk_settings(settings, targets, schema)):
            raise training.make_setting_error(walk_diagnostics, self.settings)
        if state.failure_count:
            return None
        program = self._assemble_program(self.model, targets, settings)
        training.check_sampler(program, self.settings)
        return program

    def _check_name_collisions(self) -> None:
        """Constants, model parameters and settings share one namespace for overrides."""
        parameters = [parameter.name for parameter in self.model.parameters] if self.model else []
        settings = [entry.name for entry in self.entries if isinstance(entry, tree.Setting)]
        with self.state.recover_from_errors():
            check_unique_names([*parameters, *settings])
        for name in (*parameters, *settings):
            declaration = self.module.names.get(name.text)
            with self.state.recover_from_errors():
                if isinstance(declaration, Deferred) or (declaration and name in parameters):
                    raise make_duplicate_error(name, self.module.defined_at[name.text])

    def _apply_override(self, name: str, text: str) -> None:
        source = Source(Path(f"--set {name}"), text[: limits.MAX_FILE_CHARACTERS // 8])
        value_span = Span(source, 0, len(source.text))
        if source.text != text:
            raise make_spec_error(
                "limit",
                f"the value of `{name}` exceeds {limits.MAX_FILE_CHARACTERS // 8:,} characters",
                value_span,
            )
        const = self.module.names.get(name)
        default = const.expression if isinstance(const, Deferred) else self.defaults.get(name)
        default = get_tune_default(default) if default and self.search_ranges else default
        if isinstance(default, tree.Literal) and isinstance(default.value, str) and text[:1] != '"':
            value: tree.Expression = tree.Literal(span=value_span, value=text)
        else:
            value = parse_expression(source)
        if isinstance(const, Deferred):
            const.expression, const.module = value, self.module
        elif name in self.defaults:
            self.defaults[name] = value
        elif name in SETTING_NAMES:
            self.settings[name] = value_span, value
        elif "." in name:
            self.sizes.setdefault(name, coercion.to_size(self.interpreter.evaluate_operand(value)))
        else:
            consts = [
                identifier
                for identifier, other in self.module.names.items()
                if isinstance(other, Deferred)
            ]
            declared_names = [*consts, *self.defaults]
            name_list = ", ".join(f"`{identifier}`" for identifier in declared_names)
            hint = suggest_similar_name(name, [*declared_names, *SETTING_NAMES]) or (
                f"available names: {name_list}" if declared_names else None
            )
            message = f"the spec has no constant, parameter or setting called `{name}`"
            raise make_spec_error("unknown-name", message, value_span, help=hint)

    def _check_sizes(self) -> None:
        for name, text in self.overrides.items():
            attribute = self.graph.attributes.get(name)
            if name in self.sizes and (attribute is None or attribute.classes != self.sizes[name]):
                value_span = Span(Source(Path(f"--set {name}"), text), 0, len(text))
                raise make_spec_error(
                    "unknown-name", f"`{name}` is not an unsized class attribute", value_span
                )

    def _bind_parameters(self, model: tree.Model) -> None:
        interpreter = self.interpreter
        interpreter.frame.owner = model
        for parameter in model.parameters:
            name = parameter.name
            default = self.defaults[name.text]
            value = Poison()
            with self.state.recover_from_errors():
                if default is None:
                    help_text = f"write `{name.text} = VALUE`, or pass `--set {name.text}=VALUE`"
                    raise make_spec_error(
                        "arguments", f"`{name.text}` has no value", name.span, help=help_text
                    )
                with interpreter.frame.override_fields(assignment_target=name.text):
                    interpreter.store_value(
                        name.text, interpreter.evaluate_expression(default), name.span, name.text
                    )
            interpreter.frame.values.setdefault(name.text, value)

    def _resolve_unexpanded_names(self, layer: Layer) -> None:
        """Report undefined names in uncalled layers and untaken branches."""
        definition = layer.definition
        local_names = {name.text for name in names.collect_bound_names(definition)}
        visible_names = {*local_names, *layer.module.names, *PREDEFINED, "global"}
        for name in names.collect_read_names(definition):
            with self.state.recover_from_errors():
                if name.text not in visible_names:
                    raise names.make_unknown_name_error(name, Frame(layer.module, owner=definition))

    def _check_targets(self) -> list[Target]:
        targets = []
        lines = [entry for entry in self.entries if isinstance(entry, tree.Predict)]
        with self.state.recover_from_errors():
            check_unique_names(line.output for line in lines)
            if self.train and all(isinstance(entry, tree.Setting) for entry in self.entries):
                keyword = Span(
                    self.train.span.source, self.train.span.start, self.train.span.start + 5
                )
                help_text = "add `predict SET.ATTRIBUTE from OUTPUT`, or `minimize OUTPUT`"
                raise make_spec_error(
                    "setting",
                    "this `train` block has no `predict` or `minimize` statement",
                    keyword,
                    help=help_text,
                )
        for line in lines:
            with self.state.recover_from_errors():
                targets.append(training.check_target(line, self.graph, self.interpreter))
        return targets

    def _check_objectives(self, targets: list[Target], settings: Settings) -> Settings:
        state = self.state
        lines = [entry for entry in self.entries if isinstance(entry, tree.Minimize)]
        loss_terms = objectives.check_loss_terms(lines, settings, self.interpreter)
        if state.failure_count:
            return settings
        objectives.check_typed_pairs(state, targets, settings)
        known_labels = objectives.check_known_labels(state, targets) if self.train else {}
        return settings.model_copy(update={"loss_terms": loss_terms, "known_labels": known_labels})

    def _collect_next_states(self) -> dict[str, Node]:
        next_states = {}
        for name, attribute in self.graph.attributes.items():
            initial_state = self.graph.inputs[name]
            key = initial_state.args[0], attribute.name
            value = self.interpreter.frame.values[key]
            if attribute.kind == "state" and is_tensor(value) and value is not initial_state:
                if value.type != initial_state.type:
                    message = (
                        f"the state `{name}` must keep its declared shape: expected "
                        f"{format_type(initial_state.type)}, got {format_type(value.type)}"
                    )
                    raise make_spec_error(
                        "shape-mismatch", message, self.interpreter.frame.defined_at[key]
                    )
                next_states[f"{name}.next"] = value
                span = self.interpreter.frame.defined_at.get(key, self.file.span)
                self.state.outline.record_assignment("output", f"{name}.next", value, (span,))
        return next_states

    def _assemble_program(
        self, model: tree.Model, targets: list[Target], settings: Settings
    ) -> Program:
        state = self.state
        named_outputs = {
            name: value for name, (value, _) in state.outputs.items()
        } | self._collect_next_states()
        checks = list(dict.fromkeys(state.requirements))
        roots = prune_unused_sequences([*checks, *named_outputs.values()])
        roots, attributes = add_residuals(roots, self.graph.get_attributes(state.sizes_read))
        attributes = {**attributes, **objectives.describe_derived_inputs(roots, attributes)}
        outputs = dict(zip(named_outputs, roots[len(checks) :], strict=True))
        used_weight_ids = {
            node.attrs.number for node in sort_topologically(roots) if node.op == "weight"
        }
        # A weight that one `order` leaves unused may be used by another; checkpoints cover both.
        retained_weight_ids = used_weight_ids | {
            node.attrs.number
            for node in sort_topologically(state.ordered_values)
            if node.op == "weight"
        }
        weights = {
            weight_id: weight
            for weight_id, weight in state.weights.assign_names().items()
            if weight_id in retained_weight_ids
        }
        return Program(
            name=model.name.text,
            span=model.name.span,
            arena=state.arena,
            outputs=outputs,
            requirements=tuple(roots[: len(checks)]),
            weights=weights,
            interface=build_interface(roots, outputs, attributes, state.standardized),
            schema=self.graph.build_schema(state.sizes_read),
            targets=tuple(targets),
            settings=settings,
            scalings=tuple(
                Scaling(name, weights[mean.attrs.number].name, weights[scale.attrs.number].name)
                for name, (mean, scale) in state.scalings.items()
                if mean.attrs.number in used_weight_ids
            ),
            sources=self.loader.sources,
            overrides=self.overrides,
            sizes=self.sizes,
            unsized=tuple(sorted(state.unsized & state.sizes_read)),
            outline=state.outline,
        )
