"""One request for a completion, from its body to its last byte.

The event loop only passes bytes and chunks along. Work that grows with a request runs in a worker.
"""

import asyncio
import time
from collections.abc import Sequence

from fastapi import Request
from starlette.types import Scope, Send

from headlong.api.engine_thread import Ticket, Update
from headlong.core.result import Chunk, Result
from headlong.engine.scheduler import Tenant
from headlong.server.bodies import encode_reply, parse_body, read_body
from headlong.server.delivery import Delivery, while_connected
from headlong.server.errors import ApiError, as_api_error
from headlong.server.guard import KEY
from headlong.server.replies import Reply
from headlong.server.service import Service, ServingPlan


class Exchange(Delivery):
    def __init__(self, service: Service, protocol: type[Reply]) -> None:
        super().__init__(service.metrics)
        self._service, self._protocol = service, protocol
        self._reply: Reply | None = None
        self._has_first_token = False
        self._updates = asyncio.Queue[Update]()
        # Of the prompts that are being answered, by their numbers.
        self._tickets: dict[int, Ticket] = {}
        self._results: dict[int, Result] = {}

    async def _serve(self, request: Request, send: Send) -> None:
        content = await read_body(request)
        await while_connected(request.receive, self._answer(content, request.scope, send))

    def _failure(self, error: ApiError) -> bytes:
        return self._reply.failure(error) if self._reply else b""

    async def _answer(self, content: bytearray, scope: Scope, send: Send) -> None:
        service, run, size = self._service, self._service.workers.run, len(content)
        with service.place(1, key := scope[KEY]):
            async with service.turn(size):
                plan = await run(self._plan, content)
            request, tenant = plan.request, service.tenants.find(key, plan.request.salt)
            self._reply = reply = self._protocol(service, plan)
            with service.place(plan.window * plan.tasks - 1, key):
                try:
                    await self._generate(plan, key, tenant, reply, size, send)
                finally:
                    for ticket in self._tickets.values():
                        ticket.cancel()
                service.note_latency(time.perf_counter() - self._arrived)
                final = await run(self._final_bytes, plan, reply)
                if request.stream:
                    await self._send_events(send, final, last=True)
                else:
                    await self._send_whole(send, final)

    def _plan(self, content: bytearray) -> ServingPlan:
        return self._service.plan(self._protocol.parse(parse_body(content), self._service))

    async def _generate(
        self,
        plan: ServingPlan,
        key: int | None,
        tenant: Tenant,
        reply: Reply,
        body_bytes: int,
        send: Send,
    ) -> None:
        """A later prompt joins the engine's queue at its end, behind other clients' requests."""
        service, prompts, submitted = self._service, len(plan.request.prompts), 0

        def prepare(numbers: range) -> dict[int, Ticket]:
            tickets = {}
            for number in numbers:
                tasks, first = service.prepare(plan, tenant, number), number * plan.tasks
                reply.expect(first, tasks)
                tickets[number] = Ticket(tasks, first, plan.request.stream, self._updates, loop)
            return tickets

        loop = asyncio.get_running_loop()
        while submitted < prompts or self._tickets:
            if numbers := range(submitted, prompts)[: plan.window - len(self._tickets)]:
                async with service.turn(body_bytes):
                    tickets = await service.workers.run(prepare, numbers)
                submitted = numbers.stop
                self._tickets |= tickets
                for ticket in tickets.values():
                    service.submit(ticket, key)
            updates, failure = await self._next_updates(plan)
            if updates and plan.request.stream:
                events, refusal = await service.workers.run(_events, reply, updates)
                await self._send_events(send, events)
                failure = failure or refusal
            if failure:
                raise as_api_error(failure)

    async def _next_updates(
        self, plan: ServingPlan
    ) -> tuple[list[tuple[int, list[Chunk]]], BaseException | None]:
        """All chunks that the engine has sent, up to the first failure."""
        metrics, updates = self._service.metrics, list[tuple[int, list[Chunk]]]()
        while not (updates and self._updates.empty()):
            number, chunks = await self._updates.get()
            if isinstance(chunks, BaseException):
                return updates, chunks
            updates.append((number, chunks))
            if not self._has_first_token:
                self._has_first_token = True
                metrics.first_token.observe(time.perf_counter() - self._arrived)
            if result := chunks[-1].result:
                self._results[number] = result
                metrics.count(result)
                first = self._tickets[prompt := number // plan.tasks].first
                if all(first + at in self._results for at in range(plan.tasks)):
                    del self._tickets[prompt]
        return updates, None

    def _final_bytes(self, plan: ServingPlan, reply: Reply) -> bytes:
        """The whole reply, or the end of a stream."""
        results = [self._results[number] for number in sorted(self._results)]
        return reply.ending(results) if plan.request.stream else encode_reply(reply.whole(results))


def _events(
    reply: Reply, updates: Sequence[tuple[int, list[Chunk]]]
) -> tuple[bytes, ApiError | None]:
    """What came before a failure is still sent."""
    lines: list[bytes] = []
    try:
        for number, chunks in updates:
            lines += reply.lines(number, chunks)
    except ApiError as error:
        return b"".join(lines), error
    return b"".join(lines), None
