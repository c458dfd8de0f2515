"""The FastAPI application, and the server that runs it."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from gnnspec.errors import GnnspecError
from gnnspec.inference.serving import protocol
from gnnspec.inference.serving.protocol import RequestError
from gnnspec.inference.serving.service import PredictionService

_BODY_TIMEOUT_SECONDS = 30
_SHUTDOWN_TIMEOUT_SECONDS = 30


def create_app(service: PredictionService, on_ready: Callable[[], None] = lambda: None) -> FastAPI:
    @asynccontextmanager
    async def manage_workers(app: FastAPI) -> AsyncIterator[None]:
        try:
            await service.run_warmup()
            on_ready()
            yield
        finally:
            await service.close()

    name = service.predictor.models[0].predictor.metadata["name"]
    app = FastAPI(title=f"gnnspec: {name}", lifespan=manage_workers, redoc_url=None)
    request_schema = protocol.PredictRequest.model_json_schema()

    @app.post(
        "/predict",
        response_model=protocol.PredictResponse,
        responses={status: {"model": protocol.ErrorResponse} for status in (400, 413, 422, 503)},
        openapi_extra={
            "requestBody": {
                "required": True,
                "content": {"application/json": {"schema": request_schema}},
            }
        },
    )
    async def predict(request: Request) -> Response:
        """Predict for `ids` of the served graph, or for new `tables` or `smiles`."""
        start = time.perf_counter()
        service.pending_count += 1
        try:
            if service.pending_count > service.limits.max_pending:
                raise RequestError("body", "too many requests are pending; retry later", 503)
            reply = await service.handle_request(await _read_body(request, service.limits))
        except RequestError as error:
            reply = protocol.make_error_reply(error)
        finally:
            service.pending_count -= 1
        service.record_reply(reply.status, time.perf_counter() - start)
        return Response(reply.body, reply.status, media_type="application/json")

    def bypass_router(app: ASGIApp) -> ASGIApp:
        """Call `predict` directly, to avoid routing and dependency injection overhead."""

        async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
            is_prediction = scope.get("method") == "POST" and scope["path"] == "/predict"
            handler = await predict(Request(scope, receive)) if is_prediction else app
            await handler(scope, receive, send)

        return dispatch

    app.add_middleware(bypass_router)

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        """Responds once the model and graph are loaded."""
        limits = asdict(service.limits) | {
            "max_molecules": protocol.MAX_MOLECULES,
            "max_smiles_length": protocol.MAX_SMILES_LENGTH,
        }
        return {"status": "ok", "model": name, "limits": limits}

    @app.get("/metrics")
    async def get_metrics() -> dict[str, Any]:
        """Request counts since startup, and latency quantiles of the latest 10,000 requests."""
        return service.get_metrics()

    return app


async def _read_body(request: Request, limits: protocol.Limits) -> bytes:
    size_error = f"the body exceeds the limit of {limits.max_bytes:,} bytes"
    if int(request.headers.get("content-length", 0)) > limits.max_bytes:
        raise RequestError("body", size_error, 413)
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.max_bytes:
                    raise RequestError("body", size_error, 413)
    except (TimeoutError, ClientDisconnect):
        message = f"the body was not complete within {_BODY_TIMEOUT_SECONDS} seconds"
        raise RequestError("body", message, 408) from None
    return bytes(body)


def run_server(service: PredictionService, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM, then complete the pending requests and return."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        raise GnnspecError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
    app = create_app(service, lambda: print(f"serving on {url}; see {url}/docs", flush=True))
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    # After its graceful shutdown, uvicorn passes the signal on to the previous handler.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    gc.freeze()  # Full collections would otherwise traverse every imported module.
    with listener:
        server.run([listener])
    if not server.started and not server.should_exit:
        raise GnnspecError("the server failed to start")
