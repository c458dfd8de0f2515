"""Computes replies to batches of requests. Each reply is independent of the other requests."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from gnnspec.core.schema import GLOBAL
from gnnspec.data.dataset import Indices
from gnnspec.data.readers.source import Source
from gnnspec.data.table import Table
from gnnspec.errors import GnnspecError
from gnnspec.inference.predict import Predictions
from gnnspec.inference.run_predictor import RunPredictor, build_ensemble_tables, load_members
from gnnspec.inference.selection import open_id_table
from gnnspec.inference.serving.protocol import (
    Limits,
    PredictRequest,
    Reply,
    RequestError,
    Row,
    make_error_reply,
    make_reply,
)

if TYPE_CHECKING:
    from gnnspec.inference.attachment import GraphAttacher

_CONVERSION_ERRORS = pa.ArrowInvalid | pa.ArrowTypeError | pa.ArrowNotImplementedError
_logger = logging.getLogger("gnnspec.serve")


class MoleculeRequest(NamedTuple):
    field: str
    rows: list[Row]


class RequestHandlers:
    def __init__(self, predictor: RunPredictor, limits: Limits) -> None:
        self._predictor, self._model, self._limits = predictor, predictor.models[0], limits
        self._has_links = any(target.attribute is None for target in self._model.targets)
        self._precomputed: pa.Table | None = None

    def precompute_rows(self) -> None:
        """Precompute the served graph's predictions, except for links, edges and forecasts."""
        members, name = self._predictor.members, self._model.primary_set
        is_rowwise = not self._has_links and not self._model.is_forecast
        if members and is_rowwise and name not in members[0].dataset.edges:
            self._precomputed = build_ensemble_tables(members).get(name)

    def handle_id_requests(self, requests: Sequence[PredictRequest]) -> list[Reply]:
        batches = [[x] for x in requests] if self._has_links else [requests]
        return [
            reply for batch in batches for reply in _isolate_errors(self._predict_ids, batch, "ids")
        ]

    def handle_table_requests(self, requests: Sequence[PredictRequest]) -> list[Reply]:
        return [_isolate_errors(self._predict_tables, [x], "tables")[0] for x in requests]

    def handle_molecule_requests(self, requests: Sequence[MoleculeRequest]) -> list[Reply]:
        # Only rows with the same columns and types are batched, so that batching does not affect
        # parsing. An object or an integer beyond int64 would change the type of its column.
        groups, is_rowwise = defaultdict(list), self._model.primary_set == GLOBAL
        for index, request in enumerate(requests):
            cells = [cell for row in request.rows for cell in row.items()]
            is_batchable = is_rowwise and not any(
                isinstance(x, dict) or (isinstance(x, int) and x.bit_length() > 63)
                for _, x in cells
            )
            types = frozenset((name, type(value)) for name, value in cells)
            groups[(request.field, types) if is_batchable else (index,)].append(index)
        replies: dict[int, Reply] = {}
        for indices in groups.values():
            batch = [requests[index] for index in indices]
            batch_replies = _isolate_errors(self._predict_molecules, batch, batch[0].field)
            replies.update(zip(indices, batch_replies, strict=True))
        return [replies[index] for index in range(len(requests))]

    def _predict_ids(self, requests: Sequence[PredictRequest]) -> list[Reply]:
        members = self._get_loaded_members("ids")
        tables = [open_id_table(request.ids) for request in requests]
        if self._precomputed is not None:
            selections = map(members[0].row_selector.find_input_rows, tables)
            return [make_reply(_take_rows(self._precomputed, rows), []) for rows in selections]
        member_rows = [
            [member.row_selector.find_input_rows(x) for x in tables] for member in members
        ]
        self._check_link_count(len(member_rows[0][0]), requests[0].top)
        input_rows = [np.concatenate(rows) for rows in member_rows]
        table = _get_first_table(build_ensemble_tables(members, input_rows, requests[0].top))
        if len(requests) == 1:
            return [make_reply(table.to_pylist(), [])]
        # A forecast has one row per step.
        step_count = table.num_rows // max(len(input_rows[0]), 1)
        return _split_rows(table, [len(rows) * step_count for rows in member_rows[0]])

    def _predict_tables(self, requests: Sequence[PredictRequest]) -> list[Reply]:
        [request] = requests
        is_attached = request.attach or request.ids is not None
        tables = {
            name: self._convert_rows(f"tables.{name}", rows)
            for name, rows in (request.tables or {}).items()
            if rows or not is_attached
        }
        input_rows = None
        if is_attached:
            ids = None if request.ids is None else open_id_table(request.ids)
            members = [
                attacher.attach_tables(Source.from_tables("`tables`", tables), ids)
                for attacher in self._attachers
            ]
        else:
            members = load_members(self._predictor.models, Source.from_tables("`tables`", tables))
        row_count = len(members[0].dataset.sets[self._model.primary_set].original_order)
        self._check_link_count(row_count, request.top)
        if is_attached and self._has_links:
            input_rows = [np.arange(row_count)] * len(members)
        results = build_ensemble_tables(members, input_rows, request.top)
        table = results.get(self._model.primary_set) if is_attached else None
        table = _get_first_table(results) if table is None else table
        return [make_reply(table.to_pylist(), _collect_notes(members))]

    def _predict_molecules(self, requests: Sequence[MoleculeRequest]) -> list[Reply]:
        field, rows = requests[0].field, [row for request in requests for row in request.rows]
        members = load_members(self._predictor.models, self._convert_rows(field, rows))
        notes = _collect_notes(members)
        if notes and len(requests) > 1:
            raise RequestError(field, "the notes of a batch must be attributed to its requests")
        if (is_rejected := members[0].dataset.graphs.original_order < 0).any():
            index = int(is_rejected.argmax())
            message = next(note for note in notes if f"index {index}," in note)
            raise RequestError(f"{field}[{index}]", message.rpartition(";")[0])
        table = _get_first_table(build_ensemble_tables(members))
        if len(requests) == 1:
            return [make_reply(table.to_pylist(), notes)]
        return _split_rows(table, [len(request.rows) for request in requests])

    @cached_property
    def _attachers(self) -> list["GraphAttacher"]:
        from gnnspec.inference.attachment import GraphAttacher

        return [GraphAttacher(member) for member in self._get_loaded_members("attach")]

    def _get_loaded_members(self, field: str) -> list[Predictions]:
        if self._predictor.members is None:
            raise RequestError(field, "no graph is served for `ids` or `attach`; pass --data")
        return self._predictor.members

    def _check_link_count(self, source_count: int, top_k: int | None) -> None:
        count, limit = source_count * (top_k or self._model.serving.top_k), self._limits.max_rows
        if self._has_links and count > limit:
            raise RequestError("top", f"`top` yields {count:,} rows; the limit is {limit:,}", 413)

    def _convert_rows(self, field: str, rows: list[Row]) -> Table:
        """Build the table in memory, so that no value is ever interpreted as a path."""
        names = list(dict.fromkeys(name for row in rows for name in row))
        if not rows:
            # An empty array has no keys, so create every column that a set could read.
            model = self._model
            attributes = model.schema.attributes.values()
            names = ["id", "src", "dst", *(column for a in attributes for column in a.columns)]
            names += (model.serving.time_columns or {}).values()
        columns = {name: [row.get(name) for row in rows] for name in names}
        return Table.from_columns(f"`{field}`", columns, locate=lambda row: f"index {row}")


