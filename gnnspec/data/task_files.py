"""Attaches a task file, which has a row for each query about an entity, to a data source."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gnnspec.core.schema import TASK, Schema
from gnnspec.data.dataset import DataError
from gnnspec.data.readers import objects, open_source
from gnnspec.data.readers.files import read_table
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table


@dataclass(kw_only=True)
class TaskSource(Source):
    database: Source
    task: Table


def attach_task(data: Any, task: Any) -> Any:
    """Return `data` with the rows of `task`, a path or a data frame, as the set `task`."""
    if task is None:
        return data
    source = open_source(data)
    if not isinstance(task, str | os.PathLike):
        table = objects.read_frame(task, "the task")
    elif Path(task).is_file():
        table = read_table(Path(task))
    else:
        raise DataError(f"{task}: no such file")
    shared_fields = {field.name: getattr(source, field.name) for field in fields(Source)}
    return TaskSource(**shared_fields, database=source, task=table)


def check_task_set(source: Source, schema: Schema) -> None:
    is_read = any(key.source == TASK for key in schema.foreign_keys.values())
    if isinstance(source, TaskSource) and not is_read:
        raise DataError(
            f"{source.task.file}: the spec has no set `{TASK}` with a foreign key to read it into\n"
            f'help: declare `node {TASK}` and `edge subject: {TASK} -> ENTITY from "KEY"`'
        )
