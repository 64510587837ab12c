"""A job's events as server-sent events, for a view of any web framework."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any, Generic, NamedTuple, TypeVar

from lmworker.client.asynchronous import AsyncJob
from lmworker.client.blocking import Job
from lmworker.errors import Error, InvalidRequest, WaitTimeout
from lmworker.journal.reader import Reader, check_timeout
from lmworker.protocol.events import Event

__all__ = ["Response", "respond", "respond_async"]

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",  # or nginx holds the stream back
}
KEEP_ALIVE = b": keep-alive\n\n"
_OPENING = b"retry: 1000\n\n"
_Body = TypeVar("_Body")


class Response(NamedTuple, Generic[_Body]):
    """What a view passes to its framework's streaming response.

    Attributes:
        body: The stream's bytes. From the first of them until it is closed or dropped, the job
            counts as read for its `unread_timeout`, even if the HTTP client stalls.
        status: 200, or 204 for a reader that has had the last event, which stops an EventSource.
        headers: The content type, and those that turn caching and buffering off.
    """

    body: _Body
    status: int
    headers: dict[str, str]


def respond(
    job: Job, last_event_id: str | int | None = None, keep_alive: float = 15
) -> Response[Iterator[bytes]]:
    """Return a job's events as a stream that an EventSource can resume.

        body, status, headers = sse.respond(job, request.headers.get("Last-Event-ID"))

    An error after this has returned ends the body with an `error` event that has no `seq`.

    Args:
        job: From `Client.generate` or `Client.job`.
        last_event_id: The request's `Last-Event-ID` header. The stream starts after that event.
        keep_alive: Seconds of silence after which a comment is sent.

    Raises:
        InvalidRequest: `last_event_id` is not the `seq` of one of the job's events.
        NotFound: the job was forgotten, or its events are past their retention.
        Unavailable: Redis has lost events, or is out of reach for longer than `redis_wait`.
    """
    reader = job._reader(_seq(last_event_id))
    job._connection.run(reader.open())
    return _response(reader, _body(job, reader, keep_alive))


async def respond_async(
    job: AsyncJob, last_event_id: str | int | None = None, keep_alive: float = 15
) -> Response[AsyncIterator[bytes]]:
    """Return a job's events as a stream that an EventSource can resume, for asyncio.

        return StreamingResponse(*await sse.respond_async(job, last_event_id))

    An error after this has returned ends the body with an `error` event that has no `seq`.

    Args:
        job: From `AsyncClient.generate` or `AsyncClient.job`.
        last_event_id: The request's `Last-Event-ID` header. The stream starts after that event.
        keep_alive: Seconds of silence after which a comment is sent, also while Redis is away.

    Raises:
        InvalidRequest: `last_event_id` is not the `seq` of one of the job's events.
        NotFound: the job was forgotten, or its events are past their retention.
        Unavailable: Redis has lost events, or is out of reach for longer than `redis_wait`.
    """
    reader = job._reader(_seq(last_event_id))
    await job._connection.run(reader.open())
    return _response(reader, _async_body(job, reader, keep_alive))


def frame(data: object, seq: int | None = None) -> bytes:
    """One event. It is ASCII, as some clients split lines at Unicode's other breaks too."""
    opening = "" if seq is None else f"id: {seq}\n"
    return f"{opening}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def _response(reader: Reader, body: _Body) -> Response[_Body]:
    status = 204 if reader.finished else 200
    return Response(body, status, dict(HEADERS))


def _body(job: Job, reader: Reader, keep_alive: float) -> Iterator[bytes]:
    if reader.finished:
        return
    try:
        with reader:
            yield _OPENING
            while not reader.finished:
                try:
                    events = job._connection.run(reader.read(keep_alive))
                except WaitTimeout:
                    yield KEEP_ALIVE
                else:
                    yield _frames(events)
    except Error as error:
        yield _broken_off(job.id, error)


async def _async_body(job: AsyncJob, reader: Reader, keep_alive: float) -> AsyncIterator[bytes]:
    if reader.finished:
        return
    try:
        with reader:
            yield _OPENING
            async with aclosing(follow(job, reader, keep_alive)) as reads:
                async for events in reads:
                    yield KEEP_ALIVE if events is None else _frames(events)
    except Error as error:
        yield _broken_off(job.id, error)


async def follow(
    job: AsyncJob, reader: Reader, keep_alive: float
) -> AsyncGenerator[list[Event] | None, None]:
    """Yield the events of each read, and None after every `keep_alive` seconds of silence."""
    while not reader.finished:
        # The read outlasts a keep-alive, which thus needs nothing from Redis.
        reading = asyncio.create_task(job._connection.run(reader.read(None)))
        try:
            while not await _ends_within(reading, keep_alive):
                yield None
        finally:
            _abandon(reading)
        yield reading.result()


async def _ends_within(task: asyncio.Task[Any], seconds: float) -> bool:
    check_timeout(seconds)
    await asyncio.wait([task], timeout=seconds)
    return task.done()


def _abandon(task: asyncio.Task[Any]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio logs that nobody has retrieved it


def _frames(events: list[Event]) -> bytes:
    return b"".join(frame(event.model_dump(), event.seq) for event in events)


def _broken_off(job_id: str, error: Error) -> bytes:
    """It has no seq, as it is no event of the job's."""
    return frame({"v": 1, "job_id": job_id, "type": "error", **error.as_dict()})


def _seq(last_event_id: str | int | None) -> int:
    text = str(last_event_id or 0).strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise InvalidRequest(f"should be an event's seq, not {text[:32]!a}", field="Last-Event-ID")
    return int(text)
