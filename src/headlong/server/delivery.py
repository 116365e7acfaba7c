"""A response that is computed while it is sent, since only there can a disconnect be seen."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from headlong.server.bodies import error_response
from headlong.server.errors import ApiError, as_api_error
from headlong.server.metrics import Metrics
from headlong.server.settings import CLIENT_TIMEOUT_SECONDS

# nginx's status for a client that disconnected.
_CLIENT_CLOSED = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response, ABC):
    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self._metrics = metrics
        self._arrived = time.perf_counter()
        self._started = False

    @abstractmethod
    async def _serve(self, request: Request, send: Send) -> None: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> bytes:
        """The end of a stream."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, error = _CLIENT_CLOSED, None
        try:
            await self._serve(Request(scope, receive), send)
            status = 200
        except (ClientDisconnect, TimeoutError):
            # To end without a response would be logged as a fault of ours.
            error = None if self._started else ApiError(_CLIENT_CLOSED, "The client has gone.")
        except asyncio.CancelledError:
            error = ApiError(503, "The server was stopped before the answer was finished.")
        except Exception as failure:
            error = as_api_error(failure)
            status = error.status
        self._metrics.requests.labels(status).inc()
        with suppress(TimeoutError, asyncio.CancelledError):
            if error and self._started:
                await self._send_events(send, self._failure(error), last=True)
            elif error:
                await error_response(error, scope)(scope, receive, send)

    async def _send_whole(
        self, send: Send, body: bytes, kind: bytes = b"application/json", *more: tuple[bytes, bytes]
    ) -> None:
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *more]
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._started = True
            await send({"type": "http.response.body", "body": body})

    async def _send_events(self, send: Send, body: bytes, last: bool = False) -> None:
        """The stream starts with its first event, so that an early failure still has a status."""
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            if not self._started:
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": body, "more_body": not last})


async def while_connected(receive: Receive, answer: Coroutine[None, None, None]) -> None:
    answering = asyncio.create_task(answer)
    watching = asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        answering.cancel()
    await asyncio.wait([answering])
    if answering.cancelled():
        raise ClientDisconnect
    answering.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
