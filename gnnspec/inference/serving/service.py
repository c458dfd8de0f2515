"""Routes each request to a queue, and records latencies."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from gnnspec.inference.molecule_chunks import get_molecule_options
from gnnspec.inference.run_predictor import RunPredictor
from gnnspec.inference.serving import protocol
from gnnspec.inference.serving.handlers import MoleculeRequest, RequestHandlers
from gnnspec.inference.serving.protocol import Limits, PredictRequest, Reply, RequestError, Row
from gnnspec.inference.serving.workers import BatchQueue, MoleculeWorker

_MAX_BATCH_IDS = 4096
_MAX_BATCH_MOLECULES = 256
_LATENCY_WINDOW = 10_000


class PredictionService:
    """All methods run on the event loop. Each kind of request has its own queue and workers."""

    def __init__(
        self, predictor: RunPredictor, limits: Limits, worker_count: int, on_demand: bool = False
    ) -> None:
        """Unless `on_demand`, all rows of the served graph are predicted now."""
        self.predictor, self.limits = predictor, limits
        options = get_molecule_options(predictor.models[0])
        self._smiles_column, self._is_format_1 = options.smiles_column, options.use_chiral_tags
        handlers = RequestHandlers(predictor, limits)
        if not on_demand:
            handlers.precompute_rows()
        runs = [model.run_directory or model.path for model in predictor.models]
        self._workers = [
            MoleculeWorker(runs, predictor.has_embeddings, limits) for _ in range(worker_count)
        ]
        self._molecules = BatchQueue[MoleculeRequest](self._workers, _MAX_BATCH_MOLECULES)
        self._ids, self._tables = (
            BatchQueue[PredictRequest]([_make_async_function(handler)], max_rows)
            for handler, max_rows in (
                (handlers.handle_id_requests, _MAX_BATCH_IDS),
                (handlers.handle_table_requests, 0),
            )
        )
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._status_counts = Counter[int]()
        self.pending_count = 0

    async def run_warmup(self) -> None:
        """Start the workers and compile the graph's stages, before the first request."""
        if column := self._smiles_column:
            request = MoleculeRequest("smiles", [{column: "CCO"}])
            await asyncio.gather(*(worker([request]) for worker in self._workers))
        if members := self.predictor.members:
            rows = members[0].dataset.sets[members[0].model.primary_set]
            if "id" in rows.keys:
                ids = rows.keys["id"][:1].cast("string").to_pylist()
                await self._ids.submit(PredictRequest.model_validate({"ids": ids}), 1)

    async def close(self) -> None:
        for worker in self._workers:
            await worker.close()

    async def handle_request(self, body: bytes) -> Reply:
        request = protocol.parse_request(body, self.limits)
        if request.top and all(target.attribute for target in self.predictor.models[0].targets):
            raise RequestError("top", "`top` requires a model that predicts links")
        if request.smiles is not None:
            # Format 1 does not record whether its data was molecules.
            if not self._smiles_column and not self._is_format_1:
                raise RequestError("smiles", "the model was not trained on molecules")
            column = self._smiles_column or "smiles"
            rows = [{column: x} if isinstance(x, str) else x for x in request.smiles]
            return await self._submit_molecules("smiles", rows)
        if request.tables is None:
            return await self._ids.submit(request, max(len(request.ids or ()), 1))
        if (
            self._smiles_column
            and len(request.tables) == 1
            and request.ids is None
            and not request.attach
        ):
            [(name, rows)] = request.tables.items()
            return await self._submit_molecules(f"tables.{name}", rows)
        return await self._tables.submit(request, 1)

    def record_reply(self, status: int, seconds: float) -> None:
        self._status_counts[status] += 1
        self._latencies.append(seconds)

    def get_metrics(self) -> dict[str, Any]:
        quantiles = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if self._latencies else {}
        latencies = np.array(self._latencies) * 1000
        return {
            "request_count": self._status_counts.total(),
            "status_counts": {str(status): n for status, n in self._status_counts.items()},
            "batch_count": sum(x.batch_count for x in (self._ids, self._tables, self._molecules)),
            "pending_count": self.pending_count,
            "latency_ms": {
                name: float(np.quantile(latencies, quantile))
                for name, quantile in quantiles.items()
            },
        }

    async def _submit_molecules(self, field: str, rows: list[Row]) -> Reply:
        if not rows:
            return protocol.make_reply([], [])
        if len(rows) > (limit := min(protocol.MAX_MOLECULES, self.limits.max_rows)):
            raise RequestError(
                field, f"`{field}` exceeds the limit of {limit:,} molecules, got {len(rows):,}", 413
            )
        protocol.check_cell_count(field, rows, self.limits)
        for index, row in enumerate(rows):
            for name, value in row.items():
                if isinstance(value, str) and len(value) > protocol.MAX_SMILES_LENGTH:
                    limit, cell = protocol.MAX_SMILES_LENGTH, f"{field}[{index}]"
                    message = (
                        f"`{cell}`: `{name}` exceeds the limit of {limit:,} characters"
                        f", got {len(value):,}"
                    )
                    raise RequestError(cell, message, 413)
        return await self._molecules.submit(MoleculeRequest(field, rows), len(rows))


def _make_async_function[Argument, Result](
    function: Callable[[Argument], Result],
) -> Callable[[Argument], Awaitable[Result]]:
    return lambda argument: asyncio.to_thread(function, argument)
