"""OpenAI's Responses API. A response's id is the id of its job."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from lmworker import sse
from lmworker.dialects.errors import renamed
from lmworker.dialects.fields import Json
from lmworker.dialects.responses import items, shapes
from lmworker.dialects.responses.replies import ResponseReplies
from lmworker.dialects.responses.request import (
    FIELD_NAMES,
    JOB_FIELDS,
    RESPONSES,
    Head,
    ResponseRequest,
    read_response_request,
)
from lmworker.errors import Error, InvalidRequest, NotFound, TooLarge
from lmworker.gateway.context import Gateway
from lmworker.gateway.exchange import Exchange
from lmworker.gateway.http import (
    CancellableResponse,
    as_json,
    as_page,
    frames,
    last_frame,
    read_query,
)
from lmworker.gateway.request_log import note_job
from lmworker.gateway.route import JobBody, Routes
from lmworker.gateway.routes.counting import token_count
from lmworker.gateway.stored_responses import StoredResponses
from lmworker.journal import responses
from lmworker.journal.jobs import Origin

routes = Routes()

_ONE = RESPONSES + "/{response_id}"
_QUICK_ITEMS = 100
_CANCEL_SECONDS = 10
_ITEMS_IN_A_PAGE = 20


@routes(
    f"POST {RESPONSES}",
    body=JobBody("ResponseRequest", shapes.ResponseOptions, JOB_FIELDS),
    reply=shapes.Response,
    stream=shapes.ResponseEvent,
    takes_idempotency_key=True,
)
async def create_response(gateway: Gateway, request: Request) -> Response:
    """Make a response.

    With `background`, it outlives the request, and an `Idempotency-Key` counts. Otherwise it is
    cancelled if the caller disconnects.
    """
    caller = await gateway.keys.caller(request)
    asked = await gateway.body(request, read_response_request)
    key = request.headers.get("idempotency-key") if asked.is_background else None
    response_id = caller.new_id(key, items.RESPONSE_PREFIX)
    stored = StoredResponses(gateway, caller)
    conversation = await stored.conversation(asked)
    if len(conversation) <= _QUICK_ITEMS:
        job, head, origin = _prepare(asked, conversation, response_id)
    else:
        job, head, origin = await asyncio.to_thread(_prepare, asked, conversation, response_id)
    if len(origin.input_items or b"") > (most := gateway.settings.max_request_bytes):
        raise TooLarge(
            f"the conversation has grown past {most} bytes (max_request_bytes)", field="input"
        )

    streams = asked.own.get("stream", False)
    if not asked.is_background:
        replies = ResponseReplies(head, [job], streams)
        erases = not asked.is_stored
        return Exchange(gateway, caller, replies, [response_id], b"", origin, erases).response()

    target = await gateway.router.find(asked.own["model"])
    try:
        await gateway.enqueue(caller, target, {**job, "job_id": response_id}, origin)
    except Error as error:
        raise renamed(error, FIELD_NAMES) from None
    note_job(response_id)
    if streams:
        return _resumable_stream(gateway, await stored.head(response_id) if key else head, -1)
    if key:  # it may be an earlier request's response
        return as_json(await stored.response(response_id))
    return as_json(ResponseReplies(head).unfinished("queued"))


@routes(f"POST {RESPONSES}/input_tokens", body=shapes.ResponseInput, reply=shapes.InputTokenCount)
async def count_response_tokens(gateway: Gateway, request: Request) -> Response:
    """Count the tokens that a request's prompt would have."""
    stored = StoredResponses(gateway, await gateway.keys.caller(request))
    asked = await gateway.body(request, read_response_request)
    job = await asyncio.to_thread(asked.job, await stored.conversation(asked))
    reply = {"object": "response.input_tokens"}
    return token_count(gateway, asked.own["model"], job, FIELD_NAMES, reply)


