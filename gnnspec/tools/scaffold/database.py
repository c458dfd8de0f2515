"""`gnnspec init` for a relational database, with a task file, a declared target or a column."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gnnspec.compiler.frontend.checker.analysis import analyze_source
from gnnspec.compiler.frontend.checker.futures import PREDICATES
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.parser import parse_expression
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.passes.sampling.sampled import build_sampled_program
from gnnspec.core import diagnostics
from gnnspec.core.schema import TASK
from gnnspec.data.dataset import Categories, DataError, Indices
from gnnspec.data.layout import GRAPHS, find_graph_column
from gnnspec.data.readers.databases import DatabaseSource
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table, format_list, normalize_name
from gnnspec.data.task_files import TaskSource
from gnnspec.tools.formatter import format_source
from gnnspec.tools.scaffold.columns import (
    CLASS_NAME_PATTERN,
    InferredAttribute,
    InferredColumns,
    is_binary,
)
from gnnspec.tools.scaffold.database_columns import (
    TimeSelector,
    exclude_drifting_inputs,
    select_inputs,
)
from gnnspec.tools.scaffold.database_diagram import format_schema, render_diagram
from gnnspec.tools.scaffold.database_keys import DatabaseTable, ForeignKey, find_keys, split_words
from gnnspec.tools.scaffold.database_model import DATABASE_LAYERS, DatabaseModel
from gnnspec.tools.scaffold.dependence import Dependence, measure_dependence
from gnnspec.tools.scaffold.exemptions import check_exempt_names, format_keep_help, is_exempt
from gnnspec.tools.scaffold.inferred_schema import RESERVED_NAMES, make_identifier
from gnnspec.tools.scaffold.spec_text import (
    Scaffold,
    format_attribute,
    format_block,
    format_comment,
)
from gnnspec.tools.scaffold.targets import (
    TYPE_SUFFIX_PATTERN,
    check_target,
    declare_target,
    infer_target,
)
from gnnspec.tools.scaffold.training_rows import FIXED_RANDOM_SPLIT, find_split_definition
from gnnspec.training.partition import partition_dataset
from gnnspec.training.setup import load_training_data
from gnnspec.training.splits import TRAIN

_RESERVED_NAMES = {*RESERVED_NAMES, TASK, "index", "at", "sampler", "loss", "lr_schedule"}
_MAX_SEPARATE_NUMBERS = 3
_LEAK_REASONS = {Dependence.COPY: "a copy of", Dependence.DETERMINES_TARGET: "determines"}
_BATCH_SIZE = 256
_LINK_BATCH_SIZE = 4096
_TARGET_LINK_STEPS = 300
_TARGET_STEPS = 1000
_MIN_EPOCHS, _MAX_EPOCHS = 2, 40


def generate_database_spec(
    source: Source,
    predict: Sequence[str],
    time_columns: Mapping[str, str],
    entity: str | None,
    keep: Sequence[str] = (),
) -> Scaffold | None:
    """Return None if `source` is a graph that is stored as node and edge tables."""
    is_explicit = bool(entity) or isinstance(source, TaskSource | DatabaseSource)
    is_task = bool(entity) or isinstance(source, TaskSource)
    if not is_task and _is_graph_source(source, predict):
        return None
    scaffolder = _DatabaseScaffolder(source)
    has_key_chain = any(
        table.parents and any(key.child is not table for key in table.children)
        for table in scaffolder.tables
    )
    if not is_explicit and not has_key_chain:
        return None
    check_exempt_names(keep, {table.name: table.table.names for table in scaffolder.tables})
    return scaffolder.build_scaffold(predict, time_columns, entity, keep)


def _is_graph_source(source: Source, predict: Sequence[str]) -> bool:
    is_declared = isinstance(source, DatabaseSource)
    if isinstance(source, DatabaseSource) and source.foreign_keys:
        return False
    if (len(source.openers) < 3 and not is_declared) or source.find_table(
        *GRAPHS, "edges", "nodes"
    ):
        return True
    try:
        tables = [source[name] for name in source.openers]
    except DataError:
        return True
    is_link_task = any(
        source.find_table(name) and not any(table.find_column(name) for table in tables)
        for name in predict
    )
    return is_link_task or any(
        find_graph_column(table) or (table.find_endpoint_columns() and not table.find_column("id"))
        for table in tables
    )


class _DeclaredLinks(NamedTuple):
    name: str
    item_key: ForeignKey
    definition: str


class _DatabaseScaffolder:
    def __init__(self, source: Source) -> None:
        self._source, self._used_names = source, set(_RESERVED_NAMES)
        self._notes: list[str] = []
        self._definitions: dict[str, str] = {}
        self._task = None
        self._links: _DeclaredLinks | None = None
        if isinstance(source, TaskSource):
            self._task = DatabaseTable(TASK, TASK, source.task)
        self.tables = []
        for name in source.openers:
            if self._task and _is_task_file(source[name], self._task.table):
                self._notes.append(f"excluded the table `{name}` (it has the labels of a task)")
                continue
            set_name = self._allocate_name("_".join(split_words(name)) or name)
            if normalize_name(set_name) != normalize_name(name):
                set_name = self._allocate_name(name)
            self.tables.append(DatabaseTable(name, set_name, source[name]))
        database = source.database if isinstance(source, TaskSource) else source
        find_keys(self.tables, self._task, database)

    def build_scaffold(
        self,
        predict: Sequence[str],
        time_columns: Mapping[str, str],
        entity: str | None,
        keep: Sequence[str],
    ) -> Scaffold:
        if entity:
            self._declare_task(entity, predict)
        self.tables += filter(None, [self._task])
        root = self._task if entity else self._select_targets(predict)
        for table in self.tables:
            for key in table.parents:
                words = split_words(key.column)
                stem = "_".join(words[:-1] if len(words) > 1 else words)
                key.name = self._allocate_name(f"{table.name.rstrip('_')}_{stem}")
        split_columns = (
            find_split_definition(InferredColumns(root.table), root.key_columns) if root else []
        )
        if root:
            root.excluded_columns |= dict.fromkeys(split_columns, "a split")
        timed_tables = [table for table in self.tables if not (entity and table is root)]
        times = TimeSelector(timed_tables, None if entity else self._task).select_times(
            time_columns
        )
        if self._task and not isinstance(self._task.time, str):
            raise self._task.table.make_missing_column_error("time", "for the time of each row")
        for table in self.tables:
            select_inputs(table)
            if table is self._task:
                reason = "a task's other columns may be labels"
                table.excluded_columns |= {x.columns[0]: reason for x in table.inputs}
                table.inputs = []
            for column in split_columns if table is root else ():
                table.excluded_columns.pop(column, None)

        settings = {}
        if split_columns and normalize_name(split_columns[0]) != "split":
            settings["split"] = f"given({json.dumps(split_columns[0], ensure_ascii=False)})"
        elif root and not split_columns and not root.time:
            settings["split"] = FIXED_RANDOM_SPLIT
        label_count = 0
        if root:
            training_rows, training_end = self._find_training_rows(root, settings)
            label_count = len(training_rows)
            for table in times if root.time and not entity else ():
                exclude_drifting_inputs(table, times[table], training_end, keep)
            for table in (x for x in times if root.time and not (times[x] <= training_end).any()):
                table.notes.append("not read: all its rows are later than the training labels")
                for key in table.parents:
                    key.parent.children.remove(key)
            if root is not self._task:
                _exclude_label_copies(root, training_rows, keep)
        for table in self.tables:
            _assign_attribute_names(table, concatenate_numeric=not entity)
        text = self._format_spec(root, settings, label_count)
        notes = [f"{table.name}: {note}" for table in self.tables for note in _list_notes(table)]
        return Scaffold(
            format_source(diagnostics.Source(Path("generated.gnn"), text)),
            (*format_schema(self.tables), *notes, *self._notes),
            root is not None,
            render_diagram(self.tables),
        )

    def _allocate_name(self, text: str) -> str:
        self._used_names.add(name := make_identifier(text, self._used_names))
        return name

    def _declare_task(self, entity: str, predict: Sequence[str]) -> None:
        if self._task or len(predict) != 1:
            raise DataError("--entity requires one `--predict 'future(...)'`, and no --task")
        matches = [
            candidate
            for candidate in self.tables
            if normalize_name(entity) in (*candidate.nouns, candidate.name) and candidate.key
        ]
        if not matches:
            names = format_list(table.name for table in self.tables if table.key)
            raise DataError(
                f"--entity: `{entity}` is not a table with a key; expected one of {names}"
            )
        call = parse_expression(diagnostics.Source(Path("--predict"), predict[0]))
        if not isinstance(call, tree.Call) or not call.arguments:
            raise DataError(
                f"with --entity, --predict takes `future(EXPRESSION, days = N)`, got `{predict[0]}`"
            )
        value = call.arguments[0].value
        while isinstance(value, tree.Group):
            value = value.inner
        is_bool = isinstance(value, tree.Binary | tree.Unary) and value.operator in PREDICATES
        task = self._task = DatabaseTable(TASK, TASK, Table.from_columns(TASK, {}), time="time")
        if isinstance(value, tree.Call) and value.callee.span.text == "list" and value.arguments:
            item_key = self._find_foreign_key(value.arguments[0].value.span.text)
            name = self._allocate_name(f"next_{item_key.parent.name}")
            self._links = _DeclaredLinks(name, item_key, predict[0])
        else:
            task.targets = [InferredAttribute("label", "bool" if is_bool else "float", ("label",))]
            self._definitions["label"] = predict[0]
        key = ForeignKey(task, str(matches[0].key), matches[0], np.zeros(1, np.int32))
        task.parents.append(key)
        key.parent.children.append(key)

    def _find_foreign_key(self, name: str) -> ForeignKey:
        keys = {f"{x.name}.{key.column}": key for x in self.tables for key in x.parents}
        for candidate, key in keys.items():
            if normalize_name(candidate) == normalize_name(name):
                return key
        raise DataError(f"--predict: `list` takes a foreign key, one of {format_list(keys, 30)}")

    def _select_targets(self, predict: Sequence[str]) -> DatabaseTable | None:
        task, root = self._task, self._task
        if task and not task.parents:
            keys = format_list(f"{table.name}.{table.key}" for table in self.tables if table.key)
            raise DataError(
                f"{task.table.file}: no column is the key of a table; the keys are {keys}\n"
                "help: name the entity's column as in the database"
            )
        if task and not predict:
            raise DataError(f"{task.table.file}: pass the label column to --predict")
        for argument in predict:
            match = TYPE_SUFFIX_PATTERN.fullmatch(argument)
            table, column = self._find_column(match[1] if match else argument)
            if root not in (None, table):
                raise DataError(
                    f"the columns of --predict must be in one table, got {format_list(predict)}"
                )
            root = table
            table.targets.append(_infer_target(table, column, match[2] if match else None))
            for key in [key for key in table.parents if key.column == column]:
                table.parents.remove(key)
                key.parent.children.remove(key)
        return root

    def _find_column(self, name: str) -> tuple[DatabaseTable, str]:
        """`name` is a column, or `TABLE.COLUMN`."""
        tables, (table_name, _, column_name) = self.tables, name.partition(".")
        if self._task:
            if (column := self._task.table.find_column(name)) is None:
                raise self._task.table.make_missing_column_error(name, "to predict")
            return self._task, column
        matches = [
            (candidate, column)
            for candidate in tables
            if (column := candidate.table.find_column(name))
        ] or [
            (table, column)
            for table in tables
            if normalize_name(table_name) in table.nouns
            if (column := table.table.find_column(column_name))
        ]
        if len(matches) > 1:
            choices = format_list(f"{table.table_name}.{column}" for table, column in matches)
            raise DataError(f"--predict: `{name}` is ambiguous\nhelp: pass one of {choices}")
        if not matches:
            raise DataError(f"--predict: no table of {self._source.name} has a column `{name}`")
        return matches[0]

    def _find_training_rows(
        self, root: DatabaseTable, settings: Mapping[str, str]
    ) -> tuple[Indices, float]:
        """Return the training labels and their latest time, from a model that reads no column."""
        drafts = [replace(table) for table in self.tables]
        for table in drafts:
            _assign_attribute_names(table, concatenate_numeric=False)
        targets = drafts[self.tables.index(root)].targets
        body = [
            f"output y{index} = on(zeros([{_format_output_width(root, target)}]), {root.name})"
            for index, target in enumerate(targets)
        ]
        lines = [f"predict {root.name}.{x.name} from y{index}" for index, x in enumerate(targets)]
        if links := self._links:
            body = [f"output y = on(zeros([1]), pairs({links.name}))"]
            lines = [f"predict {links.name} from y"]
        lines += (f"{name} = {value}" for name, value in settings.items())
        blocks = [format_block("model Draft", body), format_block("train", lines)]
        program = _check_spec("\n".join([self._format_graph(drafts), *blocks]))
        dataset = load_training_data(program, self._source)
        rows, split_ids = dataset.nodes[root.name], partition_dataset(program, dataset, 0).sets
        name = links.name if links else root.name
        end = dataset.compute_training_cutoff({name: split_ids[name] == TRAIN})
        if links:
            return np.flatnonzero(split_ids[name] == TRAIN), end
        is_training = (split_ids[root.name] == TRAIN) & rows.get_valid_mask(targets[0].name)
        return np.flatnonzero(is_training[rows.original_order]), end

    def _format_graph(self, tables: Sequence[DatabaseTable]) -> str:
        lines = [line for note in self._notes for line in format_comment(note)]
        for table in tables:
            lines += [line for note in _list_notes(table) for line in format_comment(note)]
            time = (
                table.time.name if isinstance(table.time, ForeignKey) else _quote_name(table.time)
            )
            header = f"node {table.name}" + f" from {_quote_name(table.key)}" * bool(table.key)
            attributes = [*map(format_attribute, table.inputs)] + [
                " = ".join(filter(None, [format_attribute(x), self._definitions.get(x.name)]))
                for x in table.targets
            ]
            lines.append(
                f"{header} at {time}" + f" {{ {', '.join(attributes)} }}" * bool(attributes)
            )
            lines += (
                f"edge {key.name}: {table.name} -> {key.parent.name} from {_quote_name(key.column)}"
                for key in table.parents
            )
        if links := self._links:
            target = links.item_key.parent.name
            lines.append(f"edge {links.name}: {TASK} -> {target} = {links.definition}")
        return format_block("graph", lines)

    def _format_link_spec(self, root: DatabaseTable, links: _DeclaredLinks, link_count: int) -> str:
        graph, score = self._format_graph(self.tables), self._allocate_name("score")
        draft = _check_spec(f"{graph}\nmodel Draft {{ output y = degree({links.item_key.name}) }}")
        keys = {key.name: key for table in self.tables for key in table.parents}
        path = [keys[name] for name in draft.schema.futures[links.name].value.path]
        model = DatabaseModel(root, True, self._used_names)
        value = model.emit_link_score(links.name, links.item_key, path)
        blocks = [graph, *_format_model([*model.body, f"output {score} = {value}"], "size = 16")]
        lines = [f"predict {links.name} from {score}", "negatives = 4"]
        epochs = _TARGET_LINK_STEPS * _LINK_BATCH_SIZE / link_count
        options = f"batch = {_LINK_BATCH_SIZE}, recent = true"
        return _add_train_block(blocks, lines, model, options, epochs)

    def _format_spec(
        self, root: DatabaseTable | None, settings: Mapping[str, str], label_count: int
    ) -> str:
        if root and self._links:
            return self._format_link_spec(root, self._links, label_count)
        if root is None:
            embedded = max(self.tables, key=lambda table: (len(table.children), table.table.count))
            model = DatabaseModel(replace(embedded, time=None), False, self._used_names)
        else:
            model = DatabaseModel(root, root is self._task, self._used_names)
        if (representation := model.emit_representation()) is None:
            raise DataError(
                f"{self._source.name}: the model has no inputs: no table with a usable "
                "column or with events is connected to the predicted rows"
            )
        body, lines = list(model.body), []
        if root is None:
            body.append(f"output {self._allocate_name('embedding')} = {representation}")
        for target in root.targets if root else ():
            assert root is not None
            name, width = self._allocate_name("score"), _format_output_width(root, target)
            body.append(
                f"output {name} = linear({representation}, {width}, init = zeros)"
                f" + mlp(dropout({representation}, drop), [4 * size, {width}])"
            )
            lines.append(f"predict {root.name}.{target.name} from {name}")
        parameters = ", ".join(["size = 16", *["drop = 0.1"] * bool(root)])
        blocks = [self._format_graph(self.tables), *_format_model(body, parameters)]
        if root is None:
            return "\n\n".join(blocks) + "\n"
        lines += (f"{name} = {value}" for name, value in settings.items())
        lines += ["loss = huber"] * any(target.type.startswith("float") for target in root.targets)
        options = f"batch = {_BATCH_SIZE}" + ", recent = true" * bool(root.time)
        epochs = _TARGET_STEPS * _BATCH_SIZE / max(label_count, 1)
        return _add_train_block(blocks, lines, model, options, epochs)


def _format_model(body: Sequence[str], parameters: str) -> list[str]:
    """Return the blocks of the layers that `body` calls, followed by the model block."""
    text = "\n".join(body)
    layers = [x for name, x in DATABASE_LAYERS.items() if f"{name}(" in text or name == "Log"]
    return [*layers, format_block(f"model Starter({parameters})", body)]


def _add_train_block(
    blocks: Sequence[str],
    lines: Sequence[str],
    model: DatabaseModel,
    sampler_options: str,
    epochs: float,
) -> str:
    """Return the spec text, with the inferred training settings appended to `lines`."""
    program = _check_spec("\n".join([*blocks, format_block("train", lines)]))
    depth = build_sampled_program(program, None).blocks.depth
    sizes = [model.fanouts.get(level, "all") for level in range(depth)]
    settings = [
        f"sampler = neighbors([{', '.join(map(str, sizes))}], {sampler_options})",
        "optimizer = adamw(lr = 0.01, weight_decay = 0.1)",
        "lr_schedule = cosine()",
        f"epochs = {min(max(round(epochs), _MIN_EPOCHS), _MAX_EPOCHS)}",
    ]
    return "\n\n".join([*blocks, format_block("train", [*lines, *settings])]) + "\n"


def _quote_name(column: str | None) -> str:
    return json.dumps(column, ensure_ascii=False) if column else "none"


def _check_spec(text: str) -> Program:
    analysis = analyze_source(diagnostics.Source(Path("generated.gnn"), text))
    if analysis.program is None:
        raise diagnostics.SpecError(analysis.diagnostics)
    return analysis.program


def _is_task_file(table: Table, task: Table) -> bool:
    """Whether a table of the database is the task's file, or that of another task."""
    has_same_columns = set(map(normalize_name, task.names)) == set(map(normalize_name, table.names))
    return has_same_columns or "split" in map(
        normalize_name, find_split_definition(InferredColumns(table), ())
    )


