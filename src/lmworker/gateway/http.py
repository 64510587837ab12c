"""Reading a request, and replying for as long as its caller is there."""

import asyncio
import functools
import json
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from lmworker import sse
from lmworker.dialects.anthropic import replies as anthropic
from lmworker.dialects.anthropic.request import MESSAGES
from lmworker.dialects.errors import describe, renamed
from lmworker.dialects.fields import Json
from lmworker.dialects.translation import StreamingTranslation
from lmworker.errors import Error, InvalidRequest, QuotaExceeded, Unavailable
from lmworker.gateway.request_log import note_error
from lmworker.protocol import bounded_json
from lmworker.protocol.bounded_json import Budget
from lmworker.protocol.validation import first_fault
from lmworker.settings import ClientSettings

T = TypeVar("T")

_QUICK_BYTES = 2**15
"""A body of this size takes milliseconds, whatever it holds, so it needs no thread."""
_LONGEST_RETRY = 60
"""OpenAI's clients ignore a longer Retry-After, and would try again at once."""
_HEADERS = {
    "invalid_api_key": {"WWW-Authenticate": "Bearer"},
    "queue_full": {"Retry-After": "1"},
    # OpenAI's clients would send these again, to no use or with harm.
    **{code: {"X-Should-Retry": "false"} for code in ("conflict", "cancelled", "worker_lost")},
}


async def read_object(
    request: Request, limits: ClientSettings, translate: Callable[[dict[str, Any]], T]
) -> T:
    """What `translate` makes of the JSON object in a request's body.

    A large body is parsed and translated on a thread, so that other streams go on meanwhile.
    """
    budget = Budget.for_parsing(limits)
    if int(request.headers.get("content-length", 0)) > limits.max_request_bytes:
        raise budget.too_many_bytes()
    body = bytearray()
    try:
        async for piece in request.stream():
            budget.spend_bytes(len(piece))
            body += piece
    except ClientDisconnect:
        raise InvalidRequest("the body is not JSON (it was cut off)") from None
    if len(body) <= _QUICK_BYTES:
        return translate(_parse(body, budget))
    return await asyncio.to_thread(lambda: translate(_parse(body, budget)))


def _parse(body: bytearray, budget: Budget) -> dict[str, Any]:
    try:
        fields = bounded_json.loads(body, budget)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON ({error})") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body should be a JSON object")
    return fields


def read_query(request: Request, kind: type) -> dict[str, Any]:
    """A URL's parameters, as a TypedDict declares them. A misspelt filter must not pass."""
    names = kind.__annotations__
    given: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name in ("include", "include[]") and "include" in names:
            given.setdefault("include", []).append(value)
        elif name not in names:
            raise InvalidRequest(
                f"{name[:64]!a}: unknown parameter", hint=f"use {', '.join(names)}"
            )
        elif value:
            given[name] = value
    return read_texts(kind, given)


def read_texts(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """The texts of a URL or a form, as the types that a TypedDict declares."""
    try:
        values: dict[str, Any] = _adapter(kind).validate_python(given)
    except ValidationError as error:
        raise first_fault(error) from None
    return values


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_page(data: list[Json], has_more: bool, no_id: str | None = None) -> Response:
    """One of OpenAI's pages, whose last id is the `after` of the next."""
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (no_id, no_id)
    page = {"object": "list", "data": data, "first_id": first_id, "last_id": last_id}
    return as_json({**page, "has_more": has_more})


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A JSON response. It is ASCII, so that it can quote even a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusal(error: Error, scope: Scope) -> Response:
    """An error, as the clients of the request's route expect it."""
    is_anthropic = scope["path"].startswith(MESSAGES)
    status, body = anthropic.describe(error) if is_anthropic else describe(error)
    note_error(body["error"]["code"])
    return as_json(body, status, _headers_for(error))


def _headers_for(error: Error) -> dict[str, str] | None:
    if not isinstance(error, QuotaExceeded):
        return _HEADERS.get(error.code)
    if error.retry_after is None:
        return {"X-Should-Retry": "false"}
    headers = {"Retry-After": str(math.ceil(error.retry_after))}
    if error.retry_after > _LONGEST_RETRY:
        headers["X-Should-Retry"] = "false"
    return headers


def frames(events: Iterable[Json]) -> bytes:
    """A dialect's events for a stream. Those that have a `type` are sent under that name."""
    pieces = []
    for event in events:
        if "type" in event:
            pieces.append(f"event: {event['type']}\n".encode())
        pieces.append(sse.frame(event))
    return b"".join(pieces)


def last_frame(translation: StreamingTranslation, error: Error) -> bytes:
    """An error as the end of a stream that has already begun."""
    note_error(describe(error)[1]["error"]["code"])
    return frames([translation.broken_off(renamed(error, translation.field_names))])


class CancellableResponse(Response):
    """A response whose work is cancelled when the caller disconnects or the gateway stops.

    It notices a disconnect even while it has nothing to send.

    Args:
        respond: Does the work, and returns the real response.
        close: Runs at the end, whatever has happened.
        translation: Writes the error with which a stopping gateway ends a stream. Without one,
            the stream just ends, and its caller reconnects.
    """

    def __init__(
        self,
        respond: Callable[[], Awaitable[Response]],
        close: Callable[[], Awaitable[None]] | None = None,
        translation: StreamingTranslation | None = None,
    ) -> None:
        super().__init__()
        self._respond = respond
        self._close = close
        self._translation = translation
        self._sent: Message | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._work(scope, send))
        leaving = asyncio.create_task(_disconnect(receive))
        closing = asyncio.create_task(scope["app"].state.closing.wait())
        try:
            ended, _ = await asyncio.wait([work, leaving, closing], return_when="FIRST_COMPLETED")
        finally:
            for task in (work, leaving, closing):
                task.cancel()
            await asyncio.wait([work])
            if self._close:
                await self._close()
        if not work.cancelled():
            work.result()
        elif closing in ended:
            await self._break_off(scope, send)

    async def _work(self, scope: Scope, send: Send) -> None:
        async def noting(message: Message) -> None:
            await send(message)
            self._sent = message

        try:
            response = await self._respond()
        except Error as error:
            response = refusal(error, scope)
        await response(scope, _nothing, noting)

    async def _break_off(self, scope: Scope, send: Send) -> None:
        error = Unavailable("this gateway is stopping", hint="send the request again")
        if self._sent is None:
            await refusal(error, scope)(scope, _nothing, send)
        elif self._sent.get("more_body"):
            last = last_frame(self._translation, error) if self._translation else b""
            await send({"type": "http.response.body", "body": last})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _nothing() -> Awaitable[Message]:
    return asyncio.Future()
