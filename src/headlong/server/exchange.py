"""One request for a completion, from its body to its last byte."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from headlong.core.result import Chunk, Result
from headlong.server.bodies import encode, error_response, json_response, read_body
from headlong.server.engine import Ticket
from headlong.server.errors import as_api_error
from headlong.server.fields import Order, read_order
from headlong.server.guard import TENANT
from headlong.server.replies import Reply
from headlong.server.service import Service
from headlong.server.settings import PATIENCE_SECONDS

# As nginx counts a client that left.
_GONE = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """It does its work as it is sent, which is where a disconnect can be seen."""

    def __init__(self, service: Service, chat: bool) -> None:
        super().__init__()
        self._service, self._chat = service, chat
        self._arrived = time.perf_counter()
        self._streaming = False
        self._results: dict[int, Result] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _GONE
        try:
            await self._answer(scope, receive, send)
            status = 200
        except (ClientDisconnect, TimeoutError):
            # To end without a response would be logged as a fault of ours.
            if not self._streaming:
                await Response(status_code=_GONE)(scope, receive, send)
        except Exception as failure:
            error = as_api_error(failure)
            status = error.status
            if self._streaming:
                await self._send_events(send, [error.body()], last=True)
            else:
                await error_response(error)(scope, receive, send)
        finally:
            self._service.metrics.requests.labels(status).inc()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        body = await read_body(Request(scope, receive))
        has_template = service.tokenizer.chat_template is not None
        order = read_order(body, self._chat, has_template, service.settings)
        copies = service.copies(order)
        with service.place(len(order.prompts) * order.n // copies):
            tasks = await asyncio.to_thread(service.prepare, order, scope[TENANT])
            ticket = Ticket(tasks, order.n // copies, order.stream)
            reply = Reply(
                order, service.settings.name, service.tokenizer, copies, service.end_tokens
            )
            watcher = asyncio.create_task(_watch(receive, ticket))
            try:
                service.engine.submit(ticket)
                async for number, chunks in self._news(ticket):
                    if order.stream:
                        await self._send_events(send, reply.events(number, chunks))
            finally:
                ticket.cancel()
                watcher.cancel()
            service.note_latency(time.perf_counter() - self._arrived)
            if order.stream:
                usage = (
                    [reply.usage_event(await self._usage(order, reply))]
                    if order.include_usage
                    else []
                )
                await self._send_events(send, usage, last=True)
            else:
                whole = reply.whole(self._in_order(), await self._usage(order, reply))
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await json_response(whole)(scope, receive, send)

    async def _news(self, ticket: Ticket) -> AsyncIterator[tuple[int, list[Chunk]]]:
        metrics, first = self._service.metrics, True
        while len(self._results) < len(ticket.tasks):
            if (news := await ticket.news.get()) is None:
                raise ClientDisconnect
            number, chunks = news
            if isinstance(chunks, BaseException):
                raise as_api_error(chunks)
            if first:
                metrics.first_token.observe(time.perf_counter() - self._arrived)
                first = False
            if result := chunks[-1].result:
                self._results[number] = result
                metrics.count(result)
            yield number, chunks

    def _in_order(self) -> list[Result]:
        return [self._results[number] for number in sorted(self._results)]

    async def _usage(self, order: Order, reply: Reply) -> dict[str, Any]:
        arguments = self._in_order(), self._service.settings.token_limit
        if order.options.get("prediction"):
            return await asyncio.to_thread(reply.usage, *arguments)
        return reply.usage(*arguments)

    async def _send_events(
        self, send: Send, events: Iterable[dict[str, Any]], last: bool = False
    ) -> None:
        """The stream starts with its first event, so that an early failure still has a status."""
        body = b"".join(b"data: %s\n\n" % encode(event) for event in events)
        async with asyncio.timeout(PATIENCE_SECONDS):
            if not self._streaming:
                self._streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            body += b"data: [DONE]\n\n" * last
            await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _watch(receive: Receive, ticket: Ticket) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.cancel()
    ticket.news.put_nowait(None)