def _infer_target(table: DatabaseTable, column: str, type_name: str | None) -> InferredAttribute:
    columns = InferredColumns(table.table)
    if type_name:
        return declare_target(columns, column, type_name)
    check_target(columns, column)
    values = columns[column]
    if isinstance(values, Categories) or values.shape[1] > 1:
        return infer_target(columns, column, None)
    if is_binary(values[~np.isnan(values)]):
        return InferredAttribute(column, "bool", (column,))
    is_key = any(key.column == column for key in table.parents)
    # A small-integer future label is far more often a count or a rank than a class.
    is_class = is_key or CLASS_NAME_PATTERN.search(normalize_name(column))
    return InferredAttribute(column, "class" if is_class else "float", (column,))


def _format_output_width(table: DatabaseTable, target: InferredAttribute) -> str:
    return f"classes({table.name}.{target.name})" if target.is_class else str(target.width)


def _exclude_label_copies(root: DatabaseTable, rows: Indices, keep: Sequence[str]) -> None:
    """Exclude the label-leaking columns of the labelled table and its parent and child tables."""
    joins = [(root, rows), *((key.parent, key.parent_rows[rows]) for key in root.parents)]
    for key in (key for key in root.children if key.child is not root):
        # One child row per label keeps the samples independent. Index -1 writes to a sentinel slot.
        child_rows = np.full(root.table.count + 1, -1)
        child_rows[key.parent_rows] = np.arange(len(key.parent_rows))
        joins.append((key.child, child_rows[rows]))
    test_count = sum(len(table.inputs) for table, _ in joins)

    def read_values(table: DatabaseTable, x: InferredAttribute, indices: Indices) -> np.ndarray:
        column = InferredColumns(table.table)[x.columns[0]]
        if isinstance(column, Categories):
            column = np.where(column.codes < 0, np.nan, column.codes)[:, None]
        return np.append(column[:, 0].astype(np.float64), np.nan)[indices]

    for target in root.targets:
        labels = read_values(root, target, rows)
        order = np.argsort(labels, kind="stable")[: np.isfinite(labels).sum()]
        is_class = not target.type.startswith("float")
        for table, indices in joins:
            for x in [x for x in table.inputs if x.type in ("float", "class")]:
                if is_exempt(keep, table.name, x.columns[0]):
                    continue
                values = read_values(table, x, indices[order])
                dependence = measure_dependence(
                    values, labels[order], is_class, x.is_class, test_count
                )
                if dependence in _LEAK_REASONS:
                    table.inputs.remove(x)
                    reason = f"{_LEAK_REASONS[dependence]} `{target.name}`"
                    table.excluded_columns[x.columns[0]] = reason
                    table.notes.append(format_keep_help(table.name, x.columns))


