"""Reading a request, and replying for as long as its caller is there."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from lmworker.errors import Error, InvalidRequest, TooLarge
from lmworker.openai_api.errors import describe

_HEADERS = {
    "invalid_api_key": {"WWW-Authenticate": "Bearer"},
    "queue_full": {"Retry-After": "1"},
    # OpenAI's clients would send these again, to no use or with harm.
    **{code: {"X-Should-Retry": "false"} for code in ("conflict", "cancelled", "worker_lost")},
}


async def read_object(request: Request, most_bytes: int) -> dict[str, Any]:
    """The JSON object in a request's body."""
    too_large = TooLarge(f"the request is larger than {most_bytes} bytes (max_request_bytes)")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > most_bytes:
                raise too_large
        fields = json.loads(body)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise InvalidRequest(f"the body is not JSON ({error})") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body should be a JSON object")
    return fields


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can quote even a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusal(error: Error) -> Response:
    """An error, as OpenAI's clients expect it."""
    status, body = describe(error)
    return as_json(body, status, _HEADERS.get(error.code))


class Attended(Response):
    """Work that stops when its caller goes, also while nothing is being sent."""

    def __init__(
        self,
        respond: Callable[[], Awaitable[Response]],
        close: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__()
        self._respond, self._close = respond, close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work, leaving = (
            asyncio.create_task(self._work(scope, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            while not work.done():
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                if leaving.done():
                    if leaving.result()["type"] == "http.disconnect":
                        break
                    leaving = asyncio.ensure_future(receive())
        finally:
            leaving.cancel()
            work.cancel()
            await asyncio.wait([work])
            if self._close:
                await self._close()
        if not work.cancelled():
            work.result()

    async def _work(self, scope: Scope, send: Send) -> None:
        try:
            response = await self._respond()
        except Error as error:
            response = refusal(error)
        await response(scope, _nothing, send)


def _nothing() -> Awaitable[Message]:
    return asyncio.Future()
