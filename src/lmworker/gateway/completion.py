"""One of OpenAI's requests, from its jobs' start to their end or its caller's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import Response, StreamingResponse

from lmworker import sse
from lmworker.client.asynchronous import AsyncJob
from lmworker.client.router import Router
from lmworker.errors import Error
from lmworker.events import Event
from lmworker.gateway.http import as_json, error_frame
from lmworker.gateway.keys import Caller
from lmworker.gateway.request_log import note_job
from lmworker.openai_api.orders import Order
from lmworker.openai_api.replies import Replies
from lmworker.settings import GatewaySettings

_EVENTS_HELD = 256


class Completion:
    """`respond`, then `close`, however the first has ended."""

    def __init__(self, order: Order, caller: Caller, router: Router, settings: GatewaySettings):
        self._order, self._router, self._settings = order, router, settings
        self._ids = [caller.new_id() for _ in order.requests]
        self._replies = Replies(order, self._ids[0])
        self._unfinished: list[AsyncJob] = []
        self._readers: list[asyncio.Task[Any]] = []
        self._events: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(_EVENTS_HELD)

    async def respond(self) -> Response:
        """A stream waits for its first event, so that a refused job gets its proper status."""
        queue = await self._router.queue_for(self._order.model)
        for job_id, fields in zip(self._ids, self._order.requests, strict=True):
            self._unfinished.append(self._router.job(job_id))
            own = {"job_id": job_id, "unread_timeout": self._settings.orphan_timeout}
            await self._router.generate(queue, fields | own)
            note_job(self._ids[0])
        headers = {"X-Request-Id": self._ids[0]}
        if self._order.streams:
            self._readers += (
                asyncio.create_task(self._follow(*job)) for job in enumerate(self._unfinished)
            )
            return StreamingResponse(self._stream(await self._next()), 200, sse.HEADERS | headers)
        results = [asyncio.create_task(job.result()) for job in self._unfinished]
        self._readers += results
        reply = self._replies.whole(await asyncio.gather(*results))
        self._unfinished = []
        return as_json(reply, headers=headers)

    async def close(self) -> None:
        """Cancel whatever still runs. If Redis is away, `orphan_timeout` does that."""
        for reader in self._readers:
            reader.cancel()
        if not self._replies.is_over:
            await asyncio.gather(*map(_cancel, self._unfinished))

    async def _follow(self, index: int, job: AsyncJob) -> None:
        try:
            async for event in job.events():
                await self._events.put((index, event))
        except Exception as error:
            await self._events.put(error)

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(self._settings.keep_alive):
                taken = await self._events.get()
        except TimeoutError:
            return sse.KEEP_ALIVE
        if isinstance(taken, Exception):
            raise taken
        return b"".join(map(sse.frame, self._replies.chunks(*taken)))

    async def _stream(self, first: bytes) -> AsyncIterator[bytes]:
        yield first
        try:
            while not self._replies.is_over:
                yield await self._next()
        except Error as error:
            yield error_frame(error)
        yield b"data: [DONE]\n\n"


async def _cancel(job: AsyncJob) -> None:
    with suppress(Error):
        await job.cancel()