def _assign_attribute_names(table: DatabaseTable, concatenate_numeric: bool) -> None:
    """Assign an identifier to each attribute, and concatenate a wide table's numeric columns."""
    numbers = [x for x in table.inputs if x.type == "float" and x.feature_kind == "numbers"]
    if concatenate_numeric and len(numbers) > _MAX_SEPARATE_NUMBERS:
        columns = tuple(x.columns[0] for x in numbers)
        table.inputs = [x for x in table.inputs if x not in numbers]
        table.inputs.append(InferredAttribute("numbers", f"float[{len(columns)}]", columns))
    used_names = {"id", "index", "batch", "count", "src", "dst", "from"}

    def rename_attribute(attribute: InferredAttribute) -> InferredAttribute:
        used_names.add(name := make_identifier(attribute.name, used_names))
        return replace(attribute, name=name)

    table.targets = [*map(rename_attribute, table.targets)]
    table.inputs = [*map(rename_attribute, table.inputs)]


def _list_notes(table: DatabaseTable) -> list[str]:
    by_reason = defaultdict(list)
    for column, reason in table.excluded_columns.items():
        by_reason[reason].append(column)
    notes = [f"excluded {format_list(names, 30)} ({reason})" for reason, names in by_reason.items()]
    return [*notes, *table.notes]
