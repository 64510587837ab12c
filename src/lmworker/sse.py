"""A job's events as server-sent events, for a view of any web framework."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Generic, NamedTuple, TypeVar

from lmworker.client.asynchronous import AsyncJob
from lmworker.client.blocking import Job
from lmworker.errors import Error, InvalidRequest, WaitTimeout
from lmworker.journal.reader import Reader
from lmworker.journal.steps import Op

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
    """The status is 204 for a reader that has had the last event, which stops an EventSource."""

    body: _Body
    status: int
    headers: dict[str, str]


def respond(
    job: Job, last_event_id: str | int | None = None, keep_alive: float = 15
) -> Response[Iterator[bytes]]:
    """The events after a request's `Last-Event-ID`. A wrong id or a lost job raises at once."""
    reader = Reader(job._jobs, job.id, _seq(last_event_id))
    job._link.run(reader.open())

    def body() -> Iterator[bytes]:
        try:
            if not reader.finished:
                yield _OPENING
            while not reader.finished:
                yield job._link.run(_frames(reader, keep_alive))
        except Error as error:
            yield _broken_off(job.id, error)

    return Response(body(), 204 if reader.finished else 200, dict(HEADERS))


async def respond_async(
    job: AsyncJob, last_event_id: str | int | None = None, keep_alive: float = 15
) -> Response[AsyncIterator[bytes]]:
    """`respond`, for asyncio."""
    reader = Reader(job._jobs, job.id, _seq(last_event_id))
    await job._link.run(reader.open())

    async def body() -> AsyncIterator[bytes]:
        try:
            if not reader.finished:
                yield _OPENING
            while not reader.finished:
                yield await job._link.run(_frames(reader, keep_alive))
        except Error as error:
            yield _broken_off(job.id, error)

    return Response(body(), 204 if reader.finished else 200, dict(HEADERS))


def frame(data: object, seq: int | None = None) -> bytes:
    """One event. It is ASCII, as some clients split lines at Unicode's other breaks too."""
    opening = "" if seq is None else f"id: {seq}\n"
    return f"{opening}data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


def _frames(reader: Reader, keep_alive: float) -> Op[bytes]:
    try:
        events = yield from reader.read(keep_alive)
    except WaitTimeout:
        return KEEP_ALIVE
    return b"".join(frame(event.model_dump(), event.seq) for event in events)


def _broken_off(job_id: str, error: Error) -> bytes:
    """It has no seq, as it is no event of the job's."""
    fields = {"type": "error", "code": error.code, "message": error.message}
    return frame({"v": 1, "job_id": job_id, **fields})


def _seq(last_event_id: str | int | None) -> int:
    text = str(last_event_id or 0).strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise InvalidRequest(f"Last-Event-ID: should be an event's seq, not {text[:32]!a}")
    return int(text)
