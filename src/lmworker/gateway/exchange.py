"""Runs the jobs of one request in any dialect, and cancels them if the caller disconnects."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response, StreamingResponse

from lmworker import sse
from lmworker.client.asynchronous import AsyncJob
from lmworker.dialects.errors import renamed
from lmworker.dialects.translation import StreamingTranslation
from lmworker.errors import Error
from lmworker.gateway.callers import Caller
from lmworker.gateway.context import Gateway
from lmworker.gateway.http import CancellableResponse, as_json, frames, last_frame
from lmworker.gateway.request_log import note_error, note_job
from lmworker.journal.jobs import Origin
from lmworker.protocol.events import DoneEvent, ErrorEvent, Event

_EVENTS_HELD = 256


@dataclass
class Exchange:
    """One request's jobs, for as long as its caller waits."""

    gateway: Gateway
    caller: Caller
    translation: StreamingTranslation
    ids: list[str]
    """One for each job."""
    closing_frame: bytes = b""
    origin: Origin | None = None
    erases_jobs: bool = False
    """Nothing of the jobs stays once the reply has ended."""

    def __post_init__(self) -> None:
        self._jobs: list[AsyncJob] = []
        self._ended = 0
        self._tasks: list[asyncio.Task[Any]] = []
        self._events: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue(_EVENTS_HELD)

    def response(self) -> Response:
        """What the route returns. The jobs are sent once it is served."""
        return CancellableResponse(self._respond, self._close, self.translation)

    async def _respond(self) -> Response:
        headers = {"X-Request-Id": self.ids[0], "Request-Id": self.ids[0]}
        try:
            if self.translation.streams:
                return StreamingResponse(await self._open_stream(), 200, sse.HEADERS | headers)
            await self._enqueue()
            waits = [asyncio.create_task(job.result()) for job in self._jobs]
            self._tasks += waits
            results = await asyncio.gather(*waits)
            self._ended = len(results)
            return as_json(self.translation.whole(results), headers=headers)
        except Error as error:
            raise renamed(error, self.translation.field_names) from None

    async def _close(self) -> None:
        """Cancel whatever still runs. If Redis is away, `orphan_timeout` does that."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.erases_jobs or self._ended < len(self._jobs):
            await asyncio.gather(*map(self._stop, self._jobs))

    async def _stop(self, job: AsyncJob) -> None:
        with suppress(Error):
            await (job.forget() if self.erases_jobs else job.cancel())

    async def _enqueue(self) -> None:
        gateway = self.gateway
        target = await gateway.router.find(self.translation.model)
        for job_id, fields in zip(self.ids, self.translation.jobs, strict=True):
            self._jobs.append(gateway.router.job(job_id))
            own = {"job_id": job_id, "unread_timeout": gateway.settings.orphan_timeout}
            await gateway.enqueue(self.caller, target, fields | own, self.origin)
            note_job(self.ids[0])

    async def _open_stream(self) -> AsyncIterator[bytes]:
        """A stream first waits for an event, so that a refused job gets its proper HTTP status."""
        # In a task, so that keep-alives are sent even while Redis is away at the start.
        self._tasks.append(asyncio.create_task(self._start_following()))
        first = await self._next()
        if first and isinstance(first[1], ErrorEvent):
            raise first[1].exception()
        return self._stream(self._frames(first))

    async def _start_following(self) -> None:
        try:
            await self._enqueue()
        except Exception as error:
            await self._events.put(error)
            return
        for index, job in enumerate(self._jobs):
            self._tasks.append(asyncio.create_task(self._follow(index, job)))

    async def _follow(self, index: int, job: AsyncJob) -> None:
        """A caller that does not read holds this up at `put`, and its job still counts as read."""
        try:
            async with aclosing(job.events()) as events:
                async for event in events:
                    await self._events.put((index, event))
        except Exception as error:
            await self._events.put(error)

    async def _next(self) -> tuple[int, Event] | None:
        """The next event of any of the jobs, or None if it is time for a keep-alive."""
        try:
            async with asyncio.timeout(self.gateway.settings.keep_alive):
                taken = await self._events.get()
        except TimeoutError:
            return None
        if isinstance(taken, Exception):
            raise taken
        return taken

    def _frames(self, taken: tuple[int, Event] | None) -> bytes:
        if taken is None:
            return sse.KEEP_ALIVE
        index, event = taken
        if isinstance(event, DoneEvent | ErrorEvent):
            self._ended += 1
        if isinstance(event, ErrorEvent):
            note_error(event.code)
        return frames(self.translation.events(index, event))

    async def _stream(self, first: bytes) -> AsyncIterator[bytes]:
        yield first
        try:
            while self._ended < len(self.ids):
                yield self._frames(await self._next())
        except Error as error:
            yield last_frame(self.translation, error)
        yield self.closing_frame
