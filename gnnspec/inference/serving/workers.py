"""Queues that batch concurrent requests, and worker processes for molecule requests."""

import asyncio
import json
import os
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gnnspec.inference.serving.handlers import MoleculeRequest
from gnnspec.inference.serving.protocol import Limits, Reply, RequestError, make_error_reply

_CONCURRENCY_WINDOW = 8
"""The window size, in batches, for measuring peak concurrency."""
_ARRIVAL_TIMEOUT_SECONDS = 0.002
_MAX_WAIT_COUNT = 4

type BatchFunction[R] = Callable[[Sequence[R]], Awaitable[list[Reply]]]


class BatchQueue[R]:
    """Divides concurrent requests evenly among workers. A single request is never delayed."""

    def __init__(self, workers: Sequence[BatchFunction[R]], max_batch_rows: int) -> None:
        self._idle_workers, self._max_batch_rows = list(workers), max_batch_rows
        self._waiting: deque[tuple[R, int, asyncio.Future[Reply]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._worker_count, self._running_count = len(workers), 0
        self._concurrencies: deque[int] = deque(maxlen=_CONCURRENCY_WINDOW)
        self._share_filled = asyncio.Event()
        self._share = 1
        self.batch_count = 0

    async def submit(self, request: R, row_count: int) -> Reply:
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, row_count, future))
        if len(self._waiting) >= self._share:
            self._share_filled.set()
        if self._idle_workers:
            task = asyncio.create_task(self._drain_queue(self._idle_workers.pop()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await future

    async def _drain_queue(self, worker: BatchFunction[R]) -> None:
        while self._waiting:
            if not (batch := await self._take_batch()):
                break
            self.batch_count += 1
            self._running_count += len(batch)
            try:
                replies = await worker([request for request, _, _ in batch])
            except Exception as error:
                for future in (future for _, _, future in batch if not future.done()):
                    future.set_exception(error)
                continue
            finally:
                self._running_count -= len(batch)
            for (_, _, future), reply in zip(batch, replies, strict=True):
                if not future.done():
                    future.set_result(reply)
        self._idle_workers.append(worker)

    async def _take_batch(self) -> list[tuple[R, int, asyncio.Future[Reply]]]:
        """Dequeue up to (recent peak concurrency / worker count) requests, as they arrive."""
        self._concurrencies.append(self._running_count + len(self._waiting))
        self._share = -(-max(self._concurrencies) // self._worker_count)
        # With several workers, an idle one would otherwise incur the batch overhead per request.
        for _ in range(_MAX_WAIT_COUNT if self._worker_count > 1 else 0):
            if (waiting_count := len(self._waiting)) >= self._share:
                break
            self._share_filled.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._share_filled.wait(), _ARRIVAL_TIMEOUT_SECONDS)
            if len(self._waiting) <= waiting_count:
                break
        batch, row_count = list[tuple[R, int, asyncio.Future[Reply]]](), 0
        while self._waiting and len(batch) < self._share:
            row_count += self._waiting[0][1]
            if batch and row_count > self._max_batch_rows:
                break
            batch.append(self._waiting.popleft())
        return batch


class MoleculeWorker:
    """A process for molecules: RDKit holds the GIL, and a crash in it must not stop the server."""

    def __init__(self, runs: Sequence[Path], embeddings: bool, limits: Limits) -> None:
        self._configuration = [list(map(str, runs)), embeddings, asdict(limits)]
        self._process: asyncio.subprocess.Process | None = None

    async def __call__(self, requests: Sequence[MoleculeRequest]) -> list[Reply]:
        if replies := await self._run_batch(requests):
            return replies
        message = "the worker process stopped while it computed this request"
        for request in requests:
            error = RequestError(request.field, message, 500)
            replies += await self._run_batch([request]) or [make_error_reply(error)]
        return replies

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _run_batch(self, requests: Sequence[MoleculeRequest]) -> list[Reply]:
        """Exchange one line of JSON with the process. Return no replies if it has stopped."""
        messages: list[Any] = [requests]
        if self._process is None:
            messages.insert(0, self._configuration)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.worker_process"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                limit=sys.maxsize // 2,
            )
        stdin, stdout, line = self._process.stdin, self._process.stdout, b""
        assert stdin and stdout
        if not stdin.is_closing():
            stdin.write("".join(f"{json.dumps(message)}\n" for message in messages).encode())
            line = await stdout.readline()
        if not line.endswith(b"\n"):
            await self.close()
            return []
        return [Reply(status, body.encode()) for status, body in json.loads(line)]