def _isolate_errors[R](
    predict: Callable[[Sequence[R]], list[Reply]], requests: Sequence[R], field: str
) -> list[Reply]:
    """Run `requests` as one batch. On failure, bisect to isolate the failing request."""
    try:
        return predict(requests)
    except Exception as error:
        if len(requests) == 1:
            return [make_error_reply(_convert_error(error, field))]
    halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    return [reply for half in halves for reply in _isolate_errors(predict, half, field)]


def _convert_error(error: Exception, field: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, GnnspecError | _CONVERSION_ERRORS):
        return RequestError(field, str(error))
    _logger.error("a request failed", exc_info=error)
    return RequestError(field, "the prediction failed; see the server's log", 500)


def _get_first_table(tables: dict[str, pa.Table]) -> pa.Table:
    if not tables:
        raise GnnspecError("the model has no output on a node set, an edge set or `global`")
    return next(iter(tables.values()))


def _collect_notes(members: Sequence[Predictions]) -> list[str]:
    return list(dict.fromkeys(note for member in members for note in member.notes))


def _take_rows(table: pa.Table, rows: Indices) -> list[Row]:
    # `take` would concatenate the chunks of a table that was spooled to disk.
    if len(rows) == 1 or table.column(0).num_chunks > 1:
        return [table.slice(row, 1).to_pylist()[0] for row in rows.tolist()]
    return list(table.take(rows).to_pylist())


def _split_rows(table: pa.Table, row_counts: Sequence[int]) -> list[Reply]:
    rows = iter(table.to_pylist())
    return [make_reply(list(islice(rows, count)), []) for count in row_counts]