@routes(
    f"GET {_ONE}", query=shapes.RetrieveQuery, reply=shapes.Response, stream=shapes.ResponseEvent
)
async def get_response(gateway: Gateway, request: Request, response_id: str) -> Response:
    """A response as it stands, or with `stream` its events after `starting_after`."""
    stored = await _stored(gateway, request, response_id)
    wanted = read_query(request, shapes.RetrieveQuery)
    if wanted.get("stream"):
        head = await stored.head(response_id)
        return _resumable_stream(gateway, head, wanted.get("starting_after", -1))
    if "starting_after" in wanted:
        raise InvalidRequest("has no use without stream", field="starting_after")
    return as_json(await stored.response(response_id))


@routes(f"POST {_ONE}/cancel", reply=shapes.Response)
async def cancel_response(gateway: Gateway, request: Request, response_id: str) -> Response:
    """Stop a response, and return it with what it had. One that has ended stays as it is."""
    stored = await _stored(gateway, request, response_id)
    await stored.head(response_id)
    job = gateway.router.job(response_id)
    await job.cancel()
    with suppress(Error):
        await job.result(_CANCEL_SECONDS)
    return as_json(await stored.response(response_id))


@routes(f"DELETE {_ONE}", reply=shapes.DeletedResponse)
async def delete_response(gateway: Gateway, request: Request, response_id: str) -> Response:
    """Stop a response, and erase it."""
    stored = await _stored(gateway, request, response_id)
    await stored.head(response_id)
    await gateway.router.job(response_id).forget()
    return as_json({"id": response_id, "object": "response", "deleted": True})


@routes(f"GET {_ONE}/input_items", query=shapes.InputItemsQuery, reply=shapes.InputItemList)
async def list_input_items(gateway: Gateway, request: Request, response_id: str) -> Response:
    """A page of what a response's model has read, by default from the last item back."""
    stored = await _stored(gateway, request, response_id)
    wanted = read_query(request, shapes.InputItemsQuery)
    found = await stored.input_items(response_id)
    if wanted.get("order", "desc") == "desc":
        found.reverse()
    if "after" in wanted:
        ids = [item["id"] for item in found]
        if wanted["after"] not in ids:
            raise NotFound("the response has no such input item", field="after")
        found = found[ids.index(wanted["after"]) + 1 :]
    limit = wanted.get("limit", _ITEMS_IN_A_PAGE)
    return as_page(found[:limit], len(found) > limit, no_id="")


async def _stored(gateway: Gateway, request: Request, response_id: str) -> StoredResponses:
    caller = await gateway.keys.caller(request)
    if not await gateway.keys.owns(caller, response_id):
        raise responses.not_found(response_id)
    note_job(response_id)
    return StoredResponses(gateway, caller)


def _prepare(
    asked: ResponseRequest, conversation: list[Json], response_id: str
) -> tuple[Json, Head, Origin]:
    job = asked.job(conversation)
    head = asked.head(response_id, job)
    if not asked.is_stored:
        return job, head, Origin()
    return job, head, responses.origin(dict(head), items.with_ids(conversation, response_id))


def _resumable_stream(gateway: Gateway, head: Head, starting_after: int) -> Response:
    job = gateway.router.job(head["echoed"]["id"])
    reader = job._reader()
    replies = ResponseReplies(head, starting_after=starting_after)

    async def body() -> AsyncIterator[bytes]:
        try:
            with reader:
                yield frames(replies.opening())
                async with aclosing(sse.follow(job, reader, gateway.settings.keep_alive)) as reads:
                    async for events in reads:
                        if events is None:
                            yield sse.KEEP_ALIVE
                        else:
                            yield b"".join(frames(replies.events(0, event)) for event in events)
        except Error as error:
            yield last_frame(replies, error)

    async def respond() -> Response:
        await gateway.run(reader.open())
        return StreamingResponse(body(), 200, sse.HEADERS | {"X-Request-Id": job.id})

    return CancellableResponse(respond, translation=replies)
